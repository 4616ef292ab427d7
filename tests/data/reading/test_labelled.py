"""Tags, lists of labels, numbers and images are read from every format that may hold them."""

import shutil

import datasets
import numpy as np
import pytest
import transformers as tf
from PIL import Image

from tests.tasks.jobs import picture, write
from truetune.data.overlap import overlap
from truetune.data.reading.columns import Columns
from truetune.data.reading.scan import read_examples
from truetune.data.reading.sources import Source
from truetune.data.tokenization.image_encoder import ImageEncoder
from truetune.data.tokenization.token_store import TokenStore
from truetune.data.tokenization.tokenize import Encoding, tokenize
from truetune.errors import InputError
from truetune.tasks.registry import task_named

IMAGES = Columns(label_kind="images")


def table(folder, text, **flags):
    (path := folder / "data.csv").write_text(text)
    return list(read_examples(Source(path), Columns(**flags)).items)


def images(path, skips=False, **options):
    return read_examples(Source(path, holds_images=True, **options), IMAGES, skips)


def store_of(examples):
    encoding = Encoding(None, 1, ["cat", "train"])
    return TokenStore.of(tokenize(examples, task_named("image_classification"), encoding))


@pytest.fixture
def encoder():
    return ImageEncoder(tf.ViTImageProcessorPil(size={"height": 8, "width": 8}), "the model")


@pytest.fixture
def tree(tmp_path):
    """One class has the name of a split."""
    names = ["train/cat/0.png", "train/cat/1.JPG", "train/train/0.png", "test/cat/0.png"]
    for seed, name in enumerate(names):
        (path := tmp_path / "pets" / name).parent.mkdir(parents=True, exist_ok=True)
        picture(seed).save(path)
    (tmp_path / "pets/notes.txt").write_text("Four pictures.")
    return tmp_path / "pets"


def test_a_list_in_a_table_may_be_json_pandas_numpy_or_separated(tmp_path):
    rows = [
        '"[""a"", ""[""]","[""X"", ""O""]"',
        "\"['a', '[']\",\"['X', 'O']\"",
        "['a' '['],['X' 'O']",
    ]
    found = table(tmp_path, "\n".join(["tokens,tags", *rows, "a [,X O"]))
    assert [(each.words, each.labels) for each in found] == [(("a", "["), ("X", "O"))] * 4
    rows = ["text,labels", "t,a; b c", 't,"a,b c"', "t,['a' 'b c']", "t,", "t,[]", "t,1.0"]
    found = table(tmp_path, "\n".join(rows), label_kind="multi_labelled")
    assert [each.labels for each in found] == [("a", "b c")] * 3 + [(), (), ("1",)]
    found = table(tmp_path, "text,A b,c\nt,1,0\nt,0.0,TRUE", label_columns=("A b", "c"))
    assert [each.labels for each in found] == [("A b",), ("c",)]
    assert table(tmp_path, "text,tokens,tags\nt,1,x")[0].target == "t"


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ("tokens,tags\na b,O", None, "line 2: .* 1 tags for 2 words"),
        ('text,labels\nt,"[0, 1, 0]"', "multi_labelled", "names a label twice"),
        ("text,labels\nt,[a", "multi_labelled", "is no list"),
        ("text,score\nt,1\nt,nan", "scored", "line 3: .* is no number"),
        ("text,score\nt,1e30", "scored", "larger unit"),
    ],
)
def test_a_bad_cell_is_named(tmp_path, text, kind, message):
    with pytest.raises(InputError, match=message):
        table(tmp_path, text, label_kind=kind)


def test_parquet_names_its_tags_and_may_hold_its_images(tmp_path, tree):
    tags = datasets.List(datasets.ClassLabel(names=["O", "B-x"]))
    data = datasets.Dataset.from_dict({"tokens": [["a", "b"]], "ner_tags": [[1, 0]]})
    data.cast_column("ner_tags", tags).to_parquet(path := tmp_path / "data.parquet")
    found = read_examples(Source(path), Columns())
    assert ([each.labels for each in found.items], found.classes) == ([("B-x", "O")], ("O", "B-x"))
    held = {"bytes": (tree / "test/cat/0.png").read_bytes(), "path": None}
    datasets.Dataset.from_dict({"img": [held], "label": ["cat"]}).to_parquet(path)
    assert store_of(images(path)).fingerprint == store_of(images(tree, held_out=True)).fingerprint


def test_the_fingerprint_follows_the_images_and_not_their_place(tmp_path, tree, encoder):
    store, found = store_of(images(tree)), list(images(tree).items)
    assert [each.target for each in found] == ["cat", "cat", "train"]
    rows = [{"path": f"pets/{each.prompt}", "label": each.target} for each in found]
    archives = [shutil.make_archive(tree, kind, tmp_path, "pets") for kind in ("zip", "gztar")]
    for path in (tree / "train", write(tmp_path / "data.jsonl", rows), *archives):
        other = store_of(images(tmp_path / path))
        assert other.fingerprint == store.fingerprint
        assert encoder.loaded(other[2]) == encoder.loaded(store[2])
    assert overlap(images(tree, held_out=True).items, found, True, False) is None
    shutil.copy(tree / "test/cat/0.png", tree / "train/train/0.png")
    assert "same content" in overlap(images(tree, held_out=True).items, found, True, False)
    assert store_of(images(tree)).fingerprint != store.fingerprint
    with pytest.raises(InputError, match="has changed since it was checked"):
        encoder.loaded(store[2])


@pytest.mark.parametrize(
    ("added", "message"),
    [("cat/9.png", "not in a class folder of a split"), ("old/train/cat/9.png", "side by side")],
)
def test_an_image_that_would_change_how_the_others_are_read_is_refused(tree, added, message):
    (tree / added).parent.mkdir(parents=True)
    picture(9).save(tree / added)
    with pytest.raises(InputError, match=message):
        images(tree)


def test_a_broken_image_is_named_or_skipped(tree):
    (broken := tree / "train/cat/1.JPG").write_bytes(broken.read_bytes()[:-200])
    with pytest.raises(InputError, match=r"cat/1\.JPG.* is damaged.*--skip_bad_records"):
        store_of(images(tree))
    assert len(store_of(images(tree, skips=True))) == 2


def test_an_image_gives_the_pixels_of_its_upright_rgb_copy(tmp_path, encoder):
    colour, exif, tiny = picture(0), Image.Exif(), picture(1, (3, 1))
    grey, exif[274] = colour.convert("L"), 6
    cases = [
        (colour.transpose(Image.Transpose.ROTATE_90), {"exif": exif}, colour),
        (colour.convert("RGBA"), {}, colour),
        (grey, {}, grey),
        (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), {}, grey),
        (tiny, {}, tiny.resize((8, 8), Image.Resampling.BILINEAR)),
    ]
    (folder := tmp_path / "cat").mkdir()
    for number, (image, options, _) in enumerate(cases):
        image.save(folder / f"{number}.png", **options)
    for example, (*_, upright) in zip(store_of(images(tmp_path)), cases, strict=True):
        expected = encoder.processor(upright.convert("RGB"))["pixel_values"][0]
        np.testing.assert_allclose(encoder.loaded(example).arrays["pixel_values"], expected)
