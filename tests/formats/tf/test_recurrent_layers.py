"""The recurrent layers that TensorFlow files mark as such become one op, in ONNX too."""

import onnx
import onnxruntime
import pytest
import tensorflow as tf
import tf_keras

import regraft as rg
from support import assert_close
from support.tf_models import building, load


def convert(graph, path, x):
    """The ops of the graph as ONNX, and its outputs in onnxruntime."""
    graph.save(path)
    return [node.op_type for node in onnx.load(path).graph.node], onnxruntime.InferenceSession(path).run(None, {"x": x})


@pytest.mark.parametrize("is_masked", [False, True])
def test_keras_layers(is_masked, rng, tmp_path):
    layers = tf_keras.layers
    stack = [layers.LSTM(2, return_sequences=True, return_state=True, go_backwards=True)]
    if not is_masked:
        stack += [layers.GRU(3, return_sequences=True, time_major=True), layers.GRU(4), layers.LSTM(3)]

    def forward(x):
        sequence, hidden, memory = stack[0](x, mask=x[..., 0] > 0 if is_masked else None)
        outputs = [sequence, hidden, memory]
        if not is_masked:
            outputs += [stack[1](sequence), stack[2](sequence), stack[3](x)]
        return {"y": tf.concat([tf.reshape(output, [-1]) for output in outputs], 0)}

    x = tf.constant(rng.normal(size=(3, 4, 5)), "float32")
    forward(x)
    module = tf.Module()
    module.stored = [weight for layer in stack for weight in layer.weights]
    for weight in module.stored:
        weight.assign(rng.normal(size=weight.shape))
    signature = tf.function(forward).get_concrete_function(tf.TensorSpec([None, None, 5], name="x"))
    tf.saved_model.save(module, tmp_path / "saved", signature)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = forward(x)["y"]
        loss = tf.reduce_sum(y**2)

    graph = rg.load(tmp_path / "saved")
    ops, (converted,) = convert(graph, tmp_path / "model.onnx", x.numpy())
    assert [ops.count(op) for op in ("LSTM", "GRU", "Loop")] == ([1, 0, 0] if is_masked else [2, 2, 0])
    assert_close(converted, y.numpy())
    gradients = graph.gradients((graph["y"] ** 2).sum(), ["x", *(weight.name[:-2] for weight in module.stored)])
    for got, expected in zip(graph.run(gradients, {"x": x.numpy()}), tape.gradient(loss, [x, *module.stored])):
        assert_close(got, expected.numpy())


@pytest.mark.parametrize(
    ("op", "options", "becomes"),
    [
        ("BlockLSTM", {"cell_clip": -1, "forget_bias": 0.7, "use_peephole": True}, "LSTM"),
        ("BlockLSTMV2", {}, "LSTM"),
        ("BlockLSTM", {"cell_clip": 0.3}, "Loop"),
    ],
)
def test_block_lstm(op, options, becomes, rng, tmp_path):
    shapes = {"cs_prev": (2, 3), "h_prev": (2, 3), "w": (8, 12), "wci": 3, "wcf": 3, "wco": 3, "b": 12}
    value = rng.normal(size=(4, 2, 5)).astype("f")
    with building() as session:
        x = tf.compat.v1.placeholder("float32", [None, 2, 5], "x")
        operands = {name: tf.constant(rng.normal(size=shape), "float32", name=name) for name, shape in shapes.items()}
        y = tf.identity(getattr(tf.raw_ops, op)(seq_len_max=3, x=x, **operands, **options).h, "y")
        graph = load(session, tmp_path)
        expected = session.run(y, {x: value})
        # TensorFlow's own gradient is no oracle: it ignores the clipping, and is wrong for the second version.
        for tensor, point in [(x, value), *((operands[name], session.run(operands[name])) for name in "wb")]:
            step = rng.normal(size=point.shape).astype("f") / 1000
            up, down = (session.run(y, {x: value} | {tensor: point + sign * step}).sum() for sign in (1, -1))
            (gradient,) = graph.run(graph.gradients("y", tensor.name), {"x": value})
            assert (gradient * step).sum() == pytest.approx((up - down) / 2, rel=0.01, abs=2e-6)
    ops, (converted,) = convert(graph, tmp_path / "model.onnx", value)
    assert {"LSTM", "Loop"} & set(ops) == {becomes}
    assert_close(converted, expected)
