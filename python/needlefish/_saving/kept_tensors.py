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
from needlefish._files.header import FLOAT_TYPES, Header
from needlefish._files.settings import Settings
from needlefish._formats.common.format import Format
from needlefish._formats.common.stored import StoredLayer
from needlefish._formats.common.writer import ANY, SavedLayer, with_any_expert
from needlefish._formats.registry import FORMATS, open_format
from needlefish._loading.kept import Kept
from needlefish._models.float_experts import STACKS

_PLACE = "the loaded checkpoint"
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
        known = (s for each in FORMATS for s, part in each.parts.items() if part.role == "codes")
        code_suffixes = dict.fromkeys([*known, *_STACK_SUFFIXES])
        for path, headers in by_path.items():
            for suffix in code_suffixes if kept["settings"] else ():
                codes = headers.get(suffix)
                if codes and codes.dtype in _CODE_TYPES and not self._add(path, headers, codes):
                    self.undecoded.append(codes.name)

    @cached_property
    def format(self) -> Format:
        return open_format(Settings(self._kept["settings"], _PLACE))

    @property
    def layers(self) -> list[SavedLayer]:
        return [layer for layer, _ in self._stored]

    def weights(self) -> Iterator[tuple[SavedLayer, QuantizedWeight]]:
        return ((layer, stored.decode(self._read)) for layer, stored in self._stored)

    def float_paths(self) -> list[str]:
        """The paths of all float matrices, since a loader may take any for a linear layer."""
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
        """Drops the scales of a float layer that has since been quantised, and has its own."""
        for name in self._kept["unapplied"]:
            if name.rpartition(".")[0] == path:
                self.plain.pop(name, None)

    def _add(self, path: str, headers: dict[str, Header], codes: Header) -> bool:
        """Whether the layer could be decoded. No module gives its shape, so the format judges."""
        for shape in self._shapes(headers, codes):
            layer = StoredLayer(path, shape, headers)
            with suppress(ValueError):
                self.format.take(layer)
                if layer.is_quantized:
                    weight, unapplied = layer.decode(self._read), layer.read_unapplied(self._read)
                    self._stored.append((SavedLayer.of(path, path, weight, unapplied), layer))
                    for suffix in headers.keys() - layer.untaken.keys():
                        del self.plain[headers[suffix].name]
                    return True
        return False

    def _shapes(self, headers: dict[str, Header], codes: Header) -> list[tuple[int, int]]:
        """Each [N, K] that the format may store as `codes`."""
        if len(codes.shape) != 2:
            return []
        for suffix, part in self.format.parts.items():
            if part.role == "shape" and (shape := headers.get(suffix)) and shape.shape == (2,):
                return [tuple(self._read(shape).tolist())]
        return self.format.shapes_of(*codes.shape)

    def _read(self, header: Header) -> Tensor:
        return self._kept["tensors"][header.name]
