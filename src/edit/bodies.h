#pragma once

#include <functional>
#include <vector>

#include "edit/drafts.h"

// Going into the bodies of loops and branches, whose drafts are made when they are first asked for.
namespace regraft {

/// One for each region of a loop or a branch, and none for any other node.
std::vector<ir::Graph*> drafts_of(ir::Node& node);

/// Takes from an edited loop or branch the captures that no body reads. Returns whether there were any. The graph that
/// holds it is left to be published.
bool drop_unread_operands(ir::Node& owner);

/// Calls `visit` on the graph, and then on the drafts of the nodes that it leaves, at any depth.
void for_each_graph(ir::Graph& graph, const std::function<void(ir::Graph&)>& visit);

}  // namespace regraft
