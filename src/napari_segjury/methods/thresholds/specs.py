"""Specs of Fiji's 16 Auto Threshold methods, HistThresh's 12 methods and the fixed threshold."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..._utils.errors import MethodFailed
from ...image.preprocessed_image import PreprocessedImage
from ..spec import MethodSpec, Parameter
from . import entropy, histogram_analysis
from .histogram_analysis import ThresholdStatistics

ThresholdAlgorithm = Callable[[ThresholdStatistics], int]

_USAGE_NOTES = (
    "Thresholds are fast, and suit a uniform background that differs clearly in intensity from the objects."
)


@dataclass(frozen=True)
class _AlgorithmDescription:
    """The summary and citation shared by the Fiji and HistThresh variants of an algorithm."""

    summary: str
    citation: str


def _make_fiji_spec(
    key: str, name: str, algorithm: ThresholdAlgorithm, description: _AlgorithmDescription
) -> MethodSpec:
    """Return a spec that runs ``algorithm`` on the occupied range of the full-depth histogram."""

    def compute_threshold(image: PreprocessedImage) -> float:
        histogram = image.histogram
        occupied_bins = np.flatnonzero(histogram.counts)
        if occupied_bins.size <= 2:
            return histogram.get_upper_edge(int(occupied_bins[-1]) - (occupied_bins.size - 1))
        first_bin, last_bin = int(occupied_bins[0]), int(occupied_bins[-1])
        class_statistics = image.get_or_compute(
            "cropped threshold statistics",
            lambda: ThresholdStatistics(histogram.counts[first_bin : last_bin + 1]),
        )
        return histogram.get_upper_edge(first_bin + _run_without_float_warnings(algorithm, class_statistics))

    return _make_threshold_spec(f"IMJ_{key}", f"{name} (Fiji)", compute_threshold, description)


def _make_histthresh_spec(
    key: str, name: str, algorithm: ThresholdAlgorithm, description: _AlgorithmDescription
) -> MethodSpec:
    """Return a spec that runs ``algorithm`` on the 256-bin histogram."""

    def compute_threshold(image: PreprocessedImage) -> float:
        histogram = image.histogram8
        return histogram.get_upper_edge(
            _run_without_float_warnings(
                algorithm,
                image.get_or_compute("threshold statistics", lambda: ThresholdStatistics(histogram.counts)),
            )
        )

    return _make_threshold_spec(f"HT_{key}", f"{name} (HistThresh)", compute_threshold, description)


def _run_without_float_warnings(algorithm: ThresholdAlgorithm, class_statistics: ThresholdStatistics) -> int:
    with np.errstate(all="ignore"):  # empty classes give NaN criteria, which are skipped
        return algorithm(class_statistics)


def _make_threshold_spec(
    key: str,
    title: str,
    compute_threshold: Callable[[PreprocessedImage], float],
    description: _AlgorithmDescription,
) -> MethodSpec:
    def compute_checked_threshold(image: PreprocessedImage) -> float:
        if image.valid_mask is not None and not image.valid_mask.any():
            raise MethodFailed("The image has no finite pixel.")
        return compute_threshold(image)

    return MethodSpec(
        key=key,
        title=title,
        summary=description.summary,
        citation=description.citation,
        family="thresholds",
        threshold_function=compute_checked_threshold,
        usage_notes=_USAGE_NOTES,
        supports_3d=True,
    )


_HUANG = _AlgorithmDescription(
    "Minimizes the fuzziness of the pixels' class membership.", "Huang & Wang 1995"
)
_INTERMODES = _AlgorithmDescription(
    "Thresholds midway between the histogram's two peaks.", "Prewitt & Mendelsohn 1966"
)
_INTERMEANS = _AlgorithmDescription(
    "Thresholds midway between the mean intensities of the two classes.", "Ridler & Calvard 1978"
)
_LI = _AlgorithmDescription(
    "Minimizes the cross entropy between the image and its two-level version.", "Li & Tam 1998"
)
_ENTROPY = _AlgorithmDescription(
    "Maximizes the entropy of the two classes; tends to keep only bright spots.", "Kapur et al. 1985"
)
_MEAN = _AlgorithmDescription("Thresholds at the mean intensity.", "Glasbey 1993")
_MINIMUM_ERROR = _AlgorithmDescription(
    "Minimizes the classification error of two Gaussians fitted to the histogram.",
    "Kittler & Illingworth 1986",
)
_MINIMUM = _AlgorithmDescription(
    "Thresholds at the minimum between the histogram's two peaks.", "Prewitt & Mendelsohn 1966"
)
_MOMENTS = _AlgorithmDescription(
    "Preserves the image's mean, variance and skewness in its two-level version.", "Tsai 1985"
)
_OTSU = _AlgorithmDescription("Maximizes the between-class variance.", "Otsu 1979")
_MEDIAN = _AlgorithmDescription("Thresholds at the median intensity.", "Doyle 1962")
_RENYI = _AlgorithmDescription(
    "Combines the thresholds that maximize the Rényi entropies of three orders.", "Kapur et al. 1985"
)
_SHANBHAG = _AlgorithmDescription("Balances the fuzzy information of the two classes.", "Shanbhag 1994")
_TRIANGLE = _AlgorithmDescription(
    "Thresholds at the base of the histogram's main peak; suits faint or sparse objects.", "Zack et al. 1977"
)
_YEN = _AlgorithmDescription(
    "Maximizes a correlation criterion; similar to maximum entropy.", "Yen et al. 1995"
)
_CONCAVITY = _AlgorithmDescription(
    "Thresholds at the concavity of the histogram that gives the most balanced classes.",
    "Rosenfeld & De La Torre 1983",
)
_MAXIMUM_LIKELIHOOD = _AlgorithmDescription(
    "Fits a mixture of two Gaussians and thresholds at their intersection.", "Dempster et al. 1977"
)

THRESHOLD_SPECS = (
    _make_fiji_spec("OTSU", "Otsu", histogram_analysis.threshold_otsu, _OTSU),
    _make_fiji_spec("DEF", "Default", histogram_analysis.threshold_imagej_default, _INTERMEANS),
    _make_fiji_spec("ISO", "IsoData", histogram_analysis.threshold_isodata, _INTERMEANS),
    _make_fiji_spec("LI", "Li", histogram_analysis.threshold_li, _LI),
    _make_fiji_spec("TRIANGLE", "Triangle", histogram_analysis.threshold_triangle, _TRIANGLE),
    _make_fiji_spec("MEAN", "Mean", histogram_analysis.threshold_mean, _MEAN),
    _make_fiji_spec("PER", "Percentile", histogram_analysis.threshold_median, _MEDIAN),
    _make_fiji_spec("MOM", "Moments", histogram_analysis.threshold_imagej_moments, _MOMENTS),
    _make_fiji_spec("HUANG", "Huang", entropy.threshold_huang, _HUANG),
    _make_fiji_spec("MAXENT", "MaxEntropy", entropy.threshold_max_entropy, _ENTROPY),
    _make_fiji_spec("RENYI", "RenyiEntropy", entropy.threshold_renyi, _RENYI),
    _make_fiji_spec("YEN", "Yen", entropy.threshold_yen, _YEN),
    _make_fiji_spec("SB", "Shanbhag", entropy.threshold_shanbhag, _SHANBHAG),
    _make_fiji_spec("IME", "MinError", histogram_analysis.threshold_iterated_minimum_error, _MINIMUM_ERROR),
    _make_fiji_spec("IM", "Intermodes", histogram_analysis.threshold_imagej_intermodes, _INTERMODES),
    _make_fiji_spec("MIN", "Minimum", histogram_analysis.threshold_imagej_minimum, _MINIMUM),
    _make_histthresh_spec("INTER", "Intermeans", histogram_analysis.threshold_otsu, _OTSU),
    _make_histthresh_spec(
        "INTERI", "Iterated intermeans", histogram_analysis.threshold_iterated_intermeans, _INTERMEANS
    ),
    _make_histthresh_spec("MEAN", "Mean", histogram_analysis.threshold_mean, _MEAN),
    _make_histthresh_spec("MEDIAN", "Median", histogram_analysis.threshold_median, _MEDIAN),
    _make_histthresh_spec("MOM", "Moments", histogram_analysis.threshold_histthresh_moments, _MOMENTS),
    _make_histthresh_spec("ENT", "Entropy", entropy.threshold_max_entropy, _ENTROPY),
    _make_histthresh_spec("CONCAV", "Concavity", histogram_analysis.threshold_concavity, _CONCAVITY),
    _make_histthresh_spec("ME", "Minimum error", histogram_analysis.threshold_minimum_error, _MINIMUM_ERROR),
    _make_histthresh_spec(
        "IME", "Iterated minimum error", histogram_analysis.threshold_iterated_minimum_error, _MINIMUM_ERROR
    ),
    _make_histthresh_spec(
        "IM", "Intermodes", histogram_analysis.threshold_histthresh_intermodes, _INTERMODES
    ),
    _make_histthresh_spec("MIN", "Minimum", histogram_analysis.threshold_histthresh_minimum, _MINIMUM),
    _make_histthresh_spec(
        "MAXLIK", "Maximum likelihood", histogram_analysis.threshold_maximum_likelihood, _MAXIMUM_LIKELIHOOD
    ),
    MethodSpec(
        key="FIXED",
        title="Fixed level",
        summary="Applies the same user-defined threshold to every image.",
        citation="",
        family="thresholds",
        threshold_function=lambda image, level: level,
        parameters=(
            Parameter(
                "level",
                "The threshold, in the image's units. Higher values form the bright class.",
                127.0,
                -1e15,
                1e15,
            ),
        ),
        supports_3d=True,
        in_paper=False,
    ),
)
