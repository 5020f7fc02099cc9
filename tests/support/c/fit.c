/* Fits frames with the C runtime alone. Each case on stdin is a line of numbers, a table and a frame. */
#include <stdio.h>
#include <stdlib.h>

#include "vx_fit.h"

static void* read_bytes(size_t count) {
  void* bytes = count ? malloc(count) : NULL;
  if (count && !fread(bytes, count, 1, stdin)) abort();
  return bytes;
}

int main(void) {
  int n[20];
  while (fread(n, sizeof n, 1, stdin)) {
    void *table = read_bytes((size_t)n[17]), *data = read_bytes((size_t)n[18]), *result = malloc((size_t)n[19]);
    const vx_canvas canvas = {n[0], n[1], n[2], n[3], n[4], n[5], (size_t)n[6], table, NULL, 0, 0, 0, 0};
    const vx_model_frame frame = {data, n[7], n[8], n[9], (size_t)n[10], NULL, {n[11], n[12], n[13], n[14]}, n[15]};
    vx_placement placed;
    if (vx_fit(&canvas, NULL, &frame, result, &placed)) return puts(vx_model_error());
    fwrite(result, (size_t)n[19], 1, stdout);
    free(table);
    free(data);
    free(result);
  }
}
