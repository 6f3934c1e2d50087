"""The backend cases of the onnx package, with their models and their values in memory."""

import functools
import os
import warnings
from pathlib import Path

import onnx
from onnx import numpy_helper
from onnx.backend.test import loader

# onnx 1.22 has all four, and 1.24 the first two.
GROUPS = ["node", "simple", "pytorch-converted", "pytorch-operator"]


def _read_values(folder, pattern):
    files = sorted(folder.glob(pattern), key=lambda path: int(path.stem.rpartition("_")[2]))
    return [path.read_bytes() for path in files]


def _to_value(stored, declared):
    if isinstance(stored, bytes):
        is_tensor = declared.type.HasField("tensor_type")
        stored = (
            onnx.TensorProto.FromString(stored)
            if is_tensor
            else numpy_helper.to_list(onnx.SequenceProto.FromString(stored))
        )
    return numpy_helper.to_array(stored) if isinstance(stored, onnx.TensorProto) else stored


@functools.cache
def backend_cases():
    groups = [group for group in GROUPS if group == "node" or group in os.listdir(loader.DATA_DIR)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = [case for group in groups for case in loader.load_model_tests(kind=group)]
    for case in found:
        if case.model_dir:
            case.model = onnx.load(Path(case.model_dir, "model.onnx"))
            folders = Path(case.model_dir).glob("test_data_set_*")
            case.data_sets = [(_read_values(f, "input_*.pb"), _read_values(f, "output_*.pb")) for f in folders]
        graph = case.model.graph
        stored = {tensor.name for tensor in graph.initializer}
        fed = [value for value in graph.input if value.name not in stored]
        case.data_sets = [
            (list(map(_to_value, inputs, fed)), list(map(_to_value, outputs, graph.output)))
            for inputs, outputs in case.data_sets
        ]
    return found
