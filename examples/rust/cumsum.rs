//! A plugin in Rust, with no crates and no header: the C ABI is all that it needs.
//!
//!     rustc --edition 2021 -O --crate-type cdylib cumsum.rs -o cumsum.so

mod lib_api;

use lib_api::*;
use std::ffi::CStr;
use std::{mem, ptr, slice};

/// A running sum along each row, from its start or from its end. It cannot panic, which would abort the host.
unsafe extern "C" fn cumsum<const REVERSED: bool>(call: &Call) -> Status {
    // The host has checked the call: these are dense, apart, of one shape, and not empty.
    let (x, y) = (&(**call.inputs).dl, &(**call.outputs).dl);
    let shape = slice::from_raw_parts(x.shape, x.ndim as usize);
    let count = shape.iter().product::<i64>() as usize;
    let width = shape[shape.len() - 1] as usize;

    let y = slice::from_raw_parts_mut(y.data.cast::<f32>(), count);
    y.copy_from_slice(slice::from_raw_parts(x.data.cast(), count));
    for row in y.chunks_mut(width) {
        let add = |sum: f32, item: &mut f32| {
            *item += sum;
            *item
        };
        if REVERSED {
            row.iter_mut().rev().fold(0.0, add);
        } else {
            row.iter_mut().fold(0.0, add);
        }
    }
    OK
}

unsafe fn define(
    registrar: *mut Registrar,
    signature: &CStr,
    compute: Compute,
    backward: Option<&CStr>,
) -> Status {
    let kernel = Kernel { struct_size: mem::size_of::<Kernel>(), device_type: CPU, compute };
    let op = OpDef {
        struct_size: mem::size_of::<OpDef>(),
        signature: signature.as_ptr(),
        doc: ptr::null(),
        kernels: &kernel,
        num_kernels: 1,
        flags: 0,
        backward: backward.map_or(ptr::null(), CStr::as_ptr),
    };
    ((*registrar).define_op)(registrar, &op)
}

#[no_mangle]
unsafe extern "C" fn dlop_plugin_entry(registrar: *mut Registrar) -> Status {
    let library =
        LibraryDef { struct_size: mem::size_of::<LibraryDef>(), abi_needed: 1, name: c"rust".as_ptr() };
    let mut status = ((*registrar).define_library)(registrar, &library);
    if status == OK {
        let signature = c"cumsum(x: f32[..., N]) -> (y: f32[..., N])";
        status = define(registrar, signature, cumsum::<false>, Some(c"cumsum_backward"));
    }
    if status == OK {
        let signature = c"cumsum_backward(grad_y: f32[..., N]) -> (grad_x: f32[..., N])";
        status = define(registrar, signature, cumsum::<true>, None);
    }
    status
}
