// The exception types of the native code, and helpers for building and printing messages.
#pragma once

#include <cstdio>
#include <sstream>
#include <stdexcept>
#include <string>

namespace mpijax {

// Concatenates the parts, each formatted with operator<<.
template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// Prints a line to stderr. The line is written at once, so that the output of several ranks does
// not interleave.
template <class... Parts>
void say(const Parts&... parts) {
  std::fputs(text("mpijax: ", parts..., '\n').c_str(), stderr);
}

// An error after which the ranks may no longer be at the same call. The communicator therefore
// rejects further calls until mpijax.recover().
struct Error : std::runtime_error {
  template <class... Parts>
  explicit Error(const Parts&... parts) : std::runtime_error(text(parts...)) {}
};

// An error that leaves the communicator usable, such as a rejected argument.
struct RecoverableError : Error {
  using Error::Error;
};

}  // namespace mpijax
