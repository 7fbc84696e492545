// Formats the names of ranks and communicators for messages.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace mpijax {

// Returns text such as "rank 3" or "ranks 0-2, 5".
std::string name_ranks(std::span<const int> ranks);

// Returns text such as "rank 3" for this process, or "this process" before MPI has started.
std::string name_self();

// Returns the name that was set for the communicator, or else a default such as "communicator 2".
std::string name_communicator(std::int64_t id);
// Returns whether set_communicator_name was called for the communicator.
bool has_name(std::int64_t communicator_id);
void set_communicator_name(std::int64_t id, std::string name);

}  // namespace mpijax
