"""What regraft.torch and regraft.tensorflow share: a graph whose variables a framework holds."""

import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from numpy.typing import NDArray

from regraft._core import Graph, Node, Tensor, backward_walk, load
from regraft._errors import DTypeError, Error, InvalidError, UnsupportedError
from regraft._program import Mode, Moving, Precision, Program, is_float
from regraft._typing import Keys

T = TypeVar("T")

#: What to save a graph as, by the dialect of its nodes.
_FILES = {"onnx": "model.onnx", "keras": "model.keras", "tf": "saved_model", "tflite": "model.tflite"}


class Bridge:
    """A private copy of a graph, whose programs take the inputs, the weights and then the other variables."""

    def __init__(
        self,
        graph: Graph,
        inputs: Keys | None,
        outputs: Keys | None,
        weights: Keys | None,
        memory_budget: int | str | None,
        precision: Precision,
        device: str,
        state: Keys | None = None,
    ) -> None:
        if not isinstance(graph, Graph):
            raise DTypeError(f"expected a regraft Graph, such as regraft.load returns, got {type(graph).__name__}")
        self.graph = graph
        self.inputs = _by_name(graph, graph.inputs if inputs is None else inputs)
        self.outputs = _by_name(graph, graph.outputs if outputs is None else outputs)
        if not self.outputs:
            raise InvalidError("the graph declares no outputs; name some with `outputs`")
        self._wiring = needed = self._current_wiring()

        def used(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: tensor for name, tensor in tensors.items() if tensor.node in needed}

        self.weights = used(graph.weights) if weights is None else _by_name(graph, weights)
        for name, weight in self.weights.items():
            if not is_float(weight):
                raise DTypeError(f"{name!r} is {weight.dtype}, so it cannot be trained")
        trained = set(self.weights.values())
        self.state = {name: t for name, t in used(graph.weights | graph.state).items() if t not in trained}
        if state is not None:
            self.state = _by_name(graph, state)

        private = Graph()
        copy = private.graft(graph)
        fed = [copy[tensor] for group in (self.inputs, self.weights, self.state) for tensor in group.values()]
        if not fed:
            raise InvalidError("the graph has neither inputs nor weights; Graph.run computes its outputs")
        self._moving = [copy[tensor] for tensor in self.state.values()]
        self._mode = Mode(private, False, memory_budget, precision, device, None, threading.Lock())
        self._programs = {(False, device): Program(self._mode, fed, [copy[tensor] for tensor in self.outputs.values()])}

    def program(self, training: bool, device: str | None = None) -> Program:
        """By default for the device that the bridge was made for."""
        device = device or self._mode.device
        with self._mode.lock:
            if (training, device) not in self._programs:
                first = self._programs[False, self._mode.device]
                moving = Moving(self._mode.graph, self._moving, device) if training and self._moving else None
                mode = replace(self._mode, training=training, device=device, moving=moving)
                self._programs[training, device] = Program(mode, first.inputs, first.outputs)
            return self._programs[training, device]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Bridge":
        """Programs are given all their state on each call, so copies of a module can share them."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """As a file, in the first format that gives all of the model back. The graph's own is tried first."""
        if self._current_wiring() != self._wiring:
            raise UnsupportedError("the graph has been edited since this module was made, so save its state_dict")
        mode = self._mode
        dialects = {node.dialect for node in self.graph.nodes}
        names = [list(group) for group in (self.inputs, self.outputs, self.weights)]
        arguments = (*names, mode.memory_budget, mode.precision, mode.device, list(self.state))
        faults = {}
        # A TFLite file does not note what it lacks.
        usable = [dialect for dialect in _FILES if dialect != "tflite" or dialects == {"tflite"}]
        for dialect in sorted(usable, key=lambda dialect: (dialect not in dialects, dialect != "tf")):
            for interface in self._interfaces(dialect):
                try:
                    state: tuple[Any, ...] = (self._archive(_FILES[dialect], interface), _FILES[dialect], *arguments)
                    self._check_twin(_restore(*state), dialect)
                    return _restore, state
                except Error as error:
                    faults[dialect] = f"as {_FILES[dialect]}, {error}"
        raise UnsupportedError(f"no file holds all of this model, so save its state_dict: {'; '.join(faults.values())}")

    def _current_wiring(self) -> dict[Node, list[Tensor | None]]:
        nodes = backward_walk(self.outputs.values(), stop_at=self.inputs.values(), control_edges=True, bodies=False)
        return {node: list(node.inputs) for node in nodes}

    def _interfaces(self, dialect: str) -> Iterator[dict[str, Any]]:
        """What to give `save`, in order of preference."""
        is_whole = (self.inputs, self.outputs) == (dict(self.graph.inputs), dict(self.graph.outputs))
        if not is_whole:
            yield {"inputs": self.inputs, "outputs": self.outputs}
        # Keras cannot cut a model, but keeps the names by which to find a part again.
        named = [*self.inputs.items(), *self.outputs.items()]
        if is_whole or all(name in self.graph and self.graph[name] == tensor for name, tensor in named):
            yield {}
        # A conversion does not rearrange a variable that is an output too.
        # ONNX would give the variable that output's name, while a signature's key would hide it.
        prefix = "" if dialect == "onnx" else "pinned_"
        pins = {prefix + name: tensor for name, tensor in (self.weights | self.state).items()}
        yield {"inputs": self.inputs, "outputs": self.outputs | pins}

    def _archive(self, name: str, interface: Mapping[str, Any]) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            self.graph.save(Path(folder, name), **interface)
            return Path(shutil.make_archive(f"{folder}/archive", "tar", folder, name)).read_bytes()

    def _check_twin(self, twin: "Bridge", dialect: str) -> None:
        for ours, theirs in ((self.weights, twin.weights), (self.state, twin.state)):
            if [(t.shape, t.dtype) for t in ours.values()] != [(t.shape, t.dtype) for t in theirs.values()]:
                raise UnsupportedError("its variables have other shapes")
        # A file notes on its weights what it lacks, so without any only a SavedModel is sure to have all derivatives.
        lost = [node for node in twin.graph.nodes if "_regraft_lost_terms" in node.attrs]
        is_converted = any(node.dialect != dialect for node in self.graph.nodes)
        if is_converted and (lost or (not twin.graph.weights and dialect != "tf")):
            raise UnsupportedError("it lacks dropout, a regulariser or a custom gradient")

    def arguments(self, positional: Sequence[T], named: Mapping[str, T]) -> list[T]:
        """One for each input, in order."""
        given = dict(zip(self.inputs, positional)) | dict(named)
        if len(given) != len(positional) + len(named) or given.keys() != self.inputs.keys():
            raise DTypeError(
                f"the model takes {list(self.inputs)}, but got {len(positional)} by position and {list(named)} by name"
            )
        return [given[name] for name in self.inputs]

    def results(self, values: Sequence[T]) -> T | dict[str, T]:
        return values[0] if len(values) == 1 else dict(zip(self.outputs, values))

    def store(self, values: Sequence[NDArray[Any]]) -> Graph:
        """Writes the weights, then the state, into the graph that this was made from."""
        for tensor, value in zip([*self.weights.values(), *self.state.values()], values):
            self.graph.assign(tensor, value)
        return self.graph


def _restore(archive: bytes, name: str, *arguments: Any) -> Bridge:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "archive.tar").write_bytes(archive)
        shutil.unpack_archive(Path(folder, "archive.tar"), folder, filter="data")
        graph = load(Path(folder, name))
    _, outputs, weights, *_, state = arguments
    for pin in {prefix + variable for variable in weights + state for prefix in ("", "pinned_")} - {*outputs}:
        graph.outputs.pop(pin, None)
    return Bridge(graph, *arguments)


def _by_name(graph: Graph, keys: Keys) -> dict[str, Tensor]:
    if isinstance(keys, Mapping):
        return dict(keys)
    listed = [keys] if isinstance(keys, Tensor | str) else keys
    return {
        key.name if isinstance(key, Tensor) else key: key if isinstance(key, Tensor) else graph[key] for key in listed
    }
