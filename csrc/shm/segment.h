// Creates memory that is shared by the ranks of one node.
#pragma once

#include <cstddef>
#include <memory>

#include "base/group.h"

namespace mpijax::shm {

// A mapping of zeroed shared memory, with one part of equal size for each rank. Once created, the
// memory has no name in the file system. The kernel therefore frees the memory when the last rank
// unmaps it or exits, even after a crash.
class Segment {
 public:
  // The kind of file that backs the memory.
  enum Source {
    // A file without a name in settings.shm_dir. Only Linux has such files, and there the other
    // ranks open the file through /proc.
    kTmpFile,
    // A file in settings.shm_dir that is unlinked as soon as all ranks have opened it. This works
    // on every system, and for ranks in containers that cannot see each other in /proc.
    kNamedFile,
    // Like kTmpFile, but in memory, so that the file needs no directory.
    kAnonymous,
    // Like kNamedFile, but in the system's own directory for temporary files.
    kNamedInSystemFolder,
  };

  // Creates a segment and maps it on all ranks. Collective. Returns null on all ranks if any rank
  // cannot open the file, reserve its part or map the memory.
  static std::unique_ptr<Segment> share(Group group, std::size_t part_bytes, Source source);
  // Tries kTmpFile first, and then kNamedFile.
  static std::unique_ptr<Segment> share(Group group, std::size_t part_bytes);

  Segment() = default;
  Segment(const Segment&) = delete;
  ~Segment();

  std::byte* data() const { return data_; }
  int file() const { return file_; }
  // Closes the file descriptor, so that it does not count against the limit on open files. The
  // memory stays mapped.
  void close_file();

 private:
  int file_ = -1;
  std::byte* data_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace mpijax::shm
