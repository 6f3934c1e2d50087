"""TensorFlow runs what regraft writes with oneDNN's fused kernels too, which it picks only on some processors."""

import os
import subprocess
import sys

import numpy as np
import torch

import regraft as rg

PROGRAM = """
import numpy as np
import tensorflow as tf

np.save("y.npy", tf.saved_model.load("saved").signatures["serving_default"](x=np.load("x.npy"))["y"])
"""


def test_a_padded_depthwise_convolution_with_a_bias(tmp_path, rng):
    x, w, b = (np.float32(rng.standard_normal(shape)) for shape in [(1, 8, 8, 8), (8, 1, 3, 3), (8,)])
    graph = rg.Graph()
    y = rg.ops.conv(graph.input("x", x.shape), w, strides=2, padding=1, groups=8)
    graph.outputs["y"] = rg.ops.clip(y + b[:, None, None], 0, 6)
    graph.save(tmp_path / "saved")
    np.save(tmp_path / "x.npy", x)
    environment = {**os.environ, "TF_ENABLE_ONEDNN_OPTS": "1"}
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, cwd=tmp_path, env=environment)
    expected = torch.nn.functional.conv2d(*map(torch.tensor, (x, w, b)), stride=2, padding=1, groups=8).clamp(0, 6)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected.numpy(), atol=1e-5)
