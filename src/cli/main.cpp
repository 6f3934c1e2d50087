// The command line. CLI11 is slow to compile, so only this file sees it.
#include <CLI/CLI.hpp>
#include <cmath>
#include <cstdio>

#include "cli/commands.h"
#include "cli/parsing.h"
#include "cli/terminal.h"
#include "regraft/limits.h"
#include "regraft/message.h"

namespace regraft::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kUsage = 2;

/// Takes one value each time it is given, so that it never swallows MODEL.
template <class T>
CLI::Option* add_repeated(CLI::App& command, const std::string& flags, std::vector<T>& values,
                          const std::string& help) {
  return command.add_option(flags, values, help)->allow_extra_args(false);
}

template <class T>
CLI::Option* add_optional(CLI::App& command, const std::string& flags, std::optional<T>& value,
                          const std::string& help) {
  return command.add_option_function<T>(
      flags, [&value](const T& given) { value = given; }, help);
}

/// A slip such as `-o model.onnx` then overwrites nothing.
CLI::Validator ends_in(const std::vector<std::string>& extensions) {
  const auto complaint = [extensions](const std::string& path) -> std::string {
    if (std::ranges::any_of(extensions, std::bind_front(has_extension, path))) return {};
    return text("expected a name that ends in {}, got {}", CLI::detail::join(extensions, " or "), quote(path));
  };
  return {complaint, ""};
}

CLI::Validator number(const std::string& expected, bool (*accepts)(double)) {
  const auto complaint = [=](const std::string& given) -> std::string {
    char* end = nullptr;
    const double value = std::strtod(given.c_str(), &end);
    if (!given.empty() && *end == '\0' && std::isfinite(value) && accepts(value)) return {};
    return text("expected {}, got {}", expected, quote(given));
  };
  return {complaint, ""};
}

CLI::Validator not_negative() {
  return number("a number of 0 or more", [](double value) { return value >= 0; });
}

/// A UsageError, unless `accept` takes the text without an Error.
CLI::Option* add_parsed(CLI::App& command, const std::string& flag, const std::string& help,
                        const std::function<void(const std::string&)>& accept) {
  const auto take = [=](const std::string& given) {
    try {
      accept(given);
    } catch (const Error& error) {
      throw UsageError(error.within(flag).what());
    }
  };
  return command.add_option_function<std::string>(flag, take, help);
}

void add_memory_budget(CLI::App& command, std::optional<int64_t>& budget) {
  add_parsed(command, "--memory-budget", "Recompute values to stay within this: 1.5GiB",
             [&budget](const std::string& given) { budget = parse_bytes(given); })
      ->type_name("SIZE");
}

void add_limit(CLI::App& command, const std::string& flag, int64_t Limits::*limit, int64_t (*parse)(std::string_view),
               const std::string& help) {
  add_parsed(command, flag, help, [=](const std::string& given) {
    Limits limits = get_limits();
    limits.*limit = parse(given);
    set_limits(limits);
  })->type_name(parse == parse_bytes ? "SIZE" : "N");
}

void add_model_options(CLI::App& command, ModelArguments& model) {
  command.add_option("MODEL", model.path, "An ONNX, TensorFlow or Keras file, or a SavedModel folder")
      ->required()
      ->type_name("");
  command.add_option_function<int>("--threads", set_threads, "Default: REGRAFT_THREADS, or every core")
      ->type_name("N")
      ->check(number("a count of 1 or more", [](double count) { return count >= 1; }));
  command.option_defaults()->group("Loading");
  add_repeated(command, "--shape", model.shapes, "Replace an input's declared shape: image=1,3,224,224")
      ->type_name("NAME=SIZES");
  add_optional(command, "--checkpoint", model.checkpoint, "TensorFlow weights; default: those beside the model")
      ->type_name("PREFIX");
  add_optional(command, "--signature", model.signature, "The TensorFlow signature to use")->type_name("KEY");
  add_repeated(command, "--tag", model.tags, "The tags of the SavedModel's graph to use")
      ->type_name("TAG")
      ->delimiter(',');
  command.option_defaults()->group("Limits");
  add_limit(command, "--max-memory", &Limits::memory, parse_bytes, "For all arrays; default: 90% of the machine's");
  add_limit(command, "--max-nesting", &Limits::nesting, parse_count, "Of loops, branches and calls; default: 100");
  add_limit(command, "--max-nodes", &Limits::nodes, parse_count, "With functions and loops expanded; default: 4194304");
}

