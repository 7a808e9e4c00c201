/* Loading and launching kernels, none of which runs. */
#include <string.h>

#include "contract/attention.h"
#include "parts.h"

enum {
    DEFAULT_SHARED_BYTES = 48 * 1024
};

CUresult fake_cuLibraryLoadData(CUlibrary *library, const void *code, CUjit_option *jit,
                                void **jit_values, unsigned jit_count, CUlibraryOption *options,
                                void **values, unsigned count) {
    BEGIN(cuLibraryLoadData, FALLIBLE | UNSAFE);
    require((uintptr_t)code % 8 == 0 && memcmp(code, "\x50\xed\x55\xba", 4) == 0,
            CALL_cuLibraryLoadData, "given no aligned fatbin");
    fake.libraries++;
    *library = (CUlibrary)code;
    return CUDA_SUCCESS;
}

CUresult fake_cuLibraryGetModule(CUmodule *module, CUlibrary library) {
    BEGIN(cuLibraryGetModule, FALLIBLE | IN_CONTEXT | UNSAFE);
    *module = (CUmodule)library;
    return CUDA_SUCCESS;
}

CUresult fake_cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    static struct CUfunc_st functions[1 << 16];
    static atomic_int count;
    static struct CUfunc_st fallback = {DEFAULT_SHARED_BYTES, false, "attn_fallback"};
    BEGIN(cuModuleGetFunction, FALLIBLE | IN_CONTEXT | UNSAFE);
    /* A real driver has one function for each kernel. Only here do its users differ in size. */
    if (strcmp(name, "attn_fallback") == 0) {
        *function = &fallback;
        return CUDA_SUCCESS;
    }
    *function = &functions[(size_t)count++ % (sizeof functions / sizeof *functions)];
    (*function)->shared_bytes = DEFAULT_SHARED_BYTES;
    (*function)->name = name;
    (*function)->takes_plan = strstr(name, "attn_sm") || strstr(name, "attn_schedule");
    return CUDA_SUCCESS;
}

/* For one block. An architecture that is not listed has the least of those since sm80. */
static int most_shared_kib(void) {
    if (fake.arch == 75)
        return 64;
    if (fake.arch == 80 || fake.arch == 87)
        return 163;
    return fake.arch == 90 || fake.arch == 100 || fake.arch == 103 ? 227 : 99;
}

CUresult fake_cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
    BEGIN(cuFuncGetAttribute, FALLIBLE | IN_CONTEXT);
    if (which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
        *value = function->shared_bytes;
        return CUDA_SUCCESS;
    }
    *value = fake.compiled_for ? fake.compiled_for : fake.arch;
    return which == CU_FUNC_ATTRIBUTE_PTX_VERSION ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult fake_cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
    BEGIN(cuFuncSetAttribute, FALLIBLE | IN_CONTEXT);
    if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
        return CUDA_SUCCESS;
    require(value <= most_shared_kib() * 1024, CALL_cuFuncSetAttribute,
            "asked for more shared memory than the GPU has");
    function->shared_bytes = value;
    return CUDA_SUCCESS;
}

/* Counts a dependent launch, and returns the size of a cluster. */
static unsigned take_attributes(const CUlaunchConfig *config) {
    unsigned cluster_blocks = 1;
    for (unsigned i = 0; i < config->numAttrs; i++) {
        const CUlaunchAttributeValue *value = &config->attrs[i].value;
        if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
            fake.dependent_launches += value->programmaticStreamSerializationAllowed;
        if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
            cluster_blocks = value->clusterDim.x;
            require(fake.arch >= 90 && cluster_blocks > 0 && cluster_blocks <= 8 &&
                        config->gridDimX % cluster_blocks == 0 && value->clusterDim.y == 1 &&
                        value->clusterDim.z == 1,
                    CALL_cuLaunchKernelEx, "given a cluster that a GPU would refuse");
        }
    }
    return cluster_blocks;
}

