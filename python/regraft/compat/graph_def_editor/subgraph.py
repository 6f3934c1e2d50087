"""Views: some nodes of a graph, with their inputs and outputs in a chosen order."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

from regraft._errors import InvalidError
from regraft.compat.graph_def_editor import select
from regraft.compat.graph_def_editor.graph import Graph
from regraft.compat.graph_def_editor.node import Node, Tensor
from regraft.compat.graph_def_editor.util import (
    check_one_graph,
    get_consuming_ops,
    make_list_of_op,
    make_list_of_t,
    unique,
)

__all__ = ["SubGraphView", "make_view", "make_view_from_scope", "sgv", "sgv_scope"]


class SubGraphView:
    """A passthrough is a tensor that no node of the view touches, and is both an input and an output."""

    def __init__(self, inside_ops: Any = (), passthrough_ts: Any = ()) -> None:
        self.ops = make_list_of_op(inside_ops)
        tensors = make_list_of_t(passthrough_ts)
        members: list[Node | Tensor] = [*self.ops, *tensors]
        check_one_graph(members)
        self.graph: Any = members[0].graph if members else None
        touched = set(select.filter_ts(self.ops, True))
        self.passthroughs = [tensor for tensor in tensors if tensor not in touched]
        entering, leaving, _ = select.compute_boundary_ts(self.ops)
        self.inputs = entering + self.passthroughs
        self.outputs = leaving + self.passthroughs

    @property
    def nodes(self) -> list[Node]:
        return self.ops

    @property
    def connected_inputs(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if not self.is_passthrough(tensor)]

    @property
    def connected_outputs(self) -> list[Tensor]:
        return [tensor for tensor in self.outputs if not self.is_passthrough(tensor)]

    def op(self, op_id: int) -> Node:
        return self.ops[op_id]

    def find_op_by_name(self, op_name: str) -> Node:
        for node in self.ops:
            if node.name == op_name:
                return node
        raise InvalidError(f"the view has no node named {op_name!r}")

    def input_index(self, t: Tensor) -> int:
        return self.inputs.index(t)

    def output_index(self, t: Tensor) -> int:
        return self.outputs.index(t)

    def is_passthrough(self, t: Tensor) -> bool:
        return t in self.passthroughs

    def consumers(self) -> list[Node]:
        members = set(self.ops)
        return [node for node in get_consuming_ops(self.outputs) if node not in members]

    def copy(self) -> "SubGraphView":
        return self._with()

    def remap(
        self, new_input_indices: Iterable[int] | None = None, new_output_indices: Iterable[int] | None = None
    ) -> "SubGraphView":
        inputs = _picked(self.inputs, new_input_indices)
        if len(set(inputs)) != len(inputs):
            raise InvalidError("an input can be listed only once")
        return self._with(inputs=inputs, outputs=_picked(self.outputs, new_output_indices))

    def remap_inputs(self, new_input_indices: Iterable[int]) -> "SubGraphView":
        return self.remap(new_input_indices)

    def remap_outputs(self, new_output_indices: Iterable[int]) -> "SubGraphView":
        return self.remap(None, new_output_indices)

    def remap_default(self, remove_input_map: bool = True, remove_output_map: bool = True) -> "SubGraphView":
        default = SubGraphView(self.ops, self.passthroughs)
        return self._with(
            inputs=(default if remove_input_map else self).inputs,
            outputs=(default if remove_output_map else self).outputs,
        )

    def remap_outputs_make_unique(self) -> "SubGraphView":
        return self._with(outputs=unique(self.outputs))

    def remap_outputs_to_consumers(self) -> "SubGraphView":
        return self._with(outputs=[tensor for tensor in unique(self.outputs) for _ in tensor.consumers()])

    def remove_unused_ops(self, control_inputs: bool = True) -> "SubGraphView":
        """Keeps the nodes that follow from the view's inputs or lead to its outputs."""
        used = select.get_walks_union_ops(
            self.connected_inputs, self.connected_outputs, within_ops=self.ops, control_inputs=control_inputs
        )
        return self._with(ops=select.filter_ops(self.ops, set(used).__contains__))

    def __bool__(self) -> bool:
        return self.graph is not None

    def __enter__(self) -> "SubGraphView":
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def __repr__(self) -> str:
        inputs, outputs = ([tensor.name for tensor in tensors] for tensors in (self.inputs, self.outputs))
        return f"<gde.SubGraphView of {len(self.ops)} nodes; inputs {inputs}; outputs {outputs}>"

    def _with(self, **changes: Sequence[Any]) -> "SubGraphView":
        view = copy.copy(self)
        for field in ("ops", "inputs", "outputs", "passthroughs"):
            setattr(view, field, list(changes.get(field, getattr(self, field))))
        return view


def make_view(*args: Any, graph: Graph | None = None) -> SubGraphView:
    """From a view, which is returned as it is, or from nodes, tensors and regular expressions."""
    is_view = len(args) == 1 and isinstance(args[0], SubGraphView)
    view = args[0] if is_view else SubGraphView(*select.select_ops_and_ts(*args, graph=graph))
    if view and graph is not None and view.graph is not graph:
        raise InvalidError(f"{view} belongs to another graph than {graph}")
    return view


def make_view_from_scope(scope: str, graph: Graph) -> SubGraphView:
    return SubGraphView(select.get_name_scope_ops(graph, scope))


def _picked(tensors: list[Tensor], indices: Iterable[Any] | None) -> list[Tensor]:
    if indices is None:
        return tensors
    return [tensors[tensors.index(index) if isinstance(index, Tensor) else index] for index in indices]


sgv = make_view
sgv_scope = make_view_from_scope
