#pragma once

#include <map>

#include "engine.h"
#include "watch/watchdog.h"

namespace hvdtf {

// Everything that lives from one init to the next, or to the exit.
class Job {
 public:
  // Each process set that holds this rank has an order and an engine of its own, so that
  // overlapping sets never wait for each other.
  struct Membership {
    Membership(const Mpi& mpi, const hvdtf_set& set, const Gpu::Libraries& gpu, Roster& roster)
        : topology(set),
          host(topology, set.segment_fd),
          pending(roster.clock, roster.recorder),
          engine({mpi, topology, set.comm}, gpu, host, pending) {}

    const Topology topology;
    Host host;
    Pending pending;
    Engine engine;
  };

  Job(const Mpi& mpi, const hvdtf_config& config);

  void add_set(const hvdtf_set& set);
  void remove_set(int id);
  std::shared_ptr<Membership> membership(int id);

  void submit(const hvdtf_request& request, Caller caller);
  void attend(int set_id, const std::function<bool()>& is_done);
  void notice_cancellation();
  void stop();

  Roster roster;

 private:
  std::vector<std::shared_ptr<Membership>> memberships();

  const Mpi& mpi_;
  const Gpu::Libraries gpu_;
  const std::shared_ptr<Membership> everyone_;
  std::mutex mutex_;
  std::map<int, std::shared_ptr<Membership>> subsets_;

 public:
  const Topology& topology;
  const int machine_rank;
  const int machine_size;
  Watchdog watchdog;
  // Picks the one caller that stops the engines. It orders nothing.
  std::atomic<bool> running{true};
};

}  // namespace hvdtf
