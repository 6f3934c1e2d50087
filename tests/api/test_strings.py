"""A model that has strings at one end says which tensors to use in their place, and they work."""

import re

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf

import regraft as rg
from support.compare import assert_close
from support.onnx_models import run_onnxruntime

X = np.float32([[1, 2], [3, -4]])


def advised(call):
    with pytest.raises(rg.UnsupportedError, match="strings") as caught:
        call()
    return re.findall(r"'([^']+)'", str(caught.value).split("; ")[1])


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 2]> {text}')


def test_labels_of_an_onnx_model(tmp_path):
    classifier = """g (float[n, 2] x) => (string[n] name, float[n, 2] scores) {
        label, scores = ai.onnx.ml.LinearClassifier<classlabels_strings = ["a", "b"], coefficients = [1., 2., 3., 4.],
                                                    intercepts = [0., 1.]>(x)
        name = Identity(label) }"""
    encoder = """g (float[n, 2] x) => (string[n] name) {
        best = ArgMax<axis = 1, keepdims = 0>(x)
        name = ai.onnx.ml.LabelEncoder<keys_int64s = [0, 1], values_strings = ["a", "b"]>(best) }"""
    for text, name, expected in [(classifier, "scores", np.float32([[5, 12], [-5, -6]])), (encoder, "best", [1, 0])]:
        graph = rg.load(parse(text))
        assert advised(lambda graph=graph: graph.run("name", {"x": X})) == [name]
        assert advised(lambda graph=graph: graph.save(tmp_path / "model.tflite")) == [name]
        graph.save(tmp_path / "model.tflite", outputs={name: graph[name]})
        assert_close(rg.load(tmp_path / "model.tflite").run(name, {"x": X}), expected)


def test_tokens_of_an_onnx_model():
    model = parse("""g (string[n] words) => (float[n] y) <float[3] table = {1, 2, 4}> {
        flat = Identity(words)
        ids = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b"], values_int64s = [2, 1], default_int64 = 0>(flat)
        y = Gather(table, ids) }""")
    graph, words = rg.load(model), np.array(["b", "z", "a"])
    assert advised(lambda: graph.run("y", {"words": words})) == advised(lambda: graph.run("y")) == ["ids"]
    assert_close(graph.run("y", {"ids": [1, 0, 2]}), run_onnxruntime(model, {"words": words})[0])


@pytest.mark.parametrize("kind", ["words", "sentences"])
def test_both_ends_of_a_saved_model(kind, tmp_path):
    if kind == "words":
        lookup, words = keras.layers.StringLookup(vocabulary=["a", "b"], mask_token=""), [["a", "z"], ["b", ""]]
    else:
        lookup, words = keras.layers.TextVectorization(vocabulary=["a", "b"]), [["a z"], ["b"]]
    module = tf.Module()
    module.lookup, module.table = lookup, tf.Variable(np.float32([[0, 1], [2, 0], [1, 5], [3, 1]]))
    module.names = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(np.int64([0, 1]), ["no", "yes"]), "")

    def classify(text):
        scores = tf.reduce_sum(tf.gather(module.table, lookup(text)), 1)
        return {"scores": scores, "name": module.names.lookup(tf.argmax(scores, 1))}

    module.classify = tf.function(classify, input_signature=[tf.TensorSpec([None, len(words[0])], tf.string, "text")])
    tf.saved_model.save(module, tmp_path / "model", module.classify)
    scores, ids = module.classify(words)["scores"].numpy(), np.asarray(lookup(tf.constant(words)))

    graph = rg.load(tmp_path / "model")
    (fed,) = advised(lambda: graph.run("scores", {"text": words}))
    (best,) = advised(lambda: graph.run("name", {"text": words}))
    assert_close(graph.run("scores", {fed: ids}), scores)
    assert_close(graph.run(best, {fed: ids}), scores.argmax(1))
    graph.save(tmp_path / "model.onnx", inputs={"ids": graph[fed]}, outputs={"scores": graph["scores"]})
    assert_close(run_onnxruntime(onnx.load(tmp_path / "model.onnx"), {"ids": ids})[0], scores)


def test_the_scores_of_a_signature_that_also_gives_names(tmp_path):
    module = tf.Module()
    module.names = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(np.int64([0, 1]), ["no", "yes"]), "")
    module.classify = tf.function(
        lambda x: {"scores": 2 * x, "name": module.names.lookup(tf.argmax(x, 1))},
        input_signature=[tf.TensorSpec([None, 2], name="x")],
    )
    tf.saved_model.save(module, tmp_path / "model", module.classify)
    graph = rg.load(tmp_path / "model")
    assert_close(graph.run("scores", {"x": X}), 2 * X)
    assert_close(graph.run(graph.gradients("scores", "x")[0], {"x": X}), 0 * X + 2)
    graph = rg.load(tmp_path / "model")
    graph.save(tmp_path / "model.onnx", outputs={"scores": graph["scores"]})
    assert_close(run_onnxruntime(onnx.load(tmp_path / "model.onnx"), {"x": X})[0], 2 * X)
