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
from support.memory import DEFINE_PEAK_MIB
from support.models import load_onnx

MIB = 1 << 20


def smallest_budget(g, fetches, feeds, budget=0):
    with pytest.raises(rg.OutOfMemoryError, match="smallest that can be met") as refusal:
        g.run(fetches, feeds, memory_budget=budget)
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


@pytest.mark.parametrize("rows", range(500, 508))
def test_the_short_form_of_the_smallest_budget_works_too(rows):
    g = rg.Graph()
    x = np.ones((rows, 3, 100), "f")
    total = ops.sum(ops.sort(ops.sort(g.input("x", x.shape), 0), 2))
    with pytest.raises(rg.OutOfMemoryError) as refusal:
        g.run(total, {"x": x}, 0)
    assert g.run(total, {"x": x}, re.search(r"bytes \((.*)\)", str(refusal.value))[1]) == x.size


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
        return sum(op.calls for op in profile if op.op == "tuned_matmul" and f"'{tensor.node.name}'" in op.origin)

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


def repeat_eagerly(iterations, step, h):
    for _ in range(iterations):
        h = step(h)
    return h


def repeat_in_graph(iterations, step, h):
    return ops.while_loop(lambda i, h: i < iterations, lambda i, h: (i + 1, step(h)), [0, h])[1]


