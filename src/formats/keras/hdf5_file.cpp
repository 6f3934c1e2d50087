// The HDF5 library crashes or loops on some damaged files, and the format that Keras writes has no checksums. So it
// runs in a child process, which sends over what it finds. Writing does too, as the library is not safe for threads.
#include "formats/keras/hdf5_file.h"

#include <hdf5.h>

#include <algorithm>
#include <cstring>

#include "base/limits.h"
#include "formats/keras/child.h"
#include "regraft/message.h"

namespace regraft::keras {
namespace {

constexpr const char* kDamaged = "the HDF5 data is damaged or cut short";

/// The name of a file in memory must lead nowhere.
constexpr const char* kNowhere = "/dev/null/image";

/// Each is followed by a path, and then by what its comment says.
enum Message : int64_t {
  kString,      ///< The attribute's name, and one of its strings.
  kDataset,     ///< The dtype, the rank, the sizes and the elements.
  kBadDataset,  ///< The kind of error, and its text.
  kBadFile,     ///< The same.
  kEnd,
};

template <class Status>
Status checked(Status status) {
  if (status < 0) fail(kDamaged);
  return status;
}

/// Owns one of the library's identifiers.
class Handle {
 public:
  explicit Handle(hid_t id) : id_(checked(id)) {}
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() { H5Idec_ref(id_); }
  operator hid_t() const { return id_; }

 private:
  hid_t id_;
};

/// Has the library read an image where it lies. It would otherwise make two copies.
H5FD_file_image_callbacks_t in_place(void* image) {
  return {.image_malloc = [](size_t, H5FD_file_image_op_t, void* data) { return data; },
          .image_memcpy = [](void* to, const void*, size_t, H5FD_file_image_op_t, void*) { return to; },
          .image_realloc = [](void*, size_t, H5FD_file_image_op_t, void*) -> void* { return nullptr; },
          .image_free = [](void*, H5FD_file_image_op_t, void*) { return 0; },
          .udata_copy = [](void* data) { return data; },
          .udata_free = [](void*) { return 0; },
          .udata = image};
}

Shape to_shape(const hsize_t* sizes, int rank) {
  if (std::any_of(sizes, sizes + rank, [](hsize_t size) { return size > INT64_MAX; })) checked(-1);
  return {sizes, sizes + rank};
}

void check_storage(hid_t properties) {
  const H5D_layout_t layout = checked(H5Pget_layout(properties));
  if (layout == H5D_VIRTUAL || checked(H5Pget_external_count(properties)) > 0)
    fail("its values are in another file, which regraft does not follow");
  for (int i = 0; i < checked(H5Pget_nfilters(properties)); ++i) {
    const H5Z_filter_t filter = H5Pget_filter2(properties, i, nullptr, nullptr, nullptr, 0, nullptr, nullptr);
    if (filter != H5Z_FILTER_DEFLATE && filter != H5Z_FILTER_SHUFFLE && filter != H5Z_FILTER_FLETCHER32)
      unsupported("it is packed with the HDF5 filter {}, and regraft loads no plugins; use gzip or none", filter);
  }
  if (layout != H5D_CHUNKED) return;
  hsize_t sizes[H5S_MAX_RANK];
  const Shape chunk = to_shape(sizes, checked(H5Pget_chunk(properties, H5S_MAX_RANK, sizes)));
  check_memory(std::min(element_count(chunk), INT64_MAX / 8) * sizeof(double));
}

/// A dtype, and how the library spells it in this machine's byte order.
std::pair<DType, hid_t> element_type(hid_t stored) {
  const auto is = [&](hid_t little, hid_t big) { return H5Tequal(stored, little) > 0 || H5Tequal(stored, big) > 0; };
  if (is(H5T_IEEE_F32LE, H5T_IEEE_F32BE)) return {DType::float32, H5T_NATIVE_FLOAT};
  if (is(H5T_IEEE_F64LE, H5T_IEEE_F64BE)) return {DType::float64, H5T_NATIVE_DOUBLE};
  if (is(H5T_STD_I32LE, H5T_STD_I32BE)) return {DType::int32, H5T_NATIVE_INT32};
  if (is(H5T_STD_I64LE, H5T_STD_I64BE)) return {DType::int64, H5T_NATIVE_INT64};
  // Most versions have no names for the 16-bit floats, so their bits are copied as they are.
  if (H5Tget_size(stored) == 2 && H5Tget_class(stored) == H5T_OPAQUE) return {DType::bfloat16, stored};
  if (H5Tget_size(stored) == 2 && H5Tget_class(stored) == H5T_FLOAT && H5Tget_ebias(stored) == 15 &&
      H5Tget_order(stored) == H5Tget_order(H5T_NATIVE_FLOAT)) {
    return {DType::float16, stored};
  }
  unsupported("its dtype is not supported; if the model is quantised, save the one that it was made from");
}

Handle open_file(const ModelSource& source) {
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  checked(H5PLset_loading_state(0));
  const Handle access(H5Pcreate(H5P_FILE_ACCESS));
  if (source.bytes) {
    void* bytes = const_cast<char*>(source.bytes->data());
    H5FD_file_image_callbacks_t callbacks = in_place(bytes);
    checked(H5Pset_fapl_core(access, 1, false));
    checked(H5Pset_file_image_callbacks(access, &callbacks));
    checked(H5Pset_file_image(access, bytes, source.bytes->size()));
  } else {
    checked(H5Pset_fapl_sec2(access));
  }
  // Network file systems often have no locks.
  checked(H5Pset_file_locking(access, false, true));
  return Handle(H5Fopen(source.bytes ? kNowhere : source.path.c_str(), H5F_ACC_RDONLY, access));
}

/// Empty for an attribute that is not text.
std::vector<std::string> read_strings(hid_t attribute) {
  const Handle type(H5Aget_type(attribute));
  const int64_t count = checked(H5Sget_simple_extent_npoints(Handle(H5Aget_space(attribute))));
  const size_t width = H5Tget_size(type);
  if (count == 0 || width == 0 || H5Tget_class(type) != H5T_STRING) return {};
  check_memory(element_count({count, static_cast<int64_t>(width)}));
  std::vector<std::string> strings;
  if (checked(H5Tis_variable_str(type)) > 0) {
    std::vector<char*> pointers(count);
    checked(H5Aread(attribute, type, pointers.data()));
    for (char* pointer : pointers) {
      strings.emplace_back(pointer ? pointer : "");
      H5free_memory(pointer);
    }
  } else {
    std::string padded(count * width, '\0');
    checked(H5Aread(attribute, type, padded.data()));
    for (size_t at = 0; at < padded.size(); at += width) strings.emplace_back(&padded[at], strnlen(&padded[at], width));
  }
  return strings;
}

/// The child's side.
class Sender {
 public:
  // Groups that are linked from several places could unfold into more paths than any honest file of this size has.
  Sender(const Pipe& pipe, uint64_t file_size) : pipe_(pipe), links_left_(file_size / 16) {}

