"""The images of a training run as uint8 tensors: decoding, resizing and caching."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from PIL import Image
from torch import Tensor

from pestzoo._utils.resources import count_local_processes, get_free_memory
from pestzoo.data.decoding.images import load_image
from pestzoo.data.perturbation import perturb_image
from pestzoo.data.preprocessing import Preprocessing
from pestzoo.data.records import Record
from pestzoo.data.threads import map_with_prefetch

# The fraction of the free memory in which a machine's processes keep resized images.
CACHE_MEMORY_FRACTION = 0.25
# The maximum side of an image that is perturbed. With padding it must fit in a JPEG file.
MAX_VIEW_SIDE = 16384

type Resize = Callable[[Image.Image], Tensor]
type CacheEntries = dict[tuple[Record, Resize], Tensor]


def compute_cache_bytes(free_bytes: int) -> int:
    """Return the capacity of this process's cache, on a machine with `free_bytes` of memory."""
    return int(CACHE_MEMORY_FRACTION * free_bytes) // count_local_processes()


class ImageDataset:
    """Decodes records to uint8 tensors (3, H, W) in worker threads, with a bounded cache.

    Args:
        records: The run's records, each with its split.
        labels: The class names, in the order of the model's logits.
        preprocessing: The model's preprocessing.
        view_count: The number of perturbed views of each training image.
        workers: The number of decoding threads. The results do not depend on it.

    Attributes:
        train_records: The records of the training split.
        val_records: The records of the validation split.
        view_records: The perturbed views of `train_records`.
    """

    def __init__(
        self,
        records: Sequence[Record],
        labels: Sequence[str],
        preprocessing: Preprocessing,
        *,
        view_count: int = 0,
        workers: int | None = None,
    ) -> None:
        self.labels, self.preprocessing, self._workers = labels, preprocessing, workers
        self.train_records = [record for record in records if record.split == "train"]
        self.val_records = [record for record in records if record.split == "val"]
        self.view_records = [
            replace(record, view=view)
            for view in range(1, view_count + 1)
            for record in self.train_records
        ]
        self._class_indices = {label: index for index, label in enumerate(labels)}
        self._resize = preprocessing.create_transform(normalize=False)
        self._cache: CacheEntries = {}
        self._free_cache_bytes = compute_cache_bytes(get_free_memory())
        self._reserved_views: dict[Record, list[Record]] = defaultdict(list)

    def copy_with_preprocessing(self, preprocessing: Preprocessing) -> ImageDataset:
        """Return the same records with another model's `preprocessing`, and an empty cache."""
        records = [*self.train_records, *self.val_records]
        return ImageDataset(records, self.labels, preprocessing, workers=self._workers)

    def get_targets(self, records: Iterable[Record]) -> list[int]:
        """Return the class index of each of `records`."""
        return [self._class_indices[record.label] for record in records]

    def mark_for_caching(self, records: Iterable[Record]) -> None:
        """Cache `records`, resized as for prediction, whenever their file is cached anyway."""
        for record in records:
            self._reserved_views[replace(record, view=0)].append(record)

    def iter_images(
        self,
        records: Sequence[Record],
        *,
        cache: bool,
        batch_size: int = 1,
        resize: Resize | None = None,
    ) -> Iterator[Tensor]:
        """Yield the uint8 pixels (3, H, W) of `records`, in order.

        Args:
            records: The images to load.
            cache: Add them to the cache. It is read in either case.
            batch_size: The number of images that the caller takes at a time.
            resize: The conversion of a decoded image. The default is that of prediction.
        """
        resize = resize or self._resize

        def load_entries(record: Record) -> CacheEntries:
            if (pixels := self._cache.get((record, resize))) is not None:  # A repeated record.
                return {(record, resize): pixels}
            return self._decode(record, resize, cache)

        # Handing a cached image to a thread would take longer than a GPU needs to train on it.
        cached_images = [self._cache.get((record, resize)) for record in records]
        uncached = (r for r, pixels in zip(records, cached_images, strict=True) if pixels is None)
        decoded = map_with_prefetch(load_entries, uncached, self._workers, batch_size=batch_size)
        for record, pixels in zip(records, cached_images, strict=True):
            if pixels is None:
                entries = next(decoded)
                pixels = entries[record, resize]
                if cache:
                    self._add_to_cache(entries)
            yield pixels

    def _add_to_cache(self, entries: CacheEntries) -> None:
        for key, pixels in entries.items():
            if pixels.nbytes <= self._free_cache_bytes and key not in self._cache:
                self._cache[key] = pixels
                self._free_cache_bytes -= pixels.nbytes

    def _decode(self, record: Record, resize: Resize, cache: bool) -> CacheEntries:
        """Decode a file once, for `record` and for the reserved views that the cache lacks."""
        image = load_image(record.path, min_decode_size=self.preprocessing.min_decode_size)
        pixels = resize(self._create_view(image, record))
        entries = {(record, resize): pixels}
        if cache and self._free_cache_bytes >= pixels.nbytes:
            for view in self._reserved_views.get(record, ()):
                if (view, self._resize) not in self._cache:
                    entries[view, self._resize] = self._resize(self._create_view(image, view))
        return entries

    def _create_view(self, image: Image.Image, record: Record) -> Image.Image:
        if not record.view:
            return image
        # Perturbing a reduced image is faster.
        factor = min(image.size) // max(self.preprocessing.input_size[1:])
        reduced = image.reduce(max(factor, math.ceil(max(image.size) / MAX_VIEW_SIDE)))
        return perturb_image(reduced, f"{record.digest}/{record.view}")
