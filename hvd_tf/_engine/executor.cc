#include "executor.h"

#include "collectives/join_placeholders.h"
#include "request/signature.h"
#include "transport/metadata.h"
#include "transport/network/eager_allreduce.h"
#include "transport/network/network_transport.h"
#include "transport/shm/shm_transport.h"

namespace hvdtf {

std::unique_ptr<Transport> Executor::make_host_transport(const Channel& channel) {
  if (topology_.host_count() == 1) return std::make_unique<ShmTransport>(topology_, segment_);
  return std::make_unique<NetworkTransport>(channel, segment_, [this] {
    if (may_offer_ahead_) leader_->offer_ahead();
  });
}

Executor::Executor(const Channel& channel, const GpuExecutor::Libraries& libraries,
                   SharedSegment& segment, PendingRequests& pending, SubmissionQueue& queue,
                   Leader* leader)
    : topology_(channel.topology),
      segment_(segment),
      pending_(pending),
      queue_(queue),
      leader_(leader),
      host_(make_host_transport(channel)),
      gpu_(libraries, topology_, segment, *host_, pending) {}

void Executor::run(const std::vector<Match>& matches) {
  const uint64_t first_step = segment_.barrier.step();
  const auto now = pending_.recorder.is_on ? Clock::now() : Clock::time_point();
  Requests requests = queue_.claim(matches);
  std::optional<std::deque<Request>> placeholders;
  joined_.ranks.clear();
  // A rank joins only between batches, so it misses all of one or none of it.
  if (matches[0].has_absences()) {
    has_had_absences_ = true;
    placeholders = make_join_placeholders(*host_, topology_.size, requests, joined_);
  }

  Requests on_cpu, on_gpu;
  std::vector<Refusal> refusals;
  for (size_t i = 0; i < matches.size(); ++i) {
    Request* request = requests[i];
    request->number = keys_run_++;
    request->started = now;
    if (!matches[i].is_agreed() || (matches[i].has_absences() && request->needs_everyone)) {
      refusals.push_back({request, matches[i].is_agreed()});
    } else {
      (request->on_gpu ? on_gpu : on_cpu).push_back(request);
    }
  }
  if (!on_gpu.empty()) gpu_.run(on_gpu, joined_);
  // A refusal makes the ranks withdraw requests, which an open offer would hold back.
  may_offer_ahead_ = leader_ && refusals.empty();
  if (!on_cpu.empty()) run_on_cpu(on_cpu, matches[0].is_eager());
  may_offer_ahead_ = false;
  if (!refusals.empty()) refuse(refusals);
  // Empty tensors need no step, but the negotiation table needs a barrier between batches.
  if (segment_.barrier.step() == first_step) segment_.barrier.wait();
  queue_.release();
}

void Executor::run_on_cpu(const Requests& requests, bool is_eager) {
  const Context context{topology_, joined_, *host_, *host_, [this](Request& request) {
                          if (!has_joined()) pending_.finish(request);
                        }};
  if (!is_eager) return run_collectives(context, requests);
  eager_allreduce(topology_, segment_, requests, leader_ ? &leader_->eager_inputs() : nullptr);
  context.finish_all(requests);
}

// The error cancels the rest of each rank's step. Until every rank has withdrawn those requests,
// none may ask for more, or a quick rank's next step would meet a slow rank's abandoned one.
void Executor::refuse(const std::vector<Refusal>& refusals) {
  Texts reasons;
  for (const auto& [request, is_agreed] : refusals) {
    if (is_agreed) {
      const bool is_sharded = request->kind == HVDTF_REDUCE_SHARES ||
                              request->kind == HVDTF_GATHER_SHARES ||
                              request->kind == HVDTF_SHARE_MEMORY;
      reasons.push_back(text(
          "rank ", topology_.job_ranks[joined_.ranks[0]], " has called join(), and ",
          is_sharded ? "an optimizer with sharded=True" : "this collective", " needs every rank."));
      continue;
    }
    const std::string mine = has_joined() ? "" : describe(*request);
    reasons.push_back(
        explain_mismatch(gather_texts(*host_, topology_.size, mine), topology_.job_ranks));
  }
  queue_.hold();
  for (size_t i = 0; i < refusals.size() && !has_joined(); ++i) {
    pending_.fail(*refusals[i].request, HVDTF_MISMATCH, reasons[i]);
  }
  queue_.withdraw_cancelled();
  gather_numbers(*host_, topology_.size, {0});
}

void Executor::shut_down() {
  if (segment_.fault().raised()) {
    host_->abort();
    if (leader_) leader_->cancel();
  }
  gpu_.shut_down();
}

}  // namespace hvdtf
