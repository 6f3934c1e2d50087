"""Trains an ONNX linear model, predicts with it, and saves it for TensorFlow and TensorBoard.

python examples/linear_regression.py OUT && tensorboard --logdir OUT/logs
"""

import sys
from pathlib import Path

import numpy as np

import regraft as rg


def write_untrained_model(path: Path) -> None:
    graph = rg.Graph()
    x = graph.input("x", ("batch", 3))
    graph.outputs["y"] = x @ graph.variable("W", np.zeros((3, 1), np.float32)) + graph.variable("B", [0.0])
    graph.save(path)


def main(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    write_untrained_model(folder / "linear.onnx")
    examples = np.random.default_rng(0).normal(size=(256, 3))
    answers = examples @ [[2.0], [-1.0], [0.5]] + 3

    graph = rg.load(folder / "linear.onnx")
    x, y = graph["x"], graph["y"]
    label, rate = graph.input("label", ("batch", 1)), graph.input("learning_rate", ())
    loss = rg.losses.mean_squared_error(label, y)
    step = rg.optim.SGD(rate).minimize(loss)
    for i in range(100):
        _, before = graph.run([step, loss], {x: examples, label: answers, rate: 0.1})
        if i % 25 == 0:
            print(f"step {i}: loss {before:.3g}")
    print(f"prediction for [1, 1, 1]: {graph.run(y, {x: [[1, 1, 1]]}).item():.3f}")

    graph.save(folder / "saved_model", inputs={"x": x}, outputs={"y": y})
    graph.save(folder / "logs", format="tensorboard", inputs={"x": x}, outputs={"y": y})


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "linear"))
