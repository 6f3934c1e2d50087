"""After a kill or a full disk, a path gives the whole old model or the whole new one, and never a mixture."""

import itertools
import os
import resource
import shutil
import signal
import subprocess

import numpy as np
import pytest
import tensorflow as tf
from onnx.helper import make_node

import regraft as rg
from support.command import execute, save_model, succeed
from support.tf_models import run_in_tensorflow

PATHS = ["model.pb", "model.pbtxt", "model.meta", "saved"]

# Kills the process at its n-th change to a name.
SHIM = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>

static void count(void) {
  static int calls;
  if (++calls == atoi(getenv("KILL_AT"))) raise(SIGKILL);
}
#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
int rename(const char* from, const char* to) { return count(), NEXT(rename)(from, to); }
int renameat2(int a, const char* from, int b, const char* to, unsigned how) {
  return count(), NEXT(renameat2)(a, from, b, to, how);
}
"""


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    path = tmp_path_factory.mktemp("shim") / "shim.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path, "-ldl"], input=SHIM, text=True, check=True)
    return str(path)


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    """The graphs and the weights differ, but not their names and shapes, so a mixture would load and give 9 or 10."""
    monkeypatch.chdir(tmp_path)
    for name, op, value in [("old", "Add", 3), ("new", "Mul", 5)]:
        nodes = [make_node("MatMul", ["x", "w"], ["h"]), make_node(op, ["h", "h"], ["y"])]
        save_model(nodes, {"x": [1, 1]}, ["y"], {"w": np.full((1, 20_000), value, "f")}, f"{name}.onnx")
    (tmp_path / "out").mkdir()


def convert(source, path):
    return ["convert", f"{source}.onnx", path, "--no-verify"]


def model_at(path):
    """Which of the two it is, to TensorFlow and to regraft alike."""
    (y,) = run_in_tensorflow(path, ["y"], x=[[1]])
    np.testing.assert_array_equal(rg.load(path).run("y", {"x": [[1]]}), y)
    return {6: "old", 25: "new"}[y.max()]


@pytest.mark.parametrize("name", PATHS)
def test_a_full_disk_and_a_kill_while_writing(name, tmp_path):
    def limit(on_signal):
        signal.signal(signal.SIGXFSZ, on_signal)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    path = tmp_path / "out" / name
    succeed(*convert("old", path))
    before = sorted(os.listdir("out"))
    full = execute(*convert("new", path), preexec_fn=lambda: limit(signal.SIG_IGN))
    assert full.returncode == 1 and f"cannot write {path.with_suffix('')}" in full.stderr
    assert sorted(os.listdir("out")) == before
    assert execute(*convert("new", path), preexec_fn=lambda: limit(signal.SIG_DFL)).returncode != 0
    assert model_at(path) == "old"


@pytest.mark.parametrize("name", PATHS)
def test_a_kill_at_every_rename(name, shim, tmp_path):
    path, seen = tmp_path / "out" / name, []
    main = path / "saved_model.pb" if name == "saved" else path
    succeed(*convert("old", path))
    for moment in itertools.count(1):
        settings = {"LD_PRELOAD": shim, "KILL_AT": str(moment)}
        status = execute(*convert("new", path), env=os.environ | settings).returncode
        was_there = main.exists()
        # The next load finishes the job, and so does the next save beside it.
        if not was_there and moment % 2:
            rg.load(path)
        elif not was_there:
            rg.load("old.onnx").save(main.with_name("beside.onnx"))
        seen.append(model_at(path) if was_there else "finished as " + model_at(path))
        if status != -signal.SIGKILL:
            break
        succeed(*convert("old", path))
        assert not list(tmp_path.rglob("*.part"))
    assert status == 0
    is_one_file = name.startswith("model.pb")
    assert [state for state, _ in itertools.groupby(seen)] == (
        ["old", "new"] if is_one_file else ["old", "finished as new", "new"]
    )


def test_what_was_put_there_since_a_kill_stays(shim, tmp_path):
    path = tmp_path / "out/model.meta"
    succeed(*convert("old", path))
    shutil.copytree("out", "backup")
    execute(*convert("new", path), env=os.environ | {"LD_PRELOAD": shim, "KILL_AT": "7"})
    assert not path.exists()
    shutil.copytree("backup", "out", dirs_exist_ok=True)
    rg.load("old.onnx").save("out/beside.onnx")
    assert model_at(path) == "old"


def test_a_meta_graph_keeps_the_permissions_of_its_files_and_leaves_nothing_else(tmp_path):
    path = tmp_path / "out/model.meta"
    succeed(*convert("old", path))
    path.with_suffix(".index").chmod(0o600)
    succeed(*convert("new", path))
    assert sorted(os.listdir("out")) == ["model.data-00000-of-00001", "model.index", "model.meta"]
    assert path.with_suffix(".index").stat().st_mode & 0o777 == 0o600
    assert tf.train.load_variable("out/model", "w").max() == 5
