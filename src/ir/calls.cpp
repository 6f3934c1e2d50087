#include "ir/calls.h"

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "array/packed_integers.h"
#include "ir/order.h"
#include "ir/queries.h"
#include "regraft/message.h"

namespace regraft::ir {
namespace {

struct Opening {
  Operation call;
  std::shared_ptr<const Graph> body;
  size_t argument_count;
  /// The positions of the arguments that follow the results.
  std::vector<size_t> unread;
  Types declared;
  /// False for a branch, of which one side has been copied.
  bool is_call;
};

struct Return {
  std::shared_ptr<const Opening> opening;
  bool operator==(const Return&) const = default;
  Attributes describe() const { return {{"call", opening->call.op}}; }
};

/// In place of a tensor inside a call that has been closed, for a node that will not be run.
constinit const OpDef closed_op{
    .name = "closed",
    .kind = OpKind::structural,
    .expand = [](const Node&, const Tensors&, Lowerer&) -> Tensors { fail("it lies inside a call"); },
};

Nodes inner_nodes(const Graph& region) {
  Nodes nodes = live_nodes(region);
  std::erase_if(nodes, [](const Node* node) { return node->role == Role::input; });
  return nodes;
}

/// The copies of a region's effects, given those of its nodes.
Nodes copied_effects(const Graph& region, const Nodes& nodes, const Nodes& copies) {
  Nodes copy_by_id(region.id_limit());
  for (size_t i = 0; i < nodes.size(); ++i) copy_by_id[nodes[i]->id()] = copies[i];
  Nodes effects;
  for (const Node* effect : region.exit().control_inputs()) effects.push_back(copy_by_id[effect->id()]);
  std::erase(effects, nullptr);
  return effects;
}

void set_edges(Node& node, const Tensors& inputs, const Nodes& control_inputs) {
  while (!node.inputs().empty()) node.erase_input(node.inputs().size() - 1);
  node.clear_control_inputs();
  for (const Tensor input : inputs) node.add_input(input);
  for (Node* before : control_inputs) node.add_control_input(*before);
}

void wait_for(Node& node, Node& before) {
  if (std::ranges::count(node.control_inputs(), &before) == 0) node.add_control_input(before);
}

// An unknown size and a NaN are not equal to themselves.
bool is_unchanged(const PartialShape& a, const PartialShape& b) { return alike({.shape = a}, {.shape = b}); }
bool is_unchanged(double a, double b) { return std::bit_cast<uint64_t>(a) == std::bit_cast<uint64_t>(b); }
bool is_unchanged(const Array& a, const Array& b) {
  const auto address = [](const Array& x) { return packed_bytes_of(x) ? packed_bytes_of(x).data() : x.data(); };
  return (a.dtype() == b.dtype() && a.shape() == b.shape() && address(a) == address(b)) || a == b;
}
template <class T>
bool is_unchanged(const T& a, const T& b) {
  return a == b;
}
template <class T>
bool is_unchanged(const std::vector<T>& a, const std::vector<T>& b) {
  return std::ranges::equal(a, b, [](const T& x, const T& y) { return is_unchanged(x, y); });
}

bool is_copy_of(const Node& original, const Node& copy) {
  const auto is_same_attribute = [](const auto& a, const auto& b) {
    const auto test = [&]<class T>(const T& value) { return is_unchanged(value, std::get<T>(b.second)); };
    return a.first == b.first && a.second.index() == b.second.index() && std::visit(test, a.second);
  };
  return original.op == copy.op && original.dialect == copy.dialect && original.extra == copy.extra &&
         original.role == copy.role && original.inputs().size() == copy.inputs().size() &&
         original.control_inputs().size() <= copy.control_inputs().size() &&
         std::ranges::equal(original.regions, copy.regions, {}, &Region::graph, &Region::graph) &&
         std::ranges::equal(original.attrs, copy.attrs, is_same_attribute) &&
         (!original.cell || is_unchanged(original.cell->read(), copy.cell->read())) &&
         copy.name().ends_with(original.name());
}

/// Finds the body of an opened call in what its results are computed from.
class Closing {
 public:
  explicit Closing(Node& node) : node_(node), opening_(node.params.as<Return>().opening) {}

  bool finds_body() {
    const Graph& body = *opening_->body;
    const size_t results = node_.output_count();
    for (size_t i = 0; i < results; ++i) is_same_ &= pair(body.results()[i], node_.input(i));
    for (size_t i = 0; i < opening_->unread.size(); ++i)
      is_same_ &= pair(body.parameters()[opening_->unread[i]], node_.input(results + i));
    const Nodes& effects = body.exit().control_inputs();
    if (!opening_->is_call || node_.control_inputs().size() < effects.size()) return false;
    pair_control_inputs(effects, node_);
    for (size_t next = 0; is_same_ && next < pairs_.size(); ++next) {
      const auto [original, copy] = pairs_[next];
      if (!is_copy_of(*original, *copy)) return false;
      for (size_t i = 0; i < copy->inputs().size(); ++i) is_same_ &= pair(original->input(i), copy->input(i));
      pair_control_inputs(original->control_inputs(), *copy);
    }
    return is_same_;
  }

