//! Safe functions over `ffi`, for float32 matrices on the CPU.
//!
//! Each `unsafe` call is sound for the same reasons: a view covers exactly a vector that outlives
//! the call, the library checks the shapes against each other, and it writes only to the outputs.

use std::ffi::CStr;
use std::ptr::{null, null_mut};

use crate::ffi::{self, DType, Shape, Tensor};

pub type Result<T> = std::result::Result<T, String>;

/// A row-major matrix, with `values.len() / width` rows.
pub struct Matrix {
    pub values: Vec<f32>,
    pub width: usize,
}

/// E4M3 codes, with a float32 scale for each block.
pub struct Fp8Matrix {
    rows: usize,
    view: ffi::Quantized,
    _memory: (Vec<u8>, Vec<f32>),
}

fn check(status: ffi::Status) -> Result<()> {
    if status == ffi::OK {
        return Ok(());
    }
    // SAFETY: the text is this thread's, and is copied before its next call.
    let message = unsafe { CStr::from_ptr(ffi::spotweld_last_error()) };
    Err(message.to_string_lossy().into_owned())
}

fn shape(sizes: &[usize]) -> Shape {
    let mut shape = Shape {
        rank: sizes.len() as i32,
        ..Default::default()
    };
    for (slot, &size) in shape.sizes.iter_mut().zip(sizes) {
        *slot = size as i64;
    }
    shape
}

fn view<T>(data: *const T, dtype: DType, shape: Shape) -> Tensor {
    let device = ffi::Device {
        kind: ffi::DEVICE_CPU,
        index: 0,
    };
    Tensor {
        data: data as *mut _,
        dtype,
        device,
        shape,
        strides: null(),
    }
}

impl Matrix {
    pub fn rows(&self) -> std::slice::ChunksExact<'_, f32> {
        self.values.chunks_exact(self.width)
    }

    fn view(&self) -> Tensor {
        view(
            self.values.as_ptr(),
            ffi::FLOAT32,
            shape(&[self.rows().len(), self.width]),
        )
    }
}

pub fn rmsnorm(x: &Matrix, weight: &[f32], eps: f32) -> Result<Matrix> {
    let weight = view(weight.as_ptr(), ffi::FLOAT32, shape(&[weight.len()]));
    let mut values = vec![0.0; x.values.len()];
    let y = view(values.as_mut_ptr(), ffi::FLOAT32, x.view().shape);
    let out = ffi::Output {
        plain: &y,
        ..Default::default()
    };
    check(unsafe { ffi::spotweld_rmsnorm(&x.view(), &weight, eps, 0.0, &out, null_mut()) })?;
    Ok(Matrix {
        values,
        width: x.width,
    })
}

pub fn quantize(x: &Matrix, block_rows: i64, block_columns: i64) -> Result<Fp8Matrix> {
    let scheme = ffi::Scheme {
        dtype: ffi::FLOAT8_E4M3,
        scale_dtype: ffi::FLOAT32,
        block_rows,
        block_columns,
        ..Default::default()
    };
    let input = x.view();
    let mut blocks = Shape::default();
    check(unsafe { ffi::spotweld_scale_shape(&input.shape, &scheme, &mut blocks) })?;

    let mut codes = vec![0; x.values.len()];
    let mut scales = vec![0.0; (blocks.sizes[0] * blocks.sizes[1]) as usize];
    let quantized = ffi::Quantized {
        data: view(codes.as_mut_ptr(), scheme.dtype, input.shape),
        scale: view(scales.as_mut_ptr(), scheme.scale_dtype, blocks),
        scheme,
        global_scale: null(),
    };
    let out = ffi::Output {
        quantized: &quantized,
        ..Default::default()
    };
    check(unsafe { ffi::spotweld_quantize(&input, &out, null_mut()) })?;
    Ok(Fp8Matrix {
        rows: x.rows().len(),
        view: quantized,
        _memory: (codes, scales),
    })
}

/// `a` times the transpose of `b`.
pub fn scaled_mm(a: &Fp8Matrix, b: &Fp8Matrix) -> Result<Matrix> {
    let mut values = vec![0.0; a.rows * b.rows];
    let out = view(values.as_mut_ptr(), ffi::FLOAT32, shape(&[a.rows, b.rows]));
    check(unsafe { ffi::spotweld_scaled_mm(&a.view, &b.view, None, &out, null_mut()) })?;
    Ok(Matrix {
        values,
        width: b.rows,
    })
}

pub fn sample(logits: &Matrix, temperature: f64, top_k: i64, seed: i64) -> Result<Vec<i64>> {
    let real = |number| ffi::Real {
        given: 1,
        number,
        tensor: null(),
    };
    let integer = |number| ffi::Integer {
        given: 1,
        number,
        tensor: null(),
    };
    let options = ffi::SamplingOptions {
        temperature: real(temperature),
        top_k: integer(top_k),
        ..Default::default()
    };
    let key = ffi::RandomKey {
        seed: integer(seed),
        ..Default::default()
    };
    let mut ids = vec![0; logits.rows().len()];
    let out = view(ids.as_mut_ptr(), ffi::INT64, shape(&[ids.len()]));
    check(unsafe { ffi::spotweld_sample(&logits.view(), Some(&options), &key, &out, null_mut()) })?;
    Ok(ids)
}
