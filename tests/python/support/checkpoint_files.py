"""Small checkpoints, written from the formats' definitions with none of the library's packing."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import needlefish as nf
from needlefish._files.source import open_source
from needlefish._loading.request import make_plan
from needlefish._loading.schemes import SchemeRules
from needlefish._loading.skeleton import ModelOptions
from reference import kept

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float16",
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
    "tie_word_embeddings": False,
}
UP = "model.layers.1.mlp.up_proj"  # [96, 64]
DOWN = "model.layers.0.mlp.down_proj"  # [64, 96]
TOKENS = torch.tensor([[1, 5, 9, 33, 63, 7]])


def vectors():
    if "NEEDLEFISH_VECTORS" not in os.environ:
        pytest.skip("needs NEEDLEFISH_VECTORS, the folder of golden data")
    return Path(os.environ["NEEDLEFISH_VECTORS"])


def float_model(**changes):
    config = transformers.AutoConfig.for_model(**(LLAMA | changes))
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def quantized_layers(model):
    layers = model.named_modules()
    return {path: layer.weight.unpack() for path, layer in layers if isinstance(layer, nf.Linear)}


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits.cpu()


def bits_of(scheme):
    return int(scheme[1])


def group_size_of(scheme):
    match = re.search(r"-g(\d+)", scheme)
    return int(match[1]) if match else -1


def random_weight(scheme, n, k, act_order=False):
    """Integer codes. Its zero points take every value, and begin with 0, 0 and the largest."""
    top, size = 2 ** bits_of(scheme), group_size_of(scheme)
    groups = 1 if size == -1 else -(-k // size)
    zero_points = group_index = None
    if scheme.endswith("-zp"):
        zero_points = torch.randint(top, (n, groups), dtype=torch.uint8)
        zero_points[:3, 0] = torch.tensor([0, 0, top - 1])
    if act_order:
        group_index = (torch.randperm(k) // size).int()
    codes = torch.randint(top, (n, k), dtype=torch.uint8)
    scales = ((torch.rand(n, groups) + 0.5) * 0.1 / top).half()
    return nf.QuantizedWeight(scheme, codes, scales, zero_points, group_index)


def words(fields, bits):
    """Each row as a little-endian stream of bits, in int32."""
    stream = ((fields.numpy()[:, :, None] >> np.arange(bits)) & 1).reshape(len(fields), -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)])
    packed = np.packbits(stream, axis=1, bitorder="little")
    return torch.from_numpy(np.ascontiguousarray(packed).view(np.int32))


def zero_points_of(q):
    middle = torch.full_like(q.scales, 2 ** (bits_of(q.scheme) - 1), dtype=torch.uint8)
    return middle if q.zero_points is None else q.zero_points


def gptq_tensors(q, version):
    bits, k, size = bits_of(q.scheme), q.shape[1], group_size_of(q.scheme)
    zeros = zero_points_of(q).t()
    qzeros = words((zeros - 1) % 8 if (version, bits) == (1, 3) else zeros, bits)
    if version == 1 and bits != 3:
        qzeros = qzeros - {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits]
    plain_index = torch.arange(k, dtype=torch.int32) // (k if size == -1 else size)
    return {
        "qweight": words(q.codes, bits).t(),
        "qzeros": qzeros,
        "scales": q.scales.t(),
        "g_idx": plain_index if q.group_index is None else q.group_index,
    }


def awq_tensors(q):
    def interleaved(fields):
        return words(fields.t().unflatten(1, (-1, 8))[:, :, AWQ_ORDER].flatten(1), 4)

    zeros = interleaved(zero_points_of(q))
    return {"qweight": interleaved(q.codes), "qzeros": zeros, "scales": q.scales.t()}


def compressed_tensors(q):
    bits = bits_of(q.scheme)
    tensors = {
        "weight_packed": words(q.codes, bits),
        "weight_scale": q.scales,
        "weight_shape": torch.tensor(q.shape),
    }
    if q.zero_points is not None:
        tensors["weight_zero_point"] = words(q.zero_points.t(), bits).t()
    if q.group_index is not None:
        tensors["weight_g_idx"] = q.group_index
    return tensors


def layer_tensors(format, q):
    if format in ("gptq", "gptq_v2"):
        return gptq_tensors(q, 1 if format == "gptq" else 2)
    return awq_tensors(q) if format == "awq" else compressed_tensors(q)


def settings_for(format, scheme, act_order):
    bits, size, symmetric = bits_of(scheme), group_size_of(scheme), not scheme.endswith("-zp")
    if format == "awq":
        return {"quant_method": "awq", "bits": 4, "group_size": size, "zero_point": True}
    if format in ("gptq", "gptq_v2"):
        sizes = {"bits": bits, "group_size": size, "sym": symmetric, "desc_act": act_order}
        return {"quant_method": "gptq", "checkpoint_format": format, **sizes}
    weights = {"num_bits": bits, "group_size": size, "symmetric": symmetric, "actorder": act_order}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }


@dataclass
class Checkpoint:
    config: dict
    tensors: dict
    weights: dict  # What each quantised layer should load as.

    @staticmethod
    def make(format="gptq", scheme="w4a16-g32-zp", act_order=False, **changes):
        model = float_model(**changes)
        settings = settings_for(format, scheme, act_order)
        made = Checkpoint(
            LLAMA | changes | {"quantization_config": settings}, model.state_dict(), {}
        )
        for path, layer in model.model.layers.named_modules(prefix="model.layers"):
            if isinstance(layer, torch.nn.Linear):
                made.put(path, format, random_weight(scheme, *layer.weight.shape, act_order))
        return made

    @property
    def settings(self):
        return self.config["quantization_config"]

    def put(self, path, format, weight):
        self.put_tensors(path, layer_tensors(format, weight))
        self.weights[path] = weight

    def put_tensors(self, path, tensors):
        """Replaces all but the bias."""
        for name in [name for name in self.tensors if name.startswith(f"{path}.")]:
            if name != f"{path}.bias":
                del self.tensors[name]
        self.tensors |= {f"{path}.{suffix}": tensor for suffix, tensor in tensors.items()}

    def make_float(self, path):
        self.put_tensors(path, {"weight": self.weights.pop(path).dequantize(torch.float16)})

    def write(self, folder, shards=1):
        """Deals tensors to the shards in turn, so that each layer spans them."""
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
        files = files if shards > 1 else ["model.safetensors"]
        homes = {name: files[i % shards] for i, name in enumerate(self.tensors)}
        for file in files:
            held = {name: self.tensors[name] for name in homes if homes[name] == file}
            save_file({name: t.contiguous().clone() for name, t in held.items()}, folder / file)
        if shards > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
        return folder

    def check(self, model):
        """Every tensor of `model` must be this checkpoint's, bit for bit."""
        assert quantized_layers(model) == self.weights
        for name, parameter in model.named_parameters():
            if not isinstance(parameter, nf.PackedWeight):
                assert torch.equal(parameter.cpu(), self.tensors[name].to(parameter.dtype)), name
                assert parameter.data_ptr() % 64 == 0, name  # Or results differ between loads.


def with_bitmasks(tmp_path, model, settings, spoil=lambda tensors: None):
    tensors = {}
    for name, tensor in model.items():
        path = name.removesuffix(".weight")
        if not path.endswith("proj"):
            tensors[name] = tensor.clone()
            continue
        mask = kept(tensor.float().abs())
        tensors[f"{path}.compressed"] = tensor[mask].view(len(tensor), -1)
        tensors[f"{path}.bitmask"] = (mask.unflatten(1, (-1, 8)) << torch.arange(8)).sum(2).byte()
        tensors[f"{path}.shape"] = torch.tensor(tensor.shape)[:, None]
    spoil(tensors)
    sparsity = {"sparsity_config": {"format": "sparse-24-bitmask", "sparsity_structure": "2:4"}}
    config = Checkpoint.make().config | {"quantization_config": settings | sparsity}
    return Checkpoint(config, tensors, {}).write(tmp_path)


def describe(name, device="cpu", scheme=None):
    """What `needlefish check` would say of it."""
    gpu = torch.device(device).type == "cuda"
    source, rules = open_source(name, None), SchemeRules.parse(scheme)
    return make_plan(source, gpu, None, rules, ModelOptions(), download=False).describe()
