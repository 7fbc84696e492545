#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>

namespace mpijax {

// The XLA FFI handlers by target name.
std::map<std::string, void*> targets(bool cuda);

// An eager call's program holds no source line. It runs alone, and Python gives the line first.
// The public function is given only while a profile is being taken.
void set_eager_site(std::string site, std::string function);

// Whether a call has run on this thread since it last asked.
bool take_has_run_here();

// How many calls have failed.
std::uint64_t failures();

// The (major, minor) version of the FFI headers in this build.
std::pair<int, int> ffi_version();

}  // namespace mpijax
