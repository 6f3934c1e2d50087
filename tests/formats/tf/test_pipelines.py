"""Models that read from queues and iterators, whose ends become the inputs."""

import numpy as np
import pytest
import tensorflow as tf

import regraft as rg
from support import assert_close
from support.onnx_oracle import run_onnx
from support.tf_models import building, load_graph_def, new_session, v1


def from_queue(kind, take):
    def pipeline(images, labels):
        shapes = {"shapes": [[None if kind is tf.queue.PaddingFIFOQueue else 3], []]}
        floor = {"min_after_dequeue": 0} if kind is tf.queue.RandomShuffleQueue else {}
        queue = kind(9, dtypes=["float32", "int32"], **shapes, **floor)
        return queue.enqueue_many([images * 2, labels]), take(queue)

    return pipeline


def from_iterator(images, labels):
    iterator = v1.data.make_initializable_iterator(tf.data.Dataset.from_tensor_slices((images * 2, labels)).batch(2))
    return iterator.initializer, iterator.get_next()


@pytest.mark.parametrize(
    ("pipeline", "shape"),
    [
        (from_queue(tf.queue.FIFOQueue, lambda queue: queue.dequeue()), (3,)),
        (from_queue(tf.queue.RandomShuffleQueue, lambda queue: queue.dequeue_many(2)), (2, 3)),
        (from_queue(tf.queue.PaddingFIFOQueue, lambda queue: queue.dequeue_up_to(2)), (None, None)),
        (from_iterator, (None, 3)),
    ],
    ids=["one", "many", "up-to", "iterator"],
)
def test_the_end_of_a_pipeline_is_the_input(pipeline, shape, rng, tmp_path):
    with building() as session:
        images, labels = v1.placeholder("float32", [4, 3]), v1.placeholder("int32", [4])
        fill, (x, label) = pipeline(images, labels)
        y = tf.multiply(tf.reduce_sum(tf.sin(x) * [1, 2, 3], -1), tf.cast(label, "float32"), name="y")
        graph = load_graph_def(session.graph.as_graph_def(), tmp_path)
        session.run(fill, {images: rng.normal(size=(4, 3)), labels: [1, 2, 3, 4]})
        *batch, expected, slope = session.run([x, label, y, *tf.gradients(y, x)])

    assert (list(graph.inputs), list(graph.outputs)) == ([x.op.name, label.name], ["y"])
    assert tuple(size if isinstance(size, int) else None for size in graph[x.name].shape) == shape
    feeds = dict(zip(graph.inputs, map(np.asarray, batch)))
    assert_close(graph.run("y", feeds), expected)
    assert_close(graph.run(graph.gradients("y", x.name)[0], feeds), slope)
    with pytest.raises(rg.Error, match=f"missing a feed for '{x.op.name}' .* '{label.name}'"):
        graph.run("y")

    graph.save(tmp_path / "model.onnx")
    assert_close(run_onnx(tmp_path / "model.onnx", feeds)[0], expected)
    graph.save(tmp_path / "cut.pb", inputs={"x": x.name, "label": label.name})
    with tf.Graph().as_default() as cut:
        tf.import_graph_def(v1.GraphDef.FromString((tmp_path / "cut.pb").read_bytes()), name="")
    assert_close(np.asarray(new_session(cut).run("y:0", {"x:0": batch[0], "label:0": batch[1]})), expected)
