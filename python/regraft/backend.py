"""The ONNX Backend API, for tools and test suites that are written against `onnx.backend.base.Backend`.

Unlike the rest of regraft, this module needs the `onnx` package, whose messages it is given.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.backend.base import BackendRep, namedtupledict

import regraft as rg

__all__ = ["PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_Model = onnx.ModelProto | str | os.PathLike[str]
_Inputs = Mapping[str, Any] | Sequence[Any] | NDArray[Any]


class PreparedModel(BackendRep):
    """A loaded model. `graph` is an ordinary `regraft.Graph`, to graft or differentiate."""

    def __init__(self, graph: rg.Graph, device: str = "CPU") -> None:
        self.graph = graph
        self._device = _find_device(device)
        self._results = namedtupledict("Outputs", list(graph.outputs))

    def run(self, inputs: _Inputs, **kwargs: Any) -> tuple[Any, ...]:
        """Takes arrays by name or in the order of the inputs. The results can be indexed either way.

        A sequence is a list of arrays, and an empty optional is None.
        """
        if not isinstance(inputs, Mapping):
            arrays = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            if len(arrays) != len(self.graph.inputs):
                raise ValueError(f"the model has the inputs {list(self.graph.inputs)}, but {len(arrays)} are given")
            inputs = dict(zip(self.graph.inputs, arrays))
        for name, value in inputs.items():
            if any(_holds_strings(item) for item in (value if isinstance(value, list) else [value])):
                raise rg.UnsupportedError(f"the input {name!r} holds strings, which cannot be fed")
        outputs = list(self.graph.outputs.values())
        feeds = {self.graph[name]: array for name, array in inputs.items()}
        kwargs.setdefault("device", self._device)
        results = self.graph.run(outputs, feeds, **kwargs)
        return self._results(*map(_in_own_dtype, outputs, results))


def _holds_strings(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "OSU"


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, np.ndarray) and item.ndim for item in value)


def _declare(name: str, value: Any) -> onnx.ValueInfoProto:
    first = value[0] if isinstance(value, list) else value
    code = onnx.TensorProto.STRING if _holds_strings(first) else onnx.helper.np_dtype_to_tensor_dtype(first.dtype)
    if isinstance(value, list):
        return onnx.helper.make_tensor_sequence_value_info(name, code, [None] * first.ndim)
    return onnx.helper.make_tensor_value_info(name, code, value.shape)


def _in_own_dtype(tensor: rg.Tensor, value: Any) -> Any:
    """Types that are not NumPy's own are fetched as float32. Importing onnx has taught NumPy their names."""
    if value is None or not isinstance(tensor.dtype, str) or tensor.dtype == "unknown":
        return value
    return [item.astype(tensor.dtype) for item in value] if isinstance(value, list) else value.astype(tensor.dtype)


def _find_device(device: str) -> str:
    """Takes ONNX's spelling, and regraft's own."""
    kind, colon, rest = device.partition(":")
    return rg.find_device("cpu" if kind == "CPU" else kind.lower() + colon + rest)


def supports_device(device: str) -> bool:
    """Whether `device`, such as "CPU", "CUDA:1" or "pjrt:PATH", can run models."""
    try:
        _find_device(device)
    except rg.Error:
        return False
    return True


def is_compatible(model: _Model, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether the model can be prepared for `device`. An op that cannot run is reported when it has to."""
    return supports_device(device)


def prepare(model: _Model, device: str = "CPU", **kwargs: Any) -> PreparedModel:
    """Loads a model from a message or a path. Options that are meant for other backends are ignored."""
    try:
        device = _find_device(device)
    except rg.Error as error:
        raise rg.InvalidError(f"the device {device!r} is not supported: {error}") from None
    return PreparedModel(rg.load(model), device)


def run_model(model: _Model, inputs: _Inputs, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    """Prepares a model and runs it once."""
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: _Inputs, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
) -> tuple[Any, ...]:
    """Runs one node, with a value for each input that has a name. `opset_version` is by default the newest.

    A list of arrays is a sequence, and None leaves an input out.
    """
    if not isinstance(inputs, Mapping):
        arrays = [inputs] if isinstance(inputs, np.ndarray) else inputs
        inputs = dict(zip(filter(None, node.input), arrays, strict=True))
    feeds = {
        name: value if _is_sequence(value) else np.asarray(value) for name, value in inputs.items() if value is not None
    }
    graph = onnx.helper.make_graph(
        [node],
        node.op_type,
        [_declare(name, value) for name, value in feeds.items()],
        [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name],
    )
    graph.node[0].input[:] = ["" if name in inputs.keys() - feeds.keys() else name for name in node.input]
    version = kwargs.get("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid(node.domain, version)])
    return run_model(model, feeds, device)
