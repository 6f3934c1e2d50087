"""A batch normalisation follows the batch and moves its statistics just when its weights are trained."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from torch import nn

import regraft as rg
import regraft.torch
from support import assert_close
from support.models import load_onnx
from support.tf_models import building, load, load_graph_def, v1


def step_once(graph, x, **options):
    """The output in a step of SGD on its mean square."""
    (y,) = graph.outputs.values()
    step = rg.optim.SGD(0.1).minimize((y * y).mean(), training=True, **options)
    return graph.run([step, y], dict.fromkeys(graph.inputs, x))[1]


def infer(graph, x):
    return graph.run(list(graph.outputs.values()), dict.fromkeys(graph.inputs, x))[0]


def keras_step(model, x):
    with tf.GradientTape() as tape:
        y = model(x, training=True)
        loss = tf.reduce_mean(y * y)
    for weight, gradient in zip(model.trainable_weights, tape.gradient(loss, model.trainable_weights)):
        weight.assign_sub(0.1 * gradient)
    return y.numpy()


def two_norms(library, rng, shape, **options):
    layers = library.layers
    norms = [layers.BatchNormalization(name=name, **options) for name in ("first", "second")]
    parts = [library.Input(shape, name="x"), norms[0], layers.Dense(3, "tanh", name="dense"), norms[1]]
    model = library.Sequential([*parts, layers.Dense(2, name="head")])
    model.set_weights([rng.uniform(0.5, 1.5, weight.shape) * 0.5 for weight in model.weights])
    return model


@pytest.mark.parametrize("frozen_by", ["file", "freeze", "weights"])
@pytest.mark.parametrize(
    ("library", "shape", "options"),
    [
        (keras, (3,), {}),
        (keras, (2, 3, 3), {"axis": 1, "scale": False}),
        (tf_keras, (3,), {"momentum": 0.6}),
        (tf_keras, (2, 2, 3), {"momentum": 0.7, "center": False}),
    ],
    ids=["keras 3", "keras 3, channels first", "keras 2", "keras 2, fused"],
)
def test_in_a_saved_model(library, shape, options, frozen_by, rng, tmp_path):
    model = two_norms(library, rng, shape, **options)
    model.get_layer("first").trainable = frozen_by != "file"
    model.export(tmp_path, verbose=False) if library is keras else model.save(tmp_path)
    model.get_layer("first").trainable = False
    graph = rg.load(tmp_path)
    choices = {"freeze": "*first/*", "weights": ["*dense/*", "*second/*", "*head/*"]}
    x = rng.normal(2, 3, (5, *shape)).astype("f")
    chosen = {} if frozen_by == "file" else {frozen_by: choices[frozen_by]}
    assert_close(step_once(graph, x, **chosen), keras_step(model, x), 1e-4)
    assert_close(infer(graph, x), model(x).numpy(), 1e-4)


def test_in_a_frozen_graph(rng, tmp_path):
    model = two_norms(keras, rng, (3,))
    function = tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec([None, 3]))
    graph = load_graph_def(convert_variables_to_constants_v2(function).graph.as_graph_def(), tmp_path)
    assert len(graph.weights) == len(model.trainable_weights)
    x = rng.normal(2, 3, (5, 3)).astype("f")
    model.get_layer("first").trainable = False
    assert_close(step_once(graph, x, freeze="*first*/*"), keras_step(model, x), 1e-4)
    assert_close(infer(graph, x), model(x).numpy(), 1e-4)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("control_flow", [1, 2])
def test_behind_a_tensorflow_graphs_own_switch(fused, control_flow, rng, tmp_path):
    with building(control_flow) as session:
        x = v1.placeholder("float32", [None, 2, 2, 3], "x")
        switch = v1.placeholder_with_default(False, [], "is_training")
        first, second = (tf_keras.layers.BatchNormalization(momentum=0.6, fused=fused, name=name) for name in "ab")
        y = tf.identity(second(tf.tanh(first(x, training=switch)), training=switch), "y")
        graph = load(session, tmp_path)
        expected = second(tf.tanh(first(x, training=False)), training=True)
        batch = rng.normal(2, 3, (4, 2, 2, 3)).astype("f")
        step = rg.optim.SGD(0).minimize((graph["y"] ** 2).mean(), training=True, freeze="a/*")
        assert_close(graph.run("y", {"x": batch, "is_training": False}, training=True), session.run(y, {x: batch}))
        assert_close(graph.run([step, "y"], {"x": batch})[1], session.run(expected, {x: batch}), 1e-4)
        for statistic in first.non_trainable_weights:
            assert_close(graph[statistic.op.name].value, session.run(statistic))
        assert graph["b/moving_mean"].value.all()


def test_a_graphs_own_updates_are_not_made_twice(rng, tmp_path):
    with building() as session:
        x = v1.placeholder("float32", [None, 3], "x")
        norm = tf_keras.layers.BatchNormalization(momentum=0.5, name="norm")
        norm(x, training=True)
        tf.identity(norm(x, training=False), "y")
        graph = load(session, tmp_path)
    batch = rng.normal(2, 3, (4, 3)).astype("f")
    graph.run("y", {"x": batch}, training=True)
    assert_close(graph["norm/moving_mean"].value, batch.mean(0) / 2)


class Stack(nn.Module):
    def __init__(self, affine):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.BatchNorm1d(4, affine=affine))
        self.head = nn.Sequential(nn.Tanh(), nn.BatchNorm1d(4, momentum=0.3, affine=affine), nn.Linear(4, 2))

    def forward(self, x):
        return self.head(self.body(x))


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("options", [{"freeze": "body.*"}, {"weights": "head.*"}], ids=["freeze", "weights"])
def test_in_an_export_of_pytorch(affine, options, tmp_path):
    torch.manual_seed(0)
    model, x = Stack(affine).eval(), torch.randn(5, 3) + 1
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", dynamo=False)
    graph = rg.load(tmp_path / "model.onnx")
    y = model.head.train()(model.body(x))
    y.square().mean().backward()
    torch.optim.SGD(model.head.parameters(), 0.1).step()
    assert_close(step_once(graph, x.numpy(), **options), y.detach().numpy())
    assert_close(infer(graph, x.numpy()), model.eval()(x).detach().numpy())


def test_a_run_without_a_step_follows_the_file(rng, tmp_path):
    model = two_norms(keras, rng, (3,))
    model.get_layer("first").trainable = False
    model.export(tmp_path, verbose=False)
    module = regraft.torch.Module(rg.load(tmp_path)).train()
    x = rng.normal(2, 3, (5, 3)).astype("f")
    assert_close(module(torch.tensor(x)).detach().numpy(), model(x, training=True).numpy(), 1e-4)
    assert_close(module.eval()(torch.tensor(x)).detach().numpy(), model(x).numpy(), 1e-4)


@pytest.mark.parametrize("iterations", [0, 3])
@pytest.mark.parametrize("frozen", [False, True])
def test_in_a_branch_in_a_loop(iterations, frozen, rng):
    arrays = {name: rng.uniform(0.5, 2, 3).astype("f") for name in ["scale", "bias", "mean", "var", "gain"]}
    source = """g (float[4, 3] x) => (float[4, 3] y) {
        start = Mul(x, gain)
        y = Loop(iterations, "", start) <body = b (int64 i, bool go, float[4, 3] h) => (bool go, float[4, 3] next) {
            skips = Equal(i, one)
            next = If(skips) <
                then_branch = t () => (float[4, 3] a) { a = Sin(h) },
                else_branch = e () => (float[4, 3] c) {
                    c = BatchNormalization<momentum=0.75>(h, scale, bias, mean, var)
                }>
        }>
    }"""
    graph = load_onnx(source, iterations=np.int64(iterations), one=np.int64(1), **arrays)
    x = rng.normal(2, 3, (4, 3)).astype("f")
    got = step_once(graph, x, freeze=["scale", "bias"] if frozen else None)

    tensors = {name: torch.tensor(array, requires_grad=name == "gain") for name, array in arrays.items()}
    h, mean, var = torch.tensor(x) * tensors["gain"], tensors["mean"], tensors["var"]
    for iteration in range(iterations):
        if iteration == 1:
            h = h.sin()
            continue
        centre, spread = (mean, var) if frozen else (h.mean(0), h.var(0, correction=0))
        mean, var = 0.75 * mean + 0.25 * centre.detach(), 0.75 * var + 0.25 * spread.detach()
        h = (h - centre) / (spread + 1e-5).sqrt() * tensors["scale"] + tensors["bias"]
    h.square().mean().backward()
    assert_close(got, h.detach().numpy())
    assert_close(graph["mean"].value, mean.numpy())
    assert_close(graph["var"].value, var.numpy())
    assert_close(graph["gain"].value, arrays["gain"] - 0.1 * tensors["gain"].grad.numpy())


def test_in_a_loop_of_tensorflows(rng, tmp_path):
    module = tf.Module()
    module.norm = norm = keras.layers.BatchNormalization()
    norm.build((None, 3))

    def thrice(x, training=False):
        for _ in tf.range(3):
            x = tf.sin(norm(x, training=training)) + x
        return x

    tf.saved_model.save(module, tmp_path, tf.function(thrice).get_concrete_function(tf.TensorSpec([5, 3])))
    graph = rg.load(tmp_path)
    x = rng.normal(2, 3, (5, 3)).astype("f")
    (got,) = graph.run(list(graph.outputs.values()), dict.fromkeys(graph.inputs, x), training=True)
    assert_close(got, thrice(x, training=True).numpy(), 1e-4)
    assert_close(infer(graph, x), thrice(x).numpy(), 1e-4)
