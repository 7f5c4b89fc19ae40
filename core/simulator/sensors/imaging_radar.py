"""A 4D imaging radar with K-Radar's grid, reduced to its strongest cells as K-Radar's polar points are."""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from dopplerlens.core.geometry.poses import to_xyz
from dopplerlens.core.simulator.sensors.radar import (
    Antenna,
    Reflectors,
    apply_occlusion,
    compute_antenna_state,
)
from dopplerlens.core.simulator.world.actors import EGO_INDEX, NO_ACTOR, TrafficState
from dopplerlens.core.simulator.world.drive import SimulatedDrive
from dopplerlens.core.simulator.world.road import Points, project_onto
from dopplerlens.core.simulator.world.roadside import RAIL_HEIGHT_M
from dopplerlens.core.utils.arrays import Floats, Ints, concatenate_tables

_GLINT_STD_M = 0.15  # a curved surface's specular point moves with the viewing angle
_FAR_SIDE_LOSS_DB = 14.0  # a vehicle's far side is seen only under it and through its windows
_DROPS_PER_CLUTTER_ECHO = 25  # scatterers per unit of `Weather.radar_clutter`
_FIELD_MARGIN_M = 12.0  # objects this far outside the field of view still contribute

RANGE_STEP_M = 0.462890625
DOPPLER_STEP_MPS = 0.060393476
_RANGE_BINS = 256
_AZIMUTH_BINS = 107  # one degree each
_ELEVATION_BINS = 37  # one degree each
_DOPPLER_BINS = 64
CELL_COUNT = _RANGE_BINS * _AZIMUTH_BINS * _ELEVATION_BINS

_NOISE_POWER = 0.026  # the mean per cell, in the unit of `DetectedCells.power`
_NOISE_DOPPLER_MPS = 0.35  # standard deviation
_POWER_OF_0_DBSM = 30.0  # at zero range
_FALLOFF_RANGE_M = 22.0  # within this the receiver's high-pass filter flattens the fourth-power law
_EDGE_OF_FIELD_LOSS_DB = 9.0
_GROUND_BOUNCE_GAIN = 0.12  # the power of a scatterer's mirror image under the road
_RANGE_STD = 0.7  # in bins
_RANGE_KERNEL_RADIUS = 2.6  # in bins
_DOPPLER_STD = 1.3  # in bins
_LOOKUP_STEPS_PER_BIN = 8  # the resolution of the beam and Doppler lookup tables
_THRESHOLD_SAMPLE_STRIDE = 53  # coprime with the grid's dimensions
_MIN_POWER_FRACTION = 0.4  # of a cell's power, for a scatterer to count as detected


@dataclass(frozen=True, eq=False)
class Scatterers(Reflectors):
    height_m: Floats


