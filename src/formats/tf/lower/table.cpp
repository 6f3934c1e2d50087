#include "formats/tf/lower/table.h"

namespace regraft::tf {
namespace {

/// A node's outputs are allocated when it is read, so a damaged length must not be believed.
constexpr int64_t kMostListedOutputs = 1 << 20;

struct OutputArgument {
  std::string_view name;
  size_t length;
};

size_t list_length(const Attributes& attrs, std::string_view name) {
  const auto entry = attrs.find(name);
  if (entry == attrs.end()) fail("the attribute {} is missing", quote(name));
  const Attribute& value = entry->second;
  if (const auto* dtypes = std::get_if<std::vector<DType>>(&value)) return dtypes->size();
  if (const auto* list = std::get_if<std::vector<int64_t>>(&value)) return list->size();
  const auto* length = std::get_if<int64_t>(&value);
  if (length == nullptr || *length < 0 || *length > kMostListedOutputs) {
    fail("the attribute {} is not a valid number of outputs", quote(name));
  }
  return *length;
}

std::vector<OutputArgument> output_arguments(std::string_view outputs, const Attributes& attrs) {
  std::vector<OutputArgument> arguments;
  for (const std::string_view word : split_words(outputs)) {
    const size_t star = word.find('*');
    arguments.push_back({word.substr(0, star), star == word.npos ? 1 : list_length(attrs, word.substr(star + 1))});
  }
  return arguments;
}

}  // namespace

size_t Lowering::output_count(const Attributes& attrs) const {
  if (!outputs) return 1;
  size_t count = 0;
  for (const OutputArgument& argument : output_arguments(*outputs, attrs)) count += argument.length;
  return count;
}

std::optional<size_t> Lowering::output_position(const Attributes& attrs, std::string_view argument,
                                                size_t index) const {
  if (!outputs) return index == 0 ? std::optional<size_t>(0) : std::nullopt;
  size_t first = 0;
  for (const OutputArgument& candidate : output_arguments(*outputs, attrs)) {
    if (candidate.name == argument && index < candidate.length) return first + index;
    first += candidate.length;
  }
  return std::nullopt;
}

const Lowering* find_lowering(std::string_view op) {
  static const LoweringIndex<Lowering> index{
      activation_lowerings(),   convolution_lowerings(), detection_lowerings(),    elementwise_lowerings(),
      fourier_lowerings(),      indexing_lowerings(),    matrix_lowerings(),       normalization_lowerings(),
      padding_lowerings(),      pooling_lowerings(),     quantization_lowerings(), ragged_lowerings(),
      random_lowerings(),       recurrent_lowerings(),   reduction_lowerings(),    image_lowerings(),
      segment_lowerings(),      shape_lowerings(),       slicing_lowerings(),      sorting_lowerings(),
      sparse_lowerings(),       special_lowerings(),     variant_lowerings(),      array_lowerings(),
      control_flow_lowerings(), leaf_lowerings(),        list_lowerings(),         optimizer_lowerings(),
      table_lowerings(),        variable_lowerings()};
  return index.find(op);
}

}  // namespace regraft::tf
