// The host's one copy of a weight's slots, which each rank's script can treat as its own.
//
// A slot is a read-only view of its row, so TensorFlow copies it before any write. A read refers to
// the row, as does a forked child. A step that finds such a reader leaves that memory to it, and
// goes on in new memory.
#pragma once

#include <pthread.h>

#include <atomic>
#include <vector>

#include "tensorflow/core/framework/resource_var.h"
#include "views.h"

namespace hvdtf_shim {

using VariablePointer = tf::core::RefCountPtr<tf::Var>;

// How often this process has forked. It orders nothing.
std::atomic<int> fork_count{0};
const int kForksAreCounted = pthread_atfork([] { ++fork_count; }, nullptr, nullptr);

// It owns the tensor of the `store` variable, whose lock guards it.
class SharedSlots {
 public:
  // `address` is from HVDTF_SHARE_MEMORY, in the process set with this `serial`.
  SharedSlots(void* address, int serial, int rows)
      : memory_(address, hvdtf_release_shared), serial_(serial), rows_(rows) {}

  // Null until the store has memory.
  static std::shared_ptr<SharedSlots> of(tf::Var& store) {
    return std::static_pointer_cast<SharedSlots>(View::owner_of(*store.tensor()));
  }

  // Memory outlives its process set, whose ranks may then train with others.
  bool belongs_to(int serial) const { return serial == serial_; }

  // Whether the slot still is the view that `publish` made it. Hold the slot's lock.
  bool holds(int row, tf::Var& slot) const {
    const std::shared_ptr<void> owner = View::owner_of(*slot.tensor());
    return owner && owner == rows_[row].owner.lock();
  }

  // Makes the slot a view of `place`, which is in this row. Hold the slot's lock.
  void publish(int row, VariablePointer slot, const tf::Tensor& place) {
    auto owner = std::make_shared<std::shared_ptr<void>>(memory_);
    *slot->tensor() =
        View::make(owner, View::address(place), place.dtype(), place.shape(), Access::kReadOnly);
    slot->copy_on_read_mode = false;  // in that mode, a scatter writes in place without a check
    rows_[row] = {std::move(slot), owner};
  }

  // Whether anything but the slots themselves would see a write to the memory.
  bool has_readers() const {
    if (fork_count != forks_) return true;
    for (size_t row = 0; row < rows_.size(); ++row) {
      if (rows_[row].owner.expired()) continue;
      tf::Var& slot = *rows_[row].slot;
      tf::tf_shared_lock lock(*slot.mu());
      if (!holds(row, slot) || !tf::DMAHelper::buffer(slot.tensor())->RefCountIsOne()) return true;
    }
    return false;
  }

 private:
  struct Row {
    VariablePointer slot;
    std::weak_ptr<void> owner;  // of the slot's view, and so of every value that was read from it
  };

  const std::shared_ptr<void> memory_;
  const int serial_;
  const int forks_ = fork_count;
  std::vector<Row> rows_;
};

}  // namespace hvdtf_shim
