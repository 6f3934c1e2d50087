"""Walking and editing the bodies of loops and branches in each format, and removing constant branches."""

import numpy as np
import pytest
import tensorflow as tf

import regraft as rg
from support import assert_close, tflite
from support.onnx_export import op_counts, run, saved
from support.onnx_models import parse
from support.tf_models import building, run_in_tensorflow, v1

X = np.array([[-1.0, 0.5], [2.0, -0.25]], "float32")

# Three times: y = tanh(y + x) if the sum of y is positive, and else relu(y - x).
NEST = """g (float[2, 2] x) => (float[2, 2] y) <int64 three = {3}, bool yes = {1}, float zero = {0}> {
    y = Loop(three, yes, x) <body = b (int64 i, bool go, float[2, 2] v) => (bool on, float[2, 2] next) {
        on = Identity(go)
        total = ReduceSum<keepdims = 0>(v)
        positive = Greater(total, zero)
        next = If(positive) <
            then_branch = t () => (float[2, 2] high) { raised = Add(v, x) high = Tanh(raised) },
            else_branch = e () => (float[2, 2] low) { lowered = Sub(v, x) low = Relu(lowered) }>
    }>
}"""


def nest(x, activation=tf.tanh):
    def step(i, v):
        return i + 1, tf.cond(tf.reduce_sum(v) > 0, lambda: activation(v + x), lambda: tf.nn.relu(v - x))

    return tf.while_loop(lambda i, v: i < 3, step, (0, x))[1]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nests")
    function = tf.function(lambda x: {"y": nest(x)}, input_signature=[tf.TensorSpec((2, 2), name="x")])
    tf.saved_model.save(tf.Module(), str(folder / "savedmodel"), function)
    (folder / "m.tflite").write_bytes(tflite.convert(lambda x: {"y": nest(x)}, {"x": X}))
    (folder / "m.onnx").write_bytes(parse(NEST).SerializeToString())
    return {"tf": folder / "savedmodel", "tflite": folder / "m.tflite", "onnx": folder / "m.onnx"}


def built():
    graph = rg.Graph()
    x = graph.input("x", (2, 2))

    def step(i, v):
        return i + 1, rg.ops.cond(v.sum() > 0, lambda: rg.ops.tanh(v + x), lambda: rg.ops.relu(v - x))

    graph.outputs["y"] = rg.ops.while_loop(lambda i, v: i < 3, step, (0, x))[1]
    return graph


@pytest.fixture(params=["onnx", "tf", "tflite", "core"])
def model(request, sources, tmp_path):
    """A graph, its tanh, and a function that saves it in its own format and runs that in the format's own runtime."""
    graph = built() if request.param == "core" else rg.load(sources[request.param])

    def run_saved():
        if request.param == "tflite":
            return tflite.interpret(graph.to_bytes("tflite"), {"x": X})["y"]
        if request.param != "tf":
            return run(saved(graph), {"x": X})[0]
        graph.save(tmp_path / "saved")
        return run_in_tensorflow(tmp_path / "saved", ["y"], x=X)[0]

    (tanh,) = graph.select(["Tanh", "TANH", "tanh"])
    return graph, tanh, run_saved


def assert_computes(model, activation):
    graph, _, run_saved = model
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = nest(x, activation)
    assert_close(graph.run("y", {"x": X}), y.numpy())
    assert_close(run_saved(), y.numpy())
    assert_close(graph.run(graph.gradients("y", "x")[0], {"x": X}), tape.gradient(y, x).numpy())


def test_bodies_are_walked(model):
    graph, tanh, _ = model
    assert tanh not in graph.nodes
    assert (tanh.inputs[0].shape, tanh.outputs[0].dtype) == ((2, 2), np.float32)
    assert tanh in rg.forward_walk(graph["x"])
    assert tanh in rg.backward_walk(graph["y"])
    assert tanh not in rg.backward_walk(graph["y"], bodies=False)
    assert graph["y"].node in rg.forward_walk(tanh)
    assert graph["x"].node in rg.backward_walk(tanh)
    (branch,) = [node for node in graph.select() if any(tanh in body.nodes for body in graph.bodies(node))]
    assert [body.outputs[0].shape for body in graph.bodies(branch)] == [(2, 2), (2, 2)]
    assert graph.to_dot(highlight=tanh) != graph.to_dot()
    with pytest.raises(rg.InvalidError, match="inside a loop or a branch"):
        graph.run(tanh.outputs[0], {"x": X})


