#include "journal/mismatch.h"

#include <algorithm>
#include <cstring>
#include <iomanip>
#include <vector>

#include "base/error.h"
#include "journal/names.h"

namespace mpijax {
namespace {

struct Party {
  std::string_view site, what;
  std::vector<int> ranks;
};

// A large pytree is shown around the first place where the ranks differ.
std::string excerpt(std::string_view what, std::size_t difference) {
  constexpr std::size_t kContext = 80;
  std::string shown(what.substr(0, difference + 2 * kContext));
  if (shown.size() < what.size()) shown += "...";
  if (difference > 2 * kContext) shown.replace(kContext / 2, difference - kContext, " ... ");
  return shown;
}

}  // namespace

void write_account(const Call& call, std::span<std::byte> account) {
  const std::string both = text(call.site, '\n', call.what).substr(0, account.size() - 1);
  std::memcpy(account.data(), both.c_str(), both.size() + 1);
}

void throw_mismatch(std::span<const std::byte* const> accounts, std::span<const int> ranks) {
  std::vector<Party> parties;
  for (std::size_t i = 0; i < accounts.size(); ++i) {
    const std::string_view both(reinterpret_cast<const char*>(accounts[i]));
    const std::size_t newline = both.find('\n');
    const Party own{both.substr(0, newline), both.substr(newline + 1), {}};
    auto party = std::find_if(parties.begin(), parties.end(), [&](const Party& p) {
      return p.what == own.what && p.site == own.site;
    });
    if (party == parties.end()) party = parties.insert(party, own);
    party->ranks.push_back(ranks[i]);
  }

  std::size_t difference = kAccountBytes, column = 0;
  for (const Party& party : parties) {
    const auto ends = std::ranges::mismatch(party.what, parties[0].what);
    if (party.what != parties[0].what) {
      difference = std::min<std::size_t>(difference, ends.in1 - party.what.begin());
    }
    column = std::max(column, name_ranks(party.ranks).size());
  }
  const bool look_alike = difference == kAccountBytes;
  if (look_alike) difference = 0;

  std::ostringstream table;
  for (const Party& party : parties) {
    table << "\n  " << std::left << std::setw(static_cast<int>(column + 2))
          << name_ranks(party.ranks) + ":" << excerpt(party.what, difference) << "  at "
          << party.site;
  }
  throw Error(
      "mismatch: the ranks made different calls.", table.str(),
      "\nAll ranks must make, and differentiate, the same collective calls in the same order",
      settings.strict ? ", and with MPIJAX_STRICT=1 from the same lines." : ".",
      look_alike ? " They may have differed in an earlier shift or exchange." : "");
}

}  // namespace mpijax
