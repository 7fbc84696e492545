// Finds and loads the copy of NCCL that JAX uses.
//
// JAX's CUDA plugin loads pip's copy by its path, and ignores a failure. XLA later opens the
// library by name. The dynamic loader then returns the first copy that the process has loaded, and
// searches the system's folders only if there is none. So whichever copy mpijax loads first, XLA
// gets too.
#include "gpu/nccl_api.h"

#include "base/settings.h"

namespace mpijax::gpu::nccl {
namespace {

constexpr const char* kName = "libnccl.so.2";

void* open_as_jax_does() {
  void* library = dlopen(kName, RTLD_NOW | RTLD_NOLOAD);
  if (!library && !settings.nccl_library.empty())
    library = dlopen(settings.nccl_library.c_str(), RTLD_NOW);
  return library ? library : dlopen(kName, RTLD_NOW);
}

}  // namespace

bool is_installed() {
  if (!settings.nccl_library.empty()) return true;
  // With RTLD_NOLOAD, glibc still searches for a library that is not loaded. It returns null in any
  // case, but reports an error only if it finds no such file.
  dlerror();
  return dlopen(kName, RTLD_LAZY | RTLD_NOLOAD) || !dlerror();
}

bool load() {
  static const bool found = [] {
    void* const library = open_as_jax_does();
#define MPIJAX_FIND(name, ...) name.find_in(library) &&
    return MPIJAX_NCCL_FUNCTIONS(MPIJAX_FIND) true;
#undef MPIJAX_FIND
  }();
  return found;
}

std::string path() {
  Dl_info info{};
  return dladdr(reinterpret_cast<void*>(ncclGetVersion.address), &info) ? info.dli_fname : kName;
}

int version() {
  int code = 0;
  ncclGetVersion.address(&code);
  return code;
}

}  // namespace mpijax::gpu::nccl
