"""Keras's containers: what older releases wrote, what is refused, and files that are damaged or hostile."""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest

import regraft as rg
from support.command import complaint
from support.keras_models import PACKAGES, SUFFIXES, Keras, assert_near, load, randomize, save

X = np.arange(8, dtype="f").reshape(2, 4)
KERNEL = "model_weights/first/first/kernel:0"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    k = Keras("tf_keras")
    x = k.Input((4,), name="x")
    model = randomize(k.Model(x, k.Dense(2, name="y")(k.Dense(3, name="first")(x))), np.random.default_rng(0))
    folder = tmp_path_factory.mktemp("keras")
    return model(X), {suffix: save(model, folder / f"model{suffix}") for suffix in SUFFIXES}


@pytest.fixture
def h5(originals, tmp_path):
    return shutil.copy(originals[1][".h5"], tmp_path / "model.h5")


def edit_config(path, change):
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        change(config["config"])
        file.attrs["model_config"] = json.dumps(config)


def replace_kernel(path, make):
    with h5py.File(path, "r+") as file:
        values = file[KERNEL][()]
        del file[KERNEL]
        make(file, values)


def test_an_archive_may_be_compressed_renamed_or_unpacked(originals, tmp_path):
    expected, paths = originals
    with (
        zipfile.ZipFile(paths[".keras"]) as source,
        zipfile.ZipFile(tmp_path / "m.bin", "w", zipfile.ZIP_DEFLATED) as copy,
    ):
        source.extractall(tmp_path / "folder")
        for name in source.namelist():
            copy.writestr(name, source.read(name))
    for name in ("m.bin", "folder"):
        assert_near(rg.load(tmp_path / name).run("y", {"x": X}), expected)
    assert rg.load(tmp_path / "folder", input_shapes={"x": (5, 4)})["y"].shape == (5, 2)
    with pytest.raises(rg.Error, match="only for TensorFlow"):
        rg.load(tmp_path / "m.bin", signature="serving_default")


def test_the_ways_of_early_files(originals, h5):
    """A bare list of layers, byte strings, a list in several parts, and compressed big-endian weights."""
    replace_kernel(h5, lambda file, values: file.create_dataset(KERNEL, data=values.astype(">f4"), compression="gzip"))
    with h5py.File(h5, "r+") as file:
        layers = [
            {"class_name": "Dense", "config": {"name": "first", "units": 3, "batch_input_shape": [None, 4]}},
            {"class_name": "Dense", "config": {"name": "y", "units": 2}},
        ]
        file.attrs["model_config"] = np.bytes_(json.dumps({"class_name": "Sequential", "config": layers}))
        file.attrs["keras_version"] = np.bytes_("2.1.6")
        attrs = file["model_weights/first"].attrs
        for i, name in enumerate(attrs.pop("weight_names")):
            attrs[f"weight_names{i}"] = np.array([name], "S")
    assert_near(rg.load(h5).run("y", {"first_input": X}), originals[0])


def test_a_file_is_read_as_its_own_release_would(rng, tmp_path):
    """Before 3.16 a recurrent layer hands its mask on, as in Keras 2, and the run's mode overrides a recorded one."""
    models = []
    for k in map(Keras, PACKAGES):
        x = k.Input((3, 2), name="x")
        y = k.SimpleRNN(2, name="y")(k.SimpleRNN(2, return_sequences=True)(k.Masking()(x)))
        models.append(randomize(k.Model(x, [y, k.Dropout(0.5, name="drop")(x, training=False)]), rng))
    models[1].set_weights(models[0].get_weights())
    path = save(models[0], tmp_path / "model.h5")
    with h5py.File(path, "r+") as file:
        file.attrs["keras_version"] = "3.15.1"
    graph, x = rg.load(path), np.ones((9, 3, 2), "f") * [[1], [1], [0]]
    assert_near(graph.run("y", {"x": x}), models[1](x)[0])
    assert set(graph.run("drop", {"x": x}, training=True)[:, :2].ravel()) == {0, 2}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("package", PACKAGES)
