"""Times the TFLite files that regraft writes, beside those that TensorFlow's converter writes of the same networks.

For the networks of `twins.py`, regraft starts from PyTorch's ONNX export and the converter from Keras's SavedModel.
For the others both start from the same SavedModel. The files run in TensorFlow's interpreter, on one thread.
"""

import argparse
import functools
import tempfile

import numpy as np
import tensorflow as tf
import tf_keras
import twins
from timing import time_in_turns

import regraft as rg


def from_twins(name: str, _shape: tuple, _folder: str) -> tuple[rg.Graph, tf.lite.TFLiteConverter]:
    exported, saved_model = twins.files_of(name)
    return rg.load(exported), tf.lite.TFLiteConverter.from_saved_model(str(saved_model))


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


# The converter needs Flex ops for a recurrent layer with an open batch, and to pool a volume.
REFUSED = ("3D convolutions", "LSTM", "bidirectional GRU", "convolutions and RNN")
NETWORKS = {
    **{name: (from_twins, name, shape) for name, (_, shape) in twins.NETWORKS.items() if name not in REFUSED},
    "MobileNetV2": (from_keras, tf_keras.applications.MobileNetV2, twins.PICTURE),
    "MobileNetV3": (from_keras, tf_keras.applications.MobileNetV3Small, twins.PICTURE),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="for each row")
    parser.add_argument("--int8", action="store_true", help="each tool quantises the network first")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    options = parser.parse_args()
    print("| Network | regraft's file | The converter's | Ratio | Ratio of sizes |\n|---|---|---|---|---|")
    for name in options.networks:
        load, network, shape = NETWORKS[name]
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        with tempfile.TemporaryDirectory() as folder:
            graph, converter = load(network, shape, folder)
            files = write_both(graph, converter, x, options.int8)
        runners = [tf.lite.Interpreter(model_content=each, num_threads=1).get_signature_runner() for each in files]
        if not options.int8:
            (output,) = graph.outputs
            np.testing.assert_allclose(runners[0](x=x)[output], graph.run(output, {"x": x}), rtol=1e-3, atol=1e-3)
        rivals = {str(i): functools.partial(runner, x=x) for i, runner in enumerate(runners)}
        ours, theirs = time_in_turns(rivals, options.seconds).values()
        times = f"{ours * 1e3:.2f} | {theirs * 1e3:.2f} | {ours / theirs:.2f}"
        print(f"| {name} {list(shape)} | {times} | {len(files[0]) / len(files[1]):.2f} |", flush=True)


if __name__ == "__main__":
    main()
