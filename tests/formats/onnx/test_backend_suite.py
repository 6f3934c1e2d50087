"""The onnx package's own backend cases: their values, and the gradients of their nodes by finite differences."""

import os
from pathlib import Path

import numpy as np
import pytest
from onnx.backend.test.runner import Runner

import regraft as rg
import regraft.backend
from support import check_gradients
from support.devices import DEVICE
from support.onnx_cases import backend_cases
from support.onnx_models import in_float64, load, run_onnxruntime


def read_gaps():
    """The names under each heading of known_gaps.txt."""
    gaps = {}
    for line in Path(__file__).with_name("known_gaps.txt").read_text().splitlines():
        if line.startswith("["):
            kind = line.strip("[]")
        elif line and not line.startswith("#"):
            gaps[line] = kind
    return gaps


@pytest.fixture(scope="module")
def cases():
    assert len(backend_cases()) > 2000
    return backend_cases()


def outcome_of(case, gap=None, device="CPU"):
    """A case that is known to differ is held to what its gap says instead."""
    try:
        prepared = regraft.backend.prepare(case.model, device)
        for inputs, expected in case.data_sets:
            results = prepared.run(inputs)
            if gap == "random":
                assert [(y.dtype, y.shape) for y in results] == [(y.dtype, y.shape) for y in expected]
                continue
            if gap == "as onnxruntime":
                expected = run_onnxruntime(case.model, dict(zip(prepared.graph.inputs, inputs)))
            slack = 4 * np.finfo(expected[0].dtype).eps if gap == "rounding" else 0
            # The suite's own 1e-7 is less than the rounding of XLA's float32 FFT and tanh.
            slack += 0 if device == "CPU" else 1e-5
            Runner.assert_similar_outputs(expected, results, case.rtol, case.atol + slack)
    except rg.UnsupportedError as error:
        return "unsupported", error
    except AssertionError as error:
        return "differs", error
    except Exception as error:
        return "fails", error
    return "passes", ""


def test_every_case_passes_but_the_known_gaps(cases):
    gaps = read_gaps()
    assert len(gaps) <= 87, "the list may only shrink"
    surprises = []
    for case in cases:
        gap = gaps.pop(case.name, None)
        outcome, error = outcome_of(case)
        if gap not in (None, "unsupported") and (outcome == "differs" or gap == "random"):
            gap, (outcome, error) = None, outcome_of(case, gap)
        if outcome != (gap or "passes"):
            surprises.append(f"{case.name} {outcome}: {' '.join(str(error).split())[:300]}")
    assert not surprises, "\n".join(surprises)
    assert not gaps, "these gaps name no case"


def test_a_case_of_each_op_passes_on_a_device(cases, rng):
    """Or every case, with REGRAFT_ALL_CASES=1."""
    gaps = read_gaps()
    sample = [cases[i] for i in rng.permutation(len(cases)) if cases[i].name not in gaps]
    if not os.environ.get("REGRAFT_ALL_CASES"):
        sample = {case.model.graph.node[0].op_type: case for case in sample}.values()
    before = rg.device_usage(DEVICE).launches
    outcomes = {case.name: outcome_of(case, device=DEVICE) for case in sample}
    failures = [
        f"{name} {kind}: {' '.join(str(error).split())[:300]}" for name, (kind, error) in outcomes.items() if error
    ]
    assert not failures, "\n".join(failures)
    assert rg.device_usage(DEVICE).launches - before > 0.8 * len(sample) > 130


# Float inputs that are settings: they pick a size, a place or a probability, and get no gradient.
SETTINGS = {
    "Bernoulli": {0},
    "CastLike": {1},
    "Dropout": {1},
    "MelWeightMatrix": {3, 4},
    "OneHot": {0, 1},
    "Range": {0, 1, 2},
    "Resize": {1, 2},
    "Upsample": {1},
}


def is_ordinary(array):
    """Finite differences mean nothing at an infinity, and drown in rounding beside a huge number."""
    return array.dtype.kind != "f" or np.all(np.abs(array) < 1e4)


def check_case(case, rng):
    """Returns whether the case has a gradient to check."""
    inputs, _ = case.data_sets[0]
    node = case.model.graph.node[0]
    if node.op_type == "BitCast":
        return False
    graph = load(in_float64(case.model))
    feeds = {tensor: np.asarray(array).astype(tensor.dtype) for tensor, array in zip(graph.inputs.values(), inputs)}
    held = {node.input[i] for i in SETTINGS.get(node.op_type, ()) if i < len(node.input)}
    xs = [x for x, array in feeds.items() if x.dtype == "float64" and x.name not in held and is_ordinary(array)]
    # The cases like round numbers, which are where the ties and kinks are.
    for x in xs:
        feeds[x] = feeds[x] * rng.uniform(0.99, 0.999, feeds[x].shape) + rng.uniform(1e-4, 1e-3, feeds[x].shape)
    results = graph.run(list(graph.outputs.values()), feeds)
    again = graph.run(list(graph.outputs.values()), feeds)
    ys = [
        y
        for y, first, second in zip(graph.outputs.values(), results, again)
        if y.dtype == "float64" and np.all(np.isfinite(first)) and np.array_equal(first, second)
    ]
    if xs and ys:
        check_gradients(ys, feeds, xs, order=1, directions=1, step=1e-7, tolerance=1e-4)
    return bool(xs and ys)


def test_gradients_match_finite_differences(cases, rng):
    gaps = read_gaps()
    checked = set()
    failures = []
    for case in cases:
        graph = case.model.graph
        # test_sequences.py has the gradients of sequences.
        has_lists = any(not value.type.HasField("tensor_type") for value in [*graph.input, *graph.output])
        is_skipped = has_lists or gaps.get(case.name) == "unsupported"
        inputs = [] if is_skipped else [np.asarray(array) for array in case.data_sets[0][0]]
        if len(graph.node) != 1 or not any(array.dtype in ("float32", "float64") for array in inputs):
            continue
        try:
            if check_case(case, rng):
                checked.add(graph.node[0].op_type)
        except (AssertionError, rg.Error) as error:
            failures.append(f"{case.name}: {' '.join(str(error).split())[:200]}")
    assert not failures, "\n".join(failures)
    assert len(checked) >= 140
