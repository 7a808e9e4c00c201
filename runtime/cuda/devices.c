/* Finding and describing GPUs, none of which needs a context. */
#include "core/architecture.h"
#include "core/error.h"
#include "cuda/device.h"

attn_status cuda_device_count(int32_t *count, attn_error *error) {
    *count = 0;
    TRY(driver_open(error));
    TRY(DRIVER(error, cuDeviceGetCount, count));
    if (*count == 0)
        return fail(error, ATTN_NO_DEVICE, "CUDA: the driver finds no GPU");
    return ATTN_OK;
}

/* `argument` names the index in an error. */
static attn_status find_device(int32_t index, const char *argument, CUdevice *device,
                               attn_error *error) {
    int32_t count = 0;
    TRY(cuda_device_count(&count, error));
    if (index < 0 || index >= count)
        return fail(error, ATTN_NO_DEVICE, "%s: there is no CUDA device %d; the driver finds %d",
                    argument, index, count);
    return DRIVER(error, cuDeviceGet, device, index);
}

static attn_status describe(CUdevice device, attn_device_info *info, attn_error *error) {
    int major = 0;
    int minor = 0;
    size_t bytes = 0;
    TRY(DRIVER(error, cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
               device));
    TRY(DRIVER(error, cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
               device));
    TRY(DRIVER(error, cuDeviceGetAttribute, &info->workers,
               CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
    TRY(DRIVER(error, cuDeviceGetName, info->name, sizeof info->name, device));
    TRY(DRIVER(error, cuDeviceTotalMem, &bytes, device));
    info->name[sizeof info->name - 1] = '\0';
    info->arch = (attn_arch)(major * 10 + minor);
    info->driver_version = driver.version;
    info->memory_bytes = bytes;
    return ATTN_OK;
}

attn_status cuda_device_describe(int32_t index, attn_device_info *info, attn_error *error) {
    CUdevice device = 0;
    TRY(find_device(index, "index", &device, error));
    return describe(device, info, error);
}

/* An integrated GPU's memory clock does not give its bandwidth, so that is left unknown. */
static attn_status find_peak_memory(CUdevice device, float *bytes_per_ns, attn_error *error) {
    int is_integrated = 0;
    int khz = 0;
    int bits = 0;
    TRY(DRIVER(error, cuDeviceGetAttribute, &is_integrated, CU_DEVICE_ATTRIBUTE_INTEGRATED,
               device));
    TRY(DRIVER(error, cuDeviceGetAttribute, &khz, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, device));
    TRY(DRIVER(error, cuDeviceGetAttribute, &bits, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
               device));
    const float transfers_per_ns = 2e-6F * (float)khz; /* two in each cycle */
    *bytes_per_ns = is_integrated ? 0.0F : transfers_per_ns * (float)bits / 8.0F;
    return ATTN_OK;
}

attn_status cuda_find_target(attn_ctx *ctx, CUdevice *device, attn_error *error) {
    const attn_ctx_options *options = &ctx->options;
    attn_device_info info = {0};
    TRY(find_device(options->device_index, "options.device_index", device, error));
    TRY(describe(*device, &info, error));
    if (info.arch < OLDEST_GPU)
        return fail(error, ATTN_UNSUPPORTED,
                    "options.device_index: device %d, %s, is sm%u; the kernels need sm%d or later",
                    options->device_index, info.name, info.arch, OLDEST_GPU);
    ctx->target = (attn_target){
        .struct_size = sizeof(attn_target),
        .arch = options->arch_cap && options->arch_cap < info.arch ? options->arch_cap : info.arch,
        .workers = options->workers ? min32(options->workers, info.workers) : info.workers,
    };
    return find_peak_memory(*device, &ctx->peak_memory, error);
}
