"""Tiny language models, and a comparison of their replayed steps with their own."""

import torch
import transformers

import needlefish as nf

SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
# Of the error's norm over the logits'. Fused norms and sums are rounded less often.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def decoder(kind="llama", device="cpu", dtype=None, scheme="w8a16", **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    dtype = dtype or (torch.float32 if device == "cpu" else torch.float16)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name or "bias" in name:
                parameter += torch.randn_like(parameter) / 4
    model.to(device)
    return nf.quantize_(model, scheme) if scheme else model


def prompt(model, length=5, batch=1):
    """Each row has one more token of padding than the row before."""
    mask = (torch.arange(length) >= torch.arange(batch)[:, None]).long()
    tokens = torch.randint(2, SIZES["vocab_size"], (batch, length)) * mask
    return {"input_ids": tokens.to(model.device), "attention_mask": mask.to(model.device)}


def generate(model, inputs, tokens=6, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True}
    return model.generate(**inputs, max_new_tokens=tokens, **options)


def expect_own_logits(model, inputs, tokens=6, **options):
    """Returns the output. The model's own steps are made to choose the same tokens."""
    found = generate(model, inputs, tokens, **options)
    expected = generate(
        model,
        inputs,
        len(found.logits),
        disable_compile=True,
        prefix_allowed_tokens_fn=lambda row, text: [int(found.sequences[row, len(text)])],
    )
    for ours, theirs in zip(found.logits, expected.logits, strict=True):
        assert (ours - theirs).norm() <= TOLERANCES[model.dtype] * theirs.norm()
    return found


def programs(model):
    return list(model._stepper._programs.values())


def calls(program):
    """The name of each operator that it runs."""
    nodes = program.module.graph.nodes
    return [node.target.__name__.split(".")[0] for node in nodes if node.op == "call_function"]
