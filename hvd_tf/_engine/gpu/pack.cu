// Our kernels. scripts/build-kernels compiles them to pack.ptx, which is what ships.

#define HVDTF_DEVICE __attribute__((device, always_inline)) inline

HVDTF_DEVICE float float16_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

HVDTF_DEVICE unsigned short float_to_float16(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

#include "gpu/dot_kernel.h"

extern "C" __attribute__((global)) void hvdtf_pack(const hvdtf::pack_kernel::Table table) {
  hvdtf::pack_kernel::run_thread(table, __nvvm_read_ptx_sreg_ctaid_x(),
                                 __nvvm_read_ptx_sreg_tid_x());
}

extern "C" __attribute__((global)) void hvdtf_dots(const hvdtf::dot_kernel::Table table) {
  hvdtf::dot_kernel::run_thread(table, __nvvm_read_ptx_sreg_ctaid_x(),
                                __nvvm_read_ptx_sreg_tid_x());
}
