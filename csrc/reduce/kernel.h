#pragma once

#include <cstddef>
#include <string_view>

namespace mpijax {

// Compiled programs hold these numbers, so new operators go at the end.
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
  // Merges of the records in summaries.h.
  kCount,
  kLogSum,
  kMoments,
  kFirstMax,
  kBoundedCount,
  kScaledSum,
  kAgreed,
};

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

struct Kernel {
  Operator op = Operator::kSum;
  Element element = Element::kBool;
  std::size_t width = 0;  // bytes in one element or record

  // Folds `n` arrays from left to right. `out` may be one of them.
  void (*fold)(void* out, const void* const* sources, int n, std::size_t count) = nullptr;

  bool symmetric = true;    // swapping two operands changes no bit
  bool commutative = true;  // swapping them changes at most the rounding

  // A mean, or a fold in half precision, is wrong when it is made of several folds. Such a kernel
  // names the one for partial results, and converts to and from them.
  const Kernel* partial = nullptr;
  void (*widen)(void* partials, const void* in, std::size_t count) = nullptr;  // null: same type
  void (*finish)(void* out, const void* partials, int n, std::size_t count) = nullptr;
};

// Null where the operator has no meaning for the element.
const Kernel* find_kernel(Operator op, Element element);

std::string_view instruction_set();

}  // namespace mpijax
