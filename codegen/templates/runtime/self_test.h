/* The self-test: a stored input, what it should give, and a report of what it gives on this machine. */
#ifndef SELF_TEST_H_
#define SELF_TEST_H_

#include "vx_convert.h"

typedef struct {
  const float* values; /* Repeated to fill the input. NULL for state. */
  size_t count;
} test_input;

typedef struct {
  const char* name;
  int region; /* -1 for an output of the model. */
  int output;
  vx_model_type type;
  size_t bytes, stride, count;
  const float* values; /* Of every `stride`th element. */
  double tolerance;    /* For the root of the mean squared difference. */
} test_check;

typedef struct {
  const char *model, *estimate, *made_by;
  const char* stand_in; /* What to say on the simulator, if that does not run the board's own graphs. */
  int steps, check_count;
  const test_input* inputs;
  const test_check* checks;
} stored_test;

extern const stored_test the_test;

/* Prints the report, and returns the program's exit code. */
int self_test(void);

#endif /* SELF_TEST_H_ */
