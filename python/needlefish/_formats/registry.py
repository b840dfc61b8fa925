"""Chooses the reader for a checkpoint's quantisation settings."""

from collections.abc import Callable

from needlefish._files.settings import Settings
from needlefish._formats.awq import AwqReader
from needlefish._formats.common.stored import Reader
from needlefish._formats.compressed_tensors.reader import CompressedTensorsReader
from needlefish._formats.fp8 import make_fp8_reader
from needlefish._formats.gptq import GptqReader
from needlefish._formats.mxfp4 import Mxfp4Reader
from needlefish._formats.qqq import QqqReader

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
