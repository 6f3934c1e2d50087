"""An ONNX model as TensorFlow ops and variables. TensorFlow is imported only for those."""

import copy
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep

import regraft as rg
from regraft import backend
from regraft._tf import static_shape
from regraft.backend import PreparedModel, supports_device

__all__ = [
    "TensorflowBackend",
    "TensorflowRep",
    "onnx_graph_to_tensorflow_ops",
    "onnx_graph_to_tensorflow_rep",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
    "training_flag_name",
]

training_flag_name = "_onnx_tf_internal_is_training"


class TensorflowRep(BackendRep):
    """`run` and `export_graph` use the file's weights. `graph` and `tensor_dict` are built when first used."""

    def __init__(
        self, model: onnx.ModelProto, bound: Mapping[str, Any], target: Any, has_flag: bool, device: str
    ) -> None:
        self._model = _standardized(model)
        self._native = rg.load(self._model)
        self._prepared = PreparedModel(self._native, device)
        self._build_arguments = (dict(bound), target, has_flag)
        self.inputs = list(self._native.inputs)
        self.outputs = list(self._native.outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        if isinstance(inputs, list | tuple) and len(inputs) != len(self.inputs):
            raise RuntimeError(f"the model has the inputs {self.inputs}, but {len(inputs)} are given")
        return self._prepared.run(inputs, **kwargs)

    def export_graph(self, path: str | os.PathLike[str]) -> None:
        """Writes a SavedModel, whose weights are trainable. Once loaded, it is called with the inputs by name."""
        self._native.save(path, "savedmodel")

    @cached_property
    def tensor_dict(self) -> dict[str, Any]:
        from regraft.compat.onnx_tf._build import build

        return build(self._native, self._model, *self._build_arguments)

    @property
    def graph(self) -> Any:
        return next(iter(self.tensor_dict.values())).graph

    @cached_property
    def signatures(self) -> dict[str, Any]:
        import tensorflow as tf

        return {name: tf.TensorSpec(static_shape(t), str(t.dtype), name) for name, t in self._native.inputs.items()}

    @cached_property
    def tf_module(self) -> Any:
        """A callable that takes the inputs by name, and gives a dict of the outputs."""
        import tensorflow as tf

        class Module(tf.Module):  # type: ignore[misc]
            def __init__(self, loaded: Any) -> None:
                super().__init__()
                self.loaded = loaded
                self.loaded_variables = list(loaded.signatures["serving_default"].variables)

            @tf.function  # type: ignore[untyped-decorator]
            def __call__(self, **inputs: Any) -> Any:
                return self.loaded(**inputs)

        with tempfile.TemporaryDirectory() as folder:
            self.export_graph(os.path.join(folder, "model"))
            return Module(tf.saved_model.load(os.path.join(folder, "model")))

    @property
    def onnx_op_list(self) -> dict[str, int]:
        return dict(sorted(Counter(node.op_type for node in _nodes_in(self._model.graph)).items()))


def prepare(
    model: onnx.ModelProto,
    device: str = "CPU",
    strict: bool = True,
    logging_level: str | int = "INFO",
    auto_cast: bool = False,
    *,
    gen_tensor_dict: bool = False,
    training_mode: bool = False,
    input_tensor_dict: Mapping[str, Any] | None = None,
    graph: Any = None,
) -> TensorflowRep:
    """Builds the ops in `graph`, or in that of the tensors which `input_tensor_dict` has for the model's inputs.

    `strict`, `auto_cast` and `logging_level` only permit things that regraft has no need to do.
    """
    if not supports_device(device):
        raise rg.UnsupportedError(f"the device {device!r} is not available; use 'CPU'")
    if not isinstance(model, onnx.ModelProto):
        raise rg.DTypeError(f"expected a ModelProto, such as onnx.load returns, got {type(model).__name__}")
    rep = TensorflowRep(model, input_tensor_dict or {}, graph, training_mode, device)
    if gen_tensor_dict or training_mode or input_tensor_dict or graph is not None:
        _ = rep.tensor_dict
    return rep


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
) -> tuple[Any, ...]:
    """Takes a value for each input, even for one that the node leaves out."""
    if isinstance(inputs, list | tuple) and len(inputs) == len(node.input):
        inputs = {name: value for name, value in zip(node.input, inputs) if name}
    (standard,) = _standardized(onnx.ModelProto(graph=onnx.GraphProto(node=[node]))).graph.node
    return backend.run_node(standard, inputs, device, outputs_info, **kwargs)


def onnx_graph_to_tensorflow_rep(graph_def: onnx.GraphProto, strict: bool = True, **kwargs: Any) -> TensorflowRep:
    """The ops are taken to be of the newest opset."""
    return prepare(onnx.helper.make_model(graph_def), strict=strict, **kwargs)


def onnx_graph_to_tensorflow_ops(
    subgraph: onnx.GraphProto, tensor_dict: dict[str, Any], opset: Any = None, strict: bool = True
) -> dict[str, Any]:
    """Adds the subgraph's values to `tensor_dict`, which holds the graph tensors that it reads."""
    model = onnx.helper.make_model(subgraph, **({"opset_imports": opset} if opset else {}))
    made = {name for node in subgraph.node for name in node.output} | {value.name for value in subgraph.initializer}
    bound = {name: tensor for name, tensor in tensor_dict.items() if name not in made}
    del model.graph.input[:]
    for name, tensor in bound.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype.as_numpy_dtype))
        shape = None if tensor.shape.rank is None else tensor.shape.as_list()
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, shape))
    tensor_dict.update(prepare(model, strict=strict, input_tensor_dict=bound).tensor_dict)
    return tensor_dict


class TensorflowBackend(Backend):
    """The functions of this module, for tools that want a class."""

    prepare = staticmethod(prepare)  # type: ignore[assignment]
    run_model = staticmethod(run_model)
    run_node = staticmethod(run_node)
    supports_device = staticmethod(supports_device)
    onnx_graph_to_tensorflow_rep = staticmethod(onnx_graph_to_tensorflow_rep)
    onnx_graph_to_tensorflow_ops = staticmethod(onnx_graph_to_tensorflow_ops)


def _nodes_in(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            for inner in [attribute.g, *attribute.graphs]:
                yield from _nodes_in(inner)


def _loose_attributes(model: onnx.ModelProto) -> list[onnx.AttributeProto]:
    return [
        attribute
        for node in _nodes_in(model.graph)
        for attribute in node.attribute
        if (node.op_type == "If" and attribute.g.input) or (attribute.name == "auto_pad" and attribute.s.islower())
    ]


def _standardized(model: onnx.ModelProto) -> onnx.ModelProto:
    """onnx-tf lets a branch list the outer values that it reads as its inputs, and `auto_pad` be in lower case."""
    if not _loose_attributes(model):
        return model
    model = copy.deepcopy(model)
    for attribute in _loose_attributes(model):
        if attribute.HasField("g"):
            del attribute.g.input[:]
        else:
            attribute.s = attribute.s.upper()
    return model
