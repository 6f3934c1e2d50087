"""`cond`, `while_loop` and `scan`: their arguments, their edge cases and their errors."""

import subprocess
import sys

import numpy as np
import pytest

import regraft as rg
from regraft import ops
from support import assert_close, check_gradients, evaluate
from support.arrays import random_array
from support.compare import declare
from support.eager import check_like_torch
from support.memory import DEFINE_PEAK_MIB


def repeat(xp, count, step, x):
    return xp.while_loop(lambda i, _: i < count, lambda i, value: (i + 1, step(value)), (0, x))[1]


def test_one_function_serves_every_iteration_count_and_every_order():
    graph = rg.Graph()
    x, n = graph.input("x", (), "float64"), graph.input("n", (), "int64")
    results = [repeat(ops, n, lambda value: value * x, 1.0)]
    for _ in range(3):
        results += graph.gradients(results[-1], x)
    power = graph.compile(results, [x, n])
    for k in [5, 0, 1, 2, 30]:
        polynomial = np.polynomial.Polynomial.basis(k)
        assert_close(np.array(power(1.1, k)), [polynomial.deriv(order)(1.1) for order in range(4)])


def test_newtons_method_is_differentiated_through_its_iterations():
    def root(a):
        y = ops.while_loop(lambda y: ops.max(abs(y * y - a)) > 1e-13, lambda y: (y + a / y) / 2, ops.ones_like(a))
        return [y, *a.graph.gradients(y, a)]

    a = np.array([2.0, 9, 0.3])
    y, slope = evaluate(root, a)
    assert_close(y, np.sqrt(a))
    assert_close(slope, 0.5 / np.sqrt(a), tolerance=1e-9)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_recurrent_network_with_captured_weights(dynamic, reverse, dtype, rng):
    def network(xp, xs, h, u, w):
        def step(state, x):
            state = xp.tanh(x @ u + state @ w)
            return state, state * x[:, :1]

        return xp.scan(step, h, xs, reverse)

    arrays = [random_array(rng, shape, dtype) / 4 for shape in [(7, 2, 3), (2, 16), (3, 16), (16, 16)]]
    check_like_torch(network, *arrays, dynamic=dynamic, weights=2)


def test_convolutions_in_a_loop(rng):
    def network(xp, count, x, w):
        return [repeat(xp, count, lambda image: xp.tanh(xp.conv(image, w, 1, 1)) + x, x)]

    check_like_torch(network, 3, random_array(rng, (2, 8, 6, 6)), random_array(rng, (8, 8, 3, 3)) / 20, weights=1)


@pytest.mark.parametrize("iterations", [0, 1, 3])
def test_variables_that_shrink_swap_or_pass_through(iterations, rng):
    def program(xp, count, x, y, z):
        def body(i, shrinking, a, b, same, ignored):
            return i + 1, shrinking[1:] * shrinking[:-1], b, a * xp.sum(shrinking), same, xp.sin(y)

        return xp.while_loop(lambda i, *_: i < count, body, (0, x, y, z, z, z))[1:]

    check_like_torch(program, iterations, *(rng.uniform(0.5, 1, size) for size in (5, 2, 2)), order=3)


def test_a_variable_that_starts_empty_or_broadcasts(rng):
    def program(xp, x):
        def body(i, seen, total):
            return i + 1, xp.concatenate([seen * 0.5, x[i]]), total * x[i] + 1

        return xp.while_loop(lambda i, *_: i < 3, body, (0, x[0, :0], x[0, :1]))[1:]

    check_like_torch(program, rng.standard_normal((3, 4)))


def test_a_scan_over_no_rows():
    def program(xs, start):
        carry, ys = ops.scan(lambda state, x: (state * x, state + x), start, xs)
        return [carry, ys, *xs.graph.gradients([carry, ys], [xs, start])]

    xs, start = np.zeros((0, 2)), np.array([3.0, 4])
    for dynamic in [False, True]:
        for result, expected in zip(evaluate(program, xs, start, dynamic=dynamic), [start, xs, xs, np.ones(2)]):
            assert_close(result, expected)


