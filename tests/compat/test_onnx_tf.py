"""Scripts written for onnx-tf, with only their import changed."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import tensorflow as tf
from onnx.helper import make_graph, make_node, make_tensor_value_info

import regraft as rg
from regraft.compat.onnx_tf import backend
from regraft.compat.onnx_tf.__main__ import main
from regraft.compat.onnx_tf.backend import prepare
from support import assert_close
from support.onnx_oracle import normal, onnx_model, run_onnx

v1 = tf.compat.v1


@pytest.fixture
def weights(rng):
    stored = {"conv.w": normal(rng, 4, 3, 3, 3) / 4, "leaf/w:1": normal(rng, 2, 4), "flat": np.array([0, -1])}
    return stored | {name: normal(rng, 4) for name in ["scale", "offset", "mean"]} | {"variance": np.full(4, 2, "f")}


@pytest.fixture
def model(weights):
    nodes = [
        make_node("Conv", ["image", "conv.w"], ["/conv/out"], pads=[1] * 4),
        make_node(
            "BatchNormalization", ["/conv/out", "scale", "offset", "mean", "variance"], ["normed"], momentum=0.75
        ),
        make_node("Tanh", ["normed"], ["hidden"]),
        make_node("GlobalAveragePool", ["hidden"], ["pooled"]),
        make_node("Reshape", ["pooled", "flat"], ["features"]),
        make_node("Gemm", ["features", "leaf/w:1"], ["leaf/logits"], transB=1),
    ]
    return onnx_model(nodes, {"image": ["batch", 3, 5, 5]}, ["leaf/logits"], weights)


def reference(images, weights, training=False):
    """The same network in TensorFlow's own ops, channels last. Gives the logits, and the values around the norm."""
    convolved = tf.nn.conv2d(images, weights["conv.w"].transpose(2, 3, 1, 0), 1, "SAME")
    statistics = tf.nn.moments(convolved, [0, 1, 2]) if training else (weights["mean"], weights["variance"])
    hidden = tf.tanh(tf.nn.batch_normalization(convolved, *statistics, weights["offset"], weights["scale"], 1e-5))
    return tf.reduce_mean(hidden, [1, 2]) @ weights["leaf/w:1"].T, convolved, hidden


def test_gradients_reach_a_tensor_upstream_of_the_model(model, weights, rng):
    with tf.Graph().as_default(), v1.Session() as session:
        a = v1.placeholder(tf.float32, (None, 5, 5, 3))
        x = tf.transpose(a * 2 - 1, (0, 3, 1, 2))
        rep = prepare(model, training_mode=True, input_tensor_dict={"image": x}, graph=v1.get_default_graph())
        assert rep.graph is v1.get_default_graph()
        logits = rep.tensor_dict["leaf/logits"]
        assert logits.shape.as_list() == [None, 2]
        da, dhidden = tf.gradients(logits**2, [a, rep.tensor_dict["hidden"]])
        ours = [logits, da, tf.transpose(dhidden, (0, 2, 3, 1))]
        expected, _, hidden = reference(a * 2 - 1, weights)
        theirs = [expected, *tf.gradients(expected**2, [a, hidden])]

        session.run(v1.global_variables_initializer())
        for actual, wanted in zip(*session.run([ours, theirs], {a: normal(rng, 2, 5, 5, 3)})):
            assert_close(actual, wanted)


def test_the_training_flag_switches_to_batch_statistics(model, weights, rng):
    rep = prepare(model, training_mode=True)
    values, images = rep.tensor_dict, normal(rng, 4, 5, 5, 3)
    expected, convolved, _ = reference(images, weights, training=True)
    with v1.Session(graph=rep.graph) as session:
        session.run(v1.global_variables_initializer())
        feeds = {values["image"]: images.transpose(0, 3, 1, 2)}
        session.run(values["leaf/logits"], feeds)
        assert_close(session.run(values["mean"]), weights["mean"])
        assert_close(session.run(values["leaf/logits"], feeds | {values[backend.training_flag_name]: True}), expected)
        assert_close(session.run(values["mean"]), 0.75 * weights["mean"] + 0.25 * convolved.numpy().mean((0, 1, 2)))


