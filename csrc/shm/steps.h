// The one protocol under every shared-memory collective.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "base/call.h"

namespace mpijax::shm {

// In a step each rank fills its own slot, waits until all have, and reads the slots it needs.
// Each rank has two slots and uses them in turn. One that begins step k + 2 has seen all ranks
// finish step k + 1, so nobody still reads what it wrote in step k.
//
// Two ranks swap slots instead, so that each writes the lines it has just read and still holds in
// its cache. That is twice as fast between cores that share no cache. Larger payloads swap by a
// count of their own, which a tiny step between two of them does not upset.
//
// On a large node the flags go up a tree, and all ranks wait for its root's.
class Steps {
 public:
  static constexpr int kFlatSize = 16;  // the most ranks of which each reads all the others' flags
  static constexpr std::size_t kCapacity = 128 << 10;
  static constexpr std::size_t kSlotBytes = kCapacity + 2048;
  static constexpr std::size_t kBytesPerRank = 2 * kSlotBytes;

  // `memory` is zeroed, and has kBytesPerRank for each label.
  Steps(std::byte* memory, int rank, std::vector<int> labels)
      : memory_(memory), rank_(rank), labels_(std::move(labels)) {}

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(labels_.size()); }

  // Opens a step in which no rank writes more than `bytes`, and gives this rank's slot.
  std::byte* begin(std::size_t bytes) {
    ++step_;
    // A tiny payload arrives with the flag. A larger one keeps off the line that others poll.
    const bool is_tiny = bytes <= 64 - sizeof(Header);
    payload_ = is_tiny ? sizeof(Header) : 128;
    payload_turn_ = is_tiny || size() != 2 ? step_ : ++swaps_;
    return from(rank_);
  }

  // Publishes this rank's slot and waits for the others. Throws on all ranks if their calls differ.
  void meet(const Call& call) {
    if (!publish_and_wait(call.signature)) report_mismatch(call);
  }

  // What `rank` wrote in this step. A part that only this rank reads may be overwritten with an
  // answer, which its owner can read after the next step (not with two ranks).
  std::byte* from(int rank) const { return slot(rank, payload_turn_) + payload_; }

 private:
  struct Header {
    std::atomic<std::uint64_t> step;
    std::uint64_t signature;
  };
  static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

  std::byte* slot(int rank, std::uint64_t count) const {
    const std::size_t turn = count & 1;
    if (size() == 2) return memory_ + (rank ^ turn) * kBytesPerRank;
    return memory_ + rank * kBytesPerRank + turn * kSlotBytes;
  }
  Header& header(int rank) const { return *reinterpret_cast<Header*>(slot(rank, step_)); }

  static constexpr int kChildren = 8;
  // Set in `step` if the signatures in this rank's subtree differ.
  static constexpr std::uint64_t kDiscord = std::uint64_t{1} << 63;

  // These give whether all ranks have that signature.
  bool publish_and_wait(std::uint64_t signature);
  bool meet_in_tree(std::uint64_t signature);
  [[noreturn]] void report_mismatch(const Call& call);

  std::byte* memory_;
  int rank_;
  std::vector<int> labels_;
  std::uint64_t step_ = 0, swaps_ = 0, payload_turn_ = 0;
  std::size_t payload_ = 0;
};

}  // namespace mpijax::shm
