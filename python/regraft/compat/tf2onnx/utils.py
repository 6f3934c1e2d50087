"""Writing what a conversion returns."""

import os
import re
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

__all__ = ["ExternalTensorStorage", "make_opsetid", "save_onnx_zip", "save_protobuf"]

_Path = str | os.PathLike[str]


class ExternalTensorStorage:
    """The elements of a large model's tensors, by the names of the files in which the model looks for them."""

    external_tensor_size_threshold = 1024

    def __init__(self) -> None:
        self.name_to_tensor_data: dict[str, bytes] = {}

    def take_from(self, model: Any) -> None:
        from onnx.external_data_helper import set_external_data

        for tensor in model.graph.initializer:
            if len(data := tensor.raw_data) > self.external_tensor_size_threshold:
                name = f"{re.sub(r'[^A-Za-z0-9]', '_', tensor.name)[-100:]}_{len(self.name_to_tensor_data)}"
                self.name_to_tensor_data[name] = data
                set_external_data(tensor, name)
                tensor.ClearField("raw_data")


def make_opsetid(domain: str, version: int) -> Any:
    from onnx import helper

    return helper.make_opsetid(domain, version)


def save_protobuf(path: _Path, message: Any, as_text: bool = False) -> None:
    with _replacing(path) as staged:
        staged.write_bytes(str(message).encode() if as_text else message.SerializeToString())


def save_onnx_zip(target_path: _Path, model_proto: Any, external_tensor_storage: ExternalTensorStorage) -> None:
    with _replacing(target_path) as staged, zipfile.ZipFile(staged, "w") as archive:
        archive.writestr("__MODEL_PROTO.onnx", model_proto.SerializeToString())
        for name, data in external_tensor_storage.name_to_tensor_data.items():
            archive.writestr(name, data)


@contextmanager
def _replacing(path: _Path) -> Iterator[Path]:
    """A place to write, which takes that of `path` only once it is whole."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        yield Path(folder, "staged")
        os.replace(Path(folder, "staged"), target)
