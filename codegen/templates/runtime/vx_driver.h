/* Opening the NPU's driver, and saying in a sentence what is wrong when that fails. */
#ifndef VX_DRIVER_H_
#define VX_DRIVER_H_

#include <pthread.h>

#include "vx_convert.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  char version[80];
  unsigned chip_id; /* 0 if the driver does not tell. */
  int is_simulated;
  void* context; /* OpenVX's. */
} vx_driver;

/* What all the models in a program share. The number in its name changes with this layout. */
typedef struct {
  vx_driver driver;
  int users;
  size_t memory; /* What they need together, for a driver that sets it aside at its start. */
  pthread_mutex_t turn;
  long owner; /* The process that opened the driver. */
} vx_process;
extern vx_process vx_process_2;

enum { VX_ERROR_BYTES = 600 };

/* Every run of every model waits for its turn, since they share the driver. In a forked copy of a process that has
   the driver open, the first two fail and return 1. */
int vx_check_fork(void);
int vx_take_turn(void);
void vx_end_turn(void);

/* Keeps a sentence for the worse of `so_far` and this input, and returns that. `limits` may be NULL. */
vx_fitness vx_check_input(const vx_model_tensor* tensor, const void* data, const float* limits, vx_fitness so_far);

/* Returns NULL on failure. Each other result needs its vx_driver_close(). */
const vx_driver* vx_driver_open(void);
void vx_driver_close(void);

/* Keeps a sentence for vx_model_error(). This and the checks return 1 for a failure. */
int vx_fail(const char* format, ...) __attribute__((format(printf, 1, 2)));
int vx_check_device_node(const char* path, const char* module, const char* other_path);
int vx_check_chip(const vx_driver* driver, unsigned wanted, const char* target);
int vx_is_simulated(void);

/* Each kind of driver defines these two. */
int vx_driver_start(vx_driver* driver);
void vx_driver_stop(vx_driver* driver);

/* For the self-test: an output of a region's latest run, as the NPU stores it. */
int vx_model_region_output(vx_model* model, int region, int output, void* data);

#ifdef __cplusplus
}
#endif

#endif /* VX_DRIVER_H_ */
