// Implements system.h with the interfaces of Linux and glibc.
#include "platform/system.h"

#ifdef MPIJAX_LINUX

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

namespace mpijax::platform {

bool uses_linux_interfaces() { return true; }

std::optional<UnnamedFile> create_unnamed_file(const char* folder) {
  const int file = folder ? open(folder, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600)
                          : memfd_create("mpijax", MFD_CLOEXEC);
  if (file < 0) return {};
  return UnnamedFile{file, "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(file)};
}

bool reserve(int file, std::size_t offset, std::size_t bytes) {
  return posix_fallocate(file, static_cast<off_t>(offset), static_cast<off_t>(bytes)) == 0;
}

void prefer_huge_pages(std::byte* memory, std::size_t bytes) {
  // madvise takes whole pages only.
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(memory) % page;
  if (bytes > skipped) madvise(memory + skipped, (bytes - skipped) / page * page, MADV_HUGEPAGE);
}

void name_this_thread(const char* name) { pthread_setname_np(pthread_self(), name); }

void call_at_exit(ExitHandler handler) {
  static const ExitHandler stored = handler;
  on_exit([](int status, void*) { stored(status & 0xff); }, nullptr);
}

}  // namespace mpijax::platform

#endif
