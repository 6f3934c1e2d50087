"""Writes docs/operators.md, from what regraft does with each op that onnx, onnxruntime, TensorFlow or TFLite defines.

Run it as `make operators`. A node with no values probes the op tables, and the tests' own cases are saved on trial.
"""

import collections
import re
import tempfile
from pathlib import Path

import numpy as np
import onnx
import tensorflow as tf
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema
from tensorflow.core.framework import op_def_pb2
from tensorflow.python.client import pywrap_tf_session

import regraft as rg
from support import tflite
from support.onnx_cases import backend_cases
from support.tf_cases import FAMILIES, build_graph, draw_cases

PAGE = Path(__file__).parents[1] / "docs/operators.md"
TRIALS = 3
OLDEST_OPSET = 9

HEAD = f"""# Operators

<!-- Written by `make operators`. -->

The ops that regraft runs. `regraft inspect MODEL` lists those of a model that it does not, and you can
[add your own](custom-ops.md). [ONNX models](onnx.md) and [TensorFlow ops](tensorflow-ops.md) have the dtypes and
attributes that are refused.

| column | says |
|---|---|
| opsets | in which versions of its domain the op runs |
| gradient to | the inputs that a derivative passes through, if they are floats |
| as ONNX | the lowest opset that the op can be saved in. Some dtypes need [a later one](saving.md#opsets) |
| as TensorFlow | whether it can be saved for TensorFlow |

The last two come from saving up to {TRIALS} test cases of the op. "In part" means that only some could be saved, and a
blank that the op has no such case. In its own format and opset, every op is saved as it is. The gradient of a step
such as Floor is zero, but one passes [straight through](onnx.md#gradients) fake quantisation.

Any op can be saved [as StableHLO](stablehlo.md), unless one of its sizes depends on the data.
"""


def load(message, folder):
    (folder / "probe").write_bytes(message.SerializeToString())
    return rg.load(folder / "probe")


def load_probe(message, folder):
    """None if the reader itself knows the op, and misses its attributes."""
    try:
        return load(message, folder)
    except rg.InvalidError:
        return None


def is_missing(graph):
    return graph is not None and any("this op is not supported" in reason for _, reason in graph.obstacles())


def reached(graph, outputs, inputs):
    """Those of the inputs from which a path leads to the outputs."""
    return [name for name, gradient in zip(inputs, graph.gradients(outputs, inputs)) if gradient is not None]


def lowest_opset(graph, folder, **interface):
    """None if there is none."""
    try:
        graph.save(folder / "trial.onnx", opset=OLDEST_OPSET, **interface)
    except rg.Error as error:
        advice = re.search(r"the lowest opset that can hold this graph is (\d+)", str(error))
        return advice and int(advice[1])
    return OLDEST_OPSET


def saves_for_tensorflow(graph, folder):
    try:
        graph.save(folder / "trial.pb")
    except rg.Error:
        return None
    return "yes"


def verdict(outcomes):
    """The lowest outcome, where None is a failure."""
    passed = [outcome for outcome in outcomes if outcome is not None]
    if not passed:
        return "no" if outcomes else ""
    return f"{min(passed)}" if passed == outcomes else f"{min(passed)}, in part"


