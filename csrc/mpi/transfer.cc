// Implements Transfer. Most of this file keeps Open MPI from overrunning a receive buffer when the
// message is too large; see post_receive.
#include "mpi/transfer.h"

#include <thread>
#include <vector>

#include "base/error.h"
#include "journal/journal.h"

namespace mpijax::mpi {
namespace {

// The buffer for tiny polled receives, which are then copied to their destination. Its guarded
// datatype is created only once, which makes such a receive faster than probing for the size.
struct BounceBuffer {
  static constexpr std::size_t kBytes = 256;
  std::byte memory[kBytes + 2];
  const Span with_gap[2] = {{memory, kBytes}, {memory + kBytes + 1, 1}};
  const Message message{with_gap};
};

BounceBuffer& bounce_buffer() {
  // The buffer is never destroyed, because its datatype cannot be freed after MPI_Finalize.
  static auto& only = *new BounceBuffer;
  return only;
}

}  // namespace

Transfer::Transfer(Mode mode, Handle comm, std::span<const Span> spans, Envelope envelope,
                   Memory memory)
    : mode_(mode),
      comm_(comm),
      spans_(spans),
      envelope_(envelope),
      done_(envelope.peer == constants.proc_null) {
  if (done_) return;
  bytes_ = total_bytes(spans);
  in_flight_.start(bytes_);
  if (mode == kSend) {
    const Message& m = message_.emplace(spans);
    Isend(m.data, m.count, m.type, envelope.peer, full_tag(), comm, &request_);
    posted_ = true;
  } else if (mode == kReceive || !constants.overruns_buffers) {
    post_receive(envelope.peer, full_tag(), constants.overruns_buffers);
  } else if (memory == Memory::kHost && bytes_ <= BounceBuffer::kBytes) {
    post_receive(bounce_buffer().message, envelope.peer, full_tag());
  }
  // Any other polled receive is posted by test(), once a probe has found the size of the message.
}

// Posts the receive. If a long message is larger than a contiguous receive buffer, Open MPI writes
// past the end of the buffer. A datatype with a gap is slower but is truncated safely. `guarded`
// selects such a datatype, and is set for every Open MPI receive whose size is not known to be
// right.
void Transfer::post_receive(int source, int tag, bool guarded) {
  std::vector<Span> with_gaps;
  if (guarded) {
    // A polled receive is guarded only if the probe found the wrong size. That message is received
    // only to discard it, so the caller's spans are not used.
    if (mode_ == kReceive) with_gaps.assign(spans_.begin(), spans_.end());
    with_gaps.insert(with_gaps.end(), {{&spare_[0], 1}, {&spare_[2], 1}});
  }
  post_receive(message_.emplace(guarded ? with_gaps : spans_), source, tag);
}

void Transfer::post_receive(const Message& into, int source, int tag) {
  Irecv(into.data, into.count, into.type, source, tag, comm_, &request_);
  posted_ = true;
}

std::size_t Transfer::arrived_bytes() const {
  std::int64_t bytes = 0;
  Get_elements_x(&status_, constants.byte, &bytes);
  return bytes;
}

bool Transfer::test() {
  if (done_) return true;
  int flag = 0;
  if (!posted_) {
    Iprobe(envelope_.peer, full_tag(), comm_, &flag, &status_);
    if (!flag) return false;
    probed_bytes_ = arrived_bytes();
    post_receive(status_.source(), status_.tag(), probed_bytes_ != bytes_);
  }
  const int code = Test.unchecked(&request_, &flag, &status_);
  done_ = flag || code != 0;
  if (done_) in_flight_.finish();
  // A receive without its own Message has used the bounce buffer.
  if (done_ && !message_) unpack(bounce_buffer().memory, spans_, copy_bytes);
  if (code != 0) {
    int kind = 0;
    Error_class(code, &kind);
    truncated_ = kind == constants.err_truncate;
    if (!truncated_) check(code, Test.name);
  }
  return done_;
}

void Transfer::cancel() {
  if (!posted_) done_ = true;
  if (!done_ && mode_ != kSend) Cancel.unchecked(&request_);
}

Transfer::~Transfer() {
  cancel();
  for (int flag = done_; !flag && Test.unchecked(&request_, &flag, &status_) == 0;)
    std::this_thread::yield();
}

void Transfer::announce() const {
  if (!done_)
    journal::await(envelope_.peer == constants.any_source ? journal::kAnyRank : envelope_.peer);
}

Envelope Transfer::checked() const {
  if (envelope_.peer == constants.proc_null) return {constants.proc_null, constants.any_tag, 0};
  const Envelope found{status_.source(), status_.tag() % user_tags(), status_.tag() / user_tags()};
  if (found.phase != envelope_.phase) {
    throw Error("mismatch: a receive with ANY_TAG matched a message from rank ", found.peer,
                " that carries a derivative. All ranks must differentiate the same calls.");
  }
  const std::size_t sent = probed_bytes_ ? *probed_bytes_ : truncated_ ? SIZE_MAX : arrived_bytes();
  if (sent != bytes_) {
    throw RecoverableError("wrong message size: `like` has ", bytes_, " bytes, but rank ",
                           found.peer, " sent ", sent == SIZE_MAX ? "more" : text(sent),
                           "; give `like` the shapes and dtypes of what is sent");
  }
  return found;
}

}  // namespace mpijax::mpi
