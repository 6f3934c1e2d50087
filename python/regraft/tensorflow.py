"""A graph as a TensorFlow callable. regraft runs it in both directions, on TensorFlow's own memory."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.eager import record

from regraft._bridge import Bridge
from regraft._core import Graph, Tensor
from regraft._program import Flags, Precision, Program, Tape, Value, is_float, name_of
from regraft._tf import operation_name, static_shape
from regraft._typing import Keys

__all__ = ["Function", "function"]


class Function(tf.Module):  # type: ignore[misc]
    """Takes the inputs by position or by name, and returns a tensor, or a dict if there are several outputs.

    It calls back into Python, so it cannot be part of a SavedModel; Graph.save writes one of plain ops.
    """

    def __init__(self, bridge: Bridge) -> None:
        super().__init__(name="regraft")
        self._bridge = bridge
        self._variables = _make_variables(bridge.weights, True) + _make_variables(bridge.state, False)
        #: The trainable variables, by their names in the graph.
        self.weights = dict(zip(bridge.weights, self._variables))

    def __call__(self, /, *args: Any, training: bool = False, **kwargs: Any) -> Any:
        program = self._bridge.program(bool(training))
        values = zip(self._bridge.arguments(args, kwargs), program.inputs)
        tensors = [tf.convert_to_tensor(value, dtype_hint=_dtype_of(like)) for value, like in values]
        tensors += [variable.value() for variable in self._variables]
        others = self._variables[len(self.weights) :]
        wanted = [x.dtype.real_dtype.is_floating and i < len(tensors) - len(others) for i, x in enumerate(tensors)]
        seed = tf.random.uniform((), maxval=2**62, dtype=tf.int64)
        results = _call(program, seed, tensors, tuple(wanted), others if training else [])
        for variable, moved in zip(others, results[len(program.outputs) :]):
            variable.assign(moved)
        return self._bridge.results(results[: len(program.outputs)])

    def update_graph(self) -> Graph:
        """Writes the variables into the graph that the function was made from, and returns that."""
        return self._bridge.store([variable.numpy() for variable in self._variables])


def function(
    graph: Graph,
    inputs: Keys | None = None,
    outputs: Keys | None = None,
    weights: Keys | None = None,
    memory_budget: int | str | None = None,
    *,
    precision: Precision = "float32",
    device: str = "cpu",
) -> Function:
    """A callable that a GradientTape differentiates, to any order.

    `weights`, by default the graph's, become its `trainable_variables`. They are copies, which `update_graph`
    writes back. On a `device`, all arguments and results go through the host.
    """
    return Function(Bridge(graph, inputs, outputs, weights, memory_budget, precision, device))


def _make_variables(tensors: Mapping[str, Tensor], trainable: bool) -> list[Any]:
    return [
        tf.Variable(tf.cast(tensor.value, _dtype_of(tensor)), trainable=trainable, name=operation_name(name))
        for name, tensor in tensors.items()
    ]


def _dtype_of(tensor: Tensor) -> Any:
    return tf.as_dtype(name_of(tensor.dtype))


#: Computes a program's results, from the arrays and the seed.
_Compute = Callable[[list[NDArray[Any]], int], list[Value]]


def _call(
    program: Program,
    seed: Any,
    tensors: list[Any],
    wanted: Flags,
    moving: Sequence[Any] = (),
    shortcut: Callable[[list[NDArray[Any]], int], list[Value] | None] = lambda *_: None,
) -> list[Any]:
    """The program's outputs, then the next values of `moving`. Only the `wanted` tensors get gradients."""
    # In a tf.function, a gradient is traced before the first run.
    keeps = program.is_forward and tf.executing_eagerly() and record.should_record_backprop(tensors)
    tapes: dict[tuple[Any, ...], Tape | None] = {}

    def forward(arrays: list[NDArray[Any]], seed: int) -> list[Value]:
        if (results := shortcut(arrays, seed)) is not None:
            return results
        tapes.clear()
        results, moved, tapes[_run_key(arrays, seed)] = program.start(arrays, seed, wanted if keeps else ())
        return results + moved

    def differentiable(*arguments: Any) -> tuple[list[Any], Any]:
        def gradient(*upstream: Any) -> list[Any]:
            nonlocal keeps
            keeps = program.is_forward
            given = tuple(grad is not None and is_float(output) for grad, output in zip(upstream, program.outputs))
            backward, positions = program.backward(wanted, given)
            grads = [tf.convert_to_tensor(grad) for grad in compress(upstream, given)]

            def from_tape(arrays: list[NDArray[Any]], seed: int) -> list[Value] | None:
                tape = tapes.pop(_run_key(arrays[: len(arguments)], seed), None)
                return tape.gradients(wanted, given, arrays[len(arguments) :]) if tape else None

            flags = wanted + (True,) * len(grads)
            results = _call(backward, seed, [*arguments, *grads], flags, (), from_tape) if backward else []
            found = dict(zip(positions, results))
            return [_cast(found[i], x.dtype) if i in found else None for i, x in enumerate(arguments)]

        specs = [tf.TensorSpec(static_shape(output), _dtype_of(output)) for output in program.outputs]
        specs += [tf.TensorSpec(variable.shape, variable.dtype) for variable in moving]
        return _run(forward, seed, arguments, specs), gradient

    return list(tf.custom_gradient(differentiable)(*tensors))


def _run_key(arrays: Sequence[NDArray[Any]], seed: int) -> tuple[Any, ...]:
    """A seed may come twice. A tape keeps its arguments alive, so no other values can have their addresses."""
    return seed, *((array.ctypes.data, array.shape) for array in arrays)


def _run(compute: _Compute, seed: Any, tensors: Sequence[Any], specs: list[Any]) -> list[Any]:
    def eagerly(seed: Any, *tensors: Any) -> list[Any]:
        arrays = compute([_to_array(tensor) for tensor in tensors], int(seed))
        return [_cast(_to_tensor(np.asarray(array)), spec.dtype) for array, spec in zip(arrays, specs)]

    if tf.executing_eagerly():
        return eagerly(seed, *tensors)
    results: list[Any] = tf.py_function(eagerly, [seed, *tensors], [spec.dtype for spec in specs])
    for result, spec in zip(results, specs):
        result.set_shape(spec.shape)
    return results


def _to_array(tensor: Any) -> NDArray[Any]:
    # NumPy has no bfloat16.
    wide = tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor
    # This views a tensor that lies on the host, and copies any other.
    return np.asarray(wide)


def _cast(tensor: Any, dtype: Any) -> Any:
    """`tf.cast` takes several microseconds to find that it has nothing to do, and a call has one for each weight."""
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)


def _to_tensor(array: NDArray[Any]) -> Any:
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
