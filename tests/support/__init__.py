"""Helpers that tests of any folder may import."""

from support.compare import assert_close, evaluate
from support.finite_differences import check_gradients

__all__ = ["assert_close", "check_gradients", "evaluate"]
