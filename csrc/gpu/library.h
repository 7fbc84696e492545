// Functions of a library that is opened at run time, so that the build needs none of its files.
#pragma once

#include <dlfcn.h>

#include <initializer_list>
#include <string>

namespace mpijax::gpu {

template <class... Args>
struct Symbol {
  const char* name;
  int (*address)(Args...) = nullptr;

  bool find_in(void* library) {
    address = library ? reinterpret_cast<int (*)(Args...)>(dlsym(library, name)) : nullptr;
    return address != nullptr;
  }
};

inline void* open_first(std::initializer_list<std::string> names) {
  for (const std::string& name : names) {
    if (void* const library = name.empty() ? nullptr : dlopen(name.c_str(), RTLD_NOW))
      return library;
  }
  return nullptr;
}

}  // namespace mpijax::gpu
