#include "mpi/transfer.h"

#include <thread>
#include <vector>

#include "base/error.h"
#include "journal/journal.h"

namespace mpijax::mpi {
namespace {

// Where a tiny polled receive lands: a guarded layout that is made once is faster than a probe.
struct Landing {
  static constexpr std::size_t kBytes = 256;
  std::byte memory[kBytes + 2];
  const Span with_gap[2] = {{memory, kBytes}, {memory + kBytes + 1, 1}};
  const Message message{with_gap};
};

Landing& landing() {
  static auto& only = *new Landing;  // never destroyed, since MPI is gone by then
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
  } else if (memory == Memory::kHost && bytes_ <= Landing::kBytes) {
    post_receive(landing().message, envelope.peer, full_tag());
  }
}

// Open MPI copies a long message that is too large past the end of a contiguous buffer. A layout
// with gaps is slower, but safe, so it guards every receive whose size is not known to be right.
void Transfer::post_receive(int source, int tag, bool guarded) {
  std::vector<Span> with_gaps;
  if (guarded) {
    // After a probe the message is known to be wrong, and is only being taken out of the way.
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
  if (done_ && !message_) unpack(landing().memory, spans_, copy_bytes);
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
    throw Error("mismatch: a receive with ANY_TAG met a derivative from rank ", found.peer,
                ". All ranks must differentiate the same calls.");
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
