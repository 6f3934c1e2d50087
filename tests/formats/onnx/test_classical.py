"""The ops of ai.onnx.ml against onnxruntime: values, gradients, training, saving and converting."""

import numpy as np
import onnx
import onnx.reference
import pytest
from onnx import helper, numpy_helper

import regraft as rg
from support import onnx_export
from support.compare import assert_close
from support.exports import assert_converts
from support.onnx_models import assert_matches_onnxruntime, load, one_node, refusal, run, run_onnxruntime

RNG = np.random.default_rng(0)
FEATURES = 4
X = RNG.normal(size=(9, FEATURES)).astype("float32")
# On the thresholds, and missing.
STEPS = RNG.choice([-np.inf, -1, -0.5, 0, 0.5, 1, np.inf, np.nan], (60, FEATURES)).astype("float32")
COUNTS = RNG.integers(0, 5, (60, FEATURES)).astype("float32")
MODES = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]


def floats(count, low=-1.0, high=1.0):
    return RNG.uniform(low, high, count).tolist()


def case(op, *arrays, version=3, **attributes):
    arrays = list(arrays) or [X]
    model, feeds = one_node(f"ai.onnx.ml.{op}", arrays, outputs=2 if "Classifier" in op else 1, **attributes)
    model.opset_import[1].version = version
    return model, feeds


def trees(voted, count, votes, modes=MODES[:1], depth=4):
    """Ragged random trees. `votes(tree)` gives the targets and the weights of a leaf."""
    nodes, cast = [], []

    def grow(tree, first, level):
        node = [tree, len(nodes) - first, "LEAF", 0, 0.0, 0, 0, 0]
        nodes.append(node)
        if level == depth or RNG.random() < 0.2:
            cast.extend((tree, node[1], *vote) for vote in votes(tree))
        else:
            node[2:6] = RNG.choice(modes), RNG.integers(FEATURES), RNG.choice([-1, 0, 0.5]), RNG.integers(2)
            node[6:] = grow(tree, first, level + 1), grow(tree, first, level + 1)
        return node[1]

    for tree in range(count):
        grow(tree, len(nodes), 0)
    names = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids falsenodeids"
    attributes = {f"nodes_{name}": np.array(column).tolist() for name, column in zip(names.split(), zip(*nodes))}
    columns = zip(["treeids", "nodeids", "ids", "weights"], zip(*cast))
    return attributes | {f"{voted}_{name}": list(column) for name, column in columns}


def to_all(targets, low=-1.0):
    return lambda _: enumerate(floats(targets, low))


def to_one(targets):
    return lambda tree: [(tree % targets, *floats(1))]


def regressor(x, targets, votes, count=11, modes=MODES, **more):
    return case("TreeEnsembleRegressor", x, n_targets=targets, **trees("target", count, votes, modes), **more)


def classifier(classes, votes, count=6, **more):
    labels = list(range(5, 5 + classes))
    return case("TreeEnsembleClassifier", X, classlabels_int64s=labels, **trees("class", count, votes), **more)


def new_ensemble(x, **more):
    def tensor(values, dtype=x.dtype):
        return numpy_helper.from_array(np.array(values, dtype))

    return case(
        "TreeEnsemble",
        x,
        version=5,
        n_targets=2,
        tree_roots=[0, 3],
        nodes_modes=tensor([6, 1, 6, 3], "uint8"),
        nodes_featureids=[0, 1, 2, 3],
        nodes_splits=tensor([0, 0.5, 0, -0.5]),
        nodes_missing_value_tracks_true=[0, 1, 1, 0],
        membership_values=tensor([4, 1, 2, np.nan, 3, np.nan]),
        nodes_truenodeids=[1, 0, 2, 4],
        nodes_trueleafs=[0, 1, 1, 1],
        nodes_falsenodeids=[2, 1, 3, 5],
        nodes_falseleafs=[0, 1, 1, 1],
        leaf_targetids=[0, 1, 1, 0, 0, 1],
        leaf_weights=tensor(floats(6)),
        **more,
    )


