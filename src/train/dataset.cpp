#include <cstring>

#include "regraft/message.h"
#include "regraft/train.h"
#include "train/fingerprint.h"

namespace regraft::train {
namespace {

Array rows_of(const Array& array, const std::vector<int64_t>& rows) {
  Shape shape = array.shape();
  shape[0] = std::ssize(rows);
  Array picked = Array::empty(array.dtype(), shape);
  const int64_t count = array.shape()[0];
  for (size_t i = 0; i < rows.size(); ++i) {
    if (rows[i] < 0 || rows[i] >= count) fail("there is no example {} among {}", rows[i], count);
    const size_t row_bytes = array.bytes() / count;
    if (row_bytes == 0) continue;
    std::memcpy(static_cast<char*>(picked.mutable_data()) + i * row_bytes,
                static_cast<const char*>(array.data()) + rows[i] * row_bytes, row_bytes);
  }
  return picked;
}

}  // namespace

Dataset::Dataset(Tensors inputs, int64_t size, Loader load)
    : inputs(std::move(inputs)), size(size), load(std::move(load)) {}

Dataset::Dataset(const Feeds& arrays) {
  for (const auto& [input, array] : arrays) {
    if (array.rank() == 0)
      fail("the data for {} is a scalar; pass what all batches share as a feed", quote(input.name()));
    if (!inputs.empty() && array.shape()[0] != size) {
      fail("the data has {} examples for {}, but {} for {}", size, quote(inputs[0].name()), array.shape()[0],
           quote(input.name()));
    }
    inputs.push_back(input);
    size = array.shape()[0];
  }
  load = [arrays](const std::vector<int64_t>& examples) {
    std::vector<Array> batch;
    for (const auto& entry : arrays) batch.push_back(rows_of(entry.second, examples));
    return batch;
  };
  fingerprint = [arrays] {
    // A sum, since the order of the arrays means nothing.
    uint64_t total = 0;
    for (const auto& entry : arrays) {
      Checksum checksum;
      checksum.add(entry.second);
      total += checksum.value();
    }
    return std::to_string(total);
  };
}

}  // namespace regraft::train
