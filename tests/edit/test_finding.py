"""Walks, selections and pictures."""

import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx.helper import make_node

import regraft as rg
from support.command import complaint, succeed
from support.onnx_oracle import onnx_model

NAMES = ["/block1/conv/Relu", "/block1/Tanh", "/block10/Relu", "head"]


@pytest.fixture
def model():
    values = ["x", "a", "b", "c", "y"]
    ops = ["Relu", "Tanh", "Relu", "Sigmoid"]
    nodes = [make_node(op, [x], [y], name) for op, x, y, name in zip(ops, values, values[1:], NAMES)]
    return onnx_model(nodes, {"x": ["batch", 3]}, ["y"])


def names(nodes):
    return [node.name for node in nodes]


@given(st.data())
def test_walks_agree_with_powers_of_the_adjacency_matrix(data):
    count = 12
    graph = rg.Graph()
    tensors = [graph.input("x", ()), graph.input("y", ())]
    edges = np.zeros((count, count), bool)
    for i in range(2, count):
        a, b = (data.draw(st.integers(0, i - 1)) for _ in range(2))
        tensors.append(tensors[a] + tensors[b])
        edges[[a, b], i] = True
    nodes = graph.nodes
    seeds, outside, barriers = (sorted(data.draw(st.sets(st.integers(0, count - 1), max_size=3))) for _ in range(3))
    inside = ~np.isin(np.arange(count), outside)
    edges &= np.outer(inside & ~np.isin(np.arange(count), barriers), inside)
    options = {"within": [nodes[i] for i in np.flatnonzero(inside)], "stop_at": [tensors[i] for i in barriers]}

    for walk, step in [(rg.forward_walk, edges), (rg.backward_walk, edges.T)]:
        reach = np.linalg.matrix_power(step | np.eye(count, dtype=bool), count)
        expected = np.flatnonzero(reach[seeds].any(axis=0) & inside)
        assert walk([nodes[i] for i in seeds], **options) == [nodes[i] for i in expected]
        without_seeds = walk([nodes[i] for i in seeds], **options, inclusive=False)
        assert without_seeds == [nodes[i] for i in expected if i not in seeds]


def test_a_long_chain_is_walked_and_pruned_without_recursion():
    graph = rg.Graph()
    x = y = graph.input("x", ())
    for _ in range(100_000):
        y = -y
    assert rg.forward_walk(x.node) == rg.backward_walk(y) == graph.nodes
    assert graph.prune(keep=x) == 100_000


def test_selection(model, load):
    graph = load(model)
    assert names(graph.select("Relu")) == [NAMES[0], NAMES[2]]
    assert names(graph.select(["Tanh", "Sigmoid"])) == [NAMES[1], NAMES[3]]
    assert names(graph.select(scope="block1")) == names(graph.select(scope="/block1/")) == NAMES[:2]
    assert names(graph.select(scope="head")) == ["head"]
    assert names(graph.select(pattern=r"\d{2}|^h")) == NAMES[2:]
    assert names(graph.select("Relu", "block1", "conv")) == NAMES[:1]
    assert graph.select([]) == []
    assert graph.select() == graph.nodes
    with pytest.raises(rg.InvalidError, match="not a regular expression"):
        graph.select(pattern="(")
    with pytest.raises(rg.InvalidError, match="RE2"):
        graph.select(pattern="(?!a)")


def test_a_pattern_copes_with_a_very_long_name():
    graph = rg.Graph()
    x = graph.input("a" * 200_000 + "b", ())
    assert graph.select(pattern="^a*b") == [x.node]


def drawing(dot):
    """The labels and colours of the boxes, and the number of edges, as Graphviz draws them."""
    svg = subprocess.run(["dot", "-Tsvg"], input=dot, capture_output=True, encoding="utf-8", check=True).stdout
    groups = ElementTree.fromstring(svg).findall(".//{*}g")
    boxes = {
        tuple(line.text for line in group.findall("{*}text")): group[1].get("fill")
        for group in groups
        if group.get("class") == "node"
    }
    return boxes, sum(group.get("class") == "edge" for group in groups)


needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


@needs_graphviz
def test_a_picture_folds_scopes_and_highlights(model, load):
    graph = load(model)
    boxes, edges = drawing(graph.to_dot(depth=1, highlight=graph.select("Relu")))
    assert boxes == {
        ("x",): "lightblue",
        ("/block1/", "1 of 2 nodes"): "lemonchiffon",
        ("Relu", "/block10/Relu"): "gold",
        ("Sigmoid", "head"): "white",
        ("y",): "lightblue",
    }
    assert edges == 4
    assert len(drawing(graph.to_dot())[0]) == 6
    assert "head" in graph._repr_svg_()


@needs_graphviz
def test_names_stay_text(load):
    name = 'a" shape=star] \\N <b>&lt;\nü\\'
    graph = load(onnx_model([make_node("Relu", ["x"], [name], name)], {"x": [name]}, [name]))
    shown = name.replace("\n", "\\x0a")
    assert list(drawing(graph.to_dot())[0]) == [("x",), ("Relu", shown), (shown,)]


def test_a_notebook_falls_back_on_the_repr(model, load, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    graph = load(model)
    assert graph._repr_svg_() is None
    assert repr(graph) == "<Graph of 5 nodes; inputs 'x'; outputs 'y'>"


def test_the_command_draws_the_same_picture(model, load, tmp_path):
    graph = load(model)
    printed = succeed(
        "inspect", tmp_path / "model", "--dot", "--depth", "1", "--highlight", "Tanh", "--highlight", "^h"
    )
    assert printed.stdout == graph.to_dot(1, NAMES[1::2])
    assert "matches no op" in complaint("inspect", tmp_path / "model", "--dot", "--highlight", "Conv")
    assert "--dot" in complaint("inspect", tmp_path / "model", "--depth", "1", status=2)
