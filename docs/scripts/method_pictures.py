"""Render docs/images/families.jpg: one method of each family on three synthetic samples."""

from pathlib import Path

from matplotlib.figure import Figure

import napari_segjury as sj

SAMPLE_KEYS = ("uv", "vis", "nuclei")
METHOD_KEYS = ("IMJ_OTSU", "TNC", "RG_15", "KM_RGB", "MS", "GC_FH", "GC_R_RGB", "GC_CV", "GC_RD", "MNC_RGB")


def main() -> None:
    figure = Figure(figsize=(13, 9.6), layout="constrained")
    axes = figure.subplots(5, 6).reshape(len(METHOD_KEYS), len(SAMPLE_KEYS))
    for column, sample_key in enumerate(SAMPLE_KEYS):
        image, ground_truth = sj.make_sample(sample_key)
        keys = [key if image.is_rgb else key.replace("RGB", "GRAY") for key in METHOD_KEYS]
        masks = sj.segment_all(image, methods=keys)
        dice_scores = sj.compare(ground_truth, masks)["DC"]
        for panel, key in zip(axes[:, column], keys, strict=True):
            panel.imshow(image, cmap="gray")
            panel.set_axis_off()
            if key in masks:
                panel.contour(masks[key], [0.5], colors="#ffb000", linewidths=0.8)
            panel.set_title(
                f"{key}: Dice {dice_scores[key]:.2f}" if key in masks else f"{key}: failed", fontsize=11
            )
    figure.savefig(Path(__file__).parents[1] / "images" / "families.jpg", dpi=100, pil_kwargs={"quality": 80})


if __name__ == "__main__":
    main()
