"""Each op that changes state, holds a list or steers the flow, against TensorFlow. They need whole graphs."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import op_def_registry
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tensorflow.python.ops import list_ops

import regraft as rg
from support import assert_close
from support.op_tables import FORMATS, ROW, UPDATE, ops_in
from support.tf_cases.case import raw
from support.tf_models import (
    assert_runs_alike,
    assert_same_state,
    building,
    by_name,
    dense_gradients,
    load,
    load_graph_def,
    run_gradients,
    v1,
)


def ops_of(*families, rows=(ROW, UPDATE)):
    return ops_in([FORMATS / f"tf/lower/{name}.cpp" for name in families], rows)


UPDATES = sorted(ops_of("optimizers", "variables", rows=[UPDATE]))


def random_update(op, rng):
    """Builds the op from its definition, with new variables and random operands and switches."""
    definition = op_def_registry.get(op)
    shape = (5, rng.integers(1, 4))
    is_partial = any(argument.name in ("indices", "begin") for argument in definition.input_arg)
    rows = rng.permutation(5)[:2]
    fixed = {"indices": rows[:, None] if "Nd" in op else rows, "begin": [4], "end": [0], "strides": [-3]}

    def operand(argument):
        if argument.is_ref or argument.type == tf.resource.as_datatype_enum:
            # A mean square must exceed the square of its mean.
            low = 2 if argument.name == "ms" else 0.2
            variable = v1.Variable(rng.uniform(low, low + 0.7, shape), use_resource=not argument.is_ref)
            return variable if argument.is_ref else variable.handle
        if argument.name in ("grad", "delta", "value", "updates"):
            return rng.normal(size=(2, shape[1]) if is_partial else shape)
        return fixed.get(argument.name, np.float64(rng.uniform(0.1, 0.9) * (-1 if argument.name == "lr_power" else 1)))

    switches = [attribute.name for attribute in definition.attr if attribute.type == "bool"]
    return raw(op, *map(operand, definition.input_arg), **{name: bool(rng.integers(2)) for name in switches})


def test_every_update_of_a_variable(rng, tmp_path):
    assert len(UPDATES) > 70
    with building() as session:
        step = tf.group([random_update(op, rng) for op in UPDATES for _ in range(2)])
        graph = load(session, tmp_path)
        graph.run(graph.node(step.name))
        session.run(step)
        assert_same_state(session, graph, 1e-9)


def after(earlier, function, *arguments, **attributes):
    with tf.control_dependencies([earlier]):
        return function(*arguments, **attributes)


def arrays(x, version):
    def use(name, *inputs, **attributes):
        return raw(f"TensorArray{name}{version}", *inputs, **attributes)

    def new(size):
        return tf.nest.flatten(use("", size, dtype=x.dtype, clear_after_read=False))[0]

    rows, parts = new(5), new(2)
    flow = use("Write", rows, 2, x[0] * x[1], use("Scatter", rows, [4, 0, 3, 1], x, 0.0))
    split = use("Split", parts, x, np.int64([1, 3]), 0.0)
    joined, lengths = use("Concat", parts, split, dtype=x.dtype)
    results = [use("Read", rows, 2, flow, dtype=x.dtype), use("Gather", rows, [3, 2], flow, dtype=x.dtype)]
    results += [joined, lengths, use("Size", rows, flow)]
    gradient = tf.nest.flatten(after(flow, use, "Grad", rows, flow, source="test"))[0]
    twice = use("Write", gradient, 1, x[3], use("Write", gradient, 1, x[2], flow))
    results.append(tf.stop_gradient(use("Read", gradient, 1, twice, dtype=x.dtype)))
    return [*results, after(use("Close", new(1)), tf.identity, x)]


def old_arrays(x):
    return [tf.stop_gradient(y) for y in arrays(x, "V2")]


def new_arrays(x):
    return arrays(x, "V3")


def stacks(x):
    results = []
    for version, size in [("", []), ("V2", [-1])]:
        stack = raw(f"Stack{version}", *size, elem_type=x.dtype)
        last = raw(f"StackPush{version}", stack, x)
        last = after(last, raw, f"StackPush{version}", stack, x * x)
        for _ in range(2):
            results.append(last := after(last, raw, f"StackPop{version}", stack, elem_type=x.dtype))
        results.append(after(after(last, raw, f"StackClose{version}", stack), tf.identity, x))
    return [tf.stop_gradient(y) for y in results]


def lists(x):
    rows = list_ops.tensor_list_from_tensor(x, [3])
    rest, last = list_ops.tensor_list_pop_back(list_ops.tensor_list_push_back(rows, x[0] * x[1]), x.dtype)
    written = list_ops.tensor_list_set_item(list_ops.tensor_list_reserve([3], 6, x.dtype), 5, last)
    parts = list_ops.tensor_list_split(x, [-1, 3], [3, 1])
    whole = [
        raw("TensorListResize", rest, 2),
        raw("TensorListScatter", x, [2, 0, 3, 1], [3]),
        raw("TensorListScatterV2", x, [2, 0, 3, 1], [3], 5),
        raw("TensorListScatterIntoExistingList", written, x, [4, 0, 2, 1]),
        list_ops.tensor_list_push_back(list_ops.empty_tensor_list([3], x.dtype), last),
    ]
    return [
        *(list_ops.tensor_list_stack(each, x.dtype, element_shape=[3]) for each in whole),
        list_ops.tensor_list_get_item(rows, 2, x.dtype),
        list_ops.tensor_list_gather(rows, [3, 1], x.dtype),
        list_ops.tensor_list_length(rest),
        list_ops.tensor_list_element_shape(rest, tf.int32),
        list_ops.tensor_list_concat(parts, x.dtype),
        *raw("TensorListConcat", parts, element_dtype=x.dtype),
    ]


def nest(x, change=lambda h: h):
    def iteration(i, h):
        h = tf.cond(h[0, 0] > h[0, 1], lambda: tf.sin(change(h)) * h, lambda: h + 1)
        return i + 1, tf.switch_case(i, [lambda: change(h) * h, lambda: -h])

    return [tf.while_loop(lambda i, h: i < 3, iteration, [0, x])[1]]


def frames(x):
    function = tf.function(nest, input_signature=[tf.TensorSpec(x.shape, x.dtype, "x")]).get_concrete_function()
    frozen = convert_variables_to_constants_v2(function).graph.as_graph_def()
    return tf.import_graph_def(frozen, {"x": x}, ["Identity:0"])


def functions(x):
    def checked(h):
        return after(raw("Assert", tf.size(h) > 0, [h]), tf.identity, h)

    return [*tf.function(nest)(x), *tf.function(nest)(x, checked)]


def optionals(x):
    """The derivative of a branch has the other branch give stand-ins for what it keeps."""
    (slope,) = tf.gradients(tf.cond(x[0, 0] > 0, lambda: tf.sin(x * x), lambda: x), x)
    branch = tf.function(lambda: raw("FakeParam", dtype=x.dtype, shape=[])).get_concrete_function()
    other = tf.function(lambda: tf.constant(2, x.dtype)).get_concrete_function()
    for each in (branch, other):
        each.add_to_graph()
    (two,) = raw("If", tf.size(x) > 0, [], Tout=[x.dtype], then_branch=other, else_branch=branch)
    return [tf.stop_gradient(slope * two)]


def references(x):
    reference = v1.Variable(np.float64([1, 2, 3]), use_resource=False).op.outputs[0]
    last = tf.while_loop(lambda i, _: i < 2, lambda i, v: (i + 1, raw("RefIdentity", v)), [0, reference])[1]
    scratch = raw("TemporaryVariable", shape=[3], dtype=x.dtype, var_name="scratch")
    total = raw("AssignAdd", raw("Assign", scratch, x[0]), x[1])
    results = [last * 2, raw("DestroyTemporaryVariable", total, var_name="scratch")]
    return [*map(tf.stop_gradient, results), raw("IsVariableInitialized", reference)]


def resources(x):
    variable = v1.Variable(np.float64([1, 2, 3]), use_resource=True)
    return [after(raw("DisableCopyOnRead", variable.handle), variable.read_value) * x, variable.is_initialized()]


def leaves(x):
    waits = tf.group(raw("ControlTrigger"), tf.print("", output_stream="file:///dev/null"), raw("NoOp"))
    words = raw("StringFormat", [tf.size(x)], template="{}", placeholder="{}")
    printed = raw("Print", x, [words], first_n=0)
    return [after(waits, tf.multiply, printed, raw("PlaceholderWithDefault", x[0], shape=[3]))]


# With the version of control flow that each is built in.
PROGRAMS = {
    **dict.fromkeys([old_arrays, new_arrays, stacks, frames, references, leaves], 1),
    **dict.fromkeys([lists, functions, optionals, resources], 2),
}
LAST_PRODUCER_WITH_RETIRED_OPS = 22


def build(program):
    if program is old_arrays:
        tf.import_graph_def(v1.GraphDef(versions={"producer": LAST_PRODUCER_WITH_RETIRED_OPS}))
    x = raw("PlaceholderV2" if program is old_arrays else "Placeholder", dtype=tf.float64, shape=[4, 3])
    return x, program(x)


@pytest.mark.parametrize("program", PROGRAMS)
def test_values_and_gradients(program, rng, tmp_path):
    with building(PROGRAMS[program]) as session:
        x, ys = build(program)
        loss = tf.add_n([tf.reduce_sum(tf.sin(y)) for y in ys if y.dtype.is_floating])
        graph = load(session, tmp_path)
        # TensorFlow cannot differentiate frames that it has imported, so it builds them again.
        (gradient,) = dense_gradients(tf.sin(nest(x)) if program is frames else loss, [x])
        value = rng.normal(size=(4, 3))
        for feeds in [{x: value}, {x: -value}]:
            assert_runs_alike(session, graph, ys, feeds)
            (actual,) = run_gradients(graph, graph[loss.name], [graph[x.name]], by_name(feeds))
            assert_close(actual, session.run(gradient, feeds))


def test_the_first_version_of_a_variable(tmp_path):
    with building() as session:
        variable = raw("Variable", shape=[2], dtype=tf.float32)
        session.run(raw("Assign", variable, [1.5, 2.0]))
        checkpoint = v1.train.Saver({variable.op.name: variable}).save(
            session, str(tmp_path / "values"), write_meta_graph=False
        )
        y = raw("AssignAdd", variable, [1.0, 3.0]) * 2
        assert_runs_alike(session, load_graph_def(session.graph.as_graph_def(), tmp_path, checkpoint=checkpoint), [y])


def test_every_structural_op_has_a_case():
    tested = {"Variable", *UPDATES}
    for program, control_flow in PROGRAMS.items():
        with building(control_flow) as session:
            build(program)
            graph_def = session.graph.as_graph_def()
        for nodes in [graph_def.node, *(function.node_def for function in graph_def.library.function)]:
            tested |= {node.op for node in nodes}
    assert not ops_of("arrays", "control_flow", "leaves", "lists", "optimizers", "variables") - tested


@pytest.mark.parametrize("control_flow", [1, 2])
@pytest.mark.parametrize(
    "use",
    [
        lambda array, i: array.read(i),
        lambda array, i: array.write(i, 1.0).read(0),
        lambda array, i: array.gather([0, i]),
        lambda array, i: array.scatter([i], [1.0]).read(0),
    ],
    ids=["read", "write", "gather", "scatter"],
)
def test_a_negative_position_is_refused(use, control_flow, tmp_path):
    with building(control_flow) as session:
        position = v1.placeholder("int32", [], "i")
        y = use(tf.TensorArray("float32", 3, element_shape=[], clear_after_read=False).write(0, 5.0), position)
        graph = load(session, tmp_path)
        assert_runs_alike(session, graph, [y], {position: 2})
        with pytest.raises(tf.errors.InvalidArgumentError):
            session.run(y, {position: -1})
    with pytest.raises(rg.InvalidError, match=r"model.pb: node .*\(Tensor(Array|List).*an index is negative"):
        graph.run(y.name, {"i": -1})
