/* A two-layer MLP in f32, `output = fc2(gelu(fc1(input)))`, on the kernels of mlp.rs.
 *
 * Every matrix is row-major, with a row for each of the `T` tokens. A weight has a row for each output.
 * No result depends on `num_threads`, which is the most threads that a call may use.
 * These functions return nothing, so one that fails prints why and aborts.
 */
#ifndef MLP_KERNELS_H
#define MLP_KERNELS_H

#include "mlp_cpu.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Gives this thread's later calls their workspace and threads. Until then, or after NULL, calls run on the calling
 * thread, and take turns with one static workspace. */
void mlp_use(const teenyc_cpu *cpu);

/* Enough for the forward functions at `aligned_dim`, and for the backward of either layer. */
size_t mlp_workspace_size(int T, int aligned_dim, int num_threads);

/* The hidden layer is 4 times `aligned_dim` wide. `fc1_output` gets it after GELU, which has its tanh form. */
void mlp_token_parallel(const float *input, const float *W_fc1, const float *b_fc1, const float *W_fc2,
                        const float *b_fc2, float *fc1_output, float *output, int T, int aligned_dim,
                        int num_threads);

/* The same with a true tanh. */
void mlp_token_parallel_exact(const float *input, const float *W_fc1, const float *b_fc1, const float *W_fc2,
                              const float *b_fc2, float *fc1_output, float *output, int T, int aligned_dim,
                              int num_threads);

/* Each is one linear layer's gradients, without GELU's. It overwrites `d_input` and the weight's gradient, and adds
 * to the bias's. */
void fc1_backward_kernel(const float *d_output, const float *fc1_input, const float *W_fc1, float *d_input,
                         float *d_W_fc1, float *d_b_fc1, int T, int aligned_in, int aligned_out, int num_threads);
void fc2_backward_kernel(const float *d_output, const float *fc2_input, const float *W_fc2, float *d_input,
                         float *d_W_fc2, float *d_b_fc2, int T, int aligned_in, int aligned_out, int num_threads);

#ifdef __cplusplus
}
#endif

#endif
