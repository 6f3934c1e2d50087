"""Saving graphs as ONNX, and running the files in onnxruntime."""

import collections
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import regraft.backend
from regraft import ops
from support.compare import assert_close


def saved(graph, full_check=True, **options):
    """The model that `graph.save` writes, once it has passed the checker with shape inference."""
    with tempfile.TemporaryDirectory() as folder:
        graph.save(Path(folder) / "model.onnx", **options)
        model = onnx.load(Path(folder) / "model.onnx")
    onnx.checker.check_model(model, full_check=full_check)
    return model


def run(model, feeds):
    """With onnxruntime's own optimisations, as a user would. `model` is a message or a path."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options).run(None, {k: np.asarray(a) for k, a in feeds.items()})


def nodes_of(graph):
    """Those of subgraphs too."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def op_counts(model):
    return collections.Counter(node.op_type for node in nodes_of(model.graph))


def opset_of(model):
    return next(entry.version for entry in model.opset_import if entry.domain == "")


def assert_export_agrees(graph, feeds, outputs, opset=None, tolerance=None):
    """onnxruntime and regraft must get from the file what the graph gives. Returns the model."""
    outputs = {f"out{i}": tensor for i, tensor in enumerate(outputs)}
    model = saved(graph, inputs={name: graph[name] for name in feeds}, outputs=outputs, opset=opset)
    assert {node.domain for node in nodes_of(model.graph)} <= {""}
    expected = graph.run(list(outputs.values()), feeds)
    for results in (run(model, feeds), regraft.backend.run_model(model, feeds)):
        for actual, wanted in zip(results, expected, strict=True):
            assert_close(actual, wanted, tolerance)
    return model


def gradients_of(graph, outputs, inputs):
    """Of a scalar in which every element of every float output has a weight of its own."""
    floats = [y for y in outputs if y.dtype.kind == "f"]
    xs = [x for x in inputs if x.dtype.kind == "f"]
    if not floats or not xs:
        return []
    return [gradient for gradient in graph.gradients([ops.sin(y) for y in floats], xs) if gradient is not None]
