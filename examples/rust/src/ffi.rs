//! The part of `<spotweld/spotweld.h>` that the example uses. `build.rs` includes this file too, to
//! compare each struct and constant with the header.
#![allow(dead_code)] // main.rs and build.rs each use only a part of this file.

use std::mem::{size_of, MaybeUninit};
use std::os::raw::{c_char, c_void};
use std::ptr::addr_of;

/// Declares the constants that C prefixes with `SPOTWELD_`, and lists their values for build.rs.
macro_rules! c_constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        pub fn constant_facts() -> Vec<String> {
            vec![$(format!("SPOTWELD_{} == {}", stringify!($name), $name)),*]
        }
    };
}

/// Declares the structs that C prefixes with `Spotweld`, and lists their layouts for build.rs.
macro_rules! c_structs {
    ($($name:ident { $($field:ident: $type:ty,)* })*) => {
        $(#[repr(C)]
        #[derive(Clone, Copy)]
        pub struct $name { $(pub $field: $type,)* }

        /// All zeros, which are the defaults of C's options.
        impl Default for $name {
            fn default() -> Self {
                // SAFETY: the fields are numbers and raw pointers.
                unsafe { std::mem::zeroed() }
            }
        })*

        pub fn layout_facts() -> Vec<String> {
            let mut facts = Vec::new();
            $(let name = concat!("Spotweld", stringify!($name));
            let value = MaybeUninit::<$name>::uninit();
            let start = value.as_ptr();
            facts.push(format!("sizeof({name}) == {}", size_of::<$name>()));
            $(let field = stringify!($field);
            // SAFETY: this takes the field's address, and reads nothing.
            let offset = unsafe { addr_of!((*start).$field) } as usize - start as usize;
            facts.push(format!("offsetof({name}, {field}) == {offset}"));
            facts.push(format!("sizeof((({name}*)0)->{field}) == {}", size_of::<$type>()));)*)*
            facts
        }
    };
}

pub type Status = i32;
pub type DType = i32;
pub type Stream = *mut c_void;

c_constants! {
    OK: Status = 0;
    DEVICE_CPU: i32 = 0;
    FLOAT32: DType = 0;
    FLOAT8_E4M3: DType = 3;
    INT64: DType = 8;
    MAX_RANK: usize = 16;
}

c_structs! {
    Device {
        kind: i32,
        index: i32,
    }
    Shape {
        rank: i32,
        sizes: [i64; MAX_RANK],
    }
    Tensor {
        data: *mut c_void,
        dtype: DType,
        device: Device,
        shape: Shape,
        strides: *const i64,
    }
    Scheme {
        dtype: DType,
        scale_dtype: DType,
        block_rows: i64,
        block_columns: i64,
        flags: u32,
        upper_bound: f32,
        amax_floor: f32,
        scale_floor: f32,
    }
    Quantized {
        data: Tensor,
        scale: Tensor,
        scheme: Scheme,
        global_scale: *const Tensor,
    }
    Output {
        plain: *const Tensor,
        quantized: *const Quantized,
        static_scale: *const Tensor,
        scratch: *const Tensor,
    }
    Epilogue {
        bias: *const Tensor,
        activation: i32,
        residual: *const Tensor,
    }
    Real {
        given: i32,
        number: f64,
        tensor: *const Tensor,
    }
    Integer {
        given: i32,
        number: i64,
        tensor: *const Tensor,
    }
    SamplingOptions {
        temperature: Real,
        top_k: Integer,
        top_p: Real,
        min_p: Real,
    }
    RandomKey {
        seed: Integer,
        offset: Integer,
    }
}

extern "C" {
    pub fn spotweld_last_error() -> *const c_char;
    pub fn spotweld_scale_shape(shape: &Shape, scheme: &Scheme, result: &mut Shape) -> Status;
    pub fn spotweld_quantize(x: &Tensor, out: &Output, stream: Stream) -> Status;
    pub fn spotweld_rmsnorm(
        x: &Tensor,
        weight: &Tensor,
        eps: f32,
        weight_offset: f32,
        out: &Output,
        stream: Stream,
    ) -> Status;
    pub fn spotweld_scaled_mm(
        a: &Quantized,
        b: &Quantized,
        epilogue: Option<&Epilogue>,
        out: &Tensor,
        stream: Stream,
    ) -> Status;
    pub fn spotweld_sample(
        logits: &Tensor,
        options: Option<&SamplingOptions>,
        key: &RandomKey,
        out: &Tensor,
        stream: Stream,
    ) -> Status;
}
