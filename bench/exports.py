"""Times converted models in the runtime that they were converted for, beside that runtime's native export.

PyTorch exports each network of `twins.py` to ONNX, Keras saves it as a SavedModel, and regraft converts each file to
the other's format.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import tensorflow as tf
from timing import time_in_turns
from twins import NETWORKS, files_of

import regraft as rg


def in_onnxruntime(path: Path, x: np.ndarray) -> Callable[[], np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = rg.get_threads()
    session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, {"x": x})[0]


def in_tensorflow(path: Path, x: np.ndarray) -> Callable[[], np.ndarray]:
    model, tensor = tf.saved_model.load(str(path)), tf.constant(x)
    return lambda: next(iter(model.signatures["serving_default"](x=tensor).values())).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="for each ratio")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    arguments = parser.parse_args()
    print("| network | native, in onnxruntime | converted | native, in TensorFlow | converted |\n|---|---|---|---|---|")
    for name in arguments.networks:
        exported, saved_model = files_of(name)
        x = np.random.default_rng(0).standard_normal(NETWORKS[name][1], np.float32)
        natives = {exported: in_onnxruntime(exported, x), saved_model: in_tensorflow(saved_model, x)}
        cells = []
        for runner, source, native in [(in_onnxruntime, saved_model, exported), (in_tensorflow, exported, saved_model)]:
            converted = native.with_stem(f"{native.stem}-converted")
            rg.load(source).save(converted)
            rivals = {"converted": runner(converted, x), "native": natives[native]}
            np.testing.assert_allclose(rivals["converted"](), natives[source](), rtol=1e-3, atol=1e-3)
            ours, theirs = time_in_turns(rivals, arguments.seconds).values()
            cells += [f"{theirs * 1e3:.1f} ms", f"{ours / theirs:.2f}"]
        print(f"| {name} {list(x.shape)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
