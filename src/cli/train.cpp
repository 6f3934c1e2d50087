#include "regraft/train.h"

#include <algorithm>
#include <csignal>
#include <filesystem>

#include "api/columns.h"
#include "api/named.h"
#include "api/training.h"
#include "base/files.h"
#include "cli/feeds.h"
#include "cli/objective.h"
#include "cli/parsing.h"
#include "cli/results.h"
#include "cli/saving.h"
#include "cli/terminal.h"
#include "edit/transaction.h"
#include "regraft/message.h"
#include "train/checkpoint.h"
#include "train/parameters.h"
#include "train/scores.h"

namespace regraft::cli {
namespace {

namespace fs = std::filesystem;

volatile std::sig_atomic_t is_interrupted = 0;

/// The first signal lets the step finish and the checkpoint be written. A second one ends the process.
void stop_gently_on_signals() {
  // A write to a closed pipe, or past a limit on files, then only fails.
  for (const int number : {SIGPIPE, SIGXFSZ}) std::signal(number, SIG_IGN);
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    // As nohup arranges.
    if (number == SIGHUP && std::signal(number, SIG_IGN) == SIG_IGN) continue;
    std::signal(number, [](int received) {
      is_interrupted = 1;
      std::signal(received, SIG_DFL);
    });
  }
}

optim::Rate rate_for(const OptimizerArguments& arguments, int64_t steps) {
  const bool is_adam = arguments.name.value_or("adam").starts_with("adam");
  optim::Rate rate = arguments.rate.value_or(is_adam ? 0.001 : 0.01);
  const int64_t decaying = std::max<int64_t>(steps / arguments.step.accumulate - arguments.warm_up.value_or(0), 1);
  if (arguments.schedule == "linear") rate = optim::linear_decay(rate, decaying);
  if (arguments.schedule == "cosine") rate = optim::cosine_decay(rate, decaying);
  return arguments.warm_up ? optim::warm_up(rate, *arguments.warm_up) : rate;
}

optim::Optimizer optimizer_for(const OptimizerArguments& arguments, const optim::Rate& rate) {
  const std::string name = arguments.name.value_or("adam");
  const double decay = arguments.weight_decay.value_or(0);
  const double momentum = arguments.momentum.value_or(0);
  if (name == "sgd") return optim::SGD(rate, {.momentum = momentum, .weight_decay = decay});
  if (name == "rmsprop") return optim::RMSProp(rate, {.weight_decay = decay, .momentum = momentum});
  if (arguments.momentum) throw Misuse(text("--momentum is for sgd and rmsprop, not for {}", name));
  if (name == "adagrad") return optim::Adagrad(rate, {.weight_decay = decay});
  if (name == "adam") return optim::Adam(rate, {.weight_decay = decay});
  return optim::AdamW(rate, {.weight_decay = arguments.weight_decay});
}

Node minimize(Tensor loss, const OptimizerArguments& arguments, int64_t steps) {
  optim::StepOptions options = arguments.step;
  if (!arguments.weights.empty())
    options.weights = std::vector<optim::Selector>(arguments.weights.begin(), arguments.weights.end());
  options.freeze.assign(arguments.freeze.begin(), arguments.freeze.end());
  return optimizer_for(arguments, rate_for(arguments, steps)).minimize(loss, options);
}

/// What is trained. A step or a loss that the model lacks is added once the data is known.
struct Plan {
  std::optional<Node> step;
  Tensor loss;
  /// The output that labels are compared with, and its name.
  std::pair<std::string, Tensor> output;
};

Plan plan_for(const Graph& graph, const TrainArguments& arguments) {
  if (arguments.loss != "cross-entropy" &&
      (arguments.class_axis || arguments.ignore_index || arguments.label_smoothing))
    throw Misuse("--class-axis, --ignore-index and --label-smoothing apply to --loss cross-entropy");
  Plan plan;
  if (arguments.loss && is_known_loss(*arguments.loss)) {
    if (arguments.train_op) throw Misuse("with --train-op, --loss must name the model's own loss");
    const NamedTensors outputs = arguments.of ? look_up(graph, {*arguments.of}) : graph.outputs();
    if (outputs.size() != 1)
      throw Misuse(text("choose an output with --of; the model's are: {}", quote_names(outputs)));
    plan.output = outputs[0];
    return plan;
  }
  if (arguments.loss && !graph.contains(*arguments.loss)) {
    throw Misuse(
        text("--loss {}: expected mse, l1, huber, cross-entropy, sigmoid-cross-entropy or a tensor of the model",
             quote(*arguments.loss)));
  }
  const OptimizerArguments& given = arguments.optimizer;
  if (!given.name) plan.step = graph.training_step();
  if (arguments.train_op) plan.step = graph.node(*arguments.train_op);
  if (arguments.loss) {
    plan.loss = graph[*arguments.loss];
  } else if (plan.step && !arguments.train_op && plan.step->inputs().size() == 1) {
    plan.loss = plan.step->inputs()[0];
  } else {
    throw Misuse("choose a loss with --loss: mse, l1, huber, cross-entropy, sigmoid-cross-entropy or a tensor's name");
  }
  if (arguments.of || arguments.data.labels)
    throw Misuse("--of and --labels do not apply to a loss of the model's own; give its inputs their data by name");
  const bool is_tuned = given.name || given.momentum || given.weight_decay || given.schedule || given.warm_up ||
                        !given.weights.empty() || !given.freeze.empty() || given.step.clip_norm ||
                        given.step.clip_value || given.step.accumulate != 1;
  if (plan.step && is_tuned)
    throw Misuse("the model's own step takes only --lr; --optimizer and --loss make a new one");
  return plan;
}

/// The inputs that the data must provide. A model's own step may have one for its rate, which is added to `feeds`.
Wanted wanted_for(const Graph& graph, const Plan& plan, std::optional<double> rate, Feeds& feeds) {
  ir::Nodes roots = {&(plan.loss ? plan.loss : plan.output.second)->producer()};
  if (plan.step) roots.push_back(plan.step->operator->());
  Wanted wanted{inputs_needed_by(*graph.operator->(), roots)};
  std::erase_if(wanted.inputs, [&](const auto& input) { return is_fed(input.second, feeds); });
  if (!plan.loss) wanted.labelled = plan.output.first;
  if (!plan.step) return wanted;

  const auto is_scalar = [](const auto& input) {
    const Type& type = input.second->type();
    return is_float(type.dtype) && type.is_static() && type.rank() < 2 && type.element_count() == 1;
  };
  const auto scalars = std::ranges::count_if(wanted.inputs, is_scalar);
  if (rate && scalars != 1)
    throw Misuse(text("--lr needs the model's own step to have one scalar input, but it has {}", scalars));
  if (scalars != 1) return wanted;
  const auto input = std::ranges::find_if(wanted.inputs, is_scalar);
  if (!rate) throw Misuse(text("give {} a value with --lr or -i", quote(input->first)));
  feeds.emplace_back(input->second, Array::scalar(*rate).reshaped(input->second->type().static_shape()));
  wanted.inputs.erase(input);
  return wanted;
}

std::string describe(const train::ParameterCounts& counts) {
  return text("parameters: {} trained, {} frozen{}", counts.trained, counts.frozen,
              counts.tied ? text(", {} tied", *counts.tied) : "");
}

/// A finished training can do without its checkpoint, since the model is saved next.
train::History fit_to_the_end(Node step, Tensor loss, const train::Dataset& data, const train::FitOptions& options,
                              bool& is_kept) {
  try {
    return train::fit(step, loss, data, options);
  } catch (const train::UnsavedCheckpoint& failure) {
    if (!failure.history.finished) throw;
    print_note(text("the last step has no checkpoint: {}", failure.what()));
    is_kept = false;
    return failure.history;
  }
}

std::string summarize(const train::History& history) {
  if (history.steps.empty()) return "the checkpoint had already reached the last step";
  const train::Report& last = history.steps.back();
  std::string line = text("step {}:", last.step);
  for (const auto& [name, value] : last.training) line += text(" {} {:.6g},", name, value);
  for (const auto& [name, value] : last.validation) line += text(" validation {} {:.6g},", name, value);
  line.pop_back();
  return line;
}

}  // namespace

