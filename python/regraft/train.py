"""The training loop, and checkpoints."""

from regraft._core.train import *  # noqa: F403
