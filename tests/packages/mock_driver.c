/* Stands in for libcuda. A handle is the address of its image, and a launch calls the test's hook. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int arch = 90, shared_limit = 227 * 1024, driver_version = 13000, has_context = 1, load_status = 0;
int loads, unloads, launches, shared_allowed, current_device, devices_told, blocks_held;
void (*on_launch)(const char *image, const unsigned *grid_and_block, unsigned shared, void *stream, void **arguments);

int cuCtxGetDevice(int *device) { *device = current_device; return has_context ? 0 : 201; }
int cuDriverGetVersion(int *version) { *version = driver_version; return 0; }
int cuGetErrorString(int status, const char **text) { *text = "the mock says no"; return 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == 75 ? arch / 10 : attribute == 76 ? arch % 10 : attribute == 16 ? 132 : 0;
  if (attribute == 97) *value = shared_limit;
  return 0;
}

int cuLibraryLoadData(const void **library, const void *image) {
  usleep(5000); /* Long enough for threads to meet here. */
  *library = image;
  if (!load_status) __atomic_add_fetch(&loads, 1, __ATOMIC_SEQ_CST);
  return load_status;
}

int cuLibraryUnload(void *library) { __atomic_add_fetch(&unloads, 1, __ATOMIC_SEQ_CST); return 0; }
int cuLibraryGetKernel(void **kernel, void *library, const char *name) { *kernel = library; return 0; }
int cuKernelGetFunction(void **function, void *kernel) { *function = kernel; return 0; }

int cuKernelSetAttribute(int attribute, int value, void *kernel, int device) {
  devices_told |= 1 << device;
  if (value > shared_allowed) shared_allowed = value;
  return attribute != 8;
}

/* Leaves its arguments in the map, for the test to read back. */
int cuTensorMapEncodeTiled(uint64_t *map, int type, uint32_t rank, void *base, const uint64_t *sizes,
                           const uint64_t *pitches, const uint32_t *box, const uint32_t *steps, int interleave,
                           int swizzle, int promotion, int fill) {
  uint64_t head[] = {(uint64_t)base, 1 << 21, rank, type, swizzle, fill};
  if ((uintptr_t)map % 64 || (uintptr_t)base % 16 || rank > 3 || interleave) return 1;
  memcpy(map, head, sizeof head);
  for (uint32_t axis = 0; axis < rank; axis++) {
    if (steps[axis] != 1 || (axis && pitches[axis - 1] % 16)) return 1;
    map[6 + axis] = sizes[axis];
    map[9 + axis] = axis ? pitches[axis - 1] : 0;
    map[12 + axis] = box[axis];
  }
  return 0;
}

int cuLaunchKernel(const char *function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                   unsigned block_z, unsigned shared, void *stream, void **arguments, void **extra) {
  unsigned sizes[] = {x, y, z, block_x, block_y, block_z};
  if (!(x && y && z) || (shared > 48 * 1024 && (int)shared > shared_allowed)) return 1;
  __atomic_add_fetch(&launches, 1, __ATOMIC_SEQ_CST);
  if (on_launch) on_launch(function, sizes, shared, stream, arguments);
  return 0;
}

/* What the Python launcher calls besides. */
int cuInit(void) { return 0; }
int cuDeviceGet(int *device) { *device = 0; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGetName(char *name) { strcpy(name, "mock"); return 0; }
int cuPointerGetAttribute(int *ordinal) { *ordinal = 0; return 0; }
int cuDevicePrimaryCtxRetain(void **context) { *context = &arch; return 0; }
int cuCtxGetCurrent(void **context) { *context = &arch; return 0; }
int cuCtxPushCurrent_v2(void) { return 0; }
int cuCtxPopCurrent_v2(void) { return 0; }
int cuModuleLoadData(void **module, const char *image) { *module = (void *)image; return memcmp(image, "\177ELF", 4) != 0; }
int cuModuleGetFunction(void **function, void *module) { *function = module; return 0; }
int cuFuncSetAttribute(void *function, int attribute, int value) { return cuKernelSetAttribute(attribute, value, function, 0); }
int cuTensorMapReplaceAddress(uint64_t *map, uint64_t base) { *map = base; return base % 16 != 0; }
int cuMemFreeAsync(void *block) { free(block); blocks_held--; return 0; }
int cuThreadExchangeStreamCaptureMode(void) { return 0; }

uint64_t latest_block[2]; /* Its address and size. */

int cuMemAllocAsync(void **block, size_t size) {
  int status = posix_memalign(block, 256, size);
  blocks_held++;
  latest_block[0] = (uint64_t)*block, latest_block[1] = size;
  return status;
}

typedef struct {
  unsigned grid[3], block[3], shared;
  void *stream;
} Config;

int cuLaunchKernelEx(const Config *c, const char *function, void **arguments) {
  return cuLaunchKernel(function, c->grid[0], c->grid[1], c->grid[2], c->block[0], c->block[1], c->block[2], c->shared,
                        c->stream, arguments, NULL);
}
