"""The kernels that only large float32 operands reach, against PyTorch and NumPy in float64."""

import functools
import itertools
import math
import os

import numpy as np
import pytest
import torch
from torch.nn import functional

import regraft as rg
from regraft import ops

pytestmark = pytest.mark.usefixtures("threads")


def assert_near(got, expected):
    for actual, wanted in zip(got, expected, strict=True):
        wanted = np.asarray(wanted)
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=2e-5 * np.abs(wanted).max())


@pytest.mark.parametrize("seed", range(24))
def test_products_of_every_size_and_orientation(seed):
    rng = np.random.default_rng(seed)
    sizes = [1, 2, 5, 7, 16, 33, 96, 130, 401, 800, 1700]
    m, n, k = rng.choice([triple for triple in itertools.product(sizes, repeat=3) if math.prod(triple) < 5e7])
    batch = [(), (2,), (3, 1)][seed % 3] if m * n * k < 1e7 else ()
    a, b = rng.normal(size=(*batch, m, k)), rng.normal(size=(*batch[: seed % 2 * 2], k, n))
    row, whole = rng.normal(size=n), rng.normal(size=(*batch, m, n))

    for turn_a, turn_b in np.ndindex(2, 2):
        g = rg.Graph()
        feeds = {}

        def operand(array, turned=False, g=g, feeds=feeds):
            stored = np.swapaxes(array, -1, -2) if turned else array
            tensor = g.input(f"x{len(feeds)}", stored.shape)
            feeds[tensor] = stored
            return ops.swapaxes(tensor, -1, -2) if turned else tensor

        def product(turn_a=turn_a, turn_b=turn_b):
            return operand(a, turn_a) @ operand(b, turn_b)

        fetches = [product(), product() + operand(row), -operand(whole) + product(), ops.swapaxes(product(), -1, -2)]
        assert_near(g.run(fetches, feeds), [a @ b, a @ b + row, a @ b - whole, np.swapaxes(a @ b, -1, -2)])


@pytest.mark.parametrize("rows", [1, 7, 13, 32, 49, 170])
@pytest.mark.parametrize("width", [40, 256, 810])
def test_products_with_weights_that_a_loop_keeps_packed(rows, width):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(3, rows, width)), rng.normal(size=(width, width)) / width**0.5]
    xs, w = leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    y = functools.reduce(lambda h, x: torch.tanh(x + h @ w), xs, xs[0])
    seed = rng.normal(size=y.shape)
    expected = [y.detach(), *torch.autograd.grad(y, leaves, torch.tensor(seed))]

    g = rg.Graph()
    xs, w = leaves = [g.input("xs", arrays[0].shape), g.variable("w", arrays[1].astype("f"))]
    _, y = ops.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, ops.tanh(xs[i] + h @ w)), [0, xs[0]])
    assert_near(g.run([y, *g.gradients(y, leaves, seed)], {"xs": arrays[0]}), expected)


