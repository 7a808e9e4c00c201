#include "fake.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    MAX_OBJECTS = 16,
    HOST_BLOCK_BYTES = 4096,
    DEFAULT_SHARED_BYTES = 48 * 1024
};

struct CUctx_st {
    int unused;
};

struct CUfunc_st {
    atomic_int shared_bytes;
};

struct CUuserObject_st {
    int references;
    CUhostFn destroy;
    void *data;
};

/* An executable graph is a copy of this. */
struct CUgraph_st {
    CUuserObject objects[MAX_OBJECTS];
    int count;
};

struct CUstream_st {
    unsigned flags;
    CUgraph capture;
    cuuint64_t capture_id;
};

static struct CUctx_st primary;
static atomic_int captures;
static atomic_int captures_begun;
static _Thread_local CUcontext current;
static _Thread_local CUstreamCaptureMode capture_mode;
static _Thread_local bool in_destructor;

const char *const fake_names[FAKE_FUNCTIONS] = {
#define FAKE_NAME(name, version) #name,
    DRIVER_FUNCTIONS(FAKE_NAME)};

/* ---- Rules and failures ---- */

enum {
    FALLIBLE = 1,
    IN_CONTEXT = 2,
    UNSAFE = 4 /* breaks a capture, unless the thread is in relaxed mode */
};

static void require(bool holds, enum fake_function id, const char *breach) {
    if (!holds) {
        fake.breach = breach;
        fake.breacher = fake_names[id];
    }
}

static CUresult begin_call(enum fake_function id, int traits) {
    fake.calls[id]++;
    require(!in_destructor, id, "called from a user object's destructor");
    if (traits & IN_CONTEXT)
        require(current == &primary && fake.live[FAKE_CONTEXTS] > 0, id, "called with no context");
    if ((traits & UNSAFE) && captures > 0)
        require(capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED, id, "broke a capture");
    const bool counts = (traits & FALLIBLE) && (!fake.only || !strcmp(fake.only, fake_names[id]));
    if (!counts || fake.countdown == 0)
        return CUDA_SUCCESS;
    if (--fake.countdown > 0)
        return CUDA_SUCCESS;
    fake.failed = fake_names[id];
    return fake.failure;
}

#define BEGIN(name, traits)                                                                        \
    do {                                                                                           \
        const CUresult injected = begin_call(CALL_##name, traits);                                 \
        if (injected != CUDA_SUCCESS)                                                              \
            return injected;                                                                       \
    } while (0)

static void *create(enum fake_resource kind, size_t bytes) {
    fake.live[kind]++;
    return calloc(1, bytes);
}

static CUresult destroy(enum fake_resource kind, void *resource) {
    fake.live[kind]--;
    free(resource);
    return CUDA_SUCCESS;
}

static void *pointer_to(CUdeviceptr address) {
    return (void *)(uintptr_t)address;
}

// NOLINTBEGIN(misc-unused-parameters, readability-non-const-parameter): the driver's signatures

/* ---- Devices and contexts ---- */

static CUresult fake_cuGetErrorName(CUresult result, const char **name) {
    *name = NULL;
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        *name = "CUDA_ERROR_OUT_OF_MEMORY";
    if (result == CUDA_ERROR_NO_DEVICE)
        *name = "CUDA_ERROR_NO_DEVICE";
    if (result == CUDA_ERROR_UNKNOWN)
        *name = "CUDA_ERROR_UNKNOWN";
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult fake_cuInit(unsigned flags) {
    BEGIN(cuInit, FALLIBLE);
    if (fake.during_init)
        fake.during_init();
    return fake.devices > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

static CUresult fake_cuDeviceGetCount(int *count) {
    BEGIN(cuDeviceGetCount, FALLIBLE);
    *count = fake.devices;
    return CUDA_SUCCESS;
}

static CUresult fake_cuDeviceGet(CUdevice *device, int index) {
    BEGIN(cuDeviceGet, FALLIBLE);
    *device = index;
    return CUDA_SUCCESS;
}

static CUresult fake_cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    BEGIN(cuDeviceGetAttribute, FALLIBLE);
    if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        *value = fake.arch / 10;
    else if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        *value = fake.arch % 10;
    else if (which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        *value = fake.sms;
    else
        return CUDA_ERROR_INVALID_VALUE;
    return CUDA_SUCCESS;
}

static CUresult fake_cuDeviceGetName(char *name, int length, CUdevice device) {
    BEGIN(cuDeviceGetName, FALLIBLE);
    snprintf(name, (size_t)length, "Fake GPU %d", device);
    return CUDA_SUCCESS;
}

static CUresult fake_cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    BEGIN(cuDeviceTotalMem, FALLIBLE);
    *bytes = (size_t)80 << 30;
    return CUDA_SUCCESS;
}

static CUresult fake_cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    BEGIN(cuDevicePrimaryCtxRetain, FALLIBLE);
    fake.live[FAKE_CONTEXTS]++;
    *context = &primary;
    return CUDA_SUCCESS;
}

static CUresult fake_cuDevicePrimaryCtxRelease(CUdevice device) {
    BEGIN(cuDevicePrimaryCtxRelease, 0);
    return destroy(FAKE_CONTEXTS, NULL);
}

static CUresult fake_cuCtxGetCurrent(CUcontext *context) {
    BEGIN(cuCtxGetCurrent, FALLIBLE);
    *context = current;
    return CUDA_SUCCESS;
}

static CUresult fake_cuCtxSetCurrent(CUcontext context) {
    BEGIN(cuCtxSetCurrent, context == &primary ? FALLIBLE : 0);
    current = context;
    return CUDA_SUCCESS;
}

static CUresult fake_cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    const CUstreamCaptureMode wanted = *mode;
    BEGIN(cuThreadExchangeStreamCaptureMode,
          wanted == CU_STREAM_CAPTURE_MODE_RELAXED ? FALLIBLE : 0);
    *mode = capture_mode;
    capture_mode = wanted;
    return CUDA_SUCCESS;
}

