"""Every core op, forwards and backwards, is saved as StableHLO and run by XLA.

The other side of each comparison is regraft's own kernel, which shares no code with the writer or with XLA.
"""

import re

import numpy as np
import pytest

import regraft as rg
from regraft import ops
from support.compare import declare
from support.core_cases import CASES, build, core_ops
from support.op_tables import FORMATS
from support.stablehlo import assert_saved_gives, saved

DEPEND_ON_DATA = [
    "computed slices",
    "masks",
    "growing loop",
    "nested loops",
    "no iterations",
]
# test_loops.py has the like of the two whose inputs have open sizes.
STATIC = [name for name in CASES if name not in [*DEPEND_ON_DATA, "sequences", "scan outputs"]]


@pytest.mark.parametrize("name", STATIC)
def test_forwards_and_backwards(name):
    graph, feeds, outputs, gradients = build(name, False)
    tensors = outputs + gradients
    assert_saved_gives(graph, feeds, tensors, graph.run(tensors, feeds), 2e-4)


def others():
    """What the shared cases have only for symbolic sizes, or not at their interface."""
    graph = rg.Graph()
    feeds = {"x0": np.complex64([[1 + 2j, 3], [-1j, 4 - 4j]]), "x1": np.array([1, -2, 0])}
    z, at = declare(graph, feeds.values())
    return graph, feeds, [z * z, z[at, ops.abs(at) - 1], ops.arange(graph.constant(0), 2000) + at[0]]


def test_complex_numbers_coordinates_and_long_ranges():
    graph, feeds, outputs = others()
    z = feeds["x0"]
    assert_saved_gives(graph, feeds, outputs, [z * z, z[[1, -2, 0], [0, 1, -1]], np.arange(2000) + 1])


@pytest.mark.parametrize("name", DEPEND_ON_DATA)
def test_sizes_that_depend_on_data_are_refused(name):
    graph, _, outputs, gradients = build(name, False)
    with pytest.raises(rg.UnsupportedError, match=r"node '.*depend on the data, which StableHLO cannot hold; "):
        saved(graph, outputs + gradients)


def test_no_core_op_is_left_out(capfd, monkeypatch):
    """An op with a row must reach the writer, and not be folded before it. Any other must be in some lowered graph."""
    monkeypatch.setenv("REGRAFT_DUMP_IR", "share-run-key")
    lowered = set()
    for name in STATIC:
        graph, _, outputs, gradients = build(name, False)
        graph.outputs.update({f"result{i}": tensor for i, tensor in enumerate(outputs + gradients)})
        graph.to_bytes("stablehlo")
        lowered |= {node.op for each in (graph, graph.lower()) for node in each.nodes}
    saved(*others()[::2])
    written = set(re.findall(r"= (?:bitwise_)?(\w+)\(", capfd.readouterr().err))
    tables = "".join(path.read_text() for path in (FORMATS / "stablehlo").glob("*.cpp"))
    rows = set(re.findall(r"\{&(?:ops::)?(\w+)_op,\s+(?!&)", tables))
    assert len(rows) > 90
    simplified_away = {"identity", "shape_of", "sum_to", "squeeze", "expand_dims"}
    # The tests of devices have these.
    only_in_runs = {"fail", "barrier", "attention", "attention_grad"}
    assert rows - written == simplified_away | only_in_runs
    in_other_tests = {
        "run_key",
        "suspend",
        "mix",
        "assign",
        "step",
        "argwhere",
        "space_to_batch",
        "list_get",
        "list_set",
        "list_grow",
        "list_splice",
    }
    assert core_ops() - rows - lowered == in_other_tests
