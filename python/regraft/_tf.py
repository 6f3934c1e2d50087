"""Names and shapes in TensorFlow's terms."""

import re

from regraft._core import Tensor


def operation_name(name: str) -> str:
    """The nearest name that TensorFlow allows an operation or a variable to have."""
    plain = re.sub(r"[^A-Za-z0-9_./-]", "_", name.removesuffix(":0")).strip("/")
    return plain if re.match(r"[A-Za-z0-9]", plain) else "x" + plain


def static_shape(tensor: Tensor) -> list[int | None] | None:
    return None if tensor.shape is None else [size if isinstance(size, int) else None for size in tensor.shape]
