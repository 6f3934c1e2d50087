#include "ops/pooling.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "array/dispatch.h"
#include "array/index_math.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/parallel.h"
#include "backends/cpu/pooling/maxima.h"
#include "base/limits.h"

namespace regraft::cpu {
namespace {

/// The cells that one window covers, along one axis or several taken together.
struct Cells {
  Shape offsets;
  /// What an average divides by.
  int64_t count;
};

/// Where the windows lie in one image. Trailing axes that are not pooled, such as channels, are its lanes.
class Windows {
 public:
  Windows(const Shape& x, const Shape& y, const ops::Pooling& how)
      : images(x[0] * x[1]),
        x_size(element_count({x.begin() + 2, x.end()})),
        y_size(element_count({y.begin() + 2, y.end()})) {
    const ops::Window window = how.window.resolved({x.begin() + 2, x.end()}, how.kernel);
    size_t last = how.kernel.size() - 1;
    const auto is_untouched = [&](size_t axis) {
      return how.kernel[axis] == 1 && window.strides[axis] == 1 && x[axis + 2] == y[axis + 2];
    };
    for (; last > 0 && is_untouched(last); --last) lanes *= x[last + 2];
    int64_t table_size = 1;
    for (size_t axis = 0; axis <= last; ++axis) {
      const int64_t stride = element_count({x.begin() + 3 + static_cast<ptrdiff_t>(axis), x.end()});
      std::vector<Cells>& windows = axis == last ? columns_ : rows_;
      const int64_t cells = std::min(how.kernel[axis], x[axis + 2]) + 8;
      table_size = element_count({axis == last ? 1 : table_size, y[axis + 2], cells});
      check_memory(element_count({table_size, sizeof(int64_t)}));
      std::vector<Cells> longer;
      for (const Cells& outer : windows) {
        for (int64_t position = 0; position < y[axis + 2]; ++position) {
          const Cells own = along_axis(how, window, axis, x[axis + 2], position);
          Cells& both = longer.emplace_back(Cells{{}, outer.count * own.count});
          for (const int64_t start : outer.offsets) {
            for (const int64_t offset : own.offsets) both.offsets.push_back(start + offset * stride);
          }
        }
      }
      windows = std::move(longer);
    }
    cost_ = kScalarCost * y_size * std::min(element_count(how.kernel), x_size);
  }

  /// Calls `begin(image)` for each image, and then `body(image, offset in y, row, column)` for each of its windows.
  template <class Begin, class Body>
  void for_each(const Begin& begin, const Body& body) const {
    parallel_for(images, cost_, [&](Range range) {
      for (int64_t image = range.begin; image < range.end; ++image) {
        begin(image);
        int64_t at = image * y_size;
        for (const Cells& row : rows_) {
          for (const Cells& column : columns_) body(image * x_size, std::exchange(at, at + lanes), row, column);
        }
      }
    });
  }

  bool has_empty_window() const {
    const auto is_empty = [](const Cells& cells) { return cells.offsets.empty(); };
    return std::ranges::any_of(rows_, is_empty) || std::ranges::any_of(columns_, is_empty);
  }

  int64_t images;
  int64_t x_size;
  int64_t y_size;
  int64_t lanes = 1;

 private:
  static Cells along_axis(const ops::Pooling& how, const ops::Window& window, size_t axis, int64_t size,
                          int64_t position) {
    const int64_t start = position * window.strides[axis] - window.before[axis];
    const int64_t gap = window.dilations[axis];
    const auto cells_before = [&](int64_t end) {
      return std::clamp<int64_t>(divide_up(end - start, gap), 0, how.kernel[axis]);
    };
    Shape offsets;
    for (int64_t k = cells_before(0); k < cells_before(size); ++k) offsets.push_back(start + k * gap);
    return {offsets, how.count_padding ? cells_before(size + window.after[axis]) : std::ssize(offsets)};
  }

