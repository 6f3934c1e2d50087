#include "regraft/train.h"

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <set>

#include "cli/output.h"
#include "cli/parsing.h"
#include "regraft/inspect.h"
#include "regraft/linear.h"
#include "regraft/named.h"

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
  if (arguments.momentum) throw UsageError(text("--momentum is for sgd and rmsprop, not for {}", name));
  if (name == "adagrad") return optim::Adagrad(rate, {.weight_decay = decay});
  if (name == "adam") return optim::Adam(rate, {.weight_decay = decay});
  return optim::AdamW(rate, {.weight_decay = arguments.weight_decay});
}

/// With weights that were `added`, it trains only those and the ones that the arguments name.
Node minimize(Tensor loss, const OptimizerArguments& arguments, const Tensors& added, int64_t steps) {
  optim::StepOptions options = arguments.step;
  std::vector<optim::Selector> chosen(arguments.weights.begin(), arguments.weights.end());
  chosen.insert(chosen.end(), added.begin(), added.end());
  if (!chosen.empty()) options.weights = chosen;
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
  const train::ObjectiveOptions& objective = arguments.objective;
  const bool is_decoder = arguments.loss == "next-token";
  if (arguments.loss != "cross-entropy" && !is_decoder &&
      (objective.class_axis || objective.ignore_index || objective.label_smoothing))
    throw UsageError("--class-axis, --ignore-index and --label-smoothing apply to --loss cross-entropy");
  if (objective.new_head && !train::is_loss_name(arguments.loss.value_or("")))
    throw UsageError("--new-head is sized from labels, so it needs a --loss such as cross-entropy");
  if (arguments.adapters.output && !arguments.optimizer.weights.empty())
    throw UsageError("--save-adapter holds only adapters and a new head, but --weights trains others too");
  Plan plan;
  if (arguments.loss && train::is_loss_name(*arguments.loss)) {
    if (arguments.train_op) throw UsageError("with --train-op, --loss must name the model's own loss");
    NamedTensors outputs = arguments.of ? look_up(graph, {*arguments.of}) : graph.outputs();
    if (is_decoder && outputs.size() > 1 && graph.contains("logits")) outputs = look_up(graph, {"logits"});
    if (outputs.size() != 1)
      throw UsageError(text("choose an output with --of; the model's are: {}", quote_names(outputs)));
    plan.output = outputs[0];
    return plan;
  }
  if (arguments.loss && !graph.contains(*arguments.loss)) {
    throw UsageError(text(
        "--loss {}: expected mse, l1, huber, cross-entropy, sigmoid-cross-entropy, next-token or a tensor of the model",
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
    throw UsageError(
        "choose a loss with --loss: mse, l1, huber, cross-entropy, sigmoid-cross-entropy, next-token or a tensor's "
        "name");
  }
  if (arguments.of || arguments.loading.labels)
    throw UsageError("--of and --labels do not apply to a loss of the model's own; give its inputs their data by name");
  const bool is_tuned = given.name || given.momentum || given.weight_decay || given.schedule || given.warm_up ||
                        !given.weights.empty() || !given.freeze.empty() || given.step.clip_norm ||
                        given.step.clip_value || given.step.accumulate != 1 || arguments.adapters.rank;
  if (plan.step && is_tuned)
    throw UsageError("the model's own step takes only --lr; --optimizer and --loss make a new one");
  return plan;
}

/// The inputs that the data must provide. A model's own step may have one for its rate, which is added to `feeds`.
NamedTensors inputs_for_data(const Graph& graph, const Plan& plan, std::optional<double> rate, Feeds& feeds) {
  std::vector<Fetch> roots = {plan.loss ? plan.loss : plan.output.second};
  if (plan.step) roots.emplace_back(*plan.step);
  NamedTensors wanted = missing_inputs(graph, roots, feeds);
  if (!plan.step) return wanted;

  const auto is_scalar = [](const auto& input) {
    const PartialShape shape = input.second.shape();
    return is_float(input.second.dtype()) && (shape == Dims() || shape == Dims(1, Dim(1)));
  };
  const auto scalars = std::ranges::count_if(wanted, is_scalar);
  if (rate && scalars != 1)
    throw UsageError(text("--lr needs the model's own step to have one scalar input, but it has {}", scalars));
  if (scalars != 1) return wanted;
  const auto input = std::ranges::find_if(wanted, is_scalar);
  if (!rate) throw UsageError(text("give {} a value with --lr or -i", quote(input->first)));
  feeds.emplace_back(input->second, Array::scalar(*rate).reshaped(Shape(input->second.rank(), 1)));
  wanted.erase(input);
  return wanted;
}

bool has_folder(const std::vector<data::InputFile>& files) {
  return std::ranges::any_of(files, [](const auto& file) { return exists(file.path) && fs::is_directory(file.path); });
}

/// The model's own loss, or a new one, and the data for it.
train::Objective objective_for(const Plan& plan, const NamedTensors& inputs, const std::vector<data::InputFile>& files,
                               const Feeds& feeds, const TrainArguments& arguments) {
  data::LoadOptions loading = arguments.loading;
  if (has_folder(files) || feeds.empty()) loading.images = arguments.feeds.images;
  loading.tables = arguments.feeds.tables;
  loading.names = keys_of(inputs);
  loading.names.push_back(plan.output.first);
  const data::Source source = data::load(files, loading);
  train::ObjectiveOptions options = arguments.objective;
  options.feeds = feeds;
  options.seed = arguments.fit.seed;
  if (arguments.validation_data) {
    if (loading.labels && exists(*loading.labels) && !fs::is_directory(*loading.labels))
      throw UsageError("--validation-data must hold its own labels; with a file of --labels, use --validation");
    const Graph graph = (plan.loss ? plan.loss : plan.output.second).graph();
    options.validation = data::load(parse_files(graph, {*arguments.validation_data}), loading);
  }
  if (!plan.loss) return train::attach_loss(arguments.loss.value_or(""), plan.output.second, source, options);
  return {plan.step ? plan.loss : losses::with_ratio_exposed(plan.loss),
          {},
          data::bind(source, inputs, options.validation)};
}

std::set<std::string> names_of(const std::vector<Node>& nodes) {
  std::set<std::string> names;
  for (const Node node : nodes) names.insert(node.name());
  return names;
}

/// Adds them, and counts their nodes among the model's own.
lora::Adapters add_adapters(Tensor loss, const TrainArguments& arguments, std::set<std::string>& own_nodes) {
  const Graph graph = loss.graph();
  const std::set<std::string> before = names_of(graph.nodes());
  lora::Options options = arguments.adapters.options;
  options.rank = arguments.adapters.rank.value_or(options.rank);
  options.seed = arguments.fit.seed;
  const std::vector<Linear> layers = graph.linear_layers();
  const std::set<std::string> trained = names_of(backward_walk({loss}, {.bodies = false}));
  const auto is_idle = [&](const Linear& layer) {
    return layer.output && !trained.contains(layer.output.node().name());
  };
  // Another output than --of may have layers of its own, which this loss cannot train.
  const bool picks_targets = options.targets.empty() && std::ranges::any_of(layers, is_idle);
  for (const Linear& layer : layers) {
    if (layer.is_head && arguments.objective.new_head) options.modules_to_save.push_back(layer.name);
    if (picks_targets && !layer.is_head && !is_idle(layer)) options.targets.push_back(layer.name);
  }
  lora::Adapters adapters = lora::add(graph, options);
  std::ranges::set_difference(names_of(graph.nodes()), before, std::inserter(own_nodes, own_nodes.end()));
  return adapters;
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
  Graph graph = load_model(arguments.model);
  // Finding layers inlines calls, in every signature, and those nodes are the model's own.
  if (arguments.objective.new_head || arguments.adapters.rank) graph.linear_layers();
  std::set<std::string> own_nodes = names_of(graph.nodes());
  const Plan plan = plan_for(graph, arguments);

  // The options for tables and for a folder's images are meant for the data, and not for what all batches share.
  const std::vector<data::InputFile> files = parse_files(graph, arguments.sources);
  FeedArguments fixed = arguments.feeds;
  fixed.tables.columns.reset();
  if (has_folder(files)) fixed.images = {};
  auto [feeds, paths] = load_feeds(graph, fixed);
  paths.push_back(arguments.model.path);
  for (const data::InputFile& file : files) paths.push_back(file.path);
  check_destination(arguments.output, 1, paths);
  const NamedTensors inputs = inputs_for_data(graph, plan, arguments.optimizer.rate, feeds);
  try {
    if (leads) check_save(graph, output);
  } catch (const Error& error) {
    throw error.within("nothing was trained");
  }

  train::FitOptions options = arguments.fit;
  if (!options.checkpoint) options.checkpoint = output.string() + ".checkpoint";
  options.run.training = arguments.optimizer.step.training;
  options.data_parallel = true;
  options.on_step = [](const train::Report&) { return is_interrupted == 0; };

  if (options.resume && exists(*options.checkpoint)) train::untie_as_in_checkpoint(graph, *options.checkpoint);
  const auto [loss, metrics, datasets] = objective_for(plan, inputs, files, feeds, arguments);
  if (arguments.objective.new_head) {
    for (const auto& [name, tensor] : graph.outputs()) {
      for (const Node node : backward_walk({tensor}, {.bodies = false})) own_nodes.insert(node.name());
    }
  }
  const train::Dataset& data = datasets.training;
  if (datasets.validation) options.validation = *datasets.validation;
  options.metrics = metrics;
  options.feeds = feeds;
  std::optional<lora::Adapters> adapters;
  if (arguments.adapters.rank) adapters = add_adapters(loss, arguments, own_nodes);
  const Tensors adapted = adapters ? values_of(adapters->weights()) : Tensors();
  const Node step =
      plan.step ? *plan.step : minimize(loss, arguments.optimizer, adapted, train::count_steps(data, options));
  if (leads && options.resume && !exists(*options.checkpoint))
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
  std::vector<Node> added = graph.nodes();
  std::erase_if(added, [&](Node node) { return own_nodes.contains(node.name()); });
  graph.remove(added);
  for (const auto& [input, names] : datasets.column_names) {
    if (has_extension(output, ".onnx")) set_column_names(input, names);
  }
  try {
    if (adapters && arguments.adapters.output) adapters->save(*arguments.adapters.output, arguments.adapters.root);
    if (adapters) adapters->merge(arguments.adapters.requantize);
    graph.save(output);
  } catch (const Error& error) {
    if (!is_kept) throw;
    fail(error.kind(), "{}; the trained weights are in {}, so add --resume to save them again", error.what(),
         *options.checkpoint);
  }
  print(summarize(history));
  if (const std::optional<train::Best>& best = history.best)
    print(text("saved step {}, with the best validation {}: {:.6g}", best->step, options.keep_best.value_or("loss"),
               best->score));
}

}  // namespace regraft::cli
