// Adapts the shared-memory collectives in shm/ to the Transport interface.
#include "shm/collectives.h"
#include "shm/segment.h"
#include "transport/transports.h"

namespace mpijax {
namespace {

// With more ranks, a slot cannot hold one record of the widest type for each other rank.
constexpr int kMaxRanks = 1024;

class ShmTransport : public Transport {
 public:
  ShmTransport(std::unique_ptr<shm::Segment> segment, int rank, std::vector<int> labels)
      : segment_(std::move(segment)), collectives_({segment_->data(), rank, std::move(labels)}) {}

  void run(const Collective& c) override { collectives_.run(c); }
  TransportKind kind() const override { return TransportKind::kShm; }

 private:
  std::unique_ptr<shm::Segment> segment_;
  shm::Collectives collectives_;
};

}  // namespace

TransportPtr make_shm(Group group, std::vector<int> labels) {
  if (group.size > kMaxRanks) return nullptr;
  auto segment = shm::Segment::share(group, shm::Steps::kBytesPerRank);
  if (!segment) return nullptr;
  segment->close_file();
  return std::make_unique<ShmTransport>(std::move(segment), group.rank, std::move(labels));
}

}  // namespace mpijax
