"""Writes the extension's type stubs into a built package. Usage: stubs.py FOLDER/regraft"""

import ast
import importlib
import re
import sys
from pathlib import Path
from types import ModuleType

from nanobind.stubgen import StubGen

HEADER = '# Generated from the bindings.\n# mypy: disable-error-code="type-arg, override, no-untyped-def"\n'

REWRITES = {
    # Each submodule stands in the package, under its own name.
    r"regraft\._core\.(?=[a-z])": "regraft.",
    r"^from regraft\._core import .* as .*\n": "",
    r"regraft\._core\.": "",
    # A required parameter takes None only to refuse it with a better message than nanobind's.
    r" \| None(?=[,)])": "",
    # A binding that has no annotation checks for itself.
    r"(: |-> )object\b": r"\1Any",
    # What is converted on the way in has one type on the way out.
    r"-> ArrayLike\b": "-> Array",
    r"-> DTypeLike\b": "-> DType",
    r"Tensor \| ArrayLike": "Operand",
    r"^class Graft:": "class Graft(Mapping[str, Tensor]):",
    r"^ +def (get|keys|values|items)\(.*\n(     .*\n)?": "",
    # A lone tensor gives a lone result.
    r"^(    def run\(self, fetches: )Fetches(.*)Any:": r"    @overload\n\1Tensor\2Array: ...\n    @overload\n\g<0>",
    r"^(    def copy_with\(self, \w+: )Fetches(.*)Any:": r"    @overload\n\1Key\2Tensor: ...\n    @overload\n\g<0>",
}


def names_in(source: str) -> set[str]:
    """What a module defines or imports."""
    names = set()
    for node in ast.parse(source).body:
        names |= {alias.asname or alias.name for alias in getattr(node, "names", [])}
        names |= {getattr(node, "name", ""), getattr(getattr(node, "target", None), "id", "")}
    return names


def write_stub(module: ModuleType, path: Path) -> None:
    generator = StubGen(module, include_private=True)
    generator.put(module)
    stub = generator.get()
    for pattern, replacement in REWRITES.items():
        stub = re.sub(pattern, replacement, stub, flags=re.MULTILINE)
    used = {node.id for node in ast.walk(ast.parse(stub)) if isinstance(node, ast.Name)}
    # It is read and not imported, since a build has no NumPy.
    wanted = (names_in((path.parent / "_typing.py").read_text()) & used) - names_in(stub)
    imports = f"from regraft._typing import {', '.join(sorted(wanted))}\n" if wanted else ""
    # It may be a link that an older build made.
    path.unlink(missing_ok=True)
    path.write_text(HEADER + imports + stub + ("\n__version__: str\n" if path.stem == "_core" else ""))


def main(package: Path) -> None:
    sys.path.insert(0, str(package.parent))
    core = importlib.import_module("regraft._core")
    for value in vars(core).values():
        # Users know these as the package's, but this is where they are declared.
        if isinstance(value, type):
            value.__module__ = core.__name__
    for module in [core, *(value for value in vars(core).values() if isinstance(value, ModuleType))]:
        write_stub(module, package / f"{module.__name__.rpartition('.')[2]}.pyi")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