def svc(classes, kernel, has_probabilities=False, **more):
    counts, duels = [2, 3, 1, 2][:classes], classes * (classes - 1) // 2
    if has_probabilities:
        more |= {"prob_a": floats(duels, -3, -1), "prob_b": floats(duels)}
    return case(
        "SVMClassifier",
        classlabels_ints=[7, 3, 9, 1][:classes],
        vectors_per_class=counts,
        support_vectors=floats(sum(counts) * FEATURES),
        coefficients=floats(sum(counts) * (classes - 1)),
        rho=floats(duels, -0.2, 0.2),
        kernel_type=kernel,
        kernel_params=[0.3, 0.5, 3.0],
        **more,
    )


def linear(rows, labels, transform):
    weights = {"coefficients": floats(rows * FEATURES), "intercepts": floats(rows)}
    return case("LinearClassifier", classlabels_ints=labels, post_transform=transform, multi_class=1, **weights)


SVR = {"n_supports": 3, "support_vectors": floats(12), "coefficients": floats(3), "rho": [0.1], "kernel_type": "RBF"}
FAR = {"support_vectors": (X[:3] + np.c_[[900, 0, -900]]).ravel().tolist(), "kernel_params": [1.0, 0.0, 3.0]}
IDS = np.int64([[3, -2, 10**9], [0, 4, 3]])

