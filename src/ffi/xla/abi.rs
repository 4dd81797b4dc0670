//! The part of XLA's foreign function interface that the handlers use, at version 0.3.
//!
//! The names are those of jaxlib's `xla/ffi/api/c_api.h`, and `tests/python/bindings/test_jax_xla.py` compares every
//! offset and constant with that header. It compiles this file alone, so nothing here may use the crate.

#![expect(non_snake_case, non_upper_case_globals, reason = "the names are XLA's")]

use std::ffi::{c_char, c_void};

pub const XLA_FFI_API_MAJOR: i32 = 0;
pub const XLA_FFI_API_MINOR: i32 = 3;

pub const XLA_FFI_Extension_Metadata: i32 = 1;
pub const XLA_FFI_ExecutionStage_INSTANTIATE: i32 = 0;
pub const XLA_FFI_ExecutionStage_EXECUTE: i32 = 3;
pub const XLA_FFI_AttrType_STRING: i32 = 4;
pub const XLA_FFI_ArgType_BUFFER: i32 = 1;
pub const XLA_FFI_RetType_BUFFER: i32 = 1;

pub const XLA_FFI_DataType_U32: i32 = 8;
pub const XLA_FFI_DataType_F16: i32 = 10;
pub const XLA_FFI_DataType_F32: i32 = 11;
pub const XLA_FFI_DataType_F64: i32 = 12;
pub const XLA_FFI_DataType_BF16: i32 = 16;

pub const XLA_FFI_Error_Code_INVALID_ARGUMENT: i32 = 3;
pub const XLA_FFI_Error_Code_RESOURCE_EXHAUSTED: i32 = 8;
pub const XLA_FFI_Error_Code_FAILED_PRECONDITION: i32 = 9;
pub const XLA_FFI_Error_Code_UNIMPLEMENTED: i32 = 12;
pub const XLA_FFI_Error_Code_INTERNAL: i32 = 13;

/// A function of XLA's. It returns an error that the caller owns, or null.
pub type Function<Args> = unsafe extern "C" fn(*mut Args) -> *mut c_void;

#[repr(C)]
pub struct XLA_FFI_Extension_Base {
    pub struct_size: usize,
    pub r#type: i32,
    pub next: *mut XLA_FFI_Extension_Base,
}

#[repr(C)]
pub struct XLA_FFI_Api_Version {
    pub struct_size: usize,
    pub extension_start: *mut c_void,
    pub major_version: i32,
    pub minor_version: i32,
}

#[repr(C)]
pub struct XLA_FFI_Metadata {
    pub struct_size: usize,
    pub api_version: XLA_FFI_Api_Version,
    pub traits: u32,
    pub state_type_id: i64,
}

#[repr(C)]
pub struct XLA_FFI_Metadata_Extension {
    pub extension_base: XLA_FFI_Extension_Base,
    pub metadata: *mut XLA_FFI_Metadata,
}

#[repr(C)]
pub struct XLA_FFI_ByteSpan {
    pub ptr: *const c_char,
    pub len: usize,
}

#[repr(C)]
pub struct XLA_FFI_Buffer {
    pub struct_size: usize,
    pub extension_start: *mut c_void,
    pub dtype: i32,
    pub data: *mut c_void,
    pub rank: i64,
    pub dims: *const i64,
}

#[repr(C)]
pub struct XLA_FFI_Args {
    pub struct_size: usize,
    pub extension_start: *mut c_void,
    pub size: i64,
    pub types: *const i32,
    pub args: *const *const XLA_FFI_Buffer,
}

#[repr(C)]
pub struct XLA_FFI_Rets {
    pub struct_size: usize,
    pub extension_start: *mut c_void,
    pub size: i64,
    pub types: *const i32,
    pub rets: *const *const XLA_FFI_Buffer,
}

#[repr(C)]
pub struct XLA_FFI_Attrs {
    pub struct_size: usize,
    pub extension_start: *mut c_void,
    pub size: i64,
    pub types: *const i32,
    pub names: *const *const XLA_FFI_ByteSpan,
    pub attrs: *const *const c_void,
}

#[repr(C)]
pub struct XLA_FFI_CallFrame {
    pub struct_size: usize,
    pub extension_start: *mut XLA_FFI_Extension_Base,
    pub api: *const XLA_FFI_Api,
    pub ctx: *mut c_void,
    pub stage: i32,
    pub args: XLA_FFI_Args,
    pub rets: XLA_FFI_Rets,
    pub attrs: XLA_FFI_Attrs,
}

