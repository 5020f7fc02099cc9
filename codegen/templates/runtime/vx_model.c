/* The C API, on the tables of `vx_program.c` and the board's library. */
#include "vx_model.h"

#include <math.h>
#include <stdlib.h>

#include "vx_instance.h"

const char vx_export = 0;

static const vx_program* const program = &vx_the_program;
#define EACH_STATE(state) \
  for (const vx_state* state = program->states; state < program->states + program->state_count; ++state)

int vx_model_input_count(void) { return program->input_count; }
int vx_model_output_count(void) { return program->output_count; }

const vx_model_tensor* vx_model_input(int index) {
  return index >= 0 && index < program->input_count ? &program->inputs[index].tensor : NULL;
}

const vx_model_tensor* vx_model_output(int index) {
  return index >= 0 && index < program->output_count ? &program->outputs[index].tensor : NULL;
}

/* No driver checks a graph, and a damaged one gives wrong answers or crashes it. */
static int check_whole(const vx_board_region* nbg) {
  uint32_t table[256], crc = ~0u;
  for (uint32_t byte = 0; byte < 256; ++byte) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit) table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xEDB88320u : 0);
  }
  for (const unsigned char* at = nbg->content; at < nbg->end; ++at) crc = table[(crc ^ *at) & 255] ^ crc >> 8;
  return ~crc != nbg->crc && vx_fail("The precompiled graph is damaged: its checksum is wrong. Export the model again.");
}

static void reset(vx_model* model);

static int start(vx_model* model) {
  pthread_mutex_init(&model->own, NULL);
  pthread_cond_init(&model->changed, NULL);
  size_t largest_state = 1;
  EACH_STATE(state) {
    const size_t bytes = program->outputs[state->output].tensor.bytes;
    if (bytes > largest_state) largest_state = bytes;
  }
  model->plain = malloc(largest_state);
  model->graphs = calloc((size_t)program->region_count + 1, sizeof *model->graphs);
  model->values = calloc((size_t)program->value_count, sizeof *model->values);
  model->loans = calloc((size_t)program->value_count, sizeof *model->loans);
  model->next = calloc((size_t)program->input_count + 1, sizeof *model->next);
  if (!model->plain || !model->graphs || !model->values || !model->loans || !model->next) return vx_board_out_of_memory();
  for (int i = 0; i < program->value_count; ++i) {
    if (!(model->values[i] = calloc(program->value_bytes[i] + 1, 1))) return vx_board_out_of_memory();
  }
  if (!(model->driver = vx_board_open_driver())) return 1;
  if (vx_check_chip(model->driver, program->chip_id, program->target)) return 1;
  for (int i = 0; i < program->region_count; ++i) {
    const vx_board_region* region = &program->regions[i];
    if (region->content && check_whole(region)) return 1;
    if (model->driver->is_simulated && region->stand_in && check_whole(region = region->stand_in)) return 1;
    if (vx_board_load(model->driver, region, &model->graphs[i])) return 1;
  }
  reset(model);
  return model->is_spoilt;
}

static void destroy(vx_model* model) {
  if (!model) return;
  for (int i = 0; model->graphs && i < program->region_count; ++i) vx_board_unload(model->graphs[i]);
  for (int i = 0; model->values && model->loans && i < program->value_count; ++i) {
    if (!model->loans[i].call) free(model->values[i]);
  }
  for (int i = 0; model->next && i < program->input_count; ++i) free(model->next[i].waiting);
  if (model->driver) vx_driver_close();
  free(model->graphs);
  free(model->values);
  free(model->loans);
  free(model->next);
  free(model->plain);
  free(model->stream);
  pthread_mutex_destroy(&model->own);
  pthread_cond_destroy(&model->changed);
  free(model);
}

vx_model* vx_model_create(void) {
  if (vx_take_turn()) return NULL;
  vx_model* model = calloc(1, sizeof *model);
  if (model ? start(model) : vx_board_out_of_memory()) {
    destroy(model);
    model = NULL;
  }
  vx_end_turn();
  return model;
}

void vx_model_destroy(vx_model* model) {
  if (!model || vx_check_fork()) return;
  vx_end_worker(model);
  vx_take_turn();
  destroy(model);
  vx_end_turn();
}

int vx_enter(vx_model* model) { return vx_check_fork() || pthread_mutex_lock(&model->own); }

/* From the host's buffer to the graph's, if it lives there. */
static int hand_over(vx_model* model, const vx_state* state) {
  const void* data = model->values[program->inputs[state->input].value];
  return state->region >= 0 && vx_board_write(model->graphs[state->region], state->input_slot, data);
}

