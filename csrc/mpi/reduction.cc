#include "mpi/reduction.h"

#include <cstring>
#include <mutex>
#include <vector>

namespace mpijax::mpi {
namespace {

struct Entry {
  const Kernel* kernel;
  Reduction reduction;
};

// MPI may apply an operator on any thread that calls into it.
std::mutex mutex;
std::vector<Entry> entries;

template <class Matches>
Entry find(Matches matches) {
  const std::lock_guard lock(mutex);
  const auto entry = std::find_if(entries.begin(), entries.end(), matches);
  return entry == entries.end() ? Entry{} : *entry;
}

// A user function gets no context, so each kernel has a datatype of its own to be known by.
void apply(void* in, void* inout, int* count, void* datatype) {
  Handle type;
  std::memcpy(&type.bits, datatype, constants.wide_handles ? 8 : 4);
  const void* const sources[] = {in, inout};
  find([&](const Entry& e) {
    return e.reduction.type == type;
  }).kernel->fold(inout, sources, 2, static_cast<std::size_t>(*count));
}

}  // namespace

bool is_builtin(const Kernel& kernel) {
  return (kernel.op == Operator::kSum || kernel.op == Operator::kProd) &&
         (kernel.element == Element::kFloat32 || kernel.element == Element::kFloat64);
}

Reduction reduction(const Kernel& kernel) {
  if (is_builtin(kernel)) {
    return {kernel.element == Element::kFloat32 ? constants.float32 : constants.float64,
            kernel.op == Operator::kSum ? constants.sum : constants.prod};
  }
  const Entry known = find([&](const Entry& e) { return e.kernel == &kernel; });
  if (known.kernel) return known.reduction;

  Reduction made;
  Type_contiguous(static_cast<int>(kernel.width), constants.byte, &made.type);
  Type_commit(&made.type);
  // Only if swapping changes no bit may MPI swap: otherwise the ranks' results would differ.
  Op_create(apply, kernel.symmetric, &made.op);
  const std::lock_guard lock(mutex);
  entries.push_back({&kernel, made});
  return made;
}

}  // namespace mpijax::mpi
