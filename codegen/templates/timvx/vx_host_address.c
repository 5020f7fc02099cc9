/* Part of the library of compiled CPU code, which TVM loads by the path that this address leads to. */
#include "vx_names.h"

const void* vx_host_address(void) {
  static const char here = 0;
  return &here;
}
