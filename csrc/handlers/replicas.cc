// The handler that checks whether arrays are bitwise identical on all ranks, by comparing hashes.
#include <algorithm>
#include <map>
#include <sstream>

#include "handlers/operations.h"

namespace mpijax::operations {
namespace {

constexpr std::size_t kMaxGroupsListed = 4;

std::int64_t hash_of(const Frame& frame, const Array& array) {
  Buffer copy;
  if (frame.device.is_gpu())
    frame.fetch((copy = allocate(array.bytes)).get(), array.data, array.bytes);
  const auto* const bytes = reinterpret_cast<const char*>(copy ? copy.get() : array.data);
  return static_cast<std::int64_t>(std::hash<std::string_view>{}({bytes, array.bytes}));
}

// Groups the ranks by their hash, and returns a description such as "one value on ranks 0, 2,
// another on rank 1". This call is collective.
std::string describe_groups(const Frame& frame, std::int64_t own_hash) {
  std::vector<std::int64_t> hashes(frame.comm.group.size, INT64_MIN);
  hashes[frame.comm.group.rank] = own_hash;
  frame.maximise(hashes);
  std::map<std::int64_t, std::vector<int>> by_hash;
  for (const int rank : frame.comm.group.ranks()) by_hash[hashes[rank]].push_back(rank);
  std::vector<std::vector<int>> groups;
  for (auto& [hash, ranks] : by_hash) groups.push_back(std::move(ranks));
  std::ranges::sort(groups);

  std::string words = text("one value on ", name_ranks(groups[0]));
  for (std::size_t i = 1; i < std::min(groups.size(), kMaxGroupsListed); ++i)
    words += text(", another on ", name_ranks(groups[i]));
  return words + (groups.size() > kMaxGroupsListed ? text(", ", groups.size(), " in all") : "");
}

// Returns the line with the given zero-based number.
std::string line_of(std::string_view lines, std::size_t number) {
  std::istringstream stream{std::string(lines)};
  std::string line;
  for (std::size_t i = 0; i <= number; ++i) std::getline(stream, line);
  return line;
}

}  // namespace

// One maximum over each hash and its complement yields the largest and the smallest hash, which are
// equal if the leaf is replicated. The option "names" has one line for each leaf.
void assert_replicated(const Frame& frame) {
  std::vector<std::int64_t> own, extremes;
  for (std::size_t i = 0; i < frame.num_args(); ++i) {
    own.push_back(hash_of(frame, frame.arg(i)));
    extremes.insert(extremes.end(), {own[i], ~own[i]});
    frame.usage.bytes += 2 * sizeof own[i];
  }
  frame.maximise(extremes);
  std::vector<std::size_t> differing;
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (extremes[2 * i] != ~extremes[2 * i + 1]) differing.push_back(i);
  }
  if (differing.empty()) return;
  const std::string others =
      differing.size() > 1 ? text(" In all, ", differing.size(), " leaves differ.") : "";
  throw RecoverableError(
      line_of(frame.option<std::string_view>("names"), differing[0]), " is not replicated: it has ",
      describe_groups(frame, own[differing[0]]), ".", others,
      " Start from one rank's value with mpijax.bcast, and update it with mpijax.grad "
      "rather than jax.grad.");
}

}  // namespace mpijax::operations
