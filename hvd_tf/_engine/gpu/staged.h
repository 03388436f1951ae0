#pragma once

#include <functional>

#include "gpu/device.h"
#include "move/allreduce.h"
#include "move/spread.h"
#include "move/swap.h"

namespace hvdtf {

// Moves device tensors through pinned memory and the host's transports. While the host works on
// one chunk, the device copies the one before it out and the one after it in.
class Staged {
 public:
  static constexpr size_t kChunkBytes = 4 << 20;

  // Without a device, it follows the others' steps for a rank that has joined.
  Staged(Device* device, Pipeline& pipeline);
  Staged(const Staged&) = delete;
  ~Staged();

  // On return, the last copies to the device are still queued on its stream.
  void allreduce(const std::vector<Reduction>& reductions);
  void spread(const std::vector<Parcel>& parcels);
  void swap(const Swap& swap);
  // It needs the whole tensor at once, so this one takes as much ordinary memory.
  void adasum(const Reduction& reduction);

 private:
  // Either pointer is null if that copy is not needed.
  struct Span {
    const char* from;
    char* to;
    size_t bytes;
  };
  struct Piece {
    size_t span;
    size_t first;
    size_t bytes;
    char* pinned;
  };
  using Chunk = std::vector<Piece>;

  std::vector<Chunk> cut(const std::vector<Span>& spans) const;
  void stage(const std::vector<Span>& spans, const std::function<void(const Chunk&)>& exchange);
  void copy(char* to, const char* from, size_t bytes) const;
  void await(const Device::Event& event) const;

  Device* device_;
  Pipeline& pipeline_;
  char* pinned_ = nullptr;  // two chunks
};

}  // namespace hvdtf
