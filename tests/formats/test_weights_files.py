"""The weights files of Keras and TensorFlow, against the frameworks themselves."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import regraft as rg
from support.tf_models import building, v1

X = np.float32([[[1, 2], [3, -4], [0, 1]]])


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def network(library, units=2):
    """Each call gives other weights, and other names to all but the ends."""
    layers = library.layers
    shared = layers.Dense(4)
    inner = library.Sequential([library.Input((4,)), layers.BatchNormalization(), shared, layers.Dropout(0.5)])
    x = library.Input((3, 2), name="x")
    hidden = layers.Bidirectional(layers.GRU(2))(layers.Conv1D(3, 2)(x))
    model = library.Model(x, layers.Dense(units, name="y")(inner(layers.Dense(4)(hidden))))
    model.set_weights([np.random.default_rng().uniform(0.2, 1, each.shape) for each in model.get_weights()])
    return model


def result(graph):
    return graph.run(graph.outputs["y"], {"x": X})


@pytest.mark.parametrize(
    ("library", "source", "name"),
    [
        (keras, "m.keras", "w.weights.h5"),
        (keras, "m.h5", "w.weights.h5"),
        (tf_keras, "m.keras", "w.weights.h5"),
        (tf_keras, "m.h5", "w.h5"),
        (tf_keras, "saved", "w.ckpt"),
    ],
)
def test_both_ways(library, source, name):
    first, second = network(library), network(library)
    first.save(source)
    graph = rg.load(source)
    graph.save_weights("ours." + name)
    second.save_weights(name)
    graph.load_weights(name)
    np.testing.assert_allclose(result(graph), second(X), 1e-5)
    second.load_weights("ours." + name)
    np.testing.assert_allclose(second(X), first(X), 1e-6)


@pytest.mark.parametrize("name", ["other.keras", "other.h5"])
def test_from_a_whole_model_with_an_optimizer(name):
    network(keras).save("m.keras")
    other = network(keras)
    other.compile("adam", "mse", metrics=["mae"], run_eagerly=True)
    other.train_on_batch(X, np.ones((1, 2)))
    other.save(name)
    graph = rg.load("m.keras")
    graph.load_weights(name)
    np.testing.assert_allclose(result(graph), other(X), 1e-5)


@pytest.mark.parametrize("name", ["w.weights.h5", "w.h5"])
def test_another_shape_changes_nothing(name):
    model = network(tf_keras)
    model.save("m.h5")
    network(tf_keras, units=5).save_weights(name)
    graph = rg.load("m.h5")
    with pytest.raises(rg.Error, match="y/kernel"):
        graph.load_weights(name)
    np.testing.assert_allclose(result(graph), model(X), 1e-5)


@pytest.mark.parametrize("name", ["w.weights.h5", "w.h5", "w.ckpt", "prefix"])
def test_weights_without_a_place_go_by_name(name):
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]).save("m.keras")
    graph = rg.Graph()
    for scope in ("a", "b"):
        graph.graft(rg.load("m.keras"), scope=scope)
    graph.variable("/head.weight", np.float16([1, 2]))
    graph.variable("steps", np.int64(3))
    variables = graph.weights | graph.state
    for number, variable in enumerate(variables.values()):
        graph.assign(variable, variable.value + number)
    before = {key: variable.value for key, variable in variables.items()}
    graph.save_weights(name)
    for variable in variables.values():
        graph.assign(variable, variable.value * 0)
    graph.load_weights(name)
    np.testing.assert_equal({key: variable.value for key, variable in variables.items()}, before)


class Affine(tf.Module):
    def __init__(self, scale, shift):
        self.scale, self.shift = tf.Variable(scale), tf.Variable(shift)

    @tf.function(input_signature=[tf.TensorSpec([], name="x")])
    def __call__(self, x):
        return {"y": x * self.scale + self.shift}


def test_a_model_that_was_checkpointed_as_a_member():
    tf.saved_model.save(Affine(1.0, 0.0), "saved")
    model, optimizer = Affine(2.0, 3.0), tf_keras.optimizers.Adam()
    optimizer.build(model.variables)
    tf.train.CheckpointManager(tf.train.Checkpoint(model=model, optimizer=optimizer), "run", 1).save()
    graph = rg.load("saved")
    graph.load_weights("run")
    assert graph.run("y", {"x": 10}) == 23

    # Which of the two is meant cannot be told.
    tf.train.Checkpoint(model=model, average=Affine(4.0, 5.0)).write("two")
    with pytest.raises(rg.Error, match="average"):
        graph.load_weights("two")


def test_partitioned_variables():
    with building() as session:
        table = v1.get_variable("table", [4, 2], partitioner=v1.fixed_size_partitioner(2))
        tf.identity(table, name="y")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, "./first")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, "./second")
    graph = rg.load("first.meta")
    graph.load_weights("second")
    np.testing.assert_array_equal(graph.run("y"), tf.train.load_variable("second", "table"))
    graph.save_weights("third")
    np.testing.assert_array_equal(tf.train.load_variable("third", "table"), graph.run("y"))
