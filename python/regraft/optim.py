"""Optimizers, with the formulas and the defaults of torch.optim, and schedules for their learning rates."""

from regraft._core.optim import *  # noqa: F403
