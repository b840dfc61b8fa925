"""Hugging Face model folders, loaded and saved.

Each function imports its work when called, because importing Transformers takes seconds.
"""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from needlefish.checkpoints._errors import located

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

__all__ = ["from_pretrained", "save_pretrained"]

Device = torch.device | str | int


def from_pretrained(
    path_or_hub_id: str | os.PathLike[str],
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    *,
    scheme: str | None = None,
    device_map: Device | Mapping[str, Device] | None = None,
    max_memory: Mapping[int | str, int | str] | None = None,
    tp_plan: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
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
        path_or_hub_id: A GPTQ, AWQ, compressed-tensors, fp8, mxfp4, QQQ or float checkpoint.
        device: For the whole model. The default is the CPU.
        dtype: Of activations and unquantised weights. The default is the checkpoint's, but
            bfloat16 in place of float32 on a GPU.
        scheme: Quantises a float checkpoint's linear layers and experts, except the output head
            and routers.
        device_map: Instead of `device`, as in Transformers. Layers on the CPU run there.
        max_memory: Each device's limit for a `device_map` such as "auto", as in Transformers.
        tp_plan: "auto" shares the model among the ranks of torch.distributed's default group.
        revision: A branch, tag or commit on the Hub.
        trust_remote_code: Whether to run Python code that the checkpoint brings.
    """
    from needlefish.checkpoints import _folder, _load

    with located("from_pretrained"):
        _folder.restore_if_torn(Path(path_or_hub_id))
        model, notes = _load.load(
            path_or_hub_id,
            device=device,
            dtype=dtype,
            scheme=scheme,
            device_map=device_map,
            max_memory=max_memory,
            tp_plan=tp_plan,
            revision=revision,
            trust_remote_code=trust_remote_code,
        )
    for note in notes:
        warnings.warn(f"from_pretrained: {note}", stacklevel=2)
    return model


def save_pretrained(
    model: "PreTrainedModel",
    folder: str | os.PathLike[str],
    *,
    format: str | None = None,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    overwrite: bool = False,
    max_shard_bytes: int = 4 * 2**30,
) -> str:
    """Writes a model with quantised layers to `folder`, all or nothing. Returns the format.

    What `from_pretrained` found and did not use, such as draft layers, is written too.

    Float draft layers, cache scales such as `k_scale`, unused tensors and a processor's files are
    written as they were. Quantised draft layers are written in the new format. If one cannot be
    decoded, the folder keeps the old format, and another `format` is refused. Unknown settings stay
    in `quantization_config`, and those that the new format cannot express go under its
    `needlefish_unapplied` key.

    Each expert's gate, up and down are stored as linear layers, except in "mxfp4". So block scales
    that were stored fused can be saved only if no block spans gate and up. GPT-2's `Conv1D` layers
    are stored as [N, K]. A "w16a16" layer is stored as floats, and a head is tied again.

    The files are first written to a hidden `.needlefish-*` folder. An error or Ctrl-C leaves
    `folder` as it was. If the process dies while files move, the folder has no `config.json`, and
    the next save or load moves the old files back. A folder that exists stays the same directory.

    `overwrite` removes the old checkpoint's weights, shards, indices, generation config and
    quantisation configs. It removes the old tokenizer's or processor's files, chat templates
    included, only if it writes new ones. Other files, such as `adapter_model.safetensors`, stay.

    Args:
        model: From `from_pretrained` or `quantize_`, on any devices.
        folder: A new or empty one, unless `overwrite` is true.
        format: "compressed-tensors", "gptq", "awq", "fp8", "qqq" or "mxfp4". The default is the
            first, but "gptq" for act-order and for a group size that does not divide K, "fp8" if
            that is the size of "-ag128", "qqq" for its two levels of scales, and "mxfp4" for a
            gpt-oss that has only its experts quantised, in that scheme.
        tokenizer: Saved with the model.
        overwrite: Whether to replace the checkpoint in `folder`. Its other files are kept.
        max_shard_bytes: The size of a weights file, which is also the host memory needed.
    """
    from needlefish.checkpoints import _save

    with located("save_pretrained"):
        return _save.save(model, folder, format, tokenizer, overwrite, max_shard_bytes)
