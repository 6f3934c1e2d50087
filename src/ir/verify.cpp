#include "ir/verify.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "ir/order.h"
#include "regraft/message.h"

namespace regraft::ir {
namespace {

void check_type(const Type& actual, const Type& expected, std::string_view what, size_t index) {
  if (!compatible(actual, expected)) fail("{} {} is {}, but should be {}", what, index, actual, expected);
}

void check_types(const Node& node) {
  if (!node.def->infer) return;
  std::vector<const Facts*> inputs;
  for (const Tensor input : node.inputs()) inputs.push_back(&input->facts());
  const Types types = node.def->infer(InferArgs(inputs, node.params));
  if (types.size() != node.output_count())
    fail("it has {} outputs, but its op gives {}", node.output_count(), types.size());
  for (size_t i = 0; i < types.size(); ++i) check_type(node.output(i)->type(), types[i], "output", i);
}

/// What a region captures, and what it gives, line up with the node's inputs and outputs from the end.
void check_region(const Node& node, const Graph& region) {
  const Tensors& parameters = region.parameters();
  if (std::min(std::ssize(parameters), std::ssize(node.inputs())) < node.captures ||
      region.results().size() != node.output_count())
    fail("its region has {} parameters and {} results", parameters.size(), region.results().size());
  for (int i = 1; i <= node.captures; ++i)
    check_type(parameters.end()[-i]->type(), node.inputs().end()[-i]->type(), "parameter", parameters.size() - i);
  // The first result of a loop's body says whether to go on, where the loop gives its count.
  for (size_t i = node.regions.size() == 1 ? 1 : 0; i < node.output_count(); ++i)
    check_type(region.results()[i]->type(), node.output(i)->type(), "result", i);
  verify(region);
}

}  // namespace

void verify(const Graph& graph) {
  std::unordered_set<const Node*> earlier;
  std::unordered_map<Tensor, size_t> uses;
  // Before any walk, which would lose its way in another graph.
  Nodes nodes = graph.nodes();
  nodes.push_back(&graph.exit());
  for (const Node* node : nodes) {
    for (const Tensor input : node->inputs()) {
      if (!input || &input->graph() != &graph) fail("{} reads {}, from outside its region", node->op, input);
      ++uses[input];
    }
  }
  for (const Node* node : ancestors({&graph.exit()})) {
    try {
      if (node->removed()) fail("it has been removed, but is still read");
      for (const Tensor input : node->inputs()) {
        if (!earlier.contains(&input->producer())) fail("it lies on a cycle");
      }
      for (const Tensor output : node->outputs()) {
        if (output->users().size() != uses[output])
          fail("output {} lists {} uses, but has {}", output->index(), output->users().size(), uses[output]);
        if (output->known())
          check_type(Type::of(output->known()), output->type(), "the value of output", output->index());
      }
      if (node == &graph.exit()) return;
      if (!node->def) fail("it is not a core op");
      if (node->role == Role::input && std::ranges::count(graph.parameters(), node->output()) == 0)
        fail("it is no parameter");
      check_types(*node);
      for (const Region& region : node->regions) check_region(*node, *region.graph);
    } catch (const Error& error) {
      throw error.within(text("{}, from {}", node->op, node->describe()));
    }
    earlier.insert(node);
  }
}

}  // namespace regraft::ir
