"""Runs the built programs as a user would, on models made for the purpose."""

import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("REGRAFT_BUILD", ROOT / "build" / "dev")).resolve()
EXAMPLES = ROOT / "examples"
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
MPIRUN += ["--mca", "btl", "self,vader", "--mca", "mpi_yield_when_idle", "1"]
needs_mpi = pytest.mark.skipif(not (BUILD / "lib/libregraft_mpi.so").exists(), reason="built without MPI")


def execute(*arguments, program="regraft", **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8", "timeout": 120} | options
    return subprocess.run([BUILD / "bin" / program, *arguments], **options)


def succeed(*arguments, **options):
    result = execute(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


def complaint(*arguments, status=1, **options):
    """The error of a command that must fail with one line on stderr, notes aside, and nothing on stdout."""
    result = execute(*arguments, **options)
    assert result.returncode == status, result.stderr
    assert not result.stdout
    (line,) = [line for line in result.stderr.splitlines() if not line.startswith("regraft: note: ")]
    assert line.startswith("regraft: error: ")
    return line


def arrays_from(*arguments):
    """What a command writes when it is given `-o`."""
    assert succeed(*arguments, "-o", "result.npz").stdout == ""
    with np.load("result.npz") as archive:
        return dict(archive)


def save_model(nodes, inputs, outputs, weights=None, path="model.onnx"):
    """`inputs` maps each name to a shape, or to a shape and a dtype. `outputs` are names, whose types are inferred."""

    def declare(name, type_):
        shape, dtype = type_ if isinstance(type_, tuple) else (type_, np.float32)
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    graph = helper.make_graph(
        nodes,
        "test",
        [declare(name, type_) for name, type_ in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()],
    )
    opsets = [helper.make_opsetid(domain, 1 if domain else 17) for domain in {"", *(node.domain for node in nodes)}]
    onnx.save(onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=opsets, ir_version=8)), path)
    return path


def echo_model(shape, dtype=np.float32):
    """Its output `y` is its input `x`, which shows what the command fed."""
    return save_model([helper.make_node("Identity", ["x"], ["y"])], {"x": (shape, dtype)}, ["y"])


def fed(file, shape, dtype=np.float32, options=()):
    """The array that a file becomes, for an input of this type."""
    return arrays_from("run", echo_model(shape, dtype), "-i", file, *options)["y"]
