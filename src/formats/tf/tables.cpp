#include "formats/tf/tables.h"

#include <google/protobuf/unknown_field_set.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <filesystem>
#include <sstream>
#include <unordered_set>

#include "base/limits.h"
#include "formats/tf/nodes.h"
#include "formats/tf/values.h"
#include "ir/copy.h"
#include "ir/order.h"
#include "nn/lookup.h"

namespace regraft::tf {
namespace {

namespace fs = std::filesystem;

DType key_dtype(const ir::Node& table) { return attribute_or(table, "key_dtype", DType::unknown); }
DType value_dtype(const ir::Node& table) { return attribute_or(table, "value_dtype", DType::unknown); }

bool is_table_of_numbers(const ir::Node& node) {
  const DType values = value_dtype(node);
  return is_table(node) && node.inputs().empty() && is_integer(key_dtype(node)) && is_storable(values) &&
         !is_complex(values);
}

bool is_filled_table(const ir::Node& node) { return node.cell && is_table(node); }

/// By the name of the node that stands for it, the name of each file in the folder `assets`.
std::map<std::string, std::string> assets_of(const proto::MetaGraphDef& meta_graph) {
  using Fields = google::protobuf::UnknownFieldSet;
  const auto strings = [](const Fields& fields, int number) {
    std::vector<std::string> found;
    for (int i = 0; i < fields.field_count(); ++i) {
      const auto& field = fields.field(i);
      if (field.number() == number && field.type() == field.TYPE_LENGTH_DELIMITED)
        found.emplace_back(field.length_delimited());
    }
    return found;
  };
  // Our schema leaves the AssetFileDefs unknown, and so a save passes them on as they are.
  constexpr int kAssetsField = 6;
  std::map<std::string, std::string> assets;
  for (const std::string& bytes : strings(meta_graph.GetReflection()->GetUnknownFields(meta_graph), kAssetsField)) {
    Fields asset;
    proto::TensorInfo tensor;
    if (!asset.ParseFromString(bytes) || strings(asset, 1).empty() || strings(asset, 2).empty()) continue;
    if (parse_quietly(tensor, strings(asset, 1)[0]))
      assets[tensor.name().substr(0, tensor.name().find(':'))] = strings(asset, 2)[0];
  }
  return assets;
}

/// One column of a text file, as InitializeTableFromTextFile reads it.
template <class T>
Array read_column(const std::vector<std::string>& lines, const ir::Node& initializer, const char* attribute) {
  constexpr int64_t kLineNumber = -1;
  const int64_t column = attribute_or(initializer, attribute, int64_t{0});
  const char delimiter = attribute_or(initializer, "delimiter", std::string("\t")).c_str()[0];
  std::vector<T> numbers(lines.size());
  for (size_t i = 0; i < lines.size(); ++i) {
    if (column == kLineNumber) {
      numbers[i] = static_cast<T>(i + attribute_or(initializer, "offset", int64_t{0}));
      continue;
    }
    // Any other negative column is the whole line.
    std::string_view field = lines[i];
    for (int64_t skipped = 0; skipped < column && !field.empty(); ++skipped)
      field.remove_prefix(std::min(field.find(delimiter), field.size() - 1) + 1);
    if (column >= 0) field = field.substr(0, field.find(delimiter));
    field.remove_prefix(std::min(field.find_first_not_of(" \t+"), field.size()));
    field = field.substr(0, field.find_last_not_of(" \t\r") + 1);
    const auto [end, error] = std::from_chars(field.begin(), field.end(), numbers[i]);
    if (error != std::errc() || end != field.end()) fail("line {} has {} in place of a number", i + 1, quote(field));
  }
  return Array(numbers);
}

class TableInitializer {
 public:
  TableInitializer(ModelFile& file, const ir::Graph& graph, const Fetcher& fetch)
      : file_(file), graph_(graph), fetch_(fetch) {}

