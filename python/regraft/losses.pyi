from typing import Literal, TypeAlias

from regraft._core import Tensor, _Operand

_Reduction: TypeAlias = Literal["mean", "sum", "none"]

def mean_squared_error(labels: _Operand, predictions: Tensor, *, reduction: _Reduction = "mean") -> Tensor: ...
def mean_absolute_error(labels: _Operand, predictions: Tensor, *, reduction: _Reduction = "mean") -> Tensor: ...
def huber(labels: _Operand, predictions: Tensor, delta: float = 1.0, *, reduction: _Reduction = "mean") -> Tensor: ...
def sigmoid_cross_entropy(labels: _Operand, logits: Tensor, *, reduction: _Reduction = "mean") -> Tensor: ...
def softmax_cross_entropy(
    labels: _Operand,
    logits: Tensor,
    *,
    axis: int | None = None,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    reduction: _Reduction = "mean",
) -> Tensor: ...
