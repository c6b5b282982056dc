"""`Classifier`: the image sources that it takes, and the predictions that it returns."""

import io
import os
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import pestzoo
from pestzoo import PestzooError, PhotoError
from pestzoo.data.preprocessing import Preprocessing
from tests.support import COLORS, OUT_OF_MEMORY, make_noisy_image, make_textured_image

RED, GREEN, BLUE = (make_noisy_image(color) for color in COLORS.values())


@pytest.fixture
def classifier(shared_run):
    return pestzoo.load(shared_run)


def get_labels(predictions):
    return [prediction.label for prediction in predictions]


def set_constant_output(classifier, probabilities):
    """Make `classifier` predict `probabilities` for every image, with a threshold of 0.25."""
    head, backend = classifier.model[-1], classifier._backend
    head.weight.data.zero_()
    head.bias.data.copy_(torch.tensor(probabilities).log() * backend._calibration.temperature)
    backend.thresholds = backend.thresholds._replace(confidence=0.25)


def test_predict_keeps_order_of_mixed_sources_and_sizes(classifier, shared_images):
    elongated_image = make_noisy_image(COLORS["green"], size=(20, 80))
    path = shared_images / "blue/0.png"
    sources = [path, elongated_image, Image.fromarray(RED), path.read_bytes(), str(path)]
    expected = ["blue", "green", "red", "blue", "blue"]
    assert get_labels(classifier.predict(sources, batch_size=2)) == expected


def test_predict_accepts_one_array_a_stack_and_an_empty_list(classifier):
    assert get_labels(classifier.predict(RED)) == ["red"]
    assert get_labels(classifier.predict(RED, bgr=True)) == ["blue"]
    assert get_labels(classifier.predict(np.stack([BLUE, GREEN]))) == ["blue", "green"]
    assert classifier.predict([]) == []


def test_predict_accepts_a_generator_that_reuses_its_buffer(classifier):
    def generate_images():
        buffer = np.zeros_like(RED)
        for image in [RED, GREEN, BLUE] * 10:
            buffer[:] = image
            yield buffer

    assert get_labels(classifier.predict(generate_images())) == list(COLORS) * 10


def test_prediction_has_label_confidence_and_probabilities(classifier):
    set_constant_output(classifier, [0.1, 0.6, 0.3])
    (prediction,) = classifier.predict([RED], top_k=2)
    assert (prediction.label, prediction.unsure) == ("green", False)
    assert prediction.confidence == pytest.approx(0.6)
    assert prediction.top_k == [("green", pytest.approx(0.6)), ("red", pytest.approx(0.3))]
    assert prediction.probabilities == pytest.approx({"blue": 0.1, "green": 0.6, "red": 0.3})


def test_predict_is_unsure_if_classes_exclude_the_best_class(classifier):
    set_constant_output(classifier, [0.1, 0.6, 0.3])
    (prediction,) = classifier.predict([RED], classes=["red", "blue"])
    assert prediction.probabilities == pytest.approx({"blue": 0.25, "red": 0.75})
    assert (prediction.label, prediction.unsure) == ("red", True)


def test_predict_rejects_unknown_or_empty_classes(classifier):
    with pytest.raises(PestzooError, match=r"no class 'gren'.*mean 'green'"):
        classifier.predict([RED], classes=["gren"])
    with pytest.raises(PestzooError, match="classes is empty"):
        classifier.predict([RED], classes=[])


def test_unreadable_image_raises_in_predict_and_is_yielded_by_predict_each(classifier):
    with pytest.raises(PhotoError, match=r"nowhere\.jpg"):
        classifier.predict([RED, "nowhere.jpg"])
    with pytest.raises(PhotoError, match="NoneType"):
        classifier.predict(None)  # OpenCV returns None for a missing file.
    first, error, last = classifier.predict_each([RED, b"", BLUE], batch_size=1)
    assert (first.label, type(error), last.label) == ("red", PhotoError, "blue")


def test_reduced_jpeg_decoding_matches_timm_preprocessing(shared_run, tmp_path, monkeypatch):
    def record_resize(preprocessing, image):
        decoded_images.append(image)
        return resize(preprocessing, image)

    tiles = [[make_textured_image(8 * row + column) for column in range(8)] for row in range(8)]
    Image.fromarray(np.vstack(list(map(np.hstack, tiles)))).save(tmp_path / "large.jpg", quality=90)
    classifier, decoded_images = pestzoo.load(shared_run, device="cpu"), []
    resize, transform = Preprocessing.resize, classifier.transform
    monkeypatch.setattr(Preprocessing, "resize", record_resize)
    classifier.predict([tmp_path / "large.jpg", Image.open(tmp_path / "large.jpg")])
    reduced, full = sorted(decoded_images, key=lambda image: image.size)
    assert (reduced.size, full.size) == ((160, 120), (1280, 960))
    pixel_errors = (transform(reduced) - transform(full)).abs() * 0.229 * 255
    assert pixel_errors.mean() < 0.5
    assert pixel_errors.max() < 4
    preprocessing = classifier._preprocessing
    (model_input,) = preprocessing.normalize(preprocessing.resize(full)[None])
    assert model_input.equal(transform(full))


