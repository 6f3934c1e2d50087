// The training loop.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <filesystem>
#include <numeric>

#include "api/training.h"
#include "base/files.h"
#include "ir/lookup.h"
#include "ir/order.h"
#include "regraft/data.h"
#include "regraft/named.h"
#include "regraft/text.h"
#include "train/best.h"
#include "train/checkpoint.h"
#include "train/progress.h"
#include "train/stepper.h"

namespace regraft::train {
namespace {

using Clock = std::chrono::steady_clock;

constexpr const char* kBestSuffix = ".best";

void check(const Dataset& data, const FitOptions& options) {
  const std::pair<const char*, std::optional<int64_t>> counts[] = {
      {"steps", options.steps},
      {"epochs", options.epochs},
      {"batch_size", options.batch_size},
      {"validate_every", options.validate_every},
      {"checkpoint_every", options.checkpoint_every},
      {"patience", options.patience},
  };
  constexpr int64_t kLargestCount = INT32_MAX;
  for (const auto& [name, count] : counts) {
    if (count && (*count < 1 || *count > kLargestCount))
      fail("{} must be from 1 to {}, got {}", name, kLargestCount, *count);
  }
  if (data.size < 1 || data.inputs.empty()) fail("the data has no examples");
  if (!options.checkpoint && (options.resume || options.checkpoint_every))
    fail("resume and checkpoint_every need the path of a checkpoint");
  if (!data.lengths.empty() && std::ssize(data.lengths) != data.size)
    fail("the data has {} examples, but {} lengths", data.size, data.lengths.size());
  check_padding(options.padding, data);
}

Sampling sampling_for(const Dataset& data, const FitOptions& options) {
  const double* share = std::get_if<double>(&options.validation);
  if (!share || *share == 0) return {options.seed, options.shuffle, data.size, 0};
  if (!(*share > 0 && *share < 1)) fail("the share for validation must be at least 0 and below 1, got {}", *share);
  const int64_t held_out = std::max<int64_t>(std::llround(*share * static_cast<double>(data.size)), 1);
  if (held_out == data.size) fail("holding out {} of {} examples leaves none to train on", *share, data.size);
  return {options.seed, options.shuffle, data.size, held_out};
}

BatchSize batch_size_for(const Dataset& data, const FitOptions& options, int processes) {
  for (const Tensor input : data.inputs) {
    const PartialShape& shape = ir::expected_type(input).shape;
    if (!shape || shape->empty() || !shape->front().is_static()) continue;
    const int64_t fixed = shape->front().size();
    if (fixed < 1 || options.batch_size.value_or(fixed) != fixed) {
      fail("{} takes only batches of {}; leave the batch size out, or first free it with set_batch_size", input, fixed);
    }
    return {fixed * processes, true};
  }
  return {options.batch_size.value_or(32) * processes, false};
}

Batches batches_for(const Dataset& data, const FitOptions& options, int processes) {
  check(data, options);
  const Sampling sampling = sampling_for(data, options);
  const BatchSize size = batch_size_for(data, options, processes);
  const int64_t count = sampling.examples - sampling.held_out;
  if (size.batches_in(count) == 0) fail("{} examples do not fill the model's fixed batch of {}", count, size.examples);
  return {sampling, size, data.lengths};
}

int64_t last_step(const Batches& batches, const Position& from, const FitOptions& options) {
  if (options.steps && !options.epochs) return *options.steps;
  const int64_t end_of_epochs = from.step + batches.count_until(from, options.epochs.value_or(1));
  return std::min(end_of_epochs, options.steps.value_or(end_of_epochs));
}

std::string describe(const Sampling& sampling) {
  return text("{} examples ({} held out), {} and the seed {}", sampling.examples, sampling.held_out,
              sampling.shuffle ? "shuffling" : "no shuffling", sampling.seed);
}

bool is_finite(const Array& array) {
  const auto all_finite = [](const auto& values) {
    return std::ranges::all_of(values, [](auto value) { return std::isfinite(value); });
  };
  return array.dtype() == DType::float32 ? all_finite(array.values<float>())
                                         : all_finite(array.view_as_real().to_doubles());
}

/// Whether `write` succeeded. A failure, as of a full disk, is no reason to lose the training.
bool try_to(const std::function<void()>& write, std::string_view consequence) {
  try {
    write();
    return true;
  } catch (const Error& error) {
    print_note(text("{}: {}", consequence, error.what()));
    return false;
  }
}

void draw_graph(const NamedTensors& scored, const std::string& folder) {
  const Graph graph = scored[0].second.graph();
  NamedTensors inputs;
  for (const ir::Node* node : ir::ancestors_of(values_of(scored))) {
    if (node->role == ir::Role::input) inputs.emplace_back(name_among(graph.inputs(), node->output()), node->output());
  }
  graph.save(folder, {.format = "tensorboard", .inputs = inputs, .outputs = scored});
}

/// What the graph's optimizers have counted. A step from a file may count nothing, but each of its runs writes.
int64_t steps_made(const NamedTensors& variables, bool has_counter) {
  uint64_t counted = 0;
  uint64_t writes = 0;
  for (const auto& [name, variable] : variables) {
    const Cell& cell = *variable->producer().cell;
    const Array value = cell.read();
    if (name.ends_with("/count") && value.dtype() == DType::int64 && value.rank() == 0)
      counted += value.to_integers()[0];
    writes = std::max(writes, cell.version());
  }
  return static_cast<int64_t>((has_counter ? counted : counted + writes) & INT64_MAX);
}

/// What tells the job that wrote a checkpoint from this one, if anything does.
std::optional<std::string> difference(const Fingerprints& then, const Fingerprints& now) {
  const auto differs = [&](auto member) { return then.*member && now.*member && then.*member != now.*member; };
  if (differs(&Fingerprints::model)) return "another model or loss";
  if (differs(&Fingerprints::weights)) return "another model, whose weights were not these at the start";
  if (differs(&Fingerprints::data)) return "other data";
  return std::nullopt;
}

Scores scalars_of(const Report& report) {
  Scores scalars = report.training;
  if (report.learning_rate) scalars.emplace_back("learning_rate", *report.learning_rate);
  for (const auto& [name, value] : report.validation) scalars.emplace_back("validation/" + name, value);
  return scalars;
}

class Loop {
 public:
  Loop(Node step, const NamedTensors& scored, const Dataset& data, const FitOptions& options)
      : graph_(step.graph()),
        step_(step),
        scored_(scored),
        options_(options),
        group_(options.data_parallel),
        batches_(batches_for(data, options, group_.size())),
        sampling_(sampling_for(data, options)),
        variables_(variables_of(*graph_.operator->())),
        stepper_(step, scored, data, batch_size_for(data, options, 1), options, group_) {
    const Dataset* own = std::get_if<Dataset>(&options.validation);
    Examples examples = own ? Examples(std::max<int64_t>(own->size, 0)) : batches_.held_out();
    if (own) std::iota(examples.begin(), examples.end(), 0);
    if (own && examples.empty()) fail("the validation data has no examples");
    if (!examples.empty()) {
      const Dataset& source = own ? *own : data;
      validator_.emplace(step, scored, source, std::move(examples), batch_size_for(source, options, 1), options,
                         group_);
    }
    if (options.keep_best || options.patience) {
      if (!validator_) fail("keep_best and patience need validation: a share of the examples, or data of its own");
      best_.emplace(scored, options);
    }
    position_.earlier_steps = steps_made(variables_, optimizers_step(*step.operator->()) != nullptr);
    if (group_.leads() && options.checkpoint) fingerprints_ = fingerprints_of(scored[0].second, data);
  }

