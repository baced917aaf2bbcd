"""Synthetic samples with an exact ground truth: tissue, fluorescent nuclei and paint cross-sections."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from .._utils.errors import look_up_name
from .._utils.types import Array, Mask, Shape
from ..image.image import RGB, Image

Color = tuple[float, ...]


class SampleCanvas:
    """A seeded generator of textures and shapes. Lengths are fractions of ``length_scale``."""

    def __init__(self, shape: Shape, seed: int) -> None:
        self.shape = shape
        self.rng = np.random.default_rng(seed)
        self.length_scale = float(np.sqrt(shape[0] * shape[1]))
        self.y = np.linspace(-1, 1, shape[0], dtype=np.float32)[:, None]
        self.x = np.linspace(-1, 1, shape[1], dtype=np.float32)[None, :]

    def generate_smooth_noise(self, relative_size: float) -> Array:
        """Return smooth noise with a standard deviation near 1 and features of about ``relative_size``."""
        coarse_shape = [
            min(axis_size, round(axis_size / (relative_size * self.length_scale)) + 2)
            for axis_size in self.shape
        ]
        values = self.rng.standard_normal(coarse_shape, dtype=np.float32)
        return cv2.resize(values, self.shape[::-1], interpolation=cv2.INTER_CUBIC)

    def apply_gaussian_blur(self, values: Array, relative_size: float) -> Array:
        return cv2.GaussianBlur(
            values.astype(np.float32), (0, 0), max(relative_size * self.length_scale, 0.5)
        )

    def generate_ellipses(
        self, count: int, radius: float, *, center_mask: Mask | None = None, avoid_overlap: bool = False
    ) -> Array:
        """Return a label image of up to ``count`` random ellipses, centered within ``center_mask``.

        With ``avoid_overlap`` they may touch, but overlap only slightly.
        """
        labels = np.zeros(self.shape, np.int32)
        ellipses: list[tuple[int, int, float]] = []
        for _ in range(20 * count):
            y, x = (int(self.rng.integers(axis_size)) for axis_size in self.shape)
            pixel_radius = max(radius * self.length_scale * self.rng.uniform(0.7, 1.3), 1.0)
            is_overlapping = avoid_overlap and any(
                np.hypot(y - other_y, x - other_x) < pixel_radius + other_radius
                for other_y, other_x, other_radius in ellipses
            )
            if is_overlapping or (center_mask is not None and not center_mask[y, x]):
                continue
            ellipses.append((y, x, pixel_radius))
            semi_axes = round(pixel_radius * 1.15), round(pixel_radius * self.rng.uniform(0.7, 1.0))
            cv2.ellipse(labels, (x, y), semi_axes, self.rng.uniform(0, 180), 0, 360, len(ellipses), -1)
            if len(ellipses) == count:
                break
        return labels

    def generate_scratches(self) -> Array:
        """Return parallel lines of random depth and width, with a standard deviation near 1."""
        angle = self.rng.uniform(0.25, 1.2)
        normal_distances = np.arange(self.shape[0])[:, None] * np.cos(angle) + np.arange(
            self.shape[1]
        ) * np.sin(angle)
        depths = (
            self.rng.laplace(size=sum(self.shape))
            + np.repeat(self.rng.normal(size=sum(self.shape)), 3)[: sum(self.shape)]
        )
        return np.interp(normal_distances / 1.6, np.arange(depths.size), depths / 1.5).astype(np.float32)

    def simulate_camera(self, scene: Array, noise_sigma: float) -> Array:
        """Blur ``scene`` slightly, add Gaussian noise of σ ``noise_sigma`` and quantize it to uint8."""
        noise = self.rng.standard_normal(scene.shape, dtype=np.float32)
        return np.clip(np.rint(self.apply_gaussian_blur(scene, 0.0015) + noise_sigma * noise), 0, 255).astype(
            np.uint8
        )


def blend_color(scene: Array, color: Array | tuple[float, ...], opacity: Array) -> Array:
    """Alpha-blend ``color`` over a ``(Y, X, C)`` scene with a ``(Y, X)`` opacity."""
    return scene + opacity.astype(np.float32)[..., None] * (np.asarray(color, np.float32) - scene)


def render_stained_tissue(canvas: SampleCanvas) -> tuple[Array, Mask]:
    """Return an H&E section on glass, with a pale area and open lumina, and its tissue mask."""
    level_set = (
        (canvas.x / 0.78) ** 2
        + (canvas.y / 0.74) ** 2
        + 0.2 * canvas.generate_smooth_noise(0.2)
        + 0.03 * canvas.generate_smooth_noise(0.03)
    )
    ground_truth = (level_set < 1) & (
        canvas.generate_ellipses(5, 0.035, center_mask=level_set < 0.6, avoid_overlap=True) == 0
    )
    stain = np.clip(0.62 + 0.3 * canvas.generate_smooth_noise(0.3), 0.25, 1) * (
        1 + 0.2 * canvas.generate_smooth_noise(0.01)
    )

    scene = np.full((*canvas.shape, 3), (241, 240, 243), np.float32)
    scene = blend_color(scene, (218, 112, 168), ground_truth * np.clip(stain, 0.1, 1))
    scene = blend_color(
        scene,
        (78, 46, 132),
        0.85
        * ground_truth
        * (canvas.generate_ellipses(420, 0.006, center_mask=ground_truth & (stain > 0.5)) > 0),
    )
    scene = blend_color(
        scene,
        (130, 128, 125),
        0.6
        * canvas.apply_gaussian_blur(
            canvas.generate_ellipses(7, 0.008, center_mask=~ground_truth) > 0, 0.003
        ),
    )
    scene *= (1 - 0.07 * (canvas.x**2 + canvas.y**2) + 0.02 * canvas.x)[..., None]
    return canvas.simulate_camera(scene, 3), ground_truth


def render_fluorescent_nuclei(canvas: SampleCanvas) -> tuple[Array, Mask]:
    """Return nuclei of varying intensity, some touching, on an uneven background, and their mask."""
    labels = canvas.generate_ellipses(45, 0.032, avoid_overlap=True)
    ground_truth = labels > 0
    nuclei = (
        canvas.rng.uniform(38, 170, labels.max() + 1)[labels]
        * ground_truth
        * (1 + 0.13 * canvas.generate_smooth_noise(0.012))
    )
    background = (
        24
        + 12 * canvas.x
        + 4 * canvas.generate_smooth_noise(0.4)
        + 0.3 * canvas.apply_gaussian_blur(nuclei, 0.02)
    )
    small_objects = 150 * (canvas.generate_ellipses(6, 0.004, center_mask=~ground_truth) > 0)
    return canvas.simulate_camera(nuclei + background + small_objects, 5), ground_truth


@dataclass(frozen=True)
class ImagingModality:
    """The appearance of resin, paint layers and artifacts in one imaging modality."""

    resin_color: Color
    layer_colors: tuple[Color, ...]
    bubble_color: Color
    halo_opacity: float
    """The opacity of the chip's halo in the surrounding resin."""
    shading_amplitude: float
    pigment_contrast: float
    scratch_depth: float
    noise_sigma: float


