#include "mpi/reduction.h"

#include <atomic>
#include <cstring>
#include <mutex>

namespace mpijax::mpi {
namespace {

struct Entry {
  const Kernel* kernel;
  Reduction reduction;
  const Entry* next;
};

// A list that only grows, since MPI may apply an operator on any thread that calls into it.
std::atomic<const Entry*> entries{nullptr};

template <class Matches>
const Entry* find(Matches matches) {
  const Entry* entry = entries;
  while (entry && !matches(*entry)) entry = entry->next;
  return entry;
}

// A user function gets no context, so each kernel has a datatype of its own to be known by.
void apply(void* in, void* inout, int* count, void* datatype) {
  Handle type;
  std::memcpy(&type.bits, datatype, constants.wide_handles ? 8 : 4);
  const void* const sources[] = {in, inout};
  find([&](const Entry& e) {
    return e.reduction.type == type;
  })->kernel->fold(inout, sources, 2, static_cast<std::size_t>(*count));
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
  static std::mutex making;  // the progress thread may come here too
  const std::lock_guard lock(making);
  if (const Entry* known = find([&](const Entry& e) { return e.kernel == &kernel; }))
    return known->reduction;

  Reduction made;
  Type_contiguous(static_cast<int>(kernel.width), constants.byte, &made.type);
  Type_commit(&made.type);
  // Only if swapping changes no bit may MPI swap: otherwise the ranks' results would differ.
  Op_create(apply, kernel.symmetric, &made.op);
  entries = new Entry{&kernel, made, entries};
  return made;
}

}  // namespace mpijax::mpi
