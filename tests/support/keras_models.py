"""Keras 3 and tf_keras as oracles: making a model, saving it, and comparing regraft's results with its own."""

import importlib
import logging
import warnings

import numpy as np
import tensorflow as tf

import regraft as rg

PACKAGES = ["keras", "tf_keras"]
SUFFIXES = [".keras", ".h5"]


class Keras:
    """One of the packages, with its layers as attributes too."""

    def __init__(self, package):
        self.package = importlib.import_module(package)
        self.is_new = package == "keras"

    def __getattr__(self, name):
        return getattr(self.package.layers if hasattr(self.package.layers, name) else self.package, name)


def randomize(model, rng):
    """Initial weights are too regular to show a mix-up. Variances stay positive."""
    for weight in model.weights:
        low = 0.5 if "varia" in weight.name.split("/")[-1] or "stddev" in weight.name else -0.8
        weight.assign(tf.cast(rng.uniform(low, 0.8, tuple(weight.shape)), weight.dtype))
    for layer in model.layers:
        if type(layer).__name__ == "Normalization":
            layer.finalize_state()
    return model


def save(model, path):
    # Both packages warn against .h5, and against a model that is not compiled.
    logging.disable(logging.WARNING)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.save(str(path))
    logging.disable(logging.NOTSET)
    return path


def load(model, path):
    return rg.load(save(model, path))


def samples(model, rng, padded=False):
    """An array for each input. If `padded`, steps are zero: some at the end, the start and between, and all of one."""
    arrays = []
    for tensor in model.inputs:
        shape = [size or 4 + axis for axis, size in enumerate(tensor.shape)]
        dtype = tf.as_dtype(tensor.dtype)
        array = rng.standard_normal(shape) if dtype.is_floating else rng.integers(1, 7, shape)
        if padded and len(shape) > 2 - dtype.is_integer:
            array[0, -2:] = array[1, 0] = array[2, 1 + len(arrays)] = 0
            if padded == "wholly":
                array[3] = 0
        arrays.append(array.astype(dtype.as_numpy_dtype))
    return arrays


def call(model, tensors, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a layer drops a mask.
        inputs = tf.nest.pack_sequence_as(model.input, tensors) if len(tensors) > 1 else tensors[0]
        return tf.nest.flatten(model(inputs, **options))


def assert_near(actual, expected, tolerance=1e-4):
    expected = np.asarray(tf.convert_to_tensor(expected))
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.astype(float), expected.astype(float)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * max(1, np.abs(expected).max(initial=0)))


def counterparts(tensors, weights):
    """The tensor that holds each weight's value. Values tell them apart, since no two random ones are the same."""
    assert len(tensors) == len(weights)
    by_value = {tensor.value.tobytes(): tensor for tensor in tensors.values()}
    return [by_value[weight.numpy().tobytes()] for weight in weights]


def assert_agrees(graph, model, arrays, rng, training=False, tolerance=1e-4):
    """The same outputs, trainable weights and state, and the same gradients for all inputs and weights."""
    inputs, outputs = list(graph.inputs.values()), list(graph.outputs.values())
    weights = counterparts(graph.weights, model.trainable_weights)
    state = counterparts(graph.state, model.non_trainable_weights)
    tensors = [tf.constant(array) for array in arrays]
    floats = [i for i, array in enumerate(arrays) if array.dtype.kind == "f"]
    with tf.GradientTape() as tape:
        tape.watch([tensors[i] for i in floats])
        expected = call(model, tensors, training=training)
    assert len(outputs) == len(expected)

    reached = [i for i, y in enumerate(expected) if y.dtype.is_floating]
    seeds = [rng.standard_normal(expected[i].shape).astype(expected[i].dtype.as_numpy_dtype) for i in reached]
    sources = [tensors[i] for i in floats] + list(model.trainable_weights)
    slopes = graph.gradients([outputs[i] for i in reached], [inputs[i] for i in floats] + weights,
                             [graph.constant(seed) for seed in seeds])  # fmt: skip
    wanted = tape.gradient([expected[i] for i in reached], sources, list(map(tf.constant, seeds)))
    wanted = [tf.zeros_like(source) if value is None else value for source, value in zip(sources, wanted)]
    assert all(slope is not None or not np.any(value) for slope, value in zip(slopes, wanted))
    pairs = [*zip(outputs, expected), *((slope, value) for slope, value in zip(slopes, wanted) if slope is not None)]
    results = graph.run([tensor for tensor, _ in pairs], dict(zip(inputs, arrays)), training=training)
    for result, (tensor, value) in zip(results, pairs):
        assert_near(result, value, tolerance)
        assert all(size == actual for size, actual in zip(tensor.shape, result.shape) if isinstance(size, int))
    for tensor, weight in zip(state, model.non_trainable_weights):
        assert_near(tensor.value, weight.numpy(), tolerance)
