"""`regraft train`, alone and under mpirun."""

import contextlib
import os
import pty
import re
import shutil
import signal
import subprocess
import termios
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.helper import make_node
from PIL import Image
from torch.nn import functional as F

from support import assert_close
from support.command import BUILD, MPIRUN, complaint, needs_mpi, save_model, succeed

SGD = ["--optimizer", "sgd", "--lr", "0.1"]
MSE = ["train", "model.onnx", "--loss", "mse", *SGD]
CLASSIFY = ["train", "model.onnx", "--loss", "cross-entropy", *SGD]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def linear(rng, outputs=1, last="Identity", examples=9):
    """Writes model.onnx, with y = last(x @ w), and data.npz."""
    w, x = rng.normal(size=(3, outputs)).astype(np.float32), rng.normal(size=(examples, 3)).round(2)
    save_model(
        [make_node("MatMul", ["x", "w"], ["h"]), make_node(last, ["h"], ["y"])], {"x": ["n", 3]}, ["y"], {"w": w}
    )
    y = rng.normal(size=(examples, outputs)).round(2)
    np.savez("data.npz", x=x, y=y)
    return w, x, y


def weights(path="out.onnx"):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def by_pytorch(w, x, labels, loss, steps=3):
    w, labels = torch.tensor(w, requires_grad=True), torch.tensor(labels)
    optimizer = torch.optim.SGD([w], 0.1)
    for _ in range(steps):
        loss(torch.tensor(x).float() @ w, labels.float() if labels.is_floating_point() else labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return w.detach().numpy()


def test_every_form_of_the_data_trains_as_pytorch_does(rng):
    w, x, y = linear(rng)
    np.savez("other.npz", features=x, label=y[:, 0])
    np.save("x.npy", x)
    np.save("y.npy", y)
    np.savetxt("plain.csv", np.hstack([x, y]), delimiter=",")
    rows = [f"{i};{b[0]};{';'.join(map(str, a))}".replace(".", ",") for i, (a, b) in enumerate(zip(x, y))]
    Path("sheet.csv").write_bytes("\r\n".join(["\ufeffPrices;;;;", ";;;;", "id;price;a;b;c", *rows, ""]).encode())
    for data in [
        ["data.npz"],
        ["other.npz"],
        ["x.npy", "--labels", "y.npy"],
        ["x=x.npy", "--labels", "y.npy"],
        ["plain.csv"],
        ["sheet.csv", "--labels", "Price", "--drop", "1"],
    ]:
        result = succeed(*MSE, "--steps", "3", "-o", "out.onnx", "--data", *data)
        assert_close(weights()["w"], by_pytorch(w, x, y, F.mse_loss))
    assert result.stdout.startswith("step 3: loss ")
    assert "3/3  loss " in result.stderr
    assert " left  lr 0.1" in result.stderr
    assert [entry.name for entry in onnxruntime.InferenceSession("out.onnx").get_inputs()] == ["x"]


def test_what_is_not_used_need_not_be_numbers(rng):
    w, x, y = linear(rng)
    np.savez("named.npz", x=x, y=y, features=np.array(["a", "b", "c"]))
    rows = [f"2024-05-0{i + 1},{','.join(map(str, x[i]))},{y[i, 0]}," + '"3,5 kg, wet"' * (i % 2) for i in range(9)]
    Path("log.csv").write_text("\n".join(["day,a,b,c,y,remark", *rows]))
    job = [*MSE, "--steps", "3", "-o", "out.onnx", "--data"]
    for data in [["named.npz"], ["log.csv", "--drop", "day,remark"]]:
        succeed(*job, *data)
        assert_close(weights()["w"], by_pytorch(w, x, y, F.mse_loss))
    assert "line 2, column 1" in complaint(*job, "log.csv", "--drop", "c,remark")
    assert "array 'features'" in complaint(*job, "named.npz", "--labels", "features")


def test_columns_are_not_mixed_up(rng):
    w, x, y = linear(rng)
    np.savetxt("abc.csv", np.hstack([x, y]), delimiter=",", header="a,b,c,y", comments="")
    np.savetxt("cba.csv", np.hstack([x[:, ::-1], y]), delimiter=",", header="c,b,a,y", comments="")
    job = [*MSE, "--steps", "3", "-o", "out.onnx", "--data", "cba.csv", "--validation-data", "abc.csv"]
    assert "in the order 'c', 'b', 'a'" in complaint(*job)
    nodes = [make_node("Concat", ["a", "b", "c"], ["x"], axis=1), make_node("MatMul", ["x", "w"], ["y"])]
    save_model(nodes, {name: ["n", 1] for name in "abc"}, ["y"], {"w": w})
    succeed(*job)
    assert_close(weights()["w"], by_pytorch(w, x, y, F.mse_loss))


@pytest.mark.parametrize("last", ["Identity", "Softmax"])
def test_classes_may_be_words_and_a_softmax_is_not_applied_twice(last, rng):
    w, x, _ = linear(rng, 3, last)
    labels = np.arange(9) % 3
    rows = [",".join([["ant", "bee", '"cow; or ox"'][label], *map(str, row)]) for label, row in zip(labels, x)]
    Path("data.csv").write_text("\n".join(["class,a,b,c", *rows]))
    assert "accuracy" in succeed(*CLASSIFY, "--data", "data.csv", "--epochs", "3", "-o", "out.onnx").stdout
    assert_close(weights()["w"], by_pytorch(w, x, labels, F.cross_entropy))
    assert "words such as 'ant'" in complaint(*MSE, "--data", "data.csv", "-o", "out.onnx")


def test_folders_of_images(rng):
    w = rng.normal(size=(12, 2)).astype(np.float32)
    nodes = [make_node("Flatten", ["x"], ["flat"]), make_node("MatMul", ["flat", "w"], ["y"])]
    save_model(nodes, {"x": ["n", 3, 2, 2]}, ["y"], {"w": w})
    pixels, labels = rng.integers(256, size=(5, 2, 2, 3), dtype=np.uint8), np.array([1, 0, 0, 1, 1])
    for i, label in enumerate(labels):
        folder = Path("pets", ["cats", "dogs"][label])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[i]).save(folder / f"{i}.png")
    (folder / "Thumbs.db").touch()
    Path("pets/__MACOSX/cats").mkdir(parents=True)
    succeed(*CLASSIFY, "--data", "pets", "--mean", "0.5", "--steps", "3", "-o", "out.onnx")
    x = pixels.transpose(0, 3, 1, 2).reshape(5, 12) / 255 - 0.5
    assert_close(weights()["w"], by_pytorch(w, x, labels, F.cross_entropy))


