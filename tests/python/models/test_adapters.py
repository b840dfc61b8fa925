"""LoRA through PEFT, against a float model that has the same values."""

import copy
import os
import subprocess
import sys
from dataclasses import replace

import peft
import pytest
import torch
import transformers

import needlefish as nf
from checkpoint_files import UP, Checkpoint, float_model, quantized_layers
from expert_files import TOKENS, Mixture
from operands import random_weight

pytestmark = pytest.mark.usefixtures("_one_thread")


def with_lora(model, targets="all-linear", **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def twins(folder, device="cpu", **options):
    checkpoint = Checkpoint.make(**options)
    dtype = torch.float32 if device == "cpu" else torch.float16
    model = nf.from_pretrained(checkpoint.write(folder), device, dtype=dtype)
    floats = {f"{path}.weight": q.dequantize() for path, q in checkpoint.weights.items()}
    twin = float_model().to(dtype)
    twin.load_state_dict({key: (checkpoint.tensors | floats)[key] for key in twin.state_dict()})
    return model, twin.to(device)


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS.to(model.device)).logits


def gradients(model):
    tokens = TOKENS.to(model.device)
    model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
    return {key: each.grad for key, each in model.named_parameters() if each.requires_grad}


def assert_same_gradients(model, twin):
    found, expected = gradients(model), gradients(twin)
    assert found.keys() == expected.keys()
    tolerance = 1e-4 if model.device.type == "cpu" else 0.02
    for key, each in expected.items():
        assert (found[key] - each).norm() <= tolerance * each.norm(), key


@pytest.mark.parametrize("checkpointing", [False, True])
def test_all_linear_layers_get_the_float_models_gradients(device, checkpointing, tmp_path):
    model, twin = twins(tmp_path, device)
    if checkpointing:
        model.gradient_checkpointing_enable()
    model, twin = with_lora(model), with_lora(twin)
    assert sum(isinstance(each, peft.tuners.lora.Linear) for each in model.modules()) == 14
    assert_same_gradients(model, twin)


def test_autocast_gives_adapters_x_as_it_is(device, tmp_path):
    model, twin = (with_lora(each.bfloat16()) for each in twins(tmp_path, device))
    model = copy.deepcopy(model)
    seen = []
    adapter = model.get_submodule(f"base_model.model.{UP}.lora_A.default")
    adapter.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].dtype))
    logits(model)
    with torch.autocast(device, torch.bfloat16):
        found, expected = gradients(model), gradients(twin)
    assert seen == [torch.float32, torch.bfloat16]
    found, expected = (
        torch.cat([g.flatten() for g in each.values()]) for each in (found, expected)
    )
    assert (found - expected).norm() <= 0.05 * expected.norm()


def test_gradients_pass_through_experts(tmp_path):
    mixture = Mixture.integers("qwen3_moe", "gptq", "w4a16-g32")
    model = nf.from_pretrained(mixture.write(tmp_path))
    targets = ["q_proj", "o_proj"]
    assert_same_gradients(with_lora(model, targets), with_lora(mixture.reference, targets))


def test_all_linear_leaves_quantised_experts_alone(tmp_path):
    folder = Mixture.integers("qwen3_moe", "gptq", "w4a16-g32").write(tmp_path)
    found = gradients(with_lora(nf.from_pretrained(folder)))
    assert sum("self_attn" in key for key in found) == 16
    assert all(each.any() and "experts" not in key for key, each in found.items())


def test_an_adapter_for_experts_is_refused(tmp_path):
    mixture = Mixture.integers("qwen3_moe", "gptq", "w4a16-g32")
    model = nf.from_pretrained(mixture.write(tmp_path / "base"))
    stacks = ["experts.down_proj"]
    with_lora(mixture.reference, ["q_proj"], target_parameters=stacks).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="quantised experts take no adapters"):
        peft.PeftModel.from_pretrained(model, tmp_path)

    model = copy.deepcopy(nf.from_pretrained(tmp_path / "base"))
    before = logits(model)
    with pytest.raises(ValueError, match="quantised experts take no adapters"):
        model.load_adapter(tmp_path)
    assert torch.equal(logits(model), before)
    with_lora(nf.from_pretrained(tmp_path / "base")).save_pretrained(tmp_path / "attention")
    model.load_adapter(tmp_path / "attention")
    assert not torch.equal(logits(model), before)


