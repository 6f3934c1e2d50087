"""Quantised graphs are written with integer weights and kernels, which TFLite's interpreter runs."""

import functools
import io
import types

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import torch
from captum import attr
from onnxruntime import quantization
from torch import nn

import regraft as rg
from support import tflite
from support.command import succeed
from support.models import load_onnx
from support.tf_cases import Draw

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
r = Draw(5)
IMAGES = r.floats([32, 3, 16, 16], 0, 1)
FEEDS = {"x": IMAGES}


def distance(actual, expected):
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(expected)


def kernels(content):
    """Each op, with the dtype of what it computes on."""
    names = {code: name.lower() for name, code in vars(tflite.schema.TensorType).items() if name.isupper()}
    main = tflite.unpack(content).subgraphs[0]
    dtypes = [names[main.tensors[op.inputs[-1 if op.inputs.size == 1 else 0]].type] for op in main.operators]
    return [f"{op}:{dtype}" for op, dtype in zip(tflite.ops_of(content), dtypes)]


def on_floats(content):
    return [kernel.split(":")[0] for kernel in kernels(content) if kernel.endswith("float32")]


def assert_runs_as(content, feeds, expected, bound):
    for resolver in (tflite.RESOLVERS.AUTO, tflite.RESOLVERS.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        (actual,) = tflite.interpret(content, feeds, experimental_op_resolver_type=resolver).values()
        assert actual.dtype == expected.dtype
        assert distance(actual, np.float64(expected)) < bound


def in_onnxruntime(model):
    """As the file spells it, with no integer kernels."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options).run(None, FEEDS)[0]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(nn.Conv2d(32, 32, 3, 1, 1, groups=32), nn.ReLU(), nn.Conv2d(32, 32, 1))
        self.sides = nn.ModuleList(nn.Sequential(nn.Conv2d(32, 48, size, 1, size // 2), nn.ReLU()) for size in (1, 3))
        self.top = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(96, 64, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
        self.relu = nn.ReLU()

    def forward(self, x):
        x = self.stem(x)
        x = self.relu(x + self.block(x))
        return self.head(self.top(torch.cat([side(x) for side in self.sides], 1)))


@functools.cache
def network():
    torch.manual_seed(0)
    net = Net().eval()
    for weight in net.parameters():
        if weight.ndim > 1:
            nn.init.kaiming_normal_(weight)
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(net, (torch.tensor(IMAGES),), file := io.BytesIO(), dynamo=False, **names)
    return net, file.getvalue()


def reader_of(batches):
    return types.SimpleNamespace(get_next=functools.partial(next, iter(batches), None))


@pytest.fixture(scope="module")
def qdq(tmp_path_factory):
    """By onnxruntime's quantiser, which drops each ReLU for a range that starts at zero."""
    folder = tmp_path_factory.mktemp("qdq")
    (folder / "float.onnx").write_bytes(network()[1])

    @functools.cache
    def quantized(weights="QInt8", per_channel=True):
        dtype, path = quantization.QuantType[weights], folder / f"{weights}{per_channel}.onnx"
        settings = {"per_channel": per_channel, "weight_type": dtype, "activation_type": dtype}
        quantization.quantize_static(folder / "float.onnx", path, reader_of([FEEDS]), **settings)
        return path

    return quantized


def test_int8_has_integer_kernels_from_end_to_end():
    net, source = network()
    small = rg.load(source).quantize("int8", FEEDS)
    content = small.to_bytes("tflite")
    assert " ".join(tflite.ops_of(content)) == (
        "QUANTIZE TRANSPOSE CONV_2D PAD MAX_POOL_2D DEPTHWISE_CONV_2D CONV_2D ADD CONV_2D CONV_2D CONCATENATION "
        "DEPTHWISE_CONV_2D CONV_2D MEAN RESHAPE FULLY_CONNECTED FULLY_CONNECTED DEQUANTIZE"
    )
    assert on_floats(content) == ["QUANTIZE"]
    assert len(content) < 0.33 * len(source)
    assert_runs_as(content, FEEDS, net(torch.tensor(IMAGES)).detach().numpy(), 1.5 * small.report.errors["y"])


class Gated(nn.Module):
    def __init__(self, conv, channels):
        super().__init__()
        self.filter, self.gate, self.out = (conv(channels, channels, 3, padding=1) for _ in range(3))

    def forward(self, x):
        return self.out(torch.tanh(3 * self.filter(x)) * nn.functional.silu(self.gate(x)))


def upsampling():
    layers = [
        nn.ConvTranspose2d(3, 16, 4, 2, 1),
        nn.BatchNorm2d(16),
        nn.LeakyReLU(),
        nn.ConvTranspose2d(16, 8, 4, 2, 1),
    ]
    nn.init.uniform_(layers[1].weight, 0.5, 2)
    return nn.Sequential(*layers, nn.Conv2d(8, 3, 1))


class Excited(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 4, 3)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 8, 1), nn.ReLU(), nn.Conv2d(8, 16, 1))

    def forward(self, x):
        x = self.first(x)
        return self.last(x * torch.sigmoid(self.gate(x)))


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: Gated(nn.Conv2d, 8), [4, 8, 9, 9]),
        (lambda: nn.Sequential(nn.Conv1d(3, 8, 3), nn.ReLU(), Gated(nn.Conv1d, 8)), [4, 3, 50]),
        (upsampling, [4, 3, 6, 6]),
        (Excited, [1, 3, 9, 9]),
    ],
    ids=["gates", "signals", "transposed", "one pixel"],
)
def test_other_layers_stay_on_integers(build, shape):
    torch.manual_seed(0)
    net, x = build().eval(), Draw(0).floats(shape, -2, 2)
    torch.onnx.export(net, (torch.tensor(x),), file := io.BytesIO(), input_names=["x"], dynamo=False)
    small, expected = rg.load(file.getvalue()).quantize("int8", {"x": x}), net(torch.tensor(x)).detach().numpy()
    from_tflite = rg.load(rg.load(file.getvalue()).to_bytes("tflite")).quantize("int8", {"x": x})
    for content in (small.to_bytes("tflite"), from_tflite.to_bytes("tflite")):
        assert [op for op in on_floats(content) if op not in ("RESHAPE", "TRANSPOSE")] == ["QUANTIZE"]
        assert tflite.ops_of(content).count("DEQUANTIZE") == 1
        assert_runs_as(content, {"x": x}, expected, 0.04)
    assert distance(onnxruntime.InferenceSession(small.to_bytes("onnx")).run(None, {"x": x})[0], expected) < 0.04


