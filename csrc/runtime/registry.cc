// Implements the table of communicators, which the watchdog's thread reads too.
#include "runtime/registry.h"

#include <map>
#include <mutex>

#include "base/error.h"
#include "base/spin_lock.h"

namespace mpijax::registry {
namespace {

SpinLock mutex;
std::int64_t next_id = 0;
// The table is never destroyed, because MPI is already finalized when static destructors run.
auto& communicators = *new std::map<std::int64_t, std::shared_ptr<Communicator>>;

}  // namespace

std::int64_t add(mpi::Handle comm, Membership membership) {
  const std::lock_guard lock(mutex);
  communicators[next_id] = std::make_shared<Communicator>(next_id, comm, std::move(membership));
  return next_id++;
}

void remove(std::int64_t id) {
  // Free the route first. Freeing it calls MPI, which must not happen under the lock, nor on the
  // watchdog's thread if that holds the last reference.
  find(id)->close();
  const std::lock_guard lock(mutex);
  communicators.erase(id);
}

std::shared_ptr<Communicator> try_find(std::int64_t id) {
  const std::lock_guard lock(mutex);
  const auto found = communicators.find(id);
  return found == communicators.end() ? nullptr : found->second;
}

std::shared_ptr<Communicator> find(std::int64_t id) {
  if (auto comm = try_find(id)) return comm;
  throw RecoverableError(name_communicator(id),
                         " has been freed; trace the function again with a live communicator");
}

std::vector<std::shared_ptr<Communicator>> all() {
  const std::lock_guard lock(mutex);
  std::vector<std::shared_ptr<Communicator>> live;
  for (const auto& [id, comm] : communicators) live.push_back(comm);
  return live;
}

}  // namespace mpijax::registry
