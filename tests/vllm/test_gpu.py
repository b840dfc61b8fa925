"""The whole engine on a GPU, against Transformers' model with our layers on the CPU."""

import pytest
import torch

import needlefish as nf
from checkpoint_files import float_model
from models import AS_MISTRAL, calibrated

pytestmark = pytest.mark.gpu

TOKENS = 6
VOCABULARY = 512
DENSE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 512,
}
# Every token takes every expert, so rounding cannot change the routing.
MIXTURE = DENSE | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
}
BLOCK_FP8 = "wfp8afp8-b128x128-ag128"
EAGER = {"enforce_eager": True}


@torch.no_grad()
def log_probabilities(folder, dtype, prompts, results):
    model = nf.from_pretrained(folder, dtype=dtype)
    texts = [prompt + tokens[:-1] for prompt, (tokens, _) in zip(prompts, results, strict=True)]
    logits = [model(torch.tensor([text])).logits[0, -TOKENS:] for text in texts]
    return torch.cat(logits).float().log_softmax(1)


def check_requests(process, folder, cache, **options):
    """Returns the kernels of ours that were compiled at the start, and those compiled later."""
    lengths = [(7, 2, 290, 33, 1), (4,), (70,), (150,)]  # A graph pads the five to eight.
    batches = [[torch.randint(VOCABULARY, (n,)).tolist() for n in each] for each in lengths]
    ((results, *kernels),) = process("generate_on_a_gpu", folder, batches, TOKENS, cache, **options)
    prompts = [prompt for batch in batches for prompt in batch]
    exact, rounded = (
        log_probabilities(folder, dtype, prompts, results)
        for dtype in (torch.float32, torch.bfloat16)
    )
    found = torch.cat([each for _, each in results])
    assert (found - exact).norm() < 2 * (rounded - exact).norm()
    return kernels


@pytest.mark.parametrize(
    ("config", "scheme", "options"),
    [
        (DENSE, "w4a16-g128", {}),
        (DENSE, "wfp8afp8", AS_MISTRAL | EAGER),
        (MIXTURE, "w4a16-g128", EAGER),
        (MIXTURE, BLOCK_FP8, {}),
    ],
    ids=["int4-graphs", "fp8-eager", "int4-experts-eager", "block-fp8-experts-graphs"],
)
def test_requests_are_right_and_compile_nothing(gpu_process, config, scheme, options, tmp_path):
    folder = tmp_path / "model"
    nf.save_pretrained(nf.quantize_(float_model(**config).bfloat16(), scheme), folder)
    at_start, later = check_requests(gpu_process, folder, tmp_path / "kernels", **options)
    assert at_start
    assert not later


def test_vllms_own_kernels_run_a_calibrated_folder(gpu_process, tmp_path):
    folder = calibrated(tmp_path, "w4a16-g128", **DENSE, dtype="bfloat16")
    kernels = check_requests(gpu_process, folder, tmp_path / "kernels", quantization=None, **EAGER)
    assert not any(kernels)
