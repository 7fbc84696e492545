// A program cannot raise by itself, so its merged counts and arguments are checked here, in the
// caller's own words. All ranks hold the same ones, so all raise.
#pragma once

#include <optional>

#include "handlers/frame.h"

namespace mpijax::checks {

void now(const Frame& frame, std::span<const Leaf> leaves);

// Without waiting for the stream. The fault is kept for Python, which asks once it has waited.
void later(const Frame& frame, std::span<const Leaf> leaves);
std::optional<std::string> take_deferred_error();

}  // namespace mpijax::checks
