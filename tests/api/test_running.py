"""Fetches, feeds and compiled functions."""

import numpy as np
import pytest

import regraft as rg
from regraft import ops
from support import assert_close
from support.models import load_onnx


@pytest.fixture
def graph():
    graph = rg.Graph()
    graph.outputs["y"] = graph.input("x", (None,)) * graph.variable("w", 2.0) + graph.constant(1.0, name="c")
    return graph


def test_results_mirror_the_fetches(graph):
    y = graph["y"]
    results = graph.run({"tuple": (y, "x"), 7: [{"again": y}, y.node], "none": []}, {"x": [1]})
    assert results == {"tuple": ([3], [1]), 7: [{"again": [3]}, None], "none": []}
    assert type(graph.run(y.sum(), {"x": [1]})) is np.ndarray


def test_results_share_memory_with_nothing(graph):
    x = np.ones(3, "float32")
    fetches = ["y", "y", "x", graph["x"].reshape(3, 1), "w", "c"]
    arrays = [x, *graph.run(fetches, {"x": x}), *graph.run(fetches, {"x": x})]
    assert all(array.flags.writeable for array in arrays)
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])
    assert x.tolist() == [1, 1, 1]


def unaligned(values):
    return np.frombuffer(b"\0" + np.array(values, "float32").tobytes(), "float32", offset=1)


@pytest.mark.parametrize(
    "feed",
    [
        [1, 2, 3],
        range(1, 4),
        np.array([1, 2, 3], "float64"),
        np.array([1, 2, 3], "uint8"),
        np.array([1, 2, 3], ">f4"),
        np.array([3, 0, 2, 0, 1], "float32")[::-2],
        unaligned([1, 2, 3]),
    ],
)
def test_feeds_are_converted(graph, feed):
    assert_close(graph.run("y", {"x": feed}), np.array([3, 5, 7], "float32"))


def test_any_tensor_may_be_fed(graph):
    product = graph["y"].node.inputs[0]
    assert graph.run("y", {product: [5, 6]}).tolist() == [6, 7]
    assert graph.run("y", {"x": [1], "w": 10, "c": 5}) == [15]
    assert graph.run("y", {"y": [4]}) == [4]
    assert graph.run("y", {"x": [1]}) == [3]


def test_only_the_needed_inputs_must_be_fed(graph):
    other = graph.input("other", ())
    assert graph.run(other + 1, {other: 1}) == 2
    assert graph.run(other + 1, {other: 1, "x": [1]}) == 2


def test_a_function_takes_any_size_in_the_order_of_its_inputs(graph):
    function = graph.compile({"y": "y"}, ["c", "x"])
    for size in [3, 0, 100, 3]:
        assert_close(function(5, np.ones(size))["y"], np.full(size, 7, "float32"))
    assert graph.compile("y")([1]) == [3]


def test_a_function_keeps_its_structure_and_shares_the_weights(graph):
    function = graph.compile("y", ["x"])
    assert function([1]) == [3]
    graph.replace("x", graph["x"] * 100)
    graph.assign("w", 3)
    graph.assign("c", 4)
    assert function([1]) == [7]
    assert function([1, 2]).tolist() == [7, 10]
    assert graph.run("y", {"x": [1]}) == [304]


def test_what_is_prepared_from_weights_follows_them(rng):
    graph = rg.Graph()
    x, w = graph.input("x", (1, 16, 1, 1)), graph.variable("w", np.zeros((16, 16), "float32"))
    function = graph.compile(ops.conv(x, ops.exp(w).T.reshape(16, 16, 1, 1)).reshape(-1), [x])
    for _ in range(3):
        image, value = rng.standard_normal(16, "float32"), rng.standard_normal((16, 16), "float32")
        graph.assign(w, value)
        assert_close(function(image.reshape(x.shape)), image @ np.exp(value))


def test_sizes_may_be_fed():
    graph = rg.Graph()
    shape = graph.input("shape", (2,), "int64")
    function = graph.compile(ops.reshape(ops.arange(ops.prod(shape)), shape).T, [shape])
    for rows, columns in [(2, 3), (4, 1), (0, 2)]:
        assert_close(function([rows, columns]), np.arange(rows * columns).reshape(rows, columns).T)


def test_a_failed_run_leaves_the_function_usable():
    graph = rg.Graph()
    x, i = graph.input("x", (3,)), graph.input("i", (), "int64")
    function = graph.compile(ops.cumsum(x)[i], [x, i])
    for _ in range(2):
        with pytest.raises(rg.InvalidError, match="index 3 is out of range for an axis of size 3"):
            function([1, 2, 3], 3)
        assert function([1, 2, 3], 2) == 6


def test_the_seed_decides_the_random_numbers():
    model = load_onnx("g () => (float[1000] y) { y = RandomUniform<shape = [1000]>() }")

    def draws(seed):
        rg.set_seed(seed)
        return np.array([model.run("y"), model.run("y")])

    first = draws(1)
    assert (first == draws(1)).all()
    assert (first != draws(2)).mean() > 0.99
    assert (first[0] != first[1]).mean() > 0.99


def test_memory_is_reused_only_once_a_result_is_let_go():
    g = rg.Graph()
    function = g.compile(g.input("x", (100_000,)) + 1)
    kept = [function(np.full(100_000, i, "f")) for i in range(3)]
    address = kept.pop().ctypes.data
    again = function(np.full(100_000, 7, "f"))
    assert again.ctypes.data == address
    del function, g
    assert [set(result) for result in (*kept, again)] == [{1}, {2}, {8}]
