// 3x3 convolutions by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.
//
// It rounds differently from the direct sum, and ReLU, max pooling and Adam turn a lost zero or tie into a large error.
// So the direct sum is taken for repeated windows, for patterned filters, and for results that cancel.

#include <algorithm>
#include <atomic>

#include "array/index_math.h"
#include "backends/cpu/conv/method.h"
#include "backends/cpu/conv/winograd/direct.h"
#include "backends/cpu/conv/winograd/transforms.h"
#include "backends/cpu/matmul/microkernel.h"
#include "backends/cpu/parallel.h"

namespace regraft::cpu {
namespace {

using namespace winograd;

/// Keeps strides that are powers of two from falling into the same sets of the cache.
constexpr int64_t kSkew = 16;
/// The spectra of one batch of tiles should stay in the second-level cache.
constexpr int64_t kCachedFloats = 64 * 1024;

Images images_of(const Shape& shape) { return {shape[1], shape[2], shape[3]}; }

int64_t whole_vectors(int64_t channels) { return round_up(channels, panel_width() / 2); }

/// Packed weights are the panels of each point, and then 1 if a filter is patterned.
struct Packing {
  explicit Packing(const Geometry& geometry)
      : padded_outputs(round_up(geometry.out.channels, panel_width())),
        point_stride(geometry.in.channels * padded_outputs + kSkew),
        is_patterned(kPoints * point_stride) {}

  int64_t padded_outputs;
  int64_t point_stride;
  int64_t is_patterned;
};

/// Takes the tiles a batch at a time. Threads take batches of their own while the weights are small. Larger weights
/// should be read only once and by one thread, so then the threads share each batch, and split its points.
class Batches {
 public:
  struct Batch {
    Tiles tiles;
    bool is_workers_first;
    Spectrum in;
    Spectrum out;
    /// The worker's sums for the gradient of the weights: for each point, [input channel][output channel].
    float* sums;

    Tiles part(Range range) const { return {tiles.first + range.begin, range.end - range.begin}; }
  };

  /// Each worker gets room for `sums` at each point.
  Batches(const Geometry& geometry, bool is_gradient, int64_t sums, size_t& scratch_end)
      : tile_count_(geometry.tile_count()) {
    const int64_t weights = geometry.in.channels * geometry.out.channels;
    is_shared_ = weights > (is_gradient ? 64 * 64 : 128 * 128);
    const auto skewed = [](int64_t channels) { return channels % 128 == 0 ? channels + kSkew : channels; };
    in_stride_ = skewed(geometry.in.channels);
    out_stride_ = skewed(whole_vectors(geometry.out.channels));
    const int64_t cached = kCachedFloats / kPoints / (in_stride_ + out_stride_) / kTilesTogether * kTilesTogether;
    workers_ = is_shared_ ? 1 : threads_for(tile_count_, weights * kPoints / 8);
    const int64_t own_tiles = divide_up(tile_count_, workers_);
    const int64_t most = is_shared_ ? 264 : std::max<int64_t>(cached, is_gradient || weights > 64 * 64 ? 48 : 24);
    size_ = std::min(most, round_up(divide_up(own_tiles, divide_up(own_tiles, most)), kTilesTogether));
    worker_floats_ = round_up(kPoints * (size_ * (in_stride_ + out_stride_) + 2 * kSkew + sums), 16);
    memory_ = {scratch_end, workers_ * worker_floats_};
  }

  template <class Body>
  void for_each(void* scratch, const Body& body) const {
    parallel_for(workers_, kGrainSize, [&](Range range) {
      for (int64_t worker = range.begin; worker < range.end; ++worker) {
        const int64_t first = tile_count_ * worker / workers_;
        const int64_t end = tile_count_ * (worker + 1) / workers_;
        for (int64_t tile = first; tile < end; tile += size_)
          body(batch_of(scratch, worker, {tile, std::min(size_, end - tile)}, tile == first));
      }
    });
  }

