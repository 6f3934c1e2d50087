"""Patterns over a node and its neighbours."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from regraft._errors import InvalidError
from regraft.compat.graph_def_editor.node import Node
from regraft.compat.graph_def_editor.select import can_be_regex, make_regex
from regraft.compat.graph_def_editor.util import listed, make_list_of_op

__all__ = ["OpMatcher", "TreeExpr", "op_type"]

Test = Callable[[Node], Any]


def op_type(op_types: Any, op: Node | None = None) -> Any:
    """Whether `op` has one of the types, or without `op` a function that tells."""
    wanted = listed(op_types)
    return (lambda node: node.op_type in wanted) if op is None else op.op_type in wanted


class OpMatcher:
    """A test is a function, a regular expression for the name, a node, or True. None matches any neighbour."""

    def __init__(self, positive_filter: Any) -> None:
        self._tests: list[Test] = [_to_test(positive_filter)]

    def __call__(self, op: Node) -> bool:
        (node,) = make_list_of_op(op)
        return all(test(node) for test in self._tests)

    def input_ops(self, *args: Any) -> "OpMatcher":
        self._tests.append(lambda node: _pairwise(args, [tensor.node for tensor in node.inputs]))
        return self

    def control_input_ops(self, *args: Any) -> "OpMatcher":
        self._tests.append(lambda node: _pairwise(args, node.control_inputs))
        return self

    def output_ops(self, *args: Any) -> "OpMatcher":
        """For each output, a test for each of its consumers."""

        def test(node: Node) -> bool:
            return len(args) == len(node.outputs) and all(
                tests is None or _pairwise(listed(tests), output.consumers())
                for tests, output in zip(args, node.outputs)
            )

        self._tests.append(test)
        return self


class TreeExpr:
    """A node whose op type matches a regular expression, and whose first inputs match `inputs`."""

    def __init__(
        self, alias: str | None = None, op: str | None = None, optional: bool | None = None, inputs: Any = None
    ) -> None:
        self._alias, self._op, self._optional = alias, op, optional
        self._inputs: list[TreeExpr] = [] if inputs is None else listed(inputs)
        if optional and len(self._inputs) != 1:
            raise InvalidError("an optional node needs exactly one input, which takes its place when it is absent")

    def eval_from(self, potential_root_node: Node) -> dict[str, Node] | None:
        """The nodes by alias, or None if there is no match."""
        found = self._match(potential_root_node)
        return self._inputs[0].eval_from(potential_root_node) if found is None and self._optional else found

    def _match(self, node: Node) -> dict[str, Node] | None:
        if (self._op and not re.fullmatch(self._op, node.op_type)) or len(node.inputs) < len(self._inputs):
            return None
        found = {self._alias: node} if self._alias else {}
        for expression, tensor in zip(self._inputs, node.inputs):
            if (below := expression.eval_from(tensor.node)) is None:
                return None
            found |= below
        return found


def _to_test(test: Any) -> Test:
    if can_be_regex(test):
        pattern = make_regex(test)
        return lambda node: pattern.search(node.name)
    if test is True or test is None:
        return lambda _: True
    return test if callable(test) else make_list_of_op(test).__contains__


def _pairwise(tests: Iterable[Any], nodes: Iterable[Node]) -> bool:
    tests, nodes = list(tests), list(nodes)
    return len(tests) == len(nodes) and all(_to_test(test)(node) for test, node in zip(tests, nodes))
