// A hash function for the numbers that ranks compare.
#pragma once

#include <cstdint>

namespace mpijax {

// Returns a hash of two numbers, in which every bit depends on both. It is the same on all ranks.
constexpr std::uint64_t combine_hashes(std::uint64_t first, std::uint64_t second) {
  std::uint64_t bits = first + second * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 32) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 29) * 0x94d049bb133111eb;
  return bits ^ bits >> 32;
}

}  // namespace mpijax
