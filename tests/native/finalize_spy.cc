// A preloaded library that reports other threads' calls to MPI once MPI_Finalize has begun. It
// intercepts the functions that mpijax's background threads poll, through the profiling interface.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>

namespace {

// Every argument of these MPI functions is an integer or a pointer.
using Word = void*;

std::atomic<int> background_calls{0}, threads_inside{0};
// `is_in_callback` is set once the main thread has polled MPI from within MPI_Finalize.
std::atomic<bool> is_finalizing{false}, is_in_callback{false};

template <class... Args>
int forward(const char* name, Args... args) {
  static void* const mpich = dlopen("libmpi.so.12", RTLD_LAZY | RTLD_NOLOAD);
  static void* const library = mpich ? mpich : dlopen("libmpi.so.40", RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<int (*)(Args...)>(dlsym(library, name))(args...);
}

void report_other_threads() {
  if (threads_inside == 0) return;
  if (is_finalizing) std::fputs("spy: a thread is inside MPI during MPI_Finalize\n", stderr);
  if (is_in_callback) std::fputs("spy: a thread is inside MPI beside the callback\n", stderr);
}

template <class... Args>
int watch(const char* name, Args... args) {
  if (gettid() == getpid()) {
    is_in_callback = is_finalizing.load();
    if (is_in_callback) report_other_threads();
    return forward(name, args...);
  }
  ++threads_inside;
  ++background_calls;
  report_other_threads();
  usleep(10'000);  // Stay inside for most of the time, so that an overlap is likely.
  const int code = forward(name, args...);
  --threads_inside;
  return code;
}

}  // namespace

extern "C" {

int spy_background_calls() { return background_calls; }

int MPI_Test(Word a, Word b, Word c) { return watch("PMPI_Test", a, b, c); }
int MPI_Iprobe(Word a, Word b, Word c, Word d, Word e) {
  return watch("PMPI_Iprobe", a, b, c, d, e);
}

int MPI_Abort(Word comm, Word status) { return watch("PMPI_Abort", comm, status); }

int MPI_Finalize() {
  is_finalizing = true;
  report_other_threads();
  std::fputs("spy: MPI_Finalize has begun\n", stderr);
  return forward("PMPI_Finalize");
}
}
