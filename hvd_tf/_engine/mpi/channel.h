#pragma once

#include "mpi/library.h"
#include "util/topology.h"

namespace hvdtf {

// A communicator of our own, over all ranks of a process set.
struct Channel {
  const Mpi& mpi;
  const Topology& topology;
  Mpi::Handle comm;
};

}  // namespace hvdtf
