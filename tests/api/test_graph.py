"""Building, differentiating, walking and editing a graph."""

import numpy as np
import pytest

import regraft as rg
from regraft import ops
from support import assert_close


@pytest.fixture
def graph():
    return rg.Graph()


def test_leaves(graph):
    x = graph.input("x", (None, "width", 3), np.uint8)
    assert (x.name, x.shape, x.dtype, x.node.dialect) == ("x", (None, "width", 3), np.uint8, "core")
    assert (graph.input("any", None).shape, graph["any"].ndim) == (None, None)
    values = [1.5, [1, 2], True, np.float64(1), np.ones(2, "int8")]
    assert [graph.constant(value).dtype for value in values] == ["float32", "int64", "bool", "float64", "int8"]
    w = graph.variable("w", [1, 2], "float64")
    graph.variable("steps", 0, trainable=False)
    assert (list(graph.inputs), graph.weights, w.dtype) == (["x", "any"], {"w": w}, "float64")


def test_stored_values_are_copied_in_and_out(graph):
    array = np.ones(3, "float32")
    leaves = [graph.constant(array), graph.variable("w", array), graph.variable("v", array * 0)]
    graph.assign("v", array)
    array[:] = 7
    for leaf in leaves:
        leaf.value[:] = 8
        graph.run(leaf)[:] = 9
        assert leaf.value.tolist() == graph.run(leaf).tolist() == [1, 1, 1]


def test_outputs_are_an_ordered_mapping(graph):
    x = graph.input("x", ())
    graph.outputs["b"], graph.outputs["a"], graph.outputs["c"] = x + 1, x + 2, x + 3
    graph.outputs["b"] = x * 5
    del graph.outputs["c"]
    assert list(graph.outputs) == ["b", "a"]
    assert graph.run(graph.outputs, {x: 1}) == {"b": 5, "a": 3}
    assert graph["a"] is graph.outputs["a"]


def test_shapes_follow_named_dimensions(graph):
    x = graph.input("x", ("batch", 6))
    assert (x @ np.ones((6, 2)) + x[:, :1]).shape == ("batch", 2)
    assert x.reshape(-1, 2, 3).shape == ("batch", 2, 3)
    assert ops.concatenate([x, x]).shape == (None, 6)
    assert graph.gradients(x.sum(), x)[0].shape == ("batch", 6)


def test_an_input_of_unknown_rank(graph):
    x = graph.input("x", None)
    y = ops.sum(ops.softmax(x) * 0 + x * x, -1)
    run = graph.compile([y, *graph.gradients(y, x)], [x])
    for array in [np.arange(3, dtype="float32"), np.ones((2, 1, 3), "float32")]:
        value, gradient = run(array)
        assert_close(value, (array * array).sum(-1))
        assert_close(gradient, 2 * array)


def test_gradients_are_none_where_no_path_leads(graph):
    x, unused, stopped, compared = (graph.input(name, (2,)) for name in "xusc")
    count = graph.input("count", (), "int32")
    y = ops.where(compared > 0, x, 0) * ops.stop_gradient(stopped) * count + ops.zeros_like(unused)
    gradients = graph.gradients(y, [x, unused, stopped, compared, count, y * 2])
    assert [gradient is None for gradient in gradients] == [False, True, True, True, True, True]


def test_the_deviation_of_equal_values_has_a_gradient_of_zero():
    graph = rg.Graph()
    x = graph.input("x", (2, 2))
    value, slope = graph.run([x.std(1), *graph.gradients(x.std(1), x)], {x: [[3, 3], [1, 5]]})
    assert (value.tolist(), slope.tolist()) == ([0, 2], [[0, 0], [-0.5, 0.5]])


def test_gradients_sum_over_ys_with_their_seeds(graph):
    x, seed = graph.input("x", (2,)), graph.input("seed", (2,))
    ys = [x * x, 3 * x, x, x]
    (gradient,) = graph.gradients(ys, [x], [seed, None, [10, 20], 100])
    by_seed = graph.gradients(gradient, seed)[0]
    assert np.array(graph.run([gradient, by_seed], {x: [1, 2], seed: [5, 7]})).tolist() == [[123, 151], [2, 4]]


