// The two containers. A .keras archive holds metadata.json, config.json and model.weights.h5; a .h5 file has the same
// description in an attribute. Either may come from Keras 2 or Keras 3.
#include "formats/keras/read.h"

#include <zip.h>

#include <cstdio>
#include <filesystem>
#include <memory>

#include "base/limits.h"
#include "formats/keras/build.h"
#include "formats/keras/hdf5_file.h"
#include "formats/keras/model.h"
#include "formats/keras/weights.h"
#include "regraft/message.h"

namespace regraft::keras {
namespace {

namespace fs = std::filesystem;

bool starts_with(const ModelSource& source, std::string_view magic) {
  return source.is_file() && source.open().read(0, magic.size()) == magic;
}

bool is_hdf5(const ModelSource& source) { return starts_with(source, "\x89HDF"); }

zip_t* open_zip(const ModelSource& source) {
  if (!starts_with(source, "PK")) return nullptr;
  if (!source.bytes) return zip_open(source.path.c_str(), ZIP_RDONLY, nullptr);
  zip_source_t* buffer = zip_source_buffer_create(source.bytes->data(), source.bytes->size(), 0, nullptr);
  zip_t* zip = zip_open_from_source(buffer, ZIP_RDONLY, nullptr);
  if (!zip) zip_source_free(buffer);
  return zip;
}

/// The members of a zip archive, or the files of a folder.
class Archive {
 public:
  explicit Archive(const ModelSource& source)
      : is_file_(source.is_file()), path_(source.path), zip_(open_zip(source), zip_discard) {}

  bool has(const char* member) const {
    return zip_ ? zip_name_locate(zip_.get(), member, 0) >= 0 : !is_file_ && is_file(path_ / member);
  }

  std::string text_of(const char* member) const { return zip_ ? unpack(member) : read_file(path_ / member); }

  Hdf5File open_weights() const {
    if (!has(kWeights)) unsupported("it has no {}; save it with its weights in one HDF5 file", kWeights);
    return zip_ ? Hdf5File({kWeights, unpack(kWeights)}) : Hdf5File({path_ / kWeights});
  }

 private:
  std::string unpack(const char* member) const try {
    const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(zip_fopen(zip_.get(), member, 0), zip_fclose);
    zip_stat_t stated;
    if (!file || zip_stat(zip_.get(), member, 0, &stated) != 0) fail("cannot unpack it: {}", zip_strerror(zip_.get()));
    check_memory(stated.size);
    std::string bytes(stated.size, '\0');
    // Reading past the end verifies the checksum.
    char beyond = 0;
    if (zip_fread(file.get(), bytes.data(), bytes.size()) != std::ssize(bytes) ||
        zip_fread(file.get(), &beyond, 1) != 0)
      fail("it is damaged or cut short");
    return bytes;
  } catch (const Error& error) {
    throw error.within(member);
  }

  bool is_file_;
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

Model parse_described(const std::string& description, const std::string& release) {
  Model model = parse_model(description, parse_version(release));
  model.description = description;
  model.release = release;
  return model;
}

Model read_archive(const Archive& archive) {
  Model model = parse_described(archive.text_of(kConfig), release_in(archive.text_of(kMetadata)));
  read_weights_by_path(model, archive.open_weights());
  read_vocabularies(model, [&](const std::string& member) {
    return archive.has(member.c_str()) ? std::optional(archive.text_of(member.c_str())) : std::nullopt;
  });
  return model;
}

Model read_hdf5(const Hdf5File& file) {
  const auto attribute = [&](const char* name) {
    const std::vector<std::string> values = file.strings("", name);
    return values.empty() ? "" : values[0];
  };
  const std::string config = attribute("model_config");
  if (config.empty()) {
    fail(
        "this HDF5 file describes no model. If it holds Keras weights, load their model, and then them with "
        "load_weights");
  }
  // Its convolutions flip their kernels.
  if (attribute("backend") == "theano") unsupported("it was made with Theano; load it in Keras, and save it again");
  Model model = parse_described(config, attribute("keras_version"));
  read_weights_in_order(model, file);
  return model;
}

}  // namespace

bool sniff(const ModelSource& source) {
  if (is_hdf5(source)) return true;
  const Archive archive(source);
  return archive.has(kMetadata) && archive.has(kConfig);
}

void read(const ModelSource& source, const LoadOptions& /*options*/, const Graph& result) {
  const auto model =
      std::make_shared<Model>(is_hdf5(source) ? read_hdf5(Hdf5File(source)) : read_archive(Archive(source)));
  build(model, source.path, *result.operator->());
  keep_only_shapes(*model);
}

Hdf5File open_weights(const ModelSource& source) {
  return is_hdf5(source) ? Hdf5File(source) : Archive(source).open_weights();
}

}  // namespace regraft::keras
