#include <string.h>

/* The names defined here have no underscore, so none can clash with a kernel's function. */

#define HELPER static inline __attribute__((unused))

/* The CUDA driver, under names of our own: this compiles with or without cuda.h. */
#ifdef __cplusplus
extern "C" {
#endif
int driverCtxGetDevice(int *) __asm__("cuCtxGetDevice");
int driverDeviceGetAttribute(int *, int, int) __asm__("cuDeviceGetAttribute");
int driverGetVersion(int *) __asm__("cuDriverGetVersion");
int driverGetErrorString(int, const char **) __asm__("cuGetErrorString");
int driverLibraryLoadData(void **, const void *, void *, void **, unsigned, void *, void **, unsigned)
    __asm__("cuLibraryLoadData");
int driverLibraryUnload(void *) __asm__("cuLibraryUnload");
int driverLibraryGetKernel(void **, void *, const char *) __asm__("cuLibraryGetKernel");
int driverKernelSetAttribute(int, int, void *, int) __asm__("cuKernelSetAttribute");
int driverKernelGetFunction(void **, void *) __asm__("cuKernelGetFunction");
int driverTensorMapEncodeTiled(void *, int, uint32_t, void *, const uint64_t *, const uint64_t *,
                               const uint32_t *, const uint32_t *, int, int, int, int)
    __asm__("cuTensorMapEncodeTiled");
int driverLaunchKernel(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                       struct CUstream_st *, void **, void **) __asm__("cuLaunchKernel");
#ifdef __cplusplus
}
#endif

enum {
  AttributeSms = 16,
  AttributeMajor = 75,
  AttributeMinor = 76,
  AttributeSharedOptIn = 97,
  KernelMaxDynamicShared = 8,
  L2Promotion128Bytes = 2,
  MostAxes = 5
};

__extension__ typedef __int128 Wide;

typedef struct {
  const char *bytes, *symbol;
  int threads, sharedBytes;
  void *kernel;         /* The driver's handle, which serves every context. */
  uint64_t readyDevices; /* A bit for each device that has been told `sharedBytes`. */
} Image;

typedef struct {
  uint64_t words[16];
} __attribute__((aligned(128))) TensorMap;

typedef struct {
  int64_t grid[3];
  uint64_t *values; /* A slot for each parameter. The driver reads its low bytes. */
  const uint64_t *lengths;
  int device, arch, driver, sms, sharedBytes;
  size_t *sizeWanted; /* Set when the caller asks only for the size of the scratch memory. */
  struct CUstream_st *stream;
  uint64_t scratch, scratchBytes;
} Call;

static __thread const char *lastError = "no error";

HELPER int fail(int code, const char *message) {
  lastError = message;
  return code;
}

HELPER int fromDriver(int status) {
  const char *text = NULL;
  if (status == 0) return TEENYC_OK;
  driverGetErrorString(status, &text);
  return fail(status, text ? text : "unknown CUDA error");
}

#define TRY(action)                 \
  do {                              \
    int tried = (action);           \
    if (tried != 0) return tried;   \
  } while (0)

/* The integers of a host program. None overflows, and no divisor is zero. */

HELPER Wide times(Wide a, Wide b) { return a * b; }
HELPER Wide floorDiv(Wide a, Wide b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }
HELPER Wide floorMod(Wide a, Wide b) { return a - floorDiv(a, b) * b; }
HELPER int isEqual(Wide a, Wide b) { return a == b; }
HELPER int differs(Wide a, Wide b) { return a != b; }
HELPER int isBelow(Wide a, Wide b) { return a < b; }
HELPER int isAtMost(Wide a, Wide b) { return a <= b; }

/* `bounds` has the spans' starts, and then their ends. */
HELPER int areApart(const int *pairs, int pairCount, const Wide *bounds, int spanCount, Wide mayShare) {
  const Wide *ends = bounds + spanCount;
  for (int pair = 0; pair < pairCount; pair++) {
    int a = pairs[2 * pair], b = pairs[2 * pair + 1];
    if (ends[a] > bounds[b] && ends[b] > bounds[a] && !(mayShare && bounds[a] == bounds[b])) return 0;
  }
  return 1;
}

/* Arguments. */

HELPER uint64_t floatBits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

