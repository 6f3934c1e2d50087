"""Times the TFLite files that regraft writes, beside those that TensorFlow's converter writes of the same networks.

regraft starts from PyTorch's ONNX export of a network that has the same weights, or else from the Keras model's
SavedModel. Both files run in TensorFlow's interpreter, on one thread.
"""

import argparse
import functools
import tempfile

import numpy as np
import tensorflow as tf
import tf_keras
import torch
from exports import SHAPES, resnet_pair, transformer_pair
from timing import time_in_turns

import regraft as rg


def from_onnx(make_pair, shape: tuple, folder: str) -> tuple[rg.Graph, tf.lite.TFLiteConverter]:
    net, forward = make_pair()
    torch.onnx.export(net, (torch.randn(shape),), f"{folder}/model.onnx", input_names=["x"], dynamo=False)
    function = tf.function(forward).get_concrete_function(tf.TensorSpec(shape, name="x"))
    root = tf.Module()
    root.weights = list(function.variables)
    return rg.load(f"{folder}/model.onnx"), tf.lite.TFLiteConverter.from_concrete_functions([function], root)


def from_keras(application, shape: tuple, folder: str) -> tuple[rg.Graph, tf.lite.TFLiteConverter]:
    model = application(weights=None, input_tensor=tf_keras.Input(shape[1:], name="x"))
    # Without statistics of its own, the signal dies out, and has no range to calibrate.
    for layer in model.layers:
        layer.momentum = 0
    model(np.random.default_rng(0).standard_normal((4, *shape[1:]), np.float32), training=True)
    model.export(folder)
    return rg.load(folder), tf.lite.TFLiteConverter.from_saved_model(folder)


def write_both(graph: rg.Graph, converter: tf.lite.TFLiteConverter, x: np.ndarray, int8: bool) -> tuple[bytes, bytes]:
    if int8:
        graph = graph.quantize("int8", [{"x": x}])
        converter.optimizations, converter.representative_dataset = [tf.lite.Optimize.DEFAULT], lambda: [[x]]
    return graph.to_bytes("tflite"), converter.convert()


NETWORKS = {
    "ResNet-18": (from_onnx, resnet_pair, SHAPES["resnet"]),
    "encoder": (from_onnx, transformer_pair, SHAPES["transformer"]),
    "MobileNetV2": (from_keras, tf_keras.applications.MobileNetV2, SHAPES["resnet"]),
    "MobileNetV3": (from_keras, tf_keras.applications.MobileNetV3Small, SHAPES["resnet"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="for each row")
    parser.add_argument("--int8", action="store_true", help="each tool quantises the network first")
    options = parser.parse_args()
    rows = []
    for name, (load, network, shape) in NETWORKS.items():
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        with tempfile.TemporaryDirectory() as folder:
            files = write_both(*load(network, shape, folder), x, options.int8)
        runners = [tf.lite.Interpreter(model_content=each, num_threads=1).get_signature_runner() for each in files]
        if not options.int8:
            np.testing.assert_allclose(*(next(iter(run(x=x).values())) for run in runners), rtol=1e-3, atol=1e-3)
        rivals = {str(i): functools.partial(runner, x=x) for i, runner in enumerate(runners)}
        ours, theirs = time_in_turns(rivals, options.seconds).values()
        times = f"{ours * 1e3:.2f} | {theirs * 1e3:.2f} | {ours / theirs:.2f}"
        rows.append(f"| {name} {list(shape)} | {times} | {len(files[0]) / len(files[1]):.2f} |")
    print(
        "| Network | regraft's file | The converter's | Ratio | Ratio of sizes |\n|---|---|---|---|---|",
        *rows,
        sep="\n",
    )


if __name__ == "__main__":
    main()
