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
  MostAxes = 5,
  MostItems = 65536,
  MostSpans = 2048, /* Of more buffers than this, any may be taken to overlap. */
  UploadWords = 508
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

/* An argument of a kernel that has lists. A plain pointer is like a list of one, with no slots. */
typedef struct {
  const void *items;
  const size_t *lengths;
  size_t count, width;
  int countSlot, sharingSlot; /* Where its summaries go among the values, or 0. Only pointers have the second. */
} List;

typedef struct {
  int64_t grid[3];
  uint64_t *values; /* A slot for each parameter. The driver reads its low bytes. */
  uint64_t *lengths;
  const List *lists;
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

/* Lists. */

typedef struct {
  uint64_t start, end;
  int sharingSlot;
} Span;

HELPER uint64_t member(const List *list, size_t index) {
  uint64_t address;
  memcpy(&address, (const char *)list->items + index * sizeof address, sizeof address);
  return address;
}

/* A Shell sort, since `qsort` may allocate. */
HELPER void sortSpans(Span *spans, size_t count) {
  for (size_t gap = 1093; gap > 0; gap /= 3) {
    for (size_t next = gap; next < count; next++) {
      Span span = spans[next];
      size_t at = next;
      for (; at >= gap && spans[at - gap].start > span.start; at -= gap) spans[at] = spans[at - gap];
      spans[at] = span;
    }
  }
}

HELPER void findSharing(Call *c, int listCount) {
  Span spans[MostSpans], furthest = {0, 0, 0};
  size_t count = 0;
  for (const List *list = c->lists; list < c->lists + listCount; list++) {
    for (size_t index = 0; list->lengths && index < list->count; index++) {
      uint64_t start = member(list, index);
      Span span = {start, start + list->lengths[index] * list->width, list->sharingSlot};
      if (count == MostSpans) return;
      if (span.end != start) spans[count++] = span;
    }
  }
  for (int slot = 0; slot < listCount; slot++)
    if (c->lists[slot].sharingSlot) c->values[c->lists[slot].sharingSlot] = 0;
  sortSpans(spans, count);
  for (const Span *span = spans; span < spans + count; span++) {
    if (span->start < furthest.end && span->sharingSlot) c->values[span->sharingSlot] = 1;
    if (span->start < furthest.end && furthest.sharingSlot) c->values[furthest.sharingSlot] = 1;
    if (span->end > furthest.end) furthest = *span;
  }
}

/* Works out what the host program knows of each list. */
HELPER int readLists(Call *c, const List *lists, int listCount) {
  c->lists = lists;
  for (int slot = 0; slot < listCount; slot++) {
    const List *list = &lists[slot];
    if (!list->countSlot) continue;
    if (list->count > MostItems) return fail(TEENYC_BAD_ARGUMENT, "a list has more than 65536 items");
    if (list->count && (!list->items || (list->sharingSlot && !list->lengths)))
      return fail(TEENYC_BAD_ARGUMENT, "a list is NULL, and its count is not 0");
    c->values[list->countSlot] = list->count;
    if (!list->sharingSlot) {
      /* Guards ask only about the low bits of integers. */
      c->values[slot] = 64;
      for (size_t index = 0; index < list->count; index++)
        c->values[slot] |= ((const unsigned char *)list->items)[index * list->width] % 64u;
      continue;
    }
    c->values[list->sharingSlot] = 1;
    for (size_t index = 0; index < list->count; index++) {
      if (!member(list, index) && list->lengths[index])
        return fail(TEENYC_BAD_ARGUMENT, "a member of a list is NULL with a length");
      if ((member(list, index) | list->lengths[index]) >> 57)
        return fail(TEENYC_BAD_ARGUMENT, "a member's address or length is past the address space");
      c->values[slot] |= member(list, index);
      if (list->lengths[index] > c->lengths[slot]) c->lengths[slot] = list->lengths[index];
    }
  }
  findSharing(c, listCount);
  return TEENYC_OK;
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

/* Writes the tables of the lists in those slots, one after another, each from a whole word. */
HELPER int upload(const Call *c, Image *image, uint64_t address, const int *slots, int slotCount) {
  static const unsigned grid[] = {1, 1, 1};
  uint64_t count = 0, words[UploadWords] = {0};
  void *function = NULL, *arguments[] = {&address, &count, words};
  TRY(load(c, image, &function));
  for (int place = 0; place < slotCount; place++) {
    const List *list = &c->lists[slots[place]];
    size_t size = list->count * (list->sharingSlot ? sizeof *words : list->width);
    for (size_t at = 0; at < size; at += sizeof *words) {
      if (count == UploadWords) {
        TRY(launch(c, image, function, grid, arguments));
        address += sizeof words;
        count = 0;
      }
      words[count] = 0;
      memcpy(&words[count++], (const char *)list->items + at, size - at < sizeof *words ? size - at : sizeof *words);
    }
  }
  return count ? launch(c, image, function, grid, arguments) : TEENYC_OK;
}
