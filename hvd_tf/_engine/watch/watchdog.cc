#include "watch/watchdog.h"

#include <pthread.h>

#include "move/pool.h"
#include "watch/reaper.h"
#include "watch/report.h"

namespace hvdtf {
namespace {

constexpr Duration kTick = 100ms;
// After a fatal error, the script has this long to report it and save its state.
constexpr double kGraceSeconds = 10;

}  // namespace

Watchdog::Watchdog(const Channel& channel, const hvdtf_config& config, Host& host, Roster& roster)
    : channel_(channel),
      patience_(config),
      launcher_pid_(config.launcher_pid),
      host_(host),
      roster_(roster),
      mailbox_(channel),
      timeline_(channel.topology, mailbox_, roster.recorder),
      last_tick_(Clock::now()),
      last_letter_(last_tick_) {
  if (channel.topology.rank == 0) judge_.emplace(channel.topology, patience_, mailbox_, roster_);
  thread_ = std::thread([this] {
    pthread_setname_np(pthread_self(), "hvd_tf watchdog");
    while (!handing_over_) {
      tick();
      // Long letters move only while both ends poll.
      Duration pause = mailbox_.is_transferring() ? 5 * poll_interval(last_letter_) : kTick;
      bell_.wait([&] { return handing_over_.load(); }, 0us, pause);
    }
  });
}

std::string Watchdog::close(bool exiting) {
  handing_over_ = true;
  bell_.ring();
  thread_.join();
  tick();  // the last events of the timeline go first
  set_leaving(true);
  std::string exiter = exiting ? channel_.topology.describe(channel_.topology.rank) : "";
  judge_ ? note_closing(exiter) : tell_rank_zero(Letter::kClosing, exiter);
  for (last_letter_ = Clock::now(); !released_ || !mailbox_.is_finished();) {
    tick();
    if (fault_seen_ && channel_.topology.size > 1) end_job(host_.board().fault.message());
    std::this_thread::sleep_for(4 * poll_interval(last_letter_));
  }
  return exiter_;
}

void Watchdog::tick() try {
  auto real_now = Clock::now();
  now_ += std::min(std::chrono::duration<double>(real_now - last_tick_).count(), 0.5);
  last_tick_ = real_now;
  roster_.clock = now_;
  uint64_t steps = 0;
  roster_.for_each([&](int, Host& host, Pending&) { steps += host.step(); });
  if (steps != last_step_) last_step_ = steps, last_progress_ = now_;

  for (Letter& letter : mailbox_.receive()) read(std::move(letter));
  if (!released_) timeline_.tick();
  pass_on_fault();
  if (now_ < next_check_) return;
  next_check_ = now_ + patience_.period;
  Pool::instance().release_stale();
  if (!judge_) return watch_rank_zero();
  judge_->hear(0, status());
  if (auto reason = judge_->deliberate(now_)) end_job(*reason);
} catch (const std::exception& error) {
  end_job(text(channel_.topology.describe(channel_.topology.rank),
               " has lost contact with its peers: ", error.what()));
}

void Watchdog::read(Letter letter) {
  switch (letter.kind) {
    case Letter::kHello:
      return;
    case Letter::kPoll:
      last_poll_ = now_;
      unanswered_since_.reset();
      return tell_rank_zero(Letter::kStatus, status().encode());
    case Letter::kStatus:
      return judge_->hear(letter.source, Status::decode(letter.body));
    case Letter::kFault:
      return host_.raise(letter.body);
    case Letter::kRecord:
    case Letter::kRecordAnswer:
    case Letter::kEvents:
      return timeline_.read(letter);
    case Letter::kClosing:
      return note_closing(letter.body);
    case Letter::kRelease:
      exiter_ = letter.body;
      tell_rank_zero(Letter::kBye, "");
      released_ = true;
      return;
    case Letter::kBye:
      return judge_->hear_bye(letter.source);
  }
}

void Watchdog::tell_rank_zero(Letter::Kind kind, std::string body) {
  if (released_) return;
  mailbox_.send(0, kind, std::move(body));
  if (kind != Letter::kStatus) last_letter_ = Clock::now();
}

void Watchdog::note_closing(const std::string& exiter) {
  if (exiter_.empty()) exiter_ = exiter;
  if (++closing_ranks_ < channel_.topology.size) return;
  judge_->release(exiter_, now_);
  released_ = true;
  last_letter_ = Clock::now();
}

void Watchdog::pass_on_fault() {
  const Fault& fault = host_.board().fault;
  roster_.for_each([&](int, Host& host, Pending&) {
    const Fault& other = host.board().fault;
    if (other.raised() && !fault.raised()) host_.raise(other.message());
    if (fault.raised() && !other.raised()) host.raise(fault.message());
  });
  if (!fault.raised()) return;
  if (!fault_seen_) {
    fault_seen_ = now_;
    if (judge_ && !released_) mailbox_.send_to_others(Letter::kFault, fault.message());
    if (!judge_) tell_rank_zero(Letter::kFault, fault.message());
  }
  // Peers may be in the script's own MPI calls, where the error cannot reach them.
  if (now_ - *fault_seen_ > kGraceSeconds && channel_.topology.size > 1) end_job(fault.message());
}

// Rank 0 polls for as long as anyone waits, so its silence can be told from here.
void Watchdog::watch_rank_zero() {
  Status::Times mine = times();
  double waited = std::max(mine.waited, mine.leaving);
  if (waited < patience_.suspicion) return unanswered_since_.reset();
  if (!unanswered_since_ && now_ - last_poll_ > 2 * patience_.period) {
    unanswered_since_ = now_;
    tell_rank_zero(Letter::kStatus, status().encode());
  }
  double silent_for = now_ - unanswered_since_.value_or(now_);
  if (silent_for < patience_.silence) return;
  std::string silence = report_silence(channel_.topology, {0});
  if (waited >= patience_.report && host_.is_first_to_report()) {
    announce(text("stalled for ", std::lround(waited), " s. ", silence));
  }
  if (patience_.gives_up_on_silence(waited, silent_for)) end_job(silence);
}

Status::Times Watchdog::times() {
  double oldest = now_, leaving_since = leaving_since_;
  roster_.for_each_request([&](int, const Request& request) {
    // A joined rank is not kept waiting while the others train.
    double since = std::max(request.submitted, request.kind == HVDTF_JOIN ? last_progress_ : 0);
    oldest = std::min(oldest, since);
  });
  return {now_ - oldest, now_ - std::max(oldest, last_progress_),
          leaving_since < 0 ? 0 : now_ - leaving_since};
}

Status Watchdog::status() {
  std::multimap<double, Status::Wait> by_age;
  roster_.for_each_request([&](int set, const Request& request) {
    by_age.insert(
        {request.submitted, {kind_name(request.kind), request.name, request.origin, set}});
  });
  Status result{times(), {}};
  for (auto& [submitted, wait] : by_age) result.waits.push_back(std::move(wait));
  return result;
}

void Watchdog::end_job(const std::string& reason) {
  announce("ending the job: " + reason);
  if (launcher_pid_) end_if_it_lingers(launcher_pid_);
  channel_.mpi.abort(1);
}

}  // namespace hvdtf
