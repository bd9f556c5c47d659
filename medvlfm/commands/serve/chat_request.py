"""Reads a request for a chat completion into a sample. Its images never leave memory."""

import binascii
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, ValidationError
from pydantic_core import from_json

from medvlfm.commands.serve.refusal import Refusal
from medvlfm.data.file_images import MemoryImage, images_of
from medvlfm.data.images.volumes import views_and_volumes
from medvlfm.data.sample import Sample, evenly_spaced_images
from medvlfm.data.transforms import ResizedImage
from medvlfm.errors import UserError
from medvlfm.inference.captioner import Captioner

MAX_FILES = 2000
MAX_CHARACTERS = 20_000
# Parsed, an empty list takes twenty times its bytes.
MAX_JSON_MARKS = 100_000
# Each would change the answer in a way that a client relies on.
UNSUPPORTED = ("tools", "functions", "logprobs", "stop")


class _Url(BaseModel):
    url: str


class _File(BaseModel):
    file_data: str
    filename: str = ""


class _Part(BaseModel):
    type: Literal["text", "image_url", "file"]
    text: str = ""
    image_url: _Url | str | None = None
    file: _File | None = None


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


class _Message(BaseModel):
    content: Annotated[list[_Part], BeforeValidator(_as_parts)] = []


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Format(BaseModel):
    type: Literal["text"]


class ChatRequest(BaseModel):
    """Other fields, such as `temperature`, are ignored: the recipe decides the decoding."""

    messages: list[_Message]
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    n: Literal[1] | None = None
    response_format: _Format | None = None
    # The page's, for a heat map.
    caption: Annotated[str, Field(max_length=MAX_CHARACTERS)] = ""


def read_request(body: bytearray, captioner: Captioner) -> tuple[ChatRequest, Sample]:
    """The sample's images are resized, and the request no longer holds them."""
    request = _parsed(body)
    parts = [part for message in request.messages for part in message.content]
    # As `prepare` joins a conversation's turns.
    turns = (
        " ".join(filter(None, (part.text.strip() for part in each.content))) for each in request.messages
    )
    if len(prompt := "\n".join(filter(None, turns))) > MAX_CHARACTERS:
        raise Refusal(413, f"The messages have more than {MAX_CHARACTERS:,} characters. Shorten them.")
    if not (uploads := [part for part in parts if part.type != "text"]):
        raise UserError("The request has no image. Add one as an image_url part, with a data: URL.")
    if len(uploads) > MAX_FILES:
        raise Refusal(413, f"The request has more than {MAX_FILES:,} files. Send a part of the study.")
    files = [_decoded(part, f"Image {number}") for number, part in enumerate(uploads, 1)]
    images = tuple(_resized(files, captioner))
    sample = Sample("a request", images, prompt=prompt * captioner.reads_prompts)
    template = captioner.template and captioner.template.for_images([image.size[::-1] for image in images])
    if template and template.cuts(range(len(images)), sample.prompt):
        raise UserError("The messages are too long for the model's context. Shorten them.")
    return request.model_copy(update={"messages": []}), sample


def _parsed(body: bytearray) -> ChatRequest:
    if len(body) > MAX_JSON_MARKS and sum(map(body.count, b",[{")) > MAX_JSON_MARKS:
        raise Refusal(413, "The request has too many JSON values. Send one study at a time.")
    try:
        fields = from_json(body, cache_strings=False)  # That cache would keep prompts.
        request = ChatRequest.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        raise UserError(f"{'.'.join(map(str, fault['loc'])) or 'The request'}: {fault['msg']}.") from None
    except ValueError as error:
        raise UserError(f"The request is not JSON ({error}).") from None
    if asked := [name for name in UNSUPPORTED if fields.get(name)]:
        raise UserError(f"This server has no {' or '.join(asked)}. Leave that out.")
    return request


def _decoded(part: _Part, name: str) -> MemoryImage:
    url = part.image_url.url if isinstance(part.image_url, _Url) else part.image_url or ""
    if part.file:
        url, name = part.file.file_data, part.file.filename[:255] or name
    head, _, text = url.partition(",")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
        raise UserError(
            f"{name} is not given as data, and no URL or path is opened. Send data:image/png;base64,..."
        )
    try:
        return MemoryImage(binascii.a2b_base64(text), name)
    except ValueError:
        raise UserError(f"{name} is not valid base64. Encode it again.") from None


def _resized(files: list[MemoryImage], captioner: Captioner) -> Iterator[ResizedImage]:
    """Only those that the model reads are decoded."""
    most, headers = captioner.recipe.data.images_per_sample, {file: file.header() for file in files}
    if len({header.study[0] for header in headers.values() if header and header.study}) > 1:
        raise UserError("These DICOM files are of several patients. Send one patient's at a time.")
    parts = views_and_volumes(files, headers.__getitem__)
    if most == 1 < len(parts):
        raise UserError(
            f"This model reads one image or series, and the request has {len(parts)}. Send each alone."
        )
    images = evenly_spaced_images(images_of(parts), most)
    return (ResizedImage.of(captioner.resize(image.load())) for image in images)
