"""Regularisers, constraints, masks and modes, against what Keras's own training does."""

import h5py
import numpy as np
import pytest
import tensorflow as tf

import regraft as rg
from support.command import succeed
from support.keras_models import (
    PACKAGES,
    SUFFIXES,
    Keras,
    assert_agrees,
    assert_near,
    counterparts,
    load,
    randomize,
    samples,
    save,
)

NEW = "keras: "
# Each is a list of layers for sequences of [5, 4]. `r` and `c` are the regularisers and the constraints.
REGULARISED = [
    "k.Dense(3, kernel_regularizer=r.L1L2(0.1, 0.2), bias_regularizer=r.L1(0.3), activity_regularizer=r.L2(0.1)), "
    "k.ActivityRegularization(0.1, 0.05), k.Dense(4, kernel_regularizer=r.OrthogonalRegularizer(2.0)), "
    "k.Dense(3, kernel_regularizer=r.OrthogonalRegularizer(1.0, 'columns'), bias_constraint=c.NonNeg())",
    "k.Conv1D(3, 2, kernel_constraint=c.MaxNorm(0.9, [0, 1]), bias_constraint=c.UnitNorm()), "
    "k.DepthwiseConv1D(2, depthwise_regularizer=r.L2(0.3), depthwise_constraint=c.MinMaxNorm(0.5, 0.6, 0.7)), "
    "k.SeparableConv1D(2, 2, depthwise_regularizer=r.L1(0.2), pointwise_constraint=c.MaxNorm(0.2, None))",
    "k.BatchNormalization(gamma_regularizer=r.L1(0.2), beta_constraint=c.NonNeg()), "
    "k.PReLU(alpha_regularizer=r.L2(1.0)), "
    "k.LayerNormalization(gamma_constraint=c.UnitNorm(), beta_regularizer=r.L2(0.5))",
    "k.GRU(2, 'elu', return_sequences=True, recurrent_regularizer=r.L2(0.5), kernel_constraint=c.NonNeg()), "
    "k.Bidirectional(k.SimpleRNN(2, return_sequences=True, bias_regularizer=r.L1(.2), activity_regularizer=r.L1(.1))), "
    "k.RNN([k.SimpleRNNCell(2, recurrent_constraint=c.UnitNorm()), k.SimpleRNNCell(3, kernel_regularizer=r.L2(0.4))])",
    "attend(k.MultiHeadAttention(2, 2, kernel_regularizer=r.L2(0.2), bias_constraint=c.NonNeg(), "
    "activity_regularizer=r.L2(0.05))),",
    NEW + "attend(k.GroupQueryAttention(2, 4, 2, use_gate=True, activity_regularizer=r.L2(0.05))),",
    "k.TimeDistributed(k.Dense(3, activity_regularizer=r.L2(0.2), kernel_regularizer=r.L2(0.2))), "
    "k.TimeDistributed(k.Sequential([k.Input((3,)), k.BatchNormalization(momentum=0.7), "
    "k.ActivityRegularization(0.2)]))",
    "twice(k.Dense(4, kernel_regularizer=r.L2(0.3), activity_regularizer=r.L1(0.1))),",
]
MASKED = [
    "k.Masking(), k.Dense(3), k.LayerNormalization()",
    "k.Masking(), k.SimpleRNN(2, return_sequences=True), k.TimeDistributed(k.Dense(2))",
    "k.Masking(), attend(k.MultiHeadAttention(1, 2)), k.Sequential([k.Input((5, 4)), k.Dense(2)])",
    "k.Masking(), k.Conv1D(2, 1)",
]


def chain(package, layers, rng):
    k = Keras(package)
    helpers = {"attend": lambda layer: lambda x: layer(x, x), "twice": lambda layer: lambda x: layer(layer(x))}
    x = y = k.Input((5, 4), name="x")
    for layer in eval(layers, {"k": k, "r": k.regularizers, "c": k.constraints, **helpers}):
        y = layer(y)
    return randomize(k.Model(x, y), rng)


