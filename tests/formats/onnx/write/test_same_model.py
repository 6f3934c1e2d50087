"""A model that came from ONNX is written back as it was, as far as what was done to it allows."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import regraft as rg
from regraft import ops
from support.compare import assert_close
from support.onnx_export import nodes_of, op_counts, opset_of, run, saved
from support.onnx_models import load, parse

W = np.arange(6, dtype="float32").reshape(3, 2) / 7
X = np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3)
# Field 999, as a newer version of the format might add it.
UNKNOWN_FIELD = b"\xba\x3e\x03new"


def rich(opset=17):
    """Has a function, a loop that captures, an op of another domain, a default input and all kinds of metadata."""
    model = parse(
        f"""net (float[batch, 3] x, float[3, 2] w) => (float[batch, 2] y) <float[batch, 2] h> {{
            [project] h = MatMul(x, w)
            [act] a = local.Scaled <by = 3.0> (h)
            iterations = Constant <value_int = 2> ()
            [loop] summed = Loop(iterations, , a) <body = b (int64 i, bool c, float[] s) => (bool c, float[] t) {{
                t = Add(s, h)
            }}>
            [custom] y = com.microsoft.QuickGelu <alpha = 1.5> (summed)
        }}
        <domain: "local", opset_import: ["": {opset}]>
        Scaled <by> (u) => (v) {{
            k = Constant <value_float: float = @by> ()
            v = Mul(u, k)
        }}""",
        opset,
        w=W,
    )
    model.producer_name, model.doc_string, model.model_version = "someone", "about the model", 7
    helper.set_model_props(model, {"licence": "none"})
    graph = model.graph
    for message in (graph, graph.node[0], graph.input[0], graph.output[0], graph.initializer[0]):
        message.doc_string = "about this part"
    for message in (model, graph, graph.node[1], graph.initializer[0], model.functions[0]):
        message.MergeFromString(UNKNOWN_FIELD)
    return model


def test_a_model_comes_back_equal():
    assert saved(load(rich())).SerializeToString() == rich().SerializeToString()


def test_a_scope_comes_back_equal():
    host = rg.Graph()
    host.outputs["m/y"] = host.graft(load(rich()), scope="m")["y"]
    assert saved(host, scope="m").SerializeToString() == rich().SerializeToString()


def test_two_grafts_keep_their_nodes_and_share_a_function():
    host, model = rg.Graph(), load(rich())
    x = host.input("t", ("batch", 3))  # The name of a value inside the loop.
    first, second = (host.graft(model, {"x": x}, scope=scope) for scope in "ab")
    host.assign(second["w"], -W)
    result = saved(host, outputs={"p": first["y"], "q": second["y"]}, inputs={"t": x})
    assert op_counts(result) == op_counts(rich()) + op_counts(rich())
    assert {"a/project", "b/project", "b/custom"} <= {node.name for node in result.graph.node}
    assert (list(result.functions), opset_of(result)) == (list(rich().functions), 17)
    for actual, w in zip(run(result, {"t": X}), (W, -W)):
        assert_close(actual, run(rich(), {"x": X, "w": w})[0])


def test_functions_of_one_name_and_two_meanings_stay_apart():
    other = rich()
    other.functions[0].node[1].op_type = "Sub"
    host = rg.Graph()
    x = host.input("x", ("batch", 3))
    outputs = {scope: host.graft(load(m), {"x": x}, scope=scope)["y"] for scope, m in [("a", rich()), ("b", other)]}
    for actual, model in zip(run(saved(host, outputs=outputs), {"x": X}), (rich(), other)):
        assert_close(actual, run(model, {"x": X})[0])


def test_an_edit_changes_only_what_was_edited():
    graph = load(rich())
    graph.replace(graph["h"], ops.tanh(graph["h"]))
    result = saved(graph)
    assert op_counts(result) - op_counts(rich()) == {"Tanh": 1}
    assert (opset_of(result), result.metadata_props, result.functions) == (17, rich().metadata_props, rich().functions)
    h = 5 * np.tanh(X @ W)
    assert_close(run(result, {"x": X})[0], h / (1 + np.exp(-1.5 * h)))


def test_declared_shapes_that_an_edit_made_false_are_dropped():
    graph = load(parse("g (float[4, 3] x) => (float[4, 3] y) <float[4, 3] b> { a = Neg(x)  b = Exp(a)  y = Abs(b) }"))
    graph.replace(graph["a"], graph["a"][:2])
    result = saved(graph)
    assert not result.graph.value_info
    assert [dim.dim_value for dim in result.graph.output[0].type.tensor_type.shape.dim] == [2, 3]


OLD = """g (float[N, 2, 3] x) => (float[N, 6] y) {
    [leak] a = LeakyRelu <alpha = 0.3> (x)
    [soft] b = Softmax(a)
    y = Flatten(b)
}"""


@pytest.mark.parametrize(("own", "wanted"), [(7, None), (11, None), (11, 9), (11, 13), (7, 28), (21, 12)])
def test_another_opset_keeps_the_meaning(own, wanted):
    model, feeds = parse(OLD, own), {"x": X.reshape(2, 2, 3)}
    result = saved(load(model), opset=wanted)
    assert opset_of(result) == (wanted or own)
    assert op_counts(result)["LeakyRelu"] == op_counts(result)["Softmax"] == 1
    assert_close(run(result, feeds)[0], run(model, feeds)[0])


@pytest.mark.parametrize(("own", "expected"), [(11, 18), (21, 21)])
def test_a_backward_pass_gets_at_least_the_default_opset(own, expected):
    graph = load(parse(OLD, own))
    (dx,) = graph.gradients(graph["y"], graph["x"])
    assert opset_of(saved(graph)) == own
    assert opset_of(saved(graph, outputs={"dx": dx})) == expected


def test_an_edit_that_needs_a_newer_opset_gets_the_default():
    graph = load(parse(OLD, 9))
    graph.outputs["z"] = ops.cumsum(graph["y"], 1)
    assert opset_of(saved(graph)) == 18


def test_an_unknown_op_moves_to_a_newer_opset_only():
    graph = load(parse('g (string[N] s) => (bool[N] y) { [match] y = RegexFullMatch <pattern = "a+"> (s) }', 20))
    assert run(saved(graph, opset=22), {"s": np.array(["aa", "b"], object)})[0].tolist() == [True, False]
    with pytest.raises(rg.UnsupportedError, match=r"'match'.*cannot convert it to opset 18; the lowest .* is 20"):
        saved(graph, opset=18)


def test_old_initializers_are_inputs_only_while_the_format_demands_it():
    model = parse("g (float[3, 2] w, float[4, 3] x) => (float[4, 2] y) { y = MatMul(x, w) }", 8, w=W)
    model.ir_version = 3
    assert saved(load(model)) == model
    assert [value.name for value in saved(load(model), opset=13).graph.input] == ["x"]


def test_assigned_constants_and_every_kind_of_stored_tensor():
    model = parse(
        """g () => (float[2] a, float[2] b, float[2, 2] c, float[3] d) {
            a = Constant <value_floats = [1.0, 2.0]> ()
            b = Constant <value = float[2] {3, 4}> ()
            c = Identity(sparse)
            d = Cast <to = 1> (nibbles)
        }""",
        21,
    )
    model.graph.initializer.append(helper.make_tensor("nibbles", TensorProto.INT4, [3], [-8, 7, -1]))
    parts = numpy_helper.from_array(np.float32([5]), "sparse"), numpy_helper.from_array(np.int64([3]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 2]))
    graph = load(model)
    for name, value in [("a", [9, 8]), ("b", [7, 6]), ("sparse", [[0, 1], [2, 0]])]:
        graph.assign(graph[name], np.float32(value))
    result = saved(graph, full_check=False)
    assert len(result.graph.sparse_initializer) == 1
    assert [value.tolist() for value in run(result, {})] == [[9, 8], [7, 6], [[0, 1], [2, 0]], [-8, 7, -1]]


@pytest.mark.parametrize(
    "node",
    [
        "y = Affine<alpha=2.0, beta=1.0>(x)",
        "y = ImageScaler<scale=2.0, bias=[1.0]>(x)",
        "y = Crop<border=[1, 0, 0, 1]>(x)",
        "y = ScaledTanh<alpha=2.0, beta=0.5>(x)",
        "y = ParametricSoftplus<alpha=2.0, beta=0.5>(x)",
        "y = Scale<scale=2.0>(x)",
    ],
)
def test_an_experimental_op_is_spelt_out_in_the_opsets_that_dropped_it(node):
    model = parse(f"g (float[1, 1, 4, 3] x) => (float[1, 1, ?, ?] y) {{ {node} }}", 9)
    result, feeds = saved(load(model), opset=18), {"x": X[None, None]}
    assert model.graph.node[0].op_type not in op_counts(result)
    assert_close(run(result, feeds)[0], run(model, feeds)[0])


def test_an_optional_input_is_kept_or_refused():
    model = parse("g (optional(float[2]) o) => (float[2] y) { x = OptionalGetElement(o)  y = Neg(x) }")
    assert saved(load(model)) == model
    with pytest.raises(rg.UnsupportedError, match="an optional input can only be read"):
        saved(load(model), opset=16)


def test_an_optional_output_is_kept_or_refused():
    model = parse("g (float[2] x) => (optional(float[2]) o, float[2] y) { y = Neg(x)  o = Optional(y) }")
    graph = load(model)
    assert saved(graph) == model
    with pytest.raises(rg.UnsupportedError, match=r"\(Optional\): an optional output .* leave 'o' out"):
        saved(graph, opset=16)
    assert run(saved(graph, opset=16, outputs={"y": "y"}), {"x": np.float32([1, 2])})[0].tolist() == [-1, -2]


def test_external_data_inside_subgraphs_comes_along(tmp_path):
    model = parse(
        """g (bool c) => (float[2] y) {
            y = If(c) <then_branch = t () => (float[2] a) <float[2] k = {0, 0}> { a = Neg(k) },
                       else_branch = e () => (float[2] b) { b = Constant <value = float[2] {0, 0}> () }>
        }"""
    )
    branches = [attribute.g for attribute in model.graph.node[0].attribute]
    branches[0].initializer[0].CopyFrom(numpy_helper.from_array(np.float32([1, 2]), "k"))
    branches[1].node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(np.float32([3, 4])))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True)
    result = saved(rg.load(tmp_path / "m.onnx"))
    assert [run(result, {"c": c})[0].tolist() for c in (True, False)] == [[-1, -2], [3, 4]]
    assert [node.op_type for node in nodes_of(result.graph)] == ["If", "Neg", "Constant"]


def test_edited_attributes_are_saved():
    model = parse("""net (float[2, 2] x) => (float[2, 2] y) {
        [leak] a = LeakyRelu <alpha = 0.5> (x)
        [product] b = Gemm <transA = 1> (a, x)
        [plain] y = Elu(b)
    }""")
    graph = load(model)
    graph.set_attr(graph.node("leak"), "alpha", 0.25)
    graph.remove_attr(graph.node("product"), "transA")
    graph.set_attr(graph.node("plain"), "alpha", 3.0)
    x = np.array([[-4, 2], [-1, -3]], "float32")
    product = np.where(x < 0, x / 4, x) @ x
    assert_close(run(saved(graph), {"x": x})[0], np.where(product < 0, 3 * np.expm1(product), product))


def test_the_attributes_of_a_call_cannot_be_edited():
    graph = load(rich())
    with pytest.raises(rg.UnsupportedError, match="calls a function"):
        graph.set_attr(graph.node("act"), "by", 2.0)
