"""Saving replaces a model, and nothing else."""

import fcntl
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import regraft as rg
from support.tf_models import building, new_session, v1

X = np.float32([[1, 2]])


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def scaling(factor):
    graph = rg.Graph()
    graph.outputs["y"] = graph.input("x", (1, 2)) * graph.variable("w", np.float32([factor, factor]))
    return graph


def test_the_other_files_of_a_folder_stay(tmp_path, monkeypatch):
    model = tf_keras.Sequential([tf_keras.Input((2,), name="x"), tf_keras.layers.Dense(1, name="y")])
    model.save("saved")
    others = {"README.md": b"text", ".git/refs/main": b"0", "variables/notes": b"mine", "assets/words": b"a b"}
    for name, content in others.items():
        Path("saved", name).parent.mkdir(parents=True, exist_ok=True)
        Path("saved", name).write_bytes(content)
    before = contents("saved").keys()
    graph = rg.load("saved")
    graph.save("saved")
    assert contents("saved").keys() == before

    graph.assign("y/bias", [5])
    graph.save("copy")
    monkeypatch.chdir("saved")
    graph.save(".")
    for folder in (".", tmp_path / "copy"):
        np.testing.assert_allclose(tf_keras.models.load_model(folder)(X), model(X) + 5, 1e-6)

    # Keras's description of the old layers would be read as that of the new model.
    scaling(3).save(".")
    assert contents(".").items() >= others.items() and not os.path.exists("keras_metadata.pb")
    np.testing.assert_array_equal(tf.saved_model.load(".").signatures["serving_default"](x=X)["y"], X * 3)


def save_two_signatures():
    module = tf.Module()
    module.w = tf.Variable([2.0, 3], name="w")
    serve = tf.function(lambda x: {"y": x * module.w}, input_signature=[tf.TensorSpec([None, 2], name="x")])
    shift = tf.function(lambda z: {"moved": z + module.w}, input_signature=[tf.TensorSpec([2], name="z")])
    tf.saved_model.save(module, "saved", {"serving_default": serve, "shift": shift})


@pytest.mark.parametrize(("destination", "loaded"), [("saved", "serving_default"), ("new", "shift")])
@pytest.mark.parametrize("inlines", [False, True])
def test_an_edit_keeps_the_other_signatures(destination, loaded, inlines):
    save_two_signatures()
    graph = rg.load("saved", signature=loaded)
    if inlines:
        graph.inline_calls()
    graph.insert(*graph.outputs.values(), lambda y: -y)
    graph.assign("w", [4, 5])
    graph.save(destination)
    saved = tf.saved_model.load(destination)
    sign = 1 if loaded == "shift" else -1
    np.testing.assert_array_equal(saved.signatures["serving_default"](x=X)["y"], sign * X * [4, 5])
    np.testing.assert_array_equal(saved.signatures["shift"](z=X[0])["moved"], -sign * (X[0] + [4, 5]))
    assert len(saved.trainable_variables) == 1


def test_a_signature_that_cannot_be_kept_is_not_overwritten():
    save_two_signatures()
    before = contents("saved")
    graph = rg.load("saved")
    graph.prune()
    with pytest.raises(rg.FileError, match=r"would lose the signatures 'shift'.*another name"):
        graph.save("saved")
    assert contents("saved") == before
    graph.save("pruned")
    assert list(tf.saved_model.load("pruned").signatures) == ["serving_default"]


def test_an_edit_keeps_tables_and_their_assets():
    Path("words.txt").write_text("cat\ndog\n")
    module = tf.Module()
    words = tf.lookup.TextFileInitializer("words.txt", tf.string, -2, tf.int64, -1)
    module.table = tf.lookup.StaticHashTable(words, -1)
    serve = tf.function(lambda x: {"y": x + 1}, input_signature=[tf.TensorSpec([None, 2], name="x")])
    look_up = tf.function(lambda w: {"id": module.table.lookup(w)}, input_signature=[tf.TensorSpec([], tf.string, "w")])
    tf.saved_model.save(module, "saved", {"serving_default": serve, "look_up": look_up})
    os.remove("words.txt")
    graph = rg.load("saved")
    graph.insert("y", lambda y: y * 2)
    graph.save("new")
    signatures = tf.saved_model.load("new").signatures
    np.testing.assert_array_equal(signatures["serving_default"](x=tf.constant(X))["y"], (X + 1) * 2)
    assert signatures["look_up"](w=tf.constant("dog"))["id"] == 1


