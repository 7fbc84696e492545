// Builds the error for ranks that made different collective calls.
#pragma once

#include <cstddef>
#include <span>

#include "base/call.h"

namespace mpijax {

// The largest size of a call description. A description is one rank's call as text, in a buffer of
// a fixed size so that the ranks can exchange descriptions.
inline constexpr std::size_t kCallDescriptionBytes = 64 << 10;

// Writes the call's source line, a newline, its name and arguments (`Call::what`) and a null byte
// into `description`. Text that does not fit is truncated.
void write_call_description(const Call& call, std::span<std::byte> description);

// Throws an Error with a table of which ranks made which call. descriptions[i] comes from ranks[i].
[[noreturn]] void throw_mismatch(std::span<const std::byte* const> descriptions,
                                 std::span<const int> ranks);

}  // namespace mpijax
