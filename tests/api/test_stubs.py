"""The generated stubs give a user's type checker real types."""

import os
import subprocess
import sys
from pathlib import Path

import regraft as rg
from regraft import _core

PROGRAM = """
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import assert_type

import regraft as rg

g = rg.load("model.onnx")
x = g.input("x", ["batch", 3])
y = rg.ops.relu(x @ np.ones((3, 2)) + 1)
assert_type(y, rg.Tensor)
assert_type(g.weights["w"].value, NDArray[Any])
assert_type(rg.backward_walk(y), list[rg.Node])
assert_type(rg.diff(g, g).first, rg.Comparison | None)
loss = rg.losses.huber([[1.0, 2.0]], y)
history = rg.train.fit(rg.optim.Adam(0.1).minimize(loss), loss, {x: np.ones((1, 3))})
assert_type(history.steps[0].training, dict[str, float])

rg.ops.relu(None)  # type: ignore[arg-type]
g.gradients(3.5, x)  # type: ignore[arg-type]
rg.optim.SGD("fast")  # type: ignore[arg-type]
rg.ops.rellu(x)  # type: ignore[attr-defined]
"""


def test_a_program_is_checked(tmp_path):
    """Under --strict, a mistake that goes unnoticed leaves its `type: ignore` unused, which is an error."""
    (tmp_path / "program.py").write_text(PROGRAM)
    environment = os.environ | {"MYPYPATH": str(Path(rg.__file__).parents[1]), "PYTHONPATH": ""}
    command = [sys.executable, "-m", "mypy", "--strict", "program.py"]
    checked = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_the_package_exports_all_that_the_extension_has():
    assert {name for name in dir(_core) if not name.startswith("_")} <= set(rg.__all__)
