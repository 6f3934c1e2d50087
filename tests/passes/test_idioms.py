"""What TensorFlow spells at length is saved as the ops that PyTorch would export."""

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import regraft as rg
from support import assert_close
from support.onnx_models import load, one_node

layers = keras.layers
IMAGE, SEQUENCE = (None, 4, 6, 8), (None, None, 8)


def norm_over(axes):
    def norm(x):
        groups = tf.reshape(x, [-1, 4, 6, 2, 4])
        mean, variance = tf.nn.moments(groups, axes, keepdims=True)
        return tf.reshape((groups - mean) / tf.sqrt(variance + 1e-3), tf.shape(x))

    return norm


def rows_changed(x):
    product = tf.reshape(x, [-1, 8]) @ np.arange(16, dtype="float32").reshape(8, 2)
    return tf.reshape(product, [-1, 6, 4, 2])


#: With the ops that are left, apart from transposes. None for what only resembles an idiom.
CASES = {
    "dense": (lambda: layers.Dense(3), IMAGE, "MatMul Add"),
    "rows changed": (lambda: rows_changed, IMAGE, None),
    "sequence": (lambda: layers.Conv1D(3, 3, padding="causal", dilation_rate=2), SEQUENCE, "Conv"),
    "strided sequence": (lambda: layers.Conv1D(3, 4, 2, "same"), SEQUENCE, "Conv"),
    "padded": (lambda: keras.Sequential([layers.ZeroPadding2D(((0, 1), (2, 1))), layers.Conv2D(3, 3)]), IMAGE, "Conv"),
    "nearest": (lambda: layers.UpSampling2D((2, 3)), IMAGE, "Resize"),
    "nearest of any size": (lambda: layers.UpSampling2D((3, 7)), (None, None, None, 8), "Resize"),
    "tiled": (lambda: lambda x: tf.tile(x, [1, 2, 1, 1]), IMAGE, None),
    "channels repeated": (lambda: lambda x: tf.repeat(x, 2, 3), IMAGE, None),
    "bilinear": (lambda: layers.UpSampling2D((2, 3), interpolation="bilinear"), IMAGE, "Resize"),
    "group norm": (lambda: layers.GroupNormalization(2), IMAGE, "Reshape InstanceNormalization Reshape Mul Add"),
    "norm across groups": (lambda: norm_over([1, 2, 3]), IMAGE, None),
    "transposed": (
        lambda: keras.Sequential([layers.Conv2DTranspose(3, 2, 2) for _ in "ab"]),
        IMAGE,
        "ConvTranspose " * 2,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_ops_and_their_values(name, rng):
    make, shape, expected = CASES[name]
    layer, x = make(), rng.normal(size=[size or 5 for size in shape]).astype("float32")
    layer(x)
    for weight in getattr(layer, "weights", []):
        weight.assign(rng.normal(size=weight.shape))
    function = tf.function(lambda x: layer(x)).get_concrete_function(tf.TensorSpec(shape))
    frozen = convert_variables_to_constants_v2(function)
    g = rg.load(frozen.graph.as_graph_def())
    saved = g.to_bytes("onnx", inputs={"x": g[frozen.inputs[0].name]}, outputs={"y": g[frozen.outputs[0].name]})
    assert_close(onnxruntime.InferenceSession(saved).run(None, {"x": x})[0], np.asarray(layer(x)), 1e-4)
    kinds = [node.op_type for node in onnx.load_from_string(saved).graph.node if node.op_type != "Transpose"]
    assert expected is None or kinds == expected.split()


@pytest.mark.parametrize(("alpha", "op"), [(0.25, "Maximum"), (2.0, "SelectV2")])
def test_a_leaky_relu_for_tensorflow_keeps_its_slope_at_zero(alpha, op):
    x = np.float32([-2, 0, 3, np.inf, np.nan])
    g = load(one_node("LeakyRelu", [x], alpha=alpha)[0])
    graph_def = tf.compat.v1.GraphDef.FromString(g.to_bytes("graphdef"))
    assert op in {node.op for node in graph_def.node}
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        given, y = tf.import_graph_def(graph_def, return_elements=["x0:0", "y0:0"])
        values, slopes = session.run([y, *tf.gradients(y, given)], {given: x})
    assert_close(values, np.where(x < 0, alpha * x, x))
    assert_close(slopes[:3], g.run(g.gradients("y0", "x0")[0], {"x0": x})[:3])
