//! Operations on f64 matrices that allocate their results and scratch, and fail if memory runs out.

use faer::dyn_stack::{MemBuffer, MemStack, StackReq};
use faer::linalg::matmul::matmul;
use faer::linalg::svd::{ComputeSvdVectors, svd, svd_scratch};
use faer::{Accum, Mat, MatMut, MatRef, Par};

use super::{eigh, qr};
use crate::error::{Result, ensure, error};
use crate::memory::ensure_headroom;
use crate::parallel::ThreadPool;
use crate::parallel::partition::Partition;
use crate::random::{mix_key, sample_gaussian};

/// A fallible `Mat::zeros`.
pub fn zeros(row_count: usize, column_count: usize) -> Result<Mat<f64>> {
    let mut matrix = Mat::new();
    (matrix.try_reserve(row_count, column_count)).map_err(|_| {
        error!(OutOfMemory, "cannot allocate a matrix of shape ({row_count}, {column_count})")
    })?;
    // The products and Gram matrices that follow are at most square in the shorter side.
    ensure_headroom(
        4 * size_of::<f64>() * row_count.min(column_count).pow(2),
        "the eigensolver's small matrices",
    )?;
    matrix.resize_with(row_count, column_count, |_, _| 0.0);
    Ok(matrix)
}

/// A fallible `Mat::from_fn`.
pub fn from_fn(
    row_count: usize,
    column_count: usize,
    entry: impl Fn(usize, usize) -> f64,
) -> Result<Mat<f64>> {
    let mut matrix = zeros(row_count, column_count)?;
    for column in 0..column_count {
        matrix.col_as_slice_mut(column).iter_mut().enumerate().for_each(|(row, x)| *x = entry(row, column));
    }
    Ok(matrix)
}

/// A matrix of standard normal entries.
pub fn generate_gaussian(row_count: usize, column_count: usize, key: u64) -> Result<Mat<f64>> {
    from_fn(row_count, column_count, |row, column| {
        sample_gaussian(mix_key(key, column as u64), row as u32).into()
    })
}

pub fn multiply(left: MatRef<f64>, right: MatRef<f64>) -> Mat<f64> {
    let mut product = Mat::zeros(left.nrows(), right.ncols());
    matmul(&mut product, Accum::Replace, left, right, 1.0, Par::Seq);
    product
}

/// product ← left · right, in bands of rows.
pub fn multiply_tall_into(pool: &ThreadPool, product: MatMut<f64>, left: MatRef<f64>, right: MatRef<f64>) {
    let partition = Partition::new(left.nrows(), 512, 256);
    let shared_product = product.as_ref();
    pool.fork(partition.task_count, &|task| {
        let band_rows = partition.get_range(task);
        // SAFETY: the product is borrowed mutably, and each task writes its own band.
        let band = unsafe { shared_product.subrows(band_rows.start, band_rows.len()).const_cast() };
        matmul(band, Accum::Replace, left.subrows(band_rows.start, band_rows.len()), right, 1.0, Par::Seq);
    });
}

/// tallᵀ · tall.
pub fn compute_gram(pool: &ThreadPool, tall: MatRef<f64>) -> Mat<f64> {
    let partition = Partition::new(tall.nrows(), 4096, 16);
    let partials = pool.map(partition.task_count, |task| {
        let band = tall.subrows(partition.get_range(task).start, partition.get_range(task).len());
        multiply(band.transpose(), band)
    });
    partials.into_iter().reduce(|sum, partial| sum + partial).expect("there is always a task")
}

/// A fallible `MemBuffer::new`.
pub fn allocate_scratch(requirement: StackReq) -> Result<MemBuffer> {
    let buffer = MemBuffer::try_new(requirement)
        .map_err(|_| error!(OutOfMemory, "cannot allocate scratch for a factorisation"))?;
    ensure_headroom(0, "a factorisation")?;
    Ok(buffer)
}

/// The power of two at or below `x`, within the range where it and its inverse are normal. 1 for 0.
pub fn floor_power_of_two(x: f64) -> f64 {
    if x == 0.0 { 1.0 } else { f64::from_bits((x.to_bits() >> 52).clamp(2, 2044) << 52) }
}

/// Divides `matrix` by the power of two that brings its largest magnitude into [1, 2), and returns that power.
pub fn normalise(matrix: MatMut<f64>) -> f64 {
    let unit = floor_power_of_two(matrix.norm_max());
    matrix.col_iter_mut().for_each(|column| column.iter_mut().for_each(|x| *x /= unit));
    unit
}

pub struct Eigenpairs {
    /// In descending order.
    pub values: Vec<f64>,
    pub vectors: Mat<f64>,
}

/// The eigenpairs of the symmetric matrix with this lower triangle.
pub fn compute_eigenpairs(matrix: MatRef<f64>) -> Result<Eigenpairs> {
    let order = matrix.nrows();
    let unit = floor_power_of_two(matrix.norm_max());
    // Negated, because `eigh` sorts in ascending order.
    let input = from_fn(order, order, |row, column| -matrix[(row, column)] / unit)?;
    let mut values = Mat::zeros(order, 1);
    let mut vectors = zeros(order, order)?;
    let mut buffer = allocate_scratch(eigh::compute_scratch::<f64>(order))?;
    let is_converged =
        eigh::solve(input.as_ref(), values.as_mut(), vectors.as_mut(), MemStack::new(&mut buffer));
    ensure!(is_converged, NonFinite, "the arithmetic overflowed");
    let values = values.col_as_slice(0).iter().map(|value| 0.0 - value * unit).collect();
    Ok(Eigenpairs { values, vectors })
}