def test_graphs_with_other_tags_stay():
    with building() as session:
        x = v1.placeholder(tf.float32, [1, 2], "x")
        signatures = {"predict": v1.saved_model.predict_signature_def({"x": x}, {"y": x * v1.Variable(2.0, name="w")})}
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder("saved")
        builder.add_meta_graph_and_variables(session, ["train"])
        builder.add_meta_graph(["serve"], signatures)
        builder.save()
    graph = rg.load("saved")
    graph.assign("w", 7)
    graph.save("saved")
    with tf.Graph().as_default(), new_session() as session:
        v1.saved_model.loader.load(session, ["train"], "saved")
        assert session.run(v1.global_variables()) == [7]

    graph.insert("y", lambda y: -y)
    with pytest.raises(rg.FileError, match="graphs that have other tags"):
        graph.save("saved")
    graph.save("new")
    assert sorted(tf.saved_model.load("new").signatures) == ["predict", "serving_default"]


@pytest.mark.parametrize("name", ["model.onnx", "model.pb", "model.meta", "saved"])
def test_what_a_link_leads_to_stays(name):
    Path("blobs").mkdir()
    Path("snapshot").mkdir()
    scaling(2).save(f"snapshot/{name}")
    for number, file in enumerate(contents("snapshot")):
        Path("snapshot", file).rename(blob := Path(f"blobs/{number}").resolve()).chmod(0o400)
        Path("snapshot", file).symlink_to(blob)
    before = contents("blobs")
    scaling(3).save(f"snapshot/{name}")
    assert contents("blobs") == before
    assert {Path("snapshot", file).lstat().st_mode & 0o777 for file in contents("snapshot")} == {0o600}
    np.testing.assert_array_equal(rg.load(f"snapshot/{name}").run("y", {"x": X}), X * 3)


def test_a_save_clears_what_dead_ones_left_but_not_what_a_live_one_holds():
    Path(".regraft-1-0.part").write_text("half a file")
    for folder in (".regraft-2-0.part/new", ".regraft-3-0.part"):
        os.makedirs(folder)
    descriptor = os.open(".regraft-3-0.part", os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    scaling(2).save("model.onnx")
    os.close(descriptor)
    assert sorted(os.listdir()) == [".regraft-3-0.part", "model.onnx"]


def test_what_is_left_in_a_folder_harms_nothing():
    scaling(2).save("saved")
    Path("notes").mkdir()
    Path("notes/mine").write_text("mine")
    Path("saved/link").symlink_to("../notes")
    left = [
        "saved/.regraft-1-0.part/last/main",
        "saved/.regraft-1-0.part/new/link/mine",
        "saved/.regraft-2-0.part/old/w",
    ]
    for name in left:
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text("other")
    rg.load("saved").save("saved")
    assert Path("notes/mine").read_text() == "mine" and Path(left[2]).exists()


def test_the_file_in_a_saved_model_stands_for_its_folder():
    save_two_signatures()
    graph = rg.load("saved/saved_model.pb")
    graph.assign("w", [4, 5])
    graph.save("saved/saved_model.pb")
    np.testing.assert_array_equal(tf.saved_model.load("saved").signatures["shift"](z=X[0])["moved"], [5, 7])


def test_a_graph_def_keeps_outputs_that_other_nodes_read():
    graph = scaling(2)
    graph.outputs.update(same=graph["y"], more=graph["y"] + 1)
    graph.save("model.pb")
    assert sorted(rg.load("model.pb").outputs) == ["more", "same", "y"]


def test_a_graph_def_keeps_the_state_that_a_loop_leaves():
    model = tf.Module()
    model.h = tf.Variable([1.0, 2.0], trainable=False, name="h")

    @tf.function(input_signature=[tf.TensorSpec([2], name="x")])
    def call(x):
        _, h, y = tf.while_loop(lambda i, h, y: i < 3, lambda i, h, y: (i + 1, h + x, y + h), (0, model.h + 0, x))
        model.h.assign(h)
        return {"y": y * 2}

    tf.saved_model.save(model, "saved", signatures=call)
    rg.load("saved").save("model.pb")
    assert sorted(rg.load("model.pb").outputs) == ["next/h", "y"]
