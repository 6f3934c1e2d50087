"""A stand-in for onnx-tf: `from regraft.compat.onnx_tf.backend import prepare`."""

from regraft.compat.onnx_tf import backend

__all__ = ["backend"]

#: The release whose interface this has.
__version__ = "1.10.0"
