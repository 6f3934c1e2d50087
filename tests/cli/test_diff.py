"""`regraft diff` and `rg.diff`, on models with a fault planted at a known place."""

import gc

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.helper import make_node

import regraft as rg
from support.command import complaint, execute, save_model, succeed

WEIGHTS = {"w": np.float32([[1, -2], [0.5, 3], [-1, 1]]), "b": np.float32([0.25, -0.5])}


def chain(path, activation="Tanh", rename=str, **weights):
    steps = [("MatMul", ["x", "w"], "layer/product"), ("Add", ["layer/product", "b"], "shifted")]
    steps += [(activation, ["shifted"], "hidden"), ("Neg", ["hidden"], "y")]
    nodes = [make_node(op, [rename(name) for name in inputs], [rename(output)]) for op, inputs, output in steps]
    weights = {rename(name): array for name, array in (WEIGHTS | weights).items()}
    return save_model(nodes, {rename("x"): ["batch", 3]}, [rename("y")], weights, path)


def record(path, feeds):
    """Every tensor of a model, by onnxruntime."""
    model = onnx.load(path)
    model.graph.output.extend(model.graph.value_info)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return feeds | {output.name: value for output, value in zip(session.get_outputs(), session.run(None, feeds))}


def graph_of(compute, shape=(3,), dtype="float32", output="y"):
    graph = rg.Graph()
    graph.outputs[output] = compute(graph.input("x", shape, dtype))
    return graph


def test_equal_models():
    assert succeed("diff", chain("a.onnx"), chain("b.onnx")).stdout.startswith("no difference in 4 tensors\n")


@pytest.mark.parametrize("rename", [str, "{}:0".format, lambda name: "/" + name.replace("/", ".")])
def test_the_first_difference_is_named_whatever_a_format_did_to_the_names(rename):
    result = execute("diff", chain("a.onnx"), chain("b.onnx", "Sigmoid", rename))
    assert result.returncode == 1
    assert result.stdout.startswith("first difference: 'hidden' (Tanh): error ")
    assert "2 of 4 tensors differ" in result.stdout
    assert result.stderr == "regraft: error: a.onnx and b.onnx differ, first at 'hidden'\n"


def test_a_name_that_a_writer_made_up_is_not_taken_for_the_users():
    def negations(path, *names):
        names = ["x", *names, "y"]
        nodes = [make_node("Neg", [names[i]], [names[i + 1]]) for i in range(len(names) - 1)]
        return rg.load(save_model(nodes, {"x": [3]}, ["y"], path=path))

    result = rg.diff(negations("a.onnx", "kept:0", "Neg:0", "a:0"), negations("b.onnx", "kept:0", "b", "Neg"))
    assert [each.name for each in result.tensors] == ["kept:0", "y"]


def test_a_changed_weight_and_the_tolerances():
    models = chain("a.onnx"), chain("b.onnx", b=WEIGHTS["b"] + np.float32([0, 0.125]))
    lines = execute("diff", *models).stdout.splitlines()
    assert lines[0].startswith("first difference: 'shifted' (Add): error 0.125,")
    assert lines[2] == "weights that differ:" and lines[3].startswith("  'b' ") and lines[4] == "outputs:"
    assert execute("diff", *models, "--outputs-only").stdout.startswith("first difference: 'y' (Neg)")
    succeed("diff", *models, "--atol", "0.13")
    assert execute("diff", *models, "--atol", "0.12", "--rtol", "0").returncode == 1


def test_the_error_is_that_of_onnxruntime(rng):
    feeds = {"x": rng.normal(size=(5, 3)).astype(np.float32)}
    ours, theirs = (record(path, feeds)["hidden"] for path in (chain("a.onnx"), chain("b.onnx", "Sigmoid")))
    result = rg.diff(rg.load("a.onnx"), rg.load("b.onnx"), feeds)
    first = result.first
    assert result and [each.differs for each in result.tensors] == [False, False, True, True]
    del result
    gc.collect()
    assert (first.name, first.op, first.tensor.name) == ("hidden", "Tanh", "hidden")
    assert first.error == pytest.approx(np.abs(ours - theirs).max(), rel=1e-5)
    assert first.position == np.unravel_index(np.abs(ours - theirs).argmax(), ours.shape)
    np.testing.assert_allclose(first.other_value, theirs, atol=1e-6)


def test_tensors_recorded_by_onnxruntime(rng):
    tensors = record(chain("a.onnx"), {"x": rng.normal(size=(5, 3)).astype(np.float32)})
    np.savez("good.npz", **tensors, extra=0)
    printed = succeed("diff", "a.onnx", "good.npz").stdout
    assert printed.startswith("no difference in 4 tensors") and printed.endswith("without a counterpart: 'extra'\n")

    np.savez("in.npz", x=tensors.pop("x"))
    tensors["y"][0, 0] += 1
    tensors["shifted"][3, 1] += 0.5
    np.savez("bad.npz", **tensors)
    printed = execute("diff", "a.onnx", "bad.npz", "--inputs", "in.npz").stdout
    assert printed.startswith("first difference: 'shifted' (Add): error 0.5,") and "at [3, 1]" in printed
    assert "missing a feed for 'x'" in complaint("diff", "a.onnx", "bad.npz")
    assert "none of the recorded tensors ('x')" in complaint("diff", "a.onnx", "in.npz")


