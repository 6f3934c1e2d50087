"""The fuzzer's bytes rarely get through HDF5 and JSON intact, so this changes the values in a model's description."""

import contextlib
import json

import h5py
import keras
import numpy as np
import pytest
import tf_keras

import regraft as rg

AWKWARD = [None, True, 0, -1, 3, 2**31, 2**63 - 1, -(2**63), 2**70, 1e300, "", "same", [], [0], [[]], [2**62] * 2, {}]
CHANGES = 120


def many_layers(library):
    layers = library.layers
    x = library.Input((4, 4, 2))
    h = layers.ZeroPadding2D()(layers.Conv2DTranspose(2, 2)(layers.SeparableConv2D(2, 2)(x)))
    h = layers.UpSampling2D()(layers.AveragePooling2D(2)(layers.Cropping2D(1)(layers.BatchNormalization()(h))))
    h = layers.Masking()(layers.Reshape((4, -1))(layers.Permute((2, 1, 3))(layers.Concatenate()([h, x]))))
    h = layers.Bidirectional(layers.GRU(2, return_sequences=True))(layers.LayerNormalization()(h))
    h = library.Sequential([layers.Dense(2), layers.ReLU()])(layers.MultiHeadAttention(1, 2)(h, h))
    return library.Model(x, layers.Dot(1)([h, h]))


def places_in(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places_in(tree[key])


@pytest.fixture
def little_memory():
    before = rg.get_limits()
    rg.set_limits(memory="2GiB")
    yield
    rg.set_limits(**before)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", [keras, tf_keras])
def test_any_value_gives_a_result_or_an_error(library, rng, tmp_path, little_memory):
    path = tmp_path / "model.h5"
    many_layers(library).save(path)
    with h5py.File(path) as file:
        description = json.loads(file.attrs["model_config"])
    places = list(places_in(description))
    results = 0
    for _ in range(CHANGES):
        tree, key = places[rng.integers(len(places))]
        original, tree[key] = tree[key], AWKWARD[rng.integers(len(AWKWARD))]
        with h5py.File(path, "r+") as file:
            file.attrs["model_config"] = json.dumps(description)
        tree[key] = original
        with contextlib.suppress(rg.Error):
            graph = rg.load(path)
            graph.run(graph.outputs, dict.fromkeys(graph.inputs, np.ones((1, 4, 4, 2))))
            results += 1
    assert 0 < results < CHANGES
