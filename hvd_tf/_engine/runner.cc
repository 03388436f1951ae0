#include "runner.h"

#include "move/adasum.h"
#include "move/stand_ins.h"
#include "order/signature.h"

namespace hvdtf {

void Runner::run(const std::vector<Match>& matches) {
  const uint64_t first_step = pipeline_.host.step();
  const auto now = pending_.recorder.is_on ? Clock::now() : Clock::time_point();
  Requests requests = desk_.claim(matches);
  std::deque<Request> stand_ins;
  pipeline_.absent.clear();
  // A rank joins only between batches, so it misses all of one or none of it.
  if (matches[0].has_absences()) stand_ins = meet_absent_ranks(pipeline_, requests);

  Batch batches[2];  // on the CPU, then on the GPU
  std::vector<Refusal> refusals;
  for (size_t i = 0; i < matches.size(); ++i) {
    Request* request = requests[i];
    request->number = keys_run_++;
    request->started = now;
    if (!matches[i].is_agreed() || (matches[i].has_absences() && request->needs_everyone)) {
      refusals.push_back({request, matches[i].is_agreed()});
    } else {
      batches[request->on_gpu].add(request);
    }
  }
  if (!batches[1].all.empty()) gpu.run(batches[1]);
  if (!batches[0].all.empty()) run_on_cpu(batches[0]);
  if (!refusals.empty()) refuse(refusals);
  // Empty tensors need no step, but the board needs a barrier between batches.
  if (pipeline_.host.step() == first_step) pipeline_.host.finish_step();
  desk_.release();
}

void Runner::finish(Request& request) {
  if (!has_joined()) pending_.finish(request);
}

void Runner::run_on_cpu(const Batch& batch) {
  const Topology& topology = pipeline_.topology;
  if (!batch.allreduces.empty()) run_allreduces(batch.allreduces);
  if (!batch.scatters.empty()) reducescatter(pipeline_, plan_reductions(batch.scatters, topology));
  for (const Reduction& each : plan_reductions(batch.adasums, topology)) adasum(pipeline_, each);
  if (!batch.copies.empty()) spread(pipeline_, plan_parcels(batch.copies, pipeline_));
  for (Request* request : batch.swaps) swap_blocks(pipeline_, plan_swap(*request, pipeline_));
  for (Request* request : batch.signals) {
    if (request->kind == HVDTF_JOIN) end_join(*request);
  }
  for (auto* each :
       {&batch.scatters, &batch.adasums, &batch.copies, &batch.swaps, &batch.signals}) {
    for (Request* request : *each) finish(*request);
  }
}

void Runner::run_allreduces(const Requests& requests) {
  size_t next = 0, tensors_done = 0;
  allreduce(pipeline_, plan_reductions(requests, pipeline_.topology), [&](size_t complete) {
    while (next < requests.size() && tensors_done + requests[next]->tensors.size() <= complete) {
      tensors_done += requests[next]->tensors.size();
      finish(*requests[next++]);
    }
  });
}

// The last to join is the one that has waited least, which needs no common clock.
void Runner::end_join(Request& join) {
  gather_numbers(pipeline_, {0});
  const uint64_t waited = (Clock::now() - join.called).count();
  std::vector<uint64_t> waits = gather_numbers(pipeline_, {waited});
  *join.answer = std::min_element(waits.begin(), waits.end()) - waits.begin();
}

// The error cancels the rest of each rank's step. Until every rank has withdrawn those requests,
// none may ask for more, or a quick rank's next step would meet a slow rank's abandoned one.
void Runner::refuse(const std::vector<Refusal>& refusals) {
  const std::vector<int>& job_ranks = pipeline_.topology.job_ranks;
  Texts reasons;
  for (const auto& [request, is_agreed] : refusals) {
    reasons.push_back(
        is_agreed
            ? text("rank ", job_ranks[pipeline_.absent[0]],
                   " has called join(), and this collective needs every rank.")
            : explain_mismatch(gather_texts(pipeline_, has_joined() ? "" : describe(*request)),
                               job_ranks));
  }
  desk_.hold();
  for (size_t i = 0; i < refusals.size() && !has_joined(); ++i) {
    pending_.fail(*refusals[i].request, HVDTF_MISMATCH, reasons[i]);
  }
  desk_.withdraw_cancelled();
  gather_numbers(pipeline_, {0});
}

}  // namespace hvdtf
