// The table of live communicators. Compiled programs hold ids instead of MPI handles, and an id is
// never reused, so using a freed communicator is an error instead of a crash.
#pragma once

#include <memory>

#include "runtime/communicator.h"

namespace mpijax::registry {

// Creates a communicator without communicating, and returns its id.
std::int64_t add(mpi::Handle comm, Membership membership);
void remove(std::int64_t id);

// If the communicator has been freed, `find` throws and `try_find` returns null.
std::shared_ptr<Communicator> find(std::int64_t id);
std::shared_ptr<Communicator> try_find(std::int64_t id);
std::vector<std::shared_ptr<Communicator>> all();

}  // namespace mpijax::registry
