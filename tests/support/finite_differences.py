"""Checks derivatives against central differences of the graph's own forward pass."""

import numpy as np

import regraft as rg


def check_gradients(ys, feeds, xs=None, *, order=2, directions=2, step=1e-6, tolerance=1e-5, seed=0):
    """Checks the derivatives of `ys` (a tensor or a list) with respect to `xs`, up to `order`.

    `feeds` maps tensors to arrays, and `xs`, by default all the float ones among them, must be float64. Each x is moved
    alone, along random directions. The ys of each order are the gradients of the order before.
    Returns the scalar that was differentiated at each order.
    """
    rng = np.random.default_rng(seed)
    feeds = {tensor: np.asarray(array) for tensor, array in feeds.items()}
    xs = [x for x, array in feeds.items() if array.dtype.kind == "f"] if xs is None else list(xs)
    assert xs
    assert all(x.dtype == "float64" for x in xs), "finite differences need float64"
    ys = [ys] if isinstance(ys, rg.Tensor) else list(ys)
    graph = xs[0].graph
    losses = []
    for level in range(1, order + 1):
        loss = _scalar_of(ys, graph.run(ys, feeds), rng)
        gradients = graph.gradients(loss, xs)
        ys = [gradient for gradient in gradients if gradient is not None]
        values = dict(zip(ys, graph.run(ys, feeds)))
        for x, gradient in zip(xs, gradients):
            value = np.zeros_like(feeds[x]) if gradient is None else values[gradient]
            assert (value.dtype, value.shape) == (np.float64, feeds[x].shape), f"order {level}, for {x.name}"
            for _ in range(directions):
                direction = rng.standard_normal(value.shape)
                ahead, behind = (graph.run(loss, {**feeds, x: feeds[x] + h * direction}) for h in (step, -step))
                expected = (ahead - behind) / (2 * step)
                error = abs(np.sum(value * direction) - expected)
                assert error <= tolerance * (1 + abs(expected)), f"order {level}, for {x.name}: {error} off {expected}"
        losses.append(loss)
        if not ys:
            break
    return losses


def _scalar_of(ys, values, rng):
    """A random function of the ys. It is quadratic, so that the next order also reaches the rules of linear ops."""
    terms = []
    for y, value in zip(ys, values):
        scaled = y / (1 + np.abs(value))
        terms.append(
            rg.ops.sum(scaled * (rng.standard_normal(value.shape) + scaled * rng.standard_normal(value.shape)))
        )
    return sum(terms[1:], terms[0])
