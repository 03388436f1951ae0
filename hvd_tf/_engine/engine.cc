#include "engine.h"

#include <pthread.h>

#include "move/cpu.h"

namespace hvdtf {
namespace {

// Scripts and libraries look for these words.
constexpr char kShutDown[] = "Horovod has been shut down: ";
// Covers the gap between dependent ops, where a sleep and a wake-up would cost more than the sum.
constexpr Duration kSpin = 500us;
// How long a caller waits for the other ranks before it leaves its request to our thread.
constexpr Duration kPatience = 1ms;
// Longer than an idle thread of TensorFlow spins, so that a peer behind one gets here in time.
constexpr Duration kHoldOnCore = 100us;
// Above these, on one host and on several, overlapping with the caller's work is worth more.
constexpr size_t kMostAttendedBytes[] = {32 << 20, 64 << 10};

}  // namespace

Engine::Engine(const Channel& channel, const Gpu::Libraries& gpu, Host& host, Pending& pending)
    : topology_(channel.topology),
      host_(host),
      board_(host.board()),
      doorbell_(board_.doorbell(topology_.local_rank)),
      pending_(pending),
      desk_(board_, pending),
      runner_(channel, gpu, host, pending, desk_) {
  if (topology_.is_leader() && topology_.host_count() > 1) leader_.emplace(channel, board_);
  thread_ = std::thread(&Engine::run, this);
}

Engine::~Engine() { stop(); }

void Engine::submit(const hvdtf_request& given, Caller caller) {
  std::unique_ptr<Request> request = pending_.blank();
  bool attends = false;
  try {
    request->assign(given, caller);
    request->validate(topology_);
    request->localize(topology_);
    if (request->on_gpu) runner_.gpu.mark_ready(*request);
    // Before asking, so that our own thread is not woken.
    attends = given.inline_progress && !request->on_gpu && !request->calls_python &&
              request->bytes() <= kMostAttendedBytes[topology_.host_count() > 1] && take_over();
    desk_.admit(request);
  } catch (const Error& error) {
    if (attends) hand_back();
    bool is_about_job = error.status == HVDTF_ENDED;
    std::string message = is_about_job ? error.what() : text(request->title(), ": ", error.what());
    return request->done(request->context, error.status, message.c_str());
  } catch (...) {
    if (attends) hand_back();
    throw;
  }
  if (attends) work_until([&] { return pending_.empty(); });
}

void Engine::attend(const std::function<bool()>& is_done) {
  for (auto end = Clock::now() + kPatience; !is_done() && Clock::now() < end; sched_yield()) {
    if (pending_.calls_python()) continue;
    if (take_over()) return work_until(is_done);
  }
}

void Engine::work_until(const std::function<bool()>& is_done) {
  {
    ExactArithmetic exact;
    time_before_yielding = topology_.has_own_core ? kHoldOnCore : 0us;
    const auto start = Clock::now();
    while (!is_done() && !has_ended() && !pending_.calls_python() &&
           Clock::now() - start < kPatience) {
      if (!advance(true)) yield_after(start);
    }
  }
  hand_back();
}

void Engine::hand_back() {
  if (has_ended() || must_retry_withdrawal_ || (leader_ && leader_->has_keys()))
    needs_thread_ = true;
  doorbell_.attended = false;
  if (has_work()) doorbell_.ring();
}

bool Engine::has_work() const {
  return board_.has_news(log_position_) || needs_thread_ || has_cancellations_ ||
         board_.fault.raised() || (leader_ && leader_->has_missed_changes());
}

void Engine::notice_cancellation() {
  has_cancellations_ = true;
  doorbell_.ring();
}

void Engine::leave() {
  try {
    board_.leave(topology_.rank);
  } catch (const Error& error) {
    host_.raise(error.what());
  }
}

void Engine::stop() {
  if (!thread_.joinable()) return;
  leave();
  thread_.join();
}

bool Engine::advance(bool is_inline) try {
  if ((has_cancellations_ && has_cancellations_.exchange(false)) || must_retry_withdrawal_) {
    must_retry_withdrawal_ = desk_.withdraw_cancelled();
  }
  uint64_t position = log_position_;
  if (leader_ && !board_.has_news(position)) leader_->negotiate();
  if (!board_.has_news(position)) return false;
  Board::Batch batch = board_.next_batch(position);
  if (is_inline && pending_.calls_python()) return false;  // the next call cuts the same batch
  log_position_ = position;
  if (!batch.matches.empty()) runner_.run(batch.matches);
  leaver_ = batch.leaver;
  return true;
} catch (const std::exception& error) {
  host_.raise(topology_, error);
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
    if (take_over()) {
      needs_thread_ = false;
      while (!has_ended() && advance(false)) has_worked = true;
      if (has_ended()) break;
      sleep = pause();
      doorbell_.attended = false;
    }
    if (sleep <= 0us) sched_yield();
    doorbell_.bell.wait([&] { return !doorbell_.attended && has_work(); }, has_worked ? kSpin : 0us,
                        sleep);
  }
  const Error error(HVDTF_ENDED, kShutDown,
                    !leaver_
                        ? board_.fault.message()
                        : topology_.describe(*leaver_) +
                              (topology_.set_id ? " has left the process set."
                                                : " has finished or called shutdown().") +
                              " Every rank must run the same number of steps, or call join().");
  desk_.close(error);
  runner_.gpu.shut_down();
  pending_.fail_all(error.status, error.what());
}

}  // namespace hvdtf
