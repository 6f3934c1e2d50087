// 3x3 convolutions by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.

#include <algorithm>

#include "cpu/convolution.h"
#include "cpu/panels.h"
#include "cpu/parallel.h"
#include "cpu/rounding.h"
#include "cpu/winograd_transforms.h"

namespace regraft::cpu {
namespace {

using namespace winograd;

using Direction = ConvolutionProblem::Direction;

constexpr int64_t kTaps = 9;
/// Keeps strides that are powers of two from falling into the same sets of the cache.
constexpr int64_t kSkew = 16;
/// The spectra of one batch of tiles should stay in the second-level cache.
constexpr int64_t kCachedFloats = 64 * 1024;

Images images_of(const Shape& shape, const Layout& layout) {
  const bool is_blocked = layout.block != 0;
  return {shape[1], shape[2], shape[3], is_blocked ? kBlock : shape[1],
          is_blocked ? shape[2] * shape[3] * kBlock : kBlock};
}

/// A problem as a forward convolution: the gradient of the input is one, with the kernels turned round.
struct Geometry {
  explicit Geometry(const ConvolutionProblem& problem)
      : is_turned(problem.direction == Direction::input_grad),
        in(images_of(is_turned ? problem.y : problem.x, problem.x_layout)),
        out(images_of(is_turned ? problem.x : problem.y, problem.x_layout)),
        top(is_turned ? 2 - problem.window.before[0] : problem.window.before[0]),
        left(is_turned ? 2 - problem.window.before[1] : problem.window.before[1]),
        tile_rows(divide_up(out.height, kSide)),
        tile_columns(divide_up(out.width, kSide)),
        tile_count(problem.x[0] * tile_rows * tile_columns),
        padded_outputs(round_up(out.channels, panel_width())),
        weight_stride(in.channels * padded_outputs + kSkew) {}

  Tiles tiles(int64_t first, int64_t count) const { return {first, count, tile_rows, tile_columns}; }

  bool is_turned;
  Images in;
  Images out;
  int64_t top;
  int64_t left;
  int64_t tile_rows;
  int64_t tile_columns;
  int64_t tile_count;
  int64_t padded_outputs;
  /// From the weights of one point to those of the next.
  int64_t weight_stride;
};

/// Takes the tiles a batch at a time: it transforms them, multiplies at each point, and for a convolution transforms
/// back. Threads take batches of their own while the weights are small. Larger weights should be read only once and by
/// one thread, so then the threads share each batch, and split its points.
class Convolution {
 public:
  explicit Convolution(const ConvolutionProblem& problem) : problem_(problem), geometry_(problem) {
    const int64_t weights = geometry_.in.channels * geometry_.out.channels;
    const bool is_gradient = problem.direction == Direction::weights_grad;
    shares_batches_ = weights > (is_gradient ? 64 * 64 : 128 * 128);
    const auto skewed = [](int64_t channels) { return channels % 128 == 0 ? channels + kSkew : channels; };
    in_stride_ = skewed(geometry_.in.channels);
    out_stride_ = skewed(geometry_.padded_outputs);
    const int64_t cached = kCachedFloats / kPoints / (in_stride_ + out_stride_) / kStripHeight * kStripHeight;
    workers_ = shares_batches_ ? 1 : threads_for(geometry_.tile_count, weights * kPoints / 8);
    const int64_t own_tiles = divide_up(geometry_.tile_count, workers_);
    const int64_t most = shares_batches_ ? 256 : std::max<int64_t>(cached, is_gradient || weights > 64 * 64 ? 48 : 24);
    const int64_t batches = divide_up(own_tiles, most);
    batch_ = std::min(most, round_up(divide_up(own_tiles, batches), kStripHeight));
    worker_floats_ = round_up(
        kPoints * (batch_ * (in_stride_ + out_stride_) + 2 * kSkew + (is_gradient ? geometry_.weight_stride : 0)), 16);
  }

  size_t scratch_bytes() const { return sizeof(float) * workers_ * worker_floats_; }

