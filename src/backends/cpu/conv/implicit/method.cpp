// The forward pass and the gradient of the input. The lanes of a vector are channels of the result, or, where a group
// has too few of those, pixels of one of its planes.
#include "backends/cpu/conv/method.h"

#include "backends/cpu/conv/implicit/problem.h"
#include "backends/cpu/conv/scratch.h"
#include "backends/cpu/parallel.h"

namespace regraft::cpu {
namespace implicit {
namespace {

/// Packed weights are [group, panel, channel of the source, tap, channel of the result in the panel].
struct Packing {
  explicit Packing(const Sliding& sliding)
      : width(std::min(sliding.results, sliding.kernel.panel_width)),
        panel_stride(sliding.sources * sliding.taps * width),
        group_stride(divide_up(sliding.results, width) * panel_stride),
        size(sliding.problem.groups * group_stride + sliding.kernel.lanes) {}

  int64_t offset(int64_t channel) const { return channel / width * panel_stride + channel % width; }

  int64_t width;
  int64_t panel_stride;
  int64_t group_stride;
  int64_t size;
};

Kernel make_packer(const Sliding& sliding) {
  const Packing packing(sliding);
  const int64_t groups = sliding.problem.groups;
  const int64_t taps = sliding.taps;
  const int64_t per_source = sliding.is_backward ? sliding.results * taps : taps;
  const int64_t per_result = sliding.is_backward ? taps : sliding.sources * taps;
  const auto copy_of = [&](int64_t first, int64_t panels, int64_t width) {
    return StridedCopy(
        sliding.problem.dtype, {groups, panels, sliding.sources, taps, width},
        {{sliding.sources * sliding.results * taps, packing.width * per_result, per_source, 1, per_result},
         first * per_result},
        {{packing.group_stride, packing.panel_stride, taps * packing.width, packing.width, 1}, packing.offset(first)});
  };
  const int64_t rest = sliding.results % packing.width;
  std::vector<StridedCopy> copies{copy_of(0, sliding.results / packing.width, packing.width)};
  if (rest > 0) copies.push_back(copy_of(sliding.results - rest, 1, rest));
  // Spare lanes are multiplied and then ignored, but must not hold numbers that are slow to multiply.
  const int64_t spare = rest > 0 ? packing.panel_stride : 0;
  return {[=, bytes = sliding.element_bytes](const Buffers& buffers) {
    auto* const packed = buffers.out<std::byte>();
    for (int64_t group = 1; spare > 0 && group <= groups; ++group)
      std::memset(packed + (group * packing.group_stride - spare) * bytes, 0, spare * bytes);
    std::memset(packed + groups * packing.group_stride * bytes, 0,
                (packing.size - groups * packing.group_stride) * bytes);
    for (const StridedCopy& copy : copies) copy(buffers.inputs[0], packed);
  }};
}

/// Whether the channels of neighbouring pixels can share a vector, in the result and in the packed weights.
bool merges_phases(const Sliding& sliding) {
  const bool are_adjacent = sliding.result_strides[sliding.kept_axes.back() + 2] == sliding.results;
  return sliding.is_backward && sliding.problem.groups == 1 && are_adjacent &&
         sliding.results < sliding.kernel.panel_width;
}

/// For each element of the result, in cycles.
double time_of(const Sliding& sliding, bool is_planar) {
  const bool merges = !is_planar && merges_phases(sliding);
  const std::vector<Axis> axes = sliding.axes(1, merges);
  const Axis& last = axes.back();
  auto terms = static_cast<double>(sliding.sources * sliding.taps);
  for (const Axis& axis : axes) terms /= static_cast<double>(axis.result_step);
  const int64_t lanes = sliding.kernel.lanes;
  if (is_planar) {
    const bool is_dense = last.result_step * last.result_stride == 1;
    const bool converts = sliding.problem.groups * sliding.results > 1;
    const double transposing = last.source_stride * last.source_step == 1 ? 0 : 0.6;
    // Its loads are not aligned.
    return 1.3 * terms * sliding.product_time(sliding.results, last.positions()) + (is_dense ? 0.2 : 1.5) +
           (converts ? 0.8 : 0) + transposing * terms / static_cast<double>(sliding.taps * sliding.results);
  }
  const int64_t columns = sliding.results * divide_up(last.result_step, std::ssize(last.phases));
  const int64_t stores = columns / lanes + columns % lanes / 4 + columns % lanes % 4;
  const bool is_dense = sliding.result_strides[1] == 1 || sliding.results == 1;
  return terms * sliding.product_time(lanes, columns) +
         (is_dense ? 5 * static_cast<double>(stores + 1) / static_cast<double>(columns) : 1.5);
}

/// One of `parts` nearly equal parts, which start at multiples of `unit`.
std::span<const Columns> part_of(std::span<const Columns> all, int64_t part, int64_t parts, int64_t unit) {
  const auto start = [&](int64_t i) { return std::min(round_up(std::ssize(all) * i / parts, unit), std::ssize(all)); };
  return {all.begin() + start(part), all.begin() + start(part + 1)};
}

class ImageConvolution {
 public:
  explicit ImageConvolution(const Sliding& sliding)
      : sliding_(sliding),
        packing_(sliding),
        is_planar_(time_of(sliding, true) < time_of(sliding, false)),
        boxes_(axes(), sliding.problem.dtype, sliding.sources, sliding.source_strides[1], is_planar_) {
    const int64_t lanes = sliding.kernel.lanes;
    const int64_t results = sliding.results;
    const double product =
        static_cast<double>(sliding.sources * results) *
        (is_planar_ ? sliding.product_time(results, 2 * lanes) : sliding.product_time(lanes, results));
    const int64_t groups = sliding.problem.groups;
    sharers_ = boxes_.cut(is_planar_ ? BoxCosts{product, 4 * static_cast<double>(lanes), groups, lanes}
                                     : BoxCosts{product, 16, groups, 1, divide_up(results, packing_.width)},
                          sliding.threads());
    items_ = boxes_.count() * groups * sharers_;
    threads_ = std::min<int64_t>(sliding.threads(), items_);
    int64_t widest = 1;
    for (const Phase& phase : boxes_.axes().back().phases) widest = std::max(widest, phase.width);
    for (const Axis& axis : boxes_.axes()) phases_ *= std::ssize(axis.phases);
    staged_ = {thread_bytes_, boxes_.staged_bytes()};
    pixels_ = {thread_bytes_, boxes_.positions_in_box()};
    terms_ = {thread_bytes_, sliding.sources * sliding.taps};
    channels_ = {thread_bytes_, is_planar_ ? results : 0};
    vectors_ = {thread_bytes_, is_planar_ ? boxes_.positions_in_box() : divide_up(results * widest, lanes)};
  }