pub struct SingularTriplets {
    /// In descending order.
    pub values: Vec<f64>,
    pub left: Mat<f64>,
    pub right: Mat<f64>,
}

/// The full SVD. Unlike the eigenvectors of the Gram matrix, its vectors separate singular values below √ε times the
/// largest.
pub fn compute_singular_triplets(matrix: MatRef<f64>) -> Result<SingularTriplets> {
    let (row_count, column_count) = matrix.shape();
    let unit = floor_power_of_two(matrix.norm_max());
    let input = from_fn(row_count, column_count, |row, column| matrix[(row, column)] / unit)?;
    let mut values = Mat::zeros(row_count.min(column_count), 1);
    let mut left = zeros(row_count, row_count)?;
    let mut right = zeros(column_count, column_count)?;
    let full = ComputeSvdVectors::Full;
    let requirement = svd_scratch::<f64>(row_count, column_count, full, full, Par::Seq, Default::default());
    svd(
        input.as_ref(),
        values.col_mut(0).as_diagonal_mut(),
        Some(left.as_mut()),
        Some(right.as_mut()),
        Par::Seq,
        MemStack::new(&mut allocate_scratch(requirement)?),
        Default::default(),
    )
    .map_err(|_| error!(NonFinite, "the arithmetic overflowed"))?;
    Ok(SingularTriplets {
        values: values.col_as_slice(0).iter().map(|value| value * unit).collect(),
        left,
        right,
    })
}

pub struct QrFactors {
    pub q: Mat<f64>,
    pub r: Mat<f64>,
}

/// The thin QR factorisation of a matrix that is not wide, with no negative entry on R's diagonal. Q is
/// orthonormal whatever the rank.
pub fn compute_qr(mut tall: Mat<f64>) -> Result<QrFactors> {
    let (row_count, column_count) = tall.shape();
    let mut buffer = allocate_scratch(qr::compute_scratch::<f64>(row_count, column_count))?;
    let mut q = zeros(row_count, column_count)?;
    qr::factorize_in_place(tall.as_mut(), q.as_mut(), MemStack::new(&mut buffer));
    let sign = |index: usize| if tall[(index, index)] < 0.0 { -1.0 } else { 1.0 };
    let r = from_fn(column_count, column_count, |row, column| {
        if row <= column { sign(row) * tall[(row, column)] } else { 0.0 }
    })?;
    for column in (0..column_count).filter(|&column| sign(column) < 0.0) {
        q.col_as_slice_mut(column).iter_mut().for_each(|entry| *entry = -*entry);
    }
    Ok(QrFactors { q, r })
}

/// The Q of [`compute_qr`] for a borrowed matrix.
pub fn compute_orthonormal_basis(tall: MatRef<f64>) -> Result<Mat<f64>> {
    Ok(compute_qr(copy(tall)?)?.q)
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    faer::ColRef::from_slice(a).transpose() * faer::ColRef::from_slice(b)
}

/// The eigenvalues of FFᵀ, largest first, and orthonormal eigenvectors, one for each column of the factor F.
pub fn compute_factor_eigenpairs(pool: &ThreadPool, factor: Mat<f64>) -> Result<Eigenpairs> {
    let QrFactors { q, r } = compute_qr(factor)?;
    let Eigenpairs { values, vectors: rotation } =
        compute_eigenpairs(multiply(r.as_ref(), r.transpose()).as_ref())?;
    let vectors = multiply_tall(pool, q.as_ref(), rotation.as_ref())?;
    Ok(Eigenpairs { values: values.into_iter().map(|value| value.max(0.0)).collect(), vectors })
}

/// ‖image − value · vector‖ for each value.
pub fn compute_residuals(images: MatRef<f64>, vectors: MatRef<f64>, values: &[f64]) -> Vec<f64> {
    let residual = |(column, value): (usize, &f64)| {
        let differences =
            images.col(column).iter().zip(vectors.col(column).iter()).map(|(y, x)| y - value * x);
        differences.map(|difference| difference * difference).sum::<f64>().sqrt()
    };
    values.iter().enumerate().map(residual).collect()
}

pub fn copy(matrix: MatRef<f64>) -> Result<Mat<f64>> {
    let mut copy = zeros(matrix.nrows(), matrix.ncols())?;
    copy.copy_from(matrix);
    Ok(copy)
}

/// The eigenpairs of the symmetric part of a matrix.
pub fn compute_symmetrised_eigenpairs(matrix: MatRef<f64>) -> Result<Eigenpairs> {
    let order = matrix.nrows();
    compute_eigenpairs(
        from_fn(order, order, |row, column| 0.5 * matrix[(row, column)] + 0.5 * matrix[(column, row)])?
            .as_ref(),
    )
}

/// tall · right, in parallel.
pub fn multiply_tall(pool: &ThreadPool, tall: MatRef<f64>, right: MatRef<f64>) -> Result<Mat<f64>> {
    let mut product = zeros(tall.nrows(), right.ncols())?;
    multiply_tall_into(pool, product.as_mut(), tall, right);
    Ok(product)
}