def cases(table):
    for i, case in enumerate(table):
        for j, package in enumerate(PACKAGES[: 1 if case.startswith(NEW) else 2]):
            yield pytest.param(package, case.removeprefix(NEW), SUFFIXES[(i + j) % 2], id=f"{package}-{i}")


def squared_error(graph, output=None):
    output = next(iter(graph.outputs.values())) if output is None else output
    return rg.losses.mean_squared_error(graph.input("label", output.shape), output)


def assert_trains_alike(graph, loss, model, rng, padded=False, **options):
    """Two steps of SGD leave the same variables."""
    (x,) = samples(model, rng, padded)
    label = rng.normal(size=(len(x), *model.output.shape[1:])).astype("f")
    variables = counterparts(graph.weights | graph.state, model.weights)
    step = rg.optim.SGD(0.1).minimize(loss, training=True, **options)
    model.compile(Keras(type(model).__module__.split(".")[0]).optimizers.SGD(0.1), "mse", run_eagerly=True)
    for _ in range(2):
        graph.run(step, {"x": x, "label": label})
        model.train_on_batch(x, label)
    for ours, theirs in zip(variables, model.weights):
        assert_near(ours.value, theirs.numpy())


@pytest.mark.parametrize("package, layers, suffix", list(cases(REGULARISED + MASKED)))
def test_a_step_is_keras_own(package, layers, suffix, rng, tmp_path):
    model = chain(package, layers, rng)
    graph = load(model, tmp_path / f"model{suffix}")
    assert_trains_alike(graph, squared_error(graph), model, rng, padded=layers in MASKED)


PLAIN = "k.Dense(4, name='d', kernel_regularizer=r.L2(0.3), bias_constraint=c.NonNeg()), k.Dense(2, name='y')"


@pytest.mark.parametrize("place", ["graft", "branch", "edit"])
def test_the_rules_follow_their_layers(place, rng, tmp_path):
    masking = "" if place == "branch" else "k.Masking(), "
    model = chain("keras", masking + PLAIN, rng)
    source, graph = load(model, tmp_path / "model.keras"), rg.Graph()
    x = graph.input("x", (None, 5, 4))

    def grafted():
        return graph.graft(source, inputs={"x": x}, scope="net")["y"]

    y = rg.ops.cond(x.sum() < 1e9, grafted, lambda: x[..., :2]) if place == "branch" else grafted()
    if place == "edit":
        for name in ("net/d", "net/d/kernel", "net/d/bias"):
            graph.insert(graph[name], lambda tensor: tensor + 0)
    assert_trains_alike(graph, squared_error(graph, y), model, rng, padded=True)


def test_a_teacher_is_not_regularised(rng, tmp_path):
    source, graph = (
        load(chain("keras", PLAIN + ", k.ActivityRegularization(1.0)", rng), tmp_path / "m.keras"),
        rg.Graph(),
    )
    x = graph.input("x", (None, 5, 4))
    (taught,) = graph.graft(source, inputs={"x": x * graph.variable("w", np.float32(1))}).outputs.values()
    step = rg.optim.SGD(0.1).minimize((rg.ops.stop_gradient(taught) * 0).sum() + graph["w"])
    graph.run(step, {x: np.ones((2, 5, 4))})
    assert_near(graph["w"].value, np.float32(0.9))
    assert_near(graph["d/kernel"].value, source["d/kernel"].value)


def test_before_3_14_an_activity_penalty_grows_with_the_batch(rng, tmp_path):
    old, new = (chain("keras", f"k.Dense(2, activity_regularizer=r.L2({l2})),", rng) for l2 in (0.01, 0.04))
    new.set_weights(old.get_weights())
    with h5py.File(path := save(old, tmp_path / "model.h5"), "r+") as file:
        file.attrs["keras_version"] = "3.13.0"
    graph = rg.load(path)
    assert_trains_alike(graph, squared_error(graph), new, rng)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("option", ["kernel_regularizer", "activity_regularizer", "kernel_constraint"])
