#include "keras/child.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>

#include "array/fail.h"
#include "array/limits.h"

namespace regraft::keras {
namespace {

template <class Byte, class Transfer>
void transfer_all(Byte* bytes, size_t count, Transfer transfer) {
  while (count > 0) {
    const ssize_t done = transfer(bytes, count);
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) throw Pipe::Broken();
    bytes += done;
    count -= done;
  }
}

[[noreturn]] void be_child(const std::function<void(const Pipe&)>& produce, int descriptor, unsigned seconds) {
  // The handlers are the parent's business, and would report this process's death as its own.
  for (int number = 1; number < NSIG; ++number) std::signal(number, SIG_DFL);
  std::signal(SIGINT, SIG_IGN);
  if (descriptor != STDERR_FILENO) dup2(open("/dev/null", O_WRONLY), STDERR_FILENO);
  const rlimit no_core{0, 0};
  const rlimit time{seconds, seconds};
  setrlimit(RLIMIT_CORE, &no_core);
  setrlimit(RLIMIT_CPU, &time);
  // Waiting for a lock takes no processor time.
  alarm(60 * seconds);
  try {
    produce(Pipe(descriptor));
  } catch (...) {
    _exit(1);
  }
  _exit(0);
}

struct Reaper {
  pid_t child;

  ~Reaper() {
    if (waitpid(child, nullptr, WNOHANG) != 0) return;
    kill(child, SIGKILL);
    while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
    }
  }
};

}  // namespace

Pipe::~Pipe() { close(descriptor_); }

void Pipe::send(const void* bytes, size_t count) const {
  transfer_all(static_cast<const char*>(bytes), count, std::bind_front(write, descriptor_));
}

void Pipe::send_text(std::string_view characters) const {
  send_number(std::ssize(characters));
  send(characters.data(), characters.size());
}

void Pipe::receive(void* bytes, size_t count) const {
  transfer_all(static_cast<char*>(bytes), count, std::bind_front(read, descriptor_));
}

int64_t Pipe::receive_number() const {
  int64_t number = 0;
  receive(&number, sizeof number);
  return number;
}

std::string Pipe::receive_text() const {
  const size_t length = receive_number();
  check_memory(length);
  std::string characters(length, '\0');
  receive(characters.data(), length);
  return characters;
}

void run_in_child(const std::function<void(const Pipe&)>& produce, const std::function<void(const Pipe&)>& consume,
                  unsigned seconds) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) fail(Error::Kind::file, "cannot make a pipe: {}", std::strerror(errno));
  const Pipe from_child(ends[0]);
  const pid_t child = fork();
  const int cause = errno;
  if (child == 0) {
    close(ends[0]);
    be_child(produce, ends[1], seconds);
  }
  close(ends[1]);
  if (child < 0) fail(Error::Kind::memory, "cannot start a process to read it: {}", std::strerror(cause));
  const Reaper reaper{child};
  consume(from_child);
}

}  // namespace regraft::keras
