"""The public result of a study."""

from os import PathLike
from pathlib import Path

from .base_study import BaseStudy
from .output import save_study
from .summary import build_summary


class Study(BaseStudy):
    """The result of `study`. Every score is computed on a held-out image, or a held-out part of one.

    Attributes
    ----------
    scores
        Every metric, indexed by ``(image, method)``. A failed method has a row of NaN.
    ranking
        ``rank(scores)``.
    winner
        The first method of ``ranking``. `is_clear` says whether it is significantly better than all others.
    chosen
        The method that `recipe` runs, or None if no method is runnable.
    task, class_names
        The task, and in a class task the name of each label that has one.
    images, titles
        The names of the images, and the title of each method.
    fold_count
        The number of images or groups that were held out in turn.
    steps, channel
        The fitted settings or model of each runnable method, and the channel option that they were given.
    splittings
        In an instance task, the fitted watershed of each method that returns a foreground.
    trained_keys
        The trained models that competed, from the weakest to the strongest for the task.
    remarks
        By image, the conversions that were applied to the stored values of its ground truth.
    voters
        The three methods of the vote, or None if there is no vote.
    failures, missing, skipped
        Error messages: by ``(image, method)``; by method or plugin that could not be trained or loaded; by
        file that was left out.
    unusable
        The entries of ``skipped`` that were paired but could not be used.
    resumed
        The number of images that an earlier run had already segmented.
    input_paths
        The files that the study read, which `save` never overwrites.
    """

    def __repr__(self) -> str:
        return f"<Study: {self.verdict[0]}>"

    @property
    def verdict(self) -> list[str]:
        """The summary of the study as sentences, the most important first."""
        return build_summary(self)

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False) -> Path:
        """Write the tables, recipes and report to the directory ``folder``. Return the report's path."""
        return save_study(self, Path(folder), overwrite=overwrite)
