"""The type stubs say what the extension has."""

import ast
import re
from pathlib import Path

import pytest

import regraft as rg
from regraft import _core

PACKAGE = Path(rg.__file__).parent
MODULES = ["losses", "ops", "optim", "train"]


def declarations(body):
    found = {node.name: node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    found |= {node.targets[0].id: node for node in body if isinstance(node, ast.Assign)}
    return {name: node for name, node in found.items() if not name.startswith("_")}


def parameters(function):
    """The names, defaults and kinds, without the annotations."""
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return ast.unparse(function.args)


def bound_parameters(function):
    """The same from nanobind's signature, in which a default is an index into a table and types are not Python."""
    ((signature, _, defaults),) = function.__nb_signature__
    names = re.findall(
        r"(?:\(|, )(\*{0,2}\w*)(?=[:,)])(?:: [^\\]*?)??(?: = \\(\d+))?(?=, \*?\w+:|, \*|\) ->)", signature
    )
    return ", ".join(f"{name}={defaults[int(index)]!r}" if index else name for name, index in names)


def compare(body, owner):
    declared = declarations(body)
    inherited = {"get", "items", "keys", "values"} if owner is rg.Graft else set(MODULES) if owner is _core else set()
    inherited |= set(dir(owner.__base__)) if isinstance(owner, type) else set()
    assert set(declared) == {name for name in dir(owner) if not name.startswith("_")} - inherited
    for name, node in declared.items():
        bound = getattr(owner, name)
        if isinstance(node, ast.ClassDef):
            compare(node.body, bound)
            special = {item.name for item in node.body if isinstance(item, ast.FunctionDef)}
            assert special <= set(vars(bound))
        elif isinstance(node, ast.Assign):
            assert bound is getattr(owner, node.value.id)
        elif any(ast.unparse(decorator) == "property" for decorator in node.decorator_list):
            assert isinstance(bound, property), name
        elif owner is not rg.Tensor:  # Its methods pass on whatever they get to the function of that name.
            assert parameters(node) == bound_parameters(bound), name


@pytest.mark.parametrize(("stub", "module"), [("_core.pyi", _core), *((f"{m}.pyi", getattr(rg, m)) for m in MODULES)])
def test_a_stub_matches_its_module(stub, module):
    compare(ast.parse((PACKAGE / stub).read_text()).body, module)


def test_the_package_exports_all_that_the_extension_has():
    assert {name for name in dir(_core) if not name.startswith("_")} <= set(rg.__all__)
