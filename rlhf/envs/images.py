"""Images in an episode: from a row, an environment, a tool or an agent.

Until the chat template is applied, an image is one reserved character in its message's text.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rlhf.data.chats import IMAGE, IMAGE_KEYS
from rlhf.data.images import ImageReader
from rlhf.errors import UserError
from rlhf.types import ImageFile, Images, Messages

PLACEHOLDER = "\ufdd1"  # Unicode reserves it for a program's own use
_IMAGE_PARTS = ("image", "image_url", "input_image")


def with_placeholders(content: str | Messages) -> tuple[Any, list[object]]:
    """Returns a text or a chat with a placeholder for each image part, and the images as they were given."""
    images: list[object] = []

    def replaced(part: Any) -> Any:
        if isinstance(part, str):
            return part.replace(PLACEHOLDER, "\ufffd")
        if isinstance(part, list):
            return list(map(replaced, part))
        if not isinstance(part, dict):
            return part
        if part.get("type") in _IMAGE_PARTS:
            images.append(next((part[key] for key in IMAGE_KEYS if key in part), None))
            return {"type": "text", "text": PLACEHOLDER}
        return part | {key: replaced(part[key]) for key in ("content", "text") if key in part}

    return replaced(content), images


def as_logged(messages: Messages) -> Messages:
    return [message | {"content": message["content"].replace(PLACEHOLDER, IMAGE)} for message in messages]


def for_the_template(messages: Messages) -> Messages:
    """Returns the messages with each placeholder as a part of its own, which a template writes as its image token."""

    def parts_of(text: str) -> list[dict[str, str]]:
        parts = []
        for piece in text.split(PLACEHOLDER):
            parts += [{"type": "image"}, *([{"type": "text", "text": piece}] if piece else [])]
        return parts[1:]

    return [
        message | {"content": parts_of(message["content"])} if PLACEHOLDER in str(message["content"]) else message
        for message in messages
    ]


@dataclass(frozen=True)
class EpisodeImages:
    """Puts images' tokens into an episode's context. `most` is how many one context may hold."""

    reader: ImageReader | None
    most: int

    def read(self, place: str, given: Sequence[object], earlier: int = 0) -> list[tuple[ImageFile, str]]:
        """Returns each image, and the text of the tokens that stand for it."""
        if given and (self.reader is None or earlier + len(given) > self.most):
            raise UserError(
                f"{place}: the episode has image number {earlier + len(given)}, and may have {self.most}. "
                "Images need a vision-language model, and env.max_images set to the most that an episode shows."
            )
        return [self.reader.read(place, image) for image in given if self.reader]

    def extended(
        self,
        ids: list[int],
        images: Images | None,
        text: str,
        new: Sequence[tuple[ImageFile, str]],
        encode: Callable[[str], list[int]],
    ) -> tuple[list[int], Images | None]:
        """Returns a context and its images, followed by `text`, in which the template has marked the `new` images."""
        if not new:
            return ids + encode(text), images
        assert self.reader
        first, *pieces = text.split(str(self.reader.processor.image_token))
        if len(pieces) != len(new):
            raise UserError(
                f"the chat template shows {len(pieces)} of {len(new)} images. Put them in a user's message."
            )
        expanded = first + "".join(tokens + piece for (_, tokens), piece in zip(new, pieces, strict=True))
        marked, ids = (images.with_markers(ids) if images else ids) + encode(text), ids + encode(expanded)
        same_end = len(os.path.commonprefix([ids[::-1], marked[::-1]]))  # noqa: RUF071  (these are ids, not paths)
        files = (*(images.files if images else ()), *(file for file, _ in new))
        return ids, Images(files, len(ids) - same_end, tuple(marked[: len(marked) - same_end]))


NO_IMAGES = EpisodeImages(None, 0)
