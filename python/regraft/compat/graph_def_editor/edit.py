"""Cutting a view loose, and joining views."""

from typing import Any

from regraft.compat.graph_def_editor import reroute
from regraft.compat.graph_def_editor.node import Tensor
from regraft.compat.graph_def_editor.select import check_cios
from regraft.compat.graph_def_editor.subgraph import SubGraphView, make_view
from regraft.compat.graph_def_editor.util import ControlOutputs, make_placeholder_from_tensor, unique

__all__ = [
    "bypass",
    "connect",
    "detach",
    "detach_control_inputs",
    "detach_control_outputs",
    "detach_inputs",
    "detach_outputs",
]


def detach_control_inputs(sgv: Any) -> None:
    members = set(make_view(sgv).ops)
    for node in members:
        node.set_control_inputs(before for before in node.control_inputs if before in members)


def detach_control_outputs(sgv: Any, control_outputs: ControlOutputs) -> None:
    members = set(make_view(sgv).ops)
    for user in {user for node in members for user in control_outputs.get(node)} - members:
        user.set_control_inputs(before for before in user.control_inputs if before not in members)


def detach_inputs(sgv: Any, control_inputs: bool = False) -> tuple[SubGraphView, list[Tensor]]:
    view = make_view(sgv)
    placeholders = _placeholders_for(view.inputs)
    reroute.reroute_inputs(SubGraphView(passthrough_ts=placeholders), view)
    if control_inputs:
        detach_control_inputs(view)
    return view, placeholders


def detach_outputs(sgv: Any, control_outputs: ControlOutputs | None = None) -> tuple[SubGraphView, list[Tensor]]:
    view = make_view(sgv)
    read = [tensor for tensor in unique(view.outputs) if set(tensor.consumers()) - set(view.ops)]
    placeholders = _placeholders_for(read)
    reroute.reroute_ts(placeholders, read, cannot_modify=view.ops)
    if control_outputs is not None:
        detach_control_outputs(view, control_outputs)
    return view._with(outputs=read), placeholders


def detach(
    sgv: Any,
    control_inputs: bool = False,
    control_outputs: ControlOutputs | None = None,
    control_ios: ControlOutputs | None = None,
) -> tuple[SubGraphView, list[Tensor], list[Tensor]]:
    backwards, forwards = check_cios(control_inputs, control_outputs, control_ios)
    view, inputs = detach_inputs(sgv, backwards)
    return view, inputs, detach_outputs(view, forwards)[1]


def connect(sgv0: Any, sgv1: Any, disconnect_first: bool = False) -> tuple[SubGraphView, SubGraphView]:
    first, second = make_view(sgv0), make_view(sgv1)
    reroute._moves(first.outputs, second.inputs, swap=False)
    if disconnect_first:
        detach_outputs(first)
    reroute.reroute_inputs(SubGraphView(passthrough_ts=first.outputs), second)
    return first, second


def bypass(sgv: Any) -> tuple[SubGraphView, list[Tensor]]:
    view = make_view(sgv)
    reroute.reroute_ts(view.inputs, view.outputs, cannot_modify=view.ops)
    return detach_inputs(view)


def _placeholders_for(tensors: list[Tensor]) -> list[Tensor]:
    return [make_placeholder_from_tensor(tensor.graph, tensor).output(0) for tensor in tensors]
