"""float16, int8 and int4 copies of small models. onnxruntime and TensorFlow run the files."""

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from PIL import Image

import regraft as rg
from support import keras_models, tflite
from support.command import EXAMPLES, complaint, succeed
from support.models import load_onnx
from support.onnx_models import run_onnxruntime

BOUNDS = {"float16": 0.003, "int8": 0.04, "int4": 0.25}


def distance(actual, expected):
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(expected)


def normal(rng, *shape, scale=1):
    return rng.normal(0, scale, shape).astype("float32")


def shrink(graph, dtype, *arguments, **options):
    return (graph.to_precision if dtype == "float16" else graph.quantize)(dtype, *arguments, **options)


def as_onnx(graph):
    model = onnx.load_from_string(graph.to_bytes("onnx"))
    onnx.checker.check_model(model, full_check=True)
    return model


def in_onnxruntime(graph, feeds):
    return run_onnxruntime(as_onnx(graph), feeds)[0]


def optimized(graph, feeds, folder):
    """The ops that onnxruntime runs, and its result."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    # Its quickest kernels saturate on processors without VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    result = onnxruntime.InferenceSession(graph.to_bytes("onnx"), options).run(None, feeds)[0]
    return [node.op_type for node in onnx.load(folder / "optimized.onnx").graph.node], result


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """The paths of one network in each format, some images, and Keras's results for them."""
    folder, rng, layers = tmp_path_factory.mktemp("resnet"), np.random.default_rng(0), keras.layers
    keras.utils.set_random_seed(0)
    image = keras.Input((12, 12, 3), name="image")
    x = layers.MaxPool2D()(layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(32, 3)(image))))
    branch = layers.ReLU(6)(layers.DepthwiseConv2D(3, padding="same")(x))
    branch = layers.BatchNormalization()(layers.Conv2D(32, 3, padding="same", use_bias=False)(branch))
    model = keras.Model(image, layers.Dense(10)(layers.GlobalAvgPool2D()(layers.ReLU()(x + branch))))
    for weight in model.weights:
        if len(weight.shape) == 1:
            weight.assign(weight + rng.uniform(-0.3, 0.3, weight.shape))
    paths = {name: folder / name for name in ["m.keras", "saved", "m.tflite", "m.onnx"]}
    keras_models.save(model, paths["m.keras"])
    model.export(paths["saved"], verbose=False)
    paths["m.tflite"].write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(paths["saved"])).convert())
    rg.load(paths["m.keras"]).save(paths["m.onnx"])
    images = normal(rng, 40, 12, 12, 3)
    return paths, images, model(images).numpy()


@pytest.fixture
def mlp(rng):
    """The second layer's input is so far from zero that it varies by only a few levels."""
    weights = {"w1": normal(rng, 40, 64), "w2": normal(rng, 64, 64), "w3": normal(rng, 64, 6)}
    weights["w2"] -= weights["w2"].mean(0)
    weights["b1"] = np.full(64, 500, "float32")
    source = """g (float[batch, 40] x) => (float[batch, 6] y) {
        a = Gemm(x, w1, b1)  b = Relu(a)  c = MatMul(b, w2)  d = Relu(c)  y = MatMul(d, w3) }"""
    return load_onnx(source, **weights), {"x": normal(rng, 32, 40)}


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("file", ["m.keras", "saved", "m.tflite", "m.onnx"])
def test_every_format_gets_smaller_and_the_report_is_true(resnet, file, dtype, tmp_path):
    paths, images, expected = resnet
    graph = rg.load(paths[file])
    before, feeds = str(graph), dict.fromkeys(graph.inputs, images)
    smaller = shrink(graph, dtype, feeds)
    assert str(graph) == before
    assert (list(smaller.inputs), list(smaller.outputs)) == (list(graph.inputs), list(graph.outputs))
    ((output, error),) = smaller.report.errors.items()
    assert error == pytest.approx(distance(smaller.run(output, feeds), expected), rel=0.05)
    assert sum(smaller.report.layers.values()) == pytest.approx(1)

    ops, result = optimized(smaller, feeds, tmp_path)
    assert result.dtype == np.float32
    assert distance(result, expected) < BOUNDS[dtype]
    stored = sum(len(each.raw_data) for each in as_onnx(smaller).graph.initializer)
    assert stored < {"float16": 0.55, "int8": 0.36, "int4": 0.23}[dtype] * smaller.report.bytes_before
    if dtype == "int8":
        assert (ops.count("QLinearConv"), ops.count("QLinearAdd"), ops.count("QGemm")) == (3, 1, 1)


