"""Node, Tensor and Variable: the parts of a GraphDef, as objects that can be changed one step at a time."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from regraft._errors import DTypeError, InvalidError
from regraft.compat.graph_def_editor._attrs import from_attr_value, to_attr_value

if TYPE_CHECKING:
    from regraft.compat.graph_def_editor.graph import Graph

COLOCATION_PREFIX = "loc:@"


class _Member:
    """Something that a graph's collections can hold."""

    graph: "Graph"

    @property
    def collection_names(self) -> frozenset[str]:
        return frozenset(name for name, members in self.graph._collections.items() if self in members)

    def add_to_collection(self, collection_name: str) -> None:
        self.graph._note_edit()
        self.graph._collections.setdefault(collection_name, {})[self] = None

    def remove_from_collections(self) -> None:
        self.graph._note_edit()
        for members in self.graph._collections.values():
            members.pop(self, None)


class Tensor(_Member):
    def __init__(self, node: "Node", value_index: int, dtype: Any, shape: Any) -> None:
        self.graph = node.graph
        self.node = self.op = node
        self.value_index = value_index
        self._dtype = tf.as_dtype(dtype)
        self._shape = tf.TensorShape(shape)
        self._consumers: set[Node] = set()

    @property
    def name(self) -> str:
        return f"{self.node.name}:{self.value_index}"

    @property
    def dtype(self) -> Any:
        return self._dtype

    @dtype.setter
    def dtype(self, dtype: Any) -> None:
        self.graph._note_edit()
        self._dtype = tf.as_dtype(dtype)

    @property
    def shape(self) -> Any:
        return self._shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        self.graph._note_edit()
        self._shape = tf.TensorShape(shape)

    def consumers(self) -> list["Node"]:
        return sorted(self._consumers, key=lambda node: node.id_in_graph)

    def __repr__(self) -> str:
        return f"<gde.Tensor {self.name!r} ({self.dtype.name}, shape {self.shape})>"


class Node(_Member):
    """Graph.add_node makes one."""

    def __init__(self, graph: "Graph", id_in_graph: int, node_def: Any) -> None:
        self.graph = graph
        self.id_in_graph = id_in_graph
        self._inputs: tuple[Tensor, ...] = ()
        self._control_inputs: tuple[Node, ...] = ()
        self._control_users: set[Node] = set()
        self._outputs: tuple[Tensor, ...] | None = None
        self._adopt(node_def)

    @property
    def name(self) -> str:
        return str(self._def.name)

    @property
    def op_type(self) -> str:
        return str(self._def.op)

    def change_op_type(self, new_op_type: str) -> None:
        self.graph._note_edit()
        self._def.op = new_op_type

    @property
    def device(self) -> str:
        return str(self._def.device)

    @device.setter
    def device(self, device: str) -> None:
        self.graph._note_edit()
        self._def.device = device or ""

    # Edges.

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self._inputs

    def set_inputs(self, new_inputs: Iterable[Tensor]) -> None:
        tensors = tuple(new_inputs)
        self.graph._check_members(tensors, Tensor)
        self.graph._note_edit()
        for tensor in self._inputs:
            tensor._consumers.discard(self)
        for tensor in tensors:
            tensor._consumers.add(self)
        self._inputs = tensors

    def replace_input(self, index: int, new_input: Tensor) -> None:
        tensors = list(self._inputs)
        tensors[index] = new_input
        self.set_inputs(tensors)

    @property
    def control_inputs(self) -> tuple["Node", ...]:
        return self._control_inputs

    def set_control_inputs(self, new_control_inputs: Iterable["Node"]) -> None:
        nodes = tuple(new_control_inputs)
        self.graph._check_members(nodes, Node)
        self.graph._note_edit()
        for before in self._control_inputs:
            before._control_users.discard(self)
        for before in nodes:
            before._control_users.add(self)
        self._control_inputs = nodes

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        if self._outputs is None:
            raise InvalidError(f"{self} has no outputs yet; call infer_outputs or set_outputs_from_pairs")
        return self._outputs

    def output(self, index: int) -> Tensor:
        return self.outputs[index]

    def set_outputs_from_pairs(self, new_outputs: Iterable[tuple[Any, Any]]) -> None:
        """Takes a dtype and a shape for each output. Those that the node had stay the same objects."""
        tensors = [Tensor(self, index, dtype, shape) for index, (dtype, shape) in enumerate(new_outputs)]
        old = self._outputs or ()
        for lost in old[len(tensors) :]:
            if lost._consumers:
                raise InvalidError(f"{lost} would be lost, but {lost.consumers()[0]} reads it")
        self.graph._note_edit()
        for kept, new in zip(old, tensors):
            kept._dtype, kept._shape = new.dtype, new.shape
        self._outputs = (*old[: len(tensors)], *tensors[len(old) :])

    def infer_outputs(self) -> None:
        """Asks TensorFlow, so this works for every op that it knows."""
        alone = tf.compat.v1.GraphDef(versions=self.graph._meta.graph_def.versions)
        alone.library.CopyFrom(self.graph._meta.graph_def.library)
        subject = alone.node.add(name=self.name, op=self.op_type, attr=self._def.attr)
        subject.attr.pop("_class", None)
        for i, tensor in enumerate(self.inputs):
            subject.input.append(_add_stand_in(alone, f"{self.name}/input_{i}", tensor))
        self._take_outputs(import_nodes(alone).get_operation_by_name(self.name))

    # Attributes.

    def get_attr_keys(self) -> tuple[str, ...]:
        return tuple(sorted(self._def.attr))

    def has_attr(self, key: str) -> bool:
        return key in self._def.attr

    def get_attr(self, key: str) -> Any:
        self._expect_attr(key)
        return from_attr_value(self._def.attr[key])

    def add_attr(self, key: str, value: Any) -> None:
        if self.has_attr(key):
            raise InvalidError(f"{self} already has the attribute {key!r}; use replace_attr")
        self._set_attr(key, value)

    def replace_attr(self, key: str, value: Any) -> None:
        self._expect_attr(key)
        self._set_attr(key, value)

    def clear_attrs(self) -> None:
        self.graph._note_edit()
        self._def.ClearField("attr")

    @property
    def colocation_groups(self) -> tuple[str, ...]:
        groups = self.get_attr("_class") if self.has_attr("_class") else ()
        return tuple(group.removeprefix(COLOCATION_PREFIX) for group in groups or ())

    @colocation_groups.setter
    def colocation_groups(self, groups: Iterable[str]) -> None:
        self._set_attr("_class", [COLOCATION_PREFIX + group for group in groups])

    def to_node_def(self, target: Any = None, add_shapes: bool = True) -> Any:
        node_def = tf.compat.v1.NodeDef() if target is None else target
        node_def.CopyFrom(self._def)
        node_def.input.extend(self._input_names())
        # TensorFlow refuses a colocation with a node that is not there.
        node_def.attr.pop("_class", None)
        if groups := [COLOCATION_PREFIX + name for name in self.colocation_groups if self.graph.contains_node(name)]:
            node_def.attr["_class"].CopyFrom(to_attr_value(groups))
        if add_shapes and self._outputs:
            node_def.attr["_output_shapes"].CopyFrom(to_attr_value([output.shape for output in self._outputs]))
        return node_def

    def __repr__(self) -> str:
        return f"<gde.Node {self.name!r} ({self.op_type})>"

    def _adopt(self, node_def: Any) -> None:
        """Takes all of a NodeDef but its edges and shapes, which objects hold."""
        self._def = tf.compat.v1.NodeDef()
        self._def.CopyFrom(node_def)
        self._def.ClearField("input")
        self._def.attr.pop("_output_shapes", None)
        if self.has_attr("_class"):
            self.graph._colocated.add(self)

    def _take_outputs(self, operation: Any) -> None:
        self.set_outputs_from_pairs((output.dtype, output.shape) for output in operation.outputs)

    def _input_names(self) -> list[str]:
        data = [tensor.name.removesuffix(":0") for tensor in self._inputs]
        return data + [f"^{node.name}" for node in self._control_inputs]

    def _expect_attr(self, key: str) -> None:
        if not self.has_attr(key):
            raise InvalidError(f"{self} has no attribute {key!r}; it has {list(self.get_attr_keys())}")

    def _set_attr(self, key: str, value: Any) -> None:
        encoded = to_attr_value(value)
        self.graph._note_edit()
        self._def.attr[key].CopyFrom(encoded)
        if key == "_class":
            self.graph._colocated.add(self)


