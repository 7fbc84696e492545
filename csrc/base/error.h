#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace mpijax {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// A failure that may leave the ranks out of step, so the communicator refuses further use.
struct Error : std::runtime_error {
  template <class... Parts>
  explicit Error(const Parts&... parts) : std::runtime_error(text(parts...)) {}
};

// A refusal that leaves the ranks in step.
struct Refusal : Error {
  using Error::Error;
};

}  // namespace mpijax
