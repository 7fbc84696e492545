// Point-to-point messages between the ranks of one node, through shared memory. Unlike in a step
// (see steps.h), a rank waits only for its peers.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "base/buffer.h"
#include "platform/processor.h"

namespace mpijax::shm {

// A message that is being sent or received, with its progress. The caller keeps the memory of
// `span` alive until `finished` is set.
struct Message {
  int peer;  // The peer's rank in the caller's communicator.
  Span span;
  std::uint64_t label;   // Identifies the call; the sender and the receiver must agree.
  std::size_t done = 0;  // The number of bytes copied so far.
  bool finished = false;
};

// One rank's view of the mailboxes of a node. Each rank owns a ring of kSlots slots. A sender
// copies one piece of a message into its next slot and then sets the slot's address, which names
// the reader. The reader copies the piece out and frees the slot by clearing the address.
//
// Pieces between two ranks arrive in order. The caller must finish one message to or from a peer
// before it starts the next message in the same direction with that peer.
class Mailboxes {
  static constexpr std::size_t kSlots = 4, kPieceBytes = 64 << 10;

  struct Slot {
    // The reader, and the sequence number of the piece among those for that reader. 0 if the slot
    // is free.
    std::atomic<std::uint64_t> address;
    std::uint64_t label, message_bytes;
    // A tiny message is stored here, in the same cache line as the address.
    std::byte tiny[platform::kSmallestCacheLine - 3 * sizeof(std::uint64_t)];
    alignas(platform::kLargestCacheLine) std::byte piece[kPieceBytes];

    std::byte* payload() { return message_bytes <= sizeof tiny ? tiny : piece; }
  };

 public:
  static constexpr std::size_t kBytesPerRank = kSlots * sizeof(Slot);

  // `memory` must be zeroed and have kBytesPerRank bytes for each of the `size` ranks. The caller
  // keeps the memory mapped.
  Mailboxes(std::byte* memory, int rank, int size)
      : memory_(memory), rank_(rank), sent_(size), received_(size) {}

  // Sends one piece of the message if the next slot is free, and returns whether it did. `reader`
  // is a rank within the node.
  bool send(int reader, Message& message);
  // Receives one piece of the message if it has arrived, and returns whether it did. Throws if the
  // sender's label or size differs from that of `message`.
  bool receive(int writer, Message& message);
  // Returns the rank that has not yet read this rank's next slot, or -1 if the slot is free. That
  // rank may be the reader of an earlier message.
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
  std::vector<std::uint64_t> sent_, received_;  // The number of pieces so far, for each peer.
};

}  // namespace mpijax::shm