@pytest.mark.parametrize("dtype", BOUNDS)
def test_other_targets(resnet, dtype, tmp_path):
    paths, images, expected = resnet
    smaller = shrink(rg.load(paths["m.onnx"]), dtype, {"image": images})
    rg.convert(smaller, tmp_path / "small.onnx", rtol=BOUNDS[dtype])
    rg.convert(smaller, tmp_path / "saved", rtol=BOUNDS[dtype])
    (result,) = tf.saved_model.load(tmp_path / "saved").signatures["serving_default"](image=images).values()
    assert distance(result, expected) < BOUNDS[dtype]
    rg.convert(smaller, tmp_path / "small.tflite", rtol=BOUNDS[dtype])
    (result,) = tflite.interpret((tmp_path / "small.tflite").read_bytes(), {"image": images}).values()
    assert distance(result, expected) < BOUNDS[dtype]
    from_keras = shrink(rg.load(paths["m.keras"]), dtype, {"image": images}).to_bytes("tflite")
    assert "RELU6" not in tflite.ops_of(from_keras)
    smaller.set_batch_size(2)
    assert b"stablehlo.convolution" in smaller.to_bytes("stablehlo")


def test_weights_are_rounded_as_numpy_rounds_them(rng):
    w, x = normal(rng, 70, 6), np.eye(70, dtype="float32")
    graph = load_onnx("g (float[n, 70] x) => (float[n, 6] y) { y = MatMul(x, w) }", w=w)
    scale = abs(w).max(0) / 127
    np.testing.assert_allclose(in_onnxruntime(graph.quantize("int8"), {"x": x}), np.rint(w / scale) * scale, atol=1e-6)
    assert np.array_equal(graph.to_precision("float16").run("y", {"x": x}), w.astype("float16"))

    smaller = graph.quantize("int4")
    (levels,) = [each for each in as_onnx(smaller).graph.initializer if each.dims == [70, 6]]
    assert len(levels.raw_data) == w.size / 2
    rounded = in_onnxruntime(smaller, {"x": x})
    np.testing.assert_allclose(smaller.run("y", {"x": x}), rounded, atol=1e-6)
    for ours, block in zip(np.split(rounded, [32, 64]), np.split(w, [32, 64])):
        scale = abs(block).max(0) / 7
        assert distance(ours, block) <= distance(np.rint(block / scale) * scale, block)


def test_the_report_names_the_worst_layer_and_it_can_be_kept(mlp):
    graph, feeds = mlp
    expected = in_onnxruntime(graph, feeds)
    report = graph.quantize("int8", feeds).report
    assert next(iter(report.layers)) == "c_node"
    assert report.layers["c_node"] > 0.9
    assert report.errors["y"] > 0.2
    assert "% from 'c_node'" in str(report)
    for options in [{"keep": "c_node"}, {"keep": ["c_*"]}, {"max_error": 0.05}]:
        smaller = graph.quantize("int8", feeds, **options)
        assert smaller.report.kept == ["c_node"]
        assert distance(in_onnxruntime(smaller, feeds), expected) < 0.05
    assert graph.quantize("int8", feeds, max_error=1e-5).report.kept == ["a_node", "c_node", "y_node"]


def test_gradients_pass_straight_through(mlp):
    graph, feeds = mlp
    smaller = graph.quantize("int8", feeds, keep="c_node")
    exact, rounded = (g.run(g.gradients(g["y"], g["x"]), feeds) for g in [graph, smaller])
    assert distance(rounded, exact) < 0.2


