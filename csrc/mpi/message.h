#pragma once

#include <span>

#include "base/buffer.h"
#include "mpi/api.h"

namespace mpijax::mpi {

// Any number of spans, of any size, as the (buffer, int count, datatype) that MPI asks for.
class Message {
 public:
  explicit Message(std::span<const Span> spans);
  // Describes `span` by its distance from `base`.
  Message(const std::byte* base, Span span);
  Message(const Message&) = delete;
  ~Message();

  std::byte* data = nullptr;
  int count = 0;
  Handle type = constants.byte;
  std::size_t bytes = 0;

 private:
  void describe(std::span<const Span> spans);
};

}  // namespace mpijax::mpi
