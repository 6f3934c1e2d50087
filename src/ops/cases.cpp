#include "ops/cases.h"

#include <algorithm>
#include <set>

#include "base/save_and_restore.h"
#include "ops/branch_ranks.h"
#include "ops/control_flow.h"
#include "ops/operands.h"
#include "ops/shape.h"

namespace regraft::ops {
namespace {

/// The highest that a file serves, where it has a case for each rank.
constexpr int kHighestCaseRank = 6;
/// Cases multiply, so a node has at most so many inputs without a rank, and so many questions.
constexpr int kMostUnrankedInputs = 3;
constexpr size_t kMostAnswers = 6;

/// One try at building a node.
struct CaseAttempt {
  /// For its first calls of `case_of`.
  Shape answers;
  Coincidences coincidences;
  /// Where the node is built. Nothing can be asked from within a loop or a branch of its own.
  const ir::Graph* region = nullptr;
  size_t asked = 0;
  /// What the next call asked, which ended the attempt.
  Tensor question = {};
  int64_t count = 0;
};

thread_local CaseAttempt* current_attempt = nullptr;

bool is_ill_typed(const Error& error) {
  return error.kind() == Error::Kind::invalid || error.kind() == Error::Kind::dtype;
}

bool lacks_rank(Tensor x) { return x && !x.has_rank() && !x->type().is_list(); }

void add_possible_ranks(Tensor x, std::set<int64_t>& ranks) {
  const ir::Node& node = x->producer();
  Tensors shaping = node.inputs();
  std::erase_if(shaping, [](Tensor input) { return input.has_rank() && input.rank() == 0; });
  if (x.has_rank()) {
    ranks.insert(x.rank());
  } else if (node.is(if_op)) {
    for (const ir::Region& branch : node.regions) add_possible_ranks(branch.graph->results()[x->index()], ranks);
  } else if (shaping.size() == 1 && (node.is(identity_op) || node.def->kind == OpKind::elementwise)) {
    add_possible_ranks(shaping[0], ranks);
  } else {
    for (int rank = 0; rank <= kHighestCaseRank; ++rank) ranks.insert(rank);
  }
}

Tensor as_of_rank(Tensor x, int64_t rank) {
  return rank == 0 ? reshape(x, Shape{}) : reshape(x, take(shape_of(x), Array(axis_range(0, rank))));
}

/// The values of a selector for which a node can be built, and the branches for them.
class CaseSplit {
 public:
  /// A case is left out if it fails with an error that `excuses` holds for.
  CaseSplit(Tensor selector, const Shape& candidates, std::function<Tensors(int64_t)> build,
            bool (*excuses)(const Error&))
      : selector_(selector), build_(std::move(build)) {
    for (const int64_t candidate : candidates) {
      const ir::RegionBuilder discarded(graph_of(selector));
      try {
        const Tensors outputs = build_(candidate);
        is_built_.clear();
        for (const Tensor output : outputs) is_built_.push_back(static_cast<bool>(output));
        values_.push_back(candidate);
      } catch (const Error& error) {
        if (!excuses(error) || (values_.empty() && candidate == candidates.back())) throw;
      }
    }
  }

  Tensors emit() const {
    if (values_.size() == 1) return build_(values_[0]);
    const Tensors given = choose(values_);
    Tensors outputs;
    auto next = given.begin();
    for (const bool is_built : is_built_) outputs.push_back(is_built ? *next++ : Tensor());
    return outputs;
  }

 private:
  /// By halves, since parsers limit how deeply subgraphs nest.
  Tensors choose(std::span<const int64_t> values) const {
    if (const size_t half = values.size() / 2; half > 0) {
      return cond_across_ranks(
          selector_ < values[half], [&] { return choose(values.first(half)); },
          [&] { return choose(values.subspan(half)); });
    }
    Tensors outputs = build_(values[0]);
    std::erase(outputs, Tensor());
    return outputs;
  }

