// Loads functions from a shared library at run time, so that the build needs neither the library
// nor its headers.
#pragma once

#include <dlfcn.h>

namespace mpijax::gpu {

// A function of a loaded library that returns an int error code.
template <class... Args>
struct Symbol {
  const char* name;
  int (*address)(Args...) = nullptr;

  // Looks the function up in `library`, which may be null, and returns whether it was found.
  bool find_in(void* library) {
    address = library ? reinterpret_cast<int (*)(Args...)>(dlsym(library, name)) : nullptr;
    return address != nullptr;
  }
};

}  // namespace mpijax::gpu
