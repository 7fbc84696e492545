// How messages refer to ranks and communicators.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace mpijax {

// "rank 3", or "ranks 0-2, 5".
std::string name_ranks(std::span<const int> ranks);

// This process: "rank 3".
std::string name_self();

std::string name_communicator(std::int64_t id);
bool has_name(std::int64_t communicator_id);
void set_communicator_name(std::int64_t id, std::string name);

}  // namespace mpijax
