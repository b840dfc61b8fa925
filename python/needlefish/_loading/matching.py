"""Gives every stored tensor a use and every tensor of the model a source, or says why not."""

from collections import defaultdict

import torch
from torch import nn

from needlefish._core.scheme import Scheme
from needlefish._files.errors import first_of, located
from needlefish._files.header import FLOAT_TYPES, Header
from needlefish._files.settings import Settings
from needlefish._formats.common.format import Format
from needlefish._formats.common.stored import StoredLayer
from needlefish._formats.common.writer import with_any_expert
from needlefish._formats.kept_settings import listed_tensors, narrow_scale_types
from needlefish._formats.registry import is_quantized_suffix
from needlefish._loading import unused
from needlefish._loading.description import LayerDescription
from needlefish._loading.divisors import find_activation
from needlefish._loading.plan import PLAIN_TYPES, Plan
from needlefish._loading.rearranged import Rearrangement
from needlefish._loading.schemes import (
    SchemeChoice,
    outline_of,
    quantize_inputs,
    requantize,
)
from needlefish._loading.stacks import FoundStack, common_outline, find_stacks
from needlefish._models.float_experts import DOWN, Form
from needlefish._models.float_layers import weight_shape


def match_tensors(
    plan: Plan,
    format: Format | None,
    headers: dict[str, Header],
    choice: SchemeChoice,
    settings: Settings | None,
) -> None:
    _Matcher(plan, format, choice, settings).match(headers, listed_tensors(settings))


