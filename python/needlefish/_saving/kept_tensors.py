"""Prepares the tensors that a model has kept, such as a draft layer's, for a new checkpoint.

The new config speaks for them too. So their quantised layers are decoded and given to the writer,
and their float layers are named as such.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property

from torch import Tensor

from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._files.settings import Settings
from needlefish._files.tensors import FLOAT_TYPES, Header
from needlefish._formats import registry
from needlefish._formats.common.stored import (
    LayerTensors,
    Reader,
    StoredLayer,
    decode,
    read_unapplied,
)
from needlefish._formats.common.writer import ANY, SavedLayer, with_any_expert
from needlefish._loading.kept import Kept
from needlefish._models.float_experts import STACKS

_PLACE = "the loaded checkpoint"
_CODE_SUFFIXES = ("qweight", "weight_packed", "B", "weight")
_CODE_TYPES = ("I32", "I8", "U8", "F8_E4M3")
_STACK_SUFFIXES = (*STACKS, *(f"{name}_blocks" for name in STACKS))


class KeptTensors:
    def __init__(self, kept: Kept, saved_names: Collection[str], quantized: Collection[str]):
        """`saved_names` are the model's own tensors, and `quantized` the weights among them."""
        self._kept = kept
        self._stored: list[tuple[SavedLayer, StoredLayer]] = []
        self.plain = {name: t for name, t in kept["tensors"].items() if name not in saved_names}
        self.undecoded: list[str] = []  # Codes among `plain`, which only their own method explains.
        for name in kept["unapplied"]:
            path, _, suffix = name.rpartition(".")
            if suffix.startswith("weight_") and f"{path}.weight" in quantized:
                self._drop_calibration(path)
        self.unapplied = [name for name in kept["unapplied"] if name in self.plain]

        by_path: dict[str, dict[str, Header]] = defaultdict(dict)
        for name, tensor in self.plain.items():
            path, _, suffix = name.rpartition(".")
            dtype = kept["stored_types"][name]
            by_path[path][suffix] = Header(name, _PLACE, _PLACE, dtype, tuple(tensor.shape))
        for path, headers in by_path.items():
            for suffix in (*_CODE_SUFFIXES, *_STACK_SUFFIXES) if kept["settings"] else ():
                codes = headers.get(suffix)
                if codes and codes.dtype in _CODE_TYPES and not self._add(path, headers, codes):
                    self.undecoded.append(codes.name)

    @cached_property
    def reader(self) -> Reader:
        return registry.make_reader(Settings(self._kept["settings"], _PLACE))

    @property
    def layers(self) -> list[SavedLayer]:
        return [layer for layer, _ in self._stored]

    def weights(self) -> Iterator[tuple[SavedLayer, QuantizedWeight]]:
        return ((layer, decode(stored, self._read)[0]) for layer, stored in self._stored)

    def float_paths(self) -> list[str]:
        """Of every float matrix, since a loader that uses one may take it for a linear layer."""
        paths = []
        for name, tensor in self.plain.items():
            path, _, suffix = with_any_expert(name).rpartition(".")
            if tensor.dtype not in FLOAT_TYPES.values() or "." not in path:
                continue
            if suffix in STACKS or (suffix == "weight" and ANY in path):
                experts = path.partition(f".{ANY}")[0]
                paths += [experts, f"{experts}.{ANY}.{ANY}"]
            elif suffix == "weight" and tensor.dim() == 2:
                paths.append(path)
        return list(dict.fromkeys(paths))

    def _drop_calibration(self, path: str) -> None:
        """For a float layer that has since been quantised, and so has scales of its own."""
        for name in self._kept["unapplied"]:
            if name.rpartition(".")[0] == path:
                self.plain.pop(name, None)

    def _add(self, path: str, headers: dict[str, Header], codes: Header) -> bool:
        """Whether the layer could be decoded. No module gives its shape, so the reader judges."""
        for shape in self._shapes(headers, codes):
            tensors = LayerTensors(path, path, ["Linear"], shape, headers)
            with suppress(ValueError):
                if stored := self.reader.read_layer(tensors):
                    weight, unapplied = (
                        decode(stored, self._read)[0],
                        read_unapplied(stored, self._read),
                    )
                    self._stored.append((SavedLayer.of(path, path, weight, unapplied), stored))
                    for suffix in headers.keys() - tensors.untaken.keys():
                        del self.plain[headers[suffix].name]
                    return True
        return False

    def _shapes(self, headers: dict[str, Header], codes: Header) -> list[tuple[int, int]]:
        """Each [N, K] that some format would store as `codes`."""
        if len(codes.shape) != 2:
            return []
        if (shape := headers.get("weight_shape")) and shape.shape == (2,):
            return [tuple(self._read(shape).tolist())]
        rows, columns = codes.shape
        return [
            (rows, columns),  # Bytes.
            (rows, 2 * columns),  # FP4.
            (8 * columns, rows),  # AWQ.
            (columns // 2, 16 * rows),  # QQQ.
            *((columns, 32 * rows // bits) for bits in (2, 3, 4, 8)),  # GPTQ.
        ]

    def _read(self, header: Header) -> Tensor:
        return self._kept["tensors"][header.name]
