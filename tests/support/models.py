"""Small ONNX models, written in ONNX's text syntax."""

import tempfile
from pathlib import Path

import onnx
import onnx.parser

import regraft as rg


def write_onnx(path, source, opset=20, **initializers):
    """`source` is a graph such as `g (float[2] x) => (float[2] y) { y = Relu(x) }`."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}, "acme" : 1]> {source}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in initializers.items())
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    onnx.save(model, path)
    return path


def load_onnx(source, opset=20, **initializers):
    with tempfile.TemporaryDirectory() as folder:
        return rg.load(write_onnx(Path(folder) / "model.onnx", source, opset, **initializers))
