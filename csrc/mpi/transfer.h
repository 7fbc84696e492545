#pragma once

#include <optional>
#include <span>

#include "base/buffer.h"
#include "base/device.h"
#include "journal/wait.h"
#include "mpi/api.h"
#include "mpi/message.h"

namespace mpijax::mpi {

// Tags above the users' carry derivatives, so that a backward message meets no forward receive.
inline int user_tags() { return constants.tag_ub / 4 + 1; }

struct Envelope {
  int peer;   // or proc_null, or any_source
  int tag;    // below user_tags(), or any_tag
  int phase;  // 0 for values
};

// One point-to-point message in flight. Its memory, and the list of it, must stay until `test`
// gives true.
class Transfer {
 public:
  enum Mode {
    kSend,
    kReceive,
    // A receive that its caller polls until it is done. There is thus only one at a time, and it
    // may be posted late.
    kPolledReceive,
  };

  Transfer(Mode mode, Handle comm, std::span<const Span> spans, Envelope envelope,
           Memory memory = Memory::kHost);

  Transfer(const Transfer&) = delete;
  // Waits for MPI to let go of the memory. If it never does, the watchdog ends the job.
  ~Transfer();

  bool test();
  void cancel();
  // Tells the watchdog whom a wait for this is for.
  void announce() const;

  // For a finished receive: throws unless the message was the expected one, and says whose it was.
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
  std::byte spare_[3];
};

}  // namespace mpijax::mpi
