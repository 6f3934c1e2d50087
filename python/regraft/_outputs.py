"""The type of `Graph.outputs`."""

from collections.abc import Iterator, MutableMapping

from regraft._core import Graph, Tensor
from regraft._errors import NotFoundError


class Outputs(MutableMapping[str, Tensor]):
    """A graph's declared outputs, in order. Changing this mapping changes the graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def __getitem__(self, name: str) -> Tensor:
        outputs = self._graph._outputs()
        if name not in outputs:
            raise NotFoundError(f"there is no output {name!r}; the outputs are {list(outputs)}")
        return outputs[name]

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        self._graph._set_output(name, tensor)

    def __delitem__(self, name: str) -> None:
        self._graph._remove_output(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._graph._outputs())

    def __len__(self) -> int:
        return len(self._graph._outputs())

    def __repr__(self) -> str:
        return repr(self._graph._outputs())
