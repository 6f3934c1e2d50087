#include "io/examples.h"

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <future>
#include <map>

#include "base/interrupt.h"
#include "io/checksum.h"
#include "io/file.h"
#include "io/image.h"
#include "io/image_feeder.h"
#include "io/records.h"
#include "regraft/message.h"

namespace regraft::data {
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

/// Other threads decode a few pictures ahead, while this one resizes them. Each is drawn from `key` and its number.
Array load_images(const Examples& examples, const std::vector<int64_t>& indices, const Preprocessing& steps,
                  std::optional<uint64_t> key) {
  const ImageFeeder feeder(examples.image_input, steps);
  const auto decode = [&, channels = feeder.channels()](int64_t index) {
    return decode_file(examples.images[index], [&](std::string_view bytes) { return decode_image(bytes, channels); });
  };
  const size_t threads = get_threads();
  std::vector<std::future<Array>> decoded;
  Array batch;
  for (size_t i = 0; i < indices.size(); ++i) {
    while (decoded.size() < std::min(i + threads, indices.size()))
      decoded.push_back(
          std::async(threads > 1 ? std::launch::async : std::launch::deferred, decode, indices[decoded.size()]));
    const Array picture = decoded[i].get();
    about_file(examples.images[indices[i]], [&] {
      constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
      const std::optional<uint64_t> seed = key ? std::optional(*key + indices[i] * kGoldenRatio) : std::nullopt;
      const Array image = feeder.feed(feeder.frame(picture, seed));
      Shape shape = image.shape();
      if (shape[0] != 1) fail("{} has no axis for the batch", examples.image_input);
      shape[0] = std::ssize(indices);
      if (!batch) batch = Array::empty(image.dtype(), shape);
      if (shape != batch.shape())
        fail("its size differs from that of {}; choose one with size (--shape)", examples.images[indices[0]]);
      std::memcpy(static_cast<char*>(batch.mutable_data()) + i * image.bytes(), image.data(), image.bytes());
    });
  }
  return batch;
}

/// To read every file of a large set would take as long as an epoch, so most are known by their size.
std::string fingerprint_of(const std::vector<std::string>& images, const Preprocessing& options) {
  constexpr size_t kFilesRead = 1000;
  Checksum checksum;
  checksum.add(text("{} {}", options.scale.value_or(0), options.bgr));
  checksum.add(Array(options.mean));
  checksum.add(Array(options.std));
  if (!options.size.empty()) checksum.add(Array(options.size));
  if (options.crop != Crop::none || options.flip || options.interpolation) {
    checksum.add(text("{} {} {} {} {}", static_cast<int>(options.crop), options.crop_fraction.value_or(1), options.flip,
                      static_cast<int>(options.interpolation.value_or(ops::Interpolation::linear)),
                      options.default_size));
  }
  for (size_t i = 0; i < images.size(); ++i) {
    std::error_code ignored;
    checksum.add(i % (images.size() / kFilesRead + 1) == 0
                     ? read_file(images[i])
                     : std::to_string(std::filesystem::file_size(images[i], ignored)));
  }
  return std::to_string(checksum.value());
}

Shape shape_like(const Shape& rows, const PartialShape& like) {
  if (!like || like->empty() || rows.empty() || rows.size() > 2) return rows;
  Shape shape = {rows[0]};
  for (size_t i = 1; i < like->size(); ++i) shape.push_back((*like)[i].is_static() ? (*like)[i].size() : 0);
  return element_count(shape) == element_count(rows) ? shape : rows;
}

void add_input(train::Dataset& data, Tensor input, int64_t size) {
  if (!data.inputs.empty() && size != data.size) {
    fail("the data has {} examples for {}, but {} for {}", data.size, quote(data.inputs[0].name()), size,
         quote(input.name()));
  }
  data.inputs.push_back(input);
  data.size = size;
}

/// The batches and the fingerprint are those that the array would give from memory.
void add_stream(train::Dataset& data, Tensor input, const std::shared_ptr<const NpyFile>& file) {
  add_input(data, input, file->shape()[0]);
  data.load = [file, like = input.shape(), load_others = data.load](const std::vector<int64_t>& indices) {
    std::vector<Array> batch = load_others(indices);
    batch.push_back(shaped_like(file->rows(indices), like));
    return batch;
  };
  data.fingerprint = [file, shape = shape_like(file->shape(), input.shape()), of_others = data.fingerprint] {
    Checksum checksum;
    checksum.add(text("{}{}", file->dtype(), shape));
    for (int64_t row = 0; row < shape[0]; row += file->rows_per_block()) {
      check_interrupt();
      checksum.add_bytes(bytes_of(file->block(row)));
    }
    return std::to_string(std::stoull(of_others()) + checksum.value());
  };
}

}  // namespace

