// Decides when a kernel's own thread should drive the engine. That saves two wake-ups, but pays
// only for an op that has nothing to overlap with, such as each link of a chain.
#pragma once

#include <atomic>
#include <cstdint>

namespace hvdtf_shim {

// One kernel's history. None of these atomics orders anything: a wrong guess only costs time.
class InlineProgress {
 public:
  // One run of the kernel.
  class Run {
   public:
    // Returns whether this run should make progress inline.
    bool begin(InlineProgress& history) {
      history_ = &history;
      number_ = ++process().begun;
      was_first_ = number_ == process().ended + 1;
      return was_first_ && history.runs_alone_ >= kRunsAloneNeeded;
    }
    void end() {
      bool was_alone = was_first_ && process().begun == number_;
      int runs = history_->runs_alone_;
      if (runs < kRunsAloneNeeded || !was_alone) history_->runs_alone_ = was_alone ? runs + 1 : 0;
      ++process().ended;
    }

   private:
    InlineProgress* history_;
    uint64_t number_;
    bool was_first_;  // no other collective was in flight when it began
  };

 private:
  static constexpr int kRunsAloneNeeded = 2;
  struct Counts {
    std::atomic<uint64_t> begun{0}, ended{0};
  };
  static Counts& process() {
    static Counts counts;
    return counts;
  }

  std::atomic<int> runs_alone_{0};  // the latest runs in a row that overlapped no other collective
};

}  // namespace hvdtf_shim