def test_a_custom_rule_stops_only_the_training_that_needs_it(option, suffix, rng, tmp_path):
    k = Keras("keras")

    class Own(k.constraints.Constraint if "constraint" in option else k.regularizers.Regularizer):
        def get_config(self):
            return {}

    layers = [k.Dense(2, name="d", **{option: Own()}), k.Dense(2, name="y")]
    model = randomize(k.Sequential([k.Input((4,), name="x"), *layers]), rng)
    graph = load(model, tmp_path / f"model{suffix}")
    loss = squared_error(graph)
    with pytest.raises(rg.UnsupportedError, match=f"node 'd'.*Own.*remove the attribute '{option}'"):
        rg.optim.SGD(0.1).minimize(loss)
    if option.startswith("kernel"):
        rg.optim.SGD(0.1).minimize(loss, freeze="d/kernel")
    graph.remove_attr(graph.node("d"), option)
    rg.optim.SGD(0.1).minimize(loss)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_command_trains_as_keras_and_names_what_a_file_lacks(suffix, rng, tmp_path):
    k = Keras("keras")
    shared = k.Dense(4, name="d", kernel_regularizer=k.regularizers.L1(0.2), bias_constraint=k.constraints.NonNeg())
    parts = [k.Sequential([k.Input((5, 4)), shared], name=name) for name in "ab"]
    model = randomize(k.Sequential([k.Input((5, 4), name="x"), k.Masking(), *parts]), rng)
    (x,), label = samples(model, rng, padded=True), rng.normal(size=(4, 5, 4)).astype("f")
    np.savez(tmp_path / "data.npz", x=x, label=label)
    options = ["--data", tmp_path / "data.npz", "--loss=mse", "--optimizer=sgd", "--lr=0.1", "--steps=1", "-o"]
    done = succeed("train", save(model, tmp_path / f"model{suffix}"), *options, tmp_path / "trained.onnx")
    assert ("trains apart" in done.stderr) == (suffix == ".h5")
    if suffix == ".keras":
        model.compile(k.optimizers.SGD(0.1), "mse", run_eagerly=True)
        model.train_on_batch(x, label)
        assert_near(rg.load(tmp_path / "trained.onnx")["a/d/kernel"].value, shared.kernel.numpy())


def test_fit_reports_the_loss_of_keras(rng, tmp_path):
    model = chain("keras", "k.Masking(), " + PLAIN, rng)
    graph, (x,) = load(model, tmp_path / "model.keras"), samples(model, rng, padded=True)
    loss, label = squared_error(graph), rng.normal(size=(4, 5, 2)).astype("f")
    history = rg.train.fit(rg.optim.SGD(0.1).minimize(loss), loss, {graph["x"]: x, graph["label"]: label})
    model.compile("sgd", "mse", run_eagerly=True)
    assert history.steps[0].training["loss"] == pytest.approx(model.train_on_batch(x, label), 1e-5)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_added_losses_are_minimised_too(suffix, rng, tmp_path):
    k, x, label = Keras("tf_keras"), rng.random((5, 4), "f"), rng.random((5, 2), "f")
    hidden = k.Dense(3)(given := k.Input((4,), name="x"))
    model = k.Model(given, k.Dense(2, name="y")(hidden))
    model.add_loss(tf.reduce_mean(hidden**2))
    model.add_loss(tf.reduce_sum(abs(k.Dense(1)(hidden))))
    model.add_metric(tf.reduce_max(hidden), name="peak")
    graph = load(randomize(model, rng), tmp_path / f"model{suffix}")
    weights = counterparts(graph.weights, model.trainable_weights)
    graph.run(rg.optim.SGD(0.1).minimize(rg.losses.mean_squared_error(label, graph["y"])), {"x": x})
    model.compile(k.optimizers.SGD(0.1), "mse", run_eagerly=True)
    model.train_on_batch(x, label)
    for weight, expected in zip(weights, model.trainable_weights):
        assert_near(weight.value, expected.numpy())