@pytest.mark.parametrize("side", [6, 12, 24, 48, 96])
@pytest.mark.parametrize("groups", [1, 12])
def test_convolutions_too_small_and_large_enough_for_threads(side, groups):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(3, 12, side, side)), rng.normal(size=(12, 12 // groups, 5, 5))]
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    y = functional.conv2d(*leaves, padding=1, groups=groups)
    seed = rng.normal(size=y.shape)
    expected = [y.detach(), *torch.autograd.grad(y, leaves, torch.tensor(seed))]

    g = rg.Graph()
    leaves = [g.input("x", arrays[0].shape), g.variable("w", arrays[1].astype("f"))]
    y = ops.conv(*leaves, padding=1, groups=groups)
    assert_near(g.run([y, *g.gradients(y, leaves, seed)], {"x": arrays[0]}), expected)


def residual_block(lib, conv, x, first, bias, second, padding):
    hidden = lib.relu(conv(x, first, padding) + bias)
    return lib.relu(conv(hidden, second, 2 - padding) + x)


@pytest.mark.parametrize(
    ("shape", "middle", "padding"),
    [
        ((2, 16, 16, 16), 16, 1),
        ((3, 24, 15, 19), 40, 0),
        ((1, 64, 38, 30), 72, 2),
        ((5, 136, 12, 11), 144, 1),
        ((8, 264, 7, 7), 280, 1),
    ],
)
def test_winograd_convolutions_and_their_epilogues(shape, middle, padding):
    rng = np.random.default_rng(0)

    def kernels(*channels):
        # Just off the grid, and without zeros: such weights would get the plain sum.
        return rng.choice([-2, -1, 1, 2], (*channels, 3, 3)) / 8 * (1 + 2**-16)

    # Near this grid no sum is near the kink of a ReLU, so rounding cannot move it across.
    arrays = [
        rng.integers(-2, 3, shape) + 0.0,
        kernels(middle, shape[1]),
        rng.integers(-2, 3, (middle, 1, 1)) + 1 / 16,
        kernels(shape[1], middle),
    ]
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    y = residual_block(torch, lambda x, w, pad: functional.conv2d(x, w, padding=pad), *leaves, padding)
    seed = rng.normal(size=shape) * (y.detach().numpy() > 0.01)
    expected = [y.detach(), *torch.autograd.grad(y, leaves, torch.tensor(seed))]

    g = rg.Graph()
    leaves = [g.input("x", shape), *(g.variable(f"w{i}", array.astype("f")) for i, array in enumerate(arrays[1:]))]
    y = residual_block(ops, lambda x, w, pad: ops.conv(x, w, padding=pad), *leaves, padding)
    assert_near(g.run([y, *g.gradients(y, leaves, seed)], {"x": arrays[0]}), expected)


def inverted_residual(lib, conv, x, widen, bias, spread, narrow, window):
    hidden = lib.relu(conv(x, widen) + bias)
    hidden = lib.relu(conv(hidden, spread, **window, groups=hidden.shape[1]) + bias)
    y = conv(hidden, narrow)
    return y + x if tuple(y.shape) == tuple(x.shape) else y


@pytest.mark.parametrize("seed", range(30))
def test_depthwise_and_pointwise_convolutions(seed):
    rng = np.random.default_rng(seed)
    rank = [2, 2, 1, 2, 3][seed % 5]
    outer, middle = rng.choice([3, 8, 19, 24]), [4, 7, 16, 27, 72, 90, 410][seed % 7]
    kernel, dilation, stride = rng.integers(1, 6, rank), rng.choice([1, 1, 2], rank), rng.choice([1, 1, 2, 3], rank)
    reach = (kernel - 1) * dilation
    padding = reach // 2 if seed % 2 else rng.integers(0, 7, rank)
    image = reach + rng.integers(1, [60, 24, 5][rank - 1], rank)
    stride, padding, dilation = stride.tolist(), padding.tolist(), dilation.tolist()
    ones = (1,) * rank
    # On this grid every sum is exact, and none is at the kink of a ReLU.
    arrays = [
        rng.integers(-2, 3, (rng.integers(1, 4), outer, *image)) + 0.0,
        rng.integers(-2, 3, (middle, outer, *ones)) / 2,
        rng.integers(-2, 3, (middle, *ones)) + 1 / 4,
        rng.integers(-1, 2, (middle, 1, *kernel)) * 2.0,
        rng.normal(size=(outer, middle, *ones)),
    ]
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    y = inverted_residual(
        torch,
        getattr(functional, f"conv{rank}d"),
        *leaves,
        {"stride": stride, "padding": padding, "dilation": dilation},
    )
    upstream = rng.normal(size=y.shape)
    expected = [y.detach(), *torch.autograd.grad(y, leaves, torch.tensor(upstream))]

    g = rg.Graph()
    weights = [g.variable(f"w{i}", array.astype("f")) for i, array in enumerate(arrays[1:])]
    leaves = [g.input("x", arrays[0].shape), *weights]
    y = inverted_residual(ops, ops.conv, *leaves, {"strides": stride, "padding": padding, "dilations": dilation})
    assert_near(g.run([y, *g.gradients(y, leaves, upstream)], {"x": arrays[0]}), expected)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("wanted", [[0], [0, 1], [0, 1, 2]])
@pytest.mark.parametrize(("margins", "value"), [((0, 1, 1, 2), 0), ((2, 0, 3, 0), 0), ((1, 1, 1, 1), 0.5)])
@pytest.mark.parametrize("scaled_axis", [1, 2])
def test_padding_and_scales_beside_a_convolution(channels_last, wanted, margins, value, scaled_axis):
    rng = np.random.default_rng(0)
    left, right, top, bottom = margins
    # The result is as high as it has channels, so that a scale along the wrong axis would fit.
    x, weights = rng.normal(size=(2, 4, 13 - top - bottom, 9)), rng.normal(size=(6, 2, 3, 3))
    scale = np.moveaxis(rng.normal(size=(1, 6, 1, 1)), 1, scaled_axis)
    leaves = [torch.tensor(array, requires_grad=True) for array in (x, weights, scale)]
    y = functional.conv2d(functional.pad(leaves[0], margins, value=value), leaves[1], stride=2, groups=2) * leaves[2]
    upstream = rng.normal(size=y.shape)
    expected = [y.detach(), *torch.autograd.grad(y, [leaves[i] for i in wanted], torch.tensor(upstream))]

    there, back = ((0, 2, 3, 1), (0, 3, 1, 2)) if channels_last else ((0, 1, 2, 3),) * 2
    g = rg.Graph()
    leaves = [g.input("x", x.shape), g.variable("w", weights.astype("f")), g.variable("s", scale.astype("f"))]
    widths = np.array([(0, 0), (0, 0), (top, bottom), (left, right)])[list(there)].tolist()
    padded = ops.pad(leaves[0].transpose(there), widths, constant_values=value)
    y = ops.conv(padded.transpose(back), leaves[1], strides=2, groups=2).transpose(there) * leaves[2].transpose(there)
    y = y.transpose(back)
    assert_near(g.run([y, *g.gradients(y, [leaves[i] for i in wanted], upstream)], {"x": x}), expected)
    g.assign(leaves[2], -scale)
    assert_near([g.run(y, {"x": x})], [-expected[0]])


def test_erfc_keeps_the_digits_of_its_tail():
    x = np.concatenate([np.linspace(-6, 9, 3001), [-np.inf, np.inf, 30, np.nan]]).astype("f")
    g = rg.Graph()
    result = g.run(ops.erfc(g.input("x", x.shape)), {"x": x})
    np.testing.assert_allclose(result, [math.erfc(value) for value in x], rtol=5e-6)


def test_sigmoid_keeps_its_digits_until_it_vanishes():
    x = np.concatenate([np.linspace(-120, 120, 48001), [-np.inf, np.inf, -3e38, 3e38, -0.0, np.nan]]).astype("f")
    g = rg.Graph()
    result = g.run(ops.sigmoid(g.input("x", x.shape)), {"x": x})
    np.testing.assert_allclose(result, torch.sigmoid(torch.tensor(x).double()), rtol=4e-7, atol=2e-45)


def gated(lib, x, row, width):
    """Slices along each axis, of which one is broadcast, read by elementwise ops and by a sum of rows."""
    x = -x
    first, second = x[..., :width], x[..., -width:]
    mixed = lib.tanh(first) * second + row[1 : width + 1]
    return [mixed - lib.sum(mixed, -1, keepdims=True), lib.exp(x[1:, :, 3:]), x[:, 1:] * x[:, :-1], x * x[1:2]]


@pytest.mark.parametrize(
    ("shape", "width"), [((2, 2, 70), 32), ((3, 50, 130), 65), ((4, 3, 2100), 700), ((5, 61, 900), 450)]
)
def test_slices_that_fused_ops_read_in_place(shape, width):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape), rng.normal(size=shape[-1])]
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    ys = gated(torch, *leaves, width)
    seeds = [rng.normal(size=y.shape) for y in ys]
    expected = [*(y.detach() for y in ys), *torch.autograd.grad(ys, leaves, list(map(torch.tensor, seeds)))]

    g = rg.Graph()
    leaves = [g.input(f"x{i}", array.shape) for i, array in enumerate(arrays)]
    ys = gated(ops, *leaves, width)
    assert_near(g.run([*ys, *g.gradients(ys, leaves, seeds)], dict(zip(leaves, arrays))), expected)
    for y, wanted in zip(ys, expected):
        assert_near([g.run(y, dict(zip(leaves, arrays)))], [wanted])


