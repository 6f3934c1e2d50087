"""Times gradients beside PyTorch, and forward passes beside onnxruntime and OpenVINO, if the results agree."""

import argparse
import copy
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import openvino
import torch
from timing import in_ms, take_turn, time_in_turns
from workloads import Workload, build

import regraft as rg


def check_agreement(what: str, got: list, expected: list) -> None:
    """In the 2-norm over all arrays, since rounding moves a few activations across a kink."""
    error = sum(float(np.square(np.asarray(a) - np.asarray(b)).sum()) for a, b in zip(got, expected, strict=True))
    scale = sum(float(np.square(np.asarray(b)).sum()) for b in expected)
    if not error <= 1e-4 * scale or scale == 0:
        raise SystemExit(f"{what} differs: the squared error is {error:.3g}, against a squared norm of {scale:.3g}")


def torch_gradient(workload: Workload, seed: torch.Tensor, channels_last=False, compiled=False) -> Callable[[], list]:
    model, x = copy.deepcopy(workload.model), workload.example.clone()
    if channels_last:
        layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
        model, x = model.to(memory_format=layout), x.contiguous(memory_format=layout)
    model.requires_grad_(not workload.of_input)
    targets = [x.requires_grad_()] if workload.of_input else list(model.parameters())
    forward = torch.compile(model) if compiled else model
    return lambda: list(torch.autograd.grad(forward(x), targets, seed))


def in_openvino(path: Path | str, x: np.ndarray) -> Callable[[], np.ndarray]:
    """By default it would round to bfloat16 where the processor has that."""
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": rg.get_threads()}
    request = openvino.Core().compile_model(str(path), "CPU", settings).create_infer_request()
    return lambda: request.infer({"x": x}, share_inputs=True, share_outputs=True)[0]


def peak_rate() -> float:
    """The FLOP/s of a large matmul at its best, which stands for the machine's peak."""
    size, g = 2048, rg.Graph()
    x, array = g.input("x", (size, size)), np.random.default_rng(0).random((size, size), np.float32)
    square = g.compile(x @ x)
    return 2 * size**3 / min(take_turn(lambda: square(array), 1))


def measure(name: str, workload: Workload, seconds: float, compiled: bool) -> dict:
    # After a few models of one class, torch.compile would quietly stop compiling.
    torch.compiler.reset()
    path = workload.export(name)
    x = workload.example.numpy()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = rg.get_threads()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options)
    y = session.run(None, {"x": x})[0]
    seed = torch.randn_like(torch.from_numpy(y))

    graph = rg.load(path)
    targets = ["x"] if workload.of_input else [weight for weight, _ in workload.model.named_parameters()]
    upstream = graph.input("upstream", y.shape, y.dtype)
    gradient = graph.compile(graph.gradients("y", targets, [upstream]), ["x", upstream])
    forward = graph.compile("y", ["x"])

    rivals = {"regraft": lambda: gradient(x, seed.numpy()), "eager": torch_gradient(workload, seed)}
    has_images = x.ndim >= 4
    if has_images:
        rivals["channels-last"] = torch_gradient(workload, seed, channels_last=True)
    # torch.compile would unroll the loop's thousand iterations.
    if compiled and name != "loop":
        rivals["compiled"] = torch_gradient(workload, seed, channels_last=has_images, compiled=True)
    check_agreement(f"{name}: the output", [forward(x)], [y])
    for rival in list(rivals)[1:]:
        check_agreement(f"{name}: the gradient of {rival}", rivals["regraft"](), rivals[rival]())

    forwards = {"regraft": lambda: forward(x), "onnxruntime": lambda: session.run(None, {"x": x})}
    # It computes float64 in float32.
    if x.dtype != np.float64:
        forwards["OpenVINO"] = in_openvino(path, x)
        check_agreement(f"{name}: the output of OpenVINO", [forwards["OpenVINO"]()], [y])
    profiles = {"gradient": gradient.profile(x, seed.numpy()), "forward": forward.profile(x)}
    return {
        "title": workload.title,
        "flops": {kind: sum(op.flops for op in ops) for kind, ops in profiles.items()},
        "gradient": time_in_turns(rivals, seconds),
        "forward": time_in_turns(forwards, seconds / 3),
    }


def speedup(times: dict[str, float]) -> float:
    return min(seconds for rival, seconds in times.items() if rival != "regraft") / times["regraft"]


def draw(results: dict[str, dict], path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 3.4), layout="constrained")
    rows = np.arange(len(results))
    for shift, kind, label in (
        (-0.2, "gradient", "gradient, against the best PyTorch"),
        (0.2, "forward", "forward, against onnxruntime and OpenVINO"),
    ):
        bars = axes.barh(rows + shift, [speedup(result[kind]) for result in results.values()], 0.4, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(yticks=rows, yticklabels=list(results), xlabel="times as fast")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path)


def gradients(options: argparse.Namespace, build: Callable[[str], Workload] = build) -> None:
    results, peak = {}, peak_rate()
    print(f"The peak is {peak / 1e9:.0f} GFLOP/s.")
    for name in options.workloads:
        result = results[name] = measure(name, build(name), options.seconds, not options.no_compile)
        print(result["title"])
        for kind in ("gradient", "forward"):
            times = result[kind]
            share = result["flops"][kind] / times["regraft"] / peak
            print(f"  {kind:8} {speedup(times):5.2f} times as fast, at {share:.0%} of the peak: {in_ms(times)}")
    networks = {name: result for name, result in results.items() if name != "loop"}
    for kind in ("gradient", "forward") if networks else ():
        mean = statistics.geometric_mean(speedup(result[kind]) for result in networks.values())
        print(f"{kind}: {mean:.2f} times as fast, as a geometric mean over {len(networks)} networks")
    if options.picture:
        draw(networks, options.picture)
