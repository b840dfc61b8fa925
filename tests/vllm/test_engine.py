"""The whole engine, on interpreted_worker.py, against Transformers' model with our layers."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pytest
import requests
import torch

import needlefish as nf
from checkpoint_files import float_model, quantized_layers, vectors
from models import GOLDEN, MIXTURES, TOP_K, dense, mixture

PROMPTS = [[1, 5, 9, 33, 63, 7], [1, 40, 2]]
TOKENS = 3
START_SECONDS = 600


@torch.no_grad()
def expected_log_probabilities(model, prompt, tokens):
    """Of each step, [tokens, vocabulary]."""
    logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(1)


def check_generation(process, folder, **options):
    model = nf.from_pretrained(folder, dtype=torch.float32)
    (results,) = process("generate", folder, PROMPTS, TOKENS, **options)
    for prompt, (tokens, found) in zip(PROMPTS, results, strict=True):
        expected = expected_log_probabilities(model, prompt, tokens)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
        assert tokens == expected.argmax(1).tolist()


@pytest.mark.parametrize("name", [name for name in GOLDEN if name != "ct_fp8_dynamic"])
def test_golden_checkpoints_generate(engine_process, name):
    check_generation(engine_process, vectors() / "checkpoints" / name)


def test_fp8_activations_generate(engine_process):
    """The last bit of attention can tip an FP8 code. That must cost less than all rounding does."""
    folder = vectors() / "checkpoints" / "ct_fp8_dynamic"
    model, unrounded = (nf.from_pretrained(folder, dtype=torch.float32) for _ in range(2))
    for path, weight in quantized_layers(model).items():
        unrounded.set_submodule(path, nf.Linear(nf.pack(replace(weight, scheme="wfp8a16"))))
    (results,) = engine_process("generate", folder, PROMPTS, TOKENS)
    for prompt, (tokens, found) in zip(PROMPTS, results, strict=True):
        expected, exact = (
            expected_log_probabilities(m, prompt, tokens) for m in (model, unrounded)
        )
        assert (found - expected).norm() < (exact - expected).norm() / 2


@pytest.mark.parametrize("worker", ["InterpretedWorker", "PiecewiseWorker"])
def test_a_compiled_model_generates(engine_process, worker, tmp_path):
    checkpoint = dense("gptq-act-order")
    checkpoint.make_float("model.layers.0.self_attn.v_proj")
    cache = tmp_path / "cache"
    options = {"enforce_eager": False, "worker_cls": f"interpreted_worker.{worker}"}
    options["environment"] = {"VLLM_CACHE_ROOT": str(cache)}
    check_generation(engine_process, checkpoint.write(tmp_path / "model"), **options)
    if worker == "PiecewiseWorker":
        (graph,) = cache.rglob("computation_graph.py")
        assert "needlefish._linear_forward" in graph.read_text()


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral"])
def test_experts_that_the_library_saved_generate(engine_process, model_type, tmp_path):
    config = MIXTURES[model_type][0] | {"model_type": model_type, "num_experts_per_tok": TOP_K}
    nf.save_pretrained(nf.quantize_(float_model(**config), "w4a16-g32"), tmp_path)
    check_generation(engine_process, tmp_path)


@contextmanager
def server(folder, *arguments):
    """Yields a session with it, and its address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, *arguments]
    command += ["--host=127.0.0.1", f"--port={port}", "--skip-tokenizer-init", "--enforce-eager"]
    command += ["--dtype=float32", "--max-model-len=32", f"--kv-cache-memory-bytes={2**22}"]
    command += ["--worker-cls=interpreted_worker.InterpretedWorker"]
    command += ["--kernel-config", json.dumps({"enable_jit_warmup": False})]
    command += ["--compilation-config", json.dumps({"custom_ops": ["none"]})]
    address, deadline = f"http://127.0.0.1:{port}", time.monotonic() + START_SECONDS
    with subprocess.Popen(command, start_new_session=True) as process, requests.Session() as client:
        client.trust_env = False  # No proxy.
        try:
            while not is_up(client, address):
                assert process.poll() is None, "the server ended"
                assert time.monotonic() < deadline, "the server did not start"
                time.sleep(1)
            yield client, address
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def is_up(client, address):
    with suppress(requests.ConnectionError):
        return client.get(f"{address}/health", timeout=START_SECONDS).ok
    return False


def test_vllm_serve_runs_experts_on_two_ranks(tmp_path):
    folder = mixture("gptq-act-order").write(tmp_path)
    prompt = PROMPTS[0]
    request = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "logprobs": 0}
    request |= {"ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
    with server(folder, "--quantization", "needlefish", "-tp=2") as (client, address):
        response = client.post(f"{address}/v1/completions", json=request, timeout=START_SECONDS)
    assert response.ok, response.text
    (choice,) = response.json()["choices"]
    model = nf.from_pretrained(folder, dtype=torch.float32)
    best = expected_log_probabilities(model, prompt, choice["token_ids"]).max(1)
    assert choice["token_ids"] == best.indices.tolist()
    found = torch.tensor(choice["logprobs"]["token_logprobs"])
    torch.testing.assert_close(found, best.values, rtol=0, atol=1e-4)
