/* Starting OpenVX, and asking it what it runs on. */
#define _POSIX_C_SOURCE 200809L
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vx_driver.h"

/* Declared here, since an install of TIM-VX may come without OpenVX's headers. */
void* vxCreateContext(void);
int32_t vxGetStatus(void* reference);
int32_t vxQueryHardwareCaps(void* context, void* answer, size_t size);
int32_t vxReleaseContext(void** context);

static FILE* open_loaded_library(const char* name) {
  FILE *maps = fopen("/proc/self/maps", "r"), *library = NULL;
  char line[1024];
  while (maps && !library && fgets(line, sizeof line, maps)) {
    line[strcspn(line, "\n")] = '\0';
    if (strstr(line, name)) library = fopen(strchr(line, '/'), "rb");
  }
  if (maps) fclose(maps);
  return library;
}

/* No call gives the vendor's version number, but a library holds it as text. */
static void read_version(vx_driver* driver) {
  static const char mark[] = "$VERSION$";
  char number[41] = "of unknown version";
  FILE* library = open_loaded_library("/libGAL.");
  for (int matched = 0, byte; library && (byte = getc_unlocked(library)) != EOF;) {
    matched = byte == mark[matched] ? matched + 1 : byte == mark[0];
    if (mark[matched]) continue;
    if (fscanf(library, "%40[0-9A-Za-z.:_]", number) == 1) break;
    matched = 0;
  }
  if (library) fclose(library);
  snprintf(driver->version, sizeof driver->version, "OpenVX %s", number);
}

int vx_driver_start(vx_driver* driver) {
  const char* android = "/dev/graphics/galcore";
  uint32_t words[16] = {0};
  if (vx_check_device_node(access(android, F_OK) ? "/dev/galcore" : android, "galcore", "/dev/vipcore")) return 1;
  read_version(driver);
  driver->context = vxCreateContext();
  if (!driver->context || vxGetStatus(driver->context)) {
    return vx_fail("%s did not start. Its libraries have to be of the same version as galcore.", driver->version);
  }
  /* The answer has four words or five, by the driver's age, and the driver insists on its own size. */
  if (!vxQueryHardwareCaps(driver->context, words, 20) || !vxQueryHardwareCaps(driver->context, words, 16)) {
    driver->chip_id = words[1];
  }
  return 0;
}

void vx_driver_stop(vx_driver* driver) { vxReleaseContext(&driver->context); }
