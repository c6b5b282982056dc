"""`load` and `Classifier`: decoding images, batching them for a backend, and its predictions."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from pestzoo._utils.devices import resolve_device, stack_images
from pestzoo._utils.errors import PestzooError, PhotoError, format_truncated_list
from pestzoo._utils.logging import format_option, log_info, on_command_line
from pestzoo.checkpoint.format import Checkpoint
from pestzoo.data.decoding.images import ImageSource, is_single_image, load_image, read_file_object
from pestzoo.data.label_matching import match_labels, suggest_label
from pestzoo.data.preprocessing import Preprocessing
from pestzoo.data.threads import map_with_prefetch
from pestzoo.inference.backends import create_backend
from pestzoo.inference.backends.base import BatchOutput, InferenceBackend
from pestzoo.inference.batching import MAX_STREAM_BATCH_SIZE, select_batch_size
from pestzoo.inference.exported_model import ExportedModel, open_model_or_export
from pestzoo.inference.heatmap import MAX_HEATMAP_PIXELS, Heatmap, draw_heatmap
from pestzoo.models.catalog import get_crop_model_name

# For each image, its resized uint8 pixels (3, H, W) or the error from reading it.
type _DecodedBatch = Sequence[Tensor | PhotoError]


@dataclass(frozen=True)
class Prediction:
    """The result for one image.

    Attributes:
        label: The most probable class, even if `unsure`.
        confidence: Its calibrated probability.
        unsure: The model abstains, because the confidence is low or the image is `unfamiliar`. Do
            not act on `label`.
        top_k: The most probable classes with their probabilities, in descending order.
        probabilities: The probability of every allowed class, in the model's order.
        unfamiliar: The image is out-of-distribution: so unlike the training images that
            `confidence` is meaningless.
        reason: Why the model abstains: "unfamiliar", "low confidence", or empty if it does not.
    """

    label: str
    confidence: float
    unsure: bool
    top_k: list[tuple[str, float]]
    probabilities: dict[str, float]
    unfamiliar: bool
    reason: str


class Classifier:
    """A trained model that classifies images. Create one with `pestzoo.load`.

    Attributes:
        labels: The class names, in the model's order.
        taxa: The scientific name of each label, for the model "pests".
        device: The device that the model runs on.
    """

    def __init__(
        self,
        source: Checkpoint | ExportedModel,
        device: str | torch.device | None,
        answer_share: float | None = None,
        *,
        target_accuracy: float | None = None,
        is_model_shared: bool = True,
        directory: Path | None = None,
        compile: bool = False,
    ) -> None:
        # The ready model to suggest adapting, until the first abstention has suggested it.
        self._model_to_adapt = get_crop_model_name(directory) if directory else None
        self.labels, self.taxa = source.labels, source.taxa
        self._preprocessing = Preprocessing(**source.preprocessing)
        self._backend: InferenceBackend
        if isinstance(source, ExportedModel):
            source.validate_options(device, answer_share, target_accuracy, compile=compile)
            self.device, self._backend = torch.device("cpu"), source.backend
        else:
            self.device = resolve_device(device)
            thresholds = source.calibration.select_thresholds(answer_share, target_accuracy)
            self._backend = create_backend(
                source, thresholds, self.device, is_model_shared=is_model_shared, compile=compile
            )

    @property
    def model(self) -> nn.Module:
        """The PyTorch model. Predictions follow changes to its weights, modules and hooks."""
        return self._backend.get_model()

    @model.setter
    def model(self, model: nn.Module) -> None:
        self._backend.set_model(model)

    @property
    def transform(self) -> Callable[[Image.Image], Tensor]:
        """The preprocessing from an RGB image to the model's normalized input (3, H, W)."""
        return self._preprocessing.create_transform()

    def predict(
        self,
        photos: ImageSource | Iterable[ImageSource],
        *,
        classes: Sequence[str] | None = None,
        top_k: int = 5,
        bgr: bool = False,
        batch_size: int | None = None,
    ) -> list[Prediction]:
        """Classify images.

        Args:
            photos: One image or an iterable of them, as paths, bytes, binary file objects, Pillow
                images or uint8 RGB arrays.
            classes: Predict only these classes, whose probabilities then sum to 1.
            top_k: The length of `Prediction.top_k`.
            bgr: The arrays are in OpenCV's channel order.
            batch_size: The number of images per forward pass. By default the fastest.

        Returns:
            One prediction per image, in order.

        Raises:
            PhotoError: An image cannot be read. `predict_each` continues instead.
            PestzooError: `classes` is empty or has a class that the model lacks, or `top_k` or
                `batch_size` is below 1.
        """
        predictions = []
        for result in self.predict_each(
            photos, classes=classes, top_k=top_k, bgr=bgr, batch_size=batch_size
        ):
            if isinstance(result, PhotoError):
                raise result
            predictions.append(result)
        return predictions

    def predict_each(
        self,
        photos: ImageSource | Iterable[ImageSource],
        *,
        classes: Sequence[str] | None = None,
        top_k: int = 5,
        bgr: bool = False,
        batch_size: int | None = None,
    ) -> Iterator[Prediction | PhotoError]:
        """Classify images lazily and continue past unreadable ones. The arguments are `predict`'s.

        Returns:
            An iterator with each image's prediction, or its `PhotoError`, in order.
        """
        if top_k < 1:
            raise PestzooError(f"top_k must be 1 or more, got {top_k}.")
        class_indices = self._resolve_class_indices(classes)
        batches = self._decode_batches(photos, bgr, batch_size)
        return self._predict_batches(batches, class_indices, top_k)

    def embed(
        self,
        photos: ImageSource | Iterable[ImageSource],
        *,
        bgr: bool = False,
        batch_size: int | None = None,
    ) -> np.ndarray:
        """Compute the features that the model's classifier layer receives.

        Args:
            photos: One image or an iterable of them, in the forms that `predict` takes.
            bgr: The arrays are in OpenCV's channel order.
            batch_size: The number of images per forward pass. By default the fastest.

        Returns:
            A float32 array (N, D) with one row per image.

        Raises:
            PhotoError: An image cannot be read.
        """
        embeddings = []
        for batch in self._decode_batches(photos, bgr, batch_size):
            if error := next((item for item in batch if isinstance(item, PhotoError)), None):
                raise error
            pixels = torch.stack([item for item in batch if isinstance(item, Tensor)])
            embeddings.append(self._backend.compute_embeddings(pixels).numpy())
        if not embeddings:  # Only a forward pass gives the width of the empty result.
            pixels = torch.zeros(1, *self._preprocessing.input_size, dtype=torch.uint8)
            return self._backend.compute_embeddings(pixels).numpy()[:0]
        return np.concatenate(embeddings)

    def heatmap(
        self, photo: ImageSource, label: str | None = None, *, bgr: bool = False
    ) -> Heatmap:
        """Show the regions of an image that are evidence for a class, by Grad-CAM.

        Args:
            photo: A path, bytes, a binary file object, a Pillow image or a uint8 RGB array.
            label: The class to show. By default the predicted one.
            bgr: The array is in OpenCV's channel order.

        Raises:
            PestzooError: The model does not end in a feature map, as a vision transformer does not.
        """
        photo = read_file_object(photo)  # A stream may be readable only once.
        image = load_image(photo, bgr=bgr, max_pixels=MAX_HEATMAP_PIXELS)
        if label is None:
            label = self.predict(photo, bgr=bgr)[0].label
        (class_index,) = self._resolve_class_indices([label])
        reduction_factor = max(1, min(image.size) // self._preprocessing.min_decode_size)
        pixels = self._preprocessing.resize(image.reduce(reduction_factor))
        attribution = self._backend.compute_attribution(pixels, class_index)
        return draw_heatmap(self.labels[class_index], attribution, image, self._preprocessing)

    @property
    def has_heatmaps(self) -> bool:
        """Whether `heatmap` works for this model."""
        return self._backend.supports_attribution

    def _resolve_class_indices(self, classes: Sequence[str] | None) -> list[int]:
        if classes is None:
            return list(range(len(self.labels)))
        requested = {classes} if isinstance(classes, str) else set(classes)
        if not requested:
            raise PestzooError("classes is empty. Name at least one class, or omit it.")
        matches = match_labels(requested, self.labels)
        if unknown := sorted(requested - matches.keys()):
            raise PestzooError(
                f"The model has no class {format_truncated_list(map(repr, unknown))}. It has "
                f"{format_truncated_list(self.labels, 10)}.{suggest_label(unknown[0], self.labels)}"
            )
        return sorted(map(self.labels.index, set(matches.values())))

    def _decode_batches(
        self, images: ImageSource | Iterable[ImageSource], bgr: bool, batch_size: int | None
    ) -> Iterator[_DecodedBatch]:
        if batch_size is None:
            batch_size = select_batch_size(self.device, self._preprocessing.input_size)
            if not isinstance(images, Sized):
                batch_size = min(batch_size, MAX_STREAM_BATCH_SIZE)
            batch_size = self._backend.fixed_batch_size or batch_size
        if batch_size < 1:
            raise PestzooError(f"batch_size must be 1 or more, got {batch_size}.")
        min_size = self._preprocessing.min_decode_size

        def decode_image(source: ImageSource) -> Tensor | PhotoError:
            try:
                image = load_image(source, bgr=bgr, min_decode_size=min_size)
            except PhotoError as error:
                return error.detached()
            return self._preprocessing.resize(image)

        sources: Any = [images] if is_single_image(images) else images
        # Reading a stream a whole batch ahead would delay its results.
        lookahead = batch_size if isinstance(images, Sized) else 1
        decoded = map_with_prefetch(decode_image, sources, None, _is_mutable, batch_size=lookahead)
        return batched(decoded, batch_size)

    def _predict_batches(
        self, batches: Iterable[_DecodedBatch], class_indices: list[int], top_k: int
    ) -> Iterator[Prediction | PhotoError]:
        predict_batch = self._backend.create_predictor(class_indices)
        labels = [self.labels[index] for index in class_indices]
        for batch in batches:
            predictions: Iterator[Prediction] = iter(())
            if pixels := [item for item in batch if isinstance(item, Tensor)]:
                output = predict_batch(stack_images(pixels, self.device))
                predictions = _create_predictions(output, labels, top_k)
            for item in batch:
                result = item if isinstance(item, PhotoError) else next(predictions)
                if self._model_to_adapt and isinstance(result, Prediction) and result.unsure:
                    _log_adaptation_hint(self._model_to_adapt)
                    self._model_to_adapt = None
                yield result


def _log_adaptation_hint(model: str) -> None:
    options = (format_option("model", model), format_option("out", "my-model"))
    command = f"pestzoo.finetune('my-field', {', '.join(options)})"
    if on_command_line.get():
        command = f"pestzoo train my-field {' '.join(options)}"
    log_info(
        "This model often abstains outside the fields that it was trained on. To adapt it to "
        f"yours, put five images of each class in my-field/CLASS/, and run: {command}"
    )


def _create_predictions(
    output: BatchOutput, labels: Sequence[str], top_k: int
) -> Iterator[Prediction]:
    for row, unsure, is_ood in zip(*(column.tolist() for column in output), strict=True):
        probabilities = dict(zip(labels, row, strict=True))
        ranking = sorted(probabilities.items(), key=lambda item: -item[1])[:top_k]
        label, confidence = ranking[0]
        reason = "unfamiliar" if is_ood else "low confidence" if unsure else ""
        yield Prediction(label, confidence, unsure, ranking, probabilities, is_ood, reason)


def _is_mutable(source: ImageSource) -> bool:
    """Return whether `source` must be decoded before its iterator advances.

    A camera loop may reuse its buffer, and a generator may close its image or file.
    """
    return not isinstance(source, str | os.PathLike | bytes)


def load(
    model: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    answer_share: float | None = None,
    target_accuracy: float | None = None,
    compile: bool = False,
) -> Classifier:
    """Load a trained model for prediction.

    Args:
        model: The directory that `finetune` wrote, a ready model such as "pests",
            "hf-hub:org/name" with an optional "@revision", or an ONNX file that `export` wrote.
            Such a file runs on the CPU with its own thresholds, and has no heatmaps or embeddings.
        device: A device such as "cpu" or "cuda:1". By default a GPU if there is one.
        answer_share: The coverage: the fraction of in-distribution images whose prediction is not
            `unsure`, from 0.5 to 0.999. By default 0.97, and 0.8 for "pests". The ready crop
            models default to stricter thresholds.
        target_accuracy: Instead of a coverage, the minimum accuracy of the predictions that are not
            unsure, such as 0.95. It selects the widest coverage that reached this on the
            validation images, allowing for their number.
        compile: Compile the model with `torch.compile` in the first `predict` calls. That takes a
            minute or more, and needs a C++ compiler, so use it in a long-running process.

    Raises:
        PestzooError: `model` cannot be found or read, `device` is unavailable, or `answer_share`
            or `target_accuracy` is out of range or cannot be reached.
    """
    # Weights that are created in inference mode cannot take part in Grad-CAM's backward pass.
    with torch.inference_mode(False):
        directory, source = open_model_or_export(model)
        return Classifier(
            source,
            device,
            answer_share,
            target_accuracy=target_accuracy,
            is_model_shared=False,
            directory=directory,
            compile=compile,
        )
