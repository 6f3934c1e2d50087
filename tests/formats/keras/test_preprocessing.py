"""The layers that prepare pictures, sounds and categories, against the Keras that wrote the file."""

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

import regraft as rg
from support.keras_models import PACKAGES, Keras, assert_agrees, assert_near, call, load, randomize

AUGMENTATIONS = (
    "k.AugMix(), k.CutMix(), k.MixUp(), k.Mosaic(), k.RandAugment(), k.RandomColorDegeneration(0.5), "
    "k.RandomColorJitter(hue_factor=0.5), k.RandomCrop(3, 3), k.RandomElasticTransform(), k.RandomErasing(), "
    "k.RandomGaussianBlur(), k.RandomGrayscale(), k.RandomHue(0.5), k.RandomInvert(), k.RandomPerspective(), "
    "k.RandomPosterization(2), k.RandomSaturation(0.5), k.RandomSharpness(0.5), k.RandomShear(0.5), k.Solarization()"
)
CLAHE = "k.ContrastLimitedAdaptiveHistogramEqualization"
MODES = "('one_hot', 'multi_hot', 'count')"
SPECTRA = ("log", "magnitude", "psd", "real", "imag", "angle", "stft")


def model_of(package, layers, x, rng=None):
    """Each of the layers, on an input of its own kind whose batch is open."""
    k = Keras(package)
    given = k.Input(x.shape[1:], dtype=x.dtype.name, name="x")
    model = k.Model(given, [layer(given) for layer in eval(f"[{layers}]", {"k": k})])
    return randomize(model, rng) if rng else model


def assert_gives(graph, model, x):
    expected = call(model, [x], training=False)
    converted = onnxruntime.InferenceSession(graph.to_bytes("onnx")).run(None, {"x": x})
    for results in (graph.run(list(graph.outputs), {"x": x}), converted):
        for result, wanted in zip(results, expected, strict=True):
            assert_near(result, wanted)


@pytest.mark.parametrize(
    ("package", "layers"),
    [
        ("keras", AUGMENTATIONS),
        ("keras", "k.AutoContrast(), k.AutoContrast((-10, 300))"),
        ("keras", f"{CLAHE}(tile_grid_size=(2, 3)), {CLAHE}((0, 300), 0, (4, 1)), {CLAHE}(clip_limit=40)"),
        ("keras", "k.Pipeline([k.Rescaling(0.01), k.RandomHue(0.2), k.Conv2D(2, 3), k.Pipeline([k.Dense(2)])])"),
        ("tf_keras", "k.RandomCrop(4, 5), k.RandomHeight(0.5), k.RandomWidth(0.5)"),
    ],
    ids=lambda text: text[:30],
)
def test_pictures(package, layers, rng, tmp_path):
    x = rng.uniform(0, 255, (2, 11, 9, 3)).astype("float32")
    model = model_of(package, layers, x, rng)
    graph = load(model, tmp_path / "m.keras")
    assert_gives(graph, model, x)
    if CLAHE not in layers:
        assert_agrees(graph, model, [x], rng)
    if "Random" in layers:
        with pytest.raises(rg.UnsupportedError, match="augmentation.*training mode"):
            graph.run(list(graph.outputs), {"x": x}, training=True)


