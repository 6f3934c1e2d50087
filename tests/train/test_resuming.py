"""Runs in a row, checkpoints of other jobs, and writes that fail."""

import resource
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from PIL import Image

import regraft as rg
from support.command import BUILD, complaint, execute, save_model, succeed

JOB = ["train", "model.onnx", "--data", "data.npz", "--loss", "mse", "--no-progress", "-o", "out.onnx"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_job(last="Dropout", weight=1.0, label=0.0):
    nodes = [make_node("Mul", ["x", "w"], ["h"]), make_node(last, ["h"], ["y"])]
    save_model(nodes, {"x": ["n", 40]}, ["y"], {"w": weight * np.linspace(1, 2, 40, dtype=np.float32)})
    data = {"x": np.linspace(1, 2, 480).reshape(12, 40), "y": np.zeros((12, 40))}
    data["y"][7, 3] = label
    np.savez("data.npz", **data)


def load_job(rate=0.01):
    graph = rg.load("model.onnx")
    loss = rg.losses.mean_squared_error(graph.input("label", (None, 40)), graph["y"])
    with np.load("data.npz") as data:
        return rg.optim.SGD(rate).minimize(loss, training=True), loss, {"x": data["x"], "label": data["y"]}


def losses(job, **options):
    return [report.training["loss"] for report in rg.train.fit(*job, **{"batch_size": 3} | options).steps]


@pytest.mark.parametrize(("last", "shuffle"), [("Identity", True), ("Dropout", False)])
def test_calls_in_a_row_differ_and_a_fresh_graph_repeats_them(last, shuffle):
    write_job(last)
    job, again = load_job(0), load_job(0)
    first, second = losses(job, shuffle=shuffle), losses(job, shuffle=shuffle)
    third = losses((rg.optim.Adam(0).minimize(job[1], training=True), *job[1:]), shuffle=shuffle)
    assert first != second != third != first
    assert [losses(again, shuffle=shuffle) for _ in range(2)] == [first, second]


def test_calls_in_a_row_hold_the_same_examples_out():
    write_job()
    job = load_job(0)
    first, second = (rg.train.fit(*job, validation=0.25).steps[-1].validation for _ in range(2))
    assert first == second


def test_a_later_call_resumes_exactly():
    write_job()
    unbroken, broken = load_job(), load_job()
    losses(unbroken), losses(broken)
    expected = losses(unbroken, epochs=2)
    losses(broken, steps=3, checkpoint="c")
    assert losses(load_job(), epochs=2, checkpoint="c", resume=True) == expected[3:]


@pytest.mark.parametrize(
    ("change", "words"),
    [({"last": "Tanh"}, "another model"), ({"weight": 2.0}, "another model"), ({"label": 1.0}, "other data")],
)
def test_a_checkpoint_of_another_model_or_other_data_is_refused(change, words):
    write_job()
    succeed(*JOB, "--steps", "1")
    succeed(*JOB, "--steps", "2", "--resume", "--lr", "0.5", "--batch-size", "2")
    losses(load_job(), checkpoint="c")
    before = Path("out.onnx.checkpoint").read_bytes()
    write_job(**change)
    assert words in complaint(*JOB, "--steps", "3", "--resume")
    assert Path("out.onnx.checkpoint").read_bytes() == before
    with pytest.raises(rg.Error, match=words):
        losses(load_job(), checkpoint="c", resume=True)


def test_weights_that_a_program_draws_are_no_part_of_its_model(rng):
    def fit(fingerprint, steps):
        graph = rg.Graph()
        loss = (graph.input("x", (None,)) * graph.variable("w", rng.normal())).mean()
        data = rg.train.Dataset(["x"], 4, lambda rows: [rows], fingerprint=fingerprint)
        return rg.train.fit(rg.optim.SGD(1).minimize(loss), loss, data, steps=steps, checkpoint="c", resume=True).steps

    fit("spring", 1)
    assert [report.step for report in fit("spring", 2)] == [2]
    with pytest.raises(rg.Error, match="other data"):
        fit("autumn", 3)


def test_a_checkpoint_without_the_master_copy_of_a_weight_loads():
    old, graph = rg.Graph(), rg.Graph()
    old.variable("w", np.float16([3]))
    old.variable("sgd/count", np.int64(5), trainable=False)
    rg.train.save_checkpoint(old, "c")
    w = graph.variable("w", np.float16([0]))
    step = rg.optim.SGD(0.25).minimize((w * w).sum())
    assert "sgd/w/master" in graph
    rg.train.load_checkpoint(graph, "c")
    graph.run(step)
    assert (w.value.tolist(), graph["sgd/count"].value) == ([1.5], 6)


def test_other_pictures_are_other_data(rng):
    nodes = [make_node("Flatten", ["x"], ["flat"]), make_node("MatMul", ["flat", "w"], ["y"])]
    save_model(nodes, {"x": ["n", 3, 2, 2]}, ["y"], {"w": rng.normal(size=(12, 2)).astype(np.float32)})
    for name in "ab":
        Path("pets", name).mkdir(parents=True)
        Image.new("RGB", (2, 2), "red").save(f"pets/{name}/0.png")
    job = ["train", "model.onnx", "--loss", "cross-entropy", "--no-progress", "-o", "out.onnx", "--resume", "--data"]
    succeed(*job, "pets")
    shutil.move("pets", "moved")
    succeed(*job, "moved", "--epochs", "2")
    Image.new("RGB", (2, 2), "blue").save("moved/b/0.png")
    assert "other data" in complaint(*job, "moved", "--epochs", "3")


def test_an_example_that_cannot_be_read_leaves_a_checkpoint():
    write_job()
    step, loss, data = load_job()

    def load(rows):
        if 9 in rows:
            raise OSError("unreadable")
        return [data["x"][rows], data["label"][rows]]

    with pytest.raises(OSError, match="unreadable"):
        losses((step, loss, rg.train.Dataset(["x", "label"], 12, load)), shuffle=False, checkpoint="c")
    assert losses(load_job(), shuffle=False, checkpoint="c", resume=True) == losses(load_job(), shuffle=False)[3:]


def weight_in(path):
    return onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0]).tolist()