  size_t scratch_bytes() const { return threads_ * thread_bytes_; }

  void operator()(const Buffers& buffers) const {
    const auto cost = static_cast<int64_t>(sliding_.problem.flops() / 16) / items_;
    const int64_t round = round_up(items_per_round(cost), threads_);
    for (int64_t first = 0; first < items_; first += round) {
      if (first > 0) allow_interrupt();
      const int64_t count = std::min(round, items_ - first);
      parallel_for(threads_, kGrainSize, [&](Range threads) {
        void* const scratch = static_cast<std::byte*>(buffers.scratch) + threads.begin * thread_bytes_;
        for (int64_t item = count * threads.begin / threads_; item < count * threads.end / threads_; ++item)
          convolve_box(buffers, first + item, scratch);
      });
    }
  }

 private:
  std::vector<Axis> axes() const {
    std::vector<Axis> axes = sliding_.axes(packing_.width, !is_planar_ && merges_phases(sliding_));
    if (!is_planar_ && sliding_.has_dense_lines()) axes.back().keep_windows_whole();
    return axes;
  }

  void convolve_box(const Buffers& buffers, int64_t item, void* scratch) const {
    // A thread that shares boxes keeps to its own weights.
    const int64_t groups = sliding_.problem.groups;
    const int64_t group = item % groups;
    const int64_t sharer = item / (items_ / sharers_);
    Position origin;
    boxes_.find_origin(item % (items_ / sharers_) / groups, origin);
    const int64_t bytes = sliding_.element_bytes;
    std::byte* const staged = staged_.in(scratch);
    boxes_.stage(buffers.in<std::byte>(0) + group * sliding_.sources * sliding_.source_strides[1] * bytes, origin,
                 staged);

    IndirectMatmul matmul{staged, buffers.in<std::byte>(1) + group * packing_.group_stride * bytes, buffers.outputs[0]};
    if (is_planar_) std::swap(matmul.a, matmul.b);
    matmul.epilogue = sliding_.problem.epilogue.on(buffers);
    if (matmul.epilogue.bias) matmul.epilogue.bias += group * sliding_.results;
    const int64_t start = group * sliding_.results * sliding_.result_strides[1];
    for (int64_t phase = 0; phase < phases_; ++phase) convolve_phase(matmul, phase, origin, start, sharer, scratch);
  }

