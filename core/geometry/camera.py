"""A camera with a pinhole or fisheye lens model. Its axes are x right, y down, z forward."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dopplerlens.core.utils.arrays import Bools, Floats

NEAR_PLANE_M = 1.0
_SEGMENT_SUBDIVISIONS = 6

# "rational" is OpenCV's pinhole model, of which plumb-bob is a special case; "equidistant" is its fisheye.
DistortionModel = Literal["rational", "equidistant"]
_MODELS_BY_NAME: dict[str, DistortionModel] = {
    "plumb_bob": "rational",
    "rational_polynomial": "rational",
    "rational": "rational",
    "radtan": "rational",
    "equidistant": "equidistant",
    "fisheye": "equidistant",
    "kannala_brandt": "equidistant",
}
_RATIONAL_COEFFICIENT_COUNTS = (0, 4, 5, 8, 12, 14)

_TABLE_RADII = np.tan(np.radians(np.arange(0, 89.5, 0.02)))  # normalised radii at which the lens is sampled
_MIN_FOLD_SAMPLES = 50  # one degree; a fitted rational model can have narrower spikes inside the image
_MAX_INVERSE_ITERATIONS = 20
_INVERSE_TOLERANCE = 1e-7  # in normalised image coordinates


@dataclass(frozen=True, eq=False)
class Camera:
    intrinsics: Floats  # (3, 3)
    width: int
    height: int
    distortion: Floats | None = None  # in OpenCV's order: up to 14 if rational, 4 if equidistant
    stereo: bool = False  # the file is a side-by-side stereo pair, and this is its left camera
    calibrated: bool = True  # otherwise only the size is known, and nothing may be projected
    distortion_model: DistortionModel = "rational"  # ignored if `distortion` is None

    def project_points(self, xyz_m: Floats) -> Floats:
        """Return (N, 2) pixels of camera-frame points; NaN behind the camera or outside the lens model."""
        depth_m = xyz_m[:, 2:]
        normalized_xy: Floats = xyz_m[:, :2] / np.where((depth_m > 0) & self.calibrated, depth_m, np.nan)
        if self.distortion is not None and len(normalized_xy):
            # Beyond its fold the polynomial decreases, and would map points back into the image.
            normalized_xy[(normalized_xy**2).sum(axis=1) > self._radial_table[0][-1] ** 2] = np.nan
            normalized_xy = self._apply_distortion(normalized_xy)
        uv: Floats = normalized_xy @ self.intrinsics[:2, :2].T + self.intrinsics[:2, 2]
        return uv

    def project_segments(self, endpoints_m: Floats) -> Floats:
        """Return (M, 2, 2) pixels of the (N, 2, 3) segments in view, clipped at the near plane."""
        if self.distortion is not None:  # distortion curves a segment, and only a part may project
            knots_m = np.linspace(endpoints_m[:, 0], endpoints_m[:, 1], _SEGMENT_SUBDIVISIONS + 1)
            endpoints_m = np.stack([knots_m[:-1], knots_m[1:]], axis=2).reshape(-1, 2, 3)
        endpoints_m = endpoints_m[(endpoints_m[..., 2] > NEAR_PLANE_M).any(axis=1)]
        depth_m = endpoints_m[..., 2:]
        opposite_endpoints_m = endpoints_m[:, ::-1]
        is_behind = depth_m < NEAR_PLANE_M
        clip_fraction = np.divide(
            NEAR_PLANE_M - depth_m,
            opposite_endpoints_m[..., 2:] - depth_m,
            out=np.zeros_like(depth_m),
            where=is_behind,
        )
        uv = self.project_points(
            (endpoints_m + clip_fraction * (opposite_endpoints_m - endpoints_m)).reshape(-1, 3)
        ).reshape(-1, 2, 2)
        in_view = (uv.max(axis=1) >= 0) & (uv.min(axis=1) <= (self.width, self.height))
        visible_uv: Floats = uv[in_view.all(axis=1)]
        return visible_uv

    def compute_rays(self, uv: Floats) -> Floats:
        """Return the (N, 3) camera-frame points at depth 1 that project to the pixels `uv`.

        A pixel outside the lens model gets the outermost valid ray in its direction.
        """
        rays: Floats = np.linalg.solve(self.intrinsics, np.column_stack([uv, np.ones(len(uv))]).T).T
        if self.distortion is not None:
            rays[:, :2] = self._remove_distortion(rays[:, :2])
        return rays

    def is_in_image(self, uv: Floats, depth_m: Floats) -> Bools:
        """Return a mask of the points inside the image, with nuscenes-devkit's margins."""
        u, v = uv.T
        inside: Bools = (
            (depth_m > NEAR_PLANE_M) & (u > 1) & (u < self.width - 1) & (v > 1) & (v < self.height - 1)
        )
        return inside

    @cached_property
    def _coefficients(self) -> list[float]:
        """The distortion coefficients, padded with zeros to OpenCV's 14."""
        assert self.distortion is not None
        coefficients: list[float] = np.pad(self.distortion, (0, 14 - len(self.distortion))).tolist()
        return coefficients

    def _compute_radial_scale(self, squared_radius: Floats) -> Floats:
        """Return the ratio of the distorted to the undistorted normalised radius."""
        if self.distortion_model == "equidistant":
            k1, k2, k3, k4 = self._coefficients[:4]
            radius = np.sqrt(squared_radius + 1e-20)
            angle_rad = np.arctan(radius)
            scale: Floats = angle_rad / radius * np.polyval([k4, k3, k2, k1, 1], angle_rad**2)
            return scale
        k1, k2, _, _, k3, k4, k5, k6 = self._coefficients[:8]
        numerator = 1 + squared_radius * (k1 + squared_radius * (k2 + squared_radius * k3))
        denominator = 1 + squared_radius * (k4 + squared_radius * (k5 + squared_radius * k6))
        ratio: Floats = numerator / denominator
        return ratio

    def _apply_distortion(self, normalized_xy: Floats) -> Floats:
        """Distort (N, 2) normalised image coordinates.

        `cv2.projectPoints` also computes a Jacobian, and is too slow for a dense point cloud.
        """
        x, y = normalized_xy.T
        squared_radius = x * x + y * y
        scale = self._compute_radial_scale(squared_radius)
        if self.distortion_model == "equidistant":
            return normalized_xy * scale[:, None]
        _, _, p1, p2, _, _, _, _, s1, s2, s3, s4, *tilt = self._coefficients
        scale += 2 * (p1 * y + p2 * x)
        distorted_xy: Floats = np.array(
            [
                x * scale + squared_radius * (p2 + s1 + s2 * squared_radius),
                y * scale + squared_radius * (p1 + s3 + s4 * squared_radius),
            ]
        )
        return (_apply_sensor_tilt(distorted_xy, *tilt) if any(tilt) else distorted_xy).T

    def _remove_distortion(self, distorted_xy: Floats) -> Floats:
        """Invert `_apply_distortion`: the radial term by table, and the other terms by iteration.

        `cv2.undistortPoints` iterates on the radial term too, and diverges near the edge of a wide lens.
        """
        radii, distorted_radii = self._radial_table
        radial_xy = distorted_xy.copy()  # converges to the coordinates with radial distortion alone
        for _ in range(_MAX_INVERSE_ITERATIONS):
            radius = np.maximum(np.hypot(*radial_xy.T), 1e-12)
            normalized_xy: Floats = radial_xy * (np.interp(radius, distorted_radii, radii) / radius)[:, None]
            error = (distorted_xy - self._apply_distortion(normalized_xy)) * (radius < distorted_radii[-1])[
                :, None
            ]
            if not (np.abs(error) > _INVERSE_TOLERANCE).any():
                break
            radial_xy += error
        return normalized_xy

    @cached_property
    def _radial_table(self) -> tuple[Floats, Floats]:
        """Increasing normalised radii and their distorted radii, up to the fold or past the image corners."""
        corners = np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * [self.width, self.height]
        corner_radius = np.hypot(
            *((corners - self.intrinsics[:2, 2]) / self.intrinsics.diagonal()[:2]).T
        ).max()
        with np.errstate(all="ignore"):
            distorted_radii = _TABLE_RADII * self._compute_radial_scale(_TABLE_RADII**2)
            is_increasing = np.diff(distorted_radii, prepend=-1) > 0
        # The margin allows for the tangential terms.
        is_valid = is_increasing & (distorted_radii >= 0) & (distorted_radii < 1.15 * corner_radius)
        starts_fold = ~sliding_window_view(np.pad(is_valid, (0, _MIN_FOLD_SAMPLES)), _MIN_FOLD_SAMPLES).any(
            axis=1
        )
        indices = np.flatnonzero(is_valid[: starts_fold.argmax()])
        return _TABLE_RADII[indices], np.maximum.accumulate(distorted_radii[indices])