@pytest.mark.parametrize("exhaust_memory", OUT_OF_MEMORY.values(), ids=OUT_OF_MEMORY)
def test_out_of_memory_error_suggests_the_cpu(exhaust_memory, classifier):
    classifier.model.register_forward_pre_hook(lambda *_: exhaust_memory())
    with pytest.raises(PestzooError, match=r"out of memory.*device='cpu'"):
        classifier.predict([RED, BLUE])


def test_predict_rejects_non_finite_logits(classifier):
    classifier.model[0].weight.data.fill_(3e38)
    with pytest.raises(PestzooError, match="not finite"):
        classifier.predict([RED])


def write_stream(stream, content):
    """Return `stream`, positioned at the end of `content`."""
    stream.write(content)
    return stream


def create_upload(stream):
    """Return an object like Starlette's `UploadFile`, whose own `read` is a coroutine."""

    async def read():
        return stream.read()

    return SimpleNamespace(file=stream, read=read)


def open_pipe(content):
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, content)
    os.close(write_descriptor)
    return os.fdopen(read_descriptor, "rb")


SOURCES = {
    "BytesIO": io.BytesIO,
    "BytesIO at its end": lambda content: write_stream(io.BytesIO(), content),
    "spooled file": lambda content: write_stream(tempfile.SpooledTemporaryFile(), content),  # noqa: SIM115
    "named file": lambda content: write_stream(tempfile.NamedTemporaryFile(), content),  # noqa: SIM115
    "upload": lambda content: create_upload(write_stream(io.BytesIO(), content)),
    "read only": lambda content: SimpleNamespace(read=io.BytesIO(content).read),
    "pipe": open_pipe,
    "bytearray": bytearray,
    "memoryview": memoryview,
}


@pytest.mark.parametrize("create_source", SOURCES.values(), ids=SOURCES)
def test_classifier_reads_file_objects_and_buffers(create_source, classifier):
    image = Image.fromarray(RED).crop((0, 0, 24, 24))
    image.save(file := io.BytesIO(), "PNG")
    sources = [create_source(file.getvalue()) for _ in range(5)]
    assert classifier.predict(sources[0]) == classifier.predict(image)
    assert classifier.predict(sources[1:3]) == classifier.predict([image, image])
    assert np.array_equal(classifier.embed(sources[3]), classifier.embed(image))
    assert classifier.heatmap(sources[4]).image == classifier.heatmap(image).image


def test_predict_leaves_a_file_open_at_its_position(classifier, shared_images):
    with (shared_images / "red/0.png").open("rb") as file:
        file.seek(7)
        assert get_labels(classifier.predict([file] * 8)) == ["red"] * 8
        assert file.tell() == 7


def test_predict_reads_a_file_before_its_generator_closes_it(classifier, shared_images):
    def open_files():
        for color in COLORS:
            with (shared_images / color / "0.png").open("rb") as file:
                yield file

    assert get_labels(classifier.predict(open_files())) == list(COLORS)


def test_predict_each_names_a_text_mode_or_closed_file(classifier, shared_images):
    with (shared_images / "red/0.png").open("rb") as closed_file:
        pass
    with (shared_images / "red/0.png").open(encoding="utf-8") as text_file:
        text_error, closed_error = classifier.predict_each([text_file, closed_file])
    assert "text mode" in str(text_error)
    assert "closed file" in str(closed_error)


def test_classifier_follows_replaced_modules(classifier):
    def compute_outputs():
        (prediction,) = classifier.predict(RED)
        heatmap = classifier.heatmap(RED, "red")
        return prediction, classifier.embed(RED).tolist(), heatmap.weights.tolist()

    expected, model = compute_outputs(), classifier.model
    state = model.state_dict()
    model[1], model[-1] = torch.nn.ReLU(), torch.nn.Linear(16, 3, device=classifier.device)
    model.load_state_dict(state)
    assert compute_outputs() == expected


def test_classifier_iterates_a_source_that_has_a_read_method(classifier):
    class Camera:
        def read(self):
            return True, make_noisy_image(COLORS["red"])

        def __iter__(self):
            return (self.read()[1] for _ in range(2))

    assert get_labels(classifier.predict(Camera())) == ["red", "red"]
