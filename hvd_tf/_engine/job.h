#pragma once

#include "engine.h"
#include "watch/watchdog.h"

namespace hvdtf {

// Everything that lives from one init to the next, or to the exit.
struct Job {
  Job(const Mpi& mpi, const hvdtf_config& config)
      : topology(config),
        machine_rank(config.local_rank),
        machine_size(config.local_size),
        host(topology, config.segment_fd),
        watchdog({mpi, topology, config.watch_comm}, config, host, pending),
        engine({mpi, topology, config.data_comm}, config, host, pending) {}

  void stop() {
    if (!running.exchange(false)) return;
    watchdog.set_leaving(true);
    engine.stop();
    watchdog.set_leaving(false);
  }

  const Topology topology;
  const int machine_rank;
  const int machine_size;
  Host host;
  Pending pending;
  Watchdog watchdog;
  Engine engine;
  // Picks the one caller that stops the engine. It orders nothing.
  std::atomic<bool> running{true};
};

}  // namespace hvdtf
