//! One call from XLA: its attributes, its buffers and the services that come with it.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use super::abi::*;
use crate::error::{Result, ensure, error};
use crate::ffi::codes::{NYS_NONFINITE, NYS_OUT_OF_MEMORY, NYS_PANIC, NYS_UNSUPPORTED};
use crate::ffi::guard::nys_error;
use crate::ffi::pointers::{read_array, to_usize};

/// The arguments of one of XLA's functions, which share their first two fields.
macro_rules! sized {
    ($type:ident { $($fields:tt)* }) => {
        $type { struct_size: size_of::<$type>(), extension_start: null_mut(), $($fields)* }
    };
}

#[derive(Clone, Copy)]
pub struct Frame<'a>(&'a XLA_FFI_CallFrame);

impl<'a> Frame<'a> {
    /// # Safety
    /// `frame` must be XLA's argument to a handler that has not returned. Every method relies on that.
    pub unsafe fn new(frame: *mut c_void) -> Self {
        // SAFETY: the caller's contract.
        Self(unsafe { &*frame.cast() })
    }

    fn api(self) -> &'a XLA_FFI_Api {
        // SAFETY: the frame is XLA's.
        unsafe { &*self.0.api }
    }

    pub fn stage(self) -> i32 {
        self.0.stage
    }

    /// Converts a failure into an error that XLA raises.
    pub fn create_error(self, failure: &nys_error) -> *mut c_void {
        let errc = match failure.status {
            NYS_OUT_OF_MEMORY => XLA_FFI_Error_Code_RESOURCE_EXHAUSTED,
            NYS_NONFINITE => XLA_FFI_Error_Code_FAILED_PRECONDITION,
            NYS_UNSUPPORTED => XLA_FFI_Error_Code_UNIMPLEMENTED,
            NYS_PANIC => XLA_FFI_Error_Code_INTERNAL,
            _ => XLA_FFI_Error_Code_INVALID_ARGUMENT,
        };
        let mut args = sized!(XLA_FFI_Error_Create_Args { message: failure.message.as_ptr(), errc });
        // SAFETY: the message ends with a NUL, and XLA copies it.
        unsafe { (self.api().XLA_FFI_Error_Create)(&mut args) }
    }

    /// Calls one of XLA's functions, and returns the arguments that it filled.
    fn call_api<Args>(self, label: &str, function: Function<Args>, mut args: Args) -> Result<Args> {
        // SAFETY: the arguments are this function's. Its error is ours, and owns the message.
        unsafe {
            let error = function(&mut args);
            if error.is_null() {
                return Ok(args);
            }
            let mut query = sized!(XLA_FFI_Error_GetMessage_Args { error, message: c"".as_ptr() });
            (self.api().XLA_FFI_Error_GetMessage)(&mut query);
            let cause = CStr::from_ptr(query.message).to_string_lossy().into_owned();
            (self.api().XLA_FFI_Error_Destroy)(&mut sized!(XLA_FFI_Error_Destroy_Args { error }));
            Err(error!(Unsupported, "XLA could not {label}: {cause}"))
        }
    }

    /// If the call only queries the handler's metadata, writes that and returns true.
    pub fn write_metadata(self, state_type: i64) -> bool {
        // SAFETY: an extension of this type is a metadata extension, whose metadata has the size that it states.
        unsafe {
            let extension = self.0.extension_start;
            if extension.as_ref().is_none_or(|extension| extension.r#type != XLA_FFI_Extension_Metadata) {
                return false;
            }
            let metadata = (*extension.cast::<XLA_FFI_Metadata_Extension>()).metadata;
            (*metadata).api_version = sized!(XLA_FFI_Api_Version {
                major_version: XLA_FFI_API_MAJOR,
                minor_version: XLA_FFI_API_MINOR
            });
            // Not for command buffers: which kernels a step launches depends on more than its attributes.
            (*metadata).traits = 0;
            (*metadata).state_type_id = state_type;
        }
        true
    }

    /// Rejects an XLA whose structs are shorter than those declared here.
    pub fn check_version(self) -> Result<()> {
        let XLA_FFI_Api_Version { major_version: major, minor_version: minor, .. } = self.api().api_version;
        ensure!(
            major == XLA_FFI_API_MAJOR && minor >= XLA_FFI_API_MINOR,
            Unsupported,
            "this XLA has version {major}.{minor} of the foreign function interface, but nystep needs \
             {XLA_FFI_API_MAJOR}.{XLA_FFI_API_MINOR}, which came with JAX 0.10"
        );
        Ok(())
    }

    /// Tells XLA how to free a kind of state, and returns the id that it gives to that kind.
    pub fn register_state(
        self,
        name: &'static str,
        deleter: unsafe extern "C" fn(*mut c_void),
    ) -> Result<i64> {
        let mut id = 0;
        let info = sized!(XLA_FFI_TypeInfo { deleter });
        let name = XLA_FFI_ByteSpan { ptr: name.as_ptr().cast(), len: name.len() };
        let args = sized!(XLA_FFI_Type_Register_Args { name, type_id: &mut id, type_info: &info });
        self.call_api("register a type", self.api().XLA_FFI_Type_Register, args)?;
        Ok(id)
    }

    /// Transfers ownership of `state` to the executable that is being instantiated.
    pub fn set_state(self, mut type_id: i64, state: *mut c_void) -> Result<()> {
        let stage = XLA_FFI_ExecutionStage_INSTANTIATE;
        let args = sized!(XLA_FFI_State_Set_Args { ctx: self.0.ctx, stage, type_id: &mut type_id, state });
        self.call_api("store the handler's state", self.api().XLA_FFI_State_Set, args).map(drop)
    }

    pub fn get_state(self, mut type_id: i64) -> Result<*mut c_void> {
        let stage = XLA_FFI_ExecutionStage_INSTANTIATE;
        let args = sized!(XLA_FFI_State_Get_Args {
            ctx: self.0.ctx,
            stage,
            type_id: &mut type_id,
            state: null_mut()
        });
        Ok(self.call_api("get the handler's state", self.api().XLA_FFI_State_Get, args)?.state)
    }

    pub fn get_stream(self) -> Result<*mut c_void> {
        let args = sized!(XLA_FFI_Stream_Get_Args { ctx: self.0.ctx, stream: null_mut() });
        Ok(self.call_api("get the stream", self.api().XLA_FFI_Stream_Get, args)?.stream)
    }

    pub fn get_device_ordinal(self) -> Result<i32> {
        let args = sized!(XLA_FFI_DeviceOrdinal_Get_Args { ctx: self.0.ctx, device_ordinal: 0 });
        Ok(self
            .call_api("get the device ordinal", self.api().XLA_FFI_DeviceOrdinal_Get, args)?
            .device_ordinal)
    }

    /// Takes `bytes` at a multiple of `alignment` from XLA's device allocator.
    pub fn allocate_device_memory(self, bytes: usize, alignment: usize) -> Result<DeviceMemory<'a>> {
        // XLA rejects an alignment above 16 bytes.
        let ctx = self.0.ctx;
        let size = bytes.saturating_add(alignment);
        let args = sized!(XLA_FFI_DeviceMemory_Allocate_Args { ctx, size, alignment: 1, data: null_mut() });
        let allocated =
            self.call_api("allocate the workspace", self.api().XLA_FFI_DeviceMemory_Allocate, args);
        let data = allocated.map_err(|cause| error!(OutOfMemory, "{cause}"))?.data;
        let start = data.map_addr(|address| address.next_multiple_of(alignment));
        Ok(DeviceMemory { frame: self, data, size, start })
    }

    /// The attribute `name`, which must be a string.
    pub fn get_attribute(self, name: &str) -> Result<&'a str> {
        let attrs = &self.0.attrs;
        // SAFETY: the frame is XLA's, and the value of a string attribute is a span.
        unsafe {
            let bytes =
                |span: *const XLA_FFI_ByteSpan| read_array((*span).ptr.cast::<u8>(), (*span).len, name);
            for index in 0..to_usize(attrs.size, "the number of attributes")? {
                if *attrs.types.add(index) == XLA_FFI_AttrType_STRING
                    && bytes(*attrs.names.add(index))? == name.as_bytes()
                {
                    return str::from_utf8(bytes((*attrs.attrs.add(index)).cast())?)
                        .map_err(|cause| error!(InvalidArgument, "attribute {name} is not UTF-8: {cause}"));
                }
            }
        }
        Err(error!(InvalidArgument, "the call has no string attribute {name}"))
    }

    /// The operands and the results.
    pub fn get_buffers(self) -> Result<[Buffers<'a>; 2]> {
        let list = |label, size, types, kind, buffers| {
            let len = to_usize(size, "the number of buffers")?;
            // SAFETY: the frame is XLA's.
            let types: &[i32] = unsafe { read_array(types, len, label) }?;
            // SAFETY: likewise.
            let buffers = unsafe { read_array(buffers, len, label) }?;
            ensure!(
                types.iter().all(|&actual| actual == kind),
                InvalidArgument,
                "the {label} must be arrays"
            );
            Ok(Buffers { label, remaining: buffers })
        };
        let XLA_FFI_CallFrame { args, rets, .. } = self.0;
        Ok([
            list("operands", args.size, args.types, XLA_FFI_ArgType_BUFFER, args.args)?,
            list("results", rets.size, rets.types, XLA_FFI_RetType_BUFFER, rets.rets)?,
        ])
    }
}

