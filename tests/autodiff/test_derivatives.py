"""Every core op's derivative against finite differences in float64, to first and second order."""

import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import regraft as rg
from regraft import ops
from support import assert_close, check_gradients, evaluate
from support.arrays import broadcasting_shapes, random_shape
from support.compare import declare, lower
from support.core_cases import QDQ_OPS
from support.devices import DEVICE
from support.models import load_onnx

WITHOUT_DERIVATIVE = {
    *("equal", "less", "less_equal", "bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift"),
    *("shape_of", "iota", "argwhere", "ravel_index", "arg_extreme", "arg_top", "max_pool_indices", "run_key", "mix"),
    *("stop_gradient", "integer_matmul", "bitcast", "find_leaves"),
}
# Lowering or the runtime carries these out, as it does the list ops; test_control_flow.py differentiates through them.
STRUCTURAL = {"if", "while", "fail", "deferred", "layer", "batch_norm", "assign", "step", "move", "suspend"}


class Case(NamedTuple):
    function: Callable
    arrays: list
    # 3 if the first gradient holds an op that no forward pass does, so that it too is differentiated twice.
    order: int = 2


CASES = {}
SERIALS = itertools.count()


def case(*variants):
    """Registers a function that draws a Case: once, or once for each variant."""

    def register(draw):
        for variant in variants:
            CASES[f"{draw.__name__}-{variant}"] = lambda rng, variant=variant: draw(rng, variant)
        if not variants:
            CASES[draw.__name__] = draw

    return register


def normal(rng, shape=None, **limits):
    return rng.standard_normal(random_shape(rng, **limits) if shape is None else shape)


def any_axis(rng, x):
    return int(rng.integers(-x.ndim, x.ndim))


def some_axes(rng, x):
    return tuple(rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)].tolist())


def onnx_case(node, arrays, order=2):
    """For a core op that no public function makes. `node` computes y from a, b, c, ..."""
    types = {"float64": "double", "float32": "float", "int64": "int64", "int32": "int32"}

    def function(*tensors):
        named = dict(zip("abcdef", tensors))
        inputs = [f"{types[x.dtype.name]}[{','.join('?' * x.ndim)}] {name}" for name, x in named.items()]
        model = load_onnx(f"case ({', '.join(inputs)}) => ({types[tensors[0].dtype.name]}[] y) {{ {node} }}")
        graph = tensors[0].graph
        return graph.graft(model, named, scope=f"at{next(SERIALS)}")["y"]

    return Case(function, arrays, order)


DOMAINS = {
    **dict.fromkeys(["negative", "abs", "sign", "floor", "ceil", "round", "relu", "square", "identity"], (-3, 3)),
    **dict.fromkeys(["exp", "expm1", "sin", "cos", "arctan", "sinh", "cosh", "tanh", "arcsinh"], (-3, 3)),
    **dict.fromkeys(["erf", "erfc", "sigmoid", "softplus", "gelu"], (-3, 3)),
    **dict.fromkeys(["tan", "arcsin", "arccos", "arctanh", "log1p"], (-0.9, 0.9)),
    **dict.fromkeys(["sqrt", "log", "arccosh"], (1.1, 4)),
}


@case(*DOMAINS)
def unary(rng, name):
    return Case(getattr(ops, name), [rng.uniform(*DOMAINS[name], random_shape(rng, 0))])


@case("exp", "sqrt")
def chain_rule(rng, name):
    return Case(getattr(ops, name), [rng.uniform(1, 2, random_shape(rng, 1))], order=3)


@case("fft", "rfft", "irfft")
def fourier(rng, name):
    def magnitudes(a, b):
        return ops.abs(getattr(ops, name)(a * b if name == "rfft" else ops.identity(ops.complex(a, b[0]))) + 1j)

    return Case(magnitudes, [normal(rng, (2, 7)), normal(rng, (2, 7))])


@case()
def approximate_gelu(rng):
    return Case(lambda x: ops.gelu(x, approximate=True), [normal(rng)])


@case("add", "subtract", "multiply", "divide", "floor_divide", "mod", "fmod", "power", "maximum", "minimum", "arctan2")
def binary(rng, name):
    shapes = broadcasting_shapes(rng, 2, random_shape(rng, 2, 4))
    a, b = (rng.uniform(0.3, 3, shape) * rng.choice([-1, 1], shape) for shape in shapes)
    return Case(getattr(ops, name), [np.abs(a) if name == "power" else a, b])


