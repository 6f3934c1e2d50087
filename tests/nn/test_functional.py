"""The layers of `regraft.ops`, against the functions of the same names in `torch.nn.functional`."""

import types

import numpy as np
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import regraft as rg
from regraft import ops
from support import assert_close, evaluate
from support.compare import declare, lower
from support.onnx_export import assert_export_agrees, gradients_of, op_counts

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape)


def torch_attention(q, k, v, mask=None, causal=False, scale=None):
    if causal and mask is not None:
        mask, causal = mask & torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril(), False
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=q.ndim > 3)


TORCH = types.SimpleNamespace(
    **{name: getattr(F, name) for name in ("layer_norm", "rms_norm", "group_norm", "batch_norm", "grid_sample")},
    attention=torch_attention,
    conv_transpose=lambda x, w, *more, **named: getattr(F, f"conv_transpose{w.ndim - 2}d")(x, w, *more, **named),
    array=torch.tensor,
)
REGRAFT = types.SimpleNamespace(**vars(ops), array=np.asarray)

MEAN, VARIANCE = normal(3), 1 + normal(3) ** 2
QKV = [normal(2, 4, 3, 5), normal(2, 4, 6, 5), normal(2, 4, 6, 2)]
GROUPED = [QKV[0], normal(2, 2, 6, 5), normal(2, 2, 6, 2)]
# One query of each sample sees no key.
SEEN = (normal(2, 1, 3, 6) > -0.5) & np.array([True, False, True])[:, None]
IMAGE_AND_GRID = [normal(2, 3, 4, 5), normal(2, 3, 2, 2)]

CASES = {
    "layer_norm": (lambda f, x, w, b: f.layer_norm(x, (3, 4), w, b), [normal(2, 3, 4), normal(3, 4), normal(3, 4)]),
    "layer_norm-bias": (lambda f, x, b: f.layer_norm(x, [4], bias=b, eps=0.1), [normal(2, 3, 4), normal(4)]),
    "rms_norm": (lambda f, x, w: f.rms_norm(x, [4], w, eps=0.1), [normal(2, 3, 4), normal(4)]),
    "rms_norm-tiny": (lambda f, x: f.rms_norm(x * 1e-8, [3, 4]), [normal(2, 3, 4)]),
    "group_norm": (lambda f, x, w, b: f.group_norm(x, 2, w, b), [normal(2, 6, 3, 2), normal(6), normal(6)]),
    "group_norm-rows": (lambda f, x: f.group_norm(x, num_groups=2), [normal(2, 6)]),
    "batch_norm": (
        lambda f, x, w, b: f.batch_norm(x, f.array(MEAN), f.array(VARIANCE), w, b),
        [normal(2, 3, 4, 2), normal(3), normal(3)],
    ),
    "batch_norm-training": (lambda f, x, w: f.batch_norm(x, None, None, w, training=True), [normal(5, 3), normal(3)]),
    "attention": (lambda f, *qkv: f.attention(*qkv), QKV),
    "attention-matrices": (lambda f, *qkv: f.attention(*qkv, scale=0.3), [x[0, 0] for x in QKV]),
    "attention-causal": (lambda f, *qkv: f.attention(*qkv, causal=True), GROUPED),
    "attention-boolean": (lambda f, *qkvm: f.attention(*qkvm), [*GROUPED, SEEN]),
    "attention-both": (lambda f, *qkvm: f.attention(*qkvm, causal=True), [*QKV, SEEN]),
    "attention-additive": (lambda f, *qkvm: f.attention(*qkvm), [*QKV, np.where(SEEN, normal(3, 6), -np.inf)]),
    "conv_transpose": (
        lambda f, x, w, b: f.conv_transpose(x, w, b, (2, 3), 1, (1, 0), 2, (1, 2)),
        [normal(2, 4, 3, 4), normal(4, 3, 3, 2), normal(6)],
    ),
    "conv_transpose-dilated": (
        lambda f, x, w: f.conv_transpose(x, w, output_padding=1, dilation=2),
        [normal(2, 5), normal(2, 3, 2)],
    ),
    "conv_transpose-volume": (
        lambda f, x, w: f.conv_transpose(x, w, stride=2),
        [normal(1, 2, 2, 3, 2), normal(2, 1, 2, 2, 3)],
    ),
    "grid_sample": (lambda f, x, grid: f.grid_sample(x, grid, align_corners=False), IMAGE_AND_GRID),
    "grid_sample-nearest": (lambda f, x, grid: f.grid_sample(x, grid, "nearest", "border", True), IMAGE_AND_GRID),
    "grid_sample-bicubic": (lambda f, x, grid: f.grid_sample(x, grid, "bicubic", "reflection", True), IMAGE_AND_GRID),
}


