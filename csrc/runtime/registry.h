// Communicators by id. Compiled programs hold ids, never handles, and an id is never reused.
#pragma once

#include <memory>

#include "runtime/communicator.h"

namespace mpijax::registry {

std::int64_t add(mpi::Handle comm, Membership membership);
void remove(std::int64_t id);

// Throws for a communicator that was freed.
std::shared_ptr<Communicator> find(std::int64_t id);
std::shared_ptr<Communicator> try_find(std::int64_t id);
std::vector<std::shared_ptr<Communicator>> all();

}  // namespace mpijax::registry
