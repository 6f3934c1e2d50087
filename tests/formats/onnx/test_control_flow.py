"""If, Loop, Scan, sequences, optionals and local functions: values from onnxruntime, gradients to second order."""

import numpy as np
import pytest

import regraft as rg
from support import assert_close
from support.onnx_models import assert_gradients_match_differences, assert_matches_onnxruntime, parse, refusal, run

_rng = np.random.default_rng(1)


def normal(*shape):
    return _rng.standard_normal(shape).astype("float32")


def check(text, feeds, opset=18, **initializers):
    model = parse(text, opset, **initializers)
    assert_matches_onnxruntime(model, feeds)
    assert_gradients_match_differences(model, feeds, directions=1)


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
def test_nested_ifs_capture_from_any_level(outer, inner):
    text = """g (bool p, bool[1] q, float[3] x, float[3] w) => (float[3] y) {
        y = If(p) <
            then_branch = a () => (float[3] t) {
                s = Sin(x)
                t = If(q) <then_branch = c () => (float[3] u) { u = Mul(s, w) },
                           else_branch = d () => (float[3] u) { u = Div(s, k) }>
            },
            else_branch = b () => (float[3] t) <float[3] s = {1, 2, 3}> { t = Mul(x, s) }>
    }"""
    check(text, {"p": outer, "q": [inner], "x": normal(3), "w": normal(3)}, k=np.float32(4))


def test_branches_may_differ_in_rank_or_be_invalid_when_the_shape_decides():
    text = """g (float[a, b] x) => (y) {
        width = Shape<start=1>(x)
        thin = Equal(width, one)
        y = If(thin) <then_branch = a () => (t) { t = Squeeze(x, one) }, else_branch = b () => (t) { t = Neg(x) }>
    }"""
    model = parse(text, one=[1])
    assert_close(run(model, {"x": np.ones((2, 1), "float32")})[0], np.ones(2, "float32"))
    assert_close(run(model, {"x": np.ones((2, 3), "float32")})[0], -np.ones((2, 3), "float32"))


@pytest.mark.parametrize(("count", "start"), [(4, True), (1, True), (0, True), (-2, True), (3, False)])
def test_counted_loop_with_scan_outputs(count, start):
    text = """g (int64 n, bool c, float[2] x, float[2, 2] w) => (float[2] last, float[t, 2] all) {
        last, all = Loop(n, c, x) <body = b (int64 i, bool go, float[2] h) => (bool on, float[2] next, float[2] row) {
            on = Identity(go)
            product = MatMul(w, h)
            next = Tanh(product)
            scale = Cast<to=1>(i)
            row = Mul(next, scale)
        }>
    }"""
    check(text, {"n": count, "c": start, "x": normal(2), "w": normal(2, 2)})


@pytest.mark.parametrize("limit", ["", "three"])
def test_loop_that_breaks_on_its_data_and_grows_its_variable(limit):
    text = f"""g (float[1] x) => (float[n] all, float[t] totals) {{
        all, totals = Loop("{limit}", yes, x) <
            body = b (int64 i, bool go, float[m] seen) => (bool on, float[k] more, float total) {{
                total = ReduceSum<keepdims=0>(seen)
                next = Mul(total, x)
                more = Concat<axis=0>(seen, next)
                on = Less(total, bound)
            }}>
    }}"""
    check(text, {"x": np.float32([0.7])}, yes=True, three=3, bound=np.float32(6))


def test_loop_without_variables_or_a_condition_inside_a_loop():
    text = """g (float[3] x) => (float[3, 3] y) {
        y = Loop(three, "") <body = outer (int64[1] i, bool go) => (bool on, float[3] row) {
            on = Identity(go)
            row = Loop(i, "", x) <body = inner (int64 j, bool go2, float[3] h) => (bool on2, float[3] next) {
                on2 = Identity(go2)
                s = Sin(h)
                next = Mul(s, x)
            }>
        }>
    }"""
    check(text, {"x": normal(3)}, three=3)


@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_loop_of_known_length_may_change_the_rank_of_a_variable(count):
    text = """g (float[2] x) => (y) {
        y = Loop(n, "", x) <body = b (int64 i, bool go, float[] h) => (bool on, float[] next) {
            on = Identity(go)
            axis = Reshape(i, vector)
            column = Unsqueeze(h, axis)
            next = Sin(column)
        }>
    }"""
    check(text, {"x": normal(2)}, n=count, vector=[1])


def test_scan_with_axes_and_directions():
    text = """g (float[2] h0, float[2, 4] a, float[4, 2] b) => (float[2] h, float[2, 4] ys, float[4, 2] zs) {
        h, ys, zs = Scan(h0, a, b) <
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1, 0], scan_output_directions = [0, 1],
            body = step (float[2] s, float[2] u, float[2] v) => (float[2] next, float[2] y, float[2] z) {
                p = Mul(s, u)
                q = Add(p, v)
                next = Tanh(q)
                y = Mul(next, h0)
                z = Identity(p)
            }>
    }"""
    check(text, {"h0": normal(2), "a": normal(2, 4), "b": normal(4, 2)})