def trained_undisturbed(*options):
    succeed(*JOB[:-1], "undisturbed.onnx", *options)
    return weight_in("undisturbed.onnx")


def files_of_at_most(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_log_that_fills_the_disk_does_not_lose_the_run():
    write_job()
    result = succeed(*JOB, "--steps", "200", "--logdir", "logs", preexec_fn=files_of_at_most(4000))
    assert result.stderr.count("the log ends here") == 1
    assert weight_in("out.onnx") == trained_undisturbed("--steps", "200")


def test_nor_does_a_checkpoint_that_does_not_fit():
    write_job()
    result = succeed(*JOB, "--steps", "3", "--checkpoint-every", "2", preexec_fn=files_of_at_most(600))
    assert "step 2 has no checkpoint" in result.stderr and "the last step has no checkpoint" in result.stderr
    assert weight_in("out.onnx") == trained_undisturbed("--steps", "3")


def test_in_the_library_that_is_an_error_after_the_last_step():
    write_job()
    job, undisturbed = load_job(), load_job()
    Path("gone").mkdir()
    with pytest.raises(rg.Error, match="gone/c"):
        losses(job, checkpoint="gone/c", on_step=lambda report: shutil.rmtree("gone", ignore_errors=True))
    losses(undisturbed)
    assert job[0].graph["w"].value.tolist() == undisturbed[0].graph["w"].value.tolist()


def test_nor_does_a_progress_line_that_nobody_reads():
    write_job()
    job = [option for option in JOB if option != "--no-progress"]
    with subprocess.Popen([BUILD / "bin/regraft", *job, "--steps", "300"], stderr=subprocess.PIPE) as process:
        process.stderr.close()
    assert process.returncode == 0
    assert weight_in("out.onnx") == trained_undisturbed("--steps", "300")


def test_a_result_that_cannot_be_saved_stays_in_the_checkpoint():
    write_job()
    Path("results").mkdir()
    Path("data.npz").rename("real.npz")
    subprocess.run(["mkfifo", "data.npz"], check=True)
    job = [*JOB[:-1], "results/out.onnx", "--checkpoint-file", "c"]
    # The data is read after the trial save, so the folder goes between that and the real one.
    with subprocess.Popen(["sh", "-c", "(rmdir results; cat real.npz) > data.npz"]):
        result = execute(*job)
    assert result.returncode == 1 and "add --resume" in result.stderr
    Path("real.npz").replace("data.npz")
    Path("results").mkdir()
    succeed(*job, "--resume")
    assert weight_in("results/out.onnx") == trained_undisturbed()
