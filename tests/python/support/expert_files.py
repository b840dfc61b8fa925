"""Small checkpoints of mixtures of experts, each with a float model of its dequantised weights."""

import copy
import json
from dataclasses import dataclass

import torch
import transformers

import needlefish as nf
from checkpoint_files import LLAMA, Checkpoint, layer_tensors, random_weight, settings_for

EXPERTS, HIDDEN, INNER = 4, 64, 96
TOKENS = torch.arange(2, 62, 2).view(2, -1)  # Enough to reach every expert.
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

_SIZES = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_SIZES |= {"num_experts_per_tok": 2, "dtype": "float32", "initializer_range": 0.1}
CONFIGS = {
    "mixtral": {"num_local_experts": EXPERTS},
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": INNER},
    "gpt_oss": {
        "num_local_experts": EXPERTS,
        "sliding_window": 8,
        "max_position_embeddings": 2**17,
    },
}
# The stored name of a block's experts, and those of gate, up and down.
NAMES = {
    "mixtral": ("block_sparse_moe.experts", "w1", "w3", "w2"),
    "qwen3_moe": ("mlp.experts", "gate_proj", "up_proj", "down_proj"),
}


def float_model(model_type, **changes):
    values = LLAMA | _SIZES | CONFIGS.get(model_type, {}) | {"architectures": None} | changes
    config = transformers.AutoConfig.for_model(**values | {"model_type": model_type})
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.5)
    return model.eval().requires_grad_(False)


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits


def assert_same_logits(model, reference):
    torch.testing.assert_close(logits(model), logits(reference), rtol=1e-4, atol=1e-4)


def packed_weights(model):
    weights = model.named_parameters()
    return {key: each.unpack() for key, each in weights if isinstance(each, nf.PackedWeight)}


def experts_of(model):
    return [module for module in model.modules() if isinstance(module, nf.Experts)]


@dataclass
class Mixture(Checkpoint):
    reference: torch.nn.Module

    @staticmethod
    def of(model, settings):
        """With the model's own tensors, which are fused."""
        config = json.loads(model.config.to_json_string(use_diff=False))
        config["quantization_config"] = settings
        return Mixture(config, copy.deepcopy(model.state_dict()), {}, model)

    @staticmethod
    def per_expert(model_type, settings, make_layer, **changes):
        """`make_layer(n, k, beside)` gives tensors and their values. Up gets its gate's tensors."""
        made = Mixture.of(float_model(model_type, **changes), settings)
        block, gate, up, down = NAMES[model_type]
        for number, layer in enumerate(made.reference.model.layers):
            path = f"model.layers.{number}"
            for name, linear in layer.self_attn.named_children():
                if isinstance(linear, torch.nn.Linear):
                    made.fill(f"{path}.self_attn.{name}", linear.weight, make_layer)
            router = made.tensors.pop(f"{path}.mlp.gate.weight")
            made.tensors[f"{path}.{block.removesuffix('experts')}gate.weight"] = router
            made.put_tensors(f"{path}.mlp.experts", {})
            stacks = layer.mlp.experts
            for expert, (gate_up, rows) in enumerate(zip(*stacks.parameters(), strict=True)):
                stem = f"{path}.{block}.{expert}"
                beside = made.fill(f"{stem}.{gate}", gate_up.chunk(2)[0], make_layer)
                made.fill(f"{stem}.{up}", gate_up.chunk(2)[1], make_layer, beside)
                made.fill(f"{stem}.{down}", rows, make_layer)
        return made

    @staticmethod
    def integers(model_type, format, scheme, act_order=False, **changes):
        def make_layer(n, k, beside):
            q = random_weight(scheme, n, k, act_order)
            index = beside.get("g_idx", beside.get("weight_g_idx")) if act_order else None
            if index is not None:  # Gate and up were calibrated on the same inputs.
                q = nf.QuantizedWeight(scheme, q.codes, q.scales, q.zero_points, index)
            q = nf.QuantizedWeight(scheme, q.codes, 4 * q.scales, q.zero_points, q.group_index)
            return layer_tensors(format, q), q.dequantize()

        settings = settings_for(format, scheme, act_order)
        return Mixture.per_expert(model_type, settings, make_layer, **changes)

    @staticmethod
    def mxfp4(model_type="gpt_oss"):
        made = Mixture.of(float_model(model_type), {"quant_method": "mxfp4"})
        for key, stack in made.reference.named_parameters():
            if stack.dim() == 3:
                stack = stack.mT if model_type == "gpt_oss" else stack
                codes = torch.randint(16, stack.shape).unflatten(2, (-1, 32))
                # Large enough for gpt-oss to clamp some gates.
                exponents = torch.randint(-5, -1 if "gate" in key else -4, codes.shape[:3])
                stack.copy_((FP4_VALUES[codes] * 2.0 ** exponents[..., None]).flatten(2))
                del made.tensors[key]
                made.tensors[f"{key}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
                made.tensors[f"{key}_scales"] = (exponents + 127).byte()
        return made

    def fill(self, path, weight, make_layer, beside=None):
        tensors, values = make_layer(*weight.shape, beside or {})
        self.put_tensors(path, tensors)
        weight.copy_(values)
        return tensors


def fp8_layer(n, k, block):
    """Codes, a scale for each block, and their values."""
    codes = (torch.randn(n, k) * 50).to(torch.float8_e4m3fn)
    scales = (torch.rand(-(-n // block[0]), -(-k // block[1])) + 0.5) / 500
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return codes, scales, codes.float() * spread[:n, :k]
