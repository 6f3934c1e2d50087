"""From TensorFlow's files to a frozen GraphDef. Each function returns it with the names of its inputs and outputs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import regraft as rg
from regraft.compat._shared import refuse, to_graph_def
from regraft.compat.tf2onnx._job import Job

__all__ = ["from_checkpoint", "from_graphdef", "from_keras", "from_saved_model"]

_Names = Sequence[str] | None


def from_saved_model(
    model_path: Any,
    input_names: _Names,
    output_names: _Names,
    tag: str | None = None,
    signatures: Sequence[str] | None = None,
    concrete_function: int | None = None,
    large_model: bool = False,
    return_concrete_func: bool = False,
    return_initialized_tables: bool = False,
    return_tensors_to_rename: bool = False,
    use_graph_names: bool = False,
) -> tuple[Any, ...]:
    refuse(concrete_function=concrete_function is not None, large_model=large_model)
    refuse(return_concrete_func=return_concrete_func, return_initialized_tables=return_initialized_tables)
    if signatures and len(signatures) > 1:
        raise rg.UnsupportedError(f"only one signature can be converted at a time, got {list(signatures)}")
    read = partial(rg.load, model_path, tags=tags_of(tag), signature=signatures[0] if signatures else None)
    job = Job.load(read, input_names, output_names)
    graph_def, inputs, outputs = freeze(job)
    keys = {} if use_graph_names else dict(zip(inputs + outputs, [*job.inputs, *job.outputs]))
    return (graph_def, inputs, outputs, keys) if return_tensors_to_rename else (graph_def, inputs, outputs)


def from_graphdef(model_path: Any, input_names: _Names, output_names: _Names) -> tuple[Any, list[str], list[str]]:
    return freeze(Job.load(partial(rg.load, model_path), input_names, output_names))


# regraft tells a file's format from its content.
from_checkpoint = from_keras = from_graphdef


def tags_of(tag: str | None) -> list[str] | None:
    return None if tag is None else [each for each in tag.split(",") if each]


def freeze(job: Job) -> tuple[Any, list[str], list[str]]:
    interface = job.as_nodes()
    inputs, outputs = ([f"{key}:0" for key in group] for group in interface.values())
    return to_graph_def(job.graph, **interface), inputs, outputs
