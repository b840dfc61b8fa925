"""`fuse` on forwards and layers that are written to mislead it."""

import copy
import importlib.util
import pickle
import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import needlefish as nf
from needlefish._fusion._layers import FusedLinear

pytestmark = pytest.mark.filterwarnings("ignore:fuse. joined nothing")

SOURCE = """
import functools
import torch
from torch import nn
from torch.nn import functional as F
from transformers.utils.deprecation import deprecate_kwarg

def doubled(function):
    return functools.wraps(function)(lambda *arguments: 2 * function(*arguments))

KEPT = []

def bump_kept(value=None):
    KEPT[-1].add_(1)

class Base(nn.Module):
    def forward(self, x):
        return x + 1

class Block(Base):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(32, 32) for _ in range(3))
        self.act, self.relu_ = nn.SiLU(), nn.ReLU(inplace=True)
        self.rate = 0.5
        self.h, self.norm = torch.zeros(3, 32), nn.LayerNorm(32)

    def keep(self, x):
        self.h = x

    def bump(self, value=None):
        self.h.add_(1)

    split = bump

    {decorator}
    def forward(self, x, other=None, *, scale=2):
        {body}
"""
GATED = "return self.c(self.act(self.a(x)) * self.b(x))"
THREE = "return self.a(x) - self.b(x) * 2 + self.c(x) * 3"


@pytest.fixture
def make(tmp_path, monkeypatch):
    def make(body, decorator=""):
        """Statements are separated by "; "."""
        path = tmp_path / f"block{len(list(tmp_path.glob('*.py')))}.py"
        path.write_text(SOURCE.format(body=body.replace("; ", "\n        "), decorator=decorator))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(importlib.sys.modules, path.stem, module)
        spec.loader.exec_module(module)
        return nf.quantize_(module.Block(), "w8a16-g16")

    return make


