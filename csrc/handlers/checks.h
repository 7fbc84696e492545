// Checks the counts and arguments that an allreduce has merged, because a compiled program cannot
// raise an error by itself. The Python caller supplies the wording of the errors as options. All
// ranks hold the same merged values, so all ranks raise.
#pragma once

#include <optional>

#include "handlers/frame.h"

namespace mpijax::checks {

// Checks the merged leaves, and throws a RecoverableError if a check fails. On a GPU, this waits
// for the stream.
void check_now(const Frame& frame, std::span<const Leaf> leaves);

// Queues the same checks without waiting for the GPU stream. A failure is saved for
// take_deferred_error. If the pinned buffer has no room, this may wait and throw like check_now.
void check_later(const Frame& frame, std::span<const Leaf> leaves);
// Returns and clears the first saved failure. Python calls this after it has waited for the stream.
std::optional<std::string> take_deferred_error();

}  // namespace mpijax::checks
