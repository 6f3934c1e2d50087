"""`python -m regraft.compat.onnx_tf convert -i MODEL.onnx -o FOLDER`"""

import argparse
import sys
from pathlib import Path

import onnx

import regraft as rg


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m regraft.compat.onnx_tf")
    convert = parser.add_subparsers(required=True, metavar="convert").add_parser(
        "convert", help="write an ONNX model as a SavedModel"
    )
    convert.add_argument("-i", "--infile", required=True, type=Path, help="the ONNX model")
    convert.add_argument("-o", "--outdir", required=True, help="the SavedModel to write")
    convert.add_argument("-e", "--extdatadir", type=Path, help="the folder of external weights; default: the model's")
    convert.add_argument("--device", choices=["CPU", "CUDA"], help="has no effect: the SavedModel runs on either")
    for flag in ("--strict", "--auto_cast", "--logging_level"):
        convert.add_argument(flag, help="has no effect: regraft is always exact, and logs nothing")
    arguments = parser.parse_args(argv)
    try:
        _load(arguments.infile, arguments.extdatadir).save(arguments.outdir, "savedmodel")
    except (rg.Error, onnx.checker.ValidationError) as error:
        print(f"onnx_tf: error: {error}", file=sys.stderr)
        return 1
    return 0


def _load(path: Path, weights: Path | None) -> rg.Graph:
    if weights is None or weights.resolve() == path.parent.resolve() or not path.is_file():
        return rg.load(path)
    model = onnx.load(path, format="protobuf", load_external_data=False)
    onnx.load_external_data_for_model(model, str(weights))
    return rg.load(model)


if __name__ == "__main__":
    sys.exit(main())
