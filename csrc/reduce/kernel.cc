// Builds the table of reduction kernels for every supported operator and element type.
#include "reduce/kernel.h"

#include <iterator>

#include "platform/processor.h"
#include "reduce/elements.h"
#include "reduce/fold.h"
#include "reduce/summaries.h"

namespace mpijax {
namespace {

using enum Operator;
using enum Element;
using platform::IsaVariants;

// Owns the kernels. Several entries may point to one kernel: a complex sum, for example, uses the
// kernel of the real sum.
class Table {
 public:
  Table() {
    add_bool();
    add_integers<std::int8_t>(kInt8, kUint8);
    add_integers<std::int16_t>(kInt16, kUint16);
    add_integers<std::int32_t>(kInt32, kUint32);
    add_integers<std::int64_t>(kInt64, kUint64);
    add_floats<Plain<float>>(kFloat32, kFloat32);
    add_floats<Plain<double>>(kFloat64, kFloat64);
    add_floats<Float16>(kFloat16, kFloat32);
    add_floats<Bfloat16>(kBfloat16, kFloat32);
    add_complex<float>(kComplex64, kFloat32);
    add_complex<double>(kComplex128, kFloat64);
    // Define a bitwise or for floats too. A non-blocking gather is implemented as a bitwise or of
    // rows that are zero on all ranks but one.
    for (Element element : {kFloat16, kBfloat16, kFloat32, kFloat64, kComplex64, kComplex128}) {
      at(kOr, element) = at(kOr, kUint8);
    }
    add_summaries<float, double>(kFloat32);
    add_summaries<double, double>(kFloat64);
    add_summaries<std::complex<float>, std::complex<double>>(kComplex64);
    add_summaries<std::complex<double>, std::complex<double>>(kComplex128);
    add_scalar<Record<std::uint32_t, std::uint32_t, 2>, MergeCounts>(kCount, kUint32);
    add_scalar<Record<std::uint32_t, std::uint32_t, 4>, MergeCounts>(kBoundedCount, kUint32)
        .symmetric = false;
    add_scalar<Plain<std::uint32_t>, Or>(kAgreed, kUint32);
    Kernel& first_max =
        add_scalar<Record<std::uint32_t, std::uint32_t, 8>, MergeFirstMax>(kFirstMax, kUint32);
    first_max.symmetric = first_max.commutative = false;
  }

  const Kernel*& at(Operator op, Element element) {
    return found_[static_cast<int>(op)][static_cast<int>(element)];
  }

 private:
  static constexpr std::size_t kOperators = std::size(kOperatorNames);
  static constexpr std::size_t kElements = static_cast<std::size_t>(kComplex128) + 1;

  Kernel& put(Operator op, Element element, std::size_t width, decltype(Kernel::fold) fold) {
    Kernel& kernel = kernels_[static_cast<int>(op)][static_cast<int>(element)];
    kernel = {.op = op, .element = element, .width = width, .fold = fold};
    at(op, element) = &kernel;
    return kernel;
  }

  // Adds a kernel that is vectorised for the best instruction set.
  template <class Format, class Op, bool kAverage = false>
  Kernel& add(Operator op, Element element) {
    return put(op, element, sizeof(typename Format::Stored),
               IsaVariants<&Loops<Format, Op, kAverage>::fold>::best());
  }

  // Adds a kernel for the baseline instruction set only. This suits operators that spend their time
  // in libm or in branches, and so gain nothing from wider vectors.
  template <class Format, class Op>
  Kernel& add_scalar(Operator op, Element element) {
    return put(op, element, sizeof(typename Format::Stored), &Loops<Format, Op, false>::fold);
  }

  void add_bool() {
    for (Operator op : {kSum, kMax, kOr}) add<Plain<std::uint8_t>, Or>(op, kBool);
    for (Operator op : {kProd, kMin, kAnd}) add<Plain<std::uint8_t>, And>(op, kBool);
    add<Plain<std::uint8_t>, Xor>(kXor, kBool);
  }

  template <class Signed>
  void add_integers(Element with_sign, Element without) {
    using Bits = Plain<std::make_unsigned_t<Signed>>;
    for (Element element : {with_sign, without}) {
      add<Bits, Sum>(kSum, element);
      add<Bits, Prod>(kProd, element);
      add<Plain<std::uint8_t>, And>(kAnd, element);
      add<Plain<std::uint8_t>, Or>(kOr, element);
      add<Plain<std::uint8_t>, Xor>(kXor, element);
    }
    add<Plain<Signed>, Extreme<true>>(kMax, with_sign);
    add<Plain<Signed>, Extreme<false>>(kMin, with_sign);
    add<Bits, Extreme<true>>(kMax, without);
    add<Bits, Extreme<false>>(kMin, without);
  }

  // Fills in the kernel's `partial`, `widen` and `finish`.
  template <class Format, bool kAverage>
  static void add_partial_form(Kernel& kernel, const Kernel* partial) {
    using Conversions = Loops<Format, Sum, kAverage>;
    kernel.partial = partial;
    kernel.finish = IsaVariants<&Conversions::finish>::best();
    if (partial->element != kernel.element) kernel.widen = IsaVariants<&Conversions::widen>::best();
  }

  template <class Format>
  void add_floats(Element element, Element wide) {
    add<Format, Extreme<true>>(kMax, element);
    add<Format, Extreme<false>>(kMin, element);
    for (Kernel* kernel : {&add<Format, Sum>(kSum, element), &add<Format, Prod>(kProd, element),
                           &add_scalar<Format, LogAddExp>(kLogAddExp, element)}) {
      if (element != wide) add_partial_form<Format, false>(*kernel, at(kernel->op, wide));
    }
    add_partial_form<Format, true>(add<Format, Sum, true>(kMean, element), at(kSum, wide));
  }

  template <class T>
  void add_complex(Element element, Element real) {
    using Format = Plain<Complex<T>>;
    for (Operator op : {kSum, kMean}) at(op, element) = at(op, real);
    add<Format, Prod>(kProd, element);
    // The complex maximum and minimum are not symmetric, because the first operand with a NaN wins.
    add<Format, Extreme<true>>(kMax, element).symmetric = false;
    add<Format, Extreme<false>>(kMin, element).symmetric = false;
    add_scalar<Format, LogAddExp>(kLogAddExp, element).symmetric = false;
  }

  // Adds the merges of statistics for element type T. `Double` is T in double precision.
  template <class T, class Double>
  void add_summaries(Element element) {
    add_scalar<Record<T, Double, 3>, MergeLogSums>(kLogSum, element).symmetric = false;
    add_scalar<Record<T, Double, 2>, MergeScaledSums>(kScaledSum, element).symmetric = false;
    add_scalar<MomentsRecord<T, Double>, MergeMoments>(kMoments, element).symmetric = false;
  }

  Kernel kernels_[kOperators][kElements];
  const Kernel* found_[kOperators][kElements] = {};
};

}  // namespace

const Kernel* find_kernel(Operator op, Element element) {
  static Table table;
  if (static_cast<std::size_t>(op) >= std::size(kOperatorNames)) return nullptr;
  return table.at(op, element);
}

std::string_view instruction_set() { return platform::name_of(platform::best_isa()); }

}  // namespace mpijax
