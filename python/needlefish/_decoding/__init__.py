"""Makes a Transformers model's own `generate` fast."""

from pathlib import Path
from typing import TypeVar

from torch import nn

from needlefish._core.checks import require_type
from needlefish._core.library import ops
from needlefish._core.packed_weight import PackedWeight
from needlefish._fusion import join_layers
from needlefish._models.convert import pack_output_head
from needlefish._transformers.modules import generating_models

Model = TypeVar("Model", bound=nn.Module)

_HUGE_PAGE_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_LEAST_MOVED_BYTES = 2**17  # Moving a weight can fill the unused memory around it.


def optimize(model: Model, *, compile: bool = False) -> Model:
    """Prepares a model for generating text, in place, and returns it.

    It calls `fuse`. On the CPU it also packs a float output head, and asks Linux for huge pages.
    From then on, `model.generate` records one step of decoding over a static cache, and replays
    that for every later token: on a GPU, from a CUDA graph. In the recording, RMSNorms and residual
    sums move into the quantised layers beside them. The prompt, and any direct call of the model,
    run as before.

    Logits change only by rounding. Sampling, streamers, stop rules, padded batches and a
    `DynamicCache` that is passed in or returned all work. `disable_compile=True` makes one call run
    the model's own steps. So does each of these, with one warning that names it:

    - beam search, an assistant, another cache, autocast, or asking for attentions or hidden states;
    - a model with forward hooks, in training mode, or on several devices;
    - a model with an encoder, recurrent layers, or attention other than "sdpa" or "eager";
    - a forward that reads a tensor's values in Python, as dynamic rotary embeddings do.

    The static cache grows by 256 to 2048 tokens at a time, or by up to a quarter. A step is
    recorded, in about a second, for each size of cache and of batch, and again after a layer or a
    setting of the model has changed. The model holds its last static cache until it is moved,
    loaded or optimised again. That cache keeps tokens that have left a sliding window.

    Args:
        model: One of Transformers' models that can generate, or a module that holds one.
        compile: Also has `torch.compile` merge the small operators of a recording, such as the
            rotary embedding, and on the CPU it makes the step one C++ function. That needs a C++
            compiler. For each size of batch it takes about ten seconds on a GPU, and a minute or
            two on the CPU, unless PyTorch has cached the code.
    """
    require_type("optimize", "model", model, nn.Module)
    require_type("optimize", "compile", compile, bool)
    generators = generating_models(model)
    if not generators:
        raise TypeError(
            "optimize: model must be a Transformers model that can generate, got a "
            f"{type(model).__name__}; use fuse for any other"
        )
    # These import Transformers, which `import needlefish` must not.
    from needlefish._decoding.steps import Decoder
    from needlefish._transformers.generation import install

    join_layers(model)
    pack_output_head(model)
    _move_to_huge_pages(model)
    for generator in generators:
        install(generator, Decoder(compile))
    return model


def _move_to_huge_pages(model: nn.Module) -> None:
    """`pack` can give them only to large weights. Small ones can share them."""
    try:
        if "[never]" in _HUGE_PAGE_SETTING.read_text("ascii"):
            return
    except OSError:
        return
    for each in model.parameters():
        if isinstance(each, PackedWeight) and each.is_cpu and each.nbytes >= _LEAST_MOVED_BYTES:
            ops._move_to_huge_pages(each._bytes)
