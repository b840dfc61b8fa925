"""Saving keeps every bit or refuses, and never harms what is already there."""

import copy
import hashlib
import itertools
import json
import os
import pickle
import signal
import stat
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

import needlefish as nf
from checkpoint_files import (
    DOWN,
    TOKENS,
    UP,
    Checkpoint,
    float_model,
    logits,
    quantized_layers,
    random_weight,
)
from needlefish._files import staging
from needlefish._models.convert import pack_output_head
from needlefish.compat import torchao

pytestmark = pytest.mark.usefixtures("_one_thread")

CT = "compressed-tensors"
SAVED_V1 = Path(__file__).parents[1] / "data/saved_v1"
FINGERPRINTS = json.loads((SAVED_V1 / "fingerprints.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saved_settings(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def check_reloads(model, folder):
    loaded = nf.from_pretrained(folder, model.device)
    assert quantized_layers(loaded) == quantized_layers(model)
    assert torch.equal(logits(loaded), logits(model))
    return loaded


@pytest.mark.parametrize(
    ("scheme", "asked", "written"),
    [
        *[(scheme, None, CT) for scheme in ["w2a16-g16", "w3a16-g32-zp", "w8a16-zp", "w8a16-t-zp"]],
        *[(scheme, None, CT) for scheme in ["wfp8a16", "wfp8a16-t", "wfp8a16-b64x64"]],
        *[(scheme, None, CT) for scheme in ["w4a16-b64x32-zp", "nvfp4", "mxfp4"]],
        ("w4a16-g64-zp", None, "gptq"),  # 64 does not divide 96.
        *[(scheme, None, CT) for scheme in ["w4a8-g32-zp", "w8a8-azp", "w4a4", "w4afp8-g32"]],
        ("wfp8afp8-b128x128-ag128", None, "fp8"),  # Nor does 128.
        *[(scheme, "fp8", "fp8") for scheme in ["wfp8afp8-t", "wfp8afp8-b64x128-ag128"]],
        ("w3a16", "gptq", "gptq"),
        ("w4a16-g32", "awq", "awq"),
    ],
)
def test_save_then_load_gives_the_same_bits(scheme, asked, written, device, tmp_path):
    model = float_model(dtype="bfloat16", attention_bias=True, tie_word_embeddings=True)
    nf.quantize_(model.to(device), scheme)
    assert nf.save_pretrained(model, tmp_path, format=asked) == written
    assert saved_settings(tmp_path)["quant_method"] == written
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")
    check_reloads(model, tmp_path)


@pytest.mark.parametrize(
    ("format", "scheme"),
    [("gptq", "w4a16-g32"), ("gptq_v2", "w3a16-g32-zp"), ("awq", "w4a16-zp"), (CT, "w4a16-g32-zp")],
)
def test_files_hold_what_the_format_defines(format, scheme, tmp_path):
    checkpoint = Checkpoint.make(format, scheme)
    model = nf.from_pretrained(checkpoint.write(tmp_path / "in"))
    nf.save_pretrained(model, tmp_path / "out", format=format.removesuffix("_v2"))
    saved = load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(saved, dict(checkpoint.tensors), rtol=0, atol=0)
    assert saved_settings(tmp_path / "out").get("checkpoint_format", format) == format


@pytest.mark.parametrize("format", [CT, "gptq"])
def test_mixed_schemes_float_layers_and_a_quantised_tied_head(format, tmp_path):
    model = float_model(tie_word_embeddings=True)
    nf.quantize_(model, "w8a16", lambda path, _: path in (UP, "lm_head"))
    nf.quantize_(model, "w4a16-g32-zp", lambda path, _: path != DOWN)
    nf.save_pretrained(model, tmp_path, format=format, max_shard_bytes=20_000)
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 2
    assert not check_reloads(model, tmp_path).config.tie_word_embeddings


def test_conv1d_layers(tmp_path):
    model = nf.quantize_(float_model(model_type="gpt2", architectures=None), "wfp8a16")
    nf.save_pretrained(model, tmp_path)
    check_reloads(model, tmp_path)


def unusual_weight(kind):
    weight = random_weight("w4a16-g32", 64, 96, act_order=kind in ("act-order", "spare group"))
    if kind == "spare group":
        return replace(weight, scales=weight.scales.repeat(1, 2))
    if kind == "channel scales":
        return replace(weight, channel_scales=torch.ones(64))
    if kind == "unshared":
        return replace(weight, scheme="w4a16-b64x32")
    return weight if kind == "act-order" else nf.quantize(torch.randn(64, 96), kind)


@pytest.mark.parametrize(
    ("kind", "format", "cause"),
    [
        ("w4a16-g32-fzp", None, "float zero points"),
        ("channel scales", None, "channel scales"),
        ("spare group", None, "3 groups, got 6"),
        ("unshared", None, "rows that share"),
        ("wfp8a16-g64", None, "does not divide K.*GPTQ holds integers"),
        ("act-order", CT, "act-order"),
        ("act-order", "awq", "act-order"),
        ("w4a16-g64", CT, "does not divide K"),
        ("wfp8afp8-ag128", CT, "does not divide K, got 128 and 96"),
        ("w4a8-g64", None, "does not divide K.*GPTQ holds no quantised activations"),
        ("nvfp4", "gptq", "GPTQ holds integers"),
        ("w8a16-g32", "awq", "AWQ holds 4-bit"),
        ("w4a16-g16", "awq", "one group size"),
        ("w4a8-g32", "gptq", "GPTQ holds no quantised activations"),
        ("w4a8-g32", "awq", "AWQ holds no quantised activations"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_name(kind, format, cause, tmp_path):
    model = nf.quantize_(float_model(), "w4a16-g32")
    model.set_submodule(DOWN, nf.Linear(nf.pack(unusual_weight(kind))))
    with pytest.raises(ValueError, match=cause) as caught:
        nf.save_pretrained(model, tmp_path / "out", format=format)
    assert DOWN in str(caught.value)
    assert list(tmp_path.iterdir()) == []


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match="must have quantised layers"):
        nf.save_pretrained(float_model(), tmp_path)
    with pytest.raises(ValueError, match="got 'gguf'"):
        nf.save_pretrained(float_model(), tmp_path, format="gguf")
    with pytest.raises(TypeError, match="must be a PreTrainedModel"):
        nf.save_pretrained(torch.nn.Linear(4, 4), tmp_path)


CONVERSIONS = {
    "quantize_": lambda model, _: nf.quantize_(model, "w8a16"),
    "fused": lambda model, _: nf.fuse(nf.quantize_(model, "w8a16")),
    "compat": lambda model, _: (
        torchao.quantize_(model, torchao.int4_weight_only(32, layout=torchao.MarlinSparseLayout()))
        or model
    ),
    "loaded": lambda _, folder: nf.from_pretrained(Checkpoint.make().write(folder)),
    "loaded float": lambda model, folder: (
        model.save_pretrained(folder) or nf.quantize_(nf.from_pretrained(folder), "w8a16")
    ),
}


@pytest.mark.parametrize("way", CONVERSIONS)
def test_the_models_own_save_writes_a_checkpoint(way, tmp_path):
    model = CONVERSIONS[way](float_model(), tmp_path / "in")
    expected, out = logits(model), tmp_path / "out"
    out.mkdir()
    (out / "tokenizer.json").write_text("saved first")
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.model.save_pretrained(out)
    assert type(nf.from_pretrained(out)) is type(model.model)
    del model  # Each copy must save itself, and not the original.
    for each in copies:
        each.save_pretrained(out, max_shard_size="20KB")
        loaded = nf.from_pretrained(out)
        assert torch.equal(logits(nf.fuse(loaded) if way == "fused" else loaded), expected)
    assert (out / "tokenizer.json").read_text() == "saved first"
    assert not (out / "model.safetensors").exists()


def test_its_own_save_keeps_no_model_alive_and_refuses_what_it_cannot_do(tmp_path):
    model = nf.quantize_(float_model(), "w8a16")
    with pytest.raises(ValueError, match="variant must be None"):
        model.save_pretrained(tmp_path, variant="fp16")
    model.save_pretrained(tmp_path, is_main_process=False)
    assert not list(tmp_path.iterdir())
    reference = weakref.ref(model)
    del model
    assert reference() is None


@pytest.mark.parametrize("fused", [False, True])
def test_its_own_save_is_refused_if_only_a_part_was_converted(fused, tmp_path):
    model = float_model()
    nf.quantize_(model.model.layers[0].mlp, "w8a16", lambda name, _: name != "down_proj")
    with pytest.raises(ValueError, match=r"needlefish\.save_pretrained"):
        (nf.fuse(model) if fused else model).save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


def test_a_float_part_of_a_converted_model_still_saves_itself(tmp_path):
    model = nf.quantize_(float_model(), "w8a16", lambda name, _: name == "lm_head")
    model.model.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").exists()


def test_a_converted_model_compiles_and_exports():
    model = nf.quantize_(float_model(num_hidden_layers=1, use_cache=False), "w8a16")
    assert torch.equal(logits(torch.compile(model, backend="eager", fullgraph=True)), logits(model))
    assert torch.equal(torch.export.export(model, (TOKENS,)).module()(TOKENS).logits, logits(model))


def test_a_state_dict_is_recognised_as_no_checkpoint(tmp_path):
    model = nf.quantize_(float_model(), "w8a16")
    model.config.save_pretrained(tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"weight\.format: is from a state dict.*load_state_dict"):
        nf.from_pretrained(tmp_path)


@pytest.fixture
def occupied(tmp_path):
    folder = Checkpoint.make().write(tmp_path / "model", shards=2)
    (folder / "quantize_config.json").write_text("{}")
    (folder / "notes").mkdir()
    (folder / "notes/config.json").write_text("mine")
    return folder


def test_nothing_is_overwritten_unasked(occupied):
    model, before = nf.quantize_(float_model(), "w8a16"), contents(occupied.parent)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        nf.save_pretrained(model, occupied)
    for other in [occupied.parent, occupied / "config.json"]:
        with pytest.raises(FileExistsError, match="replaces only a checkpoint"):
            nf.save_pretrained(model, other, overwrite=True)
    assert contents(occupied.parent) == before


def test_overwriting_replaces_the_checkpoint_and_keeps_other_files(occupied):
    model = nf.from_pretrained(occupied)
    nf.save_pretrained(model, occupied, overwrite=True)
    names = sorted(path.name for path in occupied.iterdir())
    assert names == ["config.json", "generation_config.json", "model.safetensors", "notes"]
    assert (occupied / "notes/config.json").read_text() == "mine"
    assert list(occupied.parent.iterdir()) == [occupied]
    assert len({stat.S_IMODE(path.stat().st_mode) for path in occupied.glob("*.*")}) == 1
    check_reloads(model, occupied)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("exists", [False, True])
def test_the_old_folder_stays_whole_if_the_process_dies(exists, occupied):
    model, before = nf.quantize_(float_model(), "w8a16"), contents(occupied)
    target = occupied if exists else occupied.parent / "new"
    save = partial(nf.save_pretrained, model, target, overwrite=True, max_shard_bytes=20_000)
    assert is_killed(save, staging, "save_file", call=1)
    visible = {k: v for k, v in contents(occupied).items() if ".needlefish-" not in str(k)}
    assert (visible, target.exists()) == (before, exists)


@pytest.mark.parametrize("fault", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("exists", [False, True])
def test_a_save_that_is_stopped_leaves_nothing(fault, exists, occupied, monkeypatch):
    model = nf.fuse(nf.quantize_(float_model(), "w8a16"))
    expected, before, save_file = (
        logits(model),
        sorted(occupied.parent.rglob("*")),
        staging.save_file,
    )

    def stop_after(*arguments, **options):
        save_file(*arguments, **options)
        raise fault

    monkeypatch.setattr(staging, "save_file", stop_after)
    target = occupied if exists else occupied.parent / "new"
    with pytest.raises(fault):
        nf.save_pretrained(model, target, overwrite=True, max_shard_bytes=20_000)
    assert sorted(occupied.parent.rglob("*")) == before
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("is_empty", [False, True])
def test_a_stop_at_any_move_is_undone(after, is_empty, occupied, monkeypatch):
    model, rename = nf.quantize_(float_model(), "w8a16"), Path.rename
    folder = occupied.parent / "empty" if is_empty else occupied
    folder.mkdir(exist_ok=True)
    before, moves = (contents(folder), sorted(folder.rglob("*"))), []

    def interrupted(path, target):
        if folder not in (path.parent, target.parent) or path.name.endswith("-old"):
            return rename(path, target)
        moves.append(path.name)
        stops = len(moves) == stop
        if after or not stops:
            rename(path, target)
        if stops:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    for stop in itertools.count(1):  # noqa: B007
        moves.clear()
        try:
            nf.save_pretrained(model, folder, overwrite=True)
            break
        except KeyboardInterrupt:
            assert (contents(folder), sorted(folder.rglob("*"))) == before
    assert moves[-1] == "config.json"
    assert is_empty or moves[0] == "config.json"
    check_reloads(model, folder)


def is_killed(save, owner, name, call):
    """Runs `save` in a child process, which dies as that call of `owner.name` returns."""
    if (child := os.fork()) == 0:
        try:
            function, calls = getattr(owner, name), itertools.count(1)

            def deadly(*arguments, **options):
                function(*arguments, **options)
                if next(calls) == call:
                    os.kill(os.getpid(), signal.SIGKILL)

            setattr(owner, name, deadly)
            save()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["absent", "empty", "occupied"])
def test_a_save_that_is_killed_at_any_move_can_be_run_again(start, tmp_path):
    model, old = nf.quantize_(float_model(num_hidden_layers=1), "w8a16"), Checkpoint.make()
    nf.save_pretrained(model, tmp_path / "clean")
    expected = {path.name: data for path, data in contents(tmp_path / "clean").items()}
    for call in itertools.count(1):
        folder = tmp_path / str(call) / "model"
        (folder.parent if start == "absent" else folder).mkdir(parents=True)
        if start == "occupied":
            old.write(folder, shards=2)
        save = partial(nf.save_pretrained, model, folder, overwrite=start == "occupied")
        if not is_killed(save, Path, "rename", call):
            break
        if start == "occupied" or not (folder / "config.json").exists():
            save()
            assert {path.name: data for path, data in contents(folder.parent).items()} == expected
            assert sorted(path.name for path in folder.iterdir()) == sorted(expected)
    assert call > 2


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("call", [2, 8])  # The old config has left, or new files have arrived.
def test_loading_brings_back_what_a_killed_save_moved(call, occupied):
    model, before = nf.quantize_(float_model(), "w8a16"), contents(occupied)
    save = partial(nf.save_pretrained, model, occupied, overwrite=True)
    assert is_killed(save, Path, "rename", call)
    assert not (occupied / "config.json").exists()
    assert quantized_layers(nf.from_pretrained(occupied))[UP].scheme == "w4a16-g32-zp"
    assert contents(occupied) == before


def test_recovery_leaves_a_running_save_and_links_alone(tmp_path):
    folder, elsewhere = tmp_path / "model", tmp_path / "elsewhere"
    (folder / ".needlefish-abcdefgh").mkdir(parents=True)
    elsewhere.mkdir()
    (elsewhere / "notes").write_text("mine")
    (folder / ".needlefish-abcdefgh-old").symlink_to(elsewhere)
    with pytest.raises(ValueError, match=r"config\.json: .*killed.*\.needlefish-abcdefgh-old"):
        nf.from_pretrained(folder)
    with staging.staged(folder, staging.check_is_folder) as new:
        (new / "config.json").write_text("{}")
        staging.recover(folder)
    assert (folder / "config.json").read_text() == "{}"
    assert (elsewhere / "notes").read_text() == "mine"


def tokenizer_with(template):
    words = Tokenizer(models.WordLevel({"a": 0}, "a"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)


def test_a_new_tokenizer_replaces_all_of_the_old_one(tmp_path):
    save = partial(nf.save_pretrained, nf.quantize_(float_model(), "w8a16"), tmp_path)
    templates = {"default": "old", "tools": "older"}
    save(tokenizer=tokenizer_with(templates))
    (tmp_path / "merges.txt").write_text("a a")
    save(overwrite=True)
    own = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert own.chat_template == templates
    save(tokenizer=own, overwrite=True)
    assert (tmp_path / "merges.txt").read_text() == "a a"

    save(tokenizer=tokenizer_with(None), overwrite=True)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template is None
    assert not (tmp_path / "merges.txt").exists()


def fingerprint(model):
    """Of all schemes and values, in no order, since Transformers' releases differ in names."""
    hashes = []
    for tensor in model.parameters():
        parts = [("", tensor.detach())]
        if isinstance(tensor, nf.PackedWeight):
            weights = tensor.unpack() if tensor.dim() == 3 else [tensor.unpack()]
            parts = [(weight.scheme, weight.dequantize()) for weight in weights]
        for scheme, values in parts:
            data = values.float().contiguous().numpy().tobytes()
            hashes.append(hashlib.sha256(scheme.encode() + data).digest())
    return hashlib.sha256(b"".join(sorted(hashes))).hexdigest()


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_what_the_first_release_saved_loads_and_saves_again(name, tmp_path):
    """The folders and the fingerprints of their models were made by it. Never write them anew."""
    model = nf.from_pretrained(SAVED_V1 / name)
    assert fingerprint(model) == FINGERPRINTS[name]
    nf.save_pretrained(model, tmp_path, format=saved_settings(SAVED_V1 / name)["quant_method"])
    again = nf.from_pretrained(tmp_path)
    assert fingerprint(again) == FINGERPRINTS[name]
    assert quantized_layers(again) == quantized_layers(model)


def test_a_folder_that_exists_stays_the_same_directory(tmp_path, monkeypatch):
    model, folder = nf.quantize_(float_model(), "w8a16"), tmp_path / "private"
    folder.mkdir(0o700)
    (folder / ".needlefish-left").mkdir()
    monkeypatch.chdir(folder)
    untouched = tmp_path.stat().st_mtime_ns
    for overwrite in (False, True):
        nf.save_pretrained(model, ".", overwrite=overwrite)
        assert (Path.cwd(), stat.S_IMODE(folder.stat().st_mode)) == (folder, 0o700)
        check_reloads(model, ".")
    assert tmp_path.stat().st_mtime_ns == untouched  # So the parent may be read-only.


def test_a_file_that_appears_during_the_save_is_not_overwritten(tmp_path, monkeypatch):
    save_file = staging.save_file

    def intrude(*arguments, **options):
        save_file(*arguments, **options)
        (tmp_path / "config.json").write_text("theirs")

    monkeypatch.setattr(staging, "save_file", intrude)
    with pytest.raises(FileExistsError):
        nf.save_pretrained(nf.quantize_(float_model(), "w8a16"), tmp_path)
    assert contents(tmp_path) == {tmp_path / "config.json": b"theirs"}


def test_overwriting_removes_only_the_checkpoints_own_weights(occupied):
    kept = ["adapter_model.safetensors", "head.safetensors", "head.safetensors.index.json"]
    own = ["old-1.safetensors", "pytorch_model.bin", "gptq_model-4bit-128g.safetensors"]
    for name in kept + own:
        (occupied / name).write_text(name)
    (occupied / "quantize_config.json").write_text('{"model_file_base_name": "old"}')
    (occupied / "old.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": own[0]}}))
    model = nf.quantize_(float_model(), "w8a16")
    nf.save_pretrained(model, occupied, overwrite=True)
    written = {"config.json", "generation_config.json", "model.safetensors"}
    assert {path.name for path in occupied.iterdir()} == {*kept, *written, "notes"}
    assert [(occupied / name).read_text() for name in kept] == kept
    check_reloads(model, occupied)


@pytest.mark.parametrize("tied", [False, True])
def test_a_prepacked_head_is_saved_as_the_floats_that_it_was(tied, tmp_path):
    model = float_model(dtype="bfloat16", tie_word_embeddings=tied).float()
    nf.save_pretrained(nf.quantize_(model, "w4a16-g32"), tmp_path / "plain")
    expected = logits(model)
    pack_output_head(model)
    assert model.lm_head.weight.unpack().codes.dtype == torch.bfloat16
    torch.testing.assert_close(logits(model), expected)
    nf.save_pretrained(model, tmp_path / "packed")
    plain, packed = (list(contents(tmp_path / name).values()) for name in ("plain", "packed"))
    assert sorted(plain) == sorted(packed)


def test_prepacked_conv1d_layers_are_saved_as_they_came(tmp_path):
    model = float_model(model_type="gpt2", architectures=None)
    nf.quantize_(model, "w16a16", lambda path, _: path.endswith("c_fc"))
    nf.save_pretrained(nf.quantize_(model, "wfp8a16"), tmp_path)
    torch.testing.assert_close(logits(nf.from_pretrained(tmp_path)), logits(model))