def test_the_parameters_are_counted_before_the_first_step(rng):
    shapes = {"table": (5, 3), "fixed": (3, 3), "scale": (3,), "bias": (3,), "mean": (3,), "var": (3,), "unused": (7,)}
    nodes = [
        make_node("Gather", ["table", "x"], ["embedded"]),
        make_node("MatMul", ["embedded", "fixed"], ["h"]),
        make_node("BatchNormalization", ["h", "scale", "bias", "mean", "var"], ["normal"]),
        make_node("Transpose", ["table"], ["head"]),
        make_node("MatMul", ["normal", "head"], ["y"]),
    ]
    stored = {name: rng.uniform(1, 2, shape).astype(np.float32) for name, shape in shapes.items()}
    save_model(nodes, {"x": (["n"], np.int64)}, ["y"], stored)
    np.savez("data.npz", x=[0, 1, 4], y=[1, 2, 3])
    printed = succeed(*CLASSIFY, "--data", "data.npz", "--freeze", "fixed", "-o", "out.onnx").stderr
    assert printed.startswith("regraft: note: parameters: 21 trained, 9 frozen, 15 tied\n")


def test_tensorflow_reads_the_scalars(rng):
    import tensorflow as tf

    w, x, y = linear(rng)
    succeed(
        *MSE,
        "--data",
        "data.npz",
        "--validation-data",
        "data.npz",
        "--steps",
        "2",
        "--logdir",
        "logs",
        "-o",
        "out.onnx",
    )
    events = [event for path in Path("logs").iterdir() for event in tf.compat.v1.train.summary_iterator(str(path))]
    assert sum(bool(event.graph_def) for event in events) == 1
    scalars = {(value.tag, event.step): value.simple_value for event in events for value in event.summary.value}
    losses = [((x @ by_pytorch(w, x, y, F.mse_loss, steps) - y) ** 2).mean() for steps in range(3)]
    expected = {("loss", 1): losses[0], ("loss", 2): losses[1], ("learning_rate", 1): 0.1, ("learning_rate", 2): 0.1}
    assert scalars == pytest.approx(
        expected | {("validation/loss", 1): losses[1], ("validation/loss", 2): losses[2]}, 1e-5
    )


