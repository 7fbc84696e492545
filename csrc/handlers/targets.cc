#include "handlers/targets.h"

#include <optional>
#include <utility>

#include "handlers/operations.h"
#include "runtime/registry.h"

namespace mpijax {
namespace {

using Operation = void (*)(const Frame&);

std::string eager_site, eager_function;
std::atomic<std::uint64_t> failed{0};
thread_local bool has_run_here = false;

enum Header { kCommunicator, kLayout, kSignature, kHeaderSize };

// Exceptions end here: XLA takes errors as values.
ffi::Error execute(Operation operation, std::optional<CUstream_st*> stream, ffi::RemainingArgs args,
                   ffi::RemainingRets results, Integers header, Integers operators,
                   ffi::Dictionary options, std::string_view what, std::string_view site,
                   std::string_view function) {
  if (site.empty()) site = eager_site, function = eager_function;
  has_run_here = true;
  try {
    require(header.size() == kHeaderSize, "a header");
    const auto comm = registry::find(header[kCommunicator]);
    if (comm->membership.layout != header[kLayout]) {
      throw RecoverableError(
          "this program was compiled for another rank or another set of ranks; trace it again");
    }
    const Call call =
        Call{what, site, static_cast<std::uint64_t>(header[kSignature]), function}.compared();
    const Device host;
    std::optional<gpu::CudaDevice> gpu;
    if (stream) gpu.emplace(*stream);
    const Frame frame(*comm, gpu ? *gpu : host, call, args, results, options,
                      {operators.begin(), operators.end()});
    run_call(*comm, call, frame.usage, [&] {
      if (gpu) journal::state.on_gpu = true;
      operation(frame);
    });
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    ++failed;
    const std::string_view name = what.substr(0, what.find('('));
    const bool is_named = header.size() == kHeaderSize && has_name(header[kCommunicator]);
    const std::string on = is_named ? " on " + name_communicator(header[kCommunicator]) : "";
    return {ffi::ErrorCode::kFailedPrecondition,
            text("mpijax ", name, " at ", site, on, ": ", error.what())};
  }
}

template <class Binding>
auto with_arguments(Binding binding) {
  return std::move(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<Integers>("header")
      .template Attr<Integers>("operators")
      .template Attr<ffi::Dictionary>("options")
      .template Attr<std::string_view>("what")
      .template Attr<std::string_view>("site")
      .template Attr<std::string_view>("function");
}

// The operation is an argument rather than a template parameter, because XLA's binding templates
// take a second to compile for each instantiation.
const ffi::Ffi* make_cpu_handler(Operation operation) {
  return with_arguments(ffi::Ffi::Bind())
      .To([operation](auto... all) { return execute(operation, std::nullopt, all...); })
      .release();
}

const ffi::Ffi* make_cuda_handler(Operation operation) {
  return with_arguments(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<CUstream_st*>>())
      .To([operation](auto... all) { return execute(operation, all...); })
      .release();
}

// XLA registers a plain function pointer for each target.
template <const ffi::Ffi* (*kMakeHandler)(Operation), Operation kOperation>
XLA_FFI_Error* entry_point(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* const handler = kMakeHandler(kOperation);
  return handler->Call(frame);
}

}  // namespace

std::map<std::string, void*> targets(bool cuda) {
#define MPIJAX_TARGET(name)                                                         \
  {"mpijax_" #name,                                                                 \
   reinterpret_cast<void*>(cuda ? &entry_point<make_cuda_handler, operations::name> \
                                : &entry_point<make_cpu_handler, operations::name>)},
  return {MPIJAX_OPERATIONS(MPIJAX_TARGET)};
#undef MPIJAX_TARGET
}

void set_eager_site(std::string site, std::string function) {
  eager_site = std::move(site), eager_function = std::move(function);
}

bool take_has_run_here() { return std::exchange(has_run_here, false); }

std::uint64_t failures() { return failed; }

std::pair<int, int> ffi_version() { return {XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR}; }

}  // namespace mpijax
