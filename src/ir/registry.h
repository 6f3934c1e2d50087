#pragma once

#include <compare>
#include <functional>
#include <memory>
#include <string>

#include "ir/node.h"

// The lowerings that users have given to ops of a file format. A dialect looks here before it does in its own table.
namespace regraft {

using RegisteredLowering = std::function<Tensors(const ir::Node&, const Tensors& inputs, Lowerer&)>;

struct RegisteredOp {
  std::string dialect;
  std::string domain;
  std::string op;
  auto operator<=>(const RegisteredOp&) const = default;
};

/// Null takes a registration back.
void set_registered(const RegisteredOp& key, std::shared_ptr<const RegisteredLowering> lowering);

/// Null if there is none, and for a leaf or a node with regions.
std::shared_ptr<const RegisteredLowering> find_registered(const ir::Node& node, const std::string& domain = {});

}  // namespace regraft
