"""Plots time against the process's peak memory for the weight gradients of GPT-2, beside torch.utils.checkpoint."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from timing import peak_mib

MIB = 1 << 20


def with_regraft(path: str, tokens: int, budget: int) -> tuple[Callable[[], list], dict]:
    import numpy as np

    import regraft as rg

    graph = rg.load(path)
    function = graph.compile(graph.gradients("y", graph.weights), ["x"], budget * MIB or None)
    ids = np.random.default_rng(0).integers(50257, size=(1, tokens + 1))
    start = time.perf_counter()
    plan = function.plan(ids)
    facts = {"planning": time.perf_counter() - start, "planned": plan.peak / MIB, "extra_work": plan.extra_work}
    return lambda: function(ids), facts


def with_pytorch(tokens: int, checkpointed: bool) -> tuple[Callable[[], list], dict]:
    import numpy as np
    import torch
    from torch.utils.checkpoint import checkpoint
    from workloads import build

    model = build("gpt2", tokens).model
    if checkpointed:
        model.run_block = lambda block, x: checkpoint(block, x, use_reentrant=False)
    ids = torch.tensor(np.random.default_rng(0).integers(50257, size=(1, tokens + 1)))
    return lambda: [gradient.numpy() for gradient in torch.autograd.grad(model(ids), list(model.parameters()))], {}


def measure(gradients: Callable[[], list], facts: dict) -> dict:
    """Runs in a process of its own. The second run is timed, and both count towards the peak."""
    for _ in range(2):
        start = time.perf_counter()
        results = gradients()
        seconds = time.perf_counter() - start
        square = sum(float((result[:100] ** 2).sum()) for result in results)
        del results
    return facts | {"seconds": seconds, "peak": peak_mib(), "square": square}


def draw(results: dict[str, dict], path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    for family in ("regraft", "PyTorch"):
        points = {name: (run["peak"], run["seconds"]) for name, run in results.items() if name.startswith(family)}
        axes.plot(*zip(*points.values()), "o-", label=family)
        for name, point in points.items():
            axes.annotate(name.split(", ")[1], point, xytext=(4, 5), textcoords="offset points", fontsize=8)
    axes.margins(x=0.15, y=0.3)
    axes.set(xlabel="peak memory of the process, MiB", ylabel="seconds", ylim=0)
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--budgets", type=int, nargs="*", default=[200, 100, 64], help="in MiB")
    parser.add_argument("--picture", type=Path, default=Path("build/memory.png"))
    parser.add_argument("--one", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        rival, *options = json.loads(arguments.one)
        print(json.dumps(measure(*(with_regraft if rival == "regraft" else with_pytorch)(*options))))
        return

    from workloads import build

    tokens = arguments.tokens
    path = str(build("gpt2", tokens).export(f"gpt2-{tokens}"))
    runs = {"regraft, no budget": ["regraft", path, tokens, 0]}
    runs |= {f"regraft, {budget} MiB": ["regraft", path, tokens, budget] for budget in arguments.budgets}
    runs |= {"PyTorch, plain": ["torch", tokens, False], "PyTorch, checkpointed": ["torch", tokens, True]}
    results: dict[str, dict] = {}
    for name, run in runs.items():
        command = [sys.executable, __file__, "--one", json.dumps(run)]
        result = results[name] = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        first = results["regraft, no budget"]
        if not abs(result["square"] / first["square"] - 1) < 1e-3:
            raise SystemExit(f"{name}: the gradients differ")
        plan = " planned {planned:.0f} MiB and {extra_work:.0%} more work in {planning:.2f} s"
        print(
            f"{name:22} {result['seconds']:5.2f} s ({result['seconds'] / first['seconds']:.2f}),",
            f"peak {result['peak']:5.0f} MiB;" + (plan.format(**result) if "planned" in result else ""),
            flush=True,
        )
    draw(results, arguments.picture)


if __name__ == "__main__":
    main()
