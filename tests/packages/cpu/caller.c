/* A caller of ops_cpu.a. It is C99 and C++11. It prints what it finds, and the tests say what that should be. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ops_cpu.h"

enum { N = 100000, ACROSS = 50, DOWN = 40 };
static float x[N], y[N + 1];
static int32_t numbers[ACROSS * DOWN], divisors[ACROSS * DOWN];
static int calls, most_tasks;

static void backwards(void *pool, int count, teenyc_task *task, void *work) {
  if (pool != &calls) abort();
  calls++;
  most_tasks = count > most_tasks ? count : most_tasks;
  while (count--) task(work, count);
}

/* The workspace starts at an odd address, and is just as large as was asked. */
static teenyc_cpu cpu_with(int workers, size_t size) {
  teenyc_cpu cpu = {(char *)malloc(size + 1) + 1, size, workers ? backwards : NULL, &calls, workers, "", 0, 0};
  calls = most_tasks = 0;
  return cpu;
}

static void show(const char *name, const teenyc_cpu *cpu, int status) {
  printf("== %s\n%d\n", name, status);
  if (status == TEENYC_FAULT) printf("program %d, value %d\n", (int)cpu->program, (int)cpu->value);
  if (status != TEENYC_OK) printf("%s\n", cpu->error);
}

static void scale(const char *name, int workers, int n, size_t length, size_t short_by) {
  const int64_t grid = (n + 15) / 16;
  teenyc_cpu cpu = cpu_with(workers, ops_cpu_scale_workspace_size(workers, grid, 1, 1, n, 0.5f) - short_by);
  int right = 0;
  for (int i = 0; i < N; i++) x[i] = (float)i, y[i] = -1;
  y[N] = -1;
  show(name, &cpu, ops_cpu_scale(&cpu, grid, 1, 1, x, N, y, length, n, 0.5f));
  while (y[right] == (float)right / 2) right++;
  printf("%d right, then %g; %d calls of %d\n", right, y[length], calls, most_tasks);
}

static void divide(const char *name, int workers, int first_zero) {
  teenyc_cpu cpu = cpu_with(workers, ops_cpu_divide_workspace_size(workers, ACROSS, DOWN, 2));
  for (int i = 0; i < ACROSS * DOWN; i++) numbers[i] = 9 * i + 9, divisors[i] = i < first_zero ? 3 : 0;
  show(name, &cpu, ops_cpu_divide(&cpu, numbers, ACROSS * DOWN, divisors, ACROSS * DOWN, ACROSS, DOWN, 2));
  printf("%d\n", numbers[first_zero - 1]);
}

int main(void) {
  double out[10] = {0};
  teenyc_cpu cpu = cpu_with(0, 1 << 16), none = cpu_with(0, 0), idle = cpu_with(-1, 1 << 16);
  printf("== target\n%s\n", ops_cpu_target() ? ops_cpu_target() : "none");
  scale("alone", 0, N, N, 0);
  scale("threads", 2, N, N, 0);
  scale("small", 5, 100, N, 0);
  scale("short buffer", 5, N, 70000, 0);
  scale("short workspace", 5, N, N, 1 << 9);
  divide("division", 3, ACROSS * DOWN);
  divide("by zero", 3, 777);
  show("scalars", &cpu,
       ops_cpu_scalars(&cpu, out, 10, true, -2, 200, -300, 4000000000u, -5000000000, (uint64_t)1 << 63, 0xC100, 0.25f, 1e100));
  for (int i = 0; i < 10; i++) printf("%g ", out[i]);
  printf("\n");
  show("empty grid", &none, ops_cpu_scale(&none, 0, 1, 1, NULL, 0, NULL, 0, 0, 1));
  show("bad grid", &cpu, ops_cpu_scale(&cpu, 1, -1, 1, x, N, y, N, 1, 1));
  show("null", &cpu, ops_cpu_scale(&cpu, 1, 1, 1, NULL, N, y, N, 1, 1));
  show("no workers", &idle, ops_cpu_scale(&idle, 1, 1, 1, x, N, y, N, 1, 1));
  show("endless", &cpu, ops_cpu_scale(&cpu, 1, 1, 1, x, SIZE_MAX, y, SIZE_MAX, 16, 1));
  printf("== no cpu\n%d\n", ops_cpu_scale(NULL, 1, 1, 1, x, N, y, N, 1, 1));
  return 0;
}
