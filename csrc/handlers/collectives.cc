#include "handlers/operations.h"

namespace mpijax::operations {
namespace {

int root_of(const Frame& frame) {
  const std::int64_t root = frame.parameter(0);
  require(0 <= root && root < frame.comm.group.size, "a root in the communicator");
  return static_cast<int>(root);
}

// The lists of a collective live in its communicator, so that a call allocates nothing.
Collective on_own_buffers(const Frame& frame, Kind kind) {
  std::vector<Leaf>& leaves = frame.comm.scratch.leaves;
  leaves.clear();
  for (std::size_t i = 0; i < frame.num_results(); ++i) {
    const Array array = frame.result(i);
    require(frame.arg(i).data == array.data || array.bytes == 0, "operands aliased to results");
    const Kernel* const kernel =
        kind == Kind::kBcast ? nullptr : frame.kernel(i, array, array.bytes);
    leaves.push_back({array.data, array.data, array.bytes, kernel});
  }
  return {.kind = kind, .call = &frame.call, .leaves = leaves};
}

void zero_results(const Frame& frame, const Collective& c) {
  for (std::size_t i = 0; i < c.leaves.size(); ++i) frame.zero(frame.result(i).span());
}

}  // namespace

void barrier(const Frame& frame) { frame.comm.run({.kind = Kind::kBarrier, .call = &frame.call}); }

void allreduce(const Frame& frame) { frame.comm.run(on_own_buffers(frame, Kind::kAllreduce)); }

void reduce(const Frame& frame) {
  Collective c = on_own_buffers(frame, Kind::kReduce);
  c.root = root_of(frame);
  frame.comm.run(c);
  if (frame.comm.group.rank != c.root) zero_results(frame, c);
}

void bcast(const Frame& frame) {
  Collective c = on_own_buffers(frame, Kind::kBcast);
  c.root = root_of(frame);
  frame.comm.run(c);
}

}  // namespace mpijax::operations
