"""Random nests of loops and conds, in both of TensorFlow's versions of control flow."""

import os

import numpy as np
import pytest
import tensorflow as tf

import regraft as rg
from support import assert_close
from support.tf_models import Nest, assert_runs_alike, building, dense_gradients, load, run_gradients, v1

# For a bug hunt, raise this.
SEEDS = range(int(os.environ.get("REGRAFT_TEST_NESTS", "10")))
TOLERANCE = 1e-9


def eager_derivatives(nest, x, weight, count):
    """The output, the gradient of its squares, and the gradient of that gradient's squares."""
    sources = [tf.constant(x), tf.constant(weight)]
    zero = tf.UnconnectedGradients.ZERO
    with tf.GradientTape() as outer:
        outer.watch(sources)
        with tf.GradientTape() as inner:
            inner.watch(sources)
            y = nest(*sources, tf.constant(count))
            loss = tf.reduce_sum(y * y)
        first = [tf.convert_to_tensor(g) for g in inner.gradient(loss, sources, unconnected_gradients=zero)]
        penalty = sum(tf.reduce_sum(g * g) for g in first)
    second = [tf.convert_to_tensor(g) for g in outer.gradient(penalty, sources, unconnected_gradients=zero)]
    return [value.numpy() for value in (y, *first, *second)]


def placeholders():
    return [
        v1.placeholder(*spec) for spec in [("float64", [None, 3], "x"), ("float64", [3, 3], "w"), ("int32", [], "n")]
    ]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("control_flow", [1, 2])
def test_values_and_two_orders_of_gradients(control_flow, seed, rng, tmp_path):
    nest = Nest(seed, depth=3)
    with building(control_flow) as session:
        tf.identity(nest(*placeholders()), name="y")
        graph = load(session, tmp_path)
    y, sources = graph["y"], [graph["x"], graph["w"]]
    # A nest need not use the mean of x, which is then an output too.
    assert (set(graph.outputs) - {"Mean"}, y.dtype, y.ndim) == ({"y"}, np.float64, 2)

    def gradients(of):
        return [rg.ops.zeros_like(x) if g is None else g for g, x in zip(graph.gradients(of, sources), sources)]

    first = gradients((y * y).sum())
    second = gradients(sum((g * g).sum() for g in first))
    function = graph.compile([y, *first, *second], ["x", "w", "n"])
    for count in [0, 2, 3]:
        arguments = rng.normal(size=(2, 3)), rng.normal(size=(3, 3)) * 0.7, count
        for actual, expected in zip(function(*arguments), eager_derivatives(nest, *arguments), strict=True):
            assert_close(actual, expected, TOLERANCE)


@pytest.mark.parametrize("seed", SEEDS)
def test_tensorflows_own_gradient_loops_run(seed, rng, tmp_path):
    with building() as session:
        x, weight, count = placeholders()
        y = Nest(100 + seed, depth=2 + seed % 2)(x, weight, count)
        fetches = [y, *dense_gradients(tf.reduce_sum(y * y), [x, weight])]
        graph = load(session, tmp_path)
        for iterations in [0, 2, 3]:
            feeds = {x: rng.normal(size=(2, 3)), weight: rng.normal(size=(3, 3)) * 0.7, count: iterations}
            assert_runs_alike(session, graph, fetches, feeds, TOLERANCE)


@pytest.mark.parametrize("seed", [0, 1, 2, 3])
@pytest.mark.parametrize("control_flow", [1, 2])
def test_tensorflows_own_gradient_can_be_differentiated(control_flow, seed, rng, tmp_path):
    nest = Nest(seed, depth=1)
    with building(control_flow) as session:
        x, weight, count = placeholders()
        y = nest(x, weight, count)
        first = dense_gradients(tf.reduce_sum(y * y), [x, weight])
        tf.add_n([tf.reduce_sum(g * g) for g in first], name="penalty")
        graph = load(session, tmp_path)
    arguments = rng.normal(size=(2, 3)), rng.normal(size=(3, 3)) * 0.7, 3
    second = run_gradients(graph, graph["penalty"], [graph["x"], graph["w"]], dict(zip("xwn", arguments)))
    for actual, expected in zip(second, eager_derivatives(nest, *arguments)[3:], strict=True):
        assert_close(actual, expected, TOLERANCE)
