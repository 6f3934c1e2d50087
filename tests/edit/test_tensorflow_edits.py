"""Edits of what only TensorFlow graphs have: control edges, frames, variables and calls."""

import numpy as np
import pytest
import tensorflow as tf

import regraft as rg
from support import assert_close
from support.onnx_oracle import normal

v1 = tf.compat.v1


@pytest.fixture
def source():
    with tf.Graph().as_default() as graph:
        yield graph


@pytest.fixture
def frames():
    v1.disable_control_flow_v2()
    yield
    v1.enable_control_flow_v2()


def test_control_edges(source, load):
    x = v1.placeholder(tf.float32, (), "x")
    first = tf.negative(x, "first")
    z = v1.placeholder(tf.float32, (), "z")
    with tf.control_dependencies([first]):
        middle = tf.identity(z, "middle")
    tf.square(middle, "last")
    graph = load(source.as_graph_def())
    x, first, z, middle, last = graph.nodes
    assert middle.control_inputs == [first]
    assert rg.forward_walk(x) == [x, first]
    assert rg.forward_walk(x, control_edges=True) == [x, first, middle, last]
    assert rg.backward_walk(last) == [z, middle, last]
    assert rg.backward_walk(last, control_edges=True, stop_at=first) == [first, z, middle, last]

    graph.bypass(middle)
    assert last.control_inputs == [first]
    graph.outputs.pop("first", None)
    graph.remove(first)
    assert last.control_inputs == []


def test_tensorflows_own_objects_are_named_as_such(source, load):
    x = v1.placeholder(tf.float32, (), "x")
    graph = load(source.as_graph_def())
    for use in [rg.backward_walk, rg.ops.exp, graph.run, lambda t: graph.replace("x", t), lambda t: graph["x"] + t]:
        with pytest.raises(rg.DTypeError, match=r"tensorflow's own; look up regraft's with graph\['x:0'\]"):
            use(x)
    with pytest.raises(rg.DTypeError, match=r"graph.node\('x'\)"):
        graph.remove(x.op)


def power_loop(source):
    x = v1.placeholder(tf.float32, (), "x")
    factor = tf.add(x, 1, "factor")
    _, y = tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, tf.multiply(y, factor, "step")), (0, x))
    tf.identity(y, "y")
    return source.as_graph_def()


def test_edits_in_and_around_a_frame(frames, source, load, unchanged):
    graph = load(power_loop(source))
    (slope,) = graph.gradients("y", "x")

    def results():
        return graph.run(["y", slope], {"x": 2})

    assert results() == [54, 81]
    graph.insert("factor", lambda t: t * 2)
    assert results() == [8 * 54, 8 * 81]
    graph.insert("while/step", lambda t: t / 2)
    assert results() == [54, 81]
    graph.override_gradient("while/step", lambda inputs, _, grads: [grads[0] * inputs[1], None])
    assert results() == [54, 27]
    with unchanged(graph):
        with pytest.raises(rg.InvalidError, match="cycle"):
            graph.set_input("factor", 0, "y")
        with pytest.raises(rg.UnsupportedError, match="steers control flow"):
            graph.override_gradient("while/Merge", "stop")


@pytest.mark.parametrize(
    ("tensor", "twin", "expected"),
    [
        ("while/Enter_1:0", "x:0", 4 * 5**3),
        ("while/NextIteration_1:0", "while/step:0", 2 * 6**3),
        ("while/Switch_1:0", "while/Exit_1:0", 2 * 54),
    ],
)
def test_nothing_is_put_between_the_parts_of_a_frame(frames, source, load, unchanged, tensor, twin, expected):
    graph = load(power_loop(source))
    with unchanged(graph), pytest.raises(rg.UnsupportedError, match=f"{tensor[:-2]}.*loop's frame.*edit '{twin}'"):
        graph.insert(tensor, lambda t: t * 2)
    graph.insert(twin, lambda t: t * 2)
    assert graph.run("y", {"x": 2}) == expected


def test_an_insertion_in_a_frame_is_refused_or_runs(frames, source, load):
    model = power_loop(source)
    refused = set()
    for name in [t.name for op in source.get_operations() for t in op.outputs]:
        graph = load(model)
        try:
            graph.insert(name, rg.ops.identity)
        except rg.UnsupportedError:
            refused.add(graph[name].node.op)
        assert graph.run("y", {"x": 2}) == 54, name
    assert refused == {"Enter", "NextIteration", "Switch", "LoopCond"}


def test_a_frame_is_copied_whole_and_runs_inside_a_body(frames, source, load):
    model = load(power_loop(source))
    twin = model.copy_with("y", {"factor": model["x"] * 2})
    assert model.run(["y", twin, *model.gradients(twin, "x")], {"x": 2}) == [54, 128, 256]

    graph = rg.Graph()
    xs = graph.input("xs", (2,))
    _, ys = rg.ops.scan(lambda _, x: (None, graph.graft(model, {"x": x})["y"]), None, xs)
    np.testing.assert_array_equal(graph.run([ys, *graph.gradients(ys, xs)], {xs: [1, 2]}), [[8, 54], [20, 81]])


