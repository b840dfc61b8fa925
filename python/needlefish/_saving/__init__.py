"""Saves a model of Transformers or diffusers as a checkpoint."""

import os
from functools import partial
from typing import TYPE_CHECKING, Any

from needlefish._core.checks import require_type
from needlefish._files.errors import located
from needlefish._models.own_save import OwnSave

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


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

    Float draft layers, cache scales such as `k_scale`, unused tensors, and the files of a processor
    and of sentence-transformers are written as they were. Quantised draft layers are written in the
    new format. If one cannot be decoded, the folder keeps the old format, and another `format` is
    refused. Unknown settings stay in `quantization_config`, and those that the new format cannot
    express go under its `needlefish_unapplied` key.

    Each expert's gate, up and down are stored as linear layers, except in "mxfp4". So block scales
    that were stored fused can be saved only if no block spans gate and up. GPT-2's `Conv1D` layers
    are stored as [N, K]. A "w16a16" layer is stored as floats, and a head is tied again.

    The files are first written to a hidden `.needlefish-*` folder. An error or Ctrl-C leaves
    `folder` as it was. If the process dies while files move, the folder has no `config.json`, and
    the next save or load moves the old files back. A folder that exists stays the same directory.

    `overwrite` removes the old checkpoint's weights, shards, indices, generation config and
    quantisation configs. It removes the old tokenizer's or processor's files, chat templates
    included, only if it writes new ones. Other files, such as `adapter_model.safetensors`, stay.

    GPTQ is written as version 1 unless a zero point is 0, a value on which readers of version 1
    disagree. QQQ may move a power of two between its two levels of scales, which changes no value,
    and refuses a scale that float16 would round. An AWQ layer whose zero points are all 8 reloads
    without "-zp". A stored layer that Transformers splits, such as Nomic BERT's `Wqkv`, is saved
    split.

    Args:
        model: From `from_pretrained` or `quantize_`, on any devices.
        folder: A new or empty one, unless `overwrite` is true.
        format: "compressed-tensors", "gptq", "awq", "fp8", "qqq", "mxfp4" or "modelopt". The
            default is the first, but "modelopt" for NVFP4 weights that came from it, "gptq" for
            act-order and for a group size that does not divide K, "fp8" if that is the size of
            "-ag128", "qqq" for its two levels of scales, and "mxfp4" for a gpt-oss that has only
            its experts quantised, in that scheme.
        tokenizer: Saved with the model.
        overwrite: Whether to replace the checkpoint in `folder`. Its other files are kept.
        max_shard_bytes: The size of a weights file, which is also the host memory needed.
    """
    # This import waits for the call, because importing Transformers takes seconds.
    from needlefish._files import staging
    from needlefish._saving import save

    require_type("save_pretrained", "overwrite", overwrite, bool)
    check = partial(staging.check_target, overwrite=overwrite)
    with located("save_pretrained"):
        return save.save(model, folder, check, format, max_shard_bytes, save.Extras(tokenizer))


def _save_as_its_own_method(model: Any, *arguments: Any, **options: Any) -> None:
    from needlefish._saving import own_method

    with located("save_pretrained"):
        own_method.save_pretrained(model, *arguments, **options)


OwnSave.save = _save_as_its_own_method
