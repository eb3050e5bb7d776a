"""HOST:PORT."""

import ipaddress
from typing import NamedTuple


class Address(NamedTuple):
    host: str  # Without brackets.
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        if not host or not port.isdecimal() or int(port) > 65535:
            raise ValueError(f"{text!r} is no HOST:PORT")
        return cls("127.0.0.1" if host == "localhost" else host.strip("[]"), int(port))

    @property
    def is_loopback(self) -> bool:
        """Looks no name up, so that a name server cannot turn the access rules off."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