  /// For the work of one batch.
  template <class Body>
  void parallelize(int64_t count, const Body& body) const {
    parallel_for(count, is_shared_ ? kGrainSize : 0, body);
  }

  /// Adds up the first `count` of all workers' sums.
  float* total(void* scratch, int64_t count) const {
    float* const total = batch_of(scratch, 0).sums;
    for (int64_t worker = 1; worker < workers_; ++worker)
      std::transform(total, total + count, batch_of(scratch, worker).sums, total, std::plus<>());
    return total;
  }

 private:
  Batch batch_of(void* scratch, int64_t worker, Tiles tiles = {}, bool is_first = false) const {
    const Spectrum in{memory_.in(scratch) + worker * worker_floats_, in_stride_, size_ * in_stride_ + kSkew};
    const Spectrum out{in.data + kPoints * in.point_stride, out_stride_, size_ * out_stride_ + kSkew};
    return {tiles, is_first, in, out, out.data + kPoints * out.point_stride};
  }

  int64_t tile_count_;
  bool is_shared_;
  int64_t workers_;
  /// In tiles.
  int64_t size_;
  int64_t in_stride_;
  int64_t out_stride_;
  int64_t worker_floats_;
  ScratchArray<float> memory_;
};

using Batch = Batches::Batch;

void convolve(const Geometry& geometry, const Batches& batches, const Batch& batch, const float* packed,
              TilePlan* plans, const Operands& operands) {
  const auto is_needed = [](const TilePlan& plan) { return plan.unique != 0 && plan.direct_from > 0; };
  if (std::ranges::none_of(std::span(plans + batch.tiles.first, batch.tiles.count), is_needed)) return;
  const Packing packing(geometry);
  const int64_t depth = geometry.in.channels;
  batches.parallelize(batch.tiles.count, [&](Range part) {
    transforms()->input(geometry, operands.x, batch.part(part), batch.in.from_row(part.begin));
  });
  if (2 * depth == panel_width() && geometry.out.channels == depth) {
    transforms()->multiply_vectors(batch.in, batch.tiles.count, packed, packing.point_stride);
    return transforms()->output(geometry, batch.in, batch.tiles, plans, operands);
  }
  batches.parallelize(kPoints, [&](Range points) {
    for (int64_t point = points.begin; point < points.end; ++point) {
      const float* weights = packed + point * packing.point_stride;
      const bool is_cached = kPoints * packing.point_stride < kCachedFloats;
      const PrefetchRegion next = is_cached || point + 1 == points.end
                                      ? PrefetchRegion{}
                                      : PrefetchRegion{weights + packing.point_stride, 1, packing.point_stride, 0};
      macrokernel({batch.tiles.count,
                   whole_vectors(geometry.out.channels),
                   depth,
                   {batch.in.data + point * batch.in.point_stride, batch.in.row_stride},
                   {weights, panel_width(), depth * panel_width()},
                   batch.out.data + point * batch.out.point_stride,
                   batch.out.row_stride},
                  next);
    }
  });
  batches.parallelize(batch.tiles.count, [&](Range part) {
    transforms()->output(geometry, batch.out.from_row(part.begin), batch.part(part), plans, operands);
  });
}

Kernel make_image_convolution(const Geometry& geometry, const Epilogue& epilogue) {
  size_t lasting = 0;
  const ScratchArray<TilePlan> plan_memory(lasting, geometry.tile_count());
  const ScratchArray<int32_t> next(lasting, geometry.batch * geometry.out.pixels());
  // The three steps take turns in the rest.
  size_t ends[] = {lasting, lasting, lasting};
  const RepeatFinder find_repeats = make_repeat_finder(geometry, ends[0]);
  const Batches batches(geometry, false, 0, ends[1]);
  const DirectConvolution sum_the_rest = make_direct_convolution(geometry, ends[2]);
  const auto run = [=, packing = Packing(geometry)](const Buffers& buffers) {
    const float* packed = buffers.in<float>(1);
    const Operands operands{buffers.in<float>(0), buffers.in<float>(2 + epilogue.operand_count()), epilogue.on(buffers),
                            buffers.out<float>()};
    TilePlan* const plans = plan_memory.in(buffers.scratch);
    find_repeats(operands.x, plans, next.in(buffers.scratch), buffers.scratch);
    if (packed[packing.is_patterned] != 0) {
      for (TilePlan& plan : std::span(plans, geometry.tile_count())) plan.direct_from = 0;
    }
    batches.for_each(buffers.scratch,
                     [&](const Batch& batch) { convolve(geometry, batches, batch, packed, plans, operands); });
    sum_the_rest(operands, plans, next.in(buffers.scratch), buffers.scratch);
  };
  return {run, std::ranges::max(ends)};
}

/// Sums the products of the two spectra over the tiles, and transforms the sums back.
class WeightsGradient {
 public:
  WeightsGradient(const Geometry& geometry, Kernel direct)
      : geometry_(geometry),
        packing_(geometry),
        // The sums of so many weights would leave the cache, and so few tiles are one batch that stays in it.
        goes_in_blocks_(geometry.tile_count() <= 64 && geometry.weight_count() > kTaps * 256 * 256),
        batches_(geometry, true, goes_in_blocks_ ? 0 : packing_.point_stride, end_),
        blocks_(end_, goes_in_blocks_ ? threads_for(block_count(), kGrainSize) * kPoints * kBlockStride : 0),
        cancelled_(end_, geometry.in.channels * geometry.out.channels),
        resolve_(make_cancellation_fixup(geometry, end_)),
        sum_all_(std::move(direct)) {}

