import os
import shutil
import tracemalloc

import pytest
from support.damage import capped, read, refusal, survives
from support.helpers import chain

import feedline
from feedline.formats.lists import image_lists
from feedline.testing import check_stage

TREE = ["cat/2.jpg", "cat/10.JPG", "cat/more/é 1.png", "dog/1.jpeg"]


def tree(root, paths=TREE):
    """Write files that hold their own paths."""
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(path)
    return root


def pairs(path, **options):
    return [(row["image"].decode(), row["label"]) for row in read("image_folder", path, **options)]


@pytest.fixture
def settled(monkeypatch):
    """Trust the times of folders at once, as those of older ones are."""
    monkeypatch.setattr(image_lists, "_SETTLED_NS", 0)


def test_classes_are_numbered_by_sorted_name_and_other_files_are_left_out(tmp_path):
    others = ["cat/._2.jpg", "cat/Thumbs.db", "cat/3.jpg~", ".git/a.jpg", "__MACOSX/cat/2.jpg"]
    tree(tmp_path, [*TREE, *others, "README.md", "cow/notes.txt", "Zebra/1.bmp"])
    assert pairs(tmp_path) == [("Zebra/1.bmp", 0), *zip(TREE, [1, 1, 1, 3], strict=True)]
    check_stage("image_folder", {"path": str(tmp_path), "shuffle": True})


def test_numbered_classes_are_sorted_as_torchvision_does(tmp_path):
    tree(tmp_path, ["1/a.jpg", "2/a.jpg", "10/a.jpg"])
    assert pairs(tmp_path) == [("1/a.jpg", 0), ("2/a.jpg", 2), ("10/a.jpg", 1)]


def test_classes_pins_the_labels_and_refuses_any_other_class(tmp_path):
    tree(tmp_path)
    assert [label for _, label in pairs(tmp_path, classes=["dog", "ox", "cat"])] == [2, 2, 2, 0]
    assert [label for _, label in pairs(tmp_path, classes={"cat": 7, "dog": 7})] == [7] * 4
    assert 'class "dog", which is not in' in refusal("image_folder", tmp_path, classes=["cat"])


def test_several_folders_share_one_label_map(tmp_path):
    tree(tmp_path, ["a/cat/1.jpg", "a/dog/1.jpg", "b/bee/1.jpg", "b/dog/1.jpg"])
    expected = [("a/cat/1.jpg", 1), ("a/dog/1.jpg", 2), ("b/bee/1.jpg", 0), ("b/dog/1.jpg", 2)]
    for path in ["*", "{a,b}", "*/*", "*/*/*.jpg", "**/*.jpg"]:
        assert pairs(tmp_path / path) == expected, path
    assert pairs(tmp_path / "a/dog") == pairs(tmp_path / "a/dog/1.jpg") == [("a/dog/1.jpg", 0)]


def test_an_image_outside_every_class_is_a_bad_row(tmp_path):
    tree(tmp_path, [*TREE, "stray.jpg"])
    assert "stray.jpg: the image is next to" in refusal("image_folder", tmp_path)
    assert len(pairs(tmp_path, runner={"on_error": "skip"})) == 4


def test_a_wrong_folder_is_explained(tmp_path):
    tree(tmp_path, ["train/cat/notes.txt"])
    assert "holds no images" in refusal("image_folder", tmp_path / "train")
    assert 'did you mean "train"' in refusal("image_folder", tmp_path / "trian")


def test_links_are_followed_but_not_in_circles(tmp_path):
    tree(tmp_path, ["elsewhere/1.jpg", "root/dog/1.jpg"])
    (tmp_path / "root/cat").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "root/dog/up").symlink_to(tmp_path / "root")
    assert pairs(tmp_path / "root") == [("elsewhere/1.jpg", 0), ("root/dog/1.jpg", 1)]


def test_a_name_that_is_not_utf8_is_read(tmp_path):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat" / os.fsdecode(b"caf\xe9.jpg")).write_text("x")
    assert pairs(tmp_path) == [("x", 0)]


def test_a_tree_is_listed_again_only_when_a_folder_changes(tmp_path, settled, monkeypatch):
    tree(tmp_path)
    first, listed, scandir = pairs(tmp_path), [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(str(path)) or scandir(path))
    assert pairs(tmp_path) == first
    assert not [path for path in listed if path.startswith(str(tmp_path))]
    tree(tmp_path, ["cat/more/new.jpg"])
    assert sorted(pairs(tmp_path)) == sorted([*first, ("cat/more/new.jpg", 0)])


def test_a_lost_index_is_built_again(tmp_path, settled, cache):
    first = pairs(tree(tmp_path))
    shutil.rmtree(next(cache.glob("indexes*")))
    assert pairs(tmp_path) == first


def test_a_state_follows_a_moved_tree_but_not_one_with_other_files(tmp_path):
    a, moved, other = (
        feedline.load(chain({"type": "image_folder", "path": str(tree(tmp_path / name, paths))}))
        for name, paths in [("a", TREE), ("moved", TREE), ("other", [*TREE[:3], "dog/2.jpg"])]
    )
    moved.load_state_dict(a.state_dict())
    with pytest.raises(feedline.StateError):
        other.load_state_dict(a.state_dict())


