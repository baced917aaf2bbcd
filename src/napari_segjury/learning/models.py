"""The trained model classes. A recipe discriminates them by `kind`, and the method registry by `key`."""

from collections.abc import Mapping

from .dino_classifier import DinoClassifier
from .multiclass_classifier import MulticlassClassifier
from .pixel_classifier import PixelClassifier
from .tuned_pipeline import TunedPipeline
from .unet.model import UNet

TrainedModel = TunedPipeline | PixelClassifier | DinoClassifier | MulticlassClassifier | UNet

MODEL_CLASSES: Mapping[str, type[TunedPipeline | PixelClassifier | DinoClassifier | UNet]] = {
    model_class.key: model_class for model_class in (TunedPipeline, PixelClassifier, DinoClassifier, UNet)
}
"""The class for each key of `TRAINED_SPECS`, in ascending order of training time.

In a class task, the two classifiers fit a `MulticlassClassifier`.
"""
