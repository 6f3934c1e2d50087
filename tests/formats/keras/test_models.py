"""Whole Keras models: their structure, and what can be done with one once it is loaded."""

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf

import regraft as rg
from regraft.compat.tf2onnx._command import main as tf2onnx
from support.keras_models import (
    PACKAGES,
    SUFFIXES,
    Keras,
    assert_agrees,
    assert_near,
    call,
    load,
    randomize,
    samples,
    save,
)


def sequential(k):
    """Built late, with a frozen part, and with a layer of one class on both sides of another."""
    frozen = k.Sequential([k.Dense(3), k.BatchNormalization(), k.Dense(3)], name="frozen")
    model = k.Sequential([k.Dense(3), frozen, k.BatchNormalization(), k.Dense(2)])
    model.build((None, 4))
    frozen.trainable = False
    return model


def nested(k):
    """Models within models, called twice, with several outputs, and partly frozen."""
    a, b = k.Input((3,)), k.Input((3,))
    tower = k.Sequential([k.Input((3,)), k.BatchNormalization(), k.Dense(3, trainable=False), k.Dense(3)])
    pair = k.Model([a, b], [tower(a), k.Dense(3)(tower(b))])
    x, shared = k.Input((3,)), k.Dense(3)
    first, second = pair([shared(x), x])
    return k.Model(x, [k.Add()(pair([second, shared(first)])), *pair([x, x])])


def keyed(k):
    inner = {"z": k.Input((2,)), "a": k.Input((3,))}
    part = k.Model(inner, {"y": k.Dense(2)(inner["a"]), "b": k.Dense(2)(inner["z"])})
    outer = {"right": k.Input((2,), name="right"), "left": k.Input((3,), name="left")}
    results = part({"z": outer["right"], "a": outer["left"]})
    return k.Model(outer, {"sum": k.Add()([results["y"], results["b"]]), "first": results["y"]})


def per_frame(k):
    frame = k.Sequential([k.Input((4, 4, 1)), k.Conv2D(2, 2), k.BatchNormalization(), k.GlobalAveragePooling2D()])
    return k.Sequential([k.Input((3, 4, 4, 1)), k.TimeDistributed(frame), k.SimpleRNN(2)])


def masked_inside(k):
    inner = k.Sequential([k.Input((None, 3)), k.Dense(2), k.SimpleRNN(2, return_sequences=True)])
    return k.Sequential([k.Input((None,), dtype="int32"), k.Embedding(7, 3, mask_zero=True), inner, k.SimpleRNN(2)])


def classifier(k):
    image = k.Input((6, 6, 2), name="image")
    x = k.BatchNormalization(name="norm")(k.Conv2D(3, 3, padding="same", name="conv")(image))
    y = k.BatchNormalization(scale=False)(k.DepthwiseConv2D(3, padding="same", use_bias=False)(k.ReLU(6.0)(x)))
    x = k.Dropout(0.5, name="drop")(k.GlobalAveragePooling2D(name="pool")(k.Add()([x, y])))
    return k.Model(image, k.BatchNormalization(name="logits")(k.Dense(4, name="head")(x)))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("make", [sequential, nested, keyed, per_frame, masked_inside])
def test_structure(make, package, suffix, rng, tmp_path):
    model = randomize(make(Keras(package)), rng)
    graph = load(model, tmp_path / f"model{suffix}")
    assert_agrees(graph, model, samples(model, rng, padded=make is masked_inside), rng)
    if make is keyed:
        assert (list(graph.inputs), list(graph.outputs)) == (["left", "right"], ["first", "sum"])


@pytest.mark.parametrize("package, suffix", [("keras", ".keras"), ("tf_keras", ".keras"), ("tf_keras", ".h5")])
def test_two_models_share_a_layer(package, suffix, rng, tmp_path):
    k = Keras(package)
    x, shared = k.Input((3,)), k.Dense(3)
    parts = [k.Sequential([k.Input((3,)), shared, k.Dense(3)]) for _ in range(2)]
    model = randomize(k.Model(x, parts[1](parts[0](shared(x)))), rng)
    assert_agrees(load(model, tmp_path / f"model{suffix}"), model, samples(model, rng), rng)


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("policy, tolerance", [("float64", 1e-12), ("mixed_float16", 2e-2), ("float16", 2e-2)])
def test_dtype_policies(package, policy, tolerance, rng, tmp_path):
    k = Keras(package)
    model = randomize(k.Sequential([k.Input((4,)), k.Dense(3, dtype=policy), k.Dense(2, "tanh", dtype=policy)]), rng)
    graph, (x,) = load(model, tmp_path / "model.keras"), samples(model, rng)
    assert_near(graph.run(*graph.outputs.values(), dict.fromkeys(graph.inputs, x)), model(x), tolerance)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = randomize(classifier(Keras("keras")), np.random.default_rng(0))
    return model, save(model, tmp_path_factory.mktemp("keras") / "model.keras")


def test_nodes_are_the_layers(saved):
    graph = rg.load(saved[1])
    conv = graph.node("conv")
    assert (conv.dialect, conv.op, conv.attrs["filters"], conv.attrs["padding"]) == ("keras", "Conv2D", 3, "same")
    assert [tensor.name for tensor in conv.inputs] == ["image", "conv/kernel", "conv/bias"]
    assert graph["conv"].shape[1:] == (6, 6, 3)
    assert "norm/gamma" in graph.weights and "norm/moving_mean" in graph.state


