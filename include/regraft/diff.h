#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "regraft/graph.h"

#pragma GCC visibility push(default)

// Finding where two models part ways.
namespace regraft {

using NamedArrays = std::vector<std::pair<std::string, Array>>;

struct DiffOptions {
  /// For tensors of A. An input that is left out gets generated values, the same each time.
  Feeds feeds = {};
  /// Two values differ if `max|a - b| > atol + rtol * max|a|`. By default both follow from the coarser dtype.
  std::optional<double> rtol = {};
  std::optional<double> atol = {};
  /// Leaves inner tensors and weights out, so that both models run just as they otherwise would.
  bool outputs_only = false;
  /// Generated inputs are also tried at other sizes, where both models leave those open. With this, so are `feeds`.
  bool resizes_feeds = false;
  /// Where the models run, as in RunOptions.
  std::string device = "cpu";
};

/// A tensor of A, beside its counterpart in B.
struct Comparison {
  Tensor tensor;
  std::string name;
  std::string other_name;
  Array value;
  /// In the axis order of `value`.
  Array other_value;
  /// `max|a - b|`. It is infinite if the shapes differ, or if only one side has a NaN somewhere.
  double error = 0;
  /// The element where the error is largest.
  Shape position = {};
  /// `atol + rtol * max|a|`.
  double tolerance = 0;
  /// A gives another value on every run, so only the shapes count.
  bool is_random = false;
  /// Even its sizes are random, so only the ranks count.
  bool has_random_shape = false;

  bool differs() const;
};

struct Diff {
  /// In the order in which A computes them, outputs included.
  std::vector<Comparison> tensors;
  std::vector<Comparison> outputs;
  /// Weights and constants of the same name and shape. They explain a difference, but are not one in themselves.
  std::vector<Comparison> weights;
  /// The outputs of A that B lacks, or the recorded names that A lacks.
  std::vector<std::string> unmatched;
  /// What A was run on.
  Feeds feeds;
  /// 2 if the models agree at first, and part ways on their second call, through their state.
  int call = 1;
  /// A, which keeps the tensors valid.
  std::optional<Graph> graph = {};

  /// The earliest of `tensors` that differs, or null if all agree.
  const Comparison* first() const;
};

/// Runs both graphs on the same inputs, and compares the tensors that have the same name in both, apart from those
/// inside loops and branches. Neither graph's variables change. It is an error if there is nothing to compare.
Diff diff(const Graph& a, const Graph& b, const DiffOptions& options = {});

/// The same against tensors that another runtime recorded. Each input must be among them, or be fed.
Diff diff(const Graph& a, const NamedArrays& recorded, const DiffOptions& options = {});

/// `given`, with random arrays for the other inputs that `outputs` need. A file does not say which sizes and values
/// make sense, so a few kinds are tried until the graph runs on one, if possible without a NaN.
Feeds generate_feeds(const Graph& graph, const Tensors& outputs, const Feeds& given = {});

/// One line, with the tensor, its op and the size of the error.
std::string to_string(const Comparison& comparison);
/// A report of a few lines.
std::string to_string(const Diff& diff);

}  // namespace regraft

#pragma GCC visibility pop