def results(block):
    x, other = torch.randn(2, 3, 32, generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        return [block(x.clone()), block(x.clone(), other), block(same := x.clone(), same)]


def fuse(block):
    """Checks that no result changes, and returns what was joined."""
    expected = results(block)
    torch.testing.assert_close(results(nf.fuse(block)), expected)
    wholes = [module for module in block.modules() if isinstance(module, FusedLinear)]
    return " ".join("".join(w.rows) + (f":{w.activation}" if w.activation else "") for w in wholes)


@pytest.mark.parametrize(
    ("body", "joined"),
    [
        (THREE, "abc"),
        ("return self.b(x).view(-1) * scale + self.a(x).view(-1)", "ba"),
        ("x = self.a(x); return self.b(x) - self.c(x)", "bc"),
        ("x = super().forward(x); p = self.relu_(self.a(x)); return p - self.b(x)", "ab"),
        ("y = x if other is None else other; return self.b(y) - self.c(y) + self.a(x)", "bc"),
        ("p = self.a(x); if other is None:;     p = self.b(x) - self.c(x); return p", "bc"),
        ("for _ in range(2):;     x = self.a(x) - self.b(x); return x", "ab"),
        ("return self.b(x) - self.c(x) + self.a(x) + self.a(x + 1)", "bc"),
        ("p = self.a(x) - self.b(x); y = x.mul_(2); return p + self.c(x)", "ab"),
        # The input changes, or might.
        ("p = self.a(x); x = x + 1; return p - self.b(x)", ""),
        ("p = self.a(x); x += 1; return p - self.b(x)", ""),
        ("p = self.a(x); x[0] = 1; return p - self.b(x)", ""),
        ("p = self.a(x); y = x.mul_(2); return p - self.b(x)", ""),
        ("y = x; p = self.a(x); y += 1; return p - self.b(x)", ""),
        ("p = self.a(x); p = x.view(-1); y = self.relu_(p); return self.b(x)", ""),
        ("y = x if other is None else other; return self.a(x) + self.relu_(y) + self.b(x)", ""),
        ("return torch.add(x, 1, out=x) + self.a(x) - self.b(x)", ""),
        ("return self.a(x) + (x := x + 1) - self.b(x)", ""),
        ("bump = lambda: x.add_(1); return self.a(x) + bump() - self.b(x)", ""),
        ("p = self.a(x); with torch.autocast('cpu'):;     return p - self.b(x)", ""),
        ("return sum(self.a(x) - self.b(x) for x in (x, x + 1))", ""),
        ("return self.a(x) if other is None else self.b(x)", ""),
        ("return self.a(x) - self.b(x) + F.linear(x, self.b.weight)", ""),
        ("return self.a(x) - self.b(x) + len(list(self.children()))", ""),
        # The module or a global leads to the input.
        ("self.h = x; p = self.a(x); r = self.relu_(self.h); return p - self.b(x)", ""),
        ("self.h = x; p = self.a(x); r = self.h; r = F.relu_(r); return p - self.b(x)", ""),
        ("self.h = x; p = self.a(x); r = self.h.neg_(); return p - self.b(x)", ""),
        ("x = self.h.copy_(x); p = self.a(x); _ = self.bump(); return p - self.b(x)", ""),
        ("self.keep(x); p = self.a(x); _ = self.bump(p); return p - self.b(x)", ""),
        ("KEPT.append(x); p = self.a(x); _ = bump_kept(p); return p - self.b(x)", ""),
        ("k = KEPT; k += [x]; p = self.a(x); _ = bump_kept(); return p - self.b(x)", ""),
        ("global KEPT; p = self.a(x); KEPT = [x]; _ = bump_kept(); return p - self.b(x)", ""),
        (
            "for _ in (0, 1):;     p = self.a(x);     _ = self.bump();     p = p - self.b(x)"
            ";     self.h = x; return p",
            "",
        ),
        ("p = self.a(x); _ = self.bump(p); q = self.b(x); return p - q", ""),
        ("p, g = torch.chunk(self.a(x), 2, -1); p = F.relu_(p); return p, self.b(x)", "ab"),
        ("p = self.a(x); y, _ = torch.chunk(x, 2, -1); y = F.relu_(y); return p - self.b(x)", ""),
        ("self.h = x; p = self.a(x); _ = self.split(); return p - self.b(x)", ""),
        ("p = F.dropout(self.a(x), self.rate, False); return p - self.b(x)", "ab"),
        ("p = self.a(x); _ = torch.relu_(self.h); return p - self.b(x)", ""),
        ("self.h = x; p = torch.tanh(self.norm(self.a(x))); return p - self.b(x)", "ab"),
        (f"x = self.norm(x); {GATED}", "ab:swiglu"),
        ("x = self.norm(x); return F.gelu(self.a(x)) * self.b(x)", "ab:geglu"),
        # Gating.
        (GATED, "ab:swiglu"),
        ("return self.a(x) * F.silu(self.b(x))", "ba:swiglu"),
        ("g = self.a(x); g = F.gelu(g); u = self.b(x); u = g * u; return u", "ab:geglu"),
        ("g, u = self.a(x).chunk(2, dim=-1); return self.act(g) * u", "a:swiglu"),
        ("g, u = self.a(x).chunk(2, dim=-1); return self.relu_(g) * u", ""),
        ("u, g = self.a(x).chunk(2, dim=-1); return self.act(g) * u", ""),
        ("g, u = self.a(x.view(-1, 1, 32)[:2]).chunk(2, dim=0); return self.act(g) * u", ""),
        ("x = x[:2]; g, u = self.a(x).chunk(2, dim=0); return self.act(g) * u", ""),
        ("return F.gelu(self.a(x), approximate='tanh') * self.b(x)", "ab"),
        ("return self.act(self.a(x) * 2) * self.b(x)", "ab"),
        ("return self.act(self.a(x)) * (self.b(x) + 1)", "ab"),
        ("return self.act(self.a(x)) + self.b(x)", "ab"),
        ("return self.relu_(self.a(x)) * self.b(x)", "ab"),
        (
            "F = type('F', (), {'silu': torch.tanh}); return self.b(x) * F.silu(self.a(x))",
            "ba",
        ),
        ("g = self.a(x); u = self.b(x); return self.act(g) * u + g", "ab"),
        ("g = self.act(self.a(x)); u = self.b(x); u += 1; return g * u", "ab"),
        (
            "g = self.a(x); u = self.b(x); if other is None:;     u = x; return self.act(g) * u",
            "ab",
        ),
        ("f = lambda: g; g = self.a(x); return self.act(g) * self.b(x) + f()", "ab"),
        ("g = h = self.a(x); return self.act(g) * self.b(x) + h", "ab"),
    ],
)
def test_a_forward_is_fused_only_as_far_as_is_safe(make, body, joined):
    block = make(body)
    assert fuse(block) == joined
    left = set("abc") - set(joined.partition(":")[0])
    assert nf.not_fused(block).keys() == left
    assert not any("has not been given" in reason for reason in nf.not_fused(block).values())


def test_a_hook_may_reach_an_input_that_the_module_holds(make):
    block = make(f"self.h = x; {GATED}")
    block.act.register_forward_hook(lambda *_: block.bump())
    assert fuse(block) == ""


def test_a_norm_of_transformers_reaches_only_its_input(make):
    block = make("self.h = x; return self.norm(self.a(x)) - self.b(x)")
    block.norm = LlamaRMSNorm(32)
    assert fuse(block) == "ab"


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("trained", ["input", "later"])
@pytest.mark.parametrize("tokens", [1, 3])
def test_a_write_to_one_output_leaves_the_gradient_of_another(make, tokens, trained, backend):
    block = make("p = self.a(x); q = self.b(x); s = p * p * other; q += 1; return s + q")
    fused = nf.fuse(copy.deepcopy(block.requires_grad_(False)))
    assert hasattr(fused, "fused_a_b")
    if backend:
        torch.compiler.reset()
        fused = torch.compile(fused, fullgraph=True, backend=backend)
    x, other = torch.randn(tokens, 32), torch.randn(32)
    leaf = (x if trained == "input" else other).requires_grad_()
    outputs = [each(x, other) for each in (block, fused)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), leaf) for y in outputs))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_outputs_of_one_token_are_not_copied(make, mode):
    block = nf.fuse(make("return self.a(x), self.b(x)"))
    with mode():
        p, q = block(torch.randn(1, 1, 32))
    assert q.data_ptr() == p.data_ptr() + p.nbytes


