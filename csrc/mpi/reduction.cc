// Registers reduction kernels with MPI as user-defined operators, each on first use.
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

// The registered kernels. Entries are never changed or removed, so the list can be read without a
// lock. MPI may apply an operator on any thread that calls MPI.
std::atomic<const Entry*> entries{nullptr};

template <class Matches>
const Entry* find(Matches matches) {
  const Entry* entry = entries;
  while (entry && !matches(*entry)) entry = entry->next;
  return entry;
}

// The MPI_User_function for all kernels. MPI passes no context to a user function, so each kernel
// has its own datatype, by which this function finds the kernel.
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
  // Take a lock, because the progress thread also calls this function.
  static std::mutex creation_mutex;
  const std::lock_guard lock(creation_mutex);
  if (const Entry* known = find([&](const Entry& e) { return e.kernel == &kernel; }))
    return known->reduction;

  Reduction made;
  Type_contiguous(static_cast<int>(kernel.width), constants.byte, &made.type);
  Type_commit(&made.type);
  // Declare the operator commutative only if swapping the operands changes no bit. Otherwise MPI
  // could return different results on different ranks.
  Op_create(apply, kernel.symmetric, &made.op);
  entries = new Entry{&kernel, made, entries};
  return made;
}

}  // namespace mpijax::mpi