def classifier(folder):
    sizes = {"vocab_size": 256, "dim": 32, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))
    model.save_pretrained(folder)
    return model


def test_a_classifiers_head_learns_and_comes_with_an_adapter(tmp_path):
    twin = with_lora(classifier(tmp_path), task_type="SEQ_CLS")
    torch.nn.init.normal_(twin.classifier.weight)
    twin.save_pretrained(tmp_path / "adapter")
    base = nf.from_pretrained(tmp_path, scheme="w8a16")
    model = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True)
    assert len(quantized_layers(model)) == 6
    torch.testing.assert_close(logits(model), logits(twin), atol=0.01, rtol=0)
    assert model.classifier.weight.requires_grad
    assert model.pre_classifier.weight.requires_grad


def test_a_quantised_head_loads_from_a_state_dict_but_is_not_trained(tmp_path):
    model = nf.quantize_(classifier(tmp_path), "w8a16")
    whole = nf.quantize_(copy.deepcopy(model), "w4a16", lambda name, _: name == "classifier")
    for again in (model, nf.from_pretrained(tmp_path, scheme="w8a16"), copy.deepcopy(whole)):
        again.load_state_dict(whole.state_dict())
        torch.testing.assert_close(logits(again), logits(whole))
    with pytest.raises(ValueError, match="modules_to_save: a module must be float"):
        with_lora(whole, task_type="SEQ_CLS")


def test_an_adapter_in_the_folder_is_not_passed_over_in_silence(tmp_path):
    model = with_lora(twins(tmp_path)[0])
    for folder in (tmp_path, tmp_path / "alone"):
        model.save_pretrained(folder)
    with pytest.warns(UserWarning, match="the adapter is no part of the checkpoint"):
        nf.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="holds an adapter; load its base model"):
        nf.from_pretrained(tmp_path / "alone")