def test_each_kind_of_calibration_data(mlp, tmp_path):
    graph, feeds = mlp
    np.savez(tmp_path / "x.npz", **feeds)
    kinds = [
        [{"x": feeds["x"][:5]}, {graph["x"]: feeds["x"][5:]}],
        rg.data.load(tmp_path / "x.npz"),
        rg.train.Dataset(["x"], 32, lambda examples: [feeds["x"][examples]]),
    ]
    expected = graph.quantize("int8", feeds).report.errors
    for calibration in kinds:
        assert graph.quantize("int8", calibration).report.errors == pytest.approx(expected, rel=0.01)
    graph.set_batch_size(5)
    assert graph.quantize("int8", feeds).report.errors == pytest.approx(expected, rel=0.2)


def test_outlying_features_are_smoothed(rng):
    w, x = normal(rng, 64, 8), normal(rng, 64, 64)
    w[0], x[:, 0] = w[0] / 300, x[:, 0] * 300
    graph = load_onnx("g (float[n, 64] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=w)
    assert distance(in_onnxruntime(graph.quantize("int8", {"x": x}), {"x": x}), x @ w) < 0.02


def test_a_bias_beside_tiny_weights_does_not_overflow(rng):
    w, x = normal(rng, 8, 4), normal(rng, 16, 8)
    w[:, 0], w[:, 1] = 0, 1e-12
    graph = load_onnx("g (float[n, 8] x) => (float[n, 4] y) { y = Gemm(x, w, b) }", w=w, b=np.float32([5, -3, 1, 0]))
    np.testing.assert_allclose(in_onnxruntime(graph.quantize("int8", {"x": x}), {"x": x})[:, :2], [[5, -3]] * 16, 1e-4)


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_a_tied_embedding_is_stored_once(rng, dtype):
    source = """g (int64[n, t] ids) => (float[n, t, 100] y) {
        x = Gather(table, ids)  head = Transpose(table)  y = MatMul(x, head) }"""
    graph, feeds = load_onnx(source, table=normal(rng, 100, 64)), {"ids": rng.integers(-100, 100, (4, 9))}
    smaller = graph.quantize(dtype, feeds)
    assert len(smaller.to_bytes("onnx")) < 100 * 64 * 1.4
    assert distance(in_onnxruntime(smaller, feeds), in_onnxruntime(graph, feeds)) < 0.03


@pytest.mark.parametrize("dtype", BOUNDS)
def test_recurrent_weights(rng, dtype, tmp_path):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((None, 32), name="x"), keras.layers.LSTM(32), keras.layers.Dense(4)])
    graph, x = keras_models.load(model, tmp_path / "m.keras"), normal(rng, 8, 5, 32)
    smaller = shrink(graph, dtype, {"x": x})
    assert distance(in_onnxruntime(smaller, {"x": x}), model(x).numpy()) < BOUNDS[dtype]
    assert len(smaller.to_bytes("onnx")) < 0.6 * len(graph.to_bytes("onnx"))


