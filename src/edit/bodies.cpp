#include "edit/bodies.h"

#include <algorithm>

#include "edit/calls.h"
#include "edit/kinds.h"
#include "ir/calls.h"
#include "regraft/graph.h"

namespace regraft {
namespace {

std::shared_ptr<Drafts> make_drafts(ir::Node& owner) {
  ir::Graph& root = owner.graph().root();
  auto drafts = std::make_shared<Drafts>(Drafts{&owner});
  for (const ir::Region& region : owner.regions) {
    // This puts the cursor back, which the builder would hold for as long as it lives.
    const CursorScope beside(root, {&owner.graph()});
    ir::Graph& draft = *drafts->builders.emplace_back(std::make_unique<ir::RegionBuilder>(root))->region();
    table_of(root)->by_draft[&draft] = drafts;
    ir::copy_body(*region.graph, draft, region.graph->parameters().size());
    inline_all_calls(draft);
    for (const Tensor parameter : draft.parameters()) {
      if (!parameter->producer().name().empty()) continue;
      draft.set_name(parameter->producer(),
                     draft.unique_name(parameter->name().empty() ? "input" : parameter->name() + "/input"));
      if (parameter->name().empty()) draft.set_name(parameter, parameter->producer().name());
    }
  }
  retype(*drafts);
  return drafts;
}

}  // namespace

std::vector<ir::Graph*> drafts_of(ir::Node& node) {
  DraftTable* table = table_of(node.graph());
  if (!table || !has_bodies(node)) return {};
  if (!table->by_owner.contains(&node)) table->by_owner[&node] = make_drafts(node);
  Drafts& drafts = *table->by_owner.at(&node);
  if (drafts.version != node.graph().root().version()) retype(drafts);
  std::vector<ir::Graph*> graphs;
  for (const auto& builder : drafts.builders) graphs.push_back(builder->region().get());
  return graphs;
}

bool drop_unread_operands(ir::Node& owner) {
  if (!has_drafts(owner) || !ir::has_edited_body(owner)) return false;
  const std::vector<ir::Graph*> drafts = drafts_of(owner);
  const int captures = owner.captures;
  for (int from_end = captures; from_end > 0; --from_end) {
    const size_t position = bound_parameters(*drafts[0]).size() - from_end;
    const auto reads_it = [&](const ir::Graph* draft) { return !draft->parameters()[position]->users().empty(); };
    if (std::ranges::any_of(drafts, reads_it)) continue;
    for (ir::Graph* draft : drafts) draft->erase_parameter(position);
    owner.erase_input(owner.inputs().size() - from_end);
    --owner.captures;
  }
  if (owner.captures == captures) return false;
  owner.regions = frozen(*drafts_around(*drafts[0]));
  owner.graph().note_edit();
  return true;
}

void for_each_graph(ir::Graph& graph, const std::function<void(ir::Graph&)>& visit) {
  visit(graph);
  for (ir::Node* node : graph.nodes()) {
    for (ir::Graph* draft : drafts_of(*node)) for_each_graph(*draft, visit);
  }
}

std::vector<Body> Graph::bodies(Node node) const {
  home_of(*graph_, *node.operator->());
  std::vector<Body> bodies;
  for (const ir::Graph* draft : drafts_of(*node.operator->())) {
    const ir::Nodes nodes = visible_nodes(*draft);
    bodies.push_back(
        {node->regions[bodies.size()].name, {nodes.begin(), nodes.end()}, bound_parameters(*draft), draft->results()});
  }
  return bodies;
}

}  // namespace regraft
