#pragma once

namespace hvdtf::share_memory {

// Unmaps what the collective gave this rank. It needs no running job.
void release(void* address);

}  // namespace hvdtf::share_memory