SEM_MODALITY = ImagingModality((62,), ((190,), (140,), (165,), (130,)), (25,), 0.1, 0.1, 0.2, 28, 7)
UV_MODALITY = ImagingModality(
    (22, 30, 52),
    ((120, 215, 200), (50, 66, 105), (90, 150, 215), (120, 118, 100)),
    (60, 85, 120),
    0.5,
    0.2,
    0.12,
    6,
    4,
)
VIS_MODALITY = ImagingModality(
    (176, 182, 178),
    ((45, 75, 130), (165, 55, 40), (222, 200, 150), (120, 85, 50)),
    (95, 100, 100),
    0.4,
    0.14,
    0.1,
    9,
    4,
)


def render_cross_section(
    modality: ImagingModality, canvas: SampleCanvas, scratches: bool
) -> tuple[Array, Mask]:
    """Return a polished paint chip in resin, as studied by Beneš & Zitová (2015), and its mask."""
    depth = (
        canvas.y - canvas.rng.uniform(-0.15, 0.15) * canvas.x
    ) / 0.42 + 0.1 * canvas.generate_smooth_noise(0.2)
    level_set = np.abs(canvas.x / 0.8) ** 4 + np.abs(depth) ** 4
    ground_truth = (
        level_set + 0.16 * canvas.generate_smooth_noise(0.08) + 0.04 * canvas.generate_smooth_noise(0.02) < 1
    )
    layer_indices = np.digitize(depth + 0.04 * canvas.generate_smooth_noise(0.04), (-0.55, -0.1, 0.45))
    pigment_texture = 1 + modality.pigment_contrast * (
        0.7 * canvas.generate_smooth_noise(0.008) + 0.5 * canvas.generate_smooth_noise(0.025)
    )
    chip = np.array(modality.layer_colors, np.float32)[layer_indices] * pigment_texture[..., None]

    mean_paint_color = tuple(np.mean(modality.layer_colors, axis=0))
    scene = np.full(chip.shape, modality.resin_color, np.float32)
    shifted_mask = np.roll(ground_truth, round(0.03 * canvas.length_scale), axis=0)
    scene = blend_color(
        scene, mean_paint_color, modality.halo_opacity * canvas.apply_gaussian_blur(shifted_mask, 0.025)
    )
    bubbles = canvas.apply_gaussian_blur(
        canvas.generate_ellipses(5, 0.024, center_mask=level_set > 2) > 0, 0.004
    )
    scene = blend_color(scene, modality.bubble_color, 3 * bubbles * (1 - bubbles) + 0.2 * bubbles)
    scene = blend_color(
        scene, mean_paint_color, canvas.generate_ellipses(14, 0.004, center_mask=level_set > 1.5) > 0
    )
    scene = blend_color(scene, chip, ground_truth)

    illumination = 1 + modality.shading_amplitude * (0.6 * canvas.x - 0.5 * (canvas.x**2 + canvas.y**2))
    scene *= illumination[..., None]
    # Always generated, so that the camera noise does not depend on `scratches`.
    scratch_pattern = canvas.generate_scratches()
    if scratches:
        scene += modality.scratch_depth * scratch_pattern[..., None]
    return canvas.simulate_camera(
        scene if len(modality.resin_color) == 3 else scene[..., 0], modality.noise_sigma
    ), ground_truth


