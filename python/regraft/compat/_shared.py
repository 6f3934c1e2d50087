"""What the stand-ins share."""

from typing import Any

from regraft._core import Graph
from regraft._errors import UnsupportedError


def to_graph_def(graph: Graph, **options: Any) -> Any:
    """A frozen GraphDef. The options are those of Graph.save."""
    from tensorflow.core.framework.graph_pb2 import GraphDef

    return GraphDef.FromString(graph.to_bytes("graphdef", **options))


def refuse(**options: Any) -> None:
    """Raises for the first of these options that is set, since regraft would not honour it."""
    for name, value in options.items():
        if value:
            raise UnsupportedError(f"regraft does not support the option {name}; leave it out")
