#include "core/architecture.h"

#include <stddef.h>

/* GPUs after sm90 run the sm80 kernels, which the driver compiles from PTX. That code has no
 * griddepcontrol, so they go without PDL.
 *
 * Each GPU's rates are those of the mma.sync kernels. All rates here are estimates, never checked
 * against timings; `./dev bench refit` measures a row. sm75, sm86 and sm89 share one guess at a
 * small card. The rows of sm87, sm100, sm103, sm120 and sm121 take about nine tenths of the named
 * part's nominal bandwidth, and for a worker the figures of the older SM that is most like theirs:
 * sm80's, sm90's or sm89's. */
// clang-format off
static const struct architecture architectures[] = {
/*  arch kernels SMs shared PDL   bf16   rates, in the order of `struct rates` */
    {  0,   0,   64,    0, false, false, {  60,  8,  8,   50, 1000, 5000, 5000,  8}}, /* CPU */
    { 75,  75,   40,   64, false, false, { 600, 20,  6,  700, 3000, 3000, 2000,  3}}, /* T4 */
    { 80,  80,  108,  164, false, true,  {1800, 25,  9,  900, 3000, 3000, 2000, 16}}, /* A100 */
    { 86,  80,   84,  100, false, true,  { 600, 20,  6,  700, 3000, 3000, 2000,  3}}, /* A40 */
    { 87,  80,   16,  164, false, true,  { 180, 25,  9,  900, 3000, 3000, 2000,  2}}, /* AGX Orin */
    { 89,  80,  142,  100, false, true,  { 600, 20,  6,  700, 3000, 3000, 2000,  3}}, /* L40S */
    { 90,  90,  132,  228, true,  true,  {3150, 35, 12, 1200, 3000, 3000, 1000, 16}}, /* H100 SXM */
    {100,  80,  148,  228, false, true,  {7200, 35, 12, 1200, 3000, 3000, 1000, 32}}, /* B200 */
    {103,  80,  160,  228, false, true,  {7200, 35, 12, 1200, 3000, 3000, 1000, 32}}, /* B300 */
    {120,  80,  170,  100, false, true,  {1600, 20,  6,  700, 3000, 3000, 2000, 16}}, /* RTX 5090 */
    {121,  80,   48,  100, false, true,  { 245, 20,  6,  700, 3000, 3000, 2000,  8}}, /* GB10 */
};
// clang-format on

static const struct architecture *listed(attn_arch arch) {
    for (size_t i = 0; i < sizeof architectures / sizeof *architectures; i++)
        if (architectures[i].arch == arch)
            return &architectures[i];
    return NULL;
}

const struct architecture *architecture_of(attn_arch arch) {
    const struct architecture *own = listed(arch);
    if (own)
        return own;
    if (arch < ATTN_ARCH_SM80)
        return listed(ATTN_ARCH_SM75);
    return listed(arch < ATTN_ARCH_SM90 ? ATTN_ARCH_SM86 : 120);
}

int32_t block_shared_bytes(attn_arch arch) {
    return architecture_of(arch)->shared_kib * 1024 - DRIVER_SHARED_BYTES;
}
