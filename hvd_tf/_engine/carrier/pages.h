// Memory for the buffers that a carrier gets.
//
// An RDMA library may register them, and then keeps their whole pages out of forked children, for
// as long as it caches the registration. A data loader would crash on any heap object in such a
// page. So these buffers have pages of their own, which never go to the heap.
#pragma once

#include <sys/mman.h>

#include <new>
#include <vector>

namespace hvdtf {

inline void* map_pages(size_t bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  return pages;
}

// A base for the classes that are sent as they are.
struct OnOwnPages {
  static void* operator new(size_t bytes) { return map_pages(bytes); }
  static void operator delete(void* pages, size_t bytes) { munmap(pages, bytes); }
};

template <class T>
struct PageAllocator {
  using value_type = T;

  T* allocate(size_t count) { return static_cast<T*>(map_pages(count * sizeof(T))); }
  void deallocate(T* pages, size_t count) { munmap(pages, count * sizeof(T)); }
  bool operator==(const PageAllocator&) const { return true; }
  bool operator!=(const PageAllocator&) const { return false; }
};

using Pages = std::vector<char, PageAllocator<char>>;

}  // namespace hvdtf
