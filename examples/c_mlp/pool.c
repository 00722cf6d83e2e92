#include "pool.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

/* A thread looks this often before it sleeps, since the next step tends to follow sooner than it could wake. */
enum { LOOKS = 200000 };

typedef struct {
  pthread_mutex_t lock;
  pthread_cond_t has_work, is_done;
  void (*task)(void *, int);
  void *work;
  atomic_int unclaimed, unfinished; /* They change under the lock, and are also watched without it. */
  bool stops;
  int helpers;
  pthread_t threads[];
} Pool;

/* The lock is held before and after, in both of these. */
static void run_tasks(Pool *pool) {
  while (pool->unclaimed > 0) {
    int index = --pool->unclaimed;
    pthread_mutex_unlock(&pool->lock);
    pool->task(pool->work, index);
    pthread_mutex_lock(&pool->lock);
    if (--pool->unfinished == 0) pthread_cond_signal(&pool->is_done);
  }
}

static void watch(Pool *pool, const atomic_int *count, bool until_zero) {
  pthread_mutex_unlock(&pool->lock);
  for (int look = 0; look < LOOKS && (*count == 0) != until_zero; look++) continue;
  pthread_mutex_lock(&pool->lock);
}

static void *help(void *argument) {
  Pool *pool = argument;
  pthread_mutex_lock(&pool->lock);
  while (!pool->stops) {
    run_tasks(pool);
    watch(pool, &pool->unclaimed, false);
    if (pool->unclaimed == 0 && !pool->stops) pthread_cond_wait(&pool->has_work, &pool->lock);
  }
  pthread_mutex_unlock(&pool->lock);
  return NULL;
}

void pool_for(void *argument, int count, void (*task)(void *, int), void *work) {
  Pool *pool = argument;
  pthread_mutex_lock(&pool->lock);
  pool->task = task;
  pool->work = work;
  pool->unclaimed = pool->unfinished = count;
  pthread_cond_broadcast(&pool->has_work);
  run_tasks(pool);
  watch(pool, &pool->unfinished, true);
  while (pool->unfinished > 0) pthread_cond_wait(&pool->is_done, &pool->lock);
  pthread_mutex_unlock(&pool->lock);
}

void *pool_start(int threads) {
  Pool *pool = threads < 1 ? NULL : calloc(1, sizeof *pool + (size_t)threads * sizeof(pthread_t));
  if (!pool) return NULL;
  pthread_mutex_init(&pool->lock, NULL);
  pthread_cond_init(&pool->has_work, NULL);
  pthread_cond_init(&pool->is_done, NULL);
  for (; pool->helpers < threads - 1; pool->helpers++) {
    if (pthread_create(&pool->threads[pool->helpers], NULL, help, pool) != 0) {
      pool_stop(pool);
      return NULL;
    }
  }
  return pool;
}

void pool_stop(void *argument) {
  Pool *pool = argument;
  pthread_mutex_lock(&pool->lock);
  pool->stops = true;
  pthread_cond_broadcast(&pool->has_work);
  pthread_mutex_unlock(&pool->lock);
  for (int helper = 0; helper < pool->helpers; helper++) pthread_join(pool->threads[helper], NULL);
  free(pool);
}
