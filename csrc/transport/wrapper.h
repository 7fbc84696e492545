// Base classes for transports that add one feature to another transport.
#pragma once

#include "transport/transport.h"

namespace mpijax {

// Owns an inner transport, and forwards `kind` and `start` to it.
class Wrapper : public Transport {
 public:
  explicit Wrapper(TransportPtr inner) : inner_(std::move(inner)) {}
  TransportKind kind() const override { return inner_->kind(); }
  WorkPtr start(const Collective& c) override { return inner_->start(c); }

 protected:
  TransportPtr inner_;
};

// Converts the leaves of a collective before the inner transport sees them.
//
// If `Conversion::is_needed(collective)`, a Conversion is constructed from the collective. The
// inner transport runs on `conversion.leaves`, and `conversion.finish(size)` then writes the
// results to the original leaves.
template <class Conversion>
class Converting : public Wrapper {
 public:
  Converting(TransportPtr inner, int size) : Wrapper(std::move(inner)), size_(size) {}

  void run(const Collective& c) override {
    if (!Conversion::is_needed(c)) return inner_->run(c);
    const Conversion conversion(c);
    inner_->run(c.with(conversion.leaves));
    conversion.finish(size_);
  }

  WorkPtr start(const Collective& c) override {
    if (!Conversion::is_needed(c)) return inner_->start(c);
    return std::make_unique<Started>(*inner_, c, size_);
  }

 private:
  // A started collective, which keeps the converted leaves alive while the inner transport works.
  class Started : public Work {
   public:
    Started(Transport& inner, const Collective& c, int size)
        : size_(size),
          conversion_(c),
          converted_(c.with(conversion_.leaves)),
          work_(inner.start(converted_)) {}

    bool test() override {
      if (work_ && work_->test()) {
        work_.reset();
        conversion_.finish(size_);
      }
      return !work_;
    }

   private:
    int size_;
    Conversion conversion_;
    Collective converted_;
    WorkPtr work_;
  };

  int size_;
};

}  // namespace mpijax
