//! The part of lib_api.h that this plugin uses. A struct that starts with its size may stop early.

use std::ffi::{c_char, c_void};

pub type Status = i32;
pub type Compute = unsafe extern "C" fn(&Call) -> Status;

pub const OK: Status = 0;
pub const CPU: i32 = 1;

#[repr(C)]
pub struct DLTensor {
    pub data: *mut c_void,
    pub device: [i32; 2],
    pub ndim: i32,
    pub dtype: [u8; 4],
    pub shape: *const i64,
    pub strides: *const i64,
    pub byte_offset: u64,
}

#[repr(C)]
pub struct Tensor {
    pub struct_size: usize,
    pub dl: DLTensor,
}

#[repr(C)]
pub struct Call {
    pub struct_size: usize,
    pub context: *mut c_void,
    pub state: *mut c_void,
    pub resource: *mut c_void,
    pub inputs: *const *const Tensor,
    pub outputs: *const *const Tensor,
}

#[repr(C)]
pub struct Kernel {
    pub struct_size: usize,
    pub device_type: i32,
    pub compute: Compute,
}

#[repr(C)]
pub struct OpDef {
    pub struct_size: usize,
    pub signature: *const c_char,
    pub doc: *const c_char,
    pub kernels: *const Kernel,
    pub num_kernels: i32,
    pub flags: u32,
    pub backward: *const c_char,
}

#[repr(C)]
pub struct LibraryDef {
    pub struct_size: usize,
    pub abi_needed: u32,
    pub name: *const c_char,
}

#[repr(C)]
pub struct Registrar {
    pub struct_size: usize,
    pub abi_version: u32,
    pub fail: unsafe extern "C" fn(*mut Registrar, Status, *const c_char) -> Status,
    pub define_library: unsafe extern "C" fn(*mut Registrar, &LibraryDef) -> Status,
    pub define_op: unsafe extern "C" fn(*mut Registrar, &OpDef) -> Status,
}
