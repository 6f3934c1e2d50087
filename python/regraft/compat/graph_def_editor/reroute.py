"""Changing which tensors are read. The first argument always holds what is to be read instead."""

from typing import Any

from regraft._errors import InvalidError
from regraft.compat.graph_def_editor.node import Node, Tensor
from regraft.compat.graph_def_editor.subgraph import SubGraphView, make_view
from regraft.compat.graph_def_editor.util import check_one_graph, get_consuming_ops, make_list_of_op, make_list_of_t

__all__ = [
    "add_control_inputs",
    "remove_control_inputs",
    "reroute_inputs",
    "reroute_ios",
    "reroute_outputs",
    "reroute_ts",
    "swap_inputs",
    "swap_ios",
    "swap_outputs",
    "swap_ts",
]

Views = tuple[SubGraphView, SubGraphView]


def reroute_ts(ts0: Any, ts1: Any, can_modify: Any = None, cannot_modify: Any = None) -> int:
    """The readers of `ts1[i]` read `ts0[i]`. Returns how many edges changed."""
    return _move(_moves(ts0, ts1, swap=False), can_modify, cannot_modify)


def swap_ts(ts0: Any, ts1: Any, can_modify: Any = None, cannot_modify: Any = None) -> int:
    return _move(_moves(ts0, ts1, swap=True), can_modify, cannot_modify)


def reroute_inputs(sgv0: Any, sgv1: Any) -> Views:
    return _reroute_views(sgv0, sgv1, swap=False, inputs=True)


def swap_inputs(sgv0: Any, sgv1: Any) -> Views:
    return _reroute_views(sgv0, sgv1, swap=True, inputs=True)


def reroute_outputs(sgv0: Any, sgv1: Any) -> Views:
    return _reroute_views(sgv0, sgv1, swap=False, outputs=True)


def swap_outputs(sgv0: Any, sgv1: Any) -> Views:
    return _reroute_views(sgv0, sgv1, swap=True, outputs=True)


def reroute_ios(sgv0: Any, sgv1: Any) -> Views:
    return _reroute_views(sgv0, sgv1, swap=False, inputs=True, outputs=True)


def swap_ios(sgv0: Any, sgv1: Any) -> Views:
    return _reroute_views(sgv0, sgv1, swap=True, inputs=True, outputs=True)


def add_control_inputs(op: Node, cops: Any) -> None:
    (node,), added = make_list_of_op(op), make_list_of_op(cops)
    if present := [before for before in added if before in node.control_inputs]:
        raise InvalidError(f"{present[0]} is a control input of {node} already")
    node.set_control_inputs([*node.control_inputs, *added])


def remove_control_inputs(op: Node, cops: Any) -> None:
    (node,), removed = make_list_of_op(op), make_list_of_op(cops)
    if absent := [before for before in removed if before not in node.control_inputs]:
        raise InvalidError(f"{absent[0]} is not a control input of {node}")
    node.set_control_inputs(before for before in node.control_inputs if before not in removed)


def _moves(ts0: Any, ts1: Any, swap: bool) -> dict[Tensor, Tensor]:
    """What is to be read in place of each tensor."""
    first, second = make_list_of_t(ts0), make_list_of_t(ts1)
    check_one_graph(first + second)
    if len(first) != len(second):
        raise InvalidError(f"cannot pair {len(first)} tensors with {len(second)}")
    for a, b in zip(first, second):
        if a.dtype.base_dtype != b.dtype.base_dtype or not a.shape.is_compatible_with(b.shape):
            raise InvalidError(f"{a} cannot stand in for {b}")
    return dict(zip(second, first)) | (dict(zip(first, second)) if swap else {})


def _move(moves: dict[Tensor, Tensor], can_modify: Any = None, cannot_modify: Any = None) -> int:
    readers = set(get_consuming_ops(moves))
    if can_modify is not None:
        readers &= set(make_list_of_op(can_modify))
    if cannot_modify is not None:
        readers -= set(make_list_of_op(cannot_modify))
    count = sum(tensor in moves for node in readers for tensor in node.inputs)
    for node in readers:
        node.set_inputs(moves.get(tensor, tensor) for tensor in node.inputs)
    return count


def _reroute_views(sgv0: Any, sgv1: Any, swap: bool, inputs: bool = False, outputs: bool = False) -> Views:
    first, second = make_view(sgv0), make_view(sgv1)
    # Both are checked before either is made.
    input_moves = _moves(first.inputs, second.inputs, swap) if inputs else {}
    output_moves = _moves(first.outputs, second.outputs, swap) if outputs else {}
    _move(output_moves, cannot_modify=first.ops + second.ops)
    for view in (first, second) if swap else (second,):
        own = {tensor: input_moves[tensor] for tensor in view.inputs if tensor in input_moves}
        _move(own, view.ops + get_consuming_ops(view.passthroughs), (second if view is first else first).ops or None)
        passed = {tensor: own.get(tensor, tensor) for tensor in view.passthroughs}
        view.inputs = [own.get(tensor, tensor) for tensor in view.inputs]
        view.outputs = [passed.get(tensor, tensor) for tensor in view.outputs]
        view.passthroughs = list(passed.values())
    return first, second
