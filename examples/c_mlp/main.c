/* Runs the MLP's four functions on pthreads, and checks every result against plain loops in double.
 *
 *   teenyc compile examples/c_mlp/mlp.rs --arch cpu --c-api
 *   cd examples/c_mlp
 *   cc -O2 -pthread -I../../build/mlp *.c ../../build/mlp/mlp_cpu.a -lm -o ../../build/c_mlp
 *   ../../build/c_mlp [TOKENS DIM THREADS]
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "mlp_kernels.h"
#include "pool.h"

static const double TOLERANCE = 1e-5;
static int failures;

static void *allocate(size_t count, size_t width) {
  void *memory = calloc(count + 1, width);
  if (!memory) {
    fprintf(stderr, "out of memory\n");
    exit(1);
  }
  return memory;
}

/* Numbers between -scale and scale, which are the same on every run. */
static float *numbers(size_t count, double scale) {
  static uint64_t state = 1;
  float *values = allocate(count, sizeof *values);
  for (size_t i = 0; i < count; i++) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    values[i] = (float)(scale * ((double)(state >> 40) / (1 << 23) - 1));
  }
  return values;
}

/* `a` is m x k and `b` is k x n. Each has a step down and a step across. `bias` may be NULL. */
static double *product(const float *a, size_t a_down, size_t a_across, const float *b, size_t b_down,
                       size_t b_across, const float *bias, size_t m, size_t n, size_t k) {
  double *c = allocate(m * n, sizeof *c);
  for (size_t i = 0; i < m * n; i++) {
    c[i] = bias ? bias[i % n] : 0;
    for (size_t at = 0; at < k; at++) c[i] += (double)a[i / n * a_down + at * a_across] * b[at * b_down + i % n * b_across];
  }
  return c;
}

/* It frees `expected`. */
static void expect(const char *function, const char *name, const float *actual, double *expected, size_t count) {
  double error = 0, largest = 0;
  for (size_t i = 0; i < count; i++) {
    error = fmax(error, isnan(actual[i]) ? INFINITY : fabs(actual[i] - expected[i]));
    largest = fmax(largest, fabs(expected[i]));
  }
  bool agrees = error <= TOLERANCE * largest;
  printf("%-25s %-11s %s (error %.1e of %.1e)\n", function, name, agrees ? "agrees" : "DIFFERS", error, largest);
  failures += !agrees;
  free(expected);
}

typedef void forward_function(const float *, const float *, const float *, const float *, const float *, float *,
                              float *, int, int, int);
typedef void backward_function(const float *, const float *, const float *, float *, float *, float *, int, int, int,
                               int);

/* One token of one feature, worked by hand: gelu(1) = 0.841192, gelu(-1) = -0.158808 and gelu(2) = 1.954598. */
static void check_known_values(const char *name, forward_function *forward, int threads) {
  const float x[] = {0.5f}, w1[] = {2, -4, 0, 2}, b1[] = {0, 1, 0, 1}, w2[] = {1, 2, 3, -1}, b2[] = {10};
  float hidden[4], y[1];
  double *known = allocate(1, sizeof *known);
  *known = 0.841192 - 2 * 0.158808 - 1.954598 + 10;
  forward(x, w1, b1, w2, b2, hidden, y, 1, 1, threads);
  expect(name, "by hand", y, known, 1);
}

