"""The examples in the docs run, and their links and paths lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
EXPORT = ROOT / "docs" / "export.md"


def examples(page, language="python"):
    """Examples that need several processes are left to the tests of tensor parallelism."""
    pattern = rf"^```{language}\n(?!# torchrun)(.*?)^```"
    return re.findall(pattern, page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def run_examples(page):
    names = {}
    for index, example in enumerate(examples(page)):
        exec(compile(example, f"{page.name}, example {index + 1}", "exec"), names)
    return names


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page != EXPORT], ids=lambda p: p.name
)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    if page.stem == "executorch":  # It has an environment of its own, in `make test-executorch`.
        pytest.importorskip("executorch")
    for model in re.findall(r'"(HuggingFaceTB/[\w.-]+)"', "".join(examples(page))):
        try:
            huggingface_hub.hf_hub_download(model, "config.json")
        except OSError:
            pytest.skip(f"needs {model} from the Hugging Face Hub")
    monkeypatch.chdir(tmp_path)
    run_examples(page)


def test_an_exported_package_gives_the_same_sum_without_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    model = run_examples(EXPORT)["model"]
    (commands,) = examples(EXPORT, "sh")
    shutil.copy(ROOT / "examples" / "aot_inductor" / "run.cpp", tmp_path)
    printed = subprocess.check_output(["sh", "-ec", commands], text=True)
    assert float(printed) == pytest.approx(model(torch.ones(3, 512)).sum().item(), rel=1e-5)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    text = page.read_text("utf-8")
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_paths_that_a_page_names_exist(page):
    pattern = r"[` ]((?:benchmarks|include|kernels|python|src|tests)/[\w./]*)`"
    paths = re.findall(pattern, page.read_text("utf-8"))
    assert [path for path in paths if not (ROOT / path).exists()] == []