  History run() {
    if (group_.leads() && options_.checkpoint) open_checkpoint(*options_.checkpoint);
    follow_leader();
    for (const auto& [name, variable] : variables_) first_versions_.push_back(variable->producer().cell->version());
    const int64_t last = last_step(batches_, position_, options_);
    // A loop of calls need not hear it each time.
    if (group_.leads() && (options_.progress || position_.earlier_steps == 0))
      std::ranges::for_each(training_notes(graph_, step_, options_.run.training), print_note);
    std::optional<ProgressBar> bar;
    if (group_.leads() && options_.progress) bar.emplace(last);
    ScalarLog log;
    if (group_.leads() && options_.logdir) {
      log = open_scalar_log(*options_.logdir, position_.step + 1);
      try_to([&] { draw_graph(scored_, *options_.logdir); }, "TensorBoard will not show the graph");
    }

    History history;
    try {
      while (position_.step < last && !is_out_of_patience() && history.finished) {
        const Report& report = history.steps.emplace_back(advance(last));
        if (bar) bar->show(report);
        if (log && !try_to([&] { log(report.step, scalars_of(report)); }, "the log ends here")) log = nullptr;
        if (best_ && !report.validation.empty()) compare_with_best(*best_, report);
        if (is_checkpoint_due()) save_if_possible();
        const bool stops = group_.any(options_.on_step && !options_.on_step(report));
        history.finished = !stops || position_.step == last || is_out_of_patience();
      }
    } catch (...) {
      // Such as Ctrl-C in Python, or an example that cannot be read. Only a lone process is sure to be between two
      // steps.
      if (group_.size() == 1 && !has_diverged_ && !history.steps.empty()) save_if_possible();
      throw;
    }
    check_variables();
    try {
      if (!history.steps.empty()) save();
    } catch (const Error& error) {
      throw UnsavedCheckpoint(error, end_with_best(std::move(history)));
    }
    return end_with_best(std::move(history));
  }

