"""`simplify` leaves fewer nodes, and the same values and gradients. So does a `rewrite` to an equal formula."""

import hypothesis
import numpy as np
import onnx
import pytest
from hypothesis import strategies as st

import regraft as rg
from regraft import ops
from support import assert_close
from support.onnx_export import op_counts, run, saved
from support.onnx_models import parse
from support.onnx_oracle import normal

RNG = np.random.default_rng(0)
ARRAYS = {"w": normal(RNG, 4, 4), "b": normal(RNG, 4), "ones": np.ones(4, "float32"), "half": np.float32(0.5)}
ARRAYS |= {"first": np.array([0]), "rest": np.array([2, 2]), "rows": np.array([-1, 4]), "last": np.array([-1])}
ARRAYS |= {"ends": np.array([0, 0, 1, 1])}


def model_of(body, output="float[n, 4]"):
    return parse(f"g (float[n, 4] x) => ({output} y) {{ {body} }}", **ARRAYS)


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("i = Identity(x) c = Cast<to = 1>(i) d = Dropout(c) m = Mul(d, ones) y = Relu(m)", {"Relu": 1}),
        ("a = Exp(x) c = Exp(x) y = Add(a, c) unused = Neg(a)", {"Exp": 1, "Add": 1}),
        ("k = Constant<value = float {2}>() s = Sqrt(k) y = Mul(x, s)", {"Mul": 1}),
        ("t = Transpose(w) p = MatMul(x, t) y = Add(p, b)", {"Gemm": 1}),
        ("p = Gemm(x, w, b) y = Mul(p, half)", {"Gemm": 1}),
        ("t = Transpose(x) u = Transpose(t) y = Relu(u)", {"Relu": 1}),
        (
            "s = Shape(x) n = Gather(s, first) c = Concat<axis = 0>(n, rest) r = Reshape(x, c)"
            " t = Transpose<perm = [1, 0, 2]>(r) u = Transpose<perm = [1, 2, 0]>(t) v = Unsqueeze(u, first)"
            " y = Reshape(v, rows)",
            {"Reshape": 2, "Transpose": 1},
        ),
        ("s = Slice(x, first, last, first) t = Slice(s, first, last, last) y = Pad(t, ends)", {"Slice": 1, "Pad": 1}),
        ("y = Identity(x)", {"Identity": 1}),
        # A weight that is read twice stays one.
        ("t = Transpose(w) p = MatMul(x, t) y = MatMul(p, w)", {"Transpose": 1, "MatMul": 2}),
    ],
)
def test_what_is_left(body, left):
    model, x = model_of(body), normal(RNG, 3, 4)
    graph = rg.load(model)
    graph.simplify()
    assert graph.simplify() == 0
    assert op_counts(saved(graph)) == left
    assert_close(run(saved(graph), {"x": x})[0], run(model, {"x": x})[0], 1e-5)


def test_bodies_are_simplified_and_keep_their_nodes():
    text = """g (float[n, 4] x, bool c) => (float[n, 4] y) { y = If(c) <
        then_branch = t () => (float[n, 4] a) {
            k = Constant<value = int64 {2}>() r = Size(rows) same = Equal(k, r)
            a = If(same) <then_branch = u () => (float[n, 4] e) { i = Identity(x) e = Celu(i) },
                          else_branch = v () => (float[n, 4] f) { f = Neg(x) }> },
        else_branch = e () => (float[n, 4] d) { p = Mul(x, ones) d = Identity(p) }> }"""
    model = parse(text, rows=ARRAYS["rows"], ones=ARRAYS["ones"])
    graph = rg.load(model)
    assert graph.simplify() > 0
    assert op_counts(saved(graph)).keys() - {"Mul", "Identity"} == {"If", "Celu"}
    assert "rows" not in graph
    for holds in (False, True):
        feeds = {"x": normal(RNG, 2, 4), "c": np.array(holds)}
        assert_close(run(saved(graph), feeds)[0], run(model, feeds)[0])


def test_an_unknown_rank_is_not_taken_for_any_other():
    graph = rg.Graph()
    graph.outputs["y"] = ops.identity(graph.input("x", None)) * np.ones(3, "float32")
    graph.simplify({"x": np.ones(3, "float32")})
    assert graph.run("y", {"x": 2}).tolist() == [2, 2, 2]


def test_random_numbers_and_quantised_weights_stay_apart():
    body = "a = RandomNormalLike(x) c = RandomNormalLike(x) d = Sub(a, c) f = DequantizeLinear(q, half) y = Add(d, f)"
    graph = rg.load(parse(f"g (float[n, 4] x) => (float[n, 4] y) {{ {body} }}", q=np.arange(4, dtype="int8"), **ARRAYS))
    graph.simplify()
    assert op_counts(saved(graph)) == {"RandomNormalLike": 2, "Sub": 1, "DequantizeLinear": 1, "Add": 1}


def test_what_shapes_a_gradient_stays():
    graph = rg.Graph()
    x, factor = graph.input("x", (2,)), graph.constant(np.ones(2, "float32"))
    copy = ops.identity(x)
    graph.outputs["y"] = y = ops.stop_gradient(x) * x + copy * factor
    gradients = graph.gradients(y, [x, copy, factor])
    graph.simplify()
    assert [each.tolist() for each in graph.run(gradients, {x: [2, 3]})] == [[3, 4], [1, 1], [2, 3]]


