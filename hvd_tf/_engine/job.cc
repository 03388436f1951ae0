#include "job.h"

namespace hvdtf {

Job::Job(const Mpi& mpi, const hvdtf_config& config)
    : mpi_(mpi),
      gpu_{config.cuda_library, config.nccl_library, config.pack_kernel},
      everyone_(std::make_shared<Membership>(mpi, config.everyone, gpu_, roster)),
      topology(everyone_->topology),
      machine_rank(config.local_rank),
      machine_size(config.local_size),
      watchdog({mpi, topology, config.watch_comm}, config, everyone_->host, roster) {
  roster.add(config.everyone, &everyone_->host, &everyone_->pending);
}

void Job::add_set(const hvdtf_set& set) {
  if (set.rank < 0) return roster.add(set, nullptr, nullptr);
  auto added = std::make_shared<Membership>(mpi_, set, gpu_, roster);
  roster.add(set, &added->host, &added->pending);
  std::lock_guard<std::mutex> lock(mutex_);
  subsets_[set.id] = added;
}

void Job::remove_set(int id) {
  std::shared_ptr<Membership> removed = membership(id);
  if (removed) {
    watchdog.set_leaving(true);
    removed->engine.stop();
    watchdog.set_leaving(false);
  }
  roster.remove(id);
  std::lock_guard<std::mutex> lock(mutex_);
  subsets_.erase(id);
}

std::shared_ptr<Job::Membership> Job::membership(int id) {
  if (id == 0) return everyone_;
  std::lock_guard<std::mutex> lock(mutex_);
  auto found = subsets_.find(id);
  return found == subsets_.end() ? nullptr : found->second;
}

std::vector<std::shared_ptr<Job::Membership>> Job::memberships() {
  std::vector<std::shared_ptr<Membership>> all{everyone_};
  std::lock_guard<std::mutex> lock(mutex_);
  for (auto& [id, subset] : subsets_) all.push_back(subset);
  return all;
}

void Job::submit(const hvdtf_request& request, Caller caller) {
  if (request.process_set == 0) return everyone_->engine.submit(request, caller);
  if (auto subset = membership(request.process_set)) return subset->engine.submit(request, caller);
  std::string message =
      text(kind_name(static_cast<hvdtf_kind>(request.kind)), " ",
           quote({request.key, request.key_bytes}), ": process set ", request.process_set,
           roster.size(request.process_set) ? text(" does not hold rank ", topology.rank)
                                            : " does not exist");
  request.done(request.context, HVDTF_INVALID, message.c_str());
}

void Job::attend(int set_id, const std::function<bool()>& is_done) {
  if (auto member = membership(set_id)) member->engine.attend(is_done);
}

void Job::notice_cancellation() {
  for (auto& member : memberships()) member->engine.notice_cancellation();
}

void Job::stop() {
  if (!running.exchange(false)) return;
  watchdog.set_leaving(true);
  const auto all = memberships();
  for (auto& member : all) member->engine.leave();
  for (auto& member : all) member->engine.stop();
  watchdog.set_leaving(false);
}

}  // namespace hvdtf
