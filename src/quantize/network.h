#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "ir/graph.h"
#include "regraft/graph.h"

namespace regraft::quantization {

/// An array for each input of a network, null for one that is not fed.
using Batch = std::vector<Array>;

/// A model as core ops for inference, the same whatever its format: images have their channels first, what follows
/// from weights alone is stored, and batch norms are folded into the products before them.
class Network {
 public:
  /// An input of unknown rank gets the one that it has in `example`, which may be empty.
  Network(const Graph& model, const Batch& example);

  const ir::Graph& graph() const { return *lowered_; }
  /// For rewrites that keep what it computes.
  ir::Graph& graph() { return *lowered_; }
  const Graph& source() const { return source_; }
  const std::vector<std::pair<std::string, Type>>& inputs() const { return inputs_; }
  const std::vector<std::string>& outputs() const { return outputs_; }

  /// The name of the user's layer or node that this one is part of.
  const std::string& layer_of(const ir::Node& node) const;

 private:
  void name_layers();

  Graph source_;
  std::shared_ptr<ir::Graph> lowered_;
  std::vector<std::pair<std::string, Type>> inputs_;
  std::vector<std::string> outputs_;
  std::unordered_map<std::string, std::string> layers_by_origin_;
};

/// The value of a weight or a constant. Null for any other tensor.
Array stored_value(Tensor x);
/// A leaf that takes the place of `original`, and so has its name and its role.
Tensor store_like(Tensor original, const Array& value);
/// Whether it is a float32 tensor, and no list.
bool is_single_precision(Tensor x);

/// For a convolution, a transposed one without groups or a product with a matrix, whose second operand is stored: the
/// axes of the output channels.
struct ChannelAxes {
  int of_weights;
  int of_result;
};
std::optional<ChannelAxes> channels_of(const ir::Node& product);
/// A value for each channel of a product's result, if `operand` is stored and varies along no other axis.
std::optional<std::vector<double>> per_channel(Tensor operand, const ir::Node& product);

/// The one node that reads the elements of a tensor, or null.
const ir::Node* only_reader(Tensor x);

}  // namespace regraft::quantization
