"""Memory budgets: the same gradients as without one, in the memory that was promised."""

import re
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch

import regraft as rg
from regraft import ops
from support.models import load_onnx

MIB = 1 << 20


def smallest_budget(g, fetches, feeds):
    with pytest.raises(rg.OutOfMemoryError, match="smallest that can be met") as refusal:
        g.run(fetches, feeds, memory_budget=0)
    return int(re.search(r"is (\d+) bytes", str(refusal.value))[1])


def random_network(lib, rng, x, weights):
    """Layers that read any of the earlier ones, so that values live across many others."""
    layers = [
        lambda hidden, other: lib.tanh(hidden) + other,
        lambda hidden, other: lib.sigmoid(hidden) * other,
        lambda hidden, other: lib.softmax(hidden, -1) * 8 - lib.tanh(other),
        lambda hidden, other: lib.sin(lib.reshape(lib.reshape(hidden, (-1, 8)) * 0.5, tuple(x.shape))) + other * 0.5,
    ]
    values = [x]
    for weight in weights:
        values.append(layers[rng.integers(len(layers))](values[-1] @ weight, values[rng.integers(len(values))]))
    return lib.sum(values[-1] * values[len(values) // 2])


@pytest.mark.parametrize("seed", range(12))
def test_every_budget_from_the_smallest_up_gives_the_gradients_of_pytorch(seed):
    rng = np.random.default_rng(seed)
    x, *weights = rng.normal(size=(256, 16)), *(rng.normal(size=(16, 16)) / 4 for _ in range(24))
    leaves = [torch.tensor(array, requires_grad=True) for array in (x, *weights)]
    loss = random_network(torch, np.random.default_rng(seed), leaves[0], leaves[1:])
    expected = torch.autograd.grad(loss, leaves)

    g = rg.Graph()
    leaves = [g.input("x", x.shape, "float64"), *(g.variable(f"w{i}", w) for i, w in enumerate(weights))]
    gradients = g.gradients(random_network(ops, np.random.default_rng(seed), leaves[0], leaves[1:]), leaves)
    free = g.compile(gradients).plan(x)
    smallest = smallest_budget(g, gradients, {"x": x})
    assert smallest < 0.6 * free.peak
    assert (free.extra_work, free.is_complete) == (0, True)
    for budget in np.linspace(smallest, free.peak, 5).astype(int):
        function = g.compile(gradients, memory_budget=budget)
        assert function.plan(x).peak <= budget
        for got, wanted in zip(function(x), expected):
            np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-9)
    assert g.compile(gradients, memory_budget=smallest).plan(x).extra_work > 0


def chain(layers, activation=ops.tanh):
    g = rg.Graph()
    hidden = [g.input("x", (512, 64))]
    rng = np.random.default_rng(0)
    for i in range(layers):
        hidden.append(activation(hidden[-1] @ g.variable(f"w{i}", rng.normal(size=(64, 64)).astype("f") / 8)))
    return g, hidden, g.gradients(hidden[-1], list(g.weights.values())), rng.normal(size=(512, 64)).astype("f")


def test_a_chain_needs_one_more_forward_pass_in_twice_the_root_of_its_length():
    g, _, gradients, x = chain(100)
    plan = g.compile(gradients, memory_budget=24 * x.nbytes).plan(x)
    assert 0.1 < plan.extra_work < 0.45


def test_a_dropout_mask_is_the_same_when_it_is_drawn_again():
    layers = " ".join(f"p{i} = MatMul(h{i}, w) t{i} = Tanh(p{i}) h{i + 1} = Dropout(t{i}, rate, on)" for i in range(30))
    x, w = np.ones((512, 64), "f"), np.random.default_rng(0).normal(size=(64, 64)).astype("f") / 8
    source = f"g (float[512, 64] h0) => (float[512, 64] h30) {{ {layers} }}"
    g = load_onnx(source, w=w, rate=np.float32(0.2), on=np.True_)
    gradients = g.gradients("h30", ["h0", "w"])
    assert g.compile(gradients, memory_budget=12 * x.nbytes).plan(x).extra_work > 0.2
    results = []
    for budget in (None, 12 * x.nbytes):
        rg.set_seed(7)
        results.append(g.run(gradients, {"h0": x}, budget))
    for free, bound in zip(*results):
        np.testing.assert_array_equal(free, bound)


def test_kept_tensors_are_not_computed_twice():
    g, hidden, gradients, x = chain(30)
    budget = 20 * x.nbytes

    def calls(tensor, **options):
        profile = g.compile(gradients, memory_budget=budget, **options).profile(x)
        return sum(op.calls for op in profile if op.op == "tanh" and f"'{tensor.node.name}'" in op.origin)

    repeated = [tensor for tensor in hidden[1:10] if calls(tensor) > 1]
    assert repeated
    assert [calls(tensor, keep=repeated) for tensor in repeated] == [1] * len(repeated)
    with pytest.raises(rg.OutOfMemoryError):
        g.run(gradients, {"x": x}, budget, keep=hidden)


def test_budgets_are_bytes_or_text():
    g, _, gradients, x = chain(30)
    plans = [g.compile(gradients, memory_budget=budget).plan(x) for budget in (3 * MIB // 2, "1.5MiB", 1.5 * MIB)]
    assert plans[0].peak == plans[1].peak == plans[2].peak <= 1.5 * MIB
    for budget in ("plenty", -1):
        with pytest.raises(rg.InvalidError, match=str(budget)):
            g.run(gradients, {"x": x}, budget)


def loops(lib, repeat, x, w, outer, inner):
    def step(h):
        return repeat(inner, lambda h: h + 0.01 * lib.tanh(h @ w), lib.sin(h))

    return lib.sum(repeat(outer, step, x) ** 2)


def repeat_eagerly(trips, step, h):
    for _ in range(trips):
        h = step(h)
    return h


def repeat_in_graph(trips, step, h):
    return ops.while_loop(lambda i, h: i < trips, lambda i, h: (i + 1, step(h)), [0, h])[1]


@pytest.mark.parametrize(("outer", "inner"), [(0, 3), (1, 1), (300, 1), (2, 257), (25, 25)])
@pytest.mark.parametrize("states", [130, 250, 10_000])
def test_loops_keep_checkpoints(outer, inner, states):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(64, 8)), rng.normal(size=(8, 8)) / 3
    leaves = [torch.tensor(array, requires_grad=True) for array in (x, w)]
    loss = loops(torch, repeat_eagerly, *leaves, outer, inner)
    expected = torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)

    g = rg.Graph()
    leaves = [g.input("x", x.shape, "float64"), g.variable("w", w)]
    loss = loops(ops, repeat_in_graph, *leaves, g.input("outer", (), "int64"), inner)
    got = g.run(g.gradients(loss, leaves), {"x": x, "outer": outer}, memory_budget=states * x.nbytes)
    for gradient, wanted in zip(got, expected):
        np.testing.assert_allclose(gradient, wanted, rtol=1e-8, atol=1e-10)


def test_a_loop_is_refused_when_it_outgrows_the_budget():
    g = rg.Graph()
    x = g.input("x", (4096,))
    gradient = g.gradients(repeat_in_graph(g.input("trips", (), "int64"), ops.sin, x), x)
    feeds = {x: np.ones(4096, "f"), "trips": 2}
    budget = 16 * 4 * 4096
    np.testing.assert_allclose(g.run(gradient, feeds, budget)[0], np.cos(1) * np.cos(np.sin(1)), rtol=1e-6)
    with pytest.raises(MemoryError, match="needs at least"):
        g.run(gradient, feeds | {"trips": 5000}, budget)


def test_sizes_that_depend_on_the_data_count_against_the_budget():
    g = rg.Graph()
    x = g.input("x", (MIB // 4,))
    chosen = x[x > 0]
    total = ops.sum(ops.exp(chosen[:, None] * np.zeros(16, "f")))
    few = np.where(np.arange(MIB // 4) < 10, 1, 0)
    assert g.run(total, {x: few}, "8MiB") == 160
    with pytest.raises(MemoryError, match="needs at least"):
        g.run(total, {x: np.ones(MIB // 4)}, "8MiB")


def test_the_process_stays_within_the_budget_over_4000_trips_of_a_mebibyte():
    script = """
        import re, numpy as np, regraft as rg

        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024

        g = rg.Graph()
        x = g.input("x", (2**18,))
        _, y = rg.ops.while_loop(lambda i, h: i < 4000, lambda i, h: (i + 1, h - 1e-3 * h * h), [0, x])
        before = peak()
        (gradient,) = g.run(g.gradients(y, x), {x: np.full(2**18, 0.5)}, memory_budget="200MiB")
        print(peak() - before, gradient.min(), gradient.max())
    """
    output = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, check=True).stdout
    grown, *extremes = map(float, output.split())
    h, slope = 0.5, 1.0
    for _ in range(4000):
        h, slope = h - 1e-3 * h * h, slope * (1 - 2e-3 * h)
    assert grown < 210
    np.testing.assert_allclose(extremes, slope, rtol=1e-3)
