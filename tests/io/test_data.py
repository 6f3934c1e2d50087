"""Datasets, pictures and feeds from files, in Python. The command's tests cover each kind of file at length."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import regraft as rg


def regression(label="t", decay=0.0):
    """The labels come first, and have no telling name."""
    g = rg.Graph()
    t, x = g.input(label, ("n", 1)), g.input("x", ("n", 2))
    w = g.variable("w", np.zeros((2, 1), np.float32))
    loss = rg.losses.mean_squared_error(t, x @ w)
    return g, loss + decay * (w * w).sum() if decay else loss


def one_step(loss, data, **options):
    return rg.train.fit(rg.optim.SGD(0.5).minimize(loss), loss, data, steps=1, batch_size=64, **options).steps[0]


def write_table(path, header, *columns):
    Path(path).write_text("\n".join([header, *(",".join(map(str, row)) for row in zip(*columns))]))
    return path


@pytest.mark.parametrize("decay", [0, 0.1])
@pytest.mark.parametrize("kind", ["npz", "npz by name", "safetensors", "csv", "csv with options", "npy", "by input"])
def test_a_step_on_each_kind_of_file(rng, kind, decay):
    x, t = rng.normal(size=(20, 2)), rng.normal(size=20)
    np.savez("a.npz", features=x, labels=t)
    np.savez("b.npz", t=t, x=x, comment=np.array("text"))
    np.save("x.npy", x)
    np.save("t.npy", t)
    rg.data.write_arrays("a.safetensors", {"x": x, "t": t})
    g, loss = regression(decay=decay)
    data = {
        "npz": lambda: rg.data.load("a.npz"),
        "npz by name": lambda: rg.data.load(Path("b.npz")),
        "safetensors": lambda: rg.data.load("a.safetensors", g),
        "csv": lambda: rg.data.load(write_table("a.csv", "a,b,price", *x.T, t)),
        "csv with options": lambda: rg.data.load(
            write_table("b.csv", "price,id,b,a", t, range(20), *x.T[::-1]), labels="price", columns=["a", "b"]
        ),
        "npy": lambda: rg.data.load("x.npy", labels=Path("t.npy")),
        "by input": lambda: rg.data.load({"t": "t.npy", "x": "x.npy"}),
    }[kind]()
    assert len(data) == 20 and data.classes == []
    assert_allclose(one_step(loss, data).training["loss"], np.mean(t**2), rtol=1e-5)
    assert_allclose(g["w"].value.ravel(), x.T @ t / 20, rtol=1e-4)


def write_pictures(root, levels):
    for name, level in levels.items():
        Path(root, name).mkdir(parents=True)
        Image.new("RGB", (6, 6), (level,) * 3).save(f"{root}/{name}/only.png")
    return root


def classifier(classes):
    g = rg.Graph()
    image = g.input("image", ("n", 3, 5, 5))
    weights = np.arange(classes, dtype=np.float32)[None]
    g.outputs["logits"] = image.mean((2, 3))[:, :1] @ g.variable("w", weights)
    return g, g.outputs["logits"]


def cross_entropy(levels, labels, classes):
    logits = np.outer(np.divide(levels, 255), np.arange(classes))
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[range(len(labels)), labels])


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize(
    ("names", "order", "labels"),
    [("ant bee cat", None, [0, 1, 2]), ("ant bee cat", ["cat", "ant", "bee"], [1, 2, 0]), ("0 2 10", None, [0, 2, 10])],
)
def test_validation_numbers_its_folders_as_training_does(names, order, labels, one_hot):
    names = names.split()
    data = rg.data.load(write_pictures("train", dict(zip(names, [50, 100, 250]))), classes=order)
    held_out = rg.data.load(write_pictures("held", {names[2]: 200}))
    assert data.classes == (order or names)
    g, logits = classifier(11)
    answer = g.input("answer", ("n", 11)) if one_hot else g.input("answer", ("n",), "int64")
    loss = rg.losses.softmax_cross_entropy(answer, logits)
    report = rg.train.fit(rg.optim.SGD(0.0).minimize(loss), loss, data, validation=held_out).steps[0]
    assert_allclose(report.training["loss"], cross_entropy([50, 100, 250], labels, 11), rtol=1e-4)
    assert_allclose(report.validation["loss"], cross_entropy([200], labels[2:], 11), rtol=1e-4)


def test_a_loss_by_name():
    data = rg.data.load(write_pictures("train", {"1": 50, "2": 100, "3": 250}))
    _, logits = classifier(3)
    objective = rg.train.attach_loss("cross-entropy", logits, data, rg.data.load(write_pictures("held", {"3": 200})))
    step = rg.optim.SGD(0.0).minimize(objective.loss)
    options = {"metrics": objective.metrics, "validation": objective.validation}
    report = rg.train.fit(step, objective.loss, objective.data, **options).steps[0]
    assert report.training == pytest.approx({"loss": cross_entropy([50, 100, 250], [0, 1, 2], 3), "accuracy": 1 / 3})
    assert report.validation == pytest.approx({"loss": cross_entropy([200], [2], 3), "accuracy": 1})
    assert rg.train.count_parameters(step, objective.loss).trained == 3


def test_words_in_a_table_are_classes():
    data = rg.data.load(
        write_table("a.csv", "id,kind,size", ["a", "b", "c"], ["dog", "cat", "dog"], [1, 2, 3]), drop="id"
    )
    assert data.classes == ["cat", "dog"]


def test_bad_data_is_named():
    with pytest.raises(FileNotFoundError, match="absent.csv"):
        rg.data.load("absent.csv")
    Path("cut.npz").write_bytes(b"PK\3\4")
    with pytest.raises(rg.FileError, match="cut.npz: .*damaged"):
        rg.data.load("cut.npz")
    with pytest.raises(rg.InvalidError, match="gap.csv: line 3, column 2: the cell is empty"):
        one_step(regression()[1], rg.data.load(write_table("gap.csv", "a,b,y", [1, 2], [3, ""], [5, 6])))
    with pytest.raises(rg.NotFoundError, match="gap.csv: there is no column 'price'"):
        rg.data.load("gap.csv", labels="price")
    with pytest.raises(rg.NotFoundError, match="'tt'"):
        one_step(regression()[1], rg.data.load("gap.csv", target="tt"))


@pytest.fixture
def pixels(rng):
    array = rng.integers(0, 256, (8, 12, 3), np.uint8)
    Image.fromarray(array).save("a.png")
    return array


def test_a_picture_as_it_is_stored(pixels):
    assert_allclose(rg.data.read_image("a.png"), pixels / 255, atol=1e-6)
    got = rg.data.read_image(Path("a.png"), layout="chw", scale=255, mean=[1, 2, 3], std=2, bgr=True)
    assert_allclose(got, ((pixels[..., ::-1] - [1.0, 2.0, 3.0]) / 2).transpose(2, 0, 1), atol=1e-4)


def test_a_picture_for_an_input(pixels):
    planes = [plane.convert("F").resize((6, 4), Image.Resampling.BILINEAR) for plane in Image.open("a.png").split()]
    assert_allclose(rg.data.read_image("a.png", (1, 3, 4, 6), layout="chw"), np.stack(planes)[None] / 255, atol=1e-5)
    assert_allclose(rg.data.read_image("a.png", size=(4, 6)), np.stack(planes, -1) / 255, atol=1e-5)
    with pytest.raises(rg.InvalidError, match="cannot resize it to"):
        rg.data.read_image("a.png", (8, 8, 3), size=5)
    g = rg.Graph()
    whole = g.input("x", (None, None, None, 3), "uint8")
    assert_array_equal(rg.data.read_image("a.png", g), pixels[None], strict=True)
    assert_array_equal(rg.data.read_feeds(g, "a.png")[whole], pixels[None], strict=True)


def test_writing_pictures(pixels):
    for image in pixels, pixels / 255:
        rg.data.write_image("b.png", image)
        assert_array_equal(Image.open("b.png"), pixels)
    with pytest.raises(rg.InvalidError, match="1 to 4 channels"):
        rg.data.write_image("b.png", pixels.transpose(2, 0, 1))
    Path("text.png").write_text("hello")
    with pytest.raises(rg.FileError, match="text.png: expected a PNG or JPEG"):
        rg.data.read_image("text.png")
    with pytest.raises(rg.InvalidError, match="each of 3 channels"):
        rg.data.read_image("a.png", mean=[1, 2])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_of_large_arrays(rng, tmp_path, save):
    block = rng.normal(size=(70, 60, 50))
    arrays = {"plain": block, "fortran": np.asfortranarray(block), "swapped": block.astype(">f8"), "none": block[:0]}
    path = tmp_path / "large.npz"
    save(path, **arrays)
    found = rg.data.read_arrays(path)
    for name, array in arrays.items():
        assert_array_equal(found[name], array)

    content = bytearray(path.read_bytes())
    content[len(content) // 4] ^= 1
    path.write_bytes(content)
    with pytest.raises(rg.FileError, match="array 'plain'"):
        rg.data.read_arrays(path)


def test_feeds_are_rounded_to_float16_as_numpy_rounds():
    graph = rg.Graph()
    half, single = graph.input("half", (None,), "float16"), graph.input("single", (None,))
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    assert_array_equal(graph.run(single, {single: every}), every.astype(np.float32))

    levels = np.append(np.unique(every[np.isfinite(every)]).astype(np.float64), 2.0**16)
    ties = (levels[1:] + levels[:-1]) / 2
    values = np.concatenate([every, ties, np.nextafter(ties, 0), ties * (1 + 2**-52), [1e308, -5e-324, -np.inf]])
    with np.errstate(over="ignore"):
        assert_array_equal(graph.run(half, {half: values}), values.astype(np.float16))


def test_complex_arrays(rng):
    z = rng.normal(size=(3, 2)) + 1j * rng.normal(size=(3, 2))
    np.savez("a.npz", narrow=z.astype(">c8"), wide=z)
    rg.data.write_arrays("b.npz", rg.data.read_arrays("a.npz"))
    assert_array_equal(np.load("b.npz")["narrow"], z.astype("c8"), strict=True)
    assert_array_equal(np.load("b.npz")["wide"], z, strict=True)


def test_options_for_pictures_are_refused_for_arrays(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.ones((2, 3, 4, 4)))
    with pytest.raises(rg.Error, match="apply to pictures"):
        rg.data.load(tmp_path / "data.npz", mean=0.5)
