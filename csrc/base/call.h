#pragma once

#include <cstdint>
#include <string_view>

namespace mpijax {

// A call as the user wrote it.
struct Call {
  std::string_view what;    // "allreduce(float32[3], op=sum)"
  std::string_view site;    // "train.py:12"
  std::uint64_t signature;  // a hash of `what`, which must be the same on all ranks
};

}  // namespace mpijax
