/* A stand-in for libcuda.so.1 that runs nothing, and logs one line of JSON for each call of interest.
 * Device memory is host memory. A launch takes a microsecond for each program. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NO_CONTEXT = 201, BAD_PTX = 218, NEWER_PTX = 222, MAX_DEPTH = 8 };
enum { NOT_IN_CAPTURE = 900, CAPTURE_ISOLATION = 905, CAPTURE_IMPLICIT = 906 };

typedef struct {
    unsigned grid[3], block[3], shared;
    uint64_t stream, attributes;
    unsigned attribute_count;
} Config;

/* A hand-made image has a letter for each parameter: `v` for 8 bytes, `m` for a tensor map.
 * The kernel that writes tables has `w`, for as many words as the parameter before it says. */
typedef struct {
    char parameters[64], name[64];
    int allowed_shared;
} Function;

int mock_capturing, mock_launch_status, mock_rejects_ptx;
int mock_capturing_streams; /* A bit for each stream that is in a capture. `mock_capturing` means all. */
volatile int mock_is_busy;  /* While it is set, no event completes. */
void (*mock_on_launch)(void);
static FILE *out;
static double now;
static __thread uint64_t contexts[MAX_DEPTH];
static __thread int depth;

#define LOG(...) (fprintf(out, __VA_ARGS__), fflush(out), 0)
#define NEEDS_CONTEXT if (!depth) return NO_CONTEXT

