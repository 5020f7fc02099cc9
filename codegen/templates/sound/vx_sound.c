/* The C API for a stream of sound: frames and their spectra before the model, and overlap-add after it. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "vx_stream.h"

static const vx_program* const program = &vx_the_program;
static const vx_stream_layout* const layout = &vx_the_stream;
static const vx_model_sound_format* const format = &vx_the_stream.format;
static const vx_encoding reals = {VX_MODEL_FLOAT32, 1, 0};

/* One block, which a reset frees. */
typedef struct {
  vx_complex *turns, *given, *made, *spare;
  vx_complex* spectra; /* Of the frames that went in. */
  double* sums;
  float *heard, *frames, *values;
  void *input, *output; /* As the model's caller has them. */
  const void** inputs;
  void** outputs;
} stream;

static void* carve(char* block, size_t* used, size_t bytes) {
  void* part = block ? block + *used : NULL;
  *used += (bytes / sizeof(vx_complex) + 1) * sizeof(vx_complex);
  return part;
}

/* Returns the block's size, which needs no block. */
static size_t lay_out(stream* own, char* block) {
  const size_t size = (size_t)format->frame_size, all = size * (size_t)format->frames;
  const size_t span = (size_t)(format->delay + format->step);
  size_t used = 0;
  carve(block, &used, sizeof *own);
  own->turns = carve(block, &used, size * sizeof(vx_complex));
  own->given = carve(block, &used, size * sizeof(vx_complex));
  own->made = carve(block, &used, size * sizeof(vx_complex));
  own->spare = carve(block, &used, size * sizeof(vx_complex));
  own->spectra = carve(block, &used, layout->input.form == VX_SAMPLES ? 0 : all * sizeof(vx_complex));
  own->sums = carve(block, &used, span * sizeof(double));
  own->heard = carve(block, &used, span * sizeof(float));
  own->frames = carve(block, &used, all * sizeof(float));
  own->values = carve(block, &used, 2 * all * sizeof(float));
  own->input = carve(block, &used, program->inputs[layout->input.port].tensor.bytes);
  own->output = carve(block, &used, program->outputs[layout->output.port].tensor.bytes);
  own->inputs = carve(block, &used, (size_t)program->input_count * sizeof(void*));
  own->outputs = carve(block, &used, (size_t)program->output_count * sizeof(void*));
  return used;
}

static stream* stream_of(vx_model* model) {
  stream sizing;
  if (!model->stream && (model->stream = calloc(lay_out(&sizing, NULL), 1))) {
    lay_out(model->stream, model->stream);
    vx_fourier_turns(((stream*)model->stream)->turns, format->frame_size);
  }
  if (!model->stream) vx_board_out_of_memory();
  return model->stream;
}

static float* place(const stream* own, const vx_sound_tensor* tensor, int frame, int bin) {
  return own->values + frame * tensor->frame_step + bin * tensor->bin_step;
}

static void analyse(stream* own, int frame, const float* samples) {
  const vx_sound_tensor* tensor = &layout->input;
  const int size = format->frame_size;
  for (int i = 0; i < size; ++i) own->given[i] = (vx_complex){samples[i] * layout->weights[i], 0};
  if (tensor->form == VX_SAMPLES) {
    for (int i = 0; i < size; ++i) *place(own, tensor, frame, i) = (float)own->given[i].re;
    return;
  }
  vx_complex* spectrum = own->spectra + frame * size;
  vx_fourier(own->given, spectrum, own->spare, own->turns, size);
  for (int bin = 0; bin <= size / 2; ++bin) {
    float* value = place(own, tensor, frame, bin);
    *value = (float)(tensor->form == VX_COMPLEX ? spectrum[bin].re : hypot(spectrum[bin].re, spectrum[bin].im));
    if (tensor->form == VX_COMPLEX) value[tensor->part_step] = (float)spectrum[bin].im;
  }
}

