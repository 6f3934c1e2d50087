"""From TensorFlow's files to a frozen GraphDef. Each function returns it with the names of its inputs and outputs."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import regraft as rg
from regraft.compat._shared import refuse, to_graph_def
from regraft.compat.tf2onnx._job import Job, Shapes

__all__ = ["freeze_session", "from_checkpoint", "from_graphdef", "from_keras", "from_saved_model", "tf_optimize"]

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
    refuse(return_concrete_func=return_concrete_func)
    if signatures and len(signatures) > 1:
        raise rg.UnsupportedError(f"only one signature can be converted at a time, got {list(signatures)}")
    job = load_job(
        model_path, input_names, output_names, None, tag, signatures[0] if signatures else None, concrete_function
    )
    graph_def, inputs, outputs = freeze(job)
    keys = {} if use_graph_names else dict(zip(inputs + outputs, [*job.inputs, *job.outputs]))
    # The frozen graph needs no tables beside it.
    extras: list[tuple[bool, Any]] = [(return_initialized_tables, {}), (return_tensors_to_rename, keys)]
    return graph_def, inputs, outputs, *(extra for is_wanted, extra in extras if is_wanted)


def from_graphdef(model_path: Any, input_names: _Names, output_names: _Names) -> tuple[Any, list[str], list[str]]:
    return freeze(Job.load(partial(rg.load, model_path), input_names, output_names))


# regraft tells a file's format from its content.
from_checkpoint = from_keras = from_graphdef


def freeze_session(sess: Any, input_names: _Names = None, output_names: _Names = None) -> Any:
    import tensorflow as tf

    kept = [name.split(":")[0] for name in [*(output_names or ()), *(input_names or ())]]
    return tf.compat.v1.graph_util.convert_variables_to_constants(sess, sess.graph.as_graph_def(add_shapes=True), kept)


def tf_optimize(input_names: _Names, output_names: _Names, graph_def: Any, fold_constant: bool = True) -> Any:
    """Gives the graph back, since converting it simplifies it."""
    return graph_def


def load_job(
    path: Any,
    input_names: Iterable[str] | None,
    output_names: _Names,
    shapes: Shapes | None,
    tag: str | None,
    signature: str | None,
    concrete_function: int | None,
) -> Job:
    tags = None if tag is None else [each for each in tag.split(",") if each]
    if concrete_function is None:
        return Job.load(partial(rg.load, path, tags=tags, signature=signature), input_names, output_names, shapes)
    from regraft.compat.tf2onnx._trace import trace_saved_call

    job = trace_saved_call(os.fspath(path), tags, concrete_function, shapes)
    job.keep_only(input_names, output_names)
    return job


def freeze(job: Job) -> tuple[Any, list[str], list[str]]:
    interface = job.as_nodes()
    inputs, outputs = ([f"{key}:0" for key in group] for group in interface.values())
    return to_graph_def(job.graph, **interface), inputs, outputs
