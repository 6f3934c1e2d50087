"""Puts a model into a TensorFlow graph, such that every value of the model lies on the path to its outputs.

regraft's writer is free to rearrange what lies between a file's inputs and outputs, so a value that is merely
listed as an output may be a side branch, with no gradient. Hence the model is saved in pieces, cut at each value,
and joined again.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import tensorflow as tf

import regraft as rg
from regraft._program import is_float
from regraft._tf import operation_name, static_shape
from regraft.compat._shared import to_graph_def
from regraft.compat.onnx_tf.backend import training_flag_name

v1 = tf.compat.v1


def build(
    native: rg.Graph, model: onnx.ModelProto, bound: Mapping[str, Any], target: Any, has_flag: bool
) -> dict[str, Any]:
    """The tensors and variables by their ONNX names. `bound` has the caller's tensors for some of the inputs."""
    if unknown := bound.keys() - native.inputs.keys():
        raise rg.NotFoundError(f"input_tensor_dict has {sorted(unknown)}, but the inputs are {list(native.inputs)}")
    target = _choose_graph(bound, target)
    graph = rg.Graph()
    graph.graft(native)
    values = {name: graph[name] for name in _names_of_tensors(model)}
    stored = graph.weights | graph.state
    updates = _add_training_flag(graph) if has_flag else {}
    pieces = _Pieces(graph, values, stored, updates)

    with target.as_default():
        given = {name: _input_for(name, tensor, bound) for name, tensor in graph.inputs.items()}
        variables = {
            name: v1.Variable(t.value, name=operation_name(name), trainable=name in graph.weights, use_resource=True)
            for name, t in stored.items()
        }
        return pieces.import_with(given, variables) | given | variables


class _Pieces:
    def __init__(
        self,
        graph: rg.Graph,
        values: dict[str, rg.Tensor],
        stored: dict[str, rg.Tensor],
        updates: dict[rg.Tensor, dict[str, rg.Tensor]],
    ) -> None:
        sources = graph.inputs | stored
        moved = {name: tensor for group in updates.values() for name, tensor in group.items()}
        self._values = {name: tensor for name, tensor in values.items() if name not in sources}
        # The numbers keep names apart that differ only in characters which TensorFlow does not allow.
        self._keys = {name: f"{operation_name(name)}_{i}" for i, name in enumerate(sources | self._values)}
        inputs = {self._keys[name]: tensor for name, tensor in sources.items()}
        outputs = {f"{self._keys[name]}_value": tensor for name, tensor in self._values.items()}
        outputs |= {f"{self._keys[name]}_moved": tensor for name, tensor in moved.items()}

        # What follows from shapes and constants alone must stay in one piece, to be known when it is converted.
        barriers = [tensor for node in graph.nodes for tensor in node.outputs if not is_float(tensor)]
        varying = set(rg.forward_walk([t for t in sources.values() if is_float(t)], stop_at=barriers, bodies=False))
        self._cuts = [
            name for name, t in self._values.items() if t.node in varying and is_float(t) and t.ndim is not None
        ]
        inputs |= {self._keys[name]: graph.insert(self._values[name], rg.ops.identity) for name in self._cuts}
        self._updates = {name: list(updates.get(self._values[name], ())) for name in self._cuts}
        self._graph_def = to_graph_def(graph, inputs=inputs, outputs=outputs)

    def import_with(self, given: dict[str, Any], variables: dict[str, Any]) -> dict[str, Any]:
        input_map = {self._keys[name]: tf.convert_to_tensor(source) for name, source in (given | variables).items()}
        nodes = {node.name: node for node in self._graph_def.node}
        assignments = []
        for name in self._cuts:
            joint = nodes[self._keys[name]]
            dtype = v1.AttrValue(type=joint.attr["dtype"].type)
            waits = [self._add_assignment(moving, variables[moving], input_map) for moving in self._updates[name]]
            assignments += waits
            joint.CopyFrom(v1.NodeDef(name=joint.name, op="Identity", attr={"T": dtype}))
            joint.input.extend([f"{joint.name}_value", *(f"^{each}" for each in waits)])

        cuts = set(self._cuts)
        wanted = [self._keys[name] + (":0" if name in cuts else "_value:0") for name in self._values]
        found = tf.import_graph_def(self._graph_def, input_map, wanted + assignments, name="onnx_tf")
        for assignment in found[len(wanted) :]:
            v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, assignment)
        for tensor, original in zip(found, self._values.values()):
            tensor.set_shape(static_shape(original))
        return dict(zip(self._values, found))

    def _add_assignment(self, name: str, variable: Any, input_map: dict[str, Any]) -> str:
        key, add = self._keys[name], self._graph_def.node.add
        add(name=f"{key}_handle", op="Placeholder", attr={"dtype": v1.AttrValue(type=tf.resource.as_datatype_enum)})
        input_map[f"{key}_handle"] = variable.handle
        dtype = v1.AttrValue(type=variable.dtype.as_datatype_enum)
        add(name=f"{key}_update", op="AssignVariableOp", input=[f"{key}_handle", f"{key}_moved"], attr={"dtype": dtype})
        return f"{key}_update"


