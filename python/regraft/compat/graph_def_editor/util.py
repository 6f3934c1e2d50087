"""Making nodes, and making lists of whatever a caller passes."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from regraft._errors import InvalidError
from regraft.compat.graph_def_editor.graph import Graph
from regraft.compat.graph_def_editor.node import Node, Tensor, wrong_kind

__all__ = [
    "ControlOutputs",
    "get_consuming_ops",
    "get_generating_ops",
    "get_tensors",
    "make_const",
    "make_identity",
    "make_list_of_op",
    "make_list_of_t",
    "make_placeholder",
    "make_placeholder_from_dtype_and_shape",
    "make_placeholder_from_tensor",
    "make_simple_binary_op",
    "ph",
]

T = TypeVar("T")


class ControlOutputs:
    """The nodes that wait for each node. It is never out of date."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def update(self) -> "ControlOutputs":
        return self

    def get_all(self) -> dict[Node, list[Node]]:
        return {node: self.get(node) for node in self.graph.nodes if node._control_users}

    def get(self, op: Node) -> list[Node]:
        return sorted(op._control_users, key=lambda node: node.id_in_graph)


class ListView(Sequence[T]):
    """A list that can be read, but not changed."""

    def __init__(self, list_: list[T]) -> None:
        if not isinstance(list_, list):
            raise wrong_kind(list_, "a list")
        self._list = list_

    def __getitem__(self, index: Any) -> Any:
        return self._list[index]

    def __len__(self) -> int:
        return len(self._list)

    def __add__(self, other: Iterable[T]) -> list[T]:
        return [*self._list, *other]


def is_iterable(obj: Any) -> bool:
    return isinstance(obj, Iterable) and not isinstance(obj, tf.Tensor | tf.Variable)


def unique(items: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(items))


def listed(things: Any) -> list[Any]:
    """The members of a collection, or else the thing itself."""
    is_one = isinstance(things, str | tf.Tensor | tf.Variable) or not isinstance(things, Iterable)
    return [things] if is_one else list(things)


def check_one_graph(members: list[Any]) -> None:
    if members:
        members[0].graph._check_members(members, (Node, Tensor))


def check_graphs(*args: Any) -> None:
    """Raises unless all the nodes, tensors and views belong to one graph."""
    get_unique_graph(args, check_types=(object,), none_if_empty=True)


def get_unique_graph(tops: Any, check_types: Iterable[type] | None = None, none_if_empty: bool = False) -> Graph | None:
    if isinstance(tops, Graph):
        return tops
    members = listed(tops)
    for member in members:
        if not isinstance(member, tuple(check_types or (Node, Tensor))):
            raise wrong_kind(member, "a gde.Node or Tensor")
    graphs: list[Graph] = unique(member.graph for member in members if member.graph is not None)
    if len(graphs) > 1 or not (graphs or none_if_empty):
        raise InvalidError(f"expected the members of one graph, got those of {len(graphs)}")
    return graphs[0] if graphs else None


def _make_list(things: Any, kind: type[T], other: type, ignore_other: bool) -> list[T]:
    members = [thing for thing in listed(things) if not (ignore_other and isinstance(thing, other))]
    for member in members:
        if not isinstance(member, kind):
            raise wrong_kind(member, f"a gde.{kind.__name__}")
    return members


def make_list_of_op(
    ops: Any, check_graph: bool = True, allow_graph: bool = True, ignore_ts: bool = False
) -> list[Node]:
    nodes = _make_list(ops.nodes if allow_graph and isinstance(ops, Graph) else ops, Node, Tensor, ignore_ts)
    check_one_graph(nodes if check_graph else [])
    return nodes


def make_list_of_t(
    ts: Any, check_graph: bool = True, allow_graph: bool = True, ignore_ops: bool = False
) -> list[Tensor]:
    tensors = _make_list(ts.tensors if allow_graph and isinstance(ts, Graph) else ts, Tensor, Node, ignore_ops)
    check_one_graph(tensors if check_graph else [])
    return tensors


def get_tensors(graph: Graph) -> list[Tensor]:
    return graph.tensors


def get_generating_ops(ts: Any) -> list[Node]:
    return [tensor.node for tensor in make_list_of_t(ts)]


def get_consuming_ops(ts: Any) -> list[Node]:
    return unique(node for tensor in make_list_of_t(ts) for node in tensor.consumers())


def make_const(g: Graph, name: str, value: Any, uniquify_name: bool = False) -> Node:
    array = np.asarray(value)
    dtype = tf.as_dtype(array.dtype)
    node = g.add_node(name, "Const", uniquify_name)
    node.add_attr("dtype", dtype)
    node.add_attr("value", array)
    node.set_outputs_from_pairs([(dtype, array.shape)])
    return node


def make_placeholder(g: Graph, name: str, dtype: Any, shape: Any, uniquify_name: bool = False) -> Node:
    dtype, shape = tf.as_dtype(dtype).base_dtype, tf.TensorShape(shape)
    node = g.add_node(name, "Placeholder", uniquify_name)
    node.add_attr("dtype", dtype)
    node.add_attr("shape", shape)
    node.set_outputs_from_pairs([(dtype, shape)])
    return node


def make_identity(g: Graph, name: str, input: Tensor, uniquify_name: bool = False) -> Node:
    g._check_members([input], Tensor)
    node = g.add_node(name, "Identity", uniquify_name)
    node.add_attr("T", input.dtype.base_dtype)
    node.set_inputs([input])
    node.set_outputs_from_pairs([(input.dtype.base_dtype, input.shape)])
    return node


def make_simple_binary_op(
    g: Graph, name: str, op_name: str, input_1: Tensor, input_2: Tensor, dtype: Any = None, uniquify_name: bool = False
) -> Node:
    g._check_members([input_1, input_2], Tensor)
    node = g.add_node(name, op_name, uniquify_name)
    try:
        node.add_attr("T", input_1.dtype.base_dtype if dtype is None else tf.as_dtype(dtype))
        node.set_inputs([input_1, input_2])
        node.infer_outputs()
    except (ValueError, TypeError, tf.errors.OpError) as error:
        g.remove_node_by_name(node.name)
        raise InvalidError(f"cannot make a {op_name} of {input_1} and {input_2}: {error}") from error
    return node


def with_slash(scope: str | None) -> str:
    return scope.rstrip("/") + "/" if scope else ""


scope_finalize = with_slash


def scope_dirname(scope: str) -> str:
    return with_slash(scope.rpartition("/")[0])


def scope_basename(scope: str) -> str:
    return scope.rpartition("/")[2]


def placeholder_name(t: Tensor | None = None, scope: str | None = None, prefix: str = "geph") -> str:
    if t is None:
        return with_slash(scope) + prefix
    base = scope_basename(t.node.name)
    name = base if base.startswith(f"{prefix}__") else f"{prefix}__{base}_{t.value_index}"
    return (scope_dirname(t.node.name) if scope is None else with_slash(scope)) + name


def make_placeholder_from_tensor(g: Graph, t: Tensor, scope: str | None = None, prefix: str = "geph") -> Node:
    return make_placeholder(g, placeholder_name(t, scope, prefix), t.dtype, t.shape, True)


def make_placeholder_from_dtype_and_shape(
    g: Graph, dtype: Any, shape: Any = None, scope: str | None = None, prefix: str = "geph"
) -> Node:
    return make_placeholder(g, placeholder_name(None, scope, prefix), dtype, shape, True)


ph = make_placeholder_from_dtype_and_shape
