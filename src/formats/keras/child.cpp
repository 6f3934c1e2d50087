#include "formats/keras/child.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include "base/limits.h"
#include "regraft/message.h"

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

/// Also if the system or a handler of SIGCHLD has reaped it.
bool has_ended(pid_t child) {
  siginfo_t state{};
  return waitid(P_PID, child, &state, WEXITED | WNOHANG | WNOWAIT) != 0 || state.si_pid != 0;
}

/// The writer's death need not close the pipe: a process that another thread forked meanwhile has its end too.
ssize_t read_while_alive(int descriptor, pid_t writer, char* bytes, size_t count) {
  constexpr int kPatienceMs = 100;
  pollfd source{descriptor, POLLIN, 0};
  for (bool is_last_try = false;; is_last_try = has_ended(writer)) {
    const int ready = poll(&source, 1, is_last_try ? 0 : kPatienceMs);
    if (ready > 0) return read(descriptor, bytes, count);
    if (ready == 0 ? is_last_try : errno != EINTR) return 0;
  }
}

void lower_limit(decltype(RLIMIT_AS) resource, rlim_t most) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max = std::min(limit.rlim_cur, most);
  setrlimit(resource, &limit);
}

/// A library's own allocations pass no check of ours. It gets room to copy the largest array that is allowed.
void limit_memory(int64_t allowed) {
  constexpr rlim_t kSlack = 256 << 20;
  char pages[32] = {};
  if (read(open("/proc/self/statm", O_RDONLY), pages, sizeof pages - 1) <= 0) return;
  const rlim_t mapped = std::strtoull(pages, nullptr, 10) * sysconf(_SC_PAGESIZE);
  lower_limit(RLIMIT_AS, mapped + 2 * std::min(allowed, INT64_MAX / 4) + kSlack);
}

[[noreturn]] void be_child(const std::function<void(const Pipe&)>& produce, int descriptor, unsigned seconds,
                           int64_t memory) {
  // The handlers are the parent's business, and would report this process's death as its own.
  for (int number = 1; number < NSIG; ++number) std::signal(number, SIG_DFL);
  std::signal(SIGINT, SIG_IGN);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  if (descriptor != STDERR_FILENO) dup2(open("/dev/null", O_WRONLY), STDERR_FILENO);
  lower_limit(RLIMIT_CORE, 0);
  lower_limit(RLIMIT_CPU, seconds);
  limit_memory(memory);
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
  transfer_all(static_cast<char*>(bytes), count, std::bind_front(read_while_alive, descriptor_, writer_));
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
  // The first use of the limits takes a lock, so it cannot be left to the child.
  const int64_t memory = get_limits().memory;
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) fail(Error::Kind::file, "cannot make a pipe: {}", std::strerror(errno));
  const pid_t child = fork();
  const int cause = errno;
  if (child == 0) {
    close(ends[0]);
    be_child(produce, ends[1], seconds, memory);
  }
  close(ends[1]);
  const Pipe from_child(ends[0], child);
  if (child < 0) fail(Error::Kind::memory, "cannot start a process to read it: {}", std::strerror(cause));
  const Reaper reaper{child};
  consume(from_child);
}

}  // namespace regraft::keras
