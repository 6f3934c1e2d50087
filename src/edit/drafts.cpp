#include "edit/drafts.h"

#include <algorithm>
#include <map>
#include <utility>

#include "edit/kinds.h"
#include "edit/partial_inference.h"
#include "ir/calls.h"
#include "ir/lookup.h"
#include "ops/lowering.h"
#include "regraft/message.h"

namespace regraft {
namespace {

/// Learns what a loop gives its regions, by lowering it.
class ArgumentRecorder : public Lowering {
 public:
  ArgumentRecorder(ir::Graph& scratch, const ir::Node& loop) : Lowering(scratch) {
    try {
      Tensors inputs;
      for (const Tensor input : loop.inputs()) inputs.push_back(input ? stand_in(scratch, input->facts()) : input);
      Lowering::build(loop, inputs);
    } catch (const Error&) {
      // Later iterations have not been seen.
      for (Facts& each : facts) {
        each = {each.type};
        if (each.type.shape) std::ranges::fill(*each.type.shape, Dim::unknown());
      }
    }
  }

  Tensors inline_region(const ir::Graph& region, const Tensors& arguments) override {
    for (size_t i = 0; depth() == 0 && i < arguments.size(); ++i) {
      const Facts& now = arguments[i]->facts();
      if (i == facts.size()) {
        facts.push_back(now);
      } else if (!facts[i].known || !now.known || !(facts[i].known == now.known)) {
        facts[i] = {join(facts[i].type, now.type).value_or(Type{now.type.dtype})};
      }
    }
    return Lowering::inline_region(region, arguments);
  }