@case(2, 3, -1)
def whole_power(rng, exponent):
    return Case(lambda x: x**exponent, [normal(rng) - 4])


@case()
def clip(rng):
    return Case(ops.clip, [normal(rng, shape) for shape in broadcasting_shapes(rng, 3, random_shape(rng, 3, 4, 2))])


@case()
def where(rng):
    mask, a, b = (normal(rng, shape) for shape in broadcasting_shapes(rng, 3, random_shape(rng, 2, 4)))
    return Case(lambda x, y, chosen: ops.where(chosen, x, y), [a, b, mask > 0])


@case("sum", "prod", "max", "min", "mean", "var", "norm", "logsumexp")
def reduction(rng, name):
    x = normal(rng)
    axes, keepdims = some_axes(rng, x), bool(rng.integers(2))
    return Case(lambda t: getattr(ops, name)(t, axes, keepdims), [x])


@case("prod", "cumprod")
def product_with_zeros(rng, name):
    x = normal(rng, (3, 4))
    x[0, 1] = x[1, 0] = x[1, 3] = 0
    return Case(lambda t: getattr(ops, name)(t, 1), [x])


@case("softmax", "log_softmax", "cumsum", "cumprod", "sort", "flip")
def along_an_axis(rng, name):
    x = normal(rng, min_side=2)
    axis = any_axis(rng, x)
    return Case(lambda t: getattr(ops, name)(t, axis), [x])


@case("classes", "weights")
def cross_entropy(rng, labels):
    logits = normal(rng, min_dims=2, min_side=2)
    targets = rng.random(logits.shape) if labels == "weights" else rng.integers(0, logits.shape[-1], logits.shape[:-1])
    return Case(lambda x, y: rg.losses.softmax_cross_entropy(y, x, reduction="none"), [logits, targets])


MOVES = {
    "reshape": lambda x: x.reshape(ops.dim_of(x, -1), -1),
    "transpose": lambda x: ops.moveaxis(x, 0, -1),
    "squeeze": lambda x: ops.squeeze(ops.expand_dims(x, (1, -1)), 1),
    "tile": lambda x: ops.tile(x, (2, 3)),
    "roll": lambda x: ops.roll(x, 3, 1),
    "split": lambda x: ops.split(x, [1], -1)[1],
    "slices": lambda x: x[1:, ::-2] * x[:-1, ::2],
    "picks": lambda x: x[[0, 1, 0, -1], [1, 1, 1, 0]],
    "mask": lambda x: x[x > -0.5],
    "top_k": lambda x: ops.top_k(x, 2)[0],
    "triangles": lambda x: ops.tril(x) + 2 * ops.triu(x, 1),
}


@case(*MOVES)
def move(rng, name):
    return Case(MOVES[name], [normal(rng, min_dims=2, min_side=2)], order=3 if name == "slices" else 2)


@case()
def broadcast_to(rng):
    shape = random_shape(rng, 2, 4)
    return Case(lambda x: ops.broadcast_to(x, (2, *shape)), [normal(rng, broadcasting_shapes(rng, 1, shape)[0])], 3)


@case("concatenate", "stack")
def join(rng, name):
    x = normal(rng)
    axis = any_axis(rng, x)
    other = normal(rng, x.shape) if name == "stack" else np.repeat(x, 2, axis)
    return Case(lambda a, b: getattr(ops, name)([a, b, a], axis), [x, other])


@case("constant", "edge", "reflect", "symmetric", "wrap")
def pad(rng, mode):
    x = normal(rng, min_side=3)
    widths = rng.integers(-1, 5, (x.ndim, 2))
    return Case(lambda t, value: ops.pad(t, widths, mode, value), [x, normal(rng, ())])


@case("take", "take_along_axis")
def gather(rng, name):
    x = normal(rng)
    axis = any_axis(rng, x)
    shape = random_shape(rng, 0, 2) if name == "take" else np.repeat(x, 2, axis).shape
    indices = np.asarray(rng.integers(-x.shape[axis], x.shape[axis], shape))
    return Case(lambda t, i: getattr(ops, name)(t, i, axis), [x, indices])


