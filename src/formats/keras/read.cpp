// The two containers. A .keras archive holds metadata.json, config.json and model.weights.h5; a .h5 file has the same
// description in an attribute. Either may come from Keras 2 or Keras 3.
#include "formats/keras/read.h"

#include <zip.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <memory>

#include "base/files.h"
#include "formats/keras/build.h"
#include "formats/keras/hdf5_file.h"
#include "formats/keras/model.h"
#include "formats/keras/weights.h"
#include "regraft/message.h"

namespace regraft::keras {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMetadata = "metadata.json";
constexpr const char* kConfig = "config.json";
constexpr const char* kWeights = "model.weights.h5";

bool starts_with(const fs::path& path, std::string_view magic) {
  std::string head(magic.size(), '\0');
  return is_file(path) && std::ifstream(path, std::ios::binary).read(head.data(), std::ssize(head)) && head == magic;
}

bool is_hdf5(const fs::path& path) { return starts_with(path, "\x89HDF"); }

/// The members of a zip archive, or the files of a folder.
class Archive {
 public:
  explicit Archive(const std::string& path)
      : path_(path),
        zip_(starts_with(path, "PK") ? zip_open(path.c_str(), ZIP_RDONLY, nullptr) : nullptr, zip_discard) {}

  bool has(const char* member) const {
    return zip_ ? zip_name_locate(zip_.get(), member, 0) >= 0 : is_file(path_ / member);
  }

  std::string text_of(const char* member) const {
    const Array bytes = bytes_of(member);
    return {static_cast<const char*>(bytes.data()), bytes.bytes()};
  }

  Hdf5File open_hdf5(const char* member) const { return Hdf5File(path_ / member, zip_ ? bytes_of(member) : Array()); }

 private:
  Array bytes_of(const char* member) const try {
    return zip_ ? unpack(member) : read_file(path_ / member);
  } catch (const Error& error) {
    throw error.within(member);
  }

  static Array read_file(const fs::path& path) {
    std::ifstream file(path, std::ios::binary | std::ios::ate);
    if (!file) fail(Error::Kind::file, "it cannot be opened");
    Array bytes = Array::empty(DType::uint8, {file.tellg()});
    if (!file.seekg(0).read(static_cast<char*>(bytes.mutable_data()), bytes.size()))
      fail(Error::Kind::file, "it cannot be read");
    return bytes;
  }

  Array unpack(const char* member) const {
    const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(zip_fopen(zip_.get(), member, 0), zip_fclose);
    zip_stat_t stated;
    if (!file || zip_stat(zip_.get(), member, 0, &stated) != 0) fail("cannot unpack it: {}", zip_strerror(zip_.get()));
    Array bytes = Array::empty(DType::uint8, {static_cast<int64_t>(stated.size)});
    // Reading past the end verifies the checksum.
    char beyond = 0;
    if (zip_fread(file.get(), bytes.mutable_data(), stated.size) != bytes.size() ||
        zip_fread(file.get(), &beyond, 1) != 0)
      fail("it is damaged or cut short");
    return bytes;
  }

  fs::path path_;
  std::unique_ptr<zip_t, void (*)(zip_t*)> zip_;
};

Version parse_version(const std::string& release) {
  int major = 0;
  int minor = 0;
  if (std::sscanf(release.c_str(), "%3d.%3d", &major, &minor) != 2 || major < 2 || major > 3)
    unsupported("it is from Keras {}, and regraft reads the files of Keras 2 and 3", quote(release));
  return {major, minor};
}

Model read_archive(const Archive& archive) {
  Model model = parse_model(archive.text_of(kConfig), parse_version(release_in(archive.text_of(kMetadata))));
  if (!archive.has(kWeights)) unsupported("it has no {}; save it with its weights in one HDF5 file", kWeights);
  read_weights_by_path(model, archive.open_hdf5(kWeights));
  return model;
}

Model read_hdf5(const Hdf5File& file) {
  const auto attribute = [&](const char* name) {
    const std::vector<std::string> values = file.strings("", name);
    return values.empty() ? "" : values[0];
  };
  const std::string config = attribute("model_config");
  if (config.empty()) {
    fail("this HDF5 file describes no model. If it holds Keras weights, load them into their model, and save that");
  }
  // Its convolutions flip their kernels.
  if (attribute("backend") == "theano") unsupported("it was made with Theano; load it in Keras, and save it again");
  Model model = parse_model(config, parse_version(attribute("keras_version")));
  read_weights_in_order(model, file);
  return model;
}

}  // namespace

bool recognizes(const std::string& path) {
  if (is_hdf5(path)) return true;
  const Archive archive(path);
  return archive.has(kMetadata) && archive.has(kConfig);
}

void read(const std::string& path, ir::Graph& graph) try {
  const Model model = is_hdf5(path) ? read_hdf5(Hdf5File(path)) : read_archive(Archive(path));
  build(model, path, graph);
} catch (const Error& error) {
  throw error.within(path);
}

}  // namespace regraft::keras
