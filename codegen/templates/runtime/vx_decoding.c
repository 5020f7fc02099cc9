/* The C API that a decoder needs between its steps: the next token, and copies of its state. */
#include "vx_instance.h"

static const vx_program* const program = &vx_the_program;

#define FIND_BEST(type)                                                                      \
  for (int i = 1; i < count; ++i) best = ((const type*)row)[i] > ((const type*)row)[best] ? i : best; \
  return best

/* Codes are in the order of their values, and so are the bits of fp16 on each side of zero. */
static int best_in(const void* row, vx_model_type type, int count) {
  int best = 0;
  switch (type) {
    case VX_MODEL_INT8: FIND_BEST(int8_t);
    case VX_MODEL_UINT8: FIND_BEST(uint8_t);
    case VX_MODEL_INT16: FIND_BEST(int16_t);
    case VX_MODEL_FLOAT32: FIND_BEST(float);
    case VX_MODEL_FLOAT16:
      for (int i = 0, highest = -0x10000; i < count; ++i) {
        const int bits = ((const uint16_t*)row)[i], rank = bits & 0x8000 ? 0x8000 - bits : bits;
        if (rank > highest) highest = rank, best = i;
      }
      return best;
    default: return -vx_fail("This output holds no scores.");
  }
}

int vx_model_best(vx_model* model, int index) {
  if (!vx_model_output(index) || vx_is_next_state(index)) return -vx_fail("Output %d is state, or does not exist.", index);
  if (vx_enter(model)) return -1;
  if (vx_check_idle(model) || (!model->has_outputs && vx_fail("There are no results yet. Run the model first.")))
    return vx_leave(model, -1);
  const vx_port* port = &program->outputs[index];
  const int count = port->tensor.rank ? port->tensor.shape[port->tensor.rank - 1] : 1;
  const char* row = (const char*)model->values[port->value] + (port->count - (size_t)count) * vx_size_of(port->inside.type);
  return vx_leave(model, best_in(row, port->inside.type, count));
}

size_t vx_model_state_bytes(void) {
  size_t bytes = 0;
  for (int i = 0; i < program->state_count; ++i) bytes += program->inputs[program->states[i].input].count * sizeof(double);
  return bytes;
}

/* Doubles hold every type's values, and need no padding between two states. */
static int copy_state(vx_model* model, double* saved, const double* loaded) {
  const vx_encoding doubles = {VX_MODEL_FLOAT64, 1, 0};
  size_t at = 0;
  for (const vx_state* state = program->states; state < program->states + program->state_count; ++state) {
    const vx_port* port = &program->inputs[state->input];
    vx_board_graph* graph = state->region < 0 ? NULL : model->graphs[state->region];
    void* held = model->values[port->value];
    if (loaded) vx_convert(loaded + at, doubles, held, port->inside, port->count);
    if (graph && (loaded ? vx_board_write(graph, state->input_slot, held) : vx_board_read(graph, state->input_slot, held))) return 1;
    if (saved) vx_convert(held, port->inside, saved + at, doubles, port->count);
    at += port->count;
  }
  return 0;
}

static int in_turn(vx_model* model, double* saved, const double* loaded) {
  if (vx_enter(model)) return 1;
  if (vx_check_idle(model) || vx_take_turn()) return vx_leave(model, 1);
  const int failed = copy_state(model, saved, loaded);
  if (loaded) model->is_spoilt = failed;
  vx_end_turn();
  return vx_leave(model, failed);
}

int vx_model_save_state(vx_model* model, void* data) { return in_turn(model, data, NULL); }
int vx_model_load_state(vx_model* model, const void* data) { return in_turn(model, NULL, data); }
