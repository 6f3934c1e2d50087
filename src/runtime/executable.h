#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "runtime/backend.h"

namespace regraft {

class Frame;
struct Program;
struct Reading;

/// Gives the key from which all random numbers of one run are made.
using KeySource = std::function<int64_t()>;

/// A lowered graph, compiled for a back end. Several threads may run it at once, each in a frame of its own.
class Executable {
 public:
  Executable(std::shared_ptr<ir::Graph> lowered, const Backend& backend);
  ~Executable();

  /// Reads the variables, computes the results, and then stores the assignments; if it throws, none is stored.
  /// The arguments must have the parameters' types. Nothing else refers to the results.
  std::vector<Array> run(const std::vector<Array>& arguments, const KeySource& draw_key);

  /// The graph as it runs, for inspection.
  const ir::Graph& graph() const { return *graph_; }
  size_t arena_bytes() const;

 private:
  std::shared_ptr<const Reading> read_variables();

  std::shared_ptr<ir::Graph> graph_;
  const Backend& backend_;
  std::vector<std::shared_ptr<Cell>> read_cells_;
  /// Their new values are the last results of the program.
  std::vector<std::shared_ptr<Cell>> assigned_cells_;
  std::unique_ptr<Program> program_;

  std::mutex mutex_;
  std::shared_ptr<const Reading> reading_;
  std::vector<std::unique_ptr<Frame>> idle_frames_;
};

}  // namespace regraft
