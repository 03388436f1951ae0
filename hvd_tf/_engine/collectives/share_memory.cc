#include "collectives/share_memory.h"

#include <unistd.h>

#include <mutex>
#include <unordered_map>

#include "collectives/collective.h"
#include "transport/metadata.h"
#include "util/error.h"
#include "util/shared_memory.h"

namespace hvdtf::share_memory {
namespace {

// Never destroyed, since frameworks free their tensors after static objects are gone.
struct Mappings {
  std::mutex mutex;
  std::unordered_map<void*, std::shared_ptr<char>> by_address;
}& mappings = *new Mappings;

size_t whole_pages(const Tensor& tensor) {
  const size_t page = sysconf(_SC_PAGESIZE);
  return std::max(page, (tensor.bytes + page - 1) / page * page);
}

// Runs an action on each rank, and throws on all if it failed on any.
void attempt_together(const Context& context, const std::function<void()>& action) {
  std::string mine;
  try {
    action();
  } catch (const Error& error) {
    mine = error.what();
  }
  const Texts problems = gather_texts(context.host, context.topology.size, mine);
  for (int rank = 0; rank < context.topology.size; ++rank) {
    if (problems[rank].empty()) continue;
    throw Error(HVDTF_ENDED, "sharded=True needs memory that a host's ranks share, but ",
                context.topology.describe(rank), " failed: ", problems[rank],
                ". Run a host's ranks as one user in one container, or drop sharded=True");
  }
}

}  // namespace

void prepare(Request& request, const Topology&) {
  if (request.on_gpu) throw Error(HVDTF_INVALID, "sharded=True cannot share a GPU's memory");
}

void run(const Context& context, const Requests& requests) {
  const Topology& topology = context.topology;
  size_t total = 0;
  for (Request* request : requests) {
    for (const Tensor& tensor : request->tensors) total += whole_pages(tensor);
  }
  std::optional<SharedMemory> memory;
  SharedMemory::Name name{};
  attempt_together(context, [&] {
    if (topology.is_leader()) name = memory.emplace(total).name();
  });
  const std::vector<uint64_t> names =
      gather_numbers(context.host, topology.size, {name.pid, name.descriptor, name.inode});

  std::vector<std::shared_ptr<char>> mapped;
  attempt_together(context, [&] {
    const uint64_t* leaders = &names[3 * topology.hosts[topology.host][0]];
    if (!memory) memory.emplace(SharedMemory::Name{leaders[0], leaders[1], leaders[2]});
    size_t offset = 0;
    for (Request* request : requests) {
      for (size_t i = 0; i < request->tensors.size(); ++i) {
        const size_t bytes = whole_pages(request->tensors[i]);
        mapped.push_back(memory->map(offset, bytes));
        request->receipt[i] = reinterpret_cast<intptr_t>(mapped.back().get());
        offset += bytes;
      }
    }
  });
  {
    std::lock_guard<std::mutex> lock(mappings.mutex);
    for (const std::shared_ptr<char>& each : mapped) mappings.by_address[each.get()] = each;
  }
  mapped.clear();
  context.finish_all(requests);
}

void release(void* address) {
  decltype(mappings.by_address)::node_type released;  // unmapped after the lock is free again
  std::lock_guard<std::mutex> lock(mappings.mutex);
  released = mappings.by_address.extract(address);
}

}  // namespace hvdtf::share_memory
