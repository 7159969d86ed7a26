import gzip
import unicodedata

import pytest

from examples.corpus import InputError, read_text, read_texts, split_blocks

TEXT = "Café au lait\n\n  “naïve” 漢字 🙂\nThe end"
SAVED_AS = {
    "clean": TEXT.encode(),
    "final newline": f"{TEXT}\n".encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "decomposed accents": unicodedata.normalize("NFD", TEXT).encode(),
    "joined files": TEXT[:5].encode("utf-8-sig") + TEXT[5:].encode("utf-8-sig"),
    "utf-16 with crlf": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": f"\ufeff{TEXT}".encode("utf-16-be"),
    "utf-16 without bom": TEXT.encode("utf-16-le"),
    "utf-32": TEXT.encode("utf-32"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_text_is_the_same_however_it_was_saved(tmp_path, form):
    path = tmp_path / "text.txt"
    path.write_bytes(SAVED_AS[form])
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        ("\ufeff \r\n".encode(), "is empty"),
        ("one\nCafé au lait".encode("cp1252"), "line 2: not valid utf-8"),
        (TEXT.encode("utf-16")[:-1], "not valid utf-16"),
        (gzip.compress(b"text", mtime=0), "not valid utf-8"),
        (b"data\0\0\0\1", "zero bytes"),
    ],
)
def test_an_unusable_file_is_named_in_one_line(tmp_path, content, reason):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=reason) as caught:
        read_text(path)
    assert str(path) in str(caught.value)
    assert "\n" not in str(caught.value)


def test_files_are_joined_in_order(tmp_path):
    for name in "ba":
        (tmp_path / name).write_text(f"{name}\n")
    assert read_texts([tmp_path / "b", tmp_path / "a"]) == "b\n\na"


def test_the_default_text_repeats_no_paragraph():
    paragraphs = [paragraph for paragraph in read_texts([]).split("\n\n") if paragraph]
    assert len(paragraphs) == len(set(paragraphs)) > 1000


@pytest.mark.parametrize("ranks", [1, 2, 3, 20])
@pytest.mark.parametrize("count", [40, 1000])
def test_held_out_blocks_divide_evenly_and_are_never_trained_on(ranks, count):
    train, held_out = split_blocks(range(count * 4 + 3), context=4, ranks=ranks)
    assert len(train) >= len(held_out) > 0
    assert len(held_out) % ranks == 0
    assert train.flatten().tolist() + held_out.flatten().tolist() == list(range(count * 4))


def test_too_little_text_is_refused():
    with pytest.raises(InputError, match="15 tokens, but 2 ranks need 16"):
        split_blocks(range(15), context=4, ranks=2)
