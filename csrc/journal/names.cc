// Implements names.h. The names of communicators are locked, because the watchdog thread reads
// them.
#include "journal/names.h"

#include <map>
#include <mutex>

#include "base/error.h"
#include "base/settings.h"

namespace mpijax {
namespace {

std::mutex mutex;
// This map is never destroyed, because the watchdog thread runs until the process ends.
auto& names = *new std::map<std::int64_t, std::string>;

}  // namespace

std::string name_ranks(std::span<const int> ranks) {
  std::string names = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    names += text(first ? ", " : "", ranks[first]);
    if (last > first) names += text('-', ranks[last]);
  }
  return names;
}

std::string name_self() {
  return settings.world_rank < 0 ? "this process" : text("rank ", settings.world_rank);
}

std::string name_communicator(std::int64_t id) {
  const std::lock_guard lock(mutex);
  if (const auto given = names.find(id); given != names.end()) return given->second;
  return id == 0 ? "the world communicator" : text("communicator ", id);
}

bool has_name(std::int64_t communicator_id) {
  const std::lock_guard lock(mutex);
  return names.contains(communicator_id);
}

void set_communicator_name(std::int64_t id, std::string name) {
  const std::lock_guard lock(mutex);
  names[id] = std::move(name);
}

}  // namespace mpijax
