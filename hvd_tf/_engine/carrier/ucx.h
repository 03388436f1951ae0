#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <unordered_set>
#include <vector>

#include "carrier/channel.h"
#include "carrier/ucx_api.h"

namespace hvdtf {

// The carrier of one membership of an elastic job. Unlike MPI, UCX outlives a peer's death, and can
// be closed and opened again.
class Ucx final : public Carrier {
 public:
  Ucx(const char* library, int membership);
  // It may still write to the buffers of receives, so they must outlive it.
  ~Ucx() override;

  const std::string& address() const { return address_; }
  // By rank in the job. A connection is made at the first send.
  void set_peers(std::vector<std::string> addresses);

  Handle send(const Channel&, const void* data, size_t bytes, int rank, int tag) override;
  Handle receive(const Channel&, void* data, size_t bytes, int rank, int tag) override;
  bool test(Handle& request) override;
  int probe(const Channel&, int tag) override;
  void cancel(Handle& request) override;

 private:
  using Owner = std::unique_ptr<void, void (*)(void*)>;

  ucx::Tag full_tag(const Channel& channel, int source, int tag) const;
  void* endpoint(int job_rank);
  // 0 stands for an operation that has completed at once.
  Handle track(void* result, const char* doing);

  const ucx::Api api_;
  const int membership_;
  Owner context_, worker_;
  std::string address_;
  std::vector<std::string> peers_;
  std::mutex mutex_;  // for every call on the worker, and what follows
  std::vector<void*> endpoints_;
  std::unordered_set<void*> requests_;
};

}  // namespace hvdtf
