"""A file's bytes as text."""

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_ENCODINGS += ["cp1250", "cp1251", "cp1252", "cp1253", "cp1254"]
# Below this confidence, chardet has too few letters to tell Windows' code pages apart.
_LEAST_CONFIDENCE = 0.015


def as_text(content: bytes, encoding: str | None) -> str:
    """With a line feed at the end of every line, and no typeset minus or space."""
    import chardet

    if encoding is None:
        told = chardet.detect(content, max_bytes=8_000_000, include_encodings=_ENCODINGS)
        encoding = told["encoding"] if told["confidence"] >= _LEAST_CONFIDENCE else None
    try:
        text = content.decode(encoding or "cp1252")
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"it is not text, or needs another --encoding: {error}.") from error
    if "\0" in text:
        raise ValueError("it is not text, or needs another --encoding: it holds a zero byte.")
    text = text.lstrip("\ufeff").rstrip("\x1a").replace("\u2212", "-").replace("\u00a0", " ")
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    return text if text.endswith("\n") else text + "\n"


def is_verbatim(content: bytes, text: str) -> bool:
    """Whether `as_text` changed no byte."""
    same_length = len(text) == len(content) and content.endswith(b"\n")
    return same_length and content.isascii() and b"\r" not in content
