import math

import pytest
from support.recipes import prepared

import feedline

IMAGE = 262
COLOURS = {(255, 0, 0): "red", (0, 128, 0): "green", (0, 0, 255): "blue", (255, 255, 0): "yellow"}


@pytest.mark.filterwarnings("error::feedline.FeedlineWarning")
def test_each_conversation_has_its_own_image_and_a_placeholder_for_each_patch(tmp_path_factory):
    pictured = []
    for batch in feedline.load(prepared(tmp_path_factory) / "vision.yaml"):
        assert (batch["labels"][batch["input_ids"] == IMAGE] == -100).all()
        for row, images in enumerate(batch["image"]):
            segments = batch["segment_ids"][row]
            assert len(images) == segments.max()
            for number, image in enumerate(images, 1):
                ids = batch["input_ids"][row][segments == number].tolist()
                pictured.append(image is not None)
                assert ids.count(IMAGE) == 16 * pictured[-1]
                if pictured[-1]:
                    middle = image[:, 16, 16].tolist()
                    nearest = min(COLOURS, key=lambda colour: math.dist(colour, middle))
                    assert image.shape == (3, 32, 32)
                    assert COLOURS[nearest].encode() in bytes(each for each in ids if each < 256)
    assert (len(pictured), sum(pictured)) == (120, 96)
