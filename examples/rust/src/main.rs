//! The end of a language model's step, on the CPU: norm, quantize, FP8 matmul and sample. Each
//! result is checked against plain Rust.

mod ffi;
mod ops;

use ops::Matrix;

const HIDDEN: usize = 256;
const VOCABULARY: usize = 384;
const EPS: f32 = 1e-6;

/// Returns uniform random values from -1 to 1.
fn random(count: usize) -> Vec<f32> {
    let mut state = 1_u32;
    let mut next = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        state as f32 / 2_f32.powi(31) - 1.0
    };
    (0..count).map(|_| next()).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn main() -> ops::Result<()> {
    let head = Matrix {
        values: random(VOCABULARY * HIDDEN),
        width: HIDDEN,
    };
    let weight: Vec<f32> = random(HIDDEN).iter().map(|w| 1.0 + w / 4.0).collect();
    // Each row is one token's embedding, which makes that token by far the likeliest.
    let likeliest = [7, 300, 42];
    let embedding = |token: i64| head.values[token as usize * HIDDEN..][..HIDDEN].to_vec();
    let x = Matrix {
        values: likeliest.map(embedding).concat(),
        width: HIDDEN,
    };

    let y = ops::rmsnorm(&x, &weight, EPS)?;
    let logits = ops::scaled_mm(
        &ops::quantize(&y, 1, 128)?,
        &ops::quantize(&head, 128, 128)?,
    )?;
    let tokens = ops::sample(&logits, 0.8, 50, 1)?;

    for ((x, y), logits) in x.rows().zip(y.rows()).zip(logits.rows()) {
        let rms = (dot(x, x) / HIDDEN as f32 + EPS).sqrt();
        assert!((0..HIDDEN).all(|i| (y[i] - x[i] / rms * weight[i]).abs() < 1e-5));
        for (w, logit) in head.rows().zip(logits) {
            // E4M3 moves each factor by at most a sixteenth, and the terms' errors mostly cancel.
            let bound = (dot(y, y) * dot(w, w)).sqrt() / 32.0;
            assert!((logit - dot(y, w)).abs() < bound);
        }
    }
    assert_eq!(tokens, likeliest);
    for (row, token) in tokens.iter().enumerate() {
        println!("row {row}: token {token}");
    }

    let refusal = ops::rmsnorm(&x, &weight[1..], EPS).err();
    println!("refused: {}", refusal.expect("the weight is too short"));
    Ok(())
}
