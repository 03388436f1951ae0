// The few MPI calls that the engine makes, on whichever library mpi4py loaded.
#pragma once

#include <cstddef>
#include <cstdint>

#include "hvdtf.h"

namespace hvdtf {

class Mpi {
 public:
  // Wide enough for an int or a pointer. The 64-bit calling conventions pass both in a register.
  using Handle = uintptr_t;

  explicit Mpi(const hvdtf_mpi& handles);

  Handle send(const void* data, size_t bytes, int rank, int tag, Handle comm) const;
  Handle receive(void* data, size_t bytes, int rank, int tag, Handle comm) const;
  // Makes progress. Must not be called again on a request once it has returned true.
  bool test(Handle& request) const;
  // The source of a message with this tag that has arrived and has no receive yet, or -1.
  int probe(int tag, Handle comm) const;
  // Asks MPI to give up a receive. One that has begun to arrive goes on, so its buffer must stay.
  void cancel(Handle& request) const;
  // Runs the function at the start of MPI_Finalize, whoever calls that.
  void before_finalize(void (*function)()) const;
  bool finalized() const;
  void finalize() const;
  [[noreturn]] void abort(int status) const;

  const hvdtf_mpi handles;

 private:
  using Transfer = int (*)(const void*, int, Handle, int, int, Handle, Handle*);
  using Deleter = int (*)(Handle, int, void*, void*);
  using Copier = int (*)(Handle, int, void*, void*, void*, int*);

  void check(int code, const char* call) const;

  Transfer isend_;
  Transfer irecv_;
  int (*test_)(Handle*, int*, void*);
  int (*iprobe_)(int, int, Handle, int*, int*);
  int (*cancel_)(Handle*);
  int (*create_keyval_)(Copier, Deleter, int*, void*);
  int (*set_attr_)(Handle, int, void*);
  int (*error_string_)(int, char*, int*);
  int (*finalized_)(int*);
  int (*finalize_)();
  int (*abort_)(Handle, int);
};

}  // namespace hvdtf
