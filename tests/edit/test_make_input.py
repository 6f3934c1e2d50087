"""Any inner tensor can be given a shape and made an input."""

import numpy as np
import pytest

import regraft as rg
from support import assert_close
from support.onnx_export import op_counts, run, saved
from support.onnx_models import parse

TEXT = """g (float[100] sound, float[2] gain) => (float[n, 2] y) <float[3, 2] table = {1, 2, 3, 4, 5, 6}> {
    features, ids = Unheard(sound)
    rows = Gather(table, ids)
    scaled = Mul(features, gain)
    y = Add(scaled, rows)
}"""
FEEDS = {"features": np.ones((2, 2), "float32"), "ids": np.array([2, 0]), "gain": np.array([1, 2], "float32")}


def test_the_outputs_of_an_unknown_op_become_inputs():
    graph = rg.load(parse(TEXT), input_shapes={"features": ("n", 2), "ids": ("n",)}, input_dtypes={"ids": "int64"})
    assert (list(graph.inputs), graph["y"].shape) == (["gain", "features", "ids"], ("n", 2))
    model = saved(graph)
    assert "Unheard" not in op_counts(model)
    assert run(model, FEEDS)[0].tolist() == [[6, 8], [2, 4]]


def test_a_tensor_keeps_its_type_and_may_get_a_name():
    graph = rg.load(parse("g (float[n, 2] x) => (float[n, 2] y) { h = Relu(x) y = Neg(h) }"))
    made = graph.make_input("h", name="hidden")
    assert (dict(graph.inputs), made.shape, graph["h"]) == ({"hidden": made}, ("n", 2), made)
    assert_close(run(saved(graph), {"hidden": -FEEDS["features"]})[0], FEEDS["features"])


def test_a_type_that_its_readers_cannot_take_is_refused(unchanged):
    graph = rg.load(parse(TEXT))
    with unchanged(graph):
        with pytest.raises(rg.InvalidError, match="Mul"):
            graph.make_input("features", (2, 3))
        with pytest.raises(rg.InvalidError, match="already has a tensor named 'gain'"):
            graph.make_input("features", (2, 2), name="gain")
    with pytest.raises(rg.NotFoundError, match="no tensor of the model"):
        rg.load(parse(TEXT), input_shapes={"absent": (1,)})
