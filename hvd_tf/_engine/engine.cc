#include "engine.h"

#include <pthread.h>

#include "collectives/collective.h"
#include "kernels/cpu.h"

namespace hvdtf {
namespace {

// Scripts and libraries look for these words.
constexpr char kShutDown[] = "Horovod has been shut down: ";
// The engine's thread spins through the gap between dependent ops, where a sleep and a wake-up
// would cost more than the sum.
constexpr Duration kSpin = 500us;
// How long a caller waits for the other ranks before it leaves its request to our thread.
constexpr Duration kInlineTimeout = 1ms;
// How long such a caller spins before it yields. It outlasts the spin of TensorFlow's idle
// threads, one of which may be holding up a peer.
constexpr Duration kSpinBeforeYield = 100us;
// The largest request that a caller runs inline, on one host and on several. For larger ones,
// overlapping with the caller's own work is worth more.
constexpr size_t kMostInlineBytes[] = {32 << 20, 64 << 10};

}  // namespace

Engine::Engine(const Channel& channel, const GpuExecutor::Libraries& gpu, SharedSegment& segment,
               PendingRequests& pending)
    : topology_(channel.topology),
      segment_(segment),
      table_(segment.table()),
      progress_lock_(table_.progress_lock(topology_.local_rank)),
      pending_(pending),
      queue_(topology_, table_, pending),
      leader_(topology_.is_leader() && topology_.host_count() > 1 ? new Leader(channel, table_)
                                                                  : nullptr),
      executor_(channel, gpu, segment, pending, queue_, leader_.get()) {
  thread_ = std::thread(&Engine::run, this);
}

Engine::~Engine() { stop(); }

void Engine::submit(const hvdtf_request& given, Caller caller) {
  std::unique_ptr<Request> request = pending_.blank();
  bool is_inline = false;
  try {
    request->assign(given, caller);
    kCollectiveFunctions[request->kind].prepare(*request, topology_);
    request->validate();
    if (request->on_gpu) executor_.gpu().mark_ready(*request);
    // The lock is taken before the request is asked for, so that the engine's thread sleeps on.
    is_inline = given.inline_progress && !request->on_gpu && !request->calls_python &&
                request->bytes() <= kMostInlineBytes[topology_.host_count() > 1] && try_lock();
    queue_.admit(request);
  } catch (const Error& error) {
    if (is_inline) unlock();
    bool is_about_job = error.status == HVDTF_ENDED;
    std::string message = is_about_job ? error.what() : text(request->title(), ": ", error.what());
    return request->done(request->context, error.status, message.c_str());
  } catch (...) {
    if (is_inline) unlock();
    throw;
  }
  if (is_inline) progress_until([&] { return pending_.empty(); });
}

void Engine::progress_inline(const std::function<bool()>& is_done) {
  for (auto end = Clock::now() + kInlineTimeout; !is_done() && Clock::now() < end; sched_yield()) {
    if (pending_.calls_python()) continue;
    if (try_lock()) return progress_until(is_done);
  }
}

void Engine::progress_until(const std::function<bool()>& is_done) {
  {
    ExactArithmetic exact;
    time_before_yielding = topology_.has_own_core ? kSpinBeforeYield : 0us;
    const auto start = Clock::now();
    while (!is_done() && !has_ended() && !pending_.calls_python() &&
           Clock::now() - start < kInlineTimeout) {
      if (!advance(true)) yield_after(start);
    }
  }
  unlock();
}

void Engine::unlock() {
  if (has_ended() || must_retry_withdrawal_ || (leader_ && leader_->has_keys()))
    needs_thread_ = true;
  progress_lock_.is_held = false;
  if (has_work()) progress_lock_.notify();
}

bool Engine::has_work() const {
  return table_.has_unread(log_position_) || needs_thread_ || has_cancellations_ ||
         table_.fault.raised() || (leader_ && leader_->has_missed_changes());
}

void Engine::notice_cancellation() {
  has_cancellations_ = true;
  progress_lock_.notify();
}

void Engine::leave() {
  try {
    table_.leave(topology_.rank);
  } catch (const Error& error) {
    segment_.raise(error.what());
  }
}

void Engine::stop() {
  if (!thread_.joinable()) return;
  leave();
  thread_.join();
}

bool Engine::advance(bool is_inline) try {
  if ((has_cancellations_ && has_cancellations_.exchange(false)) || must_retry_withdrawal_) {
    must_retry_withdrawal_ = queue_.withdraw_cancelled();
  }
  uint64_t position = log_position_;
  if (leader_ && !table_.has_unread(position)) leader_->negotiate();
  if (!table_.has_unread(position)) return false;
  NegotiationTable::Batch batch = table_.next_batch(position);
  if (is_inline && pending_.calls_python()) return false;  // the next call cuts the same batch
  log_position_ = position;
  if (!batch.matches.empty()) executor_.run(batch.matches);
  leaving_rank_ = batch.leaving_rank;
  return true;
} catch (const std::exception& error) {
  segment_.raise(topology_, error);
  return false;
}

Duration Engine::pause() const {
  return std::min<Duration>(must_retry_withdrawal_ ? 10ms : 1s, leader_ ? leader_->pause() : 1s);
}

void Engine::run() {
  pthread_setname_np(pthread_self(), "hvd_tf engine");
  ExactArithmetic exact;
  for (;;) {
    bool has_worked = false;
    Duration sleep = 100ms;
    if (try_lock()) {
      needs_thread_ = false;
      while (!has_ended() && advance(false)) {
        has_worked = true;
        executor_.gpu().let_requests_gather();
      }
      if (has_ended()) break;
      sleep = pause();
      progress_lock_.is_held = false;
    }
    if (sleep <= 0us) sched_yield();
    progress_lock_.event.wait([&] { return !progress_lock_.is_held && has_work(); },
                              has_worked ? kSpin : 0us, sleep);
  }
  const Error error(HVDTF_ENDED, kShutDown,
                    !leaving_rank_
                        ? table_.fault.message()
                        : topology_.describe(*leaving_rank_) +
                              (topology_.set_id ? " has left the process set."
                                                : " has finished or called shutdown().") +
                              " Every rank must run the same number of steps, or call join().");
  queue_.close(error);
  executor_.shut_down();
  pending_.fail_all(error.status, error.what());
}

}  // namespace hvdtf
