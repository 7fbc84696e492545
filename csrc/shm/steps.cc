// Publishes and awaits the flags of a step, and reports ranks whose calls differ.
#include "shm/steps.h"

#include "journal/mismatch.h"
#include "journal/wait.h"

namespace mpijax::shm {

bool Steps::publish_and_wait(std::uint64_t signature) {
  if (size() > kFlatSize) return publish_and_wait_in_tree(signature);
  header(rank_).signature = signature;
  header(rank_).step.store(step_, std::memory_order_release);
  bool same = true;
  Wait wait(Wait::kForMemory);
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank_) continue;
    const Header& theirs = header(peer);
    while (theirs.step.load(std::memory_order_acquire) != step_) wait.pause();
    same &= theirs.signature == signature;
  }
  return same;
}

// Each rank waits for its children, publishes its own flag, and then waits for rank 0, the root.
bool Steps::publish_and_wait_in_tree(std::uint64_t signature) {
  Wait wait(Wait::kForMemory);
  const auto agrees = [&](int peer) {
    const Header& theirs = header(peer);
    std::uint64_t flag;
    while (((flag = theirs.step.load(std::memory_order_acquire)) & ~kMismatchBit) != step_)
      wait.pause();
    return flag == step_ && theirs.signature == signature;
  };
  bool same = true;
  const int first = kChildren * rank_ + 1;
  for (int child = first; child < std::min(first + kChildren, size()); ++child)
    same &= agrees(child);
  header(rank_).signature = signature;
  header(rank_).step.store(same ? step_ : step_ | kMismatchBit, std::memory_order_release);
  return agrees(0);
}

// Exchanges the descriptions of the calls in one more step, and throws. Every rank sees a mismatch
// in the same step, so all ranks call this function together.
void Steps::report_mismatch(const Call& call) {
  // Make `swaps_` equal on both ranks again, because their calls may have had different sizes.
  swaps_ = step_;
  write_call_description(call, {begin(kCallDescriptionBytes), kCallDescriptionBytes});
  publish_and_wait(0);
  std::vector<const std::byte*> descriptions;
  for (int peer = 0; peer < size(); ++peer) descriptions.push_back(from(peer));
  throw_mismatch(descriptions, reported_ranks_);
}

}  // namespace mpijax::shm
