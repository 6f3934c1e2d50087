#include <algorithm>
#include <set>

#include "array/fail.h"
#include "graph/copy.h"
#include "graph/lookup.h"
#include "regraft/graph.h"

namespace regraft {

struct Graft::Impl {
  Graph host;
  Graph model;
  ir::TensorMap copies;

  /// Those of the model's tensors that it had when it was grafted.
  NamedTensors copies_of(const NamedTensors& originals) const {
    NamedTensors result;
    for (const auto& [name, original] : originals) {
      if (const auto found = copies.find(original); found != copies.end()) result.emplace_back(name, found->second);
    }
    return result;
  }
};

namespace {

void bind_inputs(Graft::Impl& graft, const NamedTensors& inputs) {
  for (const auto& [name, tensor] : inputs) {
    const Tensor original = graft.model[name];
    ir::check_member(*graft.host.operator->(), tensor);
    const Type& wanted = ir::expected_type(original);
    if (!compatible(wanted, tensor->type())) {
      const bool is_dtype = wanted.dtype != DType::unknown && wanted.dtype != tensor.dtype();
      fail(is_dtype ? Error::Kind::dtype : Error::Kind::invalid, "the model's {} is {}, so {} cannot stand in for it",
           quote(name), wanted, tensor);
    }
    if (!graft.copies.emplace(original, tensor).second) fail("the model's {} is bound twice", quote(name));
  }
}

void tie_weights(Graft::Impl& graft, const Graft::Impl& earlier) {
  if (earlier.model != graft.model || earlier.host != graft.host) {
    fail("share_weights must be an earlier graft of the same model into the same graph");
  }
  for (const auto& [original, copy] : earlier.copies) {
    const ir::Role role = original->producer().role;
    if (role == ir::Role::weight || role == ir::Role::state) graft.copies.emplace(original, copy);
  }
}

/// Two models may call different sizes "batch", and one symbol would say that they are equal.
class Symbols {
 public:
  explicit Symbols(const NamedTensors& inputs) {
    for (const auto& [name, input] : inputs) {
      for (const Dim& size : input->declared.shape.value_or(Dims{})) taken_.insert(size.name().value_or(""));
    }
  }

  void keep_apart(Type& type) const {
    for (size_t axis = 0; type.shape && axis < type.shape->size(); ++axis) {
      const std::optional<std::string> name = (*type.shape)[axis].name();
      for (int suffix = 1; name && taken_.contains(*(*type.shape)[axis].name()); ++suffix)
        (*type.shape)[axis] = text("{}_{}", *name, suffix);
    }
  }

 private:
  std::set<std::string> taken_;
};

/// Gives the copies of the model's inputs and outputs the names that its interface has for them.
void adopt_interface(const Graft::Impl& graft, const std::string& prefix, size_t first_copy) {
  ir::Graph& host = *graft.host.operator->();
  const auto is_copy = [&](Tensor tensor) { return static_cast<size_t>(tensor->producer().id()) >= first_copy; };
  const Symbols symbols(host.inputs);
  for (const auto& [key, input] : graft.copies_of(graft.model->inputs)) {
    if (!is_copy(input)) continue;
    const Tensor holder = host.find_tensor(prefix + key);
    host.inputs.emplace_back(!holder || holder == input ? prefix + key : input->name(), input);
  }
  for (const auto& [key, output] : graft.copies_of(graft.model->outputs)) {
    if (!host.find_tensor(prefix + key)) host.add_alias(prefix + key, output);
  }
  for (const ir::Node* node : host.nodes(first_copy)) {
    for (const Tensor output : node->outputs()) symbols.keep_apart(output->declared);
  }
}

}  // namespace

Graft Graph::graft(const Graph& model, const GraftOptions& options) {
  if (graph_->cursor.region) unsupported("a model cannot be grafted inside the body of a loop or a branch");
  auto graft = std::make_shared<Graft::Impl>(Graft::Impl{*this, model, {}});
  bind_inputs(*graft, options.inputs);
  if (options.share_weights) tie_weights(*graft, *options.share_weights->impl_);

  ir::Nodes nodes = model->nodes();
  std::erase_if(nodes, [&](const ir::Node* node) {
    return node->role != ir::Role::computed && graft->copies.contains(node->output());
  });
  std::string prefix = options.scope;
  if (!prefix.empty() && !prefix.ends_with('/')) prefix += '/';
  // Names in attributes, such as a loop's frame, must differ from those of an earlier graft under the same scope.
  const size_t first_copy = graph_->id_limit();
  const bool repeats = std::ranges::any_of(
      nodes, [&](const ir::Node* node) { return node->dialect && graph_->find_node(prefix + node->name()); });
  const std::string attribute_prefix = repeats ? text("{}graft_{}/", prefix, first_copy) : prefix;

  for (ir::Node* copy : ir::transplant(nodes, *graph_, graft->copies, prefix)) {
    if (copy->dialect && !attribute_prefix.empty()) copy->dialect->rescope(*copy, attribute_prefix);
  }
  adopt_interface(*graft, prefix, first_copy);
  graph_->invalidate_facts();
  return Graft(graft);
}

Tensor Graft::operator[](const std::string& name) const { return (*this)[impl_->model[name]]; }

Tensor Graft::operator[](Tensor original) const {
  const auto found = impl_->copies.find(original);
  if (found == impl_->copies.end())
    fail(Error::Kind::not_found, "{} was not in the model when it was grafted", original);
  return found->second;
}

bool Graft::contains(const std::string& name) const { return impl_->copies.contains(impl_->model->find_tensor(name)); }

NamedTensors Graft::inputs() const { return impl_->copies_of(impl_->model->inputs); }
NamedTensors Graft::outputs() const { return impl_->copies_of(impl_->model->outputs); }
NamedTensors Graft::weights() const { return impl_->copies_of(impl_->model->weights()); }
Graph Graft::graph() const { return impl_->host; }

}  // namespace regraft
