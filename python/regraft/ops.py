"""NumPy-style functions that add nodes to the graph of their arguments. All are differentiable to any order."""

from regraft._core.ops import *  # noqa: F403
