// Sets up a Segment: rank 0 creates a file and broadcasts its path, and every rank maps that file.
#include "shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "base/settings.h"
#include "mpi/api.h"
#include "platform/system.h"

namespace mpijax::shm {
namespace {

// The file that rank 0 has created. The device and inode numbers let the other ranks verify that
// the path leads them to the same file.
struct FileInfo {
  char path[512] = {};
  dev_t device = 0;
  ino_t inode = 0;
};

bool has_name(Segment::Source source) {
  return source == Segment::kNamedFile || source == Segment::kNamedInSystemFolder;
}

// Creates the file, and returns its descriptor or -1. `info.inode` stays 0 if any step fails.
int create(FileInfo& info, std::size_t bytes, Segment::Source source) {
  int file = -1;
  if (has_name(source)) {
    const char* const folder = source == Segment::kNamedFile ? settings.shm_dir.c_str() : P_tmpdir;
    std::snprintf(info.path, sizeof info.path, "%s/mpijax-XXXXXX", folder);
    file = mkostemp(info.path, O_CLOEXEC);
  } else if (const auto unnamed = platform::create_unnamed_file(
                 source == Segment::kAnonymous ? nullptr : settings.shm_dir.c_str())) {
    file = unnamed->descriptor;
    std::snprintf(info.path, sizeof info.path, "%s", unnamed->path.c_str());
  }
  struct stat status;
  if (file >= 0 && ftruncate(file, static_cast<off_t>(bytes)) == 0 && fstat(file, &status) == 0) {
    info.device = status.st_dev;
    info.inode = status.st_ino;
  }
  return file;
}

// Opens rank 0's file and returns the descriptor, or -1 if the path does not lead to that file.
int open_existing(const FileInfo& info) {
  struct stat status;
  if (stat(info.path, &status) != 0) return -1;
  if (status.st_dev != info.device || status.st_ino != info.inode) return -1;
  return open(info.path, O_RDWR | O_CLOEXEC);
}

}  // namespace

std::unique_ptr<Segment> Segment::share(Group group, std::size_t part_bytes) {
  auto segment = share(group, part_bytes, kTmpFile);
  return segment ? std::move(segment) : share(group, part_bytes, kNamedFile);
}

std::unique_ptr<Segment> Segment::share(Group group, std::size_t part_bytes, Source source) {
  auto segment = std::make_unique<Segment>();
  segment->bytes_ = part_bytes * group.size;
  int& file = segment->file_;

  FileInfo info;
  if (group.rank == 0) file = create(info, segment->bytes_, source);
  mpi::Bcast(&info, sizeof info, mpi::constants.byte, 0, group.comm);
  if (group.rank != 0) file = open_existing(info);

  // Each rank reserves its own part now. A full file system then makes the caller fall back,
  // instead of raising SIGBUS later, and each part is allocated on its own rank's NUMA node.
  if (file >= 0 && info.inode != 0 &&
      platform::reserve(file, group.rank * part_bytes, part_bytes)) {
    void* const data = mmap(nullptr, segment->bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (data != MAP_FAILED) segment->data_ = static_cast<std::byte*>(data);
  }
  const bool mapped = mpi::all_agree(group.comm, segment->data_ != nullptr);
  if (has_name(source) && group.rank == 0 && file >= 0) unlink(info.path);
  return mapped ? std::move(segment) : nullptr;
}

Segment::~Segment() {
  if (data_) munmap(data_, bytes_);
  close_file();
}

void Segment::close_file() {
  if (file_ >= 0) close(file_);
  file_ = -1;
}

}  // namespace mpijax::shm
