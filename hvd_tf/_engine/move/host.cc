#include "move/host.h"

#include <sys/mman.h>

#include <cerrno>
#include <cstring>

namespace hvdtf {
namespace {

// Sized for the cache, and shrunk on large hosts to keep the segment under 32 MiB.
size_t chunk_bytes_for(int largest_host) {
  return std::min<size_t>(256 << 10, (8 << 20) / largest_host / 4096 * 4096);
}

}  // namespace

size_t Host::segment_bytes(int ranks_here, int largest_host) {
  return sizeof(Shared) + (kMostResults + ranks_here * kSlots) * chunk_bytes_for(largest_host);
}

Host::Host(const Topology& topology, int segment_fd)
    : ranks_(topology.local_size),
      results_(topology.host_count() > 1 ? kMostResults : 2),
      chunk_bytes_(chunk_bytes_for(topology.largest_host)),
      mapped_bytes_(segment_bytes(ranks_, topology.largest_host)) {
  if (topology.largest_host > kMaxRanksPerHost) {
    throw Error(HVDTF_EXHAUSTED, "a host has ", topology.largest_host, " ranks; the limit is ",
                kMaxRanksPerHost);
  }
  int flags = MAP_SHARED | MAP_POPULATE | (segment_fd < 0 ? MAP_ANONYMOUS : 0);
  void* memory = mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, flags, segment_fd, 0);
  if (memory == MAP_FAILED) {
    throw Error(HVDTF_EXHAUSTED, "cannot map ", mapped_bytes_,
                " bytes of shared memory: ", std::strerror(errno));
  }
  shared_ = static_cast<Shared*>(memory);
  buffers_ = reinterpret_cast<char*>(shared_ + 1);
  if (topology.is_leader()) board().set_up(ranks_, topology.host_count() > 1);
}

Host::~Host() { munmap(shared_, mapped_bytes_); }

void Host::finish_step() {
  uint64_t everyone = ++step_ * ranks_;
  if (++shared_->arrivals == everyone) return shared_->step_bell.ring();
  auto all_here = [&] { return shared_->arrivals >= everyone; };
  for (Duration spin = 1ms; !all_here(); spin = 0ms) {
    board().fault.check();
    shared_->step_bell.wait([&] { return all_here() || board().fault.raised(); }, spin, 1s);
  }
}

void Host::raise(const Topology& topology, const std::exception& error) {
  const char* cause = dynamic_cast<const std::bad_alloc*>(&error) ? "out of memory" : error.what();
  raise(text(topology.describe(topology.rank), " failed: ", cause));
}

void Host::raise(const std::string& message) {
  board().fault.raise(message);
  board().ring_everyone();
  shared_->step_bell.ring();
}

}  // namespace hvdtf