HELPER uint64_t doubleBits(double value) {
  uint64_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

/* The device. */

HELPER int findDevice(Call *c) {
  int major = 0, minor = 0, status = driverCtxGetDevice(&c->device);
  if (status != 0) return fail(status, "this thread has no current CUDA context");
  TRY(fromDriver(driverDeviceGetAttribute(&major, AttributeMajor, c->device)));
  TRY(fromDriver(driverDeviceGetAttribute(&minor, AttributeMinor, c->device)));
  TRY(fromDriver(driverDeviceGetAttribute(&c->sms, AttributeSms, c->device)));
  TRY(fromDriver(driverGetVersion(&c->driver)));
  c->arch = 10 * major + minor;
  return fromDriver(driverDeviceGetAttribute(&c->sharedBytes, AttributeSharedOptIn, c->device));
}

HELPER int takeScratch(Call *c, Wide size) {
  if (c->sizeWanted) {
    *c->sizeWanted = (size_t)size;
  } else if (size > (Wide)c->scratchBytes || (size != 0 && c->scratch == 0)) {
    return fail(TEENYC_BAD_SCRATCH, "the scratch memory is too small: the `_scratch_size` function gives its size");
  } else if (size != 0 && c->scratch % TEENYC_SCRATCH_ALIGNMENT != 0) {
    return fail(TEENYC_BAD_SCRATCH, "the scratch memory is not aligned to 256 bytes");
  }
  return TEENYC_OK;
}

/* Takes no lock: of two threads that load one image, the slower unloads its copy. */
HELPER int load(const Call *c, Image *image, void **function) {
  void *kernel = __atomic_load_n(&image->kernel, __ATOMIC_ACQUIRE);
  uint64_t deviceBit = c->device < 64 ? (uint64_t)1 << c->device : 0;
  if (image->sharedBytes > c->sharedBytes)
    return fail(TEENYC_DOES_NOT_FIT, "the kernel needs more shared memory than the GPU has: lower its block sizes");
  if (!kernel) {
    void *library = NULL, *mine = NULL;
    int status;
    TRY(fromDriver(driverLibraryLoadData(&library, image->bytes, NULL, NULL, 0, NULL, NULL, 0)));
    status = driverLibraryGetKernel(&mine, library, image->symbol);
    if (status == 0 &&
        __atomic_compare_exchange_n(&image->kernel, &kernel, mine, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) {
      kernel = mine;
    } else {
      driverLibraryUnload(library);
    }
    TRY(fromDriver(status));
  }
  if (image->sharedBytes > 48 * 1024 && !(__atomic_load_n(&image->readyDevices, __ATOMIC_ACQUIRE) & deviceBit)) {
    TRY(fromDriver(driverKernelSetAttribute(KernelMaxDynamicShared, image->sharedBytes, kernel, c->device)));
    __atomic_fetch_or(&image->readyDevices, deviceBit, __ATOMIC_RELEASE);
  }
  return fromDriver(driverKernelGetFunction(function, kernel));
}

typedef struct {
  int dataType, swizzle, padsWithNan, rank;
  uint32_t box[MostAxes];
} Layout;

/* `axes` has the sizes and then the pitches. The driver takes no pitch for the innermost axis. */
HELPER int encode(TensorMap *map, const Layout *layout, uint64_t base, const uint64_t *axes, Wide span) {
  const uint32_t steps[MostAxes] = {1, 1, 1, 1, 1};
  int version = 0;
  TRY(fromDriver(driverTensorMapEncodeTiled(map, layout->dataType, (uint32_t)layout->rank, (void *)(uintptr_t)base,
                                            axes, axes + layout->rank + 1, layout->box, steps, 0, layout->swizzle,
                                            L2Promotion128Bytes, layout->padsWithNan)));
  /* Drivers up to 13.1 set a bit that lets the hardware read past a small tensor. */
  TRY(fromDriver(driverGetVersion(&version)));
  if (span < 128 * 1024 && version <= 13010) map->words[1] &= ~((uint64_t)1 << 21);
  return TEENYC_OK;
}

HELPER int launch(const Call *c, const Image *image, void *function, const unsigned *grid, void **arguments) {
  return fromDriver(driverLaunchKernel(function, grid[0], grid[1], grid[2], (unsigned)image->threads, 1, 1,
                                       (unsigned)image->sharedBytes, c->stream, arguments, NULL));
}
