"""Folders import one way only, as docs/architecture.md says, and PyTorch is used by its C ABI."""

import ast
import re
import subprocess
from graphlib import TopologicalSorter
from importlib.resources import files
from pathlib import Path

import pytest

import needlefish

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python" / "needlefish"

# Each folder of C++, and those that it may include besides itself and its own subfolders.
BASE = {"layout", "needlefish", "core"}
CUDA_PARTS = {*BASE, "cuda/runtime", "cuda/pack", "cuda/tuning", "cuda/launch"}
DEVICE = {"layout", "kernels/ptx"}
LOOP = {*DEVICE, "kernels/sources", "kernels/epilogue", "kernels/experts", "kernels/loops"}
INCLUDES = {
    "layout": set(),
    "needlefish": set(),
    "core": BASE,
    "formats": BASE,
    "cpu": BASE,
    "cuda/runtime": BASE,
    "cuda/pack": BASE,
    "cuda/tuning": {*BASE, "cuda/runtime"},
    "cuda/launch": CUDA_PARTS,
    "cuda": CUDA_PARTS,
    "vulkan": BASE,
    "api": {*BASE, "cpu", "cuda", "vulkan"},
    "edge": {*BASE, "cpu", "vulkan", "api"},
    "executorch": {*BASE, "edge"},
    # A build without CUDA leaves out torch/cuda, so the rest of the binding must not need cuda.
    "torch": {*BASE, "formats", "edge", "cpu", "vulkan", "api"},
    "torch/cuda": {*CUDA_PARTS, "cuda", "api", "torch"},
    "kernels/ptx": {"layout"},
    "kernels/decode": DEVICE,
    "kernels/embedding": {*DEVICE, "kernels/decode"},
    "kernels/prologue": DEVICE,
    "kernels/expand": {*DEVICE, "kernels/decode"},
    "kernels/sources": {*DEVICE, "kernels/decode"},
    "kernels/epilogue": {*DEVICE, "kernels/sources"},
    "kernels/experts": {*DEVICE, "kernels/prologue", "kernels/epilogue"},
    "kernels/loops": LOOP,
    "kernels/loops/mma": LOOP,
    "kernels/loops/wgmma": LOOP,
}

# Each part of the Python package, and those that it may import besides itself.
CHECKPOINTS = {"_core", "_files", "_formats"}
MODELS = {"_core", "_transformers", "_calibration", "_models"}
IMPORTS = {
    "_core": set(),
    "_files": {"_core"},
    "_formats": CHECKPOINTS,
    "_transformers": set(),
    "_calibration": {"_core"},
    "_models": MODELS,
    "_fusion": MODELS,
    "_decoding": {*MODELS, "_fusion"},
    "_loading": {*CHECKPOINTS, *MODELS},
    "_saving": {*CHECKPOINTS, *MODELS, "_fusion", "_loading"},
    "_lowering": {"_core"},
    "executorch": {"_core", "_transformers", "_lowering"},
    "_vllm": CHECKPOINTS,
    "_bench": {"_core"},
    "_pickled": set(),
    "compat": MODELS,
    "cli": {*CHECKPOINTS, *MODELS, "_fusion", "_loading", "_saving", "_vllm", "_bench", "__init__"}
    | {"_decoding", "executorch"},
    "__init__": {"_core", "_models", "_fusion", "_loading", "_saving", "_lowering", "_pickled"}
    | {"_decoding"},
}
USERS_OF_TRANSFORMERS = {"_transformers", "_loading", "_saving", "cli"}


def cpp_includes():
    """By each file's name, as an #include spells it, the project's files that it includes."""
    roots = {"include": ROOT / "include", "src": ROOT / "src", "kernels": ROOT}
    return {
        path.relative_to(root).as_posix(): set(
            re.findall(r'(?m)^#include "(.+)"', path.read_text("utf-8"))
        )
        for folder, root in roots.items()
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".h", ".cpp", ".cu", ".cuh")
    }


def folder_of(name):
    """The innermost one that has a rule."""
    folders = [folder for folder in INCLUDES if name.startswith(f"{folder}/")]
    assert folders, f"{name} needs a rule in INCLUDES"
    return max(folders, key=len)


def imported_names(path):
    """Those in functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def python_imports():
    """By each file's path in the package, the package's files that it imports."""
    paths = {path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")}
    modules = {
        ".".join(("needlefish", *path.with_suffix("").parts)).removesuffix(".__init__"): path
        for path in paths
    }
    return {
        path: {
            modules.get(name) or modules[name.rpartition(".")[0]]
            for name in imported_names(PACKAGE / path)
            if name.partition(".")[0] == "needlefish"
        }
        for path in paths
    }


def part_of(path):
    return path.parts[0].removesuffix(".py")


def test_a_folder_includes_only_those_that_it_may():
    for name, included in cpp_includes().items():
        folder = folder_of(name)
        assert set(map(folder_of, included)) <= {folder, *INCLUDES[folder]}, name


def test_a_package_imports_only_those_that_it_may():
    for path, imported in python_imports().items():
        part = part_of(path)
        assert set(map(part_of, imported)) <= {part, *IMPORTS[part]}, path
        if any(name.partition(".")[0] == "transformers" for name in imported_names(PACKAGE / path)):
            assert part in USERS_OF_TRANSFORMERS, path


@pytest.mark.parametrize(
    "graph",
    [cpp_includes, python_imports, INCLUDES.copy, IMPORTS.copy],
    ids=["headers", "modules", "folders", "packages"],
)
def test_nothing_imports_in_a_circle(graph):
    edges = {node: targets - {node} for node, targets in graph().items()}
    assert any(edges.values())
    TopologicalSorter(edges).prepare()  # Its CycleError names the files in the circle.


def test_the_tests_have_the_folders_of_the_package():
    folders = {path.parent.name for path in (ROOT / "tests" / "python").glob("*/test_*.py")}
    assert folders <= {part.lstrip("_") for part in IMPORTS}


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
    users = {
        path.relative_to(PACKAGE): set(uses_of_internals(path)) for path in PACKAGE.rglob("*.py")
    }
    assert users[Path("_transformers", "loading.py")]
    assert {p: uses for p, uses in users.items() if uses and p.parts[0] != "_transformers"} == {}