def test_a_fused_relu_keeps_nan(rng):
    g = rg.Graph()
    y = ops.relu(ops.conv(g.input("x", (2, 16, 16, 16)), rng.normal(size=(16, 16, 3, 3)), padding=1))
    x = rng.normal(size=(2, 16, 16, 16))
    x[0, 0, 5, 5] = np.nan
    result = g.run(y, {"x": x})
    assert np.isnan(result[0, :, 4:7, 4:7]).all()
    assert np.isnan(result).sum() == 16 * 9


def normalizations(lib, x, scale, shift):
    """Sums and maxima of rows, with arithmetic on the rows' own numbers in between."""
    amax = getattr(lib, "amax", lib.max)
    centred = x - lib.mean(x, -1, keepdims=True)
    deviation = lib.sqrt(lib.mean(centred * centred, -1, keepdims=True) + shift * shift + 0.1)
    y = lib.softmax(centred / deviation * scale, -1) + lib.log_softmax(x * shift, -1)
    return [y, deviation, lib.tanh(amax(y + x, -1, keepdims=True)) * shift]


@pytest.mark.parametrize("shape", [(16,), (1, 17), (5, 1, 40), (3, 70, 31), (2, 3, 1000), (9, 3000), (5, 67, 300)])
@pytest.mark.parametrize("shifted_axes", [0, 1, 2])
def test_reductions_fused_along_rows(shape, shifted_axes):
    rng = np.random.default_rng(0)
    shift_shape = tuple(size if axis < shifted_axes else 1 for axis, size in enumerate(shape[:-1]))
    arrays = [rng.normal(size=shape), rng.normal(size=shape[-1]), rng.normal(size=(*shift_shape, 1))]
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    ys = normalizations(torch, *leaves)
    seeds = [rng.normal(size=y.shape) for y in ys]
    expected = [*(y.detach() for y in ys), *torch.autograd.grad(ys, leaves, list(map(torch.tensor, seeds)))]

    g = rg.Graph()
    leaves = [g.input(f"x{i}", array.shape) for i, array in enumerate(arrays)]
    ys = normalizations(ops, *leaves)
    assert_near(g.run([*ys, *g.gradients(ys, leaves, seeds)], dict(zip(leaves, arrays))), expected)