def repack(layer, scheme="w8a16-g16", static=None, **fields):
    weight = nf.quantize(layer.weight.unpack().dequantize(), scheme, input_scale=static)
    layer.weight = nn.Parameter(nf.pack(replace(weight, **fields), dtype=torch.float32), False)


class Scaled(nf.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda c: c.register_forward_hook(lambda _, x, y: 2 * y), "hooks"),
        (lambda c: c.register_forward_pre_hook(lambda _, x: 2 * x[0]), "hooks"),
        (lambda c: c.register_full_backward_hook(lambda *_: None), "hooks"),
        (lambda c: c.register_state_dict_post_hook(lambda *_: None), "hooks"),
        (lambda c: setattr(c, "forward", torch.tanh), "a forward of its own"),
        (lambda c: setattr(c, "__class__", Scaled), "it is a Scaled"),
        (lambda c: c.register_buffer("mask", torch.ones(1)), "more than a weight and a bias"),
        (lambda c: setattr(c, "bias", None), "having a bias"),
        (lambda c: c.bias.requires_grad_(False), "requires_grad"),
        (lambda c: setattr(c, "fast_accum", True), "fast_accum"),
        (lambda c: repack(c, "w4a16-g16"), "the scheme"),
        (lambda c: repack(c, group_index=torch.arange(32, dtype=torch.int32) % 2), "group_index"),
    ],
)
def test_an_unlike_layer_is_left(make, change, reason):
    block = make(THREE)
    change(block.c)
    assert fuse(block) == "ab"
    assert reason in nf.not_fused(block)["c"]


def test_static_scales_and_act_order_must_be_equal(make):
    order = torch.arange(32, dtype=torch.int32) % 2
    block = make(THREE)
    for layer, scale in [(block.a, 0.02), (block.b, 0.02), (block.c, 0.05)]:
        repack(layer, "w8a8-as", scale)
    assert fuse(block) == "ab"
    assert "input_scale" in nf.not_fused(block)["c"]
    block = make(THREE)
    for layer, index in [(block.a, order), (block.b, order), (block.c, 1 - order)]:
        repack(layer, group_index=index)
    assert fuse(block) == "ab"


def test_what_is_shared_stays_shared(make):
    block = make(THREE)
    model = nn.ModuleList([block, block, nf.Linear(block.c.weight)])
    assert "shared" in nf.not_fused(nf.fuse(model))["0.c"]
    assert model[2].weight is block.c.weight
    assert hasattr(block, "fused_a_b")


def test_a_layer_that_an_outer_module_reads_is_left(make):
    class Outer(nn.Sequential):
        def forward(self, x, other=None):
            return self[0](x).to(self[0].c.weight.dtype)

    model = Outer(make(THREE))
    assert fuse(model) == "ab"
    assert "outside its parent's forward" in nf.not_fused(model)["0.c"]


def test_a_hooked_activation_still_runs(make):
    block = make("g = self.a(x); u = self.b(x); return self.act(g) * u")
    block.act.register_forward_hook(lambda _, x, y: 2 * y)
    assert fuse(block) == "ab"


def test_a_forward_that_is_not_its_source_is_left(make, tmp_path):
    edited, wrapped, replaced = make(GATED), make(GATED, "@doubled"), make(GATED)
    path = tmp_path / "block0.py"
    path.write_text(path.read_text().replace("* self.b(x)", "+ self.b(x)"))
    replaced.forward = lambda x, other=None: replaced.a(x)
    for block, reason in [(edited, "has changed"), (wrapped, "decorated"), (replaced, "replaced")]:
        assert fuse(block) == ""
        assert reason in nf.not_fused(block)["a"]


