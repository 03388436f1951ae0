#include "point_to_point/messenger.h"

#include <pthread.h>

namespace hvdtf {
namespace {

// An idle rank still looks this often for a fault, and for other hosts' withdrawals and goodbyes.
constexpr Duration kTick = 100ms;
// The thread spins for an answer for this long, since a wake-up costs more than a small message.
constexpr Duration kSpin = 200us;
// A rank that has a core keeps it this long after a packet: yielding may cost a whole time slice.
constexpr Duration kSpinBeforeYield = 100us;
// How long a caller makes progress before it leaves its request to the thread.
constexpr Duration kInlineTimeout = 1ms;
// So that an envelope fits in a packet.
constexpr size_t kMostDimensions = 256;

// Throws if this rank alone can tell that the request is wrong.
void prepare(Request& request, const Topology& set) {
  request.validate();
  if (request.tensors.size() != 1) throw Error(HVDTF_INVALID, "a message is one tensor");
  if (const size_t ndim = request.tensors[0].shape.size(); ndim > kMostDimensions) {
    throw Error(HVDTF_INVALID, "the tensor has ", ndim, " dimensions; the limit is ",
                kMostDimensions);
  }
  if (request.kind == HVDTF_RECV && request.root == HVDTF_ANY_SOURCE) {
    request.peers = set.job_ranks;
    if (set.size > 1) request.peers.erase(request.peers.begin() + set.rank);
  } else if (set.position_of(request.root) >= 0) {
    request.peers = {request.root};
  } else {
    throw Error(HVDTF_INVALID, set.set_id
                                   ? text("process set ", set.set_id, " does not hold that rank")
                                   : text("the ranks are 0 to ", set.size - 1));
  }
}

}  // namespace

Messenger::Messenger(const Channel& channel, const GpuLibraries& libraries, SharedSegment& segment,
                     int descriptor, PendingRequests& pending, std::atomic<uint64_t>& progress)
    : topology_(channel.topology),
      segment_(segment),
      pending_(pending),
      progress_(progress),
      shm_(topology_, descriptor,
           inboxes_offset(topology_.local_size, topology_.largest_host, topology_.host_count())),
      inbox_(shm_.own_inbox()),
      gpu_(libraries, topology_, segment, pending),
      protocol_(channel, shm_, gpu_, pending) {
  thread_ = std::thread(&Messenger::run, this);
}

Messenger::~Messenger() { close(); }

size_t Messenger::inboxes_offset(int ranks_here, int largest_host, int hosts) {
  const size_t page = sysconf(_SC_PAGESIZE);
  return (SharedSegment::bytes(ranks_here, largest_host, hosts > 1) + page - 1) / page * page;
}

void Messenger::submit(const hvdtf_request& given, Caller caller, const Topology& set) {
  std::unique_ptr<Request> request = pending_.blank();
  Key key;
  try {
    request->assign(given, caller);
    prepare(*request, set);
    if (request->on_gpu) gpu_.mark_ready(*request);
    std::lock_guard<std::mutex> lock(mutex_);
    segment_.fault().check();
    if (is_closed_) throw Error(HVDTF_ENDED, "this rank has called shutdown().");
    request->number = ++request_count_;
    key = request->key = {0, request->number};
    if (submitted_.size() == submitted_.capacity()) submitted_.reserve(2 * submitted_.size() + 8);
    submitted_.push_back(&pending_.add(request));  // cannot throw once the request is pending
  } catch (const Error& error) {
    const std::string message = text(request->title(), ": ", error.what());
    return request->done(request->context, error.status, message.c_str());
  }
  needs_thread_ = true;
  if (!try_lock()) return;  // the holder sees the flag when it unlocks
  advance();
  if (given.inline_progress) return progress_until([&] { return !pending_.contains(key); });
  unlock();
}

void Messenger::progress_inline(const std::function<bool()>& is_done) {
  for (auto end = Clock::now() + kInlineTimeout; !is_done() && Clock::now() < end; sched_yield()) {
    if (try_lock()) return progress_until(is_done);
  }
}

void Messenger::progress_until(const std::function<bool()>& is_done) {
  time_before_yielding = topology_.has_own_core ? kSpinBeforeYield : 0us;
  for (auto end = Clock::now() + kInlineTimeout; !is_done() && Clock::now() < end;) {
    if (!advance()) yield_after(last_activity_);
  }
  unlock();
}

void Messenger::unlock() {
  if (needs_polling()) needs_thread_ = true;
  inbox_.is_held = false;
  if (has_work()) inbox_.notify();
}

void Messenger::wake() {
  needs_thread_ = true;
  inbox_.notify();
}

void Messenger::notice_cancellation() {
  if (pending_.empty()) return;
  has_cancellations_ = true;
  wake();
}

void Messenger::remove_set(int id) {
  removed_set_ = id;
  poll_until([&] {
    bool has_any = false;
    pending_.for_each([&](const Request& request) { has_any |= request.set == id; });
    if (has_any) notice_cancellation();
    return !has_any;
  });
  removed_set_ = -1;
}

void Messenger::leave() {
  {
    std::lock_guard<std::mutex> lock(mutex_);
    is_closed_ = true;
  }
  is_leaving_ = true;
  wake();
}

void Messenger::stop() {
  leave();
  poll_until([&] { return has_stopped_.load(); });
}

void Messenger::close() {
  if (!thread_.joinable()) return;
  is_closing_ = true;
  leave();
  thread_.join();
}

bool Messenger::advance() try {
  if (needs_thread_) needs_thread_ = false;
  if (has_failed_) return false;
  segment_.fault().check();
  // Read before the queue, so that it holds every request that came before the rank left.
  const bool is_leaving = is_leaving_;
  Requests started;
  {
    std::lock_guard<std::mutex> lock(mutex_);
    if (!submitted_.empty()) started.swap(submitted_);
  }
  if (!started.empty()) inbox_.is_listening = true;
  if (has_cancellations_ && has_cancellations_.exchange(false)) protocol_.withdraw(removed_set_);
  for (Request* request : started) protocol_.start(*request);
  if (is_leaving) protocol_.leave();

  const bool has_moved = protocol_.progress();
  if (pending_.empty() && inbox_.is_listening) inbox_.is_listening = false;
  if (is_leaving && !has_stopped_ && protocol_.is_drained()) {
    gpu_.shut_down();
    segment_.fault().check();
    has_stopped_ = true;
  }
  if (!has_moved && started.empty()) return false;
  progress_ += has_moved;
  last_activity_ = Clock::now();
  return true;
} catch (const std::exception& error) {
  if (!segment_.fault().raised()) segment_.raise(topology_, error);
  fail_everything();
  return false;
}

void Messenger::fail_everything() {
  has_failed_ = true;
  protocol_.abandon();
  {
    std::lock_guard<std::mutex> lock(mutex_);
    is_closed_ = true;
  }
  // Another thread may have claimed the fault, and still be writing its message.
  for (auto end = Clock::now() + kTick; !segment_.fault().raised() && Clock::now() < end;) {
    sched_yield();
  }
  gpu_.shut_down();
  pending_.fail_all(HVDTF_ENDED, text("Horovod has been shut down: ", segment_.fault().message()));
  has_stopped_ = true;
}

void Messenger::run() {
  pthread_setname_np(pthread_self(), "hvd_tf messages");
  time_before_yielding = topology_.has_own_core ? kSpinBeforeYield : 0us;
  for (Clock::time_point active;;) {
    Duration spin = 0us, sleep = kTick;
    if (try_lock()) {
      const bool is_closing = is_closing_;
      while (advance()) spin = kSpin;
      if (has_failed_ || (is_closing && has_stopped_ && protocol_.is_drained())) return;
      if (pending_.empty()) spin = 0us;
      if (needs_polling()) {
        spin = 0us;
        sleep = Clock::now() - last_activity_ < kPollingSpin ? 0us : poll_interval(last_activity_);
      }
      active = last_activity_;
      inbox_.is_held = false;
    }
    if (sleep == 0us) yield_after(active);
    inbox_.event.wait([&] { return !inbox_.is_held && has_work(); }, spin, sleep);
  }
}

}  // namespace hvdtf
