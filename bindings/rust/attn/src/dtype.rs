//! Element types.

use std::ffi::CStr;
use std::fmt;

use crate::options::Field;
use crate::sys;

enumeration! {
    /// The type of a tensor's elements. The 8- and 4-bit ones are cache formats.
    DType {
        F32 = ATTN_F32,
        F16 = ATTN_F16,
        BF16 = ATTN_BF16,
        E4M3 = ATTN_E4M3,
        E5M2 = ATTN_E5M2,
        I8 = ATTN_I8,
        /// Two codes to a byte, the even channel in the low nibble.
        U4X2 = ATTN_U4X2,
        U8 = ATTN_U8,
        I32 = ATTN_I32,
        I64 = ATTN_I64,
    }
}

impl DType {
    /// The bytes in one element.
    pub fn size(self) -> usize {
        // SAFETY: It takes any number.
        unsafe { sys::attn_dtype_size(self.into_raw()) as usize }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // SAFETY: Any number gives a static string.
        let name = unsafe { CStr::from_ptr(sys::attn_dtype_name(self.into_raw())) };
        f.pad(&name.to_string_lossy())
    }
}

/// A Rust type that is a [`DType`]. [`Tensor::reinterpret`](crate::Tensor::reinterpret) reaches
/// the others.
pub trait Element: Copy + Default + sealed::Sealed {
    /// The library's name for this type.
    const DTYPE: DType;
}

/// The crate relies on an element having its type's size, and on any bits being a valid one.
mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($type:ty = $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f32 = F32, i8 = I8, u8 = U8, i32 = I32, i64 = I64);
#[cfg(feature = "half")]
elements!(half::f16 = F16, half::bf16 = BF16);
