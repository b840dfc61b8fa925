"""Finds a checkpoint's quantisation settings, and the reader for them."""

from collections.abc import Callable
from typing import Any

from needlefish.checkpoints._awq import AwqReader
from needlefish.checkpoints._compressed_tensors import CompressedTensorsReader
from needlefish.checkpoints._fp8 import make_fp8_reader
from needlefish.checkpoints._gptq import GptqReader
from needlefish.checkpoints._mxfp4 import Mxfp4Reader
from needlefish.checkpoints._qqq import QqqReader
from needlefish.checkpoints._settings import Settings
from needlefish.checkpoints._source import CONFIG, Folder
from needlefish.checkpoints._stored import Reader

KEYS = ("quantization_config", "compression_config")
FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")

_READERS: dict[str, Callable[[Settings], Reader]] = {
    "gptq": GptqReader,
    "awq": AwqReader,
    "compressed-tensors": CompressedTensorsReader,
    "fp8": make_fp8_reader,
    "qqq": QqqReader,
    "mxfp4": Mxfp4Reader,
}

# With any of these, the stored weights alone are not the model, in whatever method.
_RUN_TIME_STEPS = {
    "transform_config": "rotations",  # compressed-tensors
    "rotation": "rotations",  # GPTQModel
    "adapter": "adapters",
    "rotation_config": "rotations",  # AutoRound
    "spinquant_config": "rotations",
}


def find_settings(source: Folder, config: dict[str, Any]) -> Settings | None:
    """None for a float checkpoint."""
    outer = Settings(config, source.place(CONFIG))
    found = [
        settings
        for section in (outer, outer.section("text_config"))
        for key in KEYS
        if section and (settings := section.section(key))
    ]
    for file in FILES:
        if values := source.read_json(file):
            found.append(Settings(values, source.place(file)))
    return Settings(found[0].values, found[0].place, found[1:]) if found else None


def make_reader(settings: Settings) -> Reader:
    if settings.place.endswith("hf_quant_config.json"):
        raise ValueError(f"{settings.place}: the method 'modelopt' is not read")
    for key, steps in _RUN_TIME_STEPS.items():
        if settings.get(key):
            settings.refuse(key, f"empty, since run-time {steps} are not applied")
    if str(settings.get("quant_method")).lower() in ("compressed_tensors", "sparseml"):
        return CompressedTensorsReader(settings)  # Its earlier names.
    method = settings.word("quant_method", "method", allowed=_READERS, default=None)
    return _READERS[method or _implied_method(settings)](settings)


def _implied_method(settings: Settings) -> str:
    if any(settings.get(key) is not None for key in ("config_groups", "sparsity_config")):
        return "compressed-tensors"
    if settings.get("zero_point") is not None:
        return "awq"
    if settings.get("bits", "w_bit", "wbits") is not None:
        return "gptq"
    settings.refuse("quant_method", f"one of {', '.join(_READERS)}")
