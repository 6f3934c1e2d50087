"""Models as bytes, file objects and messages."""

import io
from pathlib import Path

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from google.protobuf import text_format

import regraft as rg
from support.tf_models import building, v1

X = np.float32([[1, 2]])
W = np.arange(2000, dtype="f").reshape(2, 1000)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def product():
    graph = rg.Graph()
    graph.outputs["y"] = graph.input("x", (1, 2)) @ graph.variable("w", W)
    return graph


@pytest.mark.parametrize("wrap", [bytes, bytearray, memoryview, io.BytesIO, onnx.load_from_string])
def test_onnx_from_each_kind_of_source(wrap):
    content = product().to_bytes("onnx")
    np.testing.assert_array_equal(onnxruntime.InferenceSession(content).run(None, {"x": X})[0], X @ W)
    np.testing.assert_array_equal(rg.load(wrap(content)).run("y", {"x": X}), X @ W)


def test_the_graph_does_not_keep_the_bytes():
    content = bytearray(product().to_bytes("onnx"))
    graph = rg.load(content, input_shapes={"x": ("n", 2)})
    content[:] = bytes(len(content))
    np.testing.assert_array_equal(graph.run("y", {"x": np.tile(X, (3, 1))}), np.tile(X @ W, (3, 1)))


@pytest.mark.parametrize(("format", "name"), [("onnx", "model.onnx"), ("graphdef", "model.pb")])
def test_the_bytes_are_those_of_the_file(format, name):
    graph = product()
    outputs = {"z": -graph["y"]}
    graph.save(name, outputs=outputs)
    assert graph.to_bytes(format, outputs=outputs) == Path(name).read_bytes()
    with open(name, "rb") as file:
        np.testing.assert_array_equal(rg.load(file).run("z", {"x": X}), -X @ W)


def test_a_graph_def_as_a_message_and_as_text():
    with building() as session:
        tf.matmul(v1.placeholder(tf.float32, [1, 2], "x"), W, name="y")
    for source in (session.graph_def, text_format.MessageToString(session.graph_def).encode()):
        np.testing.assert_array_equal(rg.load(source).run("y", {"x": X}), X @ W)


def test_a_meta_graph_needs_its_checkpoint_named():
    with building() as session:
        tf.matmul(v1.placeholder(tf.float32, [1, 2], "x"), v1.Variable(W, name="w"), name="y")
        session.run(v1.global_variables_initializer())
        saver = v1.train.Saver()
        saver.save(session, "./model")
        message = saver.export_meta_graph()
    with pytest.raises(FileNotFoundError, match="in memory has no checkpoint.*'checkpoint'"):
        rg.load(message)
    np.testing.assert_array_equal(rg.load(message, checkpoint="model").run("y", {"x": X}), X @ W)


def test_a_saved_model_in_memory_takes_no_files_from_the_working_folder():
    product().save("saved")
    Path("assets").mkdir()
    Path("assets/secret").write_text("mine")
    rg.load(Path("saved/saved_model.pb").read_bytes(), checkpoint="saved/variables/variables").save("copy")
    assert not Path("copy/assets").exists()
    np.testing.assert_array_equal(tf.saved_model.load("copy").signatures["serving_default"](x=X)["y"], X @ W)


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_keras(name):
    model = keras.Sequential([keras.Input((2,), name="x"), keras.layers.Dense(3, name="y")])
    model.save(name)
    content = Path(name).read_bytes()
    np.testing.assert_allclose(rg.load(content).run("y", {"x": X}), model(X), 1e-6)
    with pytest.raises(rg.Error, match="<bytes>.*cut short"):
        rg.load(content[:-300])


def test_what_cannot_be_done_says_why():
    onnx.save(onnx.load_from_string(product().to_bytes("onnx")), "m.onnx", save_as_external_data=True, location="m.bin")
    for source, reason in [
        (Path("m.onnx").read_bytes(), "'m.bin'.*by its path"),
        (b"", "empty"),
        (b"m.onnx", "text that starts 'm.onnx'"),
        (product().to_bytes("onnx")[:4000], "truncated"),
        (io.StringIO("node {}"), "'rb'"),
        (3, "a path, bytes"),
    ]:
        with pytest.raises(rg.Error, match=reason):
            rg.load(source)
    for format, reason in [("savedmodel", "cannot be given as bytes"), ("gguf", "no format 'gguf'")]:
        with pytest.raises(rg.Error, match=reason):
            product().to_bytes(format)
