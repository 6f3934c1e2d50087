"""A stand-in for graph_def_editor: `import regraft.compat.graph_def_editor as gde`."""
# ruff: noqa: F403

from regraft.compat.graph_def_editor import rewrite as rewrite
from regraft.compat.graph_def_editor.edit import *
from regraft.compat.graph_def_editor.graph import Graph as Graph
from regraft.compat.graph_def_editor.graph import SaverInfo as SaverInfo
from regraft.compat.graph_def_editor.graph import saved_model_to_graph as saved_model_to_graph
from regraft.compat.graph_def_editor.match import *
from regraft.compat.graph_def_editor.node import Node as Node
from regraft.compat.graph_def_editor.node import Tensor as Tensor
from regraft.compat.graph_def_editor.node import Variable as Variable
from regraft.compat.graph_def_editor.reroute import *
from regraft.compat.graph_def_editor.select import *
from regraft.compat.graph_def_editor.subgraph import *
from regraft.compat.graph_def_editor.transform import *
from regraft.compat.graph_def_editor.util import *
