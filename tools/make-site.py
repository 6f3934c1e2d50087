"""Builds the manual as a site, with Sphinx. A warning is an error.

Usage: make-site.py OUT_FOLDER

The pages are plain Markdown, so that they read well in a checkout. This copies them, and adds the navigation and the
reference of each API.
"""

import importlib
import inspect
import re
import shutil
import sys
import tempfile
from pathlib import Path

from sphinx.cmd.build import build_main

import regraft

ROOT = Path(__file__).parents[1]
MODULES = ["", ".ops", ".losses", ".optim", ".train", ".data", ".lora", ".explain", ".torch", ".tensorflow", ".backend"]
FIRST = ["Function", "Graft", "Graph", "Node", "Tensor"]
RECIPES = ["attack", "loss", "lora", "new-head", "explain", "budget", "gpu", "convert", "export"]
TOPICS = """python cpp command frameworks migrating layers signals editing custom-ops explain training training-mode
    transfer lora language-models memory gpu limits onnx tensorflow tensorflow-ops keras tflite stablehlo saving
    quantization operators"""
PARTS = {
    "Start": ["docs/install", "docs/tutorial"],
    "Recipes": [f"docs/recipes/{name}" for name in RECIPES],
    "Reference": [*(f"docs/{name}" for name in TOPICS.split()), "api/python", "api/cpp"],
    "How it works": ["docs/architecture", "docs/performance", "CONTRIBUTING", "CHANGELOG"],
}
SETTINGS = {
    "project": "regraft",
    "release": regraft.__version__,
    "root_doc": "index",
    "extensions": ["myst_parser", "sphinx.ext.autodoc"],
    "include_patterns": ["index.md", "C*.md", "docs/**", "api/**"],
    "html_theme": "furo",
    "html_title": f"regraft {regraft.__version__}",
    "html_static_path": ["static"],
    "html_css_files": ["wide.css"],
    "html_show_copyright": False,
    "html_copy_source": False,
    "myst_heading_anchors": 3,
    "default_role": "code",
    "add_module_names": False,
    "autodoc_member_order": "groupwise",
    "maximum_signature_line_length": 90,
}
# For code of 120 columns, as far as the two sidebars leave room.
WIDE = """
@media (min-width: 82em) {
  .sidebar-drawer { width: calc(50% - 34em); }
  .content { width: min(62em, 100vw - 37em); }
}
"""
# nanobind starts the docstring of a property with its signature, and allows None wherever regraft checks a type itself.
HOOKS = r"""
import re

def drop_none(app, kind, name, value, options, signature, result):
    return signature and re.sub(r" \| None(?! = None)", "", signature), result

def drop_signature(app, kind, name, value, options, lines):
    if kind == "property" and lines and lines[0].startswith("(self)"):
        del lines[0]

def setup(app):
    app.connect("autodoc-process-docstring", drop_signature)
    app.connect("autodoc-process-signature", drop_none)
"""


def toctree(entries: list[str], *options: str) -> str:
    return "\n".join(["", "```{toctree}", *options, "", *entries, "```", ""])


def module_page(name: str) -> str:
    """Autodoc does not know nanobind's functions for what they are, so it is told the kind of each member."""
    module = importlib.import_module(name)
    lines = [name, "=" * len(name), "", f".. automodule:: {name}"]
    for member in sorted(getattr(module, "__all__", dir(module)), key=lambda member: (member not in FIRST, member)):
        value = getattr(module, member)
        home = getattr(value, "__module__", "")
        is_own = name == "regraft" or home in (name, name.replace("regraft.", "regraft._core."))
        if member.startswith("_") or not callable(value) or not is_own:
            continue
        lines += ["", f".. auto{'class' if inspect.isclass(value) else 'function'}:: {member}"]
        lines += (
            ["   :members:", "   :undoc-members:", "   :exclude-members: get, items, keys, values"]
            if inspect.isclass(value)
            else []
        )
    return "\n".join(lines) + "\n"


def header_page(header: Path) -> str:
    declarations = re.sub(r"^#(pragma|include) .*\n+", "", header.read_text(), flags=re.MULTILINE)
    return f"# regraft/{header.name}\n\n````cpp\n{declarations}````\n"


def generated_pages() -> dict[str, str]:
    modules = {f"api/regraft{name}.rst": module_page(f"regraft{name}") for name in MODULES}
    headers = {f"api/{path.name}.md": header_page(path) for path in sorted(ROOT.glob("include/regraft/*.h"))}
    home = re.sub(r"\]\((?!\w+:|#)", "](docs/", (ROOT / "docs/index.md").read_text())
    return (
        {
            "index.md": home
            + "".join(toctree(pages, ":hidden:", f":caption: {part}") for part, pages in PARTS.items()),
            "api/python.md": "# Python API\n" + toctree([f"/{path}" for path in modules], ":maxdepth: 1"),
            "api/cpp.md": "# C++ API\n" + toctree([f"/{path}" for path in headers], ":maxdepth: 1"),
            "conf.py": "".join(f"{key} = {value!r}\n" for key, value in SETTINGS.items()) + HOOKS,
            "static/wide.css": WIDE,
        }
        | modules
        | headers
    )


def main(destination: str) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        # The pages link to examples and to tests.
        for folder in ("docs", "examples", "tests"):
            shutil.copytree(ROOT / folder, source / folder)
        for page in ROOT.glob("C*.md"):
            shutil.copy(page, source)
        (source / "docs/index.md").unlink()
        for path, content in generated_pages().items():
            (source / path).parent.mkdir(exist_ok=True)
            (source / path).write_text(content)
        return int(build_main(["--fail-on-warning", "--quiet", "--doctree-dir", scratch, str(source), destination]))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(main(sys.argv[1]))
