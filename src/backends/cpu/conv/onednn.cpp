#include "backends/cpu/conv/onednn.h"

#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <dnnl.hpp>
#include <optional>
#include <utility>

#include "array/index_math.h"
#include "backends/cpu/parallel.h"

namespace regraft::cpu {
namespace {

using Description = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;

constexpr auto kFloat = dnnl::memory::data_type::f32;

/// oneDNN's GEMM points the stack pointer at a buffer on the heap, so a signal's handler would overwrite what lies
/// below. While this lives, signals wait. OpenMP's other threads have no use for them, and go on blocking them.
class SignalsHeld {
 public:
  SignalsHeld() {
    sigset_t held;
    sigfillset(&held);
    for (const int fault : {SIGBUS, SIGFPE, SIGILL, SIGSEGV}) sigdelset(&held, fault);
    pthread_sigmask(SIG_BLOCK, &held, &saved_);
    parallel_for(granted_threads(thread_count()), kGrainSize,
                 [&](Range) { pthread_sigmask(SIG_BLOCK, &held, nullptr); });
  }
  SignalsHeld(const SignalsHeld&) = delete;
  SignalsHeld& operator=(const SignalsHeld&) = delete;
  ~SignalsHeld() { pthread_sigmask(SIG_SETMASK, &saved_, nullptr); }

