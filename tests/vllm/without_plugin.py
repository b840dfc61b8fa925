"""Loads a folder with vLLM's own methods, up to where its kernels would repack the weights."""

from unittest.mock import MagicMock, patch

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

import in_rank

POISON = 0xA5

_KERNEL = MagicMock(__name__="AnyKernel")
_MARLIN = (WNA16MoEBackend.MARLIN, _KERNEL)
_SCHEMES = "compressed_tensors.schemes.compressed_tensors"
_EXPERTS = "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"

# No kernel is run, and a CPU has few. These choose them, and are given an answer.
_CHOOSERS = {
    "auto_awq.check_moe_marlin_supports_layer": True,
    "auto_awq.select_wna16_moe_backend": _MARLIN,
    "auto_gptq.check_moe_marlin_supports_layer": True,
    "auto_gptq.choose_mp_linear_kernel": _KERNEL,
    "auto_gptq.select_wna16_moe_backend": _MARLIN,
    "auto_gptq.verify_marlin_supported": None,
    "fp8.init_fp8_linear_kernel": _KERNEL,
    "fp8.select_fp8_moe_backend": (Fp8MoeBackend.TRITON, _KERNEL),
    "mxfp4.select_deepseek_v4_mxfp4_moe_backend": (Mxfp4MoeBackend.NONE, _KERNEL),
    "mxfp4.select_mxfp4_moe_backend": (Mxfp4MoeBackend.NONE, _KERNEL),
    f"{_EXPERTS}_wna16.select_wna16_moe_backend": _MARLIN,
    f"{_SCHEMES}_w4a4_mxfp4.init_mxfp4_linear_kernel": _KERNEL,
    f"{_SCHEMES}_w4a4_nvfp4.init_nvfp4_linear_kernel": _KERNEL,
    f"{_SCHEMES}_wNa16.choose_mp_linear_kernel": _KERNEL,
}


def start(rendezvous):
    in_rank.join(0, 1, rendezvous)
    for name, answer in _CHOOSERS.items():
        patch(f"vllm.model_executor.layers.quantization.{name}", return_value=answer).start()


def read(folder):
    """The error that vLLM raises, or else the parameters that it did not fill."""
    try:
        model = _load(folder)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    poison = bytes([POISON] * 16)
    return [name for name, each in _byte_views(model) if poison in each.numpy().tobytes()]


def parameter(folder, name):
    return _load(folder).get_parameter(name).data


def _load(folder):
    in_rank.loaded.config = config = in_rank.configure(folder, quantization=None, dtype="bfloat16")
    in_rank._make_groups()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        model = initialize_model(vllm_config=config)
        for _, view in _byte_views(model):
            view.fill_(POISON)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    return model


def _byte_views(model):
    for name, parameter in model.named_parameters():
        if not name.endswith(("w13_bias", "w2_bias")):  # vLLM drops these if they are absent.
            yield name, parameter.data.reshape(-1).view(torch.uint8)
