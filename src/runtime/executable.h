#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "regraft/graph.h"
#include "runtime/backend.h"

namespace regraft {

class Frame;
struct CompileOptions;
struct Program;
struct Reading;

/// Gives the key from which all random numbers of one run are made.
using KeySource = std::function<int64_t()>;

struct Timing {
  double seconds = 0;
  double flops = 0;
  int64_t calls = 0;
};

using Timings = std::unordered_map<const ir::Node*, Timing>;

/// A lowered graph, compiled for a back end. Several threads may run it at once, each in a frame of its own.
class Executable {
 public:
  /// Under a budget, values that have a label are never computed twice.
  Executable(std::shared_ptr<ir::Graph> lowered, const Backend& backend, std::optional<int64_t> budget = {});
  ~Executable();

  /// Reads the variables, computes the results, and then stores the assignments; if it throws, none is stored.
  /// The arguments must have the parameters' types. Nothing else refers to the results.
  std::vector<Array> run(const std::vector<Array>& arguments, const KeySource& draw_key, Timings* timings = nullptr);

  /// The graph as it runs, for inspection.
  const ir::Graph& graph() const { return *graph_; }
  const MemoryPlan& plan() const { return plan_; }

 private:
  void compile(const CompileOptions& options);
  void fit_into(int64_t budget);
  std::shared_ptr<const Reading> read_variables();

  std::shared_ptr<ir::Graph> graph_;
  const Backend& backend_;
  std::vector<std::shared_ptr<Cell>> read_cells_;
  /// Their new values are the last results of the program.
  std::vector<std::shared_ptr<Cell>> assigned_cells_;
  std::unique_ptr<Program> program_;
  std::optional<int64_t> budget_;
  MemoryPlan plan_;
  int64_t lasting_bytes_ = 0;
  int64_t tape_room_ = 0;

  std::mutex mutex_;
  std::shared_ptr<const Reading> reading_;
  std::vector<std::unique_ptr<Frame>> idle_frames_;
};

}  // namespace regraft
