"""Graph, and the ways to it from TensorFlow and back.

An editor's graph may be incomplete between two calls, which one of regraft's never is. So it holds TensorFlow's own
messages, and hands them to regraft for each rewrite.
"""

import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import regraft as rg
from regraft.compat._shared import to_graph_def
from regraft.compat.graph_def_editor._functions import Function, Visit, body_of
from regraft.compat.graph_def_editor.node import Node, Tensor, Variable, import_nodes, wrong_kind

_VARIABLE_COLLECTIONS = {*tf.compat.v1.GraphKeys._VARIABLE_COLLECTIONS, tf.compat.v1.GraphKeys.GLOBAL_STEP}
_CONTEXTS = (tf.compat.v1.GraphKeys.WHILE_CONTEXT, tf.compat.v1.GraphKeys.COND_CONTEXT)


@dataclass
class SaverInfo:
    """The folder that holds a SavedModel's variables, and the SaverDef that restores them."""

    path: str
    saver_def: Any


class Graph:
    def __init__(
        self,
        g: Any = None,
        name: str | None = None,
        collections: Any = None,
        saver_info: SaverInfo | None = None,
        signature_info: Any = None,
        object_graph_def: Any = None,
        stripped_op_list: Any = None,
        asset_file_def: Any = None,
    ) -> None:
        """`g` is a GraphDef or a tf.Graph. `collections` and `signature_info` are maps as a MetaGraphDef has them."""
        self.name = name or "Anonymous Graph"
        self.frozen = False
        self._version = 0
        self._ids = itertools.count()
        self._nodes: dict[str, Node] = {}
        #: The nodes that have ever named another in their `_class` attribute.
        self._colocated: set[Node] = set()
        self._variables: dict[str, Variable] = {}
        self._collections: dict[str, dict[Any, None]] = {}
        self._saver_info = saver_info
        self._bodies: dict[str, Graph] = {}
        self._function: Function | None = None

        source = g if isinstance(g, tf.Graph) else None
        if source is not None:
            with source.as_default():
                exported = tf.compat.v1.train.export_meta_graph()
            g, collections = exported.graph_def, collections or exported.collection_def
        elif g is None:
            g = tf.Graph().as_graph_def()
        elif not isinstance(g, tf.compat.v1.GraphDef):
            raise wrong_kind(g, "a GraphDef or a tf.Graph")
        # All that is neither a node nor a collection of objects.
        self._meta = tf.compat.v1.MetaGraphDef(
            meta_info_def={"stripped_op_list": stripped_op_list},
            graph_def={"versions": g.versions, "library": g.library},
            saver_def=saver_info.saver_def if saver_info else None,
            signature_def=signature_info,
            object_graph_def=object_graph_def,
            asset_file_def=asset_file_def,
        )
        self._read_nodes(g, source or import_nodes(g))
        for key, collection in (collections or {}).items():
            self._read_collection(key, collection)

    # Looking up.

    @property
    def version(self) -> int:
        return self._version

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(sorted(self._nodes.values(), key=lambda node: node.id_in_graph))

    @property
    def node_names(self) -> tuple[str, ...]:
        return tuple(node.name for node in self.nodes)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for node in self.nodes for tensor in node.outputs]

    @property
    def variable_names(self) -> tuple[str, ...]:
        return tuple(self._variables)

    @property
    def function_names(self) -> tuple[str, ...]:
        return tuple(function.signature.name for function in self._meta.graph_def.library.function)

    @property
    def signatures(self) -> Any:
        return self._meta.signature_def

    @property
    def colocation_groups(self) -> dict[str, frozenset[Node]]:
        pairs = [(group, node) for node in self.nodes for group in node.colocation_groups]
        return {name: frozenset(node for group, node in pairs if group == name) for name in dict(pairs)}

    def __getitem__(self, name: str) -> Any:
        if not isinstance(name, str):
            raise wrong_kind(name, "a name")
        return self.get_tensor_by_name(name) if ":" in name else self.get_node_by_name(name)

    def contains_node(self, name: str) -> bool:
        return name in self._nodes

    def contains_tensor(self, tensor_name: str) -> bool:
        name, _, index = tensor_name.partition(":")
        return name in self._nodes and (index or "0").isdigit() and int(index or 0) < len(self._nodes[name].outputs)

    def get_node_by_name(self, name: str) -> Node:
        if not self.contains_node(name):
            raise rg.InvalidError(f"the graph has no node named {name!r}")
        return self._nodes[name]

    def get_tensor_by_name(self, tensor_name: str) -> Tensor:
        if not self.contains_tensor(tensor_name):
            raise rg.InvalidError(f"the graph has no tensor named {tensor_name!r}")
        name, _, index = tensor_name.partition(":")
        return self._nodes[name].output(int(index or 0))

    def get_variable_by_name(self, name: str) -> Variable:
        if name not in self._variables:
            raise rg.InvalidError(f"the graph has no variable named {name!r}; it has {list(self._variables)}")
        return self._variables[name]

    def get_all_collection_keys(self) -> list[str]:
        return [key for key, members in self._collections.items() if members]

    def get_collection_by_name(self, name: str) -> list[Any]:
        members = list(self._collections.get(name, ()))
        if {Node, Tensor} <= set(map(type, members)):
            raise rg.DTypeError(f"Node collections cannot be Nodes and Tensors, but {name!r} has both")
        return members

    def get_function_graph_by_name(self, function_name: str) -> "Graph":
        """The body of a function, with placeholders for its arguments. Its edits are this graph's."""
        if self._function:
            return self._function.owner.get_function_graph_by_name(function_name)
        if function_name not in self.function_names:
            raise rg.InvalidError(f"the graph has no function named {function_name!r}")
        if function_name not in self._bodies:
            definition = self._meta.graph_def.library.function[self.function_names.index(function_name)]
            graph_def, flat_names = body_of(definition, self._meta.graph_def)
            body = self._bodies[function_name] = Graph(graph_def, function_name)
            body._function = Function(self, definition, body, flat_names)
        return self._bodies[function_name]

    # Changing.

    def unique_name(self, name: str) -> str:
        candidates = itertools.chain([name], (f"{name}_{suffix}" for suffix in itertools.count(1)))
        return next(candidate for candidate in candidates if candidate not in self._nodes)

    def add_node(self, name: str, op_name: str, uniquify_name: bool = False, debug_info: Any = None) -> Node:
        name = self.unique_name(name) if uniquify_name else name
        return self.add_node_from_node_def(
            tf.compat.v1.NodeDef(name=name, op=op_name, experimental_debug_info=debug_info)
        )

    def add_node_from_node_def(self, node_def: Any, set_inputs: bool = False, set_control_inputs: bool = False) -> Node:
        self._check_free(node_def.name)
        inputs = self._inputs_of(node_def) if set_inputs else []
        control_inputs = self._control_inputs_of(node_def) if set_control_inputs else []
        self._note_edit()
        node = self._nodes[node_def.name] = Node(self, next(self._ids), node_def)
        node.set_inputs(inputs)
        node.set_control_inputs(control_inputs)
        return node

    def add_variable(self, name: str) -> Variable:
        if name in self._variables:
            raise rg.InvalidError(f"the graph already has a variable named {name!r}")
        self._note_edit()
        self._variables[name] = Variable(self, VariableDef(variable_name=name))
        return self._variables[name]

    def remove_node_by_name(self, name: str, check_for_refs: bool = True) -> None:
        node = self.get_node_by_name(name)
        outputs = node._outputs or ()
        if check_for_refs and (readers := [reader for output in outputs for reader in output.consumers()]):
            raise rg.InvalidError(f"cannot remove {node}, since {readers[0]} reads it")
        node.set_inputs(())
        node.set_control_inputs(())
        for user in list(node._control_users):
            user.set_control_inputs(before for before in user.control_inputs if before is not node)
        variable = self._variables.pop(f"{name}:0", None)
        for member in [node, *outputs, *([variable] if variable else [])]:
            member.remove_from_collections()
        del self._nodes[name]
        self._drop_contexts_naming(name)

    def rename_node(self, old_name: str, new_name: str) -> None:
        node = self.get_node_by_name(old_name)
        self._check_free(new_name)
        self._note_edit()
        node._def.name = new_name
        self._nodes[new_name] = self._nodes.pop(old_name)

        def renamed(name: str) -> str:
            return new_name + name[len(old_name) :] if name.partition(":")[0] == old_name else name

        for other in self._colocated:
            if old_name in other.colocation_groups:
                other.colocation_groups = tuple(map(renamed, other.colocation_groups))
        for signature in self.signatures.values():
            for info in [*signature.inputs.values(), *signature.outputs.values()]:
                if info.name:
                    info.name = renamed(info.name)
        for variable in self._variables.values():
            for field in ("name", "initial_value_name", "initializer_name", "snapshot_name"):
                setattr(variable, field, renamed(getattr(variable, field)))
        self._variables = {variable.name: variable for variable in self._variables.values()}
        self._drop_contexts_naming(old_name)

    def infer_shapes_and_dtypes(self, starting_nodes: Iterable[Node] | None = None) -> None:
        imported = import_nodes(self.to_graph_def(add_shapes=False))
        for node in self.nodes if starting_nodes is None else self._walk(starting_nodes, forwards=True):
            node._take_outputs(imported.get_operation_by_name(node.name))

    # Traversing.

    def nodes_iterator(
        self, predicate: Callable[[Node], bool] = lambda _: True, iterate_functions: bool = False
    ) -> Iterator[Node]:
        yield from filter(predicate, self.nodes)
        for name in self.function_names if iterate_functions else ():
            yield from filter(predicate, self.get_function_graph_by_name(name).nodes)

    def breadth_first_visitor(
        self, visitor: Any, starting_nodes: Iterable[Node] | None = None, *args: Any, **kwargs: Any
    ) -> bool:
        """Calls `visitor(node)`, or its `visit_node`, until that returns True, and tells whether it did.

        It starts by default from the nodes without inputs.
        """
        first = [node for node in self.nodes if not node.inputs] if starting_nodes is None else starting_nodes
        return Visit(visitor, True, *args, **kwargs).start(first)

    def backwards_breadth_first_visitor(
        self, visitor: Any, starting_nodes: Iterable[Node] | None = None, *args: Any, **kwargs: Any
    ) -> bool:
        last = [node for node in self.nodes if not any(t._consumers for t in node.outputs)]
        return Visit(visitor, False, *args, **kwargs).start(last if starting_nodes is None else starting_nodes)

    def get_frame_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node.get_attr("frame_name") for node in self.nodes if node.has_attr("frame_name")))

    def frame_name_to_nodes(self, frame_name: str) -> tuple[Node, ...]:
        """What follows the frame's Enter nodes, up to and including its Exit nodes."""
        enters = [
            node for node in self.nodes if node.has_attr("frame_name") and node.get_attr("frame_name") == frame_name
        ]
        exits = enters
        for op_type in ("Merge", "Switch", "Exit"):
            exits = [after for node in exits for after in node.output(0).consumers() if after.op_type.endswith(op_type)]
        return tuple(self._walk(enters, forwards=True, stop_at=exits, inclusive=False, control_edges=True))

    def node_to_frame_names(self, n: Node) -> tuple[str, ...]:
        """From the outermost frame inwards."""
        frames = {name: self.frame_name_to_nodes(name) for name in self.get_frame_names()}
        return tuple(sorted((name for name in frames if n in frames[name]), key=lambda name: -len(frames[name])))

    # Back to TensorFlow.

    def to_graph_def(self, add_shapes: bool = True) -> Any:
        graph_def = tf.compat.v1.GraphDef()
        graph_def.CopyFrom(self._meta.graph_def)
        for function in graph_def.library.function:
            if (body := self._bodies.get(function.signature.name)) and body._function:
                body._function.write(function)
        for node in self.nodes:
            node.to_node_def(graph_def.node.add(), add_shapes)
        return graph_def

    def to_tf_graph(self) -> Any:
        meta_graph = self._to_meta_graph()
        # Given these, the import would add a saver.
        meta_graph.ClearField("saver_def")
        held_back = {key: self._collections[key] for key in meta_graph.collection_def if key in _VARIABLE_COLLECTIONS}
        for key in held_back:
            del meta_graph.collection_def[key]
        with tf.Graph().as_default() as graph:
            tf.compat.v1.train.import_meta_graph(meta_graph)
            made = {
                v: tf.compat.v1.Variable.from_proto(v.to_proto()) for members in held_back.values() for v in members
            }
        for key, members in held_back.items():
            for variable in members:
                graph.add_to_collection(key, made[variable])
        return graph

    def to_saved_model(self, saved_model_path: str | os.PathLike[str], tags: Iterable[str] | None = None) -> Any:
        """The variables' values are those of the SavedModel that the graph was read from."""
        path = Path(saved_model_path)
        if path.exists():
            raise rg.InvalidError(f"{path} exists already")
        if self._variables and not self._saver_info:
            raise rg.UnsupportedError(
                "the graph has variables but no values for them; read it with saved_model_to_graph"
            )
        model = SavedModel(saved_model_schema_version=1, meta_graphs=[self._to_meta_graph()])
        model.meta_graphs[0].meta_info_def.tags.extend([tf.saved_model.SERVING] if tags is None else tags)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            folder = Path(scratch, "model")
            (folder / "variables").mkdir(parents=True)
            (folder / "saved_model.pb").write_bytes(model.SerializeToString())
            if self._saver_info:
                shutil.copytree(self._saver_info.path, folder / "variables", dirs_exist_ok=True)
                if (assets := Path(self._saver_info.path).parent / "assets").is_dir():
                    shutil.copytree(assets, folder / "assets")
            folder.rename(path)
        return model

    def visualize(self) -> rg.Graph:
        """regraft's view of the graph, which a notebook draws, and whose `to_dot` is for Graphviz."""
        return rg.load(self.to_graph_def())

    def __repr__(self) -> str:
        return f"<gde.Graph {self.name!r} of {len(self._nodes)} nodes>"

    def _walk(
        self,
        seeds: Iterable[Node],
        forwards: bool,
        within: Iterable[Node] | None = None,
        stop_at: Iterable[Node | Tensor] = (),
        inclusive: bool = True,
        control_edges: bool = False,
    ) -> list[Node]:
        """On the editor's own edges, since scripts walk between edits, and a copy would cost the whole graph each."""
        first, stops, allowed = list(seeds), list(stop_at), None if within is None else list(within)
        self._check_members([*first, *stops, *(allowed or ())], (Node, Tensor))
        barriers, is_allowed = set(stops), None if allowed is None else set(allowed).__contains__
        found: set[Node] = set()
        pending = list(first)
        while pending:
            node = pending.pop()
            if node in found or (is_allowed and not is_allowed(node)):
                continue
            found.add(node)
            if node in barriers:
                continue
            for tensor in (node._outputs or ()) if forwards else node.inputs:
                if tensor not in barriers:
                    pending += tensor._consumers if forwards else [tensor.node]
            if control_edges:
                pending += node._control_users if forwards else node.control_inputs
        return sorted(found if inclusive else found.difference(first), key=lambda node: node.id_in_graph)

    def _rewrite(self, edit: Callable[[rg.Graph], object]) -> None:
        """Makes one of regraft's edits. Nodes that keep their names stay the same objects."""
        self._note_edit()
        if self._function:
            raise rg.UnsupportedError(f"{self} is a function; rewrite the graph that calls it")
        native = self.visualize()
        before = {node: (node.inputs, node.attrs.get("shape")) for node in native.nodes}
        if edit(native) == 0:
            return
        unchanged = {n.name for n in native.nodes if before.get(n) == (n.inputs, n.attrs.get("shape"))}
        # Saving freezes a graph, which drops its assignments, so only what has changed is taken from the file.
        graph_def = to_graph_def(native)
        saved = [node_def for node_def in graph_def.node if node_def.name not in unchanged]
        kept = {node.name for node in native.nodes} - {node_def.name for node_def in saved}
        nodes = [node.to_node_def(add_shapes=False) for node in self.nodes if node.name in kept] + saved
        library = self.to_graph_def(add_shapes=False).library
        graph_def = tf.compat.v1.GraphDef(node=nodes, versions=graph_def.versions, library=library)
        imported = import_nodes(graph_def)
        for node in self.nodes:
            node.set_inputs(())
        for name in self._nodes.keys() - {node.name for node in graph_def.node}:
            self.remove_node_by_name(name)
        self._read_nodes(graph_def, imported)

    # The rest.

    def _note_edit(self) -> None:
        if self.frozen:
            raise RuntimeError(f"{self} is frozen")
        if self._function:
            self._function.owner._note_edit()
        self._version += 1

    def _check_free(self, name: str) -> None:
        if name in self._nodes:
            raise rg.InvalidError(f"the graph already has a node named {name!r}")

    def _check_members(self, members: Iterable[Any], kinds: type | tuple[type, ...]) -> None:
        for member in members:
            if not isinstance(member, kinds):
                raise wrong_kind(
                    member, f"a gde.{kinds.__name__}" if isinstance(kinds, type) else "a gde.Node or Tensor"
                )
            if member.graph is not self:  # type: ignore[attr-defined]
                raise rg.InvalidError(f"{member} belongs to another graph than {self}; look its name up in this one")
            node: Any = getattr(member, "node", member)
            if self._nodes.get(node.name) is not node:
                raise rg.InvalidError(f"{node} has been removed from its graph")

    def _inputs_of(self, node_def: Any) -> list[Tensor]:
        return [self.get_tensor_by_name(name) for name in node_def.input if not name.startswith("^")]

    def _control_inputs_of(self, node_def: Any) -> list[Node]:
        return [self.get_node_by_name(name[1:]) for name in node_def.input if name.startswith("^")]

    def _read_nodes(self, graph_def: Any, imported: Any) -> None:
        for node_def in graph_def.node:
            if node_def.name in self._nodes:
                self._nodes[node_def.name]._adopt(node_def)
            else:
                self.add_node_from_node_def(node_def)
            self._nodes[node_def.name]._take_outputs(imported.get_operation_by_name(node_def.name))
        for node_def in graph_def.node:
            self._nodes[node_def.name].set_inputs(self._inputs_of(node_def))
            self._nodes[node_def.name].set_control_inputs(self._control_inputs_of(node_def))

    def _read_collection(self, key: str, collection: Any) -> None:
        if collection.WhichOneof("kind") == "node_list":
            self._collections[key] = dict.fromkeys(self[name] for name in collection.node_list.value)
        elif key in _VARIABLE_COLLECTIONS:
            for proto in map(VariableDef.FromString, collection.bytes_list.value):
                self._variables.setdefault(proto.variable_name, Variable(self, proto)).add_to_collection(key)
        else:
            self._meta.collection_def[key].CopyFrom(collection)

    def _drop_contexts_naming(self, name: str) -> None:
        """TensorFlow needs these records only to differentiate its old loops, and fails on one that is out of date."""
        records = self._meta.collection_def
        for key in [key for key in _CONTEXTS if key in records]:
            if any(f"{name}:".encode() in record for record in records[key].bytes_list.value):
                del records[key]

    def _to_meta_graph(self) -> Any:
        meta_graph = tf.compat.v1.MetaGraphDef()
        meta_graph.CopyFrom(self._meta)
        meta_graph.graph_def.CopyFrom(self.to_graph_def())
        for key, members in self._collections.items():
            for member in members:
                if isinstance(member, Variable):
                    meta_graph.collection_def[key].bytes_list.value.append(member.to_proto().SerializeToString())
                else:
                    meta_graph.collection_def[key].node_list.value.append(member.name)
        return meta_graph


