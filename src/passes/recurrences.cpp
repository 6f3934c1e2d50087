#include "passes/recurrences.h"

#include <algorithm>
#include <cmath>

#include "nn/recurrent.h"
#include "ops/all.h"
#include "passes/patterns.h"
#include "passes/scans.h"

namespace regraft {
namespace {

using namespace ops;

/// The operands of a commutative op in both orders, if it made `x`.
std::vector<std::pair<Tensor, Tensor>> operands_of(Tensor x, const OpDef& op) {
  const ir::Node* node = x->produced_by(op);
  if (!node) return {};
  return {{node->input(0), node->input(1)}, {node->input(1), node->input(0)}};
}

/// The other operand, if `one` is one of them. Else null.
Tensor beside(Tensor x, const OpDef& op, Tensor one) {
  for (const auto& [a, b] : operands_of(x, op)) {
    if (a == one) return b;
  }
  return {};
}

/// Where `x` starts, if it is a slice of neighbouring columns of a matrix.
std::optional<int64_t> first_column_of(Tensor x) {
  const ir::Node* node = x.rank() == 2 ? x->produced_by(slice_op) : nullptr;
  if (!node || node->params.as<Slicing>() != Slicing{{1}, {1}} || !node->input(1)->known()) return std::nullopt;
  const Dim start =
      resolve_slice(node->input(0)->type().dim(1), node->input(1)->known().to_integers()[0], kPastEnd, 1).start;
  return start.is_static() ? std::optional(start.size()) : std::nullopt;
}

struct Activated {
  Activation activation;
  Tensor argument;
  /// The first of the argument's columns that count.
  int64_t first = 0;
};

/// `y` as `alpha * argument + beta`.
std::pair<Activation, Tensor> as_affine(Tensor y, int depth = 4) {
  const ir::Node& node = y->producer();
  const bool is_affine = depth > 0 && (node.is(add_op) || node.is(multiply_op) || node.is(divide_op));
  for (int side = node.is(divide_op) ? 1 : 0; is_affine && side < 2; ++side) {
    const std::optional<double> number = number_in(node.input(side));
    if (!number || node.input(side).rank() > 0) continue;
    auto [line, argument] = as_affine(node.input(1 - side), depth - 1);
    const double factor = node.is(add_op) ? 1 : (node.is(multiply_op) ? *number : 1 / *number);
    line.alpha *= factor;
    line.beta = line.beta * factor + (node.is(add_op) ? *number : 0);
    return {line, argument};
  }
  return {{Activation::Kind::affine, 1, 0}, y};
}

/// The `x` of a `clip(x, 0, limit)`, however that is spelt. Else null.
Tensor clipped_in(Tensor y, double limit) {
  const auto is_limit = [&](Tensor x) { return number_in(x) && std::abs(*number_in(x) / limit - 1) < 1e-7; };
  const ir::Node& outer = y->producer();
  if (outer.is(clip_op)) return number_in(outer.input(1)) == 0 && is_limit(outer.input(2)) ? outer.input(0) : Tensor();
  if (!outer.is(maximum_op) || number_in(outer.input(1)) != 0) return {};
  const ir::Node* inner = outer.input(0)->produced_by(minimum_op);
  return inner && is_limit(inner->input(1)) ? inner->input(0) : Tensor();
}

/// The activation that made `y`, which is the identity if no other did.
Activated activation_in(Tensor y) {
  using Kind = Activation::Kind;
  const std::pair<const OpDef*, Kind> kinds[] = {
      {&sigmoid_op, Kind::sigmoid}, {&tanh_op, Kind::tanh}, {&relu_op, Kind::relu}, {&softplus_op, Kind::softplus}};
  for (const auto& [op, kind] : kinds) {
    if (y->produced_by(*op)) return {{kind}, y->producer().input(0)};
  }
  if (const std::optional<int64_t> first = first_column_of(y); first && y->producer().input(0)->produced_by(sigmoid_op))
    return {{Kind::sigmoid}, y->producer().input(0)->producer().input(0), *first};
  const auto [scaling, bounded] = as_affine(y);
  if (const Tensor x = scaling.beta == 0 && scaling.alpha > 0 ? clipped_in(bounded, 1 / scaling.alpha) : Tensor()) {
    const auto [line, argument] = as_affine(x);
    return {{Kind::hard_sigmoid, line.alpha * scaling.alpha, line.beta * scaling.alpha}, argument};
  }
  return {{Kind::affine, 1, 0}, y};
}

/// What arrives at a gate is a sum of these: `source @ weights[:, first : first + units]`, or without a source that
/// part of a bias, or without weights the source itself.
struct Term {
  Tensor source;
  Tensor weights = {};
  int64_t first = 0;
};
using Sum = std::vector<Term>;

bool has_weights(const Term& term) { return static_cast<bool>(term.weights); }

/// A cell as the `recurrent` op has it, with the sums at its gates in that op's order.
struct FoundCell {
  Recurrent how;
  std::vector<Sum> sums;
  /// What a GRU's reset gate scales, if that comes after the product.
  Sum recalled = {};
  /// The variable of an LSTM's memory.
  size_t memory = 0;
};

class CellFinder {
 public:
  CellFinder(const Scan& scan, size_t hidden)
      : scan_(scan), variable_(hidden), hidden_(scan.current(hidden)), next_(scan.next(hidden)) {
    const ir::Node* choice = next_->produced_by(where_op);
    if (!choice) return;
    // TensorFlow 1 asks whether a sequence has ended, and Keras whether a step counts.
    lengths_ = lengths_in(choice->input(0));
    mask_ = choice->input(0);
    next_ = choice->input(lengths_ ? 2 : 1);
  }

