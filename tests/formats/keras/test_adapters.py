"""Layers whose kernel is not the one that they store: Keras's own LoRA, and spectral normalisation."""

import keras
import numpy as np
import pytest
from keras import layers

import regraft as rg
from support.keras_models import SUFFIXES, assert_agrees, assert_near, load, randomize


def adapted(rng):
    parts = [layers.Embedding(7, 4), layers.Conv1D(3, 2), layers.EinsumDense("abc,cde->abde", (None, 2, 3), None, "e")]
    model = keras.Sequential([keras.Input((5,), dtype="int32", name="x"), *parts, layers.Dense(2, name="y")])
    for layer in model.layers:
        layer.enable_lora(2, lora_alpha=3)
    return randomize(model, rng), rng.integers(0, 7, (3, 5), "int32")


def test_a_h5_file_has_the_factors_that_keras_trains(rng, tmp_path):
    model, x = adapted(rng)
    assert_agrees(load(model, tmp_path / "m.h5"), model, [x], rng)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_training_moves_the_adapters_and_saving_merges_them(suffix, rng, tmp_path):
    model, x = adapted(rng)
    graph = load(model, tmp_path / f"m{suffix}")
    before, frozen = graph.run("y", {"x": x}), {name: tensor.value.copy() for name, tensor in graph.state.items()}
    assert_near(before, model(x))
    assert sorted(w.shape for w in graph.weights.values()) == sorted(tuple(w.shape) for w in model.trainable_weights)
    factors = [weight for name, weight in graph.weights.items() if "lora" in name]
    step = rg.optim.Adam(0.02).minimize(rg.ops.mean(graph["y"] ** 2), weights=factors)
    for _ in range(20):
        graph.run(step, {"x": x})
    after = graph.run("y", {"x": x})
    assert np.mean(after**2) < 0.7 * np.mean(before**2)
    assert all(np.array_equal(graph[name].value, value) for name, value in frozen.items())

    graph.save(tmp_path / "tuned.keras")
    assert_near(after, keras.models.load_model(tmp_path / "tuned.keras")(x))
    graph.save_weights(tmp_path / "tuned.weights.h5")
    model.load_weights(tmp_path / "tuned.weights.h5")
    assert_near(after, model(x))
    graph.load_weights(tmp_path / "tuned.weights.h5")
    assert_near(graph.run("y", {"x": x}), model(x))


def test_a_new_head_has_no_adapter(rng, tmp_path):
    model, x = adapted(rng)
    graph = load(model, tmp_path / "m.h5")
    kernel, _ = graph.replace_head(5).values()
    graph.assign(kernel, kernel.value * 0)
    assert not graph.run("y", {"x": x}).any()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_spectral_normalization(suffix, rng, tmp_path):
    wrapped = [layers.SpectralNormalization(layers.Conv1D(3, 2, activation="tanh"), name="first")]
    wrapped.append(layers.SpectralNormalization(layers.Dense(2, use_bias=False), name="y"))
    model, x = randomize(keras.Sequential([keras.Input((5, 4), name="x"), *wrapped]), rng), rng.random((3, 5, 4), "f")
    graph = load(model, tmp_path / f"m{suffix}")
    assert_agrees(graph, model, [x], rng)
    with pytest.raises(rg.UnsupportedError, match="training mode"):
        graph.run("y", {"x": x}, training=True)
    graph.assign("y/layer/kernel", graph["y/layer/kernel"].value * 2)
    graph.save(tmp_path / "again.keras")
    assert_near(2 * model(x).numpy(), keras.models.load_model(tmp_path / "again.keras")(x))
    model.save_weights(tmp_path / "old.weights.h5")
    graph.load_weights(tmp_path / "old.weights.h5")
    assert_near(graph.run("y", {"x": x}), model(x))