def test_arguments_may_be_nested_or_absent(rng):
    a, b = rng.standard_normal((2, 4, 3))

    def program(s, t):
        def step(carry, row):
            return {"count": carry["count"] + 1, "sum": carry["sum"] + row["a"]}, [carry["count"], row["b"][0] * 2]

        carry, (counts, doubled) = ops.scan(step, {"count": 0, "sum": s[0] * 0}, {"a": s, "b": (t,)})
        no_carry, squares = ops.scan(lambda _, row: (None, row * row), None, s)
        total, no_ys = ops.scan(lambda total, row: (total + row.sum(), None), 0.0, t)
        assert (no_carry, no_ys) == (None, None)
        chosen = ops.cond(s[0, 0] > 99, lambda: {"x": s[0, 0], "y": [1]}, lambda: {"y": [t[0, 0]], "x": 2})
        return [carry["count"], carry["sum"], counts, doubled, squares, total, chosen["x"], chosen["y"][0]]

    for result, expected in zip(
        evaluate(program, a, b), [4, a.sum(0), np.arange(4), 2 * b, a * a, b.sum(), 2.0, b[0, 0]]
    ):
        assert_close(result, expected)


def test_only_the_chosen_branch_runs_in_either_direction():
    graph = rg.Graph()
    x, i = graph.input("x", (3,), "float64"), graph.input("i", (), "int64")
    y = ops.cond(i < 3, lambda: ops.sqrt(x[i]), lambda: x[2] * 2)
    run = graph.compile([y, *graph.gradients(y, x)], [x, i])
    assert_close(np.hstack(run([-1, 4, 0], 1)), [2, 0, 0.25, 0])
    assert_close(np.hstack(run([-1, 4, 0], 7)), [0.0, 0, 0, 2])


def test_branches_may_differ_in_size(rng):
    def program(xp, flag, x):
        return [xp.sin(xp.cond(flag, lambda: x[:2] * x[1:3], lambda: xp.concatenate([x, x * x])))]

    for flag in [False, True]:
        check_like_torch(program, flag, rng.standard_normal(4))


def test_a_loop_that_makes_no_iteration_does_not_run_its_body():
    graph = rg.Graph()
    x, table, n = graph.input("x", ()), graph.input("table", (None,)), graph.input("n", (), "int64")
    y = repeat(ops, n, lambda value: value * table[0], x)
    assert graph.run([y, *graph.gradients(y, x)], {x: 2, table: [], n: 0}) == [2, 1]
    with pytest.raises(rg.InvalidError, match="index 0 is out of range"):
        graph.run(y, {x: 2, table: [], n: 1})


def test_an_unused_variable_with_an_infinite_slope_spoils_nothing():
    def program(x):
        _, y, _ = ops.while_loop(lambda i, *_: i < 2, lambda i, a, b: (i + 1, a * x, ops.sqrt(b * x)), (0, x, x * 0))
        return x.graph.gradients(y, x)

    assert evaluate(program, 2.0) == [12]


def test_gradient_descent_inside_a_loop_is_differentiable(rng):
    graph = rg.Graph()
    feeds = declare(graph, [rng.standard_normal(3), rng.standard_normal(3), np.float64(0.1)])
    start, target, rate = feeds

    def descend(w):
        return w - rate * graph.gradients(ops.sum(ops.cosh(w - target)), w)[0]

    end = repeat(ops, 4, descend, start)
    expected = feeds[start]
    for _ in range(4):
        expected = expected - 0.1 * np.sinh(expected - feeds[target])
    assert_close(graph.run(end, feeds), expected)
    check_gradients(end, feeds)


def test_a_loop_follows_assignments_edits_and_grafts():
    model = rg.Graph()
    x, w = model.input("x", ()), model.variable("w", 2.0)
    factor = w + 1
    model.outputs["y"] = repeat(ops, 3, lambda value: value * factor, x)
    assert model.run("y", {x: 1}) == 27
    model.assign(w, 1.0)
    assert model.run("y", {x: 1}) == 8
    model.replace(factor, w * 3)
    assert model.run("y", {x: 1}) == 27

    graph = rg.Graph()
    first = graph.graft(model, {"x": graph.input("a", ())}, scope="first")
    second = graph.graft(model, {"x": first["y"]}, scope="second")
    graph.assign(second["w"], 2.0)
    assert graph.run(graph.gradients(second["y"], ["a", first["w"], second["w"]]), {"a": 1}) == [5832, 17496, 8748]


