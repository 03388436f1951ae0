// Stands between the engine and MPI, and counts what one communicator sends.

#include <cstdint>

extern "C" {

constexpr int kMostRanks = 256, kTags = 3;  // offers, and data on the way up and down

uintptr_t counted_comm;
uint64_t counts[kTags][kMostRanks][2];  // messages and bytes

int PMPI_Isend(const void*, int, uintptr_t, int, int, uintptr_t, void*);

int MPI_Isend(const void* data, int bytes, uintptr_t type, int rank, int tag, uintptr_t comm,
              void* request) {
  if (comm == counted_comm && tag < kTags) {
    counts[tag][rank][0] += 1;
    counts[tag][rank][1] += bytes;
  }
  return PMPI_Isend(data, bytes, type, rank, tag, comm, request);
}
}
