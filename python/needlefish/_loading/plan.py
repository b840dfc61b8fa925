"""Matches a checkpoint's tensor headers with its model, before any weight is read."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from needlefish._core.scheme import SchemeFacts
from needlefish._files.errors import first_of, located
from needlefish._files.settings import Settings
from needlefish._files.tensors import FLOAT_TYPES, Header
from needlefish._formats.common.stored import LayerTensors, Outline, Reader, StoredLayer
from needlefish._formats.common.writer import with_any_expert
from needlefish._formats.kept_settings import listed_tensors, narrow_scale_types
from needlefish._loading import unused
from needlefish._loading.description import Description, LayerDescription
from needlefish._loading.kept import Unused
from needlefish._loading.planned import StoredStack
from needlefish._loading.skeleton import Skeleton
from needlefish._loading.stacks import FoundStack, find_stacks
from needlefish._models.float_experts import DOWN, STACKS, Form, scheme_for_experts
from needlefish._models.float_layers import default_filter, is_conv1d, weight_shape
from needlefish._models.squared_relu import SquaredRelus

# Of every method, read or not. A model that dropped such a tensor would be wrong.
_QUANTIZED_SUFFIX = re.compile(
    r"qweight|qzeros|scales|g_idx|B|B_24|B_meta|s_channel|s_group|compressed|bitmask|scale_packed"
    r"|weight_(packed|shape|g_idx)|(weight|input)_(scale|global_scale|zero_point).*"
    r"|.*_(blocks|scales|scale_inv)"
)
_PLAIN_TYPES = {*FLOAT_TYPES, "F64"}


@dataclass(frozen=True)
class PlannedLayer:
    """A layer that will be quantised."""

    description: LayerDescription
    outline: Outline
    module_path: str
    weight: StoredLayer | Header | None  # None if it is float, and exists only once loaded.
    transposed: bool = False  # A float weight that is stored as [K, N].

    @property
    def quantized_layers(self) -> list[StoredLayer]:
        return [self.weight] if isinstance(self.weight, StoredLayer) else []


@dataclass(frozen=True)
class PlannedStack:
    """One projection of a module's experts, that will be quantised."""

    description: LayerDescription
    outline: Outline  # Of one expert.
    weight: StoredStack | None  # None if it is float, and exists only once loaded.

    @property
    def quantized_layers(self) -> list[StoredLayer]:
        return self.weight.quantized_layers if self.weight else []


