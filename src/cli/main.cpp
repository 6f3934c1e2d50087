// The command line. CLI11 is slow to compile, so only this file sees it.
#include <CLI/CLI.hpp>
#include <cmath>
#include <cstdio>

#include "cli/advice.h"
#include "cli/commands.h"
#include "cli/output.h"
#include "cli/parsing.h"
#include "regraft/device.h"
#include "regraft/limits.h"
#include "regraft/message.h"

namespace regraft::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kUsage = 2;

/// `type` stands for the value in the help. A list takes one value each time, so that it never swallows MODEL.
template <class T>
CLI::Option* add(CLI::App& command, const char* flags, const char* type, T& value, const std::string& help,
                 const CLI::Validator& check = {}) {
  CLI::Option* option = nullptr;
  if constexpr (requires { value.has_value(); }) {
    using Given = typename T::value_type;
    option = command.add_option_function<Given>(
        flags, [&value](const Given& given) { value = given; }, help);
  } else {
    option = command.add_option(flags, value, help)->allow_extra_args(false);
  }
  return option->type_name(type)->check(check);
}

void add_off_flag(CLI::App& command, const char* flag, bool& turned_off, const char* help) {
  command.add_flag_callback(
      flag, [&turned_off] { turned_off = false; }, help);
}

CLI::Validator one_of(const std::vector<std::string>& words) { return CLI::IsMember(words).description(""); }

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

CLI::Validator whole_count() {
  return number("a whole number of 1 or more", [](double value) { return value >= 1 && value == std::trunc(value); });
}