def test_an_input_that_was_recorded_otherwise_than_it_is_fed():
    result = rg.diff(graph_of(lambda x: x * 2), {"x": [1.0, 2, 3], "y": [2.0, 4, 6]}, {"x": [1.0, 2, 4]})
    assert result.first.name == "x"


@pytest.mark.parametrize(
    ("name", "axes", "agrees"),
    [
        ("inner/axes_2013:0", (2, 0, 1, 3), True),
        ("inner/axes_2013", (1, 2, 0, 3), False),
        ("inner", (0, 3, 1, 2), True),
        ("inner", (0, 2, 3, 1), True),
        ("inner", (1, 0, 2, 3), False),
    ],
)
def test_a_tensor_in_another_axis_order(rng, name, axes, agrees):
    nodes = [make_node("Neg", ["x"], ["inner"]), make_node("Neg", ["inner"], ["y"])]
    x = rng.normal(size=(2, 2, 2, 2))
    model = rg.load(save_model(nodes, {"x": list(x.shape)}, ["y"]))
    assert rg.diff(model, {"x": x, name: -x.transpose(axes)}).tensors[0].differs != agrees
    assert rg.diff(model, {"x": x, "y": x.transpose(axes)})


@pytest.mark.parametrize(
    ("ours", "theirs", "error"),
    [
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1], 0),
        ([np.nan, 1, 1], [1.0, 1, 1], np.inf),
        ([1.0, 1, 1], [1, np.nan, 1], np.inf),
        ([np.inf, 1, 1], [np.inf, 1, 3], 2),
        ([1.0, 1, 1], [[1.0, 1, 1]], np.inf),
        ([2**60, 0, 0], [2**60 + 1, 0, 0], 1),
    ],
)
def test_awkward_values(ours, theirs, error):
    ours = np.array(ours)
    (output,) = rg.diff(graph_of(lambda x: x + 0, dtype=ours.dtype), {"x": ours, "y": np.array(theirs)}).outputs
    assert (output.error, output.differs) == (error, error > 0)


def test_generated_inputs_have_signs_and_a_batch():
    assert rg.diff(graph_of(lambda x: x + 0, (None, None)), graph_of(abs, (None, None)))
    assert rg.diff(graph_of(lambda x: x + 0, (None, 3)), graph_of(lambda x: x[::-1], (None, 3)))


def test_generated_inputs_suit_the_model():
    assert rg.diff(graph_of(rg.ops.log, (20,)), graph_of(lambda x: rg.ops.log(x) * 2, (20,))).first.error < np.inf
    assert not rg.diff(graph_of(abs, (None, None)), graph_of(abs, (5, 7)))
    for compute, shape, dtype in [
        (lambda x: rg.ops.take(x.graph.constant([1.0, 2.0]), x), (30,), "int64"),
        (lambda x: rg.ops.reshape(x, (-1, 32)), (None, None), "float32"),
        (lambda x: rg.ops.reshape(x, (13,)), (None,), "float32"),
        (lambda x: rg.ops.while_loop(lambda v: rg.ops.min(v) < 9, lambda v: [v * 2], [x])[0], (20,), "float32"),
    ]:
        assert not rg.diff(graph_of(compute, shape, dtype), graph_of(compute, shape, dtype))
    stubborn = graph_of(lambda x: rg.ops.take(x.graph.constant([1.0, 2.0]), x - 13), (3,), "int64")
    with pytest.raises(rg.Error, match="generated inputs"):
        rg.diff(stubborn, stubborn)
    assert not rg.diff(stubborn, stubborn, {"x": np.full(3, 13)})


def test_random_tensors_are_no_difference():
    nodes = [make_node("RandomUniformLike", ["x"], ["noise"]), make_node("Neg", ["x"], ["y"])]
    result = rg.diff(*(rg.load(save_model(nodes, {"x": [9]}, ["noise", "y"])) for _ in range(2)))
    assert not result and [each.is_random for each in result.outputs] == [True, False]


def test_lone_inputs_and_outputs_need_no_common_name():
    renamed = rg.load(chain("b.onnx", "Sigmoid", "other_{}".format))
    assert rg.diff(rg.load(chain("a.onnx")), renamed).first.other_name == "other_y"
    renamed.outputs["second"] = renamed["other_hidden"]
    with pytest.raises(rg.NotFoundError, match="no tensor in common"):
        rg.diff(rg.load("a.onnx"), renamed)


def test_tensorflow_loops_are_passed_over_and_variables_kept():
    import tensorflow as tf

    v1 = tf.compat.v1

    def write(prefix, factor):
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, None, "x")
            calls = v1.get_variable("calls", initializer=0.0)
            _, grown = v1.while_loop(lambda i, _: i < 3, lambda i, v: (i + 1, v * factor), (0, tf.sin(x, "before")))
            tf.add(grown, calls.assign_add(1.0), "y")
            session.run(calls.initializer)
            v1.train.Saver().save(session, f"./{prefix}")
        model = rg.load(f"{prefix}.meta")
        model.outputs.clear()
        model.outputs["y"] = model["y"]
        return model

    v1.disable_control_flow_v2()
    try:
        a, b = write("a", 2.0), write("b", 3.0)
    finally:
        v1.enable_control_flow_v2()
    result = rg.diff(a, b, {"x": [1.0, 2.0]})
    assert "before:0" in [each.name for each in result.tensors]
    assert result.first.op == "Exit" and result.first.error == pytest.approx(19 * np.sin(2))
    assert a["calls"].value == b["calls"].value == 0