  /// Builds the layer, if the variable is the state of one. It may be stacked on one of those `below`.
  bool find(const std::vector<CellFinder>& below) {
    if (!hidden_->type().dim(1).is_static() || unmasked_next(variable_) != next_) return false;
    const ir::Node* longest = scan_.early_end() ? scan_.early_end()->produced_by(max_op) : nullptr;
    if (scan_.early_end() && (!longest || longest->input(0) != lengths_)) return false;
    units_ = hidden_->type().dim(1).size();
    std::optional<FoundCell> cell = find_lstm();
    if (!cell) cell = find_gru();
    if (!cell) cell = find_simple();
    memory_ = cell->memory;
    return build_layer(*cell, below);
  }

  bool is_masked() const { return static_cast<bool>(counts_); }

  /// What replaces an output of the loop. Null unless it follows from this layer.
  Tensor replacement(size_t variable) const {
    return variable > 0 && variable == memory_ ? layer_.memory : final_value(variable);
  }

 private:
  // The formulas.

  Sum terms_of(Tensor x, int depth = 8) const {
    const ir::Node& node = x->producer();
    const Dim width = x.rank() > 0 ? x->type().dim(-1) : 1;
    if (const Tensor bias = x.rank() <= 2 && x->type().element_count() == width ? scan_.invariant(x) : Tensor())
      return {{{}, bias}};
    if (depth == 0 || x.rank() != 2 || !width.is_static()) return {{x}};
    if (node.is(add_op)) {
      Sum all;
      for (const Tensor input : node.inputs()) {
        const bool is_broadcast = input.rank() == 0 || input->type().dim(-1) != width;
        for (Term term : terms_of(input, depth - 1)) {
          if (is_broadcast && term.source) return {{x}};
          // A number, such as TensorFlow 1 adds to the forget gate.
          if (is_broadcast) term = {{}, broadcast_to(columns_of(term, 1), {width.size()})};
          all.push_back(term);
        }
      }
      return all;
    }
    if (const std::optional<int64_t> first = first_column_of(x)) {
      Sum all = terms_of(node.input(0), depth - 1);
      for (Term& term : all) term.first += *first;
      return std::ranges::all_of(all, has_weights) ? all : Sum{{x}};
    }
    const Tensor weights =
        node.is(matmul_op) && !node.params.as<Matmul>().transpose_a ? scan_.invariant(node.input(1)) : Tensor();
    if (!weights || weights.rank() != 2) return {{x}};
    return products_of(node.input(0), node.params.as<Matmul>().transpose_b ? transpose(weights, {1, 0}) : weights);
  }

