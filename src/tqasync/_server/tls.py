"""The certificate with which a controller or a unit serves, if its settings name one."""

import hashlib
import re
import ssl
from dataclasses import dataclass
from typing import Self

from tqasync._settings import Settings
from tqasync.errors import ConfigError

_PEM = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)


@dataclass(frozen=True)
class Certificate:
    context: ssl.SSLContext
    fingerprint: str
    """Its SHA-256, by which an address names it."""

    @classmethod
    def load(cls, settings: Settings) -> Self | None:
        cert, key = settings.tls_cert, settings.tls_key
        if cert is None:
            if key is not None:
                raise ConfigError("tls_key needs its certificate: set tls_cert too")
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(cert, key, password="")  # or OpenSSL would ask the terminal
            own, *_ = _PEM.findall(cert.read_text(errors="replace"))
            return cls(context, hashlib.sha256(ssl.PEM_cert_to_DER_cert(own)).hexdigest())
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"cannot use tls_cert={cert} with tls_key={key} ({error}): give a certificate "
                "and its key as PEM files, the key without a password"
            ) from None