def test_no_string_is_held_for_each_file(tmp_path):
    pairs(tree(tmp_path / "warm"))
    tree(tmp_path / "many", [f"{at % 5}/{at}.jpg" for at in range(5000)])
    tracemalloc.start()
    try:
        loader = feedline.load(chain({"type": "image_folder", "path": str(tmp_path / "many")}))
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert len(loader) == 5000 and held < 32 * 5000


def test_a_missing_or_huge_image_is_a_bad_sample_that_is_named(tmp_path):
    tree(tmp_path)
    (tmp_path / "dog/2.jpg").symlink_to(tmp_path / "nowhere")
    assert f"{tmp_path}/dog/2.jpg is missing" in refusal("image_folder", tmp_path)
    found = read("image_folder", tmp_path, runner={"on_error": "skip"})
    assert [row["is_filler"] for row in found] == [False] * 4 + [True]
    os.truncate(tmp_path / "cat/2.jpg", 1 << 32)
    with capped():
        assert "cat/2.jpg): the image is over 256 MiB" in refusal("image_folder", tmp_path)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("dog/1.jpeg 7\ncat/more/é 1.png 3\n", "utf-8"),
        ("dog/1.jpeg\t7\r\n\r\n  ./cat/more/é 1.png \t 3 ", "utf-8-sig"),
        ("7,dog/1.jpeg\n3e+00,cat/more/é 1.png", "utf-8"),
        (",Label,,file,note\n0,7,,dog/1.jpeg,\n1,3,,cat/more/é 1.png,x", "utf-8"),
        ("path,label\ndog/1.jpeg,7\ncat/more/é 1.png, 3\n,\n", "utf-16"),
        ('Pets;;\n"file";"class";\n"dog\\1.jpeg";"7";\n"cat/more/é 1.png";3.0;\n', "utf-8"),
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    (tree(tmp_path) / "train.txt").write_bytes(text.encode(encoding))
    assert pairs(tmp_path / "train.txt") == [("dog/1.jpeg", 7), ("cat/more/é 1.png", 3)]


def test_a_lists_labels_may_be_names(tmp_path):
    (path := tree(tmp_path) / "a.txt").write_text("dog/1.jpeg guide dog\ncat/2.jpg cat\n")
    assert pairs(path) == [("dog/1.jpeg", 1), ("cat/2.jpg", 0)]
    assert pairs(path, classes=["guide dog", "cat"]) == [("dog/1.jpeg", 0), ("cat/2.jpg", 1)]


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("cat/2.jpg", "line 2: a line must"),
        ("cat/2.jpg 1 2", "line 2: a line must"),
        ("cat/2.jpg 0.5", 'the label "0.5"'),
        ("cat/2.jpg N/A", 'the label "N/A"'),
        ("x" * 10**6 + ".jpg 1", "line 2: a line must"),
    ],
    ids=lambda value: value[:20],
)
@pytest.mark.parametrize("separator", " ,")
def test_a_line_that_is_not_a_path_and_a_label_is_refused(tmp_path, line, told, separator):
    (path := tree(tmp_path) / "a.txt").write_text(f"dog/1.jpeg 0\n{line}\n".replace(" ", separator))
    assert told in refusal("image_folder", path)


@pytest.mark.parametrize(
    ("text", "told"),
    [("", "names no images"), ("id,path,kind\n5,dog/1.jpeg,0", 'call one of them "label"')],
)
def test_a_list_with_no_clear_labels_is_refused(tmp_path, text, told):
    (path := tree(tmp_path) / "a.csv").write_text(text)
    assert told in refusal("image_folder", path)


def test_a_lists_paths_start_beside_it_above_it_or_at_base(tmp_path):
    tree(tmp_path, ["images/a.jpg", "lists/meta/notes.txt"])
    (path := tmp_path / "lists/meta/a.txt").write_text(f"images/a.jpg 1\n{tmp_path}/images/a.jpg 2")
    assert pairs(path) == [("images/a.jpg", 1), ("images/a.jpg", 2)]
    path.write_text("a.jpg 1")
    assert "Set `base`" in refusal("image_folder", path)
    assert pairs(path, base=str(tmp_path / "images")) == [("images/a.jpg", 1)]


def test_mutated_lists_are_read_or_refused(tmp_path):
    data = 'path,label\ndog/1.jpeg,7\n"cat/more/é 1.png", 3\n'.encode()
    survives("image_folder", tree(tmp_path) / "a.txt", tmp_path / "a.txt", data)


def test_the_public_sample_gives_its_known_answers(samples):
    folder = samples / "imagefolder"
    assert read("image_folder", folder) == [
        {"image": (folder / name / f"{at}.jpg").read_bytes(), "label": label}
        for label, name in enumerate(["cat", "dog"])
        for at in (1, 2, 3)
    ]


def test_a_list_of_numbers_may_have_its_classes_named(tmp_path):
    (listed := tree(tmp_path) / "list.txt").write_text("dog/1.jpeg 1\ncat/2.jpg 0\n")
    assert pairs(listed, classes=["cat", "dog"]) == [("dog/1.jpeg", 1), ("cat/2.jpg", 0)]
    assert 'class "1", which is not in' in refusal("image_folder", listed, classes=["cat"])


def test_images_can_be_filtered_by_the_size_of_their_files(tmp_path):
    found = read("image_folder", tree(tmp_path), {"type": "filter", "field": "image", "max": 9})
    assert found == [{"image": b"cat/2.jpg", "label": 0}]
