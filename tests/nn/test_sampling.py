"""A sample that lies outside an image is 0, and passes no gradient, whatever the edge of the image holds."""

import numpy as np
import pytest
import tensorflow as tf

import regraft as rg
from support import assert_close
from support.onnx_export import run
from support.onnx_models import load, one_node

f32 = np.float32


def image_with(edge):
    """The first pixel is finite, since onnxruntime's RoiAlign reads it for whatever lies outside."""
    image = np.pad(np.arange(1, 10, dtype=f32).reshape(3, 3), 1, constant_values=edge)
    image[0, 0] = 1
    return image[None, None]


def deform_conv(shifts):
    offsets = np.zeros((1, 2, 5, 5), f32)
    offsets[0, :, 1:4, 2] = np.transpose(shifts)
    return "DeformConv", [np.ones((1, 1, 1, 1), f32), offsets], {}, np.s_[..., 1:4, 2]


ROIS = [f32([[7, 1, 9, 3], [1, -6, 3, -3], [1.5, 1.5, 3, 3]]), np.int64([0, 0, 0])]
GRID = [f32([[[[1.6, 0], [0, -1.3], [0.1, 0.1]]]])]
# The op, its other inputs, its attributes, and the results that do not touch the edge.
SAMPLERS = [
    ("RoiAlign", ROIS, {"sampling_ratio": 2}, ...),
    ("RoiAlign", ROIS, {"sampling_ratio": 2, "mode": "max"}, ...),
    ("GridSample", GRID, {}, ...),
    deform_conv([[0, 4.5], [0.5, -0.5], [-9, 0]]),
    deform_conv([[-2, 0], [0, -3], [2, 0]]),
]


@pytest.mark.parametrize("edge", [np.nan, np.inf])
@pytest.mark.parametrize(("op", "others", "attributes", "clear"), SAMPLERS, ids=[row[0] for row in SAMPLERS])
def test_onnx(op, others, attributes, clear, edge):
    model, feeds = one_node(op, [image_with(edge), *others], opset=19, **attributes)
    finite = dict(zip(feeds, [image_with(7), *others]))
    graph = load(model)
    y = graph.outputs[model.graph.output[0].name][clear]
    actual = graph.run(y, feeds)
    assert np.isfinite(actual).all() and (actual == 0).any()
    assert_close(actual, run(model, feeds)[0][clear])
    (gradient,) = graph.gradients(y, next(iter(feeds)))
    assert_close(graph.run(gradient, feeds), graph.run(gradient, finite))


def test_crop_and_resize(tmp_path):
    image, boxes = image_with(np.nan).reshape(1, 5, 5, 1), f32([[0.3, 1.2, 0.6, 1.5], [-0.5, 0.3, 0.6, 0.6]])
    with tf.Graph().as_default() as source:
        tf.image.crop_and_resize(image, tf.compat.v1.placeholder("float32", [2, 4], "boxes"), [0, 0], [2, 2], name="y")
    (tmp_path / "crop.pb").write_bytes(source.as_graph_def().SerializeToString())
    graph = rg.load(tmp_path / "crop.pb")
    y, gradient = graph.run(["y:0", *graph.gradients("y:0", "boxes:0")], {"boxes:0": boxes})
    assert_close(y, tf.image.crop_and_resize(image, boxes, [0, 0], [2, 2]).numpy())
    expected = tf.raw_ops.CropAndResizeGradBoxes(grads=np.ones_like(y), image=image, boxes=boxes, box_ind=[0, 0])
    assert np.isfinite(gradient).all()
    assert_close(gradient, expected.numpy())
