"""Folding batch norms in ONNX models, against onnxruntime on the model as it was."""

import numpy as np
import pytest
from onnx.helper import make_node

import regraft as rg
from support import assert_close
from support.onnx_oracle import normal, onnx_model, run_onnx

CHANNELS = 4


def statistics(rng):
    stored = {name: normal(rng, CHANNELS) for name in ["scale", "offset", "mean", "bias"]}
    return stored | {"variance": rng.uniform(0.5, 2, CHANNELS).astype(np.float32)}


def batch_norm(x, y):
    return make_node("BatchNormalization", [x, "scale", "offset", "mean", "variance"], [y], epsilon=0.1)


@pytest.mark.parametrize(
    ("op", "x", "w", "bias", "attrs"),
    [
        ("Conv", (2, 3, 5, 5), (4, 3, 2, 2), True, {}),
        ("Conv", (2, 4, 5), (4, 2, 2), False, {"group": 2}),
        ("ConvTranspose", (2, 4, 3, 3), (4, 4, 2, 2), True, {}),
        ("Gemm", (2, 4), (4, 4), True, {"transB": 1, "alpha": 0.5}),
        ("Gemm", (2, 4), (4, 4), False, {}),
        ("MatMul", (2, 4), (4, 4), False, {}),
    ],
)
def test_each_product(load, rng, op, x, w, bias, attrs):
    nodes = [make_node(op, ["x", "w"] + ["bias"] * bias, ["p"], "product", **attrs), batch_norm("p", "y")]
    model = onnx_model(nodes, {"x": x}, ["y"], statistics(rng) | {"w": normal(rng, *w)})
    graph = load(model)
    feeds = {"x": normal(rng, *x)}
    (expected,) = run_onnx(model, feeds)
    earlier = graph.compile("y")
    assert graph.fold_batch_norms() == 1
    assert graph.select("BatchNormalization") == []
    assert (graph.node("product").op, graph["y"].name) == (op, "y")
    assert {"product/folded_weights", "product/folded_bias"} == set(graph.weights) - {"bias"}
    assert_close(graph.run("y", feeds), expected)
    assert_close(earlier(feeds["x"]), expected)
    assert graph.fold_batch_norms() == 0


@pytest.mark.parametrize(("shape", "count"), [((), 1), ((1, 4), 1), ((4, 1), 0), ((4, 4), 0)])
def test_the_bias_of_a_gemm_may_run_along_either_axis(load, rng, shape, count):
    stored = statistics(rng) | {"w": normal(rng, 4, 4), "bias": normal(rng, *shape)}
    nodes = [make_node("Gemm", ["x", "w", "bias"], ["p"]), batch_norm("p", "y")]
    model = onnx_model(nodes, {"x": [4, 4]}, ["y"], stored)
    graph, feeds = load(model), {"x": normal(rng, 4, 4)}
    assert graph.fold_batch_norms() == count
    assert_close(graph.run("y", feeds), run_onnx(model, feeds)[0])


def test_a_shared_weight_is_left_alone_and_a_chain_is_folded_whole(load, rng):
    nodes = [
        make_node("Conv", ["x", "w"], ["a"]),
        make_node("Sub", ["a", "column"], ["b"]),
        make_node("Div", ["b", "column"], ["c"]),
        batch_norm("c", "d"),
        make_node("Conv", ["d", "w"], ["e"]),
        batch_norm("e", "f"),
        make_node("Conv", ["f", "w"], ["y"]),
    ]
    stored = statistics(rng) | {"w": normal(rng, 4, 4, 1, 1), "column": 3 + normal(rng, 4, 1, 1)}
    model = onnx_model(nodes, {"x": [1, 4, 4, 4]}, ["y"], stored)
    graph = load(model)
    assert graph.fold_batch_norms() == 2
    assert {node.op for node in graph.nodes if node.inputs} == {"Conv"}
    feeds = {"x": normal(rng, 1, 4, 4, 4)}
    assert_close(graph.run("y", feeds), run_onnx(model, feeds)[0])


@pytest.mark.parametrize(
    ("after", "outputs"),
    [
        ([batch_norm("p", "y")], ["y", "p"]),
        ([batch_norm("p", "n"), make_node("Add", ["n", "p"], ["y"])], ["y"]),
        ([make_node("Mul", ["p", "scale"], ["y"])], ["y"]),  # Along the width.
        ([make_node("Mul", ["p", "gain"], ["y"])], ["y"]),
        ([make_node("Div", ["column", "p"], ["y"])], ["y"]),
        ([make_node("Add", ["p", "column"], ["y"])], ["y"]),
        ([make_node("RandomNormalLike", ["column"], ["r"]), make_node("Mul", ["p", "r"], ["y"])], ["y"]),
    ],
)
def test_what_must_not_be_folded(load, rng, unchanged, after, outputs):
    stored = statistics(rng) | {"w": normal(rng, 4, 4, 1, 1), "column": normal(rng, 4, 1, 1)}
    nodes = [make_node("Conv", ["x", "w"], ["p"]), *after]
    graph = load(onnx_model(nodes, {"x": [1, 4, 4, 4], "gain": [4, 1, 1]}, outputs, stored))
    with unchanged(graph):
        assert graph.fold_batch_norms() == 0


def test_a_gradient_against_the_weights_holds_them_in_place(rng, unchanged):
    graph = rg.Graph()
    x, w, scale = normal(rng, 2, 3), normal(rng, 3, 4), normal(rng, 4)
    graph.outputs["y"] = graph.input("x", (2, 3)) @ graph.variable("w", w) * scale + 1
    (gradient,) = graph.gradients("y", "w")
    with unchanged(graph):
        assert graph.fold_batch_norms() == 0
    graph.remove(gradient.node)
    (gradient,) = graph.gradients("y", "x")
    assert graph.fold_batch_norms() == 1
    y, dx = graph.run(["y", gradient], {"x": x})
    assert_close(y, x @ w * scale + 1)
    assert_close(dx, np.tile(w @ scale, (2, 1)))


@pytest.mark.parametrize(("sign", "between", "count"), [(1, "Relu", 1), (-1, "Relu", 0), (-1, None, 1), (1, "Tanh", 0)])
def test_folding_into_the_next_product(load, rng, sign, between, count):
    stored = statistics(rng) | {"w": normal(rng, 4, 4, 3, 3)}
    stored["scale"] = np.abs(stored["scale"]) * sign
    nodes = [batch_norm("x", "n"), make_node(between, ["n"], ["a"])] if between else [batch_norm("x", "a")]
    model = onnx_model([*nodes, make_node("Conv", ["a", "w"], ["y"], pads=[1] * 4)], {"x": [1, 4, 4, 4]}, ["y"], stored)
    graph = load(model)
    assert graph.fold_batch_norms(into="next") == count
    assert len(graph.select("BatchNormalization")) == 1 - count
    feeds = {"x": normal(rng, 1, 4, 4, 4)}
    assert_close(graph.run("y", feeds), run_onnx(model, feeds)[0])


@pytest.mark.parametrize("into", ["previous", "next"])
def test_weights_that_would_overflow_are_not_folded(into):
    graph = rg.Graph()
    x, large = graph.input("x", (1, 2), "float16"), np.full(2, 300, "float16")
    weights = graph.variable("w", np.diag(large))
    graph.outputs["y"] = (x @ weights) * large if into == "previous" else (x * large) @ weights
    graph = rg.load(graph.to_bytes("onnx"))
    assert graph.fold_batch_norms(into) == 0
    assert graph.run("y", {"x": [[2**-10, 0]]}).tolist() == [[np.float16(90000 / 1024), 0]]