def test_a_decorator_that_renames_keywords_still_does(make):
    block = make("return self.a(x) - self.b(x) * scale", '@deprecate_kwarg("s", "99", "scale")')
    x = torch.randn(3, 32)
    expected = block(x, scale=5)
    assert fuse(block) == "ab"
    with pytest.warns(FutureWarning, match="`s` is deprecated"):
        torch.testing.assert_close(block(x, s=5), expected)


@torch.no_grad()
def test_a_module_may_be_given_its_own_state(make):
    block = make("p = self.a(x); _ = self.bump(p); return self.b(x)")
    expected = block.b(block.h + 1)
    torch.testing.assert_close(nf.fuse(block)(block.h), expected)


@pytest.mark.parametrize(
    "body",
    [
        "return self.a(x) - self.b(x + 1) + self.c(x)",
        "self.h = x; p = self.a(x); _ = self.bump(p); return p - self.b(x) + self.c(x)",
    ],
)
def test_a_pickle_whose_joins_are_no_longer_safe_runs_apart(make, body):
    block, changed = make(THREE), make(body)
    changed.load_state_dict(block.state_dict())
    loaded = pickle.loads(pickle.dumps(nf.fuse(block)).replace(b"block0", b"block1"))
    changed.h = loaded.h
    with pytest.warns(UserWarning, match="pickled with joins that are not known to be safe"):
        torch.testing.assert_close(results(loaded), results(changed))


def test_joining_nothing_warns(make):
    with pytest.warns(UserWarning, match="joined nothing in this Block.*decorated") as caught:
        nf.fuse(make(GATED, "@doubled"))
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="joined nothing.*no quantised layers"):
        nf.fuse(nn.Linear(4, 4))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        nf.fuse(nf.fuse(make(GATED)))


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.a.register_forward_hook(lambda _, x, y: 2 * y),
        lambda block: block.b.register_forward_pre_hook(lambda _, x: 2 * x[0]),
        lambda block: block.act.register_forward_hook(lambda _, x, y: 2 * y),
        lambda block: setattr(block, "act", nn.Tanh()),
        lambda block: setattr(block, "b", nn.Sequential(block.b, nn.Tanh())),
    ],
)
def test_later_changes_take_effect_with_a_warning(make, change):
    block = make(GATED)
    fused = nf.fuse(copy.deepcopy(block))
    for each in (block, fused):
        change(each)
    with pytest.warns(UserWarning, match="hooked or replaced after fusing"):
        torch.testing.assert_close(results(fused), results(block))
    assert fused.state_dict().keys() == block.state_dict().keys()


def test_a_part_can_be_called_but_has_no_weight(make):
    block, x = make(GATED), torch.randn(32)
    fused = nf.fuse(copy.deepcopy(block))
    torch.testing.assert_close(fused.b(x), block.b(x))
    assert torch.equal(fused.b.bias, block.b.bias)
    with pytest.raises(AttributeError, match="b has been fused"):
        _ = fused.b.weight
    for name in ("weight", "bias", "fast_accum"):
        with pytest.raises(AttributeError, match=f"its {name} cannot be set"):
            setattr(fused.b, name, getattr(block.a, name))
    for each in (block, fused):
        each.b.bias.data.zero_()
    torch.testing.assert_close(results(fused), results(block))


@pytest.mark.parametrize("function", [nf.fuse, nf.not_fused])
def test_only_a_module_is_taken(function):
    with pytest.raises(TypeError, match="model must be a Module, got str"):
        function("model")


class GateAndUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.both = nn.Linear(32, 64)

    def forward(self, x):
        gate, up = self.both(x).chunk(2, dim=-1)
        return nn.functional.silu(gate) * up


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_bias_of_a_layer_with_both_gate_and_up_can_be_read_and_refuses_writes(mode):
    block = nf.quantize_(GateAndUp(), "w8a16")
    fused = nf.fuse(copy.deepcopy(block))
    assert nf.not_fused(fused) == {}
    writes = [
        lambda bias: bias.zero_(),
        lambda bias: bias.data.add_(1),
        lambda bias: bias.detach()[3:5].fill_(1),
        lambda bias: bias.__setitem__(0, 1),
        lambda bias: setattr(bias, "data", torch.ones(64)),
        lambda bias: torch.add(torch.ones(64), 1, out=bias.data),
        nn.init.zeros_,
    ]
    with mode():
        for write in writes:
            with pytest.raises(RuntimeError, match="cannot be written; use load_state_dict"):
                write(fused.both.bias)
        assert torch.equal(fused.both.bias, block.both.bias)
        assert torch.equal((fused.both.bias * 2).add_(1), block.both.bias * 2 + 1)
    assert type(fused.state_dict()["both.bias"]) is torch.Tensor