@pytest.mark.parametrize("column", [0, 17, 34])
def test_a_fused_maximum_keeps_nan(column):
    g = rg.Graph()
    x = np.ones((2, 35))
    x[0, column] = np.nan
    result = g.run(ops.max(-g.input("x", x.shape), -1, keepdims=True), {"x": x})
    np.testing.assert_array_equal(result, [[np.nan], [-1]])


def test_winograd_weights_are_packed_ahead_of_the_run(rng):
    g = rg.Graph()
    x = rng.standard_normal((2, 64, 16, 16), "f")
    y = ops.conv(g.input("x", x.shape), g.variable("w", rng.standard_normal((64, 64, 3, 3), "f")), padding=1)
    assert "pack_weights" not in [op.op for op in g.compile(y).profile(x)]


@pytest.mark.parametrize(("window", "stride", "groups"), [(1, 1, 1), (3, 1, 1), (3, 2, 1), (3, 1, 40)])
def test_a_relu6_is_part_of_the_convolution(window, stride, groups, rng):
    x, w = (rng.normal(size=shape).astype("float32") for shape in [(2, 40, 21, 23), (40, 40 // groups, window, window)])
    x[0, 0, 5, 5] = np.nan
    g = rg.Graph()
    function = g.compile(ops.conv(g.input("x", x.shape), g.variable("w", w), stride, 0, 1, groups).clip(0, 6))
    expected = torch.nn.functional.conv2d(
        torch.tensor(x).double(), torch.tensor(w).double(), None, stride, 0, 1, groups
    )
    np.testing.assert_allclose(function(x), expected.clamp(0, 6), atol=2e-3)
    is_optimized = os.environ.get("REGRAFT_OPTIMIZE") != "0"
    assert ("clip" not in {each.op for each in function.profile(x)}) == is_optimized
