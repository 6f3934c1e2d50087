"""Dropout and batch statistics, in models from both frameworks."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import regraft as rg
from support import assert_close
from support.models import load_onnx


def batch_norm_weights(rng):
    return {name: rng.uniform(0.5, 2, 3).astype(np.float32) for name in ["scale", "bias", "mean", "var"]}


@pytest.mark.parametrize(
    "node",
    ["y = BatchNormalization<momentum=0.75>", "y, m, v = BatchNormalization<momentum=0.75, training_mode=1>"],
)
def test_onnx_batch_norm(node, rng):
    arrays = batch_norm_weights(rng)
    graph = load_onnx(f"g (float[n, 3, 2] x) => (float[n, 3, 2] y) {{ {node}(x, scale, bias, mean, var) }}", **arrays)
    target = rng.normal(size=(4, 3, 2)).astype(np.float32)
    loss = rg.losses.mean_squared_error(target, graph["y"])
    step = rg.optim.SGD(0.1).minimize(loss, training=True)

    scale, bias = (torch.tensor(arrays[name], requires_grad=True) for name in ["scale", "bias"])
    optimizer = torch.optim.SGD([scale, bias], 0.1)
    mean, var = arrays["mean"], arrays["var"]
    for x in rng.normal(2, 3, (3, 4, 3, 2)).astype(np.float32):
        expected = F.mse_loss(
            F.batch_norm(torch.tensor(x), None, None, scale, bias, training=True), torch.tensor(target)
        )
        expected.backward()
        optimizer.step()
        optimizer.zero_grad()
        # ONNX's running variance divides by the count, and PyTorch's by one less.
        mean, var = 0.75 * mean + 0.25 * x.mean((0, 2)), 0.75 * var + 0.25 * x.var((0, 2))
        assert_close(graph.run([step, loss], {"x": x})[1], expected.detach().numpy())

    expected = F.batch_norm(torch.tensor(x), torch.tensor(mean), torch.tensor(var), scale, bias)
    assert_close(graph.run("y", {"x": x}), expected.detach().numpy())
    assert_close(graph["mean"].value, mean)
    assert_close(graph["var"].value, var)


def test_a_layer_that_is_used_twice_moves_its_statistics_twice(rng):
    arrays = batch_norm_weights(rng)
    source = """g (float[4, 3] a, float[4, 3] b) => (float[4, 3] y, float[4, 3] z) {
        y = BatchNormalization(a, scale, bias, mean, var)
        z = BatchNormalization(b, scale, bias, mean, var)
    }"""
    graph = load_onnx(source, **arrays)
    a, b = rng.normal(size=(2, 4, 3)).astype(np.float32)
    graph.run(["y", "z"], {"a": a, "b": b}, training=True)
    assert_close(graph["mean"].value, 0.9 * (0.9 * arrays["mean"] + 0.1 * a.mean(0)) + 0.1 * b.mean(0))


@pytest.mark.parametrize("mode", [None, False, True])
def test_dropout_is_on_for_a_step_in_training_mode_and_off_afterwards(mode):
    arrays = {"w": np.ones(2000, np.float32), "ratio": np.float32(0.25), "mode": np.array(bool(mode))}
    operands = "h, ratio" if mode is None else "h, ratio, mode"
    graph = load_onnx(f"g (float[2000] x) => (float[2000] y) {{ h = Mul(x, w) y = Dropout({operands}) }}", **arrays)
    feeds = {"x": np.ones(2000)}
    step = rg.optim.SGD(0.75).minimize(graph["y"].sum(), "w", training=True)
    dropped = graph.run([step, "y"], feeds)[1] == 0
    assert 0.2 < dropped.mean() < 0.3
    # The gradient went through the same mask, so each weight that was kept has reached 0.
    assert_close(graph.run("y", feeds), dropped.astype(np.float32))


@pytest.mark.parametrize("form", ["fused", "frozen", "spelt out", "spelt out, bare"])
def test_tensorflow_batch_norm(form, rng, tmp_path):
    import tensorflow as tf

    arrays = batch_norm_weights(rng)
    if form.endswith("bare"):
        del arrays["scale"], arrays["bias"]
    module = tf.Module()
    module.stored = {
        name: tf.Variable(array, name=name, trainable=name in ("scale", "bias")) for name, array in arrays.items()
    }

    def layer(x, stored):
        scale, bias, mean, var = map(stored.get, ["scale", "bias", "mean", "var"])
        if form.startswith("spelt"):
            return tf.nn.batch_normalization(x, mean, var, bias, scale, 1e-3)
        return tf.compat.v1.nn.fused_batch_norm(x, scale, bias, mean, var, 1e-3, is_training=False)[0]

    if form == "frozen":
        with tf.Graph().as_default() as frozen:
            constants = {name: tf.constant(array, name=name) for name, array in arrays.items()}
            tf.identity(layer(tf.compat.v1.placeholder("float32", (None, 2, 2, 3), "x"), constants), "y")
        (tmp_path / "model.pb").write_bytes(frozen.as_graph_def().SerializeToString())
    else:
        serve = tf.function(lambda x: {"y": layer(x, module.stored)})
        tf.saved_model.save(module, tmp_path, serve.get_concrete_function(tf.TensorSpec((None, 2, 2, 3), name="x")))
    graph = rg.load(tmp_path / "model.pb" if form == "frozen" else tmp_path)

    x = rng.normal(2, 3, (4, 2, 2, 3)).astype(np.float32)
    scale, bias = arrays.get("scale", np.ones(3, np.float32)), arrays.get("bias", np.zeros(3, np.float32))
    expected, mean, var = tf.compat.v1.nn.fused_batch_norm(x, scale, bias, epsilon=1e-3)
    step = rg.optim.SGD(0).minimize((graph["y"] * graph.variable("gain", 1.0)).sum(), training=True)
    assert_close(graph.run([step, "y"], {"x": x})[1], expected.numpy())
    # Only the fused op divides by one less than the count.
    var = x.var((0, 1, 2)) if form.startswith("spelt") else var.numpy()
    assert_close(graph["mean"].value, 0.99 * arrays["mean"] + 0.01 * mean.numpy())
    assert_close(graph["var"].value, 0.99 * arrays["var"] + 0.01 * var)


@pytest.mark.parametrize("name", ["is_training", "flag"])
@pytest.mark.parametrize("control_flow", [1, 2])
def test_a_tensorflow_graphs_own_switch_follows_the_run(name, control_flow, tmp_path):
    import tensorflow as tf

    from support.tf_models import building, load, v1

    with building(control_flow) as session:
        x = v1.placeholder("float32", [2000], "x") * v1.Variable(np.ones(2000, "f"), name="w")
        switch = v1.placeholder_with_default(False, [], name)
        negates = v1.placeholder_with_default(False, [], "negates")
        dropped = tf.cond(switch, lambda: tf.nn.dropout(x, 0.25), lambda: x)
        tf.identity(tf.cond(negates, lambda: -dropped, lambda: dropped), "y")
        graph = load(session, tmp_path)
    feeds = {"x": np.ones(2000)}
    assert_close(graph.run("y", feeds | {name: False}, training=True), np.ones(2000, "f"))
    y = graph.run([rg.optim.SGD(0.75).minimize(graph["y"].sum(), training=True), "y"], feeds)[1]
    assert 0.2 < (y == 0).mean() < 0.3 and y.min() == 0
    graph.save(tmp_path / "trained.onnx")
    assert_close(rg.load(tmp_path / "trained.onnx").run("y", feeds), (y == 0).astype("f"))


@pytest.mark.parametrize("form", ["fused", "spelt out", "unlisted", "always training"])
def test_a_tensorflow_graphs_own_updates_move_its_statistics(form, rng, tmp_path):
    import tensorflow as tf
    import tf_keras

    from support.tf_models import building, load, v1

    with building() as session:
        x = v1.placeholder("float32", [None, 2, 2, 3], "x")
        switch = True if form == "always training" else v1.placeholder_with_default(False, [], "keras_learning_phase")
        layer, other = (tf_keras.layers.BatchNormalization(momentum=0.6, fused=form == "fused") for _ in range(2))
        y = tf.identity(layer(x, training=switch), "y")
        other(v1.placeholder("float32", [None, 2, 2, 3], "unfed"), training=switch)
        for update in [] if form == "unlisted" else layer.updates + other.updates:
            v1.add_to_collection("update_ops", update)
        loss = tf.reduce_mean(y**2 * x, name="loss")
        train = v1.train.GradientDescentOptimizer(0.1).minimize(loss, var_list=layer.trainable_weights)
        graph = load(session, tmp_path)
        step = rg.optim.SGD(0.1).minimize(graph["loss"], training=True)
        for batch in rng.normal(2, 3, (3, 4, 2, 2, 3)).astype("f"):
            feeds = {x: batch} if switch is True else {x: batch, switch: True}
            assert_close(graph.run([step, "loss"], {"x": batch})[1], session.run(loss, feeds))
            session.run(layer.updates, feeds)
            session.run(train, feeds)
        assert_close(graph.run("y", {"x": batch}), session.run(y, {x: batch}))
        for variable in layer.weights + other.weights:
            assert_close(graph[variable.op.name].value, session.run(variable))