def test_a_flat_channel_has_no_contrast_to_stretch(tmp_path):
    x = np.full((1, 3, 3, 2), 7, "float32")
    model = model_of("keras", "k.AutoContrast()", x)
    assert_gives(load(model, tmp_path / "m.keras"), model, x)


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ("k.MelSpectrogram(64, 16, num_mel_bins=6), k.MelSpectrogram(32, 8, 21, 'hamming', 8000, 5, top_db=9)", (200,)),
        ("k.MelSpectrogram(32, 8, window=None, num_mel_bins=4, power_to_db=False, mag_exp=1, max_freq=5e3)", (99,)),
        (f"*[k.STFTSpectrogram(mode, 8, window=None) for mode in {SPECTRA}]", (30, 2)),
        ("k.STFTSpectrogram('psd', 6, 4, 16, None, padding='same', expand_dims=True)", (30, 2)),
    ],
)
def test_sounds(layers, shape, rng, tmp_path):
    x = rng.standard_normal((2, *shape), "float32")
    model = model_of("keras", layers, x, rng)
    graph = load(model, tmp_path / "m.keras")
    assert_agrees(graph, model, [x], rng, tolerance=5e-4)
    assert_gives(graph, model, x)


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize(
    ("layers", "width"),
    [
        (f"*[k.CategoryEncoding(7, mode) for mode in {MODES}]", 1),
        ("k.CategoryEncoding(7), k.CategoryEncoding(7, 'count')", 5),
        (f"*[k.Discretization([0.5, 2, 4.5], output_mode=mode) for mode in ('int', *{MODES})]", 1),
        (f"*[k.Hashing(5, 3, output_mode=mode) for mode in ('int', *{MODES})]", 1),
        (f"*[k.IntegerLookup(None, 2, 0, -1, [5, 1, 3], output_mode=mode) for mode in ('int', *{MODES})]", 1),
        ("k.IntegerLookup(vocabulary=[-1, 6, 2]), k.IntegerLookup(mask_token=9, vocabulary=[60, 20], invert=True)", 5),
        ("k.IntegerLookup(9, vocabulary=[4, 2], output_mode='count', pad_to_max_tokens=True)", 5),
        ("k.IntegerLookup(vocabulary=[4, 2], idf_weights=[0.5, 2.0], output_mode='tf_idf')", 5),
    ],
)
def test_categories(package, layers, width, rng, tmp_path):
    x = rng.integers(0, 7, (20, width))
    model = model_of(package, layers, x)
    assert_gives(load(model, tmp_path / "m.keras"), model, x)


@pytest.mark.parametrize("package", PACKAGES)
def test_hashes_of_integers_of_every_length(package, rng, tmp_path):
    numbers = [sign * int(rng.integers(10**n, min(10 ** (n + 1), 2**63))) for n in range(19) for sign in (1, -1)]
    x = np.int64([*numbers, 0, -(2**63), 2**63 - 1])[:, None]
    k = Keras(package)
    given = k.Input((1,), dtype="int64", name="x")
    crossed = k.HashedCrossing(1009)([given, k.Hashing(50)(given)])
    model = k.Model(given, [k.Hashing(1000)(given), k.Hashing(2**31 - 1)(given), crossed])
    graph = load(model, tmp_path / "m.keras")
    for result, expected in zip(graph.run(list(graph.outputs), {"x": x}), model(x), strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("package", PACKAGES)
def test_an_adapted_vocabulary_is_read_and_written_again(package, rng, tmp_path):
    k, x = Keras(package), rng.integers(0, 12, (6, 3))
    lookup = k.IntegerLookup(output_mode="tf_idf")
    lookup.adapt(np.int64([[1, 5, 6], [7, 5, 9]]))
    model = k.Sequential([k.Input((3,), dtype="int64", name="x"), lookup, k.Dense(2)])
    graph = load(model, tmp_path / "m.keras")
    assert_gives(graph, model, x)
    graph.save(tmp_path / "again.keras")
    assert_gives(graph, k.models.load_model(tmp_path / "again.keras"), x)


def test_a_token_that_has_no_id_is_an_error(tmp_path):
    x = np.int64([[4, 5]])
    graph = load(model_of("keras", "k.IntegerLookup(num_oov_indices=0, vocabulary=[4])", x), tmp_path / "m.keras")
    with pytest.raises(rg.Error, match="not in the vocabulary"):
        graph.run(list(graph.outputs), {"x": x})


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("layer", ["TextVectorization", "StringLookup"])
def test_a_model_of_text_is_usable_from_its_tokens_on(package, layer, tmp_path):
    k, words = Keras(package), tf.constant([["a b"], ["c"]])
    tokens = getattr(k, layer)(name="ids")
    tokens.adapt(words)
    layers = [tokens, k.Embedding(6, 3), k.GlobalAveragePooling1D(), k.Dense(2, name="y")]
    model = k.Sequential([k.Input((1,), dtype="string", name="x"), *layers])
    graph, ids = load(model, tmp_path / "m.keras"), tokens(words).numpy()
    assert_near(graph.run("y", {"ids": ids}), model(words))
    assert_near(graph.extract(["ids"], ["y"]).run("y", {"ids": ids}), model(words))
    assert "feed the numbers that it makes of them as 'ids'" in graph.obstacles()[0][1]
    graph.save(tmp_path / "again.keras")
    assert_near(k.models.load_model(tmp_path / "again.keras")(words).numpy(), model(words))