def test_python_code_is_refused_and_never_run(package, suffix, tmp_path):
    k = Keras(package)

    class Doubler(k.Layer):
        def call(self, x):
            return 2 * x

    model = k.Sequential([k.Input((2,)), k.Lambda(lambda x: x + 1, name="plus"), Doubler(name="twice")])
    with pytest.raises(rg.UnsupportedError, match=r"'Doubler' \(layer 'twice'\), 'Lambda' \(layer 'plus'\).*export"):
        load(model, tmp_path / f"model{suffix}")

    class Attention(k.Layer):
        def build(self, shape):
            self.w = self.add_weight(name="w", shape=(2,), initializer="ones")

        def call(self, x):
            return x * self.w

    with pytest.raises(rg.Error, match="Attention.*custom.*export"):
        load(k.Sequential([k.Input((2,)), Attention()]), tmp_path / f"familiar{suffix}")

    def shifted(x):
        return x + 1

    with pytest.raises(rg.UnsupportedError, match="'shifted'.*export"):
        load(k.Sequential([k.Input((2,), name="x"), k.Dense(2, shifted, name="y")]), tmp_path / f"f{suffix}").run(
            "y", {"x": X[:, :2]}
        )


def test_what_is_not_a_whole_model(tmp_path):
    k = Keras("keras")

    class Net(k.Model):
        def call(self, x):
            return x

    with pytest.raises(rg.UnsupportedError, match="class 'Net'.*export"):
        load(Net(), tmp_path / "net.keras")
    k.Sequential([k.Input((2,)), k.Dense(1)]).save_weights(tmp_path / "only.weights.h5")
    with pytest.raises(rg.Error, match="describes no model"):
        rg.load(tmp_path / "only.weights.h5")
    with pytest.raises(rg.Error, match="build the model"):
        load(k.Sequential([k.Dense(1)]), tmp_path / "unbuilt.keras")


def test_an_unsupported_option_is_an_obstacle_that_an_edit_removes(rng, tmp_path):
    k = Keras("keras")
    model = randomize(k.Sequential([k.Input((4, 1), 2, name="x"), k.SimpleRNN(2, stateful=True, name="y")]), rng)
    graph = load(model, tmp_path / "model.keras")
    with pytest.raises(rg.UnsupportedError, match="node 'y' \\(SimpleRNN\\).*stateful"):
        graph.run("y", {"x": X[..., None]})
    graph.remove_attr(graph.node("y"), "stateful")
    assert_near(graph.run("y", {"x": X[..., None]}), model(X[..., None]))


def external_link(file, values):
    with h5py.File(f"{file.filename}.other", "w") as other:
        other["kernel"] = values
    file[KERNEL] = h5py.ExternalLink(f"{file.filename}.other", "kernel")


def external_storage(file, values):
    file.create_dataset(KERNEL, data=values, external=[(f"{file.filename}.raw", 0, values.nbytes)])


def virtual(file, values):
    file["elsewhere"] = values
    layout = h5py.VirtualLayout(values.shape, values.dtype)
    layout[:] = h5py.VirtualSource(file["elsewhere"])
    file.create_virtual_dataset(KERNEL, layout)


def cycle(file, values):
    file[KERNEL] = file["model_weights"]


def doubling(file, values):
    for i in range(40):
        group = file.require_group(f"level{i}")
        group["a"] = group["b"] = file.require_group(f"level{i + 1}")


