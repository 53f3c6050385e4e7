"""A row's images: finding and checking their files, and putting their tokens into its prompt."""

import base64
import io
import os
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import requests
from PIL import Image

from rlhf.config.schema import DataConfig
from rlhf.data import chats
from rlhf.data.columns import Row
from rlhf.data.fields import Fields
from rlhf.data.tables import folded
from rlhf.errors import UserError, first_line, nearest_path
from rlhf.types import Columns, ImageFile, Images, Messages, Processor, Tokenizer
from rlhf.utils import images

MAX_IMAGES = 64  # in one prompt
_FETCH_SECONDS = 60


class ImageReader:
    """Checks a row's images, and turns them into tokens. A run has one only if its model reads images."""

    def __init__(self, load_processor: Callable[[], Processor], config: DataConfig, store: Path | None = None) -> None:
        """Images that have no file of their own are written to the folder `store`. Without one they stay in memory."""
        self._load_processor, self._config, self._store = load_processor, config, store

    @cached_property
    def processor(self) -> Processor:
        return self._load_processor()

    def chat_of(self, row: Row) -> Messages:
        """The row's prompt as messages of parts. Images that it does not place go before the user's first words."""
        messages = chats.as_chat(row.content)
        placed = chats.placeholder_count(messages)
        if not placed:
            first = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
            placeholders = chats.IMAGE * len(row.images)
            messages[first] = messages[first] | {"content": placeholders + messages[first]["content"]}
        elif placed != len(row.images):
            raise UserError(f"{row.place}: the prompt places {placed} images, and the row has {len(row.images)}.")
        return [message | {"content": chats.as_parts(message["content"])} for message in messages]

    def encoded(self, row: Row, marked_text: str, tokenizer: Tokenizer) -> tuple[str, list[int], Images]:
        """The text that the model sees, its ids, and the images. `marked_text` is the chat after its template."""
        if len(row.images) > MAX_IMAGES:
            raise UserError(f"{row.place}: the row has {len(row.images)} images, over the limit of {MAX_IMAGES}.")
        marker = str(self.processor.image_token)
        text, *pieces = marked_text.split(marker)
        if len(pieces) != len(row.images):
            raise UserError(
                f"{row.place}: the row has {len(row.images)} images, but after the chat template its prompt has "
                f"'{marker}' {len(pieces)} times. Take that text out of the row, or set data.chat_template."
            )
        files = []
        for cell, piece in zip(row.images, pieces, strict=True):
            file, tokens = self.read(row.place, cell)
            files.append(file)
            text += tokens + piece
        ids, marked = (
            tokenizer.encode(version, add_special_tokens=False, verbose=False) for version in (text, marked_text)
        )
        same_end = len(os.path.commonprefix([ids[::-1], marked[::-1]]))  # noqa: RUF071  (these are ids, not paths)
        return text, ids, Images(tuple(files), len(ids) - same_end, tuple(marked[: len(marked) - same_end]))

    def read(self, place: str, cell: object) -> tuple[ImageFile, str]:
        """The image, and the text of the tokens that stand for it."""
        source = _source_in(cell)
        name = (
            f"the image {source!r:.200}" if isinstance(source, str) and not source.startswith("data:") else "an image"
        )
        try:
            path, content = self._content(place, source)
            size = images.decoded(content).size
        except UserError as error:
            raise UserError(
                f"{place}: {name} {error}".rstrip("?.") + ("?" if str(error).endswith("?") else ".")
            ) from None
        processor = self.processor
        try:
            tokens = _tokens_for(processor, size)
        except ValueError as error:
            raise UserError(f"{place}: the model's processor refuses {name}: {first_line(error)}") from None
        digest = images.digest_of(content)
        return ImageFile(digest, path or self._stored(digest, content)), tokens

    def _content(self, place: str, source: object) -> tuple[str | None, bytes]:
        """The image's path if it has one, and its bytes."""
        if isinstance(source, bytes):
            return None, source
        if isinstance(source, Image.Image):
            return None, _as_file(source)
        if not isinstance(source, str):
            raise UserError(f"must be a path, bytes or a PIL image, and is {source!r:.60}")
        if source.startswith("data:"):
            try:
                return None, base64.b64decode(source.partition(",")[2])
            except ValueError:
                raise UserError("is not valid base64") from None
        if source.lower().startswith(("http://", "https://")):
            return None, self._fetched(source)
        name = unquote(urlsplit(source).path) if source.startswith("file://") else source
        path = Path(place.rpartition(":")[0]).parent / os.path.expanduser(name)
        if not os.path.isfile(path):
            hint = nearest_path(path) if len(name) < 255 and "\0" not in name else ""
            tried = f"{str(path.absolute())!r:.300}"
            raise UserError(f"does not exist at {tried}. If it is no image, set data.images=false.{hint}")
        return str(path.resolve()), images.read_bytes(str(path))

    def _fetched(self, url: str) -> bytes:
        if not self._config.fetch_images:
            raise UserError("is an address, and nothing is downloaded unless data.fetch_images=true")
        content = bytearray()
        try:
            with requests.get(url, stream=True, timeout=_FETCH_SECONDS) as response:
                response.raise_for_status()
                for block in response.iter_content(1 << 20):
                    content += block
                    if len(content) > images.MAX_BYTES:
                        break
        except requests.RequestException as error:
            raise UserError(f"could not be downloaded: {first_line(error)}") from None
        return bytes(content)

    def _stored(self, digest: str, content: bytes) -> str | bytes:
        if self._store is None:
            return content
        path = self._store.resolve() / digest[:2] / digest
        if not path.exists():
            partial = path.with_name(f".{digest}.{os.getpid()}")  # another run may be storing the same image
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                partial.write_bytes(content)
                partial.replace(path)
            except OSError as error:
                raise UserError(f"Cannot store the data's images in '{self._store}': {error.strerror}.") from None
        return str(path)


def columns_with_paths(row: Row, found: Images) -> Columns:
    """The row's columns, with each image as its path, so that a prompt holds no pixels."""
    sources = [file.source for file in found.files]
    columns = dict(row.columns)
    for name, cell in row.columns.items():
        if folded(name) in chats.IMAGE_COLUMNS and cell is not None:
            columns[name] = sources if isinstance(cell, list) else sources[0]
        elif cell and chats.is_messages(cell):
            columns[name] = chats.without_images(chats.as_chat(chats.read_content(Fields(row.place, {}), name, cell)))
    return columns


def _source_in(cell: object) -> object:
    """`datasets` saves an image as its bytes and path, verl has it under `image`, and OpenAI under `url`."""
    while isinstance(cell, dict):
        inner = next((cell[key] for key in chats.IMAGE_KEYS if cell.get(key)), None)
        if inner is None:
            break
        cell = inner
    return cell


def _as_file(image: Image.Image) -> bytes:
    saved, kind = io.BytesIO(), "TIFF" if image.mode in ("I", "F", "I;16B") else "PNG"
    try:
        (image.convert("RGB") if image.mode in ("CMYK", "YCbCr") else image).save(saved, kind, exif=image.getexif())
    except (OSError, ValueError) as error:
        raise UserError(f"is damaged ({first_line(error)})") from None
    return saved.getvalue()


@lru_cache(maxsize=4096)
def _tokens_for(processor: Processor, size: tuple[int, int]) -> str:
    """An image's tokens follow from its size alone, so the processor need not run on every image at start-up."""
    blank = Image.new("RGB", size)
    ids = processor(text=[str(processor.image_token)], images=[[blank]], add_special_tokens=False)["input_ids"][0]
    return processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
