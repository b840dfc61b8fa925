"""The examples in the docs run, and their links lead somewhere."""

import re
from pathlib import Path

import huggingface_hub
import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """But those that need several processes, as test_tensor_parallel.py starts them."""
    pattern = r"^```python\n(?!# torchrun)(.*?)^```"
    return re.findall(pattern, page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    for model in re.findall(r'"(HuggingFaceTB/[\w.-]+)"', "".join(examples(page))):
        try:
            huggingface_hub.hf_hub_download(model, "config.json")
        except OSError:
            pytest.skip(f"needs {model} from the Hugging Face Hub")
    monkeypatch.chdir(tmp_path)
    names = {}
    for index, example in enumerate(examples(page)):
        exec(compile(example, f"{page.name}, example {index + 1}", "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    text = page.read_text("utf-8")
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
