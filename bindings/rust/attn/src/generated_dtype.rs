// Code generated from abi/attn.h by ./dev abi. DO NOT EDIT.

enumeration! {
    /// The type of a tensor's elements. The 8- and 4-bit ones are cache formats.
    DType {
        F32 = ATTN_F32,
        F16 = ATTN_F16,
        BF16 = ATTN_BF16,
        /// OCP fp8: no infinities, largest value 448.
        E4M3 = ATTN_E4M3,
        E5M2 = ATTN_E5M2,
        I8 = ATTN_I8,
        /// two codes, the even channel in the low nibble; a row has dim / 2 elements.
        U4X2 = ATTN_U4X2,
        /// packed mask bits and scratch.
        U8 = ATTN_U8,
        I32 = ATTN_I32,
        I64 = ATTN_I64,
        /// The rest since 1.1. OCP fp4, largest value 6; two codes, packed as in ATTN_U4X2.
        E2M1X2 = ATTN_E2M1X2,
        /// for scales alone: 2^(byte - 127), and 255 is NaN.
        E8M0 = ATTN_E8M0,
        /// ggml's blocks of 32 channels, which hold their own scale and take no others by token. An
        /// element is a byte, and each row starts on an even address. 34 bytes: an f16 scale, then i8 codes.
        Q8_0 = ATTN_Q8_0,
        /// 18 bytes: the scale, then channels i and i + 16 in byte i, each plus 8.
        Q4_0 = ATTN_Q4_0,
    }
}
