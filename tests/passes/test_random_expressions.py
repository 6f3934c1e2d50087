"""Random tangles of small ops against PyTorch.

They share values, broadcast and undo each other, which is where a rewrite, a fusion or a reused buffer can go wrong.
"""

import random

import numpy as np
import pytest

from support.eager import check_like_torch

SIDES = [1, 2, 3, 8, 17, 40]


def elementwise(xp, draw, x, values):
    fitting = [y for y in values if all(1 in (a, b) or a == b for a, b in zip(x.shape, y.shape))]
    y, z = draw.choice(fitting), draw.choice([x, 0, 1, 0.5])
    choices = [
        lambda: x + y,
        lambda: y - x * z,
        lambda: xp.sin(x * y),
        lambda: x / (2 + xp.cos(y)),
        lambda: xp.where(x * 1.3 < y + 0.1, x, y * z),
        lambda: xp.relu(x + 0.3) + z,
        lambda: xp.clip(x, -0.7, 0.9) * x,
        lambda: xp.tanh(x) ** draw.choice([1, 2, 3]),
        lambda: xp.stop_gradient(x) * xp.sigmoid(y),
    ]
    return draw.choice(choices)()


def reorder(xp, draw, x, values):
    if draw.random() < 0.3:
        return x.reshape(draw.sample(list(x.shape), 3))
    return xp.transpose(x, draw.sample(range(3), 3))


def reduce(xp, draw, x, values):
    axis = draw.randrange(3)
    choices = [
        lambda: xp.mean(x, draw.sample(range(3), draw.randint(1, 3)), True),
        lambda: xp.max(x, (axis,), True),
        lambda: xp.softmax(x, axis),
        lambda: xp.cumsum(x, axis) / x.shape[axis],
    ]
    return draw.choice(choices)()


def move(xp, draw, x, values):
    axis = draw.randrange(3)
    others = [y for y in values if all(k == axis or x.shape[k] == y.shape[k] for k in range(3))]
    cut = draw.choice([slice(None), slice(x.shape[axis] // 2, None), slice(None, None, 2), [0, -1, 0]])
    choices = [
        lambda: x[(slice(None),) * axis + (cut,)],
        lambda: xp.flip(x, (axis,)),
        lambda: xp.concatenate([x, draw.choice(others)], axis),
        lambda: xp.pad(x, [(draw.randint(0, 1), 0) for _ in range(3)]),
        lambda: xp.broadcast_to(x, [3 if size == 1 else size for size in x.shape]),
    ]
    return draw.choice(choices)()


def product(xp, draw, x, values):
    y = draw.choice([y for y in values if y.shape[2] == x.shape[2] and y.shape[0] in (1, x.shape[0])])
    return x @ xp.transpose(y, (0, 2, 1)) / x.shape[2]


@pytest.mark.parametrize("seed", range(100))
def test_a_random_expression_matches_pytorch(seed):
    def program(xp, *inputs):
        draw, values = random.Random(seed), list(inputs)
        for _ in range(draw.randint(4, 20)):
            step = draw.choice([elementwise] * 6 + [reorder, reorder, reduce, move, product])
            values.append(step(xp, draw, draw.choice(values[-4:]), values))
        return [values[-1], *draw.sample(values, 2)]

    rng = np.random.default_rng(seed)
    shape = rng.choice(SIDES, 3)
    shapes = [shape, shape, *np.where(rng.random((2, 3)) < 0.4, 1, shape)]
    arrays = [rng.standard_normal(each, "float32" if seed % 4 else "float64") for each in shapes]
    check_like_torch(program, *arrays, order=1 + seed % 2, weights=seed % 3)