void add_feed_options(CLI::App& command, FeedArguments& feeds) {
  command.option_defaults()->group("Inputs");
  add_optional(command, "--inputs", feeds.archive, "Arrays keyed by tensor name")->type_name("IN.npz");
  add_repeated(command, "-i,--input", feeds.files, "A .npy, .npz, .png, .jpg or .csv file; one input needs no NAME")
      ->type_name("[NAME=]FILE");

  command.option_defaults()->group("Tables");
  add_optional(command, "--columns", feeds.tables.columns, "Those to feed, in the model's order: names, 3,1,2 or 2-9")
      ->type_name("A,B");
  CLI::Option* header = command.add_flag_callback(
      "--header", [&feeds] { feeds.tables.header = true; }, "A first line such as 0,1,2 names the columns");
  command
      .add_flag_callback(
          "--no-header", [&feeds] { feeds.tables.header = false; }, "Such a line is data")
      ->excludes(header);

  data::ImageOptions& images = feeds.images;
  const CLI::Validator any_number = number("a number", [](double) { return true; });
  command.option_defaults()->group("Images, fed as (pixel * scale - mean) / std with pixel in [0, 1]");
  add_optional(command, "--scale", images.scale, "Default: 1, or 255 for an integer input")
      ->type_name("X")
      ->check(any_number);
  add_repeated(command, "--mean", images.mean, "One value, or one for each channel")
      ->type_name("X[,X,X]")
      ->delimiter(',')
      ->check(any_number);
  add_repeated(command, "--std", images.std, "One value, or one for each channel")
      ->type_name("X[,X,X]")
      ->delimiter(',')
      ->check(number("a number above 0", [](double deviation) { return deviation > 0; }));
  command.add_flag("--bgr", images.bgr, "Feed blue first and red last");
  const auto set_layout = [&images](const std::string& name) {
    images.layout = name == "chw" ? data::Layout::channels_first : data::Layout::channels_last;
  };
  command
      .add_option_function<std::string>("--layout", set_layout, "Channels first or last, if the shape does not tell")
      ->type_name("chw|hwc")
      ->check(CLI::IsMember({"chw", "hwc"}).description(""));
}

void add_fetch_option(CLI::App& command, std::vector<std::string>& fetches) {
  add_repeated(command, "--fetch", fetches, "A tensor to take as an output; default: the model's own")
      ->type_name("NAME");
}

void add_output_option(CLI::App& command, std::optional<std::string>& output) {
  add_optional(command, "-o,--output", output, "Write the arrays, keyed by name, and print no summary; or one .npy")
      ->type_name("OUT.npz")
      ->check(ends_in({".npz", ".npy"}));
}

template <class Options>
void add_tolerances(CLI::App& command, Options& tolerances) {
  add_optional(command, "--rtol", tolerances.rtol, "Error allowed, times the largest magnitude; float32: 1e-4")
      ->type_name("X")
      ->check(not_negative());
  add_optional(command, "--atol", tolerances.atol, "Error allowed besides; float32: 1e-6")
      ->type_name("X")
      ->check(not_negative());
}