def test_a_plain_prepare_can_be_trained_and_saved(model, rng, tmp_path):
    rep = prepare(model)
    images, labels = normal(rng, 4, 3, 5, 5), normal(rng, 4, 2)
    with rep.graph.as_default(), v1.Session() as session:
        image, logits = rep.tensor_dict["image"], rep.tensor_dict["leaf/logits"]
        assert {variable.op.name for variable in v1.trainable_variables()} == {"conv.w", "leaf/w_1", "scale", "offset"}
        label = v1.placeholder(tf.float32, (None, 2))
        loss = v1.losses.mean_squared_error(label, logits)
        step = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
        session.run(v1.global_variables_initializer())
        losses = [session.run([loss, step], {image: images, label: labels})[0] for _ in range(20)]
        trained = session.run(logits, {image: images})
        v1.saved_model.simple_save(session, str(tmp_path / "trained"), {"image": image}, {"logits": logits})

    assert losses[0] == pytest.approx(np.mean((run_onnx(model, {"image": images})[0] - labels) ** 2), rel=1e-4)
    assert losses[-1] < losses[0] * 0.7
    loaded = tf.saved_model.load(str(tmp_path / "trained"))
    assert_close(loaded.signatures["serving_default"](image=images)["logits"].numpy(), trained)


def test_running_and_exporting(model, rng, tmp_path):
    images = normal(rng, 2, 3, 5, 5)
    (expected,) = run_onnx(model, {"image": images})
    rep = prepare(model, "CPU", strict=False, logging_level="DEBUG")
    assert (rep.inputs, rep.outputs, rep.onnx_op_list["Conv"]) == (["image"], ["leaf/logits"], 1)
    assert rep.signatures["image"].shape.as_list() == [None, 3, 5, 5]
    for inputs in [images, [images], {"image": images}]:
        assert_close(rep.run(inputs)["leaf/logits"], expected)
    assert_close(backend.run_model(model, images)[0], expected)
    assert_close(rep.tf_module(image=images)["leaf/logits"].numpy(), expected)

    rep.export_graph(tmp_path / "exported")
    onnx.save(model, tmp_path / "model.onnx")
    command = ["convert", "-i", tmp_path / "model.onnx", "-o", tmp_path / "converted", "--strict", "True"]
    subprocess.run([sys.executable, "-m", "regraft.compat.onnx_tf", *command], check=True)
    for folder in ["exported", "converted"]:
        loaded = tf.saved_model.load(str(tmp_path / folder))
        assert_close(loaded.signatures["serving_default"](image=images)["leaf/logits"].numpy(), expected)


def test_a_loop_is_differentiated_by_tensorflow():
    def vector(name):
        return make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2])

    body = make_graph(
        [make_node("Mul", ["h", "row"], ["next"])], "body", [vector("h"), vector("row")], [vector("next")]
    )
    scan = make_node("Scan", ["first", "rows"], ["product"], body=body, num_scan_inputs=1)
    with tf.Graph().as_default(), v1.Session() as session:
        rows = tf.constant([[1.0, 2], [3, 4], [5, 6]])
        graph = onnx_model([scan], {}, ["product"]).graph
        values = backend.onnx_graph_to_tensorflow_ops(graph, {"first": tf.ones(2), "rows": rows})
        product, gradient = session.run([values["product"], *tf.gradients(values["product"], rows)])
    assert (product.tolist(), gradient.tolist()) == ([15, 48], [[15, 24], [5, 12], [3, 8]])


def test_refusals(model, tmp_path, capsys):
    with tf.Graph().as_default():
        wrong = tf.zeros((1, 5, 5, 3))
    for error, message, options in [
        (rg.UnsupportedError, "CUDA", {"device": "CUDA"}),
        (TypeError, "optimise", {"optimise": True}),
        (KeyError, "the inputs are", {"input_tensor_dict": {"img": wrong}}),
        (ValueError, "cannot stand in", {"input_tensor_dict": {"image": wrong}}),
        (ValueError, "another graph", {"input_tensor_dict": {"image": wrong}, "graph": tf.Graph()}),
        (TypeError, "regraft.tensorflow.function", {"input_tensor_dict": {"image": tf.zeros((1, 3, 5, 5))}}),
    ]:
        with pytest.raises(error, match=message):
            prepare(model, **options)
    with pytest.raises(RuntimeError, match="but 2 are given"):
        prepare(model).run([0, 0])
    assert main(["convert", "-i", str(tmp_path / "absent.onnx"), "-o", str(tmp_path / "out")]) == 1
    assert "absent.onnx" in capsys.readouterr().err


