// Implements Exchange by polling shared-memory mailboxes and MPI transfers in one loop.
#include "transport/exchange.h"

#include <list>

#include "base/collective.h"
#include "base/error.h"
#include "base/settings.h"
#include "journal/journal.h"
#include "journal/wait.h"
#include "mpi/transfer.h"

namespace mpijax {

using mpi::Transfer;
using shm::Message;

namespace {

// Polls every transfer, tells the watchdog which peer is awaited, and returns whether all transfers
// have finished.
bool test_all(std::list<Transfer>& transfers) {
  bool finished = true;
  for (Transfer& transfer : transfers) {
    finished &= transfer.test();
    transfer.announce();
  }
  return finished;
}

}  // namespace

Exchange::Exchange(Group group, const std::vector<int>& nodes)
    : comm_(group, 0, group.rank, group.rank, group.size) {
  for (int rank = 0; rank < group.size; ++rank) {
    const bool is_local = nodes[rank] == nodes[group.rank];
    local_ranks_.push_back(is_local ? static_cast<int>(group_ranks_.size()) : kNoRank);
    if (is_local) group_ranks_.push_back(rank);
  }
  const mpi::OwnedComm comm(group, nodes[group.rank], group.rank, local_ranks_[group.rank],
                            static_cast<int>(group_ranks_.size()));
  const Group& node = comm.group();
  if (node.size > 1) segment_ = shm::Segment::share(node, shm::Mailboxes::kBytesPerRank);
  if (!segment_) return;
  segment_->close_file();
  mailboxes_.emplace(segment_->data(), node.rank, node.size);
}

TransportKind Exchange::run(std::span<Message> sends, std::span<Message> receives) {
  const auto uses_mailbox = [&](const Message& message) {
    return settings.shm && mailboxes_ && local_ranks_[message.peer] != kNoRank &&
           message.span.bytes < kSingleCopyBytes;
  };
  // A send waits for the rank that has yet to read the next mailbox slot, which may be the receiver
  // of an earlier message.
  const auto blocking_rank = [&](const Message& message) {
    const int local_rank = mailboxes_->holder();
    return local_rank < 0 ? message.peer : group_ranks_[local_rank];
  };
  const Group& group = comm_.group();
  std::list<Transfer> incoming, outgoing;
  for (Message& message : receives) {
    // A polled receive is faster, but only one can be active at a time.
    const auto mode = receives.size() == 1 ? Transfer::kPolledReceive : Transfer::kReceive;
    if (!uses_mailbox(message))
      incoming.emplace_back(mode, group.comm, std::span(&message.span, 1),
                            mpi::Envelope{message.peer, 0, 0});
  }
  for (Message& message : sends) {
    if (uses_mailbox(message)) continue;
    ++group.traffic->message_balance;
    outgoing.emplace_back(Transfer::kSend, group.comm, std::span(&message.span, 1),
                          mpi::Envelope{message.peer, 0, 0});
  }
  const bool uses_mpi = !incoming.empty() || !outgoing.empty();
  const auto reason = uses_mpi ? Wait::kForMessage : Wait::kForMemory;

  for (std::optional<Wait> wait(std::in_place, reason);;) {
    bool moved = false, finished = true;
    for (Message& message : sends) {
      if (message.finished || !uses_mailbox(message)) continue;
      moved |= mailboxes_->send(local_ranks_[message.peer], message);
      finished &= message.finished;
      if (!message.finished) journal::await(blocking_rank(message));
    }
    finished &= test_all(outgoing);
    for (Message& message : receives) {
      if (message.finished || !uses_mailbox(message)) continue;
      moved |= mailboxes_->receive(local_ranks_[message.peer], message);
      finished &= message.finished;
      if (!message.finished) journal::await(message.peer);
    }
    finished &= test_all(incoming);
    if (finished) break;
    // After any progress, restart the wait so that it spins again instead of sleeping.
    moved ? void(wait.emplace(reason)) : wait->pause();
  }
  // If the wait throws, no receive is counted. A recovery then looks for messages, and may find
  // none.
  if (!incoming.empty()) group.traffic->message_balance -= std::ssize(incoming);
  try {
    for (const Transfer& transfer : incoming) transfer.checked();
  } catch (const RecoverableError&) {
    throw Error(
        "mismatch: the sender made another call, whose message has a different size. Peers "
        "must make the same calls in the same order, with the same shapes and dtypes.");
  }
  return uses_mpi ? TransportKind::kMpi : TransportKind::kShm;
}

}  // namespace mpijax
