#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

// Taking and giving up the GIL, also on a daemon thread while Python exits.
namespace regraft::python {

[[noreturn]] inline void park_thread() {
  while (true) pause();
}

/// For a call of Python's C API that may wait for the GIL. An exiting Python ends such a thread by unwinding it, which
/// aborts the process at the first destructor. This stops the thread where it is instead, as Python 3.14 does.
template <class Call>
auto call_or_park(const Call& call) {
  try {
    return call();
  } catch (...) {
    park_thread();
  }
}

class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    call_or_park([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

class WithGil {
 public:
  WithGil() {
    if (!Py_IsInitialized() && gettid() != getpid()) park_thread();
    state_ = call_or_park(PyGILState_Ensure);
  }
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

}  // namespace regraft::python