  void operator()(const Buffers& buffers) const {
    parallel_for(workers_, kWorthAThread, [&](Share share) {
      for (int64_t worker = share.begin; worker < share.end; ++worker) {
        const int64_t first = geometry_.tile_count * worker / workers_;
        const int64_t end = geometry_.tile_count * (worker + 1) / workers_;
        for (int64_t tile = first; tile < end; tile += batch_) {
          const Batch batch = batch_at(buffers, worker, tile, std::min(batch_, end - tile));
          problem_.direction == Direction::weights_grad ? correlate(buffers, batch, tile == first)
                                                        : convolve(buffers, batch);
        }
      }
    });
    if (problem_.direction == Direction::weights_grad) restore_weights(buffers);
  }

 private:
  struct Batch {
    int64_t first;
    int64_t count;
    Spectrum in;
    Spectrum out;
    /// The worker's sums for the gradient of the weights: for each point, [input channel][output channel].
    float* sums;
  };

  Batch batch_at(const Buffers& buffers, int64_t worker, int64_t first, int64_t count) const {
    const Spectrum in{static_cast<float*>(buffers.scratch) + worker * worker_floats_, in_stride_,
                      batch_ * in_stride_ + kSkew};
    const Spectrum out{in.data + kPoints * in.point_stride, out_stride_, batch_ * out_stride_ + kSkew};
    return {first, count, in, out, out.data + kPoints * out.point_stride};
  }

  template <class Body>
  void share_out(int64_t count, const Body& body) const {
    parallel_for(count, shares_batches_ ? kWorthAThread : 0, body);
  }

  void transform_inputs(const Buffers& buffers, const Batch& batch, Share part) const {
    transform_windows(buffers.in<float>(0), geometry_.in,
                      geometry_.tiles(batch.first + part.begin, part.end - part.begin), geometry_.top, geometry_.left,
                      batch.in.from_row(part.begin));
  }

  void convolve(const Buffers& buffers, const Batch& batch) const {
    const int64_t depth = geometry_.in.channels;
    share_out(batch.count, [&](Share part) { transform_inputs(buffers, batch, part); });
    share_out(kPoints, [&](Share points) {
      for (int64_t point = points.begin; point < points.end; ++point) {
        const float* weights = buffers.in<float>(1) + point * geometry_.weight_stride;
        const bool is_cached = kPoints * geometry_.weight_stride < kCachedFloats;
        const Lookahead next = is_cached || point + 1 == points.end
                                   ? Lookahead{}
                                   : Lookahead{weights + geometry_.weight_stride, 1, geometry_.weight_stride, 0};
        multiply_panels({batch.count,
                         geometry_.padded_outputs,
                         depth,
                         {batch.in.data + point * batch.in.point_stride, in_stride_},
                         {weights, panel_width(), depth * panel_width()},
                         batch.out.data + point * batch.out.point_stride,
                         out_stride_},
                        next);
      }
    });
    const Finish finish = problem_.epilogue.on(buffers);
    share_out(batch.count, [&](Share part) {
      restore_tiles(batch.out.from_row(part.begin), geometry_.out,
                    geometry_.tiles(batch.first + part.begin, part.end - part.begin), finish, buffers.out<float>());
    });
  }

  void correlate(const Buffers& buffers, const Batch& batch, bool is_first) const {
    const int64_t outputs = geometry_.out.channels;
    // The padding is multiplied and then ignored, but must not hold numbers that are slow to multiply.
    if (is_first && outputs < geometry_.padded_outputs) std::fill(batch.out.data, batch.sums, 0.0F);
    share_out(batch.count, [&](Share part) {
      transform_inputs(buffers, batch, part);
      transform_tiles(buffers.in<float>(1), geometry_.out,
                      geometry_.tiles(batch.first + part.begin, part.end - part.begin), batch.out.from_row(part.begin));
    });
    share_out(kPoints, [&](Share points) {
      for (int64_t point = points.begin; point < points.end; ++point) {
        float* sums = batch.sums + point * geometry_.weight_stride;
        multiply_panels({geometry_.in.channels,
                         geometry_.padded_outputs,
                         batch.count,
                         {batch.in.data + point * batch.in.point_stride, 1, in_stride_},
                         {batch.out.data + point * batch.out.point_stride, out_stride_, panel_width()},
                         sums,
                         geometry_.padded_outputs,
                         {is_first ? nullptr : sums, geometry_.padded_outputs}});
      }
    });
  }

