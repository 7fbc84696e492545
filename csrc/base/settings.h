#pragma once

#include <climits>
#include <cstddef>
#include <string>

namespace mpijax {

// The native copy of mpijax.config, which documents the fields. It changes only between calls.
struct Settings {
  bool shm = true;
  std::string shm_dir = "/dev/shm";
  bool two_level = true;
  bool check = false;
  bool strict = false;
  double timeout = 0;
  double warn_after = 300;
  double exit_grace = 30;
  bool log = false;
  std::size_t count_limit = INT_MAX;
  std::string gpu_transport = "auto";
  std::size_t staging_bytes = 8 << 20;

  bool is_profiling = false;

  // Found at start-up.
  int world_rank = -1;  // for messages; -1 until MPI has started
  std::string nccl_library;
  int node = 0;                 // the same for ranks that see the same GPUs
  bool oversubscribed = false;  // more ranks run here than there are cores for them
};

inline Settings settings;

}  // namespace mpijax
