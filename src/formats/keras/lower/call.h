#pragma once

#include "formats/keras/config.h"
#include "formats/keras/signature.h"
#include "formats/lowering.h"
#include "regraft/ops.h"

namespace regraft::keras {

/// A call of a layer as its lowering sees it: its options, and its inputs already lowered.
class Call : public Config {
 public:
  Call(const Config& layer, const Signature& signature, const ir::Node& node, const Tensors& inputs, Lowerer& lowerer)
      : Config(layer), layer_(layer), signature_(&signature), node_(&node), inputs_(&inputs), lowerer_(&lowerer) {}

  Call part(std::string_view name) const;
  /// The same call with another first argument.
  Call on(Tensor x) const;

  /// The graph being built.
  ir::Graph& graph() const { return lowerer_->graph(); }
  Lowerer& lowerer() const { return *lowerer_; }
  size_t output_count() const { return node_->output_count(); }
  /// The mode of the run, unless the model fixed that of this call.
  bool is_training() const { return layer_.flag("training", is_run_training()); }
  bool is_run_training() const { return lowerer_->training(); }

  /// The first argument, or an item of it. As in Keras, a layer converts floats to the dtype that it computes in.
  Tensor x(size_t item = 0) const;
  Tensors xs() const;
  Tensor to_compute_dtype(Tensor x) const;

  /// The inputs in a slot, as they are. There may be none, and masks may be null.
  Tensors tensors(std::string_view slot) const;
  /// The first of them, or null.
  Tensor tensor(std::string_view slot) const;
  /// An argument that is a tensor, a list with some in it, or numbers.
  ops::Operand operand(std::string_view name) const;
  bool is_given(std::string_view name) const { return tensor(name) || has(name); }
  /// The mask of an item of the first argument, as booleans, or null.
  Tensor mask(size_t item = 0) const;

  /// In the dtype that the layer computes in, and with its adapter.
  Tensor weight(std::string_view name) const;
  /// The same in its own dtype.
  Tensor adapted(std::string_view name) const;
  /// As it is stored, or null if the layer has none of this name.
  Tensor stored(std::string_view name) const { return tensor(prefix() + std::string(name)); }

 private:
  /// The whole layer, of which this may be a part.
  Config layer_;
  const Signature* signature_;
  const ir::Node* node_;
  const Tensors* inputs_;
  Lowerer* lowerer_;
  Tensor x_;
};

/// What a dtype policy, such as "float32" or "mixed_float16", computes in.
DType dtype_of_policy(std::string_view policy);
/// What Keras makes of Python's numbers: 32 bits.
DType default_dtype(const Array& literal);

}  // namespace regraft::keras
