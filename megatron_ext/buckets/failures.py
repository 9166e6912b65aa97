"""What an error of obstore means. It has few kinds, and tells the rest in its text."""

import re
from typing import NamedTuple, Self

_STATUS = re.compile(r"status code: (\d{3})")
_ANSWER = re.compile(r"<(?:Code|Message|Region|Endpoint|Details)>(.*?)</|\"message\": ?\"(.*?)\"", re.DOTALL)
_CERTIFICATE = re.compile(r"InvalidCertificate\(\s*(\w+)")
_STALE = re.compile(r"ExpiredToken|InvalidToken|TokenRefreshRequired|InvalidAccessKeyId|SignatureDoesNotMatch")
_PASSING = re.compile(r"RequestTimeout|SlowDown|Throttl")  # which S3 sends with the status 400
_PROVIDER = "credential provider"


class Failure(NamedTuple):
    """Of one request.

    Attributes:
        reason: The service's own, if it gave one.
        status: That of its answer.
        is_permanent: The same request would fail again.
        has_stale_credentials: It might not with new credentials.
    """

    reason: str
    status: int | None
    is_permanent: bool
    has_stale_credentials: bool = False

    @classmethod
    def of(cls, error: Exception) -> Self:
        text, _, details = str(error).partition("Debug source:")
        if certificate := _CERTIFICATE.search(details):
            advice = "For an authority of your own, set AWS_CA_BUNDLE or SSL_CERT_FILE."
            return cls(f"the server's certificate is not trusted ({certificate[1]}). {advice}", None, True)
        reason = " ".join(text.split())[:500]
        if "BareRedirect" in details:
            return cls(f"the bucket lies in another region. Set AWS_REGION to that. ({reason})", None, True)
        if not (match := _STATUS.search(text)) or _PROVIDER in text:
            return cls(reason, None, isinstance(error, ValueError) or type(error).__name__ == "InvalidPathError")
        status = int(match[1])
        if said := ": ".join(" ".join((xml or json).split()) for xml, json in _ANSWER.findall(text)):
            reason = f"{said:.500} (status {status})"
        if status in (401, 403):
            reason = f"access is denied: {reason}"
        is_permanent = status < 500 and status not in (408, 429) and not _PASSING.search(text)
        return cls(reason, status, is_permanent, _STALE.search(text) is not None)
