// A non-blocking send or receive that checks the size of the received message.
#pragma once

#include <optional>
#include <span>

#include "base/buffer.h"
#include "base/device.h"
#include "journal/wait.h"
#include "mpi/api.h"
#include "mpi/message.h"

namespace mpijax::mpi {

// Returns the number of tags that users may choose from. The higher MPI tags carry derivatives, so
// that a message of the backward pass never matches a receive of the forward pass.
inline int user_tags() { return constants.tag_ub / 4 + 1; }

// The fields by which MPI matches a message. The MPI tag is tag + phase * user_tags().
struct Envelope {
  int peer;   // A rank, proc_null or any_source.
  int tag;    // A tag below user_tags(), or any_tag.
  int phase;  // 0 for values, and greater than 0 for derivatives.
};

// One point-to-point message in flight. The constructor starts the transfer, and the caller polls
// test(). The caller must keep both the array of spans and their memory alive until test() returns
// true or the Transfer is destroyed.
class Transfer {
 public:
  enum Mode {
    kSend,
    kReceive,
    // A receive that the caller polls until it has finished. At most one polled receive may exist
    // at a time. It may therefore use a shared buffer, or be posted only after a probe has found
    // the message.
    kPolledReceive,
  };

  Transfer(Mode mode, Handle comm, std::span<const Span> spans, Envelope envelope,
           Memory memory = Memory::kHost);

  Transfer(const Transfer&) = delete;
  // Cancels an unfinished receive, and waits until MPI no longer uses the memory. If that never
  // happens, the watchdog ends the job.
  ~Transfer();

  // Polls MPI, and returns whether the transfer has finished.
  bool test();
  // Asks MPI to cancel an unfinished receive. A send is not cancelled.
  void cancel();
  // Records the peer in the journal, so that the watchdog knows which rank this rank waits for.
  void announce() const;

  // Returns the actual source and tag of a finished receive. Throws RecoverableError if the message
  // had the wrong size, and Error if it had the wrong phase.
  Envelope checked() const;

 private:
  int full_tag() const { return envelope_.tag + envelope_.phase * user_tags(); }
  void post_receive(int source, int tag, bool guarded);
  void post_receive(const Message& into, int source, int tag);
  std::size_t arrived_bytes() const;

  Mode mode_;
  Handle comm_;
  std::span<const Span> spans_;
  std::size_t bytes_ = 0;
  std::optional<std::size_t> probed_bytes_;
  Envelope envelope_;
  std::optional<Message> message_;
  InFlight in_flight_;
  Handle request_;
  Status status_;
  bool done_;
  bool posted_ = false;
  bool truncated_ = false;
  // The first and last bytes end the datatype of a guarded receive, and the middle byte is the gap.
  std::byte spare_[3];
};

}  // namespace mpijax::mpi
