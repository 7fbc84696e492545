// The entry points through which XLA runs our custom calls, and what Python can ask about the calls
// that have run.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

namespace mpijax {

// Returns the XLA FFI handlers for the CPU or for CUDA, by target name.
std::map<std::string, void*> targets(bool cuda);

// Returns the XLA FFI handler that computes AᴴA on the CPU. It has no token and no communicator.
void* local_gram_target();

// Returns the XLA FFI handlers that sort, search and scan local arrays on the CPU, by target name.
std::map<std::string, void*> sorting_targets();

// Sets the source line and the public function of the next eager call. The program of an eager call
// is shared by all lines that make the call, so it holds neither. No lock is needed, because such a
// program runs alone. `function` is empty unless a profile is being taken.
void set_eager_site(std::string site, std::string function);

// Returns whether a call has run on the calling thread since that thread last asked.
bool take_has_run_here();

// Returns the number of calls that have failed in this process.
std::uint64_t failures();

// The id of a call's communicator, the call's name, and the source line that its program holds.
using FailedCall = std::tuple<std::int64_t, std::string, std::string>;

// Returns the last call that failed, if one has failed since Python last asked. XLA passes on only
// the text of an error, so Python uses this record to learn which call made a program fail.
std::optional<FailedCall> take_failed_call();

// Returns whether take_failed_call() would return a call.
bool has_failed_call();

// Returns the (major, minor) version of the FFI headers in this build.
std::pair<int, int> ffi_version();

}  // namespace mpijax
