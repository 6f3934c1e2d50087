#include "formats/tf/write/graph_writer.h"

#include "array/arrangement.h"
#include "formats/fixed_values.h"
#include "formats/tf/dialect.h"
#include "formats/tf/model_file.h"
#include "formats/tf/nodes.h"
#include "formats/tf/raise/derivatives.h"
#include "formats/tf/raise/standard.h"
#include "formats/tf/tables.h"
#include "formats/tf/trainable.h"

namespace regraft::tf {
namespace {

bool is_reference(const ir::Node& node) { return is_op(node, {"Variable", "VariableV2"}); }

Attributes variable_attributes(const std::string& name, const Type& type) {
  // In a session, two variables with one shared name are the same.
  return {{"dtype", type.dtype}, {"shape", type.shape}, {"shared_name", name}};
}

Attributes with_training_attributes(Attributes attrs, const ir::Node& leaf) {
  for (const char* name : {ops::kMomentumAttribute, ops::kLostTermsAttribute, kArrangementAttribute}) {
    if (leaf.attrs.contains(name)) attrs[name] = leaf.attrs.at(name);
  }
  return attrs;
}

}  // namespace

void add_variable_handle(NodeList& nodes, const std::string& name, const ir::Node& leaf) {
  nodes.add(name, "VarHandleOp", {},
            with_training_attributes(variable_attributes(name, type_to_write(leaf.output())), leaf));
}

Type type_to_write(Tensor tensor) {
  const ir::Node& node = tensor->producer();
  if (node.cell) return Type::of(node.cell->read());
  check_operand(tensor);
  return tensor->type();
}

bool GraphWriter::is_variable_leaf(const ir::Node& node) const {
  // A constant that was made trainable may still hang on the pivot of its loop or branch.
  const bool is_stored =
      node.cell && node.role != ir::Role::constant && (is_variable(node) || node.control_inputs().empty());
  return is_stored && storage_ == Storage::variables;
}

bool GraphWriter::is_bound(const ir::Node& node) const {
  return node.role != ir::Role::computed && (values_.contains(node.output()) || handles_.contains(node.output()));
}

void GraphWriter::write(const ir::Nodes& nodes) {
  ir::Nodes own = nodes;
  std::erase_if(own, [&](const ir::Node* node) { return is_bound(*node); });
  // A name that can stay as it is goes first, or another's new one could take it.
  for (const bool only_valid : {true, false}) {
    for (const ir::Node* node : own) {
      const std::string& label = node->output_count() > 0 ? node->output()->label : node->op;
      const std::string wanted = !node->name().empty() ? node->name()
                                 : label.empty()       ? op_of(*node)
                                                       : label.substr(0, label.rfind(":0"));
      if (!names_.contains(node) && (!only_valid || valid_name(wanted) == wanted))
        names_[node] = nodes_.reserve(wanted);
    }
  }
  for (const ir::Node* node : own) {
    if (op_of(*node) == "VarHandleOp") handles_[node->output()] = names_.at(node);
  }
  for (const ir::Node* node : own) {
    try {
      write_node(*node);
    } catch (const Error& error) {
      throw error.within(node->describe());
    }
  }
}

const std::string* GraphWriter::name_of(const ir::Node& node) const {
  const auto found = names_.find(&node);
  return found == names_.end() ? nullptr : &found->second;
}

std::string GraphWriter::op_of(const ir::Node& node) const {
  if (node.role == ir::Role::input) return is_tf(node) ? node.op : "Placeholder";
  if (is_variable_leaf(node)) return is_reference(node) ? node.op : "VarHandleOp";
  if (node.cell && !is_table(node)) return "Const";
  if (node.is(ops::while_op)) return "While";
  if (node.is(ops::if_op)) return "If";
  if (node.is(traced_gradient_op)) return "IdentityN";
  return node.is(ops::fail_op) ? "Assert" : node.op;
}

std::string GraphWriter::output_of(Tensor tensor) const {
  const ir::Node& node = tensor->producer();
  // A While has its limit and its condition after the counter.
  const int skipped = node.is(ops::while_op) && tensor->index() > 0 ? 2 : 0;
  return nodes_.output(names_.at(&node), op_of(node), tensor->index() + skipped);
}

std::string GraphWriter::value_of(Tensor tensor) {
  if (const auto bound = values_.find(tensor); bound != values_.end()) return bound->second;
  const auto handle = handles_.find(tensor);
  if (handle == handles_.end()) return output_of(tensor);
  const std::string name = tensor->producer().name() + "/ReadVariableOp";
  return values_[tensor] = nodes_.emit(name, "ReadVariableOp", {handle->second}, {{"dtype", tensor.dtype()}});
}

std::string GraphWriter::input_of(const ir::Node& node, size_t input) {
  const auto handle = handles_.find(node.input(input));
  return handle != handles_.end() && takes_handle(node, input) ? handle->second : value_of(node.input(input));
}

proto::NodeDef& GraphWriter::add(const ir::Node& node, const Names& inputs, const Attributes& attrs) {
  proto::NodeDef& definition = nodes_.add(names_.at(&node), op_of(node), inputs, attrs);
  for (const ir::Node* before : node.control_inputs()) {
    if (const std::string* name = name_of(*before)) definition.add_input("^" + *name);
  }
  return definition;
}

void GraphWriter::write_node(const ir::Node& node) {
  if (node.role != ir::Role::computed && !is_table(node)) return write_leaf(node);
  if (is_tf(node)) return write_kept(node);
  if (node.is(ops::while_op)) return write_while(node);
  if (node.is(ops::if_op)) return write_if(node);
  if (node.is(ops::fail_op)) return write_failure(node);
  if (node.is(traced_gradient_op)) return write_traced_gradient(node);
  if (!node.is(standard_op)) unsupported("the op {} cannot be written for TensorFlow", node.op);
  Names inputs;
  for (const Tensor input : node.inputs()) inputs.push_back(value_of(input));
  proto::NodeDef& definition = add(node, inputs, node.attrs);
  if (node.attrs.contains("T") && node.input(0)->type().is_list())
    attribute(definition, "T").set_type(proto::DT_VARIANT);
}

void GraphWriter::write_kept(const ir::Node& node) {
  Names inputs;
  for (size_t i = 0; i < node.inputs().size(); ++i) inputs.push_back(input_of(node, i));
  proto::NodeDef kept = kept_definition(node, storage_);
  library_.adopt_functions(kept, *model_of(node).meta_graph);
  proto::NodeDef& definition = add(node, inputs);
  kept.set_name(definition.name());
  kept.mutable_input()->Swap(definition.mutable_input());
  definition = std::move(kept);
}

void GraphWriter::write_leaf(const ir::Node& node) {
  const std::string op = op_of(node);
  const bool is_kept = is_op(node, op) && node_def_of(node) != nullptr;
  if (is_kept) write_kept(node);
  proto::NodeDef& definition = is_kept ? nodes_.last() : add(node, {});
  if (is_kept && node.output().dtype() == DType::unknown) return;

  const Type type = type_to_write(node.output());
  Attributes attrs{{"dtype", type.dtype}};
  if (op == "Const") {
    refill_constant(definition, node.cell->read());
    if (std::string role = word_for_role(node); !role.empty() && !is_kept) attrs[kRoleAttribute] = role;
  } else if (node.cell) {
    attrs = variable_attributes(definition.name(), type);
  } else if (type.is_list()) {
    unsupported("an input cannot be a list");
  } else {
    attrs["shape"] = type.shape;
  }
  for (const auto& [name, value] : with_training_attributes(attrs, node))
    attribute(definition, name) = encode_attribute(value);
}

}  // namespace regraft::tf
