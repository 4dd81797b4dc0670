//! A breadth-first search of a sparse matrix's graph, which predicts the costs of a factorisation and of Lanczos.

use crate::eigen::matrix::{Matrix, MatrixStorage};
use crate::error::Result;
use crate::memory::{allocate_filled, ensure_capacity};

#[derive(Clone, Copy)]
pub struct GraphShape {
    /// The vertices in the widest level. A graph without small separators takes long to order, and its factor is dense.
    pub width: usize,
    /// The levels of the deepest component. Each product spreads a vector by one level.
    pub depth: usize,
}

/// A dense matrix has the shape zero, since it needs no ordering.
pub fn search_graph(matrix: Matrix) -> Result<GraphShape> {
    let mut shape = GraphShape { width: 0, depth: 0 };
    let MatrixStorage::Sparse(sparse) = matrix.storage else { return Ok(shape) };
    let order = matrix.row_count();
    let mut is_visited = allocate_filled(order, false, "the search of the matrix's graph")?;
    let mut queue = Vec::new();
    ensure_capacity(&mut queue, order, "the search of the matrix's graph")?;
    for root in 0..order {
        if std::mem::replace(&mut is_visited[root], true) {
            continue;
        }
        queue.push(root as u32);
        let mut level = queue.len() - 1..queue.len();
        let mut depth = 0;
        while !level.is_empty() {
            depth += 1;
            shape = GraphShape { width: shape.width.max(level.len()), depth: shape.depth.max(depth) };
            for position in level.clone() {
                // SAFETY: the line and its entries exist.
                let neighbours = unsafe {
                    sparse.get_line_range(queue[position] as usize).map(|entry| sparse.get_index(entry))
                };
                queue.extend(
                    neighbours
                        .filter(|&index| !std::mem::replace(&mut is_visited[index], true))
                        .map(|index| index as u32),
                );
            }
            level = level.end..queue.len();
        }
    }
    Ok(shape)
}
