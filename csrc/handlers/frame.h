// One custom call, decoded. mpijax/_primitive/lowering.py writes what this reads.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/buffer.h"
#include "base/error.h"
#include "runtime/run_call.h"
#include "xla/ffi/api/ffi.h"

namespace mpijax {

namespace ffi = xla::ffi;
using Integers = ffi::Span<const std::int64_t>;

struct Array {
  explicit Array(ffi::AnyBuffer buffer)
      : data(static_cast<std::byte*>(buffer.untyped_data())),
        bytes(buffer.size_bytes()),
        buffer(buffer) {}

  Element element() const;
  std::size_t rows() const;
  std::size_t row_bytes() const;
  std::size_t bytes_without_empty_axis() const;  // the first one, if it has several
  Span span() const { return {data, bytes}; }

  std::byte* data;
  std::size_t bytes;
  ffi::AnyBuffer buffer;
};

// Python never lowers a call that fails this, but a handler trusts no size.
inline void require(bool condition, const char* expectation) {
  if (!condition) throw RecoverableError("malformed custom call: expected ", expectation);
}

class Frame {
 public:
  Frame(Communicator& comm, const Device& device, Call call, ffi::RemainingArgs args,
        ffi::RemainingRets results, ffi::Dictionary options,
        std::span<const std::int64_t> operators)
      : comm(comm),
        device(device),
        call(call),
        args_(args),
        results_(results),
        options_(options),
        operators_(operators) {
    require(args.size() > 0 && results.size() > 0, "a token");
  }

  Communicator& comm;
  const Device& device;
  const Call call;

  mutable Usage usage;

  // The token comes last, and is not counted.
  std::size_t num_args() const { return args_.size() - 1; }
  std::size_t num_results() const { return results_.size() - 1; }

  Array arg(std::size_t i) const {
    require(i < num_args(), "more operands");
    return Array(args_.get<ffi::AnyBuffer>(i).value());
  }
  Array result(std::size_t i) const {
    require(i < num_results(), "more results");
    return Array(*results_.get<ffi::AnyBuffer>(i).value());
  }

  // The call's options, by the names that its family in mpijax/_ops gives them. Python leaves out
  // those that are zero, false or empty.
  bool has_options() const { return options_.size() != 0; }
  template <class T = std::int64_t>
  T option(std::string_view name) const {
    for (auto entry = options_.begin(); entry != options_.end(); ++entry) {
      if (*entry != name) continue;
      const auto value = options_.get<T>(name);
      require(value.has_value(), "another type of option");
      return *value;
    }
    return T{};
  }

  // The kernel that reduces operand `i`, whose rows have `row_bytes`.
  const Kernel* kernel(std::size_t i, const Array& array, std::size_t row_bytes) const;

  // These reach the memory of operands and results.
  void run(Collective collective) const;
  void fetch(void* host, const void* operand, std::size_t bytes) const;
  void store(void* result, const void* host, std::size_t bytes) const;
  void zero(Span result) const { device.zero(result.data, result.bytes); }

  // Collective. Replaces each of the handler's own values by its maximum over the ranks.
  void maximise(std::span<std::int64_t> values) const;

  std::int64_t integer(const Array& operand) const;
  std::vector<std::int64_t> integers(const Array& operand) const;
  void set_integers(const Array& result, std::span<const std::int64_t> values) const;

 private:
  ffi::RemainingArgs args_;
  ffi::RemainingRets results_;
  ffi::Dictionary options_;
  std::span<const std::int64_t> operators_;
};

}  // namespace mpijax
