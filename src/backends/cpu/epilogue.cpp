#include "backends/cpu/epilogue.h"

#include "ops/elementwise.h"
#include "passes/patterns.h"
#include "runtime/backend.h"

namespace regraft::cpu {

EpilogueArgs Epilogue::on(const Buffers& buffers, size_t first) const {
  const auto next_if = [&](bool is_present) { return is_present ? buffers.in<float>(first++) : nullptr; };
  return {next_if(bias), next_if(addend), next_if(relu_mask), relu, ceiling, activation};
}

bool Epilogue::add_nonlinearity(const ir::Node& node, size_t side, Tensors& operands) {
  if (has_nonlinearity() || node.output().dtype() != DType::float32) return false;
  if (node.is(ops::relu_op)) {
    relu = true;
  } else if (node.is(ops::clip_op) && side == 0 && number_in(node.input(1)) == 0 && number_in(node.input(2)) > 0) {
    relu = true;
    ceiling = static_cast<float>(*number_in(node.input(2)));
  } else if (node.is(select_less_equal_op) && side == 3 && same_shape(node.input(0), node.output()) &&
             number_in(node.input(1)) == 0 && number_in(node.input(2)) == 0) {
    relu_mask = true;
    operands.push_back(node.input(0));
  } else if (node.inputs().size() == 1) {
    activation = vector_loop(*node.def, DType::float32);
  }
  return has_nonlinearity();
}

}  // namespace regraft::cpu
