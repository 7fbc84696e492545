// Everything that mpijax needs from the operating system and that differs between systems.
// linux.cc implements these functions with Linux's own interfaces, and posix.cc with POSIX alone,
// for macOS. The build option MPIJAX_POSIX selects posix.cc on Linux too, so that it can be tested.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#if defined(__linux__) && !defined(MPIJAX_POSIX)
#define MPIJAX_LINUX
#endif

namespace mpijax::platform {

// Returns whether this build uses linux.cc.
bool uses_linux_interfaces();

// An open file without a name, and a path by which other processes of this user can open the file.
struct UnnamedFile {
  int descriptor;
  std::string path;
};

// Creates an empty file without a name in `folder`, or in memory if `folder` is null. Returns
// nothing if that fails, or if the system has no such files.
std::optional<UnnamedFile> create_unnamed_file(const char* folder);

// Allocates storage for a range of a file that nobody has written yet, and extends the file if
// needed. The range reads as zeros. Returns false if there is no room.
bool reserve(int file, std::size_t offset, std::size_t bytes);

// Asks the system to back this memory with huge pages, which the system may ignore.
void prefer_huge_pages(std::byte* memory, std::size_t bytes);

// Names the calling thread for debuggers and profilers. `name` has at most 15 characters.
void name_this_thread(const char* name);

// Makes exit() call `handler`. The handler gets the exit status if the system reveals it. A process
// may call this function only once.
using ExitHandler = void (*)(std::optional<int> status);
void call_at_exit(ExitHandler handler);

}  // namespace mpijax::platform
