//! The one error type.

/// The class of an [`Error`]. Each kind has a status of its own in the C API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A null pointer, a wrong count, an invalid shape or a number out of range.
    InvalidArgument,
    /// An unknown option, or a value that the option does not take.
    InvalidOption,
    /// A buffer that the step writes shares memory with another buffer.
    Overlap,
    /// A well-formed request that this build or this rule does not support.
    Unsupported,
    /// Memory or threads could not be allocated.
    OutOfMemory,
    /// A matrix was not finite, or a gradient was not and skipping is not allowed.
    NonFinite,
    /// A file could not be read or written.
    Io,
    /// A checkpoint is truncated, corrupted or of an unknown format.
    BadCheckpoint,
    /// A valid checkpoint does not match the optimizer that it was given to.
    Mismatch,
    /// The caller's callback reported a failure.
    Callback,
    /// A matrix that must be symmetric is not.
    NotSymmetric,
    /// An eigensolver stopped before it met its tolerance.
    NotConverged,
    /// The progress callback cancelled the solve.
    Cancelled,
    /// The CUDA driver or one of its libraries reported a failure.
    Device,
}

/// A failure, with a message that names its cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: String) -> Self {
        Self { kind, message }
    }

    /// The same error, with `context` in front of its message.
    pub(crate) fn with_context(self, context: impl std::fmt::Display) -> Self {
        Self::new(self.kind, format_message(format_args!("{context}: {}", self.message)))
    }

    pub(crate) fn into_message(self) -> String {
        self.message
    }

    /// The class of failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// Like `format!`, but it truncates the text instead of aborting when memory runs out.
pub(crate) fn format_message(arguments: std::fmt::Arguments) -> String {
    struct FallibleWriter(String);
    impl std::fmt::Write for FallibleWriter {
        fn write_str(&mut self, text: &str) -> std::fmt::Result {
            self.0.try_reserve(text.len()).map_err(|_| std::fmt::Error)?;
            self.0.push_str(text);
            Ok(())
        }
    }
    let mut writer = FallibleWriter(String::new());
    let _ = std::fmt::write(&mut writer, arguments);
    writer.0
}

/// The result of a fallible call.
pub type Result<T> = std::result::Result<T, Error>;

macro_rules! error {
    ($kind:ident, $($message:tt)*) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, $crate::error::format_message(format_args!($($message)*)))
    };
}

macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)*) => {
        let is_satisfied: bool = $condition;
        if !is_satisfied {
            return Err($crate::error::error!($kind, $($message)*));
        }
    };
}

pub(crate) use {ensure, error};
