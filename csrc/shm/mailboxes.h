// Messages between the ranks of a node, for which a rank waits for its partners only.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "base/buffer.h"

namespace mpijax::shm {

// One message on its way out or in.
struct Message {
  int peer;  // in the caller's own numbering
  Span span;
  std::uint64_t label;  // the same at both ends
  std::size_t done = 0;
  bool finished = false;
};

// Each rank has a few slots, which it fills in turn with pieces of its messages and addresses to
// their readers. A reader hands a slot back by clearing the address.
class Mailboxes {
  static constexpr std::size_t kSlots = 4, kPieceBytes = 64 << 10;

  struct alignas(64) Slot {
    std::atomic<std::uint64_t> address;  // the reader, and the piece's number among those for it
    std::uint64_t label, message_bytes;
    std::byte tiny[40];  // shares the cache line of the address
    alignas(128) std::byte piece[kPieceBytes];

    std::byte* payload() { return message_bytes <= sizeof tiny ? tiny : piece; }
  };

 public:
  static constexpr std::size_t kBytesPerRank = round_up(kSlots * sizeof(Slot), 4096);

  // `memory` is zeroed, and has kBytesPerRank for each of `size` ranks.
  Mailboxes(std::byte* memory, int rank, int size)
      : memory_(memory), rank_(rank), sent_(size), received_(size) {}

  // Each moves one piece if it can, and says whether it did. Parcels for one peer go one at a time.
  bool send(int reader, Message& message);
  // Throws if the sender's label or size is not the message's.
  bool receive(int writer, Message& message);
  // The rank that has yet to read this rank's next slot, or -1. It may be an earlier message's.
  int holder() const { return static_cast<int>(slot(rank_, next_slot_).address & 0xffff) - 1; }

 private:
  Slot& slot(int rank, std::size_t i) const {
    return reinterpret_cast<Slot*>(memory_ + rank * kBytesPerRank)[i];
  }
  static std::uint64_t address(int reader, std::uint64_t piece) {
    return piece << 16 | (reader + 1);
  }

  std::byte* memory_;
  int rank_;
  std::size_t next_slot_ = 0;
  std::vector<std::uint64_t> sent_, received_;  // pieces, by peer
};

}  // namespace mpijax::shm