  /// `arguments` maps the parameters of the function being followed to the tensors that they stand for.
  void follow(const ir::Graph& region, const ir::TensorMap& arguments) {
    for (const ir::Node* node : region.nodes()) {
      Tensors inputs;
      for (const Tensor input : node->inputs()) {
        const auto outer = arguments.find(original_of(input));
        inputs.push_back(outer == arguments.end() ? original_of(input) : outer->second);
      }
      ir::Node* table = inputs.empty() ? nullptr : table_behind(inputs[0]);
      if (is_call(*node) && ir::holds_within(*node, initializes)) {
        ir::TensorMap inner;
        for (size_t i = 0; i < std::min(inputs.size(), node->region().parameters().size()); ++i)
          inner.emplace(node->region().parameters()[i], inputs[i]);
        check_node_count(followed_ += std::ssize(node->region().nodes()));
        follow(node->region(), inner);
      } else if (initializes(*node) && table && !table->cell && table->op.starts_with("HashTable")) {
        if (is_table_of_numbers(*table)) initialize(*table, *node, inputs);
      }
    }
  }

 private:
  static bool initializes(const ir::Node& node) {
    return is_tf(node) && (node.op.starts_with("InitializeTable") || node.op.starts_with("LookupTableImport"));
  }

  void initialize(ir::Node& table, const ir::Node& initializer, const Tensors& inputs) const {
    try {
      if (inputs.size() == 3) fill_table(table, value_of(inputs[1]), value_of(inputs[2]));
      if (inputs.size() == 2) read_text_file(table, initializer, asset_behind(inputs[1]));
    } catch (const Error& error) {
      // The table may never be needed.
      file_.table_faults[node_def_of(table)] = error.what();
    }
  }

  Array value_of(Tensor tensor) const {
    if (tensor->producer().cell) return tensor->producer().cell->read();
    if (&tensor->graph() != &graph_) unsupported("a function computes its entries");
    return fetch_({tensor})[0];
  }

  /// TensorFlow 2 passes the path through a variable. Nothing outside the folder of assets is ever read.
  std::string asset_behind(Tensor path) const {
    if (file_.kind != FileKind::saved_model || file_.path.empty())
      unsupported("its entries are in a text file, which is read only from the assets of a SavedModel");
    if (is_op(path->producer(), "ReadVariableOp") && !path->producer().inputs().empty())
      path = path->producer().input(0);
    for (const ir::Node* user : is_variable(path->producer()) ? path->users() : ir::Nodes()) {
      if (is_op(*user, "AssignVariableOp") && user->inputs().size() == 2) path = original_of(user->input(1));
    }
    const std::map<std::string, std::string> assets = assets_of(*file_.meta_graph);
    auto names = attribute_or(path->producer(), "value", std::vector<std::string>());
    if (assets.contains(path->producer().name())) names = {assets.at(path->producer().name())};
    if (names.size() != 1) unsupported("the name of its text file is computed");
    return fs::path(file_.path).parent_path() / "assets" / fs::path(names[0]).filename();
  }

  static void read_text_file(ir::Node& table, const ir::Node& initializer, const std::string& path) {
    const int64_t wanted = attribute_or(initializer, "vocab_size", int64_t{-1});
    std::vector<std::string> lines;
    std::istringstream content(FileReader(path).read());
    for (std::string line; std::ssize(lines) != wanted && std::getline(content, line);) lines.push_back(line);
    try {
      if (std::ssize(lines) < wanted) fail("it has {} lines, and not {}", lines.size(), wanted);
      const auto read_values = is_float(value_dtype(table)) ? read_column<double> : read_column<int64_t>;
      fill_table(table, read_column<int64_t>(lines, initializer, "key_index"),
                 read_values(lines, initializer, "value_index"));
    } catch (const Error& error) {
      throw error.within(path);
    }
  }

