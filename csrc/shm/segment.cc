#include "shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "base/settings.h"
#include "mpi/api.h"

namespace mpijax::shm {
namespace {

// What rank 0 tells the others. The numbers prove that the path leads them to the same file.
struct Offer {
  char path[512] = {};
  dev_t device = 0;
  ino_t inode = 0;
};

int create(Offer& offer, std::size_t bytes, Segment::Source source) {
  int file;
  if (source == Segment::kNamedFile) {
    std::snprintf(offer.path, sizeof offer.path, "%s/mpijax-XXXXXX", settings.shm_dir.c_str());
    file = mkostemp(offer.path, O_CLOEXEC);
  } else {
    file = source == Segment::kAnonymous
               ? memfd_create("mpijax", MFD_CLOEXEC)
               : open(settings.shm_dir.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    std::snprintf(offer.path, sizeof offer.path, "/proc/%d/fd/%d", getpid(), file);
  }
  struct stat status;
  if (file >= 0 && ftruncate(file, static_cast<off_t>(bytes)) == 0 && fstat(file, &status) == 0) {
    offer.device = status.st_dev;
    offer.inode = status.st_ino;
  }
  return file;
}

int accept(const Offer& offer) {
  struct stat status;
  if (stat(offer.path, &status) != 0) return -1;
  if (status.st_dev != offer.device || status.st_ino != offer.inode) return -1;
  return open(offer.path, O_RDWR | O_CLOEXEC);
}

}  // namespace

std::unique_ptr<Segment> Segment::share(Group group, std::size_t part_bytes) {
  auto segment = share(group, part_bytes, kUnnamedFile);
  return segment ? std::move(segment) : share(group, part_bytes, kNamedFile);
}

std::unique_ptr<Segment> Segment::share(Group group, std::size_t part_bytes, Source source) {
  auto segment = std::make_unique<Segment>();
  segment->bytes_ = part_bytes * group.size;
  int& file = segment->file_;

  Offer offer;
  if (group.rank == 0) file = create(offer, segment->bytes_, source);
  mpi::Bcast(&offer, sizeof offer, mpi::constants.byte, 0, group.comm);
  if (group.rank != 0) file = accept(offer);

  // Reserving now turns a later SIGBUS into a fallback, and puts each part near its own rank.
  const auto part = static_cast<off_t>(part_bytes);
  if (file >= 0 && offer.inode != 0 && posix_fallocate(file, group.rank * part, part) == 0) {
    void* const data = mmap(nullptr, segment->bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (data != MAP_FAILED) segment->data_ = static_cast<std::byte*>(data);
  }
  const bool mapped = mpi::all_agree(group.comm, segment->data_ != nullptr);
  if (source == kNamedFile && group.rank == 0 && file >= 0) unlink(offer.path);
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
