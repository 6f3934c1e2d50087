#pragma once

#include <type_traits>
#include <utility>

namespace regraft {

/// Gives a variable another value for as long as it lives.
template <class T>
class SaveAndRestore {
 public:
  SaveAndRestore(T& variable, std::type_identity_t<T> value)
      : variable_(variable), saved_(std::exchange(variable, std::move(value))) {}
  SaveAndRestore(const SaveAndRestore&) = delete;
  SaveAndRestore& operator=(const SaveAndRestore&) = delete;
  ~SaveAndRestore() { variable_ = std::move(saved_); }

 private:
  T& variable_;
  T saved_;
};

}  // namespace regraft
