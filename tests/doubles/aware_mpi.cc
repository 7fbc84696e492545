// A test double that makes the real MPI library CUDA-aware. It intercepts MPI calls through the
// profiling interface, and replaces fake device pointers by their shadows (see device.h).
#include <dlfcn.h>

#include <array>
#include <string>
#include <utility>

#include "device.h"
#include "mpi/api.h"

namespace {

std::string real_library;

// Returns the shadow of a device pointer, and any other argument unchanged. Aborts if a real
// CUDA-aware MPI would crash or read stale data.
void* translate(void* argument) {
  if (fake::on_device(argument) && fake::knob("mpi lies"))
    fake::fail("MPI reports CUDA support, but cannot take this pointer");
  if (fake::on_device(argument) && !fake::stream_is_idle())
    fake::fail("MPI got a device pointer before a wait");
  return fake::shadow(argument);
}

template <class... Args>
constexpr auto indices(const mpijax::mpi::Function<Args...>&) {
  return std::index_sequence_for<Args...>();
}

// Every argument of the MPI functions is an integer or a pointer, so one signature of twelve words
// can forward them all.
using Word = void*;

template <std::size_t... kIndex>
int forward(const char* name, const std::array<Word, 12>& args, std::index_sequence<kIndex...>) {
  void* const real = dlsym(dlopen(real_library.c_str(), RTLD_LAZY | RTLD_NOLOAD), name);
  return reinterpret_cast<int (*)(decltype(translate(args[kIndex]))...)>(real)(
      translate(args[kIndex])...);
}

}  // namespace

extern "C" {

void fake_set_mpi(const char* library) { real_library = library; }
int MPIX_Query_cuda_support() { return 1; }

#define FORWARD(name, ...)                                                                       \
  int MPI_##name(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, \
                 Word k, Word l) {                                                               \
    return forward("PMPI_" #name, {a, b, c, d, e, f, g, h, i, j, k, l},                          \
                   indices(mpijax::mpi::name));                                                  \
  }
MPIJAX_MPI_FUNCTIONS(FORWARD)
}