CUresult fake_cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                               void **extra) {
    BEGIN(cuLaunchKernelEx, FALLIBLE | IN_CONTEXT);
    require(config->gridDimX && config->gridDimX <= INT32_MAX && config->blockDimX &&
                config->blockDimX <= 1024 && arguments &&
                (int)config->sharedMemBytes <= function->shared_bytes,
            CALL_cuLaunchKernelEx, "given a launch that a GPU would refuse");
    if (config->hStream && config->hStream->context != current)
        return CUDA_ERROR_INVALID_HANDLE;
    if (function->takes_plan && arguments && !(config->hStream && config->hStream->capture))
        note_launch(((const struct run_params *)arguments[0])->fault);
    if (config->hStream)
        config->hStream->last_launch = launches;
    const unsigned cluster_blocks = take_attributes(config);
    if (fake.on_launch)
        fake.on_launch(function, cluster_blocks, arguments);
    return CUDA_SUCCESS;
}

static uint64_t mix(uint64_t hash, uint64_t value) {
    return (hash ^ hash >> 29 ^ value) * 0x9E3779B97F4A7C15;
}

/* A fake map's first word is a hash of all but its address. Its last word is the complement. */
static void give_out(CUtensorMap *map, const void *address) {
    map->opaque[FAKE_MAP_ADDRESS] = (uintptr_t)address;
    fake.map_digest += mix(map->opaque[0], (uintptr_t)address);
}

CUresult fake_cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                     void *address, const cuuint64_t *shape,
                                     const cuuint64_t *strides, const cuuint32_t *box,
                                     const cuuint32_t *steps, CUtensorMapInterleave interleave,
                                     CUtensorMapSwizzle swizzle, CUtensorMapL2promotion l2,
                                     CUtensorMapFloatOOBfill fill) {
    BEGIN(cuTensorMapEncodeTiled, FALLIBLE | IN_CONTEXT);
    const bool of_bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT8;
    const cuuint32_t line_bytes = box[0] * (of_bytes ? 1 : 2);
    bool valid = fake.arch >= 90 && (uintptr_t)map % 64 == 0 && (uintptr_t)address % 16 == 0 &&
                 rank <= 5 && (of_bytes || type == CU_TENSOR_MAP_DATA_TYPE_UINT16) &&
                 swizzle == CU_TENSOR_MAP_SWIZZLE_128B && line_bytes % 16 == 0 && line_bytes <= 128;
    for (cuuint32_t axis = 0; valid && axis < rank; axis++)
        valid = shape[axis] > 0 && shape[axis] <= 1ULL << 32 && box[axis] > 0 && box[axis] <= 256 &&
                steps[axis] > 0 && steps[axis] <= 8 &&
                (axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ULL << 40));
    require(valid, CALL_cuTensorMapEncodeTiled, "given a map that a GPU would refuse");
    uint64_t hash = type;
    for (cuuint32_t axis = 0; axis < rank; axis++)
        hash = mix(mix(mix(hash, shape[axis]), box[axis]), axis ? strides[axis - 1] : 0);
    *map = (CUtensorMap){.opaque = {[0] = hash, [CU_TENSOR_MAP_NUM_QWORDS - 1] = ~hash}};
    give_out(map, address);
    return CUDA_SUCCESS;
}

CUresult fake_cuTensorMapReplaceAddress(CUtensorMap *map, void *address) {
    BEGIN(cuTensorMapReplaceAddress, FALLIBLE | IN_CONTEXT);
    require((uintptr_t)map % 64 == 0 && (uintptr_t)address % 16 == 0 &&
                map->opaque[CU_TENSOR_MAP_NUM_QWORDS - 1] == ~map->opaque[0],
            CALL_cuTensorMapReplaceAddress, "given a bad address, or a map that was never encoded");
    give_out(map, address);
    return CUDA_SUCCESS;
}