@pytest.mark.parametrize(
    "make, words",
    [
        (external_link, "link to elsewhere"),
        (external_storage, "in another file"),
        (virtual, "in another file"),
        (lambda file, values: file.create_dataset(KERNEL, data=values, compression="lzf"), "no plugins"),
        (lambda file, values: file.create_dataset(KERNEL, (2**24, 2**24), "f"), "REGRAFT_MAX_MEMORY"),
        (lambda file, values: file.create_dataset(KERNEL, (4, 3), "f"), "no value"),
        (lambda file, values: file.create_dataset(KERNEL, data=values.astype("i1")), "dtype"),
        (lambda file, values: None, "missing"),
        (cycle, "REGRAFT_MAX_NESTING"),
        (doubling, "damaged"),
    ],
)
def test_weights_that_are_not_simply_there(h5, make, words):
    replace_kernel(h5, make)
    assert words in complaint("inspect", h5)


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda config: config["layers"][1].update(inbound_nodes=[[["y", 0, 0, {}]]]), "depends on itself"),
        (lambda config: config["layers"][1].update(inbound_nodes=[[["z", 0, 0, {}]]]), "'z', which is not in the file"),
        (lambda config: config.update(output_layers=[["y", 0, 5]]), "output 5"),
        (lambda config: config["layers"][1].update(inbound_nodes=[7]), "not described"),
        (lambda config: config["layers"][1]["config"].update(use_bias=False), "has 2 weights in the file"),
        (lambda config: config.update(deep=json.loads("[" * 900 + "]" * 900)), "REGRAFT_MAX_NESTING"),
    ],
)
def test_a_description_that_makes_no_sense(h5, change, words):
    edit_config(h5, change)
    assert words in complaint("inspect", h5)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_that_is_cut_short(originals, suffix, tmp_path):
    data = originals[1][suffix].read_bytes()
    for length in (200, len(data) // 2, len(data) - 1):
        (tmp_path / "cut").write_bytes(data[:length])
        assert "damaged or cut short" in complaint("inspect", tmp_path / "cut")


def damage_heap(h5, size):
    """In version 1.10, a wrong size in the heap of strings makes it loop or crash."""
    data = bytearray(h5.read_bytes())
    first_object = data.index(b"GCOL") + 16
    data[first_object : first_object + 16] = (size > 0).to_bytes(8, "little") + size.to_bytes(8, "little")
    h5.write_bytes(data)


@pytest.mark.parametrize("size", [0, 2**31])
def test_damage_that_the_hdf5_library_does_not_survive(h5, size):
    damage_heap(h5, size)
    assert "damaged" in complaint("inspect", h5)


@pytest.mark.parametrize("attributes, count, words", [(1, 1000, "damaged"), (40, 4, "REGRAFT_MAX_MEMORY")])
def test_a_string_that_is_referred_to_many_times(h5, attributes, count, words):
    length = 2**20
    with h5py.File(h5, "r+") as file:
        file.attrs["long"] = "x" * length
        for i in range(attributes):
            file.attrs.create(f"short{i}", ["y" * 77] * count, dtype=h5py.string_dtype())
    # A reference is the string's length, the address of its heap, and its index there.
    data = h5.read_bytes()
    start = data.index(b"x" * length)
    reference = struct.pack("<IQ2s2x", length, data.rindex(b"GCOL", 0, start), data[start - 16 : start - 14])
    data, replaced = re.subn(rb"M\0{3}(?!\0{4}).{3}\0{5}..\0\0", lambda _: reference, data, flags=re.DOTALL)
    assert replaced == attributes * count
    h5.write_bytes(data)
    assert words in complaint("inspect", h5, env=os.environ | {"REGRAFT_MAX_MEMORY": "32MiB"})


HOST = """
import contextlib, ctypes, os, signal, sys
from concurrent.futures import ThreadPoolExecutor
import regraft as rg

def outcome(path):
    try:
        return len(rg.load(path).weights)
    except rg.Error as error:
        return "damaged" in str(error)

signal.signal(signal.SIGCHLD, getattr(signal, sys.argv[1]))
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
with ThreadPoolExecutor(4) as pool:
    assert list(pool.map(outcome, [sys.argv[2]] * 7 + [sys.argv[3]])) == [4] * 7 + [True]

# Keeps the pipe open past the reader's death, as a worker would that another thread forked at the wrong moment.
keep_open = ctypes.CFUNCTYPE(None)(lambda: [os.dup(int(name)) for name in os.listdir("/proc/self/fd")
                                            if os.path.exists(f"/proc/self/fd/{name}")] and None)
getattr(ctypes.CDLL(None), "__register_atfork")(None, keep_open, None, None)
assert outcome(sys.argv[3]) is True
with contextlib.suppress(ChildProcessError):
    sys.exit(f"a child is left: {os.waitpid(-1, os.WNOHANG)}")
"""


@pytest.mark.parametrize("on_child", ["SIG_DFL", "SIG_IGN"])
def test_the_reader_suits_any_host_and_leaves_no_process(originals, h5, on_child):
    damage_heap(h5, 2**31)
    subprocess.run([sys.executable, "-c", HOST, on_child, originals[1][".h5"], h5], check=True, timeout=100)


def test_a_flipped_bit_in_an_archive(originals, tmp_path):
    data = bytearray(originals[1][".keras"].read_bytes())
    data[len(data) * 3 // 4] ^= 1
    (tmp_path / "flipped.keras").write_bytes(data)
    assert "model.weights.h5: it is damaged" in complaint("inspect", tmp_path / "flipped.keras")
