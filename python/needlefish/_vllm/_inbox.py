"""Takes a layer's tensors from vLLM's loaders whole, and decodes them.

vLLM would cut each tensor for its rank, which cannot be done inside a word or a group, nor under
act-order. So the parameters that it sees are empty, and we cut the decoded weight instead.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger

from needlefish._core.quantized_weight import (
    UNQUANTIZED,
    QuantizedWeight,
    plain_group_index,
    quantize,
    with_fields,
)
from needlefish._core.transfers import host_copy
from needlefish._files.errors import located
from needlefish._files.header import FLOAT_TYPES, Header, LoadedHeader
from needlefish._files.mapped import TYPES
from needlefish._formats.common.format import Format, Part
from needlefish._formats.common.stored import StoredLayer
from needlefish._formats.registry import FORMATS
from needlefish._vllm._checkpoint import Source

logger = init_logger("vllm.needlefish")  # vLLM shows only loggers below its own.

_TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}
_FLOAT_PARTS = {"weight": Part("codes", row_axis=0, counts_rows=True)}
# By a stored suffix, the names under which vLLM's model may pass it on, as DeepSeek-V4 does.
_RENAMED = {"scale": ("weight_scale", "weight_scale_inv")}
# These loaders give each tensor memory of its own. Others may reuse a buffer.
_MAPPING_LOADERS = ("auto", "hf", "safetensors")


class Inbox:
    """Holds each source's tensors until the last of them has come."""

    def __init__(self, format: Format, *, keeps_group_index: bool = False) -> None:
        """Decoding drops an act-order that is no reordering, but experts must all be cut alike."""
        self._format = format
        self._parts = {**format.parts, **_FLOAT_PARTS}
        self._keeps_group_index = keeps_group_index
        self._waiting: dict[Hashable, dict[str, Tensor]] = defaultdict(dict)
        self._may_borrow = get_current_vllm_config().load_config.load_format in _MAPPING_LOADERS

    def finish_loading(self) -> None:
        """A reload may come from anywhere, so its tensors are copied."""
        self._may_borrow = False

    def add_placeholders(
        self, layer: nn.Module, prefix: str, sources: Iterable[Source], load: Callable[..., object]
    ) -> None:
        """Gives each suffix of `sources` an empty parameter, which passes it and more to `load`."""
        # A reload then calls `load` again. vLLM's own way counts the elements of parameters.
        vars(layer)["_skip_layerwise_reload"] = True
        headers = {suffix: h for source in sources for suffix, h in source.headers.items()}
        for suffix, header in headers.items():
            parameter = placeholder(partial(load, suffix), TYPES.get(header.dtype))
            axis = self._parts[suffix].row_axis if suffix in self._parts else None
            if axis is not None and max(header.shape, default=1) > 1:
                vars(parameter)["output_dim"] = axis  # Falcon reorders the rows of such tensors.
            layer.register_parameter(prefix + suffix, parameter)
            for name in _RENAMED.get(suffix, ()):
                if name not in headers:
                    renamed = placeholder(partial(load, suffix), parameter.dtype)
                    layer.register_parameter(prefix + name, renamed)

    def receive(
        self, key: Hashable, source: Source, suffix: str, tensor: Tensor, n: int | None, k: int
    ) -> QuantizedWeight | None:
        """Returns the [n, k] weight once it is whole. With no `n`, the tensors say what it is."""
        layer = self.collect(key, source, suffix, tensor, n, k)
        return None if layer is None else self.decode(layer)

    def collect(
        self, key: Hashable, source: Source, suffix: str, tensor: Tensor, n: int | None, k: int
    ) -> StoredLayer | None:
        """Works as `receive` does, but decodes nothing. `read_received` reads its tensors."""
        is_borrowed = self._may_borrow and tensor.is_cpu and tensor.is_contiguous()
        self._waiting[key][suffix] = tensor if is_borrowed else host_copy(tensor)
        if source.headers.keys() - self._waiting[key].keys():
            return None
        path = source.path
        # Not the file's headers, since a model may have split or transposed what the file holds.
        named = {f"{path}.{suffix}": each for suffix, each in self._waiting.pop(key).items()}
        joined = self._format.join(
            {name: received_header(name, source, t) for name, t in named.items()}
        )
        headers = {name.rpartition(".")[2]: header for name, header in joined.items()}
        layer = StoredLayer(path, (n or self._count_rows(source, headers), k), headers)
        if Source(path, headers).is_float:
            layer.arrays["codes"] = layer.take("weight", FLOAT_TYPES, (layer.n, k))
            self._format.refuse_strays(layer.untaken.values())
        else:
            self._format.read(layer)
        if layer.scheme.has_squared_relu:
            raise ValueError(f"{source}: is saved as -relu2, which vLLM's model would apply twice")
        for note in layer.notes:
            logger.warning_once("needlefish: in some layers %s", note)
        return layer

    def decode(self, layer: StoredLayer) -> QuantizedWeight:
        if not layer.is_quantized:
            with located(layer):
                return quantize(layer.arrays["codes"].load(read_received), UNQUANTIZED)
        weight = layer.decode(read_received)
        if layer.surprise:
            logger.warning_once("needlefish: in some layers %s", layer.surprise)
        was_dropped = layer.has_group_index and weight.group_index is None
        if was_dropped and self._keeps_group_index:
            return with_fields(weight, group_index=plain_group_index(layer.scheme, layer.k))
        return weight

    def _count_rows(self, source: Source, headers: Mapping[str, Header]) -> int:
        axes = {suffix: part.row_axis for suffix, part in self._parts.items() if part.counts_rows}
        for suffix, axis in axes.items():
            if axis is not None and suffix in headers and len(headers[suffix].shape) == 2:
                return headers[suffix].shape[axis]
        raise ValueError(
            f"{source}: must have a matrix named {' or '.join(axes)}, got {list(headers)}"
        )


