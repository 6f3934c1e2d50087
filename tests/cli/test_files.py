"""Arrays, images and tables, as the tools that users have save them."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from support.command import arrays_from, complaint, echo_model, fed, succeed


@pytest.mark.parametrize("code", ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])
def test_npy_dtypes_in_either_byte_and_axis_order(rng, code):
    array = (rng.integers(0, 5, (2, 3, 4)) * 25.25).astype(code)
    for stored in (array, np.asfortranarray(array.astype(array.dtype.newbyteorder(">")))):
        np.save("x.npy", stored)
        assert_array_equal(fed("x.npy", array.shape, code), array, strict=True)


@pytest.mark.parametrize(("version", "shape"), [((1, 0), ()), ((2, 0), (0, 3)), ((3, 0), (5,))])
def test_npy_versions(rng, version, shape):
    array = np.asarray(rng.normal(size=shape))
    with open("no-extension", "wb") as file:
        np.lib.format.write_array(file, array, version)
    assert_array_equal(fed("no-extension", shape, np.float64), array, strict=True)


@pytest.mark.parametrize(
    "array", [np.array([1], "M8[D]"), np.array(["a"]), np.array([None]), np.zeros(1, [("shape", "f4")])]
)
def test_npy_of_other_dtypes_is_refused(array):
    np.save("x.npy", array)
    assert "x.npy: expected booleans, integers or floats" in complaint("run", echo_model([1]), "-i", "x.npy")


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_npz_with_zip64_and_clutter(rng, compression, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    array = rng.normal(size=20000)
    with zipfile.ZipFile("in.npz", "w", compression) as archive:
        archive.writestr("__MACOSX/._x.npy", "clutter")
        with archive.open("x.npy", "w", force_zip64=True) as member:
            np.save(member, array)
    assert_array_equal(arrays_from("run", echo_model(["n"], np.float64), "--inputs", "in.npz")["y"], array)


def picture(rng, height=6, width=8, channels=3):
    return Image.fromarray(rng.integers(0, 256, (height, width, channels), np.uint8))


@pytest.mark.parametrize("kind", ["npy", "npz", "png", "jpeg"])
def test_a_file_that_is_cut_short(rng, kind):
    image, stream = picture(rng, 32, 32), io.BytesIO()
    if kind in ("npy", "npz"):
        (np.save if kind == "npy" else np.savez)(stream, np.asarray(image)[None])
    else:
        image.save(stream, kind)
    model = echo_model([1, 32, 32, 3])
    for size in (0, 7, 9, 40, stream.tell() * 3 // 4):
        Path("cut").write_bytes(stream.getvalue()[:size])
        assert "cut: " in complaint("run", model, "-i", "cut")


def test_npz_checksums_are_verified():
    np.savez("in.npz", x=np.float32([1.5]))
    Path("in.npz").write_bytes(Path("in.npz").read_bytes().replace(np.float32(1.5).tobytes(), b"\0\0\0\0"))
    assert "in.npz: array 'x'" in complaint("run", echo_model([1]), "--inputs", "in.npz")


@pytest.mark.parametrize(
    ("shape", "arrange"),
    [
        ([1, 3, 6, 8], lambda x: x.transpose(2, 0, 1)[None]),
        (["n", 3, "h", "w"], lambda x: x.transpose(2, 0, 1)[None]),
        (["n", 6, 8, 3], lambda x: x[None]),
        ([3, 6, 8], lambda x: x.transpose(2, 0, 1)),
        (["h", "w", 3], lambda x: x),
    ],
)
def test_an_image_takes_the_layout_of_the_input(rng, shape, arrange):
    image = picture(rng)
    image.save("x.png")
    assert_allclose(fed("x.png", shape), arrange(np.asarray(image, np.float32) / 255), atol=1e-6, strict=True)


@pytest.mark.parametrize("shape", [[1, 1, 6, 8], [1, 6, 8, 1], [None, 6, 8], [6, 8], [None, 48]])
def test_grey_inputs(rng, shape):
    image = picture(rng).convert("L")
    image.save("x.png")
    assert_array_equal(fed("x.png", shape, np.uint8), np.reshape(image, [size or 1 for size in shape]), strict=True)


@pytest.mark.parametrize("stored", ["1", "L", "LA", "P", "RGB", "RGBA"])
@pytest.mark.parametrize("wanted", ["L", "RGB", "RGBA"])
def test_channels_are_converted_as_pillow_does(rng, stored, wanted):
    image = picture(rng, channels=4)
    (image.convert("RGB") if stored == "P" else image).convert(stored).save("x.png")
    expected = np.atleast_3d(Image.open("x.png").convert(wanted))
    assert_allclose(fed("x.png", expected.shape) * 255, expected, atol=1.5 if wanted == "L" else 1e-3)


def test_16_bit_png_keeps_its_depth(rng):
    levels = rng.integers(0, 65536, (6, 8), np.uint16)
    Image.fromarray(levels).save("x.png")
    assert_allclose(fed("x.png", [6, 8]), levels / 65535, atol=1e-7)
    assert_array_equal(fed("x.png", [6, 8], np.uint16), levels)


@pytest.mark.parametrize(("mode", "progressive"), [("RGB", False), ("RGB", True), ("L", False), ("CMYK", False)])
def test_jpeg(rng, mode, progressive):
    picture(rng).resize((32, 24), Image.Resampling.BICUBIC).convert(mode).save("x.JPG", progressive=progressive)
    assert_allclose(fed("x.JPG", [24, 32, 3]) * 255, Image.open("x.JPG").convert("RGB"), atol=4)


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize(("name", "byte_order"), [("x.jpg", ">"), ("x.png", "<")])
def test_a_photo_is_turned_upright(rng, orientation, name, byte_order):
    exif = Image.Exif()
    exif.endian, exif[0x112] = byte_order, orientation
    picture(rng).save(name, exif=exif, subsampling=0)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(name)))
    assert_allclose(fed(name, ["h", "w", 3]) * 255, expected, atol=4)


def test_the_tag_is_found_behind_other_segments(rng):
    exif = Image.Exif()
    exif[0x112] = 8
    picture(rng).save("x.jpg", exif=exif, subsampling=0)
    segments = [(0xE1, b"http://ns.adobe.com/xap/1.0/\0<x/>"), (0xE2, b"\0" * 60000), (0xFE, b"a comment")]
    others = b"".join(bytes([0xFF, kind]) + (len(data) + 2).to_bytes(2, "big") + data for kind, data in segments)
    Path("x.jpg").write_bytes(b"\xff\xd8" + others + Path("x.jpg").read_bytes()[2:])
    assert_allclose(fed("x.jpg", [8, 6, 3]) * 255, ImageOps.exif_transpose(Image.open("x.jpg")), atol=4)


@pytest.mark.parametrize(("height", "width"), [(5, 7), (40, 25)])
def test_an_image_of_another_size_is_resized_as_pillow_does(rng, height, width):
    image = picture(rng, 20, 30)
    image.save("x.png")
    note = succeed("run", echo_model([height, width, 3]), "-i", "x.png", "-o", "y.npy").stderr
    assert note == f"regraft: note: resized x.png from 30x20 to {width}x{height} pixels\n"
    assert_allclose(np.load("y.npy") * 255, image.resize((width, height), Image.Resampling.BILINEAR), atol=1.01)


def test_images_are_normalised(rng):
    image = picture(rng)
    image.save("x.png")
    options = ["--bgr", "--scale", "255", "--mean", "104,117,-123", "--std", "2", "--layout", "chw"]
    expected = (np.asarray(image)[..., ::-1] - [104, 117, -123]) / 2
    assert_allclose(fed("x.png", None, options=options), expected.transpose(2, 0, 1)[None], atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "status", "words"),
    [
        ([1, 3, 4, 4], np.float32, [], 1, "--layout"),
        ([1, 5, 6, 8], np.float32, ["--layout", "chw"], 1, "1, 3 or 4 channels"),
        ([48], np.float32, [], 1, "rank 2 to 4"),
        (["n", 784], np.float32, [], 1, "784 pixels"),
        ([6, 8, 3], np.int8, [], 1, "--scale"),
        ([6, 8, 3], np.float32, ["--mean", "1,2"], 2, "each of 3 channels"),
    ],
)
def test_an_image_that_does_not_fit(rng, shape, dtype, options, status, words):
    picture(rng).save("x.png")
    assert words in complaint("run", echo_model(shape, dtype), "-i", "x.png", *options, status=status)


@pytest.mark.parametrize(
    "contents",
    [
        b"1.5,-2\n300,0.25",
        b"\xef\xbb\xbf1.5, -2\r\n\r\n+3e2, .25\r\n,\r\n",
        b'Results, 3 May\n\n"width, cm",height\n"1.5","-2"\n"300","0.25"\n',
        b"sep=;\ra;b\r1,5;-2;\r300;0,25;\r",
        b'"1,5",-2\n300,"0,25"\n',
        b"# from savetxt\n1.500e+00  -2.000e+00\n 3.000e+02  2.500e-01\n",
        b",a,b\n0,1.5,-2\n1,300,0.25\n",
        b",0,1\nfirst,1.5,-2\nsecond,300,0.25\n",
        "Größe\tb\r\n1.5\t-2\r\n300\t0.25\r\n".encode("utf-16"),
    ],
)
def test_csv_dialects(contents):
    Path("x.CSV").write_bytes(contents)
    assert fed("x.CSV", ["n", 2]).tolist() == [[1.5, -2], [300, 0.25]]


@pytest.mark.parametrize(
    ("stored", "declared", "shape"),
    [
        ((1, 1), [], ()),
        ((6, 1), ["n"], (6,)),
        ((1, 6), ["n"], (6,)),
        ((6, 1), ["n", 6], (1, 6)),
        ((2, 6), ["n", 2, 3], (2, 2, 3)),
        ((2, 3), ["n", "steps", 3], (1, 2, 3)),
        ((2, 3), [1, 2, 3, 1], (1, 2, 3, 1)),
        ((2, 3), None, (2, 3)),
    ],
)
def test_csv_takes_the_rank_of_the_input(stored, declared, shape):
    values = np.arange(np.prod(stored))
    np.savetxt("x.csv", values.reshape(stored), delimiter=",")
    assert_array_equal(fed("x.csv", declared, np.int64), values.reshape(shape), strict=True)


def test_csv_whose_columns_pandas_numbered():
    Path("x.csv").write_text("0,1,2\n4.0,5.0,6\n")
    assert fed("x.csv", ["n", 3]).tolist() == [[4, 5, 6]]


def test_csv_keeps_long_integers_and_reads_booleans():
    Path("x.csv").write_text(f"{2**62 + 1},TRUE,false")
    assert fed("x.csv", [3], np.int64).tolist() == [2**62 + 1, 1, 0]


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ("a,b\n", "found none"),
        ("1,2\n\n3\n", "line 3: expected 2 values"),
        ("1,2\n,4\n", "line 2, column 1"),
        ("1x,2x\n3,4\n", "line 1, column 1"),
        ("1,2\n#N/A,4\n", "'#N/A'"),
        ('"1,234",2\n', "'1,234'"),
        ('1.5,2\n"1,234.5",2\n', "'1,234.5'"),
        ("1.234;2,5\n", "'1.234'"),
        ("1,2,3\n4,5,6\n", "2 rows of 3 values do not fit 'x' (float32[n, 2])"),
    ],
)
def test_csv_that_is_ambiguous_or_broken(contents, words):
    Path("x.csv").write_text(contents)
    assert words in complaint("run", echo_model(["n", 2]), "-i", "x.csv")
