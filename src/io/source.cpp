// Reading the files of a dataset, and sharing what they hold among a graph's inputs.
#include <algorithm>
#include <filesystem>
#include <unordered_set>
#include <variant>

#include "io/examples.h"
#include "io/file.h"
#include "io/numpy.h"
#include "io/records.h"
#include "io/safetensors.h"
#include "regraft/inspect.h"
#include "regraft/named.h"
#include "regraft/text.h"

namespace regraft::data {

struct Archive {
  NamedArrays arrays;
  /// Of those that are not of numbers, which matters only if they are wanted.
  std::vector<std::pair<std::string, Error>> faults;
};

struct ImageFolder {
  std::vector<std::string> images;
  Shape labels;
  std::vector<std::string> classes;
};

using Stream = std::shared_ptr<const NpyFile>;

struct Source::Impl {
  using Content = std::variant<Array, Stream, Archive, Table, ImageFolder>;

  LoadOptions options;
  std::vector<std::pair<InputFile, Content>> files = {};
  /// From a file of their own.
  Array labels = {};
  Preprocessing preprocessing = {};
};

namespace {

namespace fs = std::filesystem;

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

bool is_picture(const fs::path& file) {
  const std::string extension = extension_of(file.string());
  return extension == ".png" || extension == ".jpg" || extension == ".jpeg";
}

/// If no subfolder has any, those in the folder itself, which have no labels.
ImageFolder list_images(const std::string& root) {
  ImageFolder found;
  int64_t skipped = 0;
  for (const fs::path& folder : visible_entries(root)) {
    if (!is_folder(folder)) continue;
    for (const fs::path& file : visible_entries(folder)) {
      if (!is_picture(file)) {
        ++skipped;
        continue;
      }
      found.images.push_back(file);
      found.labels.push_back(std::ssize(found.classes));
    }
    found.classes.push_back(folder.filename());
  }
  if (found.labels.empty()) {
    found.classes.clear();
    std::ranges::copy_if(visible_entries(root), std::back_inserter(found.images), is_picture);
  }
  if (found.images.empty())
    fail("{}: expected a folder for each class, with PNG or JPEG images in it, but found no image", root);
  if (skipped > 0) print_note(text("skipped {} entries of {} that are not PNG or JPEG images", skipped, root));
  return found;
}

/// A file that holds one array.
Array decode_array(std::string_view bytes, const TableOptions& options) {
  if (is_npy(bytes)) return decode_npy(bytes);
  if (!is_npz(bytes)) {
    Table table(bytes, options, {});
    return table.numbers(options.columns ? table.take_listed(*options.columns) : table.remaining());
  }
  const NamedArrays arrays = decode_npz(bytes);
  if (arrays.size() != 1) fail("expected one array, but it holds {}", arrays.size());
  return arrays[0].second;
}

Source::Impl::Content read_content(const InputFile& file, const LoadOptions& options) {
  if (is_folder(file.path)) {
    if (options.labels)
      throw UsageError(text("--labels does not apply to {}, whose subfolders are the labels", file.path));
    return list_images(file.path);
  }
  if (Stream stream = NpyFile::open_if_large(file.path)) return stream;
  return decode_file(file.path, [&](std::string_view bytes) -> Source::Impl::Content {
    if (!file.input.empty() || is_npy(bytes)) return decode_array(bytes, options.tables);
    if (is_safetensors(bytes)) return Archive{read_arrays(file.path)};
    if (is_npz(bytes)) {
      Archive archive;
      archive.arrays = decode_npz(bytes, &archive.faults);
      return archive;
    }
    std::vector<std::string> sought = options.names;
    for (const auto& names : {options.target, options.labels, options.drop}) sought.push_back(names.value_or(""));
    return Table(bytes, options.tables, sought);
  });
}

/// What the files read so far have not provided.
Wanted still_wanted(Wanted wanted, const Examples& examples) {
  std::erase_if(wanted.inputs, [&](const auto& input) {
    return input.second == examples.image_input || is_fed(input.second, examples.arrays) ||
           std::ranges::count(examples.streams, input.second, &std::pair<Tensor, Stream>::first) > 0;
  });
  if (examples.labels) wanted.labelled.reset();
  return wanted;
}

Tensor only_input(const Wanted& wanted) {
  if (wanted.inputs.size() == 1) return wanted.inputs[0].second;
  if (wanted.inputs.empty())
    throw UsageError("a file has no input left to feed; if it holds the labels, give it as --labels");
  throw UsageError(text("say which input a file is for, with --data NAME=FILE; those without data are: {}",
                        quote_names(wanted.inputs)));
}

void add_array(Examples& examples, Tensor input, const Array& array) {
  examples.arrays.emplace_back(input, shaped_like(array, input.shape()));
}

void add_archive(Archive archive, const Wanted& wanted, const LoadOptions& options, Examples& examples) {
  const auto is_key_of = [](Tensor input, const std::string& key) {
    return input.graph().contains(key) && input.graph()[key] == input;
  };
  for (const auto& [name, fault] : archive.faults) {
    const auto is_its = [&, key = name](const auto& input) { return is_key_of(input.second, key); };
    if (name == options.labels || name == wanted.labelled || is_usual_for_labels(name) ||
        std::ranges::any_of(wanted.inputs, is_its))
      throw Error(fault);
    print_note(text("the array {} is not of numbers, and is not used", quote(name)));
  }
  NamedArrays& arrays = archive.arrays;
  const std::string keys = quote_names(arrays);
  const auto take = [&](const auto& matches) {
    const auto found = std::ranges::find_if(arrays, matches, &NamedArrays::value_type::first);
    if (found == arrays.end()) return Array();
    Array array = found->second;
    arrays.erase(found);
    return array;
  };
  for (const auto& input : wanted.inputs) {
    const Array array = take([&](const std::string& key) { return is_key_of(input.second, key); });
    if (array) add_array(examples, input.second, array);
  }
  if (wanted.labelled) {
    examples.labels = take([&](const std::string& key) { return key == options.labels.value_or(*wanted.labelled); });
    if (!examples.labels && !options.labels)
      examples.labels = take([&](const std::string& key) { return is_usual_for_labels(key); });
  }

  // One array is left for one need, so its name does not matter.
  const Wanted rest = still_wanted(wanted, examples);
  if (arrays.size() == 1 && rest.inputs.size() == 1 && !rest.labelled)
    return add_array(examples, rest.inputs[0].second, arrays[0].second);
  if (arrays.size() == 1 && rest.inputs.empty() && rest.labelled && !options.labels) {
    examples.labels = arrays[0].second;
  } else if (!arrays.empty() && (rest.labelled || !rest.inputs.empty())) {
    fail(Error::Kind::not_found, "cannot tell what its arrays ({}) are for; name them after the inputs ({}){}", keys,
         quote_names(wanted.inputs), wanted.labelled ? ", and choose the labels with --labels" : "");
  } else {
    for (const auto& entry : arrays) print_note(text("the array {} is not used", quote(entry.first)));
  }
}

void add_content(const InputFile& file, const Source::Impl::Content& content, const Graph& graph, const Wanted& wanted,
                 const LoadOptions& options, Examples& examples) {
  const auto input = [&] { return file.input.empty() ? only_input(wanted) : graph[file.input]; };
  if (const auto* array = std::get_if<Array>(&content)) return add_array(examples, input(), *array);
  if (const auto* stream = std::get_if<Stream>(&content)) return examples.streams.push_back({input(), *stream});
  if (const auto* folder = std::get_if<ImageFolder>(&content)) {
    examples.image_input = input();
    examples.images = folder->images;
    if (!wanted.labelled) return;
    if (folder->labels.empty()) fail("{}: expected a folder for each class, with PNG or JPEG images in it", file.path);
    examples.labels = Array(folder->labels);
    examples.classes = folder->classes;
    return;
  }
  about_file(file.path, [&] {
    if (const auto* table = std::get_if<Table>(&content)) return add_table(*table, wanted, options, examples);
    add_archive(std::get<Archive>(content), wanted, options, examples);
  });
}

Examples share_out(const Source& source, const Wanted& wanted) {
  if (wanted.inputs.empty()) fail("no input is left for the data");
  Examples examples;
  examples.labels = source->labels;
  for (const auto& [file, content] : source->files) {
    add_content(file, content, wanted.inputs[0].second.graph(), still_wanted(wanted, examples), source->options,
                examples);
  }
  const Wanted rest = still_wanted(wanted, examples);
  if (!rest.inputs.empty())
    fail("there is no data for {}; add --data NAME=FILE, or -i NAME=FILE for one value", quote_names(rest.inputs));
  if (rest.labelled) fail("there are no labels; --labels takes a file, or the name of an array or a column");
  return examples;
}

/// The input that only the loss reads, and no layer with weights; or else the one that is named as labels are.
Tensor find_target(Tensor loss, NamedTensors inputs) {
  const Graph graph = loss.graph();
  const auto reached_from = [&](const NamedTensors& tensors) {
    const Tensors seeds = values_of(tensors);
    std::unordered_set<Tensor> reached(seeds.begin(), seeds.end());
    for (const Node node : forward_walk({seeds.begin(), seeds.end()}, {.bodies = false})) {
      for (const Tensor output : node.outputs()) reached.insert(output);
    }
    return reached;
  };
  const std::unordered_set<Tensor> from_inputs = reached_from(inputs);
  const std::unordered_set<Tensor> from_weights = reached_from(graph.weights());
  const auto is_weight = [&](Tensor x) { return from_weights.contains(x) && !from_inputs.contains(x); };
  std::vector<Fetch> layers;
  for (const Node node : backward_walk({loss}, {.bodies = false})) {
    // A penalty on the weights is added to a scalar.
    const Tensor y = node.outputs().empty() ? loss : node.outputs()[0];
    if (!(y.has_rank() && y.rank() == 0) && std::ranges::any_of(node.inputs(), is_weight)) layers.emplace_back(node);
  }
  NamedTensors unread = inputs;
  for (const auto& [name, read] : missing_inputs(graph, layers))
    std::erase_if(unread, [input = read](const auto& each) { return each.second == input; });
  if (inputs.size() < 2) return {};
  if (unread.size() == 1) return unread[0].second;
  std::erase_if(inputs, [](const auto& input) { return !is_usual_for_labels(input.first); });
  return inputs.size() == 1 ? inputs[0].second : Tensor();
}

/// Words and folders become distributions for an input that has a float for each class.
Array labels_for(Tensor target, const Examples& examples, const std::vector<std::string>& order) {
  const Array labels = numbered_labels(examples, order);
  const auto count = static_cast<int64_t>(row_size(target).value_or(1));
  if (examples.classes.empty() || !is_float(target.dtype()) || count == 1) return shaped_like(labels, target.shape());
  const auto [lowest, highest] = std::ranges::minmax(labels.to_integers());
  if (lowest < 0 || highest >= count)
    fail("{} has no place for each of the classes {}", target, quote_all(examples.classes));
  Graph graph;
  return shaped_like(graph.run(ops::one_hot(graph.constant(labels.reshaped({labels.size()})), count)), target.shape());
}

}  // namespace

Source load(const std::string& path, const LoadOptions& options) {
  return load(std::vector{InputFile{"", path}}, options);
}

Source load(const std::vector<InputFile>& files, const LoadOptions& options) {
  if (files.empty()) throw UsageError("a dataset needs a file");
  Source::Impl source{options};
  if (options.labels && path_exists(*options.labels) && !is_folder(*options.labels)) {
    source.labels = decode_file(*options.labels,
                                [&](std::string_view bytes) { return decode_array(bytes, {options.tables.header}); });
  }
  for (const InputFile& file : files) source.files.emplace_back(file, read_content(file, options));
  const auto is_table = [](const auto& file) { return std::holds_alternative<Table>(file.second); };
  if (options.drop && std::ranges::none_of(source.files, is_table))
    throw UsageError("--drop names columns, but --data gives no table to share out");
  const auto is_images = [](const auto& file) { return std::holds_alternative<ImageFolder>(file.second); };
  if (std::ranges::any_of(source.files, is_images)) {
    source.preprocessing = preprocessing_for(options.images);
  } else if (needs_pictures(options.images)) {
    throw UsageError(text("{} apply to pictures, but {} has none; scale the arrays, or the graph's input",
                          kPictureOptions, files[0].path));
  }
  // A column that is not there should not wait for the training to begin.
  if (const auto* table = std::get_if<Table>(&source.files[0].second);
      table && files.size() == 1 && !source.labels && options.labels)
    about_file(files[0].path, [&] { classes_in(*table, options); });
  return Source(std::make_shared<Source::Impl>(std::move(source)));
}

int64_t Source::size() const {
  const Impl::Content& first = impl_->files[0].second;
  if (const auto* folder = std::get_if<ImageFolder>(&first)) return std::ssize(folder->images);
  if (const auto* stream = std::get_if<Stream>(&first)) return (*stream)->shape()[0];
  if (const auto* table = std::get_if<Table>(&first)) return table->rows();
  const auto* archive = std::get_if<Archive>(&first);
  if (archive && archive->arrays.empty()) return 0;
  const Array& array = archive ? archive->arrays[0].second : std::get<Array>(first);
  return array.rank() > 0 ? array.shape()[0] : 0;
}

std::vector<std::string> Source::classes() const {
  std::vector<std::string> found = impl_->options.classes;
  if (!found.empty() || impl_->labels) return found;
  for (const auto& [file, content] : impl_->files) {
    if (const auto* folder = std::get_if<ImageFolder>(&content)) found = folder->classes;
    if (const auto* table = std::get_if<Table>(&content)) found = classes_in(*table, impl_->options);
    if (!found.empty()) break;
  }
  if (are_numbers(found)) std::ranges::stable_sort(found, {}, parse_integer);
  return found;
}

const std::vector<std::string>& chosen_classes(const Source& source) { return source->options.classes; }

bool has_chosen_labels(const Source& source) { return source->options.labels.has_value(); }

bool holds_array(const Source& source, const std::string& name) {
  return std::ranges::any_of(source->files, [&](const auto& file) {
    const auto* archive = std::get_if<Archive>(&file.second);
    return archive ? std::ranges::count(archive->arrays, name, &NamedArrays::value_type::first) > 0
                   : file.first.input == name;
  });
}

NamedTensors inputs_to_read(const Source& source, const Tensors& scores, const Feeds& feeds) {
  const Graph graph = scores[0].graph();
  const std::vector<Fetch> roots(scores.begin(), scores.end());
  NamedTensors inputs = missing_inputs(graph, roots, feeds);
  const std::vector<Node> nodes = backward_walk(roots, {.bodies = false});
  for (const auto& input : graph.inputs()) {
    if (holds_array(source, input.first) && !is_fed(input.second, feeds) && std::ranges::count(inputs, input) == 0 &&
        std::ranges::count(nodes, input.second.node()) > 0)
      inputs.push_back(input);
  }
  return inputs;
}

Datasets bind_examples(const Source& source, const std::optional<Source>& validation, const Wanted& wanted,
                       const std::function<void(Examples&)>& feed_labels) {
  Examples training = share_out(source, wanted);
  if (wanted.labelled) feed_labels(training);
  Datasets datasets{to_dataset(training, source->preprocessing), {}, training.column_names};
  if (!validation) return datasets;
  Examples held_out = share_out(*validation, wanted);
  if (held_out.columns != training.columns && std::ranges::is_permutation(held_out.columns, training.columns)) {
    fail("the columns for validation are {}; put them in the order {}", quote_all(held_out.columns),
         quote_all(training.columns));
  }
  if (wanted.labelled) feed_labels(held_out);
  datasets.validation = to_dataset(held_out, (*validation)->preprocessing);
  return datasets;
}

Datasets bind(const Source& source, NamedTensors inputs, const std::optional<Source>& validation, Tensor target) {
  Wanted wanted;
  const auto has_own_file = [&](const auto& file) {
    return !file.first.input.empty() && target.graph()[file.first.input] == target;
  };
  if (target && std::ranges::none_of(source->files, has_own_file)) {
    wanted.labelled = name_among(inputs, target);
    std::erase_if(inputs, [&](const auto& input) { return input.second == target; });
  } else if (source->options.labels) {
    throw UsageError("cannot tell which input takes the labels; name it as the `target`");
  }
  wanted.inputs = std::move(inputs);
  std::optional<std::vector<std::string>> order;
  return bind_examples(source, validation, wanted, [&](Examples& examples) {
    if (!order)
      order =
          chosen_classes(source).empty() && !are_numbers(examples.classes) ? examples.classes : chosen_classes(source);
    examples.arrays.emplace_back(target, labels_for(target, examples, *order));
  });
}

Datasets bind(const Source& source, Tensor loss, const train::FitOptions& options,
              const std::optional<Source>& validation) {
  Tensors scores = values_of(options.metrics);
  scores.push_back(loss);
  const Graph graph = loss.graph();
  const NamedTensors needed = missing_inputs(graph, {scores.begin(), scores.end()}, options.feeds);
  const std::optional<std::string>& target = source->options.target;
  return bind(source, inputs_to_read(source, scores, options.feeds), validation,
              target ? graph[*target] : find_target(loss, needed));
}

}  // namespace regraft::data
