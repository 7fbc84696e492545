// The decoded form of one XLA custom call. mpijax/_primitive/lowering.py writes what Frame reads.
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

// A view of an operand or a result. Its rows are the slices along the first axis.
struct Array {
  explicit Array(ffi::AnyBuffer buffer)
      : data(static_cast<std::byte*>(buffer.untyped_data())),
        bytes(buffer.size_bytes()),
        buffer(buffer) {}

  Element element() const;
  std::size_t rows() const;
  std::size_t row_bytes() const;
  // Returns the size that the array would have without its first axis of length zero.
  std::size_t bytes_without_empty_axis() const;
  Span span() const { return {data, bytes}; }

  std::byte* data;
  std::size_t bytes;
  ffi::AnyBuffer buffer;
};

// Throws unless `condition` holds. Python never lowers a call that fails such a check, but a
// handler validates every size before it touches memory.
inline void require(bool condition, const char* expectation) {
  if (!condition) throw RecoverableError("malformed custom call: expected ", expectation);
}

// A Frame gives a handler the operands, results and options of one custom call, with its
// communicator and device.
//
// XLA owns all the buffers, which are valid only during the call. They may be on a GPU, so a
// handler must access them through `device` or the methods below. The last operand and the last
// result are the token that orders the calls.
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

  // The handler fills this in for the log and the profile.
  mutable Usage usage;

  // These counts exclude the token.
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

  // Options have the names that the operation's Options class in mpijax/_ops gives them. Python
  // omits options that are zero, false or empty, so a missing option reads as T{}.
  bool has_options() const { return options_.size() != 0; }
  template <class T = std::int64_t>
  T option(std::string_view name) const {
    for (auto entry = options_.begin(); entry != options_.end(); ++entry) {
      if (*entry != name) continue;
      const auto value = options_.get<T>(name);
      require(value.has_value(), "an option of a different type");
      return *value;
    }
    return T{};
  }

  // Returns the kernel that reduces operand `i`, whose rows have `row_bytes` bytes.
  const Kernel* kernel(std::size_t i, const Array& array, std::size_t row_bytes) const;

  // Runs a collective whose leaves are on `device`, and records its usage.
  void run(Collective collective) const;
  // Copy from an operand to host memory, and from host memory to a result. On a GPU, both wait for
  // the stream.
  void fetch(void* host, const void* operand, std::size_t bytes) const;
  void store(void* result, const void* host, std::size_t bytes) const;
  void zero(Span result) const { device.zero(result.data, result.bytes); }

  // Replaces each value, in host memory, by its maximum over the ranks. This call is collective.
  void maximise(std::span<std::int64_t> values) const;

  // Read and write operands and results of type int32 or int64.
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
