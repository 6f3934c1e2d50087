"""A stand-in for tf2onnx: `from regraft.compat import tf2onnx`, or `python -m regraft.compat.tf2onnx.convert`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from regraft.compat.tf2onnx import convert, optimizer, tf_loader, tfonnx, utils

__all__ = ["convert", "optimizer", "tf_loader", "tfonnx", "utils"]

#: The release whose interface this has.
__version__ = "1.17.0"


# `python -m` warns of a module that its package has imported already.
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
