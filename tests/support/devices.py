"""The device of the tests: XLA's plug-in for the CPU, which stands in for a card, or REGRAFT_TEST_DEVICE."""

import contextlib
import importlib.util
import os
from pathlib import Path
from types import SimpleNamespace

import regraft as rg


def cpu_plugin():
    return Path(importlib.util.find_spec("xla_plugins.xla_cpu_pjrt").origin).with_name("xla_cpu_pjrt.so")


DEVICE = os.environ.get("REGRAFT_TEST_DEVICE") or f"pjrt:{cpu_plugin()}"


@contextlib.contextmanager
def usage():
    """Gives an object that afterwards has what `rg.device_usage` gained meanwhile."""
    gained, before = SimpleNamespace(), rg.device_usage(DEVICE)
    yield gained
    after = rg.device_usage(DEVICE)
    vars(gained).update({name: getattr(after, name) - getattr(before, name) for name in dir(after) if name[0] != "_"})
