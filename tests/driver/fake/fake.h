/* A stand-in for libcuda.so.1. It runs no kernel: it keeps count of calls and resources, fails on
 * demand, and notes each breach of the driver's rules. The tests link to it, so that is what the
 * library's dlopen finds. */
#pragma once

#include <stdatomic.h>

#include "cuda/driver.h"

enum fake_function {
#define FAKE_ID(name, version) CALL_##name,
    DRIVER_FUNCTIONS(FAKE_ID)
#undef FAKE_ID
    FAKE_FUNCTIONS
};

enum fake_resource {
    FAKE_CONTEXTS, /* references to the primary context */
    FAKE_DEVICE_BLOCKS,
    FAKE_HOST_BLOCKS,
    FAKE_STREAMS,
    FAKE_EVENTS,
    FAKE_GRAPHS,
    FAKE_USER_OBJECTS,
    FAKE_RESOURCES
};

enum {
    FAKE_MAP_ADDRESS = 1 /* the word of a fake tensor map that holds its tensor's address */
};

struct CUfunc_st {
    atomic_int shared_bytes;
    bool takes_plan; /* its parameters begin as run_params does */
    const char *name;
};

struct fake {
    /* The machine. */
    int version;
    int devices;
    int arch;
    int sms;
    int memory_khz;
    int memory_bits;
    bool is_integrated;
    int compiled_for; /* the PTX of the code that it loads, if older than `arch` */
    bool stub;
    const char *missing;       /* a function that it lacks */
    void (*during_init)(void); /* what happens in the seconds that a real cuInit takes */
    /* If set, it is told of each launch. One without clusters has a `cluster_blocks` of 1. */
    void (*on_launch)(CUfunction function, unsigned cluster_blocks, void **arguments);

    /* The call that takes `countdown` to 0 returns `failure`. Calls that only give something back
     * or restore the thread do not count, since nothing could be done about their failure. */
    int countdown;
    const char *only; /* if set, only this function counts */
    CUresult failure;
    const char *failed;

    /* What has happened. */
    atomic_int calls[FAKE_FUNCTIONS];
    atomic_int live[FAKE_RESOURCES];
    atomic_int libraries; /* which are never unloaded */
    atomic_int unfinished_fills;
    atomic_int dependent_launches;
    atomic_int waits_across_contexts; /* of a stream, for an event of another context */
    _Atomic(uint64_t) map_digest;     /* the sum of a hash of each tensor map that was given out */
    _Atomic(uint64_t *) last_host_block;
    _Atomic(void *) last_device_block;
    atomic_size_t last_device_bytes;
    _Atomic(const char *) breach; /* the last rule that was broken */
    _Atomic(const char *) breacher;

    struct driver api; /* for a test that plays an application with its own CUDA calls */
};

extern struct fake fake;
extern CUcontext fake_own_context; /* an application's, on device 0 */
extern const char *const fake_names[FAKE_FUNCTIONS];
