#include "formats/export.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "array/arrangement.h"
#include "autodiff/custom_gradient.h"
#include "autodiff/gradient.h"
#include "autodiff/user_kernel.h"
#include "formats/carried_state.h"
#include "formats/complex_pairs.h"
#include "formats/input_ranks.h"
#include "formats/selection.h"
#include "ir/order.h"
#include "ir/queries.h"
#include "nn/regularization.h"
#include "ops/control_flow.h"
#include "ops/shape.h"
#include "passes/cases.h"
#include "passes/loops.h"
#include "passes/lower.h"
#include "passes/pipeline.h"
#include "passes/simplify.h"

namespace regraft {
namespace {

using NodeSet = std::unordered_set<const ir::Node*>;

bool is_leaf(const ir::Node& node) { return node.role != ir::Role::computed; }

/// Adds to `nodes` whatever follows one of them.
void add_descendants(NodeSet& nodes) {
  for (std::vector<const ir::Node*> pending(nodes.begin(), nodes.end()); !pending.empty();) {
    ir::Nodes users = pending.back()->control_users();
    for (const Tensor output : pending.back()->outputs())
      users.insert(users.end(), output->users().begin(), output->users().end());
    pending.pop_back();
    std::ranges::copy_if(users, std::back_inserter(pending),
                         [&](const ir::Node* user) { return nodes.insert(user).second; });
  }
}

/// Whether one of `foreign` may lie in a TF1 loop, which can only be lowered whole.
bool may_lie_on_a_cycle(const ir::Nodes& ordered, const NodeSet& foreign) {
  NodeSet seen;
  NodeSet after_heads;
  ir::Nodes tails;
  for (const ir::Node* node : ordered) {
    for (const Tensor input : node->inputs()) {
      if (!input || seen.contains(&input->producer())) continue;
      after_heads.insert(node);
      tails.push_back(&input->producer());
    }
    seen.insert(node);
  }
  add_descendants(after_heads);
  return std::ranges::any_of(
      ir::ancestors(tails), [&](const ir::Node* node) { return after_heads.contains(node) && foreign.contains(node); });
}

/// Whether one of `foreign` reads a constant of a TF1 branch that is kept. The branch can then only be lowered whole.
bool reads_from_a_branch(const NodeSet& foreign) {
  const auto is_kept = [&](const ir::Node* pivot) { return !foreign.contains(pivot); };
  const auto is_guarded = [&](Tensor input) {
    return input && input->producer().cell && std::ranges::any_of(input->producer().control_inputs(), is_kept);
  };
  return std::ranges::any_of(foreign,
                             [&](const ir::Node* node) { return std::ranges::any_of(node->inputs(), is_guarded); });
}

/// Whether a control edge orders one of `foreign` before or after an assignment. Lowering them alone would lose it.
bool is_ordered_around(const ir::Nodes& assignments, const NodeSet& foreign) {
  const auto waits_for = [](const ir::Node* node, const NodeSet& others) {
    return std::ranges::any_of(node->control_inputs(), [&](const ir::Node* other) { return others.contains(other); });
  };
  NodeSet later(assignments.begin(), assignments.end());
  add_descendants(later);
  return std::ranges::any_of(foreign, [&](const ir::Node* node) { return waits_for(node, later); }) ||
         std::ranges::any_of(ir::ancestors(assignments),
                             [&](const ir::Node* node) { return waits_for(node, foreign); });
}

/// The attributes of a weight that is to be stored as `view` reads it.
Attributes with_arrangement(Attributes attrs, const ir::Node& view, const Shape& from, const Shape& to) {
  Arrangement arrangement = Arrangement::of(attrs);
  arrangement.append(from, view.is(ops::transpose_op) ? view.params.as<ops::OnAxes>().axes : Shape(), to);
  attrs.erase(kArrangementAttribute);
  if (const std::string steps = arrangement.str(); !steps.empty()) attrs[kArrangementAttribute] = steps;
  return attrs;
}

/// Computes ahead what follows from constants alone, and stores a weight in the one arrangement that is read.
void fold_stored_values(ir::Graph& lowered, const std::unordered_set<const Cell*>& shared, bool must_change_shape) {
  for (const ir::Node* node : ir::live_nodes(lowered)) {
    if (node->def->kind == OpKind::structural || node->output_count() != 1 || !node->output()->type().is_static())
      continue;
    const ir::Node& first = node->input(0)->producer();
    const bool rearranges = first.is(variable_op) && first.output()->users().size() == 1 &&
                            !shared.contains(first.cell.get()) &&
                            (node->is(ops::transpose_op) || node->def->kind == OpKind::view);
    std::vector<Facts> facts;
    size_t bytes_read = 0;
    for (const Tensor input : node->inputs()) {
      facts.push_back(rearranges && facts.empty() ? Facts::of(first.cell->read()) : input->facts());
      bytes_read += facts.back().known.bytes();
    }
    const Type& type = node->output()->type();
    const bool grows = element_count(type.static_shape()) * size_of(type.dtype) > bytes_read;
    if (grows || !std::ranges::all_of(facts, [](const Facts& each) { return static_cast<bool>(each.known); })) continue;

    const Attributes attrs =
        rearranges ? with_arrangement(first.attrs, *node, facts[0].known.shape(), type.static_shape()) : Attributes();
    if (must_change_shape && Arrangement::of(attrs).starts_from(type.static_shape())) continue;

    std::vector<const Facts*> operands;
    for (const Facts& each : facts) operands.push_back(&each);
    const std::vector<Array> values = node->def->kind == OpKind::view
                                          ? std::vector{facts[0].known.reshaped(type.static_shape())}
                                          : lowered.evaluator()->evaluate(*node->def, node->params, operands, {type});
    if (values.empty()) continue;
    const CursorScope beside(*node);
    const Tensor leaf =
        emit_stored(lowered, std::make_shared<Cell>(values[0]), rearranges ? first.role : ir::Role::constant);
    if (rearranges) leaf->label = first.output()->label;
    leaf->producer().attrs = attrs;
    ir::replace_uses(node->output(), leaf);
  }
  ir::remove_dead_nodes(lowered);
}

/// Returns whether the format holds every derivative that is not that of the forward ops.
bool keep_derivatives(ir::Graph& lowered, const Rewrite& keep) {
  bool holds_all = true;
  for (ir::Node* node : ir::live_nodes(lowered)) {
    for (const ir::Region& region : node->regions) holds_all &= keep_derivatives(*region.graph, keep);
    if (!has_gradient_rule(*node) && !stops_a_gradient(*node)) continue;
    const CursorScope beside(*node);
    const Tensors kept = keep ? keep(*node) : Tensors{};
    for (size_t i = 0; i < kept.size(); ++i) ir::replace_uses(node->output(i), kept[i]);
    holds_all &= !kept.empty();
  }
  return holds_all;
}

/// Replaces the nodes that a format cannot keep by core nodes, in place. They are lowered together, as one function of
/// whatever they read from the others.
class Conversion {
 public:
  Conversion(ir::Graph& graph, const ExportTarget& target) : graph_(graph), target_(target) {}

