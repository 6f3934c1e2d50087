"""docs/operators.md says what regraft does today."""

import re
import runpy
from pathlib import Path

import onnx

from support.op_tables import FORMATS, ops_in

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/operators.md"


def test_the_page_is_up_to_date():
    written = runpy.run_path(str(ROOT / "tools/list-operators.py"))["write_page"]()
    assert PAGE.read_text().splitlines() == written.splitlines(), "run `make operators`"


def test_a_derivative_reaches_every_input_that_the_standard_calls_differentiable():
    standard = PAGE.read_text().partition("## ONNX: `ai.onnx`")[2].partition("\n## ")[0]
    reached = dict(re.findall(r"^\| (\w+) \| from \d+ \| (.*?) \|", standard, re.MULTILINE))
    differentiable = {
        (schema.name, parameter.name)
        for schema in onnx.defs.get_all_schemas()
        for parameter in schema.inputs
        if parameter.differentiation_category.name == "Differentiable" and schema.name in reached
    }
    assert len(differentiable) > 150
    assert {(op, name) for op, name in differentiable if name not in reached[op].split(", ")} == set()


def test_the_page_has_every_row_of_the_op_tables():
    """It is made by trying the ops that others define, and would miss one that nobody does."""
    rows = ops_in(path for name in ("onnx", "tf") for path in FORMATS.glob(f"{name}/lower/*.cpp"))
    assert len(rows) > 500
    assert rows - set(re.findall(r"^\| (\w+) \|", PAGE.read_text(), re.MULTILINE)) == set()
