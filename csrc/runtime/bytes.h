// Collectives on bytes that Python holds, outside any program.
#pragma once

#include <span>

#include "runtime/communicator.h"

namespace mpijax {

// Rank i gives `counts[i]` bytes. They arrive end to end on the root, or on all for kNobody.
void gather_bytes(Communicator& comm, const Call& call, Span own, Span all,
                  std::span<const std::size_t> counts, int root);

}  // namespace mpijax