def saved_model_to_graph(
    saved_model_path: str | os.PathLike[str],
    tag: str | Iterable[str] | None = None,
    include_saver: bool = True,
    include_signatures: bool = True,
    fallback_to_default_graph: bool = False,
) -> Graph:
    folder = Path(saved_model_path)
    if not (folder / "saved_model.pb").is_file():
        raise rg.InvalidError(f"{folder} is not a SavedModel: it has no saved_model.pb")
    meta_graphs = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs
    tags = {tag} if isinstance(tag, str) else set(tag or ())
    found = [each for each in meta_graphs if tags <= set(each.meta_info_def.tags)]
    if not found and fallback_to_default_graph:
        found = meta_graphs[:1]
    if len(found) != 1:
        present = [list(each.meta_info_def.tags) for each in meta_graphs]
        raise rg.InvalidError(f"the tag {tag!r} must choose one of the graphs in {folder}, which have {present}")
    meta = found[0]
    has_saver = include_saver and meta.HasField("saver_def")
    return Graph(
        meta.graph_def,
        folder.name,
        meta.collection_def,
        SaverInfo(str(folder / "variables"), meta.saver_def) if has_saver else None,
        meta.signature_def if include_signatures else None,
        meta.object_graph_def if meta.HasField("object_graph_def") else None,
        meta.meta_info_def.stripped_op_list,
        meta.asset_file_def,
    )