  size_t scratch_bytes() const { return std::max(end_, sum_all_.scratch_bytes); }

  void operator()(const Buffers& buffers) const {
    const float* x = buffers.in<float>(0);
    const float* grad = buffers.in<float>(1);
    const bool is_done = !are_coarse(geometry_, x, grad) &&
                         (goes_in_blocks_ ? in_blocks(buffers) : as_a_whole(buffers)) &&
                         resolve_(x, grad, cancelled_.in(buffers.scratch), buffers.out<float>(), buffers.scratch);
    if (!is_done) sum_all_.run(buffers);
  }

 private:
  /// Some input and output channels, and where their sums lie.
  struct Block {
    int64_t first_input;
    int64_t inputs;
    int64_t first_output;
    int64_t outputs;
    Spectrum sums;
  };

  static constexpr int64_t kBlockInputs = 24;
  static constexpr int64_t kBlockOutputs = 64;
  static constexpr int64_t kBlockStride = kBlockInputs * kBlockOutputs + kSkew;

  int64_t blocks_down() const { return divide_up(geometry_.in.channels, kBlockInputs); }
  int64_t block_count() const { return blocks_down() * divide_up(geometry_.out.channels, kBlockOutputs); }

  void transform(const Buffers& buffers, const Batch& batch) const {
    // The padding is multiplied and then ignored, but must not hold numbers that are slow to multiply.
    if (batch.is_workers_first && geometry_.out.channels < whole_vectors(geometry_.out.channels))
      std::fill(batch.out.data, batch.sums, 0.0F);
    batches_.parallelize(batch.tiles.count, [&](Range part) {
      transforms()->input(geometry_, buffers.in<float>(0), batch.part(part), batch.in.from_row(part.begin));
      transforms()->output_grad(geometry_, buffers.in<float>(1), batch.part(part), batch.out.from_row(part.begin));
    });
  }

