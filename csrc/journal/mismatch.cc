// Formats the table of calls in a mismatch error.
#include "journal/mismatch.h"

#include <algorithm>
#include <cstring>
#include <iomanip>
#include <vector>

#include "base/error.h"
#include "journal/names.h"

namespace mpijax {
namespace {

// One row of the table: a call, and all ranks that made that call.
struct DistinctCall {
  std::string_view site, what;
  std::vector<int> ranks;
};

// Shortens the text of a call to its beginning and the part around `difference`, the first position
// at which the ranks' texts differ. The text for a large pytree would otherwise hide the
// difference.
std::string excerpt(std::string_view what, std::size_t difference) {
  constexpr std::size_t kContext = 80;
  std::string shown(what.substr(0, difference + 2 * kContext));
  if (shown.size() < what.size()) shown += "...";
  if (difference > 2 * kContext) shown.replace(kContext / 2, difference - kContext, " ... ");
  return shown;
}

}  // namespace

void write_call_description(const Call& call, std::span<std::byte> description) {
  const std::string line_and_call =
      text(call.site, '\n', call.what).substr(0, description.size() - 1);
  std::memcpy(description.data(), line_and_call.c_str(), line_and_call.size() + 1);
}

void throw_mismatch(std::span<const std::byte* const> descriptions, std::span<const int> ranks) {
  std::vector<DistinctCall> calls;
  for (std::size_t i = 0; i < descriptions.size(); ++i) {
    const std::string_view line_and_call(reinterpret_cast<const char*>(descriptions[i]));
    const std::size_t newline = line_and_call.find('\n');
    const DistinctCall own{line_and_call.substr(0, newline), line_and_call.substr(newline + 1), {}};
    auto entry = std::find_if(calls.begin(), calls.end(), [&](const DistinctCall& p) {
      return p.what == own.what && p.site == own.site;
    });
    if (entry == calls.end()) entry = calls.insert(entry, own);
    entry->ranks.push_back(ranks[i]);
  }

  std::size_t difference = kCallDescriptionBytes, column = 0;
  for (const DistinctCall& entry : calls) {
    const auto ends = std::ranges::mismatch(entry.what, calls[0].what);
    if (entry.what != calls[0].what) {
      difference = std::min<std::size_t>(difference, ends.in1 - entry.what.begin());
    }
    column = std::max(column, name_ranks(entry.ranks).size());
  }
  // The signatures can differ although the texts are equal, because a signature also covers the
  // earlier shifts, exchanges and non-blocking collectives.
  const bool look_alike = difference == kCallDescriptionBytes;
  if (look_alike) difference = 0;

  std::ostringstream table;
  for (const DistinctCall& entry : calls) {
    table << "\n  " << std::left << std::setw(static_cast<int>(column + 2))
          << name_ranks(entry.ranks) + ":" << excerpt(entry.what, difference) << "  at "
          << entry.site;
  }
  throw Error(
      "mismatch: the ranks made different calls.", table.str(),
      "\nAll ranks must make, and differentiate, the same collective calls in the same order",
      settings.strict ? ", and with MPIJAX_STRICT=1 from the same lines." : ".",
      look_alike ? " These calls look alike, so the ranks may have differed in an earlier shift, "
                   "exchange or iallreduce."
                 : "");
}

}  // namespace mpijax
