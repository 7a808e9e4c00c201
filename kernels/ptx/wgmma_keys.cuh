/* The e4m3 wgmma of 64 rows in registers by 64 columns, in which the rows are index keys. */
#pragma once

#include "ptx/wgmma.cuh"

// clang-format off
DEFINE_QK_E4M3(64, 32, const uint32_t (&a)[4], "{%32, %33, %34, %35}, %36", A_IN_REGISTERS)
// clang-format on