  void run() {
    attributes_ = ops::attributes_for_conversion(graph_);
    add_attributes(graph_);
    sort_nodes();
    if (foreign_.empty()) return;
    const std::vector<std::pair<std::string, Tensor>> weights = graph_.weights();
    for (const ir::Node* node : graph_.nodes()) {
      if (node->cell) stored_names_[node->cell.get()] = node->output()->name();
    }
    for (const auto& [name, weight] : weights) stored_names_[weight->producer().cell.get()] = name;
    find_border();
    const std::shared_ptr<ir::Graph> lowered = lower_foreign_nodes(ops::Coincidences::built);
    usual_types_ = usual_types(*lowered);
    for (const std::shared_ptr<Cell>& cell : return_carried_state(*lowered))
      state_.emplace_back(cell.get(), name_of(*cell));
    prepare_for_target(*lowered);
    if (writes_pairs_) retype_leaves_as_pairs(graph_);
    splice(lowered);
  }

 private:
  void sort_nodes() {
    const ir::Nodes needed = ir::nodes_behind(graph_.outputs);
    const auto is_foreign = [&](const ir::Node* node) {
      return !is_leaf(*node) && !(node->dialect && target_.keeps(*node));
    };
    std::ranges::copy_if(needed, std::inserter(foreign_, foreign_.end()), is_foreign);
    // A backward pass reads what happens inside the forward nodes, and would otherwise have to run them again.
    // And the reads of a variable are ordered around an assignment by edges that lowering must see.
    const auto involves_all = [&](const ir::Node* node) { return node->is(gradient_op) || target_.assigns(*node); };
    writes_pairs_ = !target_.has_complex && !foreign_.empty() && has_complex_values(graph_);
    ir::Nodes assignments;
    std::ranges::copy_if(needed, std::back_inserter(assignments),
                         [&](const ir::Node* node) { return !foreign_.empty() && target_.assigns(*node); });
    const bool lowers_all = writes_pairs_ || is_ordered_around(assignments, foreign_) ||
                            std::ranges::any_of(foreign_, involves_all) || may_lie_on_a_cycle(needed, foreign_) ||
                            reads_from_a_branch(foreign_);
    for (const ir::Node* node : needed) {
      if (lowers_all && !is_leaf(*node)) foreign_.insert(node);
    }

    std::ranges::copy_if(graph_.nodes(), std::inserter(dropped_, dropped_.end()),
                         [&](const ir::Node* node) { return lowers_all ? !is_leaf(*node) : is_foreign(node); });
    add_descendants(dropped_);
    for (const ir::Node* node : needed) {
      if (!foreign_.contains(node)) dropped_.erase(node);
    }
    dropped_.erase(&graph_.exit());
    if (foreign_.empty() && !dropped_.empty()) remove_dropped_nodes();
  }