void add_save_options(CLI::App& command, ConvertOptions& saving) {
  command.option_defaults()->group("Saving");
  add_optional(command, "--format", saving.format, "onnx, graphdef, metagraph, savedmodel or tensorboard")
      ->type_name("FORMAT")
      ->check(CLI::IsMember({"onnx", "graphdef", "metagraph", "savedmodel", "tensorboard"}).description(""));
  add_optional(command, "--opset", saving.opset, "The ONNX opset to write")
      ->type_name("N")
      ->check(number("a whole number", [](double opset) { return opset == std::trunc(opset); }));
  command.add_flag_callback(
      "--no-verify", [&saving] { saving.verify = false; }, "Do not read the file back and compare it with its source");
  add_tolerances(command, saving);
}

void add_inspect(CLI::App& app, InspectArguments& arguments) {
  CLI::App& command =
      *app.add_subcommand("inspect", "List a model's inputs, outputs, weights and ops, and what cannot run");
  CLI::Option* json = command.add_flag("--json", arguments.json, "Print JSON");
  CLI::Option* dot = command.add_flag("--dot", arguments.dot, "Print a picture for Graphviz")->excludes(json);
  command.add_option("--depth", arguments.depth, "Draw one box for the nodes whose names share N leading parts")
      ->type_name("N")
      ->check(CLI::Range(1, 1000).description(""))
      ->needs(dot);
  add_repeated(command, "--highlight", arguments.highlight, "Colour the nodes of an op, or whose names match")
      ->type_name("OP|REGEX")
      ->needs(dot);
  add_model_options(command, arguments.model);
  command.footer(
      "Examples:\n  regraft inspect model.onnx --shape image=1,3,224,224\n"
      "  regraft inspect model.onnx --dot --highlight Conv | dot -Tsvg > model.svg");
  command.callback([&arguments] { inspect(arguments); });
}

void add_run(CLI::App& app, RunArguments& arguments) {
  CLI::App& command = *app.add_subcommand("run", "Compute a model's outputs, or any of its tensors");
  add_fetch_option(command, arguments.fetches);
  add_output_option(command, arguments.output);
  add_model_options(command, arguments.model);
  add_feed_options(command, arguments.feeds);
  command.footer(
      "Examples:\n"
      "  regraft run model.onnx --inputs in.npz -o out.npz\n"
      "  regraft run model.onnx -i cat.jpg --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225");
  command.callback([&arguments] { run(arguments); });
}

void add_grad(CLI::App& app, GradArguments& arguments) {
  CLI::App& command = *app.add_subcommand("grad", "Compute the gradient of one tensor with respect to others");
  add_optional(command, "--of", arguments.of, "The tensor whose sum is differentiated; default: the only output")
      ->type_name("NAME");
  add_optional(command, "--index", arguments.index, "One element in place of the sum: 281, 0,281 or max")
      ->type_name("INDEX");
  add_repeated(command, "--wrt", arguments.wrt, "An input, weight or inner tensor; default: the only float input")
      ->type_name("NAME");
  add_output_option(command, arguments.output);
  add_optional(command, "--picture", arguments.picture, "Draw the first gradient as a saliency map")
      ->type_name("OUT.png")
      ->check(ends_in({".png"}));
  add_memory_budget(command, arguments.memory_budget);
  add_optional(command, "--save", arguments.save, "Write a model that computes the gradients; needs no inputs")
      ->type_name("BACKWARD.onnx");
  add_model_options(command, arguments.model);
  add_save_options(command, arguments.saving);
  add_feed_options(command, arguments.feeds);
  command.footer(
      "Examples:\n"
      "  regraft grad model.onnx -i cat.jpg --index max --picture saliency.png\n"
      "  regraft grad model.onnx --inputs in.npz --of loss --wrt x --wrt dense/kernel -o gradients.npz\n"
      "  regraft grad model.onnx --of energy --wrt positions --save forces.onnx");
  command.callback([&arguments] { grad(arguments); });
}

CLI::Validator whole_count() {
  return number("a whole number of 1 or more", [](double value) { return value >= 1 && value == std::trunc(value); });
}