  bool is_private(const std::unordered_set<Tensor>& wanted, const std::unordered_set<const Node*>* needed) const {
    const auto counts = [&](const Node* reader) {
      return !inner_.contains(reader) && reader != &node_ && (!needed || reader->dialect || needed->contains(reader));
    };
    const auto is_inner = [&](const auto& argument) {
      return argument.second && inner_.contains(&argument.second->producer());
    };
    return std::ranges::none_of(arguments_, is_inner) && std::ranges::none_of(pairs_, [&](const auto& each) {
             return std::ranges::any_of(successors(*each.second), counts) ||
                    std::ranges::any_of(each.second->outputs(), [&](Tensor x) { return wanted.contains(x); });
           });
  }

  void close() {
    Graph& graph = node_.graph();
    Tensors inputs;
    for (size_t i = 0; i < opening_->argument_count; ++i) inputs.push_back(arguments_[opening_->body->parameters()[i]]);
    std::erase_if(awaited_, [&](const Node* before) { return inner_.contains(before); });
    set_edges(node_, inputs, awaited_);
    static_cast<Operation&>(node_) = opening_->call;
    if (!std::ranges::equal(node_.outputs(), opening_->declared,
                            [](Tensor output, const Type& then) { return alike(output->declared, then); }))
      node_.dialect->restate_shapes(node_);
    for (const auto& [original, copy] : pairs_) graph.remove(*copy);
    for (const auto& [original, copy] : pairs_) {
      while (!copy->control_users().empty()) copy->control_users().back()->erase_control_input(*copy);
      for (const Tensor output : copy->outputs()) {
        if (output->users().empty()) continue;
        Node& gap = graph.add({.op = std::string(closed_op.name), .def = &closed_op}, {}, 1);
        graph.name_after(gap, copy->name());
        replace_uses(output, gap.output());
      }
    }
  }

 private:
  bool pair(Tensor original, Tensor copy) {
    if (original && original->producer().role == Role::input)
      return arguments_.emplace(original, copy).first->second == copy;
    if (!original || !copy) return original == copy;
    return original->index() == copy->index() && pair(original->producer(), copy->producer());
  }

  bool pair(const Node& original, Node& copy) {
    const auto [entry, is_new] = copies_.emplace(&original, &copy);
    if (!is_new) return entry->second == &copy;
    pairs_.emplace_back(&original, &copy);
    return inner_.insert(&copy).second;
  }

  /// Those that follow the body's own are the call's.
  void pair_control_inputs(const Nodes& originals, const Node& copy) {
    for (size_t i = 0; i < copy.control_inputs().size(); ++i) {
      Node* before = copy.control_inputs()[i];
      if (i < originals.size()) {
        is_same_ &= pair(*originals[i], *before);
      } else if (std::ranges::count(awaited_, before) == 0) {
        awaited_.push_back(before);
      }
    }
  }

  Node& node_;
  std::shared_ptr<const Opening> opening_;
  std::vector<std::pair<const Node*, Node*>> pairs_;
  std::unordered_map<const Node*, Node*> copies_;
  std::unordered_set<const Node*> inner_;
  TensorMap arguments_;
  Nodes awaited_;
  bool is_same_ = true;
};

bool leads_to(const Node& earlier, Node& later) { return std::ranges::count(ancestors({&later}), &earlier) > 0; }

}  // namespace

constinit const OpDef return_op{
    .name = "return",
    .kind = OpKind::structural,
    .expand = [](const Node& node, const Tensors& inputs, Lowerer&) -> Tensors {
      return {inputs.begin(), inputs.begin() + static_cast<ptrdiff_t>(node.output_count())};
    },
};

const Operation* opened_call(const Node& node) {
  return node.is(return_op) ? &node.params.as<Return>().opening->call : nullptr;
}

void open_with(Node& node, const std::shared_ptr<const Graph>& body, const Tensors& arguments) {
  TensorMap mapping;
  for (size_t i = 0; i < body->parameters().size(); ++i)
    mapping[body->parameters()[i]] = i < arguments.size() ? arguments[i] : Tensor();
  const Nodes nodes = inner_nodes(*body);
  const Nodes copies = transplant(nodes, node.graph(), mapping, node.name() + "/");
  const auto is_computed = [](Tensor x) { return x && x->producer().role == Role::computed; };
  for (size_t i = 0; i < nodes.size(); ++i) {
    copies[i]->position = node.position;
    if (nodes[i]->role > Role::constant) copies[i]->cell = nodes[i]->cell;
    if (nodes[i]->role != Role::computed || std::ranges::any_of(nodes[i]->inputs(), is_computed)) continue;
    for (Node* before : node.control_inputs()) copies[i]->add_control_input(*before);
  }

  Opening opening{static_cast<const Operation&>(node), body, arguments.size(), {}, {}, arguments == node.inputs()};
  Tensors inputs;
  for (const Tensor output : node.outputs()) {
    inputs.push_back(mapping.at(body->results()[output->index()]));
    opening.declared.push_back(output->declared);
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!body->parameters()[i]->users().empty()) continue;
    opening.unread.push_back(i);
    inputs.push_back(arguments[i]);
  }
  Nodes effects = copied_effects(*body, nodes, copies);
  effects.insert(effects.end(), node.control_inputs().begin(), node.control_inputs().end());
  set_edges(node, inputs, effects);
  static_cast<Operation&>(node) = {.op = std::string(return_op.name),
                                   .def = &return_op,
                                   .params = Return{std::make_shared<const Opening>(std::move(opening))}};
}

