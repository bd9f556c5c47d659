"""Images that each have their caption in a .txt file of the same name."""

from medvlfm.data.files import File
from medvlfm.data.images import extension, without_extension
from medvlfm.data.layouts.entries import Entry, Source
from medvlfm.errors import UserError

MOST_CAPTION_BYTES = 2**17


def read(source: Source) -> list[Entry] | None:
    # Both scan.txt and scan.png.txt are in use.
    texts = {
        without_extension(file.name[:-4]): file for file in source.documents if extension(file.name) == ".txt"
    }
    names = [without_extension(image.name) for image in source.images]
    if not texts.keys() & names:
        return None
    entries = [_entry(name, image, texts.get(name)) for name, image in zip(names, source.images, strict=True)]
    return entries + [
        Entry(name, str(texts[name]), problem=f"{name} has no image. Put one of that name beside it.")
        for name in sorted(texts.keys() - names)
    ]


def _entry(name: str, image: File, text: File | None) -> Entry:
    if text is None:
        return Entry(name, str(image), problem="the image has no .txt of its name. Add one.")
    try:
        if text.stamp()[0] > MOST_CAPTION_BYTES:
            raise UserError(f"it is larger than {MOST_CAPTION_BYTES >> 10} KiB. Shorten it.")
        return Entry(name, str(text), caption=text.read().decode("utf-8-sig").strip(), image=image)
    except UnicodeDecodeError:
        return Entry(name, str(text), problem="it is not UTF-8 text. Save it as UTF-8.")
    except UserError as error:
        return Entry(name, str(text), problem=str(error))
