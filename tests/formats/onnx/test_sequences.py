"""Feeding and fetching sequences and optionals. The backend suite has the values of the ops."""

import numpy as np
import pytest

import regraft as rg
from support import assert_close
from support.onnx_models import load, parse, run_onnxruntime

SQUARES = """g (seq(float[?]) xs, int64 at) => (seq(float[?]) ys, float[?] y) {
    x = SequenceAt(xs, at)
    y = Mul(x, x)
    ys = SequenceInsert(xs, y)
}"""
RAGGED = [np.float32([1, 2]), np.float32([3]), np.float32([4, 5, 6])]


def assert_lists_close(actual, expected):
    for element, wanted in zip(actual, expected, strict=True):
        assert_close(element, wanted)


def test_one_function_takes_sequences_of_any_lengths():
    function = (graph := load(parse(SQUARES))).compile("ys")
    for xs in (RAGGED, RAGGED[:1], RAGGED[1:2], [RAGGED[0]] * 3, RAGGED):
        expected = run_onnxruntime(parse(SQUARES), {"xs": xs, "at": np.array(-1)})[0]
        assert_lists_close(function(xs, -1), expected)
    assert_close(graph.run("y", {"xs": [[1, 2], [3]], "at": 1}), np.float32([9]))


def test_results_share_no_memory_with_feeds():
    ys = load(parse(SQUARES)).run("ys", {"xs": RAGGED, "at": 0})
    assert not any(np.shares_memory(x, y) for x, y in zip(RAGGED, ys))


def test_the_gradient_of_a_sequence_is_a_sequence_of_the_same_shapes():
    graph = load(parse(SQUARES))
    found = graph.run(graph.gradients("y", "xs")[0], {"xs": RAGGED, "at": 1})
    assert_lists_close(found, [RAGGED[0] * 0, RAGGED[1] * 2, RAGGED[2] * 0])
    for refused in (graph.jacobian("y", "xs"), graph.gradients("ys", "xs")):
        with pytest.raises(rg.UnsupportedError, match="take the elements out"):
            graph.run(refused, {"xs": RAGGED, "at": 1})


@pytest.mark.parametrize(
    ("kind", "value"), [("float[?]", RAGGED[0]), ("seq(float[?])", RAGGED), ("seq(float[?])", [])], ids=str
)
def test_an_optional_is_none_or_what_it_holds(kind, value):
    source = (
        f"g (optional({kind}) x) => (optional({kind}) y, bool has) {{ y = Identity(x) has = OptionalHasElement(x) }}"
    )
    graph = load(parse(source))
    assert graph.run(["y", "has"], {"x": None}) == [None, False]
    y, has = graph.run(["y", "has"], {"x": value})
    assert has
    assert type(y) is type(value)
    np.testing.assert_equal(y, value)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"xs": RAGGED[0], "at": 0}, "'xs': expected a list of arrays"),
        ({"xs": None, "at": 0}, "'xs' must be a sequence"),
        ({"xs": RAGGED, "at": None}, "'at' must be int64.*no array"),
        ({"xs": [np.ones((2, 2))], "at": 0}, "each element of the feed for 'xs' must have the shape"),
        ({"xs": [], "at": 0}, "out of range"),
    ],
)
def test_a_bad_feed_is_named(feeds, message):
    with pytest.raises(rg.Error, match=message):
        load(parse(SQUARES)).run("y", feeds)