  Tensor selector_;
  std::function<Tensors(int64_t)> build_;
  Shape values_;
  /// By output, as a lowering may leave one out.
  std::vector<bool> is_built_;
};

Tensors build_with_answers(ir::Graph& graph, const Tensors& inputs, const NodeBuilder& build,
                           const CaseAttempt& start) {
  CaseAttempt attempt = start;
  attempt.region = graph.cursor.region;
  const auto unranked = std::ranges::find_if(inputs, lacks_rank);
  try {
    const SaveAndRestore trying(current_attempt, &attempt);
    return build(inputs);
  } catch (const Error& error) {
    const bool may_need_rank = is_ill_typed(error) || error.kind() == Error::Kind::needs_constant;
    const auto count = std::ranges::count_if(inputs, lacks_rank);
    if (attempt.question ? start.answers.size() == kMostAnswers
                         : !may_need_rank || count == 0 || count > kMostUnrankedInputs)
      throw;
  }
  if (attempt.question) {
    const auto answering = [&](int64_t answer) {
      CaseAttempt more = start;
      more.answers.push_back(answer);
      return build_with_answers(graph, inputs, build, more);
    };
    return CaseSplit(attempt.question, axis_range(0, attempt.count), answering, is_ill_typed).emit();
  }
  const Tensor x = *unranked;
  std::set<int64_t> ranks;
  add_possible_ranks(x, ranks);
  const auto assuming = [&](int64_t rank) {
    Tensors ranked = inputs;
    std::ranges::replace(ranked, x, as_of_rank(x, rank));
    return build_with_answers(graph, ranked, build, start);
  };
  // Another rank's case would refuse the tensor, whereas another axis's would compute something else.
  const auto has_no_such_rank = [](const Error& error) {
    return is_ill_typed(error) || error.kind() == Error::Kind::unsupported;
  };
  return CaseSplit(dim_of(shape_of(x), 0), Shape(ranks.begin(), ranks.end()), assuming, has_no_such_rank).emit();
}

}  // namespace

Tensors build_by_cases(ir::Graph& graph, const Tensors& inputs, const NodeBuilder& build, Coincidences coincidences) {
  return build_with_answers(graph, inputs, build, {{}, coincidences});
}

bool has_ranks(const ir::Node& node) {
  for (size_t i = 0; i < node.output_count(); ++i) {
    if (lacks_rank(node.output(i))) return false;
  }
  return std::ranges::none_of(node.inputs(), lacks_rank);
}

bool is_open(Tensor operand) {
  if (current_attempt == nullptr || current_attempt->region != graph_of(operand).cursor.region) return false;
  return !operand->known() && !(operand.has_rank() && operand->type().element_count() == 0);
}

int64_t case_of(Tensor operand, int64_t count, std::string_view what) {
  if (!is_open(operand) || count == 0) return constant_integer(operand, what);
  CaseAttempt& attempt = *current_attempt;
  if (attempt.asked < attempt.answers.size()) return attempt.answers[attempt.asked++];
  attempt.question = as(to_scalar(operand), DType::int64);
  attempt.count = count;
  fail(Error::Kind::needs_constant, "{} is only known in the run", what);
}

int64_t coincidence_of(Tensor operand, int64_t count, std::string_view what) {
  return is_open(operand) && current_attempt->coincidences == Coincidences::ignored ? 0 : case_of(operand, count, what);
}

int64_t axis_of(Tensor operand, int rank) {
  return case_of(is_open(operand) ? axis_vector(operand, rank) : operand, rank, "the axis");
}

Axes axes_of(Tensor operand, int rank) {
  if (!is_open(operand)) return constant_integers(operand, "the axes");
  const Tensor vector = axis_vector(operand, rank);
  Axes axes(vector->type().dim(0).size());
  for (size_t i = 0; i < axes.size(); ++i) axes[i] = case_of(take(vector, i), rank, "an axis");
  return axes;
}

Tensor of_known_length(Tensor sizes) {
  if (!sizes.has_rank() || sizes.rank() != 1 || !is_open(dim_of(sizes, 0))) return sizes;
  return reshape(sizes, {case_of(dim_of(sizes, 0), kHighestCaseRank + 1, "the length of a shape")});
}

Tensor axis_vector(Tensor operand, int rank) {
  const int64_t length = case_of(prod(shape_of(operand)), rank + 1, "the number of axes");
  const Tensor axes = reshape(to_indices(graph_of(operand), operand), {length});
  return where(axes < 0, axes + rank, axes);
}

}  // namespace regraft::ops
