"""A checkpoint's layers, by the names that vLLM gives them. Only their headers are read here."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from needlefish._core.scheme import Scheme
from needlefish._files.config import find_settings
from needlefish._files.header import FLOAT_TYPES, Header
from needlefish._files.source import CONFIG, open_source
from needlefish._files.tensors import read_headers
from needlefish._formats.registry import FORMATS, open_format

# vLLM loads these itself: biases, and the scales of its attention cache.
_LEFT_TO_VLLM = re.compile(r".*bias|(q|k|v|kv|prob)_(scale|zero_point)")
# vLLM writes these names of its own into some models' configs.
_RENAMED_METHODS = {"gpt_oss_mxfp4": "mxfp4", "deepseek_v4_fp8": "fp8"}


class Source(NamedTuple):
    """One linear layer of the checkpoint."""

    path: str
    headers: dict[str, Header]  # By suffix.
    divisors: str | None = None  # The name of a tensor that divides the layer's input.

    @property
    def is_float(self) -> bool:
        """Whether vLLM can load it alone. A float weight may have scales that were measured."""
        weight = self.headers.get("weight")
        has_scales = any("scale" in suffix for suffix in self.headers)
        return weight is not None and weight.dtype in FLOAT_TYPES and not has_scales

    @property
    def place(self) -> str:
        return next(iter(self.headers.values())).place

    def __str__(self) -> str:
        return f"{self.place}: {self.path}"


class Checkpoint:
    def __init__(self, model: str, revision: str | None, values: Mapping[str, Any]) -> None:
        folder = open_source(model, revision)
        # vLLM writes "" for a method that is not given.
        given = {key: value for key, value in values.items() if value != ""}
        if "quantization" in given:  # It adds a method of its own to ModelOpt's file.
            given.pop("quant_method", None)
        if method := _RENAMED_METHODS.get(str(given.get("quant_method"))):
            given["quant_method"] = method
        mlx = (folder.read_json(CONFIG) or {}).get("quantization")  # vLLM does not pass it on.
        settings = find_settings(folder, {"quantization_config": given, "quantization": mlx})
        served = ", ".join(format.name for format in FORMATS if format.is_served)
        rule = f"{model}: needlefish serves checkpoints of {served}"
        if settings is None:
            raise ValueError(f"{rule}, got a float one. `needlefish quantize` converts it")
        self.format = open_format(settings)
        if not self.format.is_served:
            raise ValueError(f"{rule}, got {self.format.name}")

        by_path: dict[str, dict[str, Header]] = defaultdict(dict)
        base_name = settings.values.get("model_file_base_name")
        for name, header in read_headers(folder, base_name, download=False).items():
            path, _, suffix = name.rpartition(".")
            is_cache_scale = suffix in self.format.cache_scale_suffixes
            if path and not is_cache_scale and not _LEFT_TO_VLLM.fullmatch(suffix):
                by_path[path][suffix] = header
        self._sources = {path: Source(path, headers) for path, headers in by_path.items()}
        for source in list(self._sources.values()):
            if source.headers.keys() == {self.format.divisor_suffix}:
                self._give_to_the_next_layer(source)
            elif variant := self.format.unserved_variant(source.headers):
                raise ValueError(
                    f"{source}: {variant} is not served, though from_pretrained loads it"
                )

    def _give_to_the_next_layer(self, divisors: Source) -> None:
        """That is the quantised layer beside them which has an input for each."""
        (header,) = divisors.headers.values()
        parent = divisors.path.rpartition(".")[0]
        fed = [
            source
            for path, source in self._sources.items()
            if path.rpartition(".")[0] == parent and header.shape in self._input_shapes(source)
        ]
        if len(fed) != 1 or header.dtype not in FLOAT_TYPES:
            raise ValueError(
                f"{header}: must have a float for each input of one quantised layer beside it"
            )
        self._sources[fed[0].path] = fed[0]._replace(divisors=header.name)

    def _input_shapes(self, source: Source) -> list[tuple[int]]:
        codes = [
            source.headers.get(s) for s, part in self.format.parts.items() if part.role == "codes"
        ]
        matrices = [header.shape for header in codes if header and len(header.shape) == 2]
        return [(k,) for shape in matrices for _, k in self.format.shapes_of(*shape)]

    def divided_layers(self) -> dict[str, str]:
        """The path of each layer whose input is divided, by the name of its divisors."""
        return {each.divisors: each.path for each in self._sources.values() if each.divisors}

    def rename(self, new_name: Callable[[str], str | None]) -> None:
        """Old names stay, since each part of a model may bring a renaming meant for that part."""
        self._sources |= {
            name.removesuffix(".weight"): source
            for path, source in self._sources.items()
            if (name := new_name(f"{path}.weight"))
        }

    def find(self, name: str) -> Source | None:
        # A model saved without its head lacks the first part of each name.
        return self._sources.get(name) or self._sources.get(name.partition(".")[2])


def latent_scheme(scheme: Scheme) -> Scheme:
    """The scheme of `kv_b_proj`. MLA gives it the identity as x, which a static scale rounds."""
    return replace(scheme, has_input_scale=False)