  void send_file(const ModelSource& source) {
    try {
      send_group(Handle(H5Gopen2(open_file(source), "/", H5P_DEFAULT)), "", 0);
      begin(kEnd, "");
    } catch (const Error& error) {
      send_error(kBadFile, "", error);
    }
  }

 private:
  void begin(Message message, const std::string& path) const {
    pipe_.send_number(message);
    pipe_.send_text(path);
  }

  void send_error(Message message, const std::string& path, const Error& error) const {
    begin(message, path);
    pipe_.send_number(static_cast<int64_t>(error.kind()));
    pipe_.send_text(error.what());
  }

  void send_group(hid_t group, const std::string& path, size_t depth) {
    // A nested model takes up to three levels. This also ends a cycle.
    check_nesting(depth / 3, "HDF5 groups");
    send_attributes(group, path);
    using Links = std::vector<std::pair<std::string, H5L_type_t>>;
    Links links;
    const auto note = [](hid_t, const char* name, const H5L_info_t* link, void* data) {
      static_cast<Links*>(data)->emplace_back(name, link->type);
      return 0;
    };
    checked(H5Literate(group, H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, note, &links));
    // A damaged group can answer a search otherwise than it lists itself.
    const Handle access(H5Pcreate(H5P_LINK_ACCESS));
    const auto refuse = [](const char*, const char*, const char*, const char*, unsigned*, hid_t, void*) { return -1; };
    checked(H5Pset_elink_cb(access, refuse, nullptr));

    for (const auto& [name, type] : links) {
      const std::string inner = path.empty() ? name : text("{}/{}", path, name);
      if (inner == "optimizer" || inner == "optimizer_weights") continue;
      if (links_left_-- == 0) fail(kDamaged);
      if (type != H5L_TYPE_HARD) fail("{} is an HDF5 link to elsewhere, which regraft does not follow", quote(inner));
      const Handle object(H5Oopen(group, name.c_str(), access));
      if (H5Iget_type(object) == H5I_DATASET) send_dataset(object, inner);
      if (H5Iget_type(object) == H5I_GROUP) send_group(object, inner, depth + 1);
    }
  }

