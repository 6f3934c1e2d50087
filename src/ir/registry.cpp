#include "ir/registry.h"

#include <map>
#include <mutex>

namespace regraft {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<RegisteredOp, std::shared_ptr<const RegisteredLowering>> lowerings;
};

/// Never destroyed, since its functions may belong to an interpreter that ends first.
Registry& registry() {
  static auto* const only = new Registry;
  return *only;
}

}  // namespace

void set_registered(const RegisteredOp& key, std::shared_ptr<const RegisteredLowering> lowering) {
  // The old one dies with the argument, outside the lock.
  const std::lock_guard lock(registry().mutex);
  registry().lowerings[key].swap(lowering);
}

std::shared_ptr<const RegisteredLowering> find_registered(const ir::Node& node, const std::string& domain) {
  auto& [mutex, lowerings] = registry();
  const std::lock_guard lock(mutex);
  if (lowerings.empty() || node.role != ir::Role::computed || !node.regions.empty()) return nullptr;
  const auto found = lowerings.find({std::string(node.dialect->name()), domain, node.op});
  return found == lowerings.end() ? nullptr : found->second;
}

}  // namespace regraft
