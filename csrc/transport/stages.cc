// Implements the queue of started multi-stage collectives.
#include "transport/stages.h"

namespace mpijax {

// The Work for one queued collective. Testing it also advances the collectives ahead of it.
class StageQueue::Ticket : public Work {
 public:
  Ticket(std::shared_ptr<StageQueue> queue, std::uint64_t number)
      : queue_(std::move(queue)), number_(number) {}

  bool test() override { return queue_->finished_ > number_ || queue_->advance() > number_; }

 private:
  std::shared_ptr<StageQueue> queue_;
  std::uint64_t number_;
};

WorkPtr StageQueue::start(std::unique_ptr<const Stages> stages) {
  waiting_.push_back(std::move(stages));
  return std::make_unique<Ticket>(shared_from_this(), finished_ + waiting_.size() - 1);
}

std::uint64_t StageQueue::advance() {
  if (failure_) std::rethrow_exception(failure_);
  try {
    while (!waiting_.empty() && (!stage_ || stage_->test())) {
      stage_.reset();
      const auto& list = waiting_.front()->list;
      if (next_stage_ == list.size()) {
        waiting_.pop_front();
        next_stage_ = 0;
        ++finished_;
      } else if (const Stage& stage = list[next_stage_++]; stage.transport) {
        stage_ = stage.transport->start(stage.collective);
      }
    }
  } catch (...) {
    failure_ = std::current_exception();
    throw;
  }
  return finished_;
}

}  // namespace mpijax
