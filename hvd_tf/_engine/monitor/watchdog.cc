#include "monitor/watchdog.h"

#include <pthread.h>

#include "monitor/launcher_timeout.h"
#include "monitor/stall_report.h"
#include "util/buffer_pool.h"

namespace hvdtf {
namespace {

constexpr Duration kTick = 100ms;
// After a fatal error, the script has this long to report it and save its state.
constexpr double kGraceSeconds = 10;

}  // namespace

Watchdog::Watchdog(const Channel& channel, const hvdtf_config& config, SharedSegment& segment,
                   ProcessSetTable& process_sets, Abort abort)
    : channel_(channel),
      limits_(config),
      launcher_pid_(config.launcher_pid),
      abort_(std::move(abort)),
      segment_(segment),
      mailbox_(channel),
      waits_(process_sets),
      timeline_(channel.topology, mailbox_, process_sets.recorder),
      inspector_(channel.topology.rank == 0
                     ? new StallInspector(channel.topology, limits_, mailbox_, process_sets)
                     : nullptr),
      rank_zero_check_(channel.topology, limits_, mailbox_, segment, waits_),
      fault_relay_(channel.topology.rank, segment, process_sets, mailbox_),
      close_barrier_(channel.topology, mailbox_, inspector_.get()) {
  thread_ = std::thread([this] {
    pthread_setname_np(pthread_self(), "hvd_tf watchdog");
    while (!is_closing_) {
      tick();
      // Long messages move only while both ends poll.
      Duration pause = mailbox_.is_transferring() ? 5 * poll_interval(mailbox_.last_sent()) : kTick;
      event_.wait([&] { return is_closing_.load(); }, 0us, pause);
    }
  });
}

std::string Watchdog::close(bool is_exiting) {
  is_closing_ = true;
  event_.notify();
  thread_.join();
  tick();  // the last events of the timeline go first
  if (!abort_) return "";
  waits_.set_leaving(true);
  close_barrier_.arrive(is_exiting, now_);
  for (const auto start = Clock::now(); !close_barrier_.is_passed();) {
    tick();
    if (fault_relay_.has_relayed() && channel_.topology.size > 1)
      end_job(segment_.fault().message());
    std::this_thread::sleep_for(4 * poll_interval(std::max(start, mailbox_.last_sent())));
  }
  return close_barrier_.exiting_rank();
}

void Watchdog::tick() try {
  now_ = waits_.tick();
  for (const ControlMessage& message : mailbox_.receive()) dispatch(message);
  timeline_.tick();
  // Peers may be in the script's own MPI calls, where a fault cannot reach them.
  if (fault_relay_.tick(now_) > kGraceSeconds && channel_.topology.size > 1)
    end_job(segment_.fault().message());

  if (now_ < next_check_) return;
  next_check_ = now_ + limits_.period;
  BufferPool::instance().release_stale();
  if (inspector_) inspector_->update(0, waits_.status());
  if (auto reason = inspector_ ? inspector_->inspect(now_) : rank_zero_check_.inspect(now_))
    end_job(*reason);
} catch (const std::exception& error) {
  end_job(text(channel_.topology.describe(channel_.topology.rank),
               " has lost contact with its peers: ", error.what()));
}

void Watchdog::dispatch(const ControlMessage& message) {
  switch (message.kind) {
    case ControlMessage::kHello:
      return;
    case ControlMessage::kPoll:
      return rank_zero_check_.answer_poll(now_);
    case ControlMessage::kStatus:
      return inspector_->update(message.source, Status::decode(message.body));
    case ControlMessage::kFault:
      return segment_.raise(message.body);
    case ControlMessage::kRecord:
    case ControlMessage::kRecordAnswer:
    case ControlMessage::kEvents:
      return timeline_.read(message);
    case ControlMessage::kClosing:
    case ControlMessage::kRelease:
    case ControlMessage::kBye:
      return close_barrier_.read(message, now_);
  }
}

void Watchdog::end_job(const std::string& reason) {
  if (!abort_) return segment_.raise(reason);
  announce("ending the job: " + reason);
  if (launcher_pid_) end_launcher_after_timeout(launcher_pid_);
  abort_();
}

}  // namespace hvdtf
