#define _POSIX_C_SOURCE 200809L
#include "vx_driver.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Each model's library has this, and the linker keeps one. */
__attribute__((weak, visibility("default"))) vx_process vx_process_2 = {.turn = PTHREAD_MUTEX_INITIALIZER};

static __thread char last_error[VX_ERROR_BYTES];

const char* vx_model_error(void) { return last_error; }

int vx_fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(last_error, sizeof last_error, format, arguments);
  va_end(arguments);
  return 1;
}

int vx_check_fork(void) {
  const long owner = __atomic_load_n(&vx_process_2.owner, __ATOMIC_RELAXED);
  if (owner && owner != (long)getpid()) {
    return vx_fail("This process was forked while its parent had a model, and cannot share the parent's driver. Fork "
                   "first, and create the model afterwards.");
  }
  return 0;
}

int vx_take_turn(void) { return vx_check_fork() || pthread_mutex_lock(&vx_process_2.turn); }

void vx_end_turn(void) { pthread_mutex_unlock(&vx_process_2.turn); }

vx_fitness vx_check_input(const vx_model_tensor* tensor, const void* data, const float* limits, vx_fitness so_far) {
  const vx_encoding plain = {tensor->type, 1, 0};
  if (!data || !limits) return so_far;
  const vx_fitness fitness = vx_fitness_of(data, plain, tensor->bytes / vx_size_of(tensor->type), limits);
  if (fitness <= so_far) return so_far;
  if (fitness == VX_HOLDS_NAN) {
    vx_fail("The input '%s' holds NaN, so the result is wrong. Clean the data.", tensor->name);
  } else {
    vx_fail("The input '%s' saturates the range of %.4g to %.4g that it was compiled for, so the result is wrong. Check "
            "its scaling, or calibrate on data like this.", tensor->name, (double)limits[0], (double)limits[1]);
  }
  return fitness;
}

int vx_is_simulated(void) { return getenv("VSIMULATOR_CONFIG") != NULL; }

/* Without its node a driver may end the process, and does not say why. */
int vx_check_device_node(const char* path, const char* module, const char* other_path) {
  if (vx_is_simulated() || access(path, R_OK | W_OK) == 0) return 0;
  if (access(path, F_OK) == 0) {
    return vx_fail("This user may not open the NPU's device node %s. Join its group, or run as root.", path);
  }
  return vx_fail("The NPU's device node %s is missing. Load its kernel driver with `modprobe %s`, or pass the node "
                 "into the container. If the board has %s, export C with the other --board-api.",
                 path, module, other_path);
}

int vx_check_chip(const vx_driver* driver, unsigned wanted, const char* target) {
  if (!driver->chip_id || driver->chip_id == wanted) return 0;
  return vx_fail("This is the wrong chip: its id is 0x%X, and the model was compiled for %s, whose id is 0x%X. "
                 "Compile it with the --target whose simulator id ends in 0X%X in `vxc targets`.",
                 driver->chip_id, target, wanted, driver->chip_id);
}

const vx_driver* vx_driver_open(void) {
  vx_driver* driver = &vx_process_2.driver;
  driver->is_simulated = vx_is_simulated();
  if (!vx_process_2.users && vx_driver_start(driver)) return NULL;
  ++vx_process_2.users;
  __atomic_store_n(&vx_process_2.owner, (long)getpid(), __ATOMIC_RELAXED);
  return driver;
}

void vx_driver_close(void) {
  if (--vx_process_2.users) return;
  vx_driver_stop(&vx_process_2.driver);
  __atomic_store_n(&vx_process_2.owner, 0, __ATOMIC_RELAXED);
}
