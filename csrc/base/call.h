#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "base/settings.h"

namespace mpijax {

// A call as the user wrote it.
struct Call {
  std::string_view what;           // "allreduce(float32[3], op=sum)"
  std::string_view site;           // "train.py:12"
  std::uint64_t signature;         // a hash of `what`, which must be the same on all ranks
  std::string_view function = {};  // the public one that led to it, if not the first word of `what`

  // As the ranks compare it, which in strict mode includes the source line.
  Call compared() const {
    return {what, site, signature ^ (settings.strict ? std::hash<std::string_view>{}(site) : 0),
            function};
  }
};

}  // namespace mpijax
