"""Random shapes and arrays. Hypothesis picks the shapes and a seed; NumPy, which is much faster, fills them."""

import functools

import hypothesis.extra.numpy as hnp
import hypothesis.strategies as st
import numpy as np

FLOATS = ["float16", "float32", "float64"]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
NUMBERS = FLOATS + INTEGERS

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def shapes(min_dims=0, max_dims=4, min_side=0, max_side=5):
    return hnp.array_shapes(min_dims=min_dims, max_dims=max_dims, min_side=min_side, max_side=max_side)


def random_array(rng, shape, dtype="float32", special=False):
    """Small values, so that integers often tie. If `special`, some floats are zeros, infinities or NaN."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(-9 if dtype.kind == "i" else 0, 10, shape), dtype)
    values = 2 * rng.standard_normal(shape)
    if special:
        values = np.where(rng.random(shape) < 0.2, rng.choice([0, 1, -1, np.inf, -np.inf, np.nan], shape), values)
    return np.asarray(values, dtype)


STRUCTURES = ["noise", "rectified", "sparse", "border", "flat", "stripes", "levels", "padded", "masked"]


def structured_array(rng, shape, dtype="float32", structure=None):
    """A random array with the zeros and ties that real data has and noise lacks. Patches lie in the last two axes."""
    x = random_array(rng, shape, dtype)
    if x.size == 0 or x.ndim == 0:
        return x
    index = np.indices(shape, sparse=True)
    inside = functools.reduce(np.logical_and, [abs(at - rng.integers(at.size)) <= at.size / 4 for at in index[-2:]])
    zero = np.zeros((), dtype)
    match structure or rng.choice(STRUCTURES):
        case "rectified":
            return np.maximum(x, zero)
        case "sparse":
            return np.where(rng.random(shape) < 0.03, x, zero)
        case "border":
            return np.where(inside, x, zero)
        case "flat":
            return np.where(inside, x, x[(..., *(slice(1) for _ in index[-2:]))])
        case "stripes":
            axis = -rng.integers(1, min(x.ndim, 2) + 1)
            return np.take(x, np.arange(shape[axis]) % rng.integers(1, 3), axis)
        case "levels":
            return np.round(x).astype(dtype)
        case "padded":
            return np.where(index[-1] < rng.integers(0, shape[-1] + 1, index[0].shape), x, zero)
        case "masked":
            return np.where(rng.random(index[rng.integers(x.ndim)].shape) < 0.5, x, zero)
    return x


def random_shape(rng, min_dims=1, max_dims=3, min_side=1, max_side=4):
    return tuple(rng.integers(min_side, max_side + 1, rng.integers(min_dims, max_dims + 1)).tolist())


def broadcasting_shapes(rng, count, shape):
    """Shapes that broadcast to `shape` or part of it: each loses some leading axes, and has some sizes set to 1."""
    tails = [shape[rng.integers(len(shape) + 1) :] if rng.random() < 0.3 else shape for _ in range(count)]
    return [tuple(1 if rng.random() < 0.3 else size for size in tail) for tail in tails]
