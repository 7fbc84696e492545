#include "shm/steps.h"

#include "journal/mismatch.h"
#include "journal/wait.h"

namespace mpijax::shm {

bool Steps::publish_and_wait(std::uint64_t signature) {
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

// Every rank compares with every other, so all of them come here.
void Steps::report_mismatch(const Call& call) {
  write_account(call, {begin(kAccountBytes), kAccountBytes});
  publish_and_wait(0);
  std::vector<const std::byte*> accounts;
  for (int peer = 0; peer < size(); ++peer) accounts.push_back(from(peer));
  throw_mismatch(accounts, labels_);
}

}  // namespace mpijax::shm
