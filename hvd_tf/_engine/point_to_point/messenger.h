#pragma once

#include <optional>
#include <thread>

#include "point_to_point/protocol.h"
#include "transport/shm/segment.h"

namespace hvdtf {

// Takes the job's sends and receives from any thread, for every process set. It shares no order and
// no thread with the collectives, so neither waits for the other, and it goes on between two ranks
// when a third has left.
//
// As in Engine, one thread at a time makes progress: the messenger's own, or a caller.
class Messenger {
 public:
  // Where the inboxes start in the file of the global set's segment.
  static size_t inboxes_offset(int ranks_here, int largest_host, int hosts);

  // The channel and the segment are the global set's. `progress` is raised whenever packets move.
  Messenger(const Channel& channel, const GpuLibraries& libraries, SharedSegment& segment,
            int descriptor, PendingRequests& pending, std::atomic<uint64_t>& progress);
  ~Messenger();

  // `set` is the topology of the request's process set.
  void submit(const hvdtf_request& given, Caller caller, const Topology& set);
  // Makes progress on the calling thread until is_done(), or for a short while.
  void progress_inline(const std::function<bool()>& is_done);
  void notice_cancellation();
  // Withdraws a set's unmatched requests and waits for the rest, so that its id can be used again.
  void remove_set(int id);
  // Fails every request that involves this rank, on the peers too.
  void leave();
  // Leaves, and waits for the peers' goodbyes.
  void stop();
  // Ends the thread. Until every rank has stopped, it must go on answering peers.
  void close();

 private:
  bool try_lock() { return !inbox_.is_held && !inbox_.is_held.exchange(true); }
  void progress_until(const std::function<bool()>& is_done);
  void unlock();
  void wake();
  bool has_work() const { return needs_thread_ || shm_.has_packets(); }
  bool needs_polling() const { return !has_failed_ && protocol_.needs_polling(); }
  // Returns whether it did anything.
  bool advance();
  void fail_everything();
  void run();

  const Topology& topology_;
  SharedSegment& segment_;
  PendingRequests& pending_;
  std::atomic<uint64_t>& progress_;
  ShmLink shm_;
  ShmLink::Inbox& inbox_;
  GpuMessages gpu_;

  std::mutex mutex_;  // guards these three
  Requests submitted_;
  uint64_t request_count_ = 0;
  bool is_closed_ = false;

  // These belong to the holder of the progress lock.
  Protocol protocol_;
  Clock::time_point last_activity_;
  bool has_failed_ = false;

  // Set after whatever calls for work, so the holder that clears it sees that.
  std::atomic<bool> needs_thread_{false};
  std::atomic<bool> has_cancellations_{false};               // see Engine::has_cancellations_
  std::atomic<int> removed_set_{-1};                         // published by has_cancellations_
  std::atomic<bool> is_leaving_{false}, is_closing_{false};  // published by needs_thread_
  // Follows the callbacks of all requests that leaving fails.
  std::atomic<bool> has_stopped_{false};
  std::thread thread_;
};

}  // namespace hvdtf
