#include "keras/hdf5_file.h"

#include <hdf5.h>

#include <algorithm>
#include <cstring>

#include "array/fail.h"
#include "array/limits.h"

namespace regraft::keras {
namespace {

std::mutex library;

template <class Status>
Status checked(Status status) {
  if (status < 0) fail("the HDF5 data is damaged or cut short");
  return status;
}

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

}  // namespace

Hdf5File::Session::Session() : lock_(library) {
  H5Eget_auto2(H5E_DEFAULT, &printer_, &printer_data_);
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
}

Hdf5File::Session::~Session() { H5Eset_auto2(H5E_DEFAULT, printer_, printer_data_); }

Hdf5File::Handle::Handle(int64_t id) : id_(checked(id)) {}
Hdf5File::Handle::~Handle() { H5Idec_ref(id_); }

Hdf5File::Hdf5File(const std::string& path, Array image) : image_(std::move(image)), file_(open_file(path)) {
  // Groups that are linked from several places could unfold into more paths than any honest file of this size has.
  hsize_t size = 0;
  checked(H5Fget_filesize(file_, &size));
  uint64_t links_left = size / 16;
  list("", 0, links_left);
}

int64_t Hdf5File::open_file(const std::string& path) {
  const Handle access(H5Pcreate(H5P_FILE_ACCESS));
  if (image_) {
    H5FD_file_image_callbacks_t callbacks = in_place(image_.mutable_data());
    checked(H5Pset_fapl_core(access, 1, false));
    checked(H5Pset_file_image_callbacks(access, &callbacks));
    checked(H5Pset_file_image(access, image_.mutable_data(), image_.bytes()));
  } else {
    checked(H5Pset_fapl_sec2(access));
  }
  // Network file systems often have no locks.
  checked(H5Pset_file_locking(access, false, true));
  return H5Fopen(path.c_str(), H5F_ACC_RDONLY, access);
}

Hdf5File::Handle Hdf5File::open(const std::string& path) const {
  // `list` has met no external link, but a damaged group can answer a search otherwise than it lists itself.
  const Handle access(H5Pcreate(H5P_LINK_ACCESS));
  const auto refuse = [](const char*, const char*, const char*, const char*, unsigned*, hid_t, void*) { return -1; };
  checked(H5Pset_elink_cb(access, refuse, nullptr));
  return Handle(H5Oopen(file_, ("/" + path).c_str(), access));
}

void Hdf5File::list(const std::string& group, size_t depth, uint64_t& links_left) {
  // A nested model takes up to three levels. This also ends a cycle.
  check_nesting(depth / 3, "HDF5 groups");
  groups_.insert(group);
  struct Listing {
    uint64_t& links_left;
    std::vector<std::pair<std::string, H5L_type_t>> links;
  } listing{links_left, {}};
  const auto note = [](hid_t, const char* name, const H5L_info_t* link, void* data) {
    auto& found = *static_cast<Listing*>(data);
    found.links.emplace_back(name, link->type);
    return found.links_left-- > 0 ? 0 : -1;
  };
  checked(H5Literate(open(group), H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, note, &listing));
  for (const auto& [name, type] : listing.links) {
    const std::string path = group.empty() ? name : group + "/" + name;
    if (type != H5L_TYPE_HARD) fail("{} is an HDF5 link to elsewhere, which regraft does not follow", quote(path));
    const H5I_type_t kind = H5Iget_type(open(path));
    if (kind == H5I_DATASET) datasets_.insert(path);
    if (kind == H5I_GROUP) list(path, depth + 1, links_left);
  }
}

Array Hdf5File::read(const std::string& dataset) const try {
  if (!datasets_.contains(dataset)) fail("it is missing from the file");
  const Handle object = open(dataset);
  check_storage(Handle(H5Dget_create_plist(object)));
  const Handle space(H5Dget_space(object));
  if (H5Sget_simple_extent_type(space) == H5S_NULL) fail("it has no value");
  hsize_t sizes[H5S_MAX_RANK];
  const Shape shape = to_shape(sizes, checked(H5Sget_simple_extent_dims(space, sizes, nullptr)));
  const Handle stored(H5Dget_type(object));
  const auto [dtype, native] = element_type(stored);
  Array array = Array::empty(dtype, shape);
  if (array.size() == 0) return array;
  if (H5Dget_storage_size(object) == 0) fail("it has no value");
  // The library skips the chunks that a file lacks.
  std::memset(array.mutable_data(), 0, array.bytes());
  checked(H5Dread(object, native, H5S_ALL, H5S_ALL, H5P_DEFAULT, array.mutable_data()));
  return array;
} catch (const Error& error) {
  throw error.within("weight " + quote(dataset));
}

std::vector<std::string> Hdf5File::strings(const std::string& group, const std::string& attribute) const {
  if (!groups_.contains(group)) return {};
  const Handle object = open(group);
  if (checked(H5Aexists(object, attribute.c_str())) == 0) return {};
  const Handle stored(H5Aopen(object, attribute.c_str(), H5P_DEFAULT));
  const Handle type(H5Aget_type(stored));
  const int64_t count = checked(H5Sget_simple_extent_npoints(Handle(H5Aget_space(stored))));
  if (count == 0) return {};
  if (H5Tget_class(type) != H5T_STRING) fail("the HDF5 attribute {} is not text", quote(attribute));
  const size_t width = H5Tget_size(type);
  hsize_t file_size = 0;
  checked(H5Fget_filesize(file_, &file_size));
  if (width == 0 || static_cast<hsize_t>(count) > file_size / width) checked(-1);

  std::vector<std::string> strings;
  if (checked(H5Tis_variable_str(type)) > 0) {
    std::vector<char*> pointers(count);
    checked(H5Aread(stored, type, pointers.data()));
    for (char* pointer : pointers) {
      strings.emplace_back(pointer ? pointer : "");
      H5free_memory(pointer);
    }
  } else {
    std::string padded(count * width, '\0');
    checked(H5Aread(stored, type, padded.data()));
    for (size_t at = 0; at < padded.size(); at += width) strings.emplace_back(&padded[at], strnlen(&padded[at], width));
  }
  return strings;
}

}  // namespace regraft::keras
