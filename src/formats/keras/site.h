#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "formats/keras/lower/table.h"

// A call of a layer while the graph is built, and the masks that Keras attaches to its arguments.
namespace regraft::keras {

struct Masked {
  Tensor tensor;
  Tensor mask;
  /// False if the mask did not come from the node that computes the tensor.
  bool is_own = true;
  /// The mask has been taken, but only outside training mode.
  bool is_for_training = false;
  /// The values that are the same Python object in Keras, and when.
  std::vector<std::pair<std::weak_ptr<Masked>, MaskFlow::Idle>> aliases = {};
};

/// Shared, since a layer may take the mask off its argument for all later readers.
using Value = std::shared_ptr<Masked>;
using Values = std::vector<Value>;

inline Value value_of(Tensor tensor, Tensor mask = {}) { return std::make_shared<Masked>(Masked{tensor, mask}); }

/// A call whose arguments are in the graph.
struct Site {
  struct Operand {
    std::string slot;
    std::string key;
    Value value;
    /// What `value` was before it was given a mask.
    Value original = value;
  };

  std::string name;
  std::vector<Operand> operands;
  Attributes attrs = {};
  /// False inside a frozen model.
  bool trainable = true;
  /// How many outputs are read. Only this tells how many some functions have.
  size_t outputs_read = 1;
  /// Whether masks were passed as arguments.
  bool has_given_masks = false;
  /// The argument of a TimeDistributed around the call, if Keras would make it once for each step.
  Tensor sequence = {};
  /// Whether that is directly around it, and so bypasses its activity regulariser.
  bool is_wrapped = false;
  /// The TimeDistributed of Keras 2 runs a model once more to find its masks, with all the effects of that.
  bool runs_twice = false;
};

inline std::string mask_slot(const std::string& slot) { return slot == "x" ? "mask" : slot + "_mask"; }

/// A call within a model or a wrapper, whose mode it shares unless it has its own.
Site inside(const Site& outer, const std::string& name, Attributes attrs = {});

/// Moves masks that are passed as arguments onto the tensors that they are for.
void attach_given_masks(Site& site);
Masks masks_at(const Site& site);
/// Off the arguments and their aliases, for a layer that computes in `dtype`.
void take_masks(const Site& site, DType dtype);

}  // namespace regraft::keras
