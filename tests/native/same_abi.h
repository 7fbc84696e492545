// Compares the parameter types of two declarations of a C function.
#pragma once

#include <type_traits>

// Returns whether the two types are passed in the same way: both are pointers, or neither is a
// pointer and they have the same size.
template <class Ours, class Theirs>
constexpr bool same_argument() {
  if constexpr (std::is_pointer_v<Ours>) {
    return std::is_pointer_v<Theirs>;
  } else {
    return !std::is_pointer_v<Theirs> && sizeof(Ours) == sizeof(Theirs);
  }
}