Array shaped_like(const Array& rows, const PartialShape& like) { return rows.reshaped(shape_like(rows.shape(), like)); }

bool are_numbers(const std::vector<std::string>& classes) {
  return std::ranges::all_of(classes, [](const std::string& name) { return parse_integer(name).has_value(); });
}

Array numbered_labels(const Examples& examples, const std::vector<std::string>& order) {
  if (examples.classes.empty() && !order.empty())
    fail("these labels are numbers, but those for training are words: {}", quote_all(order));
  if (examples.classes.empty()) return examples.labels;
  std::map<std::string, int64_t> positions;
  for (const std::string& name : order) {
    if (!positions.emplace(name, positions.size()).second) fail("the class {} is given twice", quote(name));
  }
  Shape numbers = examples.labels.to_integers();
  for (int64_t& number : numbers) {
    const std::string& name = examples.classes[number];
    if (order.empty() ? !parse_integer(name) : !positions.contains(name))
      fail("the class {} of the data is none of those for training", quote(name));
    number = order.empty() ? parse_integer(name).value_or(0) : positions.at(name);
  }
  return {numbers, examples.labels.shape()};
}

train::Dataset to_dataset(const Examples& examples, const Preprocessing& options) {
  train::Dataset data(examples.arrays);
  for (const auto& [input, file] : examples.streams) add_stream(data, input, file);
  if (examples.images.empty()) return data;
  add_input(data, examples.image_input, std::ssize(examples.images));
  const auto load = [examples, options, load_arrays = data.load](const std::vector<int64_t>& indices,
                                                                 std::optional<uint64_t> key) {
    std::vector<Array> batch = load_arrays(indices);
    batch.push_back(load_images(examples, indices, options, key));
    return batch;
  };
  data.load = [load](const std::vector<int64_t>& indices) { return load(indices, std::nullopt); };
  if (options.crop == Crop::random || options.flip) data.load_augmented = load;
  data.fingerprint = [images = examples.images, options, of_arrays = data.fingerprint] {
    return of_arrays() + " " + fingerprint_of(images, options);
  };
  return data;
}

}  // namespace regraft::data

namespace regraft::train {

Dataset::Dataset(Tensors inputs, int64_t size, Loader load)
    : inputs(std::move(inputs)), size(size), load(std::move(load)) {}

Dataset::Dataset(const Feeds& arrays) {
  for (const auto& [input, array] : arrays) {
    if (array.rank() == 0)
      fail("the data for {} is a scalar; pass what all batches share as a feed", quote(input.name()));
    data::add_input(*this, input, array.shape()[0]);
  }
  load = [arrays](const std::vector<int64_t>& examples) {
    std::vector<Array> batch;
    for (const auto& entry : arrays) batch.push_back(data::rows_of(entry.second, examples));
    return batch;
  };
  fingerprint = [arrays] {
    // A sum, since the order of the arrays means nothing.
    uint64_t total = 0;
    for (const auto& entry : arrays) {
      data::Checksum checksum;
      checksum.add(entry.second);
      total += checksum.value();
    }
    return std::to_string(total);
  };
}

}  // namespace regraft::train