/* ---- Kernels ---- */

static CUresult fake_cuLibraryLoadData(CUlibrary *library, const void *code, CUjit_option *jit,
                                       void **jit_values, unsigned jit_count,
                                       CUlibraryOption *options, void **values, unsigned count) {
    BEGIN(cuLibraryLoadData, FALLIBLE | UNSAFE);
    require((uintptr_t)code % 8 == 0 && memcmp(code, "\x50\xed\x55\xba", 4) == 0,
            CALL_cuLibraryLoadData, "given no aligned fatbin");
    fake.libraries++;
    *library = (CUlibrary)code;
    return CUDA_SUCCESS;
}

static CUresult fake_cuLibraryGetModule(CUmodule *module, CUlibrary library) {
    BEGIN(cuLibraryGetModule, FALLIBLE | IN_CONTEXT | UNSAFE);
    *module = (CUmodule)library;
    return CUDA_SUCCESS;
}

static CUresult fake_cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    static struct CUfunc_st functions[1 << 16];
    static atomic_int count;
    BEGIN(cuModuleGetFunction, FALLIBLE | IN_CONTEXT | UNSAFE);
    *function = &functions[(size_t)count++ % (sizeof functions / sizeof *functions)];
    (*function)->shared_bytes = DEFAULT_SHARED_BYTES;
    return CUDA_SUCCESS;
}

/* For one block. An architecture that is not listed has the least of those since sm80. */
static int most_shared_kib(void) {
    if (fake.arch == 75)
        return 64;
    if (fake.arch == 80 || fake.arch == 87)
        return 163;
    return fake.arch == 90 || fake.arch == 100 ? 227 : 99;
}

static CUresult fake_cuFuncSetAttribute(CUfunction function, CUfunction_attribute which,
                                        int value) {
    BEGIN(cuFuncSetAttribute, FALLIBLE | IN_CONTEXT);
    if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
        return CUDA_SUCCESS;
    require(value <= most_shared_kib() * 1024, CALL_cuFuncSetAttribute,
            "asked for more shared memory than the GPU has");
    function->shared_bytes = value;
    return CUDA_SUCCESS;
}

static CUresult fake_cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function,
                                      void **arguments, void **extra) {
    BEGIN(cuLaunchKernelEx, FALLIBLE | IN_CONTEXT);
    require(config->gridDimX && config->gridDimX <= INT32_MAX && config->blockDimX &&
                config->blockDimX <= 1024 && arguments &&
                (int)config->sharedMemBytes <= function->shared_bytes,
            CALL_cuLaunchKernelEx, "given a launch that a GPU would refuse");
    for (unsigned i = 0; i < config->numAttrs; i++)
        if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
            fake.dependent_launches +=
                config->attrs[i].value.programmaticStreamSerializationAllowed;
    return CUDA_SUCCESS;
}

