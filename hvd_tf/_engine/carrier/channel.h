#pragma once

#include <cstddef>
#include <cstdint>

#include "util/topology.h"

namespace hvdtf {

struct Channel;

// A library that carries messages between ranks: MPI, or UCX in an elastic job. Between two ranks,
// a channel's messages with one tag match in the order in which they were posted.
class Carrier {
 public:
  // Wide enough for an int or a pointer. The 64-bit calling conventions pass both in a register.
  using Handle = uintptr_t;

  virtual ~Carrier() = default;

  virtual Handle send(const Channel&, const void* data, size_t bytes, int rank, int tag) = 0;
  virtual Handle receive(const Channel&, void* data, size_t bytes, int rank, int tag) = 0;
  // Makes progress. Must not be called again on a request once it has returned true.
  virtual bool test(Handle& request) = 0;
  // The source of a message with this tag that has arrived and has no receive yet, or -1.
  virtual int probe(const Channel&, int tag) = 0;
  // Gives up a receive. One that has begun to arrive goes on, so its buffer must stay.
  virtual void cancel(Handle& request) = 0;
};

// A communicator of our own, over all ranks of a process set.
struct Channel {
  Carrier::Handle send(const void* data, size_t bytes, int rank, int tag) const {
    return carrier.send(*this, data, bytes, rank, tag);
  }
  Carrier::Handle receive(void* data, size_t bytes, int rank, int tag) const {
    return carrier.receive(*this, data, bytes, rank, tag);
  }
  int probe(int tag) const { return carrier.probe(*this, tag); }

  Carrier& carrier;
  const Topology& topology;
  Carrier::Handle comm;
};

}  // namespace hvdtf
