"""Between Python's values and TensorFlow's AttrValue."""

from typing import Any

import numpy as np
import tensorflow as tf

from regraft._errors import DTypeError


def to_attr_value(value: Any) -> Any:
    if isinstance(value, tf.compat.v1.AttrValue):
        return value
    if not isinstance(value, list | tuple):
        return tf.compat.v1.AttrValue(**dict([_encode(value)]))
    fields: dict[str, list[Any]] = {}
    for field, item in map(_encode, value):
        fields.setdefault(field, []).append(item)
    if fields.keys() == {"i", "f"}:
        fields = {"f": list(value)}
    if len(fields) > 1:
        raise DTypeError(f"the items of an attribute must have one type, got {value!r}")
    return tf.compat.v1.AttrValue(list=tf.compat.v1.AttrValue.ListValue(**fields))


def from_attr_value(attr: Any) -> Any:
    field = attr.WhichOneof("value")
    if field == "list":
        return [_decode(kind.name, item) for kind, items in attr.list.ListFields() for item in items]
    return None if field is None else _decode(field, getattr(attr, field))


def _encode(value: Any) -> tuple[str, Any]:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | bytes):
        return "s", tf.compat.as_bytes(value)
    if isinstance(value, bool | int | float):
        return "b" if isinstance(value, bool) else "i" if isinstance(value, int) else "f", value
    if isinstance(value, tf.DType | np.dtype | type):
        return "type", tf.as_dtype(value).as_datatype_enum
    if isinstance(value, tf.TensorShape):
        return "shape", value.as_proto()
    if isinstance(value, np.ndarray):
        return "tensor", tf.make_tensor_proto(value)
    if isinstance(value, tf.compat.v1.NameAttrList):
        return "func", value
    raise DTypeError(f"an attribute cannot hold a {type(value).__name__}")


def _decode(field: str, value: Any) -> Any:
    if field == "s":
        return value.decode(errors="surrogateescape")
    decoders = {"type": tf.as_dtype, "shape": tf.TensorShape, "tensor": tf.make_ndarray}
    return decoders[field](value) if field in decoders else value
