#pragma once

#include <memory>
#include <string>

#include "base/collective.h"
#include "reduce/kernel.h"

namespace mpijax {

class Transport {
 public:
  virtual ~Transport() = default;
  virtual void run(const Collective& collective) = 0;
  virtual std::string name() const = 0;
};

using TransportPtr = std::unique_ptr<Transport>;

class Wrapper : public Transport {
 public:
  explicit Wrapper(TransportPtr inner) : inner_(std::move(inner)) {}
  std::string name() const override { return inner_->name(); }

 protected:
  TransportPtr inner_;
};

}  // namespace mpijax
