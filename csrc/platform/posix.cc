// Implements system.h with the parts of POSIX that macOS has.
#include "platform/system.h"

#ifndef MPIJAX_LINUX

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

namespace mpijax::platform {

bool uses_linux_interfaces() { return false; }

// POSIX has no way to open another process's descriptor, so a shared file needs a name. shm_open is
// no substitute, because on macOS its objects can neither grow nor be locked.
std::optional<UnnamedFile> create_unnamed_file(const char*) { return {}; }

// macOS lacks posix_fallocate, so the zeros are written.
bool reserve(int file, std::size_t offset, std::size_t bytes) {
  static constexpr char kZeros[16 << 10] = {};
  for (const std::size_t end = offset + bytes; offset < end;) {
    const ssize_t written =
        pwrite(file, kZeros, std::min(sizeof kZeros, end - offset), static_cast<off_t>(offset));
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) return false;
    offset += static_cast<std::size_t>(written);
  }
  return true;
}

void prefer_huge_pages(std::byte*, std::size_t) {}

// POSIX has no names for threads. Systems agree on this function, but not on its parameters.
void name_this_thread(const char* name) {
#ifdef __APPLE__
  pthread_setname_np(name);
#else
  pthread_setname_np(pthread_self(), name);
#endif
}

void call_at_exit(ExitHandler handler) {
  static const ExitHandler stored = handler;
  std::atexit([] { stored(std::nullopt); });
}

}  // namespace mpijax::platform

#endif
