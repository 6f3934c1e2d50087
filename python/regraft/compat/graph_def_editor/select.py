"""Choosing nodes and tensors: by name, by type and by walking."""

import re
from collections.abc import Callable
from typing import Any

import regraft as rg
from regraft.compat.graph_def_editor.graph import Graph
from regraft.compat.graph_def_editor.node import Node, Tensor, wrong_kind
from regraft.compat.graph_def_editor.util import (
    ControlOutputs,
    check_one_graph,
    get_consuming_ops,
    get_generating_ops,
    listed,
    make_list_of_op,
    make_list_of_t,
    unique,
)

__all__ = [
    "can_be_regex",
    "check_cios",
    "compute_boundary_ts",
    "filter_ops",
    "filter_ops_by_optype",
    "filter_ops_from_regex",
    "filter_ts",
    "filter_ts_from_regex",
    "get_backward_walk_ops",
    "get_forward_walk_ops",
    "get_name_scope_ops",
    "get_ops_ios",
    "get_walks_intersection_ops",
    "get_walks_union_ops",
    "get_within_boundary_ops",
    "make_regex",
    "select_ops",
    "select_ops_and_ts",
    "select_ts",
]

Regex = str | re.Pattern[str]
Test = Callable[[Any], object]
_TENSOR_MARK = "(?#ts)"


def can_be_regex(obj: Any) -> bool:
    return isinstance(obj, str | re.Pattern)


def make_regex(obj: Regex) -> re.Pattern[str]:
    if not can_be_regex(obj):
        raise wrong_kind(obj, "a string or a regular expression")
    return re.compile(obj)


def check_cios(
    control_inputs: bool = False,
    control_outputs: ControlOutputs | None = None,
    control_ios: ControlOutputs | None = None,
) -> tuple[bool, ControlOutputs | None]:
    for given in (control_outputs, control_ios):
        if given is not None and not isinstance(given, ControlOutputs):
            raise wrong_kind(given, "a gde.ControlOutputs")
    if control_ios is not None and control_outputs is not None:
        raise rg.InvalidError("give control_outputs or control_ios, not both")
    return (control_inputs, control_outputs) if control_ios is None else (True, control_ios)


def filter_ops(ops: Any, positive_filter: Test | bool) -> list[Node]:
    return [node for node in make_list_of_op(ops) if positive_filter is True or _holds(positive_filter, node)]


def filter_ops_from_regex(ops: Any, regex: Regex) -> list[Node]:
    pattern = make_regex(regex)
    return filter_ops(ops, lambda node: pattern.search(node.name))


def filter_ops_by_optype(ops: Any, op_types: Any) -> list[Node]:
    wanted = listed(op_types)
    return filter_ops(ops, lambda node: node.op_type in wanted)


def _get_input_ts(ops: Any) -> list[Tensor]:
    return unique(tensor for node in make_list_of_op(ops) for tensor in node.inputs)


def _get_output_ts(ops: Any) -> list[Tensor]:
    return [tensor for node in make_list_of_op(ops) for tensor in node.outputs]


def filter_ts(ops: Any, positive_filter: Test | bool) -> list[Tensor]:
    nodes = make_list_of_op(ops)
    tensors = unique(_get_input_ts(nodes) + _get_output_ts(nodes))
    return [tensor for tensor in tensors if positive_filter is True or _holds(positive_filter, tensor)]


def filter_ts_from_regex(ops: Any, regex: Regex) -> list[Tensor]:
    pattern = make_regex(regex)
    return filter_ts(ops, lambda tensor: pattern.search(tensor.name))


def get_name_scope_ops(ops: Any, scope: str) -> list[Node]:
    return filter_ops(ops, lambda node: (node.name + "/").startswith(scope.rstrip("/") + "/"))


def select_ops_and_ts(
    *args: Any, graph: Graph | None = None, positive_filter: Test | None = None
) -> tuple[list[Node], list[Tensor]]:
    """A regular expression is for tensors if it starts with `(?#ts)`, and otherwise for nodes."""
    found = _select(args, graph, positive_filter, lambda pattern: pattern.startswith(_TENSOR_MARK))
    return make_list_of_op(found, ignore_ts=True), make_list_of_t(found, ignore_ops=True)


def select_ops(*args: Any, graph: Graph | None = None, positive_filter: Test | None = None) -> list[Node]:
    return select_ops_and_ts(*args, graph=graph, positive_filter=positive_filter)[0]


def select_ts(*args: Any, graph: Graph | None = None, positive_filter: Test | None = None) -> list[Tensor]:
    return make_list_of_t(_select(args, graph, positive_filter, lambda _: True), ignore_ops=True)


def get_ops_ios(
    ops: Any,
    control_inputs: bool = False,
    control_outputs: ControlOutputs | None = None,
    control_ios: ControlOutputs | None = None,
) -> list[Node]:
    backwards, forwards = check_cios(control_inputs, control_outputs, control_ios)
    found: list[Node] = []
    for node in make_list_of_op(ops):
        found += get_generating_ops(node.inputs) + get_consuming_ops(node.outputs)
        found += [*(forwards.get(node) if forwards else ()), *(node.control_inputs if backwards else ())]
    return unique(found)


