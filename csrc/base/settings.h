// The process-wide settings of the native code.
#pragma once

#include <atomic>
#include <climits>
#include <cstddef>
#include <string>

namespace mpijax {

// The native copy of mpijax.config, which documents the fields. Python changes the settings only
// between calls, so a call reads them without a lock. The watchdog thread runs at all times, so the
// fields that it reads are atomic.
struct Settings {
  bool shm = true;
  std::string shm_dir = "/dev/shm";
  bool two_level = true;
  bool check = false;
  bool strict = false;
  std::atomic<double> timeout = 0, warn_after = 300, exit_grace = 30;
  bool log = false;
  std::size_t count_limit = INT_MAX;
  std::string gpu_transport = "auto";
  std::size_t staging_bytes = 8 << 20;

  // Whether a profile is being recorded. profile::set_scopes sets this field.
  bool is_profiling = false;

  // The remaining fields are detected at start-up.
  std::atomic<int> world_rank = -1;  // Used in messages; -1 until MPI has started.
  std::string nccl_library;
  int node = 0;                 // Equal on ranks that see the same GPUs.
  bool oversubscribed = false;  // Whether this node runs more ranks than it has cores for them.
};

inline Settings settings;

}  // namespace mpijax