def test_a_signal_from_tensorflow_stays_on_integers():
    x, filters, bias = Draw(0).floats([4, 30, 8]), Draw(1).floats([2, 3, 8, 8]), Draw(2).floats([8])

    @tf.function(autograph=False)
    def call(x):
        return tf.nn.conv1d(tf.nn.relu(tf.nn.conv1d(x, filters[0], 2, "SAME") + bias), filters[1], 1, "VALID") + bias

    source = call.get_concrete_function(tf.TensorSpec([None, 30, 8], name="x")).graph.as_graph_def()
    content = rg.load(source.SerializeToString()).quantize("int8", {"x": x}).to_bytes("tflite")
    assert [op for op in tflite.ops_of(content) if op != "RESHAPE"] == ["QUANTIZE", "CONV_2D", "CONV_2D", "DEQUANTIZE"]
    assert_runs_as(content, {"x": x}, call(x).numpy(), 0.03)


def test_a_kept_layer_keeps_its_floats():
    graph = rg.load(network()[1])
    small = graph.quantize("int8", FEEDS, keep="*block*2*")
    content = small.to_bytes("tflite")
    assert on_floats(content).count("CONV_2D") == 1
    assert_runs_as(content, FEEDS, small.run("y", FEEDS), 0.02)


@pytest.mark.parametrize(("dtype", "size"), [("float16", 0.53), ("int8", 0.3), ("int4", 0.22)])
def test_weights_alone_are_stored_as_they_were_rounded(dtype, size):
    graph = rg.load(network()[1])
    small = graph.to_precision(dtype) if dtype == "float16" else graph.quantize(dtype)
    content = small.to_bytes("tflite")
    assert len(content) < size * len(network()[1])
    assert "CAST" not in tflite.ops_of(content)
    expected = in_onnxruntime(small.to_bytes("onnx"))
    assert_runs_as(content, FEEDS, expected, 3e-3 if dtype == "float16" else 1e-5)


@pytest.mark.parametrize(("weights", "per_channel"), [("QInt8", True), ("QInt8", False), ("QUInt8", False)])
def test_a_qdq_file(qdq, weights, per_channel, tmp_path):
    succeed("convert", qdq(weights, per_channel), tmp_path / "m.tflite")
    content = (tmp_path / "m.tflite").read_bytes()
    assert f"CONV_2D:{weights[1:].lower()}" in kernels(content)
    assert on_floats(content) == ["QUANTIZE"]
    assert_runs_as(content, FEEDS, in_onnxruntime(qdq(weights, per_channel)), 0.015)


