"""From TensorFlow's live objects to a graph."""

import inspect
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

import regraft as rg
from regraft.compat.tf2onnx._job import Job, Shapes, renamed


def trace_keras(model: Any, input_signature: Any, shapes: Shapes | None) -> Job:
    if input_signature is None:
        input_signature = _signature_of(model)
    arguments = list(input_signature) if isinstance(input_signature, list | tuple) else [input_signature]
    # Keras takes all inputs as one argument, unless a subclass has chosen otherwise.
    parameters = inspect.signature(model.call).parameters.values()
    if len(arguments) > 1 and len(arguments) != sum(
        each.default is each.empty for each in parameters if _by_position(each)
    ):
        arguments = [arguments]
    call = tf.function(lambda *inputs: model(*inputs, training=False))
    is_subclass_of_keras_2 = hasattr(model, "save_spec") and not model.output_names
    return trace(call, arguments, shapes, getattr(model, "output_names", None), int(is_subclass_of_keras_2), model)


def trace_saved_call(path: str, tags: list[str] | None, index: int, shapes: Shapes | None) -> Job:
    """One of the functions that a SavedModel has for `__call__`."""
    loaded = tf.saved_model.load(path, tags)
    traces = getattr(getattr(loaded, "__call__", None), "concrete_functions", [])  # noqa: B004
    if not 0 <= index < len(traces):
        raise rg.NotFoundError(f"there is no concrete function {index}: {path} has {len(traces)} for __call__")
    call = tf.function(lambda args, kwargs: traces[index](*args, **kwargs))
    return trace(call, traces[index].structured_input_signature, shapes, owner=loaded)


def trace(
    function: Any,
    arguments: Sequence[Any],
    shapes: Shapes | None,
    output_names: Sequence[str] | None = None,
    first_output: int = 0,
    owner: Any = None,
) -> Job:
    """Goes through a SavedModel, which is the one public way to get a function together with its variables.

    The TensorSpecs and arrays among the arguments become inputs. `owner` holds the tables that the function reads.
    """
    arguments = tf.nest.map_structure(_as_spec, list(arguments))
    concrete = function.get_concrete_function(*arguments)
    specs = _specs_in(arguments)
    # Tracing renames a tensor that is called the same as the argument which holds it, so the caller's name comes first.
    names = [given.name or traced.name for given, traced in zip(specs, _specs_in(concrete.structured_input_signature))]
    overrides = {name.removesuffix(":0"): shape for name, shape in (shapes or {}).items()}
    if unknown := overrides.keys() - set(names):
        raise rg.NotFoundError(f"shape_override has {sorted(unknown)}, but the inputs are {names}")
    results = concrete.structured_outputs
    count = len(concrete.outputs)
    if isinstance(results, Mapping) and len(results) == count:
        output_names = sorted(results)
    elif output_names is None or len(set(output_names)) != count:
        output_names = [f"output_{first_output + i}" for i in range(count)]

    def flat(*tensors: Any) -> dict[str, Any]:
        fed = iter(tensors)
        given = tf.nest.map_structure(lambda each: next(fed) if isinstance(each, tf.TensorSpec) else each, arguments)
        values = [value for value in tf.nest.flatten(function(*given)) if value is not None]
        return {f"y{i}": value for i, value in enumerate(values)}

    signature = [tf.TensorSpec(spec.shape, spec.dtype, f"x{i}") for i, spec in enumerate(specs)]
    served = tf.function(flat, autograph=False).get_concrete_function(*signature)
    holder = tf.Module()
    holder.captured = [*served.variables, *_resources_of(owner)]
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(holder, folder, served)
        job = Job.load(
            partial(rg.load, folder),
            [spec.name for spec in signature],
            [f"y{i}" for i in range(count)],
            {f"x{names.index(name)}": shape for name, shape in overrides.items()},
        )
    return Job(job.graph, renamed(job.inputs, names), renamed(job.outputs, output_names))


def _by_position(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)


def _as_spec(argument: Any) -> Any:
    return tf.TensorSpec(argument.shape, argument.dtype) if isinstance(argument, np.ndarray | tf.Tensor) else argument


def _specs_in(structure: Any) -> list[Any]:
    return [spec for spec in tf.nest.flatten(structure) if isinstance(spec, tf.TensorSpec)]


def _resources_of(owner: Any) -> list[Any]:
    if owner is None:
        return []
    members = tf.train.TrackableView(owner).descendants()
    return [member for member in members if isinstance(member, tf.saved_model.experimental.TrackableResource)]


def _signature_of(model: Any) -> list[Any]:
    """The arguments of a Keras model: its declared inputs, or those of a subclass's first call with any batch size."""
    if getattr(model, "inputs", None):
        nested = getattr(model, "input", model.inputs)
        inputs = model.inputs[0] if len(model.inputs) == 1 and not isinstance(nested, dict) else nested
        return [tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype, x.name.split(":")[0]), inputs)]
    if hasattr(model, "save_spec"):
        if saved := model.save_spec():
            return list(saved[0])
    elif built := model.get_build_config():
        shapes = built["shapes_dict"].values() if "shapes_dict" in built else [built["input_shape"]]
        return [
            _map_shapes(lambda shape: tf.TensorSpec((None, *shape[1:]), model.input_dtype), each) for each in shapes
        ]
    raise rg.InvalidError("the model does not know its inputs; call it once, or pass input_signature")


def _map_shapes(function: Callable[[Any], Any], shapes: Any) -> Any:
    if isinstance(shapes, Mapping):
        return {key: _map_shapes(function, each) for key, each in shapes.items()}
    is_shape = all(size is None or isinstance(size, int) for size in shapes)
    return function(shapes) if is_shape else [_map_shapes(function, each) for each in shapes]
