"""A model as a part of the user's own loop or branch."""

import numpy as np
import pytest
from onnx.helper import make_node

import regraft as rg
from support import assert_close, check_gradients
from support.onnx_oracle import normal, onnx_model, run_onnx


def cell(rng):
    nodes = [
        make_node("Concat", ["h", "x"], ["both"], axis=0),
        make_node("MatMul", ["both", "w"], ["product"]),
        make_node("Tanh", ["product"], ["next"]),
    ]
    return onnx_model(nodes, {"h": [3], "x": [2]}, ["next"], {"w": normal(rng, 5, 3)})


def test_a_scan_steps_a_model_with_one_set_of_weights(load, rng):
    proto = cell(rng)
    model = load(proto)
    graph = rg.Graph()

    def step(h, x):
        placed = graph.graft(model, {"h": h, "x": x}, scope="cell")
        assert placed["both"].shape == (5,)
        assert placed.weights == {"w": graph["cell/w"]}
        return placed["next"], placed["next"]

    _, states = rg.ops.scan(step, np.zeros(3, np.float32), graph.input("xs", (None, 2)))
    assert (list(graph.weights), list(graph.inputs)) == (["cell/w"], ["xs"])
    xs, expected = normal(rng, 4, 2), [np.zeros(3, np.float32)]
    for x in xs:
        expected += run_onnx(proto, {"h": expected[-1], "x": x})
    assert_close(graph.run(states, {"xs": xs}), expected[1:])


def test_gradients_reach_the_weights_through_nested_bodies(rng):
    model = rg.Graph()
    w = rng.normal(size=3)
    model.outputs["y"] = rg.ops.sin(model.input("x", (3,), "float64") * model.variable("w", w))
    graph = rg.Graph()
    x = graph.input("x", (3,), "float64")
    first = graph.graft(model, {"x": x}, "first")

    def body(i, y):
        def tied():
            return graph.graft(model, {"x": y}, share_weights=first)["y"]

        return i + 1, rg.ops.cond(i % 2 < 1, tied, lambda: graph.graft(model, {"x": y + x}, "second")["y"])

    _, y = rg.ops.while_loop(lambda i, y: i < 3, body, (0, first["y"]))
    assert list(graph.weights) == ["first/w", "second/w"]
    value = rng.normal(size=3)
    assert_close(graph.run(y, {x: value}), np.sin(w * np.sin(w * (value + np.sin(w * np.sin(w * value))))))
    check_gradients(y, {x: value} | dict.fromkeys(graph.weights.values(), w))


def test_refusals(load, rng):
    model, other = load(cell(rng)), load(cell(rng))
    graph = rg.Graph()
    h, x = graph.input("h", (3,)), graph.input("x", (2,))

    def branch_with(model, inputs):
        return rg.ops.cond(x[0] > 0, lambda: graph.graft(model, inputs, "cell")["next"], lambda: h)

    with pytest.raises(rg.InvalidError, match="must bind all.*'x'"):
        branch_with(model, {"h": h})
    with pytest.raises(rg.InvalidError, match="another graph"):
        branch_with(model, {"h": h, "x": other["x"]})
    branch_with(model, {"h": h, "x": x})
    with pytest.raises(rg.InvalidError, match="other weights.*another scope"):
        branch_with(other, {"h": h, "x": x})