  /// TensorFlow 1 has one kernel for the input and the state together.
  static Sum products_of(Tensor x, Tensor weights) {
    const ir::Node* joined = x->produced_by(concatenate_op);
    if (!joined || joined->params.as<OnAxis>().axis != 1 || !x->type().dim(1).is_static()) {
      const std::optional<int64_t> first = first_column_of(weights);
      return {{x, first ? weights->producer().input(0) : weights, first.value_or(0)}};
    }
    Sum all;
    int64_t row = 0;
    for (const Tensor part : joined->inputs()) {
      const int64_t first = std::exchange(row, row + part->type().dim(1).size());
      all.push_back({part, slice(weights, {first}, {row}, {0})});
    }
    return all;
  }

  /// The `lengths` of `(lengths <= time)[:, None]`, or null.
  Tensor lengths_in(Tensor condition) const {
    const ir::Node* column = condition->produced_by(expand_dims_op);
    const ir::Node* test = column && condition.rank() == 2 && column->params.as<OnAxes>().axes == Axes{1}
                               ? column->input(0)->produced_by(less_equal_op)
                               : nullptr;
    return test && scan_.is_time(test->input(1)) ? scan_.invariant(test->input(0)) : Tensor();
  }

  /// What `y` is in a step that counts, and in one that does not. Nulls unless the mask chooses it.
  std::pair<Tensor, Tensor> choice_in(Tensor y) const {
    const ir::Node* choice = y->produced_by(where_op);
    if (!choice || choice->input(0) != mask_) return {};
    return {choice->input(lengths_ ? 2 : 1), choice->input(lengths_ ? 1 : 2)};
  }

  /// The next value of a variable, in a step that counts. Null if any other changes it.
  Tensor unmasked_next(size_t variable) const {
    if (!mask_) return scan_.next(variable);
    const auto [counted, skipped] = choice_in(scan_.next(variable));
    return skipped == scan_.current(variable) ? counted : Tensor();
  }

  std::optional<FoundCell> find_lstm() const {
    for (const auto& [opening, activated] : operands_of(next_, multiply_op)) {
      const Activated output_gate = activation_in(opening);
      const auto [output, memory, first] = activation_in(activated);
      for (size_t variable = 1; variable < scan_.end(); ++variable) {
        if (variable == variable_ || unmasked_next(variable) != memory || !same_shape(memory, activated)) continue;
        for (const auto& [kept, added] : operands_of(memory, add_op)) {
          const Tensor forget = beside(kept, multiply_op, scan_.current(variable));
          if (!forget || activation_in(forget).activation != output_gate.activation) continue;
          for (const auto& [input, proposed] : operands_of(added, multiply_op)) {
            if (activation_in(input).activation != output_gate.activation) continue;
            return FoundCell{
                {RecurrentCell::lstm, false, output_gate.activation, activation_in(proposed).activation, output},
                sums_at({input, opening, forget, proposed}),
                {},
                variable};
          }
        }
      }
    }
    return std::nullopt;
  }

  /// The `update` and `proposed` of `update * hidden + (1 - update) * proposed`, or of that rearranged.
  std::pair<Tensor, Tensor> find_blend() const {
    for (const auto& [a, b] : operands_of(next_, add_op)) {
      const Tensor update = beside(a, multiply_op, hidden_);
      for (const auto& [factor, other] : operands_of(b, multiply_op)) {
        const ir::Node* difference = factor->produced_by(subtract_op);
        if (!difference) continue;
        if (difference->inputs() == Tensors{hidden_, a}) return {other, a};
        if (number_in(difference->input(0)) == 1 && difference->input(1) == update) return {update, other};
      }
    }
    return {};
  }

