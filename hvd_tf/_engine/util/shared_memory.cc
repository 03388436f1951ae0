#include "util/shared_memory.h"

#include <fcntl.h>
#include <linux/memfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "util/error.h"

namespace hvdtf {
namespace {

Error failure(const std::string& doing) {
  return Error(HVDTF_EXHAUSTED, "cannot ", doing, ": ", std::strerror(errno));
}

}  // namespace

// glibc has a wrapper only from 2.27.
SharedMemory::SharedMemory(size_t bytes)
    : descriptor_(syscall(SYS_memfd_create, "hvd_tf", MFD_CLOEXEC)) {
  if (descriptor_ >= 0 && ftruncate(descriptor_, bytes) == 0) return;
  const Error error = failure(text("make ", bytes, " bytes of shared memory"));
  close(descriptor_);
  throw error;
}

SharedMemory::SharedMemory(const Name& name) {
  const std::string path = text("/proc/", name.pid, "/fd/", name.descriptor);
  struct stat status;
  if (stat(path.c_str(), &status) != 0) throw failure("find " + path);
  // In another PID namespace, the same number is some other process.
  if (status.st_ino != name.inode) throw Error(HVDTF_EXHAUSTED, path, " is another process's file");
  descriptor_ = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor_ < 0) throw failure("open " + path);
}

SharedMemory::~SharedMemory() { close(descriptor_); }

SharedMemory::Name SharedMemory::name() const {
  struct stat status;
  if (fstat(descriptor_, &status) != 0) throw failure("inspect shared memory");
  return {uint64_t(getpid()), uint64_t(descriptor_), status.st_ino};
}

std::shared_ptr<char> SharedMemory::map(size_t offset, size_t bytes) const {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, offset);
  if (address == MAP_FAILED) throw failure(text("map ", bytes, " bytes of shared memory"));
  madvise(address, bytes, MADV_HUGEPAGE);
  return {static_cast<char*>(address), [bytes](char* mapped) { munmap(mapped, bytes); }};
}

}  // namespace hvdtf
