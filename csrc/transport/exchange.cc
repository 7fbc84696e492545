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

bool test_all(std::list<Transfer>& transfers) {
  bool finished = true;
  for (Transfer& transfer : transfers) {
    finished &= transfer.test();
    transfer.announce();
  }
  return finished;
}

}  // namespace

Exchange::Exchange(Group group, const std::vector<int>& nodes) : comm_(group.comm, 0, group.rank) {
  for (int rank = 0; rank < group.size; ++rank) {
    const bool is_here = nodes[rank] == nodes[group.rank];
    local_ranks_.push_back(is_here ? static_cast<int>(neighbours_.size()) : kNobody);
    if (is_here) neighbours_.push_back(rank);
  }
  const mpi::OwnedComm comm(group.comm, nodes[group.rank], group.rank);
  const Group node{comm.get(), local_ranks_[group.rank], static_cast<int>(neighbours_.size())};
  if (node.size > 1) segment_ = shm::Segment::share(node, shm::Mailboxes::kBytesPerRank);
  if (!segment_) return;
  segment_->close_file();
  mailboxes_.emplace(segment_->data(), node.rank, node.size);
}

TransportKind Exchange::run(std::span<Message> sends, std::span<Message> receives) {
  const auto is_near = [&](const Message& message) {
    return settings.shm && mailboxes_ && local_ranks_[message.peer] != kNobody &&
           message.span.bytes < kSingleCopyBytes;
  };
  const auto holder = [&](const Message& message) {
    const int local_rank = mailboxes_->holder();
    return local_rank < 0 ? message.peer : neighbours_[local_rank];
  };
  std::list<Transfer> incoming, outgoing;
  for (Message& p : receives) {
    // A polled receive is the faster kind, but there can be only one.
    const auto mode = receives.size() == 1 ? Transfer::kPolledReceive : Transfer::kReceive;
    if (!is_near(p))
      incoming.emplace_back(mode, comm_.get(), std::span(&p.span, 1), mpi::Envelope{p.peer, 0, 0});
  }
  for (Message& p : sends) {
    if (!is_near(p))
      outgoing.emplace_back(Transfer::kSend, comm_.get(), std::span(&p.span, 1),
                            mpi::Envelope{p.peer, 0, 0});
  }
  const bool uses_mpi = !incoming.empty() || !outgoing.empty();
  const auto reason = uses_mpi ? Wait::kForMessage : Wait::kForMemory;

  for (std::optional<Wait> wait(std::in_place, reason);;) {
    bool moved = false, finished = true;
    for (Message& message : sends) {
      if (message.finished || !is_near(message)) continue;
      moved |= mailboxes_->send(local_ranks_[message.peer], message);
      finished &= message.finished;
      if (!message.finished) journal::await(holder(message));
    }
    finished &= test_all(outgoing);
    for (Message& message : receives) {
      if (message.finished || !is_near(message)) continue;
      moved |= mailboxes_->receive(local_ranks_[message.peer], message);
      finished &= message.finished;
      if (!message.finished) journal::await(message.peer);
    }
    finished &= test_all(incoming);
    if (finished) break;
    moved ? void(wait.emplace(reason)) : wait->pause();
  }
  try {
    for (const Transfer& transfer : incoming) transfer.checked();
  } catch (const RecoverableError&) {
    throw Error("mismatch: the sender made another call, of another size");
  }
  return uses_mpi ? TransportKind::kMpi : TransportKind::kShm;
}

}  // namespace mpijax
