"""A graph as a pure function of arrays, and the functions that a framework's transformations derive from it."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import compress, count
from typing import Any, Literal, TypeAlias, TypeVar

from numpy.typing import NDArray

from regraft import ops
from regraft._core import DeviceArray, Function, Graph, Tensor
from regraft._errors import Error

T = TypeVar("T")
Seed = int | Callable[[], int]
Precision: TypeAlias = Literal["float32", "bfloat16"]
Value: TypeAlias = NDArray[Any] | DeviceArray


@cache
def name_of(dtype: Any) -> str:
    """NumPy takes microseconds to spell a dtype, which a bridge would pay for each weight in each call."""
    return str(dtype)


def is_float(tensor: Tensor) -> bool:
    """Or complex: whether it can have a gradient."""
    return name_of(tensor.dtype) in ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")


class Moving:
    """Stored tensors that a run may change, such as running statistics. They are assigned, as a feed cannot change."""

    def __init__(self, graph: Graph, tensors: list[Tensor], device: str) -> None:
        self.tensors = tensors
        given = [graph.input(f"moving/{len(graph.inputs)}", tensor.shape, tensor.dtype) for tensor in tensors]
        # Unlike Graph.assign and Tensor.value, these do not go through the host. An argument keeps the results there.
        self.write = graph.compile([ops.assign(*pair) for pair in zip(tensors, given)], given, device=device)
        self.read = graph.compile(tensors, given[:1], device=device)


@dataclass
class Mode:
    """What a program and all its derivatives share."""

    graph: Graph
    training: bool
    memory_budget: int | str | None
    precision: Precision
    device: str
    moving: Moving | None
    lock: threading.Lock


Flags: TypeAlias = tuple[bool, ...]
#: A program, or None if all its results would be zero, and the inputs or outputs that those belong to.
Derivative: TypeAlias = tuple["Program | None", list[int]]


class Program:
    """Computes `outputs` from `inputs`. A derivative takes the first program's inputs too, and runs that again."""

    def __init__(self, mode: Mode, inputs: list[Tensor], outputs: list[Tensor], reruns: Sequence[Tensor] = ()) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self.device = mode.device
        self.is_forward = not reruns
        #: The outputs that got gradients last time, and so are likely to again.
        self.given: Flags = tuple(map(is_float, outputs))
        self._mode = mode
        # Random ops are numbered as they are compiled, so both directions must compile all of them.
        self._fetches = [*outputs, *reruns]
        self._is_fed = [not mode.moving or tensor not in mode.moving.tensors for tensor in inputs]
        self._function = self._compile(self._fetches)
        self._derived: dict[tuple[Any, ...], Any] = {}

    def __call__(self, arrays: Sequence[Value], seed: Seed) -> tuple[list[Value], list[Value]]:
        """The outputs, and for a forward program the values that the moving tensors end up with."""
        results, moved = self._run(self._function, arrays, seed)
        return results[: len(self.outputs)], moved

    def start(
        self, arrays: Sequence[Value], seed: Seed, wanted: Flags
    ) -> tuple[list[Value], list[Value], "Tape | None"]:
        """As a call, but keeps what the gradients of the `wanted` inputs need, if it can."""
        given = self.given
        can_suspend = self.device == "cpu" and self._mode.memory_budget is None and any(wanted) and any(given)
        try:
            both = self._derive(self._both_ways, wanted, given) if can_suspend else None
            if both:
                (outputs, resume), moved = self._run(both.start, arrays, seed)
                return [*outputs], moved, Tape(wanted, given, resume)
        except Error:
            # A model without a derivative still runs forwards. Any other fault comes up again here.
            results = self(arrays, seed)
            self._derived["_both_ways", wanted, given] = None
            return *results, None
        return *self(arrays, seed), None

    def backward(self, wanted: Flags, given: Flags) -> Derivative:
        """A program of the inputs and the `given` outputs' gradients, for the gradients of the `wanted` inputs."""
        self.given = given
        return self._derive(self._reverse, wanted, given)

    def tangents(self, moving: Flags) -> Derivative:
        """A program of the inputs and the `moving` ones' tangents, for the tangents of the outputs."""
        return self._derive(self._forward_mode, moving)

    def batched(self, mapped: Flags) -> "Program | None":
        """The program for each row of the `mapped` inputs. None if it may change variables, or ranks are open."""
        if self._mode.moving or any(x.ndim is None for x in compress(self.inputs, mapped)):
            return None
        return self._derive(self._vmap, mapped)

    def _compile(self, fetches: Sequence[Tensor]) -> Function:
        mode, fed = self._mode, compress(self.inputs, self._is_fed)
        return mode.graph.compile(
            fetches, fed, mode.memory_budget, mode.training, precision=mode.precision, device=mode.device
        )

    def _run(self, call: Callable[..., T], arrays: Sequence[Value], seed: Seed) -> tuple[T, list[Value]]:
        moving = self._mode.moving
        state = [array for array, is_fed in zip(arrays, self._is_fed) if not is_fed]
        with self._mode.lock if moving else nullcontext():
            if moving:
                moving.write(*state)
            results = call(*compress(arrays, self._is_fed), seed=seed)
            return results, moving.read(state[0]) if moving and self.is_forward else []

    def _derive(self, build: Callable[..., T], *flags: Flags) -> T:
        key = (build.__name__, *flags)
        with self._mode.lock:
            if key not in self._derived:
                self._derived[key] = build(*flags)
            result: T = self._derived[key]
            return result

    def _input_like(self, tensor: Tensor, more_axes: int = 0) -> Tensor:
        shape = None if tensor.ndim is None else [None] * (tensor.ndim + more_axes)
        return self._mode.graph.input(f"derived/{len(self._mode.graph.inputs)}", shape, tensor.dtype)

    def _derivative(
        self, seeds: list[Tensor], positions: Iterable[int], results: Iterable[Tensor | None]
    ) -> Derivative:
        found = {i: result for i, result in zip(positions, results) if result is not None}
        program = Program(self._mode, self.inputs + seeds, list(found.values()), self._fetches) if found else None
        return program, list(found)

    def _gradients(self, wanted: Flags, given: Flags, upstream: Iterable[Tensor]) -> list[Tensor | None]:
        return self._mode.graph.gradients(compress(self.outputs, given), compress(self.inputs, wanted), upstream)

    def _reverse(self, wanted: Flags, given: Flags) -> Derivative:
        upstream = [self._input_like(y) for y in compress(self.outputs, given)]
        return self._derivative(upstream, compress(count(), wanted), self._gradients(wanted, given, upstream))

    def _both_ways(self, wanted: Flags, given: Flags) -> Function | None:
        gradients = self._gradients(wanted, given, compress(ops.suspend(self.outputs), given))
        found = [gradient for gradient in gradients if gradient is not None]
        return self._compile(found) if found else None

    def _forward_mode(self, moving: Flags) -> Derivative:
        xs = list(compress(self.inputs, moving))
        tangents = [self._input_like(x) for x in xs]
        return self._derivative(tangents, count(), self._mode.graph.jvp(self.outputs, xs, tangents))

    def _vmap(self, mapped: Flags) -> "Program":
        batches = {x: self._input_like(x, 1) for x in compress(self.inputs, mapped)}
        copy_with = self._mode.graph.copy_with
        outputs = ops.vmap(lambda *rows: copy_with(self.outputs, dict(zip(batches, rows))), *batches.values())
        return Program(self._mode, [batches.get(x, x) for x in self.inputs], list(outputs))


class Tape:
    """A forward pass that waits for its outputs' gradients, and can then do once what the backward program does."""

    def __init__(self, wanted: Flags, given: Flags, resume: Callable[[Sequence[Any]], Any]) -> None:
        self._flags = wanted, given
        self._resume = [resume]

    def gradients(self, wanted: Flags, given: Flags, upstream: Iterable[Value]) -> list[Value] | None:
        """None if it has been used, or was made for other gradients."""
        resumes, self._resume = self._resume, []
        if not resumes or (wanted, given) != self._flags:
            return None
        rest = iter(upstream)
        results: list[Value] = resumes[0]([next(rest) if is_given else None for is_given in given])
        return results
