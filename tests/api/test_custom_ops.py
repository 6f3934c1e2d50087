"""Ops that users register, and kernels."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import regraft as rg
from regraft import ops
from support import assert_close, check_gradients, evaluate
from support.models import load_onnx
from support.onnx_export import run, saved

X = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75]])
SWISH = "g (double[n, 3] x) => (double[n, 3] y) { s = acme.Swish<beta = 2.0>(x) y = Neg(s) }"


@pytest.fixture
def register():
    """Registers an op of the domain `acme`, or with `domain=None` of TensorFlow, until the test ends."""
    registered = []

    def call(op, lowering, domain="acme"):
        registered.append((op, domain))
        rg.register_tf_op(op, lowering) if domain is None else rg.register_onnx_op(domain, op, lowering)

    yield call
    for op, domain in list(registered):
        call(op, None, domain)


def swish(x, beta):
    return x * ops.sigmoid(beta * x)


def numpy_sin(x):
    """Its gradient is made of ops, and so can be differentiated again."""
    return ops.kernel(np.sin, x, x, lambda inputs, _, grads: grads[0] * ops.cos(inputs[0]))


def test_a_lowering_gives_an_op_types_values_and_derivatives_even_after_loading(register):
    graph = load_onnx(SWISH)
    assert (len(graph.obstacles()), graph["s"].dtype) == (1, "unknown")
    with pytest.raises(rg.UnsupportedError, match="register it"):
        graph.run("y", {"x": X})

    register("Swish", swish)
    assert (graph.obstacles(), graph["s"].dtype, graph["s"].shape) == ([], "float64", ("n", 3))
    assert_close(graph.run("y", {"x": X}), -X / (1 + np.exp(-2 * X)))
    check_gradients(graph["y"], {graph["x"]: X})

    register("Swish", lambda x, beta: x + beta)
    assert_close(graph.run("y", {"x": X}), -X - 2)
    register("Swish", None)
    assert len(graph.obstacles()) == 1


def test_a_lowering_sees_omitted_inputs_and_constant_integers_and_works_in_a_subgraph(register):
    def moments(x, unused, axes):
        assert unused is None
        return x.mean(axes.value.tolist()), x.var(axes.value.tolist())

    register("Moments", moments)
    branch = 'b () => (double[] r) { m, v = acme.Moments(x, "", axes) r = Mul(m, v) }'
    source = (
        f"g (double[2, 3] x, bool c) => (double[] y) {{ y = If<then_branch = {branch}, else_branch = {branch}>(c) }}"
    )
    graph = load_onnx(source, axes=np.array([1]))
    assert_close(graph.run("y", {"x": X, "c": True}), X.mean(1) * X.var(1))
    check_gradients(graph["y"], {graph["x"]: X, graph["c"]: True})


def test_a_float_constant_keeps_its_gradient(register):
    register("Swish", swish)
    graph = load_onnx("g () => (double[] y) { y = acme.Swish<beta = 1.0>(x) }", x=np.array(0.0))
    assert graph.run(graph.gradients("y", "x")) == [0.5]


def test_a_lowering_may_graft_a_model_and_replace_an_op_of_the_standard(register):
    inner = load_onnx("g (double[] a) => (double[] b) { b = Cos(a) }")
    register("Sign", lambda x: x.graph.graft(inner, {"a": x})["b"], "ai.onnx")
    graph = load_onnx("g (double[2, 3] x) => (double[2, 3] y) { y = Sign(x) }")
    assert_close(graph.run(graph.gradients("y", "x")[0], {"x": X}), -np.sin(X))


def test_a_lowering_cannot_be_built_from_its_own_op(register):
    inner, graph = load_onnx(SWISH), load_onnx(SWISH)
    register("Swish", lambda x, beta: x.graph.graft(inner, {"x": x})["y"])
    with pytest.raises(rg.Error, match="built from this very op"):
        graph.run("y", {"x": X})


@pytest.mark.parametrize(
    "reader",
    [
        lambda t: ops.take(t, 0, 2),
        lambda t: ops.expand_dims(t, 3),
        lambda t: ops.squeeze(t, 2),
        lambda t: ops.sum(t, 2),
        lambda t: ops.cumsum(t, 2),
        lambda t: ops.argmax(t, 2),
        lambda t: ops.concatenate([t, t], 2),
        lambda t: t[:, :, :1],
    ],
)
def test_a_node_that_was_built_for_a_rank_that_the_file_declared_falsely_is_refused(reader, register):
    graph = load_onnx("g (double[2, 3] x) => (double[2, 3, 1] y) { y = acme.Swish(x) }")
    result = reader(graph["y"])
    register("Swish", lambda x: x[0])
    with pytest.raises(rg.InvalidError, match="out of range"):
        graph.run(result, {"x": X})


def test_a_saved_file_keeps_the_node_unless_it_has_to_be_translated(register):
    register("Swish", swish)
    graph = load_onnx(SWISH.replace("double", "float"))
    assert [node.op_type for node in saved(graph).graph.node] == ["Swish", "Neg"]
    model = saved(graph, outputs={"dx": graph.gradients("y", "x")[0]})
    sigmoid = 1 / (1 + np.exp(-2 * X))
    assert_close(run(model, {"x": X.astype("f")})[0], np.float32(-sigmoid - 2 * X * sigmoid * (1 - sigmoid)))


def tf_model(folder, text):
    placeholder = 'node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_DOUBLE } } }'
    (folder / "model.pbtxt").write_text(placeholder + text)
    return rg.load(folder / "model.pbtxt")


def test_a_tensorflow_op_can_be_registered(register, tmp_path):
    graph = tf_model(
        tmp_path,
        """node { name: "both" op: "SinCos" input: "x" attr { key: "T" value { type: DT_DOUBLE } }
                  attr { key: "_class" value { list { s: "loc:@x" } } } }
           node { name: "y" op: "Sub" input: "both" input: "both:1" }""",
    )
    register("SinCos", lambda x, T: (numpy_sin(x), ops.cos(x).astype(T)), None)
    assert_close(graph.run("y", {"x": X}), np.sin(X) - np.cos(X))
    check_gradients(graph["y"], {graph["x"]: X})


def test_outputs_that_a_function_reads_by_name_are_not_guessed(register, tmp_path):
    graph = tf_model(
        tmp_path,
        """node { name: "y" op: "f" input: "x" }
           library { function {
             signature { name: "f" input_arg { name: "a" type: DT_DOUBLE } output_arg { name: "r" type: DT_DOUBLE } }
             node_def { name: "both" op: "SinCos" input: "a" }
             ret { key: "r" value: "both:cos:0" } } }""",
    )
    register("SinCos", lambda x: (ops.sin(x), ops.cos(x)), None)
    with pytest.raises(rg.UnsupportedError, match="does not say their order"):
        graph.run("y", {"x": X})
    register("SinCos", ops.cos, None)
    assert_close(graph.run("y", {"x": X}), np.cos(X))


@pytest.mark.parametrize(
    ("lowering", "message"),
    [
        (lambda x, beta: 1 / 0, r"ZeroDivisionError: division by zero \(.*test_custom_ops.py, line \d+\)"),
        (lambda x: x, "unexpected keyword argument 'beta'"),
        (lambda x, beta: None, "returns None"),
        (lambda x, beta: [], "gives 0 tensors, but the node has 1 outputs"),
        (lambda x, beta: x.astype("float32"), "output 0 is float32, but the file declares float64"),
        (lambda x, beta: rg.Graph().constant(1.0), "not built from its inputs"),
        (lambda x, beta: x + x.graph.input("extra", (), "float64"), "not fed"),
        (lambda x, beta: x @ x, "cannot multiply"),
    ],
)
def test_a_faulty_lowering_is_an_error_that_names_the_node(lowering, message, register):
    register("Swish", lowering)
    graph = load_onnx("g (double[2, 3] x) => (double[2, 3] y) { y = acme.Swish<beta = 2.0>(x) }")
    with pytest.raises(rg.Error, match=rf"model.onnx: node 'y_node' \(Swish\).*{message}"):
        graph.run("y", {"x": X})


def test_an_interrupted_lowering_leaves_the_types_to_be_inferred_again(register):
    interruptions = [KeyboardInterrupt()]

    def lowering(x, beta):
        if interruptions:
            raise interruptions.pop()
        return x

    graph = load_onnx(SWISH)
    register("Swish", lowering)
    with pytest.raises(KeyboardInterrupt):
        _ = graph["s"].shape
    assert graph["s"].shape == ("n", 3)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_kernel_has_several_results_of_other_types(dynamic):
    def build(x):
        like = [x.sum(1), x.T.astype("int32"), x.astype("float16")]
        return ops.kernel(lambda a, h: (np.median(a, 1), np.argsort(a).T, h * 2), [x, x.astype("float16")], like)

    median, order, halves = evaluate(build, X, dynamic=dynamic)
    assert_close(median, np.median(X, 1))
    assert_close(order, np.argsort(X).T.astype("int32"))
    assert_close(halves, np.float16(X * 2))


def test_a_kernel_takes_its_sizes_from_the_run():
    graph = rg.Graph()
    x = graph.input("x", None, "float64")
    whole, part = numpy_sin(x), numpy_sin(x.flatten()[x.flatten() > 0])
    for value in (X, X[0], -np.abs(X)):
        assert_close(graph.run(whole, {x: value}), np.sin(value))
        assert_close(graph.run(part, {x: value}), np.sin(value[value > 0]))


def test_a_gradient_made_of_ops_serves_every_mode_and_order_in_a_loop():
    graph = rg.Graph()
    x = graph.input("x", (2, 3), "float64")
    y = ops.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, numpy_sin(h)), (0, x))[1]
    check_gradients(y, {x: X})
    assert_close(graph.run(graph.jvp(y, x, 1.0)[0], {x: X}), np.cos(np.sin(X)) * np.cos(X))


def test_a_gradient_may_be_a_kernel_and_one_that_is_missing_is_never_zero():
    def slope(x, grad):
        return grad * np.cos(x)

    graph = rg.Graph()
    x = graph.input("x", (2, 3), "float64")
    y = ops.kernel(np.sin, x, x, lambda inputs, _, grads: ops.kernel(slope, inputs + grads, inputs[0]))
    (first,) = graph.gradients(y, x)
    assert_close(graph.run(first, {x: X}), np.cos(X))
    for derivative in (graph.gradients(first + x, x), graph.jvp(y, x, 1.0)):
        with pytest.raises(rg.UnsupportedError, match="the kernel 'slope', which was given no gradient"):
            graph.run(derivative, {x: X})
    beside = x * ops.stop_gradient(ops.kernel(np.sin, x, x))
    for derivative in (graph.gradients(beside, x), graph.jvp(beside, x, 1.0)):
        assert_close(graph.run(derivative[0], {x: X}), np.sin(X))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.T, r"result 0 must have the shape \[2, 3\], but has \[3, 2\]"),
        (lambda x: None, "returns None"),
        (lambda x: "text", "expected numbers"),
        (lambda x: x[5], r"IndexError: index 5 .*test_custom_ops.py, line \d+"),
    ],
)
def test_a_faulty_kernel_is_an_error_that_names_the_node(function, message, register):
    register("Swish", lambda x, beta: ops.kernel(function, x, x))
    with pytest.raises(rg.Error, match=rf"node 's_node' \(Swish\): the kernel '<lambda>': .*{message}"):
        load_onnx(SWISH).run("y", {"x": X})


def test_bad_kernels_are_refused():
    x = rg.Graph().input("x", (2,))
    for call, message in [
        (lambda: ops.kernel(None, x, x), "expected a function"),
        (lambda: ops.kernel(np.sin, x, []), "at least one output"),
        (lambda: ops.kernel(np.sin, x, x, lambda *_: [x, x]), "2 gradients, but the kernel has 1 inputs"),
        (lambda: x.graph.run(ops.kernel(lambda a: [a], x, [x, x]), {x: [1, 2]}), "1 arrays, but has 2 outputs"),
        (lambda: x.graph.run(ops.kernel(np.sin, x, x.astype("int32")), {x: [1, 2]}), "never rounded"),
        (lambda: rg.register_onnx_op("acme", "", swish), "cannot be empty"),
    ]:
        with pytest.raises(rg.Error, match=message):
            call()


def test_a_kernel_cannot_harm_the_run_through_its_arguments():
    kept = []

    def spoil(x):
        kept.append(x)
        x += 1
        return x

    assert_close(evaluate(lambda x: ops.kernel(spoil, x, x) - x, X), np.ones_like(X))
    gc.collect()
    assert_close(kept[0], X + 1)


@pytest.mark.parametrize("name", ["model.onnx", "model.pb"])
def test_saving_refuses_a_kernel_that_it_would_have_to_translate(name, register, tmp_path):
    register("Swish", lambda x, beta: numpy_sin(x))
    graph = load_onnx(SWISH)
    with pytest.raises(rg.UnsupportedError, match=r"'s_node' \(Swish\): the kernel 'sin' is code"):
        graph.save(tmp_path / name, outputs={"dx": graph.gradients(graph["y"] ** 2, "x")[0]})
    assert not list(tmp_path.iterdir())
    graph.save(tmp_path / "kept.onnx")
    assert onnx.load(tmp_path / "kept.onnx").graph.node[0].op_type == "Swish"


def test_threads_share_a_model_with_python_ops(register):
    register("Swish", lambda x, beta: numpy_sin(x))
    graph = load_onnx(SWISH)
    batches = [np.resize(X, (1 + i % 20, 3)) for i in range(80)]
    with ThreadPoolExecutor(4) as pool:
        for batch, result in zip(batches, pool.map(lambda x: graph.run("y", {"x": x}), batches)):
            assert_close(result, -np.sin(batch))


@pytest.mark.parametrize("kernel", ["slow", "quick"])
def test_python_exits_cleanly_with_ops_registered_and_a_kernel_running(kernel):
    source = f"""
import threading, time
import regraft as rg

started = threading.Event()

def quick(x):
    started.set()
    return x

def slow(x):
    while True:
        time.sleep(quick(0.0001))

def spin():
    while True:
        function(1.0)

rg.register_tf_op("Mine", lambda x: x)
x = rg.Graph().input("x", ())
function = x.graph.compile(rg.ops.kernel({kernel}, x, x), [x])
threading.Thread(target=spin, daemon=True).start()
started.wait()
"""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