class ScattererModel:
    """Generates the imaging radar's scatterers: actors, the static environment and precipitation."""

    def __init__(self, drive: SimulatedDrive) -> None:
        self._drive = drive
        self._static_scatterers = _generate_static_scatterers(drive)
        # Each actor has fixed scattering centres, as fractions of its size.
        rng = drive.key.create_rng("bright spots")
        traffic = drive.traffic
        scatterer_counts = np.where(
            traffic.is_pedestrian, 5, np.rint(3.5 * traffic.size_m[:, :2].sum(axis=1))
        ).astype(int)
        self._actor_indices = np.repeat(np.arange(len(scatterer_counts)), scatterer_counts)
        is_pedestrian = traffic.is_pedestrian[self._actor_indices]
        scatterer_count = scatterer_counts.sum()
        self._normal = rng.choice([1, -1, 1j, -1j], scatterer_count)
        inset = np.where(is_pedestrian, 0.4, 1) * (1 - rng.beta(1, 7, scatterer_count))
        self._local_position = self._normal * (inset + 1j * rng.uniform(-0.95, 0.95, scatterer_count)) / 2
        self._height_fraction = np.where(
            is_pedestrian,
            rng.uniform(0.1, 0.9, scatterer_count),
            0.1 + 0.85 * rng.beta(1.5, 3.5, scatterer_count),
        )
        self._has_micro_doppler = rng.random(scatterer_count) < np.where(
            is_pedestrian, 0.6, 0.25 * (self._normal.real == 0)
        )
        actor_dbsm = np.array([actor_type.rcs_dbsm for actor_type in traffic.actor_types]) + rng.normal(
            0, 2, len(scatterer_counts)
        )
        self._rcs_dbsm = (
            actor_dbsm[self._actor_indices] + rng.normal(-5, 4, scatterer_count) - 3 * self._has_micro_doppler
        )

    def generate_scatterers(
        self, rng: np.random.Generator, antenna: Antenna, traffic_state: TrafficState
    ) -> Scatterers:
        is_in_range = traffic_state.present & antenna.is_in_field_of_view(
            traffic_state.footprints.centre_m, _FIELD_MARGIN_M
        )
        is_in_range[EGO_INDEX] = False
        static_scatterers = self._static_scatterers[
            antenna.is_in_field_of_view(self._static_scatterers.position_m, _FIELD_MARGIN_M)
        ]
        scatterers = concatenate_tables(
            [
                static_scatterers,
                self._generate_actor_scatterers(
                    rng, antenna, traffic_state, np.flatnonzero(is_in_range[self._actor_indices])
                ),
            ]
        )
        scatterers = apply_occlusion(
            scatterers, self._drive, antenna, traffic_state, np.flatnonzero(is_in_range), _FIELD_MARGIN_M
        )

        dx_m, dy_m, dz_m = rng.normal(0, _GLINT_STD_M, (3, len(scatterers)))
        scatterers.position_m[:] += dx_m + 1j * dy_m
        scatterers.height_m[:] += dz_m
        return concatenate_tables([scatterers, self._generate_clutter(rng, antenna)])

    def _generate_actor_scatterers(
        self, rng: np.random.Generator, antenna: Antenna, traffic_state: TrafficState, indices: Ints
    ) -> Scatterers:
        actor = self._actor_indices[indices]
        local_position = self._local_position[indices]
        footprints = traffic_state.footprints[actor]
        height_m = self._drive.traffic.size_m[actor, 2]
        position_m = (
            footprints.centre_m
            + (local_position.real * footprints.length_m + 1j * local_position.imag * footprints.width_m)
            * footprints.forward
        )
        to_antenna_m = antenna.position_m - position_m
        cos_incidence = project_onto(
            to_antenna_m / np.abs(to_antenna_m), self._normal[indices] * footprints.forward
        )
        loss_db = (
            _FAR_SIDE_LOSS_DB
            * (1 - np.sqrt(np.maximum(cos_incidence, 0)))
            * ~self._drive.traffic.is_pedestrian[actor]
        )
        # A tyre or a limb moves at anything from rest to twice the body's speed.
        speed_factor = 1 + self._has_micro_doppler[indices] * np.sin(rng.uniform(0, 2 * np.pi, len(indices)))
        return Scatterers(
            position_m,
            traffic_state.compute_point_velocity(actor, position_m) * speed_factor,
            self._rcs_dbsm[indices] - loss_db,
            actor,
            traffic_state.ground_m[actor] + self._height_fraction[indices] * height_m,
        )

    def _generate_clutter(self, rng: np.random.Generator, antenna: Antenna) -> Scatterers:
        """Return precipitation and spray scatterers, sampled independently for every sweep."""
        count = rng.poisson(_DROPS_PER_CLUTTER_ECHO * self._drive.weather.radar_clutter)
        range_m = 1.5 + rng.exponential(12, count)
        direction = antenna.forward * np.exp(1j * rng.uniform(-1, 1, count))
        return Scatterers(
            antenna.position_m + range_m * direction,
            height_m=rng.uniform(0, 1.5 + 0.25 * range_m),
            velocity_mps=rng.normal(0, 2.5, count) * direction,
            rcs_dbsm=rng.normal(-17, 4, count),
            actor=np.full(count, NO_ACTOR),
        )


