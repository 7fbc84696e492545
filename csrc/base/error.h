#pragma once

#include <cstdio>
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

// One write, so that the lines of several ranks do not mingle.
template <class... Parts>
void say(const Parts&... parts) {
  std::fputs(text("mpijax: ", parts..., '\n').c_str(), stderr);
}

// A failure that may leave the ranks out of step, so the communicator refuses further use.
struct Error : std::runtime_error {
  template <class... Parts>
  explicit Error(const Parts&... parts) : std::runtime_error(text(parts...)) {}
};

// A refusal that leaves the ranks in step.
struct RecoverableError : Error {
  using Error::Error;
};

}  // namespace mpijax
