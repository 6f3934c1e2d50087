"""Which folder may include which."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]

# A folder includes only itself and those on earlier lines.
LAYERS = [
    ["array"],
    ["graph"],
    ["core"],
    ["transform"],
    ["onnx", "tf"],
    ["keras"],
    ["runtime"],
    ["cpu", "mpi"],
    ["api"],
    ["train"],
    ["cli"],
]
# Only the API, which wires everything together, knows of a format or of a back end.
PLUGGED_IN = {"onnx", "tf", "keras", "cpu"}
# Keras computes with TensorFlow's ops, and so do some of its lowerings.
BUILT_ON = {("keras", "tf")}
LIBRARIES = {
    r"google/protobuf/|\.pb\.h$": {"onnx", "tf"},
    r"^(hwy/|oneapi/|dnnl|omp\.h)": {"cpu"},
    r"^hdf5\.h": {"keras"},
    r"^mpi\.h": {"mpi"},
    r"^(nanobind/|Python\.h)": set(),
}


def includes(folder):
    paths = [path for path in sorted((ROOT / folder).rglob("*")) if path.suffix in (".h", ".cpp")]
    assert paths
    for path in paths:
        for header in re.findall(r'^#include [<"](.+)[>"]', path.read_text(), re.MULTILINE):
            yield path.relative_to(ROOT), header


def layer_of(header):
    return header.split("/")[0] if "/" in header and (ROOT / "src" / header.split("/")[0]).is_dir() else None


def test_a_layer_includes_only_those_below_it():
    level = {name: i for i, names in enumerate(LAYERS) for name in names}
    for path, header in includes("src"):
        user, used = path.parts[1], layer_of(header)
        if used not in (None, user):
            assert level[used] < level[user], f"{path} includes {header}"
            assert used not in PLUGGED_IN or user == "api" or (user, used) in BUILT_ON, f"{path} includes {header}"


def test_libraries_stay_in_the_folders_that_need_them():
    for path, header in includes("src"):
        for pattern, folders in LIBRARIES.items():
            assert not re.search(pattern, header) or path.parts[1] in folders, f"{path} includes {header}"


def test_public_headers_need_only_each_other_and_the_standard_library():
    for path, header in includes("include"):
        assert re.fullmatch(r"regraft/\w+\.h|\w+", header), f"{path} includes {header}"


def test_the_bindings_use_the_public_interface():
    """But for the wording of errors and the parsing of sizes, which must be the same on both sides."""
    for path, header in includes("python/src"):
        assert layer_of(header) is None or header in ("array/fail.h", "array/limits.h"), f"{path} includes {header}"
