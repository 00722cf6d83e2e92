/* Multiplies two matrices through a package's C API. Usage: M N K SKEW, with the inputs on stdin and the result on stdout. */
#include <stdio.h>
#include <stdlib.h>

#ifdef LINEAR
#include "linear.h"
#define KERNEL(suffix) linear_linear_forward##suffix
#define LAST_ERROR linear_last_error()
#define ARGUMENTS ((m + 63) / 64) * ((n + 63) / 64), 1, 1, TENSORS, m, n, k, k, 1, k, 1, n, 1
#else
#include "matmul.h"
#define KERNEL(suffix) matmul_matmul_bias##suffix
#define LAST_ERROR matmul_last_error()
#define ARGUMENTS TENSORS, m, n, k
#endif
#define TENSORS at[0], counts[0], at[1], counts[1], at[2], counts[2], at[3], counts[3]

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
int cuStreamCreate(struct CUstream_st **, unsigned), cuCtxSynchronize(void);
int cuMemAlloc_v2(void **, size_t), cuMemcpyHtoD_v2(void *, const void *, size_t), cuMemcpyDtoH_v2(void *, void *, size_t);

#define CHECK(call)                                                       \
  do {                                                                    \
    int status = (call);                                                  \
    if (status) {                                                         \
      fprintf(stderr, "%s gave %d (%s)\n", #call, status, LAST_ERROR);    \
      return 1;                                                           \
    }                                                                     \
  } while (0)

int main(int count, char **words) {
  CHECK(count != 5);
  int m = atoi(words[1]), n = atoi(words[2]), k = atoi(words[3]), skew = atoi(words[4]);
  size_t counts[] = {(size_t)m * k, (size_t)k * n, n, (size_t)m * n}, scratch_size;
  float *at[4], *host = calloc(counts[0] + counts[1] + counts[3], sizeof(float));
  void *context, *scratch = NULL;
  struct CUstream_st *stream;

  CHECK(cuInit(0));
  CHECK(cuDevicePrimaryCtxRetain(&context, 0));
  CHECK(cuCtxSetCurrent(context));
  CHECK(cuStreamCreate(&stream, 0));
  for (int i = 0; i < 4; i++) {
    void *block;
    CHECK(cuMemAlloc_v2(&block, (counts[i] + skew) * sizeof(float)));
    at[i] = (float *)block + skew;
    CHECK(i < 3 && fread(host, sizeof(float), counts[i], stdin) != counts[i]);
    CHECK(cuMemcpyHtoD_v2(at[i], host, counts[i] * sizeof(float)));
  }
  CHECK(KERNEL(_scratch_size)(ARGUMENTS, &scratch_size));
  if (scratch_size) CHECK(cuMemAlloc_v2(&scratch, scratch_size));
  CHECK(KERNEL()(stream, ARGUMENTS, scratch, scratch_size));
  CHECK(cuCtxSynchronize());
  CHECK(cuMemcpyDtoH_v2(host, at[3], counts[3] * sizeof(float)));
  return fwrite(host, sizeof(float), counts[3], stdout) != counts[3];
}
