#include "api/diagnose.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "array/fail.h"

namespace regraft {
namespace {

using namespace std::string_view_literals;

struct Signature {
  size_t offset;
  std::string_view magic;
  const char* verdict;
};

constexpr const char* kPyTorch = "a PyTorch pickle, which holds no graph; export the model with torch.onnx.export";
constexpr const char* kArchive = "an archive; unpack it, and load the model inside";
constexpr const char* kWebPage = "an HTML or XML page, as a failed download leaves; download the raw file again";
constexpr const char* kPicture = "an image, not an ONNX or TensorFlow model";

constexpr Signature kSignatures[] = {
    {0, "version https://git-lfs", "a Git LFS pointer, not the model itself; fetch that with `git lfs pull`"},
    {4, "TFL3", "a TFLite model, which regraft does not read; load the SavedModel or GraphDef that it came from"},
    {0, "\x80\x02", kPyTorch},
    {0, "\x80\x03", kPyTorch},
    {0, "\x80\x04", kPyTorch},
    {0, "\x80\x05", kPyTorch},
    {0, "PK\x03\x04", "a zip archive; unpack it, and load the ONNX or TensorFlow model inside"},
    {0, "\x1f\x8b", kArchive},
    {0, "BZh", kArchive},
    {0,
     "\xfd"
     "7zXZ",
     kArchive},
    {0, "7z\xbc\xaf", kArchive},
    {0, "\x28\xb5\x2f\xfd", kArchive},
    {257, "ustar\0"sv, kArchive},
    {257, "ustar  \0"sv, kArchive},
    {0, "\x89HDF", "an HDF5 file, as Keras writes, which regraft does not read; export it as a SavedModel"},
    {0, "\x89PNG", kPicture},
    {0, "\xff\xd8\xff", kPicture},
    {0, "\x93NUMPY", "a NumPy array, not an ONNX or TensorFlow model"},
    {0, "GGUF", "a GGUF file, which holds weights but no graph; export the model to ONNX"},
    {8, "{\"", "a safetensors file, which holds weights but no graph; export the model to ONNX"},
};

const char* verdict_on(std::string_view head) {
  if (head.empty()) return "empty";
  if (head.starts_with("PK") && head.find("data.pkl") != std::string_view::npos) return kPyTorch;
  std::string_view content = head.substr(head.starts_with("\xef\xbb\xbf") ? 3 : 0);
  content.remove_prefix(std::min(content.find_first_not_of(" \t\r\n"), content.size()));
  // A protobuf may start with a line feed and a length that reads as '<', but not with one of these after it.
  for (const std::string_view opening : {"<!", "<?xml", "<html", "<HTML", "<head", "<Error"}) {
    if (content.starts_with(opening)) return kWebPage;
  }
  for (const auto& [offset, magic, verdict] : kSignatures) {
    if (offset < head.size() && head.substr(offset).starts_with(magic)) return verdict;
  }
  return nullptr;
}

}  // namespace

void refuse_known_non_models(const std::string& path) {
  std::error_code error;
  const std::filesystem::file_status status = std::filesystem::status(path, error);
  if (status.type() == std::filesystem::file_type::not_found)
    fail(Error::Kind::missing_file, "{}: there is no such file or folder", path);
  if (error) fail(Error::Kind::file, "{}: {}", path, error.message());
  if (is_directory(status)) return;
  if (!is_regular_file(status)) fail(Error::Kind::file, "{} is not a regular file", path);

  std::ifstream file(path, std::ios::binary);
  if (!file) fail(Error::Kind::file, "{}: {}", path, std::strerror(errno));
  std::string head(512, '\0');
  head.resize(file.read(head.data(), std::ssize(head)).gcount());
  if (const char* verdict = verdict_on(head)) fail("{} is {}", path, verdict);
}

}  // namespace regraft
