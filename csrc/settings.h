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
  double timeout = 0;
  double warn_after = 300;
  bool log = false;
  std::size_t count_limit = INT_MAX;
  bool crowded = false;  // this node has more ranks than cores
};

inline Settings settings;

}  // namespace mpijax