def _choose_graph(bound: Mapping[str, Any], target: Any) -> Any:
    for name, tensor in bound.items():
        if not (
            tf.is_symbolic_tensor(tensor) or (isinstance(tensor, tf.Variable) and tf.is_symbolic_tensor(tensor.handle))
        ):
            raise rg.DTypeError(
                f"input_tensor_dict needs tensors of a graph, but {name!r} is a {type(tensor).__name__}; "
                "for eager tensors use regraft.tensorflow.function"
            )
        target = target or tensor.graph
        if tensor.graph is not target:
            raise rg.InvalidError(f"the tensor for {name!r} belongs to another graph than the one to build in")
    return target or tf.Graph()


def _input_for(name: str, tensor: rg.Tensor, bound: Mapping[str, Any]) -> Any:
    spec = tf.TensorSpec(static_shape(tensor), str(tensor.dtype))
    if name == training_flag_name:
        return v1.placeholder_with_default(False, (), operation_name(name))
    if name not in bound:
        return v1.placeholder(spec.dtype, spec.shape, operation_name(name))
    if not spec.is_compatible_with(tf.TensorSpec(bound[name].shape, bound[name].dtype.base_dtype)):
        raise rg.InvalidError(f"the model's input is {tensor}, so {bound[name]} cannot stand in for it")
    return bound[name]


def _names_of_tensors(model: onnx.ModelProto) -> list[str]:
    """All values but sequences and optionals, which TensorFlow has no tensors for."""
    names = [value.name for value in model.graph.initializer] + [name for n in model.graph.node for name in n.output]
    typed = onnx.shape_inference.infer_shapes(model).graph
    others = {
        v.name for v in [*typed.value_info, *typed.output] if v.type.WhichOneof("value") not in (None, "tensor_type")
    }
    return [name for name in names if name and name not in others]


def _add_training_flag(graph: rg.Graph) -> dict[rg.Tensor, dict[str, rg.Tensor]]:
    """Lets a new input switch to batch statistics. Gives the next running ones, for the output of each batch norm."""
    flag = graph.input(training_flag_name, (), np.bool_)
    state = {tensor: name for name, tensor in graph.state.items()}
    updates: dict[rg.Tensor, dict[str, rg.Tensor]] = {}
    for node in graph.select("BatchNormalization"):
        x, _, _, *statistics = node.inputs
        if node not in graph or len(node.outputs) > 1 or x is None or x.ndim is None:
            continue
        axes = [0, *range(2, x.ndim)]
        for index, running, batch in zip((3, 4), statistics, (rg.ops.mean(x, axes), rg.ops.var(x, axes))):
            assert running is not None
            graph.set_input(node, index, rg.ops.where(flag, batch, running))
            if running in state:
                momentum = node.attrs.get("momentum", 0.9)
                moved = rg.ops.where(flag, running * momentum + batch * (1 - momentum), running)
                updates.setdefault(node.outputs[0], {})[state.pop(running)] = moved
    return updates
