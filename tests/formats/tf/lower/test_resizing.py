"""What resizing does with NaN and with flat regions, and convolutions with integers, against TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

from support import assert_close
from support.tf_models import load_graph_def, new_session

METHODS = ["bilinear", "bicubic", "area", "lanczos3", "lanczos5", "gaussian", "mitchellcubic"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("antialias", [False, True])
def test_a_nan_stays_near_its_pixel(method, antialias, rng, tmp_path):
    x, seed = rng.standard_normal((1, 40, 20, 2), "f"), rng.standard_normal((1, 17, 47, 2), "f")
    x[0, 9, 0, 1] = seed[0, 16, 30, 0] = np.nan
    with tf.Graph().as_default(), new_session() as session:
        source = tf.compat.v1.placeholder("float32", x.shape, "x")
        y = tf.identity(tf.image.resize(source, (17, 47), method, antialias=antialias), "y")
        # It has no gradient for areas.
        expected = session.run([y] if method == "area" else [y, *tf.gradients(y, source, seed)], {source: x})
        graph = load_graph_def(session.graph_def, tmp_path)
    actual = graph.run(["y", *graph.gradients("y", "x", seed)], {"x": x})
    for got, wanted in zip(actual, expected):
        # TensorFlow pads its filters with zeros, which carry the NaN a pixel further.
        assert_close(got[~np.isnan(wanted)], wanted[~np.isnan(wanted)], 1e-4)
        assert np.isnan(got).sum() >= np.isnan(wanted).sum() / 2
    assert 0 < np.isnan(actual[1]).mean() < 0.2


def test_a_flat_region_stays_flat(rng, tmp_path):
    x = np.broadcast_to(rng.standard_normal(8, "f"), (1, 7, 9, 8)).copy()
    x[0, 0, 0] = 0
    with tf.Graph().as_default(), new_session() as session:
        source = tf.compat.v1.placeholder("float32", x.shape, "x")
        y = tf.nn.max_pool2d(tf.image.resize(source, (24, 22)), 2, 2, "VALID", name="y")
        (expected,) = session.run(tf.gradients(y, source), {source: x})
        graph = load_graph_def(session.graph_def, tmp_path)
    assert_close(graph.run(graph.gradients("y", "x")[0], {"x": x}), expected)


def test_a_convolution_of_integers_is_exact(rng, tmp_path):
    x, kernel = rng.integers(-(2**25), 2**25, (1, 6, 6, 3), "int32"), rng.integers(-2, 3, (3, 3, 3, 2), "int32")
    with tf.Graph().as_default(), new_session() as session:
        y = tf.nn.conv2d(tf.compat.v1.placeholder("int32", x.shape, "x"), kernel, 1, "SAME", name="y")
        expected = session.run(y, {"x:0": x})
        graph = load_graph_def(session.graph_def, tmp_path)
    assert_close(graph.run("y", {"x": x}), expected)
