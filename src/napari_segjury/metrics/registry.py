"""The registry of metrics, and the selection of metrics by key or group."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import get_args

from .._utils.errors import InputError, make_unknown_name_error
from .boundary import BOUNDARY_METRICS
from .objects import OBJECT_METRICS
from .overlap import OVERLAP_METRICS
from .partition import PARTITION_METRICS
from .spec import MetricGroup, MetricSpec

DEFAULT_RANKING_METRICS = ("BHD", "HD", "RI", "ARI", "VI", "FMI", "DC", "NMI", "HAUSD", "MASD")
"""The ten metrics of Beneš & Zitová (2015), in the order of their tables."""

OBJECT_RANKING_METRICS = ("OBJECT_F1", "PQ", "MEAN_AP", "AJI", "SEG")
"""The object metrics that reward neither an empty mask nor errors that cancel each other."""

_SPECS_BY_KEY = {
    spec.key: spec for spec in (*OVERLAP_METRICS, *PARTITION_METRICS, *BOUNDARY_METRICS, *OBJECT_METRICS)
}
INDICES: Mapping[str, MetricSpec] = MappingProxyType(
    {key: _SPECS_BY_KEY[key] for key in (*DEFAULT_RANKING_METRICS, *_SPECS_BY_KEY)}
)

METRIC_GROUPS: Mapping[str, tuple[str, ...]] = {
    "jury": DEFAULT_RANKING_METRICS,
    "pixels": tuple(key for key, spec in INDICES.items() if spec.group != "objects"),
    **{
        group: tuple(key for key, spec in INDICES.items() if spec.group == group)
        for group in get_args(MetricGroup)
    },
    "all": tuple(INDICES),
}


def select_metrics(names: str | Iterable[str] | None = None) -> list[str]:
    """Expand ``names``, keys and groups, to unique keys. None selects every pixel and boundary metric."""
    if names is None:
        names = "pixels"
    keys: list[str] = []
    for name in names if isinstance(names, Iterable) and not isinstance(names, str) else [names]:
        if not isinstance(name, str) or (name not in METRIC_GROUPS and name not in INDICES):
            raise make_unknown_name_error("metric", name, [*METRIC_GROUPS, *INDICES])
        keys += METRIC_GROUPS.get(name, [name])
    if not keys:
        raise InputError("No metric is selected. Give a key such as 'DC', or a group such as 'all'.")
    return list(dict.fromkeys(keys))


def resolve_ranking_metrics(names: str | Iterable[str]) -> list[str]:
    """Expand ``names`` like `select_metrics`, except that "objects" means `OBJECT_RANKING_METRICS`."""
    names = [names] if isinstance(names, str) else names
    return select_metrics(
        [key for name in names for key in (OBJECT_RANKING_METRICS if name == "objects" else [name])]
    )
