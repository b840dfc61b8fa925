"""Loads a checkpoint into a model of Transformers."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from needlefish._files.errors import located

if TYPE_CHECKING:
    from transformers import PreTrainedModel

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
    # These imports wait for the call, because importing Transformers takes seconds.
    from needlefish._files import staging
    from needlefish._loading import load

    with located("from_pretrained"):
        staging.restore_if_torn(Path(path_or_hub_id))
        model, notes = load.load(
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
