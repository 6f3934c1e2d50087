#include "formats/tf/interface.h"

#include <algorithm>

#include "formats/tf/import.h"
#include "formats/tf/model_file.h"
#include "formats/tf/nodes.h"
#include "formats/tf/training.h"
#include "formats/tf/values.h"
#include "ir/order.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

/// A sparse or a ragged tensor is listed by its parts.
void add_tensors(const std::string& key, const proto::TensorInfo& info, ir::Graph& graph, ir::NamedTensors& tensors) {
  if (info.has_coo_sparse()) {
    tensors.emplace_back(key + "/indices", resolve_tensor(graph, info.coo_sparse().indices_tensor_name()));
    tensors.emplace_back(key + "/values", resolve_tensor(graph, info.coo_sparse().values_tensor_name()));
    tensors.emplace_back(key + "/dense_shape", resolve_tensor(graph, info.coo_sparse().dense_shape_tensor_name()));
  } else if (info.has_composite_tensor()) {
    const auto& parts = info.composite_tensor().components();
    for (int i = 0; i < parts.size(); ++i) add_tensors(text("{}/{}", key, i), parts[i], graph, tensors);
  } else {
    const Tensor tensor = resolve_tensor(graph, info.name());
    Type& declared = tensor->declared;
    if (declared.dtype == DType::unknown) declared.dtype = to_dtype(info.dtype());
    // A signature that was written by hand may have an empty shape just because it says nothing.
    if (!declared.shape && !info.tensor_shape().dim().empty()) declared.shape = to_partial_shape(info.tensor_shape());
    tensors.emplace_back(key, tensor);
  }
}

void apply_signature(const proto::SignatureDef& signature, ir::Graph& graph) {
  for (const std::string& key : sorted_keys(signature.inputs())) {
    add_tensors(key, signature.inputs().at(key), graph, graph.inputs);
  }
  for (const std::string& key : sorted_keys(signature.outputs())) {
    add_tensors(key, signature.outputs().at(key), graph, graph.outputs);
  }
}

/// A placeholder, or the end of an input pipeline, which has to be fed in its place.
bool is_source(const ir::Node& node) { return node.role == ir::Role::input || ends_pipeline(node); }

/// Whether the node serves to train, save, initialise or watch the model, and not to compute its results.
bool is_auxiliary(const ir::Node& node) {
  const std::string scoped = "/" + node.name();
  const bool in_gradient = scoped.find("/gradients/") != std::string::npos ||
                           scoped.find("/gradients_") != std::string::npos;  // Only the name scope tells.
  return in_gradient || node.output_count() == 0 || assigns_variable(node) || node.op.ends_with("Summary") ||
         node.op.starts_with("Restore") || is_op(node, {"VarIsInitializedOp", "IsVariableInitialized"}) ||
         (node.output()->declared.dtype == DType::string && !is_source(node));
}

/// By id, how many loops and branches lie around a node's outputs.
std::vector<int> nesting_depths(const ir::Graph& graph) {
  std::vector<int> depths(graph.id_limit());
  for (const ir::Node* node : forward_order(graph)) {
    int& depth = depths[node->id()];
    bool is_of_loop = false;
    for (const ir::Node* before : predecessors(*node)) {
      // These wait for a node inside a branch without lying there.
      const bool only_waits = is_op(*node, "ControlTrigger") || is_merge(*node);
      if (!only_waits || std::ranges::count(node->control_inputs(), before) == 0)
        depth = std::max(depth, depths[before->id()]);
      is_of_loop |= is_op(*before, "LoopCond") || is_next_iteration(*before);
    }
    if (is_enter(*node) || (is_switch(*node) && !is_of_loop)) ++depth;
    if (is_exit(*node) || (is_merge(*node) && !is_of_loop)) --depth;
  }
  return depths;
}

/// TensorFlow 2 copies every result of a loop or a branch, and reserves lists that it then does not use.
bool is_spare_copy(const ir::Node& node) {
  if (is_op(node, {"TensorListReserve", "EmptyTensorList"})) return true;
  if (!is_identity(node) || node.input(0)->producer().regions.size() < 2) return false;
  // One that was given a name is meant to be read.
  if (!node.name().substr(node.name().rfind('/') + 1).starts_with("Identity")) return false;
  const ir::Nodes copies = successors(node.input(0)->producer());
  return std::ranges::any_of(copies, [](const ir::Node* copy) { return !successors(*copy).empty(); });
}

bool is_spare_exit(const ir::Node& node) {
  if (!is_exit(node) || node.inputs().empty() || node.input(0)->producer().inputs().size() != 2) return false;
  // The last value of a loop variable is a result only if that of no other is used.
  for (const ir::Node* sibling : node.input(0)->producer().input(1)->users()) {
    for (const ir::Node* exit : successors(*sibling)) {
      if (is_exit(*exit) && !exit->output()->users().empty()) return true;
    }
  }
  return false;
}

