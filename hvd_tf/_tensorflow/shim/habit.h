// Learns which ops have nothing to overlap with, such as each of a chain. Those lend their thread
// to the engine for a moment, which saves two wake-ups.
#pragma once

#include <atomic>
#include <cstdint>

namespace hvdtf_shim {

// One kernel's history. None of these atomics orders anything: a wrong guess only costs time.
class Habit {
 public:
  // One run of the kernel.
  class Visit {
   public:
    // Returns whether to attend.
    bool begin(Habit& habit) {
      habit_ = &habit;
      number_ = ++process().begun;
      was_first_ = number_ == process().ended + 1;
      return was_first_ && habit.runs_alone_ >= kConvincing;
    }
    void end() {
      bool was_alone = was_first_ && process().begun == number_;
      int runs = habit_->runs_alone_;
      if (runs < kConvincing || !was_alone) habit_->runs_alone_ = was_alone ? runs + 1 : 0;
      ++process().ended;
    }

   private:
    Habit* habit_;
    uint64_t number_;
    bool was_first_;
  };

 private:
  static constexpr int kConvincing = 2;
  struct Counts {
    std::atomic<uint64_t> begun{0}, ended{0};
  };
  static Counts& process() {
    static Counts counts;
    return counts;
  }

  std::atomic<int> runs_alone_{0};  // in a row
};

}  // namespace hvdtf_shim
