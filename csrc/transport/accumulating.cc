#include <algorithm>

#include "base/buffer.h"
#include "transport/transports.h"

namespace mpijax {
namespace {

bool in_parts(const Leaf& leaf) { return leaf.kernel && leaf.kernel->partial; }

class Accumulating : public Wrapper {
 public:
  Accumulating(TransportPtr inner, int size) : Wrapper(std::move(inner)), size_(size) {}

  void run(const Collective& c) override {
    if (std::none_of(c.leaves.begin(), c.leaves.end(), in_parts)) return inner_->run(c);

    std::vector<Leaf> partials(c.leaves.begin(), c.leaves.end());
    std::vector<Buffer> buffers;
    for (Leaf& leaf : partials) {
      if (!in_parts(leaf)) continue;
      const Kernel& kernel = *leaf.kernel;
      leaf.kernel = kernel.partial;
      if (!kernel.widen) continue;
      const std::size_t count = leaf.row_bytes / kernel.width;
      leaf.row_bytes = count * kernel.partial->width;
      std::byte* const wide = buffers.emplace_back(allocate(c.in_rows * leaf.row_bytes)).get();
      kernel.widen(wide, leaf.in, c.in_rows * count);
      leaf.in = wide;
      leaf.out = in_place(c.kind) ? wide : buffers.emplace_back(allocate(leaf.row_bytes)).get();
    }
    inner_->run(c.with(partials));
    for (std::size_t i = 0; i < partials.size(); ++i) {
      const Leaf& leaf = c.leaves[i];
      if (!in_parts(leaf)) continue;
      leaf.kernel->finish(leaf.out, partials[i].out, size_, leaf.row_bytes / leaf.kernel->width);
    }
  }

 private:
  int size_;
};

}  // namespace

TransportPtr accumulating(TransportPtr inner, int size) {
  return std::make_unique<Accumulating>(std::move(inner), size);
}

}  // namespace mpijax
