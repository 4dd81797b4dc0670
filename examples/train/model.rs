//! A small transformer that predicts the next byte.

use faer::Mat;
use rayon::prelude::*;

use crate::corpus::Window;
use crate::layers::{
    attention, attention_backward, linear, linear_backward, relu, relu_backward, rms_norm, rms_norm_backward,
    softmax,
};

pub const CONTEXT: usize = 64;
pub const WIDTH: usize = 128;
pub const HEAD_WIDTH: usize = 32;
pub const LAYERS: usize = 2;
const VOCABULARY_SIZE: usize = 256;
/// Windows in one parallel task.
const CHUNK_LEN: usize = 4;

/// Each tensor's name, its shape, and whether its first axis counts the layers.
pub const TENSORS: [(&str, &[usize], bool); 10] = [
    ("bytes.embedding", &[VOCABULARY_SIZE, WIDTH], false),
    ("positions.embedding", &[CONTEXT, WIDTH], false),
    ("attention.norm", &[LAYERS, WIDTH], true),
    ("attention.qkv", &[LAYERS, 3 * WIDTH, WIDTH], true),
    ("attention.out", &[LAYERS, WIDTH, WIDTH], true),
    ("mlp.norm", &[LAYERS, WIDTH], true),
    ("mlp.up", &[LAYERS, 4 * WIDTH, WIDTH], true),
    ("mlp.down", &[LAYERS, WIDTH, 4 * WIDTH], true),
    ("head.norm", &[WIDTH], false),
    ("head", &[VOCABULARY_SIZE, WIDTH], false),
];

/// Weights, or their gradients, in the order of [`TENSORS`].
pub type Tensors = [Vec<f32>; 10];

pub fn create_weights(random: &mut fastrand::Rng) -> Tensors {
    TENSORS.map(|(name, shape, _)| {
        let bound = (shape[shape.len() - 1] as f32).sqrt().recip();
        let sample = |_| if name.ends_with("norm") { 1.0 } else { bound * (2.0 * random.f32() - 1.0) };
        (0..shape.iter().product()).map(sample).collect()
    })
}

/// The mean loss in nats per byte.
pub fn compute_loss(weights: &Tensors, windows: &[Window]) -> f32 {
    let sums: Vec<f32> = windows.par_chunks(CHUNK_LEN).map(|chunk| forward(weights, chunk).loss).collect();
    sums.iter().sum::<f32>() / (windows.len() * CONTEXT) as f32
}

/// The gradient of the summed loss.
pub fn compute_gradient(weights: &Tensors, windows: &[Window]) -> Tensors {
    let chunk_gradients: Vec<Tensors> = windows
        .par_chunks(CHUNK_LEN)
        .map(|chunk| backward(weights, chunk, forward(weights, chunk)))
        .collect();
    let add = |mut sum: Tensors, chunk: Tensors| {
        sum.iter_mut().zip(&chunk).for_each(|(sum, x)| sum.iter_mut().zip(x).for_each(|(sum, x)| *sum += x));
        sum
    };
    chunk_gradients.into_iter().reduce(add).expect("a batch has a window")
}

/// A residual branch's input, that input normalised, and the input of its last linear layer.
struct Branch([Mat<f32>; 3]);

struct Layer {
    attention: Branch,
    qkv: Mat<f32>,
    probabilities: Vec<Mat<f32>>,
    mlp: Branch,
}

/// The activations that the backward pass needs.
struct Tape {
    layers: Vec<Layer>,
    last: Mat<f32>,
    normed: Mat<f32>,
    dlogits: Mat<f32>,
    loss: f32,
}

fn get_layer(tensor: &[f32], index: usize) -> &[f32] {
    &tensor[index * tensor.len() / LAYERS..][..tensor.len() / LAYERS]
}

fn get_layer_mut(tensor: &mut [f32], index: usize) -> &mut [f32] {
    let len = tensor.len() / LAYERS;
    &mut tensor[index * len..][..len]
}

fn get_byte(windows: &[Window], token: usize, offset: usize) -> usize {
    windows[token / CONTEXT][token % CONTEXT + offset].into()
}

