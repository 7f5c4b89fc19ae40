"""Rigid transforms as 4x4 matrices, named `target_from_source`."""

import numpy as np

from dopplerlens.core.utils.arrays import ComplexXY, Floats, Ints


def build_pose_matrix(translation_m: Floats, quaternion_wxyz: Floats) -> Floats:
    """Return (..., 4, 4) transforms from (..., 3) translations and (..., 4) rotations."""
    unit_quaternion = quaternion_wxyz / np.linalg.norm(quaternion_wxyz, axis=-1, keepdims=True)
    w, x, y, z = np.moveaxis(unit_quaternion, -1, 0)
    rotation = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
    ]
    pose = np.zeros((*w.shape, 4, 4))
    pose[..., :3, :3] = np.moveaxis(np.array(rotation), (0, 1), (-2, -1))
    pose[..., :3, 3] = translation_m
    pose[..., 3, 3] = 1
    return pose


def convert_to_quaternions(rotations: Floats) -> Floats:
    """Return the (N, 4) unit quaternions, as w, x, y, z, of (N, 3, 3) rotation matrices."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = np.moveaxis(rotations, 0, -1)
    # Each row is the quaternion times four times one of its components. The largest is the most accurate.
    products = np.array(
        [
            [1 + xx + yy + zz, zy - yz, xz - zx, yx - xy],
            [zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx],
            [xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy],
            [yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz],
        ]
    )
    scaled = products[np.diagonal(products).argmax(axis=1), :, np.arange(len(rotations))]
    wxyz: Floats = scaled / np.linalg.norm(scaled, axis=1, keepdims=True)
    return wxyz


def invert_pose(pose: Floats) -> Floats:
    """Return the inverse of one rigid transform."""
    inverse = np.eye(4)
    inverse[:3, :3] = pose[:3, :3].T
    inverse[:3, 3] = -pose[:3, 3] @ pose[:3, :3]
    return inverse


def transform_points(target_from_source: Floats, xyz_m: Floats) -> Floats:
    """Return (..., 3) source-frame points in the target frame."""
    transformed_m: Floats = xyz_m @ target_from_source[:3, :3].T + target_from_source[:3, 3]
    return transformed_m


def rotate_point_groups(rotations: Floats, group_sizes: Ints, xyz_m: Floats) -> Floats:
    """Rotate each consecutive group of `group_sizes[i]` points by `rotations[i]`."""
    rotated_m, ends = np.empty(xyz_m.shape), group_sizes.cumsum().tolist()
    for rotation, start, end in zip(rotations, [0, *ends], ends, strict=False):
        np.matmul(xyz_m[start:end], rotation.T, out=rotated_m[start:end])
    return rotated_m


def to_xyz(xy: ComplexXY | complex, z: Floats | float = 0.0) -> Floats:
    """Return the (..., 3) vectors of the complex `xy` and `z`."""
    xy_array = np.asarray(xy)
    return np.stack(np.broadcast_arrays(xy_array.real, xy_array.imag, z), axis=-1)