  static void correlate(const Batch& batch, int64_t point, const Block& block) {
    float* sums = block.sums.data + point * block.sums.point_stride;
    macrokernel(
        {block.inputs,
         whole_vectors(block.outputs),
         batch.tiles.count,
         {batch.in.data + point * batch.in.point_stride + block.first_input, 1, batch.in.row_stride},
         {batch.out.data + point * batch.out.point_stride + block.first_output, batch.out.row_stride, panel_width()},
         sums,
         block.sums.row_stride,
         {batch.is_workers_first ? nullptr : sums, block.sums.row_stride}});
  }

  // These return whether all is finite.

  bool inverse_transform(const Buffers& buffers, const Block& block) const {
    bool is_finite = true;
    for (int64_t input = 0; input < block.inputs; ++input) {
      for (int64_t output = 0; output < block.outputs; output += KernelBlock::kSize) {
        const int64_t count = std::min(KernelBlock::kSize, block.outputs - output);
        const KernelBlock kernels =
            transforms()->filter_grad(block.sums.from_row(input).data + output, block.sums.point_stride, count);
        is_finite &= kernels.is_finite;
        for (int64_t lane = 0; lane < count; ++lane) {
          const int64_t kernel =
              (block.first_output + output + lane) * geometry_.in.channels + block.first_input + input;
          for (int64_t tap = 0; tap < kTaps; ++tap)
            buffers.out<float>()[kernel * kTaps + tap] = kernels.taps[tap][lane];
          cancelled_.in(buffers.scratch)[kernel] = static_cast<uint16_t>(kernels.cancelled[lane]);
        }
      }
    }
    return is_finite;
  }

  bool as_a_whole(const Buffers& buffers) const {
    const int64_t inputs = geometry_.in.channels;
    const int64_t outputs = geometry_.out.channels;
    const auto at = [&](float* sums) { return Spectrum{sums, packing_.padded_outputs, packing_.point_stride}; };
    batches_.for_each(buffers.scratch, [&](const Batch& batch) {
      transform(buffers, batch);
      batches_.parallelize(kPoints, [&](Range points) {
        for (int64_t point = points.begin; point < points.end; ++point)
          correlate(batch, point, {0, inputs, 0, outputs, at(batch.sums)});
      });
    });
    const Spectrum total = at(batches_.total(buffers.scratch, kPoints * packing_.point_stride));
    std::atomic<bool> is_finite = true;
    parallel_for(inputs, outputs * kPoints, [&](Range rows) {
      if (!inverse_transform(buffers, {rows.begin, rows.end - rows.begin, 0, outputs, total.from_row(rows.begin)}))
        is_finite = false;
    });
    return is_finite;
  }

  bool in_blocks(const Buffers& buffers) const {
    std::atomic<bool> is_finite = true;
    batches_.for_each(buffers.scratch, [&](const Batch& batch) {
      transform(buffers, batch);
      batches_.parallelize(block_count(), [&](Range range) {
        const Spectrum sums{blocks_.in(buffers.scratch) + range.thread * kPoints * kBlockStride, kBlockOutputs,
                            kBlockStride};
        for (int64_t i = range.begin; i < range.end; ++i) {
          const int64_t input = i % blocks_down() * kBlockInputs;
          const int64_t output = i / blocks_down() * kBlockOutputs;
          const Block block{input, std::min(kBlockInputs, geometry_.in.channels - input), output,
                            std::min(kBlockOutputs, geometry_.out.channels - output), sums};
          for (int64_t point = 0; point < kPoints; ++point) correlate(batch, point, block);
          if (!inverse_transform(buffers, block)) is_finite = false;
        }
      });
    });
    return is_finite;
  }

