// What TensorFlow 1 expects around each variable, and the nodes of a `tf.train.Saver`.
#include "array/arrangement.h"
#include "formats/tf/weights_file.h"
#include "formats/tf/write/meta_graph.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

class VariableNodes {
 public:
  VariableNodes(NodeList& list, const Variable& variable)
      : list_(list),
        name_(variable.name),
        type_(type_to_write(variable.leaf->output())),
        is_resource_(list.find(name_)->op() == "VarHandleOp") {}

  /// The nodes that TensorFlow itself made for the variable are used, if they are still there.
  proto::VariableDef define() {
    proto::VariableDef definition;
    definition.set_variable_name(with_index(name_));
    definition.set_is_resource(is_resource_);
    const proto::NodeDef* initializer = find_user("/Assign");
    if (!initializer || initializer->input_size() < 2) initializer = &assign(name_ + "/Assign", zeros());
    definition.set_initializer_name(initializer->name());
    definition.set_initial_value_name(with_index(initializer->input(1)));
    const std::string suffix = is_resource_ ? "/Read/ReadVariableOp" : "/read";
    const proto::NodeDef* read = find_user(suffix);
    definition.set_snapshot_name(with_index(read ? read->name() : add_read(name_ + suffix)));
    return definition;
  }

  const proto::NodeDef& assign(const std::string& name, const std::string& value) {
    return list_.add(list_.reserve(name), is_resource_ ? "AssignVariableOp" : "Assign", {name_, value},
                     dtype_attribute());
  }

  std::string add_read(const std::string& name) {
    return list_.emit(name, is_resource_ ? "ReadVariableOp" : "Identity", {name_}, dtype_attribute());
  }

 private:
  Attributes dtype_attribute() const { return {{is_resource_ ? "dtype" : "T", type_.dtype}}; }

  const proto::NodeDef* find_user(const std::string& suffix) const {
    const proto::NodeDef* node = list_.find(name_ + suffix);
    return node && node->input_size() > 0 && node->input(0) == name_ ? node : nullptr;
  }

  /// A tensor without values is all zeros. The real ones are in the checkpoint.
  std::string zeros() {
    proto::TensorProto tensor;
    tensor.set_dtype(encode(type_.dtype));
    *tensor.mutable_tensor_shape() = encode(type_.shape);
    return list_.constant(name_ + "/Initializer/zeros", tensor);
  }

  NodeList& list_;
  const std::string& name_;
  Type type_;
  bool is_resource_;
};

}  // namespace

void MetaGraphBuilder::add_saver(const std::vector<Variable>& variables) {
  if (variables.empty()) return;
  auto& collections = *model.meta_graph.mutable_collection_def();
  Names keys;
  Names values;
  std::vector<DType> dtypes;
  for (const Variable& variable : variables) {
    proto::VariableDef definition = VariableNodes(list, variable).define();
    definition.set_trainable(variable.leaf->role == ir::Role::weight);
    collections["variables"].mutable_bytes_list()->add_value(serialize(definition));
    if (definition.trainable())
      collections["trainable_variables"].mutable_bytes_list()->add_value(serialize(definition));
    keys.push_back(variable.key);
    dtypes.push_back(variable.leaf->cell->read().dtype());
    model.checkpoint.add(variable.key, variable.leaf->cell->read());
    if (const std::string steps = Arrangement::of(variable.leaf->attrs).str(); !steps.empty())
      model.checkpoint.add_string(variable.key + kArrangementKeySuffix, steps);
  }
  for (const Variable& variable : variables) values.push_back(VariableNodes(list, variable).add_read("save/read"));

  const Shape count{std::ssize(keys)};
  const std::string default_file = list.constant("save/filename", encode_strings({"model"}, {}));
  const std::string file = list.emit("save/Const", "PlaceholderWithDefault", {default_file},
                                     {{"dtype", DType::string}, {"shape", PartialShape(Dims())}});
  Names operands{file, list.constant("save/tensor_names", encode_strings(keys, count)),
                 list.constant("save/shape_and_slices", encode_strings(Names(keys.size()), count))};
  const std::string restore = list.emit("save/RestoreV2", "RestoreV2", operands, {{"dtypes", dtypes}});
  Names assignments;
  for (size_t i = 0; i < variables.size(); ++i) {
    const std::string value = list.output(restore, "RestoreV2", static_cast<int>(i));
    assignments.push_back("^" + VariableNodes(list, variables[i]).assign("save/Assign", value).name());
  }
  operands.insert(operands.end(), values.begin(), values.end());
  const std::string save = list.emit("save/SaveV2", "SaveV2", operands, {{"dtypes", dtypes}});

  proto::SaverDef& saver = *model.meta_graph.mutable_saver_def();
  saver.set_version(proto::SaverDef::V2);
  saver.set_filename_tensor_name(with_index(file));
  saver.set_restore_op_name(list.emit("save/restore_all", "NoOp", assignments, {}));
  saver.set_save_tensor_name(
      with_index(list.emit("save/control_dependency", "Identity", {file, "^" + save}, {{"T", DType::string}})));
}

}  // namespace regraft::tf
