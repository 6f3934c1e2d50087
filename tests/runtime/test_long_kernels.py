"""Products and convolutions so large that they go in rounds, between which a run can be interrupted."""

import signal

import numpy as np
import pytest
import torch
from torch.nn import functional

import regraft as rg
from regraft import ops
from support import assert_close, evaluate


@pytest.fixture(autouse=True)
def one_thread():
    """Rounds grow with the team."""
    before = rg.get_threads()
    rg.set_threads(1)
    yield
    rg.set_threads(before)


@pytest.mark.parametrize(("batch", "m", "n", "k"), [(1, 700, 800, 9000), (1, 100, 7000, 7001), (5, 1000, 1000, 1000)])
def test_products(batch, m, n, k, rng):
    a, b, row = (rng.integers(-3, 4, shape, "i1").astype("f") for shape in [(batch, k, m), (batch, k, n), n])
    actual = evaluate(lambda a, b, row: ops.swapaxes(a, 1, 2) @ b + row, a, b, row)
    assert_close(actual, a.swapaxes(1, 2) @ b + row, 0)


@pytest.mark.parametrize("size", [3, 5])
def test_convolutions_with_their_epilogues(size, rng):
    shapes = [(4, 256, 180 // size, 180 // size), (256, 256, size, size), (256, 1, 1)]
    arrays = [rng.standard_normal(shape, "f") for shape in shapes]
    seed = rng.standard_normal(shapes[0], "f")
    x, w, bias = leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    y = functional.conv2d(x.relu(), w, padding=size // 2) + bias + x
    expected = [y.detach(), *torch.autograd.grad(y, leaves, torch.tensor(seed))]

    def build(x, w, bias):
        y = ops.conv(ops.relu(x), w, padding=size // 2) + bias + x
        return [y, *y.graph.gradients(y, [x, w, bias], seed)]

    for actual, wanted in zip(evaluate(build, *arrays), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=3e-5 * wanted.abs().max().item())


def test_a_signal_stops_a_single_product():
    """The handler raises at its third call, and would get only one if it had to wait for the end of the op."""
    g = rg.Graph()
    x = g.input("x", (4000, 4000), "int64")
    function, calls = g.compile(x @ x, [x]), iter(range(2))
    function.plan(np.ones(x.shape, "int64"))
    before = signal.signal(signal.SIGVTALRM, lambda *_: next(calls) + 1)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.2, 0.1)
    try:
        with pytest.raises(StopIteration):
            function(np.ones(x.shape, "int64"))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
