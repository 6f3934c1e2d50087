from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from regraft._core import Node, Tensor, _Keys

_Rate: TypeAlias = float | Tensor | Callable[[Tensor], Tensor | float]

class Rate:
    def __call__(self, updates: Tensor) -> Tensor: ...

def step_decay(lr: _Rate, every: int, factor: float = 0.1) -> Rate: ...
def exponential_decay(lr: _Rate, factor: float) -> Rate: ...
def linear_decay(lr: _Rate, steps: int, final_factor: float = 0.0) -> Rate: ...
def cosine_decay(lr: _Rate, steps: int, final_factor: float = 0.0) -> Rate: ...
def warm_up(lr: _Rate, steps: int) -> Rate: ...

class Optimizer:
    def minimize(
        self,
        loss: Tensor,
        weights: _Keys | None = None,
        training: bool = False,
        *,
        freeze: _Keys | None = None,
        clip_value: float | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
    ) -> Node: ...
    def apply(
        self,
        gradients: Tensor | Iterable[Tensor | None],
        weights: Tensor | Iterable[Tensor] | Mapping[str, Tensor],
        training: bool = False,
        *,
        clip_value: float | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
    ) -> Node: ...

class SGD(Optimizer):
    def __init__(
        self,
        lr: _Rate,
        momentum: float = 0.0,
        *,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None: ...

class Adagrad(Optimizer):
    def __init__(
        self,
        lr: _Rate = 0.01,
        *,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
    ) -> None: ...

class RMSProp(Optimizer):
    def __init__(
        self,
        lr: _Rate = 0.01,
        *,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
    ) -> None: ...

class Adam(Optimizer):
    def __init__(
        self,
        lr: _Rate = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
    ) -> None: ...

class AdamW(Optimizer):
    def __init__(
        self,
        lr: _Rate = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
    ) -> None: ...
