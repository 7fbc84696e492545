// Describes memory to MPI, including memory that is scattered or too large for an int count.
#pragma once

#include <span>

#include "base/buffer.h"
#include "mpi/api.h"

namespace mpijax::mpi {

// Any number of spans, of any size, as the (buffer, count, datatype) arguments of an MPI call. A
// Message owns the datatype that it creates, but not the memory of the spans.
class Message {
 public:
  explicit Message(std::span<const Span> spans);
  // Describes `span` with `base` as the buffer argument. The datatype holds the offset of the span.
  Message(const std::byte* base, Span span);
  Message(const Message&) = delete;
  ~Message();

  std::byte* data = nullptr;
  int count = 0;
  Handle type = constants.byte;
  std::size_t bytes = 0;

 private:
  // Creates a datatype that covers the spans, with offsets relative to `data`.
  void describe(std::span<const Span> spans);
};

}  // namespace mpijax::mpi