void add_count(CLI::App& command, const std::string& flag, std::optional<int64_t>& count, const std::string& help) {
  add_optional(command, flag, count, help)->type_name("N")->check(whole_count());
}

void add_data_options(CLI::App& command, TrainArguments& arguments) {
  command.option_defaults()->group("Data");
  add_repeated(command, "--data", arguments.data.sources, "An .npz, .npy or .csv file, or a folder of images by class")
      ->type_name("[NAME=]PATH")
      ->required();
  add_optional(command, "--labels", arguments.data.labels, "A file, an array's key, or columns by name or from 1")
      ->type_name("WHICH");
  add_optional(command, "--drop", arguments.data.drop, "Columns to leave out, such as an id")->type_name("A,B");
  add_count(command, "--batch-size", arguments.fit.batch_size, "For each process; default: 32");
  command.add_flag_callback(
      "--no-shuffle", [&arguments] { arguments.fit.shuffle = false; }, "Keep the data's order");
  command.add_option("--seed", arguments.fit.seed, "For the order, the split and dropout; default: 0")->type_name("N");
  CLI::Option* share =
      command
          .add_option("--validation", std::get<double>(arguments.fit.validation), "The share of examples to hold out")
          ->type_name("X")
          ->check(number("a number from 0 to below 1", [](double x) { return x >= 0 && x < 1; }));
  add_optional(command, "--validation-data", arguments.validation_data, "Or examples of its own")
      ->type_name("PATH")
      ->excludes(share);
  add_count(command, "--validate-every", arguments.fit.validate_every, "In steps; default: each epoch");
}

void add_loss_options(CLI::App& command, TrainArguments& arguments) {
  command.option_defaults()->group("Loss");
  add_optional(command, "--loss", arguments.loss, "mse, l1, huber, cross-entropy, sigmoid-cross-entropy, or a tensor")
      ->type_name("LOSS");
  add_optional(command, "--of", arguments.of, "The tensor to compare with the labels; default: the only output")
      ->type_name("NAME");
  add_optional(command, "--class-axis", arguments.objective.class_axis,
               "For cross-entropy, where the labels do not tell")
      ->type_name("N");
  add_optional(command, "--ignore-index", arguments.objective.ignore_index, "The label that marks padding")
      ->type_name("N");
  add_optional(command, "--label-smoothing", arguments.objective.label_smoothing, "From 0 to 1")->type_name("X");
  add_optional(command, "--train-op", arguments.train_op, "Run this step of the model's own")->type_name("NODE");
}

void add_optimizer_options(CLI::App& command, OptimizerArguments& optimizer) {
  const CLI::Validator positive = number("a number above 0", [](double value) { return value > 0; });
  command.option_defaults()->group("Optimizer");
  add_optional(command, "--optimizer", optimizer.name, "sgd, adagrad, rmsprop, adam (the default) or adamw")
      ->type_name("NAME")
      ->check(CLI::IsMember({"sgd", "adagrad", "rmsprop", "adam", "adamw"}).description(""));
  add_optional(command, "--lr", optimizer.rate, "Default: 0.001 for adam and adamw, else 0.01")
      ->type_name("X")
      ->check(not_negative());
  add_optional(command, "--momentum", optimizer.momentum, "For sgd and rmsprop")->type_name("X")->check(not_negative());
  add_optional(command, "--weight-decay", optimizer.weight_decay, "Default: 0.01 for adamw, else 0")
      ->type_name("X")
      ->check(not_negative());
  add_optional(command, "--schedule", optimizer.schedule, "Fall to zero by the last step")
      ->type_name("linear|cosine")
      ->check(CLI::IsMember({"linear", "cosine"}).description(""));
  add_count(command, "--warm-up", optimizer.warm_up, "Rise over this many updates first");
  add_optional(command, "--clip-norm", optimizer.step.clip_norm, "Of all gradients together")
      ->type_name("X")
      ->check(positive);
  add_optional(command, "--clip-value", optimizer.step.clip_value, "Of each element")->type_name("X")->check(positive);
  command.add_option("--accumulate", optimizer.step.accumulate, "Steps to each update")
      ->type_name("N")
      ->check(whole_count());
  add_repeated(command, "--weights", optimizer.weights, "Train only these: a name, or a pattern such as 'head/*'")
      ->type_name("PATTERN");
  add_repeated(command, "--freeze", optimizer.freeze, "Do not train these")->type_name("PATTERN");
  command.add_flag_callback(
      "--no-training-mode", [&optimizer] { optimizer.step.training = false; },
      "Leave dropout off and batch statistics as they are");
}

