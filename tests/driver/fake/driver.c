/* The rules and failures that every call passes through, and what dlsym finds. */
#include <stdlib.h>
#include <string.h>

#include "parts.h"

struct CUctx_st primary;
CUcontext fake_own_context = &(struct CUctx_st){0};
atomic_int captures;
_Thread_local CUcontext current;
_Thread_local CUstreamCaptureMode capture_mode;
_Thread_local bool in_destructor;
_Thread_local long launches;
_Thread_local long finished_launches;

const char *const fake_names[FAKE_FUNCTIONS] = {
#define FAKE_NAME(name, version) #name,
    DRIVER_FUNCTIONS(FAKE_NAME)};

void require(bool holds, enum fake_function id, const char *breach) {
    if (!holds) {
        fake.breach = breach;
        fake.breacher = fake_names[id];
    }
}

CUresult begin_call(enum fake_function id, int traits) {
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

void *create(enum fake_resource kind, size_t bytes) {
    fake.live[kind]++;
    return calloc(1, bytes);
}

CUresult destroy(enum fake_resource kind, void *resource) {
    fake.live[kind]--;
    free(resource);
    return CUDA_SUCCESS;
}

/* ---- What dlsym finds ---- */

#define FAKE_MEMBER(name, version) .name = fake_##name,
struct fake fake = {
    .version = CUDA_VERSION,
    .devices = 1,
    .arch = 90,
    .sms = 132,
    .memory_khz = 2619000,
    .memory_bits = 5120,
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
