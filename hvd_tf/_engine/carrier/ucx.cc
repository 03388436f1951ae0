#include "carrier/ucx.h"

#include "util/polling.h"

namespace hvdtf {
namespace {

// A tag holds, from the top: the channel, the membership, our own tag, and the source.
constexpr int kSourceBits = 18, kTagBits = 4, kMembershipBits = 10;
constexpr ucx::Tag kEveryBit = ~ucx::Tag{0}, kAnySource = kEveryBit << kSourceBits;
constexpr ucx::RequestParams kDefaults;

bool is_request(void* result) {
  const auto number = reinterpret_cast<intptr_t>(result);
  return number > 0 || number < ucx::kLastError;
}

}  // namespace

Ucx::Ucx(const char* library, int membership)
    : api_(library),
      membership_(membership % (1 << kMembershipBits)),
      context_(nullptr, api_.ucp_cleanup),
      worker_(nullptr, api_.ucp_worker_destroy) {
  const ucx::ContextParams context_params;
  const ucx::WorkerParams worker_params;
  void *context = nullptr, *worker = nullptr, *address = nullptr;
  size_t bytes = 0;
  api_.check(api_.ucp_init_version(ucx::kMajor, ucx::kMinor, &context_params, nullptr, &context),
             "to start");
  context_.reset(context);
  api_.check(api_.ucp_worker_create(context, &worker_params, &worker), "to open the network");
  worker_.reset(worker);
  api_.check(api_.ucp_worker_get_address(worker, &address, &bytes), "to find its address");
  address_.assign(static_cast<char*>(address), bytes);
  api_.ucp_worker_release_address(worker, address);
}

Ucx::~Ucx() {
  const ucx::RequestParams force{ucx::RequestParams::kHasFlags, ucx::RequestParams::kForceClose};
  for (void* request : requests_) api_.ucp_request_cancel(worker_.get(), request);
  std::vector<void*> closings;
  for (void* each : endpoints_) {
    void* closing = each ? api_.ucp_ep_close_nbx(each, &force) : nullptr;
    if (is_request(closing)) closings.push_back(closing);
  }
  const auto deadline = Clock::now() + 1s;
  for (void* closing : closings) {
    poll_until([&] {
      api_.ucp_worker_progress(worker_.get());
      return api_.ucp_request_check_status(closing) != ucx::kInProgress || Clock::now() > deadline;
    });
    api_.ucp_request_free(closing);
  }
  for (void* request : requests_) api_.ucp_request_free(request);
}

void Ucx::set_peers(std::vector<std::string> addresses) {
  if (addresses.size() > 1 << kSourceBits) {
    throw Error(HVDTF_EXHAUSTED, "an elastic job has at most ", 1 << kSourceBits, " ranks");
  }
  peers_ = std::move(addresses);
  endpoints_.resize(peers_.size());
}

// The membership keeps out a rank of an earlier one that finds a port in use again.
ucx::Tag Ucx::full_tag(const Channel& channel, int source, int tag) const {
  return ((channel.comm << kMembershipBits | membership_) << kTagBits | tag) << kSourceBits |
         source;
}

void* Ucx::endpoint(int job_rank) {
  if (void* known = endpoints_[job_rank]) return known;
  ucx::EndpointParams params;
  params.address = peers_[job_rank].data();
  params.on_error = [](void*, void*, ucx::Status) {};  // the launcher tells every rank of a death
  void* made = nullptr;
  api_.check(api_.ucp_ep_create(worker_.get(), &params, &made), "to reach a peer");
  return endpoints_[job_rank] = made;
}

Carrier::Handle Ucx::track(void* result, const char* doing) {
  if (is_request(result)) return reinterpret_cast<Handle>(*requests_.insert(result).first);
  api_.check(reinterpret_cast<intptr_t>(result), doing);
  return 0;
}

Carrier::Handle Ucx::send(const Channel& channel, const void* data, size_t bytes, int rank,
                          int tag) {
  std::lock_guard<std::mutex> lock(mutex_);
  return track(api_.ucp_tag_send_nbx(endpoint(channel.topology.job_ranks[rank]), data, bytes,
                                     full_tag(channel, channel.topology.rank, tag), &kDefaults),
               "to send");
}

Carrier::Handle Ucx::receive(const Channel& channel, void* data, size_t bytes, int rank, int tag) {
  std::lock_guard<std::mutex> lock(mutex_);
  return track(api_.ucp_tag_recv_nbx(worker_.get(), data, bytes, full_tag(channel, rank, tag),
                                     kEveryBit, &kDefaults),
               "to receive");
}

bool Ucx::test(Handle& handle) {
  if (!handle) return true;
  void* request = reinterpret_cast<void*>(handle);
  std::lock_guard<std::mutex> lock(mutex_);
  if (api_.ucp_request_check_status(request) == ucx::kInProgress)
    api_.ucp_worker_progress(worker_.get());
  const ucx::Status status = api_.ucp_request_check_status(request);
  api_.check(status, "in a transfer");
  if (status == ucx::kInProgress) return false;
  requests_.erase(request);
  api_.ucp_request_free(request);
  return true;
}

int Ucx::probe(const Channel& channel, int tag) {
  std::lock_guard<std::mutex> lock(mutex_);
  api_.ucp_worker_progress(worker_.get());
  ucx::MessageInfo info;
  const bool has_arrived =
      api_.ucp_tag_probe_nb(worker_.get(), full_tag(channel, 0, tag), kAnySource, 0, &info);
  return has_arrived ? info.tag & ~kAnySource : -1;
}

void Ucx::cancel(Handle& handle) {
  std::lock_guard<std::mutex> lock(mutex_);
  if (handle) api_.ucp_request_cancel(worker_.get(), reinterpret_cast<void*>(handle));
}

}  // namespace hvdtf
