"""Where no gradient arrives none leaves, whatever the slope there; and derivatives of that stay right."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import regraft as rg
from regraft import ops
from support import assert_close, evaluate
from support.onnx_export import run, saved

NAN, INF = np.nan, np.inf
# A function in regraft and in PyTorch, and points at which its slope is infinite or NaN.
SINGULAR = {
    "sqrt": (ops.sqrt, torch.sqrt, [0, -1]),
    "rsqrt": (lambda x: 1 / ops.sqrt(x), torch.rsqrt, [0, -1]),
    "reciprocal": (lambda x: 1 / x, torch.reciprocal, [0]),
    "log": (ops.log, torch.log, [0, NAN]),
    "log1p": (ops.log1p, torch.log1p, [-1]),
    "exp": (ops.exp, torch.exp, [1000, NAN]),
    "expm1": (ops.expm1, torch.expm1, [1000]),
    "power": (lambda x: x**0.3 + 2**x + x**x, lambda x: x**0.3 + 2**x + x**x, [0, -0.5, INF]),
    "square": (ops.square, torch.square, [INF, NAN]),
    "quotient": (lambda x: ops.sin(x) / x, lambda x: x.sin() / x, [0, INF]),
    "arcsin": (ops.arcsin, torch.asin, [1, -1, 2]),
    "arccos": (ops.arccos, torch.acos, [1, -1, 2]),
    "arctanh": (ops.arctanh, torch.atanh, [1, -1]),
    "arccosh": (lambda x: ops.arccosh(x + 1), lambda x: (x + 1).acosh(), [0]),
    "arctan2": (lambda x: ops.arctan2(x, x * x), lambda x: torch.atan2(x, x * x), [0]),
    "cosh": (ops.cosh, torch.cosh, [1000]),
    "tanh": (ops.tanh, torch.tanh, [NAN]),
    "sigmoid": (ops.sigmoid, torch.sigmoid, [NAN]),
    "softplus": (ops.softplus, functional.softplus, [NAN]),
    "gelu": (ops.gelu, functional.gelu, [INF, -INF, NAN]),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", SINGULAR)
def test_a_masked_singularity_adds_nothing_to_any_derivative(name, dtype, rng):
    ours, theirs, points = SINGULAR[name]
    # Long enough for the vector loops and their tails.
    good = rng.uniform(0.2, 0.8, 19).astype(dtype)
    x = np.concatenate([points, good, points]).astype(dtype)
    mask = np.pad(np.ones(19, bool), len(points))

    def derivatives(t, chosen):
        y = ops.where(chosen, ours(t), 0)
        (first,) = t.graph.gradients(y, t)
        return [first, *t.graph.jvp(y, t, 1), *t.graph.gradients(first, t), *t.graph.hvp(y, t, 1)]

    t = torch.tensor(good, requires_grad=True)
    (first,) = torch.autograd.grad(theirs(t).sum(), t, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), t)
    for actual, expected in zip(evaluate(derivatives, x, mask), [first, first, second, second], strict=True):
        assert_close(actual, np.pad(expected.detach().numpy(), len(points)), 1e-4)


@pytest.mark.parametrize("name", SINGULAR)
def test_a_gradient_still_depends_on_an_arriving_one_that_is_zero(name, rng):
    ours, theirs, _ = SINGULAR[name]
    x = rng.uniform(0.2, 0.8, 5)

    def slope(t, arriving):
        (leaving,) = t.graph.gradients(ours(t), t, arriving)
        return [*t.graph.gradients(leaving, arriving), *t.graph.jvp(leaving, arriving, 1)]

    t = torch.tensor(x, requires_grad=True)
    theirs(t).sum().backward()
    for actual in evaluate(slope, x, np.zeros(5)):
        assert_close(actual, t.grad.numpy(), 1e-9)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ops.softmax, lambda x: x.softmax(-1)),
        (ops.log_softmax, lambda x: x.log_softmax(-1)),
        (lambda x: ops.logsumexp(x, -1, True), lambda x: x.logsumexp(-1, True)),
        (lambda x: ops.prod(x, -1, True), lambda x: x.prod(-1, True)),
        (lambda x: ops.std(x, -1, True), lambda x: x.std(-1, correction=0, keepdim=True)),
    ],
)
def test_a_masked_row_gets_no_gradient(ours, theirs, rng):
    x = np.vstack([rng.standard_normal((2, 20)), np.full((1, 20), -INF), np.full((1, 20), NAN)]).astype("float32")
    actual = evaluate(lambda t: t.graph.gradients(ops.sin(ours(t)[:2]), t)[0], x)
    t = torch.tensor(x[:2], requires_grad=True)
    theirs(t).sin().sum().backward()
    assert_close(actual, np.pad(t.grad.numpy(), [(0, 2), (0, 0)]))


def test_an_infinite_gradient_is_not_hidden():
    assert evaluate(lambda t: t.graph.gradients(ops.sqrt(t), t)[0], np.float32(0)) == INF
    # The true slope is 1, which the underflow has lost. A 0 would look right.
    assert np.isnan(evaluate(lambda t: t.graph.gradients(ops.log(ops.exp(t)), t)[0], np.float32([-200, 200]))).all()


def attend(x):
    h = x[:, None]
    return functional.scaled_dot_product_attention(h, h, h, attn_mask=(x[:, :, 0] > 0)[:, None, :, None])


EXPORTS = {
    "std": lambda x: x.std(-1),
    "norm": lambda x: torch.linalg.vector_norm(x, 3, dim=-1),
    "normalize": lambda x: functional.normalize(x, dim=-1, eps=0.01),
    "cosine_similarity": lambda x: functional.cosine_similarity(x, x.flip(0) * 2, -1),
    "distances": lambda x: torch.cdist(x, x),
    "log_sigmoid": lambda x: functional.logsigmoid(x * 200 - 200),
    "attention": attend,
    "cross_entropy": lambda x: functional.binary_cross_entropy_with_logits(
        x * 200, x.detach() * 0 + 0.3, reduction="none"
    ),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_has_pytorchs_gradient_on_zeros_also_once_saved(name, rng, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return EXPORTS[name](x)

    x = rng.standard_normal((2, 4, 6)).astype("float32")
    x[:, 1] = 0
    torch.onnx.export(Model(), (torch.tensor(x),), tmp_path / "m.onnx", dynamo=False, input_names=["x"])
    t = torch.tensor(x, requires_grad=True)
    EXPORTS[name](t).sum().backward()

    graph = rg.load(tmp_path / "m.onnx")
    (gradient,) = graph.gradients(list(graph.outputs.values()), "x")
    assert_close(graph.run(gradient, {"x": x}), t.grad.numpy(), 1e-4)
    assert_close(run(saved(graph, outputs={"dx": gradient}), {"x": x})[0], t.grad.numpy(), 1e-4)


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float32])
def test_an_example_that_is_all_padding_can_be_left_out_of_the_loss(mask_dtype, tmp_path):
    """The export gives NaN for it, in both layers."""

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.TransformerEncoderLayer(6, 2, 8, 0.0, "gelu") for _ in range(2))

        def forward(self, x, padding):
            for layer in self.layers:
                x = layer(x, src_key_padding_mask=padding)
            return x

    torch.manual_seed(0)
    model, x = Model(), torch.randn(4, 2, 6, requires_grad=True)
    padding = torch.tensor([[False, False, True, True], [True] * 4])
    padding = padding if mask_dtype is torch.bool else torch.where(padding, -INF, 0)
    options = {"dynamo": False, "do_constant_folding": False, "input_names": ["x", "padding"], "output_names": ["y"]}
    torch.onnx.export(model, (x, padding), tmp_path / "m.onnx", **options)
    model(x, padding)[:, 0].sin().sum().backward()

    graph = rg.load(tmp_path / "m.onnx")
    expected = {"x": x.grad} | {name: weight.grad for name, weight in model.named_parameters() if weight.ndim == 2}
    gradients = graph.gradients(ops.sin(graph["y"][:, 0]), list(expected))
    y, *results = graph.run(["y", *gradients], {"x": x.detach().numpy(), "padding": padding.numpy()})
    assert np.isnan(y[:, 1]).all()
    for actual, wanted in zip(results, expected.values(), strict=True):
        assert_close(actual, wanted.numpy(), 1e-4)


@pytest.mark.parametrize("adds", [False, True])
def test_a_constant_mask_may_hide_a_whole_row(adds, rng):
    visible, x = np.array([[True, False, True], [False] * 3]), rng.standard_normal((3, 3))

    def attention(xp, t, mask):
        scores = (t @ t.T)[:2]
        scores = scores + xp.where(mask, 0 * scores[:1, :1], -INF) if adds else xp.where(mask, scores, -INF)
        return (xp.softmax(scores, -1) @ t)[0]

    actual = evaluate(lambda t: t.graph.gradients(attention(ops, t, t.graph.constant(visible)), t)[0], x)
    t = torch.tensor(x, requires_grad=True)
    attention(torch, t, torch.tensor(visible[[0, 0]])).sum().backward()
    assert_close(actual, t.grad.numpy())


def test_a_deviation_of_zeros_that_is_spelt_out_is_flat_to_second_order(rng):
    x, direction = np.array([[0.0, 0, 0], [1, 2, 4]]), rng.standard_normal((2, 3))
    actual = evaluate(lambda t: t.graph.hvp(ops.sqrt(ops.var(t, 1) * 1.5), t, direction)[0], x)
    _, expected = torch.autograd.functional.hvp(lambda t: t.std(1).sum(), torch.tensor(x), torch.tensor(direction))
    assert_close(actual, expected.numpy())


def test_squares_that_cancel_are_no_norm():
    x = np.array([1.0, 1])
    actual = evaluate(lambda t: t.graph.gradients(ops.sqrt(ops.sum(t * t * [1, -1])), t)[0], x)
    t = torch.tensor(x, requires_grad=True)
    assert_close(actual, torch.autograd.grad((t * t * torch.tensor([1, -1])).sum().sqrt(), t)[0].numpy())


def test_the_logarithm_of_a_probability_does_not_underflow():
    x = np.float32([-200, 0, 200])

    def logarithms(t):
        p = ops.sigmoid(t)
        ys = [ops.log(p), ops.log(ops.softmax(t))]
        ys += [ops.log(ops.exp(t) + ops.exp(t / 2)), ops.log(1 + ops.exp(t))]
        return [*ys, *t.graph.gradients([ys[0], *ys[2:]], t), *t.graph.gradients(ys[1][0], t)]

    t = torch.tensor(x, requires_grad=True)
    ys = [functional.logsigmoid(t), t.log_softmax(0), torch.logaddexp(t, t / 2), functional.softplus(t)]
    expected = [*ys, *torch.autograd.grad((ys[0] + ys[2] + ys[3]).sum(), t), *torch.autograd.grad(ys[1][0], t)]
    for actual, wanted in zip(evaluate(logarithms, x), expected, strict=True):
        assert_close(actual, wanted.detach().numpy())


def test_the_probability_under_a_logarithm_can_still_be_differentiated_against():
    def slope(t):
        p = ops.sigmoid(t)
        return t.graph.gradients(ops.log(p), p)[0]

    assert_close(evaluate(slope, np.float32([0, 1])), 1 + np.exp(np.float32([0, -1])))


@pytest.mark.parametrize("layer", ["matmul", "conv"])
@pytest.mark.parametrize("name", ["log", "reciprocal", "unit"])
def test_padding_that_is_left_out_of_the_loss_spares_the_weights_behind_a_singularity(name, layer, rng):
    ours, theirs, *_ = SINGULAR.get(name) or (
        lambda x: x / ops.norm(x, axis=1, keepdims=True),
        lambda x: x / x.norm(dim=1, keepdim=True),
    )
    good = rng.uniform(0.2, 0.8, (2, 3, 6)).astype("float32")
    weights = rng.normal(size=(3, 3, 2) if layer == "conv" else (3, 3)).astype("float32")
    w = torch.tensor(weights, requires_grad=True)
    features = theirs(torch.tensor(good))
    y = functional.conv1d(features, w) if layer == "conv" else w @ features
    y.sin().sum().backward()

    def gradient(x, w, counted):
        result = ops.conv(ours(x), w) if layer == "conv" else w @ ours(x)
        return x.graph.gradients(ops.where(counted, ops.sin(result), 0), w)

    counted = np.pad(np.ones(y.shape[-1], bool), (0, 3))
    (actual,) = evaluate(gradient, np.pad(good, [(0, 0), (0, 0), (0, 3)]), weights, counted)
    assert_close(actual, w.grad.numpy(), 1e-4)
