#pragma once

#include <functional>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "ops/builder.h"

// What a model's author asked of training, besides the loss: penalties, constraints and masks.
namespace regraft::ops {

/// A regulariser or a constraint in Keras's terms, such as "L2" with the option "l2".
struct Formula {
  std::string name;
  Attributes options = {};
};

// These compute in float32 at least. A custom formula is an Error.

/// A scalar.
Tensor penalty(Tensor x, const Formula& regularizer);
/// The same for each example of a batch, on average.
Tensor activity_penalty(Tensor x, const Formula& regularizer);
Tensor constrain(Tensor weight, const Formula& constraint);

struct TrainingTerms {
  struct Term {
    Tensor subject;
    /// Called only if the term is needed, so this is where to refuse one. The caller names the node.
    std::function<Tensor(Tensor)> apply;
  };

  /// Scalars to add to the loss. A weight counts once, however many nodes name it.
  std::vector<Term> weight_penalties = {};
  /// Scalars to add to the loss, for tensors that are computed.
  std::vector<Term> activity_penalties = {};
  /// What becomes of a weight after each update. `apply` is given its next value.
  std::vector<Term> constraints = {};
};

/// A second base for a Dialect whose files say such things. As they belong to nodes, they follow every graft and copy.
class TrainingRules {
 public:
  virtual ~TrainingRules() = default;

  /// For any node of the dialect, stored ones too. It adds nothing to the graph.
  virtual TrainingTerms terms_of(const ir::Node& node) const = 0;
  /// As the function below, for a tensor that a node of the dialect computes.
  virtual Tensor mask_of(Tensor output) const = 0;
  /// The running means among the node and its inputs, each with its momentum as `kMomentumAttribute` has it.
  virtual std::vector<std::pair<Tensor, double>> momenta_of(const ir::Node& node) const = 0;
};

// A conversion leaves a model's layers behind, so it writes these beside the stored tensors.

/// On a running mean. It is 1 for a norm that uses its stored statistics in training too.
inline constexpr const char* kMomentumAttribute = "_regraft_momentum";
/// On a weight of a layer that had a penalty or a constraint.
inline constexpr const char* kLostTermsAttribute = "_regraft_lost_terms";

/// Those attributes, for the stored tensors that need any.
std::unordered_map<const Cell*, Attributes> attributes_for_conversion(const ir::Graph& graph);
std::optional<double> recorded_momentum(const ir::Node& leaf);

/// The sum of the penalties that the nodes before `loss` put on their results and on these weights, or null.
Tensor penalty_of(Tensor loss, const Tensors& weights);

/// The constraint of each weight that has one.
std::unordered_map<Tensor, std::function<Tensor(Tensor)>> constraints_in(const ir::Graph& graph);

/// Which steps of a model's output count in a loss: booleans in the shape of its first axes. Null if all do.
Tensor mask_of(Tensor output);

}  // namespace regraft::ops
