import pytest

from napari_segjury._utils.errors import InputError
from napari_segjury.studies.pairing import pair_directories


@pytest.fixture
def pair_files(tmp_path):
    def create_and_pair(images, masks, same_directory=False, match=None):
        directories = tmp_path / "my images", tmp_path / ("my images" if same_directory else "掩码")
        for directory, names in zip(directories, (images, masks), strict=True):
            for name in [*names.split(), ".DS_Store", "._img1.tif", "Thumbs.db", "notes.txt"]:
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                (directory / name).touch()
        return pair_directories(*directories, match=match)

    return create_and_pair


def list_unpaired(pairing):
    return [path.name for path in (*pairing.unpaired_images, *pairing.unpaired_masks)]


def join_paired_names(pairing):
    return " ".join(pair.image.name for pair in pairing.pairs), " ".join(
        pair.mask.name for pair in pairing.pairs
    )


@pytest.mark.parametrize("same_directory", [False, True])
@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("img1.tif img2.tif img10.tif", "IMG1.PNG img2.png img10.png"),
        ("img1.tif img10.tif", "img1_mask.tif img10_mask.tif"),
        ("a.png", "a-GTM.png"),
        ("a.tif a_b.tif", "a_cp_masks.tif a_b_cp_masks.tif"),
        ("a.ome.tif b.ome.tif", "mask_a.png mask_b.png"),
        ("a.tif b.tif", "a_ilastik.tif b_ilastik.tif"),
        ("img_1.tif img_2.tif", "mask_1.tif mask_2.tif"),
        ("img1.tif", "mask1.tif"),
        ("a_img.tif b_img.tif", "a_masks.tif b_masks.tif"),
        ("t000.tif t001.tif", "man_seg000.tif man_seg001.tif"),
        ("segment1.tif segment2.tif", "segment1_mask.tif segment2_mask.tif"),
        ("a.tif segment.tif", "a_mask.tif segment_mask.tif"),
        ("a.tif b.tif c.tif", "a.geojson b.zip c_mask.png"),
        ("caf\u00e9.tif 细胞.tif", "cafe\u0301_mask.png 细胞_mask.png"),
    ],
)
def test_naming_conventions_are_paired(pair_files, images, masks, same_directory):
    pairing = pair_files(images, masks, same_directory)
    assert (join_paired_names(pairing), list_unpaired(pairing)) == ((images, masks), [])


@pytest.mark.parametrize("same_directory", [False, True])
def test_unpaired_files_are_listed(pair_files, same_directory):
    pairing = pair_files(
        "a.tif c.tif img1.tif", "a_mask.png a_b_mask.png c_mask.png img10_mask.png", same_directory
    )
    assert join_paired_names(pairing) == ("a.tif c.tif", "a_mask.png c_mask.png")
    assert list_unpaired(pairing) == ["img1.tif", "a_b_mask.png", "img10_mask.png"]


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("img1.tif", "img10.tif"),
        ("img1.tif", "img10_mask.tif"),
        ("img1.tif img2.tif", "img10.tif img20.tif"),
        ("a1.tif b1.tif", "a10.tif b10.tif"),
        ("day1_a.tif day1_b.tif", "day2_a_mask.tif day2_b_mask.tif"),
        ("img1.tif", "img1_2.tif"),
    ],
)
def test_no_pairs_error_lists_names_from_both_directories(pair_files, images, masks):
    with pytest.raises(InputError, match=f"{images.split()[0]}.*{masks.split()[0]}.*match="):
        pair_files(images, masks)


@pytest.mark.parametrize("masks", ["a.png a.tif", "a.png a_mask.png", "a_mask.png a_seg.png"])
def test_ambiguous_mask_raises(pair_files, masks):
    with pytest.raises(InputError, match=r"a\.tif matches two masks"):
        pair_files("a.tif", masks)


def test_per_object_mask_directories_are_paired(pair_files):
    assert join_paired_names(pair_files("a.1.png b.png", "a.1/x.png b/x.png")) == ("a.1.png b.png", "a.1 b")


@pytest.mark.parametrize("same_directory", [False, True])
@pytest.mark.parametrize("match", [r"([A-P]\d\d)_", r"[A-P]\d\d", r"_([A-P]\d\d)_w2"])
def test_match_pattern_pairs_by_captured_group(pair_files, match, same_directory):
    images, masks = "p_A01_w2_x7.tif p_B02_w2_y9.tif", "A01_binary.png B02_binary.png"
    assert join_paired_names(pair_files(images, masks, same_directory, match)) == (images, masks)


def test_invalid_match_pattern_raises(pair_files):
    with pytest.raises(InputError, match="not a regular expression"):
        pair_files("a.tif", "a.png", match="(")
