#pragma once

#include <memory>

#include "negotiation/table.h"
#include "transport/shm/barrier.h"
#include "transport/shm/chunk_buffers.h"
#include "transport/shm/publisher.h"
#include "util/topology.h"

namespace hvdtf {

// Maps the memory that a process set's ranks on one host share, and says where each part is.
class SharedSegment {
  struct alignas(4096) Header {
    NegotiationTable table;
    HostBarrier::Shared barrier;
    // For each result buffer, the step in which its chunk came back from the network, plus one.
    // The barrier orders the buffer itself.
    std::atomic<uint64_t> returned_in[ChunkBuffers::kMostResults];
    // The leader's window in bytes. It is written in one step and read in the next, like a slot.
    size_t windows[2];
    // Elects the rank that prints a host's report. It orders nothing.
    alignas(64) std::atomic<bool> has_reported;
  };
  struct Unmap {
    void operator()(Header* header) const;
    size_t bytes;
  };
  static std::unique_ptr<Header, Unmap> map(const Topology& topology, int descriptor);

  const std::unique_ptr<Header, Unmap> header_;

 public:
  static size_t bytes(int ranks_here, int largest_host, bool has_other_hosts);

  // A rank that is alone on its host has no file, and passes -1.
  SharedSegment(const Topology& topology, int descriptor);

  NegotiationTable& table() { return header_->table; }
  const Fault& fault() const { return header_->table.fault; }
  std::atomic<uint64_t>& returned_in(size_t result) { return header_->returned_in[result]; }
  size_t& window(uint64_t step) { return header_->windows[step % 2]; }
  bool is_first_to_report() { return !header_->has_reported.exchange(true); }

  // Records a fatal error, and wakes the host's ranks to see it.
  void raise(const std::string& message);
  // The same, for an error of this rank's own.
  void raise(const Topology& topology, const std::exception& error);

  HostBarrier barrier;
  const ChunkBuffers buffers;
  // Sums come from the cache and inputs seldom do, so their copies are timed apart.
  Publisher input_publisher, sum_publisher;
};

}  // namespace hvdtf
