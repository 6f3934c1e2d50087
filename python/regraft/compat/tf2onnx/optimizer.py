"""regraft simplifies a model as it writes it, so nothing is left to do here."""

from typing import Any

__all__ = ["optimize_graph"]


def optimize_graph(graph: Any, catch_errors: bool = True, optimizers: Any = None) -> Any:
    return graph
