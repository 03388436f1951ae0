#pragma once

#include <atomic>

#include "base/topology.h"
#include "order/board.h"

namespace hvdtf {

// The memory that a host's ranks share: the board, a barrier, and the buffers that chunks pass
// through. The ranks advance in steps, with a barrier after each. Buffers are chosen by step, so
// that none is rewritten while a peer still reads it.
class Host {
 public:
  // The steps that a chunk spends crossing the network.
  static constexpr int kNetworkSteps = 3;

  static size_t segment_bytes(int ranks_here, int largest_host);

  Host(const Topology& topology, int segment_fd);
  Host(const Host&) = delete;
  ~Host();

  Board& board() { return shared_->board; }
  size_t chunk_bytes() const { return chunk_bytes_; }
  uint64_t step() const { return step_; }
  void finish_step();

  // What a rank publishes during a step. It can be read during the next one.
  char* slot(int local_rank, uint64_t step) const {
    return buffers_ + (kMostResults + local_rank * kSlots + step % kSlots) * chunk_bytes_;
  }
  // What the ranks build together during a step. It lasts until it has crossed the network and
  // for one step more.
  char* result(uint64_t step) const { return buffers_ + step % results_ * chunk_bytes_; }

  // Records a fatal error and wakes everyone to see it.
  void raise(const std::string& message);
  // The same, for an error of this rank's own.
  void raise(const Topology& topology, const std::exception& error);
  // True for one caller per host.
  bool is_first_to_report() { return !shared_->reported.exchange(true); }

 private:
  static constexpr int kSlots = 2;
  static constexpr int kMostResults = kNetworkSteps + 2;

  struct alignas(4096) Shared {
    Board board;
    Bell step_bell;
    // Each arrival publishes all that the rank wrote during its step.
    alignas(64) std::atomic<uint64_t> arrivals;
    // Orders nothing.
    alignas(64) std::atomic<bool> reported;
  };

  const int ranks_;
  const int results_;
  const size_t chunk_bytes_;
  const size_t mapped_bytes_;
  Shared* shared_;
  char* buffers_;
  // The watchdog reads it as a sign of progress. It orders nothing.
  std::atomic<uint64_t> step_{0};
};

}  // namespace hvdtf
