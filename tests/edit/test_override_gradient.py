import gc

import numpy as np
import pytest
from onnx.helper import make_node

import regraft as rg
from support import assert_close, check_gradients
from support.onnx_oracle import normal, onnx_model


def test_stop_and_straight_through():
    graph = rg.Graph()
    x = graph.input("x", (2,))
    rounded = rg.ops.round(x)
    (earlier,) = graph.gradients(rounded * rounded + x, x)
    feeds = {x: [1.2, 2.7]}
    assert graph.run(earlier, feeds).tolist() == [1, 1]

    graph.override_gradient(rounded.node, "straight_through")
    (direct,) = graph.gradients(rounded, x)
    np.testing.assert_array_equal(graph.run([rounded, earlier, direct], feeds), [[1, 3], [3, 7], [1, 1]])

    graph.override_gradient(rounded.node, "stop")
    assert graph.gradients(rounded, x) == [None]
    assert graph.run(earlier, feeds).tolist() == [1, 1]
    assert len(graph.select("round")) == 1


def test_guided_backpropagation_survives_a_graft(load, rng):
    nodes = [make_node("Relu", ["x"], ["h"], "relu"), make_node("MatMul", ["h", "w"], ["y"])]
    x, w = normal(rng, 3, 6), normal(rng, 6, 1)
    model = load(onnx_model(nodes, {"x": ["batch", 6]}, ["y"], {"w": w}))
    for node in model.select("Relu"):
        model.override_gradient(node, lambda inputs, outputs, grads: rg.ops.relu(grads[0]) * (outputs[0] > 0))
    assert (model["h"].shape, model.node("relu/forward").op) == (("batch", 6), "Relu")

    host = rg.Graph()
    y = host.graft(model)["y"]
    del model, node
    gc.collect()
    (host.outputs["dx"],) = host.gradients(y, "x")
    assert_close(host.run(y, {"x": x}), np.maximum(x, 0) @ w)
    for graph in [host, host.lower()]:
        assert_close(graph.run("dx", {"x": x}), np.maximum(w.T, 0) * (x > 0))


def test_a_rule_may_read_other_tensors():
    graph = rg.Graph()
    x, strength = graph.input("x", (2,)), graph.input("strength", ())
    feature = rg.ops.identity(x)
    graph.override_gradient(feature.node, lambda inputs, outputs, grads: [-strength * grads[0]])
    dx, dstrength = graph.run(graph.gradients(feature * feature, [x, strength]), {x: [1, 2], strength: 0.5})
    assert (dx.tolist(), dstrength) == ([-1, -2], 0)


def test_a_correct_rule_is_right_to_the_third_order(rng):
    graph = rg.Graph()
    a, b = (graph.input(name, (None,), "float64") for name in "ab")
    exponential = rg.ops.exp(a)
    product = exponential * b
    graph.override_gradient(exponential.node, lambda inputs, outputs, grads: grads[0] * outputs[0])
    graph.override_gradient(product.node, lambda inputs, _, grads: [grads[0] * inputs[1], grads[0] * inputs[0]])
    check_gradients(product, {a: rng.normal(size=3), b: rng.normal(size=3)}, order=3)


def test_a_loop_as_a_whole_and_a_node_inside_one():
    graph = rg.Graph()
    x = graph.input("x", ())
    _, root = rg.ops.while_loop(lambda i, y: i < 1, lambda i, y: (i + 1, (y + x / y) / 2), (0, x))

    def implicit(inputs, outputs, grads):
        assert grads[:2] == [None, None]
        return [None] * (len(inputs) - 1) + [grads[2] / (2 * outputs[2])]

    graph.override_gradient(root.node, implicit)
    assert graph.run([root, *graph.gradients(root, x)], {x: 3}) == [2, 0.25]

    step = rg.Graph()
    step.outputs["y"] = rg.ops.floor(step.input("x", ()) * 2)
    step.override_gradient(step["y"].node, "straight_through")
    _, y = rg.ops.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, graph.graft(step, {"x": y})["y"]), (0, x))
    assert graph.run([y, *graph.gradients(y, x)], {x: 1.3}) == [8, 8]


def test_a_bad_rule_changes_nothing(unchanged):
    graph = rg.Graph()
    x = graph.input("x", (2, 3))
    y = x.sum(axis=0)
    later = y * 2
    with unchanged(graph):
        for rule, message in [
            ("straight_through", "must have the shape of its input"),
            ("pass", "expected 'stop'"),
            (lambda inputs, outputs, grads: [x, x], "gives 2 gradients"),
            (lambda inputs, outputs, grads: x * later + graph.constant(1.0), "computed from the node"),
            (lambda inputs, outputs, grads: "x", "expected a regraft Tensor"),
        ]:
            with pytest.raises(rg.Error, match=message):
                graph.override_gradient(y.node, rule)
        with pytest.raises(rg.InvalidError, match="passes no gradient"):
            graph.override_gradient(x.node, "stop")
        with pytest.raises(rg.DTypeError, match="tensor.node"):
            graph.override_gradient(y, "stop")
