"""Quantised forms of MiniLM: outputs against onnxruntime, and gradients against PyTorch.

A value on the border of two levels may round either way, and later layers amplify that. So wherever a model rounds,
every side is given the value that onnxruntime had there.
"""

from pathlib import Path

import onnx
import pytest
import torch
from huggingface_hub import hf_hub_download

import regraft as rg
from pretrained.oracle import Expected, errors_of, relative_error
from pretrained.rewrites import (
    blocks_of_4_bits,
    contributed_ops,
    dynamic_int8,
    extended,
    fused,
    normal_floats_of_4_bits,
    rewritten,
)
from pretrained.zoo import MINILM, layer_name, minilm
from support.onnx_models import run_onnxruntime
from support.quantization import fake_quantize

OUTPUT = "last_hidden_state"


def download(file):
    return Path(hf_hub_download(MINILM, f"onnx/{file}"))


# Each is a published file, what is done to it, and the ops that it then has.
FORMS = {
    "published": ("model_quantized.onnx", [], ""),
    "extended": ("model_quantized.onnx", [[extended]], "DynamicQuantizeMatMul MatMulIntegerToFloat"),
    "fused": ("model.onnx", [[fused, "bert", 12, 384], [dynamic_int8]], "QAttention QEmbedLayerNormalization"),
    "blocks": ("model.onnx", [[blocks_of_4_bits]], "MatMulNBits GatherBlockQuantized"),
    "nf4": ("model.onnx", [[normal_floats_of_4_bits]], "MatMulBnb4"),
}


def path_of(form):
    file, rewrites, ops = FORMS[form]
    path = download(file)
    for rewrite in rewrites:
        path = rewritten(path, *rewrite)
    assert contributed_ops(path) >= set(ops.split())
    return path


def record(path, feeds):
    """What onnxruntime gives, and the tensors that it rounds on the way."""
    model = onnx.load(path)
    rounded = sorted({node.input[0] for node in model.graph.node if node.op_type.startswith("DynamicQuantize")})
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, rounded))
    output, *values = run_onnxruntime(model, feeds)
    return output, dict(zip(rounded, values, strict=True))


def load_with_values(path, values):
    """Also gives the tensors that the values stand in for. Gradients still reach them."""
    graph = rg.load(path)
    computed = {name: graph[name] for name in values}
    for name, value in values.items():
        graph.insert(name, lambda x, value=value: x - rg.ops.stop_gradient(x) + value)
    return graph, computed


@pytest.fixture(scope="module")
def model():
    return minilm("model_quantized.onnx")


@pytest.mark.parametrize("form", FORMS)
def test_outputs(form, model):
    path, feeds = path_of(form), model.draw(model.sizes[1])
    output, rounded = record(path, feeds)
    assert relative_error(rg.load(path).run(OUTPUT, feeds), output) < 0.1
    graph, computed = load_with_values(path, rounded)
    for name, value in graph.run(computed | {OUTPUT: OUTPUT}, feeds).items():
        assert relative_error(value, rounded.get(name, output)) < 1e-4, name


@pytest.mark.parametrize("form", ["published", "extended"])
def test_gradients_pass_straight_through_the_rounding(form, model):
    _, rounded = record(model.path, model.draw(model.sizes[1]))
    nodes = onnx.load(model.path).graph.node
    sources = {node.output[0]: node.input[0] for node in nodes if node.op_type == "DynamicQuantizeLinear"}
    hooks = []
    for node in nodes:
        if node.op_type == "MatMulInteger":
            value = torch.tensor(rounded[sources[node.input[0]]])
            hooks.append(
                model.module.model.get_submodule(layer_name(node)).register_forward_pre_hook(
                    lambda _, inputs, value=value: fake_quantize(inputs[0] - inputs[0].detach() + value)
                )
            )
    expected = Expected(model, model.sizes[1])
    for hook in hooks:
        hook.remove()

    of_outputs, _, of_weights = errors_of(load_with_values(path_of(form), rounded)[0], expected)
    # What is still floats: two vectors of each normalisation, and the bias of each product.
    assert len(of_weights) == 2 * 13 + len(hooks)
    assert of_outputs[OUTPUT] < 1e-4
    assert max(of_weights.values()) < 1e-3