@pytest.mark.parametrize("name", ["guided_backprop", "deep_lift"])
def test_a_relu_that_became_a_range_is_explained_as_a_relu(name, tmp_path):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.AvgPool2d(3), nn.Flatten()]
    net = nn.Sequential(*layers, nn.Linear(256, 3)).eval()
    torch.onnx.export(net, (torch.tensor(IMAGES),), tmp_path / "float.onnx", input_names=["x"], dynamo=False)
    # The ranges must hold the baseline too.
    examples = [FEEDS, {"x": IMAGES * 0}]
    quantization.quantize_static(tmp_path / "float.onnx", tmp_path / "qdq.onnx", reader_of(examples), per_channel=True)
    from_file = rg.load(tmp_path / "qdq.onnx")
    assert not from_file.select("Relu")
    method = attr.GuidedBackprop(net) if name == "guided_backprop" else attr.DeepLift(net)
    expected = method.attribute(torch.tensor(IMAGES), target=1).detach().numpy()
    own = rg.load(tmp_path / "float.onnx").quantize("int8", examples)
    for graph in (from_file, rg.load(from_file.to_bytes("tflite")), own):
        (logits,) = graph.outputs.values()
        actual = graph.run(getattr(rg.explain, name)(logits[:, 1], graph["x"]), FEEDS)
        # Rounding moves a few units across the kink.
        assert distance(actual, expected) < (0.1 if name == "guided_backprop" else 0.05)


def test_fake_quantisation_from_training(tmp_path):
    fake, x = tf.quantization.fake_quant_with_min_max_vars, r.floats([4, 8, 8, 3])
    module = tf.Module()
    module.filter, module.dense = tf.Variable(r.floats([3, 3, 3, 16], -0.3, 0.3)), tf.Variable(r.floats([576, 5]))

    @tf.function(input_signature=[tf.TensorSpec(x.shape, name="x")])
    def call(x):
        peaks = tf.reduce_max(abs(module.filter), [0, 1, 2])
        kernel = tf.quantization.fake_quant_with_min_max_vars_per_channel(module.filter, -peaks, peaks, 8, True)
        x = fake(tf.nn.relu(tf.nn.conv2d(fake(x, -2.0, 3.0), kernel, 1, "VALID") * 1.5 + 0.1), 0.0, 5.0)
        return {"y": fake(tf.reshape(x, [4, -1]) @ fake(module.dense, -2.0, 2.0, 8, True), -80.0, 80.0)}

    tf.saved_model.save(module, tmp_path, signatures=call)
    content = rg.load(tmp_path).to_bytes("tflite")
    assert tflite.ops_of(content) == ["QUANTIZE", "CONV_2D", "RESHAPE", "FULLY_CONNECTED", "DEQUANTIZE"]
    assert_runs_as(content, {"x": x}, call(x)["y"].numpy(), 0.01)


def test_a_product_whose_result_has_no_range_still_multiplies_integers():
    source = "g (float[n, 5, 64] x) => (float[n, 5, 256] y) { a = MatMul(x, w)  y = Tanh(a) }"
    w, feeds = r.floats([64, 256], -0.1, 0.1), {"x": r.floats([8, 5, 64])}
    content = load_onnx(source, w=w).quantize("int8", feeds).to_bytes("tflite")
    assert tflite.ops_of(content) == ["QUANTIZE", "DEQUANTIZE", "FULLY_CONNECTED", "TANH"]
    assert_runs_as(content, feeds, np.tanh(feeds["x"] @ w), 0.015)


def test_a_relu_between_two_ranges_is_a_change_of_range():
    source = """g (float[n, 8] x) => (float[n, 8] y) {
        a = QuantizeLinear(x, wide, middle)  b = DequantizeLinear(a, wide, middle)  c = Relu(b)
        d = QuantizeLinear(c, fine, low)  e = DequantizeLinear(d, fine, low)  y = MatMul(e, w) }"""
    grids = {"wide": np.float32(0.02), "fine": np.float32(0.01), "middle": np.uint8(128), "low": np.uint8(0)}
    w, feeds = r.floats([8, 8]), {"x": r.floats([16, 8])}
    content = load_onnx(source, w=w, **grids).to_bytes("tflite")
    assert tflite.ops_of(content) == ["QUANTIZE", "QUANTIZE", "DEQUANTIZE", "FULLY_CONNECTED"]
    assert_runs_as(content, feeds, np.maximum(np.rint(feeds["x"] * 50) / 50, 0) @ w, 1e-5)


