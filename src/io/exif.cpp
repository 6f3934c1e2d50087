#include "io/exif.h"

#include <libexif/exif-data.h>

#include <memory>
#include <string>

namespace regraft::data {
namespace {

// libexif knows nothing of PNG, and gives up on a JPEG at its first comment, so it is handed only its own part.
constexpr std::string_view kExifMark("Exif\0\0", 6);

const unsigned char* unsigned_bytes(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

/// After the signature, each chunk is its size, its type, its data and a checksum.
std::string exif_in_png(std::string_view png) {
  for (size_t at = 8; at + 12 <= png.size();) {
    const size_t size = exif_get_long(unsigned_bytes(png) + at, EXIF_BYTE_ORDER_MOTOROLA);
    if (png.substr(at + 4, 4) == "eXIf") return std::string(kExifMark).append(png.substr(at + 8, size));
    at += 12 + size;
  }
  return {};
}

/// After the first marker, each segment is a marker, and a size that counts itself and the data.
std::string exif_in_jpeg(std::string_view jpeg) {
  for (size_t at = 2; at + 4 <= jpeg.size() && jpeg[at] == '\xff';) {
    const bool is_padding = jpeg[at + 1] == '\xff';
    const size_t size = exif_get_short(unsigned_bytes(jpeg) + at + 2, EXIF_BYTE_ORDER_MOTOROLA);
    const std::string_view data = jpeg.substr(at + 4, size - 2);
    if (jpeg[at + 1] == '\xe1' && data.starts_with(kExifMark)) return std::string(data);
    at += is_padding ? 1 : 2 + size;
  }
  return {};
}

}  // namespace

Orientation orientation_of(std::string_view image) {
  const std::string exif = image.starts_with("\x89PNG") ? exif_in_png(image) : exif_in_jpeg(image);
  if (exif.empty()) return {};
  const std::unique_ptr<ExifData, void (*)(ExifData*)> data(exif_data_new_from_data(unsigned_bytes(exif), exif.size()),
                                                            exif_data_unref);
  const ExifEntry* entry = data ? exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (!entry || entry->format != EXIF_FORMAT_SHORT || entry->size < sizeof(ExifShort)) return {};
  const int tag = exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
  return {.transposed = tag >= 5 && tag <= 8,
          .rows_reversed = tag == 3 || tag == 4 || tag == 6 || tag == 7,
          .columns_reversed = tag == 2 || tag == 3 || tag == 7 || tag == 8};
}

}  // namespace regraft::data
