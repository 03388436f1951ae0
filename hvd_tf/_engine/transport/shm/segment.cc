#include "transport/shm/segment.h"

#include <sys/mman.h>

#include <cerrno>
#include <cstring>

namespace hvdtf {

size_t SharedSegment::bytes(int ranks_here, int largest_host, bool has_other_hosts) {
  return sizeof(Header) +
         ChunkBuffers(nullptr, ranks_here, largest_host, has_other_hosts).total_bytes();
}

auto SharedSegment::map(const Topology& topology, int descriptor)
    -> std::unique_ptr<Header, Unmap> {
  if (topology.largest_host > kMaxRanksPerHost) {
    throw Error(HVDTF_EXHAUSTED, "a host has ", topology.largest_host, " ranks; the limit is ",
                kMaxRanksPerHost);
  }
  const size_t size = bytes(topology.local_size, topology.largest_host, topology.host_count() > 1);
  const int flags = MAP_SHARED | MAP_POPULATE | (descriptor < 0 ? MAP_ANONYMOUS : 0);
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  if (memory == MAP_FAILED) {
    throw Error(HVDTF_EXHAUSTED, "cannot map ", size,
                " bytes of shared memory: ", std::strerror(errno));
  }
  return {static_cast<Header*>(memory), {size}};
}

void SharedSegment::Unmap::operator()(Header* header) const { munmap(header, bytes); }

SharedSegment::SharedSegment(const Topology& topology, int descriptor)
    : header_(map(topology, descriptor)),
      barrier(header_->barrier, topology.local_size, fault()),
      buffers(reinterpret_cast<char*>(header_.get() + 1), topology.local_size,
              topology.largest_host, topology.host_count() > 1) {
  if (topology.is_leader()) table().set_up(topology.local_size, topology.host_count() > 1);
}

void SharedSegment::raise(const Topology& topology, const std::exception& error) {
  const char* cause = dynamic_cast<const std::bad_alloc*>(&error) ? "out of memory" : error.what();
  raise(text(topology.describe(topology.rank), " failed: ", cause));
}

void SharedSegment::raise(const std::string& message) {
  table().fault.raise(message);
  table().notify_all();
  barrier.interrupt();
}

}  // namespace hvdtf
