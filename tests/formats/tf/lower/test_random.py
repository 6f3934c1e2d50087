"""The ops that draw new numbers in each run have TensorFlow's distributions, and a generator has its numbers."""

import numpy as np
import pytest
import tensorflow as tf

import regraft as rg
from support.compare import assert_close
from support.tf_cases.case import raw
from support.tf_models import run_in_tensorflow

COUNT = 4000
BOXES = [[[0.1, 0.2, 0.5, 0.6], [0.6, 0.5, 0.9, 1.0]]]


def both(function, tmp_path):
    """Two functions that run `function`'s op anew: one in regraft and one in TensorFlow."""
    with tf.Graph().as_default() as graph:
        names = [y.name for y in tf.nest.flatten(function())]
    (tmp_path / "random.pb").write_bytes(graph.as_graph_def().SerializeToString())
    model, session = rg.load(tmp_path / "random.pb"), tf.compat.v1.Session(graph=graph)
    rg.set_seed(0)
    return lambda: model.run(names), lambda: session.run(names)


def assert_same_distribution(actual, expected):
    """A Kolmogorov-Smirnov test at a level of about 1e-5."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    a, b = np.sort(actual, None), np.sort(expected, None)
    points = np.concatenate([a, b])
    assert np.abs(np.searchsorted(a, points, "right") - np.searchsorted(b, points, "right")).max() < 3.5 * a.size**0.5


@pytest.mark.parametrize(
    ("name", "inputs", "attributes"),
    [
        *(
            (name, [[COUNT]], {"dtype": dtype})
            for name in ["RandomUniform", "RandomStandardNormal", "TruncatedNormal"]
            for dtype in ["float16", "float32", "float64"]
        ),
        ("RandomUniformInt", [[COUNT], -3, 4], {}),
        ("RandomUniformInt", [[COUNT], np.int64(-(2**62)), np.int64(2**62 + 9)], {}),
        ("Multinomial", [[[0.0, -np.inf, 1.5, -1.0]], COUNT], {"output_dtype": "int32"}),
    ],
)
def test_distribution(name, inputs, attributes, tmp_path):
    ours, theirs = both(lambda: raw(name, *inputs, seed=1, seed2=2, **attributes), tmp_path)
    first, second = ours()[0], ours()[0]
    assert_same_distribution(first, theirs()[0])
    assert not np.array_equal(first, second)


def test_shuffle_moves_whole_rows_anywhere(tmp_path):
    rows = np.arange(10).reshape(5, 2)
    ours, theirs = both(lambda: raw("RandomShuffle", rows, seed=1), tmp_path)
    actual, expected = (np.array([run()[0] for _ in range(400)]) for run in (ours, theirs))
    assert (np.sort(actual, 1) == rows).all()
    assert (actual[..., 1] == actual[..., 0] + 1).all()
    assert_same_distribution(actual[:, 0, 0], expected[:, 0, 0])


@pytest.mark.parametrize(
    ("name", "inputs", "attributes"),
    [
        ("SampleDistortedBoundingBox", [BOXES], {"min_object_covered": 0.8, "aspect_ratio_range": [0.5, 2]}),
        ("SampleDistortedBoundingBoxV2", [BOXES, 0.9], {"area_range": [0.1, 0.4], "max_attempts": 5}),
        (
            "SampleDistortedBoundingBoxV2",
            [np.zeros([1, 0, 4], "float32"), 0.5],
            {"use_image_if_no_bounding_boxes": True},
        ),
    ],
)
def test_random_crops(name, inputs, attributes, tmp_path):
    ours, theirs = both(lambda: raw(name, [40, 60, 3], *inputs, seed=1, **attributes), tmp_path)
    actual, expected = ([run() for _ in range(500)] for run in (ours, theirs))
    for output in range(3):
        a, b = (np.array([sample[output].ravel() for sample in samples]) for samples in (actual, expected))
        for column in range(a.shape[1]):
            assert_same_distribution(a[:, column], b[:, column])


def test_dropout_has_one_mask_for_both_passes(tmp_path):
    with tf.Graph().as_default() as graph:
        tf.identity(tf.nn.dropout(tf.compat.v1.placeholder("float32", [None], "x"), 0.25), "y")
    (tmp_path / "dropout.pb").write_bytes(graph.as_graph_def().SerializeToString())
    model = rg.load(tmp_path / "dropout.pb")
    y, gradient = model.run(["y", *model.gradients("y", "x")], {"x": np.ones(COUNT)})
    np.testing.assert_array_equal(y, gradient)
    np.testing.assert_allclose(np.unique(y), [0, 4 / 3])
    assert abs((y == 0).mean() - 0.25) < 0.03


def test_a_generator_goes_on_from_its_saved_state(tmp_path):
    module = tf.Module()
    # The low half of the counter is about to carry.
    module.generator = generator = tf.random.Generator.from_state([-700, 5, 1234], "philox")

    def draw(x):
        handle, shape = generator.state.handle, tf.shape(x)
        first = tf.raw_ops.RngReadAndSkip(resource=handle, alg=1, delta=tf.constant(2, tf.uint64))
        numbers = [generator.normal(shape), generator.uniform(shape, 0, 9, tf.int32), generator.truncated_normal([5])]
        numbers += [generator.make_seeds(2), generator.uniform_full_int([2])]
        tf.raw_ops.RngSkip(resource=handle, algorithm=1, delta=3)
        for name in ("Uniform", "StandardNormalV2", "TruncatedNormal", "UniformFullInt"):
            numbers.append(raw(f"Stateful{name}", handle, 1, shape))
        numbers.append(raw("StatefulUniformInt", handle, 1, shape, -3, 4))
        _, total = tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y + generator.uniform(shape)), (0, x))
        return {f"y{i}": y for i, y in enumerate([*numbers, total, first + numbers[3][0, 0]])}

    module.draw = tf.function(draw, input_signature=[tf.TensorSpec([None], name="x")], autograph=False)
    tf.saved_model.save(module, tmp_path / "model", module.draw)
    graph, x = rg.load(tmp_path / "model"), np.ones(3, "float32")
    for _ in range(2):
        expected = module.draw(x)
        for actual, wanted in zip(graph.run(list(expected), {"x": x}), expected.values()):
            assert_close(actual, wanted.numpy())
    graph.save(tmp_path / "again", outputs={"y0": graph["y0"]})
    assert_close(run_in_tensorflow(tmp_path / "again", ["y0"], x=x)[0], module.draw(x)["y0"].numpy())
