#include "handlers/frame.h"

namespace mpijax {
namespace {

Element element_of(ffi::DataType type) {
  // clang-format off
  switch (type) {
    case ffi::PRED: return Element::kBool;
    case ffi::S8: return Element::kInt8;
    case ffi::S16: return Element::kInt16;
    case ffi::S32: return Element::kInt32;
    case ffi::S64: return Element::kInt64;
    case ffi::U8: return Element::kUint8;
    case ffi::U16: return Element::kUint16;
    case ffi::U32: return Element::kUint32;
    case ffi::U64: return Element::kUint64;
    case ffi::F16: return Element::kFloat16;
    case ffi::BF16: return Element::kBfloat16;
    case ffi::F32: return Element::kFloat32;
    case ffi::F64: return Element::kFloat64;
    case ffi::C64: return Element::kComplex64;
    case ffi::C128: return Element::kComplex128;
    default: throw Refusal("malformed custom call: this dtype cannot be reduced");
  }
  // clang-format on
}

}  // namespace

std::size_t Array::rows() const {
  require(buffer.dimensions().size() > 0, "an array with rows");
  return buffer.dimensions()[0];
}

std::size_t Array::row_bytes() const {
  const auto dimensions = buffer.dimensions();
  std::size_t size = ffi::ByteWidth(buffer.element_type());
  for (std::size_t i = 1; i < dimensions.size(); ++i) size *= dimensions[i];
  return size;
}

const Kernel* Frame::kernel(std::size_t i, const Array& array, std::size_t row_bytes) const {
  require(i < operators_.size(), "an operator for each operand");
  const Kernel* const kernel =
      find_kernel(static_cast<Operator>(operators_[i]), element_of(array.buffer.element_type()));
  require(kernel && row_bytes % kernel->width == 0, "an operator that suits its operand");
  return kernel;
}

void Frame::zero(Span span) const {
  if (span.bytes != 0) std::memset(span.data, 0, span.bytes);
}

}  // namespace mpijax