def create_camera(
    intrinsics: Floats, width: int, height: int, distortion: Sequence[float] = (), model_name: str = ""
) -> Camera:
    """Return the camera for a lens model named as in ROS, OpenCV or Kalibr; by default plumb-bob.

    Raise `ValueError` with a user-facing message if the model or its coefficients are invalid.
    """
    if (model := _MODELS_BY_NAME.get(model_name.strip().lower() or "plumb_bob")) is None:
        raise ValueError(
            f"distortion_model {model_name[:40]!r} is unknown. "
            "Use plumb_bob, rational_polynomial or equidistant."
        )
    if not (np.abs(distortion) < 1e8).all():
        raise ValueError("distortion has a value that is not a finite coefficient.")
    if model == "equidistant":  # unlike a pinhole, it distorts with all coefficients zero
        if len(distortion) in (1, 2, 3) or any(distortion[4:]):
            raise ValueError("distortion takes the 4 numbers k1 to k4 for an equidistant lens.")
        return Camera(
            intrinsics, width, height, np.array([*distortion, 0.0, 0, 0, 0][:4]), distortion_model=model
        )
    if len(distortion) not in _RATIONAL_COEFFICIENT_COUNTS:
        raise ValueError("distortion takes OpenCV's 4, 5, 8, 12 or 14 numbers, starting k1, k2, p1, p2.")
    return Camera(intrinsics, width, height, np.array(distortion, float) if any(distortion) else None)


def _apply_sensor_tilt(xy: Floats, tilt_x_rad: float, tilt_y_rad: float) -> Floats:
    """Project (2, N) normalised image coordinates onto a tilted sensor plane."""
    (cos_x, cos_y) = np.cos([tilt_x_rad, tilt_y_rad])
    (sin_x, sin_y) = np.sin([tilt_x_rad, tilt_y_rad])
    x, y = xy
    scale = sin_y * x - cos_y * sin_x * y + cos_y * cos_x
    tilted: Floats = np.array([cos_x * x, cos_y * y - sin_x * sin_y * x]) / scale
    return tilted
