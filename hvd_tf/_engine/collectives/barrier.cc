#include "collectives/collective.h"

namespace hvdtf::barrier {

void prepare(Request&, const Topology&) {}

// A key is committed only once every rank has asked for it, so nothing is left to do.
void run(const Context& context, const Requests& requests) { context.finish_all(requests); }

}  // namespace hvdtf::barrier
