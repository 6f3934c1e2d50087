"""Where onnx-tf keeps the class that `prepare` returns."""

from regraft.compat.onnx_tf.backend import TensorflowRep

__all__ = ["TensorflowRep"]
