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
#include "transport/halos.h"
#include "transport/transports.h"

namespace mpijax {

// What Python knows about a communicator without communicating.
struct Membership {
  int rank;
  std::vector<int> world_ranks;
  std::vector<int> nodes;  // by rank; -1 for a process outside this job's world
  std::int64_t layout;     // a hash of this rank and of the members, which programs carry too
  std::int64_t identity;   // see DesyncDetector
};

class Communicator {
 public:
  Communicator(std::int64_t id, mpi::Handle comm, Membership membership);
  ~Communicator() { forget_route(); }

  const std::int64_t id;
  Group group;                     // for collectives
  const mpi::Handle message_comm;  // which mpi4py may share, so it outlasts a recovery
  const Membership membership;
  DesyncDetector desync;

  // Storage for the lists of the call in progress.
  struct {
    std::vector<Leaf> leaves;
    std::vector<Rows> sent, received;
    std::vector<Span> operands, results;
    std::vector<HaloAxis> axes;
    std::vector<Field> fields;
  } scratch;

  // For one that was made without an MPI communicator. Collective over its own ranks alone, which
  // must all have the same `layout`. The parent has the world's ranks, in order.
  void create_from(const Communicator& parent);

  // Collective on first use, which is why wrapping a communicator communicates nothing.
  Transport& route();
  // Communicates nothing, so before the first use it is a forecast.
  TransportKind route_kind() const;
  std::string route_name() const { return transport_name(route_kind()); }
  void forget_route();

  // Gives the transport that ran it. Without a `device`, the leaves are the handler's own memory.
  Transport& run(Collective collective);
  Halos::Traffic exchange(const HaloCall& call);
  WorkPtr start(const Collective& collective);

  // Does the work of one call. A failure other than a RecoverableError makes later calls fail,
  // until `restart`.
  template <class Work>
  void guard(const Call& call, Work work) {
    if (desync.has_failed()) refuse();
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

  // Collective. Failed collectives may have left messages behind, so later ones use `fresh`.
  void restart(mpi::Handle fresh);

  // A barrier from Python, which compares `call` like any other and chooses the route.
  void checked_barrier(const Call& call);

 private:
  [[noreturn]] void refuse() const;
  template <class Part>
  decltype(auto) take_part(Part part);

  // Only a rank's neighbours see its shifts and exchanges. A digest of them goes into the signature
  // of every later call, so that a rank that has made others is found out there.
  void note_unseen(const Call& call) { unseen_calls_ = 31 * unseen_calls_ + call.signature; }
  std::uint64_t unseen_calls_ = 0;

  void hold_meeting(const Call& call, profile::Measurement& measurement);
  profile::Meetings meetings_;

  TransportPtr route_, request_route_;
  std::unique_ptr<gpu::Routes> gpu_routes_;
  std::unique_ptr<Halos> halos_;
  bool lacks_memory_ = false;
};

}  // namespace mpijax