OVERFLOWS = {
    "large values": "big = Mul(a, thousand)  bigger = Mul(big, thousand)  y = Div(bigger, thousand)",
    "squares": "s = Mul(a, a)  m = ReduceMean(s)  n = Add(m, tiny)  r = Sqrt(n)  y = Div(a, r)",
    "mask": "hidden = Mul(mask, lowest)  masked = Add(a, hidden)  y = Softmax(masked)",
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_what_would_overflow_stays_float32(rng, name):
    """Only the large values show in the calibration data."""
    source = f"g (float[n, 8] x, float[n, 8] mask) => (float[n, 8] y) {{ a = MatMul(x, w)  {OVERFLOWS[name]} }}"
    numbers = {"thousand": 1000, "tiny": 1e-12, "lowest": -3e38}
    graph = load_onnx(source, w=normal(rng, 8, 8), **{key: np.float32(value) for key, value in numbers.items()})
    feeds = {"x": normal(rng, 4, 8), "mask": np.zeros((4, 8), "float32")}
    smaller = graph.to_precision("float16", feeds)
    assert smaller.weights["w"].dtype == np.float16
    feeds["mask"][0] = 1
    for factor in [0, 1, 300 if name == "squares" else 1]:
        scaled = feeds | {"x": feeds["x"] * factor}
        np.testing.assert_allclose(smaller.run("y", scaled), in_onnxruntime(graph, scaled), rtol=0.02, atol=0.01)


@pytest.mark.parametrize("options", [{}, {"narrow_range": True}, {"num_bits": 4}], ids=str)
def test_fake_quantisation_is_written_as_qdq(rng, options, tmp_path):
    module, x, fake = tf.Module(), normal(rng, 2, 6, 6, 3), tf.quantization.fake_quant_with_min_max_vars
    module.w, module.high = tf.Variable(normal(rng, 3, 3, 3, 4)), tf.Variable([1.0, 2, 3, 0])

    @tf.function(input_signature=[tf.TensorSpec(x.shape, name="x")])
    def call(x):
        w = tf.quantization.fake_quant_with_min_max_vars_per_channel(module.w, -module.high, module.high, **options)
        return {"y": tf.nn.conv2d(fake(x, -2.0, 3.0, **options), w, 1, "SAME")}

    tf.saved_model.save(module, tmp_path / "m", signatures=call)
    model = as_onnx(rg.load(tmp_path / "m"))
    assert [node.op_type for node in model.graph.node].count("DequantizeLinear") == 2
    np.testing.assert_allclose(run_onnxruntime(model, {"x": x})[0], call(x)["y"], atol=1e-4)


def test_refusals(mlp):
    graph, feeds = mlp
    for call, message in [
        (lambda: graph.quantize("int3"), "takes 'int8' or 'int4'"),
        (lambda: graph.to_precision("int8"), "takes 'float16'"),
        (lambda: graph.quantize("int8", keep="fourth"), "cannot keep 'fourth'"),
        (lambda: graph.quantize("int8", max_error=0.1), "needs calibration data"),
        (lambda: graph.quantize("int8", {"x": feeds["x"][:0]}), "there are 0"),
        (lambda: graph.quantize("int8", {"x": feeds["x"] * np.nan}), "NaN or an infinity"),
        (lambda: graph.quantize("int8", {"x": feeds["x"][:, :3]}), "'x'"),
        (lambda: graph.quantize("int8", {"b": feeds["x"]}), "the model's inputs are 'x'"),
        (lambda: graph.quantize("int8", feeds["x"]), "a dict of arrays"),
        (lambda: graph.quantize("int8").quantize("int8"), "no float32 layers"),
        (lambda: graph.quantize("int4").to_bytes("onnx", opset=18), "lowest opset .* is 21"),
    ]:
        with pytest.raises(rg.Error, match=message):
            call()


def test_the_command_calibrates_on_a_folder_of_pictures(rng, tmp_path):
    (tmp_path / "photos").mkdir()
    for i in range(3):
        Image.open(EXAMPLES / "star.png").rotate(20 * i).save(tmp_path / "photos" / f"{i}.png")
    arguments = ["convert", EXAMPLES / "shapes.onnx", tmp_path / "small.onnx"]
    printed = succeed(*arguments, "--precision", "int8", "--calibration", tmp_path / "photos").stdout
    assert "error of 'logits'" in printed
    assert "generated" not in printed
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(tmp_path / "small.onnx").graph.node}
    assert "on generated inputs" in succeed(*arguments, "--precision", "float16").stdout
    assert "--precision" in complaint(*arguments, "--calibration", tmp_path / "photos", status=2)


@pytest.mark.parametrize("saved_as", ["onnx", "tflite"])
def test_float16_leaves_quantised_layers_as_they_are(saved_as, rng):
    feeds = {"image": normal(rng, 4, 3, 64, 64)}
    small = rg.load(rg.load(EXAMPLES / "shapes.onnx").quantize("int8", feeds).to_bytes(saved_as))
    expected = small.run("logits", feeds)
    small.outputs["more"] = rg.ops.tanh(rg.ops.softmax(small["logits"]) @ normal(rng, 5, 5))
    halved = small.to_precision("float16", feeds)
    np.testing.assert_allclose(halved.run("logits", feeds), expected, atol=1e-3 * abs(expected).max())
    assert 0 < halved.report.errors["more"] < BOUNDS["float16"]
