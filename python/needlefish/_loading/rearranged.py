"""Quantised layers whose rows Transformers shares out, joins or reorders, as with a fused qkv.

Moving whole rows changes no value, so each of the model's layers is cut from the decoded weights.
"""

import copy
from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from needlefish._core.quantized_weight import QuantizedWeight, take_rows
from needlefish._core.slicing import concatenate, in_common_form
from needlefish._files.errors import located
from needlefish._files.header import Header
from needlefish._formats.common.stored import Arrays, StoredLayer
from needlefish._loading.skeleton import Skeleton
from needlefish._loading.stacks import common_outline
from needlefish._models.float_layers import weight_shape


class Rearrangement:
    """The stored layers that together fill the same linear layers of the model."""

    def __init__(self, skeleton: Skeleton, keys: Sequence[str]) -> None:
        self.stored: dict[str, Mapping[str, Header]] = {}  # By path, the tensors of each.
        self._skeleton = skeleton
        self._shapes = {
            key: weight_shape(layer) for key in keys if (layer := skeleton.linear_layer(key))
        }

    def sources(self) -> list[StoredLayer]:
        """The stored layers, with all their tensors untaken. Several have equally many rows."""
        rows, columns = zip(*self._shapes.values(), strict=True)
        shape, module_path = (sum(rows) // len(self.stored), columns[0]), self._module_paths[0]
        return [StoredLayer(path, shape, each, module_path) for path, each in self.stored.items()]

    def layers(self, sources: list[StoredLayer]) -> dict[str, StoredLayer]:
        """Each of the model's layers by its key, once a format has taken the `sources`."""
        first = sources[0]
        rows = self._skeleton.conversions.moved_rows({f"{s.path}.weight": s.n for s in sources})
        shapes = {key: (len(each), first.k) for key, each in (rows or {}).items()}
        # The result is loaded under its key, where it must not be rearranged again.
        is_final = not any(self._skeleton.targets(key)[1] for key in self._shapes)
        is_quantized = all(source.is_quantized for source in sources)
        if rows is None or shapes != self._shapes or not (is_final and is_quantized):
            raise ValueError(
                f"{first}: is quantised, but Transformers fuses or splits it into "
                f"{self._module_paths[0]} in a way that needs floats"
            )
        outline, layers = common_outline(sources), {}
        for key, path in zip(self._shapes, self._module_paths, strict=True):
            layer = layers[key] = copy.copy(first)
            layer.path = layer.module_path = path
            layer.n, layer.has_group_index = len(rows[key]), outline.has_group_index
            layer.zeros = [header for source in sources for header in source.zeros]
            layer.arrays = first.arrays | {
                f"{role} {number}": header
                for number, source in enumerate(sources[1:], 1)
                for role, header in source.arrays.items()
            }
            layer.decoder = partial(_decode, sources, rows[key])
        return layers

    @property
    def _module_paths(self) -> list[str]:
        return [key.removesuffix(".weight") for key in self._shapes]


def _decode(
    sources: list[StoredLayer], rows: Tensor, layer: StoredLayer, arrays: Arrays
) -> QuantizedWeight:
    weights = []
    for number, source in enumerate(sources):
        assert source.decoder is not None
        own = {role: arrays[f"{role} {number}" if number else role] for role in source.arrays}
        weights.append(source.decoder(source, own))
        layer.surprise = layer.surprise or source.surprise
    with located(layer):
        return take_rows(concatenate(in_common_form(weights)), rows)