  std::optional<FoundCell> find_gru() const {
    const auto [update, proposed] = find_blend();
    if (!update) return std::nullopt;
    Recurrent how{RecurrentCell::gru, false, activation_in(update).activation, activation_in(proposed).activation};
    Sum sum = sums_at({proposed})[0];
    if (std::ranges::count(sum, hidden_, &Term::source) > 0) return std::nullopt;
    for (auto term = sum.begin(); term != sum.end(); ++term) {
      if (!term->source) continue;
      for (const auto& [reset, scaled] : operands_of(term->source, multiply_op)) {
        how.reset_after = !term->weights;
        if (activation_in(reset).activation != how.gate || !has_units(scaled)) continue;
        if (!how.reset_after && scaled != hidden_) continue;
        FoundCell cell{how, sums_at({update, reset}), how.reset_after ? terms_of(scaled) : Sum{}};
        term->source = hidden_;
        if (how.reset_after) sum.erase(term);
        cell.sums.push_back(sum);
        return cell;
      }
    }
    return std::nullopt;
  }

  FoundCell find_simple() const {
    return {{.cell = RecurrentCell::simple, .candidate = activation_in(next_).activation}, sums_at({next_})};
  }

  bool has_units(Tensor x) const { return x.rank() == 2 && x->type().dim(1) == units_; }

  std::vector<Sum> sums_at(const Tensors& gates) const {
    std::vector<Sum> sums;
    for (const Tensor gate : gates) {
      const auto [activation, argument, first] = activation_in(gate);
      Sum& sum = sums.emplace_back(has_units(gate) ? terms_of(argument) : Sum{{gate}});
      for (Term& term : sum) term.first += first;
      // A term that is not a product cannot be sliced.
      if (!has_units(argument) && !std::ranges::all_of(sum, has_weights)) sum = {{gate}};
    }
    return sums;
  }

  // The layer.

  static Tensor columns_of(const Term& term, int64_t count) {
    const Tensor all = term.source ? term.weights : reshape(term.weights, {-1});
    return slice(all, {term.first}, {term.first + count}, {-1});
  }

  /// The weights or the bias for all gates, as rows. `zeros` is the shape of the columns that a gate lacks.
  Tensor rows_for(const std::vector<Sum>& sums, Tensor source, const Sizes& zeros) const {
    std::vector<Operand> parts;
    Tensors stored;
    Shape columns;
    for (const Sum& sum : sums) {
      Tensor total;
      for (const Term& term : sum) {
        if (term.source != source) continue;
        total = total ? total + columns_of(term, units_) : columns_of(term, units_);
        stored.push_back(term.weights);
        std::ranges::copy(axis_range(term.first, term.first + units_), std::back_inserter(columns));
      }
      if (!total) stored.emplace_back();
      parts.emplace_back(total ? total : full(graph_of(hidden_), zeros, 0, hidden_.dtype()));
    }
    Tensor all = concatenate(parts, -1);
    // Mostly they are the columns of one tensor.
    if (stored[0] && stored == Tensors(sums.size(), stored[0]) && stored[0].rank() == all.rank()) {
      const bool is_whole =
          std::ranges::equal(columns, axis_range(0, std::ssize(columns))) && same_shape(all, stored[0]);
      all = is_whole ? stored[0] : take(stored[0], Array(columns), -1);
    }
    return source ? transpose(all, {1, 0}) : all;
  }

  /// What `step` is in all steps, or null. A layer below will do if the same steps count for it.
  Tensor sequence_of(Tensor step, const std::vector<CellFinder>& below) const {
    for (const CellFinder& cell : below) {
      if (cell.next_ == step && cell.mask_ == mask_) return cell.layer_.sequence;
    }
    return step ? scan_.sequence(step) : Tensor();
  }