static CUresult fake_cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type,
                                            cuuint32_t rank, void *address, const cuuint64_t *shape,
                                            const cuuint64_t *strides, const cuuint32_t *box,
                                            const cuuint32_t *steps,
                                            CUtensorMapInterleave interleave,
                                            CUtensorMapSwizzle swizzle, CUtensorMapL2promotion l2,
                                            CUtensorMapFloatOOBfill fill) {
    BEGIN(cuTensorMapEncodeTiled, FALLIBLE | IN_CONTEXT);
    bool valid = fake.arch >= 90 && (uintptr_t)map % 64 == 0 && (uintptr_t)address % 16 == 0 &&
                 rank <= 5 && type == CU_TENSOR_MAP_DATA_TYPE_UINT16 &&
                 swizzle == CU_TENSOR_MAP_SWIZZLE_128B && box[0] % 8 == 0 && box[0] <= 64;
    for (cuuint32_t axis = 0; valid && axis < rank; axis++)
        valid = shape[axis] > 0 && shape[axis] <= 1ULL << 32 && box[axis] > 0 && box[axis] <= 256 &&
                steps[axis] > 0 && steps[axis] <= 8 &&
                (axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ULL << 40));
    require(valid, CALL_cuTensorMapEncodeTiled, "given a map that a GPU would refuse");
    return CUDA_SUCCESS;
}

/* ---- Memory, all of which is the host's ---- */

static CUresult fake_cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    BEGIN(cuMemAlloc, FALLIBLE | IN_CONTEXT | UNSAFE);
    if (bytes == 0)
        return CUDA_ERROR_INVALID_VALUE;
    fake.last_device_bytes = bytes;
    *address = (uintptr_t)create(FAKE_DEVICE_BLOCKS, bytes);
    return CUDA_SUCCESS;
}

static CUresult fake_cuMemFree(CUdeviceptr address) {
    BEGIN(cuMemFree, IN_CONTEXT | UNSAFE);
    return destroy(FAKE_DEVICE_BLOCKS, pointer_to(address));
}

static CUresult fake_cuMemHostAlloc(void **block, size_t bytes, unsigned flags) {
    BEGIN(cuMemHostAlloc, FALLIBLE | IN_CONTEXT | UNSAFE);
    *block =
        mmap(NULL, HOST_BLOCK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes > HOST_BLOCK_BYTES || *block == MAP_FAILED)
        abort();
    madvise(*block, HOST_BLOCK_BYTES, MADV_DONTFORK); /* a child cannot count on pinned memory */
    fake.live[FAKE_HOST_BLOCKS]++;
    fake.last_host_block = memset(*block, 0xff, bytes);
    return CUDA_SUCCESS;
}

static CUresult fake_cuMemHostGetDevicePointer(CUdeviceptr *address, void *block, unsigned flags) {
    BEGIN(cuMemHostGetDevicePointer, FALLIBLE | IN_CONTEXT);
    *address = (uintptr_t)block;
    return CUDA_SUCCESS;
}

static CUresult fake_cuMemFreeHost(void *block) {
    BEGIN(cuMemFreeHost, IN_CONTEXT | UNSAFE);
    munmap(block, HOST_BLOCK_BYTES);
    return destroy(FAKE_HOST_BLOCKS, NULL);
}

static CUresult fake_cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes,
                                     CUstream stream) {
    BEGIN(cuMemsetD8Async, FALLIBLE | IN_CONTEXT);
    require(stream && stream->flags == CU_STREAM_NON_BLOCKING && !stream->capture,
            CALL_cuMemsetD8Async, "used a stream that a capture can meet");
    memset(pointer_to(address), value, bytes);
    fake.unfinished_fills++;
    return CUDA_SUCCESS;
}

static CUresult fake_cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes,
                                   CUstream stream) {
    BEGIN(cuMemcpyAsync, FALLIBLE | IN_CONTEXT);
    memcpy(pointer_to(to), pointer_to(from), bytes);
    return CUDA_SUCCESS;
}

/* ---- Streams ---- */

static CUresult fake_cuStreamCreate(CUstream *stream, unsigned flags) {
    BEGIN(cuStreamCreate, FALLIBLE | IN_CONTEXT);
    *stream = create(FAKE_STREAMS, sizeof **stream);
    (*stream)->flags = flags;
    return CUDA_SUCCESS;
}

static CUresult fake_cuStreamSynchronize(CUstream stream) {
    BEGIN(cuStreamSynchronize, FALLIBLE | IN_CONTEXT | UNSAFE);
    require(!stream || !stream->capture, CALL_cuStreamSynchronize, "waited for a capture");
    fake.unfinished_fills = 0;
    return CUDA_SUCCESS;
}

static CUresult fake_cuStreamDestroy(CUstream stream) {
    BEGIN(cuStreamDestroy, IN_CONTEXT);
    return destroy(FAKE_STREAMS, stream);
}

/* ---- Graphs and user objects, from one thread at a time ---- */

static void release_object(CUuserObject object) {
    if (--object->references > 0)
        return;
    in_destructor = true;
    object->destroy(object->data);
    in_destructor = false;
    destroy(FAKE_USER_OBJECTS, object);
}

