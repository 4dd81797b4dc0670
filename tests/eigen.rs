//! The parts of the eigensolvers' Rust API that the C API does not reach.

use nystep::ErrorKind;
use nystep::eigen::{Extras, Matrix, Operand, Output, Progress, SingularOutput, eigs, eigs_with, svds};

const ORDER: usize = 5000;

/// The diagonal matrix with the entries 1, 1/2, 1/3, …
fn multiply_harmonic(x: &[f32], y: &mut [f32]) -> Result<(), &'static str> {
    let columns = x.len() / ORDER;
    y.iter_mut().zip(x).enumerate().for_each(|(index, (y, x))| *y = x / (1 + index / columns) as f32);
    Ok(())
}

#[test]
fn a_closure_is_an_operator() {
    let mut values = [0.0; 4];
    let mut residuals = [1.0; 4];
    let mut vectors = vec![0f32; 4 * ORDER];
    let mut output = Output::new(&mut values).with_columns(&mut vectors).with_residuals(&mut residuals);
    eigs(Operand::from_fn(ORDER, multiply_harmonic), "", &mut output).unwrap();
    assert_eq!(output.work.converged, 4);
    for index in 0..4 {
        assert!((values[index] * (1 + index) as f64 - 1.0).abs() < 1e-5 && residuals[index] < 1e-5);
        assert!(vectors[index * ORDER + index].abs() > 0.9999);
    }
}

#[test]
fn two_closures_are_a_rectangular_operator() {
    // The harmonic matrix above a row of zeros.
    let multiply = |x: &[f32], y: &mut [f32]| {
        y.fill(0.0);
        multiply_harmonic(x, y)
    };
    let multiply_transposed = |x: &[f32], y: &mut [f32]| multiply_harmonic(&x[..y.len()], y);
    let operand = Operand::from_fns([ORDER + 1, ORDER], multiply, multiply_transposed);
    let mut values = [0.0; 2];
    let mut right = vec![0f32; 2 * ORDER];
    let mut output = SingularOutput::new(Output::new(&mut values)).with_right_vectors(&mut right);
    svds(operand, "", &mut output).unwrap();
    assert!((values[0] - 1.0).abs() < 1e-6 && (values[1] - 0.5).abs() < 1e-6);
    assert!(right[0].abs() > 0.9999 && right[ORDER + 1].abs() > 0.9999);
}

#[test]
fn callbacks_can_stop_a_solve() {
    let mut values = [0.0; 4];
    let failing = Operand::from_fn(ORDER, |_: &[f64], _: &mut [f64]| Err("read failed"));
    let error = eigs(failing, "", &mut Output::new(&mut values)).unwrap_err();
    assert!(error.kind() == ErrorKind::Callback && error.to_string().ends_with("read failed"));

    let mut extras = Extras::default();
    let mut stop = |_: &Progress| false;
    extras.progress = Some(&mut stop);
    let error =
        eigs_with(Operand::from_fn(ORDER, multiply_harmonic), "", extras, &mut Output::new(&mut values));
    assert_eq!(error.unwrap_err().kind(), ErrorKind::Cancelled);
}

#[test]
fn slices_of_the_wrong_length_are_rejected() {
    assert!(Matrix::row_major([2, 2], &[1.0; 3]).is_err());
    assert!(Matrix::csr([2, 2], &[0, 1], &[0], &[1.0]).is_err());
    assert!(Matrix::csr([2, 2], &[0, 1, 2], &[0, 1], &[1.0]).is_err());
    let matrix = Matrix::row_major([2, 2], &[1.0; 4]).unwrap();
    let error = eigs(matrix, "", &mut Output::new(&mut [0.0]).with_rows(&mut [0.0; 3])).unwrap_err();
    assert_eq!(error.to_string(), "vectors has length 3; expected 2");
}