  /// For each parameter, all that holds on every iteration.
  std::vector<Facts> facts;
};

/// Whether they are still those of a node in the user's graph.
bool is_attached(const Drafts& drafts) {
  const ir::Node& owner = *drafts.owner;
  const Drafts* outer = drafts_around(owner.graph());
  return !owner.removed() && has_bodies(owner) && (!outer || is_attached(*outer));
}

}  // namespace

DraftTable* table_of(ir::Graph& graph) { return static_cast<DraftTable*>(graph.root().cache.get()); }

Drafts* drafts_around(ir::Graph& graph) {
  const DraftTable* table = &graph == &graph.root() ? nullptr : table_of(graph);
  return table && table->by_draft.contains(&graph) ? table->by_draft.at(&graph).get() : nullptr;
}

bool has_drafts(const ir::Node& node) {
  const DraftTable* table = has_bodies(node) ? table_of(node.graph()) : nullptr;
  return table && table->by_owner.contains(&node);
}

ir::Node* owner_of(ir::Graph& graph) {
  const Drafts* drafts = drafts_around(graph);
  return drafts ? drafts->owner : nullptr;
}

Tensors bound_parameters(const ir::Graph& draft) {
  return {draft.parameters().begin(), draft.parameters().end() - std::ssize(draft.builder->captured())};
}

Tensor operand_for(Tensor parameter) {
  const ir::Node* owner = owner_of(parameter->graph());
  if (!owner) return {};
  const Tensors parameters = bound_parameters(parameter->graph());
  const auto from_end = parameters.end() - std::ranges::find(parameters, parameter);
  return from_end > 0 && from_end <= std::ssize(owner->inputs()) ? owner->inputs().end()[-from_end] : Tensor();
}

Tensor unchanging_operand(Tensor parameter) {
  const ir::Node* owner = owner_of(parameter->graph());
  if (!owner) return {};
  const Tensors& captured = parameter->graph().builder->captured();
  const Tensors& all = parameter->graph().parameters();
  const auto from_end = all.end() - std::ranges::find(all, parameter);
  if (from_end <= std::ssize(captured)) return captured.end()[-from_end];
  const size_t position = all.size() - from_end;
  if (is_branch(*owner) || from_end - std::ssize(captured) <= owner->captures) return operand_for(parameter);
  // A loop that has a region for its test takes and gives its variables in the same places.
  const auto body = std::ranges::find(owner->regions, "body", &ir::Region::name) - owner->regions.begin();
  const ir::Graph& draft = *drafts_around(parameter->graph())->builders[body]->region();
  const bool is_passed_on = owner->regions.size() == 2 && position < draft.results().size() &&
                            draft.results()[position] == draft.parameters()[position];
  return is_passed_on ? operand_for(parameter) : Tensor();
}

ir::Nodes visible_nodes(const ir::Graph& graph) {
  ir::Nodes nodes = graph.nodes();
  if (graph.builder) std::erase_if(nodes, [](const ir::Node* node) { return node->role == ir::Role::input; });
  return nodes;
}

ir::Graph& home_of(ir::Graph& root, const ir::Node& node) {
  const Drafts* drafts = &node.graph().root() == &root ? drafts_around(node.graph()) : nullptr;
  if (drafts && !is_attached(*drafts))
    fail("{} lay in a loop or a branch that an edit has taken away; look the name up again", node.describe());
  ir::check_member(drafts ? node.graph() : root, node);
  return node.graph();
}

Tensor visible_from(ir::Graph& home, Tensor tensor) {
  if (&tensor->graph() != &home && owner_of(home)) return home.builder->capture(tensor);
  ir::check_member(home, tensor);
  return tensor;
}

std::vector<ir::Region> frozen(const Drafts& drafts) {
  std::vector<ir::Region> regions = drafts.owner->regions;
  for (size_t k = 0; k < regions.size(); ++k) {
    const ir::Graph& draft = *drafts.builders[k]->region();
    regions[k].graph = std::make_shared<ir::Graph>();
    for (const auto& [original, copy] : ir::copy_body(draft, *regions[k].graph, bound_parameters(draft).size()))
      copy->set_facts(original->facts());
    regions[k].graph->note_edit();
  }
  return regions;
}

BulkEdit::BulkEdit(ir::Graph& root) : root_(root), is_outermost_(table_of(root) && !table_of(root)->outdated) {
  if (is_outermost_) table_of(root)->outdated.emplace();
}

BulkEdit::~BulkEdit() {
  if (!is_outermost_) return;
  const std::unordered_set<Drafts*> outdated = *std::exchange(table_of(root_)->outdated, std::nullopt);
  std::multimap<int, Drafts*, std::greater<>> by_depth;
  for (Drafts* drafts : outdated) {
    int depth = 0;
    for (const Drafts* outer = drafts; outer; outer = drafts_around(outer->owner->graph())) ++depth;
    if (is_attached(*drafts)) by_depth.emplace(depth, drafts);
  }
  for (const auto& [depth, drafts] : by_depth) drafts->owner->regions = frozen(*drafts);
  if (outdated.empty()) return;
  root_.note_edit();
  root_.invalidate_facts();
}

void retype(Drafts& drafts) {
  const ir::Node& owner = *drafts.owner;
  ir::Graph scratch(owner.graph().evaluator(), ir::Graph::Stage::lowered);
  const std::vector<Facts> carried = is_branch(owner) ? std::vector<Facts>() : ArgumentRecorder(scratch, owner).facts;
  for (const auto& builder : drafts.builders) {
    ir::Graph& draft = *builder->region();
    const Tensors parameters = bound_parameters(draft);
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Tensor operand = operand_for(parameters[i]);
      const bool is_given =
          operand && (is_branch(owner) || std::ssize(parameters) - owner.captures <= static_cast<ptrdiff_t>(i));
      Facts facts = is_given ? operand->facts() : i < carried.size() ? carried[i] : Facts{parameters[i]->declared};
      facts.type = facts_for(facts.type).type;
      parameters[i]->set_facts(facts);
    }
    for (const Tensor outer : builder->captured()) {
      if (!outer->producer().removed()) builder->capture(outer)->set_facts(outer->facts());
    }
    draft.invalidate_facts();
  }
  drafts.version = owner.graph().root().version();
}

void retype_drafts(ir::Graph& graph) {
  for (const ir::Node* node : graph.nodes()) {
    if (!has_drafts(*node)) continue;
    Drafts& drafts = *table_of(graph)->by_owner.at(node);
    retype(drafts);
    for (const auto& builder : drafts.builders) retype_drafts(*builder->region());
  }
}

}  // namespace regraft