#[repr(C)]
pub struct XLA_FFI_Error_Create_Args {
    pub struct_size: usize,
    pub extension_start: *mut c_void,
    pub message: *const c_char,
    pub errc: i32,
}

#[repr(C)]
pub struct XLA_FFI_Error_GetMessage_Args {
    pub struct_size: usize,
    pub extension_start: *mut c_void,
    pub error: *mut c_void,
    pub message: *const c_char,
}

#[repr(C)]
pub struct XLA_FFI_Error_Destroy_Args {
    pub struct_size: usize,
    pub extension_start: *mut c_void,
    pub error: *mut c_void,
}

#[repr(C)]
pub struct XLA_FFI_TypeInfo {
    pub struct_size: usize,
    pub extension_start: *mut c_void,
    pub deleter: unsafe extern "C" fn(*mut c_void),
}

#[repr(C)]
pub struct XLA_FFI_Type_Register_Args {
    pub struct_size: usize,
    pub extension_start: *mut c_void,
    pub name: XLA_FFI_ByteSpan,
    pub type_id: *mut i64,
    pub type_info: *const XLA_FFI_TypeInfo,
}

#[repr(C)]
pub struct XLA_FFI_State_Set_Args {
    pub struct_size: usize,
    pub extension_start: *mut c_void,
    pub ctx: *mut c_void,
    pub stage: i32,
    pub type_id: *mut i64,
    pub state: *mut c_void,
}

#[repr(C)]
pub struct XLA_FFI_State_Get_Args {
    pub struct_size: usize,
    pub extension_start: *mut c_void,
    pub ctx: *mut c_void,
    pub stage: i32,
    pub type_id: *mut i64,
    pub state: *mut c_void,
}

#[repr(C)]
pub struct XLA_FFI_Stream_Get_Args {
    pub struct_size: usize,
    pub extension_start: *mut c_void,
    pub ctx: *mut c_void,
    pub stream: *mut c_void,
}

#[repr(C)]
pub struct XLA_FFI_DeviceOrdinal_Get_Args {
    pub struct_size: usize,
    pub extension_start: *mut c_void,
    pub ctx: *mut c_void,
    pub device_ordinal: i32,
}

#[repr(C)]
pub struct XLA_FFI_DeviceMemory_Allocate_Args {
    pub struct_size: usize,
    pub extension_start: *mut c_void,
    pub ctx: *mut c_void,
    pub size: usize,
    pub alignment: usize,
    pub data: *mut c_void,
}

#[repr(C)]
pub struct XLA_FFI_DeviceMemory_Free_Args {
    pub struct_size: usize,
    pub extension_start: *mut c_void,
    pub ctx: *mut c_void,
    pub size: usize,
    pub data: *mut c_void,
}

#[repr(C)]
pub struct XLA_FFI_Api {
    pub struct_size: usize,
    pub extension_start: *mut c_void,
    pub api_version: XLA_FFI_Api_Version,
    pub internal_api: *const c_void,
    pub XLA_FFI_Error_Create: Function<XLA_FFI_Error_Create_Args>,
    pub XLA_FFI_Error_GetMessage: unsafe extern "C" fn(*mut XLA_FFI_Error_GetMessage_Args),
    pub XLA_FFI_Error_Destroy: unsafe extern "C" fn(*mut XLA_FFI_Error_Destroy_Args),
    pub XLA_FFI_Handler_Register: *const c_void,
    pub XLA_FFI_Stream_Get: Function<XLA_FFI_Stream_Get_Args>,
    pub XLA_FFI_Type_Register: Function<XLA_FFI_Type_Register_Args>,
    pub XLA_FFI_ExecutionContext_Get: *const c_void,
    pub XLA_FFI_State_Set: Function<XLA_FFI_State_Set_Args>,
    pub XLA_FFI_State_Get: Function<XLA_FFI_State_Get_Args>,
    pub XLA_FFI_DeviceMemory_Allocate: Function<XLA_FFI_DeviceMemory_Allocate_Args>,
    pub XLA_FFI_DeviceMemory_Free: Function<XLA_FFI_DeviceMemory_Free_Args>,
    _threads_futures_and_runs: [*const c_void; 6],
    pub XLA_FFI_DeviceOrdinal_Get: Function<XLA_FFI_DeviceOrdinal_Get_Args>,
}
