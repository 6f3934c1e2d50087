#pragma once

#include <optional>
#include <string>
#include <vector>

#include "regraft/convert.h"
#include "regraft/data.h"
#include "regraft/lora.h"
#include "regraft/quantize.h"
#include "regraft/report.h"

// Each command and its arguments, apart from how main.cpp parses them.
namespace regraft::cli {

struct ModelArguments {
  std::string path;
  std::optional<std::string> checkpoint;
  std::optional<std::string> signature;
  std::vector<std::string> tags;
  /// Each is NAME=SIZES.
  std::vector<std::string> shapes;
};

struct FeedArguments {
  /// An .npz file, keyed by tensor name.
  std::optional<std::string> archive;
  /// Each is [NAME=]FILE.
  std::vector<std::string> files;
  data::ImageOptions images;
  data::TableOptions tables;
};

struct ModelAndFeeds {
  ModelArguments model;
  FeedArguments feeds;
};

struct InspectArguments {
  ModelArguments model;
  bool json = false;
  bool dot = false;
  std::optional<int> depth;
  /// Each is an op, or a regular expression for names.
  std::vector<std::string> highlight;
};

struct RunArguments : ModelAndFeeds {
  std::vector<std::string> fetches;
  std::optional<std::string> output;
  RunOptions run;
  std::optional<int64_t> top;
  std::optional<std::string> labels;
};

struct ExplainArguments : ModelAndFeeds {
  std::optional<std::string> of;
  std::optional<std::string> wrt;
  std::optional<std::string> layer;
  std::optional<std::string> target;
  std::optional<std::string> labels;
  /// A number, or each is [NAME=]FILE.
  std::vector<std::string> baseline;
  std::vector<std::string> outputs;
  explain::ReportOptions options;
};

struct GradArguments : ModelAndFeeds {
  std::optional<std::string> of;
  std::optional<std::string> index;
  std::vector<std::string> wrt;
  std::optional<std::string> output;
  std::optional<std::string> picture;
  RunOptions run;
  std::optional<std::string> save;
  ConvertOptions saving;
};

struct ConvertArguments : ModelAndFeeds {
  std::vector<std::string> fetches;
  std::vector<std::string> channels_last;
  std::string output;
  ConvertOptions saving;
  std::optional<std::string> precision;
  /// Each is [NAME=]PATH.
  std::vector<std::string> calibration;
  QuantizeOptions quantizing;
};

struct SimplifyArguments : ModelAndFeeds {
  std::vector<std::string> fetches;
  std::string output;
  ConvertOptions saving;
};

struct DiffArguments : ModelAndFeeds {
  std::vector<std::string> fetches;
  /// A model, or an .npz file.
  std::string other;
  DiffOptions options;
};

struct BenchArguments : ModelAndFeeds {
  bool grad = false;
  std::vector<std::string> of;
  std::vector<std::string> wrt;
  RunOptions run;
  double seconds = 1;
  size_t top = 10;
};

struct OptimizerArguments {
  std::optional<std::string> name;
  std::optional<double> rate;
  std::optional<double> momentum;
  std::optional<double> weight_decay;
  std::optional<std::string> schedule;
  std::optional<int64_t> warm_up;
  std::vector<std::string> weights;
  std::vector<std::string> freeze;
  optim::StepOptions step = {.training = true};
};

struct AdapterArguments {
  /// Without it there are no adapters.
  std::optional<int64_t> rank;
  lora::Options options;
  /// A folder for them, beside the merged model.
  std::optional<std::string> output;
  std::string root;
  bool requantize = false;
};

struct TrainArguments : ModelAndFeeds {
  /// Each is [NAME=]PATH.
  std::vector<std::string> sources;
  data::LoadOptions loading;
  std::optional<std::string> validation_data;
  /// One of the command's own, or a tensor of the model.
  std::optional<std::string> loss;
  std::optional<std::string> of;
  std::optional<std::string> train_op;
  train::ObjectiveOptions objective;
  OptimizerArguments optimizer;
  AdapterArguments adapters;
  train::FitOptions fit = {.progress = true};
  std::string output;
};

void inspect(const InspectArguments& arguments);
void run(const RunArguments& arguments);
void grad(const GradArguments& arguments);
void explain_model(const ExplainArguments& arguments);
void train_model(const TrainArguments& arguments);
void convert(const ConvertArguments& arguments);
void simplify(const SimplifyArguments& arguments);
void diff(const DiffArguments& arguments);
void bench(const BenchArguments& arguments);

}  // namespace regraft::cli