  bool build_layer(FoundCell cell, const std::vector<CellFinder>& below) {
    Tensor step;
    for (const Sum& sum : cell.sums) {
      for (const Term& term : sum) {
        if (!term.weights || (step && term.source && term.source != hidden_ && term.source != step)) return false;
        if (term.source && term.source != hidden_) step = term.source;
      }
    }
    const auto is_recalled = [&](const Term& term) { return term.weights && (!term.source || term.source == hidden_); };
    RecurrentInputs inputs{.x = sequence_of(step, below), .input_weights = {}, .recurrent_weights = {}};
    if (!inputs.x || !std::ranges::all_of(cell.recalled, is_recalled)) return false;
    inputs.hidden = scan_.initial(variable_);
    if (cell.memory != 0) inputs.memory = scan_.initial(cell.memory);
    const Type state{step.dtype(), Dims{inputs.x->type().dim(1), units_}};
    const auto fits = [&](Tensor x) {
      return !x || (compatible(x->type(), state) && (x->type().dim(0) == 1) == (state.dim(0) == 1));
    };
    if (!fits(inputs.hidden) || !fits(inputs.memory)) return false;
    if (lengths_) {
      if (lengths_->type().dim(0) == 1 && state.dim(0) != 1) return false;
      inputs.lengths = maximum(lengths_, 0);
    } else if (mask_) {
      counts_ = scan_.sequence(mask_);
      if (!counts_ || counts_.shape() != Dims{scan_.length(), state.dim(0), 1}) return false;
      inputs.mask = squeeze(counts_, {2});
    }
    // Keras leaves the batch of a stateful layer's input open, and the loop would broadcast a single example.
    if (const Dim batch = inputs.hidden->type().dim(0); batch.is_static() && !state.dim(0).is_static()) {
      const Tensor steps = dim_of(inputs.x, 0);
      inputs.x = broadcast_to(inputs.x, {steps, batch.size(), dim_of(inputs.x, 2)});
      if (inputs.mask) inputs.mask = broadcast_to(inputs.mask, {steps, batch.size()});
      if (inputs.lengths) inputs.lengths = broadcast_to(inputs.lengths, {batch.size()});
    }

    inputs.input_weights = rows_for(cell.sums, step, {dim_of(inputs.x, 2), units_});
    std::vector<Sum> recalls(cell.sums.size());
    for (size_t gate = 0; gate < recalls.size(); ++gate) {
      const auto is_recurrent = [&](const Term& term) {
        return term.source ? term.source == hidden_
                           : std::ranges::count(cell.recalled, term.weights, &Term::weights) > 0;
      };
      if (gate == 2 && cell.how.reset_after) continue;
      std::ranges::copy_if(cell.sums[gate], std::back_inserter(recalls[gate]), is_recurrent);
      std::erase_if(cell.sums[gate], is_recurrent);
    }
    if (cell.how.reset_after) recalls[2] = cell.recalled;
    inputs.input_bias = rows_for(cell.sums, {}, {units_});
    inputs.recurrent_bias = rows_for(recalls, {}, {units_});
    inputs.recurrent_weights = rows_for(recalls, hidden_, {units_, units_});
    layer_ = recurrent(inputs, cell.how);
    return true;
  }

  // What the loop gives.

  /// What stands in for the cell's output `y` at a masked step: the last one that counted, at first `value`, or else
  /// always `value`.
  struct Fallback {
    Tensor value;
    bool repeats;
  };

  std::optional<Fallback> fallback_in(Tensor y) const {
    if (!mask_) return y == next_ ? std::optional(Fallback{}) : std::nullopt;
    const auto [counted, skipped] = choice_in(y);
    if (counted != next_ || !compatible(y->type(), next_->type())) return std::nullopt;
    const auto plain = [](Tensor x) { return filling_of(x) == 0 ? to_tensor(graph_of(x), 0, x.dtype()) : x; };
    for (size_t i = 1; i < scan_.end(); ++i) {
      if (skipped == scan_.current(i) && unmasked_next(i) == next_) return Fallback{plain(scan_.initial(i)), true};
    }
    const Tensor value = scan_.invariant(skipped);
    return value ? std::optional(Fallback{plain(value), false}) : std::nullopt;
  }

