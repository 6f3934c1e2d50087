// Recurrent layers. The usual ones become the core op; the rest become a loop over the same equations.
#include <algorithm>
#include <map>
#include <optional>

#include "formats/keras/lower/common.h"

namespace regraft::keras {
namespace {

using namespace ops;

/// An RNN holds a cell or a stack of them. The other classes have their cell's options themselves.
template <class View>
std::vector<View> cells_of(const View& layer) {
  if (layer.op() != "RNN") return {layer};
  if (layer.word("cell") != "StackedRNNCells") return {layer.part("cell")};
  std::vector<View> cells;
  for (std::string part; layer.has(part = text("cell/cells/{}", cells.size()));) cells.push_back(layer.part(part));
  if (cells.empty()) fail("it has no cells");
  return cells;
}

RecurrentCell kind_of(const Config& cell) {
  if (cell.op().find("LSTM") != std::string::npos) return RecurrentCell::lstm;
  if (cell.op().starts_with("GRU")) return RecurrentCell::gru;
  if (cell.op().starts_with("SimpleRNN")) return RecurrentCell::simple;
  unsupported("{} is not a recurrent layer or cell", quote(cell.op()));
}

size_t state_count(const Config& layer) {
  size_t count = 0;
  for (const Config& cell : cells_of(layer)) count += kind_of(cell) == RecurrentCell::lstm ? 2 : 1;
  return count;
}

size_t returned_states(const Config& layer) { return layer.flag("return_state") ? state_count(layer) : 0; }

Weights weights_of(const Config& layer) {
  Weights weights;
  std::map<std::string, int> counts;
  for (const Config& cell : cells_of(layer)) {
    std::string group = layer.prefix() + "cell/";
    if (layer.has("cell/cells/0")) group += text("cells/{}/", name_in_archive(cell.op(), counts[cell.op()]++));
    const bool trains =
        layer.flag("trainable", true) && layer.flag("cell/trainable", true) && cell.flag("trainable", true);
    for (const Weight& weight : with_bias(cell, {{"kernel"}, {"recurrent_kernel"}}))
      weights.push_back({cell.prefix() + weight.name, group, trains});
  }
  return weights;
}

/// Time comes first, and runs as it does in the input.
struct Sequence {
  Tensor values;
  /// [steps, batch], or null.
  Tensor mask;
  bool reverse;
};

struct CellOutputs {
  /// A masked step repeats the one before it. Until one counts, they are unspecified.
  Tensor values;
  Tensors states;
};

class Cells {
 public:
  explicit Cells(Call cell)
      : n_(std::move(cell)),
        kind_(kind_of(n_)),
        gates_(gate_count(kind_)),
        kernel_(n_.weight("kernel")),
        recurrent_kernel_(n_.weight("recurrent_kernel")),
        resets_after_(kind_ == RecurrentCell::gru && n_.flag("reset_after")) {
    const std::string_view size = n_.whichever({"units", "filters"});
    expect_size(recurrent_kernel_, -1, gates_ * n_.integer(size), size);
    if (n_.flag("use_bias", true)) bias_ = with_rank(n_.weight("bias"), resets_after_ ? 2 : 1, "the bias");
  }

  /// Without `states`, from zeros.
  CellOutputs run(Sequence sequence, Tensors states) const {
    Tensor& x = sequence.values;
    x = to_tensor(n_.graph(), with_rank(x, kernel_.rank() + 1), kernel_.dtype());
    if (!drops_for_each_gate()) x = drop_inputs(x);
    for (Tensor& state : states) state = to_tensor(n_.graph(), state, x.dtype());
    const std::optional<Activation> gate = core_activation("recurrent_activation", "sigmoid");
    const std::optional<Activation> candidate = core_activation("activation", "linear");
    const bool drops_states = n_.is_training() && n_.number("recurrent_dropout", 0) > 0;
    if (is_convolutional() || !gate || !candidate || drops_states || drops_for_each_gate())
      return run_loop(sequence, states);
    RecurrentInputs inputs = with_keras_weights(kind_, x, kernel_, recurrent_kernel_, bias_);
    states.resize(2);
    std::tie(inputs.hidden, inputs.memory, inputs.mask) = std::tuple(states[0], states[1], sequence.mask);
    const auto [values, hidden, memory] =
        recurrent(inputs, {kind_, sequence.reverse, *gate, *candidate, *candidate, {}, resets_after_});
    return {values, memory ? Tensors{hidden, memory} : Tensors{hidden}};
  }

