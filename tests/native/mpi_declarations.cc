// Checks the declarations in csrc/mpi/api.h against the installed mpi.h. The test passes if this
// file compiles.
#define MPICH_SKIP_MPICXX
#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include "mpi/api.h"
#include "same_abi.h"

namespace mpijax::mpi {

using NativeHandle = std::conditional_t<sizeof(MPI_Comm) == 8, void*, int>;

template <class... Ours, class... Theirs>
constexpr bool matches(const Function<Ours...>&, int (*)(Theirs...)) {
  return (same_argument<std::conditional_t<std::is_same_v<Ours, Handle>, NativeHandle, Ours>,
                        Theirs>() &&
          ...);
}

#define CHECK(name, ...) static_assert(matches(name, &MPI_##name), #name);
MPIJAX_MPI_FUNCTIONS(CHECK)

static_assert(same_argument<NativeHandle, MPI_Request>());
static_assert(sizeof(MPI_Status) <= sizeof(Status) && alignof(MPI_Status) <= alignof(Status));
static_assert(sizeof(MPI_Aint) == sizeof(std::ptrdiff_t));
static_assert(MPI_SUCCESS == 0 && MPI_MAX_ERROR_STRING <= 1024);

}  // namespace mpijax::mpi
