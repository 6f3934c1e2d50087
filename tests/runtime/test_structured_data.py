"""Zeros, ties and whole numbers through the tuned kernels. ReLU and max pooling make a large error of a small one."""

import numpy as np
import pytest
import torch

import regraft as rg
from regraft import ops
from support import assert_close, evaluate
from support.arrays import STRUCTURES, structured_array
from support.eager import torch_ops
from support.onnx_models import assert_matches_onnxruntime, one_node


def results_and_gradients(network, x, *weights):
    """regraft's and PyTorch's: the output, and the gradients of its sum."""
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in (x, *weights)]
    y = network(torch_ops, *leaves)
    expected = [y.detach().numpy(), *(gradient.numpy() for gradient in torch.autograd.grad(y.sum(), leaves))]

    g = rg.Graph()
    leaves = [g.input("x", x.shape), *(g.variable(f"w{i}", w.astype("f")) for i, w in enumerate(weights))]
    y = network(ops, *leaves)
    return zip(g.run([y, *g.gradients(y, leaves)], {"x": x}), expected, strict=True)


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_small_vgg(structure, has_bias):
    rng = np.random.default_rng(1)
    x = structured_array(rng, (1, 3, 48, 48), structure=structure)
    shapes = [(16, 3, 3, 3), (24, 16, 3, 3), (24, 24, 3, 3)]
    kernels = [rng.standard_normal(shape, "f") / np.float32(shape[1]) for shape in shapes]
    biases = [rng.standard_normal((shape[0], 1, 1), "f") * has_bias for shape in shapes]

    def network(xp, x, *weights):
        def layer(x, i):
            return xp.relu(xp.conv(x, weights[i], 1, 1) + weights[3 + i])

        return xp.max_pool(layer(xp.max_pool(layer(layer(x, 0), 1), 2), 2), 3, 2, 1)

    for actual, wanted in results_and_gradients(network, x, *kernels, *biases):
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-4 * abs(wanted).max())
        assert not actual[wanted == 0].any()


def test_gradients_that_come_from_one_pixel_keep_their_zeros(rng):
    """Adam would move each weight with a trace of a gradient as far as any other."""

    def network(xp, x, w):
        return xp.conv(x, w, 1, 1)[:, :, 13, 6]

    x = structured_array(rng, (1, 32, 24, 24), structure="rectified")
    for actual, wanted in results_and_gradients(network, x, rng.standard_normal((16, 32, 3, 3), "f")):
        np.testing.assert_array_equal(actual == 0, wanted == 0)
        assert_close(actual, wanted.astype("f"), 2e-4)


@pytest.mark.parametrize("is_latent", [False, True])
def test_a_scale_does_not_break_the_ties_of_a_binary_network(is_latent, rng):
    x, latent = np.sign(rng.standard_normal((2, 16, 16, 16), "f")), rng.standard_normal((16, 16, 3, 3), "f")
    scale = rng.uniform(0.5, 1, (16, 1, 1)).astype("f")
    g = rg.Graph()
    w = ops.sign(g.variable("w", latent)) if is_latent else g.variable("w", np.sign(latent))
    y = ops.conv(g.input("x", x.shape), w, 1, 1) * g.variable("scale", scale)
    sums = torch_ops.conv(torch.tensor(x), torch.tensor(latent).sign(), 1, 1).numpy()
    assert_close(g.run(y, {"x": x}), sums * scale, 0)


def test_a_filter_that_is_assigned_later_is_looked_at_again(rng):
    x = structured_array(rng, (2, 16, 16, 16), structure="rectified")
    g = rg.Graph()
    w = g.variable("w", rng.standard_normal((16, 16, 3, 3), "f"))
    function = g.compile(ops.conv(g.input("x", x.shape), w, 1, 1), ["x"])
    function(x)
    g.assign(w, torch.nn.init.dirac_(torch.empty(16, 16, 3, 3)).numpy())
    assert_close(function(x), x, 0)


def test_a_box_filter_spreads_a_dot_evenly():
    x = np.zeros((2, 16, 16, 16), "f")
    x[0, 3, 7, 4] = 0.7
    y = evaluate(lambda t: ops.conv(t, np.full((16, 16, 3, 3), 1 / 9, "f"), 1, 1), x)
    assert np.unique(y).tolist() == [0, np.float32(0.7) * np.float32(1 / 9)]


@pytest.mark.parametrize("shape", [(37, 45), (9, 1029), (70, 2055)])
def test_equal_columns_have_equal_sums(shape, rng):
    x = np.repeat(rng.standard_normal((shape[0], 1), "f"), shape[1], 1)
    assert np.ptp(evaluate(lambda t: t.sum(0), x)) == 0


@pytest.mark.parametrize("channels", [16, 24, 64])
def test_conv_integer_is_exact(channels, rng):
    x, w = rng.integers(0, 256, (1, channels, 24, 24), "u1"), rng.integers(0, 256, (16, channels, 3, 3), "u1")
    assert_matches_onnxruntime(*one_node("ConvInteger", [x, w, np.uint8(3)], pads=[1, 1, 1, 1]))


def test_matmul_integer_is_exact(rng):
    a, b = rng.integers(200, 256, (130, 1500), "u1"), rng.integers(200, 256, (1500, 140), "u1")
    assert_matches_onnxruntime(*one_node("MatMulInteger", [a, b]))


@pytest.mark.parametrize(("dtype", "most"), [("int32", 2**26), ("int64", 2**56)])
def test_wide_integers_are_never_rounded(dtype, most, rng):
    x, w = rng.integers(-most, most, (2, 3, 8, 8), dtype), rng.integers(-1, 2, (4, 3, 3, 3), dtype)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    for function, expected in [
        (lambda t: ops.conv(t, w), np.einsum("ncyxij,ocij->noyx", windows, w)),
        (lambda t: ops.max_pool(t, 3, 1), windows.max((4, 5))),
        (lambda t: t[..., :3] @ w[0, 0], x[..., :3] @ w[0, 0]),
        (lambda t: t.sum(2), x.sum(2, dtype)),
        (lambda t: ops.resize(t, (16, 8), "nearest"), x.repeat(2, 2)),
    ]:
        assert_close(evaluate(function, x), expected)
