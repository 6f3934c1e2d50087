from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from regraft._core import Graph, Node, _Feeds, _Key, _Keys, _Path

class Dataset:
    def __init__(
        self,
        inputs: _Keys,
        size: int,
        load: Callable[[NDArray[np.int64]], Sequence[ArrayLike]],
        *,
        fingerprint: str | None = None,
    ) -> None: ...

class Report:
    @property
    def step(self) -> int: ...
    @property
    def epoch(self) -> int: ...
    @property
    def learning_rate(self) -> float | None: ...
    @property
    def training(self) -> dict[str, float]: ...
    @property
    def validation(self) -> dict[str, float]: ...

class History:
    @property
    def steps(self) -> list[Report]: ...
    @property
    def finished(self) -> bool: ...

def fit(
    step: Node,
    loss: _Key,
    data: _Feeds | Dataset,
    *,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    validation: float | _Feeds | Dataset | None = None,
    validate_every: int | None = None,
    metrics: Mapping[str, _Key] | None = None,
    feeds: _Feeds | None = None,
    training: bool = False,
    memory_budget: int | str | None = None,
    checkpoint: _Path | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
    logdir: _Path | None = None,
    progress: bool = False,
    data_parallel: bool = False,
    on_step: Callable[[Report], bool | None] | None = None,
) -> History: ...
def save_checkpoint(graph: Graph, path: _Path) -> None: ...
def load_checkpoint(graph: Graph, path: _Path) -> None: ...
def rank() -> int: ...
def world_size() -> int: ...
