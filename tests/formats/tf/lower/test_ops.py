"""Every op against TensorFlow: values, gradients and the types that are inferred before a run."""

import os

import pytest

import regraft as rg
from support.op_tables import FORMATS, ops_in
from support.tf_cases import FAMILIES, Expected, build_graph, draw_cases

# For a bug hunt, raise this.
SEEDS = range(int(os.environ.get("REGRAFT_TEST_SEEDS", "3")))
# These have no one right value, or need a variable. test_random.py and test_details.py have them.
TESTED_APART = {
    *("Multinomial", "RandomShuffle", "RandomStandardNormal", "RandomUniform", "RandomUniformInt", "TruncatedNormal"),
    *(
        "SampleDistortedBoundingBox",
        "SampleDistortedBoundingBoxV2",
        "ResourceGather",
        "ResourceGatherNd",
        "VariableShape",
    ),
    *("RngSkip", "RngReadAndSkip", "StatefulUniform", "StatefulUniformInt", "StatefulUniformFullInt"),
    *("StatefulStandardNormalV2", "StatefulTruncatedNormal"),
}
# test_structural_ops.py and test_tables.py have these.
STRUCTURAL_FAMILIES = {"arrays", "control_flow", "leaves", "lists", "optimizers", "tables", "variables"}


def check(case, graph, inputs, outputs):
    expected = Expected(case)
    xs, ys = [graph[name] for name in inputs], [graph[name] for name in outputs]
    feeds = dict(zip(xs, case.arrays))
    values = graph.run(ys, feeds)
    expected.check_outputs(values)
    for y, value in zip(ys, values):
        if y.shape is not None:
            assert (y.dtype, len(y.shape)) == (value.dtype, value.ndim)
            assert all(size == actual for size, actual in zip(y.shape, value.shape) if isinstance(size, int))
    if expected.seeds and case.varied():
        seeds = [graph.constant(seed) for seed in expected.seeds.values()]
        gradients = graph.gradients([ys[i] for i in expected.seeds], [xs[i] for i in case.varied()], seeds)
        found = iter(graph.run([gradient for gradient in gradients if gradient is not None], feeds))
        expected.check_gradients([None if gradient is None else next(found) for gradient in gradients])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_agrees_with_tensorflow(family, seed, tmp_path):
    cases = draw_cases(family, seed)
    graph_def, names = build_graph(cases, dynamic=seed % 2 == 1)
    (tmp_path / "cases.pb").write_bytes(graph_def.SerializeToString())
    graph = rg.load(tmp_path / "cases.pb")
    failures = []
    for case, (inputs, outputs) in zip(cases, names):
        try:
            check(case, graph, inputs, outputs)
        except (AssertionError, rg.Error) as error:
            failures.append(f"{case}: {' '.join(str(error).split())}")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


def test_every_op_has_a_case():
    ops = ops_in(path for path in FORMATS.glob("tf/lower/*.cpp") if path.stem not in STRUCTURAL_FAMILIES)
    assert len(ops) > 300
    tested = {node.op for family in FAMILIES for node in build_graph(draw_cases(family, 0), dynamic=False)[0].node}
    assert ops - tested == TESTED_APART
