// Builds the datatype of a Message. A single span whose size fits in an int needs no derived
// datatype.
#include "mpi/message.h"

#include <algorithm>
#include <vector>

#include "base/settings.h"

namespace mpijax::mpi {

Message::Message(std::span<const Span> spans) {
  for (const Span& span : spans) {
    if (bytes == 0) data = span.data;
    bytes += span.bytes;
  }
  if (spans.size() == 1 && bytes <= settings.count_limit) {
    count = static_cast<int>(bytes);
  } else {
    describe(spans);
  }
}

Message::Message(const std::byte* base, Span span)
    : data(const_cast<std::byte*>(base)), bytes(span.bytes) {
  describe({&span, 1});
}

void Message::describe(std::span<const Span> spans) {
  if (bytes == 0) return;
  std::vector<int> lengths;
  std::vector<std::ptrdiff_t> offsets;
  for (const Span& span : spans) {
    for (std::size_t done = 0; done < span.bytes; done += settings.count_limit) {
      lengths.push_back(static_cast<int>(std::min(settings.count_limit, span.bytes - done)));
      offsets.push_back(reinterpret_cast<std::intptr_t>(span.data + done) -
                        reinterpret_cast<std::intptr_t>(data));
    }
  }
  Type_create_hindexed(static_cast<int>(lengths.size()), lengths.data(), offsets.data(),
                       constants.byte, &type);
  Type_commit(&type);
  count = 1;
}

Message::~Message() {
  if (type != constants.byte) Type_free.unchecked(&type);
}

}  // namespace mpijax::mpi
