"""Datasets, pictures and arrays in files. Messages spell an option as the command does: `--labels` for `labels`."""

from regraft._core.data import *  # noqa: F403