class Plan:
    """Gives every stored tensor a use and every tensor of the model a source, or says why not."""

    def __init__(
        self,
        skeleton: Skeleton,
        reader: Reader | None,
        headers: dict[str, Header],
        gpu: bool,
        dtype: torch.dtype,
        scheme: str | None,
        settings: Settings | None,
    ) -> None:
        self.skeleton = skeleton
        self.dtype = dtype
        self.layers: dict[str, PlannedLayer] = {}  # By the key of the weight in the model.
        self.stacks: dict[str, PlannedStack] = {}  # Likewise.
        self.dequantized: dict[str, StoredLayer] = {}  # Likewise: stored quantised, but run float.
        self.plain: dict[str, Header] = {}  # What Transformers loads, by name.
        self.unused = Unused()
        self.notes: list[str] = []
        self._reader = reader
        self._gpu = gpu
        self._scale_types = narrow_scale_types(settings)
        self._sources: dict[str, Header] = {}  # By key in the model.
        self._converted: set[str] = set()  # Keys that are not stored as they are.
        self._parts: dict[str, Header] = {}  # By key: a tensor that is split or fused into it.
        self._originals: dict[str, Header] = {}  # The first to be stored, for finding copies.
        self._refused: dict[str, LayerDescription] = {}  # By key, or by path if there is none.
        self._problems: list[str] = []
        self._unapplied_scales: list[str] = []
        self._unknown: list[str] = []

        places = sorted({header.place for header in headers.values()})
        headers = self._set_aside(headers, listed_tensors(settings))
        found = find_stacks(skeleton, headers)
        taken = {
            header.name
            for path in skeleton.experts
            for stack in self._add_experts(path, found, scheme)
            for header in stack.headers
        }
        by_path: dict[str, dict[str, Header]] = defaultdict(dict)
        for name, header in headers.items():
            path, _, suffix = name.rpartition(".")
            if name not in taken:
                by_path[path][suffix] = header
        for path, tensors in by_path.items():
            self._add_path(path, tensors)
        for key, header in self._parts.items():
            self._claim(key, header)
        self._find_missing(places)
        if scheme is not None:
            self._add_scheme(scheme)
        self._add_notes()

    @property
    def problems(self) -> list[str]:
        return [layer.problem for layer in self._refused.values() if layer.problem] + self._problems

    def stored_name(self, key: str) -> str | None:
        """Of a float tensor of the model, if it is stored as it is."""
        return self._sources[key].name if key in self._sources else None

    @cached_property
    def _squared_relus(self) -> SquaredRelus:
        return SquaredRelus(self.skeleton.model)

    def describe(self) -> Description:
        skeleton = self.skeleton
        layers, other_bytes = [], 0
        refused = dict(self._refused)
        for key, tensor in skeleton.tensors.items():
            element_bytes = 4 if skeleton.stays_float32(key, self.dtype) else tensor.element_size()
            nbytes = 0 if key in skeleton.ties else tensor.numel() * element_bytes
            if key in self.layers:
                layers.append(self.layers[key].description)
            elif key in self.stacks:
                layers.append(self.stacks[key].description)
            elif key in refused:
                layers.append(refused.pop(key))
            elif isinstance(form := skeleton.form_of(key), Form):
                count, n, k = form.shape(tensor)
                path = self._stored_path(key)
                layers.append(LayerDescription(path, "float", None, (n, k), nbytes, experts=count))
            elif layer := skeleton.linear_layer(key):
                shape = weight_shape(layer)
                layers.append(
                    LayerDescription(self._stored_path(key), "float", None, shape, nbytes)
                )
            else:
                other_bytes += nbytes
        return Description(
            architecture=type(skeleton.model).__name__,
            method=self._reader.method if self._reader else None,
            dtype=self.dtype,
            layers=[*layers, *refused.values()],
            other_bytes=other_bytes,
            problems=self.problems,
            notes=self.notes,
        )

    def _set_aside(self, headers: dict[str, Header], listed: set[str]) -> dict[str, Header]:
        """Takes draft layers, surplus ones and `listed` scales. Returns the other tensors."""
        drafts, surplus = unused.find_extra_layers(self.skeleton, headers.values())
        self.unused.add(*drafts)
        if surplus:
            self._problems.append(
                f"{first_of(list(map(str, surplus)))}: the config counts fewer layers, so the "
                "model has no linear layer or other module at this path"
            )
        for name, header in headers.items():
            if listed and with_any_expert(name) in listed:
                self._add_unapplied(header, is_in_layer=True)
        taken = self.unused.headers.keys() | {header.name for header in surplus}
        return {name: header for name, header in headers.items() if name not in taken}

    def _add_unapplied(self, *scales: Header, is_in_layer: bool = False) -> None:
        self.unused.add(*scales, is_unapplied=is_in_layer)
        self._unapplied_scales += [header.name for header in scales]

    def _add_experts(
        self, path: str, found: dict[str, FoundStack], scheme: str | None
    ) -> list[FoundStack]:
        """Returns the stacks that it takes. Transformers loads the others, as floats."""
        form = self.skeleton.experts[path]
        keys = [f"{path}.{name}" for name in STACKS]
        stacks = {key: found[key] for key in keys if key in found}
        is_quantized = not all(stack.is_float for stack in stacks.values())
        if not is_quantized and not (scheme and self._may_quantize(path) and len(stacks) == 2):
            return []
        for key in keys:
            stack = stacks.get(key)
            try:
                if stack is None:
                    raise ValueError(f"{next(iter(stacks.values())).place}: {key}: is missing")
                if not isinstance(form, Form):
                    raise ValueError(f"{stack}: needlefish cannot run these experts: {form}")
                self._add_stack(key, stack, form, None if is_quantized else scheme)
            except ValueError as error:
                format = self._reader.method if self._reader else "unknown"
                name = stack.path if stack else key
                self._refused[key] = LayerDescription(name, format, problem=str(error))
        self._converted.update(keys)  # So that they are not reported as missing.
        return list(stacks.values())

    def _add_stack(self, key: str, found: FoundStack, form: Form, scheme: str | None) -> None:
        if scheme is not None:
            floats = found.floats(form)
            _, n, k = form.shape(self.skeleton.tensors[key])
            outline = _outline(scheme_for_experts(scheme), (n, k), floats[0][0].dtype == "F16")
            stack, format = StoredStack(found.name, form, outline, floats), "float"
        elif self._reader is None:
            raise ValueError(f"{found}: its experts are quantised, but no config says how")
        else:
            stack = found.quantized(form, self._reader)
            format = stack.quantized_layers[0].format
        with located(found):
            count, stored = len(stack.experts), stack.quantized_layers
            description = self._describe(found.path, format, stack.outline, stored, count)
        self.stacks[key] = PlannedStack(description, stack.outline, stack)

    def _may_quantize(self, path: str) -> bool:
        skeleton = self.skeleton
        kept = any(skeleton.stays_float32(f"{path}.{name}", self.dtype) for name in STACKS)
        return isinstance(skeleton.experts[path], Form) and not kept

    def _add_path(self, path: str, tensors: dict[str, Header]) -> None:
        skeleton = self.skeleton
        keys, converted = skeleton.targets(f"{path}.weight")
        layer = None
        if keys and not converted:
            layer = skeleton.linear_layer(keys[0]) or skeleton.router(keys[0])
        others = {}
        for suffix, header in tensors.items():
            if not self._add_plain(header, suffix, in_layer=layer is not None):
                others[suffix] = header
        if all(unused.is_early_cache_scale(header.name) for header in others.values()):
            self._add_unapplied(*others.values())
            return
        key = keys[0] if keys and not converted else path
        format = self._reader.method if self._reader else "unknown"
        try:
            if layer is None:
                raise ValueError(_no_layer(next(iter(others.values())), keys, converted))
            if "weight" in tensors:
                others["weight"] = tensors["weight"]
            if not self._claim(key, others.get("weight", next(iter(others.values())))):
                return
            self._add_layer(path, key, layer, others)
        except ValueError as error:
            shape = weight_shape(layer) if layer else None
            self._refused[key] = LayerDescription(path, format, shape=shape, problem=str(error))
            self._converted.update(keys)  # So that they are not reported again, as missing.

    def _add_plain(self, header: Header, suffix: str, in_layer: bool) -> bool:
        """Returns false for a tensor that only a quantised layer could explain."""
        skeleton = self.skeleton
        keys, converted = skeleton.targets(header.name)
        is_quantized = _QUANTIZED_SUFFIX.fullmatch(suffix) is not None
        if not keys:
            if outer := self._enclosing_layer(header.name.rpartition(".")[0]):
                self._problems.append(f"{header}: is no part of {outer}")
                return True
            if unused.is_expected(skeleton, header.name):
                self.unused.add(header)
            elif unused.is_cache_scale(header.name):
                self._add_unapplied(header)
            elif is_quantized or (in_layer and self._reader):
                return False
            elif outer := self._enclosing_layer(header.name):
                self._problems.append(f"{header}: is no part of {outer}")
            else:
                self.unused.add(header)
                self._unknown.append(header.name)
            return True
        if (converted and is_quantized) or _holds_codes(header, skeleton.tensors[keys[0]]):
            return False
        if converted:
            self._converted.update(keys)
            # Several tensors may be fused into one key, so here only their names tell copies.
            name = header.name.removeprefix(f"{skeleton.model.base_model_prefix}.")
            self._claim(f"part {name}", header)
            for key in keys:
                self._parts.setdefault(key, header)
        elif self._claim(keys[0], header):
            self._sources[keys[0]] = header
            if (shape := skeleton.tensors[keys[0]].shape) != header.shape:
                self._problems.append(
                    f"{header}: the config makes its shape {list(shape)}, got {list(header.shape)}"
                )
        self.plain[header.name] = header
        return True

    def _claim(self, key: str, header: Header) -> bool:
        """Whether `header` is the only source of `key` so far. It is a problem if not."""
        original = self._originals.setdefault(key, header)
        if original is not header:
            self._problems.append(f"{header}: is a second copy of {original.name}")
        return original is header

    def _enclosing_layer(self, name: str) -> str | None:
        """Names the linear layer or the quantised experts that `name` lies below, at any depth."""
        while name := name.rpartition(".")[0]:
            keys, _ = self.skeleton.targets(f"{name}.weight")
            if keys and self.skeleton.linear_layer(keys[0]):
                return f"the linear layer {name}"
            if self.stacks and self.skeleton.conversion(f"{name}.{DOWN}")[0] in self.stacks:
                return f"the experts {name}"
        return None

    def _add_layer(self, path: str, key: str, layer: nn.Module, headers: dict[str, Header]) -> None:
        if self._reader is None:
            header = next(iter(headers.values()))
            raise ValueError(f"{header}: is quantised, but no config says how")
        module_path = key.removesuffix(".weight")
        class_names = {"Linear", *(cls.__name__ for cls in type(layer).__mro__)}
        shape = weight_shape(layer)
        # AutoGPTQ gives every layer a bias, of zeros where the model has none.
        spare_bias = headers.get("bias")
        tensors = LayerTensors(path, module_path, class_names, shape, headers)
        tensors.untaken.pop("bias", None)
        stored = self._reader.read_layer(tensors)
        for suffix, header in list(tensors.untaken.items()):
            if unused.is_early_cache_scale(header.name):
                self._add_unapplied(tensors.untaken.pop(suffix))
        if stored is None and spare_bias is None and not tensors.untaken:
            scales = [header for suffix, header in headers.items() if suffix != "weight"]
            self._add_unapplied(*scales, is_in_layer=True)
            return
        if stored is None or tensors.untaken:
            stray = next(iter(tensors.untaken.values()), spare_bias)
            raise ValueError(f"{stray}: is no part of this {self._reader.method} layer")
        if path in self._scale_types and stored.outline.scale_type == torch.float32:
            stored.outline = stored.outline._replace(scale_type=self._scale_types[path])
        if spare_bias:
            stored.zeros.append(spare_bias)
        if stored.loaded_outline.facts.has_squared_relu and not self._squared_relus.feeds(
            module_path
        ):
            raise ValueError(f"{tensors}: is saved as -relu2, but no squared ReLU feeds it")
        if self.skeleton.why_float(key):
            scales = [header for role, header in stored.arrays.items() if role.startswith("input")]
            scales += [h for side in stored.unapplied.values() for h in side["tensors"].values()]
            self._add_unapplied(*scales, is_in_layer=True)
            self.dequantized[key] = stored
            return
        with located(tensors):
            description = self._describe(path, stored.format, stored.loaded_outline, [stored])
        self.layers[key] = PlannedLayer(description, stored.loaded_outline, module_path, stored)

    def _describe(
        self,
        path: str,
        format: str,
        outline: Outline,
        stored: Sequence[StoredLayer] = (),
        experts: int = 0,
    ) -> LayerDescription:
        return LayerDescription(
            path,
            format,
            outline.scheme,
            (outline.n, outline.k),
            outline.packed_bytes(self._gpu, experts),
            act_order=outline.has_group_index,
            as_calibrated=not any(layer.notes for layer in stored),
            experts=experts,
        )

    def _find_missing(self, places: list[str]) -> None:
        skeleton = self.skeleton
        # A quantised head is no longer the embedding, whatever the config says.
        skeleton.ties = {a: b for a, b in skeleton.ties.items() if not {a, b} & self.layers.keys()}
        filled = (
            self._sources.keys() | self._converted | self.layers.keys() | self.dequantized.keys()
        )
        filled |= {source for key, source in skeleton.ties.items() if key in filled}
        filled |= {key for key, source in skeleton.ties.items() if source in filled}
        for key in skeleton.tensors:
            if key in filled or skeleton.is_optional(key):
                continue
            problem = f"{first_of(places)}: {key}: is missing"
            if layer := skeleton.linear_layer(key):
                path, shape = self._stored_path(key), weight_shape(layer)
                self._refused[key] = LayerDescription(path, "unknown", shape=shape, problem=problem)
            else:
                self._problems.append(problem)

    def _add_scheme(self, scheme: str) -> None:
        skeleton = self.skeleton
        wanted = default_filter(skeleton.model)
        shared = {*skeleton.ties, *skeleton.ties.values()}
        left = []
        schemes: dict[str, str] = {}
        if SchemeFacts.of(scheme).has_squared_relu:
            paths = [path for path, _ in skeleton.model.named_modules()]
            schemes = self._squared_relus.schemes("the model", paths, scheme)
        for key in skeleton.tensors:
            module_path = key.removesuffix(".weight")
            layer = skeleton.linear_layer(key)
            if key.rpartition(".")[0] in skeleton.experts:
                continue
            if layer is None or skeleton.why_float(key):
                is_unusual = layer or skeleton.is_unusual_linear(key)
                if is_unusual and not skeleton.router(key):
                    left.append(key)
            elif key not in self._refused and wanted(module_path, layer):
                header = None if key in shared else self._sources.get(key)
                is_half = header.dtype == "F16" if header else self.dtype == torch.float16
                outline = _outline(schemes.get(module_path, scheme), weight_shape(layer), is_half)
                with located(module_path):
                    description = self._describe(self._stored_path(key), "float", outline)
                self.layers[key] = PlannedLayer(
                    description, outline, module_path, header, is_conv1d(layer)
                )
        if left:
            self.notes.append(
                f"{first_of(left)} stays float: the model keeps it in float32, or uses it "
                "otherwise than as a linear layer"
            )
        self._add_scheme_to_experts(scheme_for_experts(scheme))
        if not self.layers and not self.stacks and not self.problems:
            self._problems.append("a scheme needs linear layers to quantise, got a model with none")

    def _add_scheme_to_experts(self, scheme: str) -> None:
        """For those that are not read a stack at a time."""
        left: dict[str, list[str]] = defaultdict(list)
        for path, form in self.skeleton.experts.items():
            if not (isinstance(form, Form) and self._may_quantize(path)):
                reason = form if isinstance(form, str) else "the model keeps it in float32"
                left[reason].append(path)
                continue
            for key in (f"{path}.{name}" for name in STACKS):
                if key not in self.stacks and key not in self._refused:
                    count, n, k = form.shape(self.skeleton.tensors[key])
                    outline = _outline(scheme, (n, k), self.dtype == torch.float16)
                    with located(key):
                        description = self._describe(key, "float", outline, experts=count)
                    self.stacks[key] = PlannedStack(description, outline, None)
        self.notes += [f"{first_of(paths)} stays float: {why}" for why, paths in left.items()]

    def _add_notes(self) -> None:
        paths: dict[str, list[str]] = defaultdict(list)
        planned: list[PlannedLayer | PlannedStack] = [*self.layers.values(), *self.stacks.values()]
        for each in planned:
            for note in dict.fromkeys(n for layer in each.quantized_layers for n in layer.notes):
                paths[note].append(each.description.path)
        for key in self.dequantized:
            reason = self.skeleton.why_float(key)
            paths[f"{reason}, so it is dequantised, and will be saved so"].append(key)
        self.notes += [f"{first_of(each)}: {note}" for note, each in paths.items()]
        if self._unapplied_scales:
            self.notes.append(
                f"{first_of(self._unapplied_scales)} is a scale for the attention cache, or for "
                "other values that stay float. It is not applied, and is kept for saving"
            )
        if self._unknown:
            self.notes.append(
                f"{first_of(self._unknown)} is no part of the model that the config describes. "
                "It is kept for saving"
            )

    def _stored_path(self, key: str) -> str:
        return (self.stored_name(key) or key).removesuffix(".weight")


def _outline(scheme: str, shape: tuple[int, int], is_half: bool) -> Outline:
    """Of what `quantize` will make."""
    scale_type = torch.float16 if is_half else torch.bfloat16
    return Outline(scheme, *shape, scale_type, False, scheme == "nvfp4")


def _holds_codes(header: Header, target: torch.Tensor) -> bool:
    return target.is_floating_point() and header.dtype not in _PLAIN_TYPES


def _no_layer(header: Header, keys: list[str], converted: bool) -> str:
    if converted:
        cause = f"Transformers fuses or splits it into {keys[0]}, which needs floats"
    elif keys:
        cause = f"{keys[0]} is not the weight of a plain linear layer"
    else:
        cause = "the model has no linear layer at this path"
    return f"{header}: is a quantised tensor ({header.dtype}), but {cause}"
