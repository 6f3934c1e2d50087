"""Guided backpropagation has one rule for a ReLU6, however a file spells it. The oracle is PyTorch with hooks."""

import io
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from onnxruntime import quantization
from torch import nn

import regraft as rg
from support import tflite

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
POINTS = np.random.default_rng(0).normal(0, 3, (64, 8)).astype("float32")
relu6 = nn.functional.relu6


class Net(nn.Module):
    """The activation under test is a gate, as a hard sigmoid is in MobileNetV3."""

    def __init__(self, activation):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.relu6, self.activation = nn.Linear(8, 32), nn.ReLU6(), activation
        self.second, self.head = nn.Linear(32, 32), nn.Linear(32, 1)

    def forward(self, x):
        x = self.relu6(self.first(x))
        return self.head(x * self.activation(self.second(x)))


def with_hooks(net):
    """Each `nn.ReLU6` is gated, and no plain function."""
    modules = [module for module in net.modules() if isinstance(module, nn.ReLU6)]
    hooks = [module.register_full_backward_hook(lambda _, grads, __: (grads[0].relu(),)) for module in modules]
    x = torch.tensor(POINTS, requires_grad=True)
    net(x).sum().backward()
    for hook in hooks:
        hook.remove()
    return x.grad.numpy()


def as_onnx(net):
    torch.onnx.export(net, (torch.tensor(POINTS),), file := io.BytesIO(), input_names=["x"], dynamo=False)
    return file.getvalue()


def weights_of(net):
    return [weight.detach().numpy().T for weight in net.parameters()]


def errors_of(graph, expected):
    (x,), (y,) = graph.inputs.values(), graph.outputs.values()
    actual = graph.run(rg.explain.guided_backprop(y[:, 0], x), {x: POINTS})
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1).mean()


def assert_exact(graph, expected):
    assert errors_of(graph, expected).max() < 1e-5


def assert_rounded(graph, expected):
    """In a few rows, rounding moves a unit across a kink."""
    assert np.quantile(errors_of(graph, expected), 0.75) < 0.05


SPELLINGS = {
    "relu6": (nn.ReLU6(), tf.nn.relu6),
    "clip": (nn.ReLU6(), lambda x: tf.clip_by_value(x, 0.0, 6.0)),
    "bounds": (nn.ReLU6(), lambda x: tf.minimum(6.0, tf.maximum(0.0, x))),
    "hard sigmoid": (lambda x: relu6(x + 3) / 6, lambda x: tf.nn.relu6(x + 3) * (1 / 6)),
    "hard swish": (lambda x: x * relu6(x + 3) / 6, lambda x: x * tf.nn.relu6(x + 3) / 6),
}


@pytest.mark.parametrize("name", ["relu6", "hard sigmoid", "hard swish"])
def test_onnx_and_its_int8_copies(name, tmp_path):
    net, feeds = Net(SPELLINGS[name][0]), {"x": POINTS}
    expected = with_hooks(net)
    (path := tmp_path / "float.onnx").write_bytes(as_onnx(net))
    assert_exact(rg.load(path), expected)
    batches = iter([feeds])
    reader = types.SimpleNamespace(get_next=lambda: next(batches, None))
    quantization.quantize_static(path, tmp_path / "qdq.onnx", reader)
    own = rg.load(path).quantize("int8", feeds)
    for graph in (rg.load(tmp_path / "qdq.onnx"), rg.load(own.to_bytes("onnx")), rg.load(own.to_bytes("tflite")), own):
        assert_rounded(graph, expected)


@pytest.mark.parametrize("name", SPELLINGS)
def test_tensorflow_tflite_and_its_int8_copy(name):
    net = Net(SPELLINGS[name][0])
    weights, expected = weights_of(net), with_hooks(net)

    def call(x):
        x = tf.nn.relu6(x @ weights[0] + weights[1])
        return (x * SPELLINGS[name][1](x @ weights[2] + weights[3])) @ weights[4] + weights[5]

    traced = tf.function(call, autograph=False).get_concrete_function(tf.TensorSpec(POINTS.shape, name="x"))
    assert_exact(rg.load(traced.graph.as_graph_def().SerializeToString()), expected)
    assert_exact(rg.load(tflite.convert(call, {"x": POINTS})), expected)
    int8 = {"optimizations": [tf.lite.Optimize.DEFAULT], "representative_dataset": lambda: [[POINTS]]}
    assert_rounded(rg.load(tflite.convert(call, {"x": POINTS}, **int8)), expected)


@pytest.mark.parametrize(
    ("name", "module"), [("relu6", nn.ReLU6()), ("hard_sigmoid", nn.Hardsigmoid()), ("hard_silu", nn.Hardswish())]
)
def test_keras(name, module, tmp_path):
    net, dense = Net(module), keras.layers.Dense
    x = keras.Input((8,))
    hidden = keras.layers.ReLU(6)(dense(32)(x))
    model = keras.Model(x, dense(1)(hidden * dense(32, name)(hidden)))
    model.set_weights(weights_of(net))
    model.save(tmp_path / "model.keras")
    assert_exact(rg.load(tmp_path / "model.keras"), with_hooks(net))