  ModelFile& file_;
  const ir::Graph& graph_;
  const Fetcher& fetch_;
  int64_t followed_ = 0;
};

void gather_tables(const ir::Graph& graph, std::unordered_set<const ir::Graph*>& seen, ir::Nodes& tables) {
  for (ir::Node* node : graph.nodes()) {
    if (is_table_of_numbers(*node)) tables.push_back(node);
    for (const ir::Region& region : node->regions) {
      if (seen.insert(region.graph.get()).second) gather_tables(*region.graph, seen, tables);
    }
  }
}

void store_contents(ir::Node& table, std::shared_ptr<Cell> cell) {
  table.output()->declared = Type::of(cell->read());
  table.cell = std::move(cell);
  table.role = ir::Role::constant;
}

}  // namespace

bool is_table(const ir::Node& node) {
  return is_tf(node) && node.op.find("HashTable") != std::string::npos && node.output_count() == 1;
}

bool uses_filled_table(const ir::Node& node) {
  return ir::holds_within(node, is_filled_table) || std::ranges::any_of(node.inputs(), [](Tensor input) {
           const ir::Node* table = input ? table_behind(input) : nullptr;
           return table && table->cell;
         });
}

bool has_foreign_tables(const ir::Graph& graph) {
  return std::ranges::any_of(graph.nodes(), [](const ir::Node* node) {
    return ir::holds_within(*node, [](const ir::Node& inner) {
      return (is_table(inner) && !inner.cell) || is_op(inner, {"LookupTableInsertV2", "LookupTableRemoveV2"});
    });
  });
}

std::string why_unfilled(const ir::Node& table) {
  const auto& faults = model_of(table).table_faults;
  const auto fault = faults.find(node_def_of(table));
  const std::string reason = fault != faults.end()        ? fault->second
                             : is_table_of_numbers(table) ? "nothing in the file fills this table"
                                                          : "only a table from integers to numbers is supported";
  return reason + "; feed or replace the values that are looked up in it";
}

ir::Node* table_behind(Tensor handle) {
  handle = definition_of(handle);
  ir::Node& source = handle->producer();
  if (is_call(source) && handle->index() < std::ssize(source.region().results()))
    return table_behind(source.region().results()[handle->index()]);
  return is_table(source) ? &source : nullptr;
}

Array table_contents(const Array& keys, const Array& values) {
  if (keys.rank() != 1 || values.rank() < 1 || values.rank() > 2 || values.shape()[0] != keys.size())
    fail("the keys {} do not fit the values {}", keys, values);
  const int64_t width = values.rank() == 2 ? values.shape()[1] : 1;
  const Shape ids = keys.to_integers();
  Shape bits = values.to_integers();
  if (is_float(values.dtype()))
    std::ranges::transform(values.to_doubles(), bits.begin(), std::bit_cast<int64_t, double>);
  Shape contents;
  for (const int64_t row : ops::sorted_positions(keys)) {
    contents.push_back(ids[row]);
    contents.insert(contents.end(), bits.begin() + row * width, bits.begin() + (row + 1) * width);
  }
  return {contents, {std::ssize(contents) / (width + 1), width + 1}};
}

Array keys_in(const Array& contents) {
  const std::span<const int64_t> entries = contents.values<int64_t>();
  Shape keys(contents.shape()[0]);
  for (size_t row = 0; row < keys.size(); ++row) keys[row] = entries[row * contents.shape()[1]];
  return Array(keys);
}

Array values_in(const Array& contents, DType dtype) {
  const int64_t count = contents.shape()[0];
  const int64_t width = contents.shape()[1] - 1;
  const std::span<const int64_t> entries = contents.values<int64_t>();
  Shape bits(count * width);
  for (int64_t row = 0; row < count; ++row)
    std::copy_n(entries.begin() + row * (width + 1) + 1, width, bits.begin() + row * width);
  const DType stored = is_float(dtype) ? DType::float64 : DType::int64;
  return Array::view(bits.data(), stored, width == 1 ? Shape{count} : Shape{count, width}).clone().cast(dtype);
}

void fill_table(ir::Node& table, const Array& keys, const Array& values) {
  if (is_table_of_numbers(table))
    store_contents(table, std::make_shared<Cell>(table_contents(keys, values.cast(value_dtype(table)))));
}

void initialize_tables(ModelFile& file, const ir::Graph& graph, const Fetcher& fetch) {
  std::unordered_set<const ir::Graph*> seen;
  ir::Nodes tables;
  gather_tables(graph, seen, tables);
  if (tables.empty()) return;
  TableInitializer(file, graph, fetch).follow(graph, {});

  // A second handle with the same shared name is the same table.
  const auto shared_name = [](const ir::Node* table) { return attribute_or(*table, "shared_name", std::string()); };
  std::map<std::string, std::shared_ptr<Cell>> shared;
  for (const ir::Node* table : tables) {
    if (table->cell && !shared_name(table).empty()) shared.emplace(shared_name(table), table->cell);
  }
  for (ir::Node* table : tables) {
    if (!table->cell && shared.contains(shared_name(table))) store_contents(*table, shared.at(shared_name(table)));
  }
}

}  // namespace regraft::tf
