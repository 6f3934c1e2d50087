"""The example that trains an ONNX linear model and hands it to TensorFlow and TensorBoard."""

import runpy

import numpy as np
import tensorflow as tf

from support.command import EXAMPLES


def test_tensorflow_gets_the_trained_model_and_its_graph(tmp_path):
    runpy.run_path(EXAMPLES / "linear_regression.py")["main"](tmp_path)

    predict = tf.saved_model.load(tmp_path / "saved_model").signatures["serving_default"]
    np.testing.assert_allclose(predict(x=tf.eye(3))["y"], [[5], [2], [3.5]], atol=1e-3)
    (log,) = (tmp_path / "logs").iterdir()
    (graph,) = [event.graph_def for event in tf.compat.v1.train.summary_iterator(str(log)) if event.graph_def]
    assert {"x", "y"} <= {node.name for node in tf.compat.v1.GraphDef.FromString(graph).node}
