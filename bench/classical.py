"""Times trees and SVMs beside onnxruntime, and a lookup table, CTC loss and audio features beside TensorFlow."""

import argparse
import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterator

import numpy as np
import onnxruntime
import skl2onnx
import tensorflow as tf
from sklearn import datasets, ensemble, linear_model, svm
from timing import time_in_turns
from workloads import CACHE

import regraft as rg

THREADS = int(os.environ.get("REGRAFT_THREADS", os.cpu_count() or 1))
ESTIMATORS = {
    "forest": (ensemble.RandomForestClassifier(100), 10000),
    "boosted": (ensemble.GradientBoostingClassifier(n_estimators=200, max_depth=5, max_features=3), 1000),
    "svm": (svm.SVC(probability=True), 4000),
    "logistic": (linear_model.LogisticRegression(), 1000),
}
Rivals = dict[str, Callable[[], object]]


def estimators(names: list[str]) -> Iterator[tuple[str, Rivals]]:
    x, y = datasets.make_classification(10000, 30, n_informative=15, n_classes=5, flip_y=0.1, random_state=0)
    x = x.astype("float32")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    for name in names:
        estimator, examples = ESTIMATORS[name]
        path = CACHE / f"sklearn-{name}.onnx"
        if not path.exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            estimator.fit(x[:examples], y[:examples])
            path.write_bytes(skl2onnx.to_onnx(estimator, x[:1], options={"zipmap": False}).SerializeToString())
        start = time.perf_counter()
        g = rg.load(path)
        function = g.compile(list(g.outputs), ["X"])
        function(x[:1])
        middle = time.perf_counter()
        session = onnxruntime.InferenceSession(path, options)
        print(f"{name}: to the first result, {middle - start:.2f} s beside {time.perf_counter() - middle:.2f} s")
        for rows in (1, 100, 10000):
            run = functools.partial(session.run, None, {"X": x[:rows]})
            yield f"{name}, {rows} rows", {"regraft": functools.partial(function, x[:rows]), "onnxruntime": run}


def beside_tensorflow(
    body: Callable[[tf.Tensor], tf.Tensor], x: np.ndarray, gradient: bool, part: object = None
) -> Rivals:
    def with_gradient(x: tf.Tensor) -> object:
        y = body(x)
        return [y, *tf.gradients(y, x)]

    module = tf.Module()
    module.part = part
    module.call = tf.function(lambda x: {"y": body(x)}, input_signature=[tf.TensorSpec(x.shape, x.dtype, "x")])
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder, module.call)
        g = rg.load(folder)
    function = g.compile(["y", *(g.gradients("y", "x") if gradient else [])], ["x"])
    rival = tf.function(with_gradient if gradient else body)
    return {"regraft": functools.partial(function, x), "tensorflow": functools.partial(rival, tf.constant(x))}


def tensorflow_ops() -> Iterator[tuple[str, Rivals]]:
    rng = np.random.default_rng(0)
    keys = rng.choice(10**12, 10**6, replace=False)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, np.arange(len(keys))), -1)
    for count in (1000, 10**6):
        yield f"{count} of a million keys", beside_tensorflow(table.lookup, rng.choice(keys, count), False, table)

    labels = tf.sparse.from_dense(rng.integers(1, 31, (32, 100), "int32"))
    logits = rng.normal(size=(500, 32, 32)).astype("float32")
    yield (
        "CTC loss and gradient",
        beside_tensorflow(lambda x: tf.compat.v1.nn.ctc_loss(labels, x, [500] * 32), logits, True),
    )

    def cepstrum(x: tf.Tensor) -> tf.Tensor:
        power = tf.raw_ops.AudioSpectrogram(input=x, window_size=480, stride=160, magnitude_squared=True)
        return tf.raw_ops.Mfcc(spectrogram=power, sample_rate=16000)

    def rotate(x: tf.Tensor) -> tf.Tensor:
        turn = [[0.9, 0.3, -20, -0.3, 0.9, 40, 0, 0]] * len(x)
        settings = {"output_shape": [224, 224], "interpolation": "BILINEAR", "fill_mode": "REFLECT", "fill_value": 0}
        return tf.raw_ops.ImageProjectiveTransformV3(images=x, transforms=turn, **settings)

    yield "MFCC of 10 s", beside_tensorflow(cepstrum, rng.normal(size=(160000, 1)).astype("float32"), False)
    yield "rotation of 16 images", beside_tensorflow(rotate, rng.random((16, 224, 224, 3), "float32"), False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*ESTIMATORS, "tensorflow"], default=[*ESTIMATORS, "tensorflow"])
    parser.add_argument("--seconds", type=float, default=2)
    arguments = parser.parse_args()
    cases = [estimators([name for name in arguments.only if name in ESTIMATORS])]
    for each in cases + [tensorflow_ops()] * ("tensorflow" in arguments.only):
        for name, rivals in each:
            own, other = time_in_turns(rivals, arguments.seconds, 3).values()
            print(f"{name}: {1000 * own:.3g} ms beside {1000 * other:.3g} ms, {own / other:.2f} times", flush=True)


if __name__ == "__main__":
    main()