static void check_forward(const char *name, forward_function *forward, size_t tokens, size_t dim, int threads) {
  const size_t width = 4 * dim;
  float *x = numbers(tokens * dim, 2), *w1 = numbers(width * dim, 2 / sqrt(dim)), *b1 = numbers(width, 1);
  float *w2 = numbers(dim * width, 1 / sqrt(dim)), *b2 = numbers(dim, 1);
  float *hidden = numbers(tokens * width, 9), *y = numbers(tokens * dim, 9), *alone = numbers(tokens * dim, 9);
  forward(x, w1, b1, w2, b2, hidden, alone, (int)tokens, (int)dim, 1);
  forward(x, w1, b1, w2, b2, hidden, y, (int)tokens, (int)dim, threads);
  if (memcmp(y, alone, tokens * dim * sizeof *y) != 0) {
    printf("%s DIFFERS between 1 and %d threads\n", name, threads);
    failures++;
  }

  double *z = product(x, dim, 1, w1, 1, dim, b1, tokens, width, dim);
  for (size_t i = 0; i < tokens * width; i++)
    z[i] = z[i] / 2 * (1 + tanh(sqrt(2 / acos(-1)) * (z[i] + 0.044715 * pow(z[i], 3))));
  expect(name, "fc1_output", hidden, z, tokens * width);
  expect(name, "output", y, product(hidden, width, 1, w2, 1, width, b2, tokens, dim, width), tokens * dim);
  float *all[] = {x, w1, b1, w2, b2, hidden, y, alone};
  for (size_t i = 0; i < sizeof all / sizeof *all; i++) free(all[i]);
}

/* The gradients start as noise, which only the bias's must keep. */
static void check_backward(const char *name, backward_function *backward, size_t tokens, size_t in, size_t out,
                           int threads) {
  const float one = 1;
  float *dy = numbers(tokens * out, 1), *x = numbers(tokens * in, 1), *w = numbers(out * in, 1);
  float *dx = numbers(tokens * in, 9), *dw = numbers(out * in, 9), *db = numbers(out, 9);
  double *sums = product(&one, 0, 0, dy, out, 1, db, 1, out, tokens);
  backward(dy, x, w, dx, dw, db, (int)tokens, (int)in, (int)out, threads);
  expect(name, "d_input", dx, product(dy, out, 1, w, in, 1, NULL, tokens, in, out), tokens * in);
  expect(name, "d_W", dw, product(dy, 1, out, x, in, 1, NULL, out, in, tokens), out * in);
  expect(name, "d_b", db, sums, out);
  float *all[] = {dy, x, w, dx, dw, db};
  for (size_t i = 0; i < sizeof all / sizeof *all; i++) free(all[i]);
}

int main(int argc, char **argv) {
  const int tokens = argc == 4 ? atoi(argv[1]) : 70, dim = argc == 4 ? atoi(argv[2]) : 200;
  const int threads = argc == 4 ? atoi(argv[3]) : 4;
  if ((argc != 1 && argc != 4) || tokens < 0 || dim < 1 || threads < 1) {
    fprintf(stderr, "usage: %s [TOKENS DIM THREADS]\n", argv[0]);
    return 2;
  }
  if (!mlp_cpu_target()) {
    fprintf(stderr, "mlp_cpu.a has no code for this processor: compile it with `--arch cpu`\n");
    return 1;
  }
  teenyc_cpu cpu = {.parallel_for = pool_for, .pool = pool_start(threads), .workers = threads};
  if (!cpu.pool) {
    fprintf(stderr, "cannot start %d threads\n", threads);
    return 1;
  }
  cpu.workspace_size = mlp_workspace_size(tokens, dim, threads);
  cpu.workspace = allocate(cpu.workspace_size, 1);
  printf("%d tokens of %d, on %d threads of %s, with %zu bytes of workspace\n", tokens, dim, threads,
         mlp_cpu_target(), cpu.workspace_size);

  check_known_values("mlp_token_parallel", mlp_token_parallel, threads);
  check_known_values("mlp_token_parallel_exact", mlp_token_parallel_exact, threads);
  mlp_use(&cpu);
  check_forward("mlp_token_parallel", mlp_token_parallel, tokens, dim, threads);
  check_forward("mlp_token_parallel_exact", mlp_token_parallel_exact, tokens, dim, threads);
  check_backward("fc1_backward_kernel", fc1_backward_kernel, tokens, dim, 4 * (size_t)dim, threads);
  check_backward("fc2_backward_kernel", fc2_backward_kernel, tokens, 4 * (size_t)dim, dim, threads);

  pool_stop(cpu.pool);
  free(cpu.workspace);
  return failures != 0;
}
