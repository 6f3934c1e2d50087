"""Derivatives that a model defines itself are used wherever its file records them."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.function import Defun

import regraft as rg
from support import assert_close

X = np.array([-1.3, 0.4, 2.2], "float32")


@tf.custom_gradient
def straight_through(x):
    return tf.round(x), lambda grad: grad


@tf.custom_gradient
def clipped(x, count):
    """Not linear in the gradient, with two results, and with a tensor from the forward pass."""
    power = tf.exp(x)
    return (power, x * count), lambda a, b: (tf.clip_by_value(a * power, -1, 1) + 3 * b, None)


def scaled_by(weight):
    @tf.custom_gradient
    def scaled(x):
        return x * weight, lambda grad, variables: (-grad * weight, [7 * grad * x])

    return scaled


MODELS = {
    "straight through": lambda X, w: straight_through(X * w) ** 2,
    "clipped": lambda X, w: sum(clipped(X, 2.0)) + clipped(X * w, 5.0)[0],
    "variable": lambda X, w: tf.sin(scaled_by(w)(X * 2)),
    "swish": lambda X, w: tf.nn.silu(X) * tf.nn.silu(X * w, 0.5),
    "nested": lambda X, w: tf.function(lambda Inner: clipped(tf.nn.silu(Inner), 1.0)[0])(X * w),
    "branch": lambda X, w: tf.cond(X[0] < 0, lambda: clipped(X * w, 1.0)[0], lambda: X),
    "loop": lambda X, w: tf.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, straight_through(h * w) + h), (0, X))[
        1
    ],
}


def save(model, folder):
    module = tf.Module()
    module.w = tf.Variable([0.5, -1.5, 0.8], name="w")
    serve = tf.function(lambda X: {"y": model(X, module.w)}, input_signature=[tf.TensorSpec([None], name="X")])
    tf.saved_model.save(module, folder, serve)
    return serve, module.w


@pytest.mark.parametrize("name", MODELS)
def test_saved_model(name, tmp_path):
    serve, w = save(MODELS[name], tmp_path)
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = serve(x)["y"]
    graph = rg.load(tmp_path)
    actual = graph.run(["y", *graph.gradients("y", ["X", "w"])], {"X": X})
    for value, expected in zip(actual, [y, *tape.gradient(y, [x, w])], strict=True):
        assert_close(value, expected)


def test_a_gradient_that_cannot_run_spares_the_forward_pass(tmp_path):
    @tf.custom_gradient
    def odd(x):
        return x * 2, lambda grad: tf.strings.to_number(tf.as_string(grad))

    save(lambda x, w: odd(x * w), tmp_path)
    graph = rg.load(tmp_path)
    assert_close(graph.run("y", {"X": X}), X * np.float32([1, -3, 1.6]))
    with pytest.raises(rg.Error, match="custom gradient.*AsString"):
        graph.run(graph.gradients("y", "X"), {"X": X})


def test_graph_def(tmp_path):
    backward = Defun(*[tf.float32] * 3, func_name="backward")(lambda a, b, grad: (grad * a, tf.sin(grad) + b))
    forward = Defun(tf.float32, tf.float32, func_name="forward", grad_func=backward)(lambda a, b: a + b)
    with tf.Graph().as_default() as original:
        x = tf.compat.v1.placeholder("float32", [3], "x")
        with original.gradient_override_map({"Sign": "Identity"}):
            binary = tf.sign(x)
        y = tf.multiply(forward(x * x, binary), x, "y")
        (tmp_path / "model.pb").write_bytes(original.as_graph_def().SerializeToString())
        expected = tf.compat.v1.Session().run(tf.gradients(y, x), {x: X})
    graph = rg.load(tmp_path / "model.pb")
    assert_close(graph.run(graph.gradients("y", "x"), {"x": X})[0], expected[0])


def assert_same_gradients(folder, expected, in_tensorflow=True):
    """Against `X` and the one variable, in regraft and in TensorFlow."""
    graph = rg.load(folder)
    for actual, wanted in zip(graph.run(graph.gradients("y", ["X", "w"]), {"X": X}), expected, strict=True):
        assert_close(actual, wanted)
    if not in_tensorflow:
        return
    loaded, x = tf.saved_model.load(folder), tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = loaded.signatures["serving_default"](X=x)["y"]
    for actual, wanted in zip(tape.gradient(y, [x, *loaded.trainable_variables]), expected, strict=True):
        assert_close(actual.numpy(), wanted)


def gradients_of(model, w):
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = model(x, w)
    return tape.gradient(y, [x, w])


@pytest.mark.parametrize("inlined", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_an_edited_model_is_saved_with_its_rules(name, inlined, tmp_path):
    _, w = save(MODELS[name], tmp_path / "old")
    graph = rg.load(tmp_path / "old")
    if inlined:
        graph.inline_calls()
    graph.outputs["y"] = graph.outputs["y"] * 2
    graph.save(tmp_path / "new")
    # Once it has loaded them, TensorFlow cannot use its own rules that capture a tensor of a branch.
    expected = gradients_of(lambda x, w: MODELS[name](x, w) * 2, w)
    assert_same_gradients(tmp_path / "new", expected, in_tensorflow=name != "branch")


def rounded_and_stopped():
    graph = rg.Graph()
    x, w = graph.input("X", [None]), graph.variable("w", np.float32([0.5, -1.5, 0.8]))
    rounded, grown = rg.ops.round(x * w), rg.ops.exp(x)
    graph.override_gradient(rounded.node, "straight_through")
    graph.override_gradient(grown.node, lambda inputs, outputs, grads: rg.ops.clip(grads[0] * outputs[0], -1, 1))
    graph.outputs["y"] = rounded**2 + 3 * grown + x * rg.ops.stop_gradient(w * x)
    return graph


def test_a_users_rules_are_saved(tmp_path):
    rounded_and_stopped().save(tmp_path)
    expected = gradients_of(
        lambda x, w: straight_through(x * w) ** 2 + 3 * clipped(x, 1.0)[0] + x * tf.stop_gradient(w * x),
        tf.Variable([0.5, -1.5, 0.8]),
    )
    assert_same_gradients(tmp_path, expected)


def test_a_quantised_graph_stays_trainable(tmp_path):
    def model(x, w):
        return tf.quantization.fake_quant_with_min_max_args(x * w, -1, 1) * x

    save(model, tmp_path / "old")
    graph = rg.load(tmp_path / "old")
    graph.inline_calls()
    graph.save(tmp_path / "new")
    assert_same_gradients(tmp_path / "new", gradients_of(model, tf.Variable([0.5, -1.5, 0.8])))


@pytest.mark.parametrize("name", ["m.onnx", "m.meta", "saved"])
def test_training_names_the_rules_that_a_format_cannot_hold(name, tmp_path, capfd):
    rounded_and_stopped().save(tmp_path / name)
    graph = rg.load(tmp_path / name)
    loss = rg.ops.sum(graph["y"])
    rg.train.fit(rg.optim.SGD(0.1).minimize(loss), loss, {"X": X}, batch_size=3, progress=True)
    assert ("gradient rules" in "".join(capfd.readouterr())) == (name != "saved")
