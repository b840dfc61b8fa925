"""Folders import one way only, as docs/architecture.md says, and PyTorch is used by its C ABI."""

import ast
import re
import subprocess
from importlib.resources import files
from pathlib import Path

import pytest

import needlefish

ROOT = Path(__file__).parents[2]
BASE = {"layout", "needlefish", "core"}
INCLUDES = {
    "src/layout": {"layout"},
    "include/needlefish": {"needlefish"},
    "src/core": BASE,
    "src/formats": {*BASE, "formats"},
    "kernels": {"layout", "kernels"},
    "src/cuda": {*BASE, "cuda"},
    "src/cpu": {*BASE, "cpu"},
    "src/api": {*BASE, "cuda", "cpu", "api"},
}
PACKAGES = ["_lowering", "_fusion", "checkpoints", "compat", "_vllm", "cli"]


@pytest.mark.parametrize("folder", INCLUDES)
def test_a_folder_includes_only_those_above_it(folder):
    for path in filter(Path.is_file, (ROOT / folder).rglob("*")):
        included = re.findall(r'^#include "(\w+)/', path.read_text("utf-8"), re.MULTILINE)
        assert set(included) <= INCLUDES[folder], path


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_a_package_imports_only_those_before_it():
    def rank(name):
        return PACKAGES.index(name) if name in PACKAGES else -1

    root = ROOT / "python" / "needlefish"
    for path in set(root.rglob("*.py")) - {root / "__init__.py"}:
        for name in imported_names(path):
            if name.startswith("needlefish."):
                assert rank(name.split(".")[1]) <= rank(path.relative_to(root).parts[0]), path


def test_the_binding_needs_none_of_pytorchs_cpp_symbols():
    """Any of them could change in its next release."""
    library = files(needlefish) / "libneedlefish_torch.so"
    command = ["nm", "--dynamic", "--undefined-only", "--demangle", str(library)]
    symbols = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "aoti_torch_library_def" in symbols
    assert re.findall(r".*\b(?:at|c10|torch|caffe2)::.*", symbols) == []


# Transformers does not document these attributes of its models, configs and layers.
UNDOCUMENTED = {
    *("_from_config", "_get_dtype_plan", "_tp_size", "_weight_conversions", "_apply_gate"),
    *("_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected", "_old_forward"),
    *("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict", "_tied_weights_keys", "_tp_plan"),
    *("all_tied_weights_keys", "get_expanded_tied_weights_keys", "named_non_persistent_buffers"),
    *("hf_quantizer", "is_remote_code", "_process_model_before_weight_loading"),
}


def uses_of_internals(path):
    """Of Transformers: its submodules, whether imported or named, and undocumented attributes."""
    yield from (name for name in imported_names(path) if re.match(r"transformers\.\w+\.", name))
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        match node:
            case ast.Constant(str(name)) | ast.alias(name) if re.match(r"transformers\.", name):
                yield name
            case ast.Attribute(attr=name) | ast.Constant(str(name)) | ast.FunctionDef(name):
                yield from {name} & UNDOCUMENTED


def test_only_the_adapter_uses_transformers_internals():
    root = ROOT / "python" / "needlefish"
    users = {path.relative_to(root): set(uses_of_internals(path)) for path in root.rglob("*.py")}
    assert users[Path("_transformers", "loading.py")]
    assert {p: uses for p, uses in users.items() if uses and p.parts[0] != "_transformers"} == {}
