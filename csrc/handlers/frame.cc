// Implements the access to a custom call's operands and results.
#include "handlers/frame.h"

#include "base/settings.h"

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
    default: throw RecoverableError("malformed custom call: this dtype cannot be reduced");
  }
  // clang-format on
}

template <class T>
std::int64_t read_as(const std::byte* raw) {
  T value;
  std::memcpy(&value, raw, sizeof value);
  return value;
}

std::int64_t read_integer(const std::byte* raw, ffi::DataType type) {
  require(type == ffi::S32 || type == ffi::S64, "int32 or int64");
  return type == ffi::S32 ? read_as<std::int32_t>(raw) : read_as<std::int64_t>(raw);
}

}  // namespace

Element Array::element() const { return element_of(buffer.element_type()); }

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

std::size_t Array::bytes_without_empty_axis() const {
  std::size_t size = ffi::ByteWidth(buffer.element_type()), empty_axes = 0;
  for (const std::int64_t length : buffer.dimensions()) {
    if (length != 0 || empty_axes++ != 0) size *= length;
  }
  return size;
}

const Kernel* Frame::kernel(std::size_t i, const Array& array, std::size_t row_bytes) const {
  require(i < operators_.size(), "an operator for each operand");
  const Kernel* const kernel = find_kernel(static_cast<Operator>(operators_[i]), array.element());
  require(kernel && row_bytes % kernel->width == 0, "an operator that suits its operand");
  return kernel;
}

void Frame::run(Collective c) const {
  c.device = &device;
  const Transport& transport = comm.run(c);
  usage.bytes = journal::state.bytes.load(std::memory_order_relaxed);
  if (settings.log) usage.transport = transport.name();
}

void Frame::maximise(std::span<std::int64_t> values) const {
  auto* const bytes = reinterpret_cast<std::byte*>(values.data());
  const Leaf leaf{bytes, bytes, values.size_bytes(), find_kernel(Operator::kMax, Element::kInt64)};
  comm.run({.kind = Kind::kAllreduce, .call = &call, .leaves = {&leaf, 1}});
}

void Frame::fetch(void* host, const void* operand, std::size_t bytes) const {
  device.wait();
  device.to_host(host, operand, bytes);
  device.finish_copies();
}

void Frame::store(void* result, const void* host, std::size_t bytes) const {
  device.wait();
  device.from_host(result, host, bytes);
  device.finish_copies();
}

std::int64_t Frame::integer(const Array& operand) const {
  std::byte raw[sizeof(std::int64_t)];
  require(operand.buffer.element_count() == 1 && operand.bytes <= sizeof raw, "one integer");
  fetch(raw, operand.data, operand.bytes);
  return read_integer(raw, operand.buffer.element_type());
}

std::vector<std::int64_t> Frame::integers(const Array& operand) const {
  const Buffer raw = allocate(operand.bytes);
  fetch(raw.get(), operand.data, operand.bytes);
  const ffi::DataType type = operand.buffer.element_type();
  std::vector<std::int64_t> values(operand.buffer.element_count());
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = read_integer(&raw[i * ffi::ByteWidth(type)], type);
  return values;
}

void Frame::set_integers(const Array& result, std::span<const std::int64_t> values) const {
  const std::size_t width = ffi::ByteWidth(result.buffer.element_type());
  require(result.bytes == values.size() * width && width <= 8, "a result for each integer");
  // A status or a request handle is written word by word, which avoids waiting for a GPU stream.
  if (width == 4 && values.size() <= 2) {
    for (std::size_t i = 0; i < values.size(); ++i)
      device.set_word(result.data + 4 * i, static_cast<std::uint32_t>(values[i]));
    return;
  }
  const Buffer raw = allocate(result.bytes);
  for (std::size_t i = 0; i < values.size(); ++i) copy_bytes(&raw[i * width], &values[i], width);
  store(result.data, raw.get(), result.bytes);
}

}  // namespace mpijax
