/* A model that has been created, for the library's own files. */
#ifndef VX_INSTANCE_H_
#define VX_INSTANCE_H_

#include "vx_program.h"

/* One axis: the picture's pixels from `start` on, `length` of them, lie at `at` on the canvas and cover `placed`. */
typedef struct {
  int start, length;
  double at, placed;
  int picture, canvas;
} vx_span;

typedef struct {
  vx_span axes[2]; /* Across, and down. */
  int is_known;
} vx_placement;

/* The call and the slot of a graph whose buffer is the host's too. */
typedef struct {
  const vx_call* call;
  int slot;
} vx_loan;

typedef struct {
  void* waiting; /* Takes the input while a run reads the last one. */
  int is_waiting, was_given;
  int is_set, is_in_its_graphs; /* It was set once; and every graph that reads it has it. */
} vx_next_input;

typedef enum { VX_IDLE, VX_STARTED, VX_FINISHED, VX_CLOSING } vx_phase;

struct vx_model {
  const vx_driver* driver;
  vx_board_graph** graphs;
  void** values;
  vx_loan* loans; /* For each value. */
  void* plain;    /* Room for state whose two ends differ in format, as the caller would see it. */
  void* stream;   /* What a stream of sound keeps between its steps. */
  uint64_t drawn; /* How many random numbers it has used. */
  int is_spoilt;  /* Its state is unknown, until a reset succeeds. */

  pthread_mutex_t own; /* Guards the rest. It is taken before the driver's turn. */
  vx_next_input* next;
  vx_placement next_placed, placed;
  int is_lending, has_outputs;

  /* The thread that sees a started run through. */
  pthread_t worker;
  pthread_cond_t changed;
  vx_phase phase;
  int has_worker, status;
  char failure[VX_ERROR_BYTES];
};

/* Every call of the API lies between these two. As elsewhere, 1 is a failure. */
int vx_enter(vx_model* model);
static inline int vx_leave(vx_model* model, int status) {
  pthread_mutex_unlock(&model->own);
  return status;
}

static inline int vx_check_idle(const vx_model* model) {
  return model->phase != VX_IDLE && vx_fail("A run has been started. Wait for it first.");
}

int vx_is_state(int input);
int vx_is_next_state(int output);
int vx_runs_once(int region);

/* Gives an input that stands for a random operator its next value. */
void vx_draw_noise(vx_model* model, int input);

/* Runs the program on the inputs as they lie, and carries the state. It waits for the driver's turn. */
int vx_run_in_place(vx_model* model);

/* vx_model_run(), for a caller that has entered. */
int vx_run_copying(vx_model* model, const void* const* inputs, void* const* outputs);

/* Where an input of the next run goes, or NULL. */
void* vx_input_room(vx_model* model, int input);

/* Checks that every input was given, and puts those that waited in their places. */
int vx_ready_inputs(vx_model* model);

void vx_end_worker(vx_model* model);

#endif /* VX_INSTANCE_H_ */