  void send_attributes(hid_t group, const std::string& path) const {
    std::vector<std::string> names;
    const auto note = [](hid_t, const char* name, const H5A_info_t*, void* data) {
      static_cast<std::vector<std::string>*>(data)->emplace_back(name);
      return 0;
    };
    checked(H5Aiterate2(group, H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, note, &names));
    for (const std::string& name : names) {
      for (const std::string& value : read_strings(Handle(H5Aopen(group, name.c_str(), H5P_DEFAULT)))) {
        begin(kString, path);
        pipe_.send_text(name);
        pipe_.send_text(value);
      }
    }
  }

  void send_dataset(hid_t dataset, const std::string& path) const try {
    check_storage(Handle(H5Dget_create_plist(dataset)));
    const Handle space(H5Dget_space(dataset));
    hsize_t sizes[H5S_MAX_RANK];
    const Shape shape = to_shape(sizes, checked(H5Sget_simple_extent_dims(space, sizes, nullptr)));
    const Handle stored(H5Dget_type(dataset));
    const auto [dtype, native] = element_type(stored);
    const size_t bytes = element_count({element_count(shape), static_cast<int64_t>(size_of(dtype))});
    check_memory(bytes);
    if (bytes > 0 && H5Dget_storage_size(dataset) == 0) fail("it has no value");
    std::vector<char> elements(bytes);
    if (bytes > 0) checked(H5Dread(dataset, native, H5S_ALL, H5S_ALL, H5P_DEFAULT, elements.data()));
    begin(kDataset, path);
    pipe_.send_number(static_cast<int64_t>(dtype));
    pipe_.send_number(std::ssize(shape));
    for (const int64_t size : shape) pipe_.send_number(size);
    pipe_.send(elements.data(), bytes);
  } catch (const Error& error) {
    send_error(kBadDataset, path, error);
  }

