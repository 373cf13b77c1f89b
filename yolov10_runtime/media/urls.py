"""Derives a display name and an identifier from a URL, neither of which reveals credentials."""

import hashlib
import re
from urllib.parse import unquote

_MASK = "***"
_HASH_ITERATIONS = 20_000
_IP_ADDRESS = r"\d+(?:\.\d+){3}|\[[\w:.%]+\]|localhost"
_HOST = re.compile(
    rf"(?:^|(?<=@))(?:(?P<ip>{_IP_ADDRESS})|(?P<domain>[\w.-]+))(?P<port>:\d+)?(?=[/?#]|\Z)"
)
_CREDENTIAL_KEYWORD = re.compile(
    r"(?i)user(name)?|login|account|pass(word|wd)?|pwd|secret|sig(nature)?|auth"
    r"|(api|access|auth|stream)?[_-]?(key|token)"
)
_UUID = re.compile(r"(?i)[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}")


def redact_url(url: str) -> str:
    """Return the scheme, the host and the leading path segments that cannot hold credentials.

    The result is safe for file names, results and messages, but distinct URLs may share it.
    """
    scheme, _, remainder = url.partition("://")
    if not (host := _find_host(remainder)):
        return f"{scheme}://{_MASK}"
    credentials = set(unquote(remainder[: host.start()]).removesuffix("@").split(":", 1)) - {""}
    # A query or path parameters may follow any of these delimiters, also percent-encoded.
    path = re.split(r"(?i)[?#;&]|%(?:3F|23|3B|26)", remainder[host.end() :])[0]
    segments = path.split("/")
    # In rtmp://host/application/stream, the stream's name is its key.
    segment_count = 2 if scheme.lower().startswith("rtmp") else len(segments)
    for index, segment in enumerate(map(unquote, segments)):
        if index == segment_count or segment in credentials or _is_sensitive_segment(segment):
            segments[index:] = [_MASK]
            break
    return f"{scheme}://{host[0]}{'/'.join(segments)}"


def redact_urls(text: str) -> str:
    """Return `text` with `redact_url` applied to each whitespace-delimited URL in it."""
    return re.sub(r"[A-Za-z][\w+]+://\S+", lambda match: redact_url(match[0]), text)


def compute_source_id(url: str) -> str:
    """Return a hexadecimal digest of the whole URL, which is the same in every process."""
    # Key stretching, because output manifests derive from it and URLs hold short passwords.
    encoded = url.encode(errors="surrogatepass")
    return hashlib.pbkdf2_hmac("sha256", encoded, b"mmdet_yolov10", _HASH_ITERATIONS, 16).hex()


def _find_host(remainder: str) -> re.Match[str] | None:
    """Locate host[:port] in the text after '://', or return None if that is ambiguous.

    Passwords are often not percent-encoded, so they may contain any of / ? # @, while an @ may
    also belong to an email address in the path or the query.
    """
    candidates = list(_HOST.finditer(remainder))
    if not candidates:
        return None
    first = candidates[0]
    # The first @ after a '=' is in a parameter's value.
    before_parameters = remainder[first.end() :].partition("=")[0]
    is_qualified_domain = not first.start() and not first["port"] and "." in first[0]
    if "@" not in before_parameters or first["ip"] or is_qualified_domain:
        return first
    return next((match for match in candidates[1:] if match["ip"] or match["port"]), None)


def _is_sensitive_segment(segment: str) -> bool:
    if re.search("[=:@%]", segment) or _CREDENTIAL_KEYWORD.fullmatch(segment):
        return True
    # Random tokens alternate between digits and letters more often than names and dates do.
    words = re.findall("[A-Za-z0-9]{16,}", segment)
    is_random = any(len(re.findall(r"\d[A-Za-z]|[a-z][A-Z]{2}", word)) >= 3 for word in words)
    return is_random or bool(_UUID.search(segment))
