"""ONNX models made from lists of nodes, and their values in onnxruntime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


def onnx_model(nodes, inputs, outputs, weights=None, opset=17, functions=()):
    """`inputs` maps names to shapes of float32. `outputs` are names, whose types are inferred."""
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()],
    )
    opsets = [helper.make_opsetid(domain, 1 if domain else opset) for domain in {"", *(node.domain for node in nodes)}]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8, functions=functions)
    return onnx.shape_inference.infer_shapes(model)


def run_onnx(model, feeds):
    """The outputs of a ModelProto or a path, from onnxruntime, as a list."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"]).run(None, feeds)


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)
