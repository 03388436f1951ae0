#pragma once

#include <dlfcn.h>

#include "util/error.h"

namespace hvdtf {

// A shared library opened at run time. It stays loaded for the life of the process.
class SharedLibrary {
 public:
  explicit SharedLibrary(const char* path) : handle_(dlopen(path, RTLD_LAZY | RTLD_LOCAL)) {
    if (!handle_) throw Error(HVDTF_INVALID, dlerror());
  }

  template <class Function>
  void bind(const char* name, Function& function) const {
    function = reinterpret_cast<Function>(dlsym(handle_, name));
    if (!function) throw Error(HVDTF_INVALID, dlerror());
  }

 private:
  void* handle_;
};

}  // namespace hvdtf
