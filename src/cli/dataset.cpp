#include "cli/dataset.h"

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "api/named.h"
#include "base/files.h"
#include "cli/files/file.h"
#include "cli/files/npy.h"
#include "cli/files/npz.h"
#include "cli/images.h"
#include "cli/parsing.h"
#include "cli/table.h"
#include "cli/terminal.h"
#include "regraft/diff.h"
#include "regraft/message.h"
#include "train/fingerprint.h"

namespace regraft::cli {
namespace {

namespace fs = std::filesystem;

/// What the files read so far have not provided.
Wanted still_wanted(Wanted wanted, const Examples& examples) {
  std::erase_if(wanted.inputs, [&](const auto& input) {
    return input.second == examples.image_input || is_fed(input.second, examples.arrays);
  });
  if (examples.labels) wanted.labelled.reset();
  return wanted;
}

Tensor only_input(const Wanted& wanted) {
  if (wanted.inputs.size() == 1) return wanted.inputs[0].second;
  throw Misuse(text("say which input a file is for, with --data NAME=FILE; those without data are: {}",
                    quote_names(wanted.inputs)));
}

void add_array(Examples& examples, Tensor input, const Array& array) {
  examples.arrays.emplace_back(input, shaped_like(array, input.shape()));
}

void add_archive(const Graph& graph, NamedArrays arrays, const Wanted& wanted, const DataArguments& arguments,
                 Examples& examples) {
  const std::string keys = quote_names(arrays);
  const auto take = [&](const auto& matches) {
    const auto found = std::ranges::find_if(arrays, matches, &NamedArrays::value_type::first);
    if (found == arrays.end()) return Array();
    Array array = found->second;
    arrays.erase(found);
    return array;
  };
  for (const auto& input : wanted.inputs) {
    const Array array = take([&](const std::string& key) { return graph.contains(key) && graph[key] == input.second; });
    if (array) add_array(examples, input.second, array);
  }
  if (wanted.labelled) {
    examples.labels = take([&](const std::string& key) { return key == arguments.labels.value_or(*wanted.labelled); });
    if (!examples.labels && !arguments.labels)
      examples.labels = take([&](const std::string& key) { return names_labels(key, wanted); });
  }

  // One array is left for one need, so its name does not matter.
  const Wanted rest = still_wanted(wanted, examples);
  if (arrays.size() == 1 && rest.inputs.size() == 1 && !rest.labelled)
    return add_array(examples, rest.inputs[0].second, arrays[0].second);
  if (arrays.size() == 1 && rest.inputs.empty() && rest.labelled && !arguments.labels) {
    examples.labels = arrays[0].second;
  } else if (!arrays.empty() && (rest.labelled || !rest.inputs.empty())) {
    fail(Error::Kind::not_found, "cannot tell what its arrays ({}) are for; name them after the inputs ({}){}", keys,
         quote_names(wanted.inputs), wanted.labelled ? ", and choose the labels with --labels" : "");
  } else {
    for (const auto& entry : arrays) print_note(text("the array {} is not used", quote(entry.first)));
  }
}

std::vector<fs::path> visible_entries(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    // macOS leaves that folder in its archives, and it would be numbered as a class.
    const std::string name = entry->path().filename();
    if (!name.starts_with('.') && name != "__MACOSX") entries.push_back(entry->path());
  }
  if (error) fail(Error::Kind::file, "cannot list {}: {}", folder.string(), error.message());
  std::ranges::sort(entries);
  return entries;
}

void add_images(const std::string& root, Tensor input, Examples& examples) {
  Shape labels;
  int64_t skipped = 0;
  for (const fs::path& folder : visible_entries(root)) {
    if (!is_folder(folder)) continue;
    for (const fs::path& file : visible_entries(folder)) {
      const std::string extension = files::extension_of(file.string());
      if (extension != ".png" && extension != ".jpg" && extension != ".jpeg") {
        ++skipped;
        continue;
      }
      examples.images.push_back(file);
      labels.push_back(std::ssize(examples.classes));
    }
    examples.classes.push_back(folder.filename());
  }
  if (labels.empty())
    fail("{}: expected a folder for each class, with PNG or JPEG images in it, but found no image", root);
  if (skipped > 0) print_note(text("skipped {} entries of {} that are not PNG or JPEG images", skipped, root));
  examples.image_input = input;
  examples.labels = Array(labels);
}

/// A file that holds one array.
Array decode_array(std::string_view bytes, const TableArguments& arguments) {
  if (files::is_npy(bytes)) return files::decode_npy(bytes);
  if (!files::is_npz(bytes)) {
    Table table(bytes, arguments, {});
    return table.numbers(arguments.columns ? table.take_listed(*arguments.columns) : table.remaining());
  }
  const NamedArrays arrays = files::decode_npz(bytes);
  if (arrays.size() != 1) fail("expected one array, but it holds {}", arrays.size());
  return arrays[0].second;
}

void add_source(const Graph& graph, Tensor input, const std::string& path, const Wanted& wanted,
                const DataArguments& arguments, Examples& examples) {
  if (is_folder(path)) {
    if (!wanted.labelled) fail("{} is a folder, which gives labels, and none are wanted from it", path);
    if (arguments.labels) throw Misuse(text("--labels does not apply to {}, whose subfolders are the labels", path));
    return add_images(path, input ? input : only_input(wanted), examples);
  }
  files::decode_file(path, [&](std::string_view bytes) {
    if (input || files::is_npy(bytes)) {
      add_array(examples, input ? input : only_input(wanted), decode_array(bytes, arguments.tables));
    } else if (files::is_npz(bytes)) {
      const auto may_skip = [&](const std::string& key) {
        if (graph.contains(key) || key == arguments.labels || names_labels(key, wanted)) return false;
        print_note(text("the array {} is not of numbers, and is not used", quote(key)));
        return true;
      };
      add_archive(graph, files::decode_npz(bytes, may_skip), wanted, arguments, examples);
    } else {
      add_table(bytes, wanted, arguments, examples);
    }
  });
}

Array load_images(const Examples& examples, const std::vector<int64_t>& indices, const ImageArguments& arguments) {
  Array batch;
  for (size_t i = 0; i < indices.size(); ++i) {
    files::decode_file(examples.images[indices[i]], [&](std::string_view bytes) {
      const Array image = image_for(examples.image_input, std::nullopt, bytes, arguments);
      Shape shape = image.shape();
      if (shape[0] != 1) fail("{} has no axis for the batch", examples.image_input);
      shape[0] = std::ssize(indices);
      if (!batch) batch = Array::empty(image.dtype(), shape);
      if (shape != batch.shape())
        fail("its size differs from that of {}; choose one with --shape", examples.images[indices[0]]);
      std::memcpy(static_cast<char*>(batch.mutable_data()) + i * image.bytes(), image.data(), image.bytes());
    });
  }
  return batch;
}

/// To read every file of a large set would take as long as an epoch, so most are known by their size.
std::string fingerprint_of(const std::vector<std::string>& images, const ImageArguments& arguments) {
  constexpr size_t kFilesRead = 1000;
  train::Checksum checksum;
  checksum.add(text("{} {}", arguments.scale.value_or(0), arguments.bgr));
  checksum.add(Array(arguments.mean));
  checksum.add(Array(arguments.deviation));
  for (size_t i = 0; i < images.size(); ++i) {
    std::error_code ignored;
    checksum.add(i % (images.size() / kFilesRead + 1) == 0 ? files::read_file(images[i])
                                                           : std::to_string(fs::file_size(images[i], ignored)));
  }
  return std::to_string(checksum.value());
}

}  // namespace