SMOOTH = {
    "scaler": case("Scaler", offset=floats(4), scale=floats(4)),
    **{f"normalizer {norm}": case("Normalizer", X + 1, norm=norm) for norm in ("MAX", "L1", "L2")},
    "regressor": case("LinearRegressor", coefficients=floats(8), intercepts=floats(2), targets=2),
    "regressor without intercept": case("LinearRegressor", coefficients=floats(4)),
    **{f"classifier {how}": linear(3, [4, 0, 2], how) for how in ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO")},
    **{f"one score {how}": linear(1, [4, 2], how) for how in ("NONE", "LOGISTIC")},
    **{f"svc {kernel}": svc(4, kernel) for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID")},
    "binary svc": svc(2, "RBF"),
    "binary svc probabilities": svc(2, "RBF", True),
    "svc probabilities": svc(4, "RBF", True),
    "svr": case("SVMRegressor", kernel_params=[0.4, 0.0, 3.0], **SVR),
    "linear svr": case("SVMRegressor", coefficients=floats(4), rho=[0.3], kernel_params=[0.0, 0.0, 0.0]),
}
TREES = {
    **{f"trees {mode}": regressor(STEPS, 1, to_one(1), modes=[mode], base_values=[0.5]) for mode in MODES},
    **{
        f"trees {how} {name}": regressor(STEPS, 3, votes, 3, aggregate_function=how)
        for how in ("AVERAGE", "MIN", "MAX")
        for name, votes in [("all", to_all(3)), ("one", to_one(2))]
    },
    "trees on doubles": regressor(STEPS.astype("float64") + 1e-12, 1, to_one(1)),
    "many rows": regressor(np.tile(STEPS, (20, 1)), 2, to_all(2)),
    "many rows, boosted": regressor(np.tile(STEPS, (20, 1)), 3, to_one(3)),
    "forest": classifier(3, to_all(3, 0)),
    "binary forest": classifier(2, lambda _: [(0, *floats(1, 0, 1 / 6))]),
    "boosted": classifier(3, to_one(3), post_transform="SOFTMAX", base_values=floats(3)),
    "binary boosted": classifier(2, to_one(1), post_transform="LOGISTIC", base_values=[0.2]),
    "binary margins": classifier(2, to_one(1)),
    "new ensemble": new_ensemble(COUNTS),
    "new ensemble on doubles": new_ensemble(COUNTS.astype("float64"), aggregate_function=0),
}
OTHERS = {
    "scaler of integers": case("Scaler", IDS, offset=[1.0], scale=[0.5]),
    "normalizer of zeros": case("Normalizer", 0 * X, norm="L2"),
    "binarizer": case("Binarizer", threshold=0.25),
    "imputer": case("Imputer", STEPS, imputed_value_floats=floats(4), replaced_value_float=np.nan),
    "imputer of integers": case("Imputer", IDS, imputed_value_int64s=[7], replaced_value_int64=3),
    "encoder": case("LabelEncoder", IDS, keys_int64s=[10**9, 3, -2], values_floats=floats(3), default_float=9.0),
    "encoder of floats": case(
        "LabelEncoder", STEPS, version=4, keys_floats=[0.5, np.nan, -1.0], values_int64s=[3, 4, 5]
    ),
    "one-hot": case("OneHotEncoder", IDS, cats_int64s=[4, 3, 1]),
    "one-hot of floats": case("OneHotEncoder", 2 * X, cats_int64s=[0, 1]),
    "extractor": case("ArrayFeatureExtractor", X, np.int64([[3], [0]])),
    "extractor of a vector": case("ArrayFeatureExtractor", IDS[0], np.int64([2, 2, 0])),
    "vectorizer": case("FeatureVectorizer", X, X[:, :1], inputdimensions=[3, 2]),
    "one class": case("SVMRegressor", kernel_params=[0.1, 0.0, 3.0], one_class=1, **SVR),
    "features that were never scaled": case("SVMRegressor", X + 900, **SVR | FAR),
    "distances": one_node("com.microsoft.CDist", [X, X[:3] + 0.5], metric="euclidean"),
}
CASES = SMOOTH | TREES | OTHERS


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnxruntime_and_is_saved_as_it_was(name):
    model, feeds = CASES[name]
    assert_matches_onnxruntime(model, feeds)
    saved = onnx.load_from_string(load(model).to_bytes("onnx")).graph
    assert (list(saved.node), list(saved.initializer)) == (list(model.graph.node), [])


def test_the_new_ensemble_follows_the_standard_where_onnxruntime_does_not():
    """That loses fractions and missing values in a set, and takes code 1 for the logistic."""
    model, feeds = new_ensemble(STEPS + 1)
    (scores,) = onnx.reference.ReferenceEvaluator(model).run(None, feeds)
    model.graph.node[0].attribute.append(helper.make_attribute("post_transform", 1))
    assert_close(run(model, feeds)[0], np.exp(scores) / np.exp(scores).sum(1, keepdims=True))


def test_the_probit_is_the_quantile_of_the_normal_distribution():
    model, feeds = case("LinearRegressor", np.float32([[0.5], [0.975]]), coefficients=[1.0], post_transform="PROBIT")
    assert_close(run(model, feeds)[0], np.float32([[0], [1.959964]]))


@pytest.mark.parametrize("name", [*SMOOTH, "many rows", "many rows, boosted", "trees MAX all", "new ensemble"])
def test_gradients_are_the_slopes_of_onnxruntime(name, rng):
    """The weights move in a file that is saved again."""
    model, feeds = CASES[name]
    graph = load(model)
    y = list(graph.outputs.values())[-1]
    seed = rng.normal(size=y.shape).astype("float32") / y.shape[0]
    for x in [*graph.weights.values(), *([graph["x0"]] if name in SMOOTH else [])]:
        start = x.value if x.name in graph.weights else feeds[x.name]
        direction = rng.uniform(-1, 1, start.shape).astype("float32")

        def loss(step, x=x, start=start, direction=direction):
            if x.name in feeds:
                return np.sum(seed * run_onnxruntime(model, {x.name: start + step * direction})[-1])
            graph.assign(x, start + step * direction)
            moved = onnx.load_from_string(graph.to_bytes("onnx"))
            graph.assign(x, start)
            return np.sum(seed * run_onnxruntime(moved, feeds)[-1])

        gradient = graph.run(graph.gradients(y, x, graph.constant(seed))[0], feeds)
        # An SVM's probabilities jump where their iteration takes another step, which may be on one side.
        slopes = [(loss(step) - loss(0)) / step for step in (1e-3, -1e-3)]
        assert any(np.sum(gradient * direction) == pytest.approx(slope, rel=1e-2, abs=1e-3) for slope in slopes)
    assert len(graph.weights) > 0 or name.startswith(("scaler", "normalizer"))


@pytest.mark.parametrize(
    "name", ["classifier SOFTMAX", "svc probabilities", "forest", "boosted", "trees BRANCH_EQ", "encoder", "imputer"]
)
def test_converts(name, tmp_path):
    model, feeds = CASES[name]
    graph = load(model)
    expected = dict(zip(graph.outputs, run_onnxruntime(model, feeds)))
    assert_converts(graph, feeds, expected, tmp_path, ["saved_model", "tflite", "stablehlo"])
    assert_converts(graph.lower(), feeds, expected, tmp_path, ["onnx"])


def pipeline(labels, transform="SOFTMAX"):
    """As skl2onnx writes one by default."""
    kind = "strings" if isinstance(labels[0], str) else "ints"
    element = onnx.TensorProto.STRING if kind == "strings" else onnx.TensorProto.INT64
    weights = {"coefficients": floats(12), "intercepts": floats(3), f"classlabels_{kind}": labels}

    def node(op, inputs, outputs, **attributes):
        return helper.make_node(op, inputs, outputs, op, domain="ai.onnx.ml", **attributes)

    nodes = [
        node("Scaler", ["x"], ["z"], offset=floats(4), scale=floats(4, 1, 2)),
        node("LinearClassifier", ["z"], ["label", "scores"], post_transform=transform, **weights),
        helper.make_node("Identity", ["label"], ["output_label"]),
        node("Normalizer", ["scores"], ["probabilities"], norm="L1"),
        node("ZipMap", ["probabilities"], ["maps"], **{f"classlabels_{kind.replace('ints', 'int64s')}": labels}),
    ]
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(element, helper.make_tensor_type_proto(1, None)))
    outputs = [helper.make_tensor_value_info("output_label", element, [None]), helper.make_value_info("maps", maps)]
    graph = helper.make_graph(nodes, "pipeline", [helper.make_tensor_value_info("x", 1, [None, 4])], outputs)
    imports = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.ml", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=imports)


def as_matrix(maps, labels):
    return np.float32([[row[label] for label in labels] for row in maps])


@pytest.mark.parametrize("labels", [[4, 0, 2], ["setosa", "versicolor", "virginica"]], ids=["integers", "strings"])
def test_a_pipeline_is_trained_and_saved_with_its_maps(labels):
    model = pipeline(labels)
    graph = load(model)
    assert_close(graph.run("maps", {"x": X}), as_matrix(run_onnxruntime(model, {"x": X})[1], labels))
    shapes = {name: weight.shape for name, weight in graph.weights.items()}
    assert shapes == {"LinearClassifier.coefficients": (3, 4), "LinearClassifier.intercepts": (3,)}

    classes = X[:, :3].argmax(1)
    step = rg.optim.Adam(0.2).minimize(-rg.ops.log(graph["maps"][np.arange(len(X)), classes]).mean())
    for _ in range(60):
        graph.run(step, {"x": X})
    saved = onnx_export.saved(graph, full_check=False)
    assert [node.op_type for node in saved.graph.node] == [node.op_type for node in model.graph.node]
    predicted, maps = run_onnxruntime(saved, {"x": X})
    assert list(predicted) == [labels[i] for i in classes]
    assert_close(graph.run("maps", {"x": X}), as_matrix(maps, labels))

    graph.replace(graph["scores"], graph["scores"] ** 2)
    _, maps = run_onnxruntime(onnx_export.saved(graph, full_check=False), {"x": X})
    assert_close(graph.run("maps", {"x": X}), as_matrix(maps, labels))


def test_a_simplified_pipeline_still_gives_maps():
    model = pipeline([7, 3, 5])
    graph = load(model)
    graph.simplify()
    _, maps = run_onnxruntime(onnx_export.saved(graph, full_check=False), {"x": X})
    assert_close(as_matrix(maps, [7, 3, 5]), graph.run("maps", {"x": X}))


def test_a_scaler_that_is_spelt_out_is_not_trained():
    text = """
    <ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 1]>
    line (float[n, 2] x) => (float[n, 1] y) <float[2] a = {0.5, 0.2}, float[2] b = {0.3, 0.7}> {
        scaled = Mul(x, a)
        moved = Add(scaled, b)
        [fit] y = ai.onnx.ml.LinearRegressor<coefficients = [2.0, -1.0], intercepts = [0.5]>(moved)
    }
    """
    assert list(rg.load(onnx.parser.parse_model(text)).weights) == ["fit.coefficients", "fit.intercepts"]


def test_a_scaler_before_scikit_learns_layers_is_not_trained():
    text = """
    <ir_version: 10, opset_import: ["": 18], producer_name: "skl2onnx">
    mlp (float[n, 2] x) => (float[n, 2] y)
    <float[2] a = {0.5, 0.2}, float[2] b = {0.3, 0.7}, float[2, 2] w = {1, 2, 3, 4}, float[1, 2] c = {5, 6}> {
        scaled = Mul(x, a)
        moved = Add(scaled, b)
        product = MatMul(moved, w)
        y = Add(product, c)
    }
    """
    assert list(rg.load(onnx.parser.parse_model(text)).weights) == ["w", "c"]
    assert list(rg.load(onnx.parser.parse_model(text.replace("skl2onnx", "other"))).weights) == ["a", "b", "w", "c"]


def test_leaves_that_hold_their_own_numbers_are_not_trained():
    model = regressor(X, 1, to_all(1))[0]
    assert rg.load(model).weights
    (output,) = model.graph.output
    model.graph.node.append(helper.make_node("Cast", [output.name], ["leaf"], to=onnx.TensorProto.INT64))
    output.CopyFrom(helper.make_tensor_value_info("leaf", onnx.TensorProto.INT64, None))
    assert not rg.load(model).weights


def test_a_cross_entropy_takes_the_results_for_probabilities():
    models = [(pipeline([0, 1, 2], how), {"x": X}) for how in ("SOFTMAX", "LOGISTIC")]
    for model, feeds in [*models, CASES["binary boosted"], CASES["svc probabilities"]]:
        graph = load(model)
        expected = -np.log([row[1] for row in run_onnxruntime(model, feeds)[1]], dtype="float32").mean()
        loss = rg.losses.softmax_cross_entropy(
            graph.constant(np.ones(len(X), "int64")), list(graph.outputs.values())[1]
        )
        assert_close(graph.run(loss, feeds), expected)


def test_coefficients_that_an_op_cannot_hold_are_saved_in_standard_ops():
    """A forest of two classes means something else once a weight is negative."""
    for name, change in [("regressor", "it.coefficients"), ("binary forest", "it.class_weights")]:
        model, feeds = CASES[name]
        graph = load(model)
        if name == "regressor":
            graph.replace(graph[change], graph[change] * 2)
        else:
            graph.assign(change, graph[change].value - 0.05)
        saved = onnx_export.saved(graph)
        assert not any(node.domain for node in saved.graph.node)
        assert_close(run_onnxruntime(saved, feeds)[-1], graph.run(list(graph.outputs)[-1], feeds))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "a tree has a cycle"),
        ({"nodes_truenodeids": [7, 0, 0]}, "the tree 0 has no node 7"),
        ({"nodes_featureids": [4, 0, 0]}, "the trees read 5 features"),
        ({"nodes_featureids": [-1, 0, 0]}, "the feature -1"),
        ({"nodes_values": [0.5]}, "'nodes_values' must have 3 floats"),
        ({"target_ids": [0, 1]}, "the target 1 of 1"),
        ({"target_weights": [1.0]}, "the numbers of weights"),
    ],
)
def test_a_damaged_tree_is_refused(change, message):
    stump = {
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_values": [0.5, 0.0, 0.0],
    }
    stump |= {"nodes_treeids": [0, 0, 0], "nodes_nodeids": [0, 1, 2], "nodes_featureids": [0, 0, 0]}
    stump |= {"nodes_truenodeids": [1, 0, 0], "nodes_falsenodeids": [2, 0, 0]}
    stump |= {"target_treeids": [0, 0], "target_nodeids": [1, 2], "target_ids": [0, 0], "target_weights": [1.0, 2.0]}
    assert message in refusal(*case("TreeEnsembleRegressor", n_targets=1, **stump | change))
