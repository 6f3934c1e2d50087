"""Runs the Python examples of the README and of docs/, each page as one script."""

import contextlib
import io
import re
from pathlib import Path

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

import regraft as rg

ROOT = Path(__file__).parents[1]
# An example, and what it prints if a text block follows it directly.
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
OP_PAGES = [ROOT / "docs" / name for name in ("python.md", "layers.md", "signals.md")]


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=name_of)
def test_the_examples_run_and_print_what_they_show(page, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {}
    for example in EXAMPLE.finditer(text):
        # The blank lines make a traceback give the page's own line numbers.
        source = "\n" * text.count("\n", 0, example.start(1)) + example[1]
        try:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(source, page, "exec"), names)
        except LocalEntryNotFoundError:
            pytest.skip("the model hub cannot be reached")
        if example[2] is not None:
            assert printed.getvalue() == example[2]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_python_manual_lists_every_op():
    stub = Path(rg.__file__).with_name("ops.pyi").read_text()
    listed = re.findall(r"`(\w+)[`(]", "".join(page.read_text() for page in OP_PAGES if page.exists()))
    assert set(re.findall(r"^def (\w+)", stub, re.MULTILINE)) - set(listed) == set()