bool names_labels(const std::string& name, const Wanted& wanted) {
  return name == wanted.labelled || is_usual_for_labels(name);
}

bool names_a_file(const std::optional<std::string>& labels) {
  return labels && path_exists(*labels) && !is_folder(*labels);
}

Array shaped_like(const Array& rows, const PartialShape& like) {
  if (!like || like->empty() || rows.rank() == 0 || rows.rank() > 2) return rows;
  Shape shape = {rows.shape()[0]};
  for (size_t i = 1; i < like->size(); ++i) shape.push_back((*like)[i].is_static() ? (*like)[i].size() : 0);
  return element_count(shape) == rows.size() ? rows.reshaped(shape) : rows;
}

Examples load_examples(const Graph& graph, const Wanted& wanted, const std::vector<std::string>& sources,
                       const DataArguments& arguments) {
  Examples examples;
  if (wanted.labelled && names_a_file(arguments.labels)) {
    examples.labels = files::decode_file(*arguments.labels, [&](std::string_view bytes) {
      return decode_array(bytes, {arguments.tables.header, {}});
    });
  }
  for (const std::string& source : sources) {
    const size_t equals = path_exists(source) ? std::string::npos : source.find('=');
    const Tensor input = equals == std::string::npos ? Tensor() : graph[source.substr(0, equals)];
    add_source(graph, input, source.substr(input ? equals + 1 : 0), still_wanted(wanted, examples), arguments,
               examples);
  }
  if (arguments.drop && !examples.columns) throw Misuse("--drop names columns, but --data gives no table to share out");
  const Wanted rest = still_wanted(wanted, examples);
  if (!rest.inputs.empty())
    fail("there is no data for {}; add --data NAME=FILE, or -i NAME=FILE for one value", quote_names(rest.inputs));
  if (rest.labelled) fail("there are no labels; --labels takes a file, or the name of an array or a column");
  return examples;
}

train::Dataset to_dataset(const Examples& examples, const ImageArguments& arguments) {
  train::Dataset data(examples.arrays);
  if (examples.images.empty()) return data;
  data.inputs.push_back(examples.image_input);
  data.load = [examples, arguments, load_arrays = data.load](const std::vector<int64_t>& indices) {
    std::vector<Array> batch = load_arrays(indices);
    batch.push_back(load_images(examples, indices, arguments));
    return batch;
  };
  data.fingerprint = [images = examples.images, arguments, of_arrays = data.fingerprint] {
    return of_arrays() + " " + fingerprint_of(images, arguments);
  };
  return data;
}

}  // namespace regraft::cli
