"""The gradient of a large matrix that a loop applies to a few rows is gathered over several iterations."""

import numpy as np
import pytest
import torch

import regraft as rg
from regraft import ops
from support import assert_close

WIDTH = 192


def gradient_in_regraft(w, rows):
    g = rg.Graph()
    weights, xs = g.variable("w", w), g.input("xs", (None, rows, WIDTH))
    last, _ = ops.scan(lambda h, x: (ops.tanh(h @ weights + x), ()), g.constant(np.ones((rows, WIDTH), "float32")), xs)
    return g, g.gradients(last, weights)


@pytest.mark.parametrize(("rows", "steps"), [(1, 0), (1, 1), (1, 64), (1, 131), (5, 12), (5, 25), (16, 7)])
def test_with_whole_batches_and_a_remainder(rows, steps, rng):
    w, xs = (rng.normal(size=shape).astype("float32") / 14 for shape in [(WIDTH, WIDTH), (steps, rows, WIDTH)])
    weights, h = torch.tensor(w, dtype=torch.float64, requires_grad=True), torch.ones(rows, WIDTH, dtype=torch.float64)
    for x in torch.from_numpy(xs):
        h = torch.tanh(h @ weights + x)
    (h.sum() + 0 * weights.sum()).backward()
    g, gradients = gradient_in_regraft(w, rows)
    function = g.compile(gradients)
    assert_close(function(xs)[0], weights.grad.numpy().astype("float32"), 1e-4)
    calls = [op.calls for op in function.profile(xs) if "matmul" in op.op and f"[{WIDTH}, {WIDTH}]" in op.result]
    assert sum(calls) == steps // (64 // rows) + 1


def test_a_budget_changes_no_bit(rng):
    w, xs = (rng.normal(size=shape).astype("float32") / 14 for shape in [(WIDTH, WIDTH), (1500, 2, WIDTH)])
    g, gradients = gradient_in_regraft(w, 2)
    assert np.array_equal(g.run(gradients, {"xs": xs}), g.run(gradients, {"xs": xs}, memory_budget="2MiB"))