def test_scan_8_has_a_batch_and_lengths():
    text = """g (int64[2] lengths, float[2, 3] h0, float[2, 4, 3] x) => (float[2, 3] h, float[2, 4, 3] ys) {
        h, ys = Scan(lengths, h0, x) <num_scan_inputs = 1, directions = [1],
            body = step (float[3] s, float[3] u) => (float[3] next, float[3] y) { next = Mul(s, u) \n y = Sin(next) }>
    }"""
    check(text, {"lengths": [4, 2], "h0": normal(2, 3), "x": normal(2, 4, 3)}, opset=8)


@pytest.mark.parametrize(("at", "gone"), [(0, -1), (-1, 0), (3, 2)])
def test_sequences_of_uneven_parts(at, gone):
    text = """g (float[2, 7] x, float[2, 2] extra, int64 at, int64 gone) => (float[2, n] y, float[2, m] z, int64 size) {
        parts = SplitToSequence<axis=1>(x, three)
        more = SequenceInsert(parts, extra, at)
        fewer = SequenceErase(more, gone)
        squares = SequenceMap(fewer, at) <body = b (float[2, k] e, int64 unused) => (float[2, k] s) { s = Mul(e, e) }>
        y = ConcatFromSequence<axis=-1>(squares)
        z = SequenceAt(more, at)
        size = SequenceLength(fewer)
    }"""
    check(text, {"x": normal(2, 7), "extra": normal(2, 2), "at": at, "gone": gone}, three=3)


def test_a_loop_carries_a_sequence():
    text = """g (float[2] x, int64 n) => (float[2, t] y) {
        first = SequenceConstruct(x)
        all = Loop(n, "", first) <body = b (int64 i, bool go, seq(float[2]) s) => (bool on, seq(float[2]) t) {
            on = Identity(go)
            previous = SequenceAt(s, i)
            bent = Sin(previous)
            next = Mul(bent, x)
            t = SequenceInsert(s, next)
        }>
        y = ConcatFromSequence<axis=1, new_axis=1>(all)
    }"""
    check(text, {"x": normal(2), "n": 3})


def test_a_position_outside_a_sequence_is_refused():
    model = parse("g (float[2] x, int64 i) => (y) { s = SequenceConstruct(x, x) \n y = SequenceAt(s, i) }")
    assert "the position is out of range" in refusal(model, {"x": normal(2), "i": -3})


@pytest.mark.parametrize("present", [False, True])
@pytest.mark.parametrize("holds_sequence", [False, True])
def test_optionals(present, holds_sequence):
    held = "seq(float[2])" if holds_sequence else "float[2]"
    text = f"""g (bool p, float[2] x) => (bool has, float[2] y) {{
        element = {"SequenceConstruct" if holds_sequence else "Identity"}(x)
        maybe = If(p) <then_branch = a () => (optional({held}) t) {{ t = Optional(element) }},
                       else_branch = b () => (optional({held}) t) {{ t = Optional<type: type_proto = {held}>() }}>
        has = OptionalHasElement(maybe)
        y = If(has) <
            then_branch = c () => (float[2] u) {{
                got = OptionalGetElement(maybe)
                v = {"ConcatFromSequence<axis=0>" if holds_sequence else "Identity"}(got)
                u = Sin(v)
            }},
            else_branch = d () => (float[2] u) {{ u = Neg(x) }}>
    }}"""
    check(text, {"p": present, "x": normal(2)})


def test_a_loop_variable_cannot_change_between_optional_and_plain():
    text = """g (float[2] x) => (int64 size) {
        s = SequenceConstruct(x)
        maybe = Optional(s)
        last = Loop(one, "", maybe) <body = b (i, go, optional(seq(float[2])) o) => (bool on, seq(float[2]) t) {
            on = Identity(go)
            t = OptionalGetElement(o)
        }>
        size = SequenceLength(last)
    }"""
    assert "optional" in refusal(parse(text, one=1), {"x": normal(2)}, rg.UnsupportedError)


def test_functions_take_attributes_defaults_and_omitted_inputs():
    text = """g (float[2, 3] x, float top) => (float[2, 3] a, float[2, 3] b, float[2, 3] c) {
        a = local.Outer<slope=0.5>(x, top)
        b = local.Outer(x)
        c = local.Inner<along=0>(x)
    }
    <domain: "local", opset_import: ["": 18, "local": 1]>
    Outer <slope: float = 0.25> (x, top) => (y) {
        bent = local.Inner<leak: float = @slope>(x)
        y = Clip(bent, "", top)
    }
    <domain: "local", opset_import: ["": 18]>
    Inner <leak, along> (x) => (y) {
        bent = LeakyRelu<alpha: float = @leak>(x)
        y = Softmax<axis: int = @along>(bent)
    }"""
    check(text, {"x": normal(2, 3), "top": np.float32(0.4)})
