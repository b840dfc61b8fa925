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
