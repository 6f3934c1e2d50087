"""The functions of a graph as graphs of their own, and visits that go into them and out again."""

from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from regraft._errors import InvalidError
from regraft.compat.graph_def_editor.node import Node, Tensor, import_nodes

if TYPE_CHECKING:
    from regraft.compat.graph_def_editor.graph import Graph


def body_of(definition: Any, graph_def: Any) -> tuple[Any, dict[str, str]]:
    """A function as a GraphDef, and the names that its tensors have there."""
    from tensorflow.python.framework.function_def_to_graph import function_def_to_graph_def

    with import_nodes(type(graph_def)(versions=graph_def.versions, library=graph_def.library)).as_default():
        body, flat_names = function_def_to_graph_def(definition)
    body.library.CopyFrom(graph_def.library)
    return body, flat_names


class Function:
    """What ties the graph of a function to its FunctionDef."""

    def __init__(self, owner: "Graph", definition: Any, body: "Graph", flat_names: dict[str, str]) -> None:
        self.owner = owner
        self.body = body
        self.arguments = [body.get_node_by_name(argument.name) for argument in definition.signature.input_arg]
        self.results = {key: body.get_tensor_by_name(flat_names[name]) for key, name in sorted(definition.ret.items())}
        self._effects = {key: body.get_node_by_name(name) for key, name in definition.control_ret.items()}
        self._version_as_read = body.version

    def callers(self) -> list[Node]:
        everything = self.owner.nodes_iterator(iterate_functions=True)
        return [node for node in everything if self in functions_of(node)]

    def write(self, definition: Any) -> None:
        """Gives the FunctionDef the nodes that the body has now."""
        if self.body.version == self._version_as_read:
            return
        ends: list[Node | Tensor] = [*self.arguments, *self.results.values(), *self._effects.values()]
        try:
            self.body._check_members(ends, (Node, Tensor))
        except InvalidError as error:
            raise InvalidError(f"the function {self.body.name!r} has lost an argument or a result: {error}") from error
        imported = import_nodes(self.body.to_graph_def(add_shapes=False))
        names = {node.output(0): spec.name for node, spec in zip(self.arguments, definition.signature.input_arg)}
        inner = [node for node in self.body.nodes if node not in self.arguments]
        for node in inner:
            names.update(zip(node.outputs, _output_names(imported.get_operation_by_name(node.name))))
        definition.ClearField("node_def")
        for node in inner:
            node_def = node.to_node_def(definition.node_def.add(), add_shapes=False)
            node_def.input[: len(node.inputs)] = [names[tensor] for tensor in node.inputs]
        definition.ret.update({key: names[tensor] for key, tensor in self.results.items()})
        definition.control_ret.update({key: node.name for key, node in self._effects.items()})


def _output_names(operation: Any) -> list[str]:
    """In a function, a tensor is `node:argument:index`."""
    names = []
    for argument in operation.op_def.output_arg:
        count = operation.get_attr(argument.number_attr) if argument.number_attr else 1
        count = len(operation.get_attr(argument.type_list_attr)) if argument.type_list_attr else count
        names += [f"{operation.name}:{argument.name}:{index}" for index in range(count)]
    return names


def functions_of(node: Node) -> list[Function]:
    """Those that a node calls, or has as its branches or its loop's body."""
    values = [value for key, value in sorted(node._def.attr.items()) if not key.startswith("_")]
    names = [node.op_type, *(each.name for value in values for each in [value.func, *value.list.func])]
    known = node.graph.function_names
    bodies = [node.graph.get_function_graph_by_name(name) for name in names if name in known]
    return [body._function for body in bodies if body._function]


class Visit:
    """A breadth-first visit. A function is visited whole as soon as its call is, but for its placeholders."""

    def __init__(
        self,
        visitor: Any,
        forwards: bool,
        visited_nodes: set[Node] | None = None,
        iterate_functions: bool = False,
        escape_functions: bool = False,
        max_depth: int | None = None,
    ) -> None:
        self._visit = getattr(visitor, "visit_node", visitor)
        self._forwards = forwards
        self._visited = set() if visited_nodes is None else visited_nodes
        self._enters = iterate_functions
        self._escapes = escape_functions
        self._max_depth = max_depth
        self._left: set[Function] = set()

    def start(self, first: Iterable[Node]) -> bool:
        """Tells whether the visitor has ended the visit."""
        nodes = list(first)
        functions = [node.graph._function for node in nodes if node.graph._function and self._escapes]
        if self._spread(nodes, 0):
            return True
        for function in dict.fromkeys(functions):
            if function in self._left:
                continue
            self._left.add(function)
            calls = function.callers()
            if self.start([after for call in calls for after in self._next(call)] if self._forwards else calls):
                return True
        return False

    def _next(self, node: Node) -> list[Node]:
        if self._forwards:
            return [reader for tensor in node.outputs for reader in tensor.consumers()]
        arguments = node.graph._function.arguments if node.graph._function else []
        return [tensor.node for tensor in node.inputs if tensor.node not in arguments]

    def _entrances(self, function: Function) -> list[Node]:
        if self._forwards:
            return [reader for argument in function.arguments for reader in self._next(argument)]
        return [tensor.node for tensor in function.results.values() if tensor.node not in function.arguments]

    def _spread(self, first: list[Node], first_depth: int) -> bool:
        pending = deque((node, first_depth) for node in first)
        while pending:
            node, depth = pending.popleft()
            if node in self._visited or (self._max_depth is not None and depth > self._max_depth):
                continue
            if self._visit(node):
                return True
            self._visited.add(node)
            functions = [each for each in functions_of(node) if each not in self._left] if self._enters else []
            if any(self._spread(self._entrances(function), depth + 1) for function in functions):
                return True
            pending.extend((neighbour, depth + 1) for neighbour in self._next(node))
        return False
