#pragma once

#include "transport/shm/chunk_buffers.h"
#include "util/polling.h"

namespace hvdtf {

// Finds how many bytes to keep in flight: a few times what arrives in one round trip. Fewer would
// leave the link idle. More would only queue, and delay TCP's acknowledgements behind them.
//
// While the window is what limits the rate, each update multiplies it, so it soon fills the link.
class Window {
 public:
  // `least_bytes` covers the time that a host, rather than the link, spends on the bytes.
  Window(size_t least_bytes, Duration round_trip)
      : least_bytes_(least_bytes),
        round_trip_(round_trip),
        bytes_(std::min(least_bytes, ChunkBuffers::kWindowBytes)) {}

  size_t bytes() const { return bytes_; }

  // At the start of an operation, so that the idle time before it does not count.
  void restart() {
    since_ = Clock::now();
    arrived_ = 0;
  }

  void note_arrival(size_t bytes) {
    arrived_ += bytes;
    if (arrived_ < bytes_) return;
    const double round_trips = std::chrono::duration<double>(Clock::now() - since_) / round_trip_;
    const double wanted = least_bytes_ + kGain * arrived_ / std::max(round_trips, 1.0);
    bytes_ = static_cast<size_t>(std::min<double>(wanted, ChunkBuffers::kWindowBytes));
    restart();
  }

 private:
  static constexpr double kGain = 3;

  size_t least_bytes_;
  Duration round_trip_;
  size_t bytes_;
  size_t arrived_ = 0;
  Clock::time_point since_;
};

}  // namespace hvdtf
