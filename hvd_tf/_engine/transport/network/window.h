#pragma once

#include <optional>

#include "transport/shm/chunk_buffers.h"
#include "util/polling.h"

namespace hvdtf {

// Finds how many bytes to keep in flight: a few times what arrives in one round trip. Fewer would
// leave the link idle. More would only queue, and delay TCP's acknowledgements behind them.
//
// While the window is what limits the rate, each update multiplies it, so it soon fills the link.
// Where connections pause, as each does under BBR, it opens fully, so that the others can go on.
class Window {
 public:
  // `least_bytes` covers the time that a host, rather than the link, spends on the bytes.
  Window(size_t least_bytes, Duration round_trip)
      : least_bytes_(least_bytes),
        round_trip_(round_trip),
        bytes_(std::min(least_bytes, ChunkBuffers::kWindowBytes)) {}

  size_t bytes() const { return bytes_; }

  // At the start of an operation, so that the idle time before it does not count.
  void restart(Clock::time_point now = Clock::now()) {
    since_ = now;
    arrived_ = 0;
    last_arrival_.reset();
  }

  void note_arrival(size_t bytes, Clock::time_point now = Clock::now()) {
    if (last_arrival_ && now - *last_arrival_ > std::max(kShortestPause, time_for_window_)) {
      open_until_ = now + kOpenAfterPause;
    }
    last_arrival_ = now;
    arrived_ += bytes;
    if (arrived_ < bytes_) return;
    time_for_window_ = now - since_;
    const double round_trips = std::chrono::duration<double>(time_for_window_) / round_trip_;
    const double wanted = least_bytes_ + kGain * arrived_ / std::max(round_trips, 1.0);
    bytes_ = ChunkBuffers::kWindowBytes;
    if (now >= open_until_) bytes_ = static_cast<size_t>(std::min<double>(wanted, bytes_));
    since_ = now;
    arrived_ = 0;
  }

 private:
  static constexpr double kGain = 3;
  // BBR pauses for 200 ms in every ten seconds.
  static constexpr Duration kShortestPause = 100ms, kOpenAfterPause = 60s;

  size_t least_bytes_;
  Duration round_trip_;
  size_t bytes_;
  size_t arrived_ = 0;
  Clock::time_point since_, open_until_;
  std::optional<Clock::time_point> last_arrival_;  // in this operation
  Duration time_for_window_ = Duration::max();     // on a slow link, a shorter gap is no pause
};

}  // namespace hvdtf