  void find_border() {
    std::unordered_set<Tensor> seen;
    const auto note = [&](Tensors& list, Tensor tensor) {
      if (seen.insert(tensor).second) list.push_back(tensor);
    };
    for (const auto& [name, output] : graph_.outputs) {
      if (foreign_.contains(&output->producer())) note(results_, output);
    }
    for (ir::Node* node : graph_.nodes()) {
      // Waiting for a call or a loop that is kept, and that changes nothing, would draw it into the lowered part.
      for (ir::Node* before : ir::Nodes(node->control_inputs())) {
        if (foreign_.contains(node) && !foreign_.contains(before) && !before->regions.empty() &&
            !target_.assigns(*before))
          node->erase_control_input(*before);
      }
      for (const Tensor input : node->inputs()) {
        if (!input || input->producer().cell) continue;
        const bool comes_from_foreign = foreign_.contains(&input->producer());
        if (foreign_.contains(node) && !comes_from_foreign) note(parameters_, input);
        if (!dropped_.contains(node) && comes_from_foreign) note(results_, input);
      }
    }
  }

  bool is_still_read(const ir::Node& leaf) const {
    const auto stays = [&](const ir::Node* user) { return !dropped_.contains(user); };
    return std::ranges::any_of(leaf.output()->users(), stays) || std::ranges::any_of(leaf.control_users(), stays) ||
           std::ranges::count(graph_.outputs, leaf.output(), &NamedTensors::value_type::second) > 0;
  }

  std::shared_ptr<ir::Graph> lower_foreign_nodes(ops::Coincidences coincidences) const {
    const std::shared_ptr<ir::Graph> snapshot = ir::snapshot(graph_, parameters_, results_, {});
    restructure(*snapshot);
    std::vector<Facts> facts;
    for (const Tensor parameter : parameters_) {
      check_operand(parameter);
      facts.push_back(parameter->facts());
    }
    const LowerOptions options{.label_for = &Tensor::name, .duplicates_tails = true};
    if (target_.has_cases) return lower_by_cases(*snapshot, facts, options, coincidences);
    std::shared_ptr<ir::Graph> lowered = lower(*snapshot, facts, options).graph;
    for (const ir::Node* node : lowered->nodes()) {
      if (node->is(ops::if_op) && !ops::has_ranks(*node) && target_.needs_ranks)
        fail(Error::Kind::needs_constant, "{}: its branches give different ranks", node->describe());
    }
    return lowered;
  }

  /// For a format that has to say a rank for each output.
  Types usual_types(const ir::Graph& lowered) const {
    const auto lacks_rank = [](Tensor result) { return result && !result.has_rank() && !result->type().is_list(); };
    if (!target_.has_cases || std::ranges::none_of(lowered.results(), lacks_rank)) return {};
    Types types;
    try {
      const std::shared_ptr<ir::Graph> usual = lower_foreign_nodes(ops::Coincidences::ignored);
      for (const Tensor result : usual->results()) types.push_back(result->type());
    } catch (const Error&) {
      // The model relies on a coincidence.
    }
    return types;
  }

  /// As `Graph::state` has it.
  std::string name_of(const Cell& cell) const {
    for (const auto& [alias, tensor] : graph_.aliases()) {
      if (tensor->producer().cell.get() == &cell) return alias;
    }
    return stored_names_.at(&cell);
  }

  void add_attributes(const ir::Graph& graph) const {
    for (ir::Node* node : graph.nodes()) {
      const auto found = attributes_.find(node->cell.get());
      // Where the layers are kept, as in an ONNX Constant, they say it themselves.
      if (found != attributes_.end() && node->op != "Constant")
        node->attrs.insert(found->second.begin(), found->second.end());
    }
  }