 private:
  sigset_t saved_{};
};

const dnnl::engine& engine() {
  // Never destroyed, since a compiled function may outlive any static object.
  static const auto* const cpu = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *cpu;
}

/// Calls oneDNN, whose exceptions are not ours.
template <class Body>
auto translating_errors(const Body& body) {
  try {
    return body();
  } catch (const dnnl::error& error) {
    fail(error.status == dnnl_out_of_memory ? Error::Kind::memory : Error::Kind::unsupported, "oneDNN {}",
         error.what());
  }
}

Description describe(const Shape& shape, const Layout& layout) {
  constexpr Tag kBlocksOf8[] = {Tag::aBc8b, Tag::aBcd8b, Tag::aBcde8b};
  constexpr Tag kChannelsLast[] = {Tag::acb, Tag::acdb, Tag::acdeb};
  constexpr Tag kPlain[] = {Tag::abc, Tag::abcd, Tag::abcde, Tag::abcdef};
  return {shape, kFloat,
          (layout.block != 0   ? kBlocksOf8
           : layout.is_plain() ? kPlain
                               : kChannelsLast)[shape.size() - 3]};
}

Description plain(const Shape& shape) { return describe(shape, Layout::plain(static_cast<int>(shape.size()))); }
Description any(const Shape& shape) { return {shape, kFloat, Tag::any}; }

Shape grouped_weights(const ConvolutionProblem& problem) {
  Shape shape = problem.weights;
  if (problem.groups == 1) return shape;
  shape[0] /= problem.groups;
  shape.insert(shape.begin(), problem.groups);
  return shape;
}

/// oneDNN would share even the smallest convolution among the whole team. It must plan and run with the same one.
int team_for(const ConvolutionProblem& problem) { return problem.flops() / 8 < 2 * kGrainSize ? 1 : thread_count(); }

/// An implementation of a problem, and how it wants its tensors.
struct Plan {
  dnnl::primitive_desc implementation;
  Description x;
  Description weights;
  Description y;
};

/// Version 2 wants an operation's description made first, and version 3 takes the same arguments directly.
template <class Primitive, class... Arguments>
typename Primitive::primitive_desc find_implementation(const dnnl::convolution_forward::primitive_desc* forward,
                                                       const Arguments&... arguments) {
  // A scratchpad of our own is planned with the rest, and lets several threads run one primitive.
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  constexpr bool kIsForward = std::is_same_v<Primitive, dnnl::convolution_forward>;
#if DNNL_VERSION_MAJOR >= 3
  if constexpr (kIsForward) return {engine(), arguments..., attributes};
  if constexpr (!kIsForward) return {engine(), arguments..., *forward, attributes};
#else
  if constexpr (kIsForward) return {typename Primitive::desc(arguments...), attributes, engine()};
  if constexpr (!kIsForward) return {typename Primitive::desc(arguments...), attributes, engine(), *forward};
#endif
}

Plan make_plan(const ConvolutionProblem& problem, const Description& x, const Description& y) {
  const ThreadScope team(team_for(problem));
  const ops::Window& window = problem.window;
  Shape dilations = window.dilations;
  for (int64_t& dilation : dilations) --dilation;
  const Description weights = any(grouped_weights(problem));
  const Description bias = problem.epilogue.bias ? Description({problem.y[1]}, kFloat, Tag::a) : Description();
  constexpr auto kDirect = dnnl::algorithm::convolution_direct;

  const auto forward =
      find_implementation<dnnl::convolution_forward>(nullptr, dnnl::prop_kind::forward_training, kDirect, x, weights,
                                                     bias, y, window.strides, dilations, window.before, window.after);
  if (problem.direction == Direction::forward)
    return {forward, forward.src_desc(), forward.weights_desc(), forward.dst_desc()};
  if (problem.direction == Direction::input_grad) {
    const auto found = find_implementation<dnnl::convolution_backward_data>(
        &forward, kDirect, x, weights, y, window.strides, dilations, window.before, window.after);
    return {found, found.diff_src_desc(), found.weights_desc(), found.diff_dst_desc()};
  }
  const auto found = find_implementation<dnnl::convolution_backward_weights>(
      &forward, kDirect, x, weights, y, window.strides, dilations, window.before, window.after);
  return {found, found.src_desc(), found.diff_weights_desc(), found.diff_dst_desc()};
}

Plan plan_in_layouts(const ConvolutionProblem& problem) {
  return translating_errors(
      [&] { return make_plan(problem, describe(problem.x, problem.x_layout), describe(problem.y, problem.y_layout)); });
}

Plan plan_freely(const ConvolutionProblem& problem) {
  return translating_errors([&] { return make_plan(problem, any(problem.x), any(problem.y)); });
}

bool is_direct(const Plan& plan) {
  const std::string_view name = plan.implementation.impl_info_str();
  return name.starts_with("jit") || name.starts_with("brg");
}

std::optional<Layout> layout_of(const Description& description, const Shape& shape) {
  const int rank = static_cast<int>(shape.size());
  for (const Layout& layout : {Layout::channel_blocks(rank, 8), Layout::channels_last(rank), Layout::plain(rank)}) {
    if ((layout.block == 0 || shape[1] % layout.block == 0) && describe(shape, layout) == description) return layout;
  }
  return std::nullopt;
}

/// A kernel made of primitives, whose operands are inputs, the output, or pieces of the scratch memory.
class PrimitiveSequence {
 public:
  struct Operand {
    enum class In : uint8_t { input, output, scratch } in;
    /// The input's number, or the offset.
    size_t at;
    Description description;
  };

  static Operand input(size_t index, const Description& description) {
    return {Operand::In::input, index, description};
  }
  static Operand output(const Description& description) { return {Operand::In::output, 0, description}; }

  Operand temporary(const Description& description) {
    return {Operand::In::scratch,
            std::exchange(scratch_bytes_, scratch_bytes_ + round_up(static_cast<int64_t>(description.get_size()), 64)),
            description};
  }

  void add(const dnnl::primitive_desc_base& implementation, std::vector<std::pair<int, Operand>> operands) {
    const Description scratchpad = implementation.scratchpad_desc();
    if (scratchpad.get_size() > 0) operands.emplace_back(DNNL_ARG_SCRATCHPAD, temporary(scratchpad));
    calls_.push_back({dnnl::primitive(implementation.get()), std::move(operands)});
  }

  void add_reorder(const Operand& from, const Operand& to) {
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    add(dnnl::reorder::primitive_desc(engine(), from.description, engine(), to.description, attributes),
        {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}});
  }

