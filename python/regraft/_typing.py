"""The names that the bindings' signatures use, and so the generated stubs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from regraft._core import Node, Tensor

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any] | str
Shape: TypeAlias = Sequence[int | str | None] | None
Operand: TypeAlias = Tensor | ArrayLike | Sequence[Tensor | float]
Subscript: TypeAlias = Operand | slice | EllipsisType | None
Ints: TypeAlias = int | Sequence[int]
Strs: TypeAlias = str | Iterable[str]
Sizes: TypeAlias = int | Tensor | Sequence[int | Tensor]
Path: TypeAlias = str | PathLike[str]
ByteCount: TypeAlias = float | str
Key: TypeAlias = Tensor | str
Keys: TypeAlias = Key | Iterable[Key] | Mapping[str, Tensor]
NodeKey: TypeAlias = Node | str
Places: TypeAlias = Tensor | Node | Iterable[Tensor | Node]
Fetches: TypeAlias = "Key | Node | Iterable[Fetches] | Mapping[Any, Fetches]"
# A Mapping is invariant in its keys, which here are tensors, names or both.
Feeds: TypeAlias = Mapping[Any, ArrayLike | None]
Seeds: TypeAlias = Operand | Iterable[Operand | None]
LearningRate: TypeAlias = float | Tensor | Callable[[Tensor], Tensor | float]
# The lists hold None for an omitted input, and for the gradient of an output that is not a float.
GradientRule: TypeAlias = Callable[[list[Any], list[Tensor], list[Any]], Tensor | Sequence[Tensor | None] | None]
