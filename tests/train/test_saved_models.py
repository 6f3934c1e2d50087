"""Training a SavedModel of TensorFlow 2 does what its own functions and lists say."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras import layers

import regraft as rg
from support import assert_close
from support.command import succeed

X = np.random.default_rng(0).normal(1, 2, (6, 4)).astype("f")


def assert_same_step(graph, model, training=True):
    """One step of SGD on the mean square of the output, as Keras 2 takes it."""
    (y,) = graph.outputs.values()
    graph.run(rg.optim.SGD(0.1).minimize((y * y).mean(), training=training), dict.fromkeys(graph.inputs, X))
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(X, training=training) ** 2) + sum(model.losses)
    weights = model.trainable_weights
    tf_keras.optimizers.SGD(0.1).apply_gradients(zip(tape.gradient(loss, weights), weights))
    for weight in model.weights:
        assert_close(graph[weight.name.removesuffix(":0")].value, weight.numpy(), 1e-4)


def regularised(activity=None):
    tf_keras.utils.set_random_seed(0)
    dense = layers.Dense(
        3,
        kernel_regularizer="l2",
        activity_regularizer=activity,
        kernel_constraint=tf_keras.constraints.MaxNorm(0.5),
        bias_constraint="non_neg",
    )
    frozen = layers.Dense(4, "tanh", trainable=False)
    return tf_keras.Sequential([tf_keras.Input((4,)), frozen, layers.BatchNormalization(momentum=0.6), dense])


@pytest.mark.parametrize("training", [False, True])
def test_penalties_and_constraints(training, tmp_path):
    model = regularised(lambda y: 0.05 * tf.reduce_sum(y**4))
    model.save(tmp_path)
    assert_same_step(rg.load(tmp_path), model, training)


def test_looking_into_the_call_changes_no_step(tmp_path):
    model = regularised(lambda y: 0.05 * tf.reduce_sum(y**4))
    model.save(tmp_path)
    graph = rg.load(tmp_path)
    assert len(graph.select("MatMul")) == 2
    assert_same_step(graph, model)


def test_fit_says_when_an_edit_has_lost_the_training_functions(tmp_path, capfd):
    regularised().save(tmp_path)
    edits = {
        None: lambda graph: graph.select("Tanh"),
        "have been edited": lambda graph: graph.bypass(*graph.select("Tanh")),
        "has been inlined": rg.Graph.inline_calls,
    }
    for cause, edit in edits.items():
        graph = rg.load(tmp_path)
        edit(graph)
        (y,) = graph.outputs.values()
        loss = (y * y).mean()
        rg.train.fit(rg.optim.SGD(0.1).minimize(loss), loss, dict.fromkeys(graph.inputs, X), steps=1)
        notes = [line for line in capfd.readouterr().err.splitlines() if "holds for training" in line]
        assert [cause in note for note in notes] == ([True] if cause else [])


@pytest.mark.parametrize("form", ["own signature", "no traces", "in a module", "no signature"])
def test_other_ways_to_save_keep_what_is_frozen_and_the_momentum(form, tmp_path):
    model = regularised()
    signature = tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec([None, 4]))
    if form == "in a module":
        # Only keras_metadata.pb has the constraints.
        model.layers[-1].kernel._constraint = model.layers[-1].bias._constraint = None
        module = tf.Module()
        module.model = model
        tf.saved_model.save(module, tmp_path, signature)
    else:
        model.save(tmp_path, signatures={} if form == "no signature" else signature, save_traces=form != "no traces")
    assert_same_step(rg.load(tmp_path), model)


def test_a_backbone_that_is_called_for_inference_stays_so(tmp_path):
    base = tf_keras.Sequential([tf_keras.Input((4,)), layers.BatchNormalization(), layers.Dropout(0.5)])
    x = tf_keras.Input((4,))
    model = tf_keras.Model(x, layers.BatchNormalization()(layers.Dense(2, "tanh")(base(x, training=False))))
    model.add_metric(tf.reduce_mean(model.output), name="level")
    model.add_loss(tf.reduce_mean(model.output**3))
    model.save(tmp_path)
    graph = rg.load(tmp_path)
    (y,) = graph.outputs.values()
    graph.run(rg.optim.SGD(0.1).minimize((y * y).mean(), training=True), dict.fromkeys(graph.inputs, X))
    model.compile(tf_keras.optimizers.SGD(0.1), "mse")
    model.train_on_batch(X, np.zeros((6, 2)))
    assert_close(graph.run(y, dict.fromkeys(graph.inputs, X)), model(X).numpy(), 1e-4)


class Pair(tf_keras.Model):
    def __init__(self):
        super().__init__()
        self.often, self.seldom = layers.Dropout(0.75), layers.Dropout(0.25)

    def call(self, inputs):
        return {"z": self.often(inputs[0]), "c": self.seldom(inputs[1])}


@pytest.mark.parametrize("kind", ["functional", "subclass"])
def test_dropout_reaches_the_right_inputs_and_outputs(kind, tmp_path):
    ones = np.ones((1, 4000), "f")
    if kind == "functional":
        inputs = [tf_keras.Input((4000,), name=name) for name in ("x", "b")]
        model = tf_keras.Model(
            inputs, [layers.Dropout(0.75, name="z")(inputs[0]), layers.Dropout(0.25, name="c")(inputs[1])]
        )
    else:
        model = Pair()
        model([ones, ones])
    tf.random.set_seed(1)
    model.save(tmp_path)
    tf.random.set_seed(None)
    host = rg.Graph()
    graph = rg.load(tmp_path)
    names = ["x", "b"] if kind == "functional" else ["input_1", "input_2"]
    copy = host.graft(graph, scope="model")
    feeds = {copy[graph.inputs[names[0]]]: ones, copy[graph.inputs[names[1]]]: 3 * ones}
    outputs = [copy[graph.outputs["z"]], copy[graph.outputs["c"]]]
    z, c = host.run(outputs, feeds, training=True)
    assert set(z.ravel()) == {0, 4} and 0.7 < (z == 0).mean() < 0.8
    assert set(c.round(4).ravel()) == {0, 4} and 0.2 < (c == 0).mean() < 0.3
    assert 0.15 < ((z == 0) & (c == 0)).mean() < 0.22
    assert_close(np.array(host.run(outputs, feeds)), np.array([ones, 3 * ones]))


def test_dropout_behind_a_signature_of_the_authors_own(tmp_path):
    module = tf.Module()
    module.model = tf_keras.Sequential([tf_keras.Input((4000,)), layers.Dropout(0.5), layers.Dropout(0.75)])
    serve = tf.function(lambda x: {"y": module.model(x + 1)})
    tf.saved_model.save(module, tmp_path, serve.get_concrete_function(tf.TensorSpec([None, 4000])))
    graph, feeds = rg.load(tmp_path), {"x": np.zeros((1, 4000))}
    y = graph.run("y", feeds, training=True)
    assert set(y.ravel()) == {0, 8} and 0.85 < (y == 0).mean() < 0.9
    assert set(graph.run("y", feeds).ravel()) == {1}


def test_an_augmentation_draws_what_keras_does(tmp_path):
    model = tf_keras.Sequential([tf_keras.Input((2, 2, 1)), layers.RandomRotation(0.1)])
    model.save(tmp_path)
    graph, images = rg.load(tmp_path), X.reshape(6, 2, 2, 1)
    for _ in range(2):
        (actual,) = graph.run(list(graph.outputs.values()), dict.fromkeys(graph.inputs, images), training=True)
        assert_close(actual, model(images, training=True).numpy())


def test_a_training_function_that_cannot_run_is_refused(tmp_path):
    noisy = layers.Lambda(lambda x, training: x * tf.random.poisson([], 1.0) if training else x)
    tf_keras.Sequential([tf_keras.Input((2, 2, 1)), noisy]).save(tmp_path)
    graph = rg.load(tmp_path)
    with pytest.raises(rg.Error, match="train without training mode"):
        graph.run(list(graph.outputs.values()), dict.fromkeys(graph.inputs, X.reshape(6, 2, 2, 1)), training=True)


def test_a_module_that_was_traced_for_both_modes(tmp_path):
    module = tf.Module()
    module.scale, module.kept = tf.Variable(2.0, name="scale"), tf.Variable(3.0, name="kept")
    module.__call__ = tf.function(lambda x, training: x * module.scale * module.kept + (1.0 if training else 0.0))
    for training in (True, False):
        module.__call__.get_concrete_function(tf.TensorSpec([None, 4]), training)
    tf.saved_model.save(module, tmp_path)
    graph = rg.load(tmp_path)
    assert_close(graph.run("output_0", {"x": X}), 6 * X)
    assert_close(graph.run("output_0", {"x": X}, training=True), 6 * X + 1)
    module.__call__ = tf.function(module.__call__.python_function)
    module.__call__(X, True)
    tf.saved_model.save(module, tmp_path / "only")
    assert_close(rg.load(tmp_path / "only").run("output_0", {"x": X}), 6 * X + 1)


@pytest.mark.parametrize("target", ["model.onnx", "model.pb", "model.meta", "saved"])
def test_what_is_trained_survives_a_conversion(target, tmp_path):
    normalization = keras.layers.Normalization()
    parts = [keras.layers.Dense(4, "tanh", trainable=False), normalization, keras.layers.BatchNormalization()]
    model = keras.Sequential(
        [keras.Input((4,)), *parts, keras.layers.LayerNormalization(center=False), keras.layers.Dense(2)]
    )
    normalization.adapt(X)
    model.export(tmp_path / "export", verbose=False)
    model.save(tmp_path / "model.keras")
    for source in ("export", "model.keras"):
        rg.load(tmp_path / source).save(tmp_path / target)
        sizes = sorted(weight.value.size for weight in rg.load(tmp_path / target).weights.values())
        assert sizes == sorted(weight.numpy().size for weight in model.trainable_weights)


@pytest.mark.parametrize("target", ["model.onnx", "model.pb", "converted"])
@pytest.mark.parametrize("source", ["model.keras", "saved"])
def test_a_conversion_keeps_how_norms_train_and_names_what_it_lost(source, target, tmp_path):
    x = tf_keras.Input((4,), name="x")
    h = layers.Dense(3, "tanh")(layers.BatchNormalization()(x, training=False))
    model = tf_keras.Model(x, layers.Dense(1, bias_regularizer="l2")(layers.BatchNormalization(momentum=0.6)(h)))
    model.save(tmp_path / source)
    rg.load(tmp_path / source).save(tmp_path / target)
    graph = rg.load(tmp_path / target)
    (y,), feeds = graph.outputs.values(), dict.fromkeys(graph.inputs, X)
    assert_close(graph.run(y, feeds, training=True), model(X, training=True).numpy(), 1e-4)
    assert_close(graph.run(y, feeds), model(X).numpy(), 1e-4)

    np.savez(tmp_path / "data.npz", x=X, y=X[:, :1])
    job = ["--data", "data.npz", "--loss", "mse", "--steps", "1", "-o", "out.onnx"]
    is_same_file = (source, target) == ("saved", "converted")
    assert ("regularisers, constraints" in succeed("train", target, *job, cwd=tmp_path).stderr) != is_same_file


def test_a_custom_gradient_that_the_file_lacks_is_named(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(np.ones((4, 1), "f"))
    doubled = tf.custom_gradient(lambda x: (x, lambda dy: 2 * dy))
    serve = tf.function(lambda x: doubled(x @ module.w)).get_concrete_function(tf.TensorSpec([None, 4], name="x"))
    np.savez(tmp_path / "data.npz", x=X, y=X[:, :1])
    for holds_it in (False, True):
        tf.saved_model.save(
            module, tmp_path / "model", serve, tf.saved_model.SaveOptions(experimental_custom_gradients=holds_it)
        )
        result = succeed(
            "train", "model", "--data", "data.npz", "--loss", "mse", "--steps", "1", "-o", f"{holds_it}", cwd=tmp_path
        )
        assert ("custom gradient" in result.stderr) != holds_it


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras 3", "keras 2"])
def test_training_names_what_the_file_lacks(library, tmp_path):
    parts = [library.layers.Dropout(0.5), library.layers.BatchNormalization(), library.layers.Dense(1)]
    model = library.Sequential([library.Input((4,), name="x"), *parts])
    model.export(tmp_path / "model", verbose=False) if library is keras else model.save(tmp_path / "model")
    np.savez(tmp_path / "data.npz", x=X, y=X[:, :1])
    result = succeed("train", "model", "--data", "data.npz", "--loss", "mse", "--steps", "1", "-o", "out", cwd=tmp_path)
    said = result.stdout + result.stderr
    assert [word in said for word in ("without dropout", "momentum", "constraints")] == [library is keras] * 3
