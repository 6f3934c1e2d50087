"""Saving models whose ranks or axes only a run knows."""

import numpy as np
import onnx
import onnxruntime
import pytest

import regraft as rg
from support import assert_close, onnx_export, tf_models
from support.onnx_models import parse
from support.tf_models import tf, v1


def load(session):
    return rg.load(session.graph.as_graph_def())


def test_an_input_gets_the_only_rank_that_its_model_takes(rng):
    with tf_models.building() as session:
        x, keep = v1.placeholder("float32", None, "x"), v1.placeholder("float32", None, "keep")
        y = tf.matmul(tf.transpose(x, [1, 0]) / keep, tf.ones([3, 2]) * 2, name="y")
        y = tf.transpose(y, [1, 0], name="z")
        feeds = {"x": rng.normal(size=(3, 4)).astype("f4"), "keep": np.float32(0.5)}
        g = load(session)
        model = onnx_export.saved(g, inputs={name: g[name] for name in feeds}, outputs={"z": g["z"]})
        assert [len(each.type.tensor_type.shape.dim) for each in model.graph.input] == [2, 0]
        assert_close(onnx_export.run(model, feeds)[0], session.run(y, {x: feeds["x"], keep: 0.5}))


def in_onnxruntime(graph, **options):
    """ONNX's checker wants a rank for each input and output, so it is not asked."""
    session = onnxruntime.InferenceSession(graph.to_bytes("onnx", **options))
    return lambda **feeds: session.run(None, feeds)[0]


def converted(function, **specs):
    """The function as a graph of regraft's, with the options that save it."""
    with tf_models.building() as session:
        y = function(*[v1.placeholder(*spec, name) for name, spec in specs.items()])
        g = load(session)
    return g, {"inputs": {name: g[name] for name in specs}, "outputs": {"y": g[y.name]}}


OF_ANY_RANK = {
    "arithmetic": lambda x: tf.tanh(x * 3 + 1) / tf.sqrt(tf.abs(x) + 1),
    "activations": lambda x: tf.nn.gelu(x) + tf.nn.relu6(x) + tf.nn.leaky_relu(x) + tf.nn.elu(x) + tf.nn.softplus(x),
    "selection": lambda x: tf.where(x > 0, tf.clip_by_value(x, 0, 0.5), tf.zeros_like(x)),
    "centring": lambda x: x - tf.reduce_mean(x),
    "softmax": lambda x: tf.nn.softmax(x * 2) + 1,
    "flat and back": lambda x: tf.reshape(tf.cumsum(tf.reshape(x, [-1])), tf.shape(x)),
    "last axis": lambda x: tf.concat([x, tf.expand_dims(tf.reduce_max(x, -1), -1)], -1),
    "squeeze": tf.squeeze,
}


@pytest.mark.parametrize("name", OF_ANY_RANK)
def test_a_rank_that_is_the_users_choice_stays_open(name, rng, tmp_path):
    g, options = converted(OF_ANY_RANK[name], x=("float32", None))
    run = in_onnxruntime(g, **options)
    rg.load(g.to_bytes("onnx", **options)).save(tmp_path / "back")
    back = tf.saved_model.load(tmp_path / "back")
    for shape in [(3,), (2, 1), (1, 2, 1, 3), (2, 1, 2, 2, 2)]:
        x = rng.normal(size=shape).astype("f4")
        assert_close(run(x=x), OF_ANY_RANK[name](x).numpy())
        assert_close(back(x=x)["y"].numpy(), OF_ANY_RANK[name](x).numpy())


@pytest.mark.parametrize("target", ["gradient", "tflite"])
def test_where_a_rank_is_needed_the_advice_gives_one(target):
    with tf_models.building() as session:
        tf.reduce_sum(tf.square(v1.placeholder("float32", None, "x")), name="y")

    def save(**options):
        g = rg.load(session.graph.as_graph_def(), **options)
        outputs = {"z": g.gradients("y", ["x"])[0] if target == "gradient" else g["y"]}
        return g.to_bytes("onnx" if target == "gradient" else target, outputs=outputs)

    with pytest.raises(rg.Error, match="input_shapes"):
        save()
    assert rg.load(save(input_shapes={"x": (2,)})).run("z", {"x": [1, 2]}).sum() in (5, 6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.squeeze(x),
        lambda x: tf.nn.softmax(tf.sigmoid(tf.squeeze(x))),
        lambda x: tf.reduce_sum(tf.squeeze(x), -1),
    ],
)
@pytest.mark.parametrize("shape", [(None, 1, 3), (None, None, 3)])
def test_a_squeeze_without_axes_also_drops_open_sizes_of_1(function, shape, rng):
    g, options = converted(function, x=("float32", shape))
    model = onnx_export.saved(g, **options)
    onnx.checker.check_model(model, full_check=True)
    for sizes in [(2, 1, 3), (1, 1, 3)] + [(2, 4, 3), (1, 4, 3)] * (shape[1] is None):
        x = rng.normal(size=sizes).astype("f4")
        assert_close(
            onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0], function(x).numpy()
        )