void add_train(CLI::App& app, TrainArguments& arguments) {
  CLI::App& command = *app.add_subcommand("train", "Train a model on data, and save the result");
  train::FitOptions& fit = arguments.fit;
  command.add_option("-o,--output", arguments.output, "The trained model: .onnx, .pb, .meta or a SavedModel folder")
      ->required()
      ->type_name("TRAINED");
  add_count(command, "--steps", fit.steps, "Stop after this many batches");
  add_count(command, "--epochs", fit.epochs, "Or passes over the data; default: 1");
  add_optional(command, "--logdir", fit.logdir, "Write scalars and the graph for TensorBoard")->type_name("FOLDER");
  command.add_flag("--resume", fit.resume, "Carry on from the checkpoint");
  add_optional(command, "--checkpoint-file", fit.checkpoint, "Default: TRAINED.checkpoint")->type_name("FILE");
  add_count(command, "--checkpoint-every", fit.checkpoint_every, "In steps; default: each minute");
  command.add_flag_callback(
      "--no-progress", [&fit] { fit.progress = false; }, "Show no progress bar");
  add_memory_budget(command, fit.run.memory_budget);
  add_model_options(command, arguments.model);
  add_data_options(command, arguments);
  add_loss_options(command, arguments);
  add_optimizer_options(command, arguments.optimizer);
  add_feed_options(command, arguments.feeds);
  command.footer(
      "Examples:\n"
      "  regraft train model.onnx --data data.npz --loss mse --optimizer sgd --lr 0.01 --steps 100 -o trained.onnx\n"
      "  mpirun -n 4 regraft train model.onnx --data photos --loss cross-entropy --epochs 5 -o trained.onnx");
  command.callback([&arguments] { train_model(arguments); });
}

void add_convert(CLI::App& app, ConvertArguments& arguments) {
  CLI::App& command = *app.add_subcommand("convert", "Write a model in another format, and check the result");
  add_fetch_option(command, arguments.fetches);
  add_model_options(command, arguments.model);
  command.option_defaults()->group("Options");
  command.add_option("OUT", arguments.output, "A name ending in .onnx, .pb, .pbtxt or .meta, or a SavedModel folder")
      ->required()
      ->type_name("");
  add_save_options(command, arguments.saving);
  add_feed_options(command, arguments.feeds);
  command.footer(
      "The check runs on generated values for the inputs that are not given.\n\n"
      "Examples:\n"
      "  regraft convert saved_model model.onnx --opset 17\n"
      "  regraft convert model.onnx saved_model --inputs in.npz");
  command.callback([&arguments] { convert(arguments); });
}

void add_diff(CLI::App& app, DiffArguments& arguments) {
  CLI::App& command = *app.add_subcommand("diff", "Run two models, and name the first tensor that differs");
  add_fetch_option(command, arguments.fetches);
  command.add_flag("--outputs-only", arguments.options.outputs_only, "Leave inner tensors and weights out");
  add_tolerances(command, arguments.options);
  add_model_options(command, arguments.model);
  command.option_defaults()->group("Options");
  command.add_option("OTHER", arguments.other, "Another model, or an .npz file of tensors that a runtime recorded")
      ->required()
      ->type_name("");
  add_feed_options(command, arguments.feeds);
  command.footer(
      "Two models run on generated values for the inputs that are not given. The exit status is 1 if they differ.\n\n"
      "Examples:\n"
      "  regraft diff model.pb model.onnx\n"
      "  regraft diff model.onnx recorded.npz --inputs in.npz");
  command.callback([&arguments] { diff(arguments); });
}

