// Withdraws the requests of a cancelled step. When another op fails, TensorFlow cancels the step
// but still waits for asynchronous kernels, so Session.run would otherwise never return.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "compat.h"

namespace hvdtf_shim {

// Whether a call's step is cancelled. The calls of one step share a callback, since registering
// one each was a tenth of the time for a thousand small tensors.
class Cancellation {
 public:
  void watch(tf::CancellationManager* manager) {
    if (!manager) return;
    std::lock_guard<std::mutex> lock(steps().mutex);
    auto& all = steps().all;
    auto found =
        std::find_if(all.begin(), all.end(), [&](auto& s) { return s->manager == manager; });
    if (found == all.end()) found = all.insert(all.end(), add(manager));
    step_ = found->get();
    ++step_->calls;
  }

  // Must come before the kernel is done, after which the manager may be gone.
  void stop_watching() {
    if (!step_) return;
    std::lock_guard<std::mutex> lock(steps().mutex);
    if (--step_->calls > 0) return;
    // DeregisterCallback would wait for a cancellation in progress, which may be our caller.
    step_->manager->TryDeregisterCallback(step_->token);
    auto& all = steps().all;
    all.erase(std::find_if(all.begin(), all.end(), [&](auto& s) { return s.get() == step_; }));
  }

  bool has_happened() const { return step_ && step_->cancelled; }

 private:
  struct Step {
    tf::CancellationManager* manager;
    tf::CancellationToken token;
    int calls = 0;
    // Stored before hvdtf_notice_cancellation, which makes the engine read it.
    std::atomic<bool> cancelled{false};
  };
  struct Steps {
    std::mutex mutex;
    std::vector<std::shared_ptr<Step>> all;
  };

  static Steps& steps() {
    static Steps* steps = new Steps;
    return *steps;
  }

  static std::shared_ptr<Step> add(tf::CancellationManager* manager) {
    auto step = std::make_shared<Step>();
    step->manager = manager;
    step->token = manager->get_cancellation_token();
    bool registered = manager->RegisterCallback(step->token, [step] {
      step->cancelled = true;
      hvdtf_notice_cancellation();
    });
    if (!registered) step->cancelled = true;
    return step;
  }

  Step* step_ = nullptr;
};

}  // namespace hvdtf_shim
