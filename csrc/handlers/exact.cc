// The handler that computes the correctly rounded sum of all ranks' rows. Each rank adds its rows
// into integer accumulators (see reduce/exact.h), and the ranks allreduce the accumulators.
#include "reduce/exact.h"

#include <algorithm>
#include <cfenv>
#include <utility>

#include "handlers/operations.h"

namespace mpijax::operations {
namespace {

// One allreduce carries at most this many columns, which bounds the memory.
constexpr std::size_t kMaxBatchColumns = 4096;
// Rows are added in blocks of this size, so that a block stays in the cache for all its columns.
constexpr std::size_t kRowsInCache = 8192;

// Selects the default floating-point mode for a scope, because XLA's threads flush subnormals to
// zero.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_;
};

// One operand and its result, as columns to be summed. Arrays on a GPU are copied through host
// memory.
class Columns {
 public:
  Columns(const Frame& frame, std::size_t i) : in_(frame.arg(i)), out_(frame.result(i)) {
    require(in_.element() == out_.element() && out_.bytes == in_.row_bytes() &&
                (are_floats() || in_.rows() == 1),
            "floats or one row, and a row for their sums");
    if (!frame.device.is_gpu()) return;
    frame.fetch((in_copy_ = allocate(in_.bytes)).get(), in_.data, in_.bytes);
    in_.data = in_copy_.get();
    out_copy_ = allocate(out_.bytes);
  }

  std::size_t size() const { return out_.buffer.element_count(); }
  bool are_floats() const {
    return in_.element() == Element::kFloat32 || in_.element() == Element::kFloat64;
  }

  // Returns a leaf for an ordinary allreduce. This is for integers, whose rows this rank has
  // already summed.
  Leaf as_plain_sum() const {
    const Kernel* const kernel = find_kernel(Operator::kSum, in_.element());
    require(kernel, "a dtype that can be summed");
    return {in_.data, results(), out_.bytes, kernel};
  }

  // Adds all rows of column `first + i` to `sums[i * step]`, for each i that `sums` covers.
  void add(std::size_t first, std::span<ExactSum> sums, std::size_t step) const {
    const std::size_t rows = in_.rows(), block = size() == 1 ? rows : kRowsInCache;
    typed(in_.data, [&](const auto* values) {
      for (std::size_t row = 0; row < rows; row += block) {
        for (std::size_t i = 0; i * step < sums.size(); ++i)
          sums[i * step].add(values + row * size() + first + i, std::min(block, rows - row),
                             size());
      }
    });
  }

  // Writes the rounded sum to a column of the result, divided by `divisor` if given.
  void set(std::size_t column, const ExactSum& sum, const ExactSum* divisor = nullptr) {
    typed(results(), [&]<class T>(T* row) {
      row[column] = static_cast<T>(sum.rounded<T>() / (divisor ? divisor->rounded<double>() : 1));
    });
  }

  // Copies the result to the GPU, if it belongs there.
  void deliver(const Frame& frame) const {
    if (out_copy_) frame.store(out_.data, out_copy_.get(), out_.bytes);
  }

 private:
  std::byte* results() const { return out_copy_ ? out_copy_.get() : out_.data; }

  // Calls `visit` with `data` as a pointer to float or double.
  template <class Visit>
  void typed(std::byte* data, Visit visit) const {
    in_.element() == Element::kFloat32 ? visit(reinterpret_cast<float*>(data))
                                       : visit(reinterpret_cast<double*>(data));
  }

  Array in_, out_;
  Buffer in_copy_, out_copy_;
};

}  // namespace

// With the option "averages", the operands come in pairs, and the sums of the first operand are
// divided by the sums of the second.
void exact_sum(const Frame& frame) {
  const std::size_t step = frame.option("averages") ? 2 : 1;
  std::vector<Columns> arrays;
  for (std::size_t i = 0; i < frame.num_results(); ++i) arrays.emplace_back(frame, i);
  require(arrays.size() % step == 0, "a divisor for each operand");

  // The result column that a sum in the current batch belongs to.
  struct Place {
    Columns* array;
    std::size_t column;
  };
  std::vector<Place> places;
  std::vector<ExactSum> sums;
  const DefaultFloatMode mode;
  std::vector<Leaf> leaves;
  // Allreduces the current batch, writes its results, and starts an empty batch.
  const auto merge = [&] {
    auto* const bytes = reinterpret_cast<std::byte*>(sums.data());
    leaves.push_back({bytes, bytes, sums.size() * sizeof(ExactSum),
                      find_kernel(Operator::kSum, Element::kInt64)});
    frame.comm.run({.kind = Kind::kAllreduce, .call = &frame.call, .leaves = leaves});
    for (const Leaf& leaf : std::exchange(leaves, {})) frame.usage.bytes += leaf.row_bytes;
    for (std::size_t i = 0; i < places.size(); ++i) {
      const auto [array, column] = places[i];
      const ExactSum* const divisor = step == 2 ? &sums[2 * i + 1] : nullptr;
      array[0].set(column, sums[i * step], divisor);
      if (divisor) array[1].set(column, *divisor);
    }
    places.clear();
    sums.clear();
  };
  for (std::size_t i = 0; i < arrays.size(); i += step) {
    if (step == 1 && !arrays[i].are_floats()) {
      leaves.push_back(arrays[i].as_plain_sum());
      continue;
    }
    const std::size_t columns = arrays[i].size();
    const Columns& last = arrays[i + step - 1];
    require(arrays[i].are_floats() && last.are_floats() && columns == last.size(),
            "floats, and a divisor for each sum");
    for (std::size_t first = 0; first < columns;) {
      if (places.size() == kMaxBatchColumns) merge();
      const std::size_t count = std::min(columns - first, kMaxBatchColumns - places.size());
      sums.resize(sums.size() + count * step);
      for (std::size_t j = 0; j < step; ++j)
        arrays[i + j].add(first, std::span(sums).last(count * step - j), step);
      for (const std::size_t end = first + count; first < end; ++first)
        places.push_back({&arrays[i], first});
    }
  }
  merge();
  for (const Columns& array : arrays) array.deliver(frame);
}

}  // namespace mpijax::operations
