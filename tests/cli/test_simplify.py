"""`regraft simplify`, and `--shape` for an inner tensor."""

from pathlib import Path

import numpy as np
import onnx

from support import assert_close
from support.command import complaint, succeed
from support.onnx_export import op_counts, run
from support.onnx_models import parse

TEXT = "g (float[n, 2] x) => (float[n, 2] y) { h = Relu(x) i = Identity(h) a = Neg(i) b = Neg(h) y = Mul(a, b) }"
X = np.array([[1, -2]], "float32")


def test_the_changes_are_listed_and_checked():
    onnx.save(parse(TEXT), "m.onnx")
    rows = [line.split() for line in succeed("simplify", "m.onnx", "small.onnx").stdout.splitlines()]
    assert rows[:4] == [["op", "before", "after"], ["Identity", "1", "0"], ["Neg", "2", "1"], ["all", "5", "3"]]
    assert rows[4][:2] == ["wrote", "small.onnx:"]
    assert_close(run("small.onnx", {"x": X})[0], np.maximum(X, 0) ** 2)


def test_a_model_is_cut_behind_an_op_that_cannot_run():
    onnx.save(parse(TEXT.replace("Relu", "Unheard").replace("float[n, 2] y", "int32[n, 2] y")), "m.onnx")
    assert "cannot be checked" in complaint("simplify", "m.onnx", "small.onnx")
    assert not Path("small.onnx").exists()
    succeed("simplify", "m.onnx", "small.onnx", "--shape", "h=n,2:int32")
    assert op_counts(onnx.load("small.onnx")) == {"Neg": 1, "Mul": 1}
    assert run("small.onnx", {"h": X.astype("int32")})[0].tolist() == [[1, 4]]
