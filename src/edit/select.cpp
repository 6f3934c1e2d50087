// Finding nodes and tensors by op, scope and name, also inside calls, loops and branches.
#include <re2/re2.h>

#include <algorithm>

#include "edit/bodies.h"
#include "edit/calls.h"
#include "edit/kinds.h"
#include "ir/calls.h"
#include "ir/lookup.h"
#include "regraft/graph.h"
#include "regraft/message.h"

namespace regraft {
namespace {

/// Some exporters start each name with a slash.
std::string_view without_outer_slashes(std::string_view name) {
  if (name.starts_with('/')) name.remove_prefix(1);
  if (name.ends_with('/')) name.remove_suffix(1);
  return name;
}

bool is_in_scope(std::string_view name, std::string_view scope) {
  name = without_outer_slashes(name);
  scope = without_outer_slashes(scope);
  return scope.empty() || name == scope || (name.starts_with(scope) && name[scope.size()] == '/');
}

/// Slashes may stand for the dots of a module's name.
bool is_in_module(const ir::Node& node, std::string scope) {
  std::string module = module_name(node);
  std::ranges::replace(module, '.', '/');
  std::ranges::replace(scope, '.', '/');
  return is_in_scope(module, scope);
}

/// Whether the node was copied out of a call, whose name its own starts with.
bool came_from_call(const ir::Node& node) {
  const std::string& name = node.name();
  for (size_t slash = name.find('/', 1); slash != std::string::npos; slash = name.find('/', slash + 1)) {
    const ir::Node* call = node.graph().find_node(name.substr(0, slash));
    if (call && ir::opened_call(*call)) return true;
  }
  return false;
}

bool lies_under(const ir::Node& node, const std::string& scope) {
  if (is_in_scope(node.name(), scope) || is_in_module(node, scope)) return true;
  // Users know the names that a function has for its nodes, and seldom those of the calls around it.
  if ((node.name() + '/').find(text("/{}/", without_outer_slashes(scope))) != std::string::npos && came_from_call(node))
    return true;
  const ir::Node* owner = owner_of(node.graph());
  return owner && lies_under(*owner, scope);
}

/// Lists the nodes that pass `test`. It goes only into the loops and branches that hold one which `may_pass`.
void gather(const ir::Graph& graph, const NodeTest& may_pass, const NodeTest& test, ir::Nodes& found) {
  for (ir::Node* node : visible_nodes(graph)) {
    if (test(*node)) found.push_back(node);
    if (!has_bodies(*node) || !holds_inside(*node, may_pass)) continue;
    for (const ir::Graph* draft : drafts_of(*node)) gather(*draft, may_pass, test, found);
  }
}

/// The one node inside the graph's calls, loops and branches that has this name, or an output of this name. The names
/// of the calls around it may be left out.
ir::Node* find_inside(ir::Graph& graph, const std::string& name, bool in_bodies) {
  const auto has_inside = [](const ir::Node* node) { return !node->regions.empty() || ir::opened_call(*node); };
  if (std::ranges::none_of(graph.nodes(), has_inside)) return nullptr;
  const auto answers_to = [](const ir::Node& node, const auto& test) {
    return test(node.name()) || std::ranges::any_of(node.outputs(), test, &Tensor::name);
  };
  const NodeTest may_pass = [&](const ir::Node& node) {
    return answers_to(node, [&](const std::string& own) {
      return own == name || own.ends_with("/" + name) || (!own.empty() && name.ends_with("/" + own));
    });
  };
  open_calls(graph, [&](const ir::Node& call) { return holds_inside(call, may_pass); });
  ir::Nodes found;
  const NodeTest is_it = [&](const ir::Node& node) {
    return answers_to(node, [&](const std::string& own) {
      return own == name || (own.ends_with("/" + name) && came_from_call(node));
    });
  };
  gather(
      graph, in_bodies ? may_pass : [](const ir::Node&) { return false; }, is_it, found);
  if (found.size() < 2) return found.empty() ? nullptr : found[0];
  if (!in_bodies) return nullptr;
  fail(Error::Kind::not_found, "{} nodes inside calls, loops and branches answer to {}; pick one with select",
       found.size(), quote(name));
}

Tensor find_tensor(ir::Graph& graph, const std::string& name, bool in_bodies) {
  if (const Tensor found = graph.find_tensor(name)) return found;
  const ir::Node* node = graph.find_node(name) ? nullptr : find_inside(graph, name, in_bodies);
  if (!node || node->output_count() == 0) return {};
  for (const Tensor output : node->outputs()) {
    if (output->name() == name || output->name().ends_with("/" + name)) return output;
  }
  return node->output();
}

}  // namespace

Tensor Graph::operator[](const std::string& name) const {
  const Tensor found = find_tensor(*graph_, name, true);
  return found ? found : ir::tensor_named(*graph_, name);
}

bool Graph::contains(const std::string& name) const { return static_cast<bool>(find_tensor(*graph_, name, false)); }

Node Graph::node(const std::string& name) const {
  ir::Node* inner = graph_->find_node(name) || graph_->find_tensor(name) ? nullptr : find_inside(*graph_, name, true);
  return Node(inner ? inner : &ir::node_named(*graph_, name));
}

std::vector<Node> Graph::select(const SelectOptions& options) const {
  const RE2 pattern(options.pattern, RE2::Quiet);
  if (!pattern.ok())
    fail("the pattern {} is not a regular expression of RE2: {}", quote(options.pattern), escaped(pattern.error()));
  const NodeTest has_op = [&](const ir::Node& node) {
    return !options.ops || std::ranges::count(*options.ops, node.op) > 0;
  };
  // A call that is asked for by its op stays one node.
  open_calls(*graph_,
             [&](const ir::Node& call) { return !(options.ops && has_op(call)) && holds_inside(call, has_op); });
  const NodeTest test = [&](const ir::Node& node) {
    return has_op(node) && lies_under(node, options.scope) && RE2::PartialMatch(node.name(), pattern);
  };
  ir::Nodes chosen;
  gather(*graph_, has_op, test, chosen);
  return {chosen.begin(), chosen.end()};
}

}  // namespace regraft
