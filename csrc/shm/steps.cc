#include "shm/steps.h"

#include "journal/mismatch.h"
#include "journal/wait.h"

namespace mpijax::shm {

bool Steps::publish_and_wait(std::uint64_t signature) {
  if (size() > kFlatSize) return meet_in_tree(signature);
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

bool Steps::meet_in_tree(std::uint64_t signature) {
  Wait wait(Wait::kForMemory);
  const auto agrees = [&](int peer) {
    const Header& theirs = header(peer);
    std::uint64_t flag;
    while (((flag = theirs.step.load(std::memory_order_acquire)) & ~kDiscord) != step_)
      wait.pause();
    return flag == step_ && theirs.signature == signature;
  };
  bool same = true;
  const int first = kChildren * rank_ + 1;
  for (int child = first; child < std::min(first + kChildren, size()); ++child)
    same &= agrees(child);
  header(rank_).signature = signature;
  header(rank_).step.store(same ? step_ : step_ | kDiscord, std::memory_order_release);
  return agrees(0);
}

// Every rank learns of any difference, so all of them come here.
void Steps::report_mismatch(const Call& call) {
  swaps_ = step_;  // the calls may have differed in size
  write_account(call, {begin(kAccountBytes), kAccountBytes});
  publish_and_wait(0);
  std::vector<const std::byte*> accounts;
  for (int peer = 0; peer < size(); ++peer) accounts.push_back(from(peer));
  throw_mismatch(accounts, labels_);
}

}  // namespace mpijax::shm
