// The message for ranks that disagree about a call.
#pragma once

#include <cstddef>
#include <span>

#include "base/call.h"

namespace mpijax {

// An account is one rank's call as text of a fixed size, so that ranks can exchange them.
inline constexpr std::size_t kAccountBytes = 64 << 10;

void write_account(const Call& call, std::span<std::byte> account);

[[noreturn]] void throw_mismatch(std::span<const std::byte* const> accounts,
                                 std::span<const int> ranks);

}  // namespace mpijax
