// The end of a join, once every rank has called it. Until then, see join_placeholders.h.

#include "collectives/collective.h"
#include "transport/metadata.h"

namespace hvdtf::join {

void prepare(Request&, const Topology&) {}

// Hosts that joined in one round took part in the same collectives, so any of them may be last.
void run(const Context& context, const Requests& requests) {
  const auto orders =
      gather_numbers(context.host, context.topology.size, {requests[0]->join_order});
  *requests[0]->answer = std::max_element(orders.begin(), orders.end()) - orders.begin();
  context.finish_all(requests);
}

}  // namespace hvdtf::join