ALONG_AXES = {
    "sum": (tf.reduce_sum, [[0, 2], [-1, 1]]),
    "mean, kept": (lambda x, axes: tf.reduce_mean(x, axes, keepdims=True), [[1], [-3]]),
    "max": (tf.reduce_max, [0, -1]),
    "argmax": (tf.argmax, [0, 1, -1]),
    "cumsum": (tf.cumsum, [0, -2]),
    "expand_dims": (tf.expand_dims, [0, 3, -2]),
    "transpose": (tf.transpose, [[2, 0, 1], [1, 0, 2]]),
    "reverse": (tf.reverse, [[0, 1], [-1, 0]]),
    "concat": (lambda x, axis: tf.concat([x, -x], axis), [0, -1]),
    "split": (lambda x, axis: tf.split(x, 2, axis)[1], [0, 2]),
    "gather": (lambda x, axis: tf.gather(x, [[1, 0]], axis=axis), [0, 1, 2]),
    "steps": (lambda x, step: x[None, 1, ..., 3::step] + x[0, ::step, 0][0], [1, -1, -2, 5]),
    "diagonals": (lambda x, k: tf.linalg.diag_part(x, k=k), [[-1, 1], [1, 1], [0, 2]]),
}


@pytest.mark.parametrize("name", ALONG_AXES)
def test_axes_that_are_an_input(name, rng):
    function, choices = ALONG_AXES[name]
    g, options = converted(function, x=("float32", (None, 3, 4)), axes=("int32", np.shape(choices[0])))
    content = onnx_export.saved(g, opset=15, **options).SerializeToString()
    x = rng.normal(size=(2, 3, 4)).astype("f4")
    for axes in map(np.int32, choices):
        feeds, expected = {"x": x, "axes": np.asarray(axes)}, function(tf.constant(x), tf.constant(axes)).numpy()
        assert_close(onnxruntime.InferenceSession(content).run(None, feeds)[0], expected)
        assert_close(rg.load(content).run("y", feeds), expected)


def test_a_gradient_through_axes_that_are_an_input(rng):
    g, options = converted(lambda x, a: tf.reduce_max(x, a) ** 2, x=("float32", (2, 3, 4)), axes=("int32", (1,)))
    (slope,) = g.gradients(options["outputs"]["y"], ["x"])
    run = in_onnxruntime(g, inputs=options["inputs"], outputs={"slope": slope})
    x = rng.normal(size=(2, 3, 4)).astype("f4")
    for axis in range(3):
        assert_close(run(x=x, axes=np.int32([axis])), 2 * x * (x == x.max(axis, keepdims=True)))


@pytest.mark.parametrize(
    ("node", "choices"),
    [
        ("ReduceSum<keepdims=0>(x, a)", [[0], [-1, 0], []]),
        ("ReduceL2(x, a)", [[2], [0, 1, 2]]),
        ("Squeeze(x, a)", [[1], [-2]]),
        ("Unsqueeze(x, a)", [[1], [4, -5]]),
        ("Reshape(x, a)", [[-1], [4, 2], [0, 2, 1, 2]]),
        ("Slice(x, a, ends, axes, steps)", [[1, 3], [0, -9]]),
        ("Slice(x, a, ends)", [[1, 0]]),
    ],
)
def test_onnx_lists_of_any_length_in_tensorflow(node, choices, tmp_path, rng):
    model = parse(f"""m (float[n, 1, 4] x, int64[k] a) => (float[?] y)
        <int64[2] ends = {{2, -9}}, int64[2] axes = {{0, -1}}, int64[2] steps = {{1, -2}}> {{ y = {node} }}""")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    rg.load(model).save(tmp_path / "saved")
    saved, x = tf.saved_model.load(tmp_path / "saved"), rng.normal(size=(2, 1, 4)).astype("f4")
    for a in map(np.int64, choices):
        (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x, "a": a})
        assert_close(saved(x=x, a=a)["y"].numpy(), expected)


SQUEEZE_IF_ONE = """m (float[n, 3, t] x) => (float[n] y) {
    two = Constant<value=int64{2}>()  one = Constant<value=int64{1}>()  last = Constant<value=int64[1]{2}>()
    shape = Shape(x)  size = Gather(shape, two)  single = Equal(size, one)
    h = If(single) <then_branch = a () => (float[n, 3] s) { s = Squeeze(x, last) },
                    else_branch = b () => (float[n, 3, t] s2) { s2 = Identity(x) }>
    flat = Flatten(h)  second = Constant<value=int64[1]{1}>()  y = ReduceMax<keepdims=0>(flat, second) }"""


@pytest.mark.parametrize("length", [1, 4])
def test_branches_of_two_ranks_are_saved_with_what_follows_them(length, tmp_path, rng):
    rg.load(parse(SQUEEZE_IF_ONE)).save(tmp_path / "saved")
    x = rng.normal(size=(2, 3, length)).astype("f4")
    assert_close(tf_models.run_in_tensorflow(tmp_path / "saved", ["y"], x=x)[0], x.max((1, 2)))


def test_a_loop_over_constants_that_changes_a_rank_is_saved_without_cases(tmp_path):
    """PyTorch exports `as_strided` so, and ConvNeXt's pooling has one."""
    text = """g (float[2] x) => (y) {
        empty = SequenceEmpty<dtype=7>()
        indices, ones = Loop(count, "", start, empty) <body = b (int64 i, bool go, h, s) => (bool on, next, more) {
            on = Identity(go)
            more = SequenceInsert(s, one)
            length = Add(i, one)
            shape = Slice(sizes, zero, length)
            next = Expand(h, shape)
        }>
        y = Gather(x, indices)
    }"""
    rg.load(parse(text, count=3, start=1, zero=[0], one=[1], sizes=[1, 1, 1])).save(tmp_path / "saved")
    x = np.float32([5, 7])
    assert tf_models.run_in_tensorflow(tmp_path / "saved", ["y"], x=x)[0].tolist() == [[[7]]]
    assert rg.load(tmp_path / "saved").run("y", {"x": x}).tolist() == [[[7]]]
