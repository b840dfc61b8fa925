"""What `needlefish quantize --calibrate` adds: a text, calibration, and a measure of the loss."""

import gc
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from needlefish._calibration import require_supported
from needlefish._calibration.batches import read_batches
from needlefish._calibration.blocks import predict
from needlefish._calibration.progress import Progress
from needlefish._calibration.sampling import sample_text
from needlefish._core.checks import errors_of
from needlefish._decoding import optimize
from needlefish._loading import from_pretrained
from needlefish._models.convert import convert_layers
from needlefish.cli import _options, _quality
from needlefish.cli._models import Checkpoint

DEFAULT_TOKENS = 16384
WINDOW = 512
WINDOWS_IN_BATCH = 2

_HELD_OUT_WINDOWS = 2
_MOST_WINDOWS_SAMPLED_AT_ONCE = 48  # It bounds the cache of keys and values.


class Calibration:
    """The constructor gets the text, so that a bad one is refused before any long work."""

    def __init__(
        self, checkpoint: Checkpoint, text: Path | None, tokens: int, device: torch.device
    ) -> None:
        if (method := checkpoint.description.method) is not None:
            raise ValueError(f"quantize: --calibrate needs a float model, got one in {method}")
        model = checkpoint.plan.skeleton.model
        if getattr(model, "main_input_name", None) != "input_ids":
            raise ValueError(
                "quantize: --calibrate needs a model that reads text, got a "
                f"{type(model).__name__}; give needlefish.quantize_ batches of its inputs instead"
            )
        self._checkpoint, self._device = checkpoint, device
        weights = checkpoint.plan.weights.values()
        self._schemes = {each.module_path: each.outline.scheme for each in weights}
        self._forms = {each.module_path: each.form for each in weights if each.form}
        for each in weights:
            with errors_of("quantize"):
                require_supported(each.outline.scheme)
            if each.outline.scheme != self._schemes[each.module_path]:
                raise ValueError(
                    "quantize: --calibrate needs one scheme for a layer's experts, got two for "
                    + each.module_path
                )
        length = min(WINDOW, checkpoint.positions or WINDOW, tokens)
        count = -(-tokens // length) + _HELD_OUT_WINDOWS
        windows = self._sample(count, length) if text is None else self._read(text, count, length)
        held = min(_HELD_OUT_WINDOWS, len(windows) // 2)
        self.windows, self._held_out = windows[:-held], windows[-held:]
        if self.windows.numel() < tokens:
            warnings.warn(
                f"quantize: {text} has only {self.windows.numel()} tokens to calibrate on, of the "
                f"{tokens} that were wanted",
                stacklevel=1,
            )

    def quantize(self) -> Any:
        """Loads the float model into host memory, and returns it quantised."""
        _release_memory()
        model = from_pretrained(self._checkpoint.name, "cpu", self._checkpoint.description.dtype)
        (call,) = read_batches(model, [_inputs(model, self._held_out)])
        self._expected = _quality.first_output(predict(model, call, self._device)).cpu()
        batches = [_inputs(model, each) for each in self.windows.split(WINDOWS_IN_BATCH)]
        convert_layers(model, self._schemes, self._forms, {}, False, batches, self._device)
        return model

    @torch.inference_mode()
    def describe_loss(self, folder: Path) -> str:
        """Compares the saved checkpoint with the float model."""
        model = self._load(folder)
        output = model(**_inputs(model, self._held_out.to(model.device)))
        found = _quality.first_output(output).float().cpu()
        where = f"On {self._held_out.numel()} tokens that it was not calibrated on"
        if "logits" in output:
            divergence = _quality.divergence(found.flatten(0, -2), self._expected.flatten(0, -2))
            return f"{where}, its KL divergence from the float model is {divergence:.4f}."
        error = (found - self._expected).norm() / self._expected.norm()
        return f"{where}, its output differs from the float model's by {error:.1%}."

    def _sample(self, count: int, length: int) -> Tensor:
        """An 8-bit copy writes the text, which is faster and takes half the memory."""
        try:
            self._checkpoint.require_causal()
        except ValueError as error:
            raise ValueError(f"{error}; any other needs --text to calibrate on") from error
        tokenizer = self._checkpoint.tokenizer()
        with warnings.catch_warnings(), Progress() as progress:
            warnings.simplefilter("ignore")  # They would be of a model that is thrown away.
            scheme = "w8a16" if self._device.type == "cuda" else "w8a8-azp"
            model = optimize(self._load(self._checkpoint.name, scheme=scheme))
            rounds = -(-count // _MOST_WINDOWS_SAMPLED_AT_ONCE)
            advance = progress.task("Sampling text", rounds * length)
            sample = partial(sample_text, model, tokenizer, -(-count // rounds), length)
            return torch.cat([sample(seed, advance) for seed in range(rounds)])[:count]

    def _read(self, path: Path, count: int, length: int) -> Tensor:
        text, tokenizer = _quality.read_text(path, "quantize"), self._checkpoint.tokenizer()
        windows = _quality.make_windows(tokenizer, text, length, count * length, "quantize")
        whole = [window.inputs for window in windows if len(window.inputs) == length][:count]
        if len(whole) < 2:
            raise ValueError(
                f"quantize: --text must have over {2 * length} tokens, got fewer in {path}"
            )
        tokens = torch.stack(whole)
        self._checkpoint.require_known([int(tokens.max())])
        return tokens

    def _load(self, name: str | Path, **options: Any) -> Any:
        """What does not fit on a GPU runs on the CPU."""
        if self._device.type == "cpu":
            return from_pretrained(name, "cpu", _options.choose_type(None, self._device), **options)
        _release_memory()
        free, _ = torch.cuda.mem_get_info(self._device)
        limits: Any = {self._device.index: free * 3 // 4, "cpu": sys.maxsize}
        return from_pretrained(name, device_map="sequential", max_memory=limits, **options)


def _release_memory() -> None:
    """A model that was thrown away may still hold a GPU's memory, as may PyTorch's cache."""
    gc.collect()
    torch.cuda.empty_cache()


def _inputs(model: Any, tokens: Tensor) -> dict[str, Tensor]:
    names = ["input_ids", *(["decoder_input_ids"] if model.config.is_encoder_decoder else [])]
    return dict.fromkeys(names, tokens)
