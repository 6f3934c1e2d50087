"""tf2onnx's command line. Only `--concrete_function`, `--large_model` and `--custom-ops` need TensorFlow or onnx."""

import argparse
import re
import sys
from types import SimpleNamespace

import regraft as rg
from regraft.compat._shared import refuse
from regraft.compat.tf2onnx._job import DEFAULT_DOMAIN, DEFAULT_OPSET, Options, renamed
from regraft.compat.tf2onnx.tf_loader import load_job

_INPUT = re.compile(r"([^,\[\]]+)(?:\[((?:-?\d+(?:,-?\d+)*)?)\])?(?:,|$)")


def main(argv: list[str] | None = None) -> int:
    parser = _make_parser()
    arguments = parser.parse_args(argv)
    source = arguments.saved_model or arguments.graphdef or arguments.checkpoint or arguments.keras or arguments.tflite
    if not (source or arguments.tfjs):
        parser.print_help()
        return 1
    if (arguments.graphdef or arguments.checkpoint) and not (arguments.inputs and arguments.outputs):
        parser.error("a GraphDef or a checkpoint needs --inputs and --outputs")
    try:
        if not source:
            raise rg.UnsupportedError("regraft does not read tfjs models; convert the one that this was made from")
        _convert(source, arguments)
    except (rg.Error, OSError) as error:
        if arguments.debug:
            raise
        print(f"tf2onnx: error: {error}", file=sys.stderr)
        return 1
    return 0


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m regraft.compat.tf2onnx.convert", description="TensorFlow to ONNX.")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--saved-model", metavar="DIR")
    source("--graphdef", "--input", metavar="FILE")
    source("--checkpoint", metavar="FILE.meta")
    source("--keras", metavar="FILE")
    source("--tflite", metavar="FILE")
    source("--tfjs", help=argparse.SUPPRESS)
    add = parser.add_argument
    add("--output", metavar="FILE", help="without it, the model is converted but not kept")
    add("--inputs", type=_parse_inputs, metavar="a:0[1,28,28,3],b:0", help="a negative size is dynamic")
    add("--opset", type=int, default=DEFAULT_OPSET, help="default: %(default)s")
    add("--tag", help="of the SavedModel's graph; default: serve")
    add("--signature_def", metavar="KEY")
    add("--use-graph-names", action="store_true", help="name inputs and outputs by tensor, not by signature key")
    for flag, meaning in {
        "--outputs": "tensors, which may lie inside the graph",
        "--rename-inputs": "final names, by position",
        "--rename-outputs": "final names, by position",
        "--inputs-as-nchw": "NHWC inputs to expose as NCHW",
        "--outputs-as-nchw": "NHWC outputs to expose as NCHW",
        "--use_default": "PlaceholderWithDefault nodes to fix at their default",
        "--ignore_default": "PlaceholderWithDefault nodes to make inputs of",
    }.items():
        add(flag, type=lambda names: names.split(","), metavar="A,B", help=meaning)
    add("--output_frozen_graph", metavar="FILE", help="also write a frozen GraphDef")
    add("-v", "--verbose", action="count", help="print the names of the inputs and outputs")
    add("--debug", action="store_true", help="print a traceback with an error")
    add("--concrete_function", type=int, metavar="INDEX", help="among the SavedModel's functions for __call__")
    add("--large_model", action="store_true", help="write a zip archive, with a member for each large tensor")
    add("--custom-ops", type=_parse_custom_ops, metavar="Op[:domain],...", help="ops to write as they are")
    add("--extra_opset", type=_parse_opsets, metavar="domain:version,...", help="the versions of those domains")
    add("--target", help="has no effect: the file is standard ONNX")
    add("--load_op_libraries", metavar="A,B", help="has no effect: a custom op needs no definition")
    add("--continue_on_error", action="store_true", help="has no effect: an op that cannot be converted is an error")
    add("--dequantize", action="store_true", help=argparse.SUPPRESS)
    return parser


def _parse_custom_ops(text: str) -> dict[str, str]:
    return {op: domain or DEFAULT_DOMAIN for op, _, domain in (each.partition(":") for each in text.split(","))}


def _parse_opsets(text: str) -> list[SimpleNamespace]:
    pairs = [each.partition(":") for each in text.split(",")]
    if not all(version.isdigit() for _, _, version in pairs):
        raise argparse.ArgumentTypeError(f"expected domains with versions, as in com.microsoft:1, got {text!r}")
    return [SimpleNamespace(domain=domain, version=int(version)) for domain, _, version in pairs]


def _parse_inputs(text: str) -> dict[str, list[int] | None]:
    found = list(_INPUT.finditer(text))
    if "".join(match[0] for match in found) != text:
        raise argparse.ArgumentTypeError(f"expected names with optional shapes, as in a:0[1,28,28,3],b:0, got {text!r}")
    return {match[1]: None if match[2] is None else [int(n) for n in match[2].split(",") if n] for match in found}


def _convert(source: str, arguments: argparse.Namespace) -> None:
    refuse(**{"--dequantize": arguments.dequantize})
    shapes = {name: shape for name, shape in (arguments.inputs or {}).items() if shape is not None}
    shared = ("custom_ops", "inputs_as_nchw", "outputs_as_nchw", "extra_opset", "target", "large_model")
    options = Options(arguments.opset, **{name: getattr(arguments, name) for name in shared})
    choice = (arguments.tag, arguments.signature_def, arguments.concrete_function)
    job = load_job(source, arguments.inputs, arguments.outputs, shapes, *choice)
    job.settle_defaults(arguments.use_default or [], arguments.ignore_default or [])
    if arguments.use_graph_names:
        job.inputs, job.outputs = (renamed(each, [t.name for t in each.values()]) for each in (job.inputs, job.outputs))
    if arguments.output_frozen_graph:
        job.graph.save(arguments.output_frozen_graph, "graphdef", **job.as_nodes())

    job.apply(options)
    job.inputs = renamed(job.inputs, arguments.rename_inputs or list(job.inputs))
    job.outputs = renamed(job.outputs, arguments.rename_outputs or list(job.outputs))
    job.save(options, arguments.output)
    if arguments.verbose:
        print(f"inputs: {list(job.inputs)}\noutputs: {list(job.outputs)}", file=sys.stderr)