static CUresult destroy_graph(CUgraph graph) {
    for (int i = 0; i < graph->count; i++)
        release_object(graph->objects[i]);
    return destroy(FAKE_GRAPHS, graph);
}

static CUresult fake_cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    BEGIN(cuStreamBeginCapture, FALLIBLE);
    stream->capture = create(FAKE_GRAPHS, sizeof *stream->capture);
    stream->capture_id = (cuuint64_t)captures_begun++;
    captures++;
    return CUDA_SUCCESS;
}

static CUresult fake_cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    BEGIN(cuStreamEndCapture, FALLIBLE);
    if (!stream->capture)
        return CUDA_ERROR_ILLEGAL_STATE;
    *graph = stream->capture;
    stream->capture = NULL;
    captures--;
    return CUDA_SUCCESS;
}

static CUresult fake_cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status,
                                            cuuint64_t *id, CUgraph *graph,
                                            const CUgraphNode **nodes, size_t *count) {
    BEGIN(cuStreamGetCaptureInfo, FALLIBLE | IN_CONTEXT);
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    if (stream && stream->capture) {
        *status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
        *id = stream->capture_id;
        *graph = stream->capture;
    }
    if (count)
        *count = 0;
    return CUDA_SUCCESS;
}

static CUresult fake_cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph,
                                                 unsigned long long flags) {
    BEGIN(cuGraphInstantiateWithFlags, FALLIBLE | IN_CONTEXT);
    CUgraph copy = create(FAKE_GRAPHS, sizeof *copy);
    *copy = *graph;
    for (int i = 0; i < copy->count; i++)
        copy->objects[i]->references++;
    *executable = (CUgraphExec)copy;
    return CUDA_SUCCESS;
}

static CUresult fake_cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    BEGIN(cuGraphLaunch, FALLIBLE | IN_CONTEXT);
    return CUDA_SUCCESS;
}

static CUresult fake_cuGraphDestroy(CUgraph graph) {
    BEGIN(cuGraphDestroy, 0);
    return destroy_graph(graph);
}

static CUresult fake_cuGraphExecDestroy(CUgraphExec executable) {
    BEGIN(cuGraphExecDestroy, 0);
    return destroy_graph((CUgraph)executable);
}

static CUresult fake_cuUserObjectCreate(CUuserObject *object, void *data, CUhostFn destructor,
                                        unsigned references, unsigned flags) {
    BEGIN(cuUserObjectCreate, FALLIBLE);
    require(flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, CALL_cuUserObjectCreate, "given bad flags");
    *object = create(FAKE_USER_OBJECTS, sizeof **object);
    **object = (struct CUuserObject_st){(int)references, destructor, data};
    return CUDA_SUCCESS;
}

static CUresult fake_cuUserObjectRelease(CUuserObject object, unsigned count) {
    BEGIN(cuUserObjectRelease, 0);
    object->references -= (int)count - 1;
    release_object(object);
    return CUDA_SUCCESS;
}

static CUresult fake_cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count,
                                             unsigned flags) {
    BEGIN(cuGraphRetainUserObject, FALLIBLE);
    if (graph->count == MAX_OBJECTS)
        return CUDA_ERROR_OUT_OF_MEMORY;
    graph->objects[graph->count++] = object;
    object->references += flags == CU_GRAPH_USER_OBJECT_MOVE ? 0 : (int)count;
    return CUDA_SUCCESS;
}

/* ---- What dlsym finds ---- */

#define FAKE_MEMBER(name, version) .name = fake_##name,
struct fake fake = {
    .version = CUDA_VERSION,
    .devices = 1,
    .arch = 90,
    .sms = 132,
    .failure = CUDA_ERROR_UNKNOWN,
    .api = {DRIVER_FUNCTIONS(FAKE_MEMBER)},
};

CUresult cuDriverGetVersion(int *version) {
    if (fake.stub)
        return CUDA_ERROR_STUB_LIBRARY;
    *version = fake.version;
    return CUDA_SUCCESS;
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
CUresult cuGetProcAddress_v2(const char *symbol, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *found) {
#define FAKE_ADDRESS(name, version) (const void *)&fake.api.name,
    static const void *const members[FAKE_FUNCTIONS] = {DRIVER_FUNCTIONS(FAKE_ADDRESS)};
    const bool missing = fake.missing && strcmp(symbol, fake.missing) == 0;
    *function = NULL;
    for (int id = 0; id < FAKE_FUNCTIONS && !missing; id++)
        if (strcmp(symbol, fake_names[id]) == 0)
            memcpy((void *)function, members[id], sizeof *function);
    *found = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

// NOLINTEND(misc-unused-parameters, readability-non-const-parameter)