void add_count(CLI::App& command, const char* flag, std::optional<int64_t>& count, const std::string& help) {
  add(command, flag, "N", count, help, whole_count());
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

/// The device is opened at once, so that nothing is read or written without it.
void add_device_option(CLI::App& command, std::string& device) {
  const auto open = [&device](const std::string& name) { device = find_device(name); };
  command.add_option_function<std::string>("--device", open, "cpu (the default), cuda, cuda:N or pjrt:PLUGIN.so")
      ->type_name("DEVICE");
}

void add_execution_options(CLI::App& command, RunOptions& run) {
  add_device_option(command, run.device);
  add_parsed(command, "--memory-budget", "Recompute values to stay within this: 1.5GiB",
             [&run](const std::string& given) { run.memory_budget = parse_bytes(given); })
      ->type_name("SIZE");
  add_parsed(command, "--precision", "Of matmuls and convolutions; default: float32",
             [&run](const std::string& name) {
               run.precision = name == "bfloat16" ? Precision::bfloat16 : Precision::float32;
             })
      ->type_name("float32|bfloat16")
      ->check(one_of({"float32", "bfloat16"}));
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
  add(command, "MODEL", "", model.path, "An ONNX, TensorFlow, Keras or TFLite file, or a SavedModel folder")
      ->required();
  command.add_option_function<int>("--threads", set_threads, "Default: REGRAFT_THREADS, or every core")
      ->type_name("N")
      ->check(number("a count of 1 or more", [](double count) { return count >= 1; }));
  command.option_defaults()->group("Loading");
  add(command, "--shape", "NAME=SIZES", model.shapes,
      "An input's shape: image=1,3,224,224. An inner tensor becomes an input; its dtype may follow: ids=1,8:int64");
  add(command, "--checkpoint", "PREFIX", model.checkpoint, "TensorFlow weights; default: those beside the model");
  add(command, "--signature", "KEY", model.signature, "The TensorFlow signature to use");
  add(command, "--tag", "TAG", model.tags, "The tags of the SavedModel's graph to use")->delimiter(',');
  command.option_defaults()->group("Limits");
  add_limit(command, "--max-memory", &Limits::memory, parse_bytes, "For all arrays; default: 90% of the machine's");
  add_limit(command, "--max-nesting", &Limits::nesting, parse_count, "Of loops, branches and calls; default: 100");
  add_limit(command, "--max-nodes", &Limits::nodes, parse_count, "With functions and loops expanded; default: 4194304");
}

void add_feed_options(CLI::App& command, FeedArguments& feeds) {
  command.option_defaults()->group("Inputs");
  add(command, "--inputs", "IN.npz", feeds.archive, "Arrays keyed by tensor name");
  add(command, "-i,--input", "[NAME=]FILE", feeds.files,
      "A .npy, .npz, .png, .jpg or .csv file; one input needs no NAME");

  command.option_defaults()->group("Tables");
  add(command, "--columns", "A,B", feeds.tables.columns, "Those to feed, in the model's order: names, 3,1,2 or 2-9");
  CLI::Option* header = command.add_flag_callback(
      "--header", [&feeds] { feeds.tables.header = true; }, "A first line such as 0,1,2 names the columns");
  command
      .add_flag_callback(
          "--no-header", [&feeds] { feeds.tables.header = false; }, "Such a line is data")
      ->excludes(header);

  data::ImageOptions& images = feeds.images;
  const CLI::Validator any_number = number("a number", [](double) { return true; });
  command.option_defaults()->group("Images, fed as (pixel * scale - mean) / std with pixel in [0, 1]");
  add(command, "--preprocess", "HOW", images.preprocess,
      "imagenet, none or a .json file; default: a preprocessor_config.json beside MODEL");
  add(command, "--scale", "X", images.scale, "Default: 1, or 255 for an integer input", any_number);
  add(command, "--mean", "X[,X,X]", images.mean, "One value, or one for each channel", any_number)->delimiter(',');
  add(command, "--std", "X[,X,X]", images.std, "One value, or one for each channel",
      number("a number above 0", [](double deviation) { return deviation > 0; }))
      ->delimiter(',');
  command.add_flag("--bgr", images.bgr, "Feed blue first and red last");
  const auto set_crop = [&images](const std::string& name) {
    images.crop = name == "center" ? data::Crop::center : data::Crop::random;
  };
  command.add_option_function<std::string>("--crop", set_crop, "Take a part; random only in steps of training")
      ->type_name("center|random")
      ->check(one_of({"center", "random"}));
  add(command, "--crop-fraction", "X", images.crop_fraction, "Of the largest part that fits; default: 0.875",
      any_number);
  const auto set_filter = [&images](const std::string& name) {
    using enum ops::Interpolation;
    images.interpolation = name == "nearest" ? nearest : name == "linear" ? linear : cubic;
  };
  command.add_option_function<std::string>("--interpolation", set_filter, "nearest, linear (the default) or cubic")
      ->type_name("FILTER")
      ->check(one_of({"nearest", "linear", "cubic"}));
  const auto set_layout = [&images](const std::string& name) {
    images.layout = name == "chw" ? data::Layout::channels_first : data::Layout::channels_last;
  };
  command
      .add_option_function<std::string>("--layout", set_layout, "Channels first or last, if the shape does not tell")
      ->type_name("chw|hwc")
      ->check(one_of({"chw", "hwc"}));
}

void add_fetch_option(CLI::App& command, std::vector<std::string>& fetches) {
  add(command, "--fetch", "NAME", fetches, "A tensor to take as an output; default: the model's own");
}

void add_output_option(CLI::App& command, std::optional<std::string>& output) {
  add(command, "-o,--output", "OUT.npz", output, "Write the arrays, keyed by name, and print no summary; or one .npy",
      ends_in({".npz", ".npy"}));
}

template <class Options>
void add_tolerances(CLI::App& command, Options& tolerances) {
  add(command, "--rtol", "X", tolerances.rtol, "Error allowed, times the largest magnitude; float32: 1e-4",
      not_negative());
  add(command, "--atol", "X", tolerances.atol, "Error allowed besides; float32: 1e-6", not_negative());
}

void add_save_options(CLI::App& command, ConvertOptions& saving) {
  command.option_defaults()->group("Saving");
  add(command, "--format", "FORMAT", saving.format,
      "onnx, graphdef, keras, metagraph, savedmodel, stablehlo, tensorboard or tflite",
      one_of({"onnx", "graphdef", "keras", "metagraph", "savedmodel", "stablehlo", "tensorboard", "tflite"}));
  add(command, "--opset", "N", saving.opset, "The ONNX opset to write",
      number("a whole number", [](double opset) { return opset == std::trunc(opset); }));
  add_off_flag(command, "--no-verify", saving.verify, "Do not read the file back and compare it with its source");
  add_tolerances(command, saving);
}

void add_inspect_options(CLI::App& command, InspectArguments& arguments) {
  CLI::Option* json = command.add_flag("--json", arguments.json, "Print JSON");
  CLI::Option* dot = command.add_flag("--dot", arguments.dot, "Print a picture for Graphviz")->excludes(json);
  add(command, "--depth", "N", arguments.depth, "Draw one box for the nodes whose names share N leading parts",
      CLI::Range(1, 1000).description(""))
      ->needs(dot);
  add(command, "--highlight", "OP|REGEX", arguments.highlight, "Colour the nodes of an op, or whose names match")
      ->needs(dot);
  add_model_options(command, arguments.model);
  command.footer(
      "Examples:\n  regraft inspect model.onnx --shape image=1,3,224,224\n"
      "  regraft inspect model.onnx --dot --highlight Conv | dot -Tsvg > model.svg");
}

void add_labels_option(CLI::App& command, std::optional<std::string>& labels) {
  add(command, "--labels", "FILE", labels, "The names of the classes: one to a line, or a config.json");
}

void add_run_options(CLI::App& command, RunArguments& arguments) {
  add_fetch_option(command, arguments.fetches);
  add_count(command, "--top", arguments.top, "Print the best classes; default with --labels: 5");
  add_labels_option(command, arguments.labels);
  add_output_option(command, arguments.output);
  add_execution_options(command, arguments.run);
  add_model_options(command, arguments.model);
  add_feed_options(command, arguments.feeds);
  command.footer(
      "Examples:\n"
      "  regraft run model.onnx --inputs in.npz -o out.npz\n"
      "  regraft run model.onnx -i cat.jpg --preprocess imagenet --labels classes.txt");
}

void add_grad_options(CLI::App& command, GradArguments& arguments) {
  add(command, "--of", "NAME", arguments.of, "The tensor whose sum is differentiated; default: the only output");
  add(command, "--index", "INDEX", arguments.index, "One element in place of the sum: 281, 0,281 or max");
  add(command, "--wrt", "NAME", arguments.wrt, "An input, weight or inner tensor; default: the only float input");
  add_output_option(command, arguments.output);
  add(command, "--picture", "OUT.png", arguments.picture, "Draw the first gradient as a saliency map",
      ends_in({".png"}));
  add_execution_options(command, arguments.run);
  add(command, "--save", "BACKWARD.onnx", arguments.save, "Write a model that computes the gradients; needs no inputs");
  add_model_options(command, arguments.model);
  add_save_options(command, arguments.saving);
  add_feed_options(command, arguments.feeds);
  command.footer(
      "Examples:\n"
      "  regraft grad model.onnx -i cat.jpg --index max --picture saliency.png\n"
      "  regraft grad model.onnx --inputs in.npz --of loss --wrt x --wrt dense/kernel -o gradients.npz\n"
      "  regraft grad model.onnx --of energy --wrt positions --save forces.onnx");
}

void add_explain_options(CLI::App& command, ExplainArguments& arguments) {
  explain::ReportOptions& options = arguments.options;
  add(command, "--method", "A,B", options.methods, "Default: grad-cam for a picture, else integrated-gradients")
      ->delimiter(',');
  add(command, "-o,--output", "OUT.png", arguments.outputs, "Draw the maps or bars; or OUT.npz, for the numbers",
      ends_in({".png", ".npz"}));
  add_labels_option(command, arguments.labels);
  add(command, "--class", "CLASS", arguments.target, "The one to explain, by name or number; default: the best");
  add(command, "--top", "N", options.top, "How many classes to print; default: 5", whole_count());
  add(command, "--of", "NAME", arguments.of, "The scores of the classes; default: the only output");
  add(command, "--wrt", "NAME", arguments.wrt, "An input or inner tensor; default: the picture, or all float inputs");
  add_execution_options(command, options.run);
  command.option_defaults()->group("Methods");
  add(command, "--baseline", "X|[NAME=]FILE", arguments.baseline, "A number, or examples; default: 0, as fed");
  add(command, "--layer", "NAME", arguments.layer, "For grad-cam; default: the last map of features");
  add(command, "--channel-axis", "N", options.channel_axis, "Of that layer, where the model does not tell");
  add(command, "--steps", "N", options.steps, "For integrated-gradients; default: 50", whole_count());
  add(command, "--samples", "N", options.samples, "For smooth-grad and gradient-shap; default: 25", whole_count());
  add(command, "--noise", "X", options.noise, "For smooth-grad; default: 0.15 of the input's range", not_negative());
  add_count(command, "--window", options.window, "For occlusion; default: a seventh of a picture, else 1");
  add_model_options(command, arguments.model);
  add_feed_options(command, arguments.feeds);
  command.footer(
      "The methods are grad-cam, integrated-gradients, deep-lift, gradient-shap, saliency, guided-backprop,\n"
      "smooth-grad and occlusion.\n\n"
      "Examples:\n"
      "  regraft explain model.onnx -i cat.jpg --preprocess imagenet --labels classes.txt -o cat.png\n"
      "  regraft explain model.onnx -i row.csv --baseline usual.csv --method deep-lift,gradient-shap -o bars.png");
}

void add_data_options(CLI::App& command, TrainArguments& arguments) {
  command.option_defaults()->group("Data");
  add(command, "--data", "[NAME=]PATH", arguments.sources, "An .npz, .npy or .csv file, or a folder of images by class")
      ->required();
  add(command, "--labels", "WHICH", arguments.loading.labels, "A file, an array's key, or columns by name or from 1");
  add(command, "--drop", "A,B", arguments.loading.drop, "Columns to leave out, such as an id");
  add_count(command, "--batch-size", arguments.fit.batch_size, "For each process; default: 32");
  add_off_flag(command, "--no-shuffle", arguments.fit.shuffle, "Keep the data's order");
  add(command, "--seed", "N", arguments.fit.seed, "For the order, the split and dropout; default: 0");
  CLI::Option* share =
      add(command, "--validation", "X", std::get<double>(arguments.fit.validation), "The share of examples to hold out",
          number("a number from 0 to below 1", [](double x) { return x >= 0 && x < 1; }));
  add(command, "--validation-data", "PATH", arguments.validation_data, "Or examples of its own")->excludes(share);
  add_count(command, "--validate-every", arguments.fit.validate_every, "In steps; default: each epoch");
  add(command, "--keep-best", "loss|accuracy", arguments.fit.keep_best, "Save the model of the best validation",
      one_of({"loss", "accuracy"}));
  add_count(command, "--patience", arguments.fit.patience, "Stop after so many validations that are no better");
}

void add_loss_options(CLI::App& command, TrainArguments& arguments) {
  command.option_defaults()->group("Loss");
  add(command, "--loss", "LOSS", arguments.loss, "mse, l1, huber, [sigmoid-]cross-entropy, next-token, or a tensor");
  add(command, "--of", "NAME", arguments.of, "The tensor to compare with the labels; default: the only output");
  command.add_flag("--new-head", arguments.objective.new_head, "Replace the last layer by one that fits the labels");
  add(command, "--class-axis", "N", arguments.objective.class_axis, "For cross-entropy, where the labels do not tell");
  add(command, "--ignore-index", "N", arguments.objective.ignore_index, "The label that marks padding");
  add(command, "--label-smoothing", "X", arguments.objective.label_smoothing, "From 0 to 1");
  add(command, "--train-op", "NODE", arguments.train_op, "Run this step of the model's own");
}

void add_optimizer_options(CLI::App& command, OptimizerArguments& optimizer) {
  const CLI::Validator positive = number("a number above 0", [](double value) { return value > 0; });
  command.option_defaults()->group("Optimizer");
  add(command, "--optimizer", "NAME", optimizer.name, "sgd, adagrad, rmsprop, adam (the default) or adamw",
      one_of({"sgd", "adagrad", "rmsprop", "adam", "adamw"}));
  add(command, "--lr", "X", optimizer.rate, "Default: 0.001 for adam and adamw, else 0.01", not_negative());
  add(command, "--momentum", "X", optimizer.momentum, "For sgd and rmsprop", not_negative());
  add(command, "--weight-decay", "X", optimizer.weight_decay, "Default: 0.01 for adamw, else 0", not_negative());
  add(command, "--schedule", "linear|cosine", optimizer.schedule, "Fall to zero by the last step",
      one_of({"linear", "cosine"}));
  add_count(command, "--warm-up", optimizer.warm_up, "Rise over this many updates first");
  add(command, "--clip-norm", "X", optimizer.step.clip_norm, "Of all gradients together", positive);
  add(command, "--clip-value", "X", optimizer.step.clip_value, "Of each element", positive);
  add(command, "--accumulate", "N", optimizer.step.accumulate, "Steps to each update", whole_count());
  add(command, "--weights", "PATTERN", optimizer.weights, "Train only these: a name, or a pattern such as 'head/*'");
  add(command, "--freeze", "PATTERN", optimizer.freeze, "Do not train these");
  add_off_flag(command, "--no-training-mode", optimizer.step.training,
               "Leave dropout off and batch statistics as they are");
}

void add_adapter_options(CLI::App& command, AdapterArguments& adapters) {
  command.option_defaults()->group("Adapters");
  CLI::Option* rank = add(command, "--lora", "RANK", adapters.rank,
                          "Train low-rank adapters, and merge them in the end", whole_count());
  lora::Options& options = adapters.options;
  add(command, "--lora-alpha", "X", options.alpha, "Default: twice the rank")->needs(rank);
  add(command, "--lora-dropout", "X", options.dropout, "On the adapters' inputs; default: 0")->needs(rank);
  add(command, "--lora-targets", "A,B", options.targets, "Such as q_proj,v_proj; default: all but the head")
      ->delimiter(',')
      ->needs(rank);
  command.add_flag("--dora", options.dora, "Also train the norms of the weights")->needs(rank);
  CLI::Option* folder =
      add(command, "--save-adapter", "FOLDER", adapters.output, "Also write the adapters, as PEFT does")->needs(rank);
  add(command, "--adapter-root", "NAME", adapters.root, "The model's name in the wrapper that was exported")
      ->needs(folder);
  command.add_flag("--requantize", adapters.requantize, "Merge into quantised weights, not into floats")->needs(rank);
}

void add_train_options(CLI::App& command, TrainArguments& arguments) {
  train::FitOptions& fit = arguments.fit;
  add(command, "-o,--output", "TRAINED", arguments.output,
      "The trained model: .onnx, .keras, .tflite, .pb, .meta or a SavedModel folder")
      ->required();
  add_count(command, "--steps", fit.steps, "Stop after this many batches");
  add_count(command, "--epochs", fit.epochs, "Or passes over the data; default: 1");
  add(command, "--logdir", "FOLDER", fit.logdir, "Write scalars and the graph for TensorBoard");
  command.add_flag("--resume", fit.resume, "Carry on from the checkpoint");
  add(command, "--checkpoint-file", "FILE", fit.checkpoint, "Default: TRAINED.checkpoint");
  add_count(command, "--checkpoint-every", fit.checkpoint_every, "In steps; default: each minute");
  add_off_flag(command, "--no-progress", fit.progress, "Show no progress bar");
  add_execution_options(command, fit.run);
  add_model_options(command, arguments.model);
  add_data_options(command, arguments);
  add_loss_options(command, arguments);
  add_optimizer_options(command, arguments.optimizer);
  add_adapter_options(command, arguments.adapters);
  add_feed_options(command, arguments.feeds);
  command.add_flag("--flip", arguments.feeds.images.flip, "Mirror half of a folder's images in each step");
  command.footer(
      "Examples:\n"
      "  regraft train model.onnx --data data.npz --loss mse --optimizer sgd --lr 0.01 --steps 100 -o trained.onnx\n"
      "  regraft train decoder.onnx --lora 8 --loss next-token --data tokens.npz -o tuned.onnx\n"
      "  mpirun -n 4 regraft train model.onnx --data photos --loss cross-entropy --epochs 5 -o trained.onnx");
}

void add_convert_options(CLI::App& command, ConvertArguments& arguments) {
  add_fetch_option(command, arguments.fetches);
  add_device_option(command, arguments.saving.device);
  add_model_options(command, arguments.model);
  command.option_defaults()->group("Options");
  add(command, "OUT", "", arguments.output,
      "A name ending in .onnx, .keras, .tflite, .pb, .pbtxt or .meta, or a SavedModel folder")
      ->required();
  add_save_options(command, arguments.saving);
  add(command, "--channels-last", "NAME", arguments.channels_last,
      "An input or an output whose axis 1 is to come last");
  command.option_defaults()->group("A smaller model");
  CLI::Option* precision = add(command, "--precision", "float16|int8|int4", arguments.precision,
                               "Rounds the weights, and reports the error", one_of({"float16", "int8", "int4"}));
  add(command, "--calibration", "[NAME=]DATA", arguments.calibration,
      "Typical inputs: .npz, .npy, .csv or a folder of images. With them int8 is for activations too")
      ->needs(precision);
  add(command, "--keep", "LAYER", arguments.quantizing.keep, "A layer to keep in float32, or a pattern with *")
      ->needs(precision);
  add(command, "--max-error", "X", arguments.quantizing.max_error,
      "Keeps the worst layers until the error is at most X",
      number("a number above 0", [](double error) { return error > 0; }))
      ->needs("--calibration");
  add_feed_options(command, arguments.feeds);
  command.footer(
      "The check runs on generated values for the inputs that are not given.\n\n"
      "Examples:\n"
      "  regraft convert saved_model model.onnx --opset 17\n"
      "  regraft convert model.onnx small.onnx --precision int8 --calibration photos\n"
      "  regraft convert model.onnx saved_model --inputs in.npz");
}

void add_simplify_options(CLI::App& command, SimplifyArguments& arguments) {
  add_fetch_option(command, arguments.fetches);
  add_model_options(command, arguments.model);
  command.option_defaults()->group("Options");
  add(command, "OUT", "", arguments.output, "A file or a folder, as for convert")->required();
  add_save_options(command, arguments.saving);
  add_feed_options(command, arguments.feeds);
  command.footer(
      "The check runs on generated values for the inputs that are not given.\n\n"
      "Examples:\n"
      "  regraft simplify model.onnx small.onnx\n"
      "  regraft simplify model.onnx small.onnx --shape image=1,3,224,224");
}

void add_diff_options(CLI::App& command, DiffArguments& arguments) {
  add_fetch_option(command, arguments.fetches);
  command.add_flag("--outputs-only", arguments.options.outputs_only, "Leave inner tensors and weights out");
  add_tolerances(command, arguments.options);
  add_device_option(command, arguments.options.device);
  add_model_options(command, arguments.model);
  command.option_defaults()->group("Options");
  add(command, "OTHER", "", arguments.other, "Another model, or an .npz file of tensors that a runtime recorded")
      ->required();
  add_feed_options(command, arguments.feeds);
  command.footer(
      "Two models run on generated values for the inputs that are not given. The exit status is 1 if they differ.\n\n"
      "Examples:\n"
      "  regraft diff model.pb model.onnx\n"
      "  regraft diff model.onnx recorded.npz --inputs in.npz");
}

void add_bench_options(CLI::App& command, BenchArguments& arguments) {
  command.add_flag("--grad", arguments.grad, "Time the gradient of the sum of the outputs");
  add(command, "--of", "NAME", arguments.of, "A tensor to compute or differentiate; default: every output");
  add(command, "--wrt", "NAME", arguments.wrt, "Implies --grad; default: every weight");
  add_execution_options(command, arguments.run);
  add(command, "--seconds", "X", arguments.seconds, "How long to keep running; default: 1", not_negative());
  add(command, "--top", "N", arguments.top, "How many of the slowest nodes to list; default: 10", not_negative());
  add_model_options(command, arguments.model);
  add_feed_options(command, arguments.feeds);
  command.footer(
      "Inputs that are not given are made up. Examples:\n"
      "  regraft bench model.onnx --shape image=8,3,224,224\n"
      "  regraft bench model.onnx --grad --memory-budget 400MiB");
}

template <class Arguments>
void add_command(CLI::App& app, const char* name, const char* help, void (*add_options)(CLI::App&, Arguments&),
                 void (*carry_out)(const Arguments&)) {
  const auto arguments = std::make_shared<Arguments>();
  const auto start = [=] {
    if constexpr (std::is_base_of_v<ModelAndFeeds, Arguments>) arguments->feeds.images.model = arguments->model.path;
    carry_out(*arguments);
  };
  add_options(*app.add_subcommand(name, help)->callback(start), *arguments);
}

void parse_and_run(int argc, char** argv) {
  CLI::App app("Runs, differentiates, explains, trains and converts ONNX, TensorFlow, Keras and TFLite models.",
               "regraft");
  app.set_version_flag("--version", "regraft " + version(), "Print the version and exit");
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(34);
  app.get_formatter()->label("SUBCOMMAND", "COMMAND");
  app.group("Commands");
  app.footer("'regraft COMMAND --help' lists a command's options. Exit status: 0, 1 for a failure, 2 for misuse.");

  add_command(app, "inspect", "List a model's inputs, outputs, weights and ops, and what cannot run",
              add_inspect_options, inspect);
  add_command(app, "run", "Compute a model's outputs, or any of its tensors", add_run_options, run);
  add_command(app, "grad", "Compute the gradient of one tensor with respect to others", add_grad_options, grad);
  add_command(app, "explain", "Show which parts of an input a model's answer rests on", add_explain_options,
              explain_model);
  add_command(app, "train", "Train a model on data, and save the result", add_train_options, train_model);
  add_command(app, "convert", "Write a model in another format, and check the result", add_convert_options, convert);
  add_command(app, "simplify", "Write a model with fewer nodes, and check the result", add_simplify_options, simplify);
  add_command(app, "diff", "Run two models, and name the first tensor that differs", add_diff_options, diff);
  add_command(app, "bench", "Measure a model's time and memory, by op", add_bench_options, bench);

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
  const char* const command = argc > 1 ? argv[1] : "";
  try {
    parse_and_run(argc, argv);
    return 0;
  } catch (const UsageError& error) {
    print_error(in_terms_of(command, error.what()));
    return kUsage;
  } catch (const std::bad_alloc&) {
    print_error("out of memory");
  } catch (const std::exception& error) {
    print_error(in_terms_of(command, error.what()));
  }
  return kFailure;
}
