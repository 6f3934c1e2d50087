"""Small ONNX models, and what onnxruntime makes of them."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import regraft as rg
import regraft.backend
from support.compare import assert_close
from support.finite_differences import check_gradients


def parse(text, opset=18, **initializers):
    """A model from a graph in ONNX's text syntax, which functions of the domain `local` may follow."""
    imports = f'"": {opset}, "local": 1, "com.microsoft": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(a), name) for name, a in initializers.items())
    return model


def one_node(op, arrays, opset=18, outputs=1, **attributes):
    """A model of one node, and its feeds. None omits an input, and a list stands for an int64 initializer."""
    domain, _, op = op.rpartition(".")
    names = ["" if array is None else f"x{i}" for i, array in enumerate(arrays)]
    results = [f"y{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    feeds = {name: np.asarray(a) for name, a in zip(names, arrays) if name and not isinstance(a, list)}
    graph = helper.make_graph(
        [helper.make_node(op, names, results, "it", domain=domain, **attributes)],
        op,
        [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for k, a in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [numpy_helper.from_array(np.array(a, "int64"), name) for name, a in zip(names, arrays) if isinstance(a, list)],
    )
    imports = [helper.make_opsetid("", opset)] + [helper.make_opsetid(domain, 1)] * bool(domain)
    return helper.make_model(graph, ir_version=10, opset_imports=imports), feeds


def load(model):
    return regraft.backend.prepare(model).graph


def run(model, feeds):
    return list(regraft.backend.run_model(model, feeds))


def run_onnxruntime(model, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_matches_onnxruntime(model, feeds, tolerance=None):
    """Also checks the types that the graph declares before it runs, with the inputs' sizes known and without."""
    feeds = {name: np.asarray(array) for name, array in feeds.items()}
    expected = run_onnxruntime(model, feeds)
    for variant in (model, with_symbolic_sizes(model)):
        graph = load(variant)
        for tensor, actual, wanted in zip(graph.outputs.values(), run(variant, feeds), expected, strict=True):
            assert_close(actual, wanted, tolerance)
            if variant is model or tensor.shape is not None:
                assert tensor.dtype == wanted.dtype
                assert len(tensor.shape) == wanted.ndim
                assert all(size == got for size, got in zip(tensor.shape, wanted.shape) if isinstance(size, int))


def with_symbolic_sizes(model):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for value in model.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            dim.dim_param = f"{value.name}_{axis}"
    return model


def in_float64(model):
    """A copy with float64 wherever the model has a narrower float."""
    narrow = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)

    def widen(message):
        if isinstance(message, TensorProto):
            if message.data_type in narrow:
                message.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(message).astype("f8"), message.name))
        elif isinstance(message, onnx.TypeProto.Tensor) and message.elem_type in narrow:
            message.elem_type = TensorProto.DOUBLE
        elif isinstance(message, onnx.AttributeProto) and message.name in type_attributes and message.i in narrow:
            message.i = TensorProto.DOUBLE
        else:
            has_statistics = isinstance(message, onnx.NodeProto) and message.op_type == "LayerNormalization"
            if has_statistics and all(attribute.name != "stash_type" for attribute in message.attribute):
                message.attribute.append(helper.make_attribute("stash_type", TensorProto.DOUBLE))
            for field, value in message.ListFields():
                if field.message_type:
                    for child in [value] if hasattr(value, "ListFields") else value:
                        widen(child)

    type_attributes = {"to", "dtype", "output_dtype", "stash_type", "softmax_precision"}
    model = onnx.ModelProto.FromString(model.SerializeToString())
    widen(model)
    return model


def assert_gradients_match_differences(model, feeds, held=(), **options):
    """For every float output, against every float input but those named in `held`."""
    graph = load(in_float64(model))
    feeds = {graph[name]: np.asarray(array).astype(graph[name].dtype) for name, array in feeds.items()}
    ys = [y for y in graph.outputs.values() if y.dtype == "float64"]
    xs = [x for x in feeds if x.dtype == "float64" and x.name not in held]
    check_gradients(ys, feeds, xs, **options)


def refusal(model, feeds=None, error=rg.Error):
    """The message of the error that loading and running the model raises."""
    import pytest

    with pytest.raises(error) as caught:
        run(model, feeds or {})
    assert "\n" not in str(caught.value)
    return str(caught.value)
