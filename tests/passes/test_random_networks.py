"""Random image networks in float32 against PyTorch in float64.

Only float32 takes the tuned paths: blocked layouts, fusion, vector kernels, packed weights and updates in place.
"""

import random

import numpy as np
import pytest
import torch

from support.arrays import structured_array
from support.eager import check_like_torch, torch_ops

CHANNELS = [1, 3, 8, 12, 16, 24, 32]
ACTIVATIONS = [
    lambda xp, x: xp.relu(x),
    # Not from 0, as PyTorch has another gradient right at a bound.
    lambda xp, x: xp.clip(x, -0.1, 1.5),
    lambda xp, x: x * xp.clip(x / 6 + 0.5, 0, 1),
    lambda xp, x: x * xp.sigmoid(x),
    lambda xp, x: xp.gelu(x),
    lambda xp, x: xp.where(x > 0, x, 0.1 * x),
    lambda xp, x: xp.tanh(x),
]


class Network:
    """Each method is a layer on [batch, channels, height, width]. `weight(*shape)` gives the next weight."""

    def __init__(self, xp, seed, weight, keeps_ties):
        self.xp, self.draw, self.weight, self.keeps_ties = xp, random.Random(seed), weight, keeps_ties

    def __call__(self, x):
        self.seen = [x]
        layers = [self.conv, self.conv, self.depthwise, self.pool, self.excite, self.skip, self.join, self.normalize]
        layers += [self.crop, self.shuffle, self.dense, self.resize, self.activate]
        self.seen.append(self.conv(x))
        for _ in range(self.draw.randint(3, 7)):
            self.seen.append(self.draw.choice(layers)(self.seen[-1]))
        last = self.seen[-1]
        features = self.xp.mean(last, (2, 3)) if self.draw.random() < 0.5 else last.reshape(last.shape[0], -1)
        logits = features @ self.weight(5, features.shape[1]).T
        return [self.xp.log_softmax(logits, 1), *self.draw.sample(self.seen[1:], self.draw.randint(0, 1))]

    def activate(self, x):
        return self.draw.choice(ACTIVATIONS)(self.xp, x)

    def filter(self, x, channels, groups):
        size, stride = self.draw.choice([1, 3, 3, 5]), self.draw.choice([1, 1, 2])
        weights = self.weight(channels, x.shape[1] // groups, size, size)
        y = self.xp.conv(x, weights, stride, size // 2, 1, groups)
        y = y + self.weight(channels, 1, 1) if self.draw.random() < 0.7 else y
        return self.activate(y) if self.draw.random() < 0.7 else y

    def conv(self, x):
        return self.filter(x, self.draw.choice(CHANNELS), 1)

    def depthwise(self, x):
        return self.filter(x, x.shape[1], x.shape[1])

    def pool(self, x):
        return self.draw.choice([self.xp.max_pool, self.xp.avg_pool])(x, 3, self.draw.randint(1, 2), 1)

    def excite(self, x):
        squeezed = self.xp.mean(x, (2, 3), True)
        return x * self.xp.sigmoid(self.xp.conv(squeezed, self.weight(x.shape[1], x.shape[1], 1, 1)))

    def skip(self, x):
        return x + self.draw.choice([other for other in self.seen if other.shape == x.shape])

    def join(self, x):
        return self.xp.concatenate([self.draw.choice([y for y in self.seen if y.shape[2:] == x.shape[2:]]), x], 1)

    def normalize(self, x):
        axes = self.draw.choice([(0, 2, 3), (2, 3), (1,), (1, 2, 3)])
        return (x - self.xp.mean(x, axes, True)) / self.xp.sqrt(self.xp.var(x, axes, True) + 0.1)

    def crop(self, x):
        padded = self.xp.pad(x, [(0, 0), (0, self.draw.choice([0, 8])), (1, 2), (2, 0)], constant_values=0.5)
        return padded[:, self.draw.choice([0, padded.shape[1] // 2]) :, 1:, :: self.draw.randint(1, 2)]

    def shuffle(self, x):
        n, c, h, w = x.shape
        if c % 2:
            return self.xp.transpose(x, (0, 1, 3, 2))
        return self.xp.transpose(x.reshape(n, 2, c // 2, h, w), (0, 2, 1, 3, 4)).reshape(n, c, h, w)

    def dense(self, x):
        last = self.xp.transpose(x, (0, 2, 3, 1)) @ self.weight(self.draw.choice(CHANNELS), x.shape[1]).T
        return self.xp.transpose(self.xp.softmax(last, -1) if self.draw.random() < 0.3 else last, (0, 3, 1, 2))

    def resize(self, x):
        # PyTorch's own rounding would break the ties.
        if self.keeps_ties:
            return self.pool(x)
        return self.xp.resize(x, (self.draw.randint(3, 14), self.draw.randint(3, 14)))


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("is_structured", [False, True])
def test_a_random_network_matches_pytorch(seed, is_structured):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rng.integers(1, 4), rng.choice(CHANNELS), *rng.integers(5, 20, 2)), "float32")
    if is_structured:
        x = structured_array(rng, (*x.shape[:2], *rng.integers(14, 28, 2)))
    weights = []

    def draw_weight(*shape):
        weights.append(rng.standard_normal(shape, "float32") / np.float32(np.sqrt(np.prod(shape[1:]))))
        return torch.tensor(weights[-1])

    Network(torch_ops, seed, draw_weight, is_structured)(torch.tensor(x))

    def network(xp, image, *tensors):
        remaining = iter(tensors)
        return Network(xp, seed, lambda *_: next(remaining), is_structured)(image)

    # Second derivatives of a norm over a flat image are too ill-conditioned for float32.
    order = 2 if seed % 4 == 0 and not is_structured else 1
    check_like_torch(network, x, *weights, order=order, weights=len(weights) if seed % 3 else 0)
