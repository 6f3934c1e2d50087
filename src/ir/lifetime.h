#pragma once

#include "regraft/tensor.h"

namespace regraft::ir {

/// Lets a handle find out whether its graph still exists, without counting references. Each graph holds a slot of a
/// table that is never freed, and its death moves the slot on to the next generation.
class Lifetime {
 public:
  Lifetime();
  Lifetime(const Lifetime&) = delete;
  Lifetime& operator=(const Lifetime&) = delete;
  ~Lifetime();

  Generation generation() const { return generation_; }

 private:
  Generation generation_;
};

bool is_alive(Generation generation);

}  // namespace regraft::ir
