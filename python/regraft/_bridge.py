"""What regraft.torch and regraft.tensorflow share: a graph whose variables a framework holds."""

import shutil
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from numpy.typing import NDArray

from regraft._core import Graph, Node, Tensor, _save_intact, backward_walk, load
from regraft._errors import DTypeError, InvalidError, UnsupportedError
from regraft._program import Mode, Moving, Precision, Program, is_float
from regraft._typing import Keys

T = TypeVar("T")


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
        """As a file that gives all of the model back."""
        if self._current_wiring() != self._wiring:
            raise UnsupportedError("the graph has been edited since this module was made, so save its state_dict")
        mode = self._mode
        names = [list(group) for group in (self.inputs, self.outputs, self.weights)]
        arguments = (*names, mode.memory_budget, mode.precision, mode.device, list(self.state))
        with tempfile.TemporaryDirectory() as folder:
            saved = Path(folder, "saved")
            saved.mkdir()
            try:
                name, added = _save_intact(self.graph, saved, self.inputs, self.outputs, self.weights | self.state)
            except UnsupportedError as error:
                raise UnsupportedError(f"save the module's state_dict, as {error}") from None
            archive = Path(shutil.make_archive(f"{folder}/archive", "tar", saved)).read_bytes()
        return _restore, (archive, name, added, *arguments)

    def _current_wiring(self) -> dict[Node, list[Tensor | None]]:
        nodes = backward_walk(self.outputs.values(), stop_at=self.inputs.values(), control_edges=True, bodies=False)
        return {node: list(node.inputs) for node in nodes}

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


def _restore(archive: bytes, name: str, added_outputs: list[str], *arguments: Any) -> Bridge:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "archive.tar").write_bytes(archive)
        shutil.unpack_archive(Path(folder, "archive.tar"), folder, filter="data")
        graph = load(Path(folder, name))
    for output in added_outputs:
        del graph.outputs[output]
    return Bridge(graph, *arguments)


def _by_name(graph: Graph, keys: Keys) -> dict[str, Tensor]:
    if isinstance(keys, Mapping):
        return dict(keys)
    listed = [keys] if isinstance(keys, Tensor | str) else keys
    return {
        key.name if isinstance(key, Tensor) else key: key if isinstance(key, Tensor) else graph[key] for key in listed
    }
