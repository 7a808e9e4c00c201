/* Attention at head dims above 256 on Hopper, over selected keys or a grouped cache. See
 * pipeline.cuh and gatherer.cuh. */
#include "mla/wgmma/block.cuh"
#include "mla/wgmma/gatherer.cuh"
#include "mla/wgmma/pv.cuh"
#include "mla/wgmma/qk.cuh"

static_assert(mla::kGathers, "this variant has a feature that the gatherer cannot serve");

DEFINE_PREFETCH_CODE(const __grid_constant__ run_params params)

extern "C" __global__ void __launch_bounds__(Traits::kThreads, 1)
    VARIANT_KERNEL(const __grid_constant__ run_params params) {
    mla::run_block<mla::Gatherer, mla::QkWarp, mla::PvWarp>(params);
}
