"""Times regraft beside PyTorch, onnxruntime, onnx2torch and TensorFlow, after checking that the results agree."""

import argparse
import sys
from pathlib import Path

import torch
from from_tensorflow import tensorflow
from gradients import gradients
from overheads import iterations, recompile, start
from threads import small_ops, threads
from workloads import WORKLOADS

import regraft as rg

PARTS = {part.__name__: part for part in (gradients, start, recompile, iterations, threads, small_ops, tensorflow)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="default: all")
    parser.add_argument("--seconds", type=float, default=10, help="for each comparison of gradients")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--picture", type=Path, help="draw the networks' ratios")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    torch.set_num_threads(rg.get_threads())
    for name in options.parts:
        PARTS[name](options)


if __name__ == "__main__":
    main()