static void reset(vx_model* model) {
  const vx_encoding reals = {VX_MODEL_FLOAT32, 1, 0};
  const float zero = 0;
  model->is_spoilt = 0;
  free(model->stream);
  model->stream = NULL;
  EACH_STATE(state) {
    const vx_port* port = &program->inputs[state->input];
    char* data = model->values[port->value];
    for (size_t i = 0; i < port->count; ++i, data += vx_size_of(port->inside.type)) {
      vx_convert(port->initial ? &port->initial[i] : &zero, reals, data, port->inside, 1);
    }
    model->is_spoilt |= hand_over(model, state);
  }
}

void vx_model_reset(vx_model* model) {
  if (vx_enter(model)) return;
  while (model->phase == VX_STARTED) pthread_cond_wait(&model->changed, &model->own);
  vx_take_turn();
  reset(model);
  vx_end_turn();
  vx_leave(model, 0);
}

int vx_is_state(int input) {
  int found = 0;
  EACH_STATE(state) found |= state->input == input;
  return found;
}

/* By Steele, Lea and Flood's SplitMix64. */
void vx_draw_noise(vx_model* model, int input) {
  const vx_port* port = &program->inputs[input];
  char* data = model->values[port->value];
  for (size_t i = 0; i < port->count; ++i, data += vx_size_of(port->inside.type)) {
    uint64_t bits = ++model->drawn * 0x9E3779B97F4A7C15u;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
    bits ^= bits >> 31;
    const double high = ((double)(bits >> 32) + 0.5) / 0x1p32, low = ((double)(bits & 0xFFFFFFFFu) + 0.5) / 0x1p32;
    const double standard = port->noise->is_normal ? sqrt(-2 * log(high)) * cos(8 * atan(1) * low) : high;
    const float value = (float)(port->noise->offset + port->noise->gain * standard);
    vx_convert(&value, (vx_encoding){VX_MODEL_FLOAT32, 1, 0}, data, port->inside, 1);
  }
}

static int take_input(vx_model* model, int index, const void* data) {
  const vx_port* port = &program->inputs[index];
  model->next[index] = (vx_next_input){.waiting = model->next[index].waiting, .was_given = 1};
  if (index == program->picture && program->fit) return program->fit(data, model->values[port->value]);
  vx_convert(data, port->outside, model->values[port->value], port->inside, port->count);
  return 0;
}

static int take_inputs(vx_model* model, const void* const* inputs, vx_fitness fitness) {
  for (int i = 0; i < program->input_count; ++i) {
    if (!inputs[i] && program->inputs[i].noise && !model->next[i].is_set) vx_draw_noise(model, i);
    if (!inputs[i] || (fitness == VX_HOLDS_NAN && vx_is_state(i))) continue;
    if (take_input(model, i, inputs[i])) return 1;
  }
  if (fitness == VX_HOLDS_NAN) return 0;
  EACH_STATE(state) {
    if (state->input < program->input_count && inputs[state->input] && hand_over(model, state)) return 1;
  }
  return 0;
}

/* An input to the graph, or an output from it. */
static int pass_slot(vx_model* model, const vx_call* call, int slot) {
  const int value = call->values[slot];
  vx_board_graph* graph = model->graphs[call->region];
  if (value < 0) return 0;
  if (value < program->input_count && model->next[value].is_in_its_graphs && vx_runs_once(call->region)) return 0;
  if (model->loans[value].call == call && model->loans[value].slot == slot) return vx_board_pass(graph, slot);
  const int is_input = slot < program->regions[call->region].inputs;
  return is_input ? vx_board_write(graph, slot, model->values[value]) : vx_board_read(graph, slot, model->values[value]);
}

static int call_region(vx_model* model, const vx_call* call) {
  const vx_board_region* region = &program->regions[call->region];
  for (int slot = 0; slot < region->inputs; ++slot) {
    if (pass_slot(model, call, slot)) return 1;
  }
  if (vx_board_run(model->graphs[call->region])) return 1;
  for (int slot = region->inputs; slot < region->slots; ++slot) {
    if (pass_slot(model, call, slot)) return 1;
  }
  return 0;
}

static int run_calls(vx_model* model) {
  for (const vx_call* call = program->calls; call < program->calls + program->call_count; ++call) {
    if (call->function) {
      call->function(model->values);
    } else if (call_region(model, call)) {
      return 1;
    }
  }
  for (int i = 0; i < program->input_count; ++i) model->next[i].is_in_its_graphs = model->next[i].is_set;
  return 0;
}