  std::vector<Cells> rows_{{{0}, 1}};
  std::vector<Cells> columns_{{{0}, 1}};
  int64_t cost_;
};

void nothing(int64_t /*image*/) {}

/// Calls `use(offset in y, the image's start in x, the maximum's offset from there, the maximum)` for each output.
template <class T, class Begin, class Use>
void for_each_maximum(const Windows& windows, const T* x, const Begin& begin, const Use& use) {
  windows.for_each(begin, [&](int64_t image, int64_t at, const Cells& row, const Cells& column) {
    int64_t lane = 0;
    if constexpr (std::is_same_v<T, float>) {
      for (Maxima found; lane + Maxima::kLeastLanes <= windows.lanes;) {
        const int64_t count = find_maxima(x + image + lane, row.offsets, column.offsets, windows.lanes - lane, found);
        for (int64_t i = 0; i < count; ++i) use(at + lane + i, image, found.offsets[i] + lane + i, found.values[i]);
        lane += count;
      }
    }
    for (; lane < windows.lanes; ++lane) {
      const T* own = x + image + lane;
      int64_t best = row.offsets[0] + column.offsets[0];
      T largest = own[best];
      for (const int64_t start : row.offsets) {
        for (const int64_t offset : column.offsets) {
          const T value = own[start + offset];
          const bool wins = (value > largest) | std::isnan(value);
          largest = wins ? value : largest;
          best = wins ? start + offset : best;
        }
      }
      use(at + lane, image, best + lane, largest);
    }
  });
}

Windows windows_for_maxima(const KernelRequest& request, const Shape& y) {
  Windows windows(request.shape(), y, request.params<ops::Pooling>());
  if (windows.has_empty_window()) fail("a window lies wholly in the padding, so it has no maximum");
  if (windows.x_size > INT32_MAX) unsupported("an image of {} elements is too large to pool", windows.x_size);
  return windows;
}

template <bool GivesIndices>
Kernel make_max_pool(const KernelRequest& request) {
  return dispatch_number(request.dtype(), [&]<class T>(T) -> Kernel {
    return {[windows = windows_for_maxima(request, request.output_shape())](const Buffers& buffers) {
      auto* const y = buffers.out<std::conditional_t<GivesIndices, int64_t, T>>();
      for_each_maximum(windows, buffers.in<T>(), nothing, [y](int64_t at, int64_t, int64_t offset, T value) {
        y[at] = std::get < GivesIndices ? 1 : 0 > (std::pair(value, offset));
      });
    }};
  });
}

Kernel make_max_pool_grad(const KernelRequest& request) {
  return dispatch_float(request.dtype(), [&]<class T>(T) -> Kernel {
    return {[windows = windows_for_maxima(request, request.shape(1))](const Buffers& buffers) {
      const T* grad = buffers.in<T>(1);
      T* out = buffers.out<T>();
      const auto clear = [&](int64_t image) { std::fill_n(out + image * windows.x_size, windows.x_size, T{}); };
      for_each_maximum(windows, buffers.in<T>(), clear,
                       [=](int64_t at, int64_t image, int64_t offset, T) { out[image + offset] += grad[at]; });
    }};
  });
}

template <class T>
void add_scaled(T* __restrict sum, const T* __restrict term, T scale, int64_t lanes) {
  for (int64_t lane = 0; lane < lanes; ++lane) sum[lane] += term[lane] * scale;
}

Kernel make_avg_pool(const KernelRequest& request) {
  return dispatch_float(request.dtype(), [&]<class T>(T) -> Kernel {
    return {[windows = Windows(request.shape(), request.output_shape(), request.params<ops::Pooling>())](
                const Buffers& buffers) {
      windows.for_each(nothing, [&](int64_t image, int64_t at, const Cells& row, const Cells& column) {
        T* y = buffers.out<T>() + at;
        std::fill_n(y, windows.lanes, T{});
        for (const int64_t start : row.offsets) {
          for (const int64_t offset : column.offsets)
            add_scaled(y, buffers.in<T>() + image + start + offset, T{1}, windows.lanes);
        }
        const auto count = static_cast<T>(row.count * column.count);
        for (int64_t lane = 0; lane < windows.lanes; ++lane) y[lane] /= count;
      });
    }};
  });
}

Kernel make_avg_pool_grad(const KernelRequest& request) {
  return dispatch_float(request.dtype(), [&]<class T>(T) -> Kernel {
    return {[windows = Windows(request.output_shape(), request.shape(), request.params<ops::Pooling>())](
                const Buffers& buffers) {
      T* out = buffers.out<T>();
      const auto clear = [&](int64_t image) { std::fill_n(out + image * windows.x_size, windows.x_size, T{}); };
      windows.for_each(clear, [&](int64_t image, int64_t at, const Cells& row, const Cells& column) {
        const T share = 1 / static_cast<T>(row.count * column.count);
        for (const int64_t start : row.offsets) {
          for (const int64_t offset : column.offsets)
            add_scaled(out + image + start + offset, buffers.in<T>() + at, share, windows.lanes);
        }
      });
    }};
  });
}

constexpr KernelEntry kKernels[] = {
    {&ops::max_pool_op, make_max_pool<false>},    {&ops::max_pool_indices_op, make_max_pool<true>},
    {&ops::max_pool_grad_op, make_max_pool_grad}, {&ops::avg_pool_op, make_avg_pool},
    {&ops::avg_pool_grad_op, make_avg_pool_grad},
};

}  // namespace

KernelTable pooling_kernels() { return kKernels; }

}  // namespace regraft::cpu