  void restore_weights(const Buffers& buffers) const {
    float* total = batch_at(buffers, 0, 0, 0).sums;
    for (int64_t worker = 1; worker < workers_; ++worker) {
      const float* sums = batch_at(buffers, worker, 0, 0).sums;
      for (int64_t i = 0; i < kPoints * geometry_.weight_stride; ++i) total[i] += sums[i];
    }
    const int64_t inputs = geometry_.in.channels;
    parallel_for(geometry_.out.channels / kBlock, inputs * kBlock * kPoints, [&](Share blocks) {
      for (int64_t input = 0; input < inputs; ++input) {
        for (int64_t output = blocks.begin * kBlock; output < blocks.end * kBlock; output += kBlock) {
          float taps[kTaps][kBlock];
          restore_kernels(total + input * geometry_.padded_outputs + output, geometry_.weight_stride, kBlock, taps[0],
                          kBlock);
          for (int64_t lane = 0; lane < kBlock; ++lane) {
            for (int64_t tap = 0; tap < kTaps; ++tap)
              buffers.out<float>()[((output + lane) * inputs + input) * kTaps + tap] = taps[tap][lane];
          }
        }
      }
    });
  }

  ConvolutionProblem problem_;
  Geometry geometry_;
  bool shares_batches_;
  int64_t workers_;
  /// In tiles.
  int64_t batch_;
  int64_t in_stride_;
  int64_t out_stride_;
  int64_t worker_floats_;
};

/// Whether the problem has that form, and is large enough to pay for the transforms.
bool suits(const ConvolutionProblem& problem) {
  const ops::Window& window = problem.window;
  const Shape ones{1, 1};
  if (problem.x.size() != 4 || problem.weights[2] != 3 || problem.weights[3] != 3) return false;
  if (problem.groups != 1 || window.strides != ones || window.dilations != ones) return false;
  const Geometry geometry(problem);
  const auto [fewer, more] = std::minmax(geometry.in.channels, geometry.out.channels);
  const bool fills_tiles =
      4 * geometry.out.height * geometry.out.width >= 3 * geometry.tile_rows * geometry.tile_columns * kSide * kSide;
  // The weights grow fourfold, and enough tiles must share the cost of reading them.
  return fewer >= 16 && fewer % kBlock == 0 && more % kBlock == 0 && fills_tiles && geometry.tile_count >= 32 &&
         fewer * more <= 512 * 512;
}

void choose_layouts(ConvolutionProblem& problem) {
  if (problem.x_layout == Layout::channels_last(4)) return;
  // As oneDNN chooses for the convolutions around this one.
  problem.x_layout = problem.y_layout =
      panel_width() == 2 * kBlock ? Layout::channel_blocks(4, kBlock) : Layout::channels_last(4);
}

int64_t packed_weight_count(const ConvolutionProblem& problem) { return kPoints * Geometry(problem).weight_stride; }

Kernel make_weight_packer(const ConvolutionProblem& problem) {
  return {[geometry = Geometry(problem), width = panel_width()](const Buffers& buffers) {
    const int64_t inputs = geometry.in.channels;
    const int64_t outputs = geometry.out.channels;
    parallel_for(geometry.padded_outputs / width, inputs * width * kPoints, [&](Share panels) {
      constexpr int64_t kWidestPanel = 32;
      for (int64_t row = panels.begin * inputs; row < panels.end * inputs; ++row) {
        const int64_t input = row % inputs;
        const int64_t first = row / inputs * width;
        float taps[kTaps][kWidestPanel] = {};
        for (int64_t output = first; output < std::min(first + width, outputs); ++output) {
          const float* kernel =
              buffers.in<float>() + (geometry.is_turned ? input * outputs + output : output * inputs + input) * kTaps;
          for (int64_t tap = 0; tap < kTaps; ++tap)
            taps[tap][output - first] = kernel[geometry.is_turned ? kTaps - 1 - tap : tap];
        }
        transform_kernels(taps[0], kWidestPanel, width, buffers.out<float>() + row * width, geometry.weight_stride);
      }
    });
  }};
}

Kernel make_convolution(const ConvolutionProblem& problem) {
  const Convolution convolution(problem);
  return {convolution, convolution.scratch_bytes()};
}

}  // namespace

constinit const ConvolutionMethod winograd_method{
    .name = "winograd",
    .suits = suits,
    .choose_layouts = choose_layouts,
    .packed_weight_count = packed_weight_count,
    .make_weight_packer = make_weight_packer,
    .make_convolution = make_convolution,
    .has_epilogue = true,
    .may_overwrite_epilogue = true,
};

}  // namespace regraft::cpu