class _KeepsItsLoader(nn.Parameter):
    """vLLM replaces a loader by deleting it and setting another, after which ours is back."""

    def __delattr__(self, name: str) -> None:
        if name == "weight_loader":
            vars(self)["own_loader"] = vars(self)[name]
        super().__delattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight_loader":
            return super().__setattr__(name, value)
        if name not in vars(self):
            vars(self)[name] = vars(self).pop("own_loader")
        if take := vars(self)["take_loader"]:
            take(value)


def intercept_loaders(
    layer: nn.Module, load: Callable[..., object], take: Callable[[Callable[..., None]], None]
) -> None:
    """Keeps the placeholders' loaders. One that the model gives `weight` goes to `take` instead."""
    if not hasattr(layer, "weight"):  # The model would have nothing to give its loader to.
        layer.register_parameter("weight", placeholder(partial(load, "weight"), torch.uint8))
    for name, parameter in layer.named_parameters(recurse=False):
        parameter.__class__ = _KeepsItsLoader
        vars(parameter)["take_loader"] = take if name == "weight" else None


def read_received(header: Header) -> Tensor:
    assert isinstance(header, LoadedHeader)
    return header.tensor


def not_loaded(name: str) -> ValueError:
    return ValueError(
        f"{name}: vLLM did not pass all of its tensors to needlefish. The checkpoint lacks some, "
        "or the model or --load-format does not use its layers' loaders"
    )


def refuse_scales(layer: nn.Module, name: str, prefixes: Iterable[str]) -> None:
    """Guards a layer that is taken to be float because the checkpoint has nothing by its name.

    Were it quantised under another name, some models would skip its scales without a word.
    """

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            f"{name}: is quantised, but needlefish found no layer by this name in the checkpoint"
        )

    parts = [each for format in FORMATS if format.is_served for each in format.parts.items()]
    suffixes = dict.fromkeys(suffix for suffix, part in parts if part.role == "scales")
    for prefix in prefixes:
        for suffix in suffixes:
            layer.register_parameter(prefix + suffix, placeholder(refuse, None))


def placeholder(load: Callable[..., object], dtype: torch.dtype | None) -> nn.Parameter:
    parameter = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
    vars(parameter)["weight_loader"] = load
    return parameter


def received_header(name: str, source: Source, tensor: Tensor) -> Header:
    dtype = _TYPE_NAMES.get(tensor.dtype, str(tensor.dtype))
    return LoadedHeader(name, "", source.place, dtype, tuple(tensor.shape), tensor)
