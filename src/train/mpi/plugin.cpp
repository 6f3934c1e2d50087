#include "train/mpi/plugin.h"

#include <mpi.h>

#include <algorithm>
#include <vector>

namespace regraft::mpi {
namespace {

class MpiWorld final : public World {
 public:
  MpiWorld() {
    int is_started = 0;
    MPI_Initialized(&is_started);
    must_finalize_ = is_started == 0;
    // OpenMP's threads never call MPI.
    if (int provided = 0; must_finalize_) MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  }

  ~MpiWorld() {
    int is_finalized = 0;
    MPI_Finalized(&is_finalized);
    if (must_finalize_ && is_finalized == 0) MPI_Finalize();
  }

  int size() const override {
    int count = 0;
    MPI_Comm_size(MPI_COMM_WORLD, &count);
    return count;
  }

  void start_sum(float* values, int count) override { start_sum(values, count, MPI_FLOAT); }
  void start_sum(double* values, int count) override { start_sum(values, count, MPI_DOUBLE); }

  void wait() override {
    MPI_Waitall(static_cast<int>(pending_.size()), pending_.data(), MPI_STATUSES_IGNORE);
    pending_.clear();
  }

  void broadcast(void* bytes, size_t count) override {
    constexpr size_t kLargestMessage = 1 << 30;
    for (size_t done = 0; done < count; done += kLargestMessage) {
      MPI_Bcast(static_cast<char*>(bytes) + done, static_cast<int>(std::min(kLargestMessage, count - done)), MPI_BYTE,
                0, MPI_COMM_WORLD);
    }
  }

  void abandon() override { must_finalize_ = false; }

 private:
  void start_sum(void* values, int count, MPI_Datatype type) {
    MPI_Iallreduce(MPI_IN_PLACE, values, count, type, MPI_SUM, MPI_COMM_WORLD, &pending_.emplace_back());
  }

  bool must_finalize_;
  std::vector<MPI_Request> pending_;
};

}  // namespace
}  // namespace regraft::mpi

regraft::mpi::World* regraft_mpi_world() {
  static regraft::mpi::MpiWorld world;
  return &world;
}
