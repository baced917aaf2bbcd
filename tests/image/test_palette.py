import numpy as np

from napari_segjury.image.preprocessed_image import PreprocessedImage, get_palette


def test_palette_has_unique_colors_counts_and_pixel_mapping():
    pixels = np.random.default_rng(0).choice(np.uint8([0, 7, 8, 129, 255]), (20, 30, 3))
    palette = get_palette(PreprocessedImage(pixels, is_color=True), "RGB")
    entries = palette.get_coordinates("RGB").T
    unique_colors, counts = np.unique(pixels.reshape(-1, 3), axis=0, return_counts=True)
    assert sorted(zip(entries.tolist(), palette.counts, strict=True)) == list(
        zip(unique_colors.tolist(), counts, strict=True)
    )
    assert (palette.map_to_pixels(entries[:, 1].astype(np.uint8)) == pixels[..., 1]).all()
