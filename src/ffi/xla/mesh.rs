//! The position of a device's shards in their parameters.

use serde::Deserialize;

use crate::error::{Result, ensure};
use crate::options::Device;
use crate::{MeshShard, Param, Shard, Split, StateRange};

/// The mesh axes that divide any parameter. Devices are numbered in row-major order.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mesh {
    sizes: Vec<usize>,
    platform: Platform,
}

/// The backend whose workspace the call has.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Platform {
    Cpu,
    Cuda,
}

/// How a parameter is divided into equal shards.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LeafShard {
    /// The indices of the mesh axes that divide the stack, the rows and the columns, from major to minor.
    mesh_axes: [Vec<usize>; 3],
    /// Whether the devices that share a side divide its state, where their number divides its length.
    divides_state: bool,
}

impl Mesh {
    pub fn get_device(&self) -> Device {
        match self.platform {
            Platform::Cpu => Device::Cpu,
            Platform::Cuda => Device::Cuda(None),
        }
    }

    /// Returns `param`, which has the local shape, as the shard of device `device_index`.
    pub fn locate_shard(&self, param: Param, leaf: &LeafShard, device_index: usize) -> Result<Param> {
        let sizes = &self.sizes;
        let device_count = sizes.iter().fold(1, |count: usize, &size| count.saturating_mul(size));
        ensure!(
            device_index < device_count && u32::try_from(device_count).is_ok(),
            InvalidArgument,
            "a mesh of sizes {sizes:?} has no device {device_index}"
        );
        let mut used_axes = 0u32;
        for &axis in leaf.mesh_axes.iter().flatten() {
            let is_valid = axis < sizes.len().min(u32::BITS as usize) && used_axes >> axis & 1 == 0;
            ensure!(is_valid, InvalidArgument, "mesh axis {axis} is repeated, or not in sizes {sizes:?}");
            used_axes |= 1 << axis;
        }
        if used_axes == 0 {
            return Ok(param);
        }
        param.check()?;

        let get_coordinate =
            |axis: usize| device_index / sizes[axis + 1..].iter().product::<usize>() % sizes[axis];
        let counts =
            leaf.mesh_axes.each_ref().map(|axes| axes.iter().map(|&axis| sizes[axis]).product::<usize>());
        let indices = (leaf.mesh_axes.each_ref())
            .map(|axes| axes.iter().fold(0, |index, &axis| index * sizes[axis] + get_coordinate(axis)));
        let lens = param.matrices();
        let [stack, rows, columns] = [0, 1, 2].map(|side| {
            (!leaf.mesh_axes[side].is_empty()).then(|| Split {
                global_len: lens[side].saturating_mul(counts[side]),
                offset: lens[side].saturating_mul(indices[side]),
            })
        });
        let [row_state, column_state] = [(1, 2), (2, 1)].map(|(side, opposite)| {
            let len = lens[side] / counts[opposite];
            (leaf.divides_state && counts[opposite] > 1 && len * counts[opposite] == lens[side])
                .then(|| StateRange { start: len * indices[opposite], len })
        });
        let [_, row_axes, column_axes] =
            leaf.mesh_axes.each_ref().map(|axes| axes.iter().fold(0, |set, axis| set | 1 << axis));
        let replica_count = device_count / counts.iter().product::<usize>();
        let [row_shard_len, column_shard_len] =
            [(rows, lens[1]), (columns, lens[2])].map(|(split, len)| split.map_or(0, |_| len));
        Ok(Param {
            shard: rows.map(|split| Shard { global_rows: split.global_len, row_offset: split.offset }),
            mesh: MeshShard {
                columns,
                stack,
                row_axes,
                column_axes,
                replica_count,
                row_state,
                column_state,
                row_shard_len,
                column_shard_len,
            },
            ..param
        })
    }
}
