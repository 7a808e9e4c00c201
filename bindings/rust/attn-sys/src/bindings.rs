// Code generated from abi/attn.h by ./dev abi. DO NOT EDIT.

pub const ATTN_VERSION_MAJOR: u32 = 1;
pub const ATTN_VERSION_MINOR: u32 = 2;
pub const ATTN_VERSION_PATCH: u32 = 0;
pub type attn_status = u32;
pub const ATTN_OK: attn_status = 0;
pub const ATTN_INVALID_ARGUMENT: attn_status = 1;
pub const ATTN_UNSUPPORTED: attn_status = 2;
pub const ATTN_OUT_OF_MEMORY: attn_status = 3;
pub const ATTN_NO_DEVICE: attn_status = 4;
pub const ATTN_DRIVER_ERROR: attn_status = 5;
pub const ATTN_DEVICE_FAULT: attn_status = 6;
pub type attn_fault = u32;
pub const ATTN_FAULT_NONE: attn_fault = 0;
pub const ATTN_FAULT_NO_SCHEDULE: attn_fault = 1;
pub const ATTN_FAULT_REQUEST_COUNT: attn_fault = 2;
pub const ATTN_FAULT_Q_OFFSETS: attn_fault = 3;
pub const ATTN_FAULT_TOKEN_COUNT: attn_fault = 4;
pub const ATTN_FAULT_KV_LEN: attn_fault = 5;
pub const ATTN_FAULT_LAST_PAGE_LEN: attn_fault = 6;
pub const ATTN_FAULT_TABLE: attn_fault = 7;
pub const ATTN_FAULT_PAGE_ID: attn_fault = 8;
pub const ATTN_FAULT_SLOT: attn_fault = 9;
pub const ATTN_FAULT_MASK: attn_fault = 10;
pub const ATTN_FAULT_POSITION: attn_fault = 11;
pub const ATTN_FAULT_PREFIX: attn_fault = 12;
pub const ATTN_FAULT_SELECTION: attn_fault = 13;
pub const ATTN_FAULT_INDEX: attn_fault = 14;
pub const ATTN_FAULT_SEGMENT: attn_fault = 15;
pub const ATTN_FAULT_NAN: attn_fault = 16;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_error {
    pub status: attn_status,
    pub fault: attn_fault,
    pub index: i64,
    pub value: i64,
    pub message: [::core::ffi::c_char; 232],
}
impl Default for attn_error {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
pub type attn_device = u32;
pub const ATTN_DEVICE_CPU: attn_device = 0;
pub const ATTN_DEVICE_CUDA: attn_device = 1;
pub type attn_arch = u32;
pub const ATTN_ARCH_CPU: attn_arch = 0;
pub const ATTN_ARCH_SM75: attn_arch = 75;
pub const ATTN_ARCH_SM80: attn_arch = 80;
pub const ATTN_ARCH_SM86: attn_arch = 86;
pub const ATTN_ARCH_SM89: attn_arch = 89;
pub const ATTN_ARCH_SM90: attn_arch = 90;
pub type attn_stream = u64;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_target {
    pub struct_size: u32,
    pub arch: attn_arch,
    pub workers: i32,
}
impl Default for attn_target {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_device_info {
    pub struct_size: u32,
    pub arch: attn_arch,
    pub workers: i32,
    pub driver_version: i32,
    pub memory_bytes: u64,
    pub name: [::core::ffi::c_char; 96],
}
impl Default for attn_device_info {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
#[repr(C)]
#[derive(Debug)]
pub struct attn_ctx {
    _unused: [u8; 0],
}
pub const ATTN_CTX_NO_DEPENDENT_LAUNCH: u32 = 1;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_ctx_options {
    pub struct_size: u32,
    pub flags: u32,
    pub device: attn_device,
    pub device_index: i32,
    pub workers: i32,
    pub arch_cap: attn_arch,
}
impl Default for attn_ctx_options {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
pub type attn_dtype = u32;
pub const ATTN_DTYPE_DEFAULT: attn_dtype = 0;
pub const ATTN_F32: attn_dtype = 1;
pub const ATTN_F16: attn_dtype = 2;
pub const ATTN_BF16: attn_dtype = 3;
pub const ATTN_E4M3: attn_dtype = 4;
pub const ATTN_E5M2: attn_dtype = 5;
pub const ATTN_I8: attn_dtype = 6;
pub const ATTN_U4X2: attn_dtype = 7;
pub const ATTN_U8: attn_dtype = 8;
pub const ATTN_I32: attn_dtype = 9;
pub const ATTN_I64: attn_dtype = 10;
pub const ATTN_E2M1X2: attn_dtype = 11;
pub const ATTN_E8M0: attn_dtype = 12;
pub const ATTN_Q8_0: attn_dtype = 13;
pub const ATTN_Q4_0: attn_dtype = 14;
pub const ATTN_MAX_RANK: u32 = 6;
#[repr(C)]
#[derive(Debug)]
pub struct attn_tensor {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_tensor_desc {
    pub struct_size: u32,
    pub dtype: attn_dtype,
    pub device: attn_device,
    pub device_index: i32,
    pub rank: i32,
    pub reserved: u32,
    pub address: u64,
    pub shape: [i64; ATTN_MAX_RANK as usize],
    pub strides: [i64; ATTN_MAX_RANK as usize],
}
impl Default for attn_tensor_desc {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
pub type attn_tier = u32;
pub const ATTN_TIER_ANY: attn_tier = 0;
pub const ATTN_TIER_PLAIN: attn_tier = 1;
pub const ATTN_TIER_GENERAL: attn_tier = 2;
pub const ATTN_TIER_TUNED: attn_tier = 3;
pub const ATTN_PLAN_CAUSAL: u32 = 1;
pub const ATTN_PLAN_MASK_TAIL: u32 = 2;
pub const ATTN_PLAN_ALIBI_SYMMETRIC: u32 = 4;
pub const ATTN_PLAN_CALLER_SCRATCH: u32 = 8;
pub const ATTN_PLAN_BATCH_INVARIANT: u32 = 16;
pub const ATTN_PLAN_ROPE_INTERLEAVED: u32 = 32;
pub const ATTN_PLAN_TREE: u32 = 64;
pub const ATTN_PLAN_SELECTED_SLOTS: u32 = 128;
pub const ATTN_INPUT_SOFT_CAP: u32 = 1;
pub const ATTN_INPUT_SINKS: u32 = 2;
pub const ATTN_INPUT_ALIBI: u32 = 4;
pub const ATTN_INPUT_MASK: u32 = 8;
pub const ATTN_INPUT_POSITIONS: u32 = 16;
pub const ATTN_INPUT_KEY_RANGES: u32 = 32;
pub const ATTN_INPUT_PREFIXES: u32 = 64;
pub const ATTN_INPUT_TOKEN_SCALES: u32 = 128;
pub const ATTN_INPUT_SPLIT_QK: u32 = 256;
pub const ATTN_INPUT_ROPE: u32 = 512;
pub const ATTN_INPUT_BIAS: u32 = 1024;
pub const ATTN_INPUT_Q_SCALES: u32 = 2048;
pub const ATTN_INPUT_NEW_KV: u32 = 4096;
pub const ATTN_MAX_HEADS: u32 = 1024;
pub const ATTN_MAX_HEAD_DIM: u32 = 576;
pub const ATTN_MAX_REQUESTS: u32 = 1048576;
pub const ATTN_MAX_PREFIXES: u32 = 1024;
pub const ATTN_MAX_TOKENS: u32 = 16777216;
pub const ATTN_MAX_KV_LEN: u32 = 1073741824;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_config {
    pub struct_size: u32,
    pub flags: u32,
    pub inputs: u32,
    pub q_heads: i32,
    pub kv_heads: i32,
    pub qk_dim: i32,
    pub v_dim: i32,
    pub q_dtype: attn_dtype,
    pub k_dtype: attn_dtype,
    pub v_dtype: attn_dtype,
    pub out_dtype: attn_dtype,
    pub page_size: i32,
    pub max_requests: i32,
    pub max_tokens: i32,
    pub max_q_len: i32,
    pub min_tier: attn_tier,
    pub window: i32,
    pub window_right: i32,
    pub chunk: i32,
    pub keep_first: i32,
    pub page_budget: i32,
    pub tail_dtype: attn_dtype,
    pub scale_group: i32,
    pub selection_size: i32,
}
impl Default for attn_config {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_support {
    pub struct_size: u32,
    pub tier: attn_tier,
    pub state_bytes: u64,
    pub scratch_bytes: u64,
    pub kernel: [::core::ffi::c_char; 64],
}
impl Default for attn_support {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_variant {
    pub struct_size: u32,
    pub tier: attn_tier,
    pub q_dtype: attn_dtype,
    pub kv_dtype: attn_dtype,
    pub head_dim: i32,
    pub max_rows: i32,
    pub kernel: [::core::ffi::c_char; 64],
    pub v_dim: i32,
    pub reserved: u32,
}
impl Default for attn_variant {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
pub const ATTN_BATCH_LITERAL_REQUESTS: u32 = 1;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_batch {
    pub struct_size: u32,
    pub requests: i32,
    pub q_len: i32,
    pub kv_len: i32,
    pub q_offsets: *const attn_tensor,
    pub kv_lens: *const attn_tensor,
    pub kv_offsets: *const attn_tensor,
    pub last_page_len: *const attn_tensor,
    pub live_requests: *const attn_tensor,
    pub positions: *const attn_tensor,
    pub key_ranges: *const attn_tensor,
    pub prefixes: *const attn_tensor,
    pub flags: u32,
    pub reserved: u32,
}
impl Default for attn_batch {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
pub type attn_layout = u32;
pub const ATTN_LAYOUT_TABLE: attn_layout = 0;
pub const ATTN_LAYOUT_CSR: attn_layout = 1;
pub const ATTN_LAYOUT_PADDED: attn_layout = 2;
pub const ATTN_LAYOUT_RAGGED: attn_layout = 3;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_cache {
    pub struct_size: u32,
    pub layout: attn_layout,
    pub k: *const attn_tensor,
    pub v: *const attn_tensor,
    pub pages: *const attn_tensor,
    pub starts: *const attn_tensor,
    pub rows: *const attn_tensor,
    pub k_scale: f32,
    pub v_scale: f32,
    pub k_scales: *const attn_tensor,
    pub v_scales: *const attn_tensor,
    pub k_zeros: *const attn_tensor,
    pub v_zeros: *const attn_tensor,
    pub k_tail: *const attn_tensor,
    pub k_min: *const attn_tensor,
    pub k_max: *const attn_tensor,
    pub ends: *const attn_tensor,
    pub v_tail: *const attn_tensor,
}
impl Default for attn_cache {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
pub const ATTN_RUN_LSE_BASE2: u32 = 1;
pub const ATTN_RUN_ZERO_PADDING: u32 = 2;
pub const ATTN_RUN_LITERAL_SCALE: u32 = 4;
pub const ATTN_RUN_LITERAL_OUT_SCALE: u32 = 8;
pub const ATTN_RUN_MASK_ONE_ROW: u32 = 16;
pub const ATTN_RUN_MASK_ONE_COLUMN: u32 = 32;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_args {
    pub struct_size: u32,
    pub flags: u32,
    pub q: *const attn_tensor,
    pub out: *const attn_tensor,
    pub lse: *const attn_tensor,
    pub scratch: *const attn_tensor,
    pub scale: f32,
    pub out_scale: f32,
    pub soft_cap: f32,
    pub reserved: u32,
    pub sinks: *const attn_tensor,
    pub alibi_slopes: *const attn_tensor,
    pub mask: *const attn_tensor,
    pub mask_offsets: *const attn_tensor,
    pub q_tail: *const attn_tensor,
    pub rope_frequencies: *const attn_tensor,
    pub selected_pages: *const attn_tensor,
    pub q_scales: *const attn_tensor,
    pub new_k: *const attn_tensor,
    pub new_v: *const attn_tensor,
}
impl Default for attn_args {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
#[repr(C)]
#[derive(Debug)]
pub struct attn_plan {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_plan_slots_args {
    pub struct_size: u32,
    pub reserved: u32,
    pub slots: *const attn_tensor,
    pub positions: *const attn_tensor,
    pub requests: *const attn_tensor,
}
impl Default for attn_plan_slots_args {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_cache_slots_args {
    pub struct_size: u32,
    pub reserved: u32,
    pub requests: *const attn_tensor,
    pub positions: *const attn_tensor,
    pub slots: *const attn_tensor,
}
impl Default for attn_cache_slots_args {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_kv_write_args {
    pub struct_size: u32,
    pub reserved: u32,
    pub k: *const attn_tensor,
    pub v: *const attn_tensor,
    pub slots: *const attn_tensor,
    pub k_tail: *const attn_tensor,
}
impl Default for attn_kv_write_args {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
pub const ATTN_KV_COPY_PAGES: u32 = 1;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_kv_copy_args {
    pub struct_size: u32,
    pub flags: u32,
    pub sources: *const attn_tensor,
    pub targets: *const attn_tensor,
}
impl Default for attn_kv_copy_args {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
pub const ATTN_MERGE_LSE_BASE2: u32 = 1;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_merge_args {
    pub struct_size: u32,
    pub flags: u32,
    pub a: *const attn_tensor,
    pub a_lse: *const attn_tensor,
    pub b: *const attn_tensor,
    pub b_lse: *const attn_tensor,
    pub out: *const attn_tensor,
    pub lse: *const attn_tensor,
}
impl Default for attn_merge_args {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
pub const ATTN_BATCH_ADVANCE_LITERAL_Q_LEN: u32 = 1;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_batch_advance_args {
    pub struct_size: u32,
    pub q_len: i32,
    pub kv_lens: *const attn_tensor,
    pub q_offsets: *const attn_tensor,
    pub kv_limits: *const attn_tensor,
    pub rejected: *const attn_tensor,
    pub flags: u32,
    pub reserved: u32,
}
impl Default for attn_batch_advance_args {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
pub const ATTN_MASK_PACK_HIGH_FIRST: u32 = 1;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_mask_pack_args {
    pub struct_size: u32,
    pub flags: u32,
    pub cells: *const attn_tensor,
    pub offsets: *const attn_tensor,
    pub out: *const attn_tensor,
    pub out_offsets: *const attn_tensor,
}
impl Default for attn_mask_pack_args {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_pages_select_args {
    pub struct_size: u32,
    pub reserved: u32,
    pub q: *const attn_tensor,
    pub positions: *const attn_tensor,
    pub requests: *const attn_tensor,
    pub scores: *const attn_tensor,
    pub pages: *const attn_tensor,
}
impl Default for attn_pages_select_args {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_top_k_args {
    pub struct_size: u32,
    pub page_size: i32,
    pub scores: *const attn_tensor,
    pub starts: *const attn_tensor,
    pub ends: *const attn_tensor,
    pub lengths: *const attn_tensor,
    pub offsets: *const attn_tensor,
    pub pages: *const attn_tensor,
    pub page_rows: *const attn_tensor,
    pub indices: *const attn_tensor,
    pub values: *const attn_tensor,
}
impl Default for attn_top_k_args {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
pub const ATTN_INDEX_SLOTS: u32 = 1;
pub const ATTN_INDEX_SAME_BATCH: u32 = 2;
pub const ATTN_MAX_INDEX_SCORES: u32 = 33554432;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_index_args {
    pub struct_size: u32,
    pub flags: u32,
    pub q_offsets: *const attn_tensor,
    pub kv_lens: *const attn_tensor,
    pub q: *const attn_tensor,
    pub weights: *const attn_tensor,
    pub key_counts: *const attn_tensor,
    pub key_ranges: *const attn_tensor,
    pub selected: *const attn_tensor,
    pub scores: *const attn_tensor,
    pub scratch: *const attn_tensor,
    pub block_size: i32,
    pub max_kv_len: i32,
}
impl Default for attn_index_args {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_index_config {
    pub struct_size: u32,
    pub heads: i32,
    pub dim: i32,
    pub q_dtype: attn_dtype,
    pub k_dtype: attn_dtype,
    pub block_size: i32,
    pub max_tokens: i32,
    pub max_kv_len: i32,
}
impl Default for attn_index_config {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
pub const ATTN_COMPRESS_OVERLAP: u32 = 1;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_compress_args {
    pub struct_size: u32,
    pub flags: u32,
    pub q_offsets: *const attn_tensor,
    pub kv_lens: *const attn_tensor,
    pub slots: *const attn_tensor,
    pub x: *const attn_tensor,
    pub gate: *const attn_tensor,
    pub bias: *const attn_tensor,
    pub state: *const attn_tensor,
    pub out: *const attn_tensor,
    pub entries: *const attn_tensor,
    pub positions: *const attn_tensor,
    pub ratio: i32,
    pub reserved: u32,
}
impl Default for attn_compress_args {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
pub const ATTN_ROPE_INTERLEAVED: u32 = 1;
pub const ATTN_ROPE_LITERAL_WIDTH: u32 = 2;
pub const ATTN_ROPE_LITERAL_LOW_TURNS: u32 = 4;
pub const ATTN_ROPE_TRAILING: u32 = 8;
pub const ATTN_ROPE_SECTIONS_INTERLEAVED: u32 = 16;
pub const ATTN_ROPE_NORM_Q: u32 = 32;
pub const ATTN_ROPE_NORM_K: u32 = 64;
pub const ATTN_ROPE_NORM_V: u32 = 128;
pub const ATTN_ROPE_ONE_PLUS_WEIGHT: u32 = 256;
pub const ATTN_ROPE_LITERAL_EPSILON: u32 = 512;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_rope_args {
    pub struct_size: u32,
    pub flags: u32,
    pub positions: *const attn_tensor,
    pub q: *const attn_tensor,
    pub k: *const attn_tensor,
    pub q_out: *const attn_tensor,
    pub k_out: *const attn_tensor,
    pub frequencies: *const attn_tensor,
    pub table: *const attn_tensor,
    pub width: i32,
    pub theta: f32,
    pub factor: f32,
    pub original_length: i32,
    pub low_turns: f32,
    pub high_turns: f32,
    pub sections: [i32; 4],
    pub q_weight: *const attn_tensor,
    pub k_weight: *const attn_tensor,
    pub epsilon: f32,
    pub reserved: u32,
}
impl Default for attn_rope_args {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
pub const ATTN_RMS_NORM_ONE_PLUS_WEIGHT: u32 = 1;
pub const ATTN_RMS_NORM_LITERAL_EPSILON: u32 = 2;
pub const ATTN_RMS_NORM_F32_SUM: u32 = 4;
pub const ATTN_RMS_NORM_GATE_FIRST: u32 = 8;
pub const ATTN_RMS_NORM_GATE_SIGMOID: u32 = 16;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_rms_norm_args {
    pub struct_size: u32,
    pub flags: u32,
    pub x: *const attn_tensor,
    pub weight: *const attn_tensor,
    pub residual: *const attn_tensor,
    pub out: *const attn_tensor,
    pub epsilon: f32,
    pub reserved: u32,
    pub gate: *const attn_tensor,
}
impl Default for attn_rms_norm_args {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
pub type attn_activation = u32;
pub const ATTN_ACTIVATION_SILU: attn_activation = 0;
pub const ATTN_ACTIVATION_GELU: attn_activation = 1;
pub const ATTN_ACTIVATION_GELU_TANH: attn_activation = 2;
pub const ATTN_ACTIVATION_SIGMOID: attn_activation = 3;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_gate_args {
    pub struct_size: u32,
    pub activation: attn_activation,
    pub gate: *const attn_tensor,
    pub up: *const attn_tensor,
    pub out: *const attn_tensor,
}
impl Default for attn_gate_args {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_gather_args {
    pub struct_size: u32,
    pub reserved: u32,
    pub table: *const attn_tensor,
    pub ids: *const attn_tensor,
    pub out: *const attn_tensor,
}
impl Default for attn_gather_args {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
pub const ATTN_SEGMENT_MATMUL_OVERWRITE: u32 = 1;
pub const ATTN_SEGMENT_MATMUL_LITERAL_SCALE: u32 = 2;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_segment_matmul_args {
    pub struct_size: u32,
    pub flags: u32,
    pub x: *const attn_tensor,
    pub weights: *const attn_tensor,
    pub offsets: *const attn_tensor,
    pub adapters: *const attn_tensor,
    pub out: *const attn_tensor,
    pub scale: f32,
    pub reserved: u32,
}
impl Default for attn_segment_matmul_args {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
pub const ATTN_SAMPLE_PROBABILITIES: u32 = 1;
pub const ATTN_SAMPLE_JOINT: u32 = 2;
pub const ATTN_SAMPLE_LITERAL_TOP_P: u32 = 4;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_sample_args {
    pub struct_size: u32,
    pub flags: u32,
    pub logits: *const attn_tensor,
    pub rows: *const attn_tensor,
    pub seeds: *const attn_tensor,
    pub offsets: *const attn_tensor,
    pub temperature: f32,
    pub top_k: i32,
    pub top_p: f32,
    pub min_p: f32,
    pub temperatures: *const attn_tensor,
    pub top_ks: *const attn_tensor,
    pub top_ps: *const attn_tensor,
    pub min_ps: *const attn_tensor,
    pub tokens: *const attn_tensor,
    pub probabilities: *const attn_tensor,
}
impl Default for attn_sample_args {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_chain_verify_args {
    pub struct_size: u32,
    pub reserved: u32,
    pub draft_tokens: *const attn_tensor,
    pub draft_probabilities: *const attn_tensor,
    pub target_probabilities: *const attn_tensor,
    pub seeds: *const attn_tensor,
    pub offsets: *const attn_tensor,
    pub tokens: *const attn_tensor,
    pub rejected: *const attn_tensor,
    pub passed: *const attn_tensor,
}
impl Default for attn_chain_verify_args {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
pub const ATTN_STATE_BATCH_SLOT_0_IS_PADDING: u32 = 1;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_state_batch {
    pub struct_size: u32,
    pub flags: u32,
    pub q_offsets: *const attn_tensor,
    pub read_slots: *const attn_tensor,
    pub accepted: *const attn_tensor,
    pub has_state: *const attn_tensor,
    pub write_slots: *const attn_tensor,
    pub write_after: *const attn_tensor,
}
impl Default for attn_state_batch {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
pub const ATTN_CAUSAL_CONV_SILU: u32 = 1;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_causal_conv_args {
    pub struct_size: u32,
    pub flags: u32,
    pub x: *const attn_tensor,
    pub weight: *const attn_tensor,
    pub bias: *const attn_tensor,
    pub state: *const attn_tensor,
    pub out: *const attn_tensor,
}
impl Default for attn_causal_conv_args {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
pub type attn_rule = u32;
pub const ATTN_RULE_DELTA: attn_rule = 0;
pub const ATTN_RULE_MAMBA2: attn_rule = 1;
pub type attn_decay = u32;
pub const ATTN_DECAY_SOFTPLUS: attn_decay = 0;
pub const ATTN_DECAY_SIGMOID: attn_decay = 1;
pub const ATTN_DECAY_LOG: attn_decay = 2;
pub const ATTN_DECAY_FACTOR: attn_decay = 3;
pub const ATTN_RECUR_NORM_QK: u32 = 1;
pub const ATTN_RECUR_NO_SIGMOID: u32 = 2;
pub const ATTN_RECUR_DOUBLE_BETA: u32 = 4;
pub const ATTN_RECUR_LITERAL_SCALE: u32 = 8;
pub const ATTN_RECUR_BATCH_INVARIANT: u32 = 16;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_recur_args {
    pub struct_size: u32,
    pub flags: u32,
    pub rule: attn_rule,
    pub decay: attn_decay,
    pub q: *const attn_tensor,
    pub k: *const attn_tensor,
    pub v: *const attn_tensor,
    pub a: *const attn_tensor,
    pub b: *const attn_tensor,
    pub a_log: *const attn_tensor,
    pub dt_bias: *const attn_tensor,
    pub skip: *const attn_tensor,
    pub state: *const attn_tensor,
    pub out: *const attn_tensor,
    pub scale: f32,
    pub lower_bound: f32,
    pub dt_min: f32,
    pub dt_max: f32,
}
impl Default for attn_recur_args {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct attn_recur_config {
    pub struct_size: u32,
    pub rule: attn_rule,
    pub qk_dim: i32,
    pub v_dim: i32,
    pub dtype: attn_dtype,
    pub state_dtype: attn_dtype,
    pub channel_a_dtype: attn_dtype,
    pub reserved: u32,
}
impl Default for attn_recur_config {
    fn default() -> Self {
        unsafe { ::core::mem::zeroed() }
    }
}
#[repr(C)]
#[derive(Debug)]
pub struct attn_graph {
    _unused: [u8; 0],
}
unsafe extern "C" {
    pub fn attn_version() -> u32;
    pub fn attn_status_name(status: attn_status) -> *const ::core::ffi::c_char;
    pub fn attn_device_count(
        device: attn_device,
        count: *mut i32,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_device_describe(
        device: attn_device,
        index: i32,
        info: *mut attn_device_info,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_ctx_create(
        options: *const attn_ctx_options,
        ctx: *mut *mut attn_ctx,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_ctx_destroy(ctx: *mut attn_ctx);
    pub fn attn_ctx_target(
        ctx: *const attn_ctx,
        target: *mut attn_target,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_ctx_status(ctx: *mut attn_ctx, error: *mut attn_error) -> attn_status;
    pub fn attn_dtype_size(dtype: attn_dtype) -> u32;
    pub fn attn_dtype_name(dtype: attn_dtype) -> *const ::core::ffi::c_char;
    pub fn attn_tensor_create(
        desc: *const attn_tensor_desc,
        tensor: *mut *mut attn_tensor,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_tensor_set(
        tensor: *mut attn_tensor,
        desc: *const attn_tensor_desc,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_tensor_describe(
        tensor: *const attn_tensor,
        desc: *mut attn_tensor_desc,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_tensor_destroy(tensor: *mut attn_tensor);
    pub fn attn_query(
        target: *const attn_target,
        config: *const attn_config,
        support: *mut attn_support,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_variant_count(
        target: *const attn_target,
        count: *mut i32,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_variant_describe(
        target: *const attn_target,
        index: i32,
        variant: *mut attn_variant,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_plan_create(
        ctx: *mut attn_ctx,
        config: *const attn_config,
        plan: *mut *mut attn_plan,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_plan_destroy(plan: *mut attn_plan);
    pub fn attn_plan_schedule(
        plan: *mut attn_plan,
        batch: *const attn_batch,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_plan_run(
        plan: *mut attn_plan,
        cache: *const attn_cache,
        args: *const attn_args,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_plan_inspect(
        plan: *const attn_plan,
        cache: *const attn_cache,
        args: *const attn_args,
        support: *mut attn_support,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_plan_status(plan: *mut attn_plan, error: *mut attn_error) -> attn_status;
    pub fn attn_plan_slots(
        plan: *mut attn_plan,
        cache: *const attn_cache,
        slots: *const attn_plan_slots_args,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_cache_slots(
        ctx: *mut attn_ctx,
        cache: *const attn_cache,
        places: *const attn_cache_slots_args,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_kv_write(
        ctx: *mut attn_ctx,
        cache: *const attn_cache,
        write: *const attn_kv_write_args,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_kv_copy(
        ctx: *mut attn_ctx,
        from: *const attn_cache,
        to: *const attn_cache,
        copy: *const attn_kv_copy_args,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_merge(
        ctx: *mut attn_ctx,
        states: *const attn_merge_args,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_batch_advance(
        ctx: *mut attn_ctx,
        advance: *const attn_batch_advance_args,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_mask_pack(
        ctx: *mut attn_ctx,
        packing: *const attn_mask_pack_args,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_pages_select(
        ctx: *mut attn_ctx,
        cache: *const attn_cache,
        selection: *const attn_pages_select_args,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_top_k(
        ctx: *mut attn_ctx,
        ranking: *const attn_top_k_args,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_index(
        ctx: *mut attn_ctx,
        cache: *const attn_cache,
        indexing: *const attn_index_args,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_index_query(
        target: *const attn_target,
        config: *const attn_index_config,
        support: *mut attn_support,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_compress(
        ctx: *mut attn_ctx,
        compression: *const attn_compress_args,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_rope(
        ctx: *mut attn_ctx,
        rotation: *const attn_rope_args,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_rope_write(
        ctx: *mut attn_ctx,
        cache: *const attn_cache,
        rotation: *const attn_rope_args,
        write: *const attn_kv_write_args,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_rms_norm(
        ctx: *mut attn_ctx,
        norm: *const attn_rms_norm_args,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_gate(
        ctx: *mut attn_ctx,
        gating: *const attn_gate_args,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_gather(
        ctx: *mut attn_ctx,
        gather: *const attn_gather_args,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_segment_matmul(
        ctx: *mut attn_ctx,
        matmul: *const attn_segment_matmul_args,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_sample(
        ctx: *mut attn_ctx,
        sampling: *const attn_sample_args,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_chain_verify(
        ctx: *mut attn_ctx,
        chain: *const attn_chain_verify_args,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_causal_conv(
        ctx: *mut attn_ctx,
        batch: *const attn_state_batch,
        convolution: *const attn_causal_conv_args,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_recur(
        ctx: *mut attn_ctx,
        batch: *const attn_state_batch,
        recurrence: *const attn_recur_args,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_recur_query(
        target: *const attn_target,
        config: *const attn_recur_config,
        support: *mut attn_support,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_tensor_alloc(
        ctx: *mut attn_ctx,
        desc: *const attn_tensor_desc,
        tensor: *mut *mut attn_tensor,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_tensor_copy(
        ctx: *mut attn_ctx,
        from: *const attn_tensor,
        to: *const attn_tensor,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_stream_create(
        ctx: *mut attn_ctx,
        stream: *mut attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_stream_sync(
        ctx: *mut attn_ctx,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_stream_destroy(ctx: *mut attn_ctx, stream: attn_stream);
    pub fn attn_graph_begin(
        ctx: *mut attn_ctx,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_graph_end(
        ctx: *mut attn_ctx,
        stream: attn_stream,
        graph: *mut *mut attn_graph,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_graph_launch(
        graph: *mut attn_graph,
        stream: attn_stream,
        error: *mut attn_error,
    ) -> attn_status;
    pub fn attn_graph_destroy(graph: *mut attn_graph);
}