def in_float32(arrays):
    return [array.astype("float32") if array.dtype.kind == "f" else array for array in arrays]


@pytest.mark.parametrize("sizes", ["static", "dynamic", "symbolic"])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, sizes):
    layer, arrays = CASES[name]
    leaves = [torch.tensor(array, requires_grad=array.dtype.kind == "f") for array in arrays]
    expected = layer(TORCH, *leaves)
    expected = [expected, *torch.autograd.grad(expected.sin().sum(), [x for x in leaves if x.requires_grad])]

    graph = rg.Graph()
    feeds = declare(graph, arrays, dynamic=sizes != "static")
    y = layer(REGRAFT, *feeds)
    assert y.shape == expected[0].shape if sizes == "static" else len(y.shape) == expected[0].ndim
    tensors = [y, *graph.gradients(ops.sin(y), [x for x in feeds if x.dtype.kind == "f"])]
    if sizes == "symbolic":
        graph, tensors, feeds = lower(graph, tensors, feeds)
    for actual, wanted in zip(graph.run(tensors, feeds), expected, strict=True):
        assert_close(actual, wanted.detach().numpy(), 1e-9)


def with_dynamic_batch(name):
    layer, arrays = CASES[name]
    graph = rg.Graph()
    feeds = {f"x{i}": array for i, array in enumerate(in_float32(arrays))}
    is_batched = {key: x.ndim == arrays[0].ndim > 2 and len(x) == len(arrays[0]) for key, x in feeds.items()}
    if name.startswith("conv"):
        is_batched["x1"] = False
    inputs = [
        graph.input(key, ("n", *x.shape[1:]) if is_batched[key] else x.shape, x.dtype) for key, x in feeds.items()
    ]
    return graph, feeds, inputs, layer(REGRAFT, *inputs), layer(TORCH, *map(torch.tensor, arrays))


@pytest.mark.parametrize("name", CASES)
def test_saving_as_onnx(name):
    graph, feeds, inputs, y, _ = with_dynamic_batch(name)
    assert_export_agrees(graph, feeds, [y, *gradients_of(graph, [y], inputs)], tolerance=1e-4)


@pytest.mark.parametrize("name", [name for name in CASES if name != "rms_norm-tiny"])
def test_saving_as_a_saved_model(name, tmp_path):
    graph, feeds, _, y, expected = with_dynamic_batch(name)
    graph.save(tmp_path / "model", format="savedmodel", outputs={"y": y})
    served = tf.saved_model.load(str(tmp_path / "model")).signatures["serving_default"]
    actual = served(**{key: tf.constant(x) for key, x in feeds.items()})["y"].numpy()
    assert_close(actual, expected.numpy().astype("float32"), 1e-4)


def test_a_head_is_saved_for_inference_as_onnxs_own_layers():
    graph = rg.Graph()
    x = graph.input("x", ("n", 3, 4))
    mean, variance, weight = (graph.variable(k, np.float32(v)) for k, v in zip("mvw", [MEAN, VARIANCE, normal(3)]))
    y = ops.layer_norm(ops.dropout(ops.batch_norm(x, mean, variance, weight, weight * 2)), 4, np.float32(normal(4)))
    counts = op_counts(assert_export_agrees(graph, {"x": np.float32(normal(2, 3, 4))}, [y]))
    assert counts["BatchNormalization"] == counts["LayerNormalization"] == 1


def running_statistics(graph):
    return [graph.variable(name, value, trainable=False) for name, value in [("mean", MEAN), ("variance", VARIANCE)]]


@pytest.mark.parametrize("told", [None, True, False])
@pytest.mark.parametrize("mode", [True, False])
def test_batch_norm_follows_the_run_unless_told_otherwise(told, mode):
    graph = rg.Graph()
    statistics, expected = running_statistics(graph), [torch.tensor(MEAN), torch.tensor(VARIANCE)]
    y = ops.batch_norm(graph.input("x", (None, 3, None), "float64"), *statistics, training=told, momentum=0.3)
    for x in (normal(2, 3, 4), normal(5, 3, 1)):
        wanted = F.batch_norm(torch.tensor(x), *expected, training=mode if told is None else told, momentum=0.3)
        assert_close(graph.run(y, {"x": x}, training=mode), wanted.numpy())
    for actual, wanted in zip(statistics, expected):
        assert_close(actual.value, wanted.numpy())


