"""Running a function of tensors on arrays, and comparing the result with an oracle's."""

import numpy as np

import regraft as rg

TOLERANCES = {"float16": 4e-3, "float32": 2e-5, "float64": 1e-11}


def declare(graph, arrays, dynamic=False):
    """One input for each array, as a dict of feeds. If `dynamic`, the graph is told only their ranks."""
    arrays = [np.asarray(array) for array in arrays]
    shapes = [(None,) * array.ndim if dynamic else array.shape for array in arrays]
    return {graph.input(f"x{i}", shape, array.dtype): array for i, (shape, array) in enumerate(zip(shapes, arrays))}


def lower(graph, tensors, feeds):
    """The same three for the lowered graph. A run lowers for the sizes that it is fed; this leaves them symbolic."""
    graph.outputs.update({f"result{i}": tensor for i, tensor in enumerate(tensors)})
    lowered = graph.lower()
    return lowered, list(lowered.outputs.values()), {lowered[tensor.name]: array for tensor, array in feeds.items()}


def evaluate(function, *arrays, dynamic=False):
    """Runs `function(*tensors)`, and checks that each result has the dtype and shape that its tensor declared."""
    graph = rg.Graph()
    feeds = declare(graph, arrays, dynamic)
    tensors = function(*feeds)
    results = graph.run(tensors, feeds)
    for tensor, result in [(tensors, results)] if isinstance(tensors, rg.Tensor) else zip(tensors, results):
        assert tensor.dtype == result.dtype
        assert len(tensor.shape) == result.ndim
        assert all(size == actual for size, actual in zip(tensor.shape, result.shape) if isinstance(size, int))
    return results


def assert_close(actual, expected, tolerance=None):
    """The same dtype, shape and values: exactly, or for floats within a relative and absolute tolerance."""
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "fc":
        tolerance = TOLERANCES[expected.real.dtype.name] if tolerance is None else tolerance
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(actual, expected)
