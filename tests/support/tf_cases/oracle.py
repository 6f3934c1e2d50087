"""What TensorFlow says about a case, and comparing another result with that."""

import numpy as np
import tensorflow as tf

from support.tf_cases.case import is_float

TOLERANCES = {"float16": 1e-2, "float32": 5e-5, "float64": 1e-9}


class Expected:
    """A case's outputs, and the gradients of their sum when weighted by `seeds`. It has None where TensorFlow does."""

    def __init__(self, case):
        self.case = case
        self.rng = np.random.default_rng(0)
        xs = [tf.constant(x) for x in case.arrays]
        varied = [xs[i] for i in case.varied()]
        with tf.GradientTape() as tape:
            tape.watch(varied)
            ys = self._evaluate(xs)
        self.outputs = [np.asarray(y) for y in ys]
        self.seeds = {
            i: np.asarray(self.rng.uniform(-1, 1, y.shape), y.dtype) for i, y in enumerate(self.outputs) if is_float(y)
        }
        self.has_derivative = not case.differences
        self.gradients = [None] * len(varied)
        try:
            if self.seeds and varied and self.has_derivative:
                found = tape.gradient(
                    [ys[i] for i in self.seeds], varied, [tf.constant(s) for s in self.seeds.values()]
                )
                self.gradients = [None if g is None else np.asarray(tf.convert_to_tensor(g)) for g in found]
        except LookupError:
            self.has_derivative = False

    def _evaluate(self, xs):
        return tf.nest.flatten((self.case.oracle or self.case.function)(*xs))

    def check_outputs(self, outputs):
        assert len(outputs) <= len(self.outputs)
        for i, actual in enumerate(outputs):
            self._compare(f"output {i}", actual, self.outputs[i])

    def check_gradients(self, gradients):
        """Where TensorFlow has no derivative, finite differences of its forward op stand in."""
        for position, actual, expected in zip(self.case.varied(), gradients, self.gradients, strict=True):
            actual = np.zeros_like(self.case.arrays[position]) if actual is None else actual
            if expected is not None:
                self._compare(f"gradient {position}", actual, expected)
            elif actual.any() or not self.has_derivative:
                self._compare_with_differences(position, actual)

    def _compare(self, what, actual, expected):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
            f"{what} is {actual.dtype}{actual.shape}"
        )
        if not is_float(expected):
            return np.testing.assert_array_equal(actual, expected, what)
        dtypes = [x.dtype.name for x in [*self.case.arrays, *self.outputs] if is_float(x)]
        tolerance = self.case.tolerance or max(TOLERANCES[dtype] for dtype in dtypes)
        # The extreme of no numbers is huge, and says nothing about the others' precision.
        scale = np.abs(expected, where=np.abs(expected.astype("float64")) < 1e30, out=np.ones_like(expected)).max(
            initial=1
        )
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale, err_msg=what)

    def _compare_with_differences(self, position, actual):
        x = self.case.arrays[position]
        step, tolerance = (1e-6, 1e-6) if x.dtype == "float64" else (1e-3, 1e-2)
        direction = self.rng.uniform(-1, 1, x.shape)

        def weighted(moved):
            ys = self._evaluate([tf.constant(moved if i == position else x) for i, x in enumerate(self.case.arrays)])
            return [np.asarray(ys[i], "float64") * seed for i, seed in self.seeds.items()]

        ahead, behind = (weighted(np.asarray(x + h * direction, x.dtype)) for h in (step, -step))
        slope = sum(np.sum(a - b) for a, b in zip(ahead, behind)) / (2 * step)
        np.testing.assert_allclose(np.sum(actual * direction), slope, tolerance, tolerance, err_msg=f"slope {position}")
