"""The interface that came before `convert.from_graph_def`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import regraft as rg
from regraft.compat._shared import refuse
from regraft.compat.tf2onnx._job import Job, Options

__all__ = ["process_tf_graph"]


@dataclass
class Converted:
    """In place of tf2onnx's own graph, which can be edited. This can only be made a model."""

    input_names: list[str]
    outputs: list[str]
    _model: Any

    def make_model(self, graph_doc: str, graph_name: str = "tf2onnx", **fields: Any) -> Any:
        """`fields` are those of a ModelProto, such as `producer_name`."""
        model = type(self._model)()
        model.CopyFrom(self._model)
        model.graph.doc_string, model.graph.name = graph_doc, graph_name
        model.MergeFrom(type(model)(**fields))
        return model


def process_tf_graph(
    tf_graph: Any,
    continue_on_error: bool = False,
    verbose: bool = False,
    target: Any = None,
    opset: int | None = None,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    ignore_default: Sequence[str] | None = None,
    use_default: Sequence[str] | None = None,
    tensors_to_rename: Mapping[str, str] | None = None,
    tflite_path: Any = None,
    dequantize: bool = False,
    **others: Any,
) -> Converted:
    """Takes a frozen tf.Graph. The other options are those of `convert.from_graph_def`."""
    refuse(dequantize=dequantize)
    options = Options(opset, target=target, **others)
    read = partial(rg.load, tflite_path or tf_graph.as_graph_def(add_shapes=True))
    job = Job.load(read, input_names, output_names, options.shape_override)
    job.settle_defaults(use_default or [], ignore_default or [])
    job.apply(options)
    job.rename(tensors_to_rename or {})
    return Converted(list(job.inputs), list(job.outputs), job.to_proto(options, None)[0])
