"""Times the gradients of networks from SavedModels, beside the same from ONNX and beside tf.function."""

import argparse
import functools
from pathlib import Path

import numpy as np
from gradients import check_agreement
from timing import in_ms, time_in_turns
from workloads import CACHE, build

import regraft as rg


def mobilenet(keras):
    return keras.applications.MobileNetV3Large(
        (360, 360, 3), weights=None, include_preprocessing=False, classifier_activation=None
    )


def residual(keras):
    convolution = functools.partial(keras.layers.Conv2D, 16, 3, padding="same")
    images = keras.Input((128, 128, 3))
    x = convolution(activation="relu")(images)
    for _ in range(3):
        x = keras.layers.ReLU()(x + convolution()(convolution(activation="relu")(x)))
    return keras.Model(images, x)


def encoder(keras):
    layers = keras.layers
    x = tokens = keras.Input((128, 384))
    for _ in range(6):
        normed = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(12, 32)(normed, normed)
        x = x + layers.Dense(384)(layers.Dense(1536, activation="gelu")(layers.LayerNormalization()(x)))
    return keras.Model(tokens, x)


def lstm(keras):
    layers = [keras.layers.LSTM(256, return_sequences=True) for _ in range(2)]
    return keras.Sequential([keras.Input((100, 128)), *layers])


# Each with the order in which it takes the axes of the workload's example.
IN_KERAS = {
    "mobilenet": (mobilenet, (0, 2, 3, 1)),
    "residual": (residual, (0, 2, 3, 1)),
    "encoder": (encoder, (0, 1, 2)),
    "lstm": (lstm, (1, 0, 2)),
}


def save(name: str, from_onnx: rg.Graph, x: np.ndarray, folder: Path) -> np.ndarray:
    """Has TensorFlow save the network if Keras has it, and otherwise converts it. Returns its input."""
    import tensorflow as tf
    import tf_keras

    if name not in IN_KERAS:
        from_onnx.save(folder, "savedmodel")
        return x
    make, axes = IN_KERAS[name]
    model, x = make(tf_keras), np.ascontiguousarray(x.transpose(axes))
    for layer in model.layers:
        if isinstance(layer, tf_keras.layers.BatchNormalization):
            layer.momentum = 0.0
    # This gives the norms statistics that keep activations in range.
    model(x, training=True)
    root = tf.Module()
    root.weights = model.weights
    serve = tf.function(lambda x: {"y": model(x)}, input_signature=[tf.TensorSpec(x.shape, name="x")])
    tf.saved_model.save(root, str(folder), signatures=serve)
    return x


def measure(name: str, seconds: float) -> dict[str, float]:
    import tensorflow as tf

    workload = build(name)
    from_onnx, folder = rg.load(workload.export(name)), CACHE / f"{name}-saved"
    x = save(name, from_onnx, workload.example.numpy(), folder)
    loaded = tf.saved_model.load(str(folder))
    serve = loaded.signatures["serving_default"]
    variables = {variable.name.removesuffix(":0"): variable for variable in serve.trainable_variables}

    @tf.function
    def in_tensorflow(x):
        with tf.GradientTape() as tape:
            if workload.of_input:
                tape.watch(x)
            loss = tf.reduce_sum(tf.square(serve(x=x)["y"]))
        return list(
            map(tf.convert_to_tensor, tape.gradient(loss, [x] if workload.of_input else list(variables.values())))
        )

    def in_regraft(graph: rg.Graph, weights: list, x: np.ndarray):
        loss = rg.ops.sum(graph["y"] * graph["y"])
        return functools.partial(
            graph.compile(graph.gradients(loss, ["x"] if workload.of_input else weights), ["x"]), x
        )

    rivals = {
        "from the SavedModel": in_regraft(rg.load(folder), list(variables), x),
        "from ONNX": in_regraft(from_onnx, list(from_onnx.weights), workload.example.numpy()),
        "tf.function": functools.partial(in_tensorflow, tf.constant(x)),
    }
    check_agreement(f"{name}: the gradient of tf.function", rivals["from the SavedModel"](), rivals["tf.function"]())
    return time_in_turns(rivals, seconds, least_rounds=3)


def tensorflow(options: argparse.Namespace) -> None:
    for name in options.workloads:
        print(f"{name}: {in_ms(measure(name, options.seconds))}")
