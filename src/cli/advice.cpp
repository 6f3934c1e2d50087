#include "cli/advice.h"

namespace regraft::cli {
namespace {

struct Rewording {
  /// Those to which it applies, or all if there are none.
  std::string_view commands;
  std::string_view phrase;
  std::string_view replacement;
};

constexpr Rewording kRewordings[] = {
    {"", "with the option 'checkpoint'", "with --checkpoint"},
    {"", "with it as 'checkpoint'", "with it as --checkpoint"},
    {"", "(input_shapes, when loading)", "with --shape"},
    {"", "pass what all batches share as a feed", "give what all batches share with -i"},
    {"", ", or register it", ", or register it in Python or C++"},
    {"convert simplify train", "feed or replace its outputs", "make its outputs inputs with --shape"},
    {"", "; make them an input", "; make them an input with --shape"},
    {"", ", remove the attribute", ", call Graph.remove_attr in Python for the attribute"},
    {"", "and then them with load_weights", "and then them with Graph.load_weights, in Python"},
    {"bench explain grad train", "in its place (--fetch)", "in its place (--of)"},
    {"convert", "declare some, or pass them as `outputs`", "name a tensor with --fetch"},
    // The data for a calibration is read as that for training is, but has no labels.
    {"convert", "--data NAME=FILE", "--calibration NAME=FILE"},
    {"convert", "--labels and --drop say what the others are", "--columns chooses those to feed"},
    {"convert", "make it the --labels, or --drop it", "--columns chooses those to feed"},
    {"convert", "--drop leaves a column out", "--columns chooses those to feed"},
    {"convert", "; if it holds the labels, give it as --labels", ""},
    {"train", "leave the batch size out, or first free it with set_batch_size",
     "leave --batch-size out, or first free it with Graph.set_batch_size, in Python"},
    {"train", "to train in `weights`", "to train with --weights"},
    {"train", "name it as the `target`", "give it its file with --data NAME=FILE, in place of --labels"},
    {"train", "remove the outputs of all but one", "first keep one, with `regraft convert --fetch`"},
    {"train", "set its attribute 'training' to false", "add --no-training-mode"},
    {"train", "pass it as ignore_index", "give it as --ignore-index"},
    {"train", "pass it as `attention_mask`", "train in Python, where losses.next_token takes it as `attention_mask`"},
    {"train", "pass them as `", "train in Python, where losses.next_token takes them as `"},
    {"train", "; merge into floats", "; leave --requantize out"},
};

}  // namespace

std::string in_terms_of(std::string_view command, std::string message) {
  for (const auto& [commands, phrase, replacement] : kRewordings) {
    if (!commands.empty() && commands.find(command) == std::string_view::npos) continue;
    if (const size_t start = message.rfind(phrase); start != std::string::npos)
      message.replace(start, phrase.size(), replacement);
  }
  return message;
}

}  // namespace regraft::cli
