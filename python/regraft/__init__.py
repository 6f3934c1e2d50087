"""Load ONNX and TensorFlow models, graft them into your own graph, differentiate through them and run them."""

from regraft import ops
from regraft._core import (
    Function,
    Graft,
    Graph,
    Node,
    Tensor,
    __version__,
    backward_walk,
    forward_walk,
    get_threads,
    load,
    set_seed,
    set_threads,
)
from regraft._errors import (
    DTypeError,
    Error,
    FileError,
    InvalidError,
    MissingFileError,
    NotFoundError,
    OutOfMemoryError,
    UnsupportedError,
)

__all__ = [
    "DTypeError",
    "Error",
    "FileError",
    "Function",
    "Graft",
    "Graph",
    "InvalidError",
    "MissingFileError",
    "Node",
    "NotFoundError",
    "OutOfMemoryError",
    "Tensor",
    "UnsupportedError",
    "__version__",
    "backward_walk",
    "forward_walk",
    "get_threads",
    "load",
    "ops",
    "set_seed",
    "set_threads",
]
