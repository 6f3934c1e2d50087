#pragma once

#include <string_view>

#include "nn/recurrent.h"

namespace regraft::onnx {

/// An activation that RNN, GRU and LSTM can name.
struct NamedActivation {
  std::string_view name;
  /// With the defaults of the op of that name.
  ops::Activation activation;
  /// 1 if it takes an alpha, and 2 if also a beta.
  int parameter_count = 0;
};

/// Has every Activation::Kind.
inline constexpr NamedActivation kNamedActivations[] = {
    {"Sigmoid", {ops::Activation::Kind::sigmoid}},
    {"Tanh", {ops::Activation::Kind::tanh}},
    {"Relu", {ops::Activation::Kind::relu}},
    {"Softsign", {ops::Activation::Kind::softsign}},
    {"Softplus", {ops::Activation::Kind::softplus}},
    {"LeakyRelu", {ops::Activation::Kind::leaky_relu, 0.01f}, 1},
    {"ThresholdedRelu", {ops::Activation::Kind::thresholded_relu, 1}, 1},
    {"Elu", {ops::Activation::Kind::elu, 1}, 1},
    {"Affine", {ops::Activation::Kind::affine, 1, 0}, 2},
    {"ScaledTanh", {ops::Activation::Kind::scaled_tanh, 1, 1}, 2},
    {"HardSigmoid", {ops::Activation::Kind::hard_sigmoid, 0.2f, 0.5}, 2},
};

}  // namespace regraft::onnx