class _Matcher:
    def __init__(
        self, plan: Plan, format: Format | None, choice: SchemeChoice, settings: Settings | None
    ) -> None:
        self._plan, self._skeleton = plan, plan.skeleton
        self._format, self._choice = format, choice
        self._scale_types = narrow_scale_types(settings)
        self._converted: set[str] = set()  # Keys that are not stored as they are.
        self._parts: dict[str, Header] = {}  # By key: a tensor that is split or fused into it.
        self._originals: dict[str, Header] = {}  # The first to be stored, for finding copies.
        self._unapplied_scales: list[str] = []
        self._unknown: list[str] = []
        self._rearranged: dict[tuple[str, ...], Rearrangement] = {}  # By the keys that each fills.

    def match(self, headers: dict[str, Header], listed: set[str]) -> None:
        skeleton = self._skeleton
        places = sorted({header.place for header in headers.values()})
        headers = self._set_aside(headers, listed)
        found = find_stacks(skeleton, headers)
        taken = {
            header.name
            for path in skeleton.experts
            for stack in self._add_experts(path, found)
            for header in stack.headers
        }
        by_path: dict[str, dict[str, Header]] = defaultdict(dict)
        for name, header in headers.items():
            path, _, suffix = name.rpartition(".")
            if name not in taken:
                by_path[path][suffix] = header
        for path, tensors in by_path.items():
            self._add_path(path, tensors)
        for keys, rearrangement in self._rearranged.items():
            self._add_rearranged(keys, rearrangement)
        for key, header in self._parts.items():
            self._claim(key, header)
        self._find_missing(places)
        self._add_notes()

    def _set_aside(self, headers: dict[str, Header], listed: set[str]) -> dict[str, Header]:
        """Takes draft layers, surplus ones and `listed` scales. Returns the other tensors."""
        drafts, surplus = unused.find_extra_layers(self._skeleton, headers.values())
        self._plan.unused.add(*drafts)
        if surplus:
            self._plan.other_problems.append(
                f"{first_of(list(map(str, surplus)))}: the config counts fewer layers, so the "
                "model has no linear layer or other module at this path"
            )
        for name, header in headers.items():
            if listed and with_any_expert(name) in listed:
                self._add_unapplied(header, is_in_layer=True)
        taken = self._plan.unused.headers.keys() | {header.name for header in surplus}
        return {name: header for name, header in headers.items() if name not in taken}

    def _add_unapplied(self, *scales: Header, is_in_layer: bool = False) -> None:
        self._plan.unused.add(*scales, is_unapplied=is_in_layer)
        self._unapplied_scales += [header.name for header in scales]

    def _add_experts(self, path: str, found: dict[str, FoundStack]) -> list[FoundStack]:
        """Returns the stacks that it takes. Transformers loads the others, as floats."""
        form = self._skeleton.experts[path]
        keys = self._skeleton.stack_keys(path)
        stacks = {key: found[key] for key in keys if key in found}
        is_quantized = not all(stack.is_float for stack in stacks.values())
        schemes = self._choice.for_experts(
            path, {k: stacks[k].path if k in stacks else k for k in keys}
        )
        if not is_quantized and not (
            schemes and self._plan.may_quantize_experts(path) and len(stacks) == 2
        ):
            self._plan.late_experts[path] = schemes
            return []
        for key in keys:
            stack = stacks.get(key)
            try:
                if stack is None:
                    raise ValueError(f"{next(iter(stacks.values())).place}: {key}: is missing")
                if not isinstance(form, Form):
                    raise ValueError(f"{stack}: needlefish cannot run these experts: {form}")
                self._add_stack(key, stack, form, schemes.get(key), is_quantized)
            except ValueError as error:
                self._plan.refused[key] = self._refusal(stack.path if stack else key, error)
        self._converted.update(keys)  # So that they are not reported as missing.
        return list(stacks.values())

    def _add_stack(
        self, key: str, found: FoundStack, form: Form, scheme: Scheme | None, is_quantized: bool
    ) -> None:
        """`scheme` is None for quantised experts that stay as they are stored."""
        if is_quantized and self._format is None:
            raise ValueError(f"{found}: its experts are quantised, but no config says how")
        experts = found.experts(form)
        if f"{key}_bias" in self._skeleton.tensors and (biases := found.take_biases(experts, form)):
            self._add_plain(biases, "bias", in_layer=False)
        layers = [layer for each in experts for layer in each]
        _, n, k = form.shape(self._skeleton.tensors[key])
        inputs = self._choice.for_inputs(key, found.path)
        for layer in layers:
            if not is_quantized:
                layer.arrays["codes"] = layer.take("weight", FLOAT_TYPES, (layer.n, layer.k))
                for stray in layer.untaken.values():
                    raise ValueError(f"{stray}: is no part of a float expert")
                continue
            weight = layer.untaken.get("weight")
            if weight is None or weight.dtype not in FLOAT_TYPES:
                self._read(layer)
            if not layer.is_quantized:
                raise ValueError(
                    f"{layer}: is float, but other weights of its layer's experts are not"
                )
            if scheme is not None:
                requantize(layer, scheme)
            elif inputs:
                quantize_inputs(layer, inputs)
        if is_quantized or scheme is None:
            outline = common_outline(layers)._replace(n=n)
        else:
            is_half = layers[0].arrays["codes"].dtype == "F16"
            outline = outline_of(scheme, (n, k), is_half)
        with located(found):
            self._plan.add_weight(key, found.path, outline, experts)

    def _add_path(self, path: str, tensors: dict[str, Header]) -> None:
        skeleton = self._skeleton
        keys, converted = skeleton.targets(f"{path}.weight")
        if self._format and not keys and tensors.keys() == {self._format.divisor_suffix}:
            (header,) = tensors.values()
            if activation := find_activation(skeleton, path, header):
                self._plan.divisors[activation] = header
                return
        layer = skeleton.matrix_owner(keys[0]) if keys and not converted else None
        has_codes = "weight" in tensors and tensors["weight"].dtype not in PLAIN_TYPES
        if keys and not converted and (has_codes or any(map(is_quantized_suffix, tensors))):
            layer = layer or skeleton.embedding(keys[0])
        is_rearranged = converted and all(map(skeleton.linear_layer, keys))
        others = {}
        for suffix, header in tensors.items():
            if not self._add_plain(header, suffix, in_layer=layer is not None or is_rearranged):
                others[suffix] = header
        if all(unused.is_early_cache_scale(header.name) for header in others.values()):
            self._add_unapplied(*others.values())
            return
        if is_rearranged:
            self._rearranged.setdefault(tuple(keys), Rearrangement(skeleton, keys)).stored[path] = (
                others
            )
            return
        key = keys[0] if keys and not converted else path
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
            self._plan.refused[key] = self._refusal(path, error, shape)
            self._converted.update(keys)  # So that they are not reported again, as missing.

    def _add_rearranged(self, keys: tuple[str, ...], rearrangement: Rearrangement) -> None:
        sources = rearrangement.sources()
        try:
            for source in sources:
                self._read(source)
            for key, layer in rearrangement.layers(sources).items():
                if self._claim(key, layer.arrays["codes"]):
                    self._add_quantized(key, layer, stored_path=sources[0].path)
        except ValueError as error:
            self._plan.refused[keys[0]] = self._refusal(sources[0].path, error)
            self._converted.update(keys)

    def _refusal(
        self, path: str, error: ValueError, shape: tuple[int, int] | None = None
    ) -> LayerDescription:
        format = self._format.name if self._format else "unknown"
        return LayerDescription(path, format, shape=shape, problem=str(error))

    def _add_plain(self, header: Header, suffix: str, in_layer: bool) -> bool:
        """Returns false for a tensor that only a quantised layer could explain."""
        skeleton = self._skeleton
        keys, converted = skeleton.targets(header.name)
        is_quantized = is_quantized_suffix(suffix)
        if not keys:
            if outer := self._enclosing_layer(header.name.rpartition(".")[0]):
                self._plan.other_problems.append(f"{header}: is no part of {outer}")
                return True
            if unused.is_expected(skeleton, header.name):
                self._plan.unused.add(header)
            elif unused.is_cache_scale(header.name):
                self._add_unapplied(header)
            elif is_quantized or (in_layer and self._format):
                return False
            elif outer := self._enclosing_layer(header.name):
                self._plan.other_problems.append(f"{header}: is no part of {outer}")
            else:
                self._plan.unused.add(header)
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
            self._plan.sources[keys[0]] = header
            if (shape := skeleton.tensors[keys[0]].shape) != header.shape:
                self._plan.other_problems.append(
                    f"{header}: the config makes its shape {list(shape)}, got {list(header.shape)}"
                )
        self._plan.plain[header.name] = header
        return True

    def _claim(self, key: str, header: Header) -> bool:
        """Whether `header` is the only source of `key` so far. It is a problem if not."""
        original = self._originals.setdefault(key, header)
        if original is not header:
            self._plan.other_problems.append(f"{header}: is a second copy of {original.name}")
        return original is header

    def _enclosing_layer(self, name: str) -> str | None:
        """Names the linear layer or the quantised experts that `name` lies below, at any depth."""
        while name := name.rpartition(".")[0]:
            keys, _ = self._skeleton.targets(f"{name}.weight")
            if keys and self._skeleton.linear_layer(keys[0]):
                return f"the linear layer {name}"
            key = self._skeleton.key_of(f"{name}.{DOWN}") if self._skeleton.experts else None
            if key in self._plan.weights and self._plan.weights[key].form:
                return f"the experts {name}"
        return None

    def _add_layer(
        self, path: str, key: str, module: nn.Module, headers: dict[str, Header]
    ) -> None:
        class_names = {cls.__name__ for cls in type(module).__mro__}
        class_names |= set() if self._skeleton.embedding(key) else {"Linear"}
        module_path = key.removesuffix(".weight")
        layer = StoredLayer(path, weight_shape(module), headers, module_path, class_names)
        self._read(layer)
        if layer.is_quantized:
            self._add_quantized(key, layer, stored_path=path)
        else:
            scales = [header for suffix, header in headers.items() if suffix != "weight"]
            self._add_unapplied(*scales, is_in_layer=True)

    def _add_quantized(self, key: str, layer: StoredLayer, stored_path: str) -> None:
        if self._skeleton.why_dequantized(key, layer.outline):
            scales = [header for role, header in layer.arrays.items() if role.startswith("input")]
            scales += [h for side in layer.unapplied.values() for h in side["tensors"].values()]
            self._add_unapplied(*scales, is_in_layer=True)
            self._plan.dequantized[key] = layer
        else:
            if scheme := self._choice.for_linear(layer.module_path, stored_path):
                requantize(layer, scheme)
            elif inputs := self._choice.for_inputs(key, stored_path):
                quantize_inputs(layer, inputs)
            with located(layer):
                self._plan.add_weight(key, layer.path, layer.outline, [[layer]])

    def _read(self, layer: StoredLayer) -> None:
        """Has the format take the tensors of a linear layer, or of a projection of an expert."""
        if self._format is None:
            header = next(iter(layer.untaken.values()))
            raise ValueError(f"{header}: is quantised, but no config says how")
        self._format.read(layer, may_stay=lambda header: unused.is_early_cache_scale(header.name))
        self._add_unapplied(*layer.untaken.values())
        if layer.scale_type == torch.float32:
            layer.scale_type = self._scale_types.get(layer.path, layer.scale_type)
        if layer.scheme.has_squared_relu and not self._choice.squared_relus.feeds(
            layer.module_path
        ):
            raise ValueError(f"{layer}: is saved as -relu2, but no squared ReLU feeds it")

    def _find_missing(self, places: list[str]) -> None:
        skeleton = self._skeleton
        # A quantised head is no longer the embedding, whatever the config says.
        linear = {key for key, weight in self._plan.weights.items() if weight.form is None}
        self._plan.tied_embeddings = set(
            filter(skeleton.embedding, linear & {*skeleton.ties.values()})
        )
        self._plan.tied_embeddings -= {b for a, b in skeleton.ties.items() if a in self._originals}
        untied = linear - self._plan.tied_embeddings
        skeleton.ties = {a: b for a, b in skeleton.ties.items() if not {a, b} & untied}
        filled = (
            self._plan.sources.keys() | self._converted | linear | self._plan.dequantized.keys()
        )
        filled |= {source for key, source in skeleton.ties.items() if key in filled}
        filled |= {key for key, source in skeleton.ties.items() if source in filled}
        for key in skeleton.tensors:
            if key in filled or skeleton.is_optional(key):
                continue
            if skeleton.is_in_new_head(key):
                self._plan.new_keys.append(key)
                continue
            problem = f"{first_of(places)}: {key}: is missing"
            if layer := skeleton.linear_layer(key):
                path, shape = self._plan.stored_path(key), weight_shape(layer)
                self._plan.refused[key] = LayerDescription(
                    path, "unknown", shape=shape, problem=problem
                )
            else:
                self._plan.other_problems.append(problem)

    def _add_notes(self) -> None:
        if self._unapplied_scales:
            self._plan.notes.append(
                f"{first_of(self._unapplied_scales)} is a scale for the attention cache, or for "
                "other values that stay float. It is not applied, and is kept for saving"
            )
        if self._plan.new_keys:
            self._plan.notes.append(
                f"{first_of(self._plan.new_keys)} is not in the checkpoint, which was saved for "
                "another task. It has random values, and must be trained"
            )
        if self._unknown:
            self._plan.notes.append(
                f"{first_of(self._unknown)} is no part of the model that the config describes. "
                "It is kept for saving"
            )


def _holds_codes(header: Header, target: torch.Tensor) -> bool:
    return target.is_floating_point() and header.dtype not in PLAIN_TYPES


def _no_layer(header: Header, keys: list[str], converted: bool) -> str:
    if converted:
        cause = f"Transformers fuses or splits it into {keys[0]}, which needs floats"
    elif keys:
        cause = f"{keys[0]} is not the weight of a plain linear layer"
    else:
        cause = "the model has no linear layer at this path"
    return f"{header}: is a quantised tensor ({header.dtype}), but {cause}"
