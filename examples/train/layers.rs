//! A transformer's layers, forward and backward. Activations have a column for each token.

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatMut, MatRef, Par, unzip, zip};

use crate::model::{CONTEXT, HEAD_WIDTH, WIDTH};

fn multiply_into(out: MatMut<f32>, left: MatRef<f32>, right: MatRef<f32>, scale: f32) {
    matmul(out, Accum::Replace, left, right, scale, Par::Seq);
}

fn multiply(left: MatRef<f32>, right: MatRef<f32>) -> Mat<f32> {
    let mut out = Mat::zeros(left.nrows(), right.ncols());
    multiply_into(out.as_mut(), left, right, 1.0);
    out
}

/// `weights` is (outputs, inputs), row-major.
pub fn linear(weights: &[f32], x: &Mat<f32>) -> Mat<f32> {
    multiply(MatRef::from_row_major_slice(weights, weights.len() / x.nrows(), x.nrows()), x.as_ref())
}

/// Writes the weights' gradient, and returns the input's.
pub fn linear_backward(weights: &[f32], gradient: &mut [f32], x: &Mat<f32>, dy: &Mat<f32>) -> Mat<f32> {
    let (inputs, outputs) = (x.nrows(), dy.nrows());
    multiply_into(
        MatMut::from_column_major_slice_mut(gradient, inputs, outputs),
        x.as_ref(),
        dy.transpose(),
        1.0,
    );
    multiply(MatRef::from_column_major_slice(weights, inputs, outputs), dy.as_ref())
}

fn compute_inverse_rms(x: &[f32]) -> f32 {
    (x.iter().map(|x| x * x).sum::<f32>() / x.len() as f32 + 1e-6).sqrt().recip()
}

pub fn rms_norm(gains: &[f32], x: &Mat<f32>) -> Mat<f32> {
    let mut y = x.clone();
    for token in 0..x.ncols() {
        let scale = compute_inverse_rms(x.col_as_slice(token));
        y.col_as_slice_mut(token).iter_mut().zip(gains).for_each(|(y, gain)| *y *= scale * gain);
    }
    y
}

/// Adds to the gains' gradient, and to `dx`.
pub fn rms_norm_backward(
    gains: &[f32],
    gradient: &mut [f32],
    x: &Mat<f32>,
    dy: &Mat<f32>,
    dx: &mut Mat<f32>,
) {
    for token in 0..x.ncols() {
        let (x, dy, dx) = (x.col_as_slice(token), dy.col_as_slice(token), dx.col_as_slice_mut(token));
        let scale = compute_inverse_rms(x);
        let projection =
            (0..WIDTH).map(|i| dy[i] * gains[i] * x[i]).sum::<f32>() * scale * scale / WIDTH as f32;
        for i in 0..WIDTH {
            gradient[i] += dy[i] * x[i] * scale;
            dx[i] += (dy[i] * gains[i] - x[i] * projection) * scale;
        }
    }
}

pub fn relu(mut x: Mat<f32>) -> Mat<f32> {
    zip!(&mut x).for_each(|unzip!(x)| *x = x.max(0.0));
    x
}

pub fn relu_backward(y: &Mat<f32>, mut dy: Mat<f32>) -> Mat<f32> {
    zip!(&mut dy, y).for_each(|unzip!(dy, y)| *dy = if *y > 0.0 { *dy } else { 0.0 });
    dy
}

pub fn softmax(scores: &mut [f32]) {
    let max_score = scores.iter().copied().fold(f32::MIN, f32::max);
    // The floor keeps subnormal numbers, which are slow, out of the products.
    scores.iter_mut().for_each(|score| *score = (*score - max_score).max(-30.0).exp());
    let scale = scores.iter().sum::<f32>().recip();
    scores.iter_mut().for_each(|score| *score *= scale);
}

/// The first row and the first token of each head of each window.
fn iterate_heads(tokens: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..tokens).step_by(CONTEXT).flat_map(|token| (0..WIDTH).step_by(HEAD_WIDTH).map(move |row| (row, token)))
}

fn split_qkv(qkv: &Mat<f32>, (row, token): (usize, usize)) -> [MatRef<'_, f32>; 3] {
    [0, 1, 2].map(|part| qkv.submatrix(part * WIDTH + row, token, HEAD_WIDTH, CONTEXT))
}

/// Causal attention. Returns the output, and each head's (key, query) probabilities.
pub fn attention(qkv: &Mat<f32>) -> (Mat<f32>, Vec<Mat<f32>>) {
    let mut out = Mat::zeros(WIDTH, qkv.ncols());
    let probabilities = iterate_heads(qkv.ncols()).map(|head @ (row, token)| {
        let ([queries, keys, values], mut scores) = (split_qkv(qkv, head), Mat::zeros(CONTEXT, CONTEXT));
        multiply_into(scores.as_mut(), keys.transpose(), queries, (HEAD_WIDTH as f32).sqrt().recip());
        for query in 0..CONTEXT {
            let (visible, future) = scores.col_as_slice_mut(query).split_at_mut(query + 1);
            softmax(visible);
            future.fill(0.0);
        }
        multiply_into(out.submatrix_mut(row, token, HEAD_WIDTH, CONTEXT), values, scores.as_ref(), 1.0);
        scores
    });
    let probabilities = probabilities.collect();
    (out, probabilities)
}

pub fn attention_backward(qkv: &Mat<f32>, probabilities: &[Mat<f32>], dy: &Mat<f32>) -> Mat<f32> {
    let (mut dqkv, scale) = (Mat::zeros(3 * WIDTH, qkv.ncols()), (HEAD_WIDTH as f32).sqrt().recip());
    for (head @ (row, token), p) in iterate_heads(qkv.ncols()).zip(probabilities) {
        let ([queries, keys, values], dy) =
            (split_qkv(qkv, head), dy.submatrix(row, token, HEAD_WIDTH, CONTEXT));
        let mut dscores = multiply(values.transpose(), dy);
        for query in 0..CONTEXT {
            let (p, d) = (p.col_as_slice(query), dscores.col_as_slice_mut(query));
            let mean: f32 = p.iter().zip(&*d).map(|(p, d)| p * d).sum();
            d.iter_mut().zip(p).for_each(|(d, p)| *d = p * (*d - mean));
        }
        let parts = [
            (keys, dscores.as_ref(), scale),
            (queries, dscores.transpose(), scale),
            (dy, p.transpose(), 1.0),
        ];
        for (part, (left, right, scale)) in parts.into_iter().enumerate() {
            multiply_into(
                dqkv.submatrix_mut(part * WIDTH + row, token, HEAD_WIDTH, CONTEXT),
                left,
                right,
                scale,
            );
        }
    }
    dqkv
}
