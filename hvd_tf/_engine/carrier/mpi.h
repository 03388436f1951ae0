// The few MPI calls that the engine makes, on whichever library mpi4py loaded.
#pragma once

#include "carrier/channel.h"
#include "hvdtf.h"

namespace hvdtf {

class Mpi final : public Carrier {
 public:
  explicit Mpi(const hvdtf_mpi& handles);

  Handle send(const Channel&, const void* data, size_t bytes, int rank, int tag) override;
  Handle receive(const Channel&, void* data, size_t bytes, int rank, int tag) override;
  bool test(Handle& request) override;
  int probe(const Channel&, int tag) override;
  void cancel(Handle& request) override;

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
