"""What moves into a product or a convolution, against PyTorch in float64."""

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import regraft as rg
from regraft import ops

pytestmark = pytest.mark.usefixtures("threads")


def compare(model, reference, x, *weights):
    """The output alone, with the input's gradient, and with all. Gives the kernels that the first took."""
    leaves = [torch.tensor(array, requires_grad=True) for array in (x, *weights)]
    y = reference(*leaves)
    seed = np.random.default_rng(1).normal(size=y.shape)
    expected = [y.detach().numpy(), *map(np.asarray, torch.autograd.grad(y, leaves, torch.tensor(seed)))]

    g = rg.Graph()
    leaves = [g.input("x", x.shape), *(g.variable(f"w{i}", array.astype("f")) for i, array in enumerate(weights))]
    y = model(*leaves)
    fetches = [y, *g.gradients(y, leaves, seed)]
    for count in (1, 2, len(fetches)):
        for got, wanted in zip(g.run(fetches[:count], {"x": x}), expected[:count], strict=True):
            np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-5 * np.abs(wanted).max())
    return [op.op for op in g.compile(y).profile(x.astype("f"))]


def on_grid(rng, *shape):
    """Sums of these are exact, and with a bias off the grid none is at a kink."""
    return rng.integers(-2, 3, shape) / 2