@case("none", "add", "mul", "max", "min")
def scatter_elements(rng, reduction):
    rows, columns = random_shape(rng, 2, 2, 2)
    arrays = [normal(rng, (rows, columns)), rng.integers(0, columns, (rows, 3)), normal(rng, (rows, 3))]
    return onnx_case(f'y = ScatterElements<axis = 1, reduction = "{reduction}">(a, b, c)', arrays)


@case("none", "add", "mul", "max", "min")
def scatter_rows(rng, reduction):
    x = normal(rng, min_side=2)
    arrays = [x, rng.integers(0, len(x), 4), normal(rng, (4, *x.shape[1:]))]
    column = "last = Constant<value_ints = [1]>() rows = Unsqueeze(b, last)"
    return onnx_case(f'{column} y = ScatterND<reduction = "{reduction}">(a, rows, c)', arrays)


@case("batched", "weights", "vector", "transposed")
def matmul(rng, form):
    m, k, n = random_shape(rng, 3, 3)
    left, right = broadcasting_shapes(rng, 2, random_shape(rng, 1, 2))
    if form == "transposed":
        return Case(lambda a, b: ops.swapaxes(a, -1, -2) @ b.T, [normal(rng, (*left, k, m)), normal(rng, (n, k))])
    second = {"batched": (*right, k, n), "weights": (k, n), "vector": (k,)}[form]
    return Case(ops.matmul, [normal(rng, (2, *left, m, k)), normal(rng, second)])


@case(1, 2, 3)
def conv(rng, rank):
    groups, inputs, outputs = rng.integers(1, 3, 3).tolist()
    kernel, strides, dilations = rng.integers(1, 3, (3, rank))
    padding = rng.integers(0, 3, rank)
    x = normal(rng, (2, groups * inputs, *rng.integers(3, 6, rank)))
    weights = normal(rng, (groups * outputs, inputs, *kernel))
    return Case(lambda a, w: ops.conv(a, w, strides, padding, dilations, groups), [x, weights], order=3)


@case("max_pool", "avg_pool")
def pool(rng, name):
    rank = int(rng.integers(1, 4))
    kernel, strides, padding = rng.integers(2, 4, rank), rng.integers(1, 3, rank), rng.integers(0, 2, rank)
    x = normal(rng, (2, 2, *rng.integers(3, 6, rank)))
    return Case(lambda t: getattr(ops, name)(t, kernel, strides, padding), [x], order=3)


@case("nearest", "linear", "cubic")
def resize(rng, method):
    sizes, antialias = random_shape(rng, 2, 2, 1, 7), method != "nearest" and bool(rng.integers(2))
    return Case(lambda x: ops.resize(x, sizes, method, antialias=antialias), [normal(rng, min_dims=3, max_side=6)], 3)


@case()
def standardize(rng):
    x = normal(rng, min_dims=3, min_side=3)
    return onnx_case("y = InstanceNormalization(a, b, c)", [x, normal(rng, x.shape[1:2]), normal(rng, x.shape[1:2])])


@case("RNN", "GRU", "LSTM")
def recurrent(rng, cell):
    steps, batch, width = random_shape(rng, 3, 3, 2, 3)
    rows = 2 * {"RNN": 1, "GRU": 3, "LSTM": 4}[cell]
    arrays = [normal(rng, shape) for shape in [(steps, batch, width), (2, rows, width), (2, rows, 2), (2, 2 * rows)]]
    arrays += [rng.integers(1, steps + 1, batch, dtype="int32"), normal(rng, (2, batch, 2))]
    return onnx_case(f'y = {cell}<hidden_size = 2, direction = "bidirectional">(a, b, c, d, e, f)', arrays)


@case("linear zeros", "cubic border", "linear reflection")
def grid_sample(rng, variant):
    mode, padding = variant.split()
    arrays = [normal(rng, (2, 2, *random_shape(rng, 2, 2, 2))), rng.uniform(-1.3, 1.3, (2, 2, 3, 2))]
    return onnx_case(
        f'y = GridSample<mode = "{mode}", padding_mode = "{padding}">(a, b)',
        arrays,
        order=2 if padding == "reflection" else 3,
    )


@case()
def grid_sample_on_four_axes(rng):
    arrays = [normal(rng, (1, 2, 2, 3, 2, 2)), rng.uniform(-1.1, 1.1, (1, 1, 2, 1, 1, 4))]
    return onnx_case("y = GridSample(a, b)", arrays, order=3)