 private:
  void open_checkpoint(const std::string& path) {
    std::error_code error;
    const std::filesystem::path folder = std::filesystem::absolute(path, error).parent_path();
    if (!is_folder(folder)) fail(Error::Kind::missing_file, "cannot write {}: there is no such folder", path);
    // This also keeps a slip from overwriting something that is not a checkpoint.
    const std::string best_path = path + kBestSuffix;
    const std::optional<LoopState> state = path_exists(path) ? read_loop_state(path) : std::nullopt;
    const std::optional<LoopState> best = path_exists(best_path) ? read_loop_state(best_path) : std::nullopt;
    if (!options_.resume || !path_exists(path)) {
      for (const std::string& old : {best_path, path}) {
        if (path_exists(old)) std::filesystem::rename(old, old + ".previous", error);
        if (error) fail(Error::Kind::file, "cannot move the old checkpoint {} aside: {}", old, error.message());
      }
      return;
    }
    if (state) check_same_job(*state, path);
    if (best_ && best && best->best) {
      check_same_job(*best, best_path);
      if (best->best->first != best_->name()) {
        fail("{} holds the best {}, and not the best {}; keep to that score, or move the file away", best_path,
             quote(best->best->first), quote(best_->name()));
      }
      load_checkpoint(graph_, best_path);
      best_->keep({best->position.step, best->best->second});
      if (state && state->position.step > best->position.step) waited_ = state->waited;
    }
    load_checkpoint(graph_, path);
    if (state) {
      position_ = state->position;
      if (state->fingerprints.model) fingerprints_.weights = state->fingerprints.weights;
    } else {
      position_.earlier_steps = steps_made(variables_, true);
    }
    saved_step_ = position_.step;
  }

  void check_same_job(const LoopState& state, const std::string& path) const {
    if (state.sampling != sampling_) {
      fail("cannot resume from {}: it was made with {}, but now there are {}", path, describe(state.sampling),
           describe(sampling_));
    }
    if (const std::optional<std::string> other = difference(state.fingerprints, fingerprints_))
      fail("cannot resume from {}: it was made with {}; go back to that, or start afresh", path, *other);
  }

  /// Only the leader need see the checkpoint, and the others may have drawn other initial weights.
  void follow_leader() {
    if (group_.size() == 1) return;
    Shape setup = {sampling_.examples,
                   sampling_.held_out,
                   static_cast<int64_t>(sampling_.seed),
                   sampling_.shuffle,
                   options_.batch_size.value_or(0),
                   best_ ? options_.patience.value_or(-1) : 0,
                   last_step(batches_, {}, options_),
                   0};
    for (const auto& [name, variable] : variables_) setup.back() += variable->producer().cell->read().size();
    if (group_.any(group_.from_leader(Array(setup)).to_integers() != setup))
      fail("the processes differ in their models, their data or their options");
    const auto& [step, epoch, offset, earlier_steps, group] = position_;
    const Shape at = group_.from_leader(Array(Shape{step, epoch, offset, earlier_steps, group, waited_})).to_integers();
    position_ = {at[0], at[1], at[2], at[3], at[4]};
    waited_ = at[5];
    share_variables();
    if (!best_) return;
    const Best own = best_->kept().value_or(Best());
    const std::vector<double> best =
        group_.from_leader(Array(std::vector{static_cast<double>(own.step), own.score})).to_doubles();
    if (!group_.leads() && best[0] > 0) best_->keep({static_cast<int64_t>(best[0]), best[1]});
  }

  void share_variables() {
    if (group_.size() == 1) return;
    for (const auto& [name, variable] : variables_) {
      Cell& cell = *variable->producer().cell;
      const Array value = group_.from_leader(cell.read());
      // The leader's frozen weights must stay as they were loaded, or its checkpoints would hold them.
      if (!group_.leads()) cell.write(value);
    }
  }

