// The native side of an mpijax communicator.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/buffer.h"
#include "base/collective.h"
#include "base/error.h"
#include "gpu/routes.h"
#include "health/desync.h"
#include "journal/journal.h"
#include "journal/names.h"
#include "journal/profile.h"
#include "mpi/traffic.h"
#include "transport/halos.h"
#include "transport/transports.h"

namespace mpijax {

// The facts about a communicator that Python knows without communicating.
struct Membership {
  int rank;
  std::vector<int> world_ranks;
  std::vector<int> nodes;  // The node of each rank; -1 for a process outside this job's world.
  // A hash of this rank and the members, which each call compares with its program's copy.
  std::int64_t layout;
  std::int64_t identity;     // The same on all members; see DesyncDetector.
  bool is_borrowed = false;  // The identity is then provisional.
};

// A Communicator chooses the transports for a group of ranks, runs collectives on them, and records
// whether the ranks are still in step. The chosen host transport, with its wrappers, is called the
// route.
//
// All ranks must make the same collective calls in the same order, and a process makes one call at
// a time, inside `guard`. After a failure that may have left the ranks out of step, every call
// throws until `restart`.
//
// The registry owns the communicators, and a communicator owns its transports, which it creates on
// first use. The caller owns the buffers of a collective. They must live until `run` returns, or as
// long as the Work that `start` returns.
class Communicator {
 public:
  Communicator(std::int64_t id, mpi::Handle comm, Membership membership);
  ~Communicator() { close(); }

  const std::int64_t id;
  Group group;  // Carries the collectives. `restart` may replace its MPI communicator.
  // Carries point-to-point messages. mpi4py may share it, so a recovery does not replace it.
  const mpi::Handle message_comm;
  const Membership membership;
  DesyncDetector desync;

  // Lists for the call in progress, which the handlers reuse to avoid allocating.
  struct {
    std::vector<Leaf> leaves;
    std::vector<Rows> sent, received;
    std::vector<Span> operands, results;
    std::vector<HaloAxis> axes;
    std::vector<Field> fields;
  } scratch;

  // Creates the MPI communicator for a Communicator that was constructed without one. This call is
  // collective over the members only, which must all have the same `layout`. `parent` must have the
  // world's ranks, in order.
  void create_from(const Communicator& parent);

  // Returns the route. The first call chooses it and is collective; choosing late means that
  // wrapping an MPI communicator needs no communication.
  Transport& route();
  // Returns the kind of the route without communicating. Before the first use this is a prediction,
  // which is wrong if shared memory turns out to be unavailable.
  TransportKind route_kind() const;
  std::string route_name() const { return transport_name(route_kind()); }
  // Frees the route, the GPU transports and the halo buffers. The next call recreates them. Their
  // MPI communicators are leaked if they `may_hold_strays`; see mpi/traffic.h.
  void forget_route(bool may_hold_strays);
  // Frees the route before this communicator is freed, without asking the other ranks about strays.
  void close() { forget_route(desync.needs_recovery()); }
  // Returns a number whose sum over the ranks is a multiple of mpi::Traffic::kModulus if the MPI
  // communicators that `forget_route` frees hold no stray messages.
  std::uint64_t route_balance() const;

  // Runs a collective, and returns the transport that ran it. If the collective has no `device`,
  // its leaves are host memory of the caller.
  Transport& run(Collective collective);
  // Runs a halo exchange. The first exchange waits for all ranks, later ones only for neighbours.
  Halos::Traffic exchange(const HaloCall& call);
  // Starts a non-blocking collective on host memory.
  WorkPtr start(const Collective& collective);

  // Runs `work` as one call that the watchdog can see. Any exception other than a RecoverableError
  // makes later calls fail, until `restart`.
  template <class Work>
  void guard(const Call& call, Work work) {
    if (desync.has_failed()) throw_unusable();
    const journal::Activity activity(id, call);
    try {
      desync.before_call();
      work();
    } catch (const RecoverableError&) {
      throw;
    } catch (const std::exception& error) {
      desync.fail(error.what());
      throw;
    }
  }

  // Makes the communicator usable again after a failure, and returns whether the MPI communicator
  // of its collectives holds stray messages. This call is collective over `fresh`, an unused
  // communicator of the same ranks, and no rank may have a pending request. Later collectives use
  // `fresh` if there are stray messages, or if they have so far shared `message_comm` with mpi4py,
  // whose calls mpijax cannot count.
  bool restart(mpi::Handle fresh);

  // Runs a barrier for Python. Like any collective, it compares `call` between the ranks and
  // chooses the route on first use.
  void checked_barrier(const Call& call);

 private:
  [[noreturn]] void throw_unusable() const;
  // Runs `body` under the next sequence number, and takes the number back if `body` throws.
  template <class Body>
  decltype(auto) run_in_sequence(Body body);

  // Adds a shift, a halo exchange or a non-blocking collective to a digest that becomes part of
  // every later signature. Such a call does not wait for all ranks, so the next collective is where
  // a rank that made different calls is detected.
  void add_to_peer_digest(const Call& call) {
    peer_calls_digest_ = 31 * peer_calls_digest_ + call.signature;
  }
  std::uint64_t peer_calls_digest_ = 0;

  void measure_wait(const Call& call, profile::Measurement& measurement);
  profile::ProfileBarriers profile_sync_;

  mpi::Traffic traffic_;
  // `request_route_` runs the non-blocking collectives, unless the route has two levels.
  TransportPtr route_, request_route_;
  std::unique_ptr<gpu::Routes> gpu_routes_;
  std::unique_ptr<Halos> halos_;
  bool lacks_memory_ = false;  // The route fell back to MPI for lack of shared memory.
};

}  // namespace mpijax
