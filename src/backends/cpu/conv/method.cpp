#include "backends/cpu/conv/method.h"

namespace regraft::cpu {

EpilogueArgs Epilogue::on(const Buffers& buffers) const {
  size_t operand = 2;
  const auto next_if = [&](bool is_present) { return is_present ? buffers.in<float>(operand++) : nullptr; };
  return {next_if(bias), next_if(addend), next_if(gate), relu};
}

void put_channels_last(ConvolutionProblem& problem) {
  problem.x_layout = problem.y_layout = Layout::channels_last(static_cast<int>(problem.x.size()));
}

Attributes ConvolutionProblem::describe() const {
  constexpr const char* kDirections[] = {"forward", "input_grad", "weights_grad"};
  Attributes attributes = window.describe();
  attributes.emplace("direction", std::string(kDirections[static_cast<int>(direction)]));
  attributes.emplace("method", std::string(method->name));
  attributes.emplace("weights", weights);
  return attributes;
}

double ConvolutionProblem::flops() const {
  return 2 * static_cast<double>(rounds * element_count(y)) *
         static_cast<double>(element_count({weights.begin() + 1, weights.end()}));
}

}  // namespace regraft::cpu