  void keep_or_mark_derivatives(ir::Graph& lowered) {
    if (keep_derivatives(lowered, target_.keep_derivative)) return;
    for (const auto& [name, weight] : graph_.weights())
      attributes_[weight->producer().cell.get()][ops::kLostTermsAttribute] = true;
    add_attributes(graph_);
  }

  void prepare_for_target(ir::Graph& lowered) {
    // A file computes outputs. It neither updates variables nor asserts.
    lowered.exit().clear_control_inputs();
    run_passes(lowered, {{"keep-derivatives", [&](ir::Graph& graph) { keep_or_mark_derivatives(graph); }},
                         rewriting("simplify")});
    refuse_user_kernels(lowered);
    if (!target_.has_complex) run_passes(lowered, {{"complex-to-pairs", complex_to_pairs}});
    run_passes(lowered, {{"hoist-invariants", hoist_invariants}, rewriting("simplify")});
    add_attributes(lowered);
    if (target_.optimize) target_.optimize(lowered);

    std::unordered_set<const Cell*> shared;
    for (const auto& [cell, name] : state_) shared.insert(cell);
    for (const ir::Node* node : graph_.nodes()) {
      if (node->cell && is_still_read(*node)) shared.insert(node->cell.get());
    }
    for (const ir::Node* node : lowered.nodes()) {
      const auto name = stored_names_.find(node->cell.get());
      if (name != stored_names_.end()) node->output()->label = name->second;
    }
    run_passes(lowered, {{"fold-stored-values",
                          [&](ir::Graph& graph) { fold_stored_values(graph, shared, target_.has_checkpoints); }}});
    if (target_.raise) target_.raise(lowered);
  }

  void splice(const std::shared_ptr<ir::Graph>& lowered) {
    ir::TensorMap mapping;
    for (size_t i = 0; i < parameters_.size(); ++i) mapping[lowered->parameters()[i]] = parameters_[i];
    remove_dropped_nodes();
    std::unordered_map<const Cell*, Tensor> leaves;
    for (const ir::Node* node : graph_.nodes()) {
      if (node->cell) leaves[node->cell.get()] = node->output();
    }
    ir::Nodes nodes = ir::live_nodes(*lowered);
    std::erase_if(nodes, [&](const ir::Node* node) {
      if (const auto leaf = leaves.find(node->cell.get()); leaf != leaves.end()) mapping[node->output()] = leaf->second;
      return is_leaf(*node) && mapping.contains(node->output());
    });

    const ir::Nodes copies = ir::copy_nodes(nodes, graph_, mapping);
    for (size_t i = 0; i < nodes.size(); ++i) {
      // Its regions point to the graph that they were built in.
      if (!copies[i]->regions.empty()) copies[i]->extra = lowered;
      for (size_t k = 0; k < nodes[i]->output_count(); ++k) {
        const Tensor original = nodes[i]->output(k);
        copies[i]->output(k)->set_facts(original->facts());
        if (!original->label.empty()) graph_.set_name(copies[i]->output(k), graph_.unique_name(original->label));
      }
    }
    for (ir::Node* copy : copies) name_the_rest(*copy);
    for (size_t i = 0; i < results_.size(); ++i) {
      const Tensor result = mapping.at(lowered->results()[i]);
      if (i < usual_types_.size() && !result.has_rank()) result->declared = usual_types_[i];
      ir::replace_uses(results_[i], result);
      for (auto& [name, output] : graph_.outputs) output = output == results_[i] ? result : output;
    }
    for (const ir::Node* copy : copies) {
      if (copy->cell) leaves[copy->cell.get()] = copy->output();
    }
    for (size_t i = 0; i < state_.size(); ++i) {
      const auto& [cell, name] = state_[i];
      const auto leaf = leaves.find(cell);
      if (leaf != leaves.end())
        declare_carried_state(leaf->second->producer(), name, mapping.at(lowered->results()[results_.size() + i]));
    }
  }

  /// A node is named after its first output, if that has the user's name.
  void name_the_rest(ir::Node& node) const {
    const std::string own = node.output_count() > 0 ? node.output()->name() : "";
    const std::string base = own.empty() ? node.op : own.substr(0, own.ends_with(":0") ? own.size() - 2 : own.size());
    const std::string name = base == own && !graph_.find_node(own) ? own : graph_.unique_name(base);
    for (size_t i = 0; i < node.output_count(); ++i) {
      if (node.output(i)->name().empty())
        graph_.set_name(node.output(i), graph_.unique_name(i == 0 ? name : text("{}:{}", name, i)));
    }
    graph_.set_name(node, name);
  }

