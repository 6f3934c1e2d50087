"""ONNX's training_info and its training ops, and steps that other runtimes run."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import regraft as rg
from support import assert_close

PREVIEW = "ai.onnx.preview.training"


def parse(source, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17, "{PREVIEW}" : 1]> {source}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in initializers.items())
    return model


def load(model, tmp_path):
    onnx.save(model, tmp_path / "model.onnx")
    return rg.load(tmp_path / "model.onnx")


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize(
    ("op", "states", "attributes"),
    [
        ("Momentum", 1, {"alpha": 0.9, "beta": 0.5, "mode": "standard", "norm_coefficient": 0.1}),
        ("Momentum", 1, {"alpha": 0.9, "beta": 0.5, "mode": "nesterov", "norm_coefficient": 0.0}),
        ("Adagrad", 1, {}),
        ("Adagrad", 1, {"decay_factor": 0.1, "epsilon": 0.01, "norm_coefficient": 0.1}),
        ("Adam", 2, {}),
        (
            "Adam",
            2,
            {"alpha": 0.8, "beta": 0.7, "epsilon": 0.01, "norm_coefficient": 0.1, "norm_coefficient_post": 0.2},
        ),
    ],
)
def test_an_optimizer_op(op, states, attributes, count, rng, tmp_path):
    feeds = {"r": np.array(0.1, np.float32), "t": np.array(count)}
    feeds |= {f"in{i}": rng.random(2 + i % 2, np.float32) for i in range(2 * (2 + states))}
    outputs = [f"out{i}" for i in range(2 * (1 + states))]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    node = helper.make_node(op, list(feeds), outputs, domain=PREVIEW, **attributes)
    graph = helper.make_graph([node], "g", inputs, list(map(helper.make_empty_tensor_value_info, outputs)))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(PREVIEW, 1)])
    for ours, theirs in zip(
        load(model, tmp_path).run(outputs, feeds), ReferenceEvaluator(model).run(None, feeds), strict=True
    ):
        assert_close(ours, theirs.astype(np.float32))


def test_the_gradient_op_takes_its_arguments_as_independent_and_at_its_inputs(tmp_path):
    source = f"""g (float a, float other) => (float y, float da, float db, float da_at_other, float none) {{
        b = Mul(a, a)
        y = Mul(a, b)
        da, db = {PREVIEW}.Gradient<xs=["a", "b"], y="y">(a, b)
        da_at_other, none = {PREVIEW}.Gradient<xs=["a", "other"], y="y">(other, other)
    }}"""
    graph = load(parse(source), tmp_path)
    assert graph.run(dict(graph.outputs), {"a": 2, "other": 5}) == {
        "y": 8,
        "da": 4,
        "db": 2,
        "da_at_other": 75,
        "none": 0,
    }


def linear_model(rng):
    """Its stored step is SGD with momentum on the squared error."""
    model = parse("g (float[n, 3] x) => (float[n, 1] y) { y = MatMul(x, w) }", w=rng.random((3, 1), np.float32))
    algorithm = f"""a (float[n, 1] label, float rate) => (float loss, float[3, 1] w1, float[3, 1] v1, int64 t1) {{
        error = Sub(y, label)
        loss = ReduceSumSquare<keepdims=0>(error)
        dw = {PREVIEW}.Gradient<xs=["w"], zs=["x", "label"], y="loss">(w, x, label)
        w1, v1 = {PREVIEW}.Momentum<alpha=0.5, beta=1.0, mode="standard", norm_coefficient=0.0>(rate, t, w, dw, v)
        t1 = Add(t, one)
    }}"""
    algorithm = parse(algorithm, v=np.zeros((3, 1), np.float32), t=np.array(0), one=np.array(1)).graph
    model.training_info.append(
        helper.make_training_info(algorithm, [("w", "w1"), ("v", "v1"), ("t", "t1")], None, None)
    )
    feeds = {
        "x": rng.random((4, 3), np.float32),
        "label": rng.random((4, 1), np.float32),
        "rate": np.array(0.05, np.float32),
    }
    return model, feeds


def by_hand(w, feeds, steps):
    """The losses of that step, and the last weights."""
    losses, velocity = [], 0
    for _ in range(steps):
        error = feeds["x"] @ w - feeds["label"]
        losses.append((error**2).sum())
        velocity = 0.5 * velocity + 2 * feeds["x"].T @ error
        w = w - feeds["rate"] * velocity
    return np.array(losses), w


def test_a_stored_step_trains(rng, tmp_path):
    model, feeds = linear_model(rng)
    graph = load(model, tmp_path)
    assert (list(graph.inputs), list(graph.outputs), list(graph.weights)) == (["x"], ["y"], ["w"])
    losses, w = by_hand(graph["w"].value, feeds, 5)
    assert_close(np.array([graph.run([graph.training_step, "loss"], feeds)[1] for _ in range(5)]), losses)
    assert_close(graph.run("y", {"x": feeds["x"]}), feeds["x"] @ w)
    assert graph.run("t") == 5
    assert rg.Graph().training_step is None


def test_a_step_that_cannot_be_run_says_why(rng, tmp_path):
    model, feeds = linear_model(rng)
    model.training_info.append(model.training_info[0])
    graph = load(model, tmp_path)
    assert graph.run("y", {"x": feeds["x"]}).shape == (4, 1)
    with pytest.raises(rg.UnsupportedError, match="several stages"):
        graph.run(graph.training_step)
    del model.training_info[1]
    model.training_info[0].update_binding[0].key = "error"
    with pytest.raises(rg.Error, match="training_info: it updates 'error', which is not an initializer"):
        load(model, tmp_path)


def test_an_extracted_step_keeps_no_state(rng, tmp_path):
    model, feeds = linear_model(rng)
    graph = load(model, tmp_path)
    step = graph.extract_step(graph.training_step, {"loss": "loss"})
    assert list(step.inputs) == ["x", "label", "rate", "w", "v", "t"]
    state = {name: graph[name].value for name in "wvt"}
    for _ in range(3):
        state = step.run({name: f"next/{name}" for name in state}, feeds | state)
    assert_close(state["w"], by_hand(graph["w"].value, feeds, 3)[1])