  const Pipe& pipe_;
  uint64_t links_left_;
};

/// The library may have written over the child's memory, so nothing that it sends is believed unchecked.
int64_t receive_up_to(const Pipe& pipe, int64_t most) {
  const int64_t number = pipe.receive_number();
  if (number < 0 || number > most) fail(kDamaged);
  return number;
}

Array receive_array(const Pipe& pipe) {
  const auto dtype = static_cast<DType>(receive_up_to(pipe, static_cast<int64_t>(DType::float64)));
  Shape shape(receive_up_to(pipe, H5S_MAX_RANK));
  for (int64_t& size : shape) size = pipe.receive_number();
  Array array = Array::empty(dtype, shape);
  pipe.receive(array.mutable_data(), array.bytes());
  return array;
}

Error receive_error(const Pipe& pipe) {
  const auto kind = static_cast<Error::Kind>(receive_up_to(pipe, static_cast<int64_t>(Error::Kind::memory)));
  return {kind, pipe.receive_text()};
}

/// Ample even for a file of nothing but tiny arrays.
unsigned seconds_for(uint64_t size) { return static_cast<unsigned>(2 + size / 2'000'000); }

std::string build_image(const Hdf5Content& content) {
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  const Handle access(H5Pcreate(H5P_FILE_ACCESS));
  checked(H5Pset_fapl_core(access, 1 << 20, false));
  const Handle file(H5Fcreate(kNowhere, H5F_ACC_TRUNC, H5P_DEFAULT, access));
  const Handle links(H5Pcreate(H5P_LINK_CREATE));
  checked(H5Pset_create_intermediate_group(links, 1));
  const Handle timeless(H5Pcreate(H5P_DATASET_CREATE));
  checked(H5Pset_obj_track_times(timeless, false));
  for (const auto& [path, array] : content.datasets) {
    const bool is_wide = size_of(array.dtype()) == 8;
    const hid_t type = is_float(array.dtype()) ? (is_wide ? H5T_NATIVE_DOUBLE : H5T_NATIVE_FLOAT)
                                               : (is_wide ? H5T_NATIVE_INT64 : H5T_NATIVE_INT32);
    const std::vector<hsize_t> sizes(array.shape().begin(), array.shape().end());
    const Handle space(H5Screate_simple(static_cast<int>(sizes.size()), sizes.data(), nullptr));
    const Handle dataset(H5Dcreate2(file, path.c_str(), type, space, links, timeless, H5P_DEFAULT));
    if (array.size() > 0) checked(H5Dwrite(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, array.data()));
  }
  for (const std::string& path : content.empty_groups)
    Handle(H5Gcreate2(file, path.c_str(), links, H5P_DEFAULT, H5P_DEFAULT));
  const Handle word(H5Tcopy(H5T_C_S1));
  checked(H5Tset_size(word, H5T_VARIABLE));
  checked(H5Tset_cset(word, H5T_CSET_UTF8));
  for (const auto& [place, list] : content.lists) {
    // An attribute holds 64 KiB, and each string takes 16 bytes of that.
    constexpr size_t kLongest = 4000;
    for (size_t first = 0; first < list.size(); first += kLongest) {
      std::vector<const char*> words;
      for (size_t i = first; i < std::min(first + kLongest, list.size()); ++i) words.push_back(list[i].c_str());
      const hsize_t count = words.size();
      const std::string name = place.second + (list.size() > kLongest ? std::to_string(first / kLongest) : "");
      const Handle attribute(H5Acreate_by_name(file, ("/" + place.first).c_str(), name.c_str(), word,
                                               Handle(H5Screate_simple(1, &count, nullptr)), H5P_DEFAULT, H5P_DEFAULT,
                                               H5P_DEFAULT));
      checked(H5Awrite(attribute, word, words.data()));
    }
  }
  checked(H5Fflush(file, H5F_SCOPE_GLOBAL));
  std::string image(checked(H5Fget_file_image(file, nullptr, 0)), '\0');
  checked(H5Fget_file_image(file, image.data(), image.size()));
  return image;
}

}  // namespace

Hdf5File::Hdf5File(const ModelSource& source) {
  const uint64_t size = source.open().size();
  try {
    run_in_child([&](const Pipe& pipe) { Sender(pipe, size).send_file(source); },
                 [&](const Pipe& pipe) { receive(pipe); }, seconds_for(size));
  } catch (const Pipe::Broken&) {
    fail(kDamaged);
  }
}

void Hdf5File::receive(const Pipe& pipe) {
  // A small file can refer to one string many times, and no Array counts these.
  size_t held = 0;
  const auto receive_text = [&] {
    std::string characters = pipe.receive_text();
    check_memory(held += sizeof(std::string) + characters.size());
    return characters;
  };
  for (int64_t message = 0; (message = receive_up_to(pipe, kEnd)) != kEnd;) {
    const std::string path = receive_text();
    if (message == kBadFile) throw receive_error(pipe);
    if (message == kBadDataset) datasets_.emplace(path, receive_error(pipe));
    if (message == kDataset) datasets_.emplace(path, receive_array(pipe));
    if (message != kString) continue;
    std::vector<std::string>& values = strings_[{path, receive_text()}];
    values.push_back(receive_text());
  }
}

std::vector<std::string> Hdf5File::datasets() const {
  std::vector<std::string> paths;
  for (const auto& [path, contents] : datasets_) paths.push_back(path);
  return paths;
}

Array Hdf5File::read(const std::string& dataset) const {
  const auto entry = datasets_.find(dataset);
  if (entry == datasets_.end()) fail("the weight {} is missing from the file", quote(dataset));
  if (const auto* error = std::get_if<Error>(&entry->second)) throw error->within("weight " + quote(dataset));
  return std::get<Array>(entry->second);
}

std::vector<std::string> Hdf5File::strings(const std::string& group, const std::string& attribute) const {
  std::vector<std::string> values;
  for (int part = -1;; ++part) {
    const auto entry = strings_.find({group, part < 0 ? attribute : attribute + std::to_string(part)});
    if (entry != strings_.end()) values.insert(values.end(), entry->second.begin(), entry->second.end());
    if (entry == strings_.end() && part >= 0) return values;
  }
}

std::string encode_hdf5(Hdf5Content content) {
  uint64_t size = 0;
  for (auto& [path, array] : content.datasets) {
    const DType dtype = array.dtype();
    if (is_complex(dtype))
      unsupported("{} is complex, which Keras's files cannot hold; use another format", quote(path));
    if (size_of(dtype) < 4 || is_unsigned(dtype)) array = array.cast(is_float(dtype) ? DType::float32 : DType::int64);
    size += array.bytes() + 1000;
  }
  std::string image;
  try {
    run_in_child([&](const Pipe& pipe) { pipe.send_text(build_image(content)); },
                 [&](const Pipe& pipe) { image = pipe.receive_text(); }, seconds_for(size));
  } catch (const Pipe::Broken&) {
    fail("HDF5 cannot hold these weights, as when the name of one is the scope of another; use another format");
  }
  return image;
}

}  // namespace regraft::keras
