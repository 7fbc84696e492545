// XLA's own CPU collectives, on our communicators. jaxlib calls what it takes for an MPI, which is
// the library made of library/abi.cc, and that calls this interface in the extension.
#pragma once

#include <cstdint>
#include <vector>

#include "base/collective.h"
#include "reduce/kernel.h"

namespace mpijax::xla_bridge {

// Some of the processes, in the order in which a collective of XLA's takes them.
struct Clique;

class Backend {
 public:
  virtual ~Backend() = default;

  // jaxlib has chosen this implementation.
  virtual void start() = 0;

  // XLA asks for a clique by splitting the world, and tells only its own place in it. That would
  // hang unless all processes asked at once, which they do not if some are outside the program, or
  // have their clique from an earlier one. So this gives the clique that Python has announced, and
  // communicates nothing. It is null if the place does not fit that.
  virtual Clique* split(int place) = 0;
  // Null stands for the world.
  virtual int rank(const Clique* clique) const = 0;
  virtual int size(const Clique* clique) const = 0;

  // An allreduce, an allgather or a reduce-scatter, with `count` elements in each rank's part.
  virtual void collect(Clique* clique, Kind kind, const void* in, void* out, int count,
                       Element element, Operator op) = 0;
  // One round of an all-to-all.
  virtual void shift(Clique* clique, const void* in, int dest, void* out, int source,
                     int bytes) = 0;
  // A permutation posts its messages, and then waits for them.
  virtual void post(Clique* clique, bool sends, const void* data, int bytes, int peer) = 0;
  virtual void wait() = 0;
};

// For Python. `parent` is the id of a duplicate of the world. Collective.
Backend* open(std::int64_t parent);
bool is_started();
// XLA's next new clique has these world ranks. Its first collective is a drill, and moves no data.
// No ranks take the announcement back.
void announce(std::vector<int> members);

}  // namespace mpijax::xla_bridge
