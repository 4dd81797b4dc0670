//! Partitioning parameters across ranks.

use super::codes::nys_status;
use super::guard::{nys_error, nys_optimizer, with_optimizer};
use super::handle::nys_param;
use super::pointers::{read_array, read_struct, read_struct_size, read_text, store_result, to_usize};
use crate::Param;
use crate::error::{Result, ensure};
use crate::memory::{ensure_capacity, ensure_headroom};

/// Assigns `count` unsharded parameters to `ranks` processes so that their steps take about equally long, as
/// ZeRO-1 does, and registers those of process `rank`, in their order. Each needs a name. The rank that owns
/// each goes to `owners`. Every process that gives the same parameters and options gets the same partition.
///
/// Steps then need `all_reduce`, even in a process that owns no parameter: through it the clipping norm and
/// the decision to skip cover all processes. The caller sends each gradient to its owner, and the weights back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_deal(
    optimizer: *mut nys_optimizer,
    params: *const nys_param,
    count: i64,
    rank: i32,
    ranks: i32,
    owners: *mut i32,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_optimizer(optimizer, err, |optimizer| {
            let count = read_array(owners, to_usize(count, "count")?, "owners")?.len();
            let mut converted = Vec::new();
            ensure_capacity(&mut converted, count, "params")?;
            for index in 0..count {
                ensure_headroom(0, "params")?;
                converted.push(read_param(params, index)?);
            }
            let assigned =
                optimizer.partition_params(converted, to_usize(rank, "rank")?, to_usize(ranks, "ranks")?)?;
            assigned
                .into_iter()
                .enumerate()
                .for_each(|(index, owner)| store_result(owners.add(index), owner as i32));
            Ok(())
        })
    }
}

/// Reads `params[index]`, whose stride is the caller's size of the struct.
///
/// # Safety
/// The pointers must satisfy the API's contract.
unsafe fn read_param(params: *const nys_param, index: usize) -> Result<Param> {
    let entry = format!("params[{index}]");
    // SAFETY: the API's contract.
    unsafe {
        let size = read_struct_size(params, "params")?;
        let param = read_struct(params.byte_add(index * size), &entry)?;
        ensure!(
            param.size == size as u64,
            InvalidArgument,
            "{entry}.size is {}; expected {size}, as in params[0]",
            param.size
        );
        let name = read_text(param.name, "its name");
        name.and_then(|name| param.convert(name)).map_err(|cause| cause.with_context(entry))
    }
}