  /// The operand in the wanted form, converted if it is not.
  Operand as(const Operand& given, const Description& wanted) {
    if (given.description == wanted) return given;
    Operand converted = temporary(wanted);
    add_reorder(given, converted);
    return converted;
  }

  Kernel kernel() const { return {*this, scratch_bytes_}; }

  void operator()(const Buffers& buffers) const {
    thread_local const dnnl::stream stream(engine());
    const ThreadScope team(threads_);
    translating_errors([&] {
      for (const Call& call : calls_) {
        std::unordered_map<int, dnnl::memory> arguments;
        for (const auto& [role, operand] : call.operands)
          arguments.emplace(role, dnnl::memory(operand.description, engine(), address(operand, buffers)));
        call.primitive.execute(stream, arguments);
      }
    });
  }

 private:
  struct Call {
    dnnl::primitive primitive;
    std::vector<std::pair<int, Operand>> operands;
  };

  static void* address(const Operand& operand, const Buffers& buffers) {
    if (operand.in == Operand::In::input) return const_cast<void*>(buffers.inputs[operand.at]);
    return operand.in == Operand::In::output ? buffers.outputs[0]
                                             : static_cast<std::byte*>(buffers.scratch) + operand.at;
  }

  int threads_ = thread_count();
  std::vector<Call> calls_;
  size_t scratch_bytes_ = 0;
};

/// Runs `plan` on tensors that come and go in the forms of `given`.
Kernel make_sequence(const ConvolutionProblem& problem, const Plan& plan, const Plan& given) {
  struct Role {
    int argument;
    Description Plan::*tensor;
  };
  // The two inputs and the output, by direction.
  constexpr Role kRoles[3][3] = {
      {{DNNL_ARG_SRC, &Plan::x}, {DNNL_ARG_WEIGHTS, &Plan::weights}, {DNNL_ARG_DST, &Plan::y}},
      {{DNNL_ARG_DIFF_DST, &Plan::y}, {DNNL_ARG_WEIGHTS, &Plan::weights}, {DNNL_ARG_DIFF_SRC, &Plan::x}},
      {{DNNL_ARG_SRC, &Plan::x}, {DNNL_ARG_DIFF_DST, &Plan::y}, {DNNL_ARG_DIFF_WEIGHTS, &Plan::weights}},
  };
  const Role* roles = kRoles[static_cast<int>(problem.direction)];
  const ThreadScope team(team_for(problem));
  return translating_errors([&] {
    PrimitiveSequence sequence;
    std::vector<std::pair<int, PrimitiveSequence::Operand>> operands;
    for (size_t i = 0; i < 2; ++i) {
      operands.emplace_back(roles[i].argument,
                            sequence.as(PrimitiveSequence::input(i, given.*roles[i].tensor), plan.*roles[i].tensor));
    }
    if (problem.epilogue.bias)
      operands.emplace_back(DNNL_ARG_BIAS, PrimitiveSequence::input(2, plan.implementation.weights_desc(1)));
    const PrimitiveSequence::Operand output = PrimitiveSequence::output(given.*roles[2].tensor);
    const bool is_in_place = output.description == plan.*roles[2].tensor;
    const PrimitiveSequence::Operand result = is_in_place ? output : sequence.temporary(plan.*roles[2].tensor);
    operands.emplace_back(roles[2].argument, result);
    sequence.add(plan.implementation, operands);
    if (!is_in_place) sequence.add_reorder(result, output);
    Kernel kernel = sequence.kernel();
    if (is_direct(plan)) return kernel;
    kernel.run = [sequence](const Buffers& buffers) {
      const SignalsHeld held;
      sequence(buffers);
    };
    return kernel;
  });
}

/// The layouts that this processor convolves fastest in, among those that need no padding.
void choose_layouts(ConvolutionProblem& problem) {
  // With AVX-512, oneDNN asks for blocks of 16, which many networks' channels do not fill. Channels last is as fast.
  const Plan plan = plan_freely(problem);
  const std::optional<Layout> x = layout_of(plan.x, problem.x);
  const std::optional<Layout> y = layout_of(plan.y, problem.y);
  const Layout fallback = Layout::channels_last(static_cast<int>(problem.x.size()));
  problem.x_layout = x && y ? *x : fallback;
  problem.y_layout = x && y ? *y : fallback;
}

int64_t packed_weight_count(const ConvolutionProblem& problem) {
  return static_cast<int64_t>(plan_in_layouts(problem).weights.get_size() / sizeof(float));
}

Kernel make_weight_packer(const ConvolutionProblem& problem) {
  const Description packed = plan_in_layouts(problem).weights;
  return translating_errors([&] {
    PrimitiveSequence sequence;
    sequence.add_reorder(PrimitiveSequence::input(0, plain(grouped_weights(problem))),
                         PrimitiveSequence::output(packed));
    return sequence.kernel();
  });
}

/// For the weights of a strided 1x1 convolution with channels last, oneDNN 2.6 gathers the pixels a whole vector of
/// channels apart, in scratch memory that it sized for their true number.
bool would_overrun_scratch(const ConvolutionProblem& problem) {
  constexpr int64_t kWidestVector = 16;
  return problem.direction == Direction::weights_grad && problem.x_layout.block == 0 && problem.x[1] < kWidestVector &&
         element_count(problem.weights) == problem.x[1] * problem.y[1] && element_count(problem.window.strides) > 1;
}

Kernel make_convolution(const ConvolutionProblem& problem) {
  const Plan plan = plan_in_layouts(problem);
  Plan given = plan;
  if (problem.direction == Direction::weights_grad) given.weights = plain(grouped_weights(problem));
  return make_sequence(problem, would_overrun_scratch(problem) ? plan_freely(problem) : plan, given);
}

}  // namespace

