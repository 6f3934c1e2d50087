#include "train/process_group.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <span>

#include "regraft/message.h"
#include "regraft/train.h"

namespace regraft::train {
namespace {

/// What the launcher put in the environment: Open MPI's own, or one that speaks PMI.
int launcher_setting(const char* what, int fallback) {
  for (const char* prefix : {"OMPI_COMM_WORLD_", "PMI_"}) {
    if (const char* value = std::getenv(text("{}{}", prefix, what).c_str()))
      return std::max(std::atoi(value), fallback);
  }
  return fallback;
}

mpi::World& join_world() {
  Dl_info library;
  dladdr(reinterpret_cast<void*>(&join_world), &library);
  const std::filesystem::path module = std::filesystem::path(library.dli_fname).replace_filename("libregraft_mpi.so");
  if (!exists(module)) {
    unsupported(
        "started by mpirun with {} processes, but this regraft was built without MPI; install Open MPI and "
        "build it again, or run one process",
        world_size());
  }
  // Open MPI's own modules need its symbols to be global.
  void* const handle = dlopen(module.c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* const entry = handle ? dlsym(handle, "regraft_mpi_world") : nullptr;
  if (!entry) unsupported("started by mpirun, but MPI cannot be loaded: {}", dlerror());
  mpi::World& world = *reinterpret_cast<decltype(&regraft_mpi_world)>(entry)();
  if (world.size() != world_size())
    fail("{} processes were started, but MPI sees {}; use the mpirun that regraft was built with", world_size(),
         world.size());
  return world;
}

/// Small arrays travel together, since a message costs far more than its bytes, and large ones travel in pieces.
/// A bucket is on its way while the next is being filled.
template <class T>
void sum_in_buckets(mpi::World& world, std::span<Array* const> arrays, T weight) {
  constexpr size_t kBucket = (16 << 20) / sizeof(T);
  size_t total = 0;
  for (const Array* array : arrays) total += array->size();
  Array flat = Array::empty(dtype_of<T>(), {static_cast<int64_t>(total)});
  T* const values = flat.mutable_values<T>().data();

  size_t filled = 0;
  size_t sent = 0;
  for (Array* array : arrays) {
    const Array wide = array->cast(dtype_of<T>());
    for (const T value : wide.values<T>()) values[filled++] = weight * value;
    while (filled - sent >= kBucket || (filled == total && sent < total)) {
      const size_t count = std::min(kBucket, filled - sent);
      world.start_sum(values + sent, static_cast<int>(count));
      sent += count;
    }
  }
  world.wait();

  size_t taken = 0;
  for (Array* array : arrays) {
    *array = Array::view(values + taken, dtype_of<T>(), array->shape()).clone().cast(array->dtype());
    taken += array->size();
  }
}

}  // namespace

int rank() { return launcher_setting("RANK", 0); }
int world_size() { return launcher_setting("SIZE", 1); }

ProcessGroup::ProcessGroup(bool data_parallel) : exceptions_at_start_(std::uncaught_exceptions()) {
  if (!data_parallel || world_size() == 1) return;
  world_ = &join_world();
  rank_ = train::rank();
  size_ = world_size();
}

ProcessGroup::~ProcessGroup() {
  // The others may be waiting for a sum that will never come.
  if (world_ && std::uncaught_exceptions() > exceptions_at_start_) world_->abandon();
}

void ProcessGroup::weighted_sum(std::vector<Array>& arrays, double weight) const {
  if (!world_) return;
  std::vector<Array*> floats;
  std::vector<Array*> doubles;
  std::vector<Array> reals(arrays.size());
  std::ranges::transform(arrays, reals.begin(), &Array::view_as_real);
  for (Array& array : reals) (array.dtype() == DType::float64 ? doubles : floats).push_back(&array);
  sum_in_buckets<float>(*world_, floats, static_cast<float>(weight));
  sum_in_buckets<double>(*world_, doubles, weight);
  for (size_t i = 0; i < arrays.size(); ++i)
    arrays[i] = is_complex(arrays[i].dtype()) ? reals[i].view_as_complex() : reals[i];
}

bool ProcessGroup::any(bool flag) const {
  std::vector<Array> count = {Array::scalar(flag ? 1.0 : 0.0)};
  weighted_sum(count, 1);
  return count[0].values<double>()[0] > 0;
}

Array ProcessGroup::from_leader(const Array& array) const {
  if (!world_) return array;
  Array copy = array.clone();
  world_->broadcast(copy.mutable_data(), copy.bytes());
  return copy;
}

}  // namespace regraft::train
