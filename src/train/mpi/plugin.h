#pragma once

#include <cstddef>

// The one part of regraft that links against MPI. It is a module of its own, which is loaded only under `mpirun`, so
// that nothing else needs MPI to be installed. Any failure of MPI ends all the processes.
namespace regraft::mpi {

class World {
 public:
  virtual int size() const = 0;

  /// Start to replace each value by its sum over all processes. The memory must last until `wait` returns.
  virtual void start_sum(float* values, int count) = 0;
  virtual void start_sum(double* values, int count) = 0;
  virtual void wait() = 0;

  /// From the first process to the others.
  virtual void broadcast(void* bytes, size_t count) = 0;

  /// Has this process exit without waiting for the others, which `mpirun` then ends.
  virtual void abandon() = 0;

 protected:
  ~World() = default;
};

}  // namespace regraft::mpi

/// Starts MPI on the first call, unless the program has.
extern "C" regraft::mpi::World* regraft_mpi_world();
