// Looks up the local reduction kernel for an operator and an element type.
#pragma once

#include <cstddef>
#include <string_view>

namespace mpijax {

// The reduction operators. Add new operators at the end, because compiled programs, which may be
// cached on disk, store these numbers.
enum class Operator {
  kSum,
  kMean,
  kProd,
  kMax,
  kMin,
  kLogAddExp,
  kAnd,
  kOr,
  kXor,
  // The remaining operators merge the records of summaries.h, except for kAgreed. kAgreed is a
  // bitwise or, with which handlers/checks.cc checks that an argument is equal on all ranks.
  kCount,
  kLogSum,
  kMoments,
  kFirstMax,
  kBoundedCount,
  kScaledSum,
  kAgreed,
};

// The names that Python uses for the operators, in the order of the enum.
inline constexpr const char* kOperatorNames[] = {
    "sum",  "mean",  "prod",   "max",     "min",       "logaddexp",     "band",       "bor",
    "bxor", "count", "logsum", "moments", "first_max", "bounded_count", "scaled_sum", "agreed"};

enum class Element {
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUint8,
  kUint16,
  kUint32,
  kUint64,
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
};

// The functions that reduce host arrays of one element type with one operator.
struct Kernel {
  Operator op = Operator::kSum;
  Element element = Element::kBool;
  std::size_t width = 0;  // The size in bytes of one element or record.

  // Reduces `n` arrays of `count` elements element by element, from the first array to the last.
  // `out` may be one of the sources.
  void (*fold)(void* out, const void* const* sources, int n, std::size_t count) = nullptr;

  bool symmetric = true;    // Swapping two operands changes no bit of the result.
  bool commutative = true;  // Swapping two operands changes at most the rounding.

  // A mean, or a reduction in half precision, would be wrong if it were computed by several calls
  // of `fold`, because each call divides or rounds. Such a kernel also has a form in three stages:
  // `widen` converts the input to partial results, the `partial` kernel reduces those, and `finish`
  // converts the total of `n` operands back. `widen` is null if the input already has the type of
  // the partial results. All three fields are null for other kernels.
  const Kernel* partial = nullptr;
  void (*widen)(void* partials, const void* in, std::size_t count) = nullptr;
  void (*finish)(void* out, const void* partials, int n, std::size_t count) = nullptr;
};

// Returns the kernel, or null if the operator is not defined for the element type. Kernels live as
// long as the process.
const Kernel* find_kernel(Operator op, Element element);

// Returns the name of the instruction set that the kernels use on this processor.
std::string_view instruction_set();

}  // namespace mpijax