void train_model(const TrainArguments& arguments) {
  const bool leads = train::rank() == 0;
  fs::path output = arguments.output;
  if (!output.has_filename()) output = output.parent_path();
  const Graph graph = load_model(arguments.model);
  const size_t first_added = graph->id_limit();
  const Plan plan = plan_for(graph, arguments);

  train::FitOptions options = arguments.fit;
  const bool has_folder = std::ranges::any_of(arguments.data.sources, [](const std::string& source) {
    return is_folder(source) || is_folder(source.substr(source.find('=') + 1));
  });
  FeedArguments fixed = arguments.feeds;
  if (has_folder) fixed.images = {};
  auto [feeds, paths] = load_feeds(graph, fixed);
  paths.push_back(arguments.model.path);
  paths.insert(paths.end(), arguments.data.sources.begin(), arguments.data.sources.end());
  check_destination(arguments.output, 1, paths);
  const Wanted wanted = wanted_for(graph, plan, arguments.optimizer.rate, feeds);
  options.feeds = feeds;
  try {
    if (leads) rehearse_saving(graph, output);
  } catch (const Error& error) {
    throw error.within("nothing was trained");
  }

  Examples examples = load_examples(graph, wanted, arguments.data.sources, arguments.data);
  std::optional<Objective> objective;
  if (!plan.loss) objective.emplace(arguments, plan.output.second, examples);
  const std::vector<std::string> columns = examples.columns.value_or(std::vector<std::string>());
  const auto column_names = examples.column_names;
  const auto dataset_of = [&](Examples loaded) {
    if (loaded.columns && *loaded.columns != columns && std::ranges::is_permutation(*loaded.columns, columns))
      fail("the columns for validation are {}; put them in the order {}", quote_all(*loaded.columns),
           quote_all(columns));
    if (objective) objective->feed_labels(loaded);
    return to_dataset(loaded, arguments.feeds.images);
  };
  const train::Dataset data = dataset_of(std::move(examples));
  if (arguments.validation_data) {
    if (names_a_file(arguments.data.labels))
      throw Misuse("--validation-data must hold its own labels; with a file of --labels, use --validation");
    options.validation = dataset_of(load_examples(graph, wanted, {*arguments.validation_data}, arguments.data));
  }
  if (objective) options.metrics = objective->metrics();
  if (!options.checkpoint) options.checkpoint = output.string() + ".checkpoint";
  options.run.training = arguments.optimizer.step.training;
  options.data_parallel = true;
  options.on_step = [](const train::Report&) { return is_interrupted == 0; };

  if (options.resume && path_exists(*options.checkpoint)) train::untie_as_in_checkpoint(graph, *options.checkpoint);
  const Tensor loss = objective ? objective->loss() : plan.step ? plan.loss : train::with_ratio_exposed(plan.loss);
  const Node step = plan.step ? *plan.step : minimize(loss, arguments.optimizer, train::count_steps(data, options));
  if (leads && options.resume && !path_exists(*options.checkpoint))
    print_note(text("there is no {} yet, so training starts from the beginning", *options.checkpoint));
  stop_gently_on_signals();
  if (leads) print_note(describe(train::count_parameters(step, loss, options.run.training)));
  bool is_kept = true;
  const train::History history = fit_to_the_end(step, loss, data, options, is_kept);
  if (!history.finished) {
    fail("interrupted after step {}, which is in {}; add --resume to carry on", history.steps.back().step,
         *options.checkpoint);
  }
  if (!leads) return;
  // Without the labels, the loss and the optimizer, the result is the same model with other weights.
  remove_nodes(*graph.operator->(), graph->nodes(first_added));
  for (const auto& [input, names] : column_names) keep_column_names(input, names, output);
  try {
    graph.save(output);
  } catch (const Error& error) {
    if (!is_kept) throw;
    fail(error.kind(), "{}; the trained weights are in {}, so add --resume to save them again", error.what(),
         *options.checkpoint);
  }
  print(summarize(history));
}

}  // namespace regraft::cli
