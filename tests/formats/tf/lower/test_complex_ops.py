"""TensorFlow's ops on complex tensors, with their gradients."""

import numpy as np
import pytest
import tensorflow as tf

import regraft as rg
from support import assert_close
from support.tf_models import building, load, v1

raw = tf.raw_ops


def sparse_product(z, w):
    return raw.SparseTensorDenseMatMul(
        a_indices=tf.constant([[0, 1], [2, 0], [2, 2]], tf.int64),
        a_values=z[0],
        a_shape=[3, 3],
        b=w,
        adjoint_a=True,
        adjoint_b=True,
    )


UNARY = ["Neg", "Square", "Sqrt", "Rsqrt", "Reciprocal", "Exp", "Log"]
UNARY += ["Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "ZerosLike", "OnesLike"]
BINARY = ["AddV2", "Sub", "Mul", "RealDiv", "DivNoNan", "Pow"]
UNCONJUGATED = [raw.MulNoNan, raw.Xdivy, raw.Xlogy, raw.SquaredDifference]
FUNCTIONS = {
    **{name: lambda z, w, name=name: getattr(raw, name)(x=z) + w for name in UNARY},
    **{name: lambda z, w, name=name: getattr(raw, name)(x=z, y=w) for name in BINARY},
    "parts": lambda z, w: tf.complex(tf.math.angle(z) * tf.math.real(w), tf.abs(z) * tf.math.imag(w)),
    "constants": lambda z, w: z * tf.constant(1 - 2j, z.dtype, [3]) + w * np.array([1j, 2, 3]) + z**2,
    "casts": lambda z, w: tf.cast(tf.cast(z, tf.float64), z.dtype) * w,
    "adjoints": lambda z, w: tf.matmul(z[None], w[None], adjoint_a=True) + tf.linalg.adjoint(z) @ w,
    "transposes": lambda z, w: tf.matmul(z, w, transpose_b=True) + tf.einsum("ij,ik->kj", z, w),
    "sparse": sparse_product,
    "solve": lambda z, w: tf.linalg.solve(z, w, adjoint=True) + tf.linalg.inv(w),
    "triangular": lambda z, w: tf.linalg.triangular_solve(z, w, adjoint=True),
    "reductions": lambda z, w: tf.reduce_mean(z, 0) * tf.reduce_sum(w) + tf.cumsum(z, 1, True, True),
    "norm": lambda z, w: tf.norm(z, axis=0) * w,
    "movement": lambda z, w: tf.pad(tf.concat([z[::-1, 1:], tf.gather(w, [2, 2], axis=1)], 0), [[1, 0], [0, 2]]),
    "diagonals": lambda z, w: tf.linalg.band_part(z, 0, 1) + tf.linalg.diag(tf.linalg.diag_part(w)),
    "segments": lambda z, w: tf.math.unsorted_segment_sum(z, [1, 0, 1], 3) + tf.scatter_nd([[2], [0], [2]], w, [3, 3]),
    "where": lambda z, w: tf.where(tf.equal(z, z[0]), w, z),
    "scan": lambda z, w: tf.scan(lambda total, row: total * row + w[0], z),
    "spectra": lambda z, w: tf.signal.ifft2d(tf.signal.fftshift(tf.signal.fft(z)) * w),
    # TensorFlow's derivatives of these are not their slopes.
    "values": lambda z, w: tf.stop_gradient(tf.sign(z) + sum(f(x=z, y=w) for f in UNCONJUGATED)) + z * w,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name, rng, tmp_path):
    feeds = {f"{key}:0": rng.standard_normal((3, 3)) + 1j * rng.standard_normal((3, 3)) for key in "zw"}
    with building(control_flow=2) as session:
        z, w = (v1.placeholder(tf.complex128, [3, 3], key) for key in "zw")
        y = FUNCTIONS[name](z, w)
        loss = tf.sin(tf.math.real(y * (1 + 2j))) + 0 * tf.math.real(z[0, 0])
        graph = load(session, tmp_path)
        expected = session.run([y, *map(tf.convert_to_tensor, tf.gradients(loss, [z, w]))], feeds)
    actual = graph.run([y.name, *graph.gradients(loss.name, ["z:0", "w:0"])], feeds)
    for got, wanted in zip(actual, expected, strict=True):
        assert_close(got, wanted, 1e-9)


@pytest.mark.parametrize("function", [tf.linalg.cholesky, tf.linalg.det, tf.reduce_prod, tf.sigmoid, tf.math.log1p])
def test_an_op_without_a_complex_form_is_refused_by_name(function, tmp_path):
    with building() as session:
        y = function(v1.placeholder(tf.complex64, [2, 2], "z"), name="culprit")
        graph = load(session, tmp_path)
    with pytest.raises(rg.Error, match=r"culprit.*complex"):
        graph.run(y.name, {"z": np.eye(2)})


def test_complex_variables_are_read_trained_and_written(rng, tmp_path):
    class Filter(tf.Module):
        def __init__(self):
            self.gain = tf.Variable(np.complex64([1j, 2, 3 - 1j]), name="gain")
            self.state = tf.Variable(np.complex64([0, 0, 1j]), trainable=False, name="state")

        @tf.function(input_signature=[tf.TensorSpec([4], name="x")])
        def __call__(self, x):
            return {"y": tf.signal.irfft(self.state.assign_add(tf.signal.rfft(x)) * self.gain)}

    model, x = Filter(), rng.standard_normal(4).astype("float32")
    tf.saved_model.save(model, str(tmp_path / "a"), model.__call__)
    graph = rg.load(tmp_path / "a")
    (gain,) = graph.weights.values()
    (gradient,) = graph.gradients(rg.ops.sin(graph["y"]), gain)
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = tf.sin(model(x)["y"])
        assert_close(graph.run(gradient, {"x": x}), tape.gradient(loss, model.gain).numpy())
    graph.save(tmp_path / "b")
    again = tf.saved_model.load(str(tmp_path / "b"))
    assert_close(again.signatures["serving_default"](x=x)["y"].numpy(), model(x)["y"].numpy())
