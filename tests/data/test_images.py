"""Rows with images: every way to write one gives the same prompt, and a bad one names its row."""

import base64
import http.server
import io
import threading
from functools import partial

import datasets
import families
import pictures
import pytest
import tiny
from PIL import Image

from rlhf import UserError
from rlhf.config.schema import DataConfig
from rlhf.data.columns import load_rows
from rlhf.data.images import ImageReader
from rlhf.data.prompt_set import build_prompts
from rlhf.utils import images

PROCESSOR = families.processor("idefics3")
TEXT = {"type": "text", "text": pictures.QUESTION}


def png(image):
    saved = io.BytesIO()
    image.save(saved, "PNG")
    return saved.getvalue()


def read(source, folder, limit=400, **keys):
    config = DataConfig(**keys)
    reader = ImageReader(lambda: PROCESSOR, config, folder / "store")
    return build_prompts(
        load_rows([str(source)], config, False), PROCESSOR.tokenizer, config, limit, "data", reader=reader
    )


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_every_way_to_give_an_image_gives_the_same_prompt(tmp_path):
    content = png(pictures.picture(0))
    (tmp_path / "a b.png").write_bytes(content)
    address = "data:image/png;base64," + base64.b64encode(content).decode()
    with_placeholder = [{"role": "user", "content": f"<image>{pictures.QUESTION}"}]
    rows = [
        {"prompt": pictures.QUESTION, "image": "a b.png"},
        {"Question": pictures.QUESTION, "Image": str(tmp_path / "a b.png"), "images": None},
        {"prompt": [{"role": "user", "content": pictures.QUESTION}], "images": ["a b.png"]},
        {"prompt": with_placeholder, "images": [{"image": (tmp_path / "a b.png").as_uri()}]},
        {"prompt": user({"type": "image", "text": None}, TEXT), "image": "a b.png"},
        {"messages": user({"type": "image", "image": "a b.png"}, TEXT)},
        {"messages": user({"type": "image_url", "image_url": {"url": address}}, TEXT)},
    ]
    sources = [tiny.write_lines(tmp_path / "rows.jsonl", rows), tmp_path / "rows.csv"]
    sources[1].write_text(f"Image;Prompt\na b.png;{pictures.QUESTION}\n")
    dataset = datasets.Dataset.from_dict(
        {"prompt": [with_placeholder], "images": [[{"bytes": content, "path": "x.png"}]]}
    )
    dataset = dataset.cast_column("images", datasets.List(datasets.Image()))
    dataset.to_parquet(tmp_path / "rows.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    sources += [tmp_path / "rows.parquet", tmp_path / "saved"]
    prompts = [prompt for source in sources for prompt in read(source, tmp_path)]
    assert len(prompts) == 10 and len({(tuple(prompt.ids), prompt.images) for prompt in prompts}) == 1
    assert [prompts[0].ids] == pictures.plain_inputs(PROCESSOR, prompts[0])["input_ids"].tolist()
    for prompt in prompts:  # it holds a path, and no pixels
        assert "PNG" not in repr(prompt.columns) and address not in repr(prompt)
        assert isinstance(prompt.images.files[0].source, str)
        assert images.open_image.__wrapped__(prompt.images.files[0]).tobytes() == pictures.picture(0).tobytes()


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "good.pgn"}, "does not exist.*good.png"),
        ({"image": "cut.png"}, "is damaged"),
        ({"image": "rows.jsonl"}, "is not one of PNG"),
        ({"image": "huge.png"}, "over the limit of 64,000,000 pixels"),
        ({"image": "http://127.0.0.1:9/a.png"}, "unless data.fetch_images=true"),
        ({"image": 7}, "must be a path"),
        ({"images": ["good.png"] * 65}, "over the limit of 64"),
        ({"prompt": "<image> and <image>", "image": "good.png"}, "places 2 images, and the row has 1"),
        ({"prompt": user({"type": "image"}, TEXT)}, "1 parts of type 'image' to fill, and the row has 0"),
        ({"prompt": user({"type": "video", "video": "a.mp4"})}, "Only text and images"),
        ({"prompt": "x" * 400, "image": "good.png"}, "cannot be truncated"),
    ],
)
def test_a_bad_image_names_its_row(tmp_path, row, cause):
    (tmp_path / "good.png").write_bytes(content := png(pictures.picture(0)))
    (tmp_path / "cut.png").write_bytes(content[:-60])
    if row.get("image") == "huge.png":
        Image.new("1", (9000, 8000)).save(tmp_path / "huge.png")
    source = tiny.write_lines(tmp_path / "rows.jsonl", [{"prompt": "a", "image": "good.png"}, {"prompt": "a"} | row])
    with pytest.raises(UserError, match=f"rows.jsonl:2: .*{cause}"):
        read(source, tmp_path, overlong="truncate")


def test_an_address_is_fetched_only_when_asked_for(tmp_path):
    pictures.picture(0).save(tmp_path / "a.png")
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        rows = [{"prompt": "a", "image": f"http://127.0.0.1:{server.server_port}/a.png"}]
        source = tiny.write_lines(tmp_path / "rows.jsonl", rows)
        with pytest.raises(UserError, match="fetch_images"):
            read(source, tmp_path)
        assert not asked
        (prompt,) = read(source, tmp_path, fetch_images=True)
        server.shutdown()
    assert asked == ["/a.png"] and images.open_image(prompt.images.files[0]).size == (64, 48)


def test_a_set_is_known_by_its_images_and_not_by_their_paths(tmp_path):
    identities = []
    for folder in (tmp_path / "one", tmp_path / "other"):
        folder.mkdir()
        identities.append(read(source := pictures.write_rows(folder), tmp_path).identity)
    first = read(source, tmp_path)[0].images.files[0]
    pictures.picture(9).save(folder / "0.png")
    assert identities[0] == identities[1] != read(source, tmp_path).identity
    with pytest.raises(UserError, match=r"0\.png' was there at the start, and now has other contents"):
        images.open_image.__wrapped__(first)


def test_an_image_is_read_as_a_viewer_shows_it():
    turned, saved, exif = Image.new("RGB", (4, 2)), io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    turned.save(saved, "JPEG", exif=exif)
    assert images.decoded(saved.getvalue()).size == (2, 4)
    assert images.decoded(png(Image.new("RGBA", (2, 2)))).getpixel((0, 0)) == (255, 255, 255)
    assert images.decoded(png(Image.new("I;16", (2, 2), 128 * 257))).getpixel((0, 0)) == (128, 128, 128)
