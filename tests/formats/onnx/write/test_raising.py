"""Every core op, forwards and backwards, is saved at several opsets and run in onnxruntime.

The other side of each comparison is regraft's own kernel, which shares no code with the raising or with onnxruntime.
"""

import numpy as np
import pytest

import regraft as rg
from regraft import ops
from support.compare import assert_close, declare
from support.core_cases import CASES, build, core_ops, dropout_in_a_loop, half_invalid, integers, normal
from support.onnx_export import assert_export_agrees, op_counts, run, saved

# Each is the first or the last of some form of an op.
OPSETS = [9, 10, 11, 13, 16, 18, 28]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", CASES)
def test_forwards_and_backwards(name, dynamic):
    graph, feeds, outputs, gradients = build(name, dynamic)
    for opset in OPSETS if dynamic else (9, 12, 20):
        if opset >= CASES[name].since:
            assert_export_agrees(graph, feeds, outputs, opset, 1e-4)
        if gradients and opset >= CASES[name].backward_since:
            assert_export_agrees(graph, feeds, gradients, opset, 2e-4)


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].arrays[0].dtype == "float32"])
def test_float64_keeps_its_precision(name):
    graph, feeds, outputs, gradients = build(name, True, "float64")
    for opset in (13, 18):
        assert_export_agrees(graph, feeds, outputs, opset, 1e-11)
        assert_export_agrees(graph, feeds, gradients or outputs, opset, 1e-10)


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].since > 9])
def test_an_opset_that_is_too_old_is_refused_with_the_lowest_that_works(name):
    graph, _, outputs, _ = build(name, True)
    lowest = CASES[name].since
    with pytest.raises(rg.UnsupportedError, match=f"opset 9 cannot express .* lowest opset .* is {lowest}$"):
        saved(graph, outputs={f"y{i}": y for i, y in enumerate(outputs)}, opset=9)


DTYPES = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("opset", [11, 18])
def test_other_dtypes(dtype, opset):
    graph = rg.Graph()
    feeds = {
        "x0": integers(0 if dtype[0] in "ub" else -5, 6, 3, 4, dtype=dtype),
        "x1": integers(1, 4, 3, 4, dtype=dtype),
    }
    a, b = declare(graph, feeds.values(), dynamic=True)
    outputs = [ops.equal(a, b), a < b, a <= b, ops.where(a < b, a, b), a.T, a[::-1, 1:], ops.pad(a, 1)]
    outputs += [ops.tile(a, 2), ops.zeros_like(a), ops.sum(a, 0), ops.cumsum(a, 1), ops.take(a, [2, 0], 0)]
    outputs += [ops.scan(lambda s, row: (row, s), a[0], b, reverse=True)[1]]
    if dtype != "uint64":
        outputs += [ops.max(a, 1), ops.argmin(a, 0), ops.sort(a)]
    if dtype != "bool":
        outputs += [
            ops.maximum(a, b),
            a + b,
            a - b,
            a * b,
            a // b,
            a % b,
            -a,
            ops.abs(a),
            ops.sign(a),
            ops.relu(a),
            a @ b.T,
            ops.prod(b, 0),
        ]
    if dtype == "float16":
        outputs += [ops.softmax(a), ops.erfc(a), ops.gelu(a), ops.conv(a[None], b[None, :, :2]), ops.clip(a, 0, 2)]
        outputs += graph.gradients(ops.take(a, [2, 0, 2], 0) * b, [a])
    elif dtype != "bool":
        outputs += [~a, a << b, a >> b]
    assert_export_agrees(graph, feeds, outputs, opset)


EXTREMES = [0, 1e-300, 1e-20, 1e-9, 0.3, 0.5, 1, 1 + 1e-9, 2, 5.5, 6.5, 20, 1e10, 1e200, np.inf, np.nan]


@pytest.mark.parametrize(
    "name",
    ["expm1", "log1p", "sinh", "cosh", "arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh", "erf", "erfc"],
)
def test_composed_functions_are_accurate_from_tiny_to_infinite(name):
    import math

    x = np.array([*EXTREMES, *-np.array(EXTREMES)])
    graph = rg.Graph()
    graph.outputs["y"] = getattr(ops, name)(graph.input("x", (None,), "float64"))
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x) if hasattr(np, name) else np.vectorize(getattr(math, name))(x)
    np.testing.assert_allclose(run(saved(graph), {"x": x})[0], expected, rtol=1e-13)


def test_arctan2_on_the_axes_and_at_infinity():
    y, x = np.meshgrid(*[[0.0, -0.0, 2, -2, np.inf, -np.inf]] * 2)
    graph = rg.Graph()
    graph.outputs["angle"] = ops.arctan2(*declare(graph, [y, x]))
    assert_close(run(saved(graph), {"x0": y, "x1": x})[0], np.arctan2(y, x))


def test_a_backward_pass_sees_the_masks_of_its_forward_pass():
    model = saved(dropout_in_a_loop())
    y, dx = run(model, {"x": np.ones(4000, "float32")})
    assert op_counts(model)["RandomUniform"] == 1
    assert_close(dx, y)
    assert set(y) == {0, 4}
    assert 0.2 < np.mean(y == 4) < 0.3  # Each iteration has a mask of its own.


@pytest.mark.parametrize("opset", [9, 13, 14])
def test_a_reshape_to_symbolic_sizes_may_be_empty(opset):
    graph = rg.Graph()
    x = graph.input("x", ("batch", "steps", 4))
    (dx,) = graph.gradients(ops.tanh(ops.reshape(x, (-1, 4)) @ np.ones((4, 3), "f")), x)
    model = saved(graph, outputs={"dx": dx}, opset=opset)
    for shape in [(2, 3, 4), (0, 3, 4), (2, 0, 4)]:
        assert_close(run(model, {"x": np.zeros(shape, "f")})[0], np.full(shape, 3, "f"))


def test_a_branch_that_is_invalid_fails_only_when_it_is_taken():
    model, x = saved(half_invalid(), opset=13), normal(6)
    assert_close(run(model, {"x": x, "c": True})[0], x.reshape(2, 3))
    with pytest.raises(Exception, match="this_branch_is_invalid"):
        run(model, {"x": x, "c": False})


def test_no_core_op_is_left_out():
    declared = core_ops()
    graphs = [dropout_in_a_loop(), half_invalid()]
    for name in CASES:
        for backwards in (False, True):
            graph, _, outputs, gradients = build(name, True)
            for i, tensor in enumerate(gradients if backwards else outputs):
                graph.outputs[f"result{i}"] = tensor
            graphs.append(graph)
    seen = {node.op.removeprefix("bitwise_") for graph in graphs for node in graph.lower().nodes}
    # No file holds the first four. The others only occur inside the regions of the two graphs above.
    seen |= {"complex", "real", "imag"}  # The case "fourier" has them, until its numbers are split into their parts.
    seen |= {"attention", "attention_grad"}  # Only a run makes these.
    seen.add("space_to_batch")  # See nn/test_space_to_batch.py.
    assert declared - seen <= {"assign", "step", "identity", "stop_gradient", "fail", "mix", "run_key", "suspend"}
    assert len(declared) > 90
