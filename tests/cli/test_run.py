"""`regraft run`: naming inputs and outputs, and writing results."""

import os
import resource
import signal
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from support.command import arrays_from, complaint, echo_model, save_model, succeed

RUN = ("run", "model.onnx", "--inputs", "in.npz")


def test_outputs_match_onnxruntime(dense):
    y, best = onnxruntime.InferenceSession("model.onnx").run(None, dict(np.load("in.npz")))
    got = arrays_from(*RUN, "--threads", "2")
    assert list(got) == ["y", "best"]
    np.testing.assert_allclose(got["y"], y, atol=1e-6, strict=True)
    np.testing.assert_array_equal(got["best"], best, strict=True)


def test_inner_tensors_are_fetched_and_fed(dense):
    got = arrays_from(*RUN, "--fetch", "product", "--fetch", "w", "--fetch", "product")
    assert list(got) == ["product", "w"]
    np.testing.assert_allclose(got["product"], dense["x"] @ dense["w"], atol=1e-6)
    np.save("ones.npy", np.ones((1, 4)))
    got = arrays_from("run", "-i", "hidden=ones.npy", "-i", "gain=in.npz", "model.onnx")
    np.testing.assert_array_equal(got["y"], [dense["gain"]])


def test_a_file_overrides_the_archive(dense):
    np.save("zeros.npy", np.zeros(4))
    np.testing.assert_array_equal(arrays_from(*RUN, "-i", "gain=zeros.npy")["y"], np.zeros((2, 4)))


def test_odd_names_and_paths():
    first, second, output = "a", "a=b:0/é", '/out put["0"]'
    model = save_model([make_node("Sub", [first, second], [output])], {first: [], second: []}, [output])
    Path("lr=0.1").mkdir()
    np.save("lr=0.1/x.npy", 5.0)
    np.save("y.npy", 3.0)
    np.savez("in.npz", **{first: 1.0, second: 7.0})
    assert arrays_from("run", model, "-i", "a=lr=0.1/x.npy", "-i", f"{second}=y.npy") == {output: 2}
    assert arrays_from(*RUN) == {output: -6}
    assert arrays_from("run", echo_model([]), "-i", "lr=0.1/x.npy") == {"y": 5}


def test_one_input_needs_no_name():
    np.savez("in.npz", [1.0, 2.0])
    echo_model([2])
    assert arrays_from(*RUN)["y"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("array", "summary"),
    [
        (np.float32([0.5, -2]), "float32[2]  0.5 -2"),
        (np.uint64([2**64 - 1]), "uint64[1]  18446744073709551615"),
        (np.array(True), "bool[]  true"),
        (np.zeros((0, 2)), "float64[0, 2]  empty"),
        (
            np.float32([[np.nan, *range(5)], [5, 10, 6, 7, 8, 9]]),
            "float32[2, 6]  min 0, mean 5, max 10 at [1, 1], 1 NaN",
        ),
    ],
)
def test_summary(array, summary):
    np.save("x.npy", array)
    assert succeed("run", echo_model(array.shape, array.dtype), "-i", "x.npy").stdout == f"y  {summary}\n"


def test_bfloat16_is_written_as_float32():
    model = save_model([make_node("Cast", ["x"], ["y"], to=TensorProto.BFLOAT16)], {"x": [1]}, ["y"])
    np.save("x.npy", [1 + 2**-7 + 2**-10])
    succeed("run", model, "-i", "x.npy", "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), np.float32([1 + 2**-7]), strict=True)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("-i x=in.npz", 1, ["'gain'"]),
        ("--inputs misnamed.npz", 1, ["misnamed.npz", "'gian'", "'gain'"]),
        ("-i gian=wide.npy", 1, ["'gian'", "'gain'"]),
        ("-i gain=misnamed.npz", 1, ["misnamed.npz", "'gain'", "'gian'"]),
        ("--inputs in.npz -i x=wide.npy", 1, ["'x'", "[batch, 3]", "[2, 5]"]),
        ("--inputs in.npz --fetch hiden", 1, ["'hiden'", "'hidden'"]),
        ("-i x=absent.npy", 1, ["absent.npy", "No such file"]),
        ("-i x=.", 1, ["directory"]),
        ("-i x=model.onnx", 1, ["model.onnx", ".npy"]),
        ("--inputs wide.npy", 1, ["wide.npy", ".npz", "-i"]),
        ("-i wide.npy", 2, ["NAME=FILE", "'x', 'gain'"]),
        ("-i x=wide.npy -i x=wide.npy", 2, ["'x'", "twice"]),
        ("--inputs in.npz --mean 0.5", 2, ["--mean"]),
        ("--inputs in.npz -o both.npy", 2, ["both.npy", ".npz"]),
        ("--inputs in.npz -o ./in.npz", 2, ["in.npz", "one of the inputs"]),
        ("--inputs in.npz -o absent/out.npz", 1, ["absent/out.npz", "No such file"]),
    ],
)
def test_errors_name_the_thing_and_what_was_expected(dense, arguments, status, words):
    np.save("wide.npy", np.zeros((2, 5)))
    np.savez("misnamed.npz", x=dense["x"], gian=dense["gain"])
    line = complaint("run", "model.onnx", *arguments.split(), status=status)
    assert [word for word in words if word not in line] == [], line


def test_floats_never_feed_integers():
    np.save("x.npy", [1.5])
    line = complaint("run", echo_model([1], np.int32), "-i", "x.npy")
    assert "'x'" in line and "int32" in line and "float64" in line


def test_results_are_the_same_bytes_in_any_time_zone(dense):
    succeed(*RUN, "-o", "a.npz", env=os.environ | {"TZ": "WEST+11"})
    succeed(*RUN, "-o", "b.npz", env=os.environ | {"TZ": "EAST-11"})
    assert Path("a.npz").read_bytes() == Path("b.npz").read_bytes()
    assert np.load("a.npz").zip.infolist()[0].date_time == (1980, 1, 1, 0, 0, 0)


def test_a_failed_write_leaves_the_old_file(dense):
    def allow_only_small_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    Path("out.npz").write_text("old")
    assert "cannot write out.npz" in complaint(*RUN, "-o", "out.npz", preexec_fn=allow_only_small_files)
    assert Path("out.npz").read_text() == "old"
    assert sorted(os.listdir()) == ["in.npz", "model.onnx", "out.npz"]
