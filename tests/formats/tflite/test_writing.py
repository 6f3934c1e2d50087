"""Graphs from elsewhere are written as TFLite, and run by its interpreter.

For the core ops, the other side of each comparison is regraft's own kernel, which shares no code with either.
"""

import io
import warnings
import zipfile

import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn

import regraft as rg
from regraft import ops
from support import tflite, tflite_cases
from support.command import succeed
from support.compare import assert_close, declare
from support.core_cases import CASES, build, dropout_in_a_loop, half_invalid, normal

REFUSED = {"integer power": "power of int64", "bits": "bitwise and", "shifts": "shift of int64", "casts": "float64"}


def assert_written_gives(graph, feeds, tensors, tolerance=2e-4):
    expected = {f"y{i}": value for i, value in enumerate(graph.run(tensors, feeds))}
    # The interpreter's Python interface cannot hand over an empty result.
    outputs = {key: y if expected[key].size else ops.prod(ops.shape_of(y)) for key, y in zip(expected, tensors)}
    results = tflite.interpret(graph.to_bytes("tflite", outputs=outputs), {k: np.asarray(x) for k, x in feeds.items()})
    for key, value in expected.items():
        assert_close(results[key], value if value.size else np.int64(0), tolerance)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_core_ops_forwards_and_backwards(name, dynamic):
    graph, feeds, outputs, gradients = build(name, dynamic)
    if refusal := "float64" if (name, dynamic) == ("integer product", True) else REFUSED.get(name):
        with pytest.raises(rg.UnsupportedError, match=f"node '.*{refusal}.* cannot be written for TFLite"):
            assert_written_gives(graph, feeds, outputs + gradients)
    else:
        assert_written_gives(graph, feeds, outputs + gradients)


def assert_function_is_written(function, *arrays, dynamic=False, tolerance=2e-4):
    graph = rg.Graph()
    feeds = declare(graph, arrays, dynamic)
    assert_written_gives(graph, {x.name: array for x, array in feeds.items()}, function(*feeds), tolerance)


@pytest.mark.parametrize("dynamic", [False, True])
def test_more_axes_than_the_kernels_take(dynamic):
    def function(a, b):
        moved = ops.pad(a.transpose(3, 6, 0, 5, 1, 4, 2), [(0, 1), (1, 0), (0, 0), (0, 0), (2, 0), (0, 0), (0, 1)])[
            :, ::2
        ]
        compared = ops.where(a < b, a + b, ops.maximum(a, b) ** 2)
        reduced = [ops.mean(a, (1, 5)), ops.max(a, 6), ops.argmax(a, 2), ops.cumsum(a, 3), ops.softmax(a, 1)]
        return [moved, compared, a @ ops.swapaxes(b, -1, -2), ops.concatenate([a, ops.tanh(a)], 4), *reduced]

    assert_function_is_written(function, normal(2, 3, 2, 2, 3, 2, 2), normal(3, 1, 2, 1, 2, 2), dynamic=dynamic)


def test_integers_beyond_what_the_kernels_take():
    a, b = np.int64([2**62 + 12345, -(2**61) - 7, 2**40, -7]), np.int64([3, 1000003, -(2**33), 2])
    assert_function_is_written(lambda a, b: [a // b, a % b, ops.argmax(a, 0), ops.left_shift(a, b), a & 15], a, b)
    assert_function_is_written(
        lambda a, b: [a**b, a >> b, a ^ b, ~a], np.int32([-9, 1, -1, 70]), np.int32([3, 40, -3, 2])
    )


def test_the_formulas_for_functions_are_as_good_as_float32():
    x = np.float32(np.geomspace(1e-6, 0.99, 200) * [[1], [-1]])
    functions = [ops.erf, ops.expm1, ops.log1p, ops.sinh, ops.arcsinh, ops.arctanh, ops.arcsin, ops.tan]
    graph = rg.Graph()
    (fed,) = declare(graph, [x])
    content = graph.to_bytes("tflite", outputs={f"y{i}": function(fed) for i, function in enumerate(functions)})
    results = tflite.interpret(content, {"x0": x})
    for i, oracle in enumerate(["erf", "expm1", "log1p", "sinh", "asinh", "atanh", "asin", "tan"]):
        np.testing.assert_allclose(
            results[f"y{i}"], getattr(torch, oracle)(torch.tensor(x).double()), 5e-6, 0, err_msg=oracle
        )


def test_outputs_that_are_inputs_constants_or_repeated():
    assert_function_is_written(lambda x: [x, x, x + 1, x + 1, x.graph.constant([1, 2])], normal(2, 3), dynamic=True)


def test_an_invalid_branch_fails_only_when_it_is_taken():
    content, x = half_invalid().to_bytes("tflite"), normal(6)
    assert_close(tflite.interpret(content, {"x": x, "c": np.array(True)})["y"], x.reshape(2, 3))
    with pytest.raises(RuntimeError, match="out of bounds"):
        tflite.interpret(content, {"x": x, "c": np.array(False)})


def test_random_numbers_are_refused():
    with pytest.raises(rg.UnsupportedError, match=r"Dropout.*random numbers"):
        dropout_in_a_loop().to_bytes("tflite")


def exported(module, x, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            (x,),
            file := io.BytesIO(),
            input_names=["x"],
            output_names=["y"],
            dynamo=False,
            opset_version=17,
            **options,
        )
    return file.getvalue()


def test_a_cnn_has_only_the_ops_that_it_needs(tmp_path):
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 8, 3, 1, 1, groups=8),
        nn.ReLU6(),
        nn.Conv2d(8, 4, 1),
        nn.Hardswish(),
        nn.ConvTranspose2d(4, 4, 2, 2),
        nn.PReLU(4),
        nn.Upsample(scale_factor=2),
        nn.GELU(),
        nn.LeakyReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 5),
    )
    net(x := torch.randn(3, 3, 16, 16) * 2 + 1)
    source = tmp_path / "net.onnx"
    source.write_bytes(exported(net.eval(), x, dynamic_axes={"x": {0: "batch"}}, do_constant_folding=False))
    succeed("convert", source, tmp_path / "net.tflite", "--channels-last", "x")
    first, last = rg.load(source).to_bytes("tflite"), (tmp_path / "net.tflite").read_bytes()
    assert_close(tflite.interpret(first, {"x": x.numpy()})["y"], net(x).detach().numpy())
    assert_close(tflite.interpret(last, {"x": x.permute(0, 2, 3, 1).numpy()})["y"], net(x).detach().numpy())
    assert sorted(tflite.ops_of(first)) == sorted(["TRANSPOSE", *tflite.ops_of(last)])
    # These make the shape that a transposed convolution takes.
    layers = [op for op in tflite.ops_of(last) if op not in ("SHAPE", "GATHER", "RESHAPE", "CONCATENATION", "CAST")]
    assert " ".join(layers) == (
        "PAD CONV_2D PAD MAX_POOL_2D DEPTHWISE_CONV_2D CONV_2D HARD_SWISH TRANSPOSE_CONV PRELU RESIZE_NEAREST_NEIGHBOR "
        "GELU LEAKY_RELU MEAN FULLY_CONNECTED"
    )