def _generate_static_scatterers(drive: SimulatedDrive) -> Scatterers:
    rng = drive.key.create_rng("roadside")
    roadside = drive.roadside
    road = drive.road

    def sample_road_positions(density_per_m: float, offset_m: float, spread_m: float) -> Points:
        count = round(density_per_m * road.length_m)
        offsets_m = rng.choice([-1, 1], count) * (offset_m + spread_m * rng.random(count))
        return road.to_world(rng.uniform(0, road.length_m, count), offsets_m)

    walls = roadside.buildings[np.repeat(np.arange(len(roadside.front_left_m)), 40)]
    leaves_m = roadside.trees_m.repeat(5) + rng.normal(0, 0.9, 10 * len(roadside.trees_m)).view(complex)
    groups = (  # positions, height range, and the mean and standard deviation of the RCS
        (walls.sample_outline_points(rng), (0.2, 7.0), -4, 6),
        (roadside.lamp_posts_m.repeat(3), (0.3, 6.0), 1, 3),
        (roadside.trees_m, (0.3, 3.0), -4, 3),
        (leaves_m, (3.0, 7.0), -11, 3),
        (roadside.rails_m[:, 0], (0.3, RAIL_HEIGHT_M), -2, 4),
        (sample_road_positions(0.8, road.kerb_offset_m, 0), (0.0, 0.15), -12, 4),
        (sample_road_positions(2.0, road.kerb_offset_m, 25), (0.0, 1.0), -9, 5),  # verges and bushes
        (sample_road_positions(2.0, 0, road.kerb_offset_m), (0.0, 0.02), -20, 4),  # the road surface
    )
    return concatenate_tables(
        Scatterers(
            positions_m,
            height_m=rng.uniform(*heights_m, len(positions_m)),
            velocity_mps=np.zeros(len(positions_m), complex),
            rcs_dbsm=rng.normal(mean_dbsm, std_db, len(positions_m)),
            actor=np.full(len(positions_m), NO_ACTOR),
        )
        for positions_m, heights_m, mean_dbsm, std_db in groups
    )


