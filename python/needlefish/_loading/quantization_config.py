"""The way into `from_pretrained` for code that calls Transformers' own loaders."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from needlefish._files.errors import located
from needlefish._loading import from_pretrained
from needlefish._loading.schemes import SchemeRules
from needlefish._transformers.quantizer import SelfLoadingConfig


# Pickles name this class: keep it importable from here.
class QuantizationConfig(SelfLoadingConfig):
    """Has Transformers load a model with `needlefish.from_pretrained`.

    Pass it as `quantization_config` to an `Auto` class or a model's class, or in the `model_kwargs`
    of `pipeline` or of sentence-transformers. Its arguments are those of `from_pretrained`. With
    none, it loads a quantised checkpoint as it is stored.

    Transformers lets no other package load a format that it knows. So the first use of this class
    wraps `PreTrainedModel.from_pretrained`, which changes nothing for calls without such a config.
    """

    activations: str | None = None  # An older pickle has none of its own.

    def __init__(
        self,
        scheme: str | None = None,
        *,
        ignore: Iterable[str] | None = None,
        layer_schemes: Mapping[str, str] | None = None,
        quantize_towers: bool = True,
        activations: str | None = None,
    ) -> None:
        with located("QuantizationConfig"):
            rules = SchemeRules.parse(scheme, ignore, layer_schemes, quantize_towers, activations)
        self.quant_method: Any = "needlefish"
        self.scheme = scheme
        self.ignore = list(rules.ignore)
        self.layer_schemes = dict(layer_schemes or {})
        self.quantize_towers = quantize_towers
        self.activations = activations

    def _load(self, model_class: Any, name: str | os.PathLike[str], **options: Any) -> Any:
        if (
            "gguf_file" in options
        ):  # The Auto classes have already made a config, which may be wrong.
            raise ValueError("QuantizationConfig: load a GGUF file with needlefish.from_pretrained")
        if Path(name).is_dir():
            options.pop("revision", None)  # Transformers ignores it for a folder.
        return from_pretrained(
            name,
            scheme=self.scheme,
            ignore=self.ignore,
            layer_schemes=self.layer_schemes,
            quantize_towers=self.quantize_towers,
            activations=self.activations,
            model_class=model_class,
            **options,
        )
