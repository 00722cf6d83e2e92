/* A parallel-for on pthreads, for one caller at a time. */
#ifndef POOL_H
#define POOL_H

#ifdef __cplusplus
extern "C" {
#endif

/* The caller counts as one of the `threads`. It gives NULL if they cannot be had. */
void *pool_start(int threads);
void pool_stop(void *pool);

/* This is a `teenyc_parallel_for`. */
void pool_for(void *pool, int count, void (*task)(void *work, int index), void *work);

#ifdef __cplusplus
}
#endif

#endif