def test_a_model_that_cannot_be_checked_stays_as_it_was(unchanged):
    model = model_of("i = Identity(x) y = Unheard(i)")
    graph = rg.load(model)
    with unchanged(graph), pytest.raises(rg.Error, match=r"not simplified, as it cannot be checked.*verify=False"):
        graph.simplify()
    graph.simplify(verify=False)
    assert op_counts(onnx.load_from_string(graph.to_bytes("onnx"))) == {"Unheard": 1}


def test_a_difference_beyond_the_tolerance_is_refused(unchanged):
    graph = rg.load(model_of("p = Gemm(x, w) y = Mul(p, b)"))
    with unchanged(graph), pytest.raises(rg.InvalidError, match="would differ at"):
        graph.simplify({"x": normal(RNG, 100, 4)}, rtol=0, atol=0)


# Each gives {y} from {a} and {c}, all of shape [n, 4]. {t} starts the names of its own tensors.
STEPS = [
    "{y} = Identity({a})",
    "{y} = Tanh({a})",
    "{y} = Neg({a})",
    "{y} = Add({a}, {c})",
    "{y} = Sub({a}, {c})",
    "{y} = Mul({a}, {c})",
    "{y} = Mul({a}, half)",
    "{y} = Mul(ones, {a})",
    "{y} = Add(b, {a})",
    "{y} = MatMul({a}, w)",
    "{y} = Gemm<transB = 1>({a}, w, b)",
    "{y} = Softmax<axis = 0>({a})",
    "{y} = Softmax<axis = 1>({a})",
    "{t}s = Sigmoid({a}) {y} = Mul({c}, {t}s)",
    "{t}s = Tanh({c}) {t}e = Exp({t}s) {y} = Div({a}, {t}e)",
    "{t}t = Transpose(w) {y} = MatMul({a}, {t}t)",
    "{t}m = ReduceMean({c}, last) {y} = Sub({a}, {t}m)",
    "{t}m = ReduceMean({c}, first) {y} = Sub({a}, {t}m)",
    "{t}t = Transpose({a}) {t}s = Shape({c}) {y} = Reshape({t}t, {t}s)",
    "{t}t = Transpose({a}) {y} = Transpose({t}t)",
    "{t}s = Shape({c}) {t}n = Gather({t}s, first) {t}c = Concat<axis = 0>({t}n, rest) {t}r = Reshape({a}, {t}c)"
    " {t}t = Transpose<perm = [0, 2, 1]>({t}r) {y} = Reshape({t}t, rows)",
    "{t}m = ReduceSum<keepdims = 0>({c}) {t}c = Less({t}m, half)"
    " {y} = If({t}c) <then_branch = t () => (float[n, 4] {t}p)"
    " {{ {t}i = Identity({a}) {t}p = Add({t}i, b) }}, else_branch = e () => (float[n, 4] {t}q) {{ {t}q = Neg({c}) }}>",
]
EQUAL_FORMULAS = [
    (lambda x: x * ops.sigmoid(x), lambda x: x / (1 + ops.exp(-x))),
    (lambda a, b: a + b, lambda a, b: b - -a),
    (lambda a, b: a - b, lambda a, b: -b + a),
    (lambda a, b, c: a * b + c, lambda a, b, c: c + b * a),
    (lambda a, b, c: a * b / c, lambda a, b, c: a / c * b),
    (lambda x: x * 0.5, lambda x: x / 2),
    (lambda x, w, b: x @ w + b, lambda x, w, b: (w.T @ x.T).T + b),
    (lambda x: ops.softmax(x, -1), lambda x: ops.exp(ops.log_softmax(x, -1))),
    (lambda x: x - x.mean(-1, keepdims=True), lambda x: x - x.sum(-1, keepdims=True) / 4),
    (lambda x: x.T, lambda x: ops.swapaxes(x, 0, -1) if x.ndim == 2 else None),
]


def random_model(rng):
    names, lines = ["x"], []
    for i in range(rng.integers(1, 14)):
        a, c = names[-1], names[rng.integers(-min(len(names), 3), 0)]
        lines.append(rng.choice(STEPS).format(y=f"v{i}", a=a, c=c, t=f"t{i}"))
        names.append(f"v{i}")
    return model_of(" ".join(lines) + f" y = Tanh({names[-1]})")


@hypothesis.settings(max_examples=max(120, hypothesis.settings().max_examples))
@hypothesis.given(st.integers(0, 2**32))
def test_values_and_gradients_stay(seed):
    rng = np.random.default_rng(seed)
    model, feeds = random_model(rng), {"x": normal(rng, rng.integers(1, 6), 4) / 2}
    original, graph = rg.load(model), rg.load(model)
    for choice in rng.integers(-4, len(EQUAL_FORMULAS), 4):
        graph.simplify(verify=False) if choice < 0 else graph.rewrite(*EQUAL_FORMULAS[choice])

    expected = run(model, feeds)[0]
    assert_close(graph.run("y", feeds), expected, 1e-3)
    assert_close(run(saved(graph), feeds)[0], expected, 1e-3)
    slopes = [each.run(each.gradients(ops.sin(each["y"]), "x")[0], feeds) for each in (graph, original)]
    assert_close(*slopes, 1e-3 * max(1, abs(slopes[1]).max()))