/// Flags, by id, the nodes that are seeds and those that data flows to from there, along the edges that `passes`.
std::vector<bool> downstream(const ir::Graph& graph, bool (*is_seed)(const ir::Node&),
                             bool (*passes)(const ir::Node&, const ir::Node&)) {
  std::vector<bool> flags(graph.id_limit());
  ir::Nodes pending = graph.nodes();
  std::erase_if(pending, [&](const ir::Node* node) { return !is_seed(*node); });
  for (const ir::Node* node : pending) flags[node->id()] = true;
  while (!pending.empty()) {
    const ir::Node& node = *pending.back();
    pending.pop_back();
    for (const Tensor output : node.outputs()) {
      for (ir::Node* user : output->users()) {
        if (flags[user->id()] || !passes(node, *user)) continue;
        flags[user->id()] = true;
        pending.push_back(user);
      }
    }
  }
  return flags;
}

/// What updates running statistics or fills a pipeline, and what is computed for that, is no result unless there is no
/// other.
void leave_out_updates(const ir::Graph& graph, ir::Nodes& sinks) {
  ir::Nodes updates = graph.nodes();
  std::erase_if(updates, [](const ir::Node* node) { return !is_statistic_update(*node) && !fills_pipeline(*node); });
  std::vector<bool> flags(graph.id_limit());
  for (const ir::Node* node : ir::ancestors(updates)) flags[node->id()] = true;
  const auto serves_update = [&](const ir::Node* node) { return static_cast<bool>(flags[node->id()]); };
  if (!std::ranges::all_of(sinks, serves_update)) std::erase_if(sinks, serves_update);
}

void add_by_name(Tensor tensor, ir::NamedTensors& tensors) {
  tensors.emplace_back(tensor->index() == 0 ? tensor->producer().name() : tensor->name(), tensor);
}

/// The outputs are what the model computes from its sources and uses no further. The inputs are the sources they need.
void infer_interface(ir::Graph& graph) {
  const ir::Nodes nodes = graph.nodes();
  const bool has_sources = std::ranges::any_of(nodes, [](const ir::Node* node) { return is_source(*node); });
  const std::vector<bool> computed =
      downstream(graph, has_sources ? is_source : is_tf, [](auto&, auto&) { return true; });
  const std::vector<bool> auxiliary =
      downstream(graph, is_auxiliary, [](const ir::Node& before, const ir::Node& after) {
        // A model may well compute from strings, or from what an assignment gives.
        return before.output()->declared.dtype != DType::string && !assigns_variable(before) && !is_source(after);
      });

  const std::vector<int> depths = nesting_depths(graph);
  ir::Nodes sinks;
  for (ir::Node* node : nodes) {
    const auto is_model = [&](const ir::Node* after) { return !auxiliary[after->id()]; };
    const bool is_used = std::ranges::any_of(successors(*node), is_model);
    if (computed[node->id()] && is_model(node) && !is_used && !is_source(*node) && depths[node->id()] <= 0 &&
        !is_spare_exit(*node) && !is_spare_copy(*node)) {
      sinks.push_back(node);
    }
  }
  leave_out_updates(graph, sinks);
  for (const ir::Node* node : sinks) {
    const bool has_side_outputs = is_merge(*node) || node->op.starts_with("FusedBatchNorm");
    for (const Tensor output : node->outputs()) {
      if (output->index() == 0 || !has_side_outputs) add_by_name(output, graph.outputs);
    }
  }

  std::unordered_set<Tensor> fed;
  for (const ir::Node* node : nodes) {
    for (const Tensor output : is_source(*node) ? node->outputs() : Tensors()) fed.insert(output);
  }
  std::unordered_set<Tensor> needed;
  for (const ir::Node* node : ir::ancestors(sinks, fed)) needed.insert(node->inputs().begin(), node->inputs().end());
  for (const ir::Node* node : nodes) {
    for (const Tensor output : node->outputs()) {
      if (fed.contains(output) && (sinks.empty() || needed.contains(output))) add_by_name(output, graph.inputs);
    }
  }
}

}  // namespace

std::vector<std::string> signature_keys(const proto::MetaGraphDef& meta_graph) {
  std::vector<std::string> keys = sorted_keys(meta_graph.signature_def());
  std::erase_if(keys, [](const std::string& key) { return key.starts_with("__saved_model_"); });
  return keys;
}

std::string declare_interface(const proto::MetaGraphDef& meta_graph, const std::optional<std::string>& signature,
                              ir::Graph& graph) {
  const std::vector<std::string> keys = signature_keys(meta_graph);
  std::string key = signature.value_or(keys.size() == 1 ? keys[0] : "serving_default");
  if (std::ranges::find(keys, key) == keys.end()) {
    if (!signature) {
      infer_interface(graph);
      return {};
    }
    fail(Error::Kind::not_found, "there is no signature {}; {}", quote(key),
         keys.empty() ? "the file has none" : "the signatures are " + quote_all(keys, keys.size()));
  }
  try {
    apply_signature(meta_graph.signature_def().at(key), graph);
  } catch (const Error& error) {
    throw error.within(text("signature {}", quote(key)));
  }
  return key;
}

std::string describe_interface(const ir::Graph& graph) {
  std::string description;
  for (const auto& [key, input] : graph.inputs) description += text("{}={}: {}\n", key, input->name(), input->declared);
  for (const auto& [key, output] : graph.outputs) description += text("{}={}\n", key, output->name());
  return description;
}

}  // namespace regraft::tf
