// The description of one communication call, which is used to compare ranks and to report errors.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "base/settings.h"

namespace mpijax {

// A call as the user wrote it. A Call does not own its strings: they usually belong to the compiled
// program, so code that keeps a Call after its handler returns must copy them.
struct Call {
  // The operation and its arguments, such as "allreduce(float32[3], op=sum)".
  std::string_view what;
  // The user's source line, such as "train.py:12".
  std::string_view site;
  // A hash of `what`. For a collective, the signature must be the same on all ranks.
  std::uint64_t signature;
  // The public function that made the call. Empty if that is the operation named in `what`.
  std::string_view function = {};

  // Returns the call with the signature that ranks compare. In strict mode, that signature also
  // covers the source line.
  Call compared() const {
    return {what, site, signature ^ (settings.strict ? std::hash<std::string_view>{}(site) : 0),
            function};
  }
};

}  // namespace mpijax
