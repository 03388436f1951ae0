#pragma once

#include <cstdint>
#include <memory>

namespace hvdtf {

// Zeroed memory that the processes of a machine can map. It has no file in /dev/shm, so that
// folder's size doesn't matter, and it is freed with its last mapping. Failures throw.
class SharedMemory {
 public:
  // What another process needs to open it, for as long as its maker's object lives.
  struct Name {
    uint64_t pid;
    uint64_t descriptor;
    uint64_t inode;
  };

  explicit SharedMemory(size_t bytes);
  explicit SharedMemory(const Name& name);
  SharedMemory(const SharedMemory&) = delete;
  ~SharedMemory();

  Name name() const;
  // The offset is a multiple of the page size. The mapping may outlive this object.
  std::shared_ptr<char> map(size_t offset, size_t bytes) const;

 private:
  int descriptor_;
};

}  // namespace hvdtf