  void compare_with_best(BestModel& best, const Report& report) {
    // After a crash, the best may be later than the checkpoint. The run then had the patience to get there.
    if (report.step <= best.kept().value_or(Best()).step) return;
    const double score = best.score_in(report);
    waited_ = best.is_beaten_by(score) ? 0 : waited_ + 1;
    if (waited_ > 0) return;
    check_variables();
    best.keep({report.step, score});
    if (!options_.checkpoint || !group_.leads()) return;
    const std::string path = *options_.checkpoint + kBestSuffix;
    const LoopState state{sampling_, position_, fingerprints_, 0, std::pair(best.name(), score)};
    try_to([&] { write_checkpoint(graph_, path, state); },
           text("step {} is the best, but has no checkpoint", report.step));
  }

  bool is_out_of_patience() const { return options_.patience && waited_ >= *options_.patience; }

  History end_with_best(History history) {
    if (!best_) return history;
    history.best = best_->kept();
    best_->restore();
    share_variables();
    return history;
  }

  Report advance(int64_t last) {
    const Position before = position_;
    const int64_t key = step_key(sampling_.seed, before, group_.rank());
    Position after = before;
    Report report = stepper_.run(batches_.next(after), key);
    position_ = after;
    if (const double loss = report.training[0].second; !std::isfinite(loss))
      diverged(text("the loss is {}", std::isnan(loss) ? "NaN" : "infinite"));

    report.step = position_.step;
    report.epoch = position_.epoch;
    const bool is_due =
        options_.validate_every ? position_.step % *options_.validate_every == 0 : position_.epoch != before.epoch;
    if (validator_ && (is_due || position_.step == last)) report.validation = validator_->run(~key);
    return report;
  }

  bool is_checkpoint_due() const {
    if (!options_.checkpoint) return false;
    if (options_.checkpoint_every) return position_.step % *options_.checkpoint_every == 0;
    return Clock::now() - saved_at_ >= std::chrono::minutes(1);
  }

  /// A finite loss can still have an infinite gradient, which only the next step's loss would show.
  void check_variables() {
    for (size_t i = 0; i < variables_.size(); ++i) {
      const Cell& cell = *variables_[i].second->producer().cell;
      if (cell.version() != first_versions_[i] && !is_finite(cell.read()))
        diverged(text("{} is no longer finite", quote(variables_[i].first)));
    }
  }

  void save() {
    if (saved_step_ == position_.step) return;
    if (options_.checkpoint && group_.leads())
      write_checkpoint(graph_, *options_.checkpoint, LoopState{sampling_, position_, fingerprints_, waited_});
    saved_step_ = position_.step;
  }

  void save_if_possible() {
    check_variables();
    try_to([&] { save(); }, text("step {} has no checkpoint", position_.step));
    saved_at_ = Clock::now();
  }

  [[noreturn]] void diverged(const std::string& symptom) {
    has_diverged_ = true;
    const std::string kept =
        options_.checkpoint && saved_step_ ? text("; {} still holds step {}", *options_.checkpoint, *saved_step_) : "";
    fail("training stopped at step {}: {}; lower the learning rate, clip the gradients or check the data{}",
         position_.step, symptom, kept);
  }

  Graph graph_;
  Node step_;
  NamedTensors scored_;
  const FitOptions& options_;
  ProcessGroup group_;
  Batches batches_;
  Sampling sampling_;
  NamedTensors variables_;
  std::vector<uint64_t> first_versions_;
  Stepper stepper_;
  std::optional<Validator> validator_;
  std::optional<BestModel> best_;

  Fingerprints fingerprints_;
  Position position_;
  /// Validations since the best.
  int64_t waited_ = 0;
  bool has_diverged_ = false;
  std::optional<int64_t> saved_step_;
  Clock::time_point saved_at_ = Clock::now();
};

}  // namespace

int64_t count_steps(const Dataset& data, const FitOptions& options) {
  return last_step(batches_for(data, options, options.data_parallel ? world_size() : 1), {}, options);
}

History fit(Node step, Tensor loss, const Dataset& data, const FitOptions& options) {
  NamedTensors scored = {{"loss", loss}};
  for (const auto& metric : options.metrics) {
    if (std::ranges::count(scored, metric.first, &NamedTensors::value_type::first) > 0)
      fail("two scores are named {}", quote(metric.first));
    scored.push_back(metric);
  }
  return Loop(step, scored, data, options).run();
}

History fit(Node step, Tensor loss, const data::Source& source, const FitOptions& options) {
  return fit(step, loss, data::bind(source, loss, options).training, options);
}

}  // namespace regraft::train