@pytest.mark.parametrize(("outer", "inner"), [(0, 3), (1, 1), (300, 1), (2, 257), (25, 25)])
@pytest.mark.parametrize("states", ["fewest", "a few more", 130, 250, 10_000])
def test_loops_keep_checkpoints(outer, inner, states):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(64, 8)), rng.normal(size=(8, 8)) / 3
    leaves = [torch.tensor(array, requires_grad=True) for array in (x, w)]
    loss = loops(torch, repeat_eagerly, *leaves, outer, inner)
    expected = torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)

    g = rg.Graph()
    leaves = [g.input("x", x.shape, "float64"), g.variable("w", w)]
    loss = loops(ops, repeat_in_graph, *leaves, g.input("outer", (), "int64"), inner)
    gradients, feeds = g.gradients(loss, leaves), {"x": x, "outer": outer}
    if isinstance(states, str):
        budget = smallest_budget(g, gradients, feeds) + (0 if states == "fewest" else 5 * x.nbytes)
    else:
        budget = states * x.nbytes
    for gradient, wanted in zip(g.run(gradients, feeds, budget), expected):
        np.testing.assert_allclose(gradient, wanted, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("kind", ["counted", "until small", "stacked"])
def test_a_loop_that_outgrows_its_budget_names_one_that_works(kind):
    g = rg.Graph()
    x, iterations = g.input("x", (4096,)), g.input("iterations", (), "int64")
    if kind == "counted":
        y = repeat_in_graph(iterations, ops.sin, x)
    elif kind == "until small":
        y = ops.while_loop(lambda h: h[0] ** 2 * ops.cast(iterations + 3, "float32") > 3, lambda h: (ops.sin(h),), [x])[
            0
        ]
    else:
        y = ops.sum(ops.scan(lambda h, _: (ops.sin(h), ops.sin(h)), x, ops.arange(iterations))[1], 0)
    (gradient,) = g.gradients(y, x)

    def expected(count):
        h = leaf = torch.ones(1, dtype=torch.float64, requires_grad=True)
        states = []
        while h[0] ** 2 * (count + 3) > 3 if kind == "until small" else len(states) < count:
            states.append(h := torch.sin(h))
        return torch.autograd.grad(sum(states) if kind == "stacked" else h, leaf)[0].item()

    short, long = ({x: np.ones(4096, "f"), iterations: count} for count in (2, 600))
    little = smallest_budget(g, gradient, short)
    np.testing.assert_allclose(g.run(gradient, short, little), expected(2), rtol=1e-5)
    needed = smallest_budget(g, gradient, long, little)
    assert little < needed < (2000 if kind == "stacked" else 40) * 4 * 4096
    assert smallest_budget(g, gradient, long, needed - 1) == needed
    np.testing.assert_allclose(g.run(gradient, long, needed), expected(600), rtol=5e-3)


def test_a_run_that_is_tried_again_draws_the_same_numbers_and_assigns_once():
    body = "body = b (int64 i, bool c, float[4096] h) => (bool d, float[4096] o) { d = Identity(c) t = Mul(h, w) "
    body += "u = RandomUniformLike(h) s = Sin(t) o = Add(s, u) }"
    source = f"g (float[4096] x) => (float[4096] y) {{ y = Loop<{body}>(n, go, x) }}"
    trained = []
    for is_tight in (False, True):
        g = load_onnx(source, w=np.full(4096, 0.5, "f"), n=np.array(100), go=np.True_)
        step, feeds = rg.optim.SGD(0.1).minimize(ops.sum(g["y"]), "w"), {"x": np.ones(4096, "f")}
        budget = smallest_budget(g, step, feeds) if is_tight else None
        rg.set_seed(7)
        g.run(step, feeds, budget)
        trained.append(g["w"].value)
    np.testing.assert_array_equal(*trained)
    assert trained[0].std() > 0


def test_sizes_that_depend_on_the_data_count_against_the_budget():
    g = rg.Graph()
    x = g.input("x", (MIB // 4,))
    chosen = x[x > 0]
    total = ops.sum(ops.exp(chosen[:, None] * np.zeros(16, "f")))
    few, every = {x: np.where(np.arange(MIB // 4) < 10, 1, 0)}, {x: np.ones(MIB // 4)}
    assert g.run(total, few, "8MiB") == 160
    needed = smallest_budget(g, total, every, "8MiB")
    assert 16 * MIB <= needed < 40 * MIB
    assert g.run(total, every, needed) == 4 * MIB


def test_a_size_that_takes_more_than_the_budget_to_learn():
    g = rg.Graph()
    x = g.input("x", (4096,))
    products = x[x > 0][:, None] * x
    total, feeds = ops.sum(products[products > 2]), {x: np.where(np.arange(4096) < 10, 2, 1)}
    needed = smallest_budget(g, total, feeds, "8MiB")
    assert needed > 64 * MIB and g.run(total, feeds, needed) == 400
    before = rg.get_limits()["memory"]
    rg.set_limits(memory="256MiB")
    try:
        with pytest.raises(MemoryError, match="needs at least"):
            g.run(total, feeds, "8MiB")
    finally:
        rg.set_limits(memory=before)


def test_the_process_stays_within_the_budget_over_4000_iterations_of_a_mebibyte():
    script = """
        import re, numpy as np, regraft as rg

        g = rg.Graph()
        x = g.input("x", (2**18,))
        _, y = rg.ops.while_loop(lambda i, h: i < 4000, lambda i, h: (i + 1, h - 1e-3 * h * h), [0, x])
        before = peak_mib()
        # Finding out what would do takes none of it: these rows are 4 GiB.
        rows = rg.ops.scan(lambda h, _: (h * h, h), x, rg.ops.arange(g.input("n", (), "int64")))[1]
        try:
            g.run(rows[::-1].sum(), {x: np.zeros(2**18), "n": 4096}, memory_budget="20MiB")
        except MemoryError as error:
            print(re.search(r"can be met is (\\d+)", str(error))[1], peak_mib() - before)
        (gradient,) = g.run(g.gradients(y, x), {x: np.full(2**18, 0.5)}, memory_budget="200MiB")
        print(peak_mib() - before, gradient.min(), gradient.max())
    """
    command = [sys.executable, "-c", DEFINE_PEAK_MIB + textwrap.dedent(script)]
    output = subprocess.run(command, capture_output=True, check=True).stdout
    named, grown_to_tell, grown, *extremes = map(float, output.split())
    assert named > 4096 * MIB and grown_to_tell < 64
    h, slope = 0.5, 1.0
    for _ in range(4000):
        h, slope = h - 1e-3 * h * h, slope * (1 - 2e-3 * h)
    assert grown < 210
    np.testing.assert_allclose(extremes, slope, rtol=1e-3)
