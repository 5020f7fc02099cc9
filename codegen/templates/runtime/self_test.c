#define _POSIX_C_SOURCE 200809L
#include "self_test.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

#include "vx_board.h"

enum { PASSED = 0, MISMATCH = 1, DRIVER_FAILED = 3, TIMED_RUNS = 10, TIMED_MS = 1000 };

static const vx_encoding reals = {VX_MODEL_FLOAT32, 1, 0};

static void report_crash(int number) {
  static const char line[] = "result:    FAIL: The NPU's driver crashed. Please report these lines.\n";
  (void)number;
  (void)!write(STDOUT_FILENO, line, sizeof line - 1);
  _exit(DRIVER_FAILED);
}

static int report_failure(void) {
  printf("result:    FAIL: %s\n", vx_model_error());
  return DRIVER_FAILED;
}

static void* allocate(size_t bytes) {
  void* memory = calloc(bytes + 1, 1);
  if (!memory) {
    puts("result:    FAIL: There is not enough memory.");
    exit(DRIVER_FAILED);
  }
  return memory;
}

static double now_ms(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return 1e3 * (double)time.tv_sec + 1e-6 * (double)time.tv_nsec;
}

static int ascending(const void* a, const void* b) {
  return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

static void* filled(const vx_model_tensor* tensor, const test_input* stored) {
  const vx_encoding plain = {tensor->type, 1, 0};
  const size_t width = vx_size_of(tensor->type);
  char* data = stored->values ? allocate(tensor->bytes) : NULL;
  for (size_t i = 0; data && i < tensor->bytes / width; ++i) {
    vx_convert(&stored->values[i % stored->count], reals, data + i * width, plain, 1);
  }
  return data;
}

static double distance(const test_check* check, const char* data) {
  const vx_encoding plain = {check->type, 1, 0};
  double sum = 0, counted = 0;
  for (size_t i = 0; i < check->count; ++i) {
    float got;
    if (!isfinite(check->values[i])) continue;
    vx_convert(data + i * check->stride * vx_size_of(check->type), plain, &got, reals, 1);
    sum += pow((double)got - check->values[i], 2);
    ++counted;
  }
  return isnan(sum) ? INFINITY : counted ? sqrt(sum / counted) : 0;
}

static int judge(vx_model* model, void* const* outputs) {
  int is_identical = 1;
  if (!the_test.check_count) {
    puts("result:    UNDECIDED: the model ran, but its outputs vary too much to judge. Compare them on your own data.");
    return MISMATCH;
  }
  for (const test_check* check = the_test.checks; check < the_test.checks + the_test.check_count; ++check) {
    void* inner = check->region < 0 ? NULL : allocate(check->bytes);
    const int failed = inner && vx_model_region_output(model, check->region, check->output, inner);
    const double error = distance(check, inner ? inner : outputs[check->output]);
    free(inner);
    if (failed) return report_failure();
    if (error > check->tolerance) {
      printf("result:    FAIL: '%s' is off by %.3g (root mean square), where %.3g is allowed. Do not trust this model "
             "here, and please report these lines.\n", check->name, error, check->tolerance);
      return MISMATCH;
    }
    is_identical &= error == 0;
  }
  printf("result:    PASS: %s what the %s gave\n", is_identical ? "identical to" : "close to", the_test.made_by);
  return PASSED;
}

static int run(vx_model* model, void* const* inputs, void* const* outputs, const vx_driver* driver) {
  double times[TIMED_RUNS], total = 0;
  int runs = 0, verdict = PASSED;
  while (runs < TIMED_RUNS && (runs < the_test.steps || total < TIMED_MS)) {
    const double started = now_ms();
    const int status = vx_model_run(model, (const void* const*)inputs, outputs);
    if (status && status != VX_MODEL_BAD_INPUT) return report_failure();
    total += times[runs++] = now_ms() - started;
    if (runs == the_test.steps) verdict = judge(model, outputs);
  }
  qsort(times, (size_t)runs, sizeof *times, ascending);
  printf("measured:  %.3f ms%s\n", times[runs / 2],
         driver->is_simulated ? " on the simulator, which says nothing about a chip" : "");
  return verdict;
}

static int test_model(vx_model* model, const vx_driver* driver) {
  const int inputs = vx_model_input_count(), count = inputs + vx_model_output_count();
  void** data = allocate((size_t)count * sizeof *data);
  for (int i = 0; i < count; ++i) {
    data[i] = i < inputs ? filled(vx_model_input(i), &the_test.inputs[i]) : allocate(vx_model_output(i - inputs)->bytes);
  }
  const int verdict = run(model, data, data + inputs, driver);
  for (int i = 0; i < count; ++i) free(data[i]);
  free(data);
  return verdict;
}

int self_test(void) {
  struct utsname machine;
  setvbuf(stdout, NULL, _IOLBF, 0);
  signal(SIGABRT, report_crash);
  signal(SIGBUS, report_crash);
  signal(SIGSEGV, report_crash);
  printf("tvm-vx self-test\nmodel:     %s\n", the_test.model);
  if (uname(&machine) == 0) printf("machine:   %s, %s %s\n", machine.machine, machine.sysname, machine.release);
  const vx_driver* driver = vx_board_open_driver();
  if (driver) {
    printf("driver:    %s%s\n", driver->version, driver->is_simulated ? " (the simulator)" : "");
    printf(driver->chip_id ? "chip id:   0x%X\n" : "chip id:   not told by the driver\n", driver->chip_id);
    if (driver->is_simulated && the_test.stand_in) printf("graph:     %s\n", the_test.stand_in);
  }
  vx_model* model = driver ? vx_model_create() : NULL;
  const int verdict = model ? test_model(model, driver) : report_failure();
  printf("estimate:  %s\n", the_test.estimate);
  vx_model_destroy(model);
  if (driver) vx_driver_close();
  return verdict;
}