static int captures(uint64_t stream) { return mock_capturing || (stream < 31 && mock_capturing_streams >> stream & 1); }
static int setting(const char *name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

int cuInit(void) { return !(out = fopen(getenv("MOCK_CUDA_LOG"), "a")); }
int cuDriverGetVersion(int *version) { *version = setting("MOCK_CUDA_VERSION", 13000); return 0; }
int cuGetErrorString(int status, const char **text) { *text = status ? "mock error" : ""; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGetName(char *name) { strcpy(name, "Mock GPU"); return 0; }
int cuPointerGetAttribute(int *ordinal, int what, uint64_t address) { *ordinal = 0; return what != 9 || address < 4096; }
int cuDevicePrimaryCtxRetain(uint64_t *context, int device) { *context = 100 + device; return 0; }
int cuCtxPushCurrent_v2(uint64_t context) { contexts[depth++] = context; return 0; }
int cuCtxPopCurrent_v2(void) { depth--; return 0; }
int cuCtxGetCurrent(uint64_t *context) { *context = depth ? contexts[depth - 1] : 0; return 0; }
int cuThreadExchangeStreamCaptureMode(void) { return 0; }
int cuStreamSynchronize(uint64_t stream) { return captures(stream) ? NOT_IN_CAPTURE : 0; }

int cuStreamIsCapturing(uint64_t stream, int *state) {
    *state = captures(stream);
    return stream <= 1 && mock_capturing_streams ? CAPTURE_IMPLICIT : 0;
}

int cuDeviceGetAttribute(int *value, int attribute) {
    const int values[128] = {[16] = 10, [38] = 1024, [75] = 9, [76] = 0, [97] = 100000};
    *value = values[attribute];
    return 0;
}

int cuModuleLoadData(Function **module, const char *image) {
    NEEDS_CONTEXT;
    const char *ptx = strstr(image, ".version ");
    if (ptx && 10 * (ptx[9] - '0') + ptx[11] - '0' > setting("MOCK_CUDA_PTX", 99)) return NEWER_PTX;
    if (ptx && mock_rejects_ptx) return BAD_PTX;
    *module = calloc(1, sizeof **module);
    memcpy((*module)->parameters, image, strspn(image, "vm"));
    if (strstr(image, ".entry teenyc_upload(")) strcpy((*module)->parameters, "vvw");
    (*module)->allowed_shared = 48 * 1024;
    return 0;
}

int cuModuleGetFunction(Function **function, Function *module, const char *name) {
    snprintf(module->name, sizeof module->name, "%s", name);
    *function = module;
    return 0;
}

int cuFuncSetAttribute(Function *function, int attribute, int value) {
    function->allowed_shared = value;
    return attribute != 8;
}

static void log_words(const uint64_t *words, uint64_t count) {
    for (uint64_t i = 0; i < count; i++) fprintf(out, "%s%" PRIu64, i ? ", " : "", words[i]);
}

int cuLaunchKernelEx(const Config *c, const Function *function, uint64_t **parameters) {
    NEEDS_CONTEXT;
    if (mock_launch_status) return mock_launch_status;
    if ((int)c->shared > function->allowed_shared || c->attribute_count) return 1;
    flockfile(out);
    now += 1e-3 * c->grid[0] * c->grid[1] * c->grid[2];
    fprintf(out, "[\"launch\", \"%s\", [%u, %u, %u], %u, %" PRIu64 ", %" PRIu64 ", [", function->name,
            c->grid[0], c->grid[1], c->grid[2], c->block[0], c->stream, contexts[depth - 1]);
    for (int i = 0; function->parameters[i]; i++) {
        const uint64_t *p = parameters[i];
        fputs(i ? ", " : "", out);
        if (function->parameters[i] == 'v') fprintf(out, "%" PRIu64, *p);
        else if (function->parameters[i] == 'w') log_words(p, *parameters[i - 1]);
        else fprintf(out, "[%" PRIu64 ", %" PRIu64 ", %" PRIu64 ", %" PRIu64 ", %" PRIu64 "]", p[0], p[2], p[3], p[4], p[5]);
    }
    (void)LOG("]]\n");
    funlockfile(out);
    if (mock_on_launch) mock_on_launch();
    return 0;
}

/* The map holds the address, then flags, both sizes, the outer stride and the box's inner side. */
int cuTensorMapEncodeTiled(uint64_t *map, int type, unsigned rank, uint64_t address, const uint64_t *shape,
                           const uint64_t *strides, const uint32_t *box) {
    NEEDS_CONTEXT;
    const uint64_t fields[] = {address, type, shape[0], shape[rank - 1], strides[0], box[0]};
    memcpy(map, fields, sizeof fields);
    return (uintptr_t)map % 64 || address % 16;
}

int cuMemAllocAsync(void **block, size_t size, uint64_t stream) {
    NEEDS_CONTEXT;
    return posix_memalign(block, 256, size) ||
           LOG("[\"allocate\", %" PRIuPTR ", %zu, %" PRIu64 "]\n", (uintptr_t)*block, size, stream);
}

int cuMemFreeAsync(void *block, uint64_t stream) {
    (void)LOG("[\"free\", %" PRIuPTR ", %" PRIu64 "]\n", (uintptr_t)block, stream);
    free(block);
    return 0;
}

int cuMemsetD8Async(void *block, unsigned char byte, size_t size) { memset(block, byte, size); return 0; }
int cuMemsetD2D8Async(char *block, size_t pitch, unsigned char byte, size_t size, size_t rows) {
  while (rows--) memset(block + rows * pitch, byte, size);
  return 0;
}
int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t size) { memcpy(to, from, size); return 0; }
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t size) { memcpy(to, from, size); return 0; }

typedef struct {
    double time;
    uint64_t stream;
} Event;

int cuEventCreate(Event **event) { NEEDS_CONTEXT; return !(*event = malloc(sizeof **event)); }
int cuEventRecord(Event *event, uint64_t stream) { *event = (Event){now, stream}; return 0; }
int cuEventSynchronize(void) { while (mock_is_busy) usleep(100); return 0; }
int cuEventElapsedTime(float *time, Event *start, Event *end) { *time = end->time - start->time; return 0; }
int cuEventDestroy_v2(Event *event) { free(event); return 0; }

int cuStreamWaitEvent(uint64_t stream, Event *event) {
    if (captures(stream) && !captures(event->stream)) return CAPTURE_ISOLATION;
    return LOG("[\"wait\", %" PRIu64 ", %" PRIu64 "]\n", stream, event->stream);
}
