// Sorts, searches and scans the rows of local arrays on the CPU. A row is the last axis.
//
// These handlers have no token and no communicator, so their names lack the prefix "mpijax_" of the
// calls that communicate. mpijax/_ops/sorting.py says why the handlers exist.
#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "handlers/frame.h"
#include "handlers/targets.h"

namespace mpijax {
namespace {

using Output = ffi::Result<ffi::AnyBuffer>;

template <class T>
std::span<T> row_of(const ffi::AnyBuffer& array, std::size_t row) {
  const std::size_t length = array.dimensions().back();
  return {static_cast<T*>(array.untyped_data()) + row * length, length};
}

// Calls `function` with a value of the type, out of two, that has the size of the array's elements.
template <class Narrow = std::uint32_t, class Wide = std::uint64_t, class Function>
void with_type_of(const ffi::AnyBuffer& array, Function function) {
  const std::size_t size = ffi::ByteWidth(array.element_type());
  require(size == sizeof(Narrow) || size == sizeof(Wide), "elements of 32 or 64 bits");
  size == sizeof(Narrow) ? function(Narrow{}) : function(Wide{});
}

// Calls `function` with the index of each row of the result, and turns exceptions into errors.
template <class Function>
ffi::Error for_each_row(const ffi::AnyBuffer& result, Function function) {
  try {
    require(result.dimensions().size() > 0, "rows");
    const std::size_t length = result.dimensions().back();
    for (std::size_t row = 0; row * length < result.element_count(); ++row) function(row);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(text("mpijax: ", error.what()));
  }
}

ffi::Error sort_rows(ffi::AnyBuffer keys, Output sorted) {
  return for_each_row(*sorted, [&](std::size_t row) {
    with_type_of(keys, [&]<class Key>(Key) {
      const auto out = row_of<Key>(*sorted, row);
      std::ranges::copy(row_of<Key>(keys, row), out.begin());
      std::sort(out.begin(), out.end());
    });
  });
}

ffi::Error sort_rows_with_order(ffi::AnyBuffer keys, Output sorted, Output order) {
  return for_each_row(*sorted, [&](std::size_t row) {
    std::vector<std::pair<std::uint64_t, std::uint64_t>> pairs(keys.dimensions().back());
    with_type_of(keys, [&]<class Key>(Key) {
      const auto in = row_of<Key>(keys, row), out = row_of<Key>(*sorted, row);
      for (std::size_t i = 0; i < in.size(); ++i) pairs[i] = {in[i], i};
      std::sort(pairs.begin(), pairs.end(), [](auto a, auto b) { return a.first < b.first; });
      for (std::size_t i = 0; i < in.size(); ++i) out[i] = pairs[i].first;
    });
    with_type_of(*order, [&]<class Index>(Index) {
      const auto out = row_of<Index>(*order, row);
      for (std::size_t i = 0; i < out.size(); ++i) out[i] = pairs[i].second;
    });
  });
}

ffi::Error search_rows(ffi::AnyBuffer sorted, ffi::AnyBuffer keys, Output places) {
  return for_each_row(*places, [&](std::size_t row) {
    with_type_of(keys, [&]<class Key>(Key) {
      with_type_of(*places, [&]<class Index>(Index) {
        const auto table = row_of<Key>(sorted, row);
        std::ranges::transform(
            row_of<Key>(keys, row), row_of<Index>(*places, row).begin(),
            [&](Key key) { return std::ranges::lower_bound(table, key) - table.begin(); });
      });
    });
  });
}

ffi::Error cumulative_sums(ffi::AnyBuffer counts, Output sums) {
  return for_each_row(*sums, [&](std::size_t row) {
    with_type_of(counts, [&]<class T>(T) {
      const auto in = row_of<T>(counts, row);
      std::partial_sum(in.begin(), in.end(), row_of<T>(*sums, row).begin());
    });
  });
}

ffi::Error cumulative_minima(ffi::AnyBuffer values, Output minima) {
  return for_each_row(*minima, [&](std::size_t row) {
    with_type_of<float, double>(values, [&]<class T>(T) {
      const auto in = row_of<T>(values, row);
      std::partial_sum(in.begin(), in.end(), row_of<T>(*minima, row).begin(),
                       [](T least, T next) { return next < least || next != next ? next : least; });
    });
  });
}

auto one_to_one() { return ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>(); }

XLA_FFI_DEFINE_HANDLER(sort_handler, sort_rows, one_to_one());
XLA_FFI_DEFINE_HANDLER(order_handler, sort_rows_with_order, one_to_one().Ret<ffi::AnyBuffer>());
XLA_FFI_DEFINE_HANDLER(
    search_handler, search_rows,
    ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());
XLA_FFI_DEFINE_HANDLER(sums_handler, cumulative_sums, one_to_one());
XLA_FFI_DEFINE_HANDLER(minima_handler, cumulative_minima, one_to_one());

}  // namespace

std::map<std::string, void*> sorting_targets() {
  return {{"local_sort_of_mpijax", reinterpret_cast<void*>(sort_handler)},
          {"local_sort_with_order_of_mpijax", reinterpret_cast<void*>(order_handler)},
          {"local_searchsorted_of_mpijax", reinterpret_cast<void*>(search_handler)},
          {"local_cumsum_of_mpijax", reinterpret_cast<void*>(sums_handler)},
          {"local_cummin_of_mpijax", reinterpret_cast<void*>(minima_handler)}};
}

}  // namespace mpijax
