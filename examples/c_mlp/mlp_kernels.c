#include "mlp_kernels.h"

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

/* The system gives it memory only where it is touched. */
static char static_workspace[128 << 20];
static pthread_mutex_t static_workspace_lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local const teenyc_cpu *given;

void mlp_use(const teenyc_cpu *cpu) { given = cpu; }

static void fail(const char *reason) {
  fprintf(stderr, "mlp_kernels: %s\n", reason);
  abort();
}

static void check(const teenyc_cpu *cpu, int status) {
  if (status != TEENYC_OK) fail(cpu->error);
}

static teenyc_cpu begin(int num_threads) {
  if (!given) {
    pthread_mutex_lock(&static_workspace_lock);
    return (teenyc_cpu){.workspace = static_workspace, .workspace_size = sizeof static_workspace};
  }
  teenyc_cpu cpu = *given;
  if (num_threads < cpu.workers) cpu.workers = num_threads < 1 ? 1 : num_threads;
  return cpu;
}

static void end(void) {
  if (!given) pthread_mutex_unlock(&static_workspace_lock);
}

static size_t elements(int rows, int columns) {
  if (rows < 0 || columns < 0) fail("a size is negative");
  return (size_t)rows * (size_t)columns;
}

static int hidden_width(int dim) {
  if (dim < 0 || dim > INT_MAX / 4) fail("`aligned_dim` is out of range");
  return 4 * dim;
}

size_t mlp_workspace_size(int T, int aligned_dim, int num_threads) {
  const int dim = aligned_dim, hidden = hidden_width(dim);
  const size_t sizes[] = {
      mlp_cpu_linear_gelu_workspace_size(num_threads, T, dim, hidden),
      mlp_cpu_linear_gelu_exact_workspace_size(num_threads, T, dim, hidden),
      mlp_cpu_linear_workspace_size(num_threads, T, hidden, dim),
      mlp_cpu_input_gradient_workspace_size(num_threads, T, dim, hidden),
      mlp_cpu_input_gradient_workspace_size(num_threads, T, hidden, dim),
      mlp_cpu_weight_gradient_workspace_size(num_threads, T, dim, hidden),
      mlp_cpu_weight_gradient_workspace_size(num_threads, T, hidden, dim),
      mlp_cpu_add_bias_gradient_workspace_size(num_threads, T, hidden),
      mlp_cpu_add_bias_gradient_workspace_size(num_threads, T, dim),
  };
  size_t most = 0;
  for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) most = sizes[i] > most ? sizes[i] : most;
  return most;
}

typedef int layer_kernel(teenyc_cpu *, const float *, size_t, const float *, size_t, const float *, size_t, float *,
                         size_t, int32_t, int32_t, int32_t);

static void layer(layer_kernel *kernel, const float *x, const float *w, const float *bias, float *y, int tokens,
                  int inputs, int outputs, int num_threads) {
  teenyc_cpu cpu = begin(num_threads);
  check(&cpu, kernel(&cpu, x, elements(tokens, inputs), w, elements(outputs, inputs), bias, elements(1, outputs), y,
                     elements(tokens, outputs), tokens, inputs, outputs));
  end();
}

static void gradients(const float *dy, const float *x, const float *w, float *dx, float *dw, float *db, int tokens,
                      int inputs, int outputs, int num_threads) {
  const size_t of_x = elements(tokens, inputs), of_y = elements(tokens, outputs), of_w = elements(outputs, inputs);
  teenyc_cpu cpu = begin(num_threads);
  check(&cpu, mlp_cpu_input_gradient(&cpu, dy, of_y, w, of_w, dx, of_x, tokens, inputs, outputs));
  check(&cpu, mlp_cpu_weight_gradient(&cpu, dy, of_y, x, of_x, dw, of_w, tokens, inputs, outputs));
  check(&cpu, mlp_cpu_add_bias_gradient(&cpu, dy, of_y, db, elements(1, outputs), tokens, outputs));
  end();
}

void mlp_token_parallel(const float *input, const float *W_fc1, const float *b_fc1, const float *W_fc2,
                        const float *b_fc2, float *fc1_output, float *output, int T, int aligned_dim,
                        int num_threads) {
  const int hidden = hidden_width(aligned_dim);
  layer(mlp_cpu_linear_gelu, input, W_fc1, b_fc1, fc1_output, T, aligned_dim, hidden, num_threads);
  layer(mlp_cpu_linear, fc1_output, W_fc2, b_fc2, output, T, hidden, aligned_dim, num_threads);
}

void mlp_token_parallel_exact(const float *input, const float *W_fc1, const float *b_fc1, const float *W_fc2,
                              const float *b_fc2, float *fc1_output, float *output, int T, int aligned_dim,
                              int num_threads) {
  const int hidden = hidden_width(aligned_dim);
  layer(mlp_cpu_linear_gelu_exact, input, W_fc1, b_fc1, fc1_output, T, aligned_dim, hidden, num_threads);
  layer(mlp_cpu_linear, fc1_output, W_fc2, b_fc2, output, T, hidden, aligned_dim, num_threads);
}

void fc1_backward_kernel(const float *d_output, const float *fc1_input, const float *W_fc1, float *d_input,
                         float *d_W_fc1, float *d_b_fc1, int T, int aligned_in, int aligned_out, int num_threads) {
  gradients(d_output, fc1_input, W_fc1, d_input, d_W_fc1, d_b_fc1, T, aligned_in, aligned_out, num_threads);
}

void fc2_backward_kernel(const float *d_output, const float *fc2_input, const float *W_fc2, float *d_input,
                         float *d_W_fc2, float *d_b_fc2, int T, int aligned_in, int aligned_out, int num_threads) {
  gradients(d_output, fc2_input, W_fc2, d_input, d_W_fc2, d_b_fc2, T, aligned_in, aligned_out, num_threads);
}
