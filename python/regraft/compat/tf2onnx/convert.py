"""From TensorFlow's objects to ONNX. Each function returns the ModelProto, and with `large_model` its tensors.

After the arguments that each lists come those of `Options`, in its order. An op that cannot be converted is an error.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import regraft as rg
from regraft.compat.tf2onnx import _command
from regraft.compat.tf2onnx._job import Job, Options
from regraft.compat.tf2onnx.utils import ExternalTensorStorage

__all__ = ["from_function", "from_graph_def", "from_keras", "from_tflite", "main"]

_Path = str | os.PathLike[str] | None
_Result = tuple[Any, ExternalTensorStorage | None]


def from_keras(
    model: Any,
    input_signature: Any = None,
    *args: Any,
    output_path: _Path = None,
    optimizers: Any = None,
    **kwargs: Any,
) -> _Result:
    """Takes a model of Keras 3 or of tf_keras, and converts it for inference. `optimizers` changes nothing."""
    from regraft.compat.tf2onnx._trace import trace_keras

    options = Options(*args, **kwargs)
    return _finish(trace_keras(model, input_signature, options.shape_override), options, output_path)


def from_function(
    function: Any, input_signature: Any = None, *args: Any, output_path: _Path = None, **kwargs: Any
) -> _Result:
    from regraft.compat.tf2onnx._trace import trace

    if input_signature is None:
        raise rg.InvalidError("from_function needs input_signature")
    if not hasattr(function, "get_concrete_function"):
        raise rg.DTypeError(f"expected a tf.function, got {type(function).__name__}")
    options = Options(*args, **kwargs)
    return _finish(trace(function, list(input_signature), options.shape_override), options, output_path)


def from_graph_def(
    graph_def: Any,
    name: str | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    *args: Any,
    tensors_to_rename: Mapping[str, str] | None = None,
    output_path: _Path = None,
    **kwargs: Any,
) -> _Result:
    if input_names is None or not output_names:
        raise rg.InvalidError("from_graph_def needs input_names and output_names")
    options = Options(*args, **kwargs)
    job = Job.load(partial(rg.load, graph_def), input_names, output_names, options.shape_override)
    model, storage = _finish(job, options, output_path, tensors_to_rename)
    model.graph.name = name or model.graph.name
    return model, storage


def from_tflite(
    tflite_path: str | os.PathLike[str],
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    *args: Any,
    output_path: _Path = None,
    **kwargs: Any,
) -> _Result:
    options = Options(*args, **kwargs)
    job = Job.load(partial(rg.load, tflite_path), input_names, output_names, options.shape_override)
    return _finish(job, options, output_path)


def main() -> None:
    """The command, on `sys.argv`. It exits only if it fails."""
    if status := _command.main():
        sys.exit(status)


def _finish(job: Job, options: Options, path: _Path, new_names: Mapping[str, str] | None = None) -> _Result:
    job.apply(options)
    job.rename(new_names or {})
    return job.to_proto(options, path)


if __name__ == "__main__":
    main()
