// Einstein summation, as transposes, sums and matmuls.
#include <algorithm>
#include <cctype>

#include "ops/control_flow.h"
#include "ops/matmul.h"
#include "ops/shape.h"

namespace regraft::ops {
namespace {

/// A label for each axis. A letter stands for itself, and the axes under an ellipsis are ..., -2, -1.
using Labels = std::vector<int64_t>;

struct Term {
  Tensor tensor;
  Labels labels;
};

bool has(const Labels& labels, int64_t label) { return std::ranges::find(labels, label) != labels.end(); }

Labels among(Labels labels, const Labels& others) {
  std::erase_if(labels, [&](int64_t label) { return !has(others, label); });
  return labels;
}

Labels without(Labels labels, const Labels& others) {
  std::erase_if(labels, [&](int64_t label) { return has(others, label); });
  return labels;
}

Labels joined(Labels first, const Labels& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Axes axes_of(const Term& term, const Labels& labels) {
  Axes axes;
  for (const int64_t label : labels) axes.push_back(std::ranges::find(term.labels, label) - term.labels.begin());
  return axes;
}

Tensor arranged(const Term& term, const Labels& order) { return transpose(term.tensor, axes_of(term, order)); }

// Parsing.

constexpr std::string_view kEllipsis = "...";

Labels parse_labels(std::string_view spelling, int64_t ellipsis_rank) {
  Labels labels;
  const size_t ellipsis = spelling.find(kEllipsis);
  for (size_t i = 0; i < spelling.size(); ++i) {
    if (i == ellipsis) {
      labels = joined(labels, axis_range(-ellipsis_rank, 0));
      i += kEllipsis.size() - 1;
    } else if (std::isalpha(static_cast<unsigned char>(spelling[i])) != 0) {
      labels.push_back(spelling[i]);
    } else {
      fail("{} may hold only letters and one ellipsis", quote(spelling));
    }
  }
  return labels;
}

std::vector<Term> parse_terms(std::string_view spelling, const Tensors& operands) {
  const size_t count = std::ranges::count(spelling, ',') + 1;
  if (count != operands.size()) fail("expected {} operands, got {}", count, operands.size());
  std::vector<Term> terms;
  for (const Tensor operand : operands) {
    const std::string_view part = spelling.substr(0, spelling.find(','));
    spelling.remove_prefix(std::min(part.size() + 1, spelling.size()));
    terms.push_back({operand, parse_labels(part, operand.rank() - std::ssize(parse_labels(part, 0)))});
    if (std::ssize(terms.back().labels) != operand.rank()) fail("{} does not fit {}", quote(part), operand->type());
  }
  return terms;
}

/// Without an arrow, the output has the ellipsis and then the letters that occur once, in alphabetical order.
Labels parse_output(std::optional<std::string_view> spelling, const std::vector<Term>& terms) {
  Labels all;
  for (const Term& term : terms) all = joined(all, term.labels);
  std::ranges::sort(all);
  const int64_t ellipsis_rank = all.empty() ? 0 : std::max<int64_t>(-all.front(), 0);
  if (!spelling) {
    Labels output = axis_range(-ellipsis_rank, 0);
    std::ranges::copy_if(all, std::back_inserter(output),
                         [&](int64_t label) { return label > 0 && std::ranges::count(all, label) == 1; });
    return output;
  }
  Labels output = parse_labels(*spelling, ellipsis_rank);
  for (const int64_t label : output) {
    if (!has(all, label)) fail("no operand has the output's label '{}'", static_cast<char>(label));
    if (std::ranges::count(output, label) > 1) fail("the output has the label '{}' twice", static_cast<char>(label));
  }
  return output;
}

// Evaluation.

/// Takes the diagonal wherever two axes have one label.
Term without_repeats(Term term) {
  for (int64_t second = std::ssize(term.labels) - 1; second > 0; --second) {
    const int64_t first = axes_of(term, {term.labels[second]})[0];
    if (first == second) continue;
    const Tensor size = dim_of(term.tensor, first);
    const Tensor square = require(term.tensor, equal(size, dim_of(term.tensor, second)),
                                  text("axes {} and {} of {} differ in size", first, second, term.tensor->type()));
    term.tensor =
        take(merge_axes(moveaxis(square, second, first + 1), first, first + 2), iota(size) * (size + 1), first);
    term.labels.erase(term.labels.begin() + second);
  }
  return term;
}

Term summed_down_to(const Term& term, const Labels& needed) {
  const Labels dropped = without(term.labels, needed);
  if (dropped.empty()) return term;
  const Tensor total = sum(term.tensor, axes_of(term, dropped));
  return {to_tensor(graph_of(total), total, term.tensor.dtype()), among(term.labels, needed)};
}

/// With an axis for each of `labels`, of size 1 where the term lacks it.
Tensor aligned(const Term& term, const Labels& labels) {
  return expand_dims(arranged(term, among(labels, term.labels)), axes_of({{}, labels}, without(labels, term.labels)));
}

/// A stack of matrices, with the summed axes merged into the last axis or the one before it.
Tensor as_matrices(const Term& term, const Labels& batch, const Labels& summed, Tensor summed_sizes, bool summed_last) {
  const Labels free = without(term.labels, joined(batch, summed));
  const Tensor batch_sizes = dims_of(term.tensor, axes_of(term, batch));
  const Tensor free_sizes = dims_of(term.tensor, axes_of(term, free));
  const Tensor x = arranged(term, joined(batch, summed_last ? joined(free, summed) : joined(summed, free)));
  const Tensor rows = summed_last ? free_sizes : summed_sizes;
  const Tensor columns = summed_last ? summed_sizes : free_sizes;
  return reshape(broadcast_to(x, {batch_sizes, rows, columns}), {batch_sizes, prod(rows), prod(columns)});
}

/// The product of two terms, summed over the labels that are not `needed`.
Term contract(Term a, Term b, const Labels& needed) {
  a = summed_down_to(a, joined(needed, b.labels));
  b = summed_down_to(b, joined(needed, a.labels));
  const Labels batch = among(among(a.labels, b.labels), needed);
  const Labels summed = without(a.labels, needed);
  const Labels left = without(a.labels, b.labels);
  const Labels right = without(b.labels, a.labels);
  const Labels labels = joined(batch, joined(left, right));
  if (summed.empty()) return {aligned(a, labels) * aligned(b, labels), labels};

  const Tensor sizes_in_a = dims_of(a.tensor, axes_of(a, summed));
  const Tensor sizes = where(equal(sizes_in_a, 1), dims_of(b.tensor, axes_of(b, summed)), sizes_in_a);
  // Each operand keeps its innermost axis innermost, which often leaves nothing to move.
  const bool a_ends_summed = has(summed, a.labels.back());
  const bool b_ends_summed = has(summed, b.labels.back());
  const Tensor product = matrix_product(as_matrices(a, batch, summed, sizes, a_ends_summed),
                                        as_matrices(b, batch, summed, sizes, b_ends_summed),
                                        {.transpose_a = !a_ends_summed, .transpose_b = b_ends_summed});
  const Sizes shape{dims_between(product, 0, std::ssize(batch)), dims_of(a.tensor, axes_of(a, left)),
                    dims_of(b.tensor, axes_of(b, right))};
  return {reshape(product, shape), labels};
}

Tensor evaluate(std::string_view equation, const Tensors& operands) {
  const size_t arrow = equation.find("->");
  const std::vector<Term> terms = parse_terms(equation.substr(0, arrow), operands);
  const Labels output =
      parse_output(arrow == std::string_view::npos ? std::nullopt : std::optional(equation.substr(arrow + 2)), terms);

  Term result = without_repeats(terms[0]);
  for (size_t next = 1; next < terms.size(); ++next) {
    Labels needed = output;
    for (size_t later = next + 1; later < terms.size(); ++later) needed = joined(needed, terms[later].labels);
    result = contract(result, without_repeats(terms[next]), needed);
  }
  return arranged(summed_down_to(result, output), output);
}

}  // namespace

Tensor einsum(const std::string& equation, const std::vector<Operand>& operands) {
  std::string compact = equation;
  std::erase(compact, ' ');
  const Tensors tensors = unify(operands);
  if (!is_numeric(tensors[0].dtype())) fail(Error::Kind::dtype, "einsum: expected numbers, got {}", tensors[0]->type());
  return when_ranked("einsum", tensors, tensors[0].dtype(), [compact](const Tensors& in) {
    try {
      return evaluate(compact, in);
    } catch (const Error& error) {
      throw error.within("einsum " + quote(compact));
    }
  });
}

}  // namespace regraft::ops