class Variable(_Member):
    """A VariableDef: the names of the nodes that make up one variable. Graph.add_variable makes one."""

    _FIELDS = ("initial_value_name", "initializer_name", "snapshot_name", "trainable", "is_resource")

    def __init__(self, graph: "Graph", variable_def: Any) -> None:
        self.graph = graph
        self._def = variable_def
        self.name: str = variable_def.variable_name
        self.initial_value_name: str = variable_def.initial_value_name
        self.initializer_name: str = variable_def.initializer_name
        self.snapshot_name: str = variable_def.snapshot_name
        self.trainable: bool = variable_def.trainable
        self.is_resource: bool = variable_def.is_resource

    def to_proto(self) -> Any:
        proto = type(self._def)()
        proto.CopyFrom(self._def)
        proto.variable_name = self.name
        for field in self._FIELDS:
            setattr(proto, field, getattr(self, field))
        return proto

    def __repr__(self) -> str:
        return f"<gde.Variable {self.name!r}>"


def import_nodes(graph_def: Any) -> Any:
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    return graph


def wrong_kind(thing: Any, expected: str) -> DTypeError:
    kind = type(thing)
    message = f"expected {expected}, got a {kind.__module__}.{kind.__qualname__}"
    if isinstance(thing, tf.Operation | tf.Tensor | tf.Variable) and hasattr(thing, "name"):
        message += f", which is TensorFlow's own; look up the editor's with graph[{thing.name!r}]"
    return DTypeError(message)


def _add_stand_in(graph_def: Any, name: str, tensor: Tensor) -> str:
    """Shapes may follow from the value of a constant, or from what a handle refers to, so these are copied."""
    if tensor.node.op_type in ("Const", "VarHandleOp", "VariableV2"):
        graph_def.node.add(name=name, op=tensor.node.op_type, attr=tensor.node._def.attr).attr.pop("_class", None)
    else:
        is_reference = tensor.dtype != tensor.dtype.base_dtype
        attrs = {"dtype": to_attr_value(tensor.dtype.base_dtype), "shape": to_attr_value(tensor.shape)}
        graph_def.node.add(name=name, op="VariableV2" if is_reference else "Placeholder", attr=attrs)
    return name
