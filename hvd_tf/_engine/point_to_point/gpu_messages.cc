#include "point_to_point/gpu_messages.h"

#include <pthread.h>

namespace hvdtf {

GpuMessages::GpuMessages(const GpuLibraries& libraries, const Topology& topology,
                         SharedSegment& segment, PendingRequests& pending)
    : libraries_(libraries),
      topology_(topology),
      segment_(segment),
      pending_(pending),
      device_(libraries.cuda) {}

void GpuMessages::mark_allocation(Request& receive) {
  Device::Scope scope(*device_);
  receive.ready = device_->mark(receive.stream);
}

const std::string& GpuMessages::facts() {
  if (library_) return facts_;
  Device::Scope scope(*device_);
  const int rank = topology_.rank;
  return facts_ = library_.emplace(libraries_.nccl)
                      .facts(rank, topology_.hostnames[rank], device_->bus_id());
}

bool GpuMessages::can_use_nccl(int sender, const std::string& senders_facts) {
  if (sender == topology_.rank) return false;
  auto obstacle = NcclAvailability({senders_facts, facts()}, {sender, topology_.rank}).obstacle;
  if (!obstacle && !library_->api->can_send()) obstacle = "NCCL is older than 2.7";
  if (obstacle && !std::exchange(has_announced_, true)) {
    announce_staging(text("messages from rank ", sender, " to rank ", topology_.rank), *obstacle);
  }
  return !obstacle;
}

GpuMessages::Transfer GpuMessages::propose(Request& request, uint64_t number) {
  const int peer = request.peers[0];
  auto [place, is_new] = pairs_.try_emplace(peer);
  Pair& pair = place->second;
  if (is_new) {
    Communicator& communicator =
        pair.communicator.emplace(*library_->api, segment_.fault(), *libraries_.guard);
    Device::Scope scope(*device_);
    if (topology_.rank < peer) pair.id = communicator.make_id();
  }
  const int sender = request.kind == HVDTF_SEND ? topology_.rank : peer;
  auto turn = std::make_unique<LaunchOrder::Turn>(*libraries_.order, sender, number, *device_);
  return {&request, &pair, {turn->proposal(), pair.id}, std::move(turn)};
}

template <class Add>
void GpuMessages::hand_over(Add add) {
  if (!thread_.joinable()) thread_ = std::thread(&GpuMessages::run, this);
  {
    std::lock_guard<std::mutex> lock(mutex_);
    add();
  }
  changed_.notify_one();
}

void GpuMessages::launch(Transfer transfer, const Terms& peers_terms) {
  if (transfer.request->peers[0] < topology_.rank) transfer.terms.id = peers_terms.id;
  const LaunchOrder::Timestamp timestamp = transfer.turn->agree({peers_terms.proposal});
  ++transfer.pair->unfinished;
  hand_over([&] { transfers_.emplace(timestamp, std::move(transfer)); });
}

void GpuMessages::upload(Staged receive) {
  hand_over([&] { copies_.push_back(std::move(receive)); });
}

void GpuMessages::download(Request& send) {
  ++downloading_;
  hand_over([&] { copies_.push_back(Staged::of(send)); });
}

std::deque<GpuMessages::Staged> GpuMessages::take_downloads() {
  std::lock_guard<std::mutex> lock(mutex_);
  downloading_ -= downloads_.size();
  return std::exchange(downloads_, {});
}

// It waits for each message to end before it starts the next. The earliest unfinished turn of the
// whole job is then next on both of its ranks, so that cannot deadlock.
void GpuMessages::run() try {
  pthread_setname_np(pthread_self(), "hvd_tf gpu p2p");
  Device::Scope scope(*device_);
  for (;;) {
    std::unique_lock<std::mutex> lock(mutex_);
    auto has_work = [&] { return !copies_.empty() || !transfers_.empty(); };
    changed_.wait(lock, [&] { return is_stopping_ || has_work(); });
    if (!has_work()) return;
    lock.unlock();
    poll_until([&] { return segment_.fault().check(), run_next(); });
  }
} catch (const std::exception& error) {
  segment_.raise(topology_, error);
}

bool GpuMessages::run_next() {
  std::unique_lock<std::mutex> lock(mutex_);
  if (!transfers_.empty() && transfers_.begin()->second.turn->try_begin()) {
    Transfer transfer = std::move(transfers_.extract(transfers_.begin()).mapped());
    lock.unlock();
    return run_transfer(std::move(transfer)), true;
  }
  if (copies_.empty()) return false;
  Staged staged = std::move(copies_.front());
  copies_.pop_front();
  lock.unlock();
  return run_copy(std::move(staged)), true;
}

// A group holds one message, because NCCL needs the same groups on both ranks.
void GpuMessages::run_transfer(Transfer transfer) {
  Request& request = *transfer.request;
  const Tensor& tensor = request.tensors[0];
  const int own_place = topology_.rank > request.peers[0];
  Communicator& communicator = *transfer.pair->communicator;
  if (!communicator.is_connected()) communicator.connect(transfer.terms.id, 2, own_place, *device_);
  Alltoall both{std::vector<Alltoall::Block>(2), tensor.bytes};
  both.blocks[1 - own_place] = request.kind == HVDTF_SEND
                                   ? Alltoall::Block{tensor.input, tensor.bytes, nullptr, 0}
                                   : Alltoall::Block{nullptr, 0, tensor.output, tensor.bytes};
  device_->follow(request.ready);
  communicator.run(&both, 1, device_->stream);
  const bool ends_early = libraries_.may_finish_early && request.finished;
  const auto visible = ends_early ? pending_.keep_visible(request) : nullptr;
  if (ends_early) {
    libraries_.guard->launch(*device_);
    device_->record(request.finished);
    pending_.finish(request);
  }
  const Device::Event finished = device_->mark(device_->stream);
  transfer.turn->end_with(finished);
  transfer.turn.reset();
  device_->await(finished, [&] { communicator.check_health(); });
  communicator.check_health();  // NCCL's kernels also return when they fail
  --transfer.pair->unfinished;
  if (!ends_early) pending_.finish(request);
}

void GpuMessages::run_copy(Staged staged) {
  Request& request = *staged.request;
  const Tensor& tensor = request.tensors[0];
  // A copy of memory that isn't pinned waits inside the driver, where no fault could end the wait.
  device_->await(request.ready, [&] { segment_.fault().check(); });
  request.kind == HVDTF_SEND ? device_->copy(staged.bytes.get(), tensor.input, tensor.bytes)
                             : device_->copy(tensor.output, staged.bytes.get(), tensor.bytes);
  device_->await(device_->mark(device_->stream), [] {});  // the bytes must outlast the copy
  if (request.kind == HVDTF_RECV) return pending_.finish(request);
  std::lock_guard<std::mutex> lock(mutex_);
  downloads_.push_back(std::move(staged));
}

// Ending a communicator waits for the peer to do so too, so each gets a thread for that.
void GpuMessages::disconnect(int peer) {
  auto found = pairs_.find(peer);
  if (found == pairs_.end() || found->second.closed.valid()) return;
  Pair& pair = found->second;
  pair.closed = std::async(std::launch::async, &GpuMessages::close, this, std::ref(pair));
}

void GpuMessages::close(Pair& pair) try {
  poll_until([&] { return pair.unfinished == 0 || has_stopped_; });
  Device::Scope scope(*device_);
  if (segment_.fault().raised()) pair.communicator->abort();
  pair.communicator.reset();
} catch (const Error& error) {
  segment_.raise(topology_, error);
}

void GpuMessages::shut_down() try {
  const bool has_run = thread_.joinable();
  if (has_run) {
    hand_over([&] { is_stopping_ = true; });
    thread_.join();
    libraries_.order->retire(*device_);
  }
  has_stopped_ = true;
  for (auto& [peer, pair] : pairs_) disconnect(peer);
  for (auto& [peer, pair] : pairs_) pair.closed.wait();
  if (has_run && segment_.fault().raised()) device_->drain();
} catch (const Error& error) {
  segment_.raise(topology_, error);
}

}  // namespace hvdtf
