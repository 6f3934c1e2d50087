"""ONNX's training_info and its training ops, and steps that other runtimes run."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import regraft as rg
from support import assert_close
from support.command import succeed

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


def train_by_the_specification(path, feeds, steps):
    """Joins the algorithm to the main graph, runs that in onnxruntime, and applies the bindings."""
    model = onnx.load(path)
    onnx.checker.check_model(model)
    info = model.training_info.pop()
    for field in ["node", "initializer", "input", "output"]:
        getattr(model.graph, field).extend(getattr(info.algorithm, field))
    onnx.checker.check_model(model)
    stored, losses = {tensor.name: tensor for tensor in model.graph.initializer}, []
    for _ in range(steps):
        session = onnxruntime.InferenceSession(model.SerializeToString())
        loss, *values = session.run(["loss", *(binding.value for binding in info.update_binding)], feeds)
        losses.append(loss)
        for binding, value in zip(info.update_binding, values):
            stored[binding.key].CopyFrom(numpy_helper.from_array(value, binding.key))
    return np.array(losses), numpy_helper.to_array(stored["w"])


@pytest.mark.parametrize("origin", ["file", "optimizer"])
def test_a_saved_step_carries_on_where_it_was(origin, rng, tmp_path):
    model, feeds = linear_model(rng)
    if origin == "optimizer":
        model.ClearField("training_info")
    graph = load(model, tmp_path)
    if origin == "optimizer":
        error = graph["y"] - graph.input("label", ("n", 1))
        loss = (error * error).sum()
        graph.rename(loss, "loss")
        graph.set_training_step(rg.optim.SGD(graph.input("rate", ()), 0.5).minimize(loss), [loss])
    losses, w = by_hand(graph["w"].value, feeds, 5)
    for _ in range(2):
        graph.run(graph.training_step, feeds)
    graph.save(tmp_path / "saved.onnx", inputs={"x": "x"})

    assert [node.op_type for node in onnx.load(tmp_path / "saved.onnx").graph.node] == ["MatMul"]
    for actual, expected in zip(train_by_the_specification(tmp_path / "saved.onnx", feeds, 3), [losses[2:], w]):
        assert_close(actual, expected)
    again = rg.load(tmp_path / "saved.onnx")
    assert_close(np.array([again.run([again.training_step, "loss"], feeds)[1] for _ in range(3)]), losses[2:])
    again.set_training_step(None)
    again.save(tmp_path / "plain.onnx", outputs={"y": "y"})
    assert not onnx.load(tmp_path / "plain.onnx").training_info


def test_the_command_runs_and_keeps_a_stored_step(rng, tmp_path):
    model, feeds = linear_model(rng)
    _, w = by_hand(load(model, tmp_path)["w"].value, feeds, 4)
    np.savez(tmp_path / "data.npz", x=feeds["x"], label=feeds["label"])
    succeed("train", "model.onnx", "--data", "data.npz", "--lr", "0.05", "--steps", "3", "-o", "out.onnx", cwd=tmp_path)
    assert_close(train_by_the_specification(tmp_path / "out.onnx", feeds, 1)[1], w)


def test_onnxruntime_trains_with_a_plain_model_as_pytorch_does(rng, tmp_path):
    source = """g (float[n, 3] x) => (float[n, 3] y) {
        h = MatMul(x, w)
        y, m, v = BatchNormalization<training_mode=1>(h, scale, bias, mean, var)
    }"""
    arrays = {
        name: rng.random((3, 3) if name == "w" else 3, np.float32) for name in ["w", "scale", "bias", "mean", "var"]
    }
    graph = load(parse(source, **arrays), tmp_path)
    loss = rg.losses.softmax_cross_entropy(graph.input("label", ("n",), "int64"), graph["y"])
    step = rg.optim.AdamW(rg.optim.cosine_decay(0.1, 5)).minimize(loss, training=True, clip_norm=0.1)
    graph.extract_step(step, {"loss": loss}).save(tmp_path / "step.onnx")

    session = onnxruntime.InferenceSession(tmp_path / "step.onnx")
    state = {entry.name: graph[entry.name].value for entry in session.get_inputs()[2:]}
    w, scale, bias = trained = [torch.tensor(arrays[name], requires_grad=True) for name in ["w", "scale", "bias"]]
    mean, var = torch.tensor(arrays["mean"]), torch.tensor(arrays["var"])
    optimizer = torch.optim.AdamW(trained, 0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    for size in [4, 6, 5]:
        x, label = rng.random((size, 3), np.float32), rng.integers(3, size=size)
        ours, *values = session.run(["loss", *(f"next/{name}" for name in state)], {"x": x, "label": label} | state)
        state = dict(zip(state, values))
        logits = torch.nn.functional.batch_norm(torch.tensor(x) @ w, mean, var, scale, bias, training=True)
        theirs = torch.nn.functional.cross_entropy(logits, torch.tensor(label))
        theirs.backward()
        torch.nn.utils.clip_grad_norm_(trained, 0.1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        assert_close(ours, theirs.detach().numpy(), 1e-4)
    assert_close(state["w"], w.detach().numpy(), 1e-4)
    assert_close(state["mean"], mean.numpy(), 1e-4)

    # The file fixed the normalisation in training mode, but what is saved now does not depend on the batch.
    graph.save(tmp_path / "inference.onnx", inputs={"x": "x"})
    onnx.checker.check_model(tmp_path / "inference.onnx", full_check=True)
    expected = (x @ arrays["w"] - arrays["mean"]) / np.sqrt(arrays["var"] + 1e-5) * arrays["scale"] + arrays["bias"]
    assert_close(onnxruntime.InferenceSession(tmp_path / "inference.onnx").run(None, {"x": x})[0], expected)
