"""A checkpoint's layers, by the names that vLLM gives them. Only their headers are read here."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from needlefish._files.config import find_settings
from needlefish._files.source import open_source
from needlefish._files.tensors import FLOAT_TYPES, Header, read_headers
from needlefish._formats.registry import make_reader

_METHODS = ("gptq", "awq", "compressed-tensors", "fp8")

# vLLM loads these itself: biases, and the scales of its attention cache.
_LEFT_TO_VLLM = re.compile(r".*bias|(q|k|v|kv|prob)_(scale|zero_point)")


class Source(NamedTuple):
    """One linear layer of the checkpoint."""

    path: str
    headers: dict[str, Header]  # By suffix.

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
        settings = find_settings(folder, {"quantization_config": given})
        rule = f"{model}: needlefish serves checkpoints of {', '.join(_METHODS)}"
        if settings is None:
            raise ValueError(f"{rule}, got a float one. `needlefish quantize` converts it")
        self.reader = make_reader(settings)
        self.method = self.reader.method
        if self.method not in _METHODS:
            raise ValueError(f"{rule}, got {self.method}")

        by_path: dict[str, dict[str, Header]] = defaultdict(dict)
        base_name = settings.values.get("model_file_base_name")
        for name, header in read_headers(folder, base_name, download=False).items():
            path, _, suffix = name.rpartition(".")
            if suffix == "scale_packed":  # Its rows are tiled, and vLLM's models may reorder rows.
                raise ValueError(f"{header}: marlin-24 is not served; load it and save it again")
            is_cache_scale = self.method == "fp8" and suffix == "output_scale"
            if path and not is_cache_scale and not _LEFT_TO_VLLM.fullmatch(suffix):
                by_path[path][suffix] = header
        self._sources = {path: Source(path, headers) for path, headers in by_path.items()}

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


def latent_scheme(scheme: str) -> str:
    """Of `kv_b_proj`. MLA multiplies it by the identity, which a static scale would round."""
    return scheme.replace("-as", "")
