#include "cpu/isa.h"

#include <stdlib.h>
#include <string.h>

#include "core/error.h"

/* Each needs all that those before it need. */
enum level {
    PORTABLE,
    AVX2,
    AVX512,
    LEVELS
};

static const char *const names[LEVELS] = {"portable", "avx2", "avx512"};

#ifdef __x86_64__
#include <cpuid.h>

static const struct isa *const isas[] = {&isa_portable, &isa_avx2, &isa_avx512};

static bool has_all(uint32_t bits, uint32_t wanted) {
    return (bits & wanted) == wanted;
}

/* Not __builtin_cpu_supports, for which static users would have to link the compiler's runtime. */
static enum level level_of_processor(void) {
    const uint32_t ymm_state = 0x06;
    const uint32_t zmm_state = 0xE0;
    uint32_t eax = 0;
    uint32_t ebx = 0;
    uint32_t ecx = 0;
    uint32_t edx = 0;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !has_all(ecx, bit_OSXSAVE | bit_FMA | bit_F16C))
        return PORTABLE;
    uint32_t saved = 0; /* the registers that the operating system preserves */
    // NOLINTNEXTLINE(portability-no-assembler): the intrinsic needs a compiler flag
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(edx) : "c"(0));
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || !has_all(ebx, bit_AVX2) ||
        !has_all(saved, ymm_state))
        return PORTABLE;
    return has_all(ebx, bit_AVX512F) && has_all(saved, zmm_state) ? AVX512 : AVX2;
}
#else
static const struct isa *const isas[] = {&isa_portable};

static enum level level_of_processor(void) {
    return PORTABLE;
}
#endif

attn_status isa_choose(const struct isa **isa, attn_error *error) {
    const char *name = getenv("ATTN_CPU_ISA");
    if (!name || !*name)
        name = names[LEVELS - 1];
    for (int32_t cap = 0; cap < LEVELS; cap++) {
        if (strcmp(name, names[cap]) == 0) {
            *isa = isas[min32(cap, level_of_processor())];
            return ATTN_OK;
        }
    }
    return fail(error, ATTN_INVALID_ARGUMENT,
                "ATTN_CPU_ISA: \"%.32s\" is not portable, avx2 or avx512", name);
}