def test_it_is_grafted_and_edited(saved, rng):
    model, path = saved
    (x,) = samples(model, rng)
    graph = rg.Graph()
    photo = graph.input("photo", x.shape)
    net = graph.graft(rg.load(path), inputs={"image": photo * 2}, scope="net")
    graph.outputs["y"] = net["logits"]
    assert graph.fold_batch_norms() == 3
    assert not graph.select("BatchNormalization")
    assert_near(graph.run("y", {photo: x}), model(x * 2))

    graph = rg.load(path)
    graph.set_attr(graph.node("head"), "activation", "relu")
    graph.set_attr(graph.node("drop"), "training", False)
    graph.bypass(graph.node("logits"))
    expected = tf.nn.relu(Keras("keras").Model(model.input, model.get_layer("head").output)(x))
    assert_near(graph.run(graph.outputs["logits"], {"image": x}), expected)
    with pytest.raises(rg.Error, match="filters"):
        graph.set_attr(graph.node("conv"), "filters", 5)


def test_a_step_is_keras_own(rng, tmp_path):
    k = Keras("keras")
    model = randomize(sequential(k), rng)
    graph, (x,) = load(model, tmp_path / "model.keras"), samples(model, rng)
    (y,) = graph.outputs.values()
    graph.run(rg.optim.SGD(0.1).minimize((y * y).mean(), training=True), dict.fromkeys(graph.inputs, x))
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(x, training=True) ** 2)
    for weight, slope in zip(model.trainable_weights, tape.gradient(loss, model.trainable_weights)):
        weight.assign_sub(0.1 * slope)
    assert_near(graph.run(y, dict.fromkeys(graph.inputs, x)), model(x))


@pytest.mark.parametrize(
    "layer, shared_axes",
    [
        ("k.Dropout(0.25)", ()),
        ("k.Dropout(0.25, noise_shape=(None, 1, None))", (1,)),
        ("k.SpatialDropout1D(0.25)", (1,)),
        ("k.GaussianNoise(0.5)", ()),
        ("k.GaussianDropout(0.25)", ()),
        ("k.AlphaDropout(0.25)", ()),
        ("k.SimpleRNN(8, dropout=0.5, return_sequences=True)", ()),
        ("k.SimpleRNN(8, recurrent_dropout=0.5, return_sequences=True)", ()),
    ],
)
def test_noise_is_distributed_as_in_keras(layer, shared_axes, rng, tmp_path):
    k = Keras("keras")
    k.utils.set_random_seed(0)
    rg.set_seed(0)
    model = randomize(k.Sequential([k.Input((3, 8)), eval(layer)]), rng)
    graph, x = load(model, tmp_path / "model.keras"), np.ones((20000, 3, 8), "f")
    y, expected = (
        graph.run(*graph.outputs.values(), dict.fromkeys(graph.inputs, x), training=True),
        model(x, training=True),
    )
    for statistic in (np.mean, np.std):
        np.testing.assert_allclose(statistic(y, 0), statistic(expected, 0), atol=0.04)
    assert np.all(y == y[:, :1]) == (shared_axes == (1,))


@pytest.mark.parametrize("format", ["onnx", "savedmodel", "graphdef", "metagraph"])
def test_it_is_saved_with_its_gradient(format, saved, rng, tmp_path):
    model, path = saved
    graph, (x,) = rg.load(path), samples(model, rng)
    (graph.outputs["slope"],) = graph.gradients(graph["logits"][:, 0], graph["image"])
    target = tmp_path / ("model.meta" if format == "metagraph" else "model")
    graph.save(target, format)
    with tf.GradientTape() as tape:
        tape.watch(image := tf.constant(x))
        logits = model(image)
        first = logits[:, 0]
    if format == "onnx":
        results = onnxruntime.InferenceSession(target).run(["logits", "slope"], {"image": x})
    elif format == "savedmodel":
        named = tf.saved_model.load(target).signatures["serving_default"](image=image)
        results = [named["logits"].numpy(), named["slope"].numpy()]
    else:
        results = rg.load(target).run(["logits", "slope"], {"image": x})
    assert_near(results[0], logits)
    assert_near(results[1], tape.gradient(first, image))


def test_recurrent_layers_become_those_of_onnx(rng, tmp_path):
    k = Keras("tf_keras")
    layers = [
        k.Masking(),
        k.Bidirectional(k.LSTM(3, "softsign", return_sequences=True)),
        k.GRU(2, "softsign", name="y"),
    ]
    model = randomize(k.Sequential([k.Input((None, 4), name="x"), *layers]), rng)
    source, target = save(model, tmp_path / "model.h5"), tmp_path / "model.onnx"
    assert tf2onnx(["--keras", str(source), "--output", str(target), "--opset", "13"]) == 0
    ops = [node.op_type for node in onnx.load(target).graph.node]
    assert (ops.count("LSTM"), ops.count("GRU"), ops.count("Loop")) == (2, 1, 0)
    (x,) = samples(model, rng, padded="wholly")
    assert_near(onnxruntime.InferenceSession(target).run(["y"], {"x": x})[0], call(model, [x])[0])


def test_the_layers_of_applications(rng, tmp_path):
    from keras.src.applications import convnext, inception_resnet_v2

    k = Keras("keras")
    x = k.Input((3, 4))
    y = convnext.StochasticDepth(0.5)(convnext.LayerScale(0.1, 4)(x))
    model = randomize(k.Model(x, inception_resnet_v2.CustomScaleLayer(0.2)([x, y])), rng)
    assert_agrees(load(model, tmp_path / "model.keras"), model, samples(model, rng), rng)
