"""Chooses the scheme of each layer that is quantised as it loads."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property, partial

import torch

from needlefish._core.checks import either, require_type
from needlefish._core.quantized_weight import UNQUANTIZED, QuantizedWeight, quantize, with_scheme
from needlefish._core.scheme import NVFP4, Scheme, parse_scheme
from needlefish._files.errors import located
from needlefish._formats.common.stored import Arrays, Outline, StoredLayer
from needlefish._loading.skeleton import Skeleton
from needlefish._models.float_layers import default_filter
from needlefish._models.squared_relu import SquaredRelus, without_squared_relu
from needlefish._transformers.modules import tower_modules

# What a caller may ask of a checkpoint's activations, and a scheme that has them.
_ACTIVATIONS = {"a8": "w8a8", "a8-azp": "w8a8-azp", "afp8": "wfp8afp8"}


@dataclass(frozen=True)
class SchemeRules:
    """What the caller asked for. `from_pretrained` documents the arguments."""

    scheme: Scheme | None = None
    ignore: tuple[str, ...] = ()
    layer_schemes: Mapping[str, Scheme] = field(default_factory=dict)
    quantize_towers: bool = True
    activations: Scheme | None = None  # Only what it says of x counts.

    @staticmethod
    def parse(
        scheme: str | None,
        ignore: Iterable[str] | None = None,
        layer_schemes: Mapping[str, str] | None = None,
        quantize_towers: bool = True,
        activations: str | None = None,
        *,
        calibrates: bool = False,
    ) -> "SchemeRules":
        patterns = (ignore,) if isinstance(ignore, str) else tuple(ignore or ())
        layer_schemes = {} if layer_schemes is None else layer_schemes
        require_type("from_pretrained", "layer_schemes", layer_schemes, Mapping)
        require_type("from_pretrained", "quantize_towers", quantize_towers, bool)
        for pattern in (*patterns, *layer_schemes):
            require_type("from_pretrained", "a pattern", pattern, str)
        rules = SchemeRules(
            None if scheme is None else _parse_scheme(scheme, calibrates),
            patterns,
            {pattern: _parse_scheme(each, calibrates) for pattern, each in layer_schemes.items()},
            quantize_towers,
            None if activations is None else _parse_activations(activations),
        )
        if rules.activations and rules.quantizes:
            raise ValueError(f"a scheme has its own activations, got {activations!r} beside one")
        if patterns and not (rules.quantizes or rules.activations):
            raise ValueError(f"ignore needs a scheme to leave layers out of, got {list(patterns)}")
        return rules

    @property
    def quantizes(self) -> bool:
        return self.scheme is not None or bool(self.layer_schemes)


class SchemeChoice:
    """Applies the rules to one model."""

    def __init__(self, rules: SchemeRules, skeleton: Skeleton) -> None:
        self._unmatched = dict.fromkeys([*rules.ignore, *rules.layer_schemes])  # So far.
        self._rules, self._skeleton, self._model = rules, skeleton, skeleton.model
        self._is_usual = default_filter(self._model)
        self._towers = set() if rules.quantize_towers else tower_modules(self._model)
        self._by_relu_scheme: dict[Scheme, dict[str, Scheme]] = {}

    @cached_property
    def squared_relus(self) -> SquaredRelus:
        return SquaredRelus(self._model)

    def for_linear(self, path: str, stored_path: str) -> Scheme | None:
        """Returns None for a layer that stays as it is."""
        scheme = self._choose(path, [path, stored_path])
        if scheme is None or not scheme.has_squared_relu:
            return scheme
        if scheme not in self._by_relu_scheme:
            paths = [path for path, _ in self._model.named_modules()]
            self._by_relu_scheme[scheme] = self.squared_relus.schemes("the model", paths, scheme)
        return self._by_relu_scheme[scheme][path]

    def for_experts(self, path: str, stored_paths: Mapping[str, str]) -> dict[str, Scheme]:
        """The scheme of each stack, by its key. They are quantised all together or not at all."""
        chosen = {key: self._choose(path, [key, stored]) for key, stored in stored_paths.items()}
        schemes = {key: without_squared_relu(each) for key, each in chosen.items() if each}
        return schemes if len(schemes) == len(chosen) else {}

    def for_inputs(self, key: str, stored_path: str) -> Scheme | None:
        """The activations that are asked for a weight that is stored quantised."""
        asked = self._rules.activations
        if not asked or self._matching(
            self._rules.ignore, [key.removesuffix(".weight"), stored_path]
        ):
            return None
        if self._skeleton.embedding(key):  # They matter to a tied head, and look-ups allow no FP8.
            is_tied = key in self._skeleton.ties.values()
            return asked if is_tied and not asked.has_fp8_activations else None
        return asked

    def notes(self) -> list[str]:
        """What to warn of, once every layer has been asked about."""
        return [f"the pattern {pattern!r} matches no layer" for pattern in self._unmatched]

    def _choose(self, module_path: str, names: list[str]) -> Scheme | None:
        rules, module = self._rules, self._model.get_submodule(module_path)
        ignoring, giving = (
            self._matching(rules.ignore, names),
            self._matching(rules.layer_schemes, names),
        )
        if ignoring:
            return None
        if not self._is_usual(module_path, module):  # A head or a router must be named itself.
            own_names = set(map(_last_name, names))
            giving = [pattern for pattern in giving if _last_name(pattern) in own_names]
            return rules.layer_schemes[giving[0]] if giving else None
        if giving:
            return rules.layer_schemes[giving[0]]
        return None if module in self._towers else rules.scheme

    def _matching(self, patterns: Iterable[str], names: list[str]) -> list[str]:
        found = [p for p in patterns if any(fnmatchcase(f".{n}.", f"*.{p}.*") for n in names)]
        for pattern in found:
            self._unmatched.pop(pattern, None)
        return found


def outline_of(scheme: Scheme, shape: tuple[int, int], is_half: bool) -> Outline:
    """The outline of what `quantize` will make."""
    scale_type = scheme.scale_type or (torch.float16 if is_half else torch.bfloat16)
    return Outline(scheme, *shape, scale_type, False, scheme == NVFP4)


def requantize(layer: StoredLayer, scheme: Scheme) -> None:
    """Makes an FP8 layer decode to `scheme`. Rounding fewer bits again would lose too much."""
    if not layer.scheme.has_fp8_weights:
        raise ValueError(
            f"{layer}: a scheme needs a float or FP8 layer, got a {layer.format} one in "
            f"{layer.scheme}; ignore leaves a layer as it is stored"
        )
    layer.decoder = partial(_requantized, copy.copy(layer))
    outline = outline_of(scheme, (layer.n, layer.k), is_half=False)
    layer.scheme, _, _, layer.scale_type, layer.has_group_index, layer.has_channel_scales = outline
    layer.other_schemes, layer.unapplied, layer.notes = [], {}, []
    layer.row_axes = {}  # Experts are quantised one by one, so that they share no scale.


def _requantized(stored: StoredLayer, layer: StoredLayer, arrays: Arrays) -> QuantizedWeight:
    assert stored.decoder is not None
    return quantize(stored.decoder(stored, arrays).dequantize(), str(layer.scheme))


def quantize_inputs(layer: StoredLayer, like: Scheme) -> None:
    """Gives a layer the activations of `like`, unless it quantises its own."""
    if layer.scheme.quantizes_activations:
        return
    assert layer.decoder is not None
    layer.decoder = partial(_with_inputs, layer.decoder, layer.scheme, layer.other_schemes)
    with located(f"{layer}: in {layer.scheme}, it needs ignore, since activations cannot apply"):
        layer.scheme = _with_activations(layer.scheme, like).checked()
    layer.other_schemes = [_with_activations(each, like) for each in layer.other_schemes]


def _with_inputs(
    decoder: Callable[[StoredLayer, Arrays], QuantizedWeight],
    scheme: Scheme,
    other_schemes: list[Scheme],
    layer: StoredLayer,
    arrays: Arrays,
) -> QuantizedWeight:
    stored = copy.copy(layer)
    stored.scheme, stored.other_schemes = scheme, other_schemes
    weight = decoder(stored, arrays)
    layer.surprise = stored.surprise
    return with_scheme(weight, _with_activations(Scheme.parse(weight.scheme), layer.scheme))


def _with_activations(scheme: Scheme, like: Scheme) -> Scheme:
    has_zero_points = like.has_activation_zero_points
    return replace(scheme, activation=like.activation, has_activation_zero_points=has_zero_points)


def _parse_activations(text: str) -> Scheme:
    require_type("from_pretrained", "activations", text, str)
    if text not in _ACTIVATIONS:
        raise ValueError(f"activations must be {either(_ACTIVATIONS)}, got {text!r}")
    return Scheme.parse(_ACTIVATIONS[text])


def _parse_scheme(text: str, calibrates: bool) -> Scheme:
    scheme = parse_scheme("from_pretrained", text)
    if scheme.has_input_scale and not calibrates:
        raise ValueError(
            f"a scheme must not have a static scale, which comes from calibration, got {text}; "
            "`needlefish quantize --calibrate` makes such a checkpoint"
        )
    if text == UNQUANTIZED:
        raise ValueError(f"a scheme must quantise, got {text}; use quantize_ on the loaded model")
    return scheme


def _last_name(path: str) -> str:
    return path.rpartition(".")[2]