 private:
  bool is_convolutional() const { return kernel_.rank() > 2; }

  /// Whether Keras 2 takes the path that it has for cuDNN, which it does on any device.
  bool suits_cudnn() const {
    return n_.is_keras2() && (n_.op() == "LSTM" || (n_.op() == "GRU" && resets_after_)) &&
           (n_.version() >= Version{2, 4} || n_.integer("implementation", 2) == 2) &&
           n_.word("activation", "linear") == "tanh" && n_.word("recurrent_activation", "sigmoid") == "sigmoid" &&
           n_.number("recurrent_dropout", 0) == 0 && !n_.flag("unroll") && n_.flag("use_bias", true);
  }

  bool drops_for_each_gate() const {
    return n_.is_training() && n_.number("dropout", 0) > 0 && gates_ > 1 && !suits_cudnn() &&
           (is_convolutional() || n_.number("recurrent_dropout", 0) > 0 || n_.integer("implementation", 2) == 1);
  }

  /// Only the path for cuDNN drops other inputs at each step.
  Tensor drop_inputs(Tensor x) const {
    return drop_out(n_, x, n_.number("dropout", 0), dims_between(x, suits_cudnn() ? 0 : 1, x.rank()));
  }

  std::optional<Activation> core_activation(std::string_view option, const char* fallback) const {
    using Kind = Activation::Kind;
    const std::pair<std::string_view, Activation> known[] = {
        {"sigmoid", {Kind::sigmoid}},   {"tanh", {Kind::tanh}},
        {"relu", {Kind::relu}},         {"softsign", {Kind::softsign}},
        {"softplus", {Kind::softplus}}, {"elu", {Kind::elu, 1}},
        {"linear", {Kind::affine, 1}},  {"hard_sigmoid", {Kind::hard_sigmoid, n_.is_keras2() ? 0.2 : 1.0 / 6, 0.5}}};
    for (const auto& [name, activation] : known) {
      if (name == n_.word(option, fallback)) return activation;
    }
    return std::nullopt;
  }

  /// The channels of a convolutional cell come last here, as a dense one's do.
  Tensor apply(Tensor x, Tensor kernel, const Window& window) const {
    return is_convolutional() ? moveaxis(apply_kernel(moveaxis(x, -1, 1), kernel, {window}), 1, -1) : matmul(x, kernel);
  }

  CellOutputs run_loop(const Sequence& sequence, Tensors states) const {
    const bool moves_channels = is_convolutional() && has_channels_first(n_);
    const auto channels_last = [&](Tensor x, int axis) { return moves_channels ? moveaxis(x, axis, -1) : x; };
    const auto restored = [&](Tensor x, int axis) { return moves_channels ? moveaxis(x, -1, axis) : x; };
    const Tensor x = channels_last(sequence.values, 2);
    const Window window = is_convolutional() ? window_of(n_, kernel_sizes(kernel_)) : Window();
    std::vector<Operand> parts;
    for (const Tensor kernel : drops_for_each_gate() ? split(kernel_, gates_, -1) : Tensors{kernel_})
      parts.emplace_back(apply(merge_axes(drops_for_each_gate() ? drop_inputs(x) : x, 0, 2), kernel, window));
    Tensor projected = concatenate(parts, -1);
    projected = reshape(add_bias(projected, bias_ && resets_after_ ? take(bias_, 0) : bias_),
                        {dims_of(x, {0, 1}), dims_between(projected, 1, projected.rank())});

    const Tensor zeros = full(
        n_.graph(), {dims_between(projected, 1, projected.rank() - 1), dim_of(recurrent_kernel_, -2)}, 0, x.dtype());
    for (Tensor& state : states) state = channels_last(state, 1);
    states.resize(kind_ == RecurrentCell::lstm ? 2 : 1, zeros);
    const Tensors kernels = split(recurrent_kernel_, gates_, -1);
    const Tensors biases = bias_ && resets_after_ ? split(take(bias_, 1), gates_) : Tensors(gates_);
    Tensors kept;
    for (int i = 0; i < gates_; ++i) kept.push_back(drop_out(n_, ones_like(zeros), n_.number("recurrent_dropout", 0)));

    const auto step = [&](const Tensors& old, const Tensors& rows) {
      const auto recall = [&](int gate, Tensor hidden) {
        return add_bias(apply(hidden * kept[gate], kernels[gate], {.padding = Padding::same_upper}), biases[gate]);
      };
      Tensors next = advance(split(rows[0], gates_, -1), old, recall);
      for (size_t i = 0; sequence.mask && i < next.size(); ++i)
        next[i] = where(extend_to_rank(rows[1], next[i].rank()), next[i], old[i]);
      return Scanned{next, {next[0]}};
    };
    const Tensors rows = sequence.mask ? Tensors{projected, sequence.mask} : Tensors{projected};
    Scanned scanned = scan(step, {states.begin(), states.end()}, rows, sequence.reverse);
    for (Tensor& state : scanned.state) state = restored(state, 1);
    return {restored(scanned.outputs[0], 2), scanned.state};
  }

