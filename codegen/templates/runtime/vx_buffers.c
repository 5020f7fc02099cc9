/* The C API that copies nothing: the NPU's own buffers, and runs that the caller does not wait for at once. */
#define _POSIX_C_SOURCE 200809L
#include <stdlib.h>
#include <string.h>

#include "vx_instance.h"

enum { STACK_BYTES = 8 << 20 };

static const vx_program* const program = &vx_the_program;
#define EACH_CALL(call) for (const vx_call* call = program->calls; call < program->calls + program->call_count; ++call)

int vx_runs_once(int region) {
  int runs = 0;
  EACH_CALL(call) runs += !call->function && call->region == region;
  return runs == 1;
}

/* From now on the value lies in the first graph's buffer that has it. One that only the CPU uses stays the host's. */
static int borrow(vx_model* model, int value) {
  EACH_CALL(call) {
    if (call->function || model->loans[value].call || !vx_runs_once(call->region)) continue;
    for (int slot = 0; slot < program->regions[call->region].slots; ++slot) {
      void* lent = NULL;
      if (call->values[slot] != value) continue;
      if (vx_board_lend(model->graphs[call->region], slot, model->values[value], &lent)) return 1;
      free(model->values[value]);
      model->values[value] = lent;
      model->loans[value] = (vx_loan){call, slot};
      return 0;
    }
  }
  return 0;
}

int vx_is_next_state(int output) {
  int found = 0;
  for (int i = 0; i < program->state_count; ++i) found |= program->states[i].output == output;
  return found;
}

/* The first values are the inputs, which a model may give back as they are. */
static int is_an_input(int value) { return value < program->input_count || vx_is_state(value); }

/* A program that only calls vx_model_run() never comes here, and leaves the driver its usual tensors. */
static int start_lending(vx_model* model) {
  int failed = 0;
  if (model->is_lending) return 0;
  if (vx_take_turn()) return 1;
  for (int i = 0; i < program->input_count && !failed; ++i) {
    failed = !vx_is_state(i) && borrow(model, program->inputs[i].value);
  }
  for (int i = 0; i < program->output_count && !failed; ++i) {
    failed = !vx_is_next_state(i) && !is_an_input(program->outputs[i].value) && borrow(model, program->outputs[i].value);
  }
  vx_end_turn();
  model->is_lending = !failed;
  return failed;
}

void* vx_input_room(vx_model* model, int input) {
  const int value = program->inputs[input].value;
  vx_next_input* next = &model->next[input];
  if (model->phase == VX_IDLE) {
    if (start_lending(model)) return NULL;
    if (next->is_waiting) memcpy(model->values[value], next->waiting, program->value_bytes[value]);
  } else if (!next->waiting && !(next->waiting = calloc(program->value_bytes[value] + 1, 1))) {
    vx_board_out_of_memory();
    return NULL;
  }
  next->was_given = 1;
  if (model->phase == VX_IDLE) next->is_set = next->is_in_its_graphs = 0;
  next->is_waiting = model->phase != VX_IDLE;
  return next->is_waiting ? next->waiting : model->values[value];
}

int vx_ready_inputs(vx_model* model) {
  if (vx_check_idle(model) || start_lending(model)) return 1;
  for (int i = 0; i < program->input_count; ++i) {
    const int is_drawn = program->inputs[i].noise && !model->next[i].was_given;
    if (is_drawn) vx_draw_noise(model, i);
    if (is_drawn || vx_is_state(i)) continue;
    if (!model->next[i].was_given) return vx_fail("The input '%s' is missing.", program->inputs[i].tensor.name);
    if ((model->next[i].is_waiting || !model->next[i].is_set) && !vx_input_room(model, i)) return 1;
  }
  model->placed = model->next_placed;
  return 0;
}

static int describe(const vx_model* model, const vx_port* port, void* data, vx_model_buffer* buffer) {
  const int is_shared = model->loans[port->value].call && data == model->values[port->value];
  const vx_encoding held = port->inside;
  *buffer =
      (vx_model_buffer){data, program->value_bytes[port->value], held.type, held.scale, held.zero_point, is_shared};
  return !data;
}

int vx_model_input_buffer(vx_model* model, int index, vx_model_buffer* buffer) {
  if (!vx_model_input(index) || vx_is_state(index)) return vx_fail("Input %d is state, or does not exist.", index);
  if (vx_enter(model)) return 1;
  if (index == program->picture) model->next_placed.is_known = 0;
  return vx_leave(model, describe(model, &program->inputs[index], vx_input_room(model, index), buffer));
}

int vx_model_output_buffer(vx_model* model, int index, vx_model_buffer* buffer) {
  if (!vx_model_output(index) || vx_is_next_state(index)) return vx_fail("Output %d is state, or does not exist.", index);
  if (vx_enter(model)) return 1;
  const vx_port* port = &program->outputs[index];
  if (vx_check_idle(model) || start_lending(model)) return vx_leave(model, 1);
  return vx_leave(model, describe(model, port, model->values[port->value], buffer));
}

/* A thread, and not the driver's own queue, so that several graphs and the CPU's work between them go on too. */
static void* work(void* given) {
  vx_model* model = given;
  pthread_mutex_lock(&model->own);
  while (model->phase != VX_CLOSING) {
    if (model->phase != VX_STARTED) {
      pthread_cond_wait(&model->changed, &model->own);
      continue;
    }
    pthread_mutex_unlock(&model->own);
    const int status = vx_run_in_place(model);
    pthread_mutex_lock(&model->own);
    strcpy(model->failure, vx_model_error());
    model->status = status;
    model->phase = VX_FINISHED;
    pthread_cond_broadcast(&model->changed);
  }
  pthread_mutex_unlock(&model->own);
  return NULL;
}

static int start_worker(vx_model* model) {
  pthread_attr_t settings;
  if (!model->has_worker && !pthread_attr_init(&settings)) {
    pthread_attr_setstacksize(&settings, STACK_BYTES); /* musl's usual stack is too small for the driver. */
    model->has_worker = !pthread_create(&model->worker, &settings, work, model);
    pthread_attr_destroy(&settings);
  }
  return !model->has_worker && vx_fail("A thread for the run could not be started.");
}

int vx_model_start(vx_model* model) {
  if (vx_enter(model)) return 1;
  if (vx_ready_inputs(model) || start_worker(model)) return vx_leave(model, 1);
  model->phase = VX_STARTED;
  pthread_cond_broadcast(&model->changed);
  return vx_leave(model, 0);
}

int vx_model_wait(vx_model* model) {
  if (vx_enter(model)) return 1;
  while (model->phase == VX_STARTED) pthread_cond_wait(&model->changed, &model->own);
  if (model->phase != VX_FINISHED) return vx_leave(model, vx_fail("No run has been started."));
  model->phase = VX_IDLE;
  return vx_leave(model, model->status && vx_fail("%s", model->failure));
}

void vx_end_worker(vx_model* model) {
  if (!model->has_worker) return;
  pthread_mutex_lock(&model->own);
  while (model->phase == VX_STARTED) pthread_cond_wait(&model->changed, &model->own);
  model->phase = VX_CLOSING;
  pthread_cond_broadcast(&model->changed);
  pthread_mutex_unlock(&model->own);
  pthread_join(model->worker, NULL);
}