/// Memory from XLA's device allocator, which orders its reuse after the work on the call's stream. So it is freed
/// as soon as the work that uses it is enqueued, as `xla::ffi::ScratchAllocator` frees its own.
pub struct DeviceMemory<'a> {
    frame: Frame<'a>,
    data: *mut c_void,
    size: usize,
    /// The aligned address in the allocation.
    pub start: *mut c_void,
}

impl Drop for DeviceMemory<'_> {
    fn drop(&mut self) {
        let Self { frame, data, size, .. } = *self;
        let args = sized!(XLA_FFI_DeviceMemory_Free_Args { ctx: frame.0.ctx, size, data });
        drop(frame.call_api("free the workspace", frame.api().XLA_FFI_DeviceMemory_Free, args));
    }
}

/// The operands or the results that have not been taken yet.
pub struct Buffers<'a> {
    label: &'static str,
    remaining: &'a [*const XLA_FFI_Buffer],
}

impl Buffers<'_> {
    /// The next one, with its shape.
    fn peek(&self) -> Result<(&XLA_FFI_Buffer, &[i64])> {
        let label = self.label;
        let next = self.remaining.first().ok_or_else(|| error!(InvalidArgument, "too few {label}"))?;
        // SAFETY: the buffer is XLA's.
        let buffer = unsafe { &**next };
        // SAFETY: likewise.
        Ok((buffer, unsafe { read_array(buffer.dims, buffer.rank as usize, label) }?))
    }

    /// The element count of the next one.
    pub fn peek_len(&self) -> Result<usize> {
        to_usize(self.peek()?.1.iter().product::<i64>(), "a buffer's length")
    }

    /// The last `count` of them.
    pub fn get_last(&self, count: usize) -> Result<Self> {
        let label = self.label;
        let start = self.remaining.len().checked_sub(count);
        let start = start.ok_or_else(|| error!(InvalidArgument, "too few {label}"))?;
        Ok(Self { label, remaining: &self.remaining[start..] })
    }

    /// The memory of the next one, which must hold `len` elements of XLA's type `dtype`.
    pub fn take(&mut self, dtype: i32, len: usize) -> Result<*mut c_void> {
        let label = self.label;
        let (buffer, dims) = self.peek()?;
        ensure!(
            buffer.dtype == dtype && dims.iter().product::<i64>() == len as i64,
            InvalidArgument,
            "one of the {label} has XLA type {} and shape {dims:?}, not type {dtype} and {len} elements",
            buffer.dtype
        );
        let data = buffer.data;
        self.remaining = &self.remaining[1..];
        Ok(data)
    }

    pub fn finish(self) -> Result<()> {
        ensure!(self.remaining.is_empty(), InvalidArgument, "too many {}", self.label);
        Ok(())
    }
}

/// The buffer that aliases the next operand and the next result.
pub fn take_aliased(
    operands: &mut Buffers,
    results: &mut Buffers,
    dtype: i32,
    len: usize,
) -> Result<*mut c_void> {
    let operand = operands.take(dtype, len)?;
    let result = results.take(dtype, len)?;
    ensure!(operand == result || len == 0, InvalidArgument, "its operand and its result are not aliased");
    Ok(result)
}