  /// One step. `inputs` has what the sequence gives each gate, and `recall` what a state does.
  Tensors advance(const Tensors& inputs, const Tensors& states,
                  const std::function<Tensor(int, Tensor)>& recall) const {
    const auto total = [&](int gate) { return inputs[gate] + recall(gate, states[0]); };
    const CellStep cell{.gate = [&](Tensor x) { return activate(n_, x, "recurrent_activation"); },
                        .candidate = [&](Tensor x) { return activate(n_, x); },
                        .reset_after = resets_after_};
    if (kind_ == RecurrentCell::simple) return {cell.candidate(total(0))};
    if (kind_ == RecurrentCell::gru) return {cell.gru(inputs, states[0], recall).hidden};
    const CellStep::Lstm next = cell.lstm({total(0), total(3), total(1), total(2)}, states[1]);
    return {next.hidden, next.memory};
  }

  Call n_;
  RecurrentCell kind_;
  int64_t gates_;
  Tensor kernel_;
  Tensor recurrent_kernel_;
  bool resets_after_;
  Tensor bias_;
};

/// Keras 2 lists them after the sequence.
Tensors initial_states(const Call& n) {
  Tensors states = n.xs();
  states.erase(states.begin());
  if (states.empty()) states = n.tensors("initial_state");
  if (states.empty() ? n.has("initial_state") : std::ranges::count(states, Tensor()) > 0)
    unsupported("its initial state must be symbolic tensors");
  return states;
}

/// The output and then the states. A sequence comes out in the order in which it was read, unless `in_input_order`.
Tensors run_layer(const Call& n, const Tensors& initial, bool zeroes_masked, bool in_input_order) {
  if (!initial.empty() && initial.size() != state_count(n))
    fail("it has {} states, but is given {}", state_count(n), initial.size());
  const auto swap_time = [&](Tensor x) { return !x || n.flag("time_major") ? x : swapaxes(x, 0, 1); };
  Sequence sequence{swap_time(n.x()), swap_time(n.mask()), n.flag("go_backwards")};
  if (sequence.mask) with_rank(sequence.mask, 2, "the mask");
  Tensors outputs(1);
  for (const Call& cell : cells_of(n)) {
    const auto first = initial.begin() + (initial.empty() ? 0 : std::ssize(outputs) - 1);
    const auto count = static_cast<ptrdiff_t>(initial.empty() ? 0 : state_count(cell));
    const CellOutputs ran = Cells(cell).run(sequence, {first, first + count});
    sequence.values = ran.values;
    outputs[0] = ran.states[0];
    outputs.insert(outputs.end(), ran.states.begin(), ran.states.end());
  }

  // Outputs are zeros until a step counts, whatever the initial state.
  const bool gives_all = n.flag("return_sequences");
  if (gives_all) outputs[0] = sequence.values;
  if (sequence.mask) {
    Tensor is_shown =
        zeroes_masked ? sequence.mask : running_sum(cast(sequence.mask, DType::int64), 0, false, sequence.reverse) > 0;
    if (!gives_all) is_shown = take(is_shown, sequence.reverse ? 0 : -1);
    outputs[0] = where(extend_to_rank(is_shown, outputs[0].rank()), outputs[0], 0);
  }
  if (gives_all) outputs[0] = swap_time(sequence.reverse && !in_input_order ? flip(outputs[0], {0}) : outputs[0]);
  return outputs;
}

Tensors one_way(const Call& n) { return run_layer(n, initial_states(n), n.flag("zero_output_for_mask"), false); }

constexpr const char* kDirections[] = {"forward_layer", "backward_layer"};

/// Without a merge mode, both directions are outputs.
size_t merged_count(const Config& config) { return config.has("merge_mode") ? 1 : 2; }

Tensors both_ways(const Call& n) {
  const Tensors initial = initial_states(n);
  const auto middle = initial.begin() + std::ssize(initial) / 2;
  Tensors ys;
  Tensors states;
  Tensors inner;
  for (const char* direction : kDirections) {
    const Call layer = n.part(direction);
    const bool is_second = !ys.empty();
    const Tensors own = is_second ? Tensors(middle, initial.end()) : Tensors(initial.begin(), middle);
    const bool gives_all = layer.flag("return_sequences");
    const Tensors outputs = run_layer(layer, own, gives_all, is_second);
    // The second layer's sequence is reversed, even where it is the one that reads forwards.
    const bool flips = is_second && gives_all && !layer.flag("go_backwards");
    ys.push_back(n.to_compute_dtype(flips ? flip(outputs[0], {layer.flag("time_major") ? 0 : 1}) : outputs[0]));
    const auto end = outputs.begin() + 1 + static_cast<ptrdiff_t>(returned_states(layer));
    states.insert(states.end(), outputs.begin() + 1, end);
    inner.insert(inner.end(), outputs.begin(), end);
  }
  const std::string mode = n.word("merge_mode", "");
  if (mode == "concat") ys = {concatenate({ys[0], ys[1]}, -1)};
  if (mode == "sum") ys = {ys[0] + ys[1]};
  if (mode == "ave") ys = {(ys[0] + ys[1]) / 2};
  if (mode == "mul") ys = {ys[0] * ys[1]};
  if (ys.size() != merged_count(n)) unsupported("the merge mode {} is not supported", quote(mode));
  ys.insert(ys.end(), states.begin(), states.end());
  ys.insert(ys.end(), inner.begin(), inner.end());
  return ys;
}

std::vector<std::string> results_of_each(const Config& config) {
  std::vector<std::string> prefixes;
  bool is_needed = false;
  for (const char* direction : kDirections) {
    const Config layer = config.part(direction);
    prefixes.insert(prefixes.end(), 1 + returned_states(layer), layer.prefix());
    is_needed |= layer.has("activity_regularizer");
  }
  return is_needed ? prefixes : std::vector<std::string>();
}

size_t outputs_of_both(const Config& config) {
  size_t count = merged_count(config);
  for (const char* direction : kDirections) count += returned_states(config.part(direction));
  return count;
}

Weights weights_of_both(const Config& config) {
  Weights weights;
  for (const char* direction : kDirections) {
    for (Weight& weight : weights_of(config.part(direction))) weights.push_back(std::move(weight));
  }
  return weights;
}

/// Keras 3 finds the mask of a sequence only if that is the one tensor in the call.
MaskFlow mask_flow(const Config& layer, Masks masks, size_t sequences) {
  return {.is_read = layer.is_keras2() || masks.are_given || masks.tensor_count == 1,
          .passed_to = layer.flag("return_sequences") && hands_on_masks_of_sequences(layer) ? sequences : 0};
}

Tensor lone_cell(const Call&) { unsupported("a cell is supported only inside an RNN"); }

constexpr std::string_view kRecurrentOptions =
    "initial_state mask training return_sequences return_state go_backwards unroll time_major zero_output_for_mask "
    "cell units activation recurrent_activation use_bias unit_forget_bias dropout recurrent_dropout implementation "
    "reset_after use_cudnn filters kernel_size strides padding data_format dilation_rate";

constexpr Lowering kRecurrentLayers[] = {
    {"SimpleRNN GRU LSTM RNN ConvLSTM1D ConvLSTM2D ConvLSTM3D", one_way, kRecurrentOptions,
     [](const Config& config, Masks masks) { return mask_flow(config, masks, 1); }, weights_of,
     [](const Config& config) { return 1 + returned_states(config); }},
    {"Bidirectional", both_ways, "initial_state mask training forward_layer backward_layer merge_mode",
     [](const Config& config, Masks masks) {
       return mask_flow(config.part(kDirections[0]), masks, merged_count(config));
     },
     weights_of_both, outputs_of_both, Operands::all(), results_of_each},
    {"SimpleRNNCell GRUCell LSTMCell StackedRNNCells", lone_cell, kRecurrentOptions},
};

}  // namespace

Lowerings recurrent_layers() { return kRecurrentLayers; }

}  // namespace regraft::keras