def test_float16_ops_on_broadcasts_and_ids():
    graph, table = rg.Graph(), r.floats([40, 8]).astype("float16")
    rows = rg.ops.take(graph.constant(table), graph.input("ids", (3,), "int64"), 0)
    graph.outputs["y"] = rg.ops.cast(rg.ops.cumsum(rg.ops.broadcast_to(rows, (2, 3, 8)), 0), "float32")
    # As regraft hands them out.
    ids = graph.run(graph.constant([5, 0, 39]) + 0)
    assert_runs_as(graph.to_bytes("tflite"), {"ids": ids}, np.float32([table[ids], 2 * table[ids]]), 1e-3)


def test_dead_channels_keep_their_biases():
    w, b, feeds = r.floats([8, 4]), np.float32([5, -3, 1, 0]), {"x": r.floats([16, 8])}
    w[:, 0], w[:, 1] = 0, 1e-12
    graph = load_onnx("g (float[n, 8] x) => (float[n, 4] y) { y = Gemm(x, w, b) }", w=w, b=b)
    content = graph.quantize("int8", feeds).to_bytes("tflite")
    assert "FULLY_CONNECTED:int8" in kernels(content)
    assert_runs_as(content, feeds, feeds["x"] @ w + b, 0.02)


PIXELS = r.ints([96, 8, 8, 3], 0, 255).astype("float32")
PIXELS[0, 0, 0] = 0, 255, 0
CLASSES = np.arange(96) % 3
PIXELS[np.arange(96), :, :, CLASSES] //= 2


@functools.cache
def converted(ends, softmax=True):
    """Its scores have a small range."""
    w = [Draw(1).floats(shape, -0.3, 0.3) for shape in [(3, 3, 3, 16), (16,), (3, 3, 16, 1), (16,), (16, 7)]]

    def function(x):
        x = tf.nn.relu(tf.nn.conv2d(x * (1 / 127.5) - 1, w[0], 1, "SAME") + w[1])
        y = tf.nn.depthwise_conv2d(x, w[2], [1, 1, 1, 1], "SAME")
        x = y * tf.nn.relu6(y + 3) * (1 / 6) * tf.sigmoid(tf.reduce_mean(x, [1, 2], True)) + x + w[3]
        logits = tf.reduce_mean(tf.nn.avg_pool(x, 2, 2, "VALID"), [1, 2]) @ (w[4] / 20) + w[1][:7] / 20
        return {"y": tf.nn.softmax(logits) if softmax else logits}

    settings = {"optimizations": [tf.lite.Optimize.DEFAULT], "representative_dataset": lambda: [[PIXELS]]}
    settings |= {"inference_input_type": tf.as_dtype(ends), "inference_output_type": tf.as_dtype(ends)}
    return tflite.convert(function, {"x": tf.TensorSpec([None, 8, 8, 3])}, **settings)


def pixels_as(dtype):
    return {"x": (PIXELS - 128 * (dtype == "int8")).astype(dtype)}


@pytest.mark.parametrize("ends", ["float32", "uint8", "int8"])
def test_an_edited_file_keeps_its_kernels_and_its_interface(ends):
    graph, feeds = rg.load(converted(ends)), pixels_as(ends)
    for weight in graph.weights.values():
        graph.assign(weight, weight.value * r.floats(weight.shape, 0.99, 1.01))
    content = graph.to_bytes("tflite", outputs={"renamed": graph["y"]})
    assert sorted(kernels(content)) == sorted(kernels(converted(ends)))
    before, after = (tflite.interpreter(each) for each in (converted(ends), content))
    for details in (tf.lite.Interpreter.get_input_details, tf.lite.Interpreter.get_output_details):
        assert details(after)[0]["quantization"] == details(before)[0]["quantization"]
    assert_runs_as(content, feeds, tflite.interpret(converted(ends), feeds)["y"], 0.02)


@pytest.mark.parametrize(("ends", "softmax"), [("float32", True), ("uint8", True), ("int8", False)])
def test_a_new_head_is_free_of_the_old_range(ends, softmax, tmp_path):
    (tmp_path / "m.tflite").write_bytes(converted(ends, softmax))
    np.savez(tmp_path / "data.npz", **pixels_as(ends), labels=CLASSES)
    arguments = ["--loss", "cross-entropy", "--new-head", "--lr", "0.02", "--epochs", "40", "--optimizer", "adam"]
    succeed("train", tmp_path / "m.tflite", "--data", tmp_path / "data.npz", *arguments, "-o", tmp_path / "t.tflite")
    content = (tmp_path / "t.tflite").read_bytes()
    scores = tflite.interpret(content, pixels_as(ends))["y"]
    assert scores.dtype == (ends if softmax else "float32")
    probabilities = tf.nn.softmax(scores).numpy() if not softmax else scores / (256 if ends == "uint8" else 1)
    assert probabilities[np.arange(96), CLASSES].mean() > 0.9
    assert "CONV_2D:int8" in kernels(content)