ACTIVATIONS = {
    "relu": (ops.relu, torch.relu),
    "relu6": (lambda x: ops.clip(x, 0, 6), functional.relu6),
    "tanh": (ops.tanh, torch.tanh),
    "silu": (lambda x: ops.sigmoid(x) * x, functional.silu),
    "hard swish": (lambda x: x * ops.clip(x * (1 / 6) + 0.5, 0, 1), functional.hardswish),
    "hard swish by relu6": (lambda x: x * ops.clip(x + 3, 0, 6) / 6, functional.hardswish),
    "gelu": (ops.gelu, functional.gelu),
    "gelu by tanh": (lambda x: ops.gelu(x, True), lambda x: functional.gelu(x, approximate="tanh")),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(("rows", "depth", "width"), [((70,), 9, 21), ((5, 31), 800, 330), ((3000,), 16, 48)])
def test_activations_of_linear_layers(name, rows, depth, width, rng):
    def network(activation):
        return lambda x, first, bias, second: activation(x @ first + bias) @ second

    weights = on_grid(rng, depth, width), on_grid(rng, width) + 1 / 8, rng.normal(size=(width, 20))
    kernels = compare(*map(network, ACTIVATIONS[name]), on_grid(rng, *rows, depth), *weights)
    assert all("matmul" in kernel or kernel == "reshape" for kernel in kernels)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(
    ("channels", "kernel", "stride"),
    [
        (24, (72, 24, 1, 1), 1),
        (27, (27, 1, 5, 5), 2),
        (3, (20, 3, 3, 3), 2),
        (6, (2, 6, 3, 3), 1),
        (12, (36, 4, 2, 3), 1),
    ],
)
def test_activations_of_convolutions(name, channels, kernel, stride, rng):
    ours, theirs = ACTIVATIONS[name]
    how = {"padding": kernel[2] // 2, "groups": channels // kernel[1]}
    kernels = compare(
        lambda x, w, b: ours(ops.conv(x, w, strides=stride, **how) + b),
        lambda x, w, b: theirs(functional.conv2d(x, w, stride=stride, **how) + b),
        on_grid(rng, 2, channels, 37, 29),
        on_grid(rng, *kernel),
        on_grid(rng, kernel[0], 1, 1) + 1 / 8,
    )
    assert set(kernels) <= {"tuned_conv", "transpose", "reshape"}


@pytest.mark.parametrize("rows", [(17,), (3, 40), (256,)])
def test_packed_weights_follow_their_variable(rows, rng):
    x, first, second = on_grid(rng, *rows, 500), on_grid(rng, 70, 500), on_grid(rng, 70, 500)
    g = rg.Graph()
    weight = g.variable("w", first.astype("f"))
    run = g.compile(g.input("x", x.shape) @ weight.T)
    np.testing.assert_array_equal(run(x), x @ first.T)
    g.assign(weight, second.astype("f"))
    np.testing.assert_array_equal(run(x), x @ second.T)


def test_a_mask_that_is_also_added_to_the_product(rng):
    a, b, c = on_grid(rng, 100, 900), on_grid(rng, 900, 64), on_grid(rng, 100, 64)
    g = rg.Graph()
    gate = -g.input("c", c.shape)
    y = ops.where(gate <= 0, 0, g.input("a", a.shape) @ g.input("b", b.shape) + gate)
    np.testing.assert_array_equal(g.run(ops.sum(y, 0), {"a": a, "b": b, "c": c}), np.where(c >= 0, 0, a @ b - c).sum(0))


@pytest.mark.parametrize(("dtype", "zero_point"), [("uint8", 0), ("uint8", 131), ("int8", 0), ("int8", -128)])
def test_rounding_to_levels_and_back(dtype, zero_point, rng):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 19]>
        rounded (float[1003] x) => (float[1003] y) <float scale = {{0.75}}, {dtype} zero = {{{zero_point}}}> {{
            levels = QuantizeLinear(x, scale, zero)
            y = DequantizeLinear(levels, scale, zero)
        }}""")
    x = np.concatenate([rng.normal(size=501) * 100, np.arange(-250, 250) * 0.375, [np.inf, -np.inf]]).astype("f")
    limits = np.iinfo(dtype)
    expected = (np.clip(np.rint(x / np.float32(0.75)) + zero_point, limits.min, limits.max) - zero_point) * 0.75
    run = rg.load(model).compile("y")
    np.testing.assert_array_equal(run(x), expected)
    assert [op.op for op in run.profile(x)] == ["requantize"]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_of_what_is_not_finite(name):
    x = np.array([np.nan, np.inf, 3e38, -3e38, 0, -3, 3] * 5, "f")
    g = rg.Graph()
    expected = ACTIVATIONS[name][1](torch.tensor(x, dtype=torch.float64))
    np.testing.assert_allclose(g.run(ACTIVATIONS[name][0](g.input("x", x.shape)), {"x": x}), expected, 1e-6, 1e-6)


@pytest.mark.parametrize(("slope", "offset", "top"), [(0.2, 0.5, 1), (1 / 6, 0.4, 1), (1 / 6, 0.5, 2)])
def test_a_gate_that_only_resembles_a_hard_swish(slope, offset, top, rng):
    def gated(lib):
        return lambda x: x * lib.clip(slope * x + offset, 0, top)

    compare(gated(ops), gated(torch), 5 * rng.normal(size=100))


def test_a_batch_norm_after_a_bias(rng):
    def layer(conv):
        return lambda x, w, bias, scale, shift: (conv(x, w) + bias) * scale + shift

    arrays = [rng.normal(size=shape) for shape in ((2, 5, 9, 9), (20, 5, 3, 3), *[(20, 1, 1)] * 3)]
    assert set(compare(layer(ops.conv), layer(functional.conv2d), *arrays)) <= {"tuned_conv", "transpose", "reshape"}


@pytest.mark.parametrize(("axis", "outputs", "is_joined"), [(1, 16, False), (1, 64, True), (2, 4, True)])
@pytest.mark.parametrize("pools", [False, True])
def test_a_layer_that_reads_joined_channels(axis, outputs, is_joined, pools, rng):
    def module(lib, conv, pool):
        def run(x, left, right, w, bias):
            joined = lib.concatenate([conv(x, left), lib.tanh(conv(x, right))], axis)
            return lib.tanh(conv(pool(joined, 2, 2) if pools else joined, w) + bias)

        return run

    widths = (24, 56) if axis == 1 else (40, 40)
    shapes = (3, 8, 20, 18), *((width, 8, 1, 1) for width in widths), (outputs, 80 // axis, 1, 1), (outputs, 1, 1)
    kernels = compare(
        module(ops, ops.conv, ops.max_pool),
        module(torch, functional.conv2d, functional.max_pool2d),
        *(rng.normal(size=shape) / 3 for shape in shapes),
    )
    assert ("concatenate" in kernels) == is_joined


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(40, 20000, 33), (130, 5003, 70), (17, 1537, 200)])
def test_threads_that_share_a_long_sum(dtype, rows, depth, columns, rng):
    a, b, c = (rng.integers(-3, 4, shape).astype(dtype) for shape in ((depth, rows), (depth, columns), (rows, columns)))
    g = rg.Graph()
    x, y, z = (g.input(name, array.shape, dtype) for name, array in zip("abc", (a, b, c), strict=True))
    np.testing.assert_array_equal(g.run(x.T @ y + z, {"a": a, "b": b, "c": c}), a.T @ b + c)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.float64])
@pytest.mark.parametrize(("rows", "widths"), [(9001, (1, 1, 1)), (333, (32, 0, 7, 100)), (3, (5000, 2))])
def test_concatenation_by_bands(dtype, rows, widths, rng):
    parts = [rng.integers(-99, 99, (rows, width, 2)).astype(dtype) for width in widths]
    g = rg.Graph()
    feeds = {g.input(f"x{i}", part.shape, dtype): part for i, part in enumerate(parts)}
    np.testing.assert_array_equal(g.run(ops.concatenate(list(feeds), 1), feeds), np.concatenate(parts, 1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(3, 50, 70), (1, 9000, 16), (2, 7, 11, 1300), (130, 8192), (5, 1, 33, 129)])
def test_sums_of_rows_in_the_loop_that_makes_them(dtype, shape, rng):
    a, b = rng.integers(-3, 4, (2, *shape)).astype(dtype)
    gate = rng.integers(-3, 4, (shape[0], *[1] * (len(shape) - 2), shape[-1])).astype(dtype)
    axes = tuple(range(len(shape) - 1))

    def sums(lib, a, b, gate):
        centred = a - lib.max(a, -1, keepdims=True)
        return [lib.sum(a * b, axes), lib.sum(centred * gate, axes, keepdims=True), lib.sum(b + gate, axes[1:] or axes)]

    g = rg.Graph()
    feeds = {g.input(f"x{i}", x.shape, dtype): x for i, x in enumerate((a, b, gate))}
    for got, expected in zip(g.run(sums(ops, *feeds), feeds), sums(np, a, b, gate), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("width", [4096, 20001])
def test_threads_that_share_long_rows_of_a_scatter(width, rng):
    x, seed, rows = on_grid(rng, 5, width), on_grid(rng, 7, width), np.array([4, 0, 4, -1, 2, 0, 4])
    expected = np.zeros_like(x)
    np.add.at(expected, rows, seed)
    g = rg.Graph()
    table = g.input("x", x.shape)
    np.testing.assert_array_equal(g.run(g.gradients(ops.take(table, rows, 0), [table], seed), {"x": x})[0], expected)


@pytest.mark.parametrize("depth", [2001, 9000])
def test_threads_that_share_a_long_sum_of_levels(depth, rng):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 19]>
        products (uint8[45, {depth}] a, int8[{depth}, 40] b) => (int32[45, 40] whole, float[45, 40] scaled)
        <uint8 za = {{7}}, int8 zb = {{-3}}, float half = {{0.5}}> {{
            whole = MatMulInteger(a, b, za, zb)
            floats = Cast<to = 1>(a)
            weights = DequantizeLinear(b, half, zb)
            scaled = MatMul(floats, weights)
        }}""")
    a, b = rng.integers(0, 20, (45, depth), np.uint8), rng.integers(-20, 20, (depth, 40), np.int8)
    for precision in ("float32", "bfloat16"):
        whole, scaled = rg.load(model).run(["whole", "scaled"], {"a": a, "b": b}, precision=precision)
        np.testing.assert_array_equal(whole, (a.astype(int) - 7) @ (b.astype(int) + 3))
        np.testing.assert_array_equal(scaled, a.astype(int) @ (b.astype(int) + 3) / 2)
