"""The 4-bit layers of bitsandbytes, with float32 scales that are not quantised again."""

from collections.abc import Sequence

from torch import Tensor

from needlefish._bench.peers.peer import Peer, Product, Task
from needlefish._core.activations import QuantizedActivations
from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._core.scheme import BNB_FP4, NF4, Scheme

_TYPES = {NF4: "nf4", BNB_FP4: "fp4"}


class Bitsandbytes(Peer):
    name = "bitsandbytes"
    packages = ("bitsandbytes",)

    @staticmethod
    def runs(task: Task) -> bool:
        return any(task.scheme == Scheme(e, group_size=size) for e in _TYPES for size in (64, 128))

    def _pack(self, weight: QuantizedWeight) -> Sequence[Tensor]:
        self._require_multiples(1, self.task.scheme.group_size)  # Its blocks ignore rows.
        codes = weight.codes.to(self.task.device).view(-1, 2)
        return codes[:, :1] << 4 | codes[:, 1:], weight.scales.to(codes.device).float().flatten()

    def product(self, x: Tensor, tokens: QuantizedActivations | None) -> Product:
        from bitsandbytes import functional, matmul_4bit

        kind, size = _TYPES[self.task.scheme.weight], self.task.scheme.group_size
        values = functional.get_4bit_type(kind, device=x.device)

        def multiply(codes: Tensor, scales: Tensor) -> Tensor:
            state = functional.QuantState(scales, (self.n, self.k), values, size, kind, x.dtype)
            y: Tensor = matmul_4bit(x, codes, state)
            return y

        return multiply
