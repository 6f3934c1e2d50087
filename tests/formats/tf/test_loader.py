"""What TensorFlow's loader does besides reading: the init op, and functions that no signature names."""

import numpy as np
import pytest
import tensorflow as tf

import regraft as rg
from support import assert_close
from support.tf_models import building, load_graph_def, new_session, read_meta_graph, v1

X = np.float32([1, 2])


def save_with_init_op(folder, collection=None):
    with building() as session:
        x, counter = v1.placeholder("float32", [2], "x"), v1.Variable(1.0, name="counter")
        local = {"trainable": False, "collections": [v1.GraphKeys.LOCAL_VARIABLES]}
        derived = v1.Variable(tf.zeros(2), name="derived", **local)
        v1.Variable(tf.strings.to_number("3"), name="unreadable", **local)
        words = v1.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1]), 0)
        with tf.control_dependencies([counter.assign_add(1.0)]):
            derive = derived.assign(tf.range(2.0) + counter.read_value())
        init = tf.group(derive, words.initializer, v1.local_variables()[1].initializer)
        y = tf.identity(x * counter + derived, "y")
        session.run(v1.global_variables_initializer())
        if collection:
            v1.add_to_collection(collection, init)
        builder = v1.saved_model.Builder(str(folder))
        signatures = {"serving_default": v1.saved_model.predict_signature_def({"x": x}, {"y": y})}
        builder.add_meta_graph_and_variables(session, ["serve"], signatures, main_op=None if collection else init)
        builder.save()


def run_in_tensorflow(folder):
    with new_session(tf.Graph()) as session:
        signature = v1.saved_model.load(session, ["serve"], str(folder)).signature_def["serving_default"]
        return session.run(signature.outputs["y"].name, {signature.inputs["x"].name: X})


@pytest.mark.parametrize("collection", [None, "legacy_init_op"])
def test_the_init_op_runs_once_after_the_restore(collection, tmp_path):
    save_with_init_op(tmp_path, collection)
    graph = rg.load(tmp_path)
    assert_close(graph.run("y", {"x": X}), run_in_tensorflow(tmp_path))
    with pytest.raises(rg.Error, match="has no value"):
        graph.run("unreadable/Read/ReadVariableOp")


def test_the_init_op_does_not_undo_training(tmp_path):
    save_with_init_op(tmp_path / "before")
    graph = rg.load(tmp_path / "before")
    graph.assign(graph["counter"], np.float32(10))
    graph.save(tmp_path / "after")
    assert_close(run_in_tensorflow(tmp_path / "after"), np.float32([12, 23]))
    assert_close(rg.load(tmp_path / "after").run("y", {"x": X}), np.float32([12, 23]))


class Model(tf.Module):
    def __init__(self):
        self.parts = {"a.b": [tf.Variable([2.0, 3.0], name="w")]}
        self.offset = tf.constant([0.5, 1.5])

    @tf.function
    def __call__(self, x, *, by):
        return {"sum": x * self.parts["a.b"][0] + self.offset, "less": x - by}

    @tf.function
    def twice(self, x):
        return 2 * x


def test_a_function_stands_in_for_a_signature(tmp_path):
    model = Model()
    expected = model(X, by=-X)
    model.twice(X)
    tf.saved_model.save(model, tmp_path / "model")
    graph = rg.load(tmp_path / "model")
    assert list(graph.weights) == ["w"]
    for key, value in expected.items():
        assert_close(graph.run(key, {"x": X, "by": -X}), value.numpy())
    assert_close(rg.load(tmp_path / "model", signature="twice").run("output_0", {"x": X}), 2 * X)

    graph.assign(graph["w"], X)
    graph.save(tmp_path / "same")
    assert read_meta_graph(tmp_path / "same").graph_def == read_meta_graph(tmp_path / "model").graph_def
    assert_close(tf.saved_model.load(tmp_path / "same")(X, by=X)["sum"].numpy(), np.float32([1.5, 5.5]))
    graph.save(tmp_path / "model.onnx")
    assert_close(rg.load(tmp_path / "model.onnx").run("sum", {"x": X, "by": X}), np.float32([1.5, 5.5]))


@pytest.mark.parametrize(
    ("calls", "message"),
    [([], "no signature, and no function that"), ([X, X[:1]], "no signature, and was saved for 2")],
)
def test_without_one_function_to_call_the_model_is_refused(calls, message, tmp_path):
    model = Model()
    for x in calls:
        model.twice(x)
    tf.saved_model.save(model, tmp_path)
    with pytest.raises(rg.Error, match=message):
        rg.load(tmp_path)


def test_a_frozen_graph_trains_neither_what_normalises_its_input_nor_sinusoids(rng, tmp_path):
    angles = np.arange(6)[:, None] / 10 ** np.arange(2)
    with building() as session:

        def stored(name, value):
            return v1.Variable(np.float32(value), name=name)

        x = tf.nn.bias_add(v1.placeholder("float32", [None, 1, 6, 3], "x"), np.float32([-104, -117, -123]))
        h = (x / stored("spread", [58, 57, 59])) @ stored("kernel", rng.normal(size=(3, 4)))
        h = h + stored("waves", np.hstack([np.sin(angles), np.cos(angles)])) + stored("places", rng.random((6, 4)))
        tf.nn.bias_add(h, stored("bias", np.zeros(4)), name="y")
        session.run(v1.global_variables_initializer())
        frozen = v1.graph_util.convert_variables_to_constants(session, session.graph_def, ["y"])
    assert sorted(load_graph_def(frozen, tmp_path).weights) == ["bias", "kernel", "places"]
