#include "job.h"

#include <unistd.h>

namespace hvdtf {

Job::Job(Carrier& carrier, const hvdtf_config& config, Watchdog::Abort abort)
    : carrier_(carrier),
      gpu_{config.cuda_library, config.nccl_library, config.pack_kernel, !config.ucx_addresses},
      everyone_(std::make_shared<ProcessSet>(carrier, config.everyone, gpu_, process_sets)),
      topology(everyone_->topology),
      machine_rank(config.local_rank),
      machine_size(config.local_size),
      messenger({carrier, topology, config.everyone.comm}, gpu_, everyone_->segment,
                config.everyone.segment_fd, process_sets.messages, process_sets.message_progress),
      watchdog({carrier, topology, config.watch_comm}, config, everyone_->segment, process_sets,
               std::move(abort)) {
  process_sets.add(config.everyone, &everyone_->segment, &everyone_->pending);
}

void Job::add_set(const hvdtf_set& set) {
  if (set.rank < 0) return process_sets.add(set, nullptr, nullptr);
  auto added = std::make_shared<ProcessSet>(carrier_, set, gpu_, process_sets);
  // Messages of every set go through the global set's inboxes, so this file gives up its own.
  const Topology& members = added->topology;
  if (set.segment_fd >= 0) {
    std::ignore = ftruncate(
        set.segment_fd,
        Messenger::inboxes_offset(members.local_size, members.largest_host, members.host_count()));
  }
  process_sets.add(set, &added->segment, &added->pending);
  std::lock_guard<std::mutex> lock(mutex_);
  subsets_[set.id] = added;
}

void Job::remove_set(int id) {
  std::shared_ptr<ProcessSet> removed = own_set(id);
  if (removed) {
    watchdog.waits().set_leaving(true);
    removed->engine.stop();
    messenger.remove_set(id);
    watchdog.waits().set_leaving(false);
  }
  process_sets.remove(id);
  std::lock_guard<std::mutex> lock(mutex_);
  subsets_.erase(id);
  if (removed && removed->segment.fault().raised()) failed_.push_back(removed);
}

std::shared_ptr<Job::ProcessSet> Job::own_set(int id) {
  if (id == 0) return everyone_;
  std::lock_guard<std::mutex> lock(mutex_);
  auto found = subsets_.find(id);
  return found == subsets_.end() ? nullptr : found->second;
}

std::vector<std::shared_ptr<Job::ProcessSet>> Job::own_sets() {
  std::vector<std::shared_ptr<ProcessSet>> all{everyone_};
  std::lock_guard<std::mutex> lock(mutex_);
  for (auto& [id, subset] : subsets_) all.push_back(subset);
  return all;
}

// A rank without data is missing from its process sets too, so it joins in each of them. All their
// members join sooner or later, and the caller's request ends when the last of these does.
void Job::join(const hvdtf_request& request, Caller caller) {
  struct Joining {
    hvdtf_request whole;
    std::vector<int32_t> answers;  // of the subsets, which nobody reads
    std::mutex mutex;
    size_t remaining;
    int status;
    std::string message;
  };
  const auto sets = own_sets();
  if (sets.size() == 1) return everyone_->engine.submit(request, caller);
  auto* joining =
      new Joining{request, std::vector<int32_t>(sets.size()), {}, sets.size(), HVDTF_OK, {}};
  hvdtf_request part = request;
  part.context = joining;
  part.inline_progress = false;
  part.is_cancelled = nullptr;  // withdrawn from only some sets, the rank would be half joined
  part.done = [](void* context, int status, const char* message) {
    auto* self = static_cast<Joining*>(context);
    std::unique_lock<std::mutex> lock(self->mutex);
    if (status != HVDTF_OK && self->status == HVDTF_OK) {
      self->status = status;
      self->message = message;
    }
    if (--self->remaining) return;
    lock.unlock();
    self->whole.done(self->whole.context, self->status, self->message.c_str());
    delete self;
  };
  for (size_t i = 0; i < sets.size(); ++i) {
    part.answer = sets[i] == everyone_ ? request.answer : &joining->answers[i];
    sets[i]->engine.submit(part, caller);
  }
}

void Job::submit(const hvdtf_request& request, Caller caller) {
  auto submit_to = [&](ProcessSet& set) {
    is_message(request.kind) ? messenger.submit(request, caller, set.topology)
                             : set.engine.submit(request, caller);
  };
  if (request.kind == HVDTF_JOIN) return join(request, caller);
  if (request.process_set == 0) return submit_to(*everyone_);
  if (auto subset = own_set(request.process_set)) return submit_to(*subset);
  std::string message =
      text(kind_name(static_cast<hvdtf_kind>(request.kind)), " ",
           quote({request.key, request.key_bytes}), ": process set ", request.process_set,
           process_sets.size(request.process_set) ? text(" does not hold rank ", topology.rank)
                                                  : " does not exist");
  request.done(request.context, HVDTF_INVALID, message.c_str());
}

void Job::progress_inline(const hvdtf_request& request, const std::function<bool()>& is_done) {
  if (is_message(request.kind)) return messenger.progress_inline(is_done);
  if (auto set = own_set(request.process_set)) set->engine.progress_inline(is_done);
}

void Job::notice_cancellation() {
  for (auto& set : own_sets()) set->engine.notice_cancellation();
  messenger.notice_cancellation();
}

void Job::fail(const std::string& reason) {
  for (auto& set : own_sets()) set->segment.raise(reason);
}

void Job::stop() {
  if (!running.exchange(false)) return;
  watchdog.waits().set_leaving(true);
  const auto all = own_sets();
  messenger.leave();
  for (auto& set : all) set->engine.leave();
  for (auto& set : all) set->engine.stop();
  messenger.stop();
  watchdog.waits().set_leaving(false);
}

}  // namespace hvdtf