@pytest.mark.parametrize("kind", ["onnx", "tflite"])
def test_looking_changes_no_file(sources, kind):
    graph = rg.load(sources[kind])
    before = graph.to_bytes(kind)
    assert len(graph.select()) > len(graph.nodes)
    assert graph.to_bytes(kind) == before


def test_a_node_is_bypassed(model):
    graph, tanh, _ = model
    earlier, copy = graph.compile("y", ["x"]), graph.extract(["x"], ["y"])
    graph.bypass(tanh)
    assert_computes(model, tf.identity)
    assert_close(earlier(X), nest(X).numpy())
    assert_close(copy.run("y", {"x": X}), nest(X).numpy())


def test_ops_on_a_bodys_tensors_join_it(model):
    graph, tanh, _ = model
    graph.replace(tanh.outputs[0], rg.ops.sigmoid(tanh.inputs[0]) * 2)
    assert_computes(model, lambda x: tf.sigmoid(x) * 2)


def test_a_body_captures_a_new_weight(model):
    graph, tanh, _ = model
    gain = graph.variable("gain", np.array([0.5, 1.5], "float32"))
    graph.insert(tanh.outputs[0], lambda x: x * gain)
    graph.insert(tanh.inputs[0], lambda x: x + gain)
    weight = tf.Variable(gain.value)
    assert_computes(model, lambda x: tf.tanh(x + weight) * weight)
    with tf.GradientTape() as tape:
        y = nest(tf.constant(X), lambda x: tf.tanh(x + weight) * weight)
    assert_close(graph.run(graph.gradients("y", gain)[0], {"x": X}), tape.gradient(y, weight).numpy())


def test_bodies_are_rewritten(model):
    assert model[0].rewrite(lambda x: rg.ops.tanh(x), rg.ops.sin) == 1
    assert_computes(model, tf.sin)


def test_a_gradient_is_overridden_in_a_body(model):
    graph, tanh, _ = model
    graph.override_gradient(tanh, "straight_through")
    assert_computes(model, lambda x: x + tf.stop_gradient(tf.tanh(x) - x))


def test_a_refused_edit_changes_nothing(model, unchanged):
    graph, tanh, _ = model
    with unchanged(graph):
        with pytest.raises(rg.InvalidError, match="cycle"):
            graph.insert(tanh.outputs[0], lambda x: x + graph["y"])
        with pytest.raises(rg.InvalidError, match="ranks differ"):
            graph.insert(tanh.outputs[0], lambda x: x[0])
        with pytest.raises(rg.InvalidError, match="cannot remove"):
            graph.remove(tanh)
    assert_computes(model, tf.tanh)


def test_an_edited_onnx_body_keeps_its_nodes():
    graph = rg.load(parse(NEST))
    graph.rename("raised", "sum")
    graph.set_input(graph["low"].node, 0, graph["lowered"].node.inputs[0])
    graph.set_attr(graph["total"].node, "noop_with_empty_axes", 0)
    model = saved(graph)
    assert op_counts(model) == dict.fromkeys(
        ["Loop", "Identity", "ReduceSum", "Greater", "If", "Add", "Tanh", "Relu"], 1
    )
    assert rg.load(model)["sum"].node.op == "Add"
    assert_close(run(model, {"x": -abs(X)})[0], np.zeros((2, 2), "float32"))


def test_a_constant_in_a_body_is_assigned():
    text = """g (float[2] x, bool c) => (float[2] y) { y = If(c) <
        then_branch = t () => (float[2] a) { k = Constant<value = float {2}>() a = Mul(x, k) },
        else_branch = e () => (float[2] b) { b = Neg(x) }> }"""
    graph, feeds = rg.load(parse(text)), {"x": X[0], "c": np.array(True)}
    assert_close(graph.run("y", feeds), X[0] * 2)
    graph.assign("k", 3)
    assert_close(graph.run("y", feeds), X[0] * 3)
    assert_close(run(saved(graph), feeds)[0], X[0] * 3)