  void remove_dropped_nodes() {
    for (ir::Node* node : graph_.nodes()) {
      if (node->cell && !is_still_read(*node)) dropped_.insert(node);
    }
    for (ir::Node* node : graph_.nodes()) {
      ir::Nodes before = node->control_inputs();
      if (std::erase_if(before, [&](const ir::Node* other) { return dropped_.contains(other); }) > 0) {
        node->clear_control_inputs();
        for (ir::Node* other : before) node->add_control_input(*other);
      }
      if (dropped_.contains(node)) graph_.remove(*node);
    }
    // The weights that take their place are to have the same names.
    graph_.remove_aliases([](Tensor tensor) { return tensor->producer().removed(); });
  }

  ir::Graph& graph_;
  const ExportTarget& target_;
  /// To be lowered.
  NodeSet foreign_;
  /// Those, and the nodes that no output needs and that cannot be kept.
  NodeSet dropped_;
  /// Whether the complex inputs, outputs and weights become pairs, which no node that is kept could read.
  bool writes_pairs_ = false;
  Tensors parameters_;
  Tensors results_;
  /// Of those, but for coincidences. Empty if that makes no difference.
  Types usual_types_;
  std::unordered_map<const Cell*, std::string> stored_names_;
  std::unordered_map<const Cell*, Attributes> attributes_;
  /// The variables whose new values follow `results_` in the lowered graph, with their names.
  std::vector<std::pair<const Cell*, std::string>> state_;
};

/// What helps a run need not help a file.
Error with_advice_for_saving(const Error& error, const std::optional<Error>& open_rank) {
  std::string message = error.what();
  if (error.kind() == Error::Kind::needs_constant) {
    message +=
        " in this format; replace what decides it by a constant, or if that is a size, fix it with input_shapes "
        "(--shape)";
  } else if (open_rank && error.kind() == Error::Kind::invalid) {
    message = text("{}. Without one: {}", open_rank->what(), message);
  }
  constexpr std::string_view kFeeding = "; feed or replace ";
  if (const size_t start = message.rfind(kFeeding); start != std::string::npos) {
    message.insert(std::min(message.find(", or ", start), message.size()),
                   ", or make them inputs with input_shapes (--shape)");
    message.replace(start, kFeeding.size(), "; replace ");
  }
  return {error.kind(), message};
}

/// Those of `source` that are not `saved`. One that a kept node still reads must stay.
void remove_inputs_of_losses(ir::Graph& prepared, const ir::Graph& source, const NamedTensors& saved) {
  std::erase_if(prepared.inputs, [&](const auto& input) {
    const auto is_among = [&](const NamedTensors& list) {
      return std::ranges::count(list, input.first, &NamedTensors::value_type::first) > 0;
    };
    if (!input.second->users().empty() || is_among(saved) || !is_among(source.inputs)) return false;
    prepared.remove(input.second->producer());
    return true;
  });
}

/// With `settles_all`, even an input that the format could leave without a rank gets one.
std::shared_ptr<ir::Graph> convert_selection(ir::Graph& graph, const SaveOptions& options, const ExportTarget& target,
                                             bool settles_all) {
  std::shared_ptr<ir::Graph> selected = select_for_saving(graph, options, target.keeps_unneeded);
  std::optional<Error> open_rank = target.needs_ranks ? settle_ranks(*selected, target.keeps) : std::nullopt;
  const auto is_gradient = [](const ir::Node* node) { return node->is(gradient_op); };
  if (open_rank && (!target.has_cases || std::ranges::any_of(selected->nodes(), is_gradient))) throw Error(*open_rank);
  if (settles_all) open_rank = settle_ranks(*selected, [](const ir::Node&) { return false; });
  selected->refresh_facts();
  try {
    Conversion(*selected, target).run();
  } catch (const Error& error) {
    throw with_advice_for_saving(error, open_rank);
  }
  if (!options.inputs && !options.scope) remove_inputs_of_losses(*selected, graph, inputs_to_save(graph, options));
  return selected;
}

}  // namespace

std::shared_ptr<ir::Graph> prepare_export(ir::Graph& graph, const SaveOptions& options, const ExportTarget& target) {
  try {
    return convert_selection(graph, options, target, false);
  } catch (const Error& error) {
    const auto lacks_rank = [](const auto& input) { return !input.second->declared.shape; };
    if (error.kind() != Error::Kind::invalid || target.has_cases || std::ranges::none_of(graph.inputs, lacks_rank))
      throw;
  }
  // A file's own nodes do without ranks, but those that an edit has made it lower may not.
  return convert_selection(graph, options, target, true);
}

}  // namespace regraft