@dataclass(frozen=True, eq=False)
class DetectedCells:
    """The strongest cells of one sweep. Angles are positive to the left and upwards."""

    bins: Ints  # (N, 3) range, azimuth and elevation; the angles' bins count from the left and from the top
    power: Floats
    stored_mps: Floats  # wrap(range rate + half the period), with noise
    detected_actors: Ints  # the indices of the actors that dominate one of the cells

    @property
    def polar(self) -> tuple[Floats, Floats, Floats]:
        """Each cell's range in metres, and azimuth and elevation in radians."""
        ranges, azimuths, elevations = self.bins.T.astype(np.float32)
        return (
            ranges * RANGE_STEP_M,
            np.radians(_AZIMUTH_BINS // 2 - azimuths),
            np.radians(_ELEVATION_BINS // 2 - elevations),
        )


class ImagingRadar:
    """Simulates a drive's sweeps on K-Radar's grid, each reduced to its `point_count` strongest cells."""

    def __init__(self, drive: SimulatedDrive, point_count: int) -> None:
        self._drive = drive
        self._point_count = point_count
        self._scatterer_model = ScattererModel(drive)
        self._grid = np.empty((_RANGE_BINS, 2 * _ELEVATION_BINS, _AZIMUTH_BINS), np.float32)

    def simulate_sweep(
        self, time_us: int, traffic_state: TrafficState, world_from_radar: Floats
    ) -> DetectedCells:
        rng = self._drive.key.create_rng("imaging radar", time_us)
        weather = self._drive.weather
        antenna = compute_antenna_state(traffic_state, world_from_radar)
        height_m = world_from_radar[2, 3]
        scatterers = self._scatterer_model.generate_scatterers(rng, antenna, traffic_state)
        scatterers = scatterers[
            np.argsort(
                np.hypot(abs(scatterers.position_m - antenna.position_m), scatterers.height_m - height_m)
            )
        ]

        offset_m = scatterers.position_m - antenna.position_m
        range_m, azimuth_deg, elevation_deg = _to_polar(
            to_xyz(offset_m, scatterers.height_m - height_m), world_from_radar
        )
        mirror_offsets_m = to_xyz(offset_m, -np.abs(scatterers.height_m) - height_m)  # reflected in the road
        _, _, mirror_elevation_deg = _to_polar(mirror_offsets_m, world_from_radar)
        range_rate_mps = project_onto(scatterers.velocity_mps - antenna.velocity_mps, offset_m) / range_m
        loss_db = weather.compute_attenuation_db(range_m) + _EDGE_OF_FIELD_LOSS_DB * (
            (2 * azimuth_deg / _AZIMUTH_BINS) ** 2 + (2 * elevation_deg / _ELEVATION_BINS) ** 2
        )
        power = (
            _POWER_OF_0_DBSM
            * 10 ** ((scatterers.rcs_dbsm - loss_db) / 10)
            / (1 + (range_m / _FALLOFF_RANGE_M) ** 2) ** 2
        )
        power *= rng.exponential(size=len(power))  # Swerling fading

        doppler_steps = np.rint(range_rate_mps / DOPPLER_STEP_MPS * _LOOKUP_STEPS_PER_BIN).astype(int)
        moments = (
            power[:, None]
            * _compute_doppler_moments()[doppler_steps % (_DOPPLER_BINS * _LOOKUP_STEPS_PER_BIN)]
        )
        elevation_gains = _compute_beam_gains(
            elevation_deg, _ELEVATION_BINS, 4.0, -16
        ) + _GROUND_BOUNCE_GAIN * _compute_beam_gains(mirror_elevation_deg, _ELEVATION_BINS, 4.0, -16)
        self._accumulate_power(
            range_m / RANGE_STEP_M,
            _compute_beam_gains(azimuth_deg, _AZIMUTH_BINS, 1.8, -22),
            elevation_gains,
            moments,
        )

        grid = self._grid.reshape(_RANGE_BINS, 2, _ELEVATION_BINS, _AZIMUTH_BINS)
        noise = _generate_noise_floor()[rng.integers(CELL_COUNT) :][:CELL_COUNT]
        total_power = grid[:, 0] + noise.reshape(_RANGE_BINS, _ELEVATION_BINS, _AZIMUTH_BINS)
        cell_indices = _select_strongest(total_power.ravel(), self._point_count)
        range_bins, elevation_bins, azimuth_bins = np.unravel_index(cell_indices, total_power.shape)
        selected_power = total_power.ravel()[cell_indices]
        # Doppler is a power-weighted mean over the spectrum, so noise pulls a weak cell towards zero.
        doppler_moment = grid[range_bins, 1, elevation_bins, azimuth_bins] + noise[cell_indices] * rng.normal(
            0, _NOISE_DOPPLER_MPS, len(cell_indices)
        )
        stored_mps = np.rint(doppler_moment / selected_power / DOPPLER_STEP_MPS) * DOPPLER_STEP_MPS

        scatterer_bins = np.rint(
            [range_m / RANGE_STEP_M, _ELEVATION_BINS // 2 - elevation_deg, _AZIMUTH_BINS // 2 - azimuth_deg]
        )
        detected_indices = np.flatnonzero(
            ((scatterer_bins >= 0) & (total_power.shape > scatterer_bins.T).T).all(axis=0)
            & (scatterers.actor != NO_ACTOR)
        )
        cell_power = total_power[tuple(scatterer_bins[:, detected_indices].astype(int))]
        detected_indices = detected_indices[
            (cell_power >= selected_power.min())
            & (moments[detected_indices, 0] >= _MIN_POWER_FRACTION * cell_power)
        ]
        bins = np.column_stack([range_bins, azimuth_bins, elevation_bins])
        return DetectedCells(bins, selected_power, stored_mps, np.unique(scatterers.actor[detected_indices]))

    def _accumulate_power(
        self, range_bins: Floats, azimuth_gains: Floats, elevation_gains: Floats, moments: Floats
    ) -> None:
        """Sum each scatterer's power, and power times Doppler, into the grid. `range_bins` is sorted."""
        elevation_gains = (moments.astype(np.float32)[:, :, None] * elevation_gains[:, None]).reshape(
            -1, 2 * _ELEVATION_BINS
        )
        bins = np.arange(_RANGE_BINS)
        range_bins = range_bins.astype(np.float32)
        starts, ends = range_bins.searchsorted(
            [bins - _RANGE_KERNEL_RADIUS, bins + _RANGE_KERNEL_RADIUS]
        ).tolist()
        for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
            weights = np.exp(np.square(range_bins[start:end, None] - index) * (-0.5 / _RANGE_STD**2))
            np.matmul(
                (elevation_gains[start:end] * weights).T, azimuth_gains[start:end], out=self._grid[index]
            )


def _to_polar(offsets_m: Floats, world_from_radar: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the range in metres, and azimuth and elevation in degrees, of (N, 3) world-frame offsets."""
    x_m, y_m, z_m = (offsets_m @ world_from_radar[:3, :3]).T
    planar_range_m = np.hypot(x_m, y_m)
    return (
        np.hypot(planar_range_m, z_m),
        np.degrees(np.arctan2(y_m, x_m)),
        np.degrees(np.arctan2(z_m, planar_range_m)),
    )


def _compute_beam_gains(angles_deg: Floats, bin_count: int, width_deg: float, sidelobe_db: float) -> Floats:
    """Return the (N, `bin_count`) fraction of each scatterer's power in each angular bin.

    `width_deg` is the main lobe's half-power width, and `sidelobe_db` the sidelobe level relative to it.
    """
    steps = np.rint((np.clip(angles_deg, -90, 90) + 90) * _LOOKUP_STEPS_PER_BIN).astype(int)
    gains: Floats = _build_beam_table(bin_count, width_deg, sidelobe_db)[steps]
    return gains


@cache
def _build_beam_table(bin_count: int, width_deg: float, sidelobe_db: float) -> Floats:
    """Return a sparse array's beam pattern: a main lobe that widens off axis, over a sidelobe floor."""
    sources_rad = np.radians(np.arange(180 * _LOOKUP_STEPS_PER_BIN + 1) / _LOOKUP_STEPS_PER_BIN - 90)
    offsets = np.sin(sources_rad)[:, None] - np.sin(np.radians(bin_count // 2 - np.arange(bin_count)))
    offset_in_beamwidths = np.abs(offsets) / np.radians(width_deg)
    ripple = 1 + 0.5 * np.cos(2.9 * offset_in_beamwidths) + 0.4 * np.cos(0.83 * offset_in_beamwidths)
    sidelobes = 10 ** (sidelobe_db / 10) * ripple * (0.6 + 6 / (1 + offset_in_beamwidths))
    return np.asarray(
        np.maximum(np.exp2(-4 * np.minimum(offset_in_beamwidths, 3) ** 2), sidelobes), np.float32
    )


@cache
def _compute_doppler_moments() -> Floats:
    """Return the retained power fraction and its first Doppler moment, over one period of range rates.

    Zero range rate falls in bin 0, which K-Radar omits, and whose table value is minus half the period. A
    spectrum that straddles it has power at both ends of the table, and so a mean near zero.
    """
    bins = np.arange(_DOPPLER_BINS)
    rates = np.arange(_DOPPLER_BINS * _LOOKUP_STEPS_PER_BIN)[:, None] / _LOOKUP_STEPS_PER_BIN
    offsets = (bins - rates + _DOPPLER_BINS / 2) % _DOPPLER_BINS - _DOPPLER_BINS / 2
    spectra = np.exp(-0.5 * (offsets / _DOPPLER_STD) ** 2) + 0.02 / (1 + np.abs(offsets))
    spectra = (spectra / spectra.sum(axis=1, keepdims=True))[:, 1:]
    return np.column_stack([spectra.sum(axis=1), spectra @ (bins[1:] - _DOPPLER_BINS / 2) * DOPPLER_STEP_MPS])


@cache
def _generate_noise_floor() -> Floats:
    """Return spatially correlated noise of twice the grid's size, from which each sweep takes a slice."""
    noise = np.random.default_rng(0).standard_exponential(
        (2 * CELL_COUNT // _AZIMUTH_BINS, _AZIMUTH_BINS), np.float32
    )
    return np.asarray(_NOISE_POWER * cv2.GaussianBlur(noise, (0, 0), 0.8, sigmaY=1.7), np.float32).ravel()


def _select_strongest(power: Floats, count: int) -> Ints:
    """Return the sorted indices of the `count` largest values. A sampled threshold avoids a full sort."""
    sample = power[::_THRESHOLD_SAMPLE_STRIDE]
    # Aim at 1.5 times `count` candidates, plus 50 samples, so that there are seldom too few.
    threshold_rank = max(len(sample) - 50 - 3 * count // (2 * _THRESHOLD_SAMPLE_STRIDE), 0)
    candidates = np.flatnonzero(power >= np.partition(sample, threshold_rank)[threshold_rank])
    if len(candidates) < count:
        candidates = np.arange(len(power))
    return np.sort(candidates[np.argpartition(power[candidates], -count)[-count:]])
