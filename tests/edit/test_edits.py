"""Edits of graphs that were built here or read from ONNX."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

import regraft as rg
from support import assert_close
from support.onnx_oracle import normal, onnx_model, run_onnx


@pytest.fixture
def weights(rng):
    return {"w": normal(rng, 4, 2, 3, 3), "v": normal(rng, 4, 5)}


def network(weights, batch="batch", **conv):
    nodes = [
        make_node("Conv", ["x", "w"], ["c"], "conv", **conv),
        make_node("LeakyRelu", ["c"], ["r"], "act", alpha=0.5),
        make_node("ReduceMean", ["r"], ["m"], "mean", axes=[2, 3], keepdims=0),
        make_node("MatMul", ["m", "v"], ["y"], "dense"),
    ]
    return onnx_model(nodes, {"x": [batch, 2, 8, 8]}, ["y"], weights)


def test_insert_moves_only_the_earlier_readers():
    graph = rg.Graph()
    x = graph.input("x", (2,))
    hidden = graph.outputs["hidden"] = x + 1
    y = hidden * 2
    (slope,) = graph.gradients(y, hidden)
    seen = []

    def square(t):
        seen.append(-t)
        return t * t

    inserted = graph.insert(hidden, square)
    assert graph.outputs["hidden"] is inserted
    np.testing.assert_array_equal(graph.run([y, seen[0], slope], {x: [1, 2]}), [[8, 18], [-2, -3], [8, 12]])


def test_edits_reach_what_a_loop_captures():
    graph = rg.Graph()
    x = graph.input("x", ())
    factor = x + 1
    _, y = rg.ops.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * factor), (0, x))
    (slope,) = graph.gradients(y, x)
    assert graph.run([y, slope], {x: 2}) == [54, 81]
    graph.insert(factor, lambda t: t * 2)
    assert graph.run([y, slope], {x: 2}) == [8 * 54, 8 * 81]
    graph.replace(factor, x)
    assert graph.run([y, slope], {x: 2}) == [8 * 16, 8 * 32]


def test_an_insert_that_fails_leaves_nothing_behind(load, weights, unchanged):
    graph = load(network(weights))

    def adapter(t):
        graph.variable("adapter", np.ones(4, np.float32)) * graph.input("gain", ())
        raise KeyboardInterrupt

    with unchanged(graph):
        with pytest.raises(KeyboardInterrupt):
            graph.insert("m", adapter)
        with pytest.raises(rg.InvalidError, match="cannot replace 'm'.*'dense'"):
            graph.insert("m", lambda t: t[:, :3])
        with pytest.raises(rg.DTypeError, match="dtypes differ"):
            graph.insert("m", lambda t: t > 0)
        with pytest.raises(rg.InvalidError, match="another graph"):
            graph.insert("m", lambda t: rg.Graph().input("z", (1, 4)))
    assert "adapter" not in graph


def test_an_array_that_is_refused_leaves_no_constant_behind(unchanged):
    graph = rg.Graph()
    x = graph.input("x", (3,))
    y = x + graph.input("other", (3,))
    for edit in [lambda: graph.replace(x, np.ones(4)), lambda: graph.copy_with(y, {x: np.ones((3, 3))})]:
        with unchanged(graph), pytest.raises(rg.InvalidError, match="cannot replace 'x'"):
            edit()


def test_attributes_change_values_and_shapes(load, weights, rng):
    graph = load(network(weights))
    x = normal(rng, 3, 2, 8, 8)
    graph.run("y", {"x": x})
    graph.set_attr("conv", "strides", [2, 1])
    assert graph["r"].shape == ("batch", 4, 3, 6)
    assert_close(graph.run("y", {"x": x}), run_onnx(network(weights, strides=[2, 1]), {"x": x})[0])
    graph.remove_attr("conv", "strides")
    assert graph["r"].shape == ("batch", 4, 6, 6)
    graph.set_attr("act", "alpha", 1)
    assert_close(*graph.run(["r", "c"], {"x": x}))


def test_a_bad_attribute_changes_nothing(load, weights, unchanged):
    graph = load(network(weights))
    total = graph["y"].sum(0)
    with unchanged(graph):
        with pytest.raises(rg.InvalidError, match="attribute 'axes'.*'dense'"):
            graph.set_attr("mean", "axes", [1, 2])
        with pytest.raises(rg.UnsupportedError, match="'stride' is not supported"):
            graph.set_attr("conv", "stride", [2, 2])
        with pytest.raises(rg.DTypeError, match="another type"):
            graph.set_attr("act", "alpha", "high")
        with pytest.raises(rg.InvalidError, match="was built for"):
            graph.set_attr("mean", "axes", [2, 3, 0])
        with pytest.raises(rg.NotFoundError, match="no attribute"):
            graph.remove_attr("conv", "pads")
        with pytest.raises(rg.UnsupportedError, match="not from a file"):
            graph.set_attr(total.node, "axes", [0])
        with pytest.raises(rg.InvalidError, match="assign"):
            graph.set_attr("w", "value", 1)


def test_set_input_changes_one_edge(unchanged):
    graph = rg.Graph()
    a, b = graph.input("a", ()), graph.input("b", ())
    square = a * a
    after = -square
    graph.set_input(square.node, -1, b)
    assert graph.run(after, {a: 2, b: 5}) == -10
    with unchanged(graph):
        with pytest.raises(rg.InvalidError, match="cycle"):
            graph.set_input(square.node, 0, after)
        with pytest.raises(rg.InvalidError, match="has 2 inputs"):
            graph.set_input(square.node, 2, b)


def test_bypass_remove_and_prune(load, weights, rng, unchanged):
    graph = load(network(weights))
    removed = graph["r"]
    with unchanged(graph):
        with pytest.raises(rg.InvalidError, match="'mean' reads its output"):
            graph.remove(["conv", "act"])
        with pytest.raises(rg.InvalidError, match="one of the graph's outputs"):
            graph.remove("dense")
        with pytest.raises(rg.InvalidError, match="ranks differ"):
            graph.bypass("mean")

    graph.bypass("act")
    x = normal(rng, 1, 2, 8, 8)
    y, c = graph.run(["y", "c"], {"x": x})
    assert_close(y, c.mean(axis=(2, 3)) @ weights["v"])
    assert "r" not in graph
    assert removed not in graph
    for use in [graph.run, rg.forward_walk, rg.ops.exp, graph.prune, lambda t: graph.replace("c", t)]:
        with pytest.raises(rg.InvalidError, match="'act'.* has been removed"):
            use(removed)

    del graph.outputs["y"]
    with pytest.raises(rg.InvalidError, match="would leave nothing"):
        graph.prune()
    graph.remove(["v", "dense"])
    graph.input("unused", ())
    assert graph.prune(keep="c") == 2
    assert [node.name for node in graph.nodes] == ["x", "w", "conv"]
    assert (list(graph.inputs), list(graph.weights)) == (["x"], ["w"])


def test_rename(load, weights, unchanged):
    graph = load(network(weights))
    x, w, y, conv = graph["x"], graph["w"], graph["y"], graph.node("conv")
    with unchanged(graph):
        for subject, name in [(x, "y"), (x, "conv"), (conv, "act"), (conv, ""), (w, "")]:
            with pytest.raises(rg.InvalidError, match="already has|cannot be empty"):
                graph.rename(subject, name)
    graph.rename(x, "image")
    graph.rename("w", "stem/kernel")
    graph.rename("y", "logits")
    graph.rename("conv", "stem/conv")
    assert (graph.inputs, dict(graph.outputs), graph.weights["stem/kernel"]) == ({"image": x}, {"logits": y}, w)
    assert (conv.name, conv.outputs[0].name, y.node.name) == ("stem/conv", "c", "dense")
    assert not any(name in graph for name in ["x", "w", "y", "conv"])

    doubled = graph.insert(y, lambda t: t * 2)
    with unchanged(graph), pytest.raises(rg.InvalidError, match="already has"):
        graph.rename(doubled, "logits")


def test_copy_with_shares_weights_and_copies_only_what_changes(load, weights, rng, unchanged):
    graph = load(network(weights))
    other = graph.input("other", (3, 2, 10, 10))
    count = len(graph.nodes)
    copies = graph.copy_with({"y": "y", "kept": [graph["v"]]}, {"x": other}, scope="twin")
    assert copies == {"y": graph["twin/y"], "kept": [graph["v"]]}
    assert (len(graph.nodes), list(graph.weights), graph["twin/c"].shape) == (count + 4, ["w", "v"], (3, 4, 8, 8))

    value = normal(rng, 3, 2, 10, 10)
    oracle = network(weights)
    for size in oracle.graph.input[0].type.tensor_type.shape.dim[2:]:
        size.dim_value = 10
    del oracle.graph.value_info[:]
    assert_close(graph.run(copies["y"], {other: value}), run_onnx(oracle, {"x": value})[0])

    wrong = graph.input("wrong", (1, 3, 8, 8))
    with unchanged(graph):
        with pytest.raises(rg.InvalidError, match="cannot copy.*conv"):
            graph.copy_with("y", {"x": wrong})
        with pytest.raises(rg.InvalidError, match="none of the targets"):
            graph.copy_with("y", {other: "x"})


def test_a_copied_gradient_stays_a_partial_derivative():
    model = rg.Graph()
    a, b = model.input("a", ()), model.input("b", ())
    (model.outputs["slope"],) = model.gradients(a * b, a)
    assert model.run(model.copy_with("slope", {a: b}), {b: 3}) == 3

    host = rg.Graph()
    x = host.input("x", ())
    assert host.run(host.graft(model, {"a": x, "b": x * x})["slope"], {x: 3}) == 9


@pytest.mark.parametrize("size", [5, None, "n"])
def test_the_batch_size_reaches_constant_reshapes(load, rng, size):
    def model(batch):
        nodes = [
            make_node("Reshape", ["x", "flat"], ["f"]),
            make_node("Add", ["f", "offset"], ["s"]),
            make_node("Reshape", ["w", "row"], ["r"]),
            make_node("Mul", ["s", "r"], ["y"]),
        ]
        stored = {"flat": np.array([batch, -1]), "row": np.array([1, 6]), "w": np.arange(6, dtype=np.float32)}
        return onnx_model(nodes, {"x": [batch, 2, 3], "offset": [6]}, ["y"], stored)

    graph = load(model(1))
    graph.set_batch_size(size)
    assert (graph["y"].shape, graph["offset"].shape, graph["r"].shape) == ((size, 6), (6,), (1, 6))
    assert "flat" not in graph
    feeds = {"x": normal(rng, 5, 2, 3), "offset": normal(rng, 6)}
    assert_close(graph.run("y", feeds), run_onnx(model(5), feeds)[0])


def test_a_batch_size_that_the_model_cannot_take(load, unchanged):
    joined = [make_node("Concat", ["x", "tokens"], ["y"], "join", axis=1)]
    graph = load(onnx_model(joined, {"x": [3, 3]}, ["y"], {"tokens": np.float32([[1], [2], [3]])}))
    with unchanged(graph), pytest.raises(rg.InvalidError, match="batch size to 2.*'join'"):
        graph.set_batch_size(2)

    # The first axis of the reshape's operand has the old batch size only by chance.
    nodes = [make_node("Transpose", ["x"], ["t"], perm=[1, 0, 2]), make_node("Reshape", ["t", "shape"], ["y"], "flat")]
    graph = load(onnx_model(nodes, {"x": [2, 2, 3]}, ["y"], {"shape": np.array([2, 6])}))
    with unchanged(graph), pytest.raises(rg.InvalidError, match="'flat'.* has a constant shape"):
        graph.set_batch_size(4)


def test_the_declared_shape_of_an_unknown_op_is_not_trusted_after_a_change(load):
    model = onnx_model([make_node("Mystery", ["x"], ["y"], domain="other")], {"x": [1, 3]}, ["y"])
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 7]))
    graph = load(model)
    assert graph["y"].shape == (1, 7)
    graph.set_batch_size(4)
    assert graph["y"].shape == (None, None)


def test_inline_calls(load, rng):
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    inner = helper.make_function("local", "Inner", ["a"], ["b"], [make_node("Tanh", ["a"], ["b"], "tanh")], opsets)
    body = [make_node("Inner", ["p"], ["q"], "inner", domain="local"), make_node("Add", ["q", "p"], ["r"], "add")]
    outer = helper.make_function("local", "Outer", ["p"], ["r"], body, opsets)
    calls = [make_node("Outer", [x], [y], name, domain="local") for x, y, name in ["xhf", "hys"]]
    model = onnx_model(calls, {"x": [3]}, ["y"], functions=[inner, outer])
    graph = load(model)
    assert graph.inline_calls() == 4
    assert {node.name for node in graph.nodes} == {"x", "f/inner/tanh", "f/add", "s/inner/tanh", "s/add"}
    assert graph["h"].shape == (3,)
    x = normal(rng, 3)
    assert_close(graph.run("y", {"x": x}), run_onnx(model, {"x": x})[0])


def test_no_edit_from_inside_a_body():
    graph = rg.Graph()
    x = graph.input("x", ())
    y = x + 1
    with pytest.raises(rg.InvalidError, match="cannot be edited from inside"):
        rg.ops.cond(x > 0, lambda: graph.replace(y, x), lambda: x)


def test_a_gradient_that_is_copied_into_a_body_takes_its_path_along():
    graph = rg.Graph()
    x, seed = graph.input("x", (2,)), graph.input("seed", (2,))
    slope = graph.gradients([x * x * x], [x], [seed])[0]
    rows = rg.ops.vmap(lambda row: graph.copy_with(slope, {seed: row}), graph.constant(np.eye(2, dtype="float32")))
    assert graph.run(rows, {x: [1, 2]}).tolist() == [[3, 0], [0, 12]]
