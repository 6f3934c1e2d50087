"""Rewrites of a whole graph, in place. One that fails changes nothing."""

from typing import Any

import regraft as rg
from regraft.compat.graph_def_editor.graph import Graph
from regraft.compat.graph_def_editor.node import Node, Tensor
from regraft.compat.graph_def_editor.util import listed

__all__ = ["change_batch_size", "fold_batch_norms", "fold_batch_norms_up", "fold_old_batch_norms"]


def change_batch_size(g: Graph, new_size: int | None, inputs: Any) -> None:
    """`inputs` are placeholders or their outputs. None is a dynamic size."""
    members = listed(inputs)
    g._check_members(members, (Node, Tensor))
    g._rewrite(lambda graph: graph.set_batch_size(new_size, [member.name for member in members]))


def fold_batch_norms(g: Graph) -> None:
    """Folds batch norms, fused or spelt out, into the convolutions and matrix products before them."""
    g._rewrite(rg.Graph.fold_batch_norms)


fold_old_batch_norms = fold_batch_norms


def fold_batch_norms_up(g: Graph) -> None:
    """Folds the scales of batch norms into the convolutions and matrix products after them."""
    g._rewrite(lambda graph: graph.fold_batch_norms(into="next"))
