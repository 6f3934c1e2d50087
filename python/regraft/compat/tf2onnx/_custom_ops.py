"""TensorFlow's nodes as ONNX nodes of a custom domain, for a runtime that has kernels of its own for them."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

import regraft as rg


def pass_through(graph: rg.Graph, node: rg.Node, domain: str, version: int) -> list[rg.Tensor]:
    """Adds an ONNX node of the same op, inputs and attributes, which saving keeps as it is. Returns its outputs."""
    inputs = {f"input_{i}": tensor for i, tensor in enumerate(node.inputs) if tensor is not None}
    outputs = {f"output_{i}": tensor for i, tensor in enumerate(node.outputs)}
    attributes = {name: value for name, value in node.attrs.items() if not name.startswith("_") and _is_plain(value)}
    custom = helper.make_node(node.op, list(inputs), list(outputs), node.op, domain=domain, **attributes)
    declared = [[_declare(name, tensor, node) for name, tensor in each.items()] for each in (inputs, outputs)]
    model = helper.make_model(
        helper.make_graph([custom], node.op, declared[0], declared[1]),
        opset_imports=[helper.make_opsetid(domain, version)],
        ir_version=4,
    )
    grafted = graph.graft(rg.load(model), inputs=inputs, scope=f"{node.name}/{domain}")
    return [grafted[name] for name in outputs]


def _is_plain(value: Any) -> bool:
    """Dtypes are left out, as ONNX has them on the tensors."""
    items = value if isinstance(value, list | tuple) else [value]
    return bool(items) and all(isinstance(item, int | float | str | bytes) for item in items)


def _declare(name: str, tensor: rg.Tensor, node: rg.Node) -> onnx.ValueInfoProto:
    dtype = tensor.dtype if tensor.dtype != "unknown" else node.attrs.get("T")
    if dtype is None:
        raise rg.UnsupportedError(
            f"{node.name!r} ({node.op}) cannot be passed on: no dtype is known for {tensor.name!r}"
        )
    shape = None if tensor.shape is None else [size if isinstance(size, int) else None for size in tensor.shape]
    code = onnx.TensorProto.STRING if dtype == "string" else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, code, shape)