void close_calls(Graph& copy, const std::unordered_set<Tensor>& wanted, const std::unordered_set<const Node*>* needed) {
  Nodes opened = copy.nodes();
  std::erase_if(opened, [](const Node* node) { return !node->is(return_op); });
  // A call within another was opened after it.
  for (auto node = opened.rbegin(); node != opened.rend(); ++node) {
    if ((*node)->removed()) continue;
    if (Closing closing(**node); closing.finds_body() && closing.is_private(wanted, needed)) closing.close();
  }
}

bool dissolve(Node& node) {
  Graph& graph = node.graph();
  std::vector<std::pair<Node*, Node*>> waits;
  for (const Tensor output : node.outputs()) {
    const Tensor result = node.input(output->index());
    if (!result) continue;
    Node& producer = result->producer();
    for (Node* after : node.control_users()) waits.emplace_back(after, &producer);
    for (Node* effect : node.control_inputs()) {
      if (!is_used(output) || leads_to(*effect, producer)) continue;
      for (Node* reader : output->users()) waits.emplace_back(reader, effect);
      if (!is_declared_output(output)) continue;
      if (producer.role != Role::computed || leads_to(producer, *effect)) return false;
      waits.emplace_back(&producer, effect);
    }
  }
  for (Node* after : node.control_users()) {
    for (Node* effect : node.control_inputs()) waits.emplace_back(after, effect);
  }
  for (const auto& [after, before] : waits) {
    if (before->role == Role::computed) wait_for(*after, *before);
  }
  while (!node.control_users().empty()) node.control_users().back()->erase_control_input(node);

  NamedTensors names;
  for (const auto& [alias, tensor] : graph.aliases()) {
    if (&tensor->producer() == &node) names.emplace_back(alias, node.input(tensor->index()));
  }
  if (!names.empty()) graph.remove_aliases([&](Tensor tensor) { return &tensor->producer() == &node; });
  for (const Tensor output : node.outputs()) {
    const Tensor result = node.input(output->index());
    replace_uses(output, result);
    for (auto& [name, declared] : graph.outputs) declared = declared == output ? result : declared;
    names.emplace_back(output->name(), result);
  }
  graph.remove(node);
  for (const auto& [name, result] : names) {
    // A stored tensor is listed under its alias.
    if (result && !result->producer().cell && &graph.root() == &graph && graph.evaluator())
      graph.add_alias(name, result);
  }
  return true;
}

TensorMap copy_body(const Graph& region, Graph& empty, size_t parameters) {
  TensorMap mapping;
  for (size_t i = 0; i < parameters; ++i) {
    const Tensor original = region.parameters()[i];
    const Tensor parameter = mapping[original] = empty.add_parameter();
    parameter->declared = original->declared;
    if (!original->name().empty()) empty.set_name(parameter, original->name());
    if (!original->producer().name().empty()) empty.set_name(parameter->producer(), original->producer().name());
  }
  const Nodes nodes = inner_nodes(region);
  const Nodes copies = copy_nodes(nodes, empty, mapping);
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (nodes[i]->role == Role::constant) copies[i]->cell = std::make_shared<Cell>(nodes[i]->cell->read());
    if (!nodes[i]->name().empty()) empty.set_name(*copies[i], nodes[i]->name());
    for (const Tensor output : nodes[i]->outputs()) {
      if (!output->name().empty()) empty.set_name(copies[i]->output(output->index()), output->name());
    }
  }
  for (const Tensor result : region.results()) empty.exit().add_input(result ? mapping.at(result) : Tensor());
  for (Node* effect : copied_effects(region, nodes, copies)) empty.exit().add_control_input(*effect);
  return mapping;
}

bool has_edited_body(const Node& node) {
  return std::ranges::any_of(node.regions, [](const Region& region) { return region.graph->version() > 0; });
}

}  // namespace regraft::ir
