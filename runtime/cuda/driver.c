#include "cuda/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "core/error.h"

/* A driver runs code from any toolkit of its own major version or an earlier one. */
enum {
    NEEDED_MAJOR = CUDA_VERSION / 1000
};

struct driver driver;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool opened; /* guarded by `lock` */
static bool forked; /* written only while a new child still has one thread */
static pthread_once_t watch_once = PTHREAD_ONCE_INIT;
static bool watching;

static const char *result_name(CUresult result) {
    const char *name = NULL;
    return driver.cuGetErrorName(result, &name) == CUDA_SUCCESS ? name : "an unknown error";
}

attn_status driver_check(CUresult result, const char *function, attn_error *error) {
    if (result == CUDA_SUCCESS)
        return ATTN_OK;
    return fail(error, result == CUDA_ERROR_OUT_OF_MEMORY ? ATTN_OUT_OF_MEMORY : ATTN_DRIVER_ERROR,
                "%s: the CUDA driver returned %s (%d)", function, result_name(result), (int)result);
}

/* A lock that is held in the child belongs to a thread that was opening the driver. */
static void note_fork(void) {
    const bool opening = pthread_mutex_trylock(&lock) != 0;
    forked = opening || opened;
    if (!opening)
        pthread_mutex_unlock(&lock);
}

static void watch_for_forks(void) {
    watching = pthread_atfork(NULL, NULL, note_fork) == 0;
}

attn_status driver_check_process(attn_error *error) {
    if (forked)
        return fail(error, ATTN_NO_DEVICE,
                    "CUDA: this process was forked from one that had started the driver; "
                    "fork before the first use of CUDA, or spawn a new program");
    return ATTN_OK;
}

/* ISO C has no cast from an object pointer to a function pointer. */
static void set_function(void *function, void *address) {
    memcpy(function, (const void *)&address, sizeof address);
}

static attn_status refuse_stub(attn_error *error) {
    return fail(error, ATTN_NO_DEVICE,
                "CUDA: libcuda.so.1 is the toolkit's stub, not a driver; "
                "take its folder off the library path");
}

static attn_status check_version(void *library, attn_error *error) {
    PFN_cuDriverGetVersion_v2020 get_version = NULL;
    set_function((void *)&get_version, dlsym(library, "cuDriverGetVersion"));
    const CUresult result = get_version ? get_version(&driver.version) : CUDA_ERROR_NOT_FOUND;
    if (result == CUDA_ERROR_STUB_LIBRARY)
        return refuse_stub(error);
    if (result != CUDA_SUCCESS)
        return fail(error, ATTN_NO_DEVICE, "CUDA: cuDriverGetVersion failed (%d)", (int)result);
    if (driver.version / 1000 < NEEDED_MAJOR)
        return fail(error, ATTN_NO_DEVICE,
                    "CUDA: the driver is too old: it supports CUDA %d.%d, and this build needs "
                    "%d.0; update it, or build with an older toolkit",
                    driver.version / 1000, driver.version % 1000 / 10, NEEDED_MAJOR);
    return ATTN_OK;
}

static attn_status find_functions(void *library, attn_error *error) {
    static const struct {
        const char *name;
        int version;
        void *member;
    } functions[] = {
#define DRIVER_ENTRY(name, version) {#name, version, (void *)&driver.name},
        DRIVER_FUNCTIONS(DRIVER_ENTRY)
#undef DRIVER_ENTRY
    };
    PFN_cuGetProcAddress_v12000 get_address = NULL;
    set_function((void *)&get_address, dlsym(library, "cuGetProcAddress_v2"));
    if (!get_address)
        return fail(error, ATTN_NO_DEVICE, "CUDA: the driver has no cuGetProcAddress_v2");

    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++) {
        void *address = NULL; /* a missing function gives success and NULL */
        CUdriverProcAddressQueryResult found = CU_GET_PROC_ADDRESS_SUCCESS;
        const CUresult result = get_address(functions[i].name, &address, functions[i].version,
                                            CU_GET_PROC_ADDRESS_LEGACY_STREAM, &found);
        if (result == CUDA_ERROR_STUB_LIBRARY)
            return refuse_stub(error);
        if (result != CUDA_SUCCESS || !address)
            return fail(error, ATTN_NO_DEVICE, "CUDA: the driver has no %s", functions[i].name);
        set_function(functions[i].member, address);
    }
    return ATTN_OK;
}

static attn_status start(attn_error *error) {
    const CUresult result = driver.cuInit(0);
    if (result == CUDA_SUCCESS)
        return ATTN_OK;
    const char *hint = "";
    if (result == CUDA_ERROR_NO_DEVICE)
        hint = "; there is no GPU, or CUDA_VISIBLE_DEVICES hides them all";
    if (result == CUDA_ERROR_NOT_INITIALIZED)
        hint = "; was this process forked from one that had used CUDA?";
    return fail(error, ATTN_NO_DEVICE, "CUDA: cuInit returned %s%s", result_name(result), hint);
}

/* The library is never closed, because a driver may start threads of its own. */
static attn_status load(attn_error *error) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return fail(error, ATTN_NO_DEVICE, "CUDA: no driver: %s", dlerror());
    TRY(check_version(library, error));
    TRY(find_functions(library, error));
    TRY(start(error));
    opened = true;
    return ATTN_OK;
}

attn_status driver_open(attn_error *error) {
    pthread_once(&watch_once, watch_for_forks);
    if (!watching)
        return fail(error, ATTN_OUT_OF_MEMORY, "CUDA: no host memory for a fork handler");
    TRY(driver_check_process(error));
    pthread_mutex_lock(&lock);
    const attn_status status = opened ? ATTN_OK : load(error);
    pthread_mutex_unlock(&lock);
    return status;
}
