/* Launches each generated kernel alone and then on threads, and compares its memory with what the generator expects.
 * through_c.py writes cases.h, and a file of pools for each seed. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "pool.h"

#define CASE(seed, arguments, sizes)                                                                         \
  static int launch_##seed(teenyc_cpu *cpu, char **pools) { return seed_##seed##_cpu_generated arguments; } \
  static size_t size_##seed(int workers) { return seed_##seed##_cpu_generated_workspace_size sizes; }
#define ROW(seed) {seed, launch_##seed, size_##seed, seed_##seed##_cpu_target},
#include "cases.h"

static const struct Case {
  int seed;
  int (*launch)(teenyc_cpu *, char **);
  size_t (*workspace_size)(int);
  const char *(*target)(void);
} cases[] = {ROWS};

enum { MOST_POOLS = 256, THREADS = 3, PATIENCE_SECONDS = 120 };

/* It ends where a page starts that nothing may touch. */
static char *guarded(size_t size) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE), whole = (size + page - 1) / page * page;
  char *start = mmap(NULL, whole + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED || mprotect(start + page, whole, PROT_READ | PROT_WRITE) != 0) abort();
  return memset(start + page + whole - size, 0xFF, size);
}

static int agrees(const struct Case *own, teenyc_cpu cpu) {
  struct {
    uint64_t width, count, sign; /* A zero may have either sign, if `sign` has that bit. */
  } shapes[MOST_POOLS];
  char name[64], *pools[MOST_POOLS], *expected[MOST_POOLS];
  int count = 0;
  snprintf(name, sizeof name, "seed_%d.pools", own->seed);
  FILE *file = fopen(name, "rb");
  for (; count < MOST_POOLS && fread(&shapes[count], sizeof *shapes, 1, file) == 1; count++) {
    size_t size = shapes[count].width * shapes[count].count;
    pools[count] = guarded(size), expected[count] = guarded(size);
    if (fread(pools[count], size, 1, file) + fread(expected[count], size, 1, file) != 2) abort();
  }
  cpu.workspace = guarded(cpu.workspace_size = own->workspace_size(cpu.workers));
  if (own->launch(&cpu, pools) != TEENYC_OK) return !printf("seed %d: %s\n", own->seed, cpu.error);
  for (int pool = 0; pool < count; pool++) {
    for (uint64_t at = 0, width = shapes[pool].width; at < shapes[pool].count; at++) {
      unsigned long long actual = 0, wanted = 0;
      memcpy(&actual, pools[pool] + at * width, width), memcpy(&wanted, expected[pool] + at * width, width);
      if (actual != wanted && ((actual | wanted) & ~shapes[pool].sign))
        return !printf("seed %d, %d workers: element %d of pool %d is %#llx, and should be %#llx\n", own->seed,
                       cpu.workers, (int)at, pool, actual, wanted);
    }
  }
  return 1;
}

int main(void) {
  const int count = sizeof cases / sizeof *cases;
  int failed = 0, status;
  setvbuf(stdout, NULL, _IONBF, 0);
  if (!cases->target()) {
    printf("this processor cannot run the code\n");
    return 2;
  }
  for (const struct Case *each = cases; each < cases + count; each++) {
    if (fork() == 0) {
      alarm(PATIENCE_SECONDS);
      teenyc_cpu threads = {.parallel_for = pool_for, .pool = pool_start(THREADS), .workers = THREADS};
      _exit(!(agrees(each, (teenyc_cpu){.workers = 1}) && agrees(each, threads)));
    }
    if (wait(&status) < 0) abort();
    if (WIFSIGNALED(status)) printf("seed %d: %s\n", each->seed, strsignal(WTERMSIG(status)));
    failed += status != 0;
  }
  printf("%d of %d kernels agree as %s\n", count - failed, count, cases->target());
  return failed != 0;
}