  Tensor all_steps(const Fallback& fallback) const {
    if (!counts_) return layer_.sequence;
    const Tensor is_own = fallback.repeats ? running_sum(cast(counts_, DType::int64), 0, false, false) > 0 : counts_;
    return where(is_own, layer_.sequence, fallback.value);
  }

  Tensor last_step(const Fallback& fallback) const {
    if (!mask_) return layer_.hidden;
    if (!fallback.repeats) return where(take(counts_, -1), layer_.hidden, fallback.value);
    const bool starts_alike = filling_of(fallback.value) == 0 && filling_of(scan_.initial(variable_)) == 0;
    return starts_alike ? layer_.hidden : where(sum(counts_, {0}) > 0, layer_.hidden, fallback.value);
  }

  Tensor final_value(size_t variable) const {
    const Tensor initial = scan_.initial(variable);
    if (variable == variable_) return layer_.hidden;
    if (scan_.is_time(scan_.current(variable))) {
      const bool is_known = !scan_.early_end() || scan_.last(variable)->users().empty();
      return is_known ? cast(dim_of(layer_.sequence, 0), scan_.current(variable).dtype()) : Tensor();
    }
    const ir::Node* write = scan_.next(variable)->produced_by(list_set_op);
    if (!write) return counts_ && unmasked_next(variable) == next_ ? last_step({initial, true}) : Tensor();
    const std::optional<Fallback> fallback = fallback_in(write->input(2));
    if (!fallback || write->input(0) != scan_.current(variable) || !initial->produced_by(list_new_op)) return {};
    if (lengths_ && (fallback->repeats || filling_of(fallback->value) != 0 || !scan_.is_time(write->input(1))))
      return {};
    if (initial->type().length == scan_.length() && scan_.is_time(write->input(1)))
      return list_unstack(all_steps(*fallback));
    if (initial->type().length != 1 || number_in(write->input(1)) != 0 || write->params.as<ListWrite>().accumulate)
      return {};
    // Without a step, the list keeps its hole.
    const bool is_zero_then = scan_.length().is_static() || (filling_of(scan_.initial(variable_)) == 0 &&
                                                             (!mask_ || filling_of(fallback->value) == 0));
    const Tensor last = last_step(*fallback);
    return list_unstack(expand_dims(is_zero_then ? last : where(dim_of(layer_.sequence, 0) > 0, last, 0), {0}));
  }

  const Scan& scan_;
  size_t variable_;
  /// The variable of an LSTM's memory, else 0.
  size_t memory_ = 0;
  Tensor hidden_;
  Tensor next_;
  /// What tells in the body whether a step counts. Null if all do.
  Tensor mask_;
  /// With a mask, one of these says the same for all steps.
  Tensor lengths_;
  Tensor counts_;
  int64_t units_ = 0;
  RecurrentOutputs layer_;
};

}  // namespace

Tensors recognize_recurrence(const ir::Node& node, bool with_masks) {
  const std::optional<Scan> scan = Scan::of(node);
  if (!scan) return {};
  std::vector<size_t> states;
  for (size_t i = 1; i < scan->end(); ++i) {
    const Type& type = scan->current(i)->type();
    if (!type.is_list() && is_float(type.dtype) && type.shape && type.rank() == 2) states.push_back(i);
  }
  std::vector<CellFinder> layers;
  const auto add_layer = [&](size_t variable) {
    CellFinder cell(*scan, variable);
    if (!cell.find(layers) || (cell.is_masked() && !with_masks)) return false;
    layers.push_back(cell);
    return true;
  };
  // The states of stacked cells may come in any order.
  while (std::erase_if(states, add_layer) > 0) {
  }

  Tensors outputs(scan->end());
  for (size_t i = 0; i < outputs.size(); ++i) {
    for (size_t layer = 0; layer < layers.size() && !outputs[i]; ++layer) outputs[i] = layers[layer].replacement(i);
    if (!outputs[i]) return {};
  }
  return outputs;
}

}  // namespace regraft