def test_gradients_against_inner_tensors_and_constants(graph):
    x, c = graph.input("x", ()), graph.constant(1.0)
    first, twin = x * 2, x * 2
    y = first * 3 + twin * 5 + (first + 0) * c
    gradients = graph.gradients(y, [x, first, twin, c, y, x])
    assert graph.run(gradients, {x: 4}) == [18, 4, 5, 8, 1, 18]


def test_a_view_and_its_source_keep_their_gradients_apart(graph):
    x = graph.input("x", (4,))
    view = ops.identity(x).reshape(2, 2)
    y = view[1].sum() * 10 + x[2] + x[0]
    assert graph.run(graph.gradients(y, x), {x: np.ones(4)})[0].tolist() == [1, 0, 11, 10]
    by_x, by_view = graph.run(graph.gradients(y, [x, view]), {x: np.ones(4)})
    assert (by_x.tolist(), by_view.tolist()) == ([1, 0, 11, 10], [[0, 0], [10, 10]])


def test_gradients_against_a_fed_tensor(graph):
    x = graph.input("x", ())
    inner = x * 2
    assert graph.run(graph.gradients(inner * inner, inner), {inner: 5}) == [10]


def test_gradients_follow_later_edits(graph):
    x = graph.input("x", ())
    inner = x * 2
    gradients = graph.gradients(inner * inner, x)
    assert graph.run(gradients, {x: 1}) == [8]
    graph.replace(inner, x * 3)
    assert graph.run(gradients, {x: 1}) == [18]


def test_replace_reroutes_consumers_and_outputs(graph):
    x = graph.input("x", (4,))
    old, new = x * 2, x[:2] * 10
    graph.outputs["direct"], graph.outputs["after"] = old, old + old
    graph.replace(old, new)
    assert (old.consumers, graph["direct"], graph["after"].shape) == ([], new, (2,))
    assert graph.run("after", {x: [1, 2, 3, 4]}).tolist() == [20, 40]
    graph.replace(new, [1, 2])
    assert graph.run("after").tolist() == [2, 4]


def test_sizes_are_not_frozen_into_nodes(graph):
    x, other = graph.input("x", (2, 3)), graph.input("other", (4, 5))
    y = ops.flip(x.T).mean(0) + ops.dim_of(x, 0)
    graph.replace(x, other)
    array = np.arange(20, dtype="float32").reshape(4, 5)
    assert_close(graph.run(y, {other: array}), np.flip(array.T).mean(0) + 4)


def test_walks(graph):
    x = graph.input("x", ())
    a = ops.sin(x)
    b, c = ops.cos(a), ops.exp(a)
    d = b * c
    nodes = dict(zip("xabcd", (tensor.node for tensor in [x, a, b, c, d])))

    def expect(walked, names):
        assert walked == [nodes[name] for name in names]

    expect(rg.forward_walk(a), "bcd")
    expect(rg.forward_walk(a.node), "abcd")
    expect(rg.forward_walk([a.node], inclusive=False), "bcd")
    expect(rg.forward_walk(x.node, stop_at=[b.node, c]), "xabc")
    expect(rg.forward_walk(x, within=[a.node, c.node]), "ac")
    expect(rg.backward_walk(d), "xabcd")
    expect(rg.backward_walk([b, c], stop_at=a), "bc")
    expect(rg.backward_walk(d.node, inclusive=False, stop_at=[a.node]), "abc")
    expect(rg.backward_walk([]), "")


def test_a_very_deep_graph_needs_no_deep_stack(graph):
    y = x = graph.input("x", (), "float64")
    expected, slope = 1.0, 1.0
    for _ in range(10_000):
        y, expected, slope = ops.sin(y), np.sin(expected), slope * np.cos(expected)
    assert len(rg.backward_walk(y)) == 10_001
    assert_close(np.array(graph.run([y, *graph.gradients(y, x)], {x: 1})), [expected, slope])
