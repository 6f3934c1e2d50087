// The options that every command takes for loading its model.
#include <cctype>

#include "cli/commands.h"
#include "cli/parsing.h"
#include "regraft/message.h"

namespace regraft::cli {
namespace {

[[noreturn]] void bad_shape(const std::string& argument) {
  throw Misuse(text("--shape {}: expected NAME=SIZES, such as image=1,3,224,224 or x=batch,?,8", quote(argument)));
}

std::pair<std::string, Dims> parse_shape(const std::string& argument) {
  // The name may hold an equals sign, but the sizes cannot.
  const size_t equals = argument.rfind('=');
  if (equals == std::string::npos || equals == 0) bad_shape(argument);
  Dims dims;
  for (const std::string& item : split_list(argument.substr(equals + 1))) {
    if (item == "?" || item == "-1" || item == "None") {
      dims.push_back(Dim::unknown());
    } else if (const int64_t size = parse_integer(item).value_or(-1); size >= 0) {
      dims.emplace_back(size);
    } else if (std::isalpha(static_cast<unsigned char>(item[0]))) {
      dims.emplace_back(item);
    } else {
      bad_shape(argument);
    }
  }
  return {argument.substr(0, equals), dims};
}

}  // namespace

Graph load_model(const ModelArguments& arguments) {
  LoadOptions options = {.checkpoint = arguments.checkpoint, .signature = arguments.signature};
  if (!arguments.tags.empty()) options.tags = arguments.tags;
  for (const std::string& argument : arguments.shapes) {
    const auto [shape, is_new] = options.input_shapes.insert(parse_shape(argument));
    if (!is_new) throw Misuse(text("--shape is given twice for {}", quote(shape->first)));
  }
  return load(arguments.path, options);
}

Graph load_counterpart(const std::string& path, const ModelArguments& model) {
  try {
    return load(path, {.signature = model.signature});
  } catch (const Error&) {
    if (!model.signature) throw;
    return load(path);
  }
}

}  // namespace regraft::cli
