#include "engine.h"

#include <pthread.h>

#include <cfenv>

#include "order/signature.h"

namespace hvdtf {
namespace {

// Scripts and libraries look for these words.
constexpr char kShutDown[] = "Horovod has been shut down: ";
constexpr char kCancelled[] = "cancelled before every rank had asked for it";
// Covers the gap between dependent ops, where a sleep and a wake-up would cost more than the sum.
constexpr Duration kSpin = 500us;

}  // namespace

Engine::Engine(const Channel& channel, const hvdtf_config& config, Host& host, Pending& pending)
    : topology_(channel.topology),
      host_(host),
      board_(host.board()),
      pending_(pending),
      pipeline_(channel, host),
      gpu_(config, pipeline_, pending) {
  if (topology_.is_leader() && topology_.host_count() > 1) leader_.emplace(channel, board_);
  thread_ = std::thread(&Engine::run, this);
}

Engine::~Engine() { stop(); }

void Engine::submit(const hvdtf_request& given) {
  std::unique_ptr<Request> request = pending_.blank();
  try {
    request->assign(given);
    request->validate(topology_.size);
    if (request->on_gpu) gpu_.mark_ready(*request);
    admit(request);
  } catch (const Error& error) {
    bool is_about_job = error.status == HVDTF_ENDED;
    std::string message = is_about_job ? error.what() : text(request->title(), ": ", error.what());
    request->done(request->context, error.status, message.c_str());
  }
}

// On failure the request stays with the caller.
void Engine::admit(std::unique_ptr<Request>& request) {
  const uint64_t hash = signature(*request);
  std::lock_guard<std::mutex> lock(mutex_);
  if (ended_) throw *ended_;
  if (request->cancelled()) throw Error(HVDTF_CANCELLED, kCancelled);
  const bool unnamed = request->name.empty();
  if (unnamed) request->name = "<unnamed call " + std::to_string(unnamed_calls_ + 1) + ">";
  const Key key = request->key = Key::of(request->name);
  Request& added = pending_.add(request);
  try {
    held_ ? held_->push_back(&added) : board_.ask(key, hash, added.ticket);
  } catch (...) {
    request = pending_.remove(key);
    throw;
  }
  unnamed_calls_ += unnamed;
}

void Engine::notice_cancellation() {
  has_cancellations_ = true;
  (leader_ ? board_.leader_bell : board_.log_bell).ring();
}

void Engine::stop() {
  if (!thread_.joinable()) return;
  try {
    board_.leave(topology_.rank);
  } catch (const Error& error) {
    host_.raise(error.what());
  }
  thread_.join();
}

void Engine::run() {
  pthread_setname_np(pthread_self(), "hvd_tf engine");
  std::fesetenv(FE_DFL_ENV);  // our creator may be flushing denormals
  try {
    int leaver = run_until_a_rank_leaves();
    end(Error(HVDTF_ENDED, kShutDown, topology_.describe(leaver),
              " has finished or called shutdown(). Every rank must run the same number of steps."));
  } catch (const std::exception& error) {
    host_.raise(topology_, error);
    end(Error(HVDTF_ENDED, kShutDown, board_.fault.message()));
  }
}

int Engine::run_until_a_rank_leaves() {
  for (bool retry = false;;) {
    board_.fault.check();
    if (has_cancellations_.exchange(false) || retry) retry = withdraw_cancelled();
    if (!board_.has_news(log_position_)) {
      wait_for_work(retry);
      continue;
    }
    Board::Batch batch = board_.next_batch(log_position_);
    if (!batch.matches.empty()) execute(batch.matches);
    if (batch.leaver) return *batch.leaver;
  }
}

void Engine::wait_for_work(bool retry_soon) {
  auto interrupted = [&] { return has_cancellations_ || board_.fault.raised(); };
  if (leader_) return leader_->negotiate(interrupted);
  board_.log_bell.wait([&] { return board_.has_news(log_position_) || interrupted(); },
                       retry_soon ? 0us : kSpin, retry_soon ? 10ms : 1s);
}

void Engine::execute(const std::vector<Match>& matches) {
  Requests allreduces[2], copies[2], mismatched;  // on the CPU, then on the GPU
  std::unique_lock<std::mutex> lock(mutex_);      // their submitters have let go of them
  for (const Match& match : matches) {
    Request* request = &pending_.at(match.key);
    request->ticket = 0;  // sweeps for cancellations must not touch it any more
    if (match.signature == Match::kDisagreed) {
      mismatched.push_back(request);
    } else {
      (request->kind == HVDTF_ALLREDUCE ? allreduces : copies)[request->on_gpu].push_back(request);
    }
  }
  lock.unlock();
  const uint64_t first_step = host_.step();
  if (!allreduces[1].empty() || !copies[1].empty()) gpu_.run(allreduces[1], copies[1]);
  if (!allreduces[0].empty()) run_allreduces(allreduces[0]);
  if (!copies[0].empty()) run_copies(copies[0]);
  if (!mismatched.empty()) refuse(mismatched);
  // Empty tensors need no step, but the board needs a barrier between batches.
  if (host_.step() == first_step) host_.finish_step();
}

void Engine::run_allreduces(const Requests& requests) {
  size_t next = 0, tensors_done = 0;
  allreduce(pipeline_, plan_reductions(requests, topology_.size), [&](size_t complete) {
    while (next < requests.size() && tensors_done + requests[next]->tensors.size() <= complete) {
      tensors_done += requests[next]->tensors.size();
      pending_.finish(*requests[next++]);
    }
  });
}

void Engine::run_copies(const Requests& requests) {
  spread(pipeline_, plan_parcels(requests, pipeline_));
  for (Request* request : requests) pending_.finish(*request);
}

// The error cancels the rest of each rank's step. Until every rank has withdrawn those requests,
// none may ask for more, or a quick rank's next step would meet a slow rank's abandoned one.
void Engine::refuse(const Requests& mismatched) {
  Texts reasons;
  for (Request* request : mismatched) {
    reasons.push_back(explain_mismatch(gather_texts(pipeline_, describe(*request))));
  }
  std::unique_lock<std::mutex> lock(mutex_);
  held_.emplace();
  lock.unlock();
  for (size_t i = 0; i < mismatched.size(); ++i) {
    pending_.fail(*mismatched[i], HVDTF_MISMATCH, reasons[i]);
  }
  withdraw_cancelled();
  gather_numbers(pipeline_, {0});

  lock.lock();
  for (Request* request : *held_) board_.ask(request->key, signature(*request), request->ticket);
  held_.reset();
  has_cancellations_ = true;  // sweeps pass over held requests
}

bool Engine::withdraw_cancelled() {
  Requests cancelled, withdrawn;
  bool retry = false;
  {
    std::lock_guard<std::mutex> lock(mutex_);
    pending_.for_each([&](Request& request) {
      if (request.ticket && request.cancelled()) cancelled.push_back(&request);
    });
    for (Request* request : cancelled) {
      auto outcome = board_.withdraw(request->key, signature(*request), request->ticket);
      if (outcome == Board::Withdrawal::kDone) withdrawn.push_back(request);
      retry |= outcome == Board::Withdrawal::kTryLater;
    }
  }
  for (Request* request : withdrawn) pending_.fail(*request, HVDTF_CANCELLED, kCancelled);
  return retry;
}

void Engine::end(const Error& error) {
  {
    std::lock_guard<std::mutex> lock(mutex_);
    ended_ = error;
  }
  gpu_.shut_down();
  pending_.fail_all(error.status, error.what());
}

}  // namespace hvdtf