  Geometry geometry_;
  Packing packing_;
  bool goes_in_blocks_;
  /// Of the scratch memory.
  size_t end_ = 0;
  Batches batches_;
  ScratchArray<float> blocks_;
  ScratchArray<uint16_t> cancelled_;
  CancellationFixup resolve_;
  Kernel sum_all_;
};

Kernel make_weights_gradient(const ConvolutionProblem& problem) {
  const WeightsGradient gradient(Geometry(problem), implicit_method.make_convolution(problem));
  return {gradient, gradient.scratch_bytes()};
}

/// Whether the problem has that form, and is large enough to pay for the transforms.
bool suits(const ConvolutionProblem& problem) {
  const ops::Window& window = problem.window;
  const Shape ones{1, 1};
  if (problem.x.size() != 4 || problem.weights[2] != 3 || problem.weights[3] != 3) return false;
  if (problem.groups != 1 || window.strides != ones || window.dilations != ones) return false;
  const Geometry geometry(problem);
  // Images and their pixels are numbered in 32 bits.
  if (std::max({geometry.batch, geometry.in.pixels(), geometry.out.pixels()}) > INT32_MAX / 2) return false;
  const auto [fewer, more] = std::minmax(geometry.in.channels, geometry.out.channels);
  const bool fills_tiles = 4 * geometry.out.pixels() >= 3 * geometry.tile_rows * geometry.tile_columns * kSide * kSide;
  // With few terms for each of many results, transforming the results is most of the work.
  if (problem.direction != Direction::weights_grad && geometry.in.channels < 24 && geometry.out.channels >= 32)
    return false;
  // The weights grow fourfold, and enough tiles must share the cost of reading them.
  return fewer >= 16 && fewer % kBlock == 0 && more % kBlock == 0 && fills_tiles && geometry.tile_count() >= 32 &&
         fewer * more <= 512 * 512;
}

Kernel make_weight_packer(const ConvolutionProblem& problem) {
  return {[geometry = Geometry(problem), width = panel_width()](const Buffers& buffers) {
    const Packing packing(geometry);
    const float* weights = buffers.in<float>();
    float* const packed = buffers.out<float>();
    const int64_t inputs = geometry.in.channels;
    parallel_for(packing.padded_outputs / width, inputs * width * kPoints, [&](Range panels) {
      constexpr int64_t kWidestPanel = 32;
      for (int64_t row = panels.begin * inputs; row < panels.end * inputs; ++row) {
        const int64_t first = row / inputs * width;
        float taps[kTaps][kWidestPanel] = {};
        for (int64_t output = first; output < std::min(first + width, geometry.out.channels); ++output) {
          for (int64_t tap = 0; tap < kTaps; ++tap)
            taps[tap][output - first] = weights[geometry.weight(output, row % inputs, tap)];
        }
        transforms()->filter(taps[0], kWidestPanel, width, packed + row * width, packing.point_stride);
      }
    });
    packed[packing.is_patterned] = has_patterned_filter(geometry, weights) ? 1 : 0;
  }};
}

}  // namespace

winograd::Geometry::Geometry(const ConvolutionProblem& problem)
    : is_flipped(problem.direction == Direction::input_grad),
      batch(problem.x[0]),
      in(images_of(is_flipped ? problem.y : problem.x)),
      out(images_of(is_flipped ? problem.x : problem.y)),
      top(is_flipped ? 2 - problem.window.before[0] : problem.window.before[0]),
      left(is_flipped ? 2 - problem.window.before[1] : problem.window.before[1]),
      tile_rows(divide_up(out.height, kSide)),
      tile_columns(divide_up(out.width, kSide)) {}

constinit const ConvolutionMethod winograd_method{
    .name = "winograd",
    .suits = suits,
    .choose_layouts = put_channels_last,
    .packed_weight_count =
        [](const ConvolutionProblem& problem) { return Packing(Geometry(problem)).is_patterned + 1; },
    .make_weight_packer = make_weight_packer,
    .make_convolution =
        [](const ConvolutionProblem& problem) {
          return problem.direction == Direction::weights_grad
                     ? make_weights_gradient(problem)
                     : make_image_convolution(Geometry(problem), problem.epilogue);
        },
    .has_epilogue = true,
    .may_overwrite_epilogue = true,
    .also_reads_plain_weights = true,
};

}  // namespace regraft::cpu
