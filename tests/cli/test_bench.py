"""`regraft bench`: what it counts, never how long that takes."""

import re

from onnx.helper import make_node

from support.command import complaint, save_model, succeed

BENCH = ("bench", "model.onnx", "--seconds", "0")


def products_in(report):
    by_op = report.split("by op:")[1].split("slowest nodes:")[0]
    return sum(int(calls) for calls in re.findall(r"(\d+) +(?:matmul|tuned_product)$", by_op, re.MULTILINE))


def test_it_times_the_outputs_or_the_gradients_asked_for(dense):
    forward = succeed(*BENCH, "--inputs", "in.npz").stdout
    assert re.search(r"input +x float32\[2, 3\]", forward)
    assert "(MatMul)" in forward.split("slowest nodes:")[1]
    assert products_in(forward) == 1
    assert products_in(succeed(*BENCH, "--grad").stdout) == 2
    assert products_in(succeed(*BENCH, "--wrt", "w", "--wrt", "x").stdout) == 3
    assert "no differentiable path" in complaint(*BENCH, "--of", "best", "--grad")


def test_it_shows_what_a_budget_saves_and_costs():
    save_model([make_node("Softmax", [f"h{i}"], [f"h{i + 1}"], axis=0) for i in range(40)], {"h0": [512, 512]}, ["h40"])

    def figures(*options):
        report = succeed(*BENCH, "--grad", *options).stdout
        return float(re.search(r"planned peak +([\d.]+) MiB", report)[1]), int(re.search(r"work +(\d+)%", report)[1])

    peak, extra = figures()
    assert (peak >= 39, extra) == (True, 0)
    peak, extra = figures("--memory-budget", "16MiB")
    assert peak <= 16 < 10 + extra
    assert "smallest that can be met" in complaint(*BENCH, "--grad", "--memory-budget", "1kB")