@dataclass(frozen=True)
class SyntheticSampleSpec:
    title: str
    render: Callable[[SampleCanvas, bool], tuple[Array, Mask]]
    """``render(canvas, scratches)`` returns the pixels and the ground truth."""


SAMPLES = {
    "sem": SyntheticSampleSpec("Cross-section, SEM (synthetic)", partial(render_cross_section, SEM_MODALITY)),
    "uv": SyntheticSampleSpec("Cross-section, UV (synthetic)", partial(render_cross_section, UV_MODALITY)),
    "vis": SyntheticSampleSpec(
        "Cross-section, visible light (synthetic)", partial(render_cross_section, VIS_MODALITY)
    ),
    "tissue": SyntheticSampleSpec(
        "Stained tissue section (synthetic)", lambda canvas, _: render_stained_tissue(canvas)
    ),
    "nuclei": SyntheticSampleSpec(
        "Fluorescent nuclei (synthetic)", lambda canvas, _: render_fluorescent_nuclei(canvas)
    ),
}


def make_sample(
    key: str, *, shape: Shape = (384, 512), seed: int = 0, scratches: bool | None = None
) -> tuple[Image, Mask]:
    """Return a synthetic image and its exact ground truth.

    ``key`` is "sem", "uv", "vis", "tissue" or "nuclei", and each ``seed`` gives a different specimen. The
    three cross-sections can have grinding ``scratches``; by default only "sem" does.
    """
    spec = look_up_name("sample", key, SAMPLES)
    canvas = SampleCanvas(shape, seed * len(SAMPLES) + list(SAMPLES).index(key))
    pixels, ground_truth = spec.render(canvas, key == "sem" if scratches is None else scratches)
    return Image(pixels, RGB if pixels.ndim == 3 else (), name=spec.title), ground_truth
