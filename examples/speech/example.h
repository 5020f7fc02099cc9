/* What the C examples share. */
#ifndef EXAMPLE_H_
#define EXAMPLE_H_

#include <stdio.h>
#include <stdlib.h>

/* A macro, so that the reason is asked for only after the failure. */
#define CHECK(is_fine, reason) ((is_fine) ? (void)0 : (fprintf(stderr, "error: %s\n", reason), exit(2)))

static inline void* allocated(size_t count, size_t size) {
  void* memory = calloc(count, size);
  CHECK(memory, "out of memory");
  return memory;
}

#endif /* EXAMPLE_H_ */
