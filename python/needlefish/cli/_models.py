"""Hugging Face models, as the commands use them.

Methods import their work when called: Transformers takes seconds, which other commands are spared.
"""

import sys
from collections import Counter
from collections.abc import Iterable
from json import JSONDecodeError
from typing import Any

import torch

from needlefish._core.experts import Experts
from needlefish._core.module import Linear
from needlefish._files.errors import first_of, located
from needlefish._loading import from_pretrained
from needlefish._transformers.modules import is_model
from needlefish.cli._errors import failing_as
from needlefish.cli._options import DEFAULT_SCHEME
from needlefish.cli._terminal import report

_TOKENIZER_JSON = ("tokenizer_config.json", "tokenizer.json", "vocab.json")
_TOKENIZER_FILES = (*_TOKENIZER_JSON, "tokenizer.model", "vocab.txt", "spiece.model")


class Checkpoint:
    """A model as it would be loaded. Only `load` downloads weights that are not in GGUF."""

    def __init__(
        self,
        operation: str,
        name: str,
        device: torch.device,
        dtype: torch.dtype | None,
        scheme: str | None = None,
        calibrates: bool = False,
        **layer_options: Any,
    ) -> None:
        import transformers

        from needlefish._loading.gguf import GgufSource, open_checkpoint
        from needlefish._loading.request import make_plan
        from needlefish._loading.schemes import SchemeRules
        from needlefish._loading.skeleton import ModelOptions

        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        self.name, self.scheme = name, scheme
        self._operation, self._device, self._layer_options = operation, device, layer_options
        with located(operation):
            rules = SchemeRules.parse(scheme, calibrates=calibrates, **layer_options)
            self.source, gpu = open_checkpoint(name), device.type == "cuda"
            self.plan = make_plan(self.source, gpu, dtype, rules, ModelOptions(), download=False)
        self._gguf = self.source if isinstance(self.source, GgufSource) else None
        self.description = self.plan.describe()
        self._skeleton = self.plan.skeleton.model

    @staticmethod
    def quantized(
        operation: str,
        name: str,
        device: torch.device,
        dtype: torch.dtype | None,
        scheme: str | None,
        activations: str | None = None,
    ) -> "Checkpoint":
        """One that will load, in the default scheme if it is float and is given none."""
        checkpoint = Checkpoint(operation, name, device, dtype, scheme, activations=activations)
        checkpoint.require_loadable()
        if scheme is None and checkpoint.description.method is None:
            return Checkpoint.quantized(operation, name, device, dtype, DEFAULT_SCHEME)
        return checkpoint

    @property
    def positions(self) -> int | None:
        """The longest input that the model takes, if it has a limit."""
        return getattr(self._skeleton.config.get_text_config(), "max_position_embeddings", None)

    @property
    def vocabulary_size(self) -> int:
        return int(self._skeleton.config.get_text_config().vocab_size)

    def require_loadable(self) -> None:
        """Prints every reason if there are several, and raises with the first."""
        problems = self.description.problems
        if len(problems) > 1:
            for problem in problems:
                report(problem)
        if problems:
            raise ValueError(f"{self._operation}: {self.name} will not load: {first_of(problems)}")

    def require_known(self, tokens: Iterable[int]) -> None:
        if (largest := max(tokens)) >= self.vocabulary_size:
            raise ValueError(
                f"{self._operation}: the tokenizer must keep to the model's {self.vocabulary_size} "
                f"tokens, got token {largest} from the one in {self.name!r}"
            )

    def require_causal(self) -> None:
        model = self._skeleton
        if not is_model(model) or not model.can_generate() or model.config.is_encoder_decoder:
            raise ValueError(
                f"{self._operation}: the model must be a causal language model, "
                f"got a {self.description.architecture} in {self.name!r}"
            )

    def has_tokenizer(self) -> bool:
        if self._gguf:
            return self._gguf.has_tokenizer
        return any(map(self.source.exists, _TOKENIZER_FILES))

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        if not self.has_tokenizer():  # Transformers might make up one with no vocabulary.
            raise ValueError(
                f"{self._operation}: the model must have a tokenizer, got none in {self.name!r}"
            )
        with failing_as(f"{self._operation}: the tokenizer in {self.name!r} cannot be loaded"):
            try:
                tokenizer: Any = (
                    self._gguf.tokenizer()
                    if self._gguf
                    else AutoTokenizer.from_pretrained(
                        self.name, config=self._skeleton.config, trust_remote_code=False
                    )
                )
            except JSONDecodeError:
                for file in _TOKENIZER_JSON:  # Our reader names the file that is damaged.
                    self.source.read_json(file)
                raise
        if isinstance(tokenizer.chat_template, str):  # A byte-order mark would enter each prompt.
            tokenizer.chat_template = tokenizer.chat_template.removeprefix("\ufeff")
        return tokenizer

    def load(self) -> Any:
        return from_pretrained(
            self.name,
            self._device,
            self.description.dtype,
            scheme=self.scheme,
            **self._layer_options,
        )


def name_layers(model: torch.nn.Module) -> str:
    """Returns text such as "12 layers in w4a16 and 2 layers in w8a16"."""
    counts = Counter(layer.weight.scheme for layer in model.modules() if isinstance(layer, Linear))
    names = [f"{n} layer{'s' if n > 1 else ''} in {scheme}" for scheme, n in counts.items()]
    if mixtures := sum(isinstance(layer, Experts) for layer in model.modules()):
        names.append(f"{mixtures} layer{'s' if mixtures > 1 else ''} of experts")
    return " and ".join(names)
