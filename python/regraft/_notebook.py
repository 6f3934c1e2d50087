"""How a graph shows in a notebook."""

import shutil
import subprocess

from regraft._core import Graph

# Graphviz takes minutes over larger pictures, and nobody can read them.
_MOST_LINES = 2000
_MOST_SECONDS = 20


def svg_of(graph: Graph) -> str | None:
    """None, which makes the notebook show the repr, without Graphviz or if the picture is too large."""
    program = shutil.which("dot")
    if program is None:
        return None
    dot = graph.to_dot()
    if dot.count("\n") > _MOST_LINES:
        return None
    try:
        return subprocess.run(
            [program, "-Tsvg"], input=dot, capture_output=True, encoding="utf-8", timeout=_MOST_SECONDS, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