def test_a_hard_swish_is_found_as_keras_spells_it():
    graph = rg.Graph()
    x = graph.input("x", (2, 3))
    assert tflite.ops_of(graph.to_bytes("tflite", outputs={"y": x * (ops.clip(x + 3, 0, 6) * (1 / 6))})) == [
        "HARD_SWISH"
    ]


def test_channels_move_only_where_they_are_asked_to():
    graph = rg.Graph()
    graph.outputs["y"] = graph.input("x", (1, 2, 3, 4)) * graph.input("gain", (2, 1, 1))
    moved = rg.with_channels_last(graph, "x", "y")
    assert [tensor.shape for tensor in (*moved.inputs.values(), moved["y"])] == [(1, 3, 4, 2), (2, 1, 1), (1, 3, 4, 2)]
    with pytest.raises(rg.NotFoundError, match="'z' is neither"):
        rg.with_channels_last(graph, "z")


def test_the_converters_own_ops_survive_being_written_again():
    graph = rg.load(tflite_cases.model())
    keys = [key for key in graph.outputs if not key.startswith(("integers", "buckets"))]
    results = tflite.interpret(graph.to_bytes("tflite", outputs={key: graph[key] for key in keys}), tflite_cases.FEEDS)
    for key in keys:
        assert_close(results[key], tflite_cases.expected()[key], 2e-4)


def test_an_edited_model_keeps_its_labels_until_its_outputs_change():
    x = normal(1, 4)
    file = io.BytesIO(tflite.convert(lambda x: {"y": tf.nn.softmax(x @ normal(4, 3))}, {"x": x}))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "a\nb\nc\n")
    graph = rg.load(file.getvalue())
    graph.set_batch_size(None)
    assert zipfile.ZipFile(io.BytesIO(graph.to_bytes("tflite"))).read("labels.txt") == b"a\nb\nc\n"
    graph.replace_head(7)
    content = graph.to_bytes("tflite")
    assert not zipfile.is_zipfile(io.BytesIO(content))
    assert_close(tflite.interpret(content, {"x": x})["y"], graph.run("y", {"x": x}))


class Layers(nn.Module):
    """Those that TensorFlow has ops for which its converter refuses."""

    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(
            nn.MaxPool2d(3, 2, 1), nn.ConvTranspose2d(2, 2, 3, 2, 1, output_padding=1), nn.GELU()
        )
        self.lstm = nn.LSTM(8, 4, bidirectional=True)

    def forward(self, x):
        return self.lstm(self.image(x)[0])[0]


def test_a_saved_model_passes_tensorflows_converter(tmp_path):
    net, x = Layers(), torch.randn(1, 2, 8, 8)
    rg.load(exported(net, x)).save(tmp_path / "saved", "savedmodel")
    content = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "saved")).convert()
    assert_close(tflite.interpret(content, {"x": x.numpy()})["y"], net(x).detach().numpy())


def test_a_constant_that_a_checkpoint_restores_is_written(tmp_path):
    source = rg.Graph()
    source.outputs["y"] = source.input("x", (1, 3)) * source.constant(np.float32(2))
    data, feeds = source.to_bytes("tflite"), {"x": np.ones((1, 3), "f4")}
    trained, restored = rg.load(data), rg.load(data)
    (factor,) = [node.outputs[0] for node in trained.nodes if not node.inputs and node.outputs[0].shape == ()]
    trained.run(rg.optim.SGD(0.25).minimize(ops.sum(trained["y"]), weights=[factor]), feeds)
    rg.train.save_checkpoint(trained, tmp_path / "checkpoint")
    rg.train.load_checkpoint(restored, tmp_path / "checkpoint")
    assert rg.load(restored.to_bytes("tflite")).run("y", feeds).tolist() == [[1.25] * 3]
