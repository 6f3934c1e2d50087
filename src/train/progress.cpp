#include "train/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>

#include "regraft/message.h"

namespace regraft::train {
namespace {

using namespace std::chrono_literals;

std::string as_clock(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 3600) return text("{}:{:02}", whole / 60, whole % 60);
  return text("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

size_t terminal_width() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 1 ? size.ws_col : 80;
}

}  // namespace

ProgressBar::ProgressBar(int64_t last_step) : last_step_(last_step), is_terminal_(isatty(STDERR_FILENO) != 0) {}

ProgressBar::~ProgressBar() {
  if (is_terminal_ && first_step_ > 0) std::fputc('\n', stderr);
}

std::string ProgressBar::describe(const Report& report, Clock::time_point now) const {
  constexpr int kWidth = 10;
  const auto filled = static_cast<size_t>(kWidth * static_cast<double>(report.step) / static_cast<double>(last_step_));
  std::string line = text("[{:<{}}] {}/{}  loss {:.4g}", std::string(filled, '='), kWidth, report.step, last_step_,
                          report.training[0].second);
  if (report.step > first_step_) {
    const double each = (now - first_step_end_) / 1.0s / static_cast<double>(report.step - first_step_);
    line += each > 1 ? text("  {:.1f} s/step", each) : text("  {:.{}f} steps/s", 1 / each, each > 0.01 ? 1 : 0);
    line += text("  {} left", as_clock(each * static_cast<double>(last_step_ - report.step)));
  }
  if (report.learning_rate) line += text("  lr {:.3g}", *report.learning_rate);
  if (!validation_.empty()) line += "  validation:";
  for (const auto& [name, value] : validation_) line += text(" {} {:.4g}", name, value);
  return line;
}

void ProgressBar::show(const Report& report) {
  const Clock::time_point now = Clock::now();
  if (!report.validation.empty()) validation_ = report.validation;
  if (first_step_ == 0) {
    first_step_ = report.step;
    first_step_end_ = now;
  } else if (report.step < last_step_ && now - last_shown_ < (is_terminal_ ? 100ms : 10s)) {
    return;
  }
  last_shown_ = now;
  const std::string line = describe(report, now);
  // A line that wrapped could not be drawn over.
  std::fputs((is_terminal_ ? "\r" + line.substr(0, terminal_width() - 1) + "\x1b[K" : line + "\n").c_str(), stderr);
}

}  // namespace regraft::train
