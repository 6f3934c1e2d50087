"""Saving a function of tensors in both formats, and running the files in their own runtimes."""

import numpy as np

import regraft as rg
from support import onnx_export, stablehlo, tf_models, tflite
from support.compare import assert_close, declare


def as_pairs(array):
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def assert_saves_everywhere(function, arrays, folder, tolerance=1e-4, opset=None):
    """With dynamic sizes. `function` gives a list of tensors. Returns the ONNX model, which has pairs for complex."""
    graph = rg.Graph()
    feeds = {tensor.name: array for tensor, array in declare(graph, arrays, dynamic=True).items()}
    graph.outputs.update({f"y{i}": y for i, y in enumerate(function(*graph.inputs.values()))})
    expected = graph.run(list(graph.outputs), feeds)

    model = onnx_export.saved(graph, opset=opset)
    pairs = {name: as_pairs(array) for name, array in feeds.items()}
    for actual, wanted in zip(onnx_export.run(model, pairs), expected, strict=True):
        assert_close(actual, as_pairs(wanted), tolerance)

    graph.save(folder / "saved_model")
    in_tensorflow = tf_models.run_in_tensorflow(folder / "saved_model", list(graph.outputs), **feeds)
    loaded = rg.load(folder / "saved_model").run(list(graph.outputs), feeds)
    for actual, wanted in zip([*in_tensorflow, *loaded], expected * 2, strict=True):
        assert_close(np.asarray(actual), wanted, tolerance)
    return model


def assert_converts(graph, feeds, expected, folder, formats=("onnx", "saved_model", "tflite", "stablehlo")):
    """Each format's own runtime gives `expected`, which is by the keys of the outputs."""
    outputs = {key: graph.outputs[key] for key in expected}

    def run(kind):
        if kind == "onnx":
            return onnx_export.run(onnx_export.saved(graph, outputs=outputs), feeds)
        if kind == "saved_model":
            graph.save(folder / "converted", outputs=outputs)
            return tf_models.run_in_tensorflow(folder / "converted", list(outputs), **feeds)
        content = graph.to_bytes(kind, outputs=outputs)
        results = tflite.interpret(content, feeds) if kind == "tflite" else stablehlo.run(content, feeds)
        return [results[key] for key in outputs]

    for kind in formats:
        for actual, wanted in zip(run(kind), expected.values(), strict=True):
            assert_close(np.asarray(actual), np.asarray(wanted), 1e-4)
