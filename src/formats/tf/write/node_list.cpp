#include "formats/tf/write/node_list.h"

#include <cctype>

#include "formats/tf/lower/table.h"
#include "formats/tf/nodes.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

/// A function names an output by the op's own word for it. For the ops that we write with a single output, that is
/// "output", or else one of these.
constexpr std::pair<std::string_view, std::string_view> kOutputWords[] = {
    {"y",
     "Abs Acos Acosh Asin Asinh Atan Atanh Cast Ceil Cos Cosh Erf Erfc Exp Expm1 Floor Invert Log Log1p LogicalNot Neg "
     "Reciprocal Round Rsqrt Sigmoid Sign Sin Sinh Sqrt Square Tan Tanh Transpose ZerosLike"},
    {"z",
     "AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor Equal FloorMod Greater GreaterEqual LeftShift Less LessEqual "
     "LogicalAnd LogicalOr Maximum Minimum Mul NotEqual Pow RealDiv RightShift Sub TruncateDiv"},
    {"activations", "Relu Relu6 Softplus"},
    {"resized_images", "ResizeBilinear ResizeNearestNeighbor"},
    {"handle", "TensorListReserve"},
    {"output_handle", "TensorListFromTensor TensorListPushBack TensorListResize TensorListSetItem"},
    {"index", "Where"},
    {"item", "TensorListGetItem"},
    {"length", "TensorListLength"},
    {"logsoftmax", "LogSoftmax"},
    {"out", "Complex Cumsum"},
    {"product", "MatMul"},
    {"softmax", "Softmax"},
    {"sum", "AddN"},
    {"tensor", "TensorListStack"},
    {"value", "ReadVariableOp"},
};

/// "word:index".
std::string output_in_function(std::string_view op, int index) {
  const Lowering* row = find_lowering(op);
  if (!row || !row->outputs) {
    for (const auto& [word, ops] : kOutputWords) {
      if (has_word(ops, op)) return text("{}:0", word);
    }
    return "output:0";
  }
  std::string_view words = *row->outputs;
  if (const size_t star = words.find('*'); star != std::string_view::npos)
    return text("{}:{}", words.substr(0, star), index);
  while (index-- > 0) words.remove_prefix(words.find(' ') + 1);
  return text("{}:0", words.substr(0, words.find(' ')));
}

}  // namespace

std::string valid_name(std::string_view name) {
  const auto is_plain = [](char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '.'; };
  while (!name.empty() && !is_plain(name.front())) name.remove_prefix(1);
  std::string valid(name.empty() ? "node" : name);
  for (char& c : valid) c = is_plain(c) || c == '/' || c == '-' ? c : '_';
  return valid;
}

NodeList::NodeList(proto::FunctionDef& function) : nodes_(*function.mutable_node_def()), is_function_(true) {
  for (const proto::OpDef::ArgDef& argument : function.signature().input_arg()) reserve(argument.name());
}

const proto::NodeDef* NodeList::find(const std::string& name) const {
  const auto found = added_.find(name);
  return found == added_.end() ? nullptr : found->second;
}

proto::NodeDef& NodeList::add(const std::string& name, const std::string& op, const Names& inputs,
                              const Attributes& attrs) {
  proto::NodeDef& node = *nodes_.Add();
  node.set_name(name);
  node.set_op(op);
  for (const std::string& input : inputs) node.add_input(input);
  for (const auto& [key, value] : attrs) attribute(node, key) = encode_attribute(value);
  added_[name] = &node;
  return node;
}

std::string NodeList::emit(std::string_view wanted, const std::string& op, const Names& inputs,
                           const Attributes& attrs) {
  return output(add(reserve(wanted), op, inputs, attrs).name(), op);
}

std::string NodeList::constant(std::string_view wanted, proto::TensorProto value) {
  proto::NodeDef& node = add(reserve(wanted), "Const", {});
  attribute(node, "dtype").set_type(value.dtype());
  *attribute(node, "value").mutable_tensor() = std::move(value);
  return output(node.name(), node.op());
}

std::string NodeList::identity(std::string_view wanted, const std::string& input, proto::DataType dtype) {
  proto::NodeDef& node = add(reserve(wanted), "Identity", {input});
  attribute(node, "T").set_type(dtype);
  return output(node.name(), node.op());
}

std::string NodeList::output(const std::string& name, std::string_view op, int index) const {
  if (is_function_) return name + ":" + output_in_function(op, index);
  return index == 0 ? name : text("{}:{}", name, index);
}

std::string with_index(const std::string& output) {
  return output.find(':') == std::string::npos ? output + ":0" : output;
}

}  // namespace regraft::tf
