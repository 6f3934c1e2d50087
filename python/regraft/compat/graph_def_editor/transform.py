"""Copying a view, with hooks to change it on the way."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from regraft._errors import InvalidError
from regraft.compat.graph_def_editor import select
from regraft.compat.graph_def_editor.graph import Graph
from regraft.compat.graph_def_editor.node import Node, Tensor, wrong_kind
from regraft.compat.graph_def_editor.reroute import reroute_ts
from regraft.compat.graph_def_editor.subgraph import SubGraphView, make_view
from regraft.compat.graph_def_editor.util import (
    ControlOutputs,
    make_list_of_t,
    make_placeholder_from_tensor,
    with_slash,
)

__all__ = [
    "Transformer",
    "TransformerInfo",
    "assign_renamed_collections_handler",
    "copy",
    "copy_op_handler",
    "copy_with_input_replacements",
    "graph_replace",
    "keep_t_if_possible_handler",
    "replace_t_with_placeholder_handler",
    "transform_op_if_inside_handler",
]


class TransformerInfo:
    """What a Transformer is copying, and the copies so far. A name that ends in an underscore is of the copy."""

    def __init__(self, sgv: SubGraphView, graph_: Graph, scope_: str, scope: str) -> None:
        self.sgv = sgv
        self.ops = frozenset(sgv.ops)
        self.graph, self.graph_ = sgv.graph, graph_
        self.scope, self.scope_ = scope, scope_
        self.transformed_ops: dict[Node, Node] = {}
        self.transformed_ts: dict[Tensor, Tensor] = {}

    def new_name(self, name: str) -> str:
        if not name.startswith(self.scope):
            raise InvalidError(f"{name!r} is not under the scope {self.scope!r}")
        return self.scope_ + name.removeprefix(self.scope)

    def transformed(self, original: Any, missing_fn: Callable[[Any], Any] | None = None) -> Any:
        """Takes nodes, tensors or their names, alone or nested."""
        return _look_up(original, list(self._pairs()), missing_fn)

    def original(self, transformed: Any, missing_fn: Callable[[Any], Any] | None = None) -> Any:
        return _look_up(transformed, [(new, old) for old, new in self._pairs()], missing_fn)

    def _pairs(self) -> Any:
        return itertools.chain(self.transformed_ops.items(), self.transformed_ts.items())


def replace_t_with_placeholder_handler(info: TransformerInfo, t: Tensor) -> Tensor:
    return make_placeholder_from_tensor(info.graph_, t, info.scope_).output(0)


def keep_t_if_possible_handler(info: TransformerInfo, t: Tensor) -> Tensor:
    return t if info.graph is info.graph_ else replace_t_with_placeholder_handler(info, t)


def assign_renamed_collections_handler(info: TransformerInfo, elem: Node | Tensor, elem_: Node | Tensor) -> None:
    standard = vars(tf.compat.v1.GraphKeys).values()
    for name in sorted(elem.collection_names):
        elem_.add_to_collection(name if name in standard or not name.startswith(info.scope) else info.new_name(name))


def transform_op_if_inside_handler(info: TransformerInfo, op: Node, keep_if_possible: bool = True) -> Node | None:
    if op in info.ops:
        return info.transformed_ops[op]
    return op if keep_if_possible and info.graph is info.graph_ else None


def copy_op_handler(
    info: TransformerInfo,
    op: Node,
    new_inputs: list[Tensor],
    copy_shape_and_dtype: bool = False,
    nodedef_fn: Callable[[Any], Any] | None = None,
) -> tuple[Node, tuple[Tensor, ...]]:
    node_def = op.to_node_def(add_shapes=False)
    node_def.name = info.graph_.unique_name(info.new_name(op.name))
    # Handles with one shared name would be one variable.
    if "shared_name" in node_def.attr and node_def.attr["shared_name"].s and node_def.name != op.name:
        node_def.attr["shared_name"].s = node_def.name.encode()
    node = info.graph_.add_node_from_node_def(nodedef_fn(node_def) if nodedef_fn else node_def)
    node.set_inputs(new_inputs)
    is_alike = nodedef_fn is None and _types_of(new_inputs) == _types_of(op.inputs)
    if copy_shape_and_dtype or is_alike:
        node.set_outputs_from_pairs(_types_of(op.outputs))
    else:
        node.infer_outputs()
    return node, node.outputs


class Transformer:
    """Copies a view. Assign to a handler to change how."""

    def __init__(self) -> None:
        self.transform_op_handler: Callable[..., Any] = copy_op_handler
        self.transform_control_input_handler: Callable[..., Node | None] = transform_op_if_inside_handler
        self.transform_original_op_handler: Callable[..., Node | None] = transform_op_if_inside_handler
        self.assign_collections_handler: Callable[..., None] = assign_renamed_collections_handler
        self.transform_external_input_handler: Callable[..., Tensor] = replace_t_with_placeholder_handler
        self.transform_external_hidden_input_handler: Callable[..., Tensor] = keep_t_if_possible_handler

    def __call__(
        self, sgv: Any, dst_graph: Graph, dst_scope: str, src_scope: str = "", reuse_dst_scope: bool = False
    ) -> tuple[SubGraphView, TransformerInfo]:
        view = make_view(sgv)
        if not isinstance(dst_graph, Graph):
            raise wrong_kind(dst_graph, "a gde.Graph")
        scope = with_slash(dst_scope) if reuse_dst_scope else _unused_scope(dst_graph, dst_scope)
        info = TransformerInfo(view, dst_graph, scope, with_slash(src_scope))
        for node in view.ops:
            info.new_name(node.name)
        if view and view.graph is not dst_graph:
            _copy_functions(view.graph, dst_graph)
        self._copy_nodes(info)
        self._copy_other_edges(info)
        _rename_frames(info)

        inputs, outputs = ([self._transform(info, t) for t in tensors] for tensors in (view.inputs, view.outputs))
        copied = SubGraphView(info.transformed_ops.values(), [info.transformed_ts[t] for t in view.passthroughs])
        return copied._with(inputs=inputs, outputs=outputs), info

    def _transform(self, info: TransformerInfo, tensor: Tensor) -> Tensor:
        if tensor not in info.transformed_ts:
            is_listed = tensor in info.sgv.inputs
            handler = (
                self.transform_external_input_handler if is_listed else self.transform_external_hidden_input_handler
            )
            info.transformed_ts[tensor] = handler(info, tensor)
        return info.transformed_ts[tensor]

    def _copy_nodes(self, info: TransformerInfo) -> None:
        # A tensor that is read before its node is copied, as in a loop, has a placeholder until then.
        waiting: dict[Tensor, Tensor] = {}
        for node in sorted(info.ops, key=lambda each: each.id_in_graph):
            for tensor in node.inputs:
                if tensor.node in info.ops and tensor not in info.transformed_ts:
                    waiting[tensor] = info.transformed_ts[tensor] = replace_t_with_placeholder_handler(info, tensor)
            new, outputs = self.transform_op_handler(info, node, [self._transform(info, t) for t in node.inputs])
            info.transformed_ops[node] = new
            self.assign_collections_handler(info, node, new)
            for old, output in zip(node.outputs, outputs):
                info.transformed_ts[old] = output
                self.assign_collections_handler(info, old, output)
        for tensor, placeholder in waiting.items():
            reroute_ts(info.transformed_ts[tensor], placeholder)
            info.graph_.remove_node_by_name(placeholder.node.name)

    def _copy_other_edges(self, info: TransformerInfo) -> None:
        for old, new in info.transformed_ops.items():
            waits_for = [self.transform_control_input_handler(info, before) for before in old.control_inputs]
            new.set_control_inputs([*new.control_inputs, *filter(None, waits_for)])
            if groups := [info.graph[name] for name in old.colocation_groups if info.graph.contains_node(name)]:
                heads = [self.transform_original_op_handler(info, head) for head in groups]
                new.colocation_groups = tuple(head.name for head in heads if head)


def copy(
    sgv: Any, dst_graph: Graph | None = None, dst_scope: str = "", src_scope: str = "", reuse_dst_scope: bool = False
) -> tuple[SubGraphView, TransformerInfo]:
    """The copy reads placeholders."""
    view = make_view(sgv)
    return Transformer()(view, dst_graph or view.graph, dst_scope, src_scope, reuse_dst_scope)


def copy_with_input_replacements(
    sgv: Any,
    replacement_ts: Mapping[Tensor, Tensor],
    dst_graph: Graph | None = None,
    dst_scope: str = "",
    src_scope: str = "",
    reuse_dst_scope: bool = False,
) -> tuple[SubGraphView, TransformerInfo]:
    view = make_view(sgv)
    (dst_graph or view.graph)._check_members(replacement_ts.values(), Tensor)
    transformer = Transformer()
    transformer.transform_external_input_handler = transformer.transform_external_hidden_input_handler = (
        lambda info, t: replacement_ts.get(t) or keep_t_if_possible_handler(info, t)
    )
    return transformer(view, dst_graph or view.graph, dst_scope, src_scope, reuse_dst_scope)


def graph_replace(
    target_ts: Any,
    replacement_ts: Mapping[Tensor, Tensor],
    dst_scope: str = "",
    src_scope: str = "",
    reuse_dst_scope: bool = False,
) -> Any:
    """The targets, nested as they were, computed from the replacements."""
    targets, replaced = make_list_of_t(tf.nest.flatten(target_ts)), make_list_of_t(replacement_ts)
    upstream = select.get_backward_walk_ops(targets, stop_at_ts=replaced, control_inputs=True)
    controls = ControlOutputs(targets[0].graph) if targets else None
    between = select.filter_ops(
        select.get_forward_walk_ops(replaced, within_ops=upstream, control_outputs=controls), set(upstream).__contains__
    )
    if not between:
        raise InvalidError("none of the targets is computed from a tensor that is replaced")
    _, info = copy_with_input_replacements(between, replacement_ts, None, dst_scope, src_scope, reuse_dst_scope)
    return info.transformed(target_ts, lambda unaffected: unaffected)


def _types_of(tensors: Any) -> list[tuple[Any, list[int | None] | None]]:
    return [(t.dtype, None if t.shape.rank is None else t.shape.as_list()) for t in tensors]


def _look_up(keys: Any, pairs: list[tuple[Any, Any]], missing_fn: Callable[[Any], Any] | None) -> Any:
    table = dict(pairs) | {key.name: value for key, value in pairs}
    return tf.nest.map_structure(lambda key: table[key] if key in table else missing_fn and missing_fn(key), keys)


def _unused_scope(graph: Graph, scope: str) -> str:
    if not scope:
        return ""
    base = scope.rstrip("/")
    candidates = itertools.chain([base], (f"{base}_{suffix}" for suffix in itertools.count(1)))
    return next(name for name in candidates if not select.get_name_scope_ops(graph, name)) + "/"


def _copy_functions(source: Graph, target: Graph) -> None:
    present = set(target.function_names)
    functions = source._meta.graph_def.library.function
    target._meta.graph_def.library.function.extend(each for each in functions if each.signature.name not in present)


def _rename_frames(info: TransformerInfo) -> None:
    """A loop that is copied whole is another loop. Nodes that are copied out of a part of one stay in its frame."""
    enters: dict[str, list[Node]] = {}
    for node in info.graph.nodes if info.graph else ():
        if node.has_attr("frame_name") and node not in info.transformed_ops.values():
            enters.setdefault(node.get_attr("frame_name"), []).append(node)
    for frame, nodes in enters.items():
        if info.ops.issuperset(nodes):
            copies = [info.transformed_ops[node] for node in nodes]
            for new in copies:
                new.replace_attr("frame_name", f"{copies[0].name}/{frame}")
