"""A signal that is handled during a kernel changes nothing."""

import os
import subprocess
import sys

import pytest

# Without faulthandler, which pytest enables, Python's handlers run on the stack of the thread that they interrupt.
PROGRAM = """
import signal, sys
import numpy as np
import regraft as rg

rg.set_threads(int(sys.argv[1]))
rng = np.random.default_rng(0)
a, image = np.float32(rng.integers(-2, 3, (768, 768))), np.float32(rng.integers(-2, 3, (2, 6, 96, 96)))
g = rg.Graph()
x, y, w = g.input("x", a.shape), g.input("y", image.shape), g.input("w", (6, 3, 3, 3))
[dw] = g.gradients(rg.ops.conv(y, w, groups=2, dilations=2), [w])
f = g.compile([x @ x, dw], [x, y, w])
sums = np.lib.stride_tricks.sliding_window_view(image, (92, 92), (2, 3))[:, :, ::2, ::2].sum((0, 4, 5))
expected = [a @ a, np.repeat(sums.reshape(2, 3, 3, 3), 3, 0)]

signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
for _ in range(20):
    for actual, wanted in zip(f(a, image, np.ones((6, 3, 3, 3), "float32")), expected):
        np.testing.assert_array_equal(actual, wanted)
signal.setitimer(signal.ITIMER_REAL, 0)
"""


@pytest.mark.parametrize("threads", [1, 2])
def test_signals_during_products_corrupt_nothing(threads):
    environment = {**os.environ, "PYTHONMALLOC": "debug"}
    subprocess.run([sys.executable, "-c", PROGRAM, str(threads)], check=True, env=environment)