@pytest.mark.parametrize("told", [None, True])
def test_batch_norm_in_a_loop_moves_on_every_iteration(told):
    graph = rg.Graph()
    statistics, expected = running_statistics(graph), [torch.tensor(MEAN), torch.tensor(VARIANCE)]
    batches = normal(3, 4, 3)
    xs = graph.input("xs", batches.shape, "float64")
    _, ys = ops.scan(lambda count, x: (count, ops.batch_norm(x, *statistics, training=told)), 0, xs)
    wanted = torch.stack([F.batch_norm(x, *expected, training=True) for x in torch.tensor(batches)])
    assert_close(graph.run(ys, {"xs": batches}, training=told is None), wanted.numpy())
    assert_close(statistics[1].value, expected[1].numpy())


@pytest.mark.parametrize("format", ["onnx", "savedmodel"])
def test_a_saved_batch_norm_keeps_its_momentum(format, tmp_path):
    graph = rg.Graph()
    mean, variance = (graph.variable(k, np.float32(v), trainable=False) for k, v in [("m", MEAN), ("v", VARIANCE)])
    scale, offset = (graph.variable(name, np.float32(normal(3))) for name in ("scale", "offset"))
    graph.outputs["y"] = ops.batch_norm(graph.input("x", ("n", 3)), mean, variance, scale, offset, momentum=0.3)
    graph.save(tmp_path / "model.onnx" if format == "onnx" else tmp_path / "model", format=format)
    loaded, x = rg.load(next(tmp_path.iterdir())), np.float32(normal(5, 3))
    loaded.run(loaded.outputs["y"], {loaded.inputs["x"]: x}, training=True)
    assert_close(loaded.state["m"].value, np.float32(0.7 * MEAN + 0.3 * x.mean(0)))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_step_moves_running_statistics_and_never_trains_them(frozen):
    graph = rg.Graph()
    mean, variance = graph.variable("mean", MEAN), graph.variable("variance", VARIANCE)
    x = normal(5, 3)
    y = ops.batch_norm(graph.constant(x), mean, variance, graph.variable("scale", np.ones(3)))
    loss = ops.sum(y * graph.variable("after", normal(3)))
    graph.run(rg.optim.AdamW(0.5).minimize(loss, freeze=["scale"] if frozen else [], training=True))
    assert_close(mean.value, MEAN if frozen else 0.9 * MEAN + 0.1 * x.mean(0))


@pytest.mark.parametrize(("told", "mode"), [(None, True), (True, False)])
def test_dropout_shares_its_mask_with_its_gradient_and_no_other(told, mode):
    graph = rg.Graph()
    x = graph.input("x", (None,))
    y, other = (ops.dropout(x, 0.25, told) for _ in range(2))
    fetches, feeds = [y, *graph.gradients(y, x), other], {"x": np.ones(20_000, "float32")}
    values, gradient, others = graph.run(fetches, feeds, training=mode)
    assert_close(np.unique(values), np.float32([0, 1 / 0.75]))
    assert abs(np.mean(values == 0) - 0.25) < 0.02
    assert_close(gradient, values)
    assert (others != values).any() and (graph.run(y, feeds, training=mode) != values).any()


@pytest.mark.parametrize(
    ("p", "told", "mode", "factor"), [(0.5, None, False, 1), (0.5, False, True, 1), (1, True, True, 0)]
)
def test_dropout_that_keeps_all_or_nothing(p, told, mode, factor):
    graph = rg.Graph()
    x = graph.constant(MEAN)
    y = ops.dropout(x, p, training=told)
    values, gradient = graph.run([y, *graph.gradients(y, x)], training=mode)
    assert_close(values, MEAN * factor)
    assert_close(gradient, np.full(3, float(factor)))


