"""`regraft convert` and `regraft diff` to and from TensorFlow's formats."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import tf_keras

import regraft as rg
from support import assert_close
from support.command import execute, succeed
from support.tf_models import building, run_in_tensorflow, save, v1

PATHS = ["out.pb", "out.pbtxt", "out.meta", "out"]


@pytest.mark.parametrize("path", PATHS)
def test_from_onnx_and_back(path, dense):
    assert "largest error" in succeed("convert", "model.onnx", path).stdout
    expected, feeds = np.tanh(dense["x"] @ dense["w"]) * dense["gain"], dict(np.load("in.npz"))
    assert_close(run_in_tensorflow(Path(path), ["y"], **feeds)[0], expected)
    succeed("diff", "model.onnx", path)
    succeed("convert", path, "back.onnx", "--fetch", "y")
    assert_close(onnxruntime.InferenceSession("back.onnx").run(["y"], feeds)[0], expected)


@pytest.mark.parametrize("path", ["out.onnx", *PATHS])
def test_a_training_graph_gives_its_model_under_the_same_names(path, rng, tmp_path):
    """It has a TensorArray, and updates of statistics that are no outputs."""
    value = rng.normal(size=(2, 3)).astype("f")
    with building() as session:
        x, w = v1.placeholder("float32", [None, 3], "x"), v1.Variable(rng.normal(size=(3, 3)).astype("f"), name="a/w")
        norm = tf_keras.layers.BatchNormalization(name="norm")
        h = norm(x @ w, training=v1.placeholder_with_default(False, [], "is_training"))
        y = tf.identity(tf.scan(lambda total, row: tf.tanh(total + row), h), "y")
        for update in norm.updates:
            v1.add_to_collection("update_ops", update)
        save(session, tmp_path)
        expected = session.run(y, {x: value})
    assert "in 'y', on generated inputs" in succeed("convert", "model.meta", path).stdout
    if path == "out.onnx":
        (got,) = onnxruntime.InferenceSession(path).run(None, {"x": value})
    else:
        (got,) = run_in_tensorflow(Path(path), ["y"], x=value)
    assert_close(got, expected)
    assert "a/w" in rg.load(path).weights
    succeed("diff", "model.meta", path)


@pytest.mark.parametrize("path", ["out.pb", "out.meta"])
def test_the_first_difference_is_found_in_a_tensorflow_file(path, dense):
    graph = rg.load("model.onnx")
    graph.assign("w", dense["w"] + 1)
    graph.save(path)
    result = execute("diff", "model.onnx", path)
    assert result.returncode == 1 and result.stdout.startswith("first difference: 'product' (MatMul)")


@pytest.mark.parametrize("path", ["out", "out.onnx"])
def test_the_chosen_signature_is_the_one_that_is_checked(path):
    spec = tf.TensorSpec([2], name="x")
    signatures = {"serving_default": lambda x: {"y": -x}, "other": lambda x: {"z": x * x}}
    signatures = {key: tf.function(body).get_concrete_function(spec) for key, body in signatures.items()}
    tf.saved_model.save(tf.Module(), "saved", signatures)
    assert "in 'z'" in succeed("convert", "saved", path, "--signature", "other").stdout
    assert "'z'" in succeed("diff", "saved", path, "--signature", "other").stdout
