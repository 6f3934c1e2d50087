"""`regraft train` from and to TensorFlow's formats."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

from support import assert_close
from support.command import complaint, succeed
from support.tf_models import building, open_in_session, run_in_tensorflow, save, v1

X, LABELS, W = (np.random.default_rng(0).normal(size=shape).astype("f") for shape in [(6, 3), (6, 2), (3, 2)])


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=X, labels=LABELS)


class Layer(tf.Module):
    def __init__(self):
        self.w = tf.Variable(W, name="w")

    @tf.function(input_signature=[tf.TensorSpec([None, 3], name="x")])
    def __call__(self, x):
        return {"y": tf.tanh(x @ self.w)}


@pytest.mark.parametrize("source", ["module", "model.meta", "frozen.pb"])
@pytest.mark.parametrize("result", ["out.onnx", "out.pb", "out.meta", "out"])
def test_every_format_to_every_other(source, result, tmp_path):
    if source == "module":
        layer = Layer()
        tf.saved_model.save(layer, source, layer.__call__)
    with building() as session:
        x, w = v1.placeholder("float32", [None, 3], "x"), v1.Variable(W, name="w")
        y = tf.tanh(x @ w, "y")
        save(session, tmp_path)
        frozen = v1.graph_util.convert_variables_to_constants(session, session.graph_def, ["y"])
        Path("frozen.pb").write_bytes(frozen.SerializeToString())
        step = v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_mean((y - LABELS) ** 2))
        for _ in range(3):
            session.run(step, {x: X})
        expected = session.run(y, {x: X})

    job = ["--data", "data.npz", "--loss", "mse", "--optimizer", "sgd", "--lr", "0.1", "--steps", "3"]
    succeed("train", source, *job, "-o", result)
    if result == "out.onnx":
        (got,) = onnxruntime.InferenceSession(result).run(["y"], {"x": X})
    else:
        (got,) = run_in_tensorflow(Path(result), ["y"], x=X)
        nodes = open_in_session(Path(result))[0].graph_def.node
        assert not [node.name for node in nodes if "labels" in node.name or "sgd" in node.name]
    assert_close(got, expected)
    if (source, result) == ("module", "out"):
        assert_close(tf.saved_model.load(result)(X)["y"].numpy(), expected)


@pytest.mark.parametrize("resource", [False, True])
def test_a_graphs_own_step_trains_it_and_stays_in_it(resource, tmp_path):
    with building() as session:
        x, labels = v1.placeholder("float32", [None, 3], "x"), v1.placeholder("float32", [None, 2], "labels")
        rate, w = v1.placeholder("float32", [], "rate"), v1.Variable(W, name="w", use_resource=resource)
        loss = tf.reduce_mean((tf.tanh(x @ w, "y") - labels) ** 2, name="loss")
        step = v1.train.AdamOptimizer(rate).minimize(loss, v1.train.create_global_step(), name="train")
        save(session, tmp_path)
        for _ in range(5):
            session.run(step, {x: X, labels: LABELS, rate: 0.1})
        expected = session.run(w)

    job = ["--data", "data.npz", "--train-op", "train", "--loss", "loss"]
    assert "give 'rate:0' a value" in complaint("train", "model.meta", *job, "-o", "half.meta", status=2)
    succeed("train", "model.meta", *job, "--lr", "0.1", "--steps", "2", "-o", "half.meta")
    succeed("train", "half.meta", *job, "--lr", "0.1", "--steps", "3", "-o", "whole.meta")
    assert_close(tf.train.load_variable("whole", "w"), expected)
    assert tf.train.load_variable("whole", "global_step") == 5