@pytest.mark.parametrize(
    ("blow", "launcher"),
    [(signal.SIGINT, []), (signal.SIGKILL, []), pytest.param(signal.SIGKILL, MPIRUN, marks=needs_mpi, id="mpirun")],
)
def test_resuming_ends_with_the_weights_of_an_unbroken_run(blow, launcher, rng):
    linear(rng, 2, "Dropout", examples=50)
    job = [*launcher, BUILD / "bin/regraft", "train", "model.onnx", "--data", "data.npz", "--loss", "huber"]
    job += ["--batch-size", "4", "--validation", "0.1"]
    endless = [*job, "--steps", "2000000000", "--checkpoint-every", "7", "-o", "out.onnx"]
    with subprocess.Popen(endless, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not Path("out.onnx.checkpoint").exists():
            time.sleep(0.001)
        children = [path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/children")]
        os.kill(int("".join(children).split()[-1]) if launcher else process.pid, blow)
        assert ("add --resume" in process.communicate()[1]) == (blow == signal.SIGINT)
    assert not Path("out.onnx").exists()
    reached = int(Path("out.onnx.checkpoint").read_bytes().split(b'"step":"')[1].split(b'"')[0])
    job += ["--steps", str(reached + 30)]
    resumed = subprocess.run([*job, "--resume", "-o", "out.onnx"], capture_output=True, text=True, timeout=120)
    assert f"] {reached + 1}/" in resumed.stderr
    subprocess.run([*job, "-o", "unbroken.onnx"], check=True, timeout=120)
    np.testing.assert_array_equal(weights()["w"], weights("unbroken.onnx")["w"])


@pytest.mark.parametrize("columns", [100, 30])
def test_on_a_terminal_the_bar_is_drawn_over_itself(columns, rng):
    linear(rng)
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, columns))
    succeed(*MSE, "--data", "data.npz", "--steps", "50", "-o", "out.onnx", stderr=terminal)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as file:
        while part := file.read(4096):
            shown += part
    note, _, shown = shown.partition(b"\n")
    assert b"parameters" in note and shown.count(b"\n") == 1
    first, *_, last = re.fullmatch("\r(.*)\x1b\\[K\r\n", shown.decode())[1].split("\x1b[K\r")
    assert first.startswith("[          ] 1/50  loss ") and last.startswith("[==========] 50/50  loss ")
    assert len(last) == 29 if columns == 30 else re.search(r" steps/s  0:00 left  lr 0.1$", last)


def test_a_budget_changes_nothing_but_the_memory(rng):
    w, (x, y) = rng.normal(size=(3, 3)).astype(np.float32), rng.normal(size=(2, 512, 3))
    nodes = [make_node("MatMul", ["x", "w"], ["h0"])]
    for i in range(12):
        nodes += [make_node("Tanh", [f"h{i}"], [f"t{i}"]), make_node("MatMul", [f"t{i}", "w"], [f"h{i + 1}"])]
    save_model(nodes, {"x": ["n", 3]}, ["h12"], {"w": w})
    np.savez("data.npz", x=x, y=y)
    job = [*MSE, "--data", "data.npz", "--batch-size", "512", "--steps", "3", "-o", "out.onnx", "--memory-budget"]
    smallest = re.search(r"smallest that can be met is (\d+)", complaint(*job, "1KiB"))[1]
    succeed(*job, smallest)
    tight = weights()["w"]
    succeed(*job[:-1])
    np.testing.assert_array_equal(tight, weights()["w"])
    assert (tight != w).all()


