#pragma once

#include "formats/keras/lower/call.h"

namespace regraft::keras {

/// Which of the tensors that a layer is called with have masks.
struct Masks {
  bool any;
  bool all;
  /// The call names them. Otherwise they came with the tensors.
  bool are_given;
  size_t tensor_count;
  /// That of the first tensor, if it has a mask.
  DType dtype;
};

/// What becomes of them. By default they end here.
struct MaskFlow {
  /// They are inputs of the node.
  bool is_read = false;
  /// This many of the first outputs have the mask of the first input.
  size_t passed_to = 0;
  /// The node has one more output, which is the mask of its first.
  bool is_made = false;
  /// The arguments lose them, for whatever reads them later.
  bool is_taken = false;
  /// When the layer returns the very tensor that it was given, so that the two lose their mask together.
  enum class Idle : uint8_t { never, outside_training, always } idle = Idle::never;
};

inline MaskFlow passes_mask(const Config&, Masks) { return {.passed_to = 1}; }
inline MaskFlow returns_input(const Config&, Masks) { return {.passed_to = 1, .idle = MaskFlow::Idle::always}; }
inline MaskFlow passes_mask_in_keras3(const Config& config, Masks) { return {.passed_to = !config.is_keras2()}; }
inline MaskFlow reads_mask(const Config&, Masks) { return {.is_read = true}; }
inline MaskFlow reads_and_passes_mask(const Config&, Masks) { return {.is_read = true, .passed_to = 1}; }
inline MaskFlow remakes_mask(const Config&, Masks masks) { return {.is_read = true, .is_made = masks.any}; }

struct Weight {
  /// How a .keras archive has it.
  enum class Storage : uint8_t {
    by_position,
    by_name,
    /// Also as the first weight of the wrapper around its layer.
    twice,
    /// Not at all: it is a factor of an adapter.
    merged,
  };

  /// Such as "kernel" or "forward_layer/bias".
  std::string name;
  /// Where a .keras archive keeps it, below the layer's own group.
  std::string group = {};
  bool trainable = true;
  Storage storage = Storage::by_position;
  Array value = {};
};

using Weights = std::vector<Weight>;

/// All that regraft knows about some layers or functions.
struct Lowering {
  /// Their names, with spaces between. A function of keras.ops goes by its class, in snake case.
  std::string_view names;
  LowerFunction<Call> lower;
  /// The parameters of a call after the first, in order, and then the other options that `lower` honours.
  std::string_view options = {};
  MaskFlow (*masks)(const Config&, Masks) = nullptr;
  Weights (*weights)(const Config&) = nullptr;
  /// Without it there is one, not counting a mask.
  size_t (*outputs)(const Config&) = nullptr;
  /// The inputs that a gradient can flow to, provided that they are floats.
  Operands differentiable = Operands::all();
  /// The results of layers within this one, if an activity regulariser needs them: for each, the prefix of its options.
  /// `lower` gives them after its own.
  std::vector<std::string> (*inner_results)(const Config&) = nullptr;

  bool has_option(std::string_view name) const;
};

using Lowerings = std::span<const Lowering>;

inline constexpr std::string_view kNoStrings = "strings are not supported; feed or replace its outputs";

// These give null for what regraft cannot run.

const Lowering* find_layer(std::string_view name);
const Lowering* find_function(std::string_view name);
/// By its path in `tf`, such as "math.reduce_sum".
const Lowering* find_tensorflow_function(std::string_view path);
/// A function or a layer that the option `activation` may name.
const Lowering* find_activation(std::string_view name);

/// Whether a layer is random augmentation, whose calls are for training unless they are told otherwise.
bool is_augmentation(const Lowering& layer);

// The families, a file for each. table.cpp joins them.

Lowerings activation_layers();
Lowerings attention_layers();
Lowerings category_layers();
Lowerings convolution_layers();
Lowerings core_layers();
Lowerings merging_layers();
Lowerings normalization_layers();
Lowerings preprocessing_layers();
Lowerings recurrent_layers();
Lowerings regularization_layers();
Lowerings reshaping_layers();
Lowerings spectrogram_layers();

Lowerings activation_functions();
Lowerings array_functions();
Lowerings math_functions();

}  // namespace regraft::keras
