/* Attention at head dims above 256 on Hopper, with an 8-bit cache. See ../pipeline.cuh. */
#include "mla/wgmma/block.cuh"
#include "mla/wgmma/codes/pv.cuh"
#include "mla/wgmma/codes/qk.cuh"

DEFINE_PREFETCH_CODE(const __grid_constant__ run_params params,
                     const __grid_constant__ mla_maps maps)

extern "C" __global__ void __launch_bounds__(Traits::kThreads, 1)
    VARIANT_KERNEL(const __grid_constant__ run_params params,
                   const __grid_constant__ mla_maps maps) {
    mla::run_block<mla::Loader, mla::QkWarp, mla::PvWarp>(params, maps);
}
