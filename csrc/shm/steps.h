// The synchronisation protocol on which every shared-memory collective is built.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "base/call.h"
#include "platform/processor.h"

namespace mpijax::shm {

// One rank's view of a sequence of steps that all ranks of a group take together. In each step, a
// rank calls begin() and fills its own slot, calls synchronize() to wait until all ranks have done
// so, and then reads the slots that it needs with from(). All ranks must take the same steps with
// the same sizes. The caller owns the shared memory and keeps it mapped.
//
// The slots are double-buffered: each rank has two slots and alternates between them. A rank that
// begins step k + 2 has seen every rank publish step k + 1, so no rank still reads the slot that
// was written in step k.
//
// A group of two ranks swaps slots between the ranks instead, so that each rank writes the cache
// lines that it has just read and still holds in its cache. That is twice as fast between cores
// that share no cache. Payloads that do not fit in the flag's cache line are swapped by a separate
// counter, so that a tiny step between two large steps does not disturb their alternation.
//
// With more than kFlatSize ranks, the flags are combined up a tree, and all ranks wait for the flag
// of the root.
class Steps {
 public:
  // The largest group in which every rank reads the flags of all other ranks.
  static constexpr int kFlatSize = 16;
  // The largest payload of one step.
  static constexpr std::size_t kCapacity = 128 << 10;
  static constexpr std::size_t kSlotBytes = kCapacity + 2048;
  static_assert(kSlotBytes % platform::kLargestCacheLine == 0);
  static constexpr std::size_t kBytesPerRank = 2 * kSlotBytes;

  // `reported_ranks` has one entry for each rank of the group: the rank number to show in error
  // messages. `memory` must be zeroed and have kBytesPerRank bytes for each rank.
  Steps(std::byte* memory, int rank, std::vector<int> reported_ranks)
      : memory_(memory), rank_(rank), reported_ranks_(std::move(reported_ranks)) {}

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(reported_ranks_.size()); }

  // Begins a step in which no rank writes more than `bytes` bytes, and returns this rank's slot.
  std::byte* begin(std::size_t bytes) {
    ++step_;
    // A tiny payload shares the flag's cache line, and so arrives with the flag. A larger payload
    // starts further on, so that writing it does not disturb the cache line that other ranks poll.
    const bool is_tiny = bytes <= platform::kSmallestCacheLine - sizeof(Header);
    payload_offset_ = is_tiny ? sizeof(Header) : platform::kLargestCacheLine;
    payload_step_ = is_tiny || size() != 2 ? step_ : ++swaps_;
    return from(rank_);
  }

  // Publishes this rank's slot and waits until all ranks have published theirs. Throws on all ranks
  // if the signatures of their calls differ.
  void synchronize(const Call& call) {
    if (!publish_and_wait(call.signature)) report_mismatch(call);
  }

  // Returns the payload that `rank` wrote in this step. If only this rank reads some part of that
  // payload, this rank may overwrite the part with a reply, which `rank` can read after the next
  // step. Replies do not work in a group of two ranks, because those ranks swap slots.
  std::byte* from(int rank) const { return slot(rank, payload_step_) + payload_offset_; }

 private:
  // The start of each slot. `step` is the flag: storing the step's number there publishes the slot.
  struct Header {
    std::atomic<std::uint64_t> step;
    std::uint64_t signature;
  };
  static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

  std::byte* slot(int rank, std::uint64_t count) const {
    const std::size_t parity = count & 1;
    if (size() == 2) return memory_ + (rank ^ parity) * kBytesPerRank;
    return memory_ + rank * kBytesPerRank + parity * kSlotBytes;
  }
  Header& header(int rank) const { return *reinterpret_cast<Header*>(slot(rank, step_)); }

  static constexpr int kChildren = 8;
  // This bit is set in Header::step if the signatures in the rank's subtree differ.
  static constexpr std::uint64_t kMismatchBit = std::uint64_t{1} << 63;

  // Both functions set this rank's flag, wait for all ranks, and return whether all ranks have the
  // same signature.
  bool publish_and_wait(std::uint64_t signature);
  bool publish_and_wait_in_tree(std::uint64_t signature);
  [[noreturn]] void report_mismatch(const Call& call);

  std::byte* memory_;
  int rank_;
  std::vector<int> reported_ranks_;
  // `step_` counts all steps, and `swaps_` counts the large steps of a group of two ranks.
  // `payload_step_` is whichever of the two selects the slots of the current payload.
  std::uint64_t step_ = 0, swaps_ = 0, payload_step_ = 0;
  std::size_t payload_offset_ = 0;
};

}  // namespace mpijax::shm
