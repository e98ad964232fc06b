"""Each takes a setting's value, as text or in its own type, and the name to blame."""

import math
import os
import re
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import Any

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def parse_path(path: Any, name: str) -> Path:
    if not (isinstance(path, str | os.PathLike) and path):
        raise ValueError(f"{name} must be a path, not {path!r}")
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's raises for ~nobody)


def parse_duration(duration: Any, name: str) -> float:
    seconds = duration
    if isinstance(duration, str) and (found := re.fullmatch(r"(\d*\.?\d+)\s*([smhd]?)", duration)):
        seconds = float(found[1]) * _SECONDS[found[2]]
    if isinstance(seconds, bool) or not (isinstance(seconds, Real) and 0 < float(seconds) < 1e9):
        raise ValueError(f"{name} must be seconds, or text such as '30m' or '2h', not {duration!r}")
    return float(seconds)


def parse_share(share: Any, name: str) -> float:
    try:
        text = str(share).strip()
        fraction = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        fraction = math.nan
    if not 0 < fraction <= 1:
        raise ValueError(
            f"{name} must be a share of each tier, such as 0.25 or '25%', not {share!r}"
        )
    return fraction


def parse_switch(switch: Any, name: str) -> bool:
    text = str(switch).lower()
    if text not in ("true", "false", "1", "0", "yes", "no"):
        raise ValueError(f"{name} must be true or false, not {switch!r}")
    return text in ("true", "1", "yes")


def parse_count(count: Any, name: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", str(count)):
        raise ValueError(f"{name} must be a whole number above zero, not {count!r}")
    return int(count)


def parse_text(text: Any, name: str) -> str:
    if not (isinstance(text, str) and text):
        raise ValueError(f"{name} must be text, not {text!r}")
    return text


def parse_endpoint(endpoint: Any, name: str) -> str:
    if not re.fullmatch(r"ipc://.+|tcp://\S+:[0-9]{1,5}", str(endpoint)):
        raise ValueError(f"{name} must be ipc://PATH or tcp://HOST:PORT, not {endpoint!r}")
    return str(endpoint)


def one_of(*choices: str) -> Callable[[Any, str], str]:
    def parse(text: Any, name: str) -> str:
        if text not in choices:
            raise ValueError(f"{name} must be {' or '.join(choices)}, not {text!r}")
        return str(text)

    return parse
