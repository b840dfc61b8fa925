"""Loads a checkpoint into a model of Transformers."""

import os
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from needlefish._core.checks import require_type
from needlefish._files.errors import located

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, TokenizersBackend

Device = torch.device | str | int

# Transformers' callers pass these. With these values or None, they ask for what is done anyway.
_IMPLIED = {
    **dict.fromkeys(("use_safetensors", "weights_only"), (True,)),
    **dict.fromkeys(("force_download", "ignore_mismatched_sizes", "use_kernels"), (False,)),
    "low_cpu_mem_usage": (True, False),
    "variant": (),
}


def from_pretrained(
    path_or_hub_id: str | os.PathLike[str],
    device: Device | None = None,
    dtype: torch.dtype | str | None = None,
    *,
    scheme: str | None = None,
    ignore: Iterable[str] | None = None,
    layer_schemes: Mapping[str, str] | None = None,
    quantize_towers: bool = True,
    activations: str | None = None,
    gguf_file: str | os.PathLike[str] | None = None,
    device_map: Device | Mapping[str, Device] | None = None,
    max_memory: Mapping[int | str, int | str] | None = None,
    tp_plan: str | None = None,
    revision: str | None = None,
    subfolder: str = "",
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    token: str | bool | None = None,
    trust_remote_code: bool = False,
    model_class: "type[PreTrainedModel] | None" = None,
    config: "PreTrainedConfig | None" = None,
    generation_config: "GenerationConfig | None" = None,
    **overrides: Any,
) -> "PreTrainedModel":
    """Loads a Transformers model, one layer at a time, with `Linear` and `Experts` if quantised.

    The model's class is the one that the config's `architectures` names. If Transformers spells it
    otherwise, as it does Kimi-K2.5's, the name's ending chooses the class. A task for which
    Transformers has no class is refused. A layer with a float weight and no scales stays float,
    whatever the config says. A quantised router module is dequantised, with a warning.

    Besides missing, misshapen and damaged tensors, these raise `ValueError`: an unknown tensor
    below the path of a linear layer or of quantised experts, such as `up_proj.lora_A.weight`; a
    second copy of a tensor, with and without the "model." prefix; a file that holds a state dict of
    needlefish's layers; and more layers than the config counts, unless they are draft layers. Draft
    layers have "mtp" in their path, or they follow the last layer, have modules of their own, and
    are counted by a setting such as `num_nextn_predict_layers`.

    A pattern is a glob for one or more consecutive names in a layer's path, in the model or in the
    checkpoint: "down_proj", "layers.0" or "*visual*". A layer's experts are `experts.gate_up_proj`
    and `experts.down_proj`, and ignoring either leaves both. A pattern that matches no layer is
    warned of. A scheme also requantises FP8 layers, and is refused for other quantised ones.

    3-bit codes changed layout after compressed-tensors 0.17.1 and after GPTQModel 6.0. The layouts
    are told apart by their shapes or by the writer's recorded version, and a layer is refused if
    they cannot be.

    Symmetric GPTQ stores zero points that should be the middle code. If all are off by one, the
    file has misstated its version. The middle code is then used, with a warning, or the file is
    refused if it also has asymmetric layers. Any other values are used as stored, with a warning.

    With quantised activations, results differ slightly from those of the formats' own runtimes. We
    divide a token's largest magnitude by 127 or 7, where compressed-tensors uses 127.5 or 7.5. We
    multiply QQQ's two levels of scales exactly, where its kernel rounds each weight to int8.

    A GGUF file gives a causal language model, whose default `dtype` is float32 if the file is
    quantised. Its draft layers are left out. A tensor that its architecture does not have, or a
    setting of llama.cpp's that cannot be applied, raises `ValueError`. An unknown one is warned of.

    A folder of diffusers gives that library's model, on one device.

    With `scheme`, the few float layers that Transformers splits, fuses or ties are quantised last.
    Experts are read one projection of one layer at a time, which takes a byte a weight until it is
    packed, besides the stored tensor if that is fused.

    With `tp_plan`, each rank has an equal share of the rows or columns of every linear layer in the
    model's own plan, and of every quantised expert's intermediate size. The output head is shared
    out unless it is tied or the ranks do not divide the vocabulary. Each rank has the whole of
    everything else, float experts included. With `scheme`, weights are quantised whole and then
    cut. With dynamically quantised activations, a layer that is cut by columns takes each token's
    scale from its own columns. The plan may cut only plain linear layers and a value for each head.

    Args:
        path_or_hub_id: A float checkpoint, or one in any format that is read. It may be the path
            of a GGUF file, or a name such as "owner/repository/model.gguf".
        device: For the whole model. The default is the CPU.
        dtype: Of activations and unquantised weights. The default, or "auto", is the
            checkpoint's, but bfloat16 in place of float32 on a GPU.
        scheme: Quantises a float checkpoint's linear layers and experts, except the output head
            and routers.
        ignore: Patterns of layers that stay as they are stored.
        layer_schemes: Schemes by pattern, of which the first that matches replaces `scheme`. The
            head or a router takes one only from a pattern that ends in its own name.
        quantize_towers: Whether `scheme` applies to a multimodal model's vision and audio towers,
            and to their projectors.
        activations: "a8", "a8-azp" or "afp8". The quantised layers of a checkpoint that leave
            their inputs float then quantise them so, but for those in `ignore`. No weight changes.
            A head that is tied to a quantised embedding goes by its name, and takes no "afp8".
        gguf_file: A GGUF file in the folder or the repository, or any one of its shards.
        device_map: Instead of `device`, as in Transformers. Layers on the CPU run there.
        max_memory: Each device's limit for a `device_map` such as "auto", as in Transformers.
        tp_plan: "auto" shares the model among the ranks of torch.distributed's default group.
        revision: A branch, tag or commit on the Hub.
        subfolder: Where the checkpoint lies within the folder or the repository.
        cache_dir: As in Transformers, like `local_files_only` and `token`.
        trust_remote_code: Whether to run Python code that the checkpoint brings.
        model_class: In place of the one that the config names. A head that the checkpoint lacks
            stays float and has random values, with a warning.
        config: In place of the checkpoint's, but for its quantisation settings.
        generation_config: In place of the checkpoint's.
        **overrides: Settings of the config, `attn_implementation` among them.
    """
    # These imports wait for the call, because importing Transformers takes seconds.
    from needlefish._files import staging
    from needlefish._loading import load
    from needlefish._loading.gguf import open_checkpoint
    from needlefish._loading.request import checked_dtype
    from needlefish._loading.schemes import SchemeRules
    from needlefish._loading.skeleton import ModelOptions

    require_type("from_pretrained", "trust_remote_code", trust_remote_code, bool)
    require_type("from_pretrained", "subfolder", subfolder, str)
    old_spelling = overrides.pop("torch_dtype", None)
    for key, values in _IMPLIED.items():
        if (value := overrides.pop(key, None)) not in (None, *values):
            raise ValueError(f"from_pretrained: {key}={value!r} is not supported")
    hub_options = {"cache_dir": cache_dir, "local_files_only": local_files_only, "token": token}
    with located("from_pretrained"):
        staging.restore_if_torn(Path(path_or_hub_id, subfolder))
        model, notes = load.load(
            partial(open_checkpoint, path_or_hub_id, revision, subfolder, gguf_file, **hub_options),
            SchemeRules.parse(scheme, ignore, layer_schemes, quantize_towers, activations),
            ModelOptions(trust_remote_code, model_class, config, overrides, generation_config),
            device=device,
            dtype=checked_dtype(dtype or old_spelling),
            device_map=device_map,
            max_memory=max_memory,
            tp_plan=tp_plan,
        )
    for note in notes:
        warnings.warn(f"from_pretrained: {note}", stacklevel=2)
    return model


def gguf_tokenizer(
    path_or_hub_id: str | os.PathLike[str],
    gguf_file: str | os.PathLike[str] | None = None,
    *,
    revision: str | None = None,
    subfolder: str = "",
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    token: str | bool | None = None,
) -> "TokenizersBackend":
    """Returns a GGUF file's tokenizer, with its chat template. Arguments are `from_pretrained`'s.

    It gives llama.cpp's tokens, which Transformers' `AutoTokenizer` does not always do. It raises
    `ValueError` if the file does not say how text is split, or names a way that is not known here.
    Take the tokenizer of the model that the file was made from then.
    """
    from needlefish._loading.gguf import GgufSource, open_checkpoint

    hub_options = {"cache_dir": cache_dir, "local_files_only": local_files_only, "token": token}
    with located("gguf_tokenizer"):
        source = open_checkpoint(path_or_hub_id, revision, subfolder, gguf_file, **hub_options)
        if not isinstance(source, GgufSource):
            raise ValueError(f"it needs a GGUF file's path, or gguf_file, got {source.name}")
        tokenizer: TokenizersBackend = source.tokenizer()
    return tokenizer
