"""`rg.convert`. The command's tests cover its checks at length."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.helper import make_node

import regraft as rg
from support import tf_models
from support.command import save_model
from support.tf_models import v1


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """Opset 11 has no LayerNormalization, and its parts round otherwise."""
    monkeypatch.chdir(tmp_path)
    nodes = [make_node("Neg", ["x"], ["before"]), make_node("LayerNormalization", ["before", "w"], ["y"])]
    save_model(nodes, {"x": ["n", 50]}, ["y"], {"w": np.arange(50, dtype="f4")})


@pytest.mark.parametrize("read", [str, rg.load, onnx.load])
def test_the_comparison_is_of_what_the_file_computes(read, tmp_path):
    result = rg.convert(read("model.onnx"), tmp_path / "old.onnx", opset=11)
    assert not result and "no difference" in str(result)
    feeds = {tensor.name: array for tensor, array in result.feeds.items()}
    (expected,) = onnxruntime.InferenceSession("old.onnx").run(None, feeds)
    np.testing.assert_allclose(result.outputs[0].other_value, expected, atol=1e-4)


def test_options_for_loading_and_feeds():
    x = np.ones((3, 50), "f4")
    result = rg.convert("model.onnx", "folder", input_shapes={"x": (3, 50)}, feeds={"x": x}, outputs="before")
    np.testing.assert_array_equal(result.outputs[0].other_value, -x)
    assert os.path.exists("folder/saved_model.pb")
    with pytest.raises(TypeError, match="opsett"):
        rg.convert(rg.load("model.onnx"), "out.onnx", opsett=11)


def test_a_failed_check_leaves_no_file_and_the_graph_as_it_was():
    g = rg.load("model.onnx")
    with pytest.raises(rg.InvalidError, match="old.onnx was not written: it differs"):
        rg.convert(g, "old.onnx", opset=11, rtol=0, atol=0, outputs={"a": "before", "b": g["y"]})
    with pytest.raises(rg.InvalidError, match="another graph"):
        rg.convert(g, "old.onnx", outputs=rg.load("model.onnx")["y"])
    assert os.listdir() == ["model.onnx"] and list(g.outputs) == ["y"]
    assert rg.convert(g, "old.onnx", opset=11, rtol=0, atol=0, verify=False) is None
    onnx.checker.check_model("old.onnx")


def test_asking_ahead_whether_a_save_will_work():
    g = rg.load("model.onnx")
    rg.check_save(g, "out.onnx")
    with pytest.raises(OSError, match="absent"):
        rg.check_save(g, "absent/out.onnx")
    assert os.listdir() == ["model.onnx"]


def test_generated_feeds():
    g = rg.load("model.onnx")
    x = rg.generate_feeds(g)[g["x"]]
    assert x.dtype == np.float32 and x.shape[0] > 1 and x.shape[1] == 50 and x.min() < 0 < x.max()


def test_complex_inputs_and_outputs_are_pairs_in_onnx():
    g = rg.Graph()
    z = g.input("z", ("n", 3), "complex64")
    g.outputs["y"] = z * z
    result = rg.convert(g, "square.onnx")
    np.testing.assert_allclose(result.outputs[0].other_value, result.feeds[z] ** 2, rtol=1e-5)
    other = rg.Graph()
    other.outputs["y"] = rg.ops.conj(other.input("z", ("n", 3), "complex64") ** 2)
    assert rg.diff(other, rg.load("square.onnx"))


def test_an_input_that_nothing_reads_does_not_hinder_the_check(tmp_path):
    graph = rg.Graph()
    graph.input("label", ("batch",), "int64")
    graph.outputs["y"] = graph.input("x", ("batch", 8)) * 2
    assert [output.error for output in rg.convert(graph, tmp_path / "saved").outputs] == [0]


def test_a_few_random_bits_are_not_taken_for_a_fault(tmp_path):
    rg.set_seed(0)
    graph = rg.Graph()
    graph.outputs["y"] = rg.ops.dropout(graph.input("x", (2,)), 0.5, training=True)
    assert any([rg.convert(graph, tmp_path / "m.onnx").outputs[0].is_random for _ in range(20)])  # noqa: C419


def parsed(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    return model


@pytest.mark.parametrize("target", ["out.onnx", "folder"])
@pytest.mark.parametrize("longest", [2.2, 1e4])
def test_an_output_of_random_length(target, longest):
    model = parsed(f"""f (float[1] x) => (float[?] y, float[1] z) <float zero = {{0}}, float one = {{1}}> {{
        noise = RandomUniformLike<low = 1.0, high = {longest}>(x)  length = ReduceSum<keepdims = 0>(noise)
        y = Range(zero, length, one)  z = Neg(x) }}""")
    result = rg.convert(model, target)
    assert not result and result.outputs[1].error == 0


SIGNALS = {
    "a long window": ("float[n, 1, t] x", "y = Conv<strides = [160]>(x, window)"),
    "a second": ("float[1, 1, t] x", "y = MaxPool<kernel_shape = [15600], strides = [7680]>(x)"),
    "whole frames": ("float[n, t] x", "s = Constant<value = int64[3]{0, -1, 480}>() y = Reshape(x, s)"),
    "no batch": ("float[t] x", "s = Constant<value = int64[3]{1, 1, -1}>() r = Reshape(x, s) y = Conv(r, window)"),
    "with a state": (
        "float[?, 1, ?] x, float[1, ?, 1] state",
        "c = Conv(x, window) s = Transpose<perm = [1, 0, 2]>(state) m = ReduceMax(c, last) y = Concat<axis = 1>(m, s)",
    ),
    "with its length": (
        "float[1, 1, t] x, int64[1] length",
        "zero = Constant<value = int64[1]{0}>() two = Constant<value = int64[1]{2}>() "
        "cut = Slice(x, zero, length, two) y = Conv(cut, window)",
    ),
}


@pytest.mark.parametrize("name", SIGNALS)
def test_inputs_are_found_for_a_model_of_audio(name, rng):
    inputs, body = SIGNALS[name]
    model = parsed(
        f"f ({inputs}) => (float[?, ?, ?] y) {{ {body} }}",
        window=rng.normal(size=(2, 1, 400)).astype("f4"),
        last=np.int64([2]),
    )
    result = rg.convert(model, "out.onnx", opset=17)
    feeds = {tensor.name: array for tensor, array in result.feeds.items()}
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    assert expected.size > 0
    np.testing.assert_allclose(result.outputs[0].other_value, expected, atol=1e-3)


def valid_conv(x, *window):
    return v1.nn.conv2d(x, np.random.default_rng(0).normal(size=window).astype("f4"), [1] * 4, "VALID")


def frames(x):
    return valid_conv(x[None, None], 1, 150, 13, 4)


def rows_and_a_rate(x, rate):
    state = v1.zeros([v1.shape(x)[0], 3])
    return v1.concat([v1.reshape(x, [-1, 5, 7])[:, 0], state], 1) * v1.reshape(rate, [])


def enlarged(small, large):
    return v1.depth_to_space(v1.tile(small, [1, 1, 1, 9]), 3) - large


def flattened(x):
    pooled = v1.nn.avg_pool(valid_conv(x, 1, 1, 3, 2), [1, 2, 2, 1], [1, 2, 2, 1], "VALID")
    return v1.reshape(pooled, [v1.shape(x)[0], -1]) @ np.ones((11 * 11 * 2, 5), "f4")


OPEN_SIZES = {
    "channels that could be groups": (lambda x: valid_conv(x, 3, 3, 1, 16), [None]),
    "long frames of open width": (frames, [None]),
    "ranks that differ": (rows_and_a_rate, [None, None]),
    "a size in proportion to another": (enlarged, [[None, None, None, 1]] * 2),
    "sides that a dense layer fixes": (flattened, [[None] * 4]),
}


@pytest.mark.parametrize("name", OPEN_SIZES)
def test_open_sizes_are_found_by_the_rules_of_the_ops(name):
    function, shapes = OPEN_SIZES[name]
    with tf_models.building() as session:
        inputs = {f"x{i}": v1.placeholder("float32", shape, f"x{i}") for i, shape in enumerate(shapes)}
        y = function(*inputs.values())
        v1.saved_model.simple_save(session, "saved", inputs, {"y": y})
        result = rg.convert("saved", "out.onnx")
        expected = session.run(y, {tensor.name: array for tensor, array in result.feeds.items()})
    assert expected.size > 0
    np.testing.assert_allclose(result.outputs[0].other_value, expected, rtol=1e-4, atol=1e-3)


def test_a_model_that_takes_no_size_says_which_op_refuses():
    model = parsed(
        "f (float[?, ?] x) => (float[?, ?] y) { a = MatMul(x, three) b = MatMul(x, five) y = Add(a, b) }",
        three=np.ones((3, 2), "f4"),
        five=np.ones((5, 2), "f4"),
    )
    with pytest.raises(rg.InvalidError, match="does not run on generated inputs.*MatMul"):
        rg.convert(model, "out.onnx")


def test_an_input_that_is_no_scalar_and_has_no_rank(capfd):
    g = rg.Graph()
    g.outputs["y"] = rg.ops.softmax(g.input("x", None))
    assert rg.convert(g, "out.onnx").outputs[0].value.ndim > 0
    assert "leaves the rank of 'x' open" in capfd.readouterr().err


def test_inputs_at_the_end_of_a_pipeline_are_generated():
    with tf_models.building() as session:
        x = v1.data.make_one_shot_iterator(v1.data.Dataset.from_tensors(np.ones(3, "f4"))).get_next()
        v1.saved_model.simple_save(session, "saved", {"x": x}, {"y": x * 2})
    result = rg.convert("saved", "out.onnx")
    np.testing.assert_array_equal(result.outputs[0].other_value, 2 * next(iter(result.feeds.values())))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "complex64"])
def test_the_first_of_the_largest_errors_is_found_anywhere_in_a_large_tensor(dtype):
    graph = rg.Graph()
    graph.outputs["y"] = rg.ops.identity(graph.input("x", (3, 5001), dtype))
    x = np.ones((3, 5001), dtype)
    x[2, -2] = 1000
    y = x.copy()
    y[0, 7] += 1
    y[1, 4000] += 50j if dtype == "complex64" else 50
    y[2, -1] += 50
    (output,) = rg.diff(graph, {"x": x, "y": y}, rtol=0.01, atol=0).outputs
    assert (output.error, tuple(output.position), output.tolerance) == (50, (1, 4000), 10)
