// Whether two declarations of a C function are called the same way.
#pragma once

#include <type_traits>

template <class Ours, class Theirs>
constexpr bool same_argument() {
  if constexpr (std::is_pointer_v<Ours>) {
    return std::is_pointer_v<Theirs>;
  } else {
    return !std::is_pointer_v<Theirs> && sizeof(Ours) == sizeof(Theirs);
  }
}
