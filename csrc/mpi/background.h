// Keeps mpijax's background threads out of MPI once MPI is about to be finalized.
//
// MPI requires that all other threads have left MPI before MPI_Finalize is called. MPICH relies on
// that rule: MPI_Finalize turns MPICH's locks off first, even before it runs the delete callbacks
// of MPI_COMM_SELF.
#pragma once

#include <atomic>
#include <mutex>

namespace mpijax::mpi {

// The permission for a background thread to call MPI, for the lifetime of this object.
//
// Only one background thread at a time has the permission. If MPICH turned its locks off while one
// of these threads waited for a lock that another held, the waiting thread would never wake.
class BackgroundAccess {
 public:
  // Returns false if the permission was denied, in which case the thread must end.
  explicit operator bool() const { return !is_revoked_; }

  // Denies all later permissions, and waits until no background thread is inside MPI.
  static void revoke() {
    is_revoked_ = true;
    const std::lock_guard wait_for_holder(mutex_);
  }

 private:
  static inline std::mutex mutex_;
  static inline std::atomic<bool> is_revoked_{false};
  const std::lock_guard<std::mutex> lock_{mutex_};
};

}  // namespace mpijax::mpi
