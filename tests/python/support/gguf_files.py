"""The GGUF files that llama.cpp wrote for the tests, and changed copies of them."""

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

WRITTEN = Path(__file__).parents[1] / "data/gguf"  # By tests/writers/write_gguf.py.
TYPES = WRITTEN / "types-00001-of-00002.gguf"  # It has a layer of each type.
LOGITS = load_file(WRITTEN / "logits.safetensors")
TOKENS = LOGITS.pop("tokens")
Type = gguf.GGMLQuantizationType


def last_logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits[0, -2:].float().cpu()


def dequantized(data, kind):
    return torch.from_numpy(gguf.quants.dequantize(data, kind).copy())


@dataclass
class GgufFile:
    metadata: dict
    tensors: dict  # By name: the data as the package holds it, and its type.

    @staticmethod
    def read(name):
        """Joins its shards."""
        paths = sorted(WRITTEN.glob(f"{name}-0*")) or [WRITTEN / f"{name}.gguf"]
        readers = [gguf.GGUFReader(path) for path in paths]
        fields = readers[0].fields
        return GgufFile(
            {
                key: fields[key].contents()
                for key in fields
                if not key.startswith(("GGUF", "split"))
            },
            {t.name: (np.array(t.data), t.tensor_type) for each in readers for t in each.tensors},
        )

    def values(self, name):
        return dequantized(*self.tensors[name])

    def convert(self, kind, part=""):
        """Gives another type to the matrices that have `part` in their name."""
        for name, (_, stored) in self.tensors.items():
            if part in name and stored != Type.F32:
                self.tensors[name] = (gguf.quants.quantize(self.values(name).numpy(), kind), kind)
        return self

    def write(self, path, **options):
        metadata = dict(self.metadata)
        writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **options)
        if alignment := metadata.pop("general.alignment", None):
            writer.add_custom_alignment(alignment)
        for key, value in metadata.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path