def test_no_framework_is_imported_until_it_is_needed():
    modules = "regraft.compat.onnx_tf.backend, regraft.compat.tf2onnx.convert, regraft.compat.tf2onnx._command"
    script = f"import sys, {modules}; assert not {{'tensorflow', 'torch'}} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_export_is_called_with_its_inputs_by_name(rng, tmp_path):
    nodes = [make_node("Sub", ["input:0", "1"], ["d"]), make_node("MatMul", ["d", "w"], ["out/y:0"])]
    w, feeds = normal(rng, 3, 2), {"input:0": normal(rng, 4, 3), "1": normal(rng, 3)}
    rep = prepare(onnx_model(nodes, {"input:0": ["n", 3], "1": [3]}, ["out/y:0"], {"w": w}))
    rep.export_graph(tmp_path / "saved")
    loaded, difference = tf.saved_model.load(tmp_path / "saved"), feeds["input:0"] - feeds["1"]
    with tf.GradientTape() as tape:
        y = loaded(**feeds)["out/y:0"]
    assert_close(y.numpy(), difference @ w)
    assert_close(tape.gradient(y, loaded.trainable_variables)[0].numpy(), difference.T @ np.ones((4, 2), "f"))
    traced = rep.tf_module.__call__.get_concrete_function(**rep.signatures)
    assert traced.structured_outputs["out/y:0"].shape.as_list() == [None, 2]


def test_what_onnx_tf_takes_beyond_the_standard(rng):
    x = normal(rng, 2)
    declared = [make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2]) for name in "xyz"]
    branch = make_graph([make_node("Neg", ["x"], ["z"])], "branch", declared[:1], declared[2:])
    choice = make_node("If", ["flag"], ["y"], then_branch=branch, else_branch=branch)
    model = onnx_model([make_node("Relu", ["x"], ["y"])], {"x": [2]}, ["y"], {"flag": np.True_})
    model.graph.node[0].CopyFrom(choice)
    assert_close(prepare(model).run([x]).y, -x)
    assert len(model.graph.node[0].attribute[0].g.input) == 1

    assert_close(
        backend.run_node(make_node("Clip", ["x", "", "high"], ["y"]), [x, None, np.float32(0)]).y, x.clip(max=0)
    )
    assert_close(backend.run_node(make_node("ConcatFromSequence", ["s"], ["y"], axis=0), [[x, x[:1]]]).y, x[[0, 1, 0]])


def test_the_command_with_weights_in_another_folder(model, rng, tmp_path):
    image = normal(rng, 1, 3, 5, 5)
    (expected,) = run_onnx(model, {"image": image})
    (tmp_path / "data").mkdir()
    onnx.save(model, tmp_path / "data" / "model.onnx", save_as_external_data=True, location="w", size_threshold=64)
    source = (tmp_path / "data" / "model.onnx").rename(tmp_path / "model.onnx")
    assert main(["convert", "-i", str(source), "-o", str(tmp_path / "saved"), "-e", str(tmp_path / "data")]) == 0
    assert_close(tf.saved_model.load(tmp_path / "saved")(image=image)["leaf/logits"].numpy(), expected)


@pytest.mark.parametrize(
    ("names", "keys"),
    [(["in", "in0"], ["in_", "in0"]), (["a:0", "a/0"], ["a:0_", "a/0"]), (["größe", "_b"],) * 2, (["1", "Z"],) * 2],
)
def test_an_export_loads_whatever_its_inputs_are_called(names, keys, tmp_path):
    prepare(onnx_model([make_node("Sub", names, ["y"])], dict.fromkeys(names, (1,)), ["y"])).export_graph(
        tmp_path / "saved"
    )
    loaded, feeds = tf.saved_model.load(tmp_path / "saved"), dict(zip(keys, tf.constant([[5.0], [2.0]])))
    assert loaded(**feeds)["y"] == loaded.signatures["serving_default"](**feeds)["y"] == 3
    assert set(rg.load(tmp_path / "saved").inputs) == set(names)
