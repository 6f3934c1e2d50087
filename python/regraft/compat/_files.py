"""The replaced tools pass protobuf messages around, and regraft reads and writes files."""

import tempfile
from pathlib import Path
from typing import Any

from regraft._core import Graph, load
from regraft._errors import UnsupportedError


def load_message(message: Any, file_name: str, **options: Any) -> Graph:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, file_name)
        path.write_bytes(message.SerializeToString())
        return load(path, **options)


def to_graph_def(graph: Graph, **options: Any) -> Any:
    """A frozen GraphDef. The options are those of Graph.save."""
    from tensorflow.core.framework.graph_pb2 import GraphDef

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.pb")
        graph.save(path, **options)
        return GraphDef.FromString(path.read_bytes())


def refuse(**options: Any) -> None:
    """Raises for the first of these options that is set, since regraft would not honour it."""
    for name, value in options.items():
        if value:
            raise UnsupportedError(f"regraft does not support the option {name}; leave it out")
