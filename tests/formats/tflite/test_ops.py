"""Each op's values against TFLite's interpreter, and its gradients against TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

import regraft as rg
from support import tflite, tflite_cases
from support.compare import assert_close
from support.op_tables import FORMATS, ops_in
from support.tf_cases import Draw
from support.tflite import one_op
from support.tflite_cases import BY_HAND, CASES, FEEDS

r = Draw(1)


@pytest.fixture(scope="module")
def graph():
    return rg.load(tflite_cases.model())


@pytest.mark.parametrize("name", CASES)
def test_values(graph, name):
    keys = tflite_cases.outputs_of(name)
    for key, result in zip(keys, graph.run(keys, FEEDS), strict=True):
        assert_close(result, tflite_cases.expected()[key])


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("update", "soft_suppression")])
def test_gradients(graph, name):
    values = {key: tf.constant(value) for key, value in FEEDS.items()}
    floats = {key: value for key, value in values.items() if value.dtype.is_floating}
    with tf.GradientTape() as tape:
        tape.watch(floats)
        ys = {key: y for key, y in tflite_cases.call(name, values).items() if y.dtype.is_floating}
        seeds = {key: r.floats(y.shape) for key, y in ys.items()}
        total = sum((tf.reduce_sum(ys[key] * seed) for key, seed in seeds.items()), tf.constant(0.0))
    expected = tape.gradient(total, floats, unconnected_gradients="zero")
    found = graph.gradients([rg.ops.sum(graph[key] * seed) for key, seed in seeds.items()], list(floats)) if ys else []
    for key, gradient in zip(floats, found):
        actual = np.zeros_like(FEEDS[key]) if gradient is None else graph.run(gradient, FEEDS)
        assert_close(actual, tf.convert_to_tensor(expected[key]).numpy(), 2e-4)


@pytest.mark.parametrize("name", BY_HAND)
def test_what_the_converter_does_not_write_by_itself(name):
    content = one_op(*BY_HAND[name])
    graph = rg.load(content)
    feeds = {key: BY_HAND[name][1][key] for key in graph.inputs}
    expected = tflite.interpret(content, feeds)
    for key, result in zip(graph.outputs, graph.run(list(graph.outputs), feeds)):
        # The runtime leaves what follows the last detection as it finds it.
        used = np.s_[:, : int(expected["count"][0])] if "count" in expected and key != "count" else ...
        assert result.shape == expected[key].shape
        assert_close(result[used], expected[key][used])


@pytest.mark.parametrize("name", [name for name, case in BY_HAND.items() if len(case) == 6])
def test_a_state_is_carried_from_call_to_call(name):
    content = one_op(*BY_HAND[name])
    graph, runtime = rg.load(content), tflite.interpreter(content)
    runtime.allocate_tensors()
    if "SEQUENCE" in BY_HAND[name][0]:
        graph.set_attr(graph.node("y"), "stateful", True)
    for _ in range(5):
        feeds = {key: r.floats(tensor.shape) for key, tensor in graph.inputs.items()}
        for each in runtime.get_input_details():
            runtime.set_tensor(each["index"], feeds[each["name"]])
        runtime.invoke()
        for each, result in zip(runtime.get_output_details(), graph.run(list(graph.outputs), feeds), strict=True):
            assert_close(result, runtime.get_tensor(each["index"]), 2e-4)


def test_random_numbers_have_their_distributions():
    def draw(logits, size):
        samples = tf.random.categorical(logits, size[0])
        return {"uniform": tf.random.uniform(size), "normal": tf.random.normal(size), "classes": samples}

    feeds = {"logits": np.log(np.float32([[0.2, 0.8]])), "size": np.int32([20000])}
    uniform, normal, classes = rg.load(tflite.convert(draw, feeds)).run(["uniform", "normal", "classes"], feeds)
    found = [uniform.mean(), uniform.var(), normal.mean(), normal.var(), classes.mean()]
    np.testing.assert_allclose(found, [0.5, 1 / 12, 0, 1, 0.8], atol=0.05)


def test_every_op_has_a_case():
    elsewhere = {"RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL", "QUANTIZE", "DEQUANTIZE", "DENSIFY"}
    elsewhere |= {"READ_VARIABLE", "ASSIGN_VARIABLE", "Output", "STABLEHLO_COMPOSITE"}
    tried = {*tflite.ops_of(tflite_cases.model()), *(case[0] for case in BY_HAND.values())}
    assert ops_in(FORMATS.glob("tflite/lower/*.cpp")) - tried == elsewhere
