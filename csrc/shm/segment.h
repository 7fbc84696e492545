#pragma once

#include <cstddef>
#include <memory>

#include "base/group.h"

namespace mpijax::shm {

// Zeroed memory that the ranks of one node share: one part for each. It has no name in the file
// system, so it goes when the last of them does, however that happens.
class Segment {
 public:
  enum Source {
    kUnnamedFile,  // in settings.shm_dir, and reached through /proc
    kNamedFile,    // has a name for a moment, for ranks in containers that hide each other in /proc
    kAnonymous,    // needs no directory, and is reached through /proc
  };

  // Collective. Null on all ranks if one of them cannot reserve its part.
  static std::unique_ptr<Segment> share(Group group, std::size_t part_bytes, Source source);
  // From a file of either kind.
  static std::unique_ptr<Segment> share(Group group, std::size_t part_bytes);

  Segment() = default;
  Segment(const Segment&) = delete;
  ~Segment();

  std::byte* data() const { return data_; }
  int file() const { return file_; }
  // The memory stays, and no longer counts against the limit on open files.
  void close_file();

 private:
  int file_ = -1;
  std::byte* data_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace mpijax::shm