static vx_complex bin_made(const stream* own, int frame, int bin) {
  const float* value = place(own, &layout->output, frame, bin);
  if (layout->output.form == VX_COMPLEX) return (vx_complex){*value, value[layout->output.part_step]};
  const vx_complex heard = own->spectra[frame * format->frame_size + bin];
  const double divisor = layout->output.form == VX_MASK ? 1 : hypot(heard.re, heard.im);
  return divisor > 0 ? (vx_complex){*value * heard.re / divisor, *value * heard.im / divisor} : (vx_complex){*value, 0};
}

static void synthesise(stream* own, int frame) {
  const int size = format->frame_size, is_a_spectrum = layout->output.form != VX_SAMPLES;
  /* The transform of the conjugate is the inverse transform, times the size. */
  for (int bin = 0; is_a_spectrum && bin <= size / 2; ++bin) {
    const vx_complex value = bin_made(own, frame, bin);
    own->given[(size - bin) % size] = value;
    own->given[bin] = (vx_complex){value.re, -value.im};
  }
  if (is_a_spectrum) vx_fourier(own->given, own->made, own->spare, own->turns, size);
  for (int i = 0; i < size; ++i) {
    const double sample = is_a_spectrum ? own->made[i].re / size : *place(own, &layout->output, frame, i);
    own->frames[frame * size + i] = (float)sample;
    own->sums[frame * layout->hop + i] += sample * layout->synthesis_weights[i];
  }
}

/* The frames start `stride` samples apart. */
static int step(vx_model* model, stream* own, const float* frames, int stride, float* result, void* const* outputs) {
  const vx_port *taken = &program->inputs[layout->input.port], *given = &program->outputs[layout->output.port];
  for (int frame = 0; frame < format->frames; ++frame) analyse(own, frame, frames + frame * stride);
  vx_convert(own->values, reals, own->input, taken->outside, taken->count);
  own->inputs[layout->input.port] = own->input;
  for (int i = 0; i < program->output_count; ++i) own->outputs[i] = outputs ? outputs[i] : NULL;
  void** made = &own->outputs[layout->output.port];
  if (format->gives_sound && !*made) *made = own->output;
  const int status = vx_run_copying(model, own->inputs, own->outputs);
  if (!format->gives_sound || (status && status != VX_MODEL_BAD_INPUT)) return status;
  vx_convert(*made, given->outside, own->values, reals, given->count);
  for (int frame = 0; frame < format->frames; ++frame) synthesise(own, frame);
  for (int i = 0; result && i < format->step; ++i) result[i] = (float)own->sums[i];
  memmove(own->sums, own->sums + format->step, (size_t)format->delay * sizeof(double));
  memset(own->sums + format->delay, 0, (size_t)format->step * sizeof(double));
  return status;
}

/* One would stay in the stream for good. */
static int check_finite(const float* samples, int count) {
  for (int i = 0; i < count; ++i) {
    if (!isfinite(samples[i])) return vx_fail("The samples hold NaN or infinity. Clean the data.");
  }
  return 0;
}

const vx_model_sound_format* vx_model_sound(void) { return format; }

int vx_model_process(vx_model* model, const float* samples, float* result, void* const* outputs) {
  if (check_finite(samples, format->step) || vx_enter(model)) return 1;
  stream* own = stream_of(model);
  if (!own) return vx_leave(model, 1);
  memmove(own->heard, own->heard + format->step, (size_t)format->delay * sizeof(float));
  memcpy(own->heard + format->delay, samples, (size_t)format->step * sizeof(float));
  return vx_leave(model, step(model, own, own->heard, layout->hop, result, outputs));
}

int vx_model_process_frames(vx_model* model, const float* frames, float* result, void* const* outputs) {
  if (check_finite(frames, format->frames * format->frame_size) || vx_enter(model)) return 1;
  stream* own = stream_of(model);
  return vx_leave(model, own ? step(model, own, frames, format->frame_size, result, outputs) : 1);
}

const float* vx_model_frames(vx_model* model) { return model->stream ? ((stream*)model->stream)->frames : NULL; }
