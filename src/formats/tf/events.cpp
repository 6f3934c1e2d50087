#include "formats/tf/events.h"

#include <unistd.h>

#include <chrono>
#include <filesystem>

#include "formats/tf/schema/summary.pb.h"
#include "formats/tf/wire.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

using proto::summary::Event;

double now() { return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count(); }

Event event_at(int64_t step) {
  Event event;
  event.set_wall_time(now());
  event.set_step(step);
  return event;
}

/// TensorBoard reads a folder's files in the order of their names.
std::string new_file_in(const std::filesystem::path& folder) {
  make_folder(folder);
  return folder / text("events.out.tfevents.{:.6f}.{}", now(), getpid());
}

}  // namespace

std::string event_record(const std::string& message) {
  const std::string length = fixed_bytes<uint64_t>(message.size());
  return length + fixed_bytes(masked_checksum(length)) + message + fixed_bytes(masked_checksum(message));
}

ScalarLog::ScalarLog(const std::string& folder, int64_t first_step) : file_(new_file_in(folder), folder) {
  Event version = event_at(0);
  version.set_file_version("brain.Event:2");
  Event start = event_at(first_step);
  start.mutable_session_log()->set_status(proto::summary::SessionLog::START);
  file_.write(event_record(version.SerializeAsString()) + event_record(start.SerializeAsString()));
}

void ScalarLog::add(int64_t step, const std::vector<std::pair<std::string, double>>& scalars) {
  Event event = event_at(step);
  for (const auto& [tag, number] : scalars) {
    proto::summary::Summary::Value& value = *event.mutable_summary()->add_value();
    value.set_tag(tag);
    value.set_simple_value(static_cast<float>(number));
  }
  file_.write(event_record(event.SerializeAsString()));
}

}  // namespace regraft::tf
