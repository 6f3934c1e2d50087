"""The limits on memory, nesting and size, and Ctrl-C."""

import os
import signal
import subprocess
import sys
import zipfile
from itertools import pairwise

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.helper import make_node
from PIL import Image

import regraft as rg
from support.command import BUILD, complaint, echo_model, save_model, succeed


@pytest.fixture(autouse=True)
def restore_limits():
    before = rg.get_limits()
    yield
    rg.set_limits(**before)


def scalar(name, dtype=onnx.TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, [])


def filling(count):
    """A small file that asks for `count` floats."""
    nodes = [make_node("Expand", ["one", "shape"], ["y"])]
    return save_model(nodes, {}, ["y"], {"one": np.float32([1]), "shape": np.int64([count])})


def test_more_memory_than_the_machine_has_is_refused():
    message = complaint("run", filling(2**42))
    assert "16 TiB" in message and "REGRAFT_MAX_MEMORY" in message
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 0 < rg.get_limits()["memory"] < machine


def test_the_memory_limit_is_adjustable():
    model = filling(2**20)
    assert "the limit is 1 MiB" in complaint("run", model, "--max-memory", "1MiB")
    assert "the limit is 1.5 KiB" in complaint("run", model, env=os.environ | {"REGRAFT_MAX_MEMORY": "1536"})
    succeed("run", model, "--max-memory", "0.1 GB", env=os.environ | {"REGRAFT_MAX_MEMORY": "1536"})
    assert "REGRAFT_MAX_MEMORY: expected" in complaint("run", model, env=os.environ | {"REGRAFT_MAX_MEMORY": "lots"})
    assert "--max-memory: expected" in complaint("run", model, "--max-memory", "1G1", status=2)


def test_all_arrays_count_together_until_they_are_freed():
    script = """if True:
        import regraft as rg
        rg.set_limits(memory="14MiB")
        g = rg.Graph()
        x = g.input("x", ())
        f = g.compile(rg.ops.broadcast_to(x, (2**20,)) + 1, [x])
        for _ in range(10):
            f(1)
        held = []
        try:
            while len(held) < 10:
                held.append(f(1))
        except MemoryError:
            print(len(held))
            held.clear()
        f(1)"""
    assert 1 <= int(run_python(script).stdout) <= 3


def test_inputs_that_unpack_to_too_much():
    np.savez_compressed("in.npz", x=np.zeros(2**20, np.float32))
    assert zipfile.ZipFile("in.npz").infolist()[0].compress_size < 10_000
    assert "in.npz: array 'x': 4 MiB" in complaint("run", echo_model(["n"]), "-i", "in.npz", "--max-memory", "1MB")
    Image.new("L", (1024, 1024)).save("in.png")
    assert "in.png: 4 MiB" in complaint("run", echo_model([8, 8]), "-i", "in.png", "--max-memory", "1MB")


def nested_branches(depth):
    """Built in place, since protobuf will not copy a message this deep."""
    model = helper.make_model(
        helper.make_graph([], "main", [scalar("x"), scalar("c", onnx.TensorProto.BOOL)], [scalar("y0")])
    )
    graph = model.graph
    for level in range(depth):
        other = helper.make_graph([make_node("Identity", ["x"], [f"e{level}"])], "else", [], [scalar(f"e{level}")])
        graph.node.append(make_node("If", ["c"], [f"y{level}"], else_branch=other))
        graph = graph.node[0].attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.append(scalar(f"y{level + 1}"))
    graph.node.append(make_node("Neg", ["x"], [f"y{depth}"]))
    onnx.save(model, "model.onnx")
    return "model.onnx"


def calls(depth, fan_out=1):
    """Each function calls the next `fan_out` times in a row, and the last one negates."""
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    names = ["x", *(f"t{i}" for i in range(fan_out - 1)), "y"]
    bodies = [
        [make_node(f"f{level + 1}", [a], [b], domain="local") for a, b in pairwise(names)] for level in range(depth - 1)
    ] + [[make_node("Neg", ["x"], ["y"])]]
    functions = [helper.make_function("local", f"f{i}", ["x"], ["y"], body, opsets) for i, body in enumerate(bodies)]
    graph = helper.make_graph([make_node("f0", ["x"], ["y0"], domain="local")], "main", [scalar("x")], [scalar("y0")])
    onnx.save(helper.make_model(graph, functions=functions, opset_imports=opsets), "model.onnx")
    return "model.onnx"


@pytest.mark.parametrize("nested", [nested_branches, calls])
def test_nesting(nested):
    def negated(depth):
        model = rg.load(nested(depth))
        return model.run("y0", {name: {"x": 2.0, "c": True}[name] for name in model.inputs})

    assert negated(100) == -2
    for depth in (101, 150):
        with pytest.raises(rg.Error, match=r"nest more than 100 deep.*REGRAFT_MAX_NESTING"):
            negated(depth)
    rg.set_limits(nesting=150)
    assert negated(150) == -2
    assert "more than 3 deep" in complaint("inspect", nested(4), "--max-nesting", "3")


def test_functions_that_multiply():
    assert "4194304 nodes" in complaint("inspect", calls(60, fan_out=2))
    assert "REGRAFT_MAX_NODES" in complaint("inspect", calls(8, fan_out=2), "--max-nodes", "100")
    succeed("inspect", "model.onnx")


@pytest.mark.parametrize("limits", [{"memory": 0}, {"memory": "-1GiB"}, {"nesting": 1001}, {"nodes": 1.5}])
def test_bad_limits_change_nothing(limits):
    before = rg.get_limits()
    with pytest.raises(rg.Error):
        rg.set_limits(**{"nesting": 7} | limits)
    assert rg.get_limits() == before


def endless():
    nodes = [make_node("Identity", ["go"], ["again"]), make_node("Cos", ["v"], ["next"])]
    inputs = [scalar("iteration", onnx.TensorProto.INT64), scalar("go", onnx.TensorProto.BOOL), scalar("v")]
    body = helper.make_graph(nodes, "body", inputs, [scalar("again", onnx.TensorProto.BOOL), scalar("next")])
    return save_model([make_node("Loop", ["", "c", "x"], ["y"], body=body)], {"x": [], "c": ([], bool)}, ["y"])


def run_python(script):
    path = os.path.dirname(os.path.dirname(rg.__file__))
    command = [sys.executable, "-c", script]
    return subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, stdout=subprocess.PIPE, timeout=120, check=True
    )


def test_ctrl_c_stops_an_endless_loop_in_python():
    endless()
    script = """if True:
        import os, signal, threading
        import regraft as rg
        signal.signal(signal.SIGINT, signal.default_int_handler)
        f = rg.load("model.onnx").compile("y")
        f(2, False)
        try:
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            f(2, True)
        except KeyboardInterrupt:
            print(f(2, False))"""
    assert float(run_python(script).stdout) == 2


def test_ctrl_c_stops_the_command():
    os.mkfifo("in.npz")
    np.savez("arrays.npz", x=2.0, c=True)
    command = [BUILD / "bin/regraft", "run", endless(), "--inputs", "in.npz", "-o", "out.npz"]
    process = subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    try:
        with open("in.npz", "wb") as pipe, open("arrays.npz", "rb") as arrays:
            pipe.write(arrays.read())
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.3)
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == -signal.SIGINT
    finally:
        process.kill()
    assert not os.path.exists("out.npz")
