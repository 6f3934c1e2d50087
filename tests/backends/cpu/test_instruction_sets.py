"""The kernels' tests again, held to lower instruction sets, and with the back end's optimisations off."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import regraft as rg
from regraft import ops

TESTS = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "settings",
    [
        {"REGRAFT_MAX_ISA": "baseline", "ONEDNN_MAX_CPU_ISA": "SSE41"},
        {"REGRAFT_MAX_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"},
        {"REGRAFT_OPTIMIZE": "0"},
    ],
    ids=["baseline", "avx2", "unoptimised"],
)
def test_the_kernels_agree_with_their_oracles(settings):
    if settings.get("REGRAFT_MAX_ISA") == "avx2" and "avx512" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("the processor has nothing above AVX2")
    names = ["backends/cpu/test_tuned_kernels", "runtime/test_structured_data", "passes/test_random_networks"]
    names += ["backends/cpu/test_matmuls", "backends/cpu/test_attention"]
    names += ["backends/cpu/test_epilogues"] if "REGRAFT_MAX_ISA" in settings else []
    files = [TESTS / f"{name}.py" for name in names]
    files += [f"{TESTS}/nn/test_fft.py::test_rows_keep_their_digits_and_do_not_meet"]
    command = [sys.executable, "-m", "pytest", "-q", "-x", *files]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]


def test_the_optimisations_can_be_turned_off(monkeypatch):
    g = rg.Graph()
    y = ops.exp(-g.input("x", (8,)))
    x = np.ones(8, "f")
    assert [op.op for op in g.compile(y).profile(x)] == ["fused"]
    monkeypatch.setenv("REGRAFT_OPTIMIZE", "0")
    assert sorted(op.op for op in g.compile(y).profile(x)) == ["exp", "negative"]
