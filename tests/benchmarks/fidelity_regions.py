"""Mean Dice of the region methods: `python -m tests.benchmarks.fidelity_regions [PART]...`.

defaults      MS, GC_FH, MNC and Otsu, on all images
downsampling  each MNC variant with and without downsampling, on four images of each set (several minutes)
scratches     six methods with and without scratch removal, and false detections on the public sets
"""

from napari_segjury.image.preprocessing import preprocess_image
from napari_segjury.image.scratches import has_scratches
from napari_segjury.methods.clustering.specs import REGION_METHOD_SPECS
from napari_segjury.samples.synthetic import make_sample
from tests.benchmarks.fidelity_graph_cuts import iter_public_samples, print_dice_tables, score_method


def list_supported_keys(image):
    return [
        spec.key
        for spec in REGION_METHOD_SPECS
        if spec.supports_input(is_color=preprocess_image(image).is_color)
    ]


def score_defaults():
    for dataset, image, ground_truth in iter_public_samples():
        for key in ("IMJ_OTSU", *list_supported_keys(image)):
            yield dataset, key, score_method(ground_truth, image, key)


def score_downsampling():
    for dataset, image, ground_truth in iter_public_samples(max_count=4):
        for key in list_supported_keys(image):
            if key.startswith("MNC"):
                yield dataset, key, score_method(ground_truth, image, key)
                yield (
                    dataset,
                    f"{key} full resolution",
                    score_method(ground_truth, image, key, working_size=0),
                )


def score_scratch_removal():
    detections = [
        has_scratches(preprocess_image(image).fill_invalid_pixels()) for _, image, _ in iter_public_samples()
    ]
    print(f"Scratches found in {sum(detections)} of {len(detections)} public images")
    for dataset in ("sem", "uv", "vis"):
        for seed in range(5):
            image, ground_truth = make_sample(dataset, seed=seed, scratches=True)
            for key in ("IMJ_OTSU", "IMJ_TRIANGLE", "RG_15", "MS", "GC_FH", "MNC_GRAY"):
                yield dataset, key, score_method(ground_truth > 0, image, key)
                yield (
                    dataset,
                    f"{key} descratched",
                    score_method(ground_truth > 0, image, key, descratch=True),
                )


if __name__ == "__main__":
    print_dice_tables(
        {"defaults": score_defaults, "downsampling": score_downsampling, "scratches": score_scratch_removal}
    )