def spread(items):
    return items[:: -(-len(items) // TRIALS)] if items else []


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def section(title, header, rows, missing=()):
    count = f"{len(rows)} ops run" if len(rows) > 1 else "One op runs"
    absent = f"\n\nThese do not run: {', '.join(missing)}." if missing else ""
    return f"\n## {title}\n\n{count}.\n\n{table(header, rows)}{absent}\n"


def onnx_schemas():
    """By domain, op and version. onnxruntime has those that the standard has dropped, or never had."""
    schemas = collections.defaultdict(lambda: collections.defaultdict(dict))
    for schema in onnx.defs.get_all_schemas_with_history():
        schemas[schema.domain][schema.name][schema.since_version] = schema
    standard = {(domain, op) for domain, ops in schemas.items() for op in ops}
    for schema in get_all_operator_schema():
        if (schema.domain, schema.name) not in standard:
            schemas[schema.domain][schema.name][schema.since_version] = schema
    return schemas, standard


def floats_among(parameters):
    types = [parameter.types for parameter in parameters]
    return [i for i, allowed in enumerate(types) if any("(float)" in name or "(double)" in name for name in allowed)]


def probe_onnx(schema, folder):
    inputs, outputs = [f"x{i}" for i in range(len(schema.inputs))], [f"y{i}" for i in range(len(schema.outputs))]
    graph = helper.make_graph(
        [helper.make_node(schema.name, inputs, outputs, domain=schema.domain)],
        "probe",
        [helper.make_empty_tensor_value_info(name) for name in inputs],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    return load_probe(
        helper.make_model(graph, opset_imports=[helper.make_opsetid(schema.domain, schema.since_version)]), folder
    )


def onnx_gradient(schema, graph):
    if graph is None:
        return ""
    ys, xs = [f"y{i}" for i in floats_among(schema.outputs)], [f"x{i}" for i in floats_among(schema.inputs)]
    names = [schema.inputs[int(name[1:])].name for name in reached(graph, ys, xs)]
    has_subgraphs = any(attribute.type.name == "GRAPH" for attribute in schema.attributes.values())
    return ", ".join(names + ["what its subgraphs read"] * has_subgraphs)


def onnx_trial(case, folder):
    """Saving needs the axes and sizes that a case feeds, as a real model has them."""
    graph = load(case.model, folder)
    for (name, tensor), value in list(zip(graph.inputs.items(), case.data_sets[0][0]))[1:]:
        if isinstance(value, np.ndarray | np.generic) and value.dtype in ("int32", "int64") and value.ndim <= 1:
            graph.replace(tensor, value)
            graph.remove(graph[name].node)
    return lowest_opset(graph, folder), saves_for_tensorflow(graph, folder)


def onnx_sections(folder):
    cases = collections.defaultdict(list)
    for case in sorted(backend_cases(), key=lambda case: case.name):
        if len(case.model.graph.node) == 1:
            cases[case.model.graph.node[0].domain, case.model.graph.node[0].op_type].append(case)
    schemas, standard = onnx_schemas()
    for domain in sorted(schemas):
        rows, missing = [], []
        for op, versions in sorted(schemas[domain].items()):
            probes = {version: probe_onnx(schema, folder) for version, schema in versions.items()}
            running = [version for version, graph in probes.items() if not is_missing(graph)]
            if running:
                trials = [onnx_trial(case, folder) for case in spread(cases[domain, op])]
                gradient = onnx_gradient(versions[max(running)], probes[max(running)])
                rows.append([op, f"from {min(running)}", gradient, *(verdict([t[i] for t in trials]) for i in (0, 1))])
            elif (domain, op) in standard:
                missing.append(op)
        if rows:
            header = ["op", "opsets", "gradient to", "as ONNX", "as TensorFlow"]
            yield section(f"ONNX: `{domain or 'ai.onnx'}`", header, rows, missing)


def tf_definitions():
    listed = pywrap_tf_session.TF_GetBuffer(pywrap_tf_session.TF_GetAllOpList())
    return sorted(op_def_pb2.OpList.FromString(listed).op, key=lambda definition: definition.name)


def may_hold_floats(definition, argument):
    """A variant may be a list, and a resource a variable."""
    allowed = [argument.type] if argument.type else []
    for attribute in definition.attr:
        if attribute.name in (argument.type_attr, argument.type_list_attr):
            allowed = attribute.allowed_values.list.type
    return not allowed or bool({tf.float32, tf.complex64, tf.variant, tf.resource} & set(map(tf.as_dtype, allowed)))


def probe_tf(definition, folder):
    """Each list has one entry, so arguments and tensors match."""
    graph_def = tf.compat.v1.GraphDef()
    node = graph_def.node.add(name="y", op=definition.name, input=[f"x{i}" for i in range(len(definition.input_arg))])
    for name in node.input:
        graph_def.node.add(name=name, op="Placeholder").attr["dtype"].type = tf.float32.as_datatype_enum
    for attribute in definition.attr:
        if attribute.type == "int":
            node.attr[attribute.name].i = 1
        elif attribute.type == "list(type)":
            node.attr[attribute.name].list.type.append(tf.float32.as_datatype_enum)
        elif attribute.type == "tensor":
            node.attr[attribute.name].tensor.CopyFrom(tf.make_tensor_proto(0.0))
    return load_probe(graph_def, folder)


def tf_gradient(definition, graph):
    ys = [
        y
        for y, argument in zip(graph.node("y").outputs, definition.output_arg)
        if may_hold_floats(definition, argument)
    ]
    xs = {f"x{i}": x.name for i, x in enumerate(definition.input_arg) if may_hold_floats(definition, x)}
    return ", ".join(xs[name] for name in reached(graph, ys, list(xs)))


def tf_section(folder):
    nodes = collections.defaultdict(list)
    for family in FAMILIES:
        for node in load(build_graph(draw_cases(family, 0), dynamic=False)[0], folder).nodes:
            nodes[node.op].append(node)
    rows = []
    for definition in tf_definitions():
        graph = probe_tf(definition, folder)
        # The end of an input pipeline is no obstacle, as it is fed.
        if is_missing(graph) or (graph is not None and "y" in graph.inputs):
            continue
        trials = []
        for node in spread([node for node in nodes[definition.name] if node.outputs]):
            inputs = [each.outputs[0] for each in rg.backward_walk(node) if each.op == "Placeholder"]
            trials.append(lowest_opset(node.graph.extract(inputs, node.outputs), folder))
        rows.append([definition.name, tf_gradient(definition, graph), verdict(trials)])
    return section("TensorFlow", ["op", "gradient to", "as ONNX"], rows)


def runs_in_tflite(op):
    """The reader takes the ops of variables apart, and refuses some others for want of operands."""
    x = np.zeros(1, "float32")
    try:
        graph = rg.load(tflite.one_op(op, {"x": x}, {"y": x}))
    except rg.Error:
        return True
    return not is_missing(graph)


def tflite_section():
    ops = sorted(set(tflite.OP_NAMES.values()) - {"CUSTOM", "PLACEHOLDER_FOR_GREATER_OP_CODES"})
    running = [op for op in ops if runs_in_tflite(op)]
    missing = [op for op in ops if op not in running and not op.startswith("STABLEHLO_")]
    return (
        f"\n## TFLite\n\nBeside [two custom ones](tflite.md#ops), {len(running)} built-in ops run: "
        f"{', '.join(running)}.\n\n"
        f"These do not run: {', '.join(missing)}, and the other StableHLO ops.\n"
    )


def write_page():
    with tempfile.TemporaryDirectory() as folder:
        return "".join([HEAD, *onnx_sections(Path(folder)), tf_section(Path(folder)), tflite_section()])


if __name__ == "__main__":
    PAGE.write_text(write_page())
