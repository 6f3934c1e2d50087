"""Fools a trained classifier, given nothing but its ONNX file: demo.cpp, in Python.

Run it as `python examples/demo.py fooled.png`. It needs Pillow for the pictures.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

import regraft as rg

HERE = Path(__file__).parent
LABELS = ["circle", "triangle", "square", "star", "flower"]
TARGET = LABELS.index("flower")

g = rg.Graph()
picture = g.input("picture", ("height", "width", 3), "float32")

# The model wants a normalised batch of 64 x 64 images, channels first.
batch = rg.ops.transpose(picture, (2, 0, 1))[None]
image = (rg.ops.resize(batch, (64, 64), antialias=True) - 0.5) / 0.25
classifier = g.graft(rg.load(HERE / "shapes.onnx"), inputs={"image": image}, scope="classifier")
logits = classifier["logits"][0]

# One gradient, through the model and the preprocessing.
(gradient,) = g.gradients(rg.ops.log_softmax(logits)[TARGET], [picture])
step = g.compile([rg.ops.softmax(logits), gradient], [picture])

pixels = np.asarray(Image.open(HERE / "star.png"), np.float32)
for steps in range(9):
    probabilities, slope = step(pixels / 255)
    print(f"step {steps}: {LABELS[probabilities.argmax()]} ({probabilities.max():.1%})")
    if probabilities[TARGET] > 0.9:
        break
    # Move every pixel by one level, in whichever direction makes the target more likely.
    pixels = np.clip(pixels + np.sign(slope), 0, 255)
else:
    sys.exit("the answer did not flip")

if len(sys.argv) > 1:
    Image.fromarray(pixels.astype(np.uint8)).save(sys.argv[1])