@pytest.mark.parametrize("shapes", ["static", "dynamic"])
@pytest.mark.parametrize("name", CASES)
def test_derivatives_match_finite_differences(name, shapes, rng):
    function, arrays, order = CASES[name](rng)
    feeds = declare(rg.Graph(), arrays, dynamic=shapes == "dynamic")
    check_gradients(function(*feeds), feeds, order=order)


@pytest.mark.parametrize("shapes", ["static", "symbolic"])
@pytest.mark.parametrize("name", CASES)
def test_forward_mode_matches_finite_differences(name, shapes, rng):
    """The gradients are among the ys, which reaches the ops that only a backward pass has."""
    function, arrays, _ = CASES[name](rng)
    graph = rg.Graph()
    feeds = declare(graph, arrays, dynamic=shapes == "symbolic")
    directions = {x: rng.standard_normal(array.shape) for x, array in feeds.items() if array.dtype.kind == "f"}
    ys = [function(*feeds)]
    ys += [gradient for gradient in graph.gradients(ops.sin(ys[0]), list(directions)) if gradient is not None]
    ahead, behind = (graph.run(ys, feeds | {x: feeds[x] + h * v for x, v in directions.items()}) for h in (1e-6, -1e-6))
    tangents = graph.jvp(ys, list(directions), list(directions.values()))
    if shapes == "symbolic":
        graph, tangents, feeds = lower(graph, tangents, feeds)
    for tangent, a, b in zip(graph.run(tangents, feeds), ahead, behind, strict=True):
        assert_close(tangent, (a - b) / 2e-6, 1e-5)


def two_orders(function, inputs):
    """The result, and the gradients of the first and of the second order."""
    results = ys = [function(*inputs)]
    xs = [x for x in inputs if x.dtype.kind == "f"]
    for _ in range(2):
        gradients = ys[0].graph.gradients([ops.sin(y + 1) for y in ys], xs)
        ys = [x * 0 if gradient is None else gradient for x, gradient in zip(xs, gradients)]
        results = results + ys
    return results


def of_constants(function, arrays):
    graph = rg.Graph()
    return graph.run(two_orders(function, [graph.constant(array) for array in arrays]))


def with_symbolic_sizes(function, arrays):
    graph = rg.Graph()
    feeds = declare(graph, arrays, dynamic=True)
    graph, tensors, feeds = lower(graph, two_orders(function, list(feeds)), feeds)
    return graph.run(tensors, feeds)


def with_sizes_from_data(function, arrays):
    def build(end, *inputs):
        return two_orders(function, [x[(slice(end),) * x.ndim] for x in inputs])

    return evaluate(build, 99, *arrays)


def in_a_loop_in_a_branch(function, arrays):
    def looped(count, *inputs):
        def once():
            return ops.while_loop(lambda i, _: i < count, lambda i, _: (i + 1, function(*inputs)), (0, zeros))[1]

        zeros = ops.zeros_like(function(*inputs))
        return ops.cond(count > 0, once, lambda: zeros)

    return evaluate(lambda *tensors: two_orders(looped, tensors), 2, *arrays)


def in_float32(function, arrays):
    narrow = [array.astype("float32") if array.dtype.kind == "f" else array for array in arrays]
    return evaluate(lambda *tensors: two_orders(function, tensors), *narrow)


@pytest.mark.parametrize("name", CASES)
def test_derivatives_are_the_same_in_every_setting(name, rng):
    """The test above vouches for the plain setting. The others fold, specialise, tape or vectorise differently."""
    function, arrays, _ = CASES[name](rng)
    plain = evaluate(lambda *tensors: two_orders(function, tensors), *arrays)
    for setting in [of_constants, with_symbolic_sizes, with_sizes_from_data, in_a_loop_in_a_branch, in_float32]:
        for actual, expected in zip(setting(function, arrays), plain, strict=True):
            allowed = (1e-9 if actual.dtype == "float64" else 2e-3) * np.abs(expected).max(initial=1)
            np.testing.assert_allclose(
                actual, expected.astype(actual.dtype), 0, allowed, err_msg=setting.__name__, strict=True
            )


