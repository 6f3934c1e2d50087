"""`python -m regraft.compat.onnx_tf convert -i MODEL.onnx -o FOLDER`"""

import argparse
import sys
from pathlib import Path

import regraft as rg
from regraft.compat._shared import refuse


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m regraft.compat.onnx_tf")
    convert = parser.add_subparsers(required=True, metavar="convert").add_parser(
        "convert", help="write an ONNX model as a SavedModel"
    )
    convert.add_argument("-i", "--infile", required=True, type=Path, help="the ONNX model")
    convert.add_argument("-o", "--outdir", required=True, help="the SavedModel to write")
    convert.add_argument(
        "-e", "--extdatadir", type=Path, help="the folder of external weights, which is the model's own"
    )
    convert.add_argument("--device", default="CPU", help="only CPU")
    for flag in ("--strict", "--auto_cast", "--logging_level"):
        convert.add_argument(flag, help="has no effect: regraft is always exact, and logs nothing")
    arguments = parser.parse_args(argv)
    try:
        refuse(**{f"--device {arguments.device}": arguments.device != "CPU"})
        if arguments.extdatadir and arguments.extdatadir.resolve() != arguments.infile.parent.resolve():
            raise rg.UnsupportedError(f"external weights must lie beside the model; move it to {arguments.extdatadir}")
        rg.load(arguments.infile).save(arguments.outdir, "savedmodel")
    except rg.Error as error:
        print(f"onnx_tf: error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
