#pragma once

#include <map>

#include "engine.h"
#include "monitor/watchdog.h"
#include "point_to_point/messenger.h"

namespace hvdtf {

// Everything that lives from one init to the next, or to the exit.
class Job {
 public:
  // Each process set that holds this rank has an order and an engine of its own, so that
  // overlapping sets never wait for each other.
  struct ProcessSet {
    ProcessSet(Carrier& carrier, const hvdtf_set& set, const GpuExecutor::Libraries& gpu,
               ProcessSetTable& process_sets)
        : topology(set),
          segment(topology, set.segment_fd),
          pending(process_sets.clock, process_sets.recorder),
          engine({carrier, topology, set.comm}, gpu, segment, pending) {}

    static inline std::atomic<int> created{0};  // orders nothing
    const int serial = ++created;
    const Topology topology;
    SharedSegment segment;
    PendingRequests pending;
    Engine engine;
  };

  Job(Carrier& carrier, const hvdtf_config& config, Watchdog::Abort abort);

  void add_set(const hvdtf_set& set);
  void remove_set(int id);
  // Null unless the set holds this rank.
  std::shared_ptr<ProcessSet> own_set(int id);

  void submit(const hvdtf_request& request, Caller caller);
  void progress_inline(const hvdtf_request& request, const std::function<bool()>& is_done);
  void notice_cancellation();
  void stop();
  // Fails every request on this host, as when a peer has died.
  void fail(const std::string& reason);
  bool has_failed() const { return everyone_->segment.fault().raised(); }
  bool has_had_absences() const { return everyone_->engine.has_had_absences(); }

  ProcessSetTable process_sets;

 private:
  std::vector<std::shared_ptr<ProcessSet>> own_sets();
  void join(const hvdtf_request& request, Caller caller);

  Carrier& carrier_;
  const GpuExecutor::Libraries gpu_;
  const std::shared_ptr<ProcessSet> everyone_;
  std::mutex mutex_;
  std::map<int, std::shared_ptr<ProcessSet>> subsets_;
  std::vector<std::shared_ptr<ProcessSet>> failed_;  // kept, since MPI may still use their buffers

 public:
  const Topology& topology;
  const int machine_rank;
  const int machine_size;
  Messenger messenger;
  Watchdog watchdog;
  // Picks the one caller that stops the engines. It orders nothing.
  std::atomic<bool> running{true};
};

}  // namespace hvdtf
