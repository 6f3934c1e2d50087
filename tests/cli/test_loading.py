"""The files that people point regraft at: those that are no model, and those that must just work."""

import gzip
import io
import os
import pickle
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import regraft as rg
from support.command import EXAMPLES, arrays_from, complaint, save_model

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 123456\n"


def written_by(write):
    stream = io.BytesIO()
    write(stream)
    return stream.getvalue()


def zipped(stream):
    with zipfile.ZipFile(stream, "w") as archive:
        archive.write(EXAMPLES / "shapes.onnx", "model.onnx")


def tarred(stream):
    with tarfile.open(fileobj=stream, mode="w") as archive:
        archive.add(EXAMPLES / "shapes.onnx", "model.onnx")


def refusal(path, **options):
    with pytest.raises(rg.Error) as caught:
        rg.load(path, **options)
    assert str(path) in str(caught.value) and "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture(scope="module")
def tensorflow_files(tmp_path_factory):
    """y = x * w in each of TensorFlow's forms. w is [2, 3], but for the older version of the SavedModel."""
    import tensorflow as tf

    v1, folder = tf.compat.v1, tmp_path_factory.mktemp("tensorflow")
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x = v1.placeholder(tf.float32, [2], "x")
        w = v1.get_variable("w", initializer=[5.0, 7.0])
        y = tf.multiply(x, w, "y")
        session.run(w.initializer)
        v1.saved_model.simple_save(session, str(folder / "serving/9"), {"x": x}, {"y": y})
        session.run(w.assign([2.0, 3.0]))
        v1.saved_model.simple_save(session, str(folder / "serving/10"), {"x": x}, {"y": y})
        v1.train.Saver().save(session, str(folder / "run/modèle v1.ckpt"))
        frozen = v1.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["y"])
    (folder / "frozen.pb").write_bytes(frozen.SerializeToString())
    (folder / "frozen.pbtxt").write_text(str(frozen))
    return folder


@pytest.fixture
def moved(tensorflow_files):
    return Path(shutil.copytree(tensorflow_files, "mes modèles"))


def answer(path, **options):
    return rg.load(path, **options).run("y", {"x": [1, 10]}).tolist()