def test_a_model_that_has_an_adapter_saves_only_that(tmp_path):
    model = twins(tmp_path / "base")[0]
    model.add_adapter(peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    with pytest.raises(ValueError, match="must have no adapters"):
        nf.save_pretrained(model, tmp_path / "whole")
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(twins(tmp_path / "other")[0], tmp_path / "adapter")
    assert torch.equal(
        *(
            each.model.layers[0].mlp.up_proj.lora_B.default.weight
            for each in (model, again.get_base_model())
        )
    )


def test_trainer_lowers_the_loss_and_its_adapter_loads_again(device, tmp_path):
    model = with_lora(peft.prepare_model_for_kbit_training(twins(tmp_path / "base", device)[0]))
    arguments = transformers.TrainingArguments(
        tmp_path / "run",
        max_steps=8,
        learning_rate=0.01,
        logging_steps=1,
        gradient_checkpointing=True,
        use_cpu=device == "cpu",
        bf16=device == "cuda",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0] - 0.1

    def base():
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        return nf.from_pretrained(tmp_path / "base", device, dtype=dtype)

    adapter, loaded = tmp_path / "run" / "checkpoint-8", base()
    loaded.load_adapter(adapter)
    tolerance = 1e-5 if device == "cpu" else 0.05
    for again in (peft.PeftModel.from_pretrained(base(), adapter), loaded):
        torch.testing.assert_close(logits(again).float(), logits(model), atol=tolerance, rtol=0)


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_quantises_again_and_says_so(device, safe_merge, tmp_path):
    options = {"scheme": "w8a16-g32-zp", "act_order": True}
    model = with_lora(twins(tmp_path / "base", device, **options)[0])
    sums = {
        path: layer.weight.unpack().dequantize() + layer.get_delta_weight("default").detach().cpu()
        for path, layer in model.get_base_model().named_modules()
        if isinstance(layer, peft.tuners.lora.Linear)
    }
    with pytest.warns(UserWarning, match="quantised again to w8a16-g32-zp"):
        merged = model.merge_and_unload(safe_merge=safe_merge)
    for path, weight in quantized_layers(merged).items():
        error = weight.dequantize() - sums[path]
        assert (error.abs() <= 0.6 * weight.scales[:, weight.group_index]).all()
    nf.save_pretrained(merged, tmp_path / "merged")
    assert quantized_layers(nf.from_pretrained(tmp_path / "merged")) == quantized_layers(merged)


@pytest.mark.parametrize("scale_type", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "scheme", ["w4a16-g32-fzp", "w8a8-t-as-azp", "wfp8afp8-b128x128-ag128", "nvfp4", "mxfp4"]
)
def test_adding_keeps_the_layout_and_the_address(scheme, scale_type):
    before = random_weight(scheme, 40, 256, scale_type)
    weight, delta = nf.pack(before), torch.randn(40, 256)
    address = weight._bytes.data_ptr()
    with pytest.warns(UserWarning, match="quantised again"):
        weight.data -= delta
    expected = before.dequantize() - delta
    assert weight._bytes.data_ptr() == address
    assert (weight.unpack().dequantize() - expected).norm() < 0.13 * expected.norm()


@pytest.mark.parametrize(
    "scheme",
    ["w4a16-g32-zp", "w3a16-g32-fzp", "w4a16-g32-2of4", "wfp8a16-b128x128", "nvfp4", "mxfp4"],
)
def test_a_change_of_far_under_a_step_is_kept_on_average(device, scheme):
    before = nf.quantize(torch.randn(512, 512), scheme)
    weight, values = nf.pack(before, device), before.dequantize()
    delta = torch.randn(512, 512) * (0.002 if "fp8" in scheme else 0.02) * (values != 0)

    def moved_by(change):
        with pytest.warns(UserWarning, match="quantised again"):
            weight.add_(change.to(device))
        return weight.unpack().dequantize() - values

    assert not moved_by(torch.zeros(512, 512)).any()
    merged = moved_by(delta)
    # Only weights at the ends of their range cannot move outwards.
    assert 0.85 < (merged * delta).sum() / delta.square().sum() < 1.05
    assert moved_by(-delta).square().sum() < 0.4 * merged.square().sum()


def test_what_cannot_be_added_leaves_the_weight_as_it_was():
    plain = random_weight("w4a16-g32", 8, 64, torch.float16)
    uneven = replace(plain, group_index=(torch.arange(64) > 5).int())
    for before, delta, error, message in [
        (plain, torch.full((8, 64), torch.nan), ValueError, "must be finite"),
        (plain, torch.ones(64), ValueError, r"must have the shape \[8, 64\]"),
        (uneven, torch.ones(8, 64), ValueError, "only if its groups are whole"),
    ]:
        weight = nf.pack(before)
        with pytest.raises(error, match=message):
            weight += delta
        assert weight.unpack() == before


def test_a_fused_model_is_refused(tmp_path):
    model = nf.fuse(twins(tmp_path)[0])
    with pytest.raises(ValueError, match="add adapters before"):
        with_lora(model)


RANK = """
import gc, sys, torch, torch.distributed as dist, needlefish as nf

rank, store = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)

def make(seed, scheme="w8a16-g32"):
    torch.manual_seed(seed)
    return nf.quantize_(torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(2))), scheme)

model, first = torch.nn.parallel.DistributedDataParallel(make(rank)), make(0)
x = torch.randn(2, 5, 32)
model(x[rank]).square().sum().backward()
(first(x).square().sum() / 2).backward()
for ours, theirs in zip(model.module, first):
    assert ours.weight.unpack() == theirs.weight.unpack()
    torch.testing.assert_close(ours.bias.grad, theirs.bias.grad)
try:
    torch.nn.parallel.DistributedDataParallel(make(0, ["w8a16", "w4a16"][rank]))
except ValueError as error:
    print(error)
# A wrapper keeps Gloo's threads alive, and one that frees a tensor as Python exits aborts it.
del model
gc.collect()
dist.destroy_process_group()
"""


def test_data_parallel_ranks_start_from_the_first_ranks_weights(tmp_path):
    options = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "stdout": subprocess.PIPE}
    commands = [[sys.executable, "-c", RANK, rank, tmp_path / "store"] for rank in "01"]
    for rank in [subprocess.Popen(command, **options) for command in commands]:
        assert b"must have the same schemes" in rank.communicate(timeout=300)[0]
        assert rank.returncode == 0