def compute_boundary_ts(ops: Any) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """The tensors that enter, leave, and lie inside. One that nothing reads counts as leaving."""
    nodes = make_list_of_op(ops)
    members = set(nodes)
    read = unique(tensor for node in nodes for tensor in node.inputs)
    leaving = [t for node in nodes for t in node.outputs if not (t._consumers and t._consumers <= members)]
    return [t for t in read if t.node not in members], leaving, [t for t in read if t.node in members]


def get_within_boundary_ops(
    ops: Any,
    seed_ops: Any,
    boundary_ops: Any = (),
    inclusive: bool = True,
    control_inputs: bool = False,
    control_outputs: ControlOutputs | None = None,
    control_ios: ControlOutputs | None = None,
) -> list[Node]:
    wave, boundary = make_list_of_op(seed_ops), set(make_list_of_op(boundary_ops))
    if boundary & set(wave):
        raise rg.InvalidError("a seed lies on the boundary")
    found = set(wave)
    while wave:
        reached = set(get_ops_ios(wave, control_inputs, control_outputs, control_ios)) - found
        wave = list(reached - boundary)
        found.update(reached if inclusive else wave)
    return filter_ops(ops, found.__contains__)


def get_forward_walk_ops(
    seed_ops: Any,
    inclusive: bool = True,
    within_ops: Any = None,
    within_ops_fn: Test | None = None,
    stop_at_ts: Any = (),
    control_outputs: ControlOutputs | None = None,
) -> list[Node]:
    """A tensor stands for its consumers. The seeds need not be within."""
    seeds = _seeds(seed_ops, get_consuming_ops)
    if not seeds:
        return []
    within = _within(seeds[0].graph, within_ops, within_ops_fn)
    return seeds[0].graph._walk(
        seeds,
        forwards=True,
        within=None if within is None else within + seeds,
        stop_at=make_list_of_t(stop_at_ts),
        inclusive=bool(inclusive),
        control_edges=check_cios(False, control_outputs)[1] is not None,
    )


def get_backward_walk_ops(
    seed_ops: Any,
    inclusive: bool = True,
    within_ops: Any = None,
    within_ops_fn: Test | None = None,
    stop_at_ts: Any = (),
    control_inputs: bool = False,
) -> list[Node]:
    """A tensor stands for its producer."""
    seeds = _seeds(seed_ops, get_generating_ops)
    if not seeds:
        return []
    return seeds[0].graph._walk(
        seeds,
        forwards=False,
        within=_within(seeds[0].graph, within_ops, within_ops_fn),
        stop_at=make_list_of_t(stop_at_ts),
        inclusive=bool(inclusive),
        control_edges=bool(control_inputs),
    )


def get_walks_intersection_ops(forward_seed_ops: Any, backward_seed_ops: Any, *args: Any, **kwargs: Any) -> list[Node]:
    forward, backward = _both_walks(forward_seed_ops, backward_seed_ops, *args, **kwargs)
    return filter_ops(forward, set(backward).__contains__)


def get_walks_union_ops(forward_seed_ops: Any, backward_seed_ops: Any, *args: Any, **kwargs: Any) -> list[Node]:
    forward, backward = _both_walks(forward_seed_ops, backward_seed_ops, *args, **kwargs)
    return unique(forward + backward)


def _both_walks(
    forward_seeds: Any,
    backward_seeds: Any,
    forward_inclusive: bool = True,
    backward_inclusive: bool = True,
    within_ops: Any = None,
    within_ops_fn: Test | None = None,
    control_inputs: bool = False,
    control_outputs: ControlOutputs | None = None,
    control_ios: ControlOutputs | None = None,
) -> tuple[list[Node], list[Node]]:
    backwards, forwards = check_cios(control_inputs, control_outputs, control_ios)
    within = None if within_ops is None else make_list_of_op(within_ops)
    return (
        get_forward_walk_ops(forward_seeds, forward_inclusive, within, within_ops_fn, (), forwards),
        get_backward_walk_ops(backward_seeds, backward_inclusive, within, within_ops_fn, (), backwards),
    )


def _holds(test: Any, member: Node | Tensor) -> bool:
    if not callable(test):
        raise wrong_kind(test, "a function or True")
    return bool(test(member))


def _seeds(things: Any, nodes_for: Callable[[list[Tensor]], list[Node]]) -> list[Node]:
    members = listed(things.nodes if isinstance(things, Graph) else things)
    nodes = make_list_of_op(members, ignore_ts=True)
    return nodes + nodes_for(make_list_of_t(members, ignore_ops=True))


def _within(graph: Graph, ops: Any, test: Test | None) -> list[Node] | None:
    return None if ops is None and test is None else filter_ops(graph if ops is None else ops, test or True)


def _select(args: Any, graph: Graph | None, test: Test | None, is_for_tensors: Callable[[str], bool]) -> list[Any]:
    """The test applies to what a regular expression finds, and not to what is given outright."""
    found: list[Any] = []
    for argument in args:
        if not can_be_regex(argument):
            found += listed(argument.nodes if isinstance(argument, Graph) else argument)
        elif graph is None:
            raise rg.InvalidError("a regular expression needs the keyword argument `graph`")
        else:
            search = filter_ts_from_regex if is_for_tensors(make_regex(argument).pattern) else filter_ops_from_regex
            found += [member for member in search(graph, argument) if test is None or test(member)]
    check_one_graph([*make_list_of_op(found, ignore_ts=True), *make_list_of_t(found, ignore_ops=True)])
    return unique(found)