void add_bench(CLI::App& app, BenchArguments& arguments) {
  CLI::App& command = *app.add_subcommand("bench", "Measure a model's time and memory, by op");
  command.add_flag("--grad", arguments.grad, "Time the gradient of the sum of the outputs");
  add_repeated(command, "--of", arguments.of, "A tensor to compute or differentiate; default: every output")
      ->type_name("NAME");
  add_repeated(command, "--wrt", arguments.wrt, "Implies --grad; default: every weight")->type_name("NAME");
  add_memory_budget(command, arguments.memory_budget);
  command.add_option("--seconds", arguments.seconds, "How long to keep running; default: 1")
      ->type_name("X")
      ->check(not_negative());
  command.add_option("--top", arguments.top, "How many of the slowest nodes to list; default: 10")
      ->type_name("N")
      ->check(not_negative());
  add_model_options(command, arguments.model);
  add_feed_options(command, arguments.feeds);
  command.footer(
      "Inputs that are not given are made up. Examples:\n"
      "  regraft bench model.onnx --shape image=8,3,224,224\n"
      "  regraft bench model.onnx --grad --memory-budget 400MiB");
  command.callback([&arguments] { bench(arguments); });
}

void parse_and_run(int argc, char** argv) {
  CLI::App app("Runs, differentiates, trains and converts ONNX, TensorFlow and Keras models, without their frameworks.",
               "regraft");
  app.set_version_flag("--version", "regraft " + version(), "Print the version and exit");
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(34);
  app.get_formatter()->label("SUBCOMMAND", "COMMAND");
  app.group("Commands");
  app.footer("'regraft COMMAND --help' lists a command's options. Exit status: 0, 1 for a failure, 2 for misuse.");

  InspectArguments inspect_arguments;
  RunArguments run_arguments;
  GradArguments grad_arguments;
  TrainArguments train_arguments;
  ConvertArguments convert_arguments;
  DiffArguments diff_arguments;
  BenchArguments bench_arguments;
  add_inspect(app, inspect_arguments);
  add_run(app, run_arguments);
  add_grad(app, grad_arguments);
  add_train(app, train_arguments);
  add_convert(app, convert_arguments);
  add_diff(app, diff_arguments);
  add_bench(app, bench_arguments);

  const auto usage_error = [&](const std::string& problem) {
    if (!app.get_subcommands().empty()) {
      return UsageError(text("{}; see 'regraft {} --help'", problem, app.get_subcommands()[0]->get_name()));
    }
    std::vector<std::string> commands;
    for (const CLI::App* command : app.get_subcommands({})) commands.push_back(command->get_name());
    return UsageError(text("expected a command ({}){}; see 'regraft --help'", CLI::detail::join(commands, ", "),
                           argc > 1 ? ", got " + quote(argv[1]) : ""));
  };
  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) throw usage_error({});
  } catch (const CLI::Success& request) {
    app.exit(request);
  } catch (const CLI::ParseError& error) {
    throw usage_error(error.what());
  }
  if (std::fflush(stdout) != 0 || std::ferror(stdout)) fail(Error::Kind::file, "cannot write to standard output");
}

}  // namespace
}  // namespace regraft::cli

int main(int argc, char** argv) {
  using namespace regraft;
  using namespace regraft::cli;
  try {
    parse_and_run(argc, argv);
    return 0;
  } catch (const UsageError& error) {
    print_error(error.what());
    return kUsage;
  } catch (const std::bad_alloc&) {
    print_error("out of memory");
  } catch (const std::exception& error) {
    print_error(error.what());
  }
  return kFailure;
}
