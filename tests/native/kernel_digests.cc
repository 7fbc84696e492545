// Applies each vectorised reduction kernel to fixed operands, and prints a digest of its results.
// The Python tests compare the kernels of x86-64 with NumPy, and .ci/check-arm requires the same
// digests on each Arm processor. The instruction set is printed to stderr.
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "reduce/kernel.h"

using namespace mpijax;

namespace {

// The size in bytes of a floating-point number in the element, and the bits of positive infinity.
// The size is 0 for booleans and integers.
struct FloatFormat {
  std::size_t bytes = 0;
  std::uint64_t infinity = 0;

  std::uint64_t sign() const { return std::uint64_t{1} << (8 * bytes - 1); }
};

FloatFormat float_format(Element element) {
  switch (element) {
    case Element::kFloat16:
      return {2, 0x7c00};
    case Element::kBfloat16:
      return {2, 0x7f80};
    case Element::kFloat32:
    case Element::kComplex64:
      return {4, 0x7f800000};
    case Element::kFloat64:
    case Element::kComplex128:
      return {8, 0x7ff0000000000000};
    default:
      return {};
  }
}

// Returns random elements. Among floating-point numbers, zeros, infinities, NaN and numbers of
// similar size are made common, because random bits would seldom give them.
std::vector<unsigned char> operand(Element element, std::size_t bytes, std::mt19937_64& random) {
  std::vector<unsigned char> data(bytes);
  for (unsigned char& byte : data) byte = random() & (element == Element::kBool ? 1 : 0xff);
  const FloatFormat format = float_format(element);
  for (std::size_t at = 0; format.bytes != 0 && at < bytes; at += format.bytes) {
    const std::uint64_t any = random(), one = format.infinity >> 1 & format.infinity;
    const std::uint64_t near_one = one | (any & ((format.infinity & -format.infinity) - 1));
    const std::uint64_t choices[] = {0,   format.infinity, format.sign() - 1, one,      any,
                                     any, near_one,        near_one,          near_one, near_one};
    const std::uint64_t magnitude = choices[random() % std::size(choices)];
    const std::uint64_t bits = magnitude | (random() & format.sign());
    std::memcpy(&data[at], &bits, format.bytes);
  }
  return data;
}

// Hashes the numbers in `data`. All NaNs count as equal, because processors choose different NaNs.
std::uint64_t digest(Element element, const std::vector<unsigned char>& data) {
  const FloatFormat format = float_format(element);
  const std::size_t step = format.bytes != 0 ? format.bytes : 1;
  std::uint64_t hash = 0;
  for (std::size_t at = 0; at < data.size(); at += step) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, &data[at], step);
    if (format.bytes != 0 && (bits & ~format.sign()) > format.infinity) bits = format.sign() - 1;
    hash = (hash ^ hash >> 29 ^ bits) * 0x9e3779b97f4a7c15;
  }
  return hash;
}

}  // namespace

int main() {
  using enum Operator;
  std::fprintf(stderr, "%s\n", std::string(instruction_set()).c_str());
  std::mt19937_64 random;
  for (const Operator op : {kSum, kMean, kProd, kMax, kMin, kAnd, kOr, kXor}) {
    for (int number = 0; number <= static_cast<int>(Element::kComplex128); ++number) {
      const auto element = static_cast<Element>(number);
      const Kernel* const kernel = find_kernel(op, element);
      if (!kernel) continue;
      // The length is no multiple of a vector's, so that the end of each loop runs too.
      const std::size_t bytes = 16 * 1237;
      const std::vector<unsigned char> operands[] = {operand(element, bytes, random),
                                                     operand(element, bytes, random),
                                                     operand(element, bytes, random)};
      const void* const sources[] = {operands[0].data(), operands[1].data(), operands[2].data()};
      for (const int n : {2, 3}) {
        std::vector<unsigned char> result(bytes);
        kernel->fold(result.data(), sources, n, bytes / kernel->width);
        std::printf("%s of %d operands of element type %d: %016llx\n",
                    kOperatorNames[static_cast<int>(op)], n, number,
                    static_cast<unsigned long long>(digest(element, result)));
      }
    }
  }
}
