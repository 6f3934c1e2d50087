// Counting what a step trains.
#include <algorithm>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "api/training.h"
#include "ir/order.h"
#include "ops/elementwise.h"
#include "ops/shape.h"
#include "ops/slicing.h"
#include "ops/state.h"
#include "train/stepper.h"

namespace regraft::train {
namespace {

using namespace ops;
using Cells = std::unordered_set<const Cell*>;

/// In a user's graph an assignment reads its variable, and once lowered it holds the cell.
Cells assigned_by(const ir::Nodes& nodes) {
  Cells cells;
  for (const ir::Node* node : nodes) {
    if (node->is(assign_op)) cells.insert((node->cell ? node->cell : node->input(0)->producer().cell).get());
  }
  return cells;
}

/// The variables that the ops of several of the model's nodes compute with. Slices, as of a layer's gates, count as
/// one.
Cells tied_in(const ir::Nodes& lowered) {
  const OpDef* const views[] = {&identity_op, &cast_op, &transpose_op, &reshape_op, &squeeze_op, &expand_dims_op};
  std::unordered_map<Tensor, const Cell*> shown;
  std::unordered_map<const Cell*, std::set<const std::string*>> readers;
  for (const ir::Node* node : lowered) {
    if (node->is(variable_op)) shown[node->output()] = node->cell.get();
    for (const Tensor input : node->inputs()) {
      if (!shown.contains(input) || node->is(shape_of_op)) continue;
      const Cell* cell = shown.at(input);
      if (std::ranges::count(views, node->def) > 0) {
        shown[node->output()] = cell;
      } else {
        readers[cell].insert(node->is(slice_op) ? nullptr : node->origin.get());
      }
    }
  }
  Cells tied;
  for (const auto& [cell, layers] : readers) {
    if (layers.size() > 1) tied.insert(cell);
  }
  return tied;
}

}  // namespace

ParameterCounts count_parameters(Node step, Tensor loss, bool training) {
  const ir::Graph& graph = graph_of(loss);
  const std::shared_ptr<ir::Graph> pass = try_lower(graph, {loss}, {}, training);
  const Cells moving = pass ? assigned_by(ir::live_nodes(*pass)) : Cells();
  const Cells tied = pass ? tied_in(ir::ancestors({&pass->results()[0]->producer()})) : Cells();
  const ir::Node* own = optimizers_step(*step.operator->());
  const std::shared_ptr<ir::Graph> update = own ? nullptr : try_lower(graph, {}, {step.operator->()}, training);
  const Cells updated = assigned_by(own ? own->control_inputs() : update ? ir::live_nodes(*update) : ir::Nodes());

  ParameterCounts counts;
  if (pass) counts.tied = 0;
  for (const ir::Node* node : ir::ancestors({&loss->producer()})) {
    const Cell* cell = node->cell.get();
    if (!cell || node->role == ir::Role::constant || moving.contains(cell) || !is_inexact(cell->read().dtype()))
      continue;
    const bool is_trained = own || update ? updated.contains(cell) : node->role == ir::Role::weight;
    (is_trained ? counts.trained : counts.frozen) += cell->read().size();
    if (tied.contains(cell)) *counts.tied += cell->read().size();
  }
  return counts;
}

}  // namespace regraft::train
