"""Complex tensors keep their gradients on the way into PyTorch and TensorFlow."""

import numpy as np
import tensorflow as tf
import torch

import regraft as rg
import regraft.tensorflow
import regraft.torch
from support import assert_close


def test_gradients_pass_through_complex_inputs_and_outputs():
    graph, z = rg.Graph(), np.complex64([1 + 2j, -1j])
    graph.outputs["y"] = rg.ops.exp(graph.input("z", [2], "complex64") * 1j)
    t = torch.tensor(z, requires_grad=True)
    expected = torch.autograd.grad((t * 1j).exp().conj().imag.sum(), t)[0].resolve_conj().numpy()
    assert_close(torch.autograd.grad(regraft.torch.Module(graph)(t).conj().imag.sum(), t)[0].numpy(), expected)
    variable = tf.Variable(z)
    with tf.GradientTape() as tape:
        loss = -tf.math.imag(regraft.tensorflow.function(graph)(variable))
    assert_close(tape.gradient(loss, variable).numpy(), expected)
