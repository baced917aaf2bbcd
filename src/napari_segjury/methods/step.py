"""The interface of everything that segments an image: methods, trained models, votes and presets."""

from abc import abstractmethod
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, Self

from .._utils.errors import InputError
from .._utils.frozen_model import FrozenModel
from .._utils.parallel import OnceCache
from .._utils.types import Shape
from ..image.image import Image
from ..image.label_image import LabelImage
from ..image.preprocessing import Preprocessing
from ..options import Channel, Polarity, Task
from .polarity import BinarySplitResult

IntensityDependence = Literal["none", "relative", "absolute"]


class FeatureCache(OnceCache):
    """The intermediate results that steps share for one image.

    With ``cache_planes=False`` the preprocessed planes of a stack are not stored, so memory use does not
    grow with the plane count.
    """

    def __init__(self, *, cache_planes: bool = True) -> None:
        super().__init__()
        self.cache_planes = cache_planes


@dataclass(frozen=True, eq=False)
class TilingPlan:
    """How to run a step on a slide, one tile at a time.

    Attributes
    ----------
    step
        The step with every global estimate fixed, so that a pixel's label depends only on pixels within
        ``halo``.
    tile_size, halo
        The size of a tile and of its margin, in pixels.
    alignment
        Tiles start at multiples of this many pixels, the stride of the step's filters.
    needs_specimen_cleanup
        Whether the stitched mask still needs the "specimen" cleanup, which is not local.
    """

    step: Step
    tile_size: int
    halo: int
    alignment: int = 1
    needs_specimen_cleanup: bool = False


class TileSampler(Protocol):
    """The samples of a slide from which a step estimates its global values."""

    @property
    def spatial_shape(self) -> Shape:
        """The slide's shape at the working resolution."""

    @property
    def tile_size(self) -> int:
        """The preferred tile size in pixels."""

    @property
    def max_pixel_count(self) -> int:
        """The number of pixels that fit in memory together."""

    def read_windows(self, size: int, count: int) -> list[Image]:
        """Return up to ``count`` square windows, evenly spread over the slide's range of brightness."""

    def preprocess_windows(
        self, size: int, count: int, preprocessing: Preprocessing, plan: TilingPlan
    ) -> list[Image]:
        """Return the windows of `read_windows`, each preprocessed with the halo of ``plan``."""

    def compute_border_fraction(self, plan: TilingPlan) -> float:
        """Return the fraction of the slide's border that is foreground under ``plan``."""

    def get_plan(self, step: Step) -> TilingPlan | None:
        """Return ``step.plan_tiling(self)``, computed once per step."""


class Step(FrozenModel):
    """An immutable, serializable way to compute labels from an image."""

    @property
    @abstractmethod
    def task(self) -> Task:
        """The kind of the labels that `predict` returns."""

    @abstractmethod
    def predict(self, image: Image, cache: FeatureCache | None = None) -> LabelImage:
        """Return the labels of ``image``, or raise `MethodFailed`. ``cache`` must belong to ``image``."""

    @abstractmethod
    def rescale(self, factor: float) -> Self:
        """Return the step for images in which objects are ``factor`` times as many pixels wide."""

    @abstractmethod
    def plan_tiling(self, samples: TileSampler) -> TilingPlan | None:
        """Return the plan for the slide of ``samples``, or None if the step needs the whole image."""

    @abstractmethod
    def describe(self) -> str:
        """Return a one-sentence description for users."""

    @property
    def display_name(self) -> str:
        """The subject of a message about this step."""
        return "The recipe"

    @property
    def channel(self) -> Channel:
        """The channel that the step segments."""
        return None

    @property
    def polarity(self) -> Polarity:
        """The class that the step takes as foreground. "auto" if the step decides."""
        return "auto"

    @property
    def as_volume(self) -> bool:
        """Whether the step treats a stack as a volume even if it has no Z spacing."""
        return False

    @property
    def needs_splitting(self) -> bool:
        """Whether the watershed splits the step's foreground by default in an instance task."""
        return self.task == "binary"

    @property
    def max_pixel_count(self) -> int | None:
        """The size to which the step downsamples every image, or None if it does not."""
        return None

    @property
    def seconds_per_megapixel(self) -> float:
        """The approximate run time, by which steps are scheduled."""
        return 1.0

    @property
    def format_version(self) -> int:
        """The lowest recipe format version that can store this step."""
        return 1

    @property
    def intensity_dependence(self) -> IntensityDependence:
        """How the labels depend on the image's units.

        "none" if the step derives every level from the image, "absolute" if it applies a fixed level, and
        "relative" if an approximate conversion to the usual units is enough.
        """
        return "relative"

    @property
    def can_calibrate(self) -> bool:
        """Whether `calibrate` is supported."""
        return False

    def calibrate(self, images: Sequence[Image]) -> Self:
        """Return the step with its threshold or cluster centers, and its polarity, fixed on ``images``."""
        raise InputError("This recipe cannot be frozen: only thresholds and k-means can.")

    def get_voters(self) -> tuple[Step, ...]:
        """Return the voters of a vote, or else the step itself."""
        return (self,)

    def fuse_labels(self, voter_labels: Sequence[LabelImage]) -> LabelImage:
        """Return the step's labels, given what `predict` returns for each of `get_voters`."""
        return voter_labels[0]

    def rescale_cleanup(self, factor: float) -> Self:
        """Return the step with the sizes of its cleanup mode rescaled, which `rescale` leaves in pixels."""
        return self

    def adapt_to_channels(self, image: Image) -> Self:
        """Return the step with the gray or RGB conversion that it needs for ``image``."""
        return self

    def resolve_shared_defaults(self, shapes: Collection[Shape]) -> Self:
        """Return the step with each default stored explicitly if it is equal for all of ``shapes``."""
        return self

    def get_result_key(self, image: Image, cache: FeatureCache) -> Hashable | None:
        """Return a key that is equal only for steps with equal labels on ``image``, or None if unknown."""
        return None

    def predict_with_split(
        self, image: Image, cache: FeatureCache | None = None
    ) -> tuple[LabelImage, BinarySplitResult | None]:
        """Return `predict`, and the two classes before polarity and cleanup if the step has them."""
        return self.predict(image, cache), None
