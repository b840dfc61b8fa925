"""One rank of test_tensor_parallel.py: loads each case with tp_plan, and saves what it found."""

import json
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import needlefish as nf
from expert_files import TOKENS, logits
from needlefish._core.packed_weight import pack_tall
from needlefish._loading import load


def error_of(call):
    try:
        call()
    except (ValueError, RuntimeError) as error:
        return str(error)
    return None


def observe(folder, options):
    packed = []

    def record(pack, *arguments):
        packed.append(pack(*arguments))
        return packed[-1]

    load.pack, load.pack_tall = partial(record, nf.pack), partial(record, pack_tall)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model = nf.from_pretrained(folder, tp_plan="auto", **options)
        except ValueError as error:
            return {"error": str(error)}
    prompt = {"inputs": TOKENS[:1], "max_new_tokens": 3, "do_sample": False}
    return {
        "logits": logits(model),
        "logits with gradients on": model(TOKENS).logits.detach(),
        "tokens": model.generate(**prompt, cache_implementation="static", disable_compile=True),
        "shapes": {key: tuple(each.shape) for key, each in model.named_parameters()},
        "packed elements": sum(each.numel() for each in packed),
        "warnings": [str(each.message) for each in caught],
        "backward": error_of(lambda: model(TOKENS).logits.sum().backward()),
        "save": error_of(lambda: nf.save_pretrained(model, folder / "saved")),
        "own save": error_of(lambda: model.save_pretrained(folder / "saved")),
        "fused logits": logits(nf.fuse(model)),
    }


if __name__ == "__main__":
    root = Path(sys.argv[1])
    torch.set_num_threads(1)
    cases = json.loads((root / "cases.json").read_text())
    found = {name: observe(root / name, options) for name, options in cases.items()}
    torch.save(found, root / f"rank-{dist.get_rank()}.pt")
    dist.destroy_process_group()