def test_batch_norms_fused_and_spelt_out(source, load, rng):
    def statistics():
        return [normal(rng, 4) for _ in range(3)] + [rng.uniform(0.5, 2, 4).astype(np.float32)]

    x = v1.placeholder(tf.float32, (None, 4, 4, 2), "x")
    h = tf.nn.bias_add(tf.nn.depthwise_conv2d(x, normal(rng, 2, 2, 2, 2), [1] * 4, "SAME"), normal(rng, 4))
    h = v1.nn.fused_batch_norm(h, *statistics(), is_training=False)[0]
    scale, offset, mean, variance = map(tf.constant, statistics())
    h = tf.nn.batch_normalization(
        tf.nn.conv2d(h, normal(rng, 1, 1, 4, 4), 1, "SAME"), mean, variance, offset, scale, 0.1
    )
    h = v1.nn.fused_batch_norm(tf.nn.conv2d(h, normal(rng, 1, 1, 4, 4), 1, "SAME"), *statistics()[:2], name="train")[0]
    y = tf.identity(h, "y")
    value = normal(rng, 2, 4, 4, 2)
    with v1.Session() as session:
        expected = session.run(y, {x: value})

    graph = load(source.as_graph_def())
    assert graph.fold_batch_norms() == 2
    assert [node.name for node in graph.select(["FusedBatchNormV3", "Mul", "Rsqrt", "BiasAdd"])] == ["train"]
    assert_close(graph.run("y", {"x": value}), expected, 1e-4)


def test_a_saved_model_is_opened_up_for_editing(tmp_path, rng):
    module = tf.Module()
    w, x = normal(rng, 3, 2), normal(rng, 4, 3)
    module.w = tf.Variable(w, name="w")
    signature = tf.function(lambda x: {"y": tf.nn.relu(x @ module.w)}, input_signature=[tf.TensorSpec((1, 3))])
    tf.saved_model.save(module, str(tmp_path), signature)
    graph = rg.load(tmp_path)
    assert graph.inline_calls() >= 2
    graph.prune()

    graph.bypass(*graph.select("Relu"))
    graph.set_batch_size(4)
    graph.rename("x", "features")
    graph.rename("w", "kernel")
    assert (list(graph.inputs), list(graph.weights), graph["y"].shape) == (["features"], ["kernel"], (4, 2))
    assert_close(graph.run("y", {"features": x}), x @ w)


def test_a_loop_with_a_setting_of_unknown_rank_is_saved_after_a_rewrite(source, frames, load):
    x, limit = v1.placeholder(tf.float32, (3,), "x"), v1.placeholder(tf.float32, None, "limit")
    _, last = tf.while_loop(lambda i, h: i < limit, lambda i, h: (i + 1, tf.nn.relu(h - 1)), (0.0, x))
    tf.identity(last, "y")
    free = load(source.as_graph_def())
    tf.stack([limit, 1.0], name="needs_a_scalar")
    graph = load(source.as_graph_def())
    for each in (free, graph):
        assert each.rewrite(lambda h: rg.ops.relu(h), lambda h: abs(h)) == 1
    with pytest.raises(rg.InvalidError, match="the rank of the input 'limit' is unknown; give it a shape"):
        free.to_bytes("graphdef")
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(v1.GraphDef.FromString(graph.to_bytes("graphdef")), name="")
        assert_close(session.run("y:0", {"x:0": [0, 1, 5], "limit:0": 2}), np.float32([0, 1, 3]))


@pytest.mark.parametrize("assigns_first", [True, False])
def test_an_edited_loop_keeps_its_place_around_an_assignment(assigns_first, tmp_path):
    def make(activation):
        module = tf.Module()
        module.count = tf.Variable(1.0, trainable=False, name="count")

        def step(x):
            if assigns_first:
                module.count.assign_add(1.0)
            _, y = tf.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, activation(h) + module.count), (0, x))
            if not assigns_first:
                module.count.assign_add(1.0)
            return {"y": y}

        module.step = tf.function(step, [tf.TensorSpec([2], name="x")], autograph=False)
        return module

    module, x = make(tf.nn.relu), np.float32([-1, 2])
    tf.saved_model.save(module, tmp_path / "source", {"serving_default": module.step})
    graph = rg.load(tmp_path / "source")
    assert graph.rewrite(lambda h: rg.ops.relu(h), lambda h: rg.ops.tanh(h)) == 1
    graph.save(tmp_path / "edited")
    loaded = tf.saved_model.load(tmp_path / "edited")
    results = loaded.signatures["serving_default"](x=x, count=np.float32(1))
    assert_close(results["y"].numpy(), make(tf.tanh).step(x)["y"].numpy())
    assert results["next/count"] == 2
