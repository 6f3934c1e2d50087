"""The text form of a graph, and the dumps between passes."""

import re
from pathlib import Path

import numpy as np
import pytest

import regraft as rg
from support.onnx_models import one_node

PAGE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()


def test_the_architecture_page_shows_the_real_dumps(capfd, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REGRAFT_DUMP_IR", "all")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(example, names)
    dumps = capfd.readouterr().err
    shown = re.findall(r"```text\n(// after .*?)```", PAGE, re.DOTALL)
    assert len(shown) >= 3
    for dump in shown:
        assert dump in dumps
    assert [name for name in re.findall(r"// after (.*)", dumps) if f"`{name}`" not in PAGE] == []


@pytest.mark.parametrize("setting, names", [("", []), ("prune,lower", ["lower", "prune"]), ("low", [])])
def test_only_the_passes_that_are_named_are_dumped(setting, names, capfd, monkeypatch):
    graph = rg.Graph()
    y = rg.ops.exp(graph.input("x", [2]))
    monkeypatch.setenv("REGRAFT_DUMP_IR", setting)
    graph.run(y, {"x": np.ones(2)})
    assert re.findall(r"// after (.*)", capfd.readouterr().err) == names


def test_a_region_is_nested_under_its_node():
    graph = rg.Graph()
    x = graph.input("x", [])
    graph.outputs["y"] = rg.ops.cond(x > 0, lambda: rg.ops.exp(x), lambda: x)
    lines = str(graph).splitlines()
    start = next(i for i, line in enumerate(lines) if " = if(" in line)
    assert re.fullmatch(r"    then\(%\w+: float32\[\]\) \{", lines[start + 1])
    assert re.fullmatch(r"      %\w+: float32\[\] = exp\(%\w+\)", lines[start + 2])


def test_a_files_nodes_keep_their_ops_attributes_and_odd_names():
    model, _ = one_node("Mystery", [np.ones(3, "float32"), None], outputs=["two\nlines"], mode="fast", sizes=[1, 2])
    assert (
        "  %'two\\x0alines' = onnx.Mystery(%x0, none) {mode='fast', sizes=[1, 2]}" in str(rg.load(model)).splitlines()
    )