fn forward(weights: &Tensors, windows: &[Window]) -> Tape {
    let [bytes, positions, norm1, qkv, out, norm2, up, down, norm3, head] = weights;
    let mut x = Mat::from_fn(WIDTH, windows.len() * CONTEXT, |i, token| {
        bytes[get_byte(windows, token, 0) * WIDTH + i] + positions[token % CONTEXT * WIDTH + i]
    });
    let mut layers = Vec::new();
    for l in 0..LAYERS {
        let normed = rms_norm(get_layer(norm1, l), &x);
        let qkv = linear(get_layer(qkv, l), &normed);
        let (attended, probabilities) = attention(&qkv);
        let middle = &x + linear(get_layer(out, l), &attended);
        let attention = Branch([x, normed, attended]);

        let normed = rms_norm(get_layer(norm2, l), &middle);
        let hidden = relu(linear(get_layer(up, l), &normed));
        x = &middle + linear(get_layer(down, l), &hidden);
        layers.push(Layer { attention, qkv, probabilities, mlp: Branch([middle, normed, hidden]) });
    }
    let normed = rms_norm(norm3, &x);
    let (mut dlogits, mut loss) = (linear(head, &normed), 0.0);
    for token in 0..x.ncols() {
        let (probabilities, target) = (dlogits.col_as_slice_mut(token), get_byte(windows, token, 1));
        softmax(probabilities);
        loss -= probabilities[target].ln();
        probabilities[target] -= 1.0;
    }
    Tape { layers, last: x, normed, dlogits, loss }
}

fn backward(weights: &Tensors, windows: &[Window], tape: Tape) -> Tensors {
    let mut gradient = weights.each_ref().map(|tensor| vec![0.0; tensor.len()]);
    let [_, _, norm1, qkv, out, norm2, up, down, norm3, head] = weights;
    let [dbytes, dpositions, dnorm1, dqkv, dout, dnorm2, dup, ddown, dnorm3, dhead] = &mut gradient;

    let mut dx = Mat::zeros(WIDTH, tape.last.ncols());
    rms_norm_backward(
        norm3,
        dnorm3,
        &tape.last,
        &linear_backward(head, dhead, &tape.normed, &tape.dlogits),
        &mut dx,
    );
    for (l, activations) in tape.layers.iter().enumerate().rev() {
        let [input, normed, hidden] = &activations.mlp.0;
        let dy =
            relu_backward(hidden, linear_backward(get_layer(down, l), get_layer_mut(ddown, l), hidden, &dx));
        let dy = linear_backward(get_layer(up, l), get_layer_mut(dup, l), normed, &dy);
        rms_norm_backward(get_layer(norm2, l), get_layer_mut(dnorm2, l), input, &dy, &mut dx);

        let [input, normed, attended] = &activations.attention.0;
        let dy = linear_backward(get_layer(out, l), get_layer_mut(dout, l), attended, &dx);
        let dy = attention_backward(&activations.qkv, &activations.probabilities, &dy);
        let dy = linear_backward(get_layer(qkv, l), get_layer_mut(dqkv, l), normed, &dy);
        rms_norm_backward(get_layer(norm1, l), get_layer_mut(dnorm1, l), input, &dy, &mut dx);
    }
    for token in 0..dx.ncols() {
        for (table, row) in [(&mut *dbytes, get_byte(windows, token, 0)), (&mut *dpositions, token % CONTEXT)]
        {
            table[row * WIDTH..].iter_mut().zip(dx.col_as_slice(token)).for_each(|(sum, d)| *sum += d);
        }
    }
    gradient
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tensors_gradient_matches_finite_differences() {
        let mut random = fastrand::Rng::with_seed(1);
        let (weights, text) =
            (create_weights(&mut random), [(); 5].map(|()| std::array::from_fn(|_| random.u8(..9))));
        let (windows, tokens) = (text.each_ref(), (text.len() * CONTEXT) as f32);
        for (index, gradient) in compute_gradient(&weights, &windows).iter().enumerate() {
            let norm = gradient.iter().map(|g| g * g).sum::<f32>().sqrt();
            let [upper_loss, lower_loss] = [0.02, -0.02].map(|distance| {
                let mut perturbed = weights.clone();
                perturbed[index].iter_mut().zip(gradient).for_each(|(w, g)| *w += distance * g / norm);
                compute_loss(&perturbed, &windows) * tokens
            });
            let slope = (upper_loss - lower_loss) / 0.04;
            assert!(
                (slope / norm - 1.0).abs() < 0.02,
                "{}: slope {slope}; expected {norm}",
                TENSORS[index].0
            );
        }
    }
}
