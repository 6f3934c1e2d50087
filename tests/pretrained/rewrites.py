"""What onnxruntime's own tools make of a file."""

import inspect

import onnx
import onnx.version_converter
import onnxruntime
from onnxruntime.transformers import optimizer

from pretrained.zoo import cached


def rewritten(source, rewrite, *arguments):
    recipe = [str(source), inspect.getsource(rewrite), arguments]
    return cached(rewrite.__name__, recipe, lambda path: rewrite(str(source), str(path), *arguments))


def extended(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = target
    # Given a path, it would leave references to the external data of the source.
    onnxruntime.InferenceSession(onnx.load(source).SerializeToString(), options)


def fused(source, target, model_type, heads, width):
    optimizer.optimize_model(source, model_type, heads, width).save_model_to_file(target)


def dynamic_int8(source, target):
    from onnxruntime.quantization import quantize_dynamic

    # With all 8 bits, onnxruntime's kernels saturate on some processors.
    quantize_dynamic(source, target, reduce_range=True, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})


def blocks_of_4_bits(source, target):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    with_int4 = onnx.version_converter.convert_version(onnx.load(source), 21)
    ops = {"op_types_to_quantize": ("MatMul", "Gather"), "quant_axes": (("MatMul", 0), ("Gather", 1))}
    quantizer = MatMulNBitsQuantizer(with_int4, block_size=32, **ops)
    quantizer.process()
    quantizer.model.save_model_to_file(target)


def normal_floats_of_4_bits(source, target):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantizer = MatMulBnb4Quantizer(onnx.load(source), MatMulBnb4Quantizer.NF4, block_size=64)
    quantizer.process()
    quantizer.model.save_model_to_file(target)


def contributed_ops(path):
    return {node.op_type for node in onnx.load(path, load_external_data=False).graph.node if node.domain}
