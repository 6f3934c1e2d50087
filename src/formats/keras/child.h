#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace regraft::keras {

/// One end of the pipe from a child process to its parent.
class Pipe {
 public:
  /// Thrown when the other end is gone.
  struct Broken {};

  /// The end that reads is told which child writes.
  explicit Pipe(int descriptor, pid_t writer = 0) : descriptor_(descriptor), writer_(writer) {}
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  ~Pipe();

  void send(const void* bytes, size_t count) const;
  void send_number(int64_t number) const { send(&number, sizeof number); }
  void send_text(std::string_view characters) const;

  void receive(void* bytes, size_t count) const;
  int64_t receive_number() const;
  std::string receive_text() const;

 private:
  int descriptor_;
  pid_t writer_;
};

/// Calls `produce` in a fork of this process, and `consume` here. A child that crashes, that computes for longer than
/// `seconds` or that goes far past the limit on memory dies in silence, and `consume` then meets Pipe::Broken.
/// `produce` must take no lock that another thread could hold, so it may not make an Array.
void run_in_child(const std::function<void(const Pipe&)>& produce, const std::function<void(const Pipe&)>& consume,
                  unsigned seconds);

}  // namespace regraft::keras