@pytest.mark.parametrize(
    ("words", "contents"),
    [
        ("empty", b""),
        ("HTML", b"\xef\xbb\xbf\r\n<!DOCTYPE html><title>404</title>"),
        ("HTML", b"<html><body>Forbidden</body></html>"),
        ("LFS", POINTER),
        ("truncated", (EXAMPLES / "shapes.onnx").read_bytes()[:50000]),
        ("truncated", (EXAMPLES / "shapes.onnx").read_bytes()[:12]),
        ("PyTorch pickle", pickle.dumps({"weight": [1.0]}, 2)),
        ("TFLite", b"\x1c\0\0\0TFL3" + bytes(100)),
        ("zip archive", written_by(zipped)),
        ("archive", written_by(tarred)),
        ("archive", gzip.compress(written_by(tarred))),
        ("NumPy", written_by(lambda stream: np.savez(stream, x=1))),
        ("NumPy", written_by(lambda stream: np.save(stream, 1))),
        ("image", (EXAMPLES / "star.png").read_bytes()),
        ("safetensors", b'\x10\0\0\0\0\0\0\0{"w":{"dtype":1}}'),
        ("UTF-16", 'node { name: "x" }'.encode("utf-16")),
        ("Entry not found", b'{"error": "Entry not found"}'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(words, contents):
    Path("model.onnx").write_bytes(contents)
    assert words in complaint("inspect", "model.onnx")


def test_what_pytorch_saves():
    import torch

    torch.save({"weight": torch.zeros(100_000)}, "new.pt")
    torch.save({"weight": torch.zeros(3)}, "old.pt", _use_new_zipfile_serialization=False)
    assert "PyTorch" in refusal("new.pt") and "PyTorch" in refusal("old.pt")


def test_paths_that_lead_to_no_model():
    Path("folder").mkdir()
    assert "empty folder" in refusal("folder")
    shutil.copy(EXAMPLES / "shapes.onnx", "folder")
    assert "'shapes.onnx'" in refusal("folder")
    Path("link").symlink_to("absent")
    assert "symbolic link" in refusal("link")
    os.mkfifo("pipe")
    assert "not a regular file" in refusal("pipe")


def test_parts_of_a_model_that_were_not_downloaded(moved):
    model = moved / "serving/10"
    (model / "variables/variables.data-00000-of-00001").write_bytes(POINTER)
    assert "'variables.data-00000-of-00001' is a Git LFS pointer" in refusal(model)
    (model / "variables/variables.index").write_bytes(POINTER)
    assert "'variables.index' is a Git LFS pointer" in refusal(model)
    assert "checkpoint" in refusal(moved / "serving/9/variables/variables.index")
    for file in (model / "saved_model.pb", moved / "frozen.pb"):
        file.write_bytes(file.read_bytes()[:-30])
        assert "truncated" in refusal(file)
    (model / "saved_model.pb").write_bytes(POINTER)
    assert "saved_model.pb is a Git LFS pointer" in refusal(model)


def test_the_hugging_face_cache():
    save_model([make_node("Mul", ["x", "w"], ["y"])], {"x": [500]}, ["y"], {"w": np.arange(500, dtype=np.float32)})
    onnx.save(onnx.load("model.onnx"), "model.onnx", save_as_external_data=True, location="model.onnx_data")
    Path("blobs").mkdir()
    Path("snapshots/main").mkdir(parents=True)
    for blob, name in enumerate(["model.onnx", "model.onnx_data"]):
        Path(name).rename(f"blobs/{blob}")
        Path("snapshots/main", name).symlink_to(f"../../blobs/{blob}")
    assert rg.load("snapshots/main/model.onnx")["w"].value.tolist() == list(range(500))
    Path("blobs/1").write_bytes(POINTER)
    assert "'model.onnx_data' is a Git LFS pointer" in refusal("snapshots/main/model.onnx")


@pytest.mark.parametrize("name", ["MODEL.ONNX", "mon modèle.pb", "download", "model.pbtxt"])
def test_a_name_does_not_decide_the_format(moved, name):
    save_model([make_node("Mul", ["x", "w"], ["y"])], {"x": [2]}, ["y"], {"w": np.float32([2, 3])})
    for source in ("model.onnx", moved / "frozen.pb", moved / "frozen.pbtxt"):
        assert answer(shutil.copy(source, moved / name)) == [2, 30]


def test_a_text_graph_from_windows(moved):
    Path("graph.pbtxt").write_text((moved / "frozen.pbtxt").read_text(), "utf-8-sig", newline="\r\n")
    assert answer("graph.pbtxt") == [2, 30]


@pytest.mark.parametrize("path", ["serving/10", "serving/10/", "serving/10/saved_model.pb", "serving"])
def test_ways_to_name_a_saved_model(moved, path):
    (moved / "serving/11").mkdir()
    np.save("x.npy", [1, 10])
    assert arrays_from("run", f"{moved}/{path}", "-i", "x.npy")["y"].tolist() == [2, 30]


@pytest.mark.parametrize("ending", ["", ".index", ".data-00000-of-00001", None])
def test_ways_to_name_a_checkpoint(moved, ending):
    (moved / "run/another.index").touch()
    path = moved / ("run" if ending is None else f"run/modèle v1.ckpt{ending}")
    assert answer(path) == [2, 30]
    (moved / "run/modèle v1.ckpt.meta").rename("graph.meta")
    assert answer("graph.meta", checkpoint=path) == [2, 30]


def test_a_folder_with_only_the_files_of_a_checkpoint(moved):
    (moved / "run/checkpoint").unlink()
    assert answer(moved / "run") == [2, 30]