LONG_LOOPS = """
import resource, numpy as np, regraft as rg
from regraft import ops
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
iterations = 50_000
graph = rg.Graph()
xs = graph.input("xs", (None, 64), "float64")

def add_squares(t, total):
    picked = [xs[t, 1:], xs[t : t + 1, 0], ops.identity(xs).reshape(-1, 8, 8)[t], xs[[t, t], [2, 3]]]
    return t + 1, total + sum((each * each).sum() for each in picked) / 2

looped = ops.while_loop(lambda t, _: t < ops.dim_of(xs, 0), add_squares, (0, 0.0))[1]
scanned = ops.scan(lambda total, x: (total + x * x / 2, total), xs[0] * 0, xs)[1][-1]
(first,) = graph.gradients([looped, scanned], xs)
(second,) = graph.gradients(first, xs)
uses = np.full((iterations, 64), 3)
uses[:, 2:4] += 1
uses[-1] -= 1
for result in graph.run([first, second], {xs: np.ones((iterations, 64))}):
    assert (result == uses).all()
print(peak_mib())
"""


def test_long_loops_stay_linear():
    """Copying the sequence, a tape or a gradient on each iteration would move terabytes."""
    command = [sys.executable, "-c", DEFINE_PEAK_MIB + LONG_LOOPS]
    mebibytes = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    assert int(mebibytes) < 1500


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: ops.cond(x > 0, lambda: x, lambda: x), "a condition must have one element"),
        (lambda x: ops.cond(x[0] > 0, lambda: x, lambda: [x, x]), "same number of tensors"),
        (lambda x: ops.cond(x[0] > 0, lambda: x, lambda: x > 0), r"float32\[3\] in one branch and bool\[3\]"),
        (lambda x: repeat(ops, 2, lambda value: value[None], x), "must keep its dtype and rank"),
        (lambda x: ops.while_loop(lambda a, b: a[0] < 1, lambda a, b: a, (x, x)), "one value for each of loop_vars"),
        (lambda x: ops.while_loop(lambda i: i < 3, lambda i: i + 1, 0), "needs a tensor"),
        (lambda x: ops.scan(lambda state, row: state, x, x), r"must return \(carry, y\)"),
        (lambda x: ops.scan(lambda state, rows: (state, None), x, (x, x[1:])), "differ in length"),
    ],
)
def test_misuse_is_reported_and_leaves_the_graph_usable(build, message):
    graph = rg.Graph()
    x = graph.input("x", (3,))
    with pytest.raises(rg.Error, match=message):
        build(x)
    assert graph.run(x.sum(), {x: [1, 2, 3]}) == 6


def test_an_exception_in_a_body_reaches_the_caller():
    x = rg.Graph().input("x", ())
    with pytest.raises(ZeroDivisionError):
        repeat(ops, 2, lambda value: value + 1 / 0, x)
    assert x.graph.run(x + 1, {x: 1}) == 2


def test_a_tensor_cannot_leave_its_body():
    graph, escaped = rg.Graph(), []
    x = graph.input("x", ())
    repeat(ops, 2, lambda value: escaped.append(value * 2) or value, x)
    for use in [lambda t: t + 1, lambda t: graph.run(t, {x: 1}), lambda t: graph.run(x, {x: 1, t: 1})]:
        with pytest.raises(rg.InvalidError, match="loop"):
            use(escaped[-1])


def test_a_row_that_is_read_in_place_is_never_written_to():
    g = rg.Graph()
    rows, start = g.input("rows", (3, 40)), g.input("start", (), "int64")

    def iteration(i, previous, total):
        return i + 1, rows[i], total + ops.exp(-previous)

    _, last, total = ops.while_loop(lambda i, *_: i < 3, iteration, [start, rows[start], np.zeros(40, "f")])
    x = np.random.default_rng(0).normal(size=(3, 40)).astype("f")
    fed = x.copy()
    results = g.run([last, total], {rows: fed, start: -1})
    np.testing.assert_array_equal(fed, x)
    fed[:] = 0
    np.testing.assert_array_equal(results[0], x[2])
    np.testing.assert_allclose(results[1], np.exp(-x[[2, 2, 0, 1]]).sum(0), rtol=1e-5)
    with pytest.raises(rg.Error, match="index -4 is out of range"):
        g.run(last, {rows: x, start: -4})
