"""Small random uses of every TensorFlow op, as data. Tests run them in regraft and compare with TensorFlow."""

from support.tf_cases import arrays, images, maths, structures  # noqa: F401 - each registers its families.
from support.tf_cases.case import FAMILIES, Case, Draw, build_graph, draw_cases
from support.tf_cases.oracle import Expected

__all__ = ["FAMILIES", "Case", "Draw", "Expected", "build_graph", "draw_cases"]
