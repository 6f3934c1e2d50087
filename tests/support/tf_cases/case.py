"""What a case is, and how cases are drawn and put in a GraphDef."""

import dataclasses
import inspect
import zlib
from collections.abc import Callable

import numpy as np
import tensorflow as tf

FAMILIES = {}


def family(generator):
    """Registers a function that is given a Draw and yields cases."""
    FAMILIES[generator.__name__] = generator
    return generator


def is_float(x):
    return tf.as_dtype(x.dtype).is_floating


@dataclasses.dataclass
class Case:
    """A function of tensors, which works both eagerly and in a graph, and the arrays to call it on."""

    name: str
    function: Callable
    arrays: list
    # Stands in for the function where TensorFlow has no CPU kernel or no derivative for it.
    oracle: Callable | None = None
    # The positions of the arrays whose gradients are compared; by default all the floats.
    wrt: tuple | None = None
    # Whether to use finite differences even though TensorFlow registers a derivative.
    differences: bool = False
    tolerance: float | None = None
    # For an op that TensorFlow cannot build, or that cannot be saved, unless its sizes are known.
    needs_sizes: bool = False
    # The last version of GraphDef that had the op, if it has been retired.
    producer: int | None = None

    def __str__(self):
        return f"{self.name} of {', '.join(f'{x.dtype}{list(x.shape)}' for x in self.arrays)}"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def values_only(self):
        return self.but(wrt=())

    def outputs(self, *positions):
        return self.but(function=lambda *xs: [tf.nest.flatten(self.function(*xs))[i] for i in positions])

    def varied(self):
        return [i for i, x in enumerate(self.arrays) if is_float(x)] if self.wrt is None else list(self.wrt)

    def backward(self):
        """The case that is TensorFlow's own backward pass of this one. It has the `*Grad` ops."""

        def gradients(*xs):
            varied = [xs[i] for i in self.varied()]
            with tf.GradientTape() as tape:
                tape.watch(varied)
                loss = tf.reduce_sum(tf.sin(next(y for y in tf.nest.flatten(self.function(*xs)) if is_float(y))))
            return [tf.convert_to_tensor(grad) for grad in tape.gradient(loss, varied) if grad is not None]

        return self.but(name=f"the backward pass of {self.name}", function=gradients)

    def and_backward(self):
        return [self, self.backward()]


def call(name, function, *operands):
    """Of the operands, which may nest, arrays are fed and all else is constant."""
    leaves = tf.nest.flatten(operands)

    def bound(*xs):
        fed = iter(xs)
        filled = [next(fed) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        return function(*tf.nest.pack_sequence_as(operands, filled))

    return Case(name, bound, [leaf for leaf in leaves if isinstance(leaf, np.ndarray)])


def raw(name, *inputs, **attributes):
    function = getattr(tf.raw_ops, name)
    return function(**dict(zip(inspect.signature(function).parameters, inputs)), **attributes)


def op(name, *inputs, **attributes):
    constants = [x for x in inputs if not any(isinstance(leaf, np.ndarray) for leaf in tf.nest.flatten(x))]
    return call(f"{name}{constants or ''}{attributes or ''}", lambda *xs: raw(name, *xs, **attributes), *inputs)


class Draw:
    """Random sizes, settings and arrays. Sizes and settings are plain Python, and so become constants."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def integer(self, low, high):
        """Both ends are included."""
        return int(self.rng.integers(low, high + 1))

    def flag(self):
        return self.pick(False, True)

    def pick(self, *choices):
        return choices[self.integer(0, len(choices) - 1)]

    def sizes(self, count, low=1, high=4):
        return [self.integer(low, high) for _ in range(count)]

    def shape(self, least_rank=0, most_rank=4):
        return self.sizes(self.integer(least_rank, most_rank))

    def broadcastable(self, shape):
        return [self.pick(size, size, 1) for size in shape[self.integer(0, len(shape)) :]]

    def axis(self, shape):
        return self.integer(-len(shape), len(shape) - 1)

    def axes(self, shape):
        return [int(axis) - self.pick(0, len(shape)) for axis in self.rng.permutation(len(shape)) if self.flag()]

    def floats(self, shape, low=-2.0, high=2.0, dtype="float32"):
        return np.asarray(self.rng.uniform(low, high, shape), dtype)

    def doubles(self, shape, low=-2.0, high=2.0):
        return self.floats(shape, low, high, "float64")

    def ints(self, shape, low=-9, high=9, dtype="int32"):
        return np.asarray(self.rng.integers(low, high + 1, shape), dtype)

    def ties(self, shape, low=-1, high=1):
        """Floats of so few values that they tie, and land on kinks."""
        return self.ints(shape, low, high, "float32")

    def distinct(self, shape):
        """Floats of which no two are close."""
        return self.rng.permutation(np.linspace(-2, 2, np.prod(shape), dtype="float32")).reshape(shape)

    def bools(self, shape):
        return self.ints(shape, 0, 1, "bool")

    def indices(self, shape, size):
        return self.ints(shape, 0, size - 1, self.pick("int32", "int64"))

    def coordinates(self, shape, sizes, dtype="int32"):
        return np.stack([self.ints(shape, 0, size - 1, dtype) for size in sizes], -1)


def draw_cases(name, seed):
    return tf.nest.flatten([[item] for item in FAMILIES[name](Draw([zlib.crc32(name.encode()), seed]))])


def build_graph(cases, dynamic):
    """A GraphDef with all the cases, and for each the names of its inputs and outputs."""
    names = []
    with tf.Graph().as_default() as graph:
        for case in cases:
            if case.producer:
                tf.import_graph_def(tf.compat.v1.GraphDef(versions={"producer": case.producer}))
            hidden = dynamic and not case.needs_sizes
            xs = [tf.compat.v1.placeholder(x.dtype, [None] * x.ndim if hidden else x.shape) for x in case.arrays]
            ys = tf.nest.flatten(case.function(*xs))
            names.append(([x.name for x in xs], [y.name for y in ys]))
    return graph.as_graph_def(), names