void onednn::multiply(const MatmulShape& shape, const float* a, const float* b, Matrix start, float* c) {
  const auto [m, n, k, transpose_a, transpose_b] = shape;
  for (int64_t row = 0; start.data && start.data != c && row < m; ++row)
    std::copy_n(start.from(row, 0).data, n, c + row * n);
  constexpr int64_t kBlockDepth = 384;
  const int64_t round = shape.depth_of_round(kBlockDepth);
  for (int64_t k0 = 0; k0 < k; k0 += round) {
    if (k0 > 0) allow_interrupt();
    // Vectors have kernels of their own.
    std::optional<SignalsHeld> held;
    if (m > 1 && n > 1) held.emplace();
    dnnl::sgemm(transpose_a ? 'T' : 'N', transpose_b ? 'T' : 'N', m, n, std::min(round, k - k0), 1,
                shape.a(a).from(0, k0).data, transpose_a ? m : k, shape.b(b).from(k0, 0).data, transpose_b ? k : n,
                start.data || k0 > 0 ? 1 : 0, c, n);
  }
}

bool onednn::has_direct_kernel(ConvolutionProblem problem) {
  choose_layouts(problem);
  return is_direct(plan_in_layouts(problem));
}

bool onednn::is_fast_at(ConvolutionProblem problem) {
  choose_layouts(problem);
  // Without AVX-512, its kernels for channels last are no faster than ours, which have an epilogue.
  return is_direct(plan_in_layouts(problem)) && (problem.x_layout.block != 0 || panel_width() > 16);
}

Kernel onednn::make_untuned_convolution(const ConvolutionProblem& problem) {
  return make_sequence(problem, plan_freely(problem),
                       {{}, plain(problem.x), plain(grouped_weights(problem)), plain(problem.y)});
}

// Its ReLU would turn NaN into 0, so it is given no epilogue.
constinit const ConvolutionMethod onednn_method{
    .name = "onednn",
    .suits = [](const ConvolutionProblem&) { return true; },
    .choose_layouts = choose_layouts,
    .packed_weight_count = packed_weight_count,
    .make_weight_packer = make_weight_packer,
    .make_convolution = make_convolution,
};

}  // namespace regraft::cpu
