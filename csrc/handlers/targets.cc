// Binds each operation to XLA's FFI, and does the work that is common to all calls.
#include "handlers/targets.h"

#include <atomic>
#include <mutex>
#include <optional>
#include <utility>

#include "handlers/operations.h"
#include "runtime/registry.h"

namespace mpijax {
namespace {

using Operation = void (*)(const Frame&);

std::string eager_site, eager_function;
thread_local bool has_run_here = false;

std::atomic<std::uint64_t> failure_count{0};
std::mutex failed_call_mutex;
std::optional<FailedCall> failed_call;

// The entries of the "header" attribute, which mpijax/_primitive/lowering.py writes. The layout is
// a hash of the rank and the communicator's members for which the program was compiled.
enum Header { kCommunicator, kLayout, kSignature, kHeaderSize };

void record_failure(FailedCall call) {
  ++failure_count;
  const std::lock_guard lock(failed_call_mutex);
  failed_call = std::move(call);
}

// Runs one custom call. No exception may leave this function, because XLA takes errors as values.
ffi::Error execute(Operation operation, std::optional<CUstream_st*> stream, ffi::RemainingArgs args,
                   ffi::RemainingRets results, Integers header, Integers operators,
                   ffi::Dictionary options, std::string_view what, std::string_view program_site,
                   std::string_view function) {
  std::string_view site = program_site;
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
    const std::string_view name = what.substr(0, what.find('('));
    const bool has_header = header.size() == kHeaderSize;
    const std::int64_t id = has_header ? header[kCommunicator] : journal::kNoCommunicator;
    record_failure({id, std::string(name), std::string(program_site)});
    const std::string on = has_header && has_name(id) ? " on " + name_communicator(id) : "";
    return {ffi::ErrorCode::kFailedPrecondition,
            text("mpijax ", name, " at ", site, on, ": ", error.what())};
  }
}

// Declares the operands, results and attributes that every custom call has.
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

// XLA takes a plain function pointer for each target, so each target instantiates this template.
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

std::uint64_t failures() { return failure_count; }

std::optional<FailedCall> take_failed_call() {
  const std::lock_guard lock(failed_call_mutex);
  return std::exchange(failed_call, std::nullopt);
}

bool has_failed_call() {
  const std::lock_guard lock(failed_call_mutex);
  return failed_call.has_value();
}

std::pair<int, int> ffi_version() { return {XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR}; }

}  // namespace mpijax
