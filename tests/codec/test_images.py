"""PIL images are stored without pickle, and come back with their pixels, palette and `info`."""

import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps, ImageSequence, PngImagePlugin

import tqasync

ORIENTATION = 0x0112


def noise(mode, size=(9, 4)):
    length = len(Image.new(mode, size).tobytes())
    return Image.frombytes(mode, size, np.random.default_rng(0).bytes(length))


def with_palette(mode, palette_mode, **info):
    image = noise(mode)
    image.putpalette(np.random.default_rng(1).bytes(256 * len(palette_mode)), palette_mode)
    image.info = info
    return image


def saved(image, format, **options):
    """The image as `Image.open` gives it, with its pixels yet to be loaded."""
    image.save(file := io.BytesIO(), format, **options)
    return Image.open(file)


def exif_of(tags):
    exif = Image.Exif()
    exif.update(tags)
    return exif


async def round_trip(tq, value):
    return (await tq.get(await tq.put("p", {"x": [value]})))["x"][0]


@pytest.mark.parametrize("mode", Image.MODES)
async def test_every_mode_comes_back_equal(tq, mode):
    for image in (noise(mode), Image.new(mode, (0, 3))):
        assert await round_trip(tq, image) == image


@pytest.mark.parametrize(
    "image",
    [
        with_palette("P", "RGB"),
        with_palette("P", "RGBA"),
        with_palette("PA", "RGB"),
        with_palette("P", "RGB", transparency=noise("P").getpixel((0, 0))),
        with_palette("P", "RGB", transparency=bytes(range(256))),
        noise("RGBA").quantize(8),
        noise("RGB").convert("P"),
    ],
)
async def test_palettes_and_transparency_are_kept(tq, image):
    for _ in ("before", "after Pillow has put the transparency into its palette"):
        got = await round_trip(tq, image)
        assert got == image
        assert got.convert("RGBA") == image.convert("RGBA")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP"])
async def test_an_opened_file_keeps_its_format_its_info_and_its_orientation(tq, caplog, format):
    exif = exif_of({ORIENTATION: 6, 0x011A: 72, 0x0128: 2})
    image = saved(noise("RGB"), format, exif=exif)
    got = await round_trip(tq, image)
    assert (got, got.format) == (image.copy(), format)
    assert ImageOps.exif_transpose(got).size == ((9, 4) if format in ("GIF", "BMP") else (4, 9))
    assert not caplog.records


async def test_pillows_own_types_in_info_need_no_pickle(tq):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("caption", "猫", lang="ja")
    assert (await round_trip(tq, saved(noise("L"), "PNG", pnginfo=text))).info == {"caption": "猫"}


async def test_an_orientation_that_was_set_in_memory_is_kept(tq):
    image = noise("RGB")
    image.getexif()[ORIENTATION] = 8
    assert (await round_trip(tq, image)).getexif()[ORIENTATION] == 8
    assert image.info == {}


async def test_damaged_exif_is_kept_as_it_is(tq):
    image = noise("RGB")
    image.info["exif"] = b"no EXIF at all"
    assert await round_trip(tq, image) == image


async def test_images_are_kept_inside_objects_and_beside_other_values(tq):
    image = noise("RGB")
    column = [image, None, {"images": [image, image], "pair": (image, 1)}]
    for data in (column, np.fromiter(column, object)):
        assert (await tq.get(await tq.put("p", {"x": data}))).get("x").tolist() == column


async def test_an_animation_warns_once_and_its_frames_can_be_put_as_a_list(tq, caplog):
    frames = [Image.new("L", (2, 2), shade) for shade in (0, 200)]
    image = saved(frames[0], "GIF", save_all=True, append_images=frames[1:])
    for _ in range(2):
        assert (await round_trip(tq, image)).convert("L").getpixel((0, 0)) == 0
    (record,) = caplog.records
    assert "put ImageSequence.all_frames(image)" in record.message
    got = await round_trip(tq, ImageSequence.all_frames(image))
    assert [frame.convert("L").getpixel((0, 0)) for frame in got] == [0, 200]


async def test_an_image_whose_file_is_closed_must_have_been_loaded(tq, tmp_path):
    noise("RGB").save(path := tmp_path / "image.png")
    with Image.open(path) as image:
        pass
    with pytest.raises(tqasync.SchemaError, match=r"'x'.*cannot be loaded.*call load\(\)"):
        await round_trip(tq, image)
    with Image.open(path) as image:
        image.load()
    assert await round_trip(tq, image) == noise("RGB")


async def test_a_subclass_that_may_hold_more_needs_pickle(tq):
    class Labelled(Image.Image):
        pass

    with pytest.raises(tqasync.SchemaError, match="Labelled, which needs pickle"):
        await round_trip(tq, Labelled())


async def test_a_reader_without_pillow_is_told_to_install_it(tq, monkeypatch):
    image = noise("RGB")
    meta = await tq.put("p", {"x": [image], "label": ["cat"]})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "PIL", None)
        with pytest.raises(tqasync.ConfigError, match=r"'x' holds images.*pip install pillow"):
            await tq.get(meta)
        assert (await tq.get(meta, ["label"]))["label"] == ["cat"]
    assert (await tq.get(meta))["x"][0] == image


def test_pillow_is_not_imported_until_an_image_is_met():
    program = (
        "import sys, tqasync\n"
        "with tqasync.sync.open(allow_pickle=True) as tq:\n"
        "    tq.get(tq.put('p', {'x': [{'a': range(3)}]}))\n"
        "assert 'PIL' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_loaders_worker_passes_on_a_whole_image():
    image = with_palette("P", "RGBA")
    with tqasync.sync.open() as tq:
        tq.put("p", {"x": [image]})
        tq.seal("p")
        dataset = tqasync.StreamingDataset(tq.address, "p", task="t", fields=["x"], batch_size=1)
        with tqasync.StreamingDataLoader(dataset, num_workers=1) as loader:
            ((batch, _),) = loader
    assert batch["x"][0].convert("RGBA") == image.convert("RGBA")
