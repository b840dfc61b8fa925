"""Loading takes the packed model's memory and that of a few layers. `-s` prints the figures."""

import json
import shutil
import subprocess
import sys

import torch

import needlefish as nf
from checkpoint_files import LLAMA, Checkpoint, float_model, gptq_tensors, settings_for

WIDTH = 2048
BLOCKS = 6  # Of seven square layers.
SCHEME = "w4a16-g128"

# A process of its own, since a peak cannot be reset. A small load first imports everything.
# Each model is kept, so that the next one's peak on the CPU rises above the last.
MEASURE = """
import json, pathlib, re, sys, torch, needlefish as nf

def resident(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(field + r":\\s*(\\d+)", status)[1])

device, small, *loads = sys.argv[1:]
on_gpu = device == "cuda"
models = [nf.from_pretrained(small, device)]
for folder, scheme in zip(loads[::2], loads[1::2]):
    host, gpu = resident("VmRSS"), torch.cuda.memory_allocated() if on_gpu else 0
    models.append(nf.from_pretrained(folder, device, scheme=scheme or None))
    print(json.dumps({
        "model": sum(parameter.nbytes for parameter in models[-1].parameters()),
        "host": resident("VmHWM") - host,
        "gpu": torch.cuda.max_memory_allocated() - gpu if on_gpu else 0,
    }))
"""


def large_checkpoint(quantized):
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": BLOCKS}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 16}
    with torch.device("meta"):
        shapes = {name: t.shape for name, t in float_model(**sizes).state_dict().items()}
    weight = torch.randn(WIDTH, WIDTH).half()
    layer = gptq_tensors(nf.quantize(weight, SCHEME), 1) if quantized else {"weight": weight}
    settings = settings_for("gptq", SCHEME, False) if quantized else None
    checkpoint = Checkpoint(LLAMA | sizes | {"quantization_config": settings}, {}, {})
    for name, shape in shapes.items():
        tensors = layer if shape == weight.shape else {"weight": torch.ones(shape).half()}
        checkpoint.put_tensors(name.removesuffix(".weight"), tensors)
    return checkpoint


def test_peak_memory_is_the_packed_model_and_a_few_layers(device, tmp_path):
    schemes = {"float": SCHEME, "gptq": ""}
    arguments = [device, Checkpoint.make().write(tmp_path / "small")]
    for stored, scheme in schemes.items():
        arguments += [large_checkpoint(stored == "gptq").write(tmp_path / stored), scheme]
    output = subprocess.check_output([sys.executable, "-c", MEASURE, *arguments])
    shutil.rmtree(tmp_path)

    few_layers = 4 * WIDTH * WIDTH * 2  # In float16.
    for stored, peak in zip(schemes, map(json.loads, output.splitlines()), strict=True):
        print(stored, device, {name: f"{size / 2**20:.1f} MiB" for name, size in peak.items()})
        assert few_layers < peak["model"] / 2
        on_host = peak["model"] if device == "cpu" else 0
        assert on_host / 2 <= peak["host"] <= on_host + few_layers, stored
        assert peak["gpu"] <= peak["model"] - on_host + few_layers, stored


def test_float_experts_are_read_a_stack_at_a_time(tmp_path):
    sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 8}
    sizes |= {"model_type": "qwen3_moe", "architectures": None, "num_hidden_layers": 16}
    with torch.device("meta"):
        shapes = {name: t.shape for name, t in float_model(**sizes).state_dict().items()}
    tensors = {name: torch.ones(()).half().expand(shape) for name, shape in shapes.items()}
    large = Checkpoint(LLAMA | sizes, tensors, {}).write(tmp_path / "large")
    arguments = ["cpu", Checkpoint.make().write(tmp_path / "small"), large, SCHEME]
    peak = json.loads(subprocess.check_output([sys.executable, "-c", MEASURE, *arguments]))
    shutil.rmtree(tmp_path)

    print({name: f"{size / 2**20:.1f} MiB" for name, size in peak.items()})
    few_stacks = 4 * 8 * 1024 * 512 * 2  # Of gate and up, in float16.
    assert few_stacks < peak["model"]
    assert peak["host"] <= peak["model"] + few_stacks