@pytest.mark.parametrize(
    "layer", [lambda f, x: f.rms_norm(x, [4]), lambda f, x: f.attention(x, x, x), lambda f, x: f.group_norm(x, 1)]
)
def test_half_precision_is_computed_in_float32(layer, rng):
    x = np.float16(300 * rng.standard_normal((1, 2, 3, 4)))
    assert_close(evaluate(lambda x: layer(REGRAFT, x), x), layer(TORCH, torch.tensor(x).float()).half().numpy())


def test_one_head_of_queries_broadcasts():
    q, k, v = QKV[0][:, :1], *QKV[1:]
    assert_close(
        evaluate(ops.attention, q, k, v), F.scaled_dot_product_attention(*map(torch.tensor, (q, k, v))).numpy()
    )


def test_a_rank_may_be_known_only_in_the_run():
    graph = rg.Graph()
    x = normal(2, 3, 4)
    y = ops.layer_norm(graph.input("x", None, "float64"), 4)
    assert_close(graph.run(y, {"x": x}), F.layer_norm(torch.tensor(x), [4]).numpy())


MISUSES = [
    (lambda x: ops.layer_norm(x, 3), r"layer_norm.*normalized_shape must be the last sizes"),
    (lambda x: ops.layer_norm(x, 5, np.ones(1)), r"needs a weight of shape \[5\], got \[1\]"),
    (lambda x: ops.rms_norm(x, []), "normalized_shape"),
    (lambda x: ops.group_norm(x, 3), "4 channels cannot be divided into 3 groups"),
    (lambda x: ops.group_norm(x, 0), "0 groups"),
    (lambda x: ops.batch_norm(x, np.ones(4), np.ones(1)), r"needs a running_var of shape \[4\]"),
    (lambda x: ops.batch_norm(x, None, None, training=False), "needs both running_mean and running_var"),
    (lambda x: ops.batch_norm(x[0, 0, 0], None, None), r"\[batch, channels, ...\]"),
    (lambda x: ops.dropout(x, 1.5), "p must be from 0 to 1"),
    (lambda x: ops.attention(x, x[..., :2], x), "features of q and of k must agree"),
    (lambda x: ops.attention(x, x, x[:, :, :2]), "steps of k and of v must agree"),
    (lambda x: ops.attention(x, x[:, :3], x[:, :3]), "heads must be a multiple"),
    (lambda x: ops.attention(x, x, x, np.ones((3, 5), bool)), "the mask .* does not broadcast to the scores"),
    (lambda x: ops.attention(x, x, x, np.ones((3, 3), int)), "mask must be boolean, or floats"),
    (lambda x: ops.conv_transpose(x, np.ones((3, 4, 2, 2))), "needs a weight of"),
    (lambda x: ops.conv_transpose(x, np.ones((4, 1, 2, 2)), np.ones(4)), r"needs a bias of shape \[1\]"),
    (lambda x: ops.conv_transpose(x, np.ones((4, 1, 2, 2)), output_padding=1), "below the stride or the dilation"),
    (lambda x: ops.conv_transpose(x, np.ones((4, 1, 2, 2)), groups=3), "cannot be divided into 3 groups"),
    (lambda x: ops.grid_sample(x, x), "does not fit the image"),
    (lambda x: ops.grid_sample(x, x[..., :2], "area"), "mode must be one of"),
]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("layer", "message"), MISUSES, ids=[message for _, message in MISUSES])
def test_misuse_is_named(layer, message, dynamic):
    with pytest.raises(rg.Error, match=message):
        evaluate(layer, normal(2, 4, 3, 5), dynamic=dynamic)


@pytest.mark.parametrize("heads", [(1, 3), (6, 3), (2, 2)])
def test_saved_attention_takes_any_numbers_of_heads(heads, rng):
    import onnxruntime

    graph = rg.Graph()
    q, k = graph.input("q", ("batch", "heads", 5, 4)), graph.input("k", ("batch", "groups", 3, 4))
    graph.outputs["y"] = rg.ops.attention(q, k, k)
    feeds = {"q": rng.random((2, heads[0], 5, 4), "float32"), "k": rng.random((2, heads[1], 3, 4), "float32")}
    queries, keys = (torch.tensor(x).repeat_interleave(max(heads) // x.shape[1], 1) for x in feeds.values())
    expected = torch.nn.functional.scaled_dot_product_attention(queries, keys, keys).numpy()
    assert_close(graph.run("y", feeds), expected)
    assert_close(onnxruntime.InferenceSession(graph.to_bytes("onnx")).run(None, feeds)[0], expected)
