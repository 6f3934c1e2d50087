"""What onnxruntime's quantiser and the builder of onnxruntime-genai write, against onnxruntime."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from support.compare import assert_close
from support.onnx_models import (
    assert_gradients_match_differences,
    assert_matches_onnxruntime,
    one_node,
    parse,
    run,
    run_onnxruntime,
)

RNG = np.random.default_rng(0)
SCHEMAS = {schema.name: schema for schema in get_all_operator_schema() if schema.domain == "com.microsoft"}


def normal(*shape):
    return RNG.normal(0, 0.5, shape).astype("float32")


def levels(*shape):
    return RNG.integers(0, 256, shape).astype("uint8")


def with_defaults(model):
    """With every attribute spelt out, as onnxruntime does when it saves an optimised model."""
    for node in model.graph.node:
        given = {attribute.name for attribute in node.attribute}
        for name, attribute in SCHEMAS[node.op_type].attributes.items() if node.domain else []:
            default = onnx.AttributeProto.FromString(attribute._default_value)
            if default.type and name not in given:
                node.attribute.append(default)
    return model


def case(op, *arrays, outputs=1, **attributes):
    model, feeds = one_node(f"com.microsoft.{op}", arrays, outputs=outputs, **attributes)
    return with_defaults(model), feeds


def grouped(steps, total, capacity, more=(), **attributes):
    operands = [normal(1, steps, 32), normal(1, steps, 16), normal(1, steps, 16), *normal(2, 1, 1, capacity, 16)]
    operands += [np.int32([total - 1]), np.int32(total), normal(20, 8), normal(20, 8), None, None, *more]
    settings = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1, "outputs": 3}
    return case("GroupQueryAttention", *operands, **settings, **attributes)


def experts(fused, **attributes):
    weights = [normal(4, 8 * fused, 16), normal(4, 8 * fused), normal(4, 16, 8), normal(4, 16)]
    return case("MoE", normal(2, 3, 16), normal(6, 4), *weights, k=2, **attributes)


def quantized_experts(bits, block, has_zero_points=False, **attributes):
    def parts(rows):
        blocks = [32 // block] if block else []
        zero_points = levels(4, rows, -(-blocks[0] * bits // 8)) if block else levels(4, rows * bits // 8)
        return levels(4, rows, 4 * bits), normal(4, rows, *blocks) / 2**bits, normal(4, rows), zero_points

    first, second = parts(64), parts(32)
    operands = [*first[:3], *second[:3], *[None, None, None, first[3], second[3]] * has_zero_points]
    attributes |= {"block_size": block} if block else {}
    return case("QMoE", normal(3, 32), normal(3, 4), *operands, k=2, expert_weight_bits=bits, **SWIGLU, **attributes)


def delta_net(**attributes):
    operands = [*normal(2, 2, 3, 1, 4), normal(2, 3, 2, 5), None, *normal(2, 2, 3, 2), normal(2, 2, 5, 4)]
    gates = normal(2, 2) if "gate_activation" in attributes else []
    return case("GatedDeltaNet", *operands, *gates, outputs=2, **attributes)


SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.702, "activation_beta": 1.0}
POSITIONS = RNG.integers(0, 9, (3, 2, 3))
CASES = {
    "attention": grouped(1, 5, 4),
    "sinks": grouped(3, 5, 2, [normal(2)], local_window_size=3),
    "smooth softmax": grouped(3, 5, 2, smooth_softmax=1),
    "bidirectional": grouped(3, 5, 2, causal=0),
    "sliding cache": grouped(1, 8, 5, local_window_size=3, sliding_window_cache=1),
    "sliding cache, a long prompt": grouped(9, 9, 4, local_window_size=4, sliding_window_cache=1),
    "sliding cache, a chunk": grouped(4, 11, 5, local_window_size=3, sliding_window_cache=1),
    "multi-head": case("MultiHeadAttention", *normal(3, 2, 3, 8), num_heads=2, scale=0.0, mask_filter_value=-1e4),
    "packed": case("Attention", normal(2, 3, 8), normal(8, 24), normal(24), num_heads=2, do_rotary=0),
    **{
        f"rotation in sections {layout}": case(
            "MRotaryEmbedding",
            normal(2, 3, 32),
            POSITIONS,
            *normal(2, 9, 8),
            mrope_section=[4, 2, 2],
            mrope_layout=layout,
            num_heads=2,
        )
        for layout in (0, 1)
    },
    **{f"experts with {how}": experts(1, activation_type=how) for how in ("relu", "gelu", "silu", "identity")},
    "gated experts": experts(2, normalize_routing_weights=1, swiglu_limit=0.9, **SWIGLU),
    **{
        f"experts of {bits} bits, {block=}, {zeros=}": quantized_experts(
            bits, block, zeros, normalize_routing_weights=1
        )
        for bits, block in [(4, 0), (4, 16), (8, 0)]
        for zeros in (False, True)
    },
    "quantised experts, not normalised": quantized_experts(4, 0),
    "4-bit product": case("MatMulNBits", normal(2, 32), levels(3, 2, 8), normal(3, 2) / 9, K=32, N=3, block_size=16),
    "gated norm": case("GatedRMSNorm", normal(2, 3, 8), normal(4), normal(2, 3, 8)),
    "gated sum": case("GatedAdd", normal(2, 4), normal(2, 4), normal(2, 1)),
    "gates": case("LinearAttentionGate", normal(2, 3, 4), normal(4), normal(4), normal(2, 3, 4), outputs=2),
    "convolution": case("CausalConvWithState", normal(2, 4, 5), normal(4, 1, 3), normal(4), normal(2, 4, 2), outputs=2),
    "linear attention": case(
        "LinearAttention",
        *[normal(2, 3, 4), normal(2, 3, 4), normal(2, 3, 10), normal(2, 2, 2, 5), *normal(2, 2, 3, 2)],
        outputs=2,
        q_num_heads=2,
        kv_num_heads=2,
    ),
    "linear attention, fewer queries": case(
        "LinearAttention",
        *[normal(2, 3, 8), normal(2, 3, 8), normal(2, 3, 20), normal(2, 4, 4, 5), *normal(2, 2, 3, 4)],
        outputs=2,
        q_num_heads=2,
        kv_num_heads=4,
    ),
    "delta network": delta_net(),
    "delta network with gates": delta_net(gate_activation="softplus", beta_activation="sigmoid", qk_l2_norm=1),
    "delta network with bounded gates": delta_net(gate_activation="sigmoid"),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnxruntime(name):
    model, feeds = CASES[name]
    if name.startswith("sliding cache"):
        # The rows after the last step are not specified.
        total, capacity, window = int(feeds["x6"]), feeds["x3"].shape[2], 4 if "prompt" in name else 3
        kept = total + (capacity - total) // (capacity - window + 1) * (capacity - window + 1)
        for actual, expected in zip(run(model, feeds), run_onnxruntime(model, feeds), strict=True):
            assert_close(*(y[:, :, :kept] if y.ndim == 4 else y for y in (actual, expected)))
    elif "bits" in name or "quantised" in name:
        assert_close(run(model, feeds)[0], run_onnxruntime(model, feeds)[0], 1e-4)
    else:
        assert_matches_onnxruntime(model, feeds, 1e-4)


@pytest.mark.parametrize(
    "name",
    ["sinks", "sliding cache, a chunk", "gated experts", "experts of 4 bits, block=16, zeros=True", "gated norm"],
)
def test_gradients(name):
    assert_gradients_match_differences(*CASES[name])


def test_attention_normalises_queries_and_keys_as_it_does_for_a_gpu():
    scales = normal(2, 16)
    model, feeds = grouped(3, 5, 2, [None, None, None, *scales], qk_norm_epsilon=0.1)
    plain = {name: array for name, array in feeds.items() if name not in ("x14", "x15")}
    for name, scale in zip(["x0", "x1"], scales):
        heads = feeds[name].reshape(-1, 16)
        plain[name] = (heads / np.sqrt(np.mean(heads**2, 1, keepdims=True) + 0.1) * scale).reshape(1, 3, -1)
    assert_close(run(model, feeds)[0], run_onnxruntime(grouped(3, 5, 2)[0], plain)[0])


@pytest.mark.parametrize("dtype", ["QUInt8", "QInt8"])
@pytest.mark.parametrize(
    ("nodes", "opset", "op"),
    [
        ("y = Softmax(c)", 12, "QLinearSoftmax"),
        ("y = Softmax<axis=1>(c)", 17, "QLinearSoftmax"),
        ("y = AveragePool<kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 0]>(c)", 17, "QLinearAveragePool"),
        ("y = AveragePool<kernel_shape=[2, 2], pads=[1, 1, 1, 1], count_include_pad=1>(c)", 17, "QLinearAveragePool"),
        ("d = Sigmoid(c) y = Where(mask, c, d)", 17, "QLinearWhere"),
    ],
)
def test_a_statically_quantised_model_is_within_a_level(nodes, opset, op, dtype, tmp_path):
    text = f"g (float[2, 3, 6, 6] x) => (float[?, ?, ?, ?] y) {{ c = Conv(x, w) {nodes} }}"
    feeds = {"x": normal(2, 3, 6, 6)}

    class Reader(quantization.CalibrationDataReader):
        batches = iter([feeds])

        def get_next(self):
            return next(self.batches, None)

    onnx.save(parse(text, opset, w=normal(4, 3, 3, 3), mask=normal(4) > 0), tmp_path / "float.onnx")
    kind = quantization.QuantType[dtype]
    settings = {"quant_format": quantization.QuantFormat.QOperator, "activation_type": kind, "weight_type": kind}
    settings |= {"reduce_range": True, "extra_options": {"ForceQuantizeNoInputCheck": True}}
    quantization.quantize_static(tmp_path / "float.onnx", tmp_path / "small.onnx", Reader(), **settings)
    model = with_defaults(onnx.load(tmp_path / "small.onnx"))
    assert op in {node.op_type for node in model.graph.node}
    (actual,), (expected,) = run(model, feeds), run_onnxruntime(model, feeds)
    step = next(
        onnx.numpy_helper.to_array(t) for t in model.graph.initializer if t.name == model.graph.node[-1].input[1]
    )
    assert np.abs(actual - expected).max() <= 1.01 * step
    assert np.mean(np.abs(actual - expected) > step / 2) < 0.15


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_lstm(per_channel, tmp_path):
    node = 'y = LSTM<hidden_size=4, direction="bidirectional">(x, w, r, b)'
    weights = {"w": normal(2, 16, 3), "r": normal(2, 16, 4), "b": normal(2, 32)}
    onnx.save(parse(f"g (float[5, 2, 3] x) => (float[5, 2, 2, 4] y) {{ {node} }}", **weights), tmp_path / "float.onnx")
    quantization.quantize_dynamic(
        tmp_path / "float.onnx", tmp_path / "small.onnx", per_channel=per_channel, reduce_range=True
    )
    model = with_defaults(onnx.load(tmp_path / "small.onnx"))
    assert [node.op_type for node in model.graph.node] == ["DynamicQuantizeLSTM"]
    assert_matches_onnxruntime(model, {"x": normal(5, 2, 3)}, 2e-3)
