/* SmolLM2's answer to a prompt. Both are the numbers of tokens: chat [MOST_TOKENS] < prompt */
#include <inttypes.h>

#include "example.h"
#include "smollm_model.h"

enum { CACHE = 256, END = 2 };

/* The cache stays in the NPU's memory, and the logits are not converted. */
static int64_t step(smollm_model* model, int64_t token, int64_t position) {
  CHECK(!smollm_model_run(model, (const void*[]){&token, &position}, (void*[]){NULL}), smollm_model_error());
  return smollm_model_best(model, 0);
}

int main(int argc, char** argv) {
  int64_t position = 0, token, best = END;
  smollm_model* model = smollm_model_create();
  CHECK(model, smollm_model_error());
  while (scanf("%" SCNd64, &token) == 1) best = step(model, token, position++);
  for (int left = argc > 1 ? atoi(argv[1]) : CACHE; best != END; best = step(model, best, position++)) {
    printf("%" PRId64 "\n", best);
    fflush(stdout);
    if (--left < 1 || position == CACHE) break;
  }
  smollm_model_destroy(model);
  return 0;
}
