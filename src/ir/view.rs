//! Views of the arrays that a program works on.

use std::ops::{Index, Range};

use crate::dtype::Dtype;

/// Indexes a pair of which one member belongs to the matrix's rows and one to its columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Rows,
    Columns,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Rows, Self::Columns];

    pub fn opposite(self) -> Self {
        if self == Self::Rows { Self::Columns } else { Self::Rows }
    }

    /// A matrix, transposed if necessary so that its rows belong to this side.
    pub fn orient(self, matrix: View) -> View {
        if self == Self::Rows { matrix } else { matrix.t() }
    }
}

impl<T> Index<Side> for [T; 2] {
    type Output = T;

    fn index(&self, side: Side) -> &T {
        &self[side as usize]
    }
}

/// What one side of an array runs along.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DimKind {
    /// Every shard has all of it.
    Fixed,
    /// The local rows of the parameter, or its local columns if those are divided.
    Local(Side),
    /// The range of the local rows or columns whose state this process stores.
    StateRange(Side),
}

/// The length of one side of an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dim {
    /// For a shard, the local count.
    pub len: usize,
    pub kind: DimKind,
}

impl Dim {
    pub const ONE: Self = Self::fixed(1);

    pub const fn fixed(len: usize) -> Self {
        Self { len, kind: DimKind::Fixed }
    }

    /// Whether other processes may hold other parts of it.
    pub fn is_sharded(self) -> bool {
        self.kind != DimKind::Fixed
    }
}

/// An array's storage class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// The state array with this index in [`Program::state`](super::Program::state).
    State(usize),
    /// Memory that is valid for one run of the program.
    Scratch,
    /// The matrix's [`reductions`](super::reductions), from this index on.
    Reductions(usize),
}

/// A dense, row-major matrix.
#[derive(Clone, Copy, Debug)]
pub struct Array {
    pub storage: Storage,
    pub rows: Dim,
    pub columns: Dim,
    pub dtype: Dtype,
    /// Whether a backend may store it as f16. It then also rounds both factors of each product that uses it.
    pub allows_f16: bool,
}

impl Array {
    pub fn bytes(&self) -> usize {
        self.rows.len * self.columns.len * self.dtype.size()
    }
}

/// A strided view of an array. A vector is a single column, and a scalar is 1×1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct View {
    /// Index in [`Program::arrays`](super::Program::arrays).
    pub array: usize,
    pub dtype: Dtype,
    pub rows: Dim,
    pub columns: Dim,
    /// This and the strides count elements.
    pub offset: usize,
    pub row_stride: usize,
    pub column_stride: usize,
}

impl View {
    /// The transpose.
    pub fn t(self) -> Self {
        let Self { rows, columns, row_stride, column_stride, .. } = self;
        Self { rows: columns, columns: rows, row_stride: column_stride, column_stride: row_stride, ..self }
    }

    pub fn take_rows(self, range: Range<usize>) -> Self {
        assert!(!self.rows.is_sharded() && range.end <= self.rows.len);
        Self { rows: Dim::fixed(range.len()), offset: self.offset + range.start * self.row_stride, ..self }
    }

    pub fn take_columns(self, range: Range<usize>) -> Self {
        self.t().take_rows(range).t()
    }

    /// The first element of a vector.
    pub fn take_first(self) -> Self {
        self.take_rows(0..1)
    }

    /// The diagonal of a square matrix, as a vector.
    pub fn diagonal(self) -> Self {
        assert_eq!(self.rows.len, self.columns.len);
        Self { columns: Dim::ONE, row_stride: self.row_stride + self.column_stride, ..self }
    }

    /// The diagonals of a stack of square blocks, one below the other.
    pub fn diagonals(self) -> Self {
        let order = self.columns.len;
        if self.rows.len == order {
            return self.diagonal();
        }
        let rows = Dim::fixed(self.rows.len / order);
        Self {
            rows,
            row_stride: order * self.row_stride,
            column_stride: self.row_stride + self.column_stride,
            ..self
        }
    }

    /// A vector as a row-major matrix.
    pub fn reshape(self, column_count: usize) -> Self {
        assert!(
            self.columns == Dim::ONE && self.row_stride == 1 && self.rows.len.is_multiple_of(column_count)
        );
        let rows = Dim::fixed(self.rows.len / column_count);
        Self { rows, columns: Dim::fixed(column_count), row_stride: column_count, column_stride: 1, ..self }
    }

    pub fn is_scalar(&self) -> bool {
        self.rows == Dim::ONE && self.columns == Dim::ONE
    }

    /// The index in the array that follows its last element.
    pub fn get_end(&self) -> usize {
        if self.len() == 0 {
            return 0;
        }
        self.offset + (self.rows.len - 1) * self.row_stride + (self.columns.len - 1) * self.column_stride + 1
    }

    pub fn len(&self) -> usize {
        self.rows.len * self.columns.len
    }
}

/// An unsigned integer of `bit_count` bits for each weight, packed from the low bits up. Each row starts a new word.
///
/// With u uniform in [0, 1), drawn for each weight and step, and h = 2^(`bit_count` − 1), the code of x is
/// ⌊x + u + h − ½⌋, clamped to its range. It decodes to code + 1 − u − h.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Codes {
    /// A state array of i64.
    pub words: View,
    /// 4 or 8.
    pub bit_count: usize,
}
