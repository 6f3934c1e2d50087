"""Small graphs that between them hold every core op, for the tests of the writers."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

import regraft as rg
from regraft import ops
from support.compare import declare
from support.onnx_export import gradients_of
from support.onnx_models import load, one_node, parse, with_symbolic_sizes

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype("float32")


def between(low, high, *shape):
    return RNG.uniform(low, high, shape).astype("float32")


def integers(low, high, *shape, dtype="int64"):
    return RNG.integers(low, high, shape).astype(dtype)


class Case(NamedTuple):
    """`build(arrays, dynamic)` gives a graph of core ops, and its outputs."""

    build: object
    arrays: list
    since: int
    backward_since: int


def case(function, *arrays, since=9, backward_since=9):
    def build(arrays, dynamic):
        graph = rg.Graph()
        results = function(*declare(graph, arrays, dynamic))
        return graph, [results] if isinstance(results, rg.Tensor) else list(results)

    return Case(build, list(arrays), since, max(since, backward_since))


def lowered(model, dynamic):
    graph = load(with_symbolic_sizes(model) if dynamic else model).lower()
    return graph, list(graph.outputs.values())


def node(op, *arrays, since=9, backward_since=9, opset=19, **attributes):
    """For the settings that `rg.ops` does not offer: an ONNX node, lowered so that it has to be raised again."""

    def build(arrays, dynamic):
        return lowered(one_node(op, arrays, opset, **attributes)[0], dynamic)

    return Case(build, list(arrays), since, max(since, backward_since))


def program(source, *arrays, since=13):
    def build(arrays, dynamic):
        text = source.replace("float", "double") if arrays[0].dtype == "float64" else source
        return lowered(parse(text), False)

    return Case(build, list(arrays), since, max(since, 13))


def each(*functions):
    return lambda *xs: [function(*xs) for function in functions]


def recurrent_cell(h, x, w):
    return ops.scan(lambda h, row: (ops.tanh(h @ w + row),) * 2, h, x)


def nested_loops(x, n):
    def outer(i, y):
        inner = ops.while_loop(lambda k, z: k < i, lambda k, z: (k + 1, ops.sin(z) * x), (0, y))[1]
        return i + 1, ops.cond(ops.equal(i % 2, 0), lambda: inner + y, lambda: inner * 0.5)

    return ops.while_loop(lambda i, y: i < n, outer, (0, x))


def growing(x):
    step = lambda y: (ops.concatenate([y, ops.sin(y[-1:])]),)  # noqa: E731
    return ops.while_loop(lambda y: ops.dim_of(y, 0) < 6, step, (x,))


def second_order(h, x, w):
    return h.graph.gradients(ops.sum(recurrent_cell(h, x, w)[1] ** 2), [h, x, w])


SEQUENCES = """g (float[N, 2] x0, int64 x1) => (float[] joined, float[] stacked, int64 size) {
    rows = SplitToSequence <keepdims = 0> (x0)
    first = SequenceAt(rows, x1)
    twice = Add(first, first)
    longer = SequenceInsert(rows, twice, x1)
    shorter = SequenceErase(longer)
    stacked = ConcatFromSequence <axis = 1, new_axis = 1> (shorter)
    size = SequenceLength(longer)
    head = Concat <axis = 0> (x0, x0)
    ragged = SequenceConstruct(x0, head)
    joined = ConcatFromSequence <axis = 0> (ragged)
}"""
SCAN_OUTPUTS = """g (float[N] x0, int64 x1) => (float[] last, float[] rows) {
    yes = Constant <value = bool {1}> ()
    last, rows = Loop(x1, yes, x0) <body = b (int64 i, bool c, float[N] y) => (bool more, float[N] z, float[N] row) {
        z = Add(y, y)
        row = Sin(z)
        squares = ReduceSumSquare <keepdims = 0> (z)
        limit = Constant <value = float {400}> ()
        more = Less(squares, limit)
    }>
}"""
QUANTISED = """g (uint8[3, 1, 8] x0, float[3, 1] x1, float[2, 13] x2) => (float[] y) {
    y = com.microsoft.MatMulNBits <K = 13, N = 3, bits = 4, block_size = 16> (x2, x0, x1)
}"""

A, B = normal(3, 4), normal(3, 4)
IMAGE = normal(2, 4, 7, 6)
TIES = np.round(normal(2, 2, 6, 7))
WHOLE = integers(-9, 10, 3, 4), integers(1, 5, 3, 4) * RNG.choice([-1, 1], (3, 4))
CELL = normal(2, 3), normal(4, 2, 3), normal(3, 3)
LENGTHS = np.array([4, 0, 2], "int32")
SAME = {"auto_pad": "SAME_UPPER"}


def layer(op, gates, *extra, **attributes):
    arrays = normal(4, 3, 2), normal(2, gates * 3, 2), normal(2, gates * 3, 3), normal(2, gates * 6), *extra
    return node(op, *arrays, outputs=2, hidden_size=3, direction="bidirectional", backward_since=13, **attributes)


def scatter(reduction, since=9):
    arrays = between(1, 2, 3, 4), integers(-4, 4, 2, 6), between(1, 2, 2, 6)
    return node("ScatterElements", *arrays, axis=1, reduction=reduction, since=since)


CASES = {
    "arithmetic": case(each(ops.add, ops.subtract, ops.multiply, ops.divide, ops.maximum, ops.minimum), A, B),
    "broadcasting": case(lambda a, b, c: a * b + c, normal(3, 1, 2), normal(1, 4, 2), normal(2)),
    "power": case(ops.power, between(0.5, 2, 3, 4), B),
    "remainders": case(each(ops.fmod, ops.mod, ops.floor_divide), A * 4, B + 3, since=10),
    "integer division": case(each(ops.fmod, ops.mod, ops.floor_divide), *WHOLE),
    "large integers": case(each(ops.maximum, ops.minimum, ops.fmod), *integers(-(2**62), 2**62, 2, 40)),
    "integer power": case(lambda a, b: a ** ops.abs(b), *WHOLE, since=12),
    "clip": case(lambda x, y: [ops.clip(x, -0.5, 0.7), ops.clip(x, y - 1, y), ops.clip(x, y[0, 0], 2)], A, B),
    "signs": case(each(ops.negative, ops.abs, ops.sign, ops.relu), A),
    "rounding": case(each(ops.floor, ops.ceil, ops.round), np.arange(-9, 10, dtype="float32") / 4),
    "comparisons": case(each(ops.equal, ops.less, ops.less_equal, ops.not_equal), *np.round([A, B])),
    "where": case(lambda a, b: [ops.where(a > 0, a, b), ops.where(a > 0, b > 0, b < 1)], A, B),
    "logic": case(each(ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor, lambda a, b: ~a), A > 0, B > 0),
    "bits": case(each(ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor), *WHOLE),
    "shifts": case(each(ops.left_shift, ops.right_shift), WHOLE[0], integers(0, 70, 3, 4), since=11),
    "casts": case(lambda x: [ops.cast(x * 9, dtype) for dtype in ("int32", "bool", "float64", "int8")], A),
    "trigonometry": case(each(ops.sin, ops.cos, ops.tan, ops.arcsin, ops.arccos, ops.arctan), between(-0.9, 0.9, 20)),
    "hyperbolic": case(each(ops.sinh, ops.cosh, ops.tanh, ops.arcsinh, ops.arctanh), between(-0.9, 0.9, 20)),
    "logarithms": case(each(ops.sqrt, ops.log, ops.log1p, ops.arccosh), between(1.1, 9, 20)),
    "exponentials": case(each(ops.exp, ops.expm1, ops.sigmoid, ops.erf, ops.erfc, ops.softplus), between(-7, 1, 40)),
    "arctan2": case(ops.arctan2, A, B),
    "gelu": case(each(ops.gelu, functools.partial(ops.gelu, approximate=True)), A),
    "softmax": case(lambda x: [f(x, axis) for f in (ops.softmax, ops.log_softmax) for axis in (1, -1)], IMAGE),
    "cross entropy": node("SoftmaxCrossEntropyLoss", A, integers(0, 4, 3), reduction="sum"),
    "layer norm": node("LayerNormalization", IMAGE, normal(7, 6), normal(7, 6), axis=2),
    "last axis norm": node("LayerNormalization", normal(2, 3, 8), normal(8), normal(8)),
    "instance norm": node("InstanceNormalization", IMAGE, normal(4), normal(4)),
    "sums": case(lambda x: [ops.sum(x), ops.sum(x, 1), ops.mean(x, (2, 3)), ops.mean(x, 0, keepdims=True)], IMAGE / 9),
    "extremes": case(lambda x: [ops.max(x, 1), ops.min(x, (0, 2)), ops.any(x > 1, 2), ops.all(x < 1, 3)], TIES),
    "products": case(lambda x: [ops.prod(x, 1), ops.prod(x), ops.cumprod(x, 0)], A),
    "cumsum": case(lambda x: ops.cumsum(x, 1), A, since=11),
    "argmax": case(lambda x: [ops.argmax(x, 2), ops.argmin(x, 3, keepdims=True)], TIES),
    "last argmax": node("ArgMax", TIES, axis=2, select_last_index=1),
    "top k": case(lambda x: ops.top_k(x, 3, 2), TIES),
    "fourier": case(lambda x: ops.imag(ops.rfft(x)) + ops.real(ops.fft(ops.rfft(x))), A),
    "sort": case(lambda x: [ops.sort(x), ops.argsort(x, 2)], TIES, since=10),
    "views": case(lambda x: [ops.reshape(x, (-1, 2)), ops.squeeze(x[None, :, None], 0), x.T, ops.shape_of(x)], A),
    "broadcast": case(lambda x: [ops.broadcast_to(x, (2, 3, 4)), ops.tile(x, (2, 1)), ops.ones_like(x)], A),
    "slices": case(lambda x: [x[1:], x[:, -3:9], x[::2, ::-1], x[-9::-1], x[2:0:-1, -2::-3], x[1, None]], A),
    "computed slices": case(lambda x, i: [x[i:], x[:, i::-2], x[i - 9 :: -1], x[:, :i:2]], A, np.int64(2)),
    "joining": case(lambda a, b: [ops.concatenate([a, b, a[:, :0]], 1), *ops.split(a, 2, 1)], A, B),
    "padding": case(lambda x, v: [ops.pad(x, [(1, 2), (-1, 3)], constant_values=c) for c in (0, 0.1, v)], A, A[0, 0]),
    "mirror padding": case(lambda x: [ops.pad(x, 2, mode) for mode in ("reflect", "wrap", "edge")], A),
    "take": case(lambda x, i: [ops.take(x, i, 1), x[-1], ops.roll(x, 1, 0)], A, integers(-4, 4, 2, 5)),
    "take along": case(lambda x, i: ops.take_along_axis(x, i, 0), A, integers(-3, 3, 5, 4)),
    "gather nd": node("GatherND", normal(2, 3, 4), [[1, -1], [0, 2], [1, 2]], opset=13),
    "masks": case(lambda x: [x[x > 0], ops.argwhere(x > 0), ops.tril(x), ops.argwhere(x[0, 0] < 9)], A),
    **{f"scatter {name}": scatter(name) for name in ("none", "add", "mul", "max", "min")},
    "matmul": case(lambda a, b, c: [a @ b.T, a.T @ b, c @ a.T, a @ ops.swapaxes(c, 1, 2)], A, B, normal(2, 5, 4)),
    "conv": case(lambda x, w: ops.conv(x, w, (2, 3), (1, 2), (2, 1), groups=2), IMAGE, normal(6, 2, 3, 2) / 3),
    "conv 1d": case(lambda x, w: ops.conv(x, w, 3), normal(2, 3, 10), normal(2, 3, 2)),
    "conv 3d": case(lambda x, w: ops.conv(x, w, 1, 1, groups=2), normal(1, 2, 3, 4, 3), normal(2, 1, 2, 2, 2)),
    "conv same": node("Conv", IMAGE, normal(2, 4, 3, 4) / 5, strides=[2, 3], **SAME),
    "conv same with gaps": node("Conv", IMAGE, normal(2, 4, 1, 2) / 3, strides=[4, 5], **SAME),
    "conv same lower": node(
        "Conv", IMAGE, normal(2, 4, 2, 2) / 3, strides=[2, 1], dilations=[3, 1], auto_pad="SAME_LOWER"
    ),
    "transposed conv": node(
        "ConvTranspose",
        IMAGE,
        normal(4, 3, 3, 2) / 3,
        strides=[2, 3],
        group=2,
        pads=[1, 0, 0, 1],
        output_padding=[1, 2],
    ),
    "max pool": case(lambda x: [ops.max_pool(x, (2, 2)), ops.max_pool(x, (3, 2), (2, 1), 1, (1, 2))], TIES),
    "max pool same": node("MaxPool", TIES, kernel_shape=[3, 2], strides=[2, 2], outputs=2, **SAME),
    "max pool ceil": node("MaxPool", TIES, kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1),
    "avg pool": case(lambda x: [ops.avg_pool(x, (2, 2)), ops.avg_pool(x, (3, 2), (2, 1), 1, (1, 2))], IMAGE),
    "avg pool same": node("AveragePool", IMAGE, kernel_shape=[2, 3], strides=[2, 2], count_include_pad=1, **SAME),
    **{
        f"avg pool ceil {counts}": node(
            "AveragePool",
            IMAGE,
            kernel_shape=[3, 3],
            strides=[3, 2],
            pads=[1, 1, 0, 1],
            ceil_mode=1,
            count_include_pad=counts,
        )
        for counts in (0, 1)
    },
    **{
        f"resize {method}": case(
            lambda x, m=method: [ops.resize(x, (14, 9), m, align_corners=c) for c in (False, True)], IMAGE[:1, :2]
        )
        for method in ("nearest", "linear", "cubic")
    },
    "antialias": case(lambda x: ops.resize(x, (3, 4), antialias=True), IMAGE),
    **{
        f"grid {mode} {outside}": node(
            "GridSample",
            IMAGE,
            between(-1.3, 1.3, 2, 3, 2, 2),
            opset=20,
            mode=mode,
            padding_mode=outside,
            since=10 if outside == "reflection" else 9,
        )
        for mode, outside in [("linear", "reflection"), ("nearest", "border"), ("cubic", "zeros"), ("cubic", "border")]
    },
    "grid on four axes": node("GridSample", normal(1, 2, 2, 3, 2, 2), between(-1.1, 1.1, 1, 1, 2, 1, 1, 4), opset=20),
    "lstm": layer("LSTM", 4, LENGTHS, normal(2, 3, 3), normal(2, 3, 3), normal(2, 9)),
    "coupled lstm": layer("LSTM", 4, input_forget=1, clip=1.5),
    "gru": layer("GRU", 3, LENGTHS, linear_before_reset=1),
    "rnn": layer(
        "RNN", 1, activations=["HardSigmoid", "LeakyRelu"], activation_alpha=[0.3, 0.1], activation_beta=[0.4]
    ),
    "scan": case(recurrent_cell, *CELL, backward_since=13),
    "empty scan": case(
        lambda h, x: ops.scan(lambda h, row: (h + row, ops.sin(row)), h, x), CELL[0], CELL[1][:0], backward_since=13
    ),
    "reverse scan": case(lambda x: ops.scan(lambda s, row: (s * row, s), x[0], x, reverse=True), A, backward_since=13),
    "second order": case(second_order, *CELL, since=13),
    "nested loops": case(nested_loops, A, np.int64(3), backward_since=13),
    "no iterations": case(nested_loops, A, np.int64(0), backward_since=13),
    "growing loop": case(growing, A, backward_since=13),
    "branch": case(lambda a, b: ops.cond(a[0, 0] > 0, lambda: (a, a, b * a), lambda: (b, ops.exp(a), a)), A, B),
    "sequences": program(SEQUENCES, normal(3, 2), np.int64(1)),
    "scan outputs": program(SCAN_OUTPUTS, normal(3), np.int64(9), since=9),
    "4-bit weights": program(
        QUANTISED, integers(0, 256, 3, 1, 8, dtype="uint8"), normal(3, 1), normal(2, 13), since=11
    ),
    "integer product": node("MatMulInteger", *integers(0, 256, 2, 5, 5, dtype="uint8"), np.uint8(7)),
}


def build(name, dynamic, dtype="float32"):
    arrays = [a.astype(dtype) if getattr(a, "dtype", None) == "float32" else a for a in CASES[name].arrays]
    graph, outputs = CASES[name].build(arrays, dynamic)
    feeds = {f"x{i}": array for i, array in enumerate(arrays) if f"x{i}" in graph.inputs}
    return graph, feeds, outputs, gradients_of(graph, outputs, graph.inputs.values())


def dropout_in_a_loop():
    graph = load(
        parse("""g (float[N] x) => (float[N] y) {
            iterations = Constant <value = int64 {2}> ()
            y = Loop(iterations, , x) <body = b (int64 i, bool c, float[N] h) => (bool c, float[N] kept) {
                ratio = Constant <value = float {0.5}> ()
                training = Constant <value = bool {1}> ()
                kept = Dropout(h, ratio, training)
            }>
        }""")
    )
    graph.outputs["dx"] = graph.gradients(graph["y"], graph["x"])[0]
    return graph


def half_invalid():
    return load(
        parse("""g (float[6] x, bool c) => (float[2, 3] y) {
            y = If(c) <
                then_branch = t () => (float[2, 3] a) { s = Constant <value_ints = [2, 3]> ()  a = Reshape(x, s) },
                else_branch = e () => (float[2, 3] b) { s = Constant <value_ints = [2, 4]> ()  b = Reshape(x, s) }>
        }""")
    )


# Only quantisers and fake quantisation make these. tests/quantize differentiates them, and saves them in each format.
QDQ_OPS = {"quantize_dequantize", "fake_quantize", "dequantize_channels", "dequantize_blocks", "quantizable"}
# Only a file makes these. The tests of its ops run them, and save them in each format.
FILE_OPS = {"bitcast", "find_leaves"}


def core_ops():
    headers = "".join(
        path.read_text() for name in ("ops", "nn") for path in (Path(__file__).parents[2] / "src" / name).glob("*.h")
    )
    return (
        set(re.findall(r"(\w+)_op\b", " ".join(re.findall(r"extern const OpDef ([^;]+);", headers))))
        - QDQ_OPS
        - FILE_OPS
    )
