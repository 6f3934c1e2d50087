#include "formats/onnx/write/declarations.h"

#include <algorithm>

#include "formats/onnx/columns.h"
#include "formats/onnx/decode.h"
#include "formats/onnx/write/encode.h"
#include "formats/onnx/write/sources.h"
#include "regraft/message.h"

namespace regraft::onnx {

std::optional<Declarations::Key> Declarations::key_of(Tensor tensor) {
  const Record* record = record_of(tensor->producer());
  if (!record) return std::nullopt;
  const proto::ModelProto* model = &model_of(tensor->producer());
  if (record->node) return Key{model, record->node->output(tensor->index())};
  if (record->initializer) return Key{model, record->initializer->name()};
  return Key{model, record->input ? record->input->name() : record->sparse_initializer->values().name()};
}

Declarations::Declarations(const ir::Nodes& nodes) {
  for (const ir::Node* node : nodes) {
    if (!record_of(*node)) continue;
    if (std::ranges::count(models_, &model_of(*node)) == 0) models_.push_back(&model_of(*node));
    for (const Tensor output : node->outputs()) tensors_.emplace(*key_of(output), output);
    if (is_wired_as_read(*node)) untouched_.insert(node);
  }
}

bool Declarations::is_wired_as_read(const ir::Node& node) const {
  const Record& record = *record_of(node);
  if (node.role == ir::Role::input) return alike(node.output()->declared, decode_type(record.input->type()));
  for (int i = 0; i < std::ssize(node.inputs()); ++i) {
    const Tensor input = node.input(i);
    if (!input) continue;
    if (!untouched_.contains(&input->producer())) return false;
    if (i < record.node->input_size() && key_of(input) != Key{&model_of(node), record.node->input(i)}) return false;
  }
  return true;
}

bool Declarations::holds(const proto::ValueInfoProto& info, Tensor tensor) const {
  const Type declared = decode_type(info.type());
  const Type& inferred = tensor->type();
  const bool is_untouched = untouched_.contains(&tensor->producer());
  if (is_untouched || tensor->producer().role == ir::Role::input) return is_untouched;
  const auto follows = [](const Dim& claim, const Dim& fact) { return claim.is_unknown() || claim == fact; };
  return compatible(declared, inferred) &&
         (!declared.shape || (inferred.shape && std::ranges::equal(*declared.shape, *inferred.shape, follows)));
}

void Declarations::declare(Tensor tensor, const std::string& name, proto::ValueInfoProto& info) const {
  const proto::ValueInfoProto* original = nullptr;
  if (const std::optional<Key> key = key_of(tensor)) {
    const auto& outputs = key->first->graph().output();
    const auto found = std::ranges::find(outputs, key->second, &proto::ValueInfoProto::name);
    const proto::ValueInfoProto* input = record_of(tensor->producer())->input;
    original = input || found == outputs.end() ? input : &*found;
  }
  if (original) info = *original;
  info.set_name(name);
  write_column_names(tensor, info);
  if (original && holds(*original, tensor)) return;
  const Type& type = tensor->type();
  if (type.dtype == DType::unknown || (!type.shape && !type.is_list())) {
    const std::string problem = text("ONNX needs the dtype and the rank of {}, which are not known", quote(name));
    if (tensor->failure) throw tensor->failure->within(problem);
    fail("{}; load the model with input_shapes (--shape)", problem);
  }
  encode_type(type, *info.mutable_type());
}

void Declarations::add_value_infos(const std::function<std::string(Tensor)>& name_of, proto::GraphProto& graph) const {
  for (const proto::ModelProto* model : models_) {
    for (const proto::ValueInfoProto& info : model->graph().value_info()) {
      for (auto [entry, end] = tensors_.equal_range({model, info.name()}); entry != end; ++entry) {
        if (holds(info, entry->second)) (*graph.add_value_info() = info).set_name(name_of(entry->second));
      }
    }
  }
}

}  // namespace regraft::onnx
