#include "request/pending.h"

#include "util/error.h"
#include "util/limits.h"

namespace hvdtf {

std::unique_ptr<Request> PendingRequests::blank() {
  std::lock_guard<std::mutex> lock(mutex_);
  if (spares_.empty()) return std::make_unique<Request>();
  std::unique_ptr<Request> spare = std::move(spares_.back());
  spares_.pop_back();
  return spare;
}

Request& PendingRequests::add(std::unique_ptr<Request>& request) {
  request->submitted = clock_;
  if (recorder.is_on) request->called = Clock::now();
  std::lock_guard<std::mutex> lock(mutex_);
  if (requests_.size() == kMaxPending && !is_message(request->kind)) {
    throw Error(HVDTF_EXHAUSTED, "this rank already has ", kMaxPending,
                " collectives pending, which is the limit. Use the grouped forms.");
  }
  auto [place, added] = requests_.try_emplace(request->key);
  if (!added) {
    throw Error(HVDTF_INVALID, "a collective of this name is still pending on this rank. ",
                "Give collectives that run at the same time different names.");
  }
  place->second = std::move(request);
  ++count_;
  if (place->second->calls_python) ++python_count_;
  return *place->second;
}

Request& PendingRequests::at(const Key& key) {
  std::lock_guard<std::mutex> lock(mutex_);
  return *requests_.at(key);
}

bool PendingRequests::contains(const Key& key) {
  std::lock_guard<std::mutex> lock(mutex_);
  return requests_.count(key);
}

std::unique_ptr<Request> PendingRequests::extract(const Key& key) {
  std::unique_ptr<Request> request = std::move(requests_.extract(key).mapped());
  --count_;
  if (request->calls_python) --python_count_;
  return request;
}

std::unique_ptr<Request> PendingRequests::remove(const Key& key) {
  std::lock_guard<std::mutex> lock(mutex_);
  return extract(key);
}

void PendingRequests::finish(Request& request) {
  if (request.missing_memory > 0) {
    return fail(request, HVDTF_EXHAUSTED,
                text("out of memory for an output of ", request.missing_memory, " bytes"));
  }
  recorder.record(request);
  auto done = request.done;
  void* context = request.context;
  {
    std::lock_guard<std::mutex> lock(mutex_);
    std::unique_ptr<Request> owned = extract(request.key);
    request.ready.reset();  // under the lock, since for_each's visitors read it
    bool is_small = request.tensors.size() <= 2 && request.labels.size() <= 2;
    if (is_small && spares_.size() < 4096) spares_.push_back(std::move(owned));
  }
  done(context, HVDTF_OK, "");
}

std::shared_ptr<void> PendingRequests::keep_visible(const Request& request) {
  std::lock_guard<std::mutex> lock(mutex_);
  const auto copy = on_device_.emplace(on_device_.end());
  copy->name = request.name;
  copy->origin = request.origin;
  copy->kind = request.kind;
  copy->set = request.set;
  copy->root = request.root;
  copy->submitted = request.submitted;
  return {nullptr, [this, copy](void*) {
            std::lock_guard<std::mutex> lock(mutex_);
            on_device_.erase(copy);
          }};
}

void PendingRequests::fail(Request& request, hvdtf_status status, const std::string& reason) {
  std::string message = request.title() + ": " + reason;
  std::unique_ptr<Request> owned = remove(request.key);
  owned->done(owned->context, status, message.c_str());
}

void PendingRequests::fail_all(hvdtf_status status, const std::string& message) {
  decltype(requests_) failed;
  {
    std::lock_guard<std::mutex> lock(mutex_);
    failed.swap(requests_);
    count_ = python_count_ = 0;
  }
  for (auto& [key, request] : failed) request->done(request->context, status, message.c_str());
}

}  // namespace hvdtf