def test_a_new_head_in_a_qdq_file(qdq):
    graph = rg.load(qdq())
    (weight, bias) = graph.replace_head(4).values()
    graph.assign(weight, weight.value * 0)
    graph.assign(bias, np.float32([1000, -1000, 0.001, 0]))
    np.testing.assert_array_equal(graph.run("y", FEEDS)[0], bias.value)


def test_a_loss_reads_an_integer_output_as_what_it_stands_for():
    graph, feeds = rg.load(converted("uint8")), pixels_as("uint8")
    probabilities = tflite.interpret(converted("uint8"), feeds)["y"] / 256
    loss = rg.losses.softmax_cross_entropy(CLASSES, graph["y"])
    assert graph.run(loss, feeds) == pytest.approx(-np.log(probabilities[np.arange(96), CLASSES]).mean(), 0.02)
    error = rg.losses.mean_squared_error(np.zeros((96, 7), "float32"), graph["y"])
    assert graph.run(error, feeds) == pytest.approx((probabilities**2).mean(), 0.02)


def many_ops(x, rounded=lambda y: y):
    w = [Draw(2).floats(shape, -0.5, 0.5) for shape in [(1, 1, 3, 4), (2, 2, 5, 4), (4,)]]
    x = rounded(tf.nn.conv2d(rounded(x), rounded(w[0]), 1, "SAME"))
    other, edges = rounded(x * rounded(w[2])), [[0, 0], [1, 0], [0, 2], [0, 0]]
    return {
        "transposed": tf.nn.conv2d_transpose(x, rounded(w[1]), [2, 16, 16, 5], 2),
        "difference": x - other,
        "sum": tf.reduce_sum(x, 2),
        "products": x @ tf.transpose(other, [0, 1, 3, 2]),
        "relu": tf.nn.relu(x),
        "relu6": tf.nn.relu6(other),
        "leaky": tf.nn.leaky_relu(x),
        "gelu": tf.nn.gelu(x),
        "slices": x[:, 1:, ::2],
        "rows": tf.gather(x, [3, 0], axis=1),
        "padded": tf.pad(x, edges, constant_values=0.25),
        "largest": tf.reduce_max(x, 1),
        "smallest": tf.reduce_min(x, 2),
        "prelu": tf.where(x > 0, x, x * rounded(w[2])),
        "nearest": tf.image.resize(x, [16, 16], "nearest"),
        "bilinear": tf.image.resize(x, [16, 16]),
        "pooled": tf.nn.avg_pool(x, 3, 1, "SAME"),
        "larger": tf.maximum(x, other),
        "smaller": tf.minimum(x, 0.1),
        "tanh": tf.tanh(x),
    }


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_every_kernel(dtype):
    """Filters with a zero point need the kernels of uint8."""
    feeds = {"x": r.floats([2, 8, 8, 3], -1, 1)}

    def rounded(y):
        if isinstance(y, np.ndarray):
            low, narrow = (-0.5, True) if dtype == "int8" else (-0.2, False)
            return tf.quantization.fake_quant_with_min_max_vars(y, low, 0.5, narrow_range=narrow)
        return tf.quantization.fake_quant_with_min_max_vars(y, -1.0, 127 / 128)

    def function(x):
        return {name: rounded(y) for name, y in many_ops(x, rounded).items()}

    concrete = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([2, 8, 8, 3], name="x"))
    graph = rg.load(concrete.graph.as_graph_def())
    outputs = {name: graph[y.name] for name, y in concrete.structured_outputs.items()}
    content = graph.to_bytes("tflite", outputs=outputs)
    for resolver in (tflite.RESOLVERS.AUTO, tflite.RESOLVERS.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        actual = tflite.interpret(content, feeds, experimental_op_resolver_type=resolver)
        for name, expected in function(tf.constant(feeds["x"])).items():
            assert np.abs(actual[name] - expected).mean() < 0.5 / 128, name
    assert set(on_floats(content)) == ({"QUANTIZE"} if dtype == "int8" else {"QUANTIZE", "BATCH_MATMUL"})
