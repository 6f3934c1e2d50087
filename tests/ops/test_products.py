"""Matrix products, convolution, pooling and resizing against NumPy and PyTorch, with their gradients."""

import hypothesis.strategies as st
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings

import regraft as rg
from support import assert_close, evaluate
from support.arrays import NUMBERS, broadcasting_shapes, generators, random_array, shapes, structured_array
from support.onnx_models import one_node, run

DTYPES = st.sampled_from(["float32", "float32", "float64"])


def check_against_torch(ours, theirs, arrays, rng, dynamic=False):
    """Finite differences see only float64, which the tuned float32 kernels do not run. This covers those."""
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    y = theirs(*leaves)
    seed = structured_array(rng, tuple(y.shape), arrays[0].dtype)
    expected = [y, *torch.autograd.grad(y, leaves, torch.tensor(seed, dtype=torch.float64))]

    def build(*tensors):
        result = ours(*tensors)
        return [result, *result.graph.gradients(result, tensors, seed)]

    for actual, value in zip(evaluate(build, *arrays, dynamic=dynamic), expected):
        scale = max(1.0, value.detach().abs().max().item()) if value.numel() else 1.0
        assert_close(actual / scale, (value.detach().numpy() / scale).astype(seed.dtype))


@settings(max_examples=60)
@given(batch=shapes(max_dims=2, max_side=3), sizes=shapes(3, 3), data=st.data(), dynamic=st.booleans(), rng=generators)
def test_matmul(batch, sizes, data, dynamic, rng):
    (m, k, n), (left, right) = sizes, broadcasting_shapes(rng, 2, batch)
    dtype = data.draw(st.sampled_from(NUMBERS[1:]) | DTYPES)
    a = structured_array(rng, data.draw(st.sampled_from([(*left, m, k), (k,)])), dtype)
    b = structured_array(rng, data.draw(st.sampled_from([(*right, k, n), (k,)])), dtype)
    if a.dtype.kind == "f":
        check_against_torch(rg.ops.matmul, torch.matmul, [a, b], rng, dynamic)
    else:
        assert_close(evaluate(rg.ops.matmul, a, b, dynamic=dynamic), a @ b)


@pytest.mark.parametrize("shapes", [[(130, 257), (67, 257)], [(5, 33, 70), (5, 41, 70)], [(4, 1, 300), (200, 300)]])
def test_large_matmul_with_a_transposed_operand(shapes, rng):
    arrays = [random_array(rng, shape) for shape in shapes]
    check_against_torch(lambda a, b: a @ rg.ops.swapaxes(b, -1, -2), lambda a, b: a @ b.mT, arrays, rng)


@pytest.mark.parametrize("equation", ["ij,jk->ik", "bij,bkj", "ii->i", "ii", "i,j->ji", "...i,...i->...", "ab,bc,ca->"])
def test_einsum(equation, rng):
    terms = equation.split("->")[0].replace("...", "xy").split(",")
    sizes = {letter: int(rng.integers(2, 5)) for letter in sorted(set("".join(terms)))}
    arrays = [random_array(rng, [sizes[letter] for letter in term]) for term in terms]
    check_against_torch(lambda *t: rg.ops.einsum(equation, *t), lambda *t: torch.einsum(equation, *t), arrays, rng)


def per_axis(rank, low, high):
    return st.lists(st.integers(low, high), min_size=rank, max_size=rank)


@settings(max_examples=80)
@given(rank=st.integers(1, 3), data=st.data(), dtype=DTYPES, dynamic=st.booleans(), rng=generators)
def test_conv(rank, data, dtype, dynamic, rng):
    kernel, strides, dilations = (data.draw(per_axis(rank, 1, high)) for high in (5 if rank < 3 else 3, 3, 2))
    padding, spare = data.draw(per_axis(rank, 0, 3)), data.draw(per_axis(rank, 0, 6))
    groups, inputs, outputs = data.draw(
        st.sampled_from([(1, 3, 16), (1, 1, 1), (1, 17, 9), (1, 16, 32), (2, 3, 2), (16, 1, 1), (11, 1, 1), (4, 1, 2)])
    )
    image = [max(1, d * (k - 1) + 1 - 2 * p + s) for k, d, p, s in zip(kernel, dilations, padding, spare)]
    x = structured_array(rng, (data.draw(st.integers(1, 3)), groups * inputs, *image), dtype)
    weights = structured_array(rng, (groups * outputs, inputs, *kernel), dtype)
    how = (strides, padding, dilations, groups)
    convolve = getattr(F, f"conv{rank}d")
    check_against_torch(
        lambda a, w: rg.ops.conv(a, w, *how), lambda a, w: convolve(a, w, None, *how), [x, weights], rng, dynamic
    )


