#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#pragma GCC visibility push(default)

// What a model may ask of the machine.
namespace regraft {

/// They hold for the whole process, and start from REGRAFT_MAX_MEMORY, REGRAFT_MAX_NESTING and REGRAFT_MAX_NODES.
struct Limits {
  /// The bytes that all arrays together may take. By default nine tenths of the machine's or the container's memory.
  int64_t memory;
  /// How deep loops, branches and function calls may lie inside each other.
  int64_t nesting;
  /// How many nodes a model may grow to when its functions are inlined.
  int64_t nodes;
};

Limits get_limits();
void set_limits(const Limits& limits);

/// "4096", "512MiB" or "1.5 GB".
int64_t parse_bytes(std::string_view amount);
/// "4096".
int64_t parse_count(std::string_view digits);
/// "1.5 GiB".
std::string describe_bytes(double bytes);

/// Has every running thread call `check` about twenty times a second, while it compiles and between the ops of a run.
/// Whatever it throws ends that run, with the variables as they were. Null removes it.
void set_interrupt_check(void (*check)());

}  // namespace regraft

#pragma GCC visibility pop
