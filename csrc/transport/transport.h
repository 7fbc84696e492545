#pragma once

#include <memory>
#include <string>

#include "base/collective.h"
#include "base/error.h"
#include "reduce/kernel.h"

namespace mpijax {

// A collective that has been started.
class Work {
 public:
  virtual ~Work() = default;
  // Moves it along, and says whether the results are in place.
  virtual bool test() = 0;
};

using WorkPtr = std::unique_ptr<Work>;

class Transport {
 public:
  virtual ~Transport() = default;
  virtual void run(const Collective& collective) = 0;
  // Like `run`, without waiting. The collective and all that it points to must outlive the work.
  virtual WorkPtr start(const Collective&) {
    throw RecoverableError("the ", name(),
                           " transport cannot start this call without waiting for it");
  }
  virtual std::string name() const = 0;
};

using TransportPtr = std::unique_ptr<Transport>;

}  // namespace mpijax