def test_conv_takes_single_numbers_and_an_array_of_weights(rng):
    x, weights = random_array(rng, (2, 3, 9, 8)), random_array(rng, (4, 3, 3, 3))
    expected = F.conv2d(torch.tensor(x), torch.tensor(weights), stride=2, padding=1).numpy()
    assert_close(evaluate(lambda t: rg.ops.conv(t, weights, strides=2, padding=1), x), expected, tolerance=1e-4)


def test_an_empty_batch_gives_zero_weight_gradients(rng):
    arrays = [random_array(rng, (0, 3, 6, 6)), random_array(rng, (4, 3, 3, 3))]
    check_against_torch(
        lambda x, w: rg.ops.max_pool(rg.ops.conv(x, w), 2), lambda x, w: F.max_pool2d(F.conv2d(x, w), 2), arrays, rng
    )


@pytest.mark.parametrize("kind", ["max", "avg"])
@settings(max_examples=40)
@given(rank=st.integers(1, 3), data=st.data(), dtype=DTYPES, dynamic=st.booleans(), rng=generators)
def test_pooling(kind, rank, data, dtype, dynamic, rng):
    kernel, strides = data.draw(per_axis(rank, 1, 3)), data.draw(st.none() | per_axis(rank, 1, 3))
    padding = [data.draw(st.integers(0, k // 2)) for k in kernel]
    dilations = data.draw(per_axis(rank, 1, 2 if kind == "max" else 1))
    image = [d * (k - 1) + 1 + s for k, d, s in zip(kernel, dilations, data.draw(per_axis(rank, 0, 5)))]
    x = structured_array(rng, (2, data.draw(st.sampled_from([1, 3, 16, 19])), *image), dtype)
    extra = {"dilation": dilations} if kind == "max" else {"count_include_pad": False}
    check_against_torch(
        lambda t: getattr(rg.ops, f"{kind}_pool")(t, kernel, strides, padding, dilations),
        lambda t: getattr(F, f"{kind}_pool{rank}d")(t, kernel, strides, padding, **extra),
        [x],
        rng,
        dynamic,
    )


@pytest.mark.parametrize(
    ("mode", "options"),
    [("nearest-exact", {})]
    + [
        (mode, options)
        for mode in ["bilinear", "bicubic"]
        for options in [{}, {"align_corners": True}, {"antialias": True}]
    ],
)
@settings(max_examples=12)
@given(image=shapes(2, 2, 1, 9), sizes=shapes(2, 2, 1, 12), dtype=DTYPES, dynamic=st.booleans(), rng=generators)
def test_resize(mode, options, image, sizes, dtype, dynamic, rng):
    method = mode.removeprefix("bi").removesuffix("-exact")

    def ours(x):
        if not dynamic:
            return rg.ops.resize(x, sizes, method, **options)
        return rg.ops.resize(x.transpose(0, 2, 3, 1), sizes, method, axes=(1, 2), **options).transpose(0, 3, 1, 2)

    x = structured_array(rng, (2, 3, *image), dtype)
    check_against_torch(ours, lambda t: F.interpolate(t, sizes, mode=mode, **options), [x], rng, dynamic)


@pytest.mark.parametrize("method", ["linear", "cubic"])
@pytest.mark.parametrize("antialias", [False, True])
def test_a_nan_in_a_resize_goes_where_it_does_in_pytorch(method, antialias, rng):
    x, seed = random_array(rng, (1, 2, 30, 12)), random_array(rng, (1, 2, 13, 29))
    x[0, 0, 11, 5] = seed[0, 1, 4, 17] = np.nan
    leaf = torch.tensor(x, requires_grad=True)
    y = F.interpolate(leaf, (13, 29), mode=f"bi{method}", antialias=antialias)
    expected = [y.detach(), *torch.autograd.grad(y, leaf, torch.tensor(seed))]

    def build(t):
        y = rg.ops.resize(t, (13, 29), method, antialias=antialias)
        return [y, *y.graph.gradients(y, t, seed)]

    for actual, wanted in zip(evaluate(build, x), expected):
        assert_close(actual, wanted.numpy(), 1e-4)


def test_a_nan_at_the_edge_does_not_reach_samples_outside_the_image(rng):
    x, grid = random_array(rng, (1, 2, 5, 5)), random_array(rng, (1, 12, 12, 2))
    x[0, 0, 0, 0] = np.nan
    expected = F.grid_sample(torch.tensor(x), torch.tensor(grid), align_corners=False).numpy()
    assert_close(run(*one_node("GridSample", [x, grid]))[0], expected)
