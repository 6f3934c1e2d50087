"""A conversion keeps a model's state and its open sizes, and its check would notice otherwise."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import regraft as rg
from support.command import succeed
from support.models import load_onnx
from support.onnx_export import run
from support.tf_models import building, open_in_session, run_in_tensorflow, save, v1

X = np.float32([1, 2])


def save_filter():
    """`older` reaches the output only through `old`, and `calls` never does."""
    module = tf.Module()
    module.old, module.older, module.calls = (tf.Variable([1.0, 3], name=name) for name in ("old", "older", "calls"))

    @tf.function(input_signature=[tf.TensorSpec([2], name="x")])
    def step(x):
        y = x * module.old
        module.old.assign(module.older + 1)
        module.older.assign(x)
        module.calls.assign_add([1, 1])
        return {"y": y}

    tf.saved_model.save(module, "filter", step)
    return [step(X * k)["y"].numpy() for k in (1, 2, 3)]


@pytest.mark.parametrize("name", ["filter.onnx", "filter.pb"])
def test_state_becomes_inputs_and_outputs(name):
    expected = save_filter()
    assert "state is now the inputs" in succeed("convert", "filter", name).stderr
    source = rg.load("filter")
    state = {key: source[key].value for key in ("old", "older")}
    outputs = ["y", "next/old", "next/older"]
    if name.endswith("onnx"):
        graph = onnx.load(name).graph
        assert [[value.name for value in side] for side in (graph.input, graph.output)] == [["x", *state], outputs]
    for k, wanted in enumerate(expected, 1):
        feeds = {"x": X * k} | state
        y, *values = run(name, feeds) if name.endswith("onnx") else run_in_tensorflow(Path(name), outputs, **feeds)
        assert_allclose(y, wanted)
        state = dict(zip(state, values))


@pytest.mark.parametrize("name", ["edited", "edited.meta"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_format_with_variables_keeps_assigning_to_them(name, version):
    if version == 2:
        expected, source = save_filter(), "filter"
    else:
        with building() as session:
            x = v1.placeholder(tf.float32, [2], "x")
            y = tf.multiply(x, v1.assign_add(v1.Variable([1.0, 3], use_resource=False), x), "y")
            source = save(session, Path())
            expected = [session.run(y, {x: X * k}) for k in (1, 2, 3)]
    graph = rg.load(source)
    graph.insert("y", lambda y: -y)
    graph.save(name)
    session, tensor = open_in_session(Path(name))
    for k, wanted in enumerate(expected, 1):
        assert_allclose(session.run(tensor("y"), {tensor("x"): X * k}), -wanted)


def test_diff_sees_a_model_that_has_lost_its_state():
    save_filter()
    frozen = load_onnx("g (float[2] x) => (float[2] y) <float[2] old = {1, 3}> { y = Mul(x, old) }")
    source = rg.load("filter")
    assert "on the second call" in str(rg.diff(source, frozen))
    assert source["old"].value.tolist() == [1, 3]


@pytest.mark.parametrize("end", ["1, 64", "2, 8", "64, 8"])
def test_diff_sees_a_size_that_was_frozen(end):
    whole = load_onnx("g (float[n, t] x) => (float[n, t] y) { y = Relu(x) }")
    cut = load_onnx(f"""g (float[n, t] x) => (float[n, t] y) <int64[2] start = {{0, 0}}, int64[2] end = {{{end}}}> {{
        h = Relu(x)
        y = Slice(h, start, end)
    }}""")
    assert rg.diff(whole, cut).first.name == "y"
    assert not rg.diff(whole, cut, {"x": np.ones((1, 3), "float32")})