  /// `index` numbers the combinations of the axes' phases, and `start` is where the group lies in the result.
  void convolve_phase(IndirectMatmul matmul, int64_t index, const Position& origin, int64_t start, int64_t sharer,
                      void* scratch) const {
    OffsetTable pixels(pixels_.in(scratch));
    OffsetTable terms(terms_.in(scratch));
    terms.add_axis(sliding_.sources, {boxes_.staged_channel_stride(), sliding_.taps * packing_.width});
    const std::vector<Axis>& axes = boxes_.axes();
    int64_t count = 0;
    int64_t width = 1;
    for (int64_t i = 0, later = phases_; i < std::ssize(axes); ++i) {
      const Axis& axis = axes[i];
      later /= std::ssize(axis.phases);
      const Phase& phase = axis.phases[index / later % std::ssize(axis.phases)];
      count = std::min(axis.box, phase.positions - origin[i]);
      if (count <= 0) return;
      width = phase.width;
      start += (phase.result + origin[i] * axis.result_step) * axis.result_stride;
      terms.add_taps(axis, phase, origin[i]);
      if (!is_planar_ || i + 1 < std::ssize(axes))
        pixels.add_axis(count, {axis.staged_step() * axis.staged_stride, axis.result_step * axis.result_stride});
    }

    const int64_t lanes = sliding_.kernel.lanes;
    const int64_t results = sliding_.results;
    const int64_t channel_stride = results == 1 ? 1 : sliding_.result_strides[1];
    Columns* const vectors = vectors_.in(scratch);
    Columns* end = vectors;
    if (is_planar_) {
      terms.swap();
      matmul.has_bias_by_row = true;
      matmul.column_stride = axes.back().result_step * axes.back().result_stride;
      for (const Offsets& line : pixels.entries())
        end = cut_into_vectors(line, count, lanes, matmul.column_stride, end);
      Offsets* const channels = channels_.in(scratch);
      for (int64_t i = 0; i < results; ++i) channels[i] = {packing_.offset(i), start + i * channel_stride};
      matmul.rows = {channels, channels + results};
      matmul.vectors = {vectors, end};
    } else {
      matmul.column_stride = channel_stride;
      for (int64_t i = 0; i < results; i += packing_.width) {
        end = cut_into_vectors({packing_.offset(i), start + i * channel_stride},
                               width * std::min(packing_.width, results - i), lanes, channel_stride, end);
      }
      matmul.rows = pixels.entries();
      matmul.vectors = part_of({vectors, end}, sharer, sharers_, divide_up(packing_.width, lanes));
      if (matmul.epilogue.bias) matmul.epilogue.bias += (matmul.vectors.data() - vectors) * lanes;
    }
    matmul.terms = terms.entries();
    sliding_.kernel.multiply(matmul);
  }

  Sliding sliding_;
  Packing packing_;
  bool is_planar_;
  Boxes boxes_;
  int64_t sharers_;
  int64_t items_;
  int64_t threads_;
  int64_t phases_ = 1;
  // Each thread has these.
  size_t thread_bytes_ = 0;
  ScratchArray<std::byte> staged_;
  ScratchArray<Offsets> pixels_;
  ScratchArray<Offsets> terms_;
  ScratchArray<Offsets> channels_;
  ScratchArray<Columns> vectors_;
};

/// Staging reads any order of axes, so operands stay as they are. The result is laid out to suit the lanes.
void choose_layouts(ConvolutionProblem& problem) {
  const int rank = static_cast<int>(problem.x.size());
  for (Layout* layout : {&problem.x_layout, &problem.y_layout}) {
    if (!layout->is_plain()) *layout = Layout::channels_last(rank);
  }
  if (problem.direction == Direction::weights_grad) return;
  Layout& result = problem.direction == Direction::forward ? problem.y_layout : problem.x_layout;
  result = Layout::plain(rank);
  const double planar = time_of(Sliding(problem), true);
  result = Layout::channels_last(rank);
  if (planar < time_of(Sliding(problem), false)) result = Layout::plain(rank);
}

Kernel make_convolution(const ConvolutionProblem& problem) {
  const Sliding sliding(problem);
  if (problem.direction == Direction::weights_grad) return make_weights_gradient(sliding);
  const ImageConvolution convolution(sliding);
  return {convolution, convolution.scratch_bytes()};
}

}  // namespace
}  // namespace implicit

constinit const ConvolutionMethod implicit_method{
    .name = "implicit_gemm",
    .suits = [](const ConvolutionProblem&) { return true; },
    .choose_layouts = implicit::choose_layouts,
    .packed_weight_count =
        [](const ConvolutionProblem& problem) { return implicit::Packing(implicit::Sliding(problem)).size; },
    .make_weight_packer =
        [](const ConvolutionProblem& problem) { return implicit::make_packer(implicit::Sliding(problem)); },
    .make_convolution = implicit::make_convolution,
    .has_epilogue = true,
    .has_activation = true,
    .may_overwrite_epilogue = true,
};

}  // namespace regraft::cpu
