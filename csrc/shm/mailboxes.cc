// Copies the pieces of messages into and out of the mailbox slots.
#include "shm/mailboxes.h"

#include <algorithm>

#include "base/error.h"

namespace mpijax::shm {

bool Mailboxes::send(int reader, Message& message) {
  Slot& own = slot(rank_, next_slot_);
  if (own.address.load(std::memory_order_acquire) != 0) return false;
  const std::size_t bytes = std::min(kPieceBytes, message.span.bytes - message.done);
  own.label = message.label;
  own.message_bytes = message.span.bytes;
  copy_bytes(own.payload(), message.span.data + message.done, bytes);
  own.address.store(address(reader, sent_[reader]++), std::memory_order_release);
  next_slot_ = (next_slot_ + 1) % kSlots;
  message.finished = (message.done += bytes) == message.span.bytes;
  return true;
}

bool Mailboxes::receive(int writer, Message& message) {
  const std::uint64_t expected = address(rank_, received_[writer]);
  for (std::size_t i = 0; i < kSlots; ++i) {
    Slot& theirs = slot(writer, i);
    if (theirs.address.load(std::memory_order_acquire) != expected) continue;
    if (theirs.label != message.label || theirs.message_bytes != message.span.bytes) {
      throw Error(
          "mismatch: rank ", message.peer, " made a different call, which sent ",
          theirs.message_bytes,
          " bytes. Its operation, shapes, dtypes or arguments differ from this rank's, here or in "
          "an earlier shift or exchange. All ranks must make the same calls in the same order.");
    }
    const std::size_t bytes = std::min(kPieceBytes, message.span.bytes - message.done);
    copy_bytes(message.span.data + message.done, theirs.payload(), bytes);
    theirs.address.store(0, std::memory_order_release);
    ++received_[writer];
    message.finished = (message.done += bytes) == message.span.bytes;
    return true;
  }
  return false;
}

}  // namespace mpijax::shm
