// The end of a join, once every rank has called it. Until then, see join_placeholders.h.

#include "collectives/collective.h"
#include "transport/metadata.h"

namespace hvdtf::join {

void prepare(Request& request, const Topology&) { request.called = Clock::now(); }

// The last rank to join is the one that has waited least, which needs no common clock.
void run(const Context& context, const Requests& requests) {
  const int size = context.topology.size;
  gather_numbers(context.host, size, {0});  // so that all ranks read their clocks together
  const uint64_t waited = (Clock::now() - requests[0]->called).count();
  const std::vector<uint64_t> waits = gather_numbers(context.host, size, {waited});
  *requests[0]->answer = std::min_element(waits.begin(), waits.end()) - waits.begin();
  context.finish_all(requests);
}

}  // namespace hvdtf::join
