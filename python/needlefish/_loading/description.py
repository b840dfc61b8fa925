"""What a checkpoint holds, as far as its configs and tensor headers tell."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class LayerDescription:
    """A linear layer, one projection of a layer's experts, or a path that has quantised tensors."""

    path: str  # In the checkpoint.
    format: str  # Such as "gptq_v2" or "pack-quantized", or "float".
    scheme: str | None = None  # None for a layer that stays float, or that has a problem.
    shape: tuple[int, int] | None = None  # [N, K], unless the model has no such layer.
    nbytes: int = 0  # Once loaded, without its bias. A weight tied to another counts there.
    act_order: bool = False
    as_calibrated: bool = True  # If not, a note says how its activations will differ.
    problem: str | None = None  # Why it will not run, naming the file and the tensor.
    experts: int = 0  # If any, `shape` is each one's, and `nbytes` is of all.


@dataclass(frozen=True)
class Description:
    architecture: str  # The model's class.
    method: str | None  # Such as "gptq" or "compressed-tensors". None for a float one.
    dtype: torch.dtype
    layers: list[LayerDescription]
    other_bytes: int  # Embeddings, norms, biases and buffers.
    problems: list[str]  # The layers', then all others. With any, the model will not load.
    notes: list[str]  # What loading would warn of.

    @property
    def nbytes(self) -> int:
        return self.other_bytes + sum(layer.nbytes for layer in self.layers)
