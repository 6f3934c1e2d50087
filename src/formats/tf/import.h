#pragma once

#include <memory>
#include <string_view>

#include "formats/tf/gradients.h"
#include "formats/tf/schema/model.pb.h"
#include "ir/graph.h"

namespace regraft::tf {

/// Adds the file's nodes from `first` on to the graph, with the functions that they use as regions. Variables have no
/// values yet. The elements of constants move out of `meta_graph` into cells.
void import_graph(const std::shared_ptr<proto::MetaGraphDef>& meta_graph, std::shared_ptr<const Dialect> dialect,
                  ir::Graph& graph, int first = 0);

/// Gives the file's functions as regions that no node of a graph shares.
FunctionImporter function_importer(const std::shared_ptr<proto::MetaGraphDef>& meta_graph,
                                   std::shared_ptr<const Dialect> dialect);

/// Adds outputs to a node of an unknown op, until it has the one that `name` asks for. `name` is `node` or `node:k`.
/// Throws if there is no such tensor.
Tensor resolve_tensor(ir::Graph& graph, std::string_view name);

/// The attribute that marks an unknown op in a function, where the file has no definition to place its outputs by.
inline constexpr const char* kOutputsByName = "_outputs_by_name";

}  // namespace regraft::tf