@pytest.mark.parametrize("name", CASES)
def test_derivatives_are_the_same_on_a_device(name, rng):
    function, arrays, _ = CASES[name](rng)
    graph = rg.Graph()
    feeds = declare(graph, arrays)
    results = two_orders(function, list(feeds))
    for actual, expected in zip(graph.run(results, feeds, device=DEVICE), graph.run(results, feeds), strict=True):
        allowed = (1e-9 if actual.dtype == "float64" else 2e-3) * np.abs(expected).max(initial=1)
        np.testing.assert_allclose(actual, expected, 0, allowed, strict=True)


def ops_between(graph):
    """The ops with a float result on a path from the graph's inputs to its outputs."""
    nodes = rg.backward_walk(graph.outputs.values(), within=rg.forward_walk(graph.inputs.values()))
    return {node.op for node in nodes if any(output.dtype in ("float64", "complex128") for output in node.outputs)}


def test_the_cases_differentiate_every_core_op_twice(rng):
    sources = "".join(
        path.read_text() for name in ("ops", "nn") for path in (Path(__file__).parents[2] / "src" / name).glob("*.cpp")
    )
    defined = set(re.findall(r'const OpDef \w+_op\b[^";]*"(\w+)"', sources))
    assert len(defined) == len(re.findall(r"constinit const OpDef ", sources))
    assert defined >= WITHOUT_DERIVATIVE | STRUCTURAL

    reached = {"cast"}  # Between floats it passes through float32, too coarse for differences; see the next test.
    reached.add("dequantize")  # So does this, which test_matmuls.py differentiates twice.
    reached |= QDQ_OPS
    reached.add("space_to_batch")  # Only files have it, and its derivative is that of its decomposition.
    reached |= {"attention", "attention_grad"}  # Only a run makes these; see passes/test_attention.py.
    for draw in CASES.values():
        function, arrays, order = draw(rng)
        graph = rg.Graph()
        inputs = list(declare(graph, arrays))
        y = graph.outputs["y"] = function(*inputs)
        if order == 3:
            graph.outputs.update({f"d{i}": gradient for i, gradient in enumerate(graph.gradients(y, inputs, y))})
        reached |= ops_between(graph) | ops_between(graph.lower())
    assert {op for op in defined - WITHOUT_DERIVATIVE - STRUCTURAL - reached if not op.startswith("list_")} == set()


def derivatives(function, x, count):
    """The first `count` derivatives of an elementwise function at x."""

    def build(t):
        results = [function(t)]
        for _ in range(count):
            results += t.graph.gradients(results[-1], t)
        return results[1:]

    return evaluate(build, x)


def test_a_cast_passes_derivatives_on_in_the_dtype_of_its_input(rng):
    x = normal(rng)
    first, second = derivatives(lambda t: ops.sin(t.astype("float32")), x, 2)
    assert_close(first, np.cos(x), tolerance=1e-6)
    assert_close(second, -np.sin(x), tolerance=1e-6)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (ops.relu, [0.0], [0.0]),
        (ops.abs, [0.0], [0.0]),
        (ops.softplus, [0.0, 800, -800], [0.5, 1, 0]),
        (ops.sigmoid, [800.0, -800], [0.0, 0]),
        (ops.norm, [0.0, 0], [0.0, 0]),
        (ops.max, [2.0, 1, 2], [0.5, 0, 0.5]),
        (ops.logsumexp, [-np.inf, 900], [0.0, 1]),
        (lambda x: ops.maximum(x, 1), [0.0, 1, 2], [0, 0.5, 1]),
        (lambda x: ops.clip(x, 0, 1), [-1.0, 0, 1, 2], [0.0, 1, 1, 0]),
        (lambda x: ops.clip(x, 0, None), [-1.0, 0, 2], [0.0, 1, 1]),
        (lambda x: x**0 + x**1 + x**2, [0.0], [1.0]),
        (lambda x: 0.0**x, [2.0], [0.0]),
        (lambda x: x * ops.stop_gradient(x), [3.0], [3.0]),
    ],
)
def test_derivatives_at_kinks_and_extremes(function, x, expected):
    assert_close(derivatives(function, np.array(x), 1)[0], expected)
    graph = rg.Graph()
    constant = graph.constant(np.array(x))
    assert_close(graph.run(graph.gradients(function(constant), constant)[0]), expected)