@pytest.mark.parametrize("in_loop", [False, True])
def test_batch_norms_are_folded_in_bodies(tmp_path, in_loop):
    module = tf.Module()
    module.w, module.scale = tf.Variable(X), tf.Variable([2.0, -3.0])

    def layer(v):
        return tf.tanh(v @ module.w * module.scale + 1)

    def function(x):
        if in_loop:
            return {"y": tf.while_loop(lambda i, v: i < 3, lambda i, v: (i + 1, layer(v)), (0, x))[1]}
        return {"y": tf.cond(tf.reduce_sum(x) > 0, lambda: layer(x), lambda: -x)}

    tf.saved_model.save(module, str(tmp_path / "m"), tf.function(function, input_signature=[tf.TensorSpec((2, 2))]))
    graph = rg.load(tmp_path / "m")
    assert graph.fold_batch_norms() == 1
    assert graph.select("Mul") == []
    graph.save(tmp_path / "folded")
    assert_close(run_in_tensorflow(tmp_path / "folded", ["y"], x=X)[0], function(tf.constant(X))["y"].numpy())


@pytest.mark.parametrize("holds", [False, True])
@pytest.mark.parametrize("control_flow", [1, 2])
def test_constant_branches_of_tensorflow_are_removed(tmp_path, control_flow, holds):
    with building(control_flow) as session:
        x, flag = v1.placeholder(tf.float32, (2, 2), "x"), v1.placeholder_with_default(False, (), "flag")
        y = tf.identity(tf.cond(flag, lambda: nest(x) + 1, lambda: tf.cond(~flag, lambda: x * 3, lambda: x)), "y")
        graph, expected = rg.load(session.graph_def), session.run(y, {x: X, flag: holds})
    assert graph.fold_branches() == 0
    graph.replace("flag", holds)
    assert graph.fold_branches() == (1 if holds else 2)
    assert bool(graph.select(["Switch", "If", "StatelessIf"])) == holds
    assert bool(graph.select("Mul")) != holds
    assert_close(graph.run("y", {"x": X}), expected)
    graph.save(tmp_path / "m.pb")
    assert_close(run_in_tensorflow(tmp_path / "m.pb", ["y"], x=X)[0], expected)


def test_a_branch_on_a_size_is_removed_once_that_is_fixed():
    text = """g (float[n, 2] x) => (float[n, 2] y) <int64 two = {2}, float[2] w = {1, 2}> {
        size = Size(x)
        single = Equal(size, two)
        y = If(single) <then_branch = t () => (float[n, 2] a) { a = Mul(x, w) },
                        else_branch = e () => (float[n, 2] b) { b = Neg(x) }> }"""
    assert rg.load(parse(text)).fold_branches() == 0
    graph = rg.load(parse(text), input_shapes={"x": (2, 2)})
    (product,) = graph.select("Mul")
    assert graph.fold_branches() == 1
    model = saved(graph)
    assert (op_counts(model), len(model.graph.initializer)) == ({"Neg": 1}, 0)
    assert_close(run(model, {"x": X})[0], -X)
    with pytest.raises(rg.InvalidError, match="taken away"):
        graph.bypass(product)


def test_a_branch_of_tensorflow_1_is_edited_and_saved(tmp_path):
    with building(1) as session:
        x = v1.placeholder(tf.float32, (2, 2), "x")
        tf.identity(tf.cond(tf.reduce_sum(x) > 0, lambda: tf.tanh(x) * 2, lambda: nest(x)), "y")
        graph = rg.load(session.graph_def)
    graph.simplify()
    assert graph.rewrite(lambda x: rg.ops.tanh(x) * 2, lambda x: x * 3) == 1
    assert graph.rewrite(lambda x: rg.ops.relu(x), lambda x: x) == 1
    graph.save(tmp_path / "m.pb")
    assert_close(run_in_tensorflow(tmp_path / "m.pb", ["y"], x=X)[0], X * 3)
    assert_close(run_in_tensorflow(tmp_path / "m.pb", ["y"], x=-abs(X))[0], graph.run("y", {"x": -abs(X)}))


def test_a_replacement_that_raises_leaves_every_body_as_it_was():
    graph, factors = rg.load(parse(NEST.replace("Relu", "Tanh"))), [2.0]
    before = graph.to_bytes("onnx")
    with pytest.raises(IndexError):
        graph.rewrite(lambda x: rg.ops.tanh(x), lambda x: x * factors.pop())
    assert graph.to_bytes("onnx") == before
    assert (len(graph.select("Tanh")), graph.select("multiply")) == (2, [])
