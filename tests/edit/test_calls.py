"""Look-ups, walks, edits and gradients reach into the calls of a TensorFlow 2 export, and of ONNX's functions."""

import numpy as np
import onnx
import pytest
import tensorflow as tf

import regraft as rg
from support import assert_close
from support.onnx_export import run, saved
from support.onnx_models import parse
from support.onnx_oracle import normal
from support.tf_models import run_in_tensorflow

X = normal(np.random.default_rng(0), 2, 5, 5, 2)


class Net(tf.Module):
    """A convolution with a batch norm in a function of its own, and a head. With `counts`, each call adds to a gain."""

    def __init__(self, counts):
        rng = np.random.default_rng(1)
        self.kernel, self.head = tf.Variable(normal(rng, 3, 3, 2, 4), name="kernel"), tf.Variable(normal(rng, 4, 3))
        self.statistics = [tf.Variable(1 + rng.random(4, "float32"), trainable=False) for _ in range(4)]
        self.gain = tf.Variable(1.0, trainable=False, name="gain")
        self.counts = counts

    @tf.function
    def stem(self, x):
        with tf.name_scope("stem"):
            if self.counts:
                self.gain.assign_add(1.0)
            features = tf.nn.conv2d(x, self.kernel, 1, "SAME")
            return tf.compat.v1.nn.fused_batch_norm(features, *self.statistics, is_training=False)[0]

    def __call__(self, x, activation=tf.nn.relu):
        return tf.reduce_mean(activation(self.stem(x), name="active"), (1, 2)) @ self.head * self.gain


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folders = {}
    for counts in (False, True):
        net, folders[counts] = Net(counts), tmp_path_factory.mktemp("export")
        signature = tf.function(lambda x, net=net: {"y": net(x)}, input_signature=[tf.TensorSpec((None, 5, 5, 2))])
        tf.saved_model.save(net, str(folders[counts]), signature)
    return folders


def files_of(graph, folder):
    graph.save(folder)
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("counts", [False, True])
def test_a_model_that_was_only_looked_into_runs_and_saves_as_it_was(exports, tmp_path, counts):
    graph, net = rg.load(exports[counts]), Net(counts)
    before, y = files_of(graph, tmp_path / "before"), graph["y"]
    (relu,) = graph.select("Relu")
    assert len(graph.select("MatMul")) == 1
    assert graph["active:0"] is relu.outputs[0]
    assert graph.node("active") is graph.node(relu.name) is relu
    assert [node.op for node in graph.select("Conv2D", scope="stem")] == ["Conv2D"]
    graph.linear_layers()
    graph.gradients(y, relu.outputs[0])
    assert files_of(graph, tmp_path / "after") == before
    for _ in range(2):
        assert_close(graph.run(y, {"x": X}), net(X).numpy(), 1e-4)


def test_walks_and_names_open_calls_too(exports):
    assert "Conv2D" in [node.op for node in rg.backward_walk(rg.load(exports[False])["y"])]
    assert "MatMul" in [node.op for node in rg.forward_walk(rg.load(exports[False])["x"])]
    assert "Conv2D" not in [node.op for node in rg.backward_walk(rg.load(exports[False])["y"], bodies=False)]
    assert rg.load(exports[False])["active"].shape[1:] == (5, 5, 4)
    assert "active" in rg.load(exports[False])
    assert rg.load(exports[False]).select("SaveV2") == []


@pytest.mark.parametrize("counts", [False, True])
def test_a_gradient_against_an_inner_tensor(exports, counts):
    graph, net, inner = rg.load(exports[counts]), Net(counts), []

    def watched(x, name):
        tape.watch(x)
        inner.append(x)
        return tf.nn.relu(x)

    with tf.GradientTape() as tape:
        y = net(X, watched)
    (gradient,) = graph.gradients("y", graph.select("Relu")[0].inputs[0])
    assert_close(graph.run(gradient, {"x": X}), tape.gradient(y, inner[0]).numpy(), 1e-4)


@pytest.mark.parametrize("counts", [False, True])
@pytest.mark.parametrize("for_good", [False, True])
def test_edits_reach_the_saved_model(exports, tmp_path, counts, for_good):
    graph, net = rg.load(exports[counts]), Net(counts)
    if for_good:
        assert graph.inline_calls() >= 3
    assert graph.fold_batch_norms() == 1
    graph.bypass(*graph.select("Relu"))
    graph.save(tmp_path / "edited")
    loaded, again = tf.saved_model.load(str(tmp_path / "edited")), rg.load(tmp_path / "edited")
    assert again.select("FusedBatchNormV3") == []
    for _ in range(2):
        expected = net(X, tf.identity).numpy()
        assert_close(graph.run("y", {"x": X}), expected, 1e-4)
        assert_close(again.run("y", {"x": X}), expected, 1e-4)
        assert_close(loaded.signatures["serving_default"](x=tf.constant(X))["y"].numpy(), expected, 1e-4)


@pytest.mark.parametrize("name", ["m.pb", "m.onnx"])
def test_an_edited_export_is_converted(exports, tmp_path, name):
    graph = rg.load(exports[False])
    assert graph.rewrite(lambda x: rg.ops.relu(x), rg.ops.tanh) == 1
    graph.save(tmp_path / name)
    got = run(tmp_path / name, {"x": X})[0] if name == "m.onnx" else run_in_tensorflow(tmp_path / name, ["y"], x=X)[0]
    assert_close(got, Net(False)(X, tf.tanh).numpy(), 1e-4)


def test_a_scale_that_the_model_assigns_is_not_folded(tmp_path):
    module = tf.Module()
    module.scale, module.w = tf.Variable([1.0, 2.0]), tf.Variable(np.eye(2, dtype="float32"))

    @tf.function(input_signature=[tf.TensorSpec((1, 2))])
    def signature(x):
        y = (x @ module.w) * module.scale
        module.scale.assign_add([1.0, 1.0])
        return {"y": y}

    tf.saved_model.save(module, str(tmp_path), signature)
    graph = rg.load(tmp_path)
    assert graph.fold_batch_norms() == 0
    graph.simplify()
    assert [graph.run("y", {"x": [[1, 1]]}).tolist() for _ in range(2)] == [[[1, 2]], [[2, 3]]]


FUNCTIONS = """g (float[2] x) => (float[2] y) { a = local.Leaky<slope = 0.5>(x) y = local.Leaky<slope = 0.25>(a) }
    <domain: "local", opset_import: ["": 18]>
    Leaky<slope>(x) => (y) { r = LeakyRelu<alpha: float = @slope>(x) y = Add(r, r) }"""


def test_each_call_of_an_onnx_function_is_edited_apart():
    graph = rg.load(parse(FUNCTIONS))
    before = graph.to_bytes("onnx")
    assert len(graph.select("Leaky")) == 2
    first, _ = graph.select("Add")
    assert graph.to_bytes("onnx") == before

    graph.bypass(first)
    model = saved(graph)
    assert [node.op_type for node in model.graph.node] == ["LeakyRelu", "Leaky"]
    assert model.graph.node[0].attribute == [onnx.helper.make_attribute("alpha", 0.5)]
    assert run(model, {"x": np.array([-8, 1], "float32")})[0].tolist() == [-2, 2]
