// Runs XLA's own CPU collectives on mpijax's communicators. jaxlib loads the library built from
// library/abi.cc as if it were an MPI library, and that library forwards each call to the Backend
// interface, which the extension implements.
#pragma once

#include <cstdint>
#include <vector>

#include "base/collective.h"
#include "reduce/kernel.h"

namespace mpijax::xla_bridge {

// A clique is XLA's term for the processes of a collective, in the order in which the collective
// numbers them.
struct Clique;

// The operations that XLA needs. The backend owns the cliques, which live until the process exits.
// XLA owns the buffers, and makes one collective call at a time. Failures are thrown.
class Backend {
 public:
  virtual ~Backend() = default;

  // Records that jaxlib has selected this implementation of its collectives.
  virtual void start() = 0;

  // Returns the clique that Python has announced, without communicating. Returns null if no clique
  // is announced, or if `place` is not this process's rank in the clique.
  //
  // XLA creates a clique with MPI_Comm_split on the world, and passes only this process's rank in
  // the clique. A real split would hang unless all processes called it together. They do not if
  // some processes are outside the program, or already have their clique from an earlier program.
  virtual Clique* split(int place) = 0;
  // Return this process's rank in a clique, and the clique's size. Null stands for the world.
  virtual int rank(const Clique* clique) const = 0;
  virtual int size(const Clique* clique) const = 0;

  // Runs an allreduce, an allgather or a reduce-scatter, with `count` elements in each rank's
  // block.
  virtual void collect(Clique* clique, Kind kind, const void* in, void* out, int count,
                       Element element, Operator op) = 0;
  // Runs one round of an all-to-all, which sends to `dest` and receives from `source`.
  virtual void shift(Clique* clique, const void* in, int dest, void* out, int source,
                     int bytes) = 0;
  // A collective permute calls `post` for each send and receive, and then `wait`, which moves the
  // data. The buffers must stay alive until `wait` returns.
  virtual void post(Clique* clique, bool sends, const void* data, int bytes, int peer) = 0;
  virtual void wait() = 0;
};

// Creates the backend, for Python. `parent` is the id of a duplicate of the world communicator.
// This call is collective.
Backend* open(std::int64_t parent);
// Returns whether jaxlib has selected the backend.
bool is_started();
// Announces the world ranks of the next clique that XLA will create. The clique's first collective
// belongs to a warm-up program, and moves no data. An empty list withdraws the announcement.
void announce(std::vector<int> members);

}  // namespace mpijax::xla_bridge