def test_mistakes_are_refused_before_any_training(rng):
    linear(rng)
    job = [*MSE, "--no-progress", "--data", "data.npz"]
    before = Path("model.onnx").read_bytes()
    np.savez("short.npz", x=np.ones((4, 3)), y=np.ones(3))
    np.savez("vague.npz", a=np.ones((4, 3)), b=np.ones(4))
    assert "is one of the inputs" in complaint(*job, "-o", "model.onnx", status=2)
    assert "nothing was trained" in complaint(*job, "-o", "out.xyz")
    assert "not a regraft checkpoint" in complaint(*job, "-o", "out.onnx", "--checkpoint-file", "model.onnx")
    assert "no weight matches" in complaint(*job, "-o", "out.onnx", "--weights", "v*")
    assert "4 examples for 'x', but 3" in complaint(*MSE, "--data", "short.npz", "-o", "out.onnx")
    assert "name them after the inputs" in complaint(*MSE, "--data", "vague.npz", "-o", "out.onnx")
    assert "choose a loss" in complaint("train", "model.onnx", "--data", "data.npz", "-o", "out.onnx", status=2)
    Path("results/earlier").mkdir(parents=True)
    assert "not a SavedModel" in complaint(*job, "-o", "results/")
    for unheeded in [["--label-smoothing", "0.1"], ["--ignore-index", "0"], ["--class-axis", "1"], ["--drop", "1"]]:
        assert unheeded[0] in complaint(*job, "-o", "out.onnx", *unheeded, status=2)
    own_loss = ["train", "model.onnx", "--data", "data.npz", "--loss", "y", "-o", "out.onnx"]
    assert "do not apply" in complaint(*own_loss, "--labels", "y", status=2)
    assert sorted(os.listdir()) == ["data.npz", "model.onnx", "results", "short.npz", "vague.npz"]
    assert Path("model.onnx").read_bytes() == before


@needs_mpi
def test_two_processes_match_one_at_twice_the_batch(rng):
    # Each epoch ends with a batch of one, which leaves a process without examples.
    linear(rng, 2, "Tanh", examples=20)
    job = ["train", "model.onnx", "--data", "data.npz", "--loss", "mse", "--lr", "0.05", "--clip-norm", "0.5"]
    job += ["--validation", "0.15", "--epochs", "3"]
    alone = succeed(*job, "--batch-size", "8", "-o", "one.onnx")
    command = [*MPIRUN, BUILD / "bin/regraft", *job, "--batch-size", "4", "-o", "two.onnx"]
    together = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert together.returncode == 0, together.stderr
    assert_close(weights("two.onnx")["w"], weights("one.onnx")["w"])
    assert float(together.stdout.split()[-1]) == pytest.approx(float(alone.stdout.split()[-1]), 1e-4)


@needs_mpi
def test_gradients_that_fill_several_buckets(rng):
    w = rng.normal(size=(2100, 2100)).astype(np.float32)
    save_model([make_node("MatMul", ["x", "w"], ["y"])], {"x": ["n", 2100]}, ["y"], {"w": w})
    x, y = rng.normal(size=(2, 2, 2100)).astype(np.float32)
    np.savez("data.npz", x=x, y=y)
    subprocess.run(
        [*MPIRUN, BUILD / "bin/regraft", *MSE, "--data", "data.npz", "-o", "out.onnx"], check=True, timeout=120
    )
    assert_close(weights()["w"], by_pytorch(w, x, y, F.mse_loss, steps=1))


def test_a_build_without_mpi_says_so_under_mpirun(rng):
    linear(rng)
    shutil.copytree(BUILD / "lib", "lib", symlinks=True, ignore=shutil.ignore_patterns("*mpi*"))
    job, without = (
        [*MSE, "--data", "data.npz", "-o", "out.onnx"],
        os.environ | {"LD_LIBRARY_PATH": os.path.abspath("lib")},
    )
    succeed(*job, env=without)
    assert "built without MPI" in complaint(*job, env=without | {"OMPI_COMM_WORLD_SIZE": "2"})
