/* Devices and contexts. */
#include <stdio.h>

#include "parts.h"

CUresult fake_cuGetErrorName(CUresult result, const char **name) {
    *name = NULL;
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        *name = "CUDA_ERROR_OUT_OF_MEMORY";
    if (result == CUDA_ERROR_NO_DEVICE)
        *name = "CUDA_ERROR_NO_DEVICE";
    if (result == CUDA_ERROR_UNKNOWN)
        *name = "CUDA_ERROR_UNKNOWN";
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult fake_cuInit(unsigned flags) {
    BEGIN(cuInit, FALLIBLE);
    if (fake.during_init)
        fake.during_init();
    return fake.devices > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult fake_cuDeviceGetCount(int *count) {
    BEGIN(cuDeviceGetCount, FALLIBLE);
    *count = fake.devices;
    return CUDA_SUCCESS;
}

CUresult fake_cuDeviceGet(CUdevice *device, int index) {
    BEGIN(cuDeviceGet, FALLIBLE);
    *device = index;
    return CUDA_SUCCESS;
}

CUresult fake_cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    BEGIN(cuDeviceGetAttribute, FALLIBLE);
    if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        *value = fake.arch / 10;
    else if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        *value = fake.arch % 10;
    else if (which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        *value = fake.sms;
    else if (which == CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)
        *value = fake.memory_khz;
    else if (which == CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)
        *value = fake.memory_bits;
    else if (which == CU_DEVICE_ATTRIBUTE_INTEGRATED)
        *value = fake.is_integrated;
    else
        return CUDA_ERROR_INVALID_VALUE;
    return CUDA_SUCCESS;
}

CUresult fake_cuDeviceGetName(char *name, int length, CUdevice device) {
    BEGIN(cuDeviceGetName, FALLIBLE);
    snprintf(name, (size_t)length, "Fake GPU %d", device);
    return CUDA_SUCCESS;
}

CUresult fake_cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    BEGIN(cuDeviceTotalMem, FALLIBLE);
    *bytes = (size_t)80 << 30;
    return CUDA_SUCCESS;
}

CUresult fake_cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    BEGIN(cuDevicePrimaryCtxRetain, FALLIBLE);
    fake.live[FAKE_CONTEXTS]++;
    *context = &primary;
    return CUDA_SUCCESS;
}

CUresult fake_cuDevicePrimaryCtxRelease(CUdevice device) {
    BEGIN(cuDevicePrimaryCtxRelease, 0);
    return destroy(FAKE_CONTEXTS, NULL);
}

CUresult fake_cuCtxGetCurrent(CUcontext *context) {
    BEGIN(cuCtxGetCurrent, FALLIBLE);
    *context = current;
    return CUDA_SUCCESS;
}

CUresult fake_cuCtxGetDevice(CUdevice *device) {
    BEGIN(cuCtxGetDevice, FALLIBLE);
    *device = current == &primary || current == fake_own_context ? 0 : 1;
    return CUDA_SUCCESS;
}

CUresult fake_cuCtxSetCurrent(CUcontext context) {
    BEGIN(cuCtxSetCurrent, context == &primary ? FALLIBLE : 0);
    current = context;
    return CUDA_SUCCESS;
}

CUresult fake_cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    const CUstreamCaptureMode wanted = *mode;
    BEGIN(cuThreadExchangeStreamCaptureMode,
          wanted == CU_STREAM_CAPTURE_MODE_RELAXED ? FALLIBLE : 0);
    *mode = capture_mode;
    capture_mode = wanted;
    return CUDA_SUCCESS;
}
