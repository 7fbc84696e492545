// The collectives that the solvers in this folder use, on arrays in host memory.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "base/collective.h"
#include "blas/matrix.h"
#include "reduce/kernel.h"

namespace mpijax::linalg {

using blas::Matrix;
using blas::Real;
using blas::View;

// The ranks of one call. Every method is collective, and takes contiguous arrays.
struct Ranks {
  int rank, size;
  const Call* call;
  std::function<void(const Collective&)> run;

  // Replaces the matrix by its sum over the ranks, with the same bits on all ranks.
  template <class T>
  void sum(const View<T>& x) const {
    in_place(Kind::kAllreduce, x.data, x.size(), 0, find_kernel(Operator::kSum, element_of<T>()));
  }

  // Like `sum`, but the result is unspecified on all ranks except `root`.
  template <class T>
  void sum_on(int root, const View<T>& x) const {
    in_place(Kind::kReduce, x.data, x.size(), root, find_kernel(Operator::kSum, element_of<T>()));
  }

  template <class T>
  void broadcast(int root, const View<T>& x) const {
    in_place(Kind::kBcast, x.data, x.size(), root, nullptr);
  }

  // Replaces each value by its maximum over the ranks.
  void maximise(std::span<std::int64_t> values) const {
    const Kernel* const kernel = find_kernel(Operator::kMax, Element::kInt64);
    in_place(Kind::kAllreduce, values.data(), values.size(), 0, kernel);
  }

  bool all(bool condition) const {
    std::int64_t is_false = !condition;
    maximise({&is_false, 1});
    return !is_false;
  }

  // Returns the sum of `count` over the ranks below each rank, and then the total.
  std::vector<std::size_t> offsets(std::size_t count) const {
    std::vector<std::int64_t> counts(size);
    counts[rank] = count;
    maximise(counts);
    std::vector<std::size_t> result{0};
    for (const std::int64_t each : counts) result.push_back(result.back() + each);
    return result;
  }

  // Sends the same number of columns of `in` to each rank. The columns from rank r become the
  // columns of `out` from `offsets[r]` on.
  template <class T>
  void alltoall(const View<T>& in, const View<T>& out, std::span<const std::size_t> offsets) const {
    std::vector<Rows> sent, received;
    const std::size_t own = in.columns / size;
    std::size_t longest = 0;
    for (int peer = 0; peer < size; ++peer) {
      sent.push_back({peer * own, own});
      received.push_back({offsets[peer], offsets[peer + 1] - offsets[peer]});
      longest = std::max(longest, received.back().count);
    }
    const Leaf leaf{bytes_of(in.data), bytes_of(out.data), in.rows * sizeof(T)};
    run({.kind = Kind::kAlltoall,
         .call = call,
         .leaves = {&leaf, 1},
         .in_rows = in.columns,
         .out_rows = out.columns,
         .sent = sent,
         .received = received,
         .longest = longest,
         .ragged = true});
  }

 private:
  // A complex sum is the sum of the real and the imaginary parts.
  template <class T>
  static Element element_of() {
    return std::is_same_v<Real<T>, float> ? Element::kFloat32 : Element::kFloat64;
  }

  static std::byte* bytes_of(void* data) { return static_cast<std::byte*>(data); }

  template <class T>
  void in_place(Kind kind, T* data, std::size_t count, int root, const Kernel* kernel) const {
    const Leaf leaf{bytes_of(data), bytes_of(data), count * sizeof(T), kernel};
    run({.kind = kind, .call = call, .leaves = {&leaf, 1}, .root = root});
  }
};

}  // namespace mpijax::linalg
