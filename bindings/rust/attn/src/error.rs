//! Errors, and the version check that precedes every call that can fail.

use std::ffi::CStr;
use std::fmt;
use std::sync::LazyLock;

use crate::options::{Field, text};
use crate::sys;

enumeration! {
    /// The kind of an [`Error`].
    Status {
        /// The call is wrong on any device.
        InvalidArgument = ATTN_INVALID_ARGUMENT,
        /// The call makes sense, but this build or device cannot do it.
        Unsupported = ATTN_UNSUPPORTED,
        OutOfMemory = ATTN_OUT_OF_MEMORY,
        /// There is no driver, one that is too old, or no such device.
        NoDevice = ATTN_NO_DEVICE,
        /// The CUDA driver refused.
        DriverError = ATTN_DRIVER_ERROR,
        /// A kernel met bad metadata: see [`Error::fault`].
        DeviceFault = ATTN_DEVICE_FAULT,
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // SAFETY: Any number gives a static string.
        let name = unsafe { CStr::from_ptr(sys::attn_status_name(self.into_raw())) };
        f.pad(&name.to_string_lossy())
    }
}

enumeration! {
    /// What a kernel found wrong. The header gives the meaning of the index and value for each.
    Fault {
        NoSchedule = ATTN_FAULT_NO_SCHEDULE,
        RequestCount = ATTN_FAULT_REQUEST_COUNT,
        QOffsets = ATTN_FAULT_Q_OFFSETS,
        TokenCount = ATTN_FAULT_TOKEN_COUNT,
        KvLen = ATTN_FAULT_KV_LEN,
        LastPageLen = ATTN_FAULT_LAST_PAGE_LEN,
        Table = ATTN_FAULT_TABLE,
        PageId = ATTN_FAULT_PAGE_ID,
        Slot = ATTN_FAULT_SLOT,
        Mask = ATTN_FAULT_MASK,
        Position = ATTN_FAULT_POSITION,
        Prefix = ATTN_FAULT_PREFIX,
        Selection = ATTN_FAULT_SELECTION,
        Index = ATTN_FAULT_INDEX,
        Segment = ATTN_FAULT_SEGMENT,
    }
}

/// Why a call failed. A failed call changes nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Error {
    /// The kind of failure.
    pub status: Status,
    /// With [`Status::DeviceFault`], what was found.
    pub fault: Option<Fault>,
    /// Where the fault was, such as the request.
    pub index: i64,
    /// The bad value.
    pub value: i64,
    /// Names the argument and the reason.
    pub message: String,
}

impl Error {
    fn new(status: Status, message: String) -> Self {
        Self { status, fault: None, index: 0, value: 0, message }
    }

    pub(crate) fn invalid(message: String) -> Self {
        Self::new(Status::InvalidArgument, message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.status, self.message)
    }
}

impl std::error::Error for Error {}

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

/// The major, minor and patch version of the header that this crate was generated from.
pub const VERSION: (u32, u32, u32) =
    (sys::ATTN_VERSION_MAJOR, sys::ATTN_VERSION_MINOR, sys::ATTN_VERSION_PATCH);

/// The version of the library that is loaded. Every call fails with [`Status::Unsupported`] unless
/// it has the major number of [`VERSION`], and its minor number or a later one.
pub fn version() -> (u32, u32, u32) {
    // SAFETY: It has no preconditions.
    let number = unsafe { sys::attn_version() };
    (number / 10000, number / 100 % 100, number % 100)
}

fn check_version(loaded: (u32, u32, u32), built: (u32, u32, u32)) -> Result<()> {
    let ((major, minor, patch), (wanted_major, wanted_minor, _)) = (loaded, built);
    if major == wanted_major && minor >= wanted_minor {
        return Ok(());
    }
    let message = format!(
        "libattn: is version {major}.{minor}.{patch}, and this crate needs \
         {wanted_major}.{wanted_minor} or a later {wanted_major}.x"
    );
    Err(Error::new(Status::Unsupported, message))
}

/// Makes a call that returns a status and fills an error.
pub(crate) fn call(function: impl FnOnce(&mut sys::attn_error) -> sys::attn_status) -> Result<()> {
    static COMPATIBLE: LazyLock<Result<()>> = LazyLock::new(|| check_version(version(), VERSION));
    COMPATIBLE.clone()?;
    let mut error = sys::attn_error::default();
    match function(&mut error) {
        sys::ATTN_OK => Ok(()),
        status => Err(Error {
            status: status.into(),
            fault: (error.fault != sys::ATTN_FAULT_NONE).then(|| error.fault.into()),
            index: error.index,
            value: error.value,
            message: text(&error.message),
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::check_version;

    #[test]
    fn only_a_library_with_the_same_abi_passes() {
        assert!(check_version((0, 1, 7), (0, 1, 0)).is_ok());
        assert!(check_version((0, 0, 9), (0, 1, 0)).is_err());
        assert!(check_version((1, 3, 0), (1, 2, 5)).is_ok());
        assert!(check_version((1, 1, 9), (1, 2, 0)).is_err());
        assert!(check_version((2, 2, 0), (1, 2, 0)).is_err());
    }
}
