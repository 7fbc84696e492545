// Collectives on byte strings that Python holds, outside any compiled program.
#pragma once

#include <span>

#include "runtime/communicator.h"

namespace mpijax {

// Gathers `counts[i]` bytes from each rank i, and concatenates them into `all` on the root, or on
// every rank if `root` is kNoRank. `own` holds this rank's bytes.
void gather_bytes(Communicator& comm, const Call& call, Span own, Span all,
                  std::span<const std::size_t> counts, int root);

}  // namespace mpijax
