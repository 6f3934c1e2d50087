#include "figure.h"

#include <stb_easy_font.h>

#include <algorithm>
#include <array>
#include <cmath>

#include <regraft/data.h>
#include <regraft/message.h>

namespace figure {
namespace {

using regraft::Array;
using Colour = std::array<float, 3>;

constexpr Colour kPaper = {0.07F, 0.08F, 0.11F};
constexpr Colour kTrack = {0.15F, 0.17F, 0.22F};
constexpr Colour kFaint = {0.56F, 0.6F, 0.68F};
constexpr Colour kInk = {0.94F, 0.95F, 0.97F};
constexpr Colour kRight = {0.35F, 0.8F, 0.55F};
constexpr Colour kWrong = {1, 0.42F, 0.4F};

constexpr int64_t kMargin = 28;
constexpr int64_t kLine = 26;
constexpr int64_t kTextScale = 2;

class Canvas {
 public:
  Canvas(int64_t width, int64_t height) : pixels_(Array::empty(regraft::DType::float32, {height, width, 3})) {
    fill(0, 0, width, height, kPaper);
  }

  const Array& pixels() const { return pixels_; }

  void fill(int64_t left, int64_t top, int64_t width, int64_t height, const Colour& colour) {
    for (int64_t y = top; y < top + height; ++y) {
      for (int64_t x = left; x < left + width; ++x) set(x, y, colour.data());
    }
  }

  void paste(int64_t left, int64_t top, const Array& picture) {
    const int64_t width = picture.shape()[1];
    const std::span<const float> values = picture.values<float>();
    for (int64_t i = 0; i < picture.size() / 3; ++i) set(left + i % width, top + i / width, &values[3 * i]);
  }

  /// stb_easy_font spells text as rectangles.
  void print(int64_t left, int64_t top, std::string line, const Colour& colour) {
    struct Corner {
      float x, y, z, colour;
    };
    std::vector<std::array<Corner, 4>> strokes(16 * line.size());
    strokes.resize(stb_easy_font_print(0, 0, line.data(), nullptr, strokes.data(),
                                       static_cast<int>(std::span(strokes).size_bytes())));
    const auto scaled = [](float length) { return std::lround(length) * kTextScale; };
    for (const auto& [from, top_right, to, bottom_left] : strokes) {
      fill(left + scaled(from.x), top + scaled(from.y), scaled(to.x - from.x), scaled(to.y - from.y), colour);
    }
  }

  void print_leftwards(int64_t right, int64_t top, std::string line, const Colour& colour) {
    print(right - stb_easy_font_width(line.data()) * kTextScale, top, line, colour);
  }

 private:
  void set(int64_t x, int64_t y, const float* colour) {
    const regraft::Shape& shape = pixels_.shape();
    if (x < 0 || x >= shape[1] || y >= shape[0]) return;
    std::copy_n(colour, 3, &pixels_.mutable_values<float>()[(y * shape[1] + x) * 3]);
  }

  Array pixels_;
};

void draw_bars(Canvas& canvas, int64_t left, int64_t top, int64_t width, std::span<const char* const> labels,
               std::span<const float> probabilities, const Colour& winner) {
  constexpr int64_t kLabelWidth = 92;
  const int64_t track = width - kLabelWidth - 64;
  for (size_t i = 0; i < labels.size(); ++i, top += kLine) {
    const bool wins = probabilities[i] == std::ranges::max(probabilities);
    const Colour& colour = wins ? winner : kFaint;
    canvas.print(left, top, labels[i], colour);
    canvas.fill(left + kLabelWidth, top + 2, track, 12, kTrack);
    canvas.fill(left + kLabelWidth, top + 2, std::lround(probabilities[i] * static_cast<float>(track)), 12, colour);
    canvas.print_leftwards(left + width, top, regraft::text("{:.0f}%", 100 * probabilities[i]), colour);
  }
}

}  // namespace

void write(const std::string& path, std::span<const char* const> labels, const Classified& before,
           const Array& gradient, const Classified& after, int steps) {
  const int64_t width = gradient.shape()[1];
  const int64_t top = kMargin + kLine;
  const int64_t below = top + gradient.shape()[0] + 18;
  const auto column = [&](int index) { return kMargin + index * (width + kMargin); };
  Canvas canvas(column(3), below + std::ssize(labels) * kLine + kMargin - 10);

  canvas.print(column(0), kMargin, "Before", kInk);
  canvas.paste(column(0), top, before.picture);
  draw_bars(canvas, column(0), below, width, labels, before.probabilities.values<float>(), kRight);

  canvas.print(column(1), kMargin, "Gradient", kInk);
  canvas.paste(column(1), top, regraft::data::saliency_map(gradient, regraft::data::Layout::channels_last));
  canvas.print(column(1), below,
               regraft::text("Through the ONNX model\nand our own resize.\n\n"
                             "No pixel moved by more\nthan {} of 255 levels.",
                             steps),
               kFaint);

  canvas.print(column(2), kMargin, regraft::text("After {} steps", steps), kInk);
  canvas.paste(column(2), top, after.picture);
  draw_bars(canvas, column(2), below, width, labels, after.probabilities.values<float>(), kWrong);

  regraft::data::write_image(path, canvas.pixels());
}

}  // namespace figure