def test_an_added_loss_that_is_the_loss_counts_once(tmp_path):
    k = Keras("tf_keras")
    y = k.Dense(1, use_bias=False, kernel_initializer="ones", name="y")(given := k.Input((1,), name="x"))
    model = k.Model(given, y)
    model.add_loss(tf.reduce_sum(y))
    graph = load(model, tmp_path / "model.h5")
    (node,) = graph.select("AddLoss")
    for loss in (node.outputs[0], node.inputs[0]):
        graph.assign("y/kernel", [[1]])
        graph.run(rg.optim.SGD(0.25).minimize(loss), {"x": [[1]]})
        assert graph["y/kernel"].value == 0.75


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("package", PACKAGES)
def test_a_layer_thawed_within_a_frozen_model(package, suffix, rng, tmp_path):
    k, base = Keras(package), chain(package, "k.Dense(3), k.BatchNormalization()", rng)
    base.trainable = False
    base.layers[-1].trainable = True
    model = randomize(k.Sequential([k.Input((5, 4)), base, k.Dense(2)]), rng)
    graph = load(model, tmp_path / f"model{suffix}")
    assert set(counterparts(graph.weights, model.trainable_weights)) == set(graph.weights.values())


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("given", [False, True, None])
def test_the_mode_of_one_call_and_of_those_after_it(given, package, training, rng, tmp_path):
    layers = f"k.BatchNormalization(), lambda x: k.Dropout(0.0)(x, training={given}), k.BatchNormalization()"
    model = chain(package, layers, rng)
    graph, (x,) = load(model, tmp_path / "model.keras"), samples(model, rng)
    assert_near(graph.run(*graph.outputs.values(), {"x": x}, training=training), model(x, training=training))


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize(
    "layer",
    [
        "k.LSTM(1, dropout=0.5, return_sequences=True)",
        "k.GRU(1, dropout=0.5, recurrent_dropout=1e-9, return_sequences=True)",
        "k.GRU(1, 'elu', dropout=0.5, return_sequences=True)",
        "k.Reshape((2, 1, 1)), k.ConvLSTM1D(1, 1, dropout=0.5, return_sequences=True)",
    ],
)
def test_recurrent_dropout_has_the_outcomes_of_keras(layer, package, rng, tmp_path):
    """With one feature, each mask that is drawn doubles the number of results that an example can have."""
    k = Keras(package)
    k.utils.set_random_seed(0)
    model = randomize(k.Sequential([k.Input((2, 1), name="x"), *eval(f"[{layer}]")]), rng)
    graph, x = load(model, tmp_path / "model.keras"), np.ones((500, 2, 1), "f")
    ours = graph.run(*graph.outputs.values(), {"x": x}, training=True).reshape(500, 2)
    distances = np.abs(ours[:, None] - np.reshape(model(x, training=True), (500, 2))).max(-1)
    assert max(distances.min(0).max(), distances.min(1).max()) < 1e-5


@pytest.mark.parametrize("seed", range(8))
def test_masks_in_random_networks_with_attention(seed, tmp_path):
    """Keras 3's attention takes the masks off its arguments, so the order of the calls decides what the others see."""
    k, rng = Keras("keras"), np.random.default_rng(seed)
    makers = [
        lambda a, b: k.MultiHeadAttention(1, 2)(a, b),
        lambda a, b: k.MultiHeadAttention(1, 2)(value=a, query=b),
        lambda a, b: k.Add()([a, b]),
        lambda a, b: k.Multiply()([a, b]),
        lambda a, b: k.Dense(4)(a),
        lambda a, b: k.Dropout(1e-9)(a),
        lambda a, b: k.Identity()(a),
        lambda a, b: k.Sequential([k.Input((5, 4)), k.Activation("linear")])(a),
        lambda a, b: shared(a),
    ]
    x, shared = k.Input((5, 4)), k.LayerNormalization()
    tensors = [k.Masking()(x)]
    for maker in rng.choice(makers, 8):
        tensors.append(maker(*(tensors[i] for i in rng.integers(len(tensors), size=2) // rng.integers(1, 3))))
    ends = []
    for i in rng.permutation(len(tensors)):
        ends.append(k.GlobalAveragePooling1D()(tensors[i]))
        for _ in range(rng.integers(3)):
            ends[-1] = k.Activation("tanh")(ends[-1])
    model = randomize(k.Model(x, ends), rng)
    graph = load(model, tmp_path / "model.keras")
    for training in (False, True):
        assert_agrees(graph, model, samples(model, rng, padded=True), rng, training, tolerance=1e-3)