static int give_outputs(vx_model* model, void* const* outputs) {
  EACH_STATE(state) {
    if (state->region < 0 || state->output >= program->output_count || !outputs[state->output]) continue;
    void* data = model->values[program->outputs[state->output].value];
    if (vx_board_read(model->graphs[state->region], state->output_slot, data)) return 1;
  }
  for (int i = 0; i < program->output_count; ++i) {
    const vx_port* port = &program->outputs[i];
    if (outputs[i]) vx_convert(model->values[port->value], port->inside, outputs[i], port->outside, port->count);
  }
  return 0;
}

/* One state's next value can be another's present one, so all are made before any changes places. */
static int carry_state(vx_model* model) {
  EACH_STATE(state) {
    const vx_port *made = &program->outputs[state->output], *given = &program->inputs[state->input];
    if (state->region >= 0) continue;
    void *last = model->values[made->value], *next = model->values[state->spare_value];
    if (vx_are_alike(made->inside, given->inside) && vx_are_alike(made->outside, given->outside)) {
      vx_convert(last, made->inside, next, given->inside, given->count);
    } else {
      vx_convert(last, made->inside, model->plain, made->outside, made->count);
      vx_convert(model->plain, given->outside, next, given->inside, given->count);
    }
  }
  EACH_STATE(state) {
    if (state->region >= 0) {
      if (vx_board_swap(model->graphs[state->region], state->input_slot, state->output_slot)) return 1;
    } else {
      void** present = &model->values[program->inputs[state->input].value];
      void* next = model->values[state->spare_value];
      model->values[state->spare_value] = *present;
      *present = next;
    }
  }
  return 0;
}

static int check_state(const vx_model* model) {
  return model->is_spoilt && vx_fail("An earlier failure spoilt the model's state. Reset it first.");
}

static int ended(vx_model* model, int failed) {
  model->is_spoilt = failed && program->state_count;
  model->has_outputs = !failed;
  return failed;
}

int vx_run_in_place(vx_model* model) {
  if (check_state(model) || vx_take_turn()) return 1;
  const int failed = ended(model, run_calls(model) || carry_state(model));
  vx_end_turn();
  return failed;
}

/* A NaN would spoil every later result, so then the state stays as it was. */
static int run(vx_model* model, const void* const* inputs, void* const* outputs) {
  vx_fitness fitness = VX_FITS;
  if (check_state(model)) return 1;
  for (int i = 0; i < program->input_count; ++i) {
    const vx_port* port = &program->inputs[i];
    if (!inputs[i] && !vx_is_state(i) && !model->next[i].is_set && !port->noise)
      return 1 + vx_fail("The input '%s' is missing.", port->tensor.name);
    fitness = vx_check_input(&port->tensor, inputs[i], port->limits, fitness);
  }
  const int failed = take_inputs(model, inputs, fitness) || run_calls(model) ||
                     give_outputs(model, outputs) || (fitness != VX_HOLDS_NAN && carry_state(model));
  model->placed.is_known = model->next_placed.is_known = 0;
  return ended(model, failed) ? 1 : fitness == VX_FITS ? 0 : VX_MODEL_BAD_INPUT;
}

int vx_run_copying(vx_model* model, const void* const* inputs, void* const* outputs) {
  if (vx_check_idle(model) || vx_take_turn()) return 1;
  const int status = run(model, inputs, outputs);
  vx_end_turn();
  return status;
}

int vx_model_run(vx_model* model, const void* const* inputs, void* const* outputs) {
  return vx_enter(model) ? 1 : vx_leave(model, vx_run_copying(model, inputs, outputs));
}

int vx_model_set_input(vx_model* model, int index, const void* data) {
  if (!vx_model_input(index) || vx_is_state(index)) return vx_fail("Input %d is state, or does not exist.", index);
  const vx_port* port = &program->inputs[index];
  if (vx_check_input(&port->tensor, data, port->limits, VX_FITS) != VX_FITS) return VX_MODEL_BAD_INPUT;
  if (vx_enter(model)) return 1;
  if (vx_check_idle(model) || take_input(model, index, data)) return vx_leave(model, 1);
  model->next[index].is_set = 1;
  return vx_leave(model, 0);
}

int vx_model_region_output(vx_model* model, int region, int output, void* data) {
  int slot = program->regions[region].inputs + output;
  EACH_STATE(state) {
    if (state->region == region && state->output_slot == slot) slot = state->input_slot;
  }
  return vx_board_read(model->graphs[region], slot, data);
}
