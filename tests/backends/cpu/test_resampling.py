"""The kernels of resizes and samplings, and the layouts that pass through them and through group norms."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import regraft as rg
from regraft import ops
from support import onnx_models

pytestmark = pytest.mark.usefixtures("threads")


def compare(ours, theirs, arrays, dtype="float32"):
    """The result and all gradients, against PyTorch in float64. Returns the results' types of the ops that ran."""
    arrays = [array.astype(dtype) for array in arrays]
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    y = theirs(*leaves)
    seed = np.random.default_rng(0).normal(size=y.shape).astype(dtype)
    expected = [y.detach(), *torch.autograd.grad(y, leaves, torch.tensor(seed).double(), materialize_grads=True)]

    g = rg.Graph()
    inputs = [g.input(f"x{i}", array.shape, dtype) for i, array in enumerate(arrays)]
    y, upstream = ours(*inputs), g.input("seed", seed.shape, dtype)
    gradients = [x * 0 if each is None else each for x, each in zip(inputs, g.gradients(y, inputs, upstream))]
    run = g.compile([y, *gradients], [*inputs, upstream])
    for got, wanted in zip(run(*arrays, seed), expected, strict=True):
        tolerance = 1e-4 if dtype == "float32" else 1e-10
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * wanted.abs().max().item())
    return [(op.op, op.result) for op in run.profile(*arrays, seed)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("channels", [1, 2, 3, 23])
@pytest.mark.parametrize(("image", "outputs"), [((31, 47), (70, 93)), ((5, 1), (1, 3)), ((6, 9, 7), (11, 13, 9))])
@pytest.mark.parametrize(
    ("mode", "outside"), [("bilinear", "zeros"), ("bilinear", "border"), ("nearest", "reflection")]
)
def test_sampling(mode, outside, image, outputs, channels, dtype, rng):
    # Away from the kinks at whole and half pixels, where rounding would decide.
    sizes = np.array(image[::-1])
    positions = (rng.integers(-6, 2 * sizes + 6, (2, *outputs, len(image))) + 0.5) / 2
    arrays = [rng.normal(size=(2, channels, *image)), (2 * positions + 1) / sizes - 1]
    compare(
        lambda x, grid: ops.grid_sample(x, grid, mode, outside),
        lambda x, grid: functional.grid_sample(x, grid, mode, outside, False),
        arrays,
        dtype,
    )


@pytest.mark.parametrize(("channels", "dtype"), [(1, "float32"), (3, "float32"), (9, "float32"), (2, "float64")])
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("outside", ["zeros", "border", "reflection"])
def test_bicubic_sampling(outside, align_corners, channels, dtype, rng):
    for image in [(31, 47), (5, 2), (1, 3)]:
        compare(
            lambda x, grid: ops.grid_sample(x, grid, "bicubic", outside, align_corners),
            lambda x, grid: functional.grid_sample(x, grid, "bicubic", outside, align_corners),
            [rng.normal(size=(2, channels, *image)), rng.normal(scale=2, size=(2, 50, 43, 2))],
            dtype,
        )


@pytest.mark.parametrize("channels", [1, 3, 8])
def test_a_nan_reaches_only_the_samples_around_it(channels):
    x = np.ones((1, channels, 4, 4), "f")
    x[:, :, 0, 0] = np.nan
    grid = np.tile(np.array([[-0.6, -0.6], [0.4, 0.4], [-3, -3], [np.inf, 0], [0, np.nan]], "f"), (1, 7, 1, 1))
    g = rg.Graph()
    image, positions = g.input("x", x.shape), g.input("grid", grid.shape)
    y = ops.grid_sample(image, positions)
    seed = np.broadcast_to(np.array([0, 1, 1, 1, 1], "f"), y.shape)
    samples, dx, dgrid = g.run([y, *g.gradients(y, [image, positions], seed)], {image: x, positions: grid})
    np.testing.assert_allclose(samples, np.broadcast_to([np.nan, 1, 0, 0, 0], y.shape), rtol=1e-6)
    np.testing.assert_allclose(dx.sum((2, 3)), 7, rtol=1e-5)
    np.testing.assert_allclose(dgrid, 0, atol=1e-5)


def between_convolutions(ours, theirs, rng, shape, others=()):
    """With its channels last at both ends, the graph needs no transposition of an image."""
    rank, channels = len(shape) - 2, shape[-1]
    first, last = (0, rank + 1, *range(1, rank + 1)), (0, *range(2, rank + 2), 1)
    conv = getattr(functional, f"conv{rank}d")
    ran = compare(
        lambda x, w, *rest: ops.conv(ours(ops.conv(x.transpose(first), w), *rest), w).transpose(last),
        lambda x, w, *rest: conv(theirs(conv(x.permute(first), w), *rest), w).permute(last),
        [rng.normal(size=shape), rng.normal(size=(channels, channels, *[1] * rank)), *others],
    )
    assert [result for op, result in ran if op == "transpose"] == []


@pytest.mark.parametrize("size", [(26, 40), (7, 9), (13, 51)])
@pytest.mark.parametrize(
    ("ours", "theirs"), [("linear", "bilinear"), ("cubic", "bicubic"), ("nearest", "nearest-exact")]
)
def test_a_resize_keeps_the_channels_last(ours, theirs, size, rng):
    between_convolutions(
        lambda x: ops.resize(x, size, ours),
        lambda x: functional.interpolate(x, size, mode=theirs),
        rng,
        (2, 13, 17, 32),
    )


@pytest.mark.parametrize("groups", [1, 4, 32])
@pytest.mark.parametrize("shape", [(1, 50, 32), (3, 9, 11, 32), (2, 5, 6, 7, 32)])
def test_a_group_norm_keeps_the_channels_last(shape, groups, rng):
    def spelt_out(x, scale):
        """As PyTorch exports it."""
        grouped = x.reshape((shape[0], groups, -1))
        centred = grouped - grouped.mean(-1, keepdims=True)
        normed = centred / ops.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
        return normed.reshape(tuple(x.shape)) * scale.reshape((-1, *[1] * (len(shape) - 2)))

    between_convolutions(
        spelt_out, lambda x, scale: functional.group_norm(x, groups, scale), rng, shape, [rng.normal(size=32)]
    )


@pytest.mark.parametrize("seed", range(60))
def test_reshapes_of_transposed_tensors(seed):
    """Each step regroups the same few factors, and is followed by ops that may work in the layout that it leaves."""
    rng = np.random.default_rng(seed)
    factors = rng.choice([1, 2, 2, 3, 4], 6)

    def grouped():
        return tuple(int(part.prod()) for part in np.split(factors, np.sort(rng.integers(0, 7, rng.integers(1, 4)))))

    shape = grouped()
    g = rg.Graph()
    arrays = {}

    def operand(sizes):
        tensor = g.input(f"x{len(arrays)}", sizes, "float64")
        arrays[tensor] = rng.normal(size=sizes)
        return tensor, arrays[tensor]

    order = rng.permutation(len(shape))
    y, wanted = (-each.transpose(tuple(order.tolist())) for each in operand(tuple(shape[i] for i in np.argsort(order))))
    for _ in range(3):
        shape = grouped()
        y, wanted = y.reshape(shape), wanted.reshape(shape)
        scale, numbers = operand(tuple(size if rng.random() < 0.5 else 1 for size in shape))
        axes = tuple(axis for axis in range(len(shape)) if rng.random() < 0.4) or (-1,)
        y = (y - y.max(axes, keepdims=True)) * scale + y.sum(axes, keepdims=True)
        wanted = (wanted - wanted.max(axes, keepdims=True)) * numbers + wanted.sum(axes, keepdims=True)
    np.testing.assert_allclose(g.run(y, arrays), wanted, rtol=1e-9, atol=1e-9)


def test_the_gradient_of_a_resize_is_batched_without_a_loop(rng):
    x = rng.normal(size=(5, 2, 6, 7))
    leaf = torch.tensor(x, requires_grad=True)
    (wanted,) = torch.autograd.grad(functional.interpolate(leaf, (9, 4), mode="bilinear").sin().sum(), leaf)
    g = rg.Graph()
    dx = ops.vmap(
        lambda row: g.gradients(ops.sin(ops.resize(row, (9, 4), "linear")), [row])[0], g.input("x", x.shape, "float64")
    )
    run = g.compile(dx)
    np.testing.assert_allclose(run(x), wanted, atol=1e-12)
    assert "float64[5, 2, 9, 4]" in [op.result for op in run.profile(x) if op.op == "blend"]


def test_a_symmetric_resize_finds_a_whole_position():
    how = 'mode="nearest", nearest_mode="floor", coordinate_transformation_mode="half_pixel_symmetric"'
    text = f"g (float[1,1,3] x) => (float[1,1,?] y) {{ y = Resize<{how}>(x, , scales) }}"
    model = onnx_models.parse(text, 21, scales=np.float32([1, 1, 1.5]))
    onnx_models.assert_matches_onnxruntime(model, {"x": np.float32([[[1, 2, 3]]])})
