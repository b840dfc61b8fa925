"""Python's Scheme has the fields of C++'s, and C++ spells it."""

from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import needlefish as nf
from needlefish._core.scheme import FP8, INTEGERS, MXFP4, NVFP4, Scheme


@pytest.mark.parametrize(
    ("text", "scheme"),
    [
        ("w2a16-g64-zp", Scheme(INTEGERS[2], group_size=64, zero_points="integer")),
        ("w3a4-t-fzp", Scheme(INTEGERS[3], "int4", zero_points="float", per_tensor=True)),
        ("w4a8-as-2of4", Scheme(INTEGERS[4], "int8", has_input_scale=True, sparsity="weights")),
        ("w8a8-azp", Scheme(INTEGERS[8], "int8", has_activation_zero_points=True)),
        (
            "wfp8afp8-b64x256-ag128",
            Scheme(FP8, "fp8", 256, block_rows=64, activation_group_size=128),
        ),
        ("wfp8afp8-a2of4-relu2", Scheme(FP8, "fp8", sparsity="activations", has_squared_relu=True)),
        ("mxfp4", replace(NVFP4, group_size=32)),
    ],
)
def test_each_field_has_its_spelling(text, scheme):
    assert (Scheme.parse(text), str(scheme)) == (scheme, text)


@pytest.mark.parametrize(
    "scheme", [replace(MXFP4, activation="int8"), Scheme(FP8, zero_points="integer")], ids=str
)
def test_a_scheme_that_does_not_exist_is_refused_by_name(scheme):
    with pytest.raises(ValueError, match=f"got .?{scheme}"):
        scheme.checked()


def test_a_traced_gradient_does_not_record_the_reading_of_its_scheme():
    weight = nf.pack(nf.quantize(torch.ones(8, 64), "w4a16-g32"))
    Scheme.parse.cache_clear()
    Scheme.of_layout.cache_clear()
    x = torch.ones(2, 64, requires_grad=True)
    graph = make_fx(lambda x: torch.autograd.grad(nf.linear(x, weight).sum(), x))(x).graph
    ours = [name for node in graph.nodes if (name := str(node.target)).startswith("needlefish.")]
    assert ours == ["needlefish.linear.default", "needlefish._dense_weight.default"]
