#include "carrier/mpi.h"

#include <unistd.h>

#include <csignal>

#include "util/error.h"
#include "util/shared_library.h"

namespace hvdtf {

Mpi::Mpi(const hvdtf_mpi& handles) : handles(handles) {
  SharedLibrary library(handles.library);
  library.bind("MPI_Isend", isend_);
  library.bind("MPI_Irecv", irecv_);
  library.bind("MPI_Test", test_);
  library.bind("MPI_Iprobe", iprobe_);
  library.bind("MPI_Cancel", cancel_);
  library.bind("MPI_Comm_create_keyval", create_keyval_);
  library.bind("MPI_Comm_set_attr", set_attr_);
  library.bind("MPI_Error_string", error_string_);
  library.bind("MPI_Finalized", finalized_);
  library.bind("MPI_Finalize", finalize_);
  library.bind("MPI_Abort", abort_);
}

void Mpi::check(int code, const char* call) const {
  if (code == 0) return;
  char message[8192] = "";
  int length = 0;
  error_string_(code, message, &length);
  throw Error(HVDTF_ENDED, call, " failed: ", message);
}

Mpi::Handle Mpi::send(const Channel& channel, const void* data, size_t bytes, int rank, int tag) {
  Handle request = 0;
  check(isend_(data, static_cast<int>(bytes), handles.byte, rank, tag, channel.comm, &request),
        "MPI_Isend");
  return request;
}

Mpi::Handle Mpi::receive(const Channel& channel, void* data, size_t bytes, int rank, int tag) {
  Handle request = 0;
  check(irecv_(data, static_cast<int>(bytes), handles.byte, rank, tag, channel.comm, &request),
        "MPI_Irecv");
  return request;
}

bool Mpi::test(Handle& request) {
  int done = 0;
  uint64_t status[16];  // MPI_STATUS_IGNORE differs between libraries
  check(test_(&request, &done, status), "MPI_Test");
  return done;
}

int Mpi::probe(const Channel& channel, int tag) {
  int has_arrived = 0;
  alignas(8) int status[32];
  check(iprobe_(handles.any_source, tag, channel.comm, &has_arrived, status), "MPI_Iprobe");
  return has_arrived ? status[handles.source_index] : -1;
}

void Mpi::cancel(Handle& request) { cancel_(&request); }

void Mpi::before_finalize(void (*function)()) const {
  // The standard has MPI_Finalize delete the attributes of MPI_COMM_SELF before anything else.
  Copier never_copy = [](Handle, int, void*, void*, void*, int* copied) { return *copied = 0; };
  Deleter run = [](Handle, int, void* value, void*) {
    reinterpret_cast<void (*)()>(value)();
    return 0;
  };
  int key = 0;
  check(create_keyval_(never_copy, run, &key, nullptr), "MPI_Comm_create_keyval");
  check(set_attr_(handles.self, key, reinterpret_cast<void*>(function)), "MPI_Comm_set_attr");
}

bool Mpi::finalized() const {
  int flag = 0;
  finalized_(&flag);
  return flag;
}

void Mpi::finalize() const { finalize_(); }

void Mpi::abort(int status) const {
  usleep(100'000);  // lets mpirun forward our message first
  // MPI_Abort can itself hang, when the launcher is behind a broken link.
  std::signal(SIGALRM, SIG_DFL);
  alarm(2);
  if (!finalized()) abort_(handles.world, status);
  _exit(status);
}

}  // namespace hvdtf
