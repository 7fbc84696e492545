#include <algorithm>

#include "base/buffer.h"
#include "transport/transports.h"

namespace mpijax {
namespace {

// Above this size, copying a block twice costs more than a message of its own.
constexpr std::size_t kSmallBlock = 32 << 10;

class Packed : public Wrapper {
 public:
  using Wrapper::Wrapper;

  void run(const Collective& c) override {
    if (c.leaves.size() < 2) return inner_->run(c);
    std::vector<Leaf> large;
    std::vector<std::vector<Leaf>> by_kernel;
    for (const Leaf& leaf : c.leaves) {
      if (c.longest * leaf.row_bytes > kSmallBlock) {
        large.push_back(leaf);
        continue;
      }
      auto group = std::find_if(by_kernel.begin(), by_kernel.end(),
                                [&](const auto& g) { return g[0].kernel == leaf.kernel; });
      if (group == by_kernel.end()) group = by_kernel.emplace(group);
      group->push_back(leaf);
    }
    for (const auto& group : by_kernel) run_joined(c.with(group));
    if (!large.empty()) inner_->run(c.with(large));
  }

 private:
  // Row i of the joined leaf is row i of every leaf, end to end.
  void run_joined(const Collective& c) {
    const std::size_t row_bytes = c.row_bytes();
    const std::size_t in_bytes = c.in_rows * row_bytes;
    const std::size_t out_start = in_place(c.kind) ? 0 : round_up(in_bytes + 1, 64);
    scratch_.resize(std::max(scratch_.size(), out_start + c.out_rows * row_bytes));
    const Leaf joined{scratch_.data(), scratch_.data() + out_start, row_bytes, c.leaves[0].kernel};

    std::byte* at = scratch_.data();
    for (std::size_t row = 0; row < c.in_rows; ++row) {
      for (const Leaf& leaf : c.leaves) {
        copy_bytes(at, leaf.in + row * leaf.row_bytes, leaf.row_bytes);
        at += leaf.row_bytes;
      }
    }
    inner_->run(c.with({&joined, 1}));
    at = joined.out;
    for (std::size_t row = 0; row < c.out_rows; ++row) {
      for (const Leaf& leaf : c.leaves) {
        copy_bytes(leaf.out + row * leaf.row_bytes, at, leaf.row_bytes);
        at += leaf.row_bytes;
      }
    }
  }

  std::vector<std::byte> scratch_;
};

}  // namespace

TransportPtr packed(TransportPtr inner) { return std::make_unique<Packed>(std::move(inner)); }

}  // namespace mpijax
