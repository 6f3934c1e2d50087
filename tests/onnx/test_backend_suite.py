"""The onnx package's own backend cases: their values, and the gradients of their nodes by finite differences."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test import loader
from onnx.backend.test.runner import Runner

import regraft as rg
import regraft.backend
from support import check_gradients
from support.onnx_models import in_float64, load


def read_gaps():
    """The names under each heading of known_gaps.txt."""
    gaps = {}
    for line in Path(__file__).with_name("known_gaps.txt").read_text().splitlines():
        if line.startswith("["):
            kind = line.strip("[]")
        elif line and not line.startswith("#"):
            gaps[line] = kind
    return gaps


def read_values(folder, pattern):
    files = sorted(folder.glob(pattern), key=lambda path: int(path.stem.rpartition("_")[2]))
    return [path.read_bytes() for path in files]


def to_value(stored, declared):
    if isinstance(stored, bytes):
        is_tensor = declared.type.HasField("tensor_type")
        stored = (
            onnx.TensorProto.FromString(stored)
            if is_tensor
            else numpy_helper.to_list(onnx.SequenceProto.FromString(stored))
        )
    return numpy_helper.to_array(stored) if isinstance(stored, onnx.TensorProto) else stored


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = loader.load_model_tests(kind="node") + loader.load_model_tests(kind="simple")
    for case in found:
        if case.model_dir:
            case.model = onnx.load(Path(case.model_dir, "model.onnx"))
            folders = Path(case.model_dir).glob("test_data_set_*")
            case.data_sets = [(read_values(f, "input_*.pb"), read_values(f, "output_*.pb")) for f in folders]
        graph = case.model.graph
        case.data_sets = [
            (list(map(to_value, inputs, graph.input)), list(map(to_value, outputs, graph.output)))
            for inputs, outputs in case.data_sets
        ]
    assert len(found) > 2000
    return found


def outcome_of(case):
    try:
        prepared = regraft.backend.prepare(case.model)
        for inputs, expected in case.data_sets:
            Runner.assert_similar_outputs(expected, prepared.run(inputs), case.rtol, case.atol)
    except rg.UnsupportedError as error:
        return "unsupported", error
    except AssertionError as error:
        return "differs", error
    except Exception as error:
        return "fails", error
    return "passes", ""


def test_every_case_passes_but_the_known_gaps(cases):
    gaps = read_gaps()
    surprises = []
    for case in cases:
        outcome, error = outcome_of(case)
        expected = gaps.pop(case.name, "passes")
        if outcome not in (("passes", "differs") if expected == "random" else (expected,)):
            surprises.append(f"{case.name} {outcome}: {' '.join(str(error).split())[:300]}")
    assert not surprises, "\n".join(surprises)
    assert not gaps, "these gaps name no case"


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
        nodes = case.model.graph.node
        inputs = [np.asarray(array) for array in case.data_sets[0][0]] if gaps.get(case.name) != "unsupported" else []
        if len(nodes) != 1 or not any(array.dtype in ("float32", "float64") for array in inputs):
            continue
        try:
            if check_case(case, rng):
                checked.add(nodes[0].op_type)
        except (AssertionError, rg.Error) as error:
            failures.append(f"{case.name}: {' '.join(str(error).split())[:200]}")
    assert not failures, "\n".join(failures)
    assert len(checked) >= 140
