#!/usr/bin/env python3
"""An MCP gateway for Termux: files, jobs, Termux:API and other MCP servers behind a bearer token.

Run `python sully_mcp.py start`. This file is the whole program, and needs Python 3.14 or later.

Trusted: the owner, the config, and the programs that the config names. Untrusted: other apps and
web pages, which can reach loopback but have no token; an agent, which has a token and a set of
scopes; and the output of Termux:API and of upstreams (other MCP servers), except for an upstream's
annotations of its own tools.

Each section depends only on earlier sections. Part 1, the security core, decides who connects, who
may do what, and which paths, programs and addresses are used. Part 2 implements the features
through the core. `CoreBoundaryTest` and `mypy --strict` enforce that Part 2:

- uses no core name that starts with an underscore, and modifies no core table or policy;
- imports and calls nothing that starts a process, opens a socket or takes a `str` as a path;
- constructs no `Principal`, `Program` or path object. The exceptions are paths that the owner typed
  on the command line and paths that the gateway recorded in its own undo journals.

Part 1: the security core
    Bootstrap           re-executes this file in an isolated interpreter
    Errors              the exception types
    JSON                strict parsing
    Schemas             JSON Schema from type annotations, and the validator
    Path types          the only file system primitives, and the state files
    Cancellation        threads, cancellation tokens and semaphores
    Config              the config's fields, and reading and editing it
    Redaction           the secrets that results and logs must not contain
    Authorization       principals, scopes and revocation
    Call pipeline       the table of tool scopes, and the one function that runs a tool
    Path policy         which paths a caller may read and write
    Processes           which programs may start
    Termux policy       which Termux commands may run, with which arguments
    Network policy      which addresses the gateway connects to
    HTTP server         everything that a caller without a token can reach

Part 2: the features
    Jobs                programs whose state and output are stored on disk
    Journal             the record of each change to files, crash recovery and expiry
    Transactions        changes to files, and their undo
    Text                encodings and paging
    Images              size checks and resizing
    Documents           text extraction
    Selection           globs and filters
    Read tools          echo_safe, fs_read, fs_list, fs_metadata, fs_find
    Write tools         fs_write, fs_edit
    Move tools          fs_mkdir, fs_copy, fs_move, fs_delete, fs_undo
    Job tools           shell_exec, the job tools and profiles
    Termux tools        termux_api, and the commands with a dedicated tool
    Transports          JSON-RPC over HTTP and stdio, as a client
    MCP client          version negotiation, and validation of an upstream's lists
    Upstreams           the lifecycle of an upstream, and the retry rule
    Catalog             all tools, prompts and resources by name
    Dispatcher          the MCP server's method table
    Admin               the admin actions
    Daemon              start, stop and restart after a kill
    Stdio relay         MCP on stdin and stdout
    Command line        the subcommands

Licence: https://polyformproject.org/licenses/noncommercial/1.0.0
"""

# ==== Bootstrap ===================================================================================
# Run as a script, this file pipes its bytecode to a new interpreter. That one is isolated (-IS), so
# it imports nothing from this file's directory, which an agent may be able to write to. It is also
# free of the 20 MiB that compilation leaves allocated. These three modules are built into Python.

import marshal
import os
import sys

_BOOTSTRAP_CODE = """
import marshal, os, sys
_, pipe, *sys.argv = sys.argv
__file__ = sys.argv[0]
with open(int(pipe), "rb") as file:
    code = marshal.loads(file.read())
try:
    os.wait()
except ChildProcessError:
    pass
exec(code)
"""

os.environ.pop("MCP_RELEASE_ED25519_PRIVATE_KEY", None)  # no child may inherit a publisher's key

if __name__ == "__main__" and not sys.flags.isolated:
    _read_fd, _write_fd = os.pipe()
    if os.fork() == 0:
        os.close(_read_fd)
        with open(_write_fd, "wb") as _pipe:
            marshal.dump(sys._getframe().f_code, _pipe)
        os._exit(0)
    os.set_inheritable(_read_fd, True)
    _interpreter = [sys.executable, "-IS", "-c", _BOOTSTRAP_CODE, str(_read_fd)]
    os.execv(sys.executable, [*_interpreter, *sys.argv])

if sys.flags.isolated:  # None blocks an import. `shutil` and `http.client` would load these 2 MiB.
    vars(sys)["modules"].update(dict.fromkeys(["bz2", "lzma", "compression.zstd", "ssl"]))

import argparse
import base64
import codecs
import errno
import fcntl
import fnmatch
import hashlib
import heapq
import hmac
import http.client
import http.server
import io
import ipaddress
import itertools
import json
import math
import queue
import re
import select
import shlex
import shutil
import signal
import socket
import stat
import struct
import subprocess
import textwrap
import threading
import time
import typing
import unicodedata
import zlib
from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from datetime import datetime, timedelta
from enum import Enum, StrEnum, auto
from functools import cache, lru_cache, partial, reduce
from typing import (
    IO,
    Annotated,
    Any,
    Final,
    Literal,
    NamedTuple,
    NoReturn,
    Required,
    Self,
    TypedDict,
    Unpack,
    cast,
)
from urllib.parse import urljoin, urlsplit

if sys.flags.isolated:
    del sys.modules["ssl"]  # allows the deferred import

VERSION = "0.3.0"

KIB = 1024  # sizes are in bytes, and times in seconds
MIB = 1024 * KIB
NO_TIMEOUT = 10**9  # locks reject an infinite timeout
MAX_DEPTH = 200  # of JSON values and of directory trees
MAX_RESPONSE_SIZE = 4 * MIB

IS_SCRIPT = __name__ == "__main__"  # the installed command imports this file instead
SCRIPT_PATH = re.sub(f"^{re.escape(os.path.expanduser('~'))}/", "~/", shlex.quote(sys.argv[0]))
PROGRAM_NAME = f"{os.path.basename(sys.executable)} {SCRIPT_PATH}" if IS_SCRIPT else "sully-mcp"

# ==== Errors ======================================================================================

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
RESOURCE_NOT_FOUND = -32002
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022


class GatewayError(Exception):
    """An expected failure, possibly after side effects. The message gives cause and remedy."""

    code = "failed"  # in the admin API
    exit_code = 1


class NotSentError(GatewayError):
    """The request did not reach its target, so a retry is safe."""


class OutcomeUnknownError(GatewayError):
    code = "unknown"


class DeniedError(GatewayError):
    code = "denied"


class DeadlineExceededError(GatewayError):
    code = "late"


class BusyError(GatewayError):
    code = "busy"


class ValidationError(GatewayError):
    code = "invalid"


class NotFoundError(GatewayError):
    code = "not_found"


class ConfigError(GatewayError):
    code = "config"


class UsageError(GatewayError):
    code = "usage"
    exit_code = 2


class NotRunningError(GatewayError):
    code = "not_running"
    exit_code = 3

    def __init__(self, detail: str = "") -> None:
        super().__init__(f"The gateway is not running. {detail}Run {format_command('start')}.")


class RpcError(GatewayError):
    """A violation of HTTP, JSON-RPC or MCP, as opposed to a failure of a tool."""

    def __init__(self, rpc_code: int, message: str, status: int = 200, data: Any = None) -> None:
        super().__init__(message)
        self.rpc_code = rpc_code
        self.status = status
        self.data = data


class CancelledError(BaseException):
    """Raised by a cancelled token. If `reason` is None, the caller expects no response."""

    def __init__(self, reason: GatewayError | None) -> None:
        self.reason = reason


def format_error(error: BaseException) -> str:
    """Return the message, without the errno and file names of an OSError."""
    return getattr(error, "strerror", None) or str(error)


def format_command(arguments: str) -> str:
    return f"`{PROGRAM_NAME} {arguments}`"


# ==== JSON ========================================================================================

Json = dict[str, Any]
Headers = dict[str, str]


def drop_none(**fields: object) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def drop_falsy(**fields: object) -> Json:
    return {key: value for key, value in fields.items() if value}


def pick_keys(value: Json, keys: Collection[str]) -> Json:
    return {key: item for key, item in value.items() if key in keys}


def omit_keys(value: Json, keys: Collection[str]) -> Json:
    return pick_keys(value, value.keys() - keys)


def get_field(value: Any, *keys: str) -> Any:
    """Index into untrusted JSON. Return None if a key is missing or its parent is no object."""
    for key in keys:
        value = value.get(key) if type(value) is dict else None
    return value


def get_object(value: Any, *keys: str) -> Json:
    field = get_field(value, *keys)
    return field if type(field) is dict else {}


def parse_finite_number(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError("a number is not finite")
    return float(text)


def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> Json:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key!r} appears twice")
    return dict(pairs)


_FINITE_NUMBERS: Json = {"parse_float": parse_finite_number, "parse_constant": parse_finite_number}
JSON_DECODER = json.JSONDecoder(**_FINITE_NUMBERS)
JSON_FILE_DECODER = json.JSONDecoder(object_pairs_hook=reject_duplicate_keys, **_FINITE_NUMBERS)
JSONC_COMMENT = r"//[^\r\n]*|/\*.*?\*/"
JSONC_TOKEN = rf'(?s)("(?:\\.|[^"\\])*+"?)|{JSONC_COMMENT}|,(?=(?:\s|{JSONC_COMMENT})*+[}}\]])'

format_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
format_ascii_json = json.JSONEncoder(check_circular=False, separators=(",", ":")).encode
format_indented_json = json.JSONEncoder(ensure_ascii=False, indent=2).encode


def check_json_depth(value: Any, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise RecursionError
    if type(value) in (dict, list):
        for child in value.values() if type(value) is dict else value:
            check_json_depth(child, depth + 1)


def parse_json(data: bytes | str, decoder: json.JSONDecoder = JSON_DECODER) -> Any:
    """Parse JSON that can be traversed and serialized again, or raise ValueError."""
    text = data if isinstance(data, str) else data.decode()
    try:
        value = decoder.decode(text)
        if text.count("[") + text.count("{") > MAX_DEPTH:
            check_json_depth(value)
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep") from None
    return value


def try_parse_json(data: bytes | str, decoder: json.JSONDecoder = JSON_DECODER) -> Any:
    with suppress(ValueError):
        return parse_json(data, decoder)
    return None


def parse_json_file(data: bytes, allow_comments: bool = False) -> Any:
    """Parse hand-edited JSON in any Unicode encoding. `allow_comments` enables VS Code's JSONC."""
    try:
        text = data.decode(json.detect_encoding(data))
        if allow_comments:
            text = re.sub(JSONC_TOKEN, lambda match: match[1] or re.sub(".", " ", match[0]), text)
        return parse_json(text, JSON_FILE_DECODER)
    except ValueError as error:
        raise ValidationError(f"It is not valid JSON in UTF-8: {error}.") from None


def encode_json(value: object) -> bytes:
    return format_json(value).encode(errors="replace")  # clients reject a lone surrogate


def compute_hmac(key: str, text: str) -> str:
    return hmac.digest(key.encode(), text.encode(errors="replace"), "sha256").hex()[:32]


# ==== Schemas =====================================================================================
# Type annotations declare tool arguments, admin params and the config. `build_schema` converts them
# to JSON Schema, which clients are shown and `validate_value` enforces.

JSON_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object"}
PYTHON_TYPES = {name: {key} for key, name in JSON_TYPE_NAMES.items()}
PYTHON_TYPES |= {"number": {int, float}, "array": {list}}
MAX_SAFE_INTEGER = 2**53
LONE_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")


def set_description(description: str) -> Json:
    return {"description": description}


def constrain_range(
    minimum: int, maximum: int | None = None, description: str | None = None
) -> Json:
    return drop_none(description=description, minimum=minimum, maximum=maximum)


def constrain_pattern(pattern: str, description: str) -> Json:
    return {"description": description, "pattern": pattern}


def constrain_choice(words: Iterable[str]) -> Json:
    return {"description": ", ".join(words), "enum": list(words)}  # some clients drop `enum`


def build_schema(annotation: Any) -> Json:
    """Convert a type to JSON Schema. `Annotated` metadata are dicts of additional keywords."""
    match typing.get_origin(annotation), typing.get_args(annotation):
        case typing.Annotated, (base, *keywords):
            return reduce(lambda schema, extra: schema | extra, keywords, build_schema(base))
        case typing.Union | typing.Required, (base, *_):  # the only union is `X | None`
            return build_schema(base)
        case typing.Literal, words:
            return {"type": "string"} | constrain_choice(words)
        case _, (item,):
            return {"type": "array", "items": build_schema(item)}
        case _, (key, value):
            keys, values = map(build_schema, (key, value))
            return {"type": "object", "propertyNames": keys, "additionalProperties": values}
    if typing.is_typeddict(annotation):
        return build_object_schema(annotation.__annotations__, sorted(annotation.__required_keys__))
    return {"type": JSON_TYPE_NAMES[annotation]}


def build_object_schema(annotations: Json, required: list[str]) -> Json:
    properties = {name: build_schema(annotation) for name, annotation in annotations.items()}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | drop_falsy(required=required)


def build_parameter_schema(function: Callable[..., Any]) -> Json:
    """Describe the parameters after `context`. `**fields` is an `Unpack[TypedDict]` or `Any`."""
    annotations = omit_keys(function.__annotations__, ["context", "return", "fields"])
    required = list(annotations)[: len(annotations) - len(function.__defaults__ or ())]
    fields = function.__annotations__.get("fields")
    if fields is Any:
        return omit_keys(build_object_schema(annotations, required), ["additionalProperties"])
    for typed_dict in typing.get_args(fields):
        annotations |= typed_dict.__annotations__
        required += typed_dict.__required_keys__
    return build_object_schema(annotations, required)


def find_violation(schema: Json, value: Any) -> str | None:
    """Describe the first constraint that `value` violates, ignoring its children."""
    if type(value) not in PYTHON_TYPES[schema["type"]]:
        return f"be of type {schema['type']}".replace("boolean", "boolean: true or false")
    if type(value) is str and not value.isascii() and LONE_SURROGATE_PATTERN.search(value):
        return "be valid Unicode, without a lone surrogate"
    if "enum" in schema and value not in schema["enum"]:
        return f"be one of: {schema['description']}"
    maximum = schema.get("maximum", MAX_SAFE_INTEGER)
    if "minimum" in schema and not schema["minimum"] <= value <= maximum:
        return f"be from {schema['minimum']} to {maximum}"
    max_length = schema.get("maxLength", schema.get("maxItems"))
    if max_length and len(value) > max_length:
        return f"be no longer than {max_length}"
    if "pattern" in schema and not re.fullmatch(schema["pattern"], value):
        return f"be {schema['description']}"
    return None


def validate_value(schema: Json, value: Any, name: str = "", allow_unknown: bool = False) -> Any:
    """Return a validated copy of `value`. No message quotes the value, which may be a secret."""
    if type(value) is float and value.is_integer():
        value = int(value)
    if violation := find_violation(schema, value):
        raise ValidationError(f"{name or 'The value'} must {violation}.")
    if type(value) is list:
        return [
            validate_value(schema["items"], item, f"{name}[{index}]", allow_unknown)
            for index, item in enumerate(value)
        ]
    if type(value) is dict:
        return validate_object(schema, value, name and f"{name}.", allow_unknown)
    return value


def validate_object(
    schema: Json, value: Json, prefix: str = "", allow_unknown: bool = False
) -> Json:
    properties = schema.get("properties", {})
    validated = {}
    for key, item in value.items():
        item_schema = properties.get(key, schema.get("additionalProperties"))
        if item_schema is False and not allow_unknown:
            raise ValidationError(f"{prefix + key[:60]!r} is unknown. Known: {list(properties)}.")
        if "propertyNames" in schema:
            validate_value(schema["propertyNames"], key, f"The key {prefix + key[:60]!r}")
        if not item_schema:
            validated[key] = item
        elif item is not None:  # models send null for an omitted argument
            validated[key] = validate_value(item_schema, item, prefix + key, allow_unknown)
    for key in schema.get("required", ()):
        if key not in validated:
            raise ValidationError(f"{prefix}{key} is required.")
    return validated


def get_allowed_types(schema: Any) -> set[type]:
    """Return the types that a schema, possibly an upstream's, names in `type` or `anyOf`."""
    match schema:
        case {"anyOf": list(branches)}:
            return set().union(*map(get_allowed_types, branches))
        case {"type": list(names)}:
            return get_allowed_types({"anyOf": [{"type": name} for name in names]})
    return PYTHON_TYPES.get(str(get_field(schema, "type")), set())


def coerce_value(schema: Any, value: Any) -> Any:
    """Parse text such as "50" where `schema` expects another type. Some clients send only text."""
    if type(value) is not str or get_field(schema, "type") == "string":
        return value
    types = get_allowed_types(schema)
    parsed = try_parse_json(value)
    return parsed if type(parsed) in types and str not in types else value


def validate_arguments(schema: Json, raw_arguments: Json) -> Json:
    """Coerce and validate a call's arguments.

    Some clients fill each optional argument with "", 0 or false. Such a value counts as omitted if
    it is invalid. Where omission would select more, as for `pattern`, the schema allows "".
    """
    arguments = {}
    for key, raw_value in raw_arguments.items():
        item_schema = schema["properties"].get(key)
        value = coerce_value(item_schema, raw_value)
        if value in ("", 0) and item_schema and key not in schema.get("required", ()):
            if item_schema["type"] == "string":
                value = ""
            if find_violation(item_schema, value):
                continue
        arguments[key] = value
    return validate_object(schema, arguments)


# ==== Path types ==================================================================================
# All file system access in Part 2 is a method of these types. A caller's text becomes a
# `ReadablePath` or a `WritablePath` only through the path policy, and a `StatePath` only as one
# file name in a state directory. `parent` and `relocate` derive paths without taking any text.

IGNORABLE_CHARACTER_PATTERN = (  # Unicode's Default_Ignorable_Code_Point
    "[\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e\u2060-\u206f"
    "\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufff8\U0001bca0-\U0001bca3\U0001d173-\U0001d17a"
    "\U000e0000-\U000e0fff]"
)
STAGING_PREFIX = ".sully-draft-"  # starts the name of an unfinished file
RENAME_LOCK = threading.RLock()  # hides the moment between the two renames that replace a file

Stat = os.stat_result


def compose_text(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def fold_text(text: str) -> str:
    return text.lower() if text.isascii() else compose_text(text.casefold())


def get_path_key(path: str) -> str:
    """Return a key that is equal for all spellings that may name one file on Android.

    Shared storage ignores case, Unicode form and ignorable characters, and an app's directory is
    mounted twice.
    """
    if not path.isascii():
        path = re.sub(IGNORABLE_CHARACTER_PATTERN, "", path)
    return fold_text(path).replace("/data/user/0/", "/data/data/", 1)


def list_prefixes(path: str) -> list[str]:
    """Return `/a`, `/a/b` and `/a/b/c` for `/a/b/c`."""
    return list(itertools.accumulate(f"/{name}" for name in path.split("/") if name))


def is_within(path: str, directory: str) -> bool:
    return f"{path}/".startswith(directory.rstrip("/") + "/")


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _get_descriptor_path(fd: int) -> str:
    return os.readlink(f"/proc/self/fd/{fd}")


class ReadablePath(str):
    """An absolute path without symlinks, except possibly for its last component."""

    @property
    def name(self) -> str:
        return self.rpartition("/")[2]

    def lstat(self) -> Stat:
        with RENAME_LOCK:
            return os.lstat(self)

    def try_lstat(self) -> Stat | None:
        try:
            return self.lstat()
        except FileNotFoundError, NotADirectoryError:
            return None

    def list_names(self) -> list[str]:
        return os.listdir(self)

    def read_symlink(self) -> str:
        return os.readlink(self)

    def count_free_bytes(self) -> int:
        return shutil.disk_usage(self).free

    def open(self) -> _Descriptor:
        """Open for reading. Fail if a symlink has been swapped in since the path was resolved."""
        return self._open(os.O_RDONLY)

    def _open(self, flags: int) -> _Descriptor:
        with RENAME_LOCK:
            fd = os.open(self, flags | os.O_NOFOLLOW | os.O_NONBLOCK)  # a FIFO must not block
            try:
                self._verify_descriptor(fd)
            except OSError:
                os.close(fd)
                raise
        return _Descriptor(fd)

    def _verify_descriptor(self, fd: int) -> None:
        opened_path = _get_descriptor_path(fd)
        if opened_path != self and get_path_key(opened_path) != get_path_key(self):
            raise PermissionError(errno.EPERM, "The path now contains a symlink", self)
        metadata = os.fstat(fd)
        config_metadata = metadata.st_nlink > 1 and CONFIG_FILE.try_lstat()
        if config_metadata and os.path.samestat(metadata, config_metadata):
            raise PermissionError(errno.EPERM, "It is a hard link to a protected file", self)

    def relocate(self, old_base: ReadablePath, new_base: WritablePath) -> WritablePath:
        """Return the counterpart of this path in a copy of the tree `old_base`."""
        return WritablePath(new_base + self.removeprefix(old_base))


class _Descriptor(int):
    """A file descriptor that a `with` statement closes."""

    def __enter__(self) -> int:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self)


class WritablePath(ReadablePath):
    @property
    def parent(self) -> Self:
        return type(self)(self.rpartition("/")[0] or self[:1])

    def create_file(
        self, chunks: Iterable[bytes], mode: int = 0o666, sync: bool = True, checksum: int = 0
    ) -> int:
        """Create a file with at most the permissions in `mode`. Return the updated CRC-32."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with _Descriptor(os.open(self, flags, mode & 0o777)) as fd:
            for chunk in chunks:
                checksum = zlib.crc32(chunk, checksum)
                while chunk:
                    chunk = chunk[os.write(fd, chunk) :]
            if sync:
                os.fsync(fd)
        return checksum

    def open_for_append(self) -> IO[bytes]:
        return open(self._open(os.O_WRONLY | os.O_APPEND), "ab", 0)

    def create_directory(self, mode: int = 0o777) -> None:
        os.makedirs(self, mode, exist_ok=True)

    def create_symlink(self, target: str) -> None:
        os.symlink(target, self)

    def set_mode(self, mode: int) -> None:
        with suppress(OSError):  # shared storage has no modes
            os.chmod(self, stat.S_IMODE(mode))

    def set_metadata(self, mode: int, mtime_ns: int) -> None:
        with suppress(OSError):
            os.utime(self, ns=(time.time_ns(), mtime_ns))
        self.set_mode(mode)

    def rename(self, target: WritablePath) -> None:
        _check_pinned_paths(self, target)
        with RENAME_LOCK:
            os.replace(self, target)

    def remove_empty_directory(self) -> None:
        os.rmdir(self)

    def remove(self) -> None:
        """Remove a file, a symlink or a whole tree, if it exists."""
        try:
            os.remove(self)
        except IsADirectoryError:
            shutil.rmtree(self, onexc=_retry_removal)
        except FileNotFoundError:
            pass


def _retry_removal(function: object, path: str, error: BaseException) -> None:
    """Let `rmtree` remove the content of a directory that its owner may not read or write."""
    for directory in (os.path.dirname(path), path):
        is_locked = not os.access(directory, os.R_OK | os.W_OK | os.X_OK)
        if is_locked and stat.S_ISDIR(os.lstat(directory).st_mode):
            os.chmod(directory, 0o700)
            return WritablePath(path).remove()
    raise error


# The Termux:API app opens a path at some time after its command has returned. Until a restart, no
# rename may put a symlink on the way to such a path, or a file where the app is yet to write.
_PINNED_PATHS: dict[str, set[str]] = defaultdict(set)  # by the key of each of their prefixes
_RESERVED_PATHS: set[str] = set()  # those that do not exist yet


def _check_pinned_paths(source: WritablePath, target: WritablePath) -> None:
    if not isinstance(target, WritablePath):  # mypy accepts a value of type Any
        raise TypeError("target must be a WritablePath")
    for path in _PINNED_PATHS.get(get_path_key(target), ()):
        incoming = "/".join([source, *path.split("/")[target.count("/") + 1 :]])
        is_redirected = os.path.realpath(incoming) != incoming
        if is_redirected or (path in _RESERVED_PATHS and os.path.lexists(incoming)):
            raise GatewayError(f"Termux:API may still open or write {path!r}. Use another name.")


class StatePath(WritablePath):
    """One of the gateway's own files. SIGKILL can come at any time, so each is either replaced
    atomically or only appended to.
    """

    def __truediv__(self, name: str) -> StatePath:
        if "/" in name or name in ("", ".", ".."):
            raise ValueError(f"{name!r} is not a file name")
        return StatePath(f"{self}/{name}")

    def open_stream(self, mode: str) -> IO[bytes]:
        return open(self, mode, 0, opener=_open_private)

    def read_bytes(self) -> bytes:
        """Return the content, which is empty if the file is missing."""
        with suppress(FileNotFoundError, NotADirectoryError), self.open_stream("rb") as file:
            return file.read()
        return b""

    def list_children(self) -> list[StatePath]:
        with suppress(FileNotFoundError):
            return [self / name for name in self.list_names()]
        return []

    def write_atomically(self, data: bytes, mode: int = 0o600) -> None:
        """Replace the file. The caller must exclude concurrent writers."""
        staging_path = StatePath(f"{self}.tmp")  # a fixed name, so crashes leave at most one
        staging_path.remove()
        staging_path.create_file([data], mode)
        os.replace(staging_path, self)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other threads and processes, by a lock on the file `NAME.lock`."""
        with StatePath(f"{self}.lock").open_stream("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


PROGRAM_FILE = os.path.realpath(__file__)
PREFIX = os.environ.get("PREFIX", "")
HOME_DIR = os.path.abspath(os.path.expanduser("~"))
STORAGE_DIR = ReadablePath(f"{HOME_DIR}/storage")
BOOT_SCRIPT = StatePath(f"{HOME_DIR}/.termux/boot/sully-termux-mcp")

_CONFIG_HOME = os.path.join(HOME_DIR, os.environ.get("XDG_CONFIG_HOME") or ".config")
CONFIG_DIR = StatePath(f"{_CONFIG_HOME}/sully-mcp")
CONFIG_FILE = CONFIG_DIR / "config.json"

_DATA_HOME = os.path.join(HOME_DIR, os.environ.get("XDG_DATA_HOME") or ".local/share")
DATA_DIR = StatePath(f"{_DATA_HOME}/sully-mcp")
JOBS_DIR = DATA_DIR / "jobs"
CHANGES_DIR = DATA_DIR / "changes"  # the journals of finished changes
PENDING_DIR = DATA_DIR / "pending"  # unfinished journals, and symlinks to staging files
LISTS_DIR = DATA_DIR / "lists"  # cached listings of upstreams
SENT_DIR = DATA_DIR / "sent"  # a marker for each recent text message and call
EFFECTS_DIR = DATA_DIR / "lasting"  # Termux commands that are still in effect
WORK_DIR = DATA_DIR / "work"  # the default cwd of programs
STATE_DIRS = (JOBS_DIR, CHANGES_DIR, PENDING_DIR, LISTS_DIR, SENT_DIR, EFFECTS_DIR, WORK_DIR)

RESERVE_FILE = DATA_DIR / "reserve"  # disk space that keeps a full disk recoverable
RESERVE_SIZE = MIB
RESERVE_SLICE_SIZE = 64 * KIB
MAX_LOG_SIZE = MIB
LOG_CHECK_INTERVAL = 16 * KIB  # short, because the command line also writes and rotates logs


def abbreviate_home(path: str) -> str:
    return f"~{path.removeprefix(HOME_DIR)}" if is_within(path, HOME_DIR) else path


def create_state_directories() -> None:
    for directory in (CONFIG_DIR, DATA_DIR, *STATE_DIRS):
        directory.create_directory(0o700)


def adjust_disk_reserve(minimum_size: int = 2 * RESERVE_SLICE_SIZE) -> None:
    """Release one slice of the reserve if the disk is full, or refill it if there is space.

    The default `minimum_size` is left for the config, so that a grant can always be revoked.
    """
    with suppress(OSError), RESERVE_FILE.open_stream("ab") as file:
        free_size = DATA_DIR.count_free_bytes()
        size = file.tell()
        if free_size < RESERVE_SLICE_SIZE:
            file.truncate(max(size - RESERVE_SLICE_SIZE, min(size, minimum_size)))
        elif size < RESERVE_SIZE < free_size - RESERVE_SIZE // 4:
            file.write(bytes(RESERVE_SIZE - size))


@lru_cache(maxsize=1)
def format_utc_time(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def format_local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M", time.localtime(seconds))


class Log:
    """A file of timestamped lines, rotated to `NAME.1` when it is nearly full."""

    def __init__(self, name: str) -> None:
        self.path = DATA_DIR / name
        self._lock = threading.Lock()
        self._file: IO[bytes] = io.BytesIO()
        self._bytes_until_check = 0

    def write(self, line: str) -> None:
        """Append a line. On a full disk the line is lost, and the call still succeeds."""
        seconds, milliseconds = divmod(time.time_ns() // 10**6, 1000)
        data = f"{format_utc_time(seconds)}.{milliseconds:03}Z {line}\n".encode()
        with self._lock:
            try:
                if self._bytes_until_check <= 0:
                    self._reopen_file()
                self._bytes_until_check -= self._file.write(data)
            except OSError:
                self._bytes_until_check = 0

    def _reopen_file(self) -> None:
        self._file.close()
        metadata = self.path.try_lstat()
        if metadata and metadata.st_size > MAX_LOG_SIZE - 2 * LOG_CHECK_INTERVAL:
            os.replace(self.path, f"{self.path}.1")
        self._file = self.path.open_stream("ab")
        self._bytes_until_check = LOG_CHECK_INTERVAL


CHANGE_LOG = Log("changes.log")  # separate, so that reads and rejected calls cannot rotate it
AUDIT_LOG = Log("audit.log")  # all other calls
DAEMON_LOG = Log("daemon.log")  # starts, stops, kills and internal errors


def log_internal_error(error: BaseException | None) -> GatewayError:
    """Log the location of an unexpected exception, but not its text, which may quote a secret."""
    frames = []
    traceback = error and error.__traceback__
    while traceback:
        frames.append(f"{traceback.tb_frame.f_code.co_name}:{traceback.tb_lineno}")
        traceback = traceback.tb_next
    DAEMON_LOG.write(f"internal error {type(error).__name__} in {' '.join(frames[-8:])}")
    return GatewayError(f"The gateway had an internal error. {format_command('logs')} shows where.")


# ==== Cancellation ================================================================================
# Every wait blocks on a condition variable, so an idle gateway never wakes.

SLOT_TIMEOUT = 10
MAX_RESUME_GRACE_PERIOD = 2  # to catch up after Android has suspended the process


def start_thread[T: threading.Thread](thread: T) -> T:
    thread.daemon = True
    try:
        thread.start()
    except RuntimeError:
        raise BusyError("The system allows no more threads. Try again shortly.") from None
    return thread


def run_in_thread(function: Callable[..., object], *arguments: object) -> threading.Thread:
    return start_thread(threading.Thread(target=function, args=arguments))


def start_timer(delay: float, function: Callable[[], object]) -> threading.Timer:
    return start_thread(threading.Timer(delay, function))


def notify_waiters(condition: threading.Condition) -> None:
    with condition:
        condition.notify_all()


class CancellationToken:
    def __init__(self, on_first_check: Callable[[CancellationToken], None] | None = None) -> None:
        self.error: CancelledError | None = None
        self.callbacks: list[Callable[[], object]] = []
        self.on_first_check = on_first_check  # defers setup that a quick call does not need

    def cancel(self, reason: GatewayError | None = None) -> None:
        if not self.error:
            self.error = CancelledError(reason)
            for callback in self.callbacks.copy():
                callback()

    def raise_if_cancelled(self) -> None:
        if on_first_check := self.on_first_check:
            self.on_first_check = None
            on_first_check(self)
        if self.error:
            raise self.error

    @contextmanager
    def call_on_cancel(self, callback: Callable[[], object]) -> Iterator[None]:
        """Let `callback` interrupt the block. Cancellation overrides the block's own exception."""
        self.callbacks.append(callback)
        try:
            self.raise_if_cancelled()
            yield
        finally:
            self.callbacks.remove(callback)
            self.raise_if_cancelled()

    def wait_until(
        self, condition: threading.Condition, predicate: Callable[[], object], timeout: float
    ) -> bool:
        """Block on `condition` until `predicate()` is true. Return False on timeout."""
        deadline = time.monotonic() + max(timeout, 0)

        def is_done() -> bool:
            return bool(self.error or predicate())

        with self.call_on_cancel(partial(notify_waiters, condition)), condition:
            if condition.wait_for(is_done, timeout):
                return True
            # A late wake-up means a suspension, so a timely response may still be unread.
            delay = time.monotonic() - deadline
            return condition.wait_for(is_done, min(delay, MAX_RESUME_GRACE_PERIOD))

    def wait_for_future(self, future: Future[Any], timeout: float) -> bool:
        condition = threading.Condition()
        future.add_done_callback(lambda _: notify_waiters(condition))
        return self.wait_until(condition, future.done, timeout)


class CancellableSemaphore:
    """A non-reentrant FIFO semaphore. The first `capacity` tokens in `queue` hold it."""

    def __init__(self, name: str, capacity: int) -> None:
        self.name = name
        self.capacity = capacity
        self.condition = threading.Condition()
        self.queue: list[CancellationToken] = []

    @contextmanager
    def acquire(self, token: CancellationToken) -> Iterator[None]:
        def has_slot() -> bool:
            return token in self.queue[: self.capacity]

        self.queue.append(token)
        try:
            if not has_slot() and not token.wait_until(self.condition, has_slot, SLOT_TIMEOUT):
                detail = f"none of its {self.capacity} slots became free in {SLOT_TIMEOUT} s"
                raise BusyError(f"{self.name} is busy: {detail}. Nothing ran.")
            yield
        finally:
            self.queue.remove(token)
            if self.queue:
                notify_waiters(self.condition)


# ==== Config ======================================================================================

FORMAT = 1  # of the config, job records and journals
MAX_ARGUMENT_SIZE = 128 * KIB - 1  # Linux's limit

GRANTS = {
    "files": "read, change and delete files in the roots",
    "device": "sensors, alarms, speech, dialogs, sound, torch, sharing, wallpaper, set clipboard",
    "storage": "photos, downloads and all shared storage, as roots",
    "location": "position, cell towers, Wi-Fi details",
    "camera": "take photos",
    "microphone": "record sound, speech to text",
    "clipboard": "read the clipboard",
    "notifications": "read all notifications, SMS codes too",
    "contacts": "read the contacts",
    "sms": "read text messages",
    "sms-send": "send text messages",
    "calls": "read the call log and SIM details",
    "dial": "place calls",
    "network": "downloads, opening links, NFC, the Wi-Fi switch",
    "purge": "permanently delete files from a .trash",
    "shell": "all that you can do in Termux, and read every token",
}
DEFAULT_CONFIG: Json = {
    "format": FORMAT,
    "host": "127.0.0.1",
    "port": 8765,
    "concurrency": 4,
    "wakeLock": True,
    "autoRestart": False,
    "grants": ["files", "device"],
    "grantsUntil": {},
    "roots": ["~/sully"],
    "origins": [],
    "clients": {},
    "profiles": {},
    "upstreams": {},
}

ID_PATTERN = "[A-Za-z0-9_-]{1,32}"
HEADER_NAME_PATTERN = r"[!#$%&'*+.^_`|~0-9A-Za-z-]+"
ORIGIN_PATTERN = r"[a-z][a-z+.-]{0,30}://([a-z0-9_.-]{1,253}|\[[0-9a-f:]{2,39}\])(:[0-9]{1,5})?"
DIRECTORY_PATTERN = r"~|~?/[^\0]*"
SCOPE_PATTERN = "|".join([*GRANTS, f"(profile|upstream):{ID_PATTERN}", DIRECTORY_PATTERN])

Id = Annotated[str, constrain_pattern(ID_PATTERN, "1 to 32 letters, digits, _ or -")]
Token = Annotated[str, constrain_pattern("[0-9a-fA-F]{64}", "64 hex digits")]
Grant = Annotated[str, constrain_choice(GRANTS)]
Scope = Annotated[str, constrain_pattern(SCOPE_PATTERN, "a grant, profile:ID, upstream:ID or path")]
Directory = Annotated[str, constrain_pattern(DIRECTORY_PATTERN, "a path that starts with / or ~/")]
Argument = Annotated[
    str, constrain_pattern(r"[^\0]*", "text without a NUL"), {"maxLength": MAX_ARGUMENT_SIZE}
]
Command = Annotated[str, constrain_pattern(r"[^\0/]+|~?/[^\0]+", "a name, or a path from / or ~/")]
VariableName = Annotated[str, constrain_pattern(r"[^\0=]+", "a name without = or NUL")]
HeaderName = Annotated[str, constrain_pattern(HEADER_NAME_PATTERN, "a header name")]
Timeout = Annotated[int, constrain_range(0, 7 * 86400, "Seconds; 0 is no limit.")]


class ProgramConfig(TypedDict, total=False):
    args: list[Argument]
    env: dict[VariableName, Argument]
    cwd: Directory
    trustRoots: bool
    readOnly: bool


class ProfileConfig(ProgramConfig, total=False):
    command: Required[Command]
    description: Annotated[str, {"maxLength": 2000}]
    timeout: Timeout
    allowArgs: bool


class UpstreamConfig(ProgramConfig, total=False):
    command: Command
    url: str
    headers: dict[HeaderName, Annotated[str, constrain_pattern("[ -~]*", "printable ASCII")]]
    allowedTools: list[Annotated[str, constrain_pattern("[^*]+", "a name; * works only in admin")]]
    resources: bool
    prefix: Annotated[
        str, constrain_pattern("[A-Za-z0-9_-]{0,40}", "0 to 40 letters, digits, _, -")
    ]
    enabled: bool
    timeout: Annotated[int, constrain_range(1, 86400)]
    idleTimeout: Timeout


class ClientConfig(TypedDict, total=False):
    token: Required[Token]
    only: list[Scope]
    readOnly: bool


class Config(TypedDict, total=False):
    format: Required[Annotated[int, constrain_range(FORMAT, FORMAT)]]
    host: Literal["127.0.0.1", "::1"]
    port: Annotated[int, constrain_range(0, 65535)]
    mcpToken: Required[Token]
    adminToken: Required[Token]
    concurrency: Annotated[int, constrain_range(1, 64)]
    wakeLock: bool
    autoRestart: bool
    grants: list[Grant]
    grantsUntil: dict[Grant, Annotated[float, constrain_range(0, 2**33)]]
    roots: list[Directory]
    origins: list[Annotated[str, constrain_pattern(ORIGIN_PATTERN, "like https://example.org")]]
    clients: dict[Id, ClientConfig]
    profiles: dict[Id, ProfileConfig]
    upstreams: dict[Id, UpstreamConfig]


CONFIG_SCHEMA = build_schema(Config)


def generate_token() -> str:
    return os.urandom(32).hex()


def list_tokens(config: Json) -> list[str]:
    client_tokens = [client["token"] for client in config["clients"].values()]
    return [config["mcpToken"], config["adminToken"], *client_tokens]


def validate_config(value: Any) -> Json:
    """Return a validated deep copy, with the defaults filled in."""
    if type(get_field(value, "format")) is int and value["format"] > FORMAT:
        raise ValidationError(f"format {value['format']} needs a newer sully-mcp.")
    config = validate_object(CONFIG_SCHEMA, DEFAULT_CONFIG | validate_value(CONFIG_SCHEMA, value))
    tokens = list_tokens(config)
    if len(set(tokens)) < len(tokens):
        raise ValidationError("mcpToken, adminToken and the clients' tokens must differ.")
    for upstream_id, entry in config["upstreams"].items():
        if ("command" in entry) == ("url" in entry):
            raise ValidationError(f"upstreams.{upstream_id} must have either command or url.")
    return config


def read_config() -> Json:
    """Raise ConfigError if the file is missing or invalid, and OSError if it is unreadable."""
    if not os.path.exists(CONFIG_FILE):
        raise ConfigError(f"{CONFIG_FILE} is missing. Run {format_command('start')}.")
    try:
        return validate_config(parse_json_file(CONFIG_FILE.read_bytes()))
    except ValidationError as error:
        raise ConfigError(f"Fix {CONFIG_FILE}: {error}") from None


def get_timed_grants(config: Json) -> dict[str, float]:
    return {
        grant: expiry for grant, expiry in config["grantsUntil"].items() if expiry > time.time()
    }


@contextmanager
def edit_config() -> Iterator[Json]:
    """Yield the config under its lock, and save any change. Create whatever is missing."""
    create_state_directories()
    with (CONFIG_DIR / "config").lock():
        saved = read_config() if CONFIG_FILE.try_lstat() else None
        initial = DEFAULT_CONFIG | {"mcpToken": generate_token(), "adminToken": generate_token()}
        config = validate_config(saved or initial)
        config["grantsUntil"] = get_timed_grants(config)
        if "~/sully" in config["roots"]:
            with suppress(FileExistsError):
                os.mkdir(f"{HOME_DIR}/sully")
        yield config
        if config != saved:
            text = format_indented_json(validate_config(config)) + "\n"
            adjust_disk_reserve(minimum_size=0)
            StatePath(os.path.realpath(CONFIG_FILE)).write_atomically(text.encode())


def update_config(**changes: object) -> Json:
    with edit_config() as config:
        config |= drop_none(**changes)
    return config


# ==== Redaction ===================================================================================
# The successful output of a profile or an upstream is data, so only our tokens and the entry's
# `Secrets.declared` are redacted from it. Errors, admin listings and logged commands also lose
# `Secrets.suspected`, which may include harmless values. Files and shell output are not redacted.

REDACTED = "***"
SECRET_WORDS = "keys?|token|secrets?|pass(?:words?|wd|phrase)?|pwd|auth|credentials?|cookies?"
SECRET_NAME = f"(?:{SECRET_WORDS})(?![a-z])"  # excludes MAX_TOKENS
QUOTABLE_VALUE = r"""(?:"([^"]+)"|'([^']+)'|([^\s"'&;]+))"""
URL_PASSWORD_PATTERN = r"://[^\s/:@]*:(\S+)@"
SUSPECTED_SECRET_PATTERNS = (  # the last matched group is the secret
    URL_PASSWORD_PATTERN,
    r"://([^\s/:@]{12,})@",  # scheme://SECRET@host
    rf"""{SECRET_NAME}[\w-]{{0,30}}["']?(?:=|: ?){QUOTABLE_VALUE}""",  # API_KEY=SECRET
    rf"(?:[-_]|\.(?=pass)){SECRET_NAME} +{QUOTABLE_VALUE}",  # --api-key SECRET
    rf"(?:\bBearer|Authorization: ?\w+|(?:sshpass|zip) .{{0,30}}?-p) +{QUOTABLE_VALUE}",
    r"(?:\s-u|--user)[ =]?[^\s:]*:([^\s\"']+)",  # curl -u user:SECRET
    rf"\b(?:mysql|mariadb).{{0,200}}\s-p{QUOTABLE_VALUE}",
    r"(?<![\w+-])(?=[\w+-]{20})([\w+-]*?(?:\d[a-z]+\d|[a-z]\d+[a-z])[\w+-]*)",  # a random string
)
PLAIN_WORD_PATTERN = "(?:[A-Z]?[a-z]{1,15}|[A-Z]{1,15})"
HARMLESS_VALUE_PATTERN = (  # short, a number, a path, or words such as read-only and Asia/Seoul
    rf".{{0,7}}|\d{{0,10}}|~?/.*|(?!.*{SECRET_NAME}$){PLAIN_WORD_PATTERN}([-_./,:]{PLAIN_WORD_PATTERN})*"
)


class Secrets(NamedTuple):
    declared: Sequence[str] = ()
    suspected: Sequence[str] = ()


def find_suspected_secrets(text: str) -> list[str]:
    return [
        match[match.lastindex or 0]
        for pattern in SUSPECTED_SECRET_PATTERNS
        for match in re.finditer(pattern, text[: 8 * KIB], re.IGNORECASE)
    ]


def is_named_secret(name: str, value: str) -> bool:
    if re.search("(?i)key$", name) and re.fullmatch(PLAIN_WORD_PATTERN, value):  # SORT_KEY=name
        return False
    return bool(re.search(f"(?i){SECRET_NAME}$", name)) and not name.startswith("--no-")


def find_secrets(entry: Json) -> Secrets:
    """Find the secrets in the config entry of a profile or an upstream."""
    args = entry.get("args", [])
    env = entry.get("env", {})
    headers = [  # except for one such as `Accept: application/json`
        value
        for name, value in entry.get("headers", {}).items()
        if re.search(f"(?i){SECRET_WORDS}", name) or not re.fullmatch(HARMLESS_VALUE_PATTERN, value)
    ]
    text = "\n".join([entry.get("url", ""), *args, *env.values(), *headers])

    settings = [*env.items(), *re.findall(r"([\w-]+)=([^\s&]+)", text)]
    settings += [(name, value) for name, value in itertools.pairwise(args) if name.startswith("-")]
    declared = [value for name, value in settings if is_named_secret(name, value)]
    declared += headers + [value.rpartition(" ")[2] for value in headers]  # without "Bearer"
    declared += re.findall(URL_PASSWORD_PATTERN, text)

    words = " ".join(env.values()).split()
    words += re.split("[/?&= ]", " ".join(re.findall(r"://[^\s/?]*(\S*)", text)))
    suspected = [word for word in words if not re.fullmatch(HARMLESS_VALUE_PATTERN, word)]
    suspected += [*entry.get("headers", {}).values(), *find_suspected_secrets(text)]
    is_distinctive = re.compile("(?is)(?!(true|false|none)$).{4}").match
    return Secrets(list(filter(is_distinctive, declared)), list(filter(is_distinctive, suspected)))


def redact_secrets(value: Any, secrets: Sequence[str]) -> Any:
    """Return a redacted copy of text or JSON. One secret may contain another, so sort by length."""
    ordered_secrets = sorted(secrets, key=len, reverse=True)

    def redact_node(node: Any) -> Any:
        if type(node) is dict:
            binary = pick_keys(node, ["data", "blob"]) if "mimeType" in node else {}  # in base64
            return {redact_node(key): redact_node(item) for key, item in node.items()} | binary
        if type(node) is list:
            return list(map(redact_node, node))
        if isinstance(node, str):
            for secret in ordered_secrets:
                node = node.replace(secret, REDACTED)
        return node

    return redact_node(value)


def redact_stream(chunks: Iterable[bytes], secrets: Sequence[str]) -> Iterator[bytes]:
    """Redact a byte stream. The end of a chunk is delayed if it may be the start of a secret."""
    ordered_secrets = sorted(map(str.encode, secrets), key=len, reverse=True)
    delayed = b""
    for chunk in chunks:
        data = delayed + chunk
        delayed = b""
        for secret in ordered_secrets:
            data = data.replace(secret, REDACTED.encode())
        for secret in ordered_secrets:
            for length in range(len(delayed) + 1, min(len(secret), KIB)):
                if data.endswith(secret[:length]):
                    delayed = secret[:length]
        yield data.removesuffix(delayed)
    yield delayed


# ==== Authorization ===============================================================================
# A token identifies a principal, and `_build_accounts` derives its scopes from the config.
#
# Everything that runs for a principal has a `RequestContext`, which accumulates the scopes that it
# has required. When the config changes or a timed grant expires, the policy cancels each context
# whose token or scopes are no longer valid. Nothing watches the file: each HTTP request checks it,
# and the command line sends one after each edit.

OWNER = "(owner)"  # the principal of adminToken
MAIN_CLIENT = "(mcp)"  # the principal of mcpToken; no client id contains parentheses
CALL_TIMEOUT = 24  # some chat apps time out at 30 s
LOGGED_SCOPES_FILE = DATA_DIR / "rights.json"


class Principal(NamedTuple):
    name: str
    bearer_token: str
    origin_scopes: frozenset[str]  # `origin:URL`, if the request came from an allowed web origin


class Account(NamedTuple):
    bearer_token: str = ""
    scopes: frozenset[str] = frozenset()


def list_global_scopes(config: Json) -> frozenset[str]:
    upstreams = config["upstreams"].items()
    return frozenset().union(
        config["grants"],
        get_timed_grants(config),
        (f"root:{root}" for root in config["roots"]),
        (f"origin:{origin}" for origin in config["origins"]),
        (f"profile:{profile_id}" for profile_id in config["profiles"]),
        (f"upstream:{name}" for name, entry in upstreams if entry.get("enabled", True)),
    )


def list_client_directories(client: Json) -> list[str]:
    return [item for item in client.get("only", ()) if item.startswith(("/", "~"))]


def list_client_scopes(config: Json, client: Json) -> frozenset[str]:
    """A client's `only` selects among the grants, profiles and upstreams that are on for all.

    Directories in it restrict the client further. They may lie in any root, even on shared storage.
    A client without one has `directory:*`, so that giving it one cancels its calls that use paths.
    """
    global_scopes = list_global_scopes(config)
    directories = list_client_directories(client)
    only = {*client.get("only", global_scopes), *(["storage"] if directories else [])}
    scopes = {s for s in global_scopes if s in only or s.startswith(("root:", "origin:"))}
    scopes |= {f"directory:{directory}" for directory in directories or ["*"]}
    if any(scope == "shell" or scope.startswith("profile:") for scope in scopes):
        scopes.add("jobs")
    if not client.get("readOnly"):
        scopes.add("write")
    return frozenset(scopes)


def _build_accounts(config: Json) -> dict[str, Account]:
    clients = {MAIN_CLIENT: {"token": config["mcpToken"]}} | config["clients"]
    accounts = {
        name: Account(client["token"], list_client_scopes(config, client))
        for name, client in clients.items()
    }
    owner_scopes = accounts[MAIN_CLIENT].scopes | {"admin", "files"}  # for undo and trash
    return accounts | {OWNER: Account(config["adminToken"], owner_scopes)}


def log_scope_changes(config: Json) -> None:
    """Log the difference from the scopes that were last logged, however the config was edited."""
    scopes = set(list_global_scopes(config))
    for grant, expiry in get_timed_grants(config).items():
        scopes.add(f"{grant} until {format_local_time(expiry)}")
    for name, client in config["clients"].items():
        limits = client.get("only", ["all"]) + (["read-only"] if client.get("readOnly") else [])
        scopes.add(f"client:{name} with {', '.join(limits)}")
    with suppress(OSError), LOGGED_SCOPES_FILE.lock():
        logged = set(map(str, try_parse_json(LOGGED_SCOPES_FILE.read_bytes()) or ()))
        if difference := drop_falsy(on=sorted(scopes - logged), off=sorted(logged - scopes)):
            CHANGE_LOG.write(f"{OWNER} rights {difference}")
            LOGGED_SCOPES_FILE.write_atomically(encode_json(sorted(scopes)))


class Policy:
    """The config that is in effect, and the contexts that run under it."""

    def __init__(self) -> None:
        self._config = read_config()
        self.config = validate_config(self._config)  # a copy for Part 2; the core never reads it
        self.config_error: str | None = None  # set while the file is invalid
        self.subscribers: list[Callable[[Json], None]] = []  # called with each new config
        self.contexts: set[RequestContext] = set()
        self.is_stopping = False
        self.entry_secrets: list[str] = []  # of all profiles and upstreams
        self.file_slots = CancellableSemaphore("The file API", self._config["concurrency"])
        self.termux_slots = CancellableSemaphore("Termux:API", self._config["concurrency"])
        self.rejected_origins: deque[str] = deque(maxlen=5)  # these two are for `doctor`
        self.invalid_token_time: str | None = None

        self._lock = threading.Lock()
        self._accounts = _build_accounts(self._config)
        self._file_version: tuple[int, ...] = ()
        self._next_expiry = math.inf
        self._expiry_timer: threading.Timer | None = None

    def refresh(self) -> None:
        """Apply any change of the config. Without a change, this costs one `stat`.

        If the file is missing or invalid, the last valid config stays in effect. If it has changed
        but is unreadable, this raises and every request fails, because it may revoke a scope.
        """
        try:
            metadata = os.stat(CONFIG_FILE)
            file_version = (metadata.st_ctime_ns, metadata.st_ino, metadata.st_size)
        except FileNotFoundError:
            file_version = (0, 0, 0)
        if file_version == self._file_version and time.time() < self._next_expiry:
            return
        with self._lock:
            self._file_version = ()
            # File times are coarse, so a very recent one can hide a second edit.
            is_stable = abs(time.time_ns() - file_version[0]) > 20_000_000
            try:
                self._config = read_config()
                self.config = validate_config(self._config)
                self.config_error = None
            except ConfigError as error:
                self.config_error = f"{error} The last valid config is in use."
            self._apply_config()
            if is_stable:
                self._file_version = file_version

    def _apply_config(self) -> None:
        self._next_expiry = min(get_timed_grants(self._config).values(), default=math.inf)
        self._accounts = _build_accounts(self._config)
        for context in self.contexts.copy():
            if denial := context.find_denial():
                context.token.cancel(denial)
        entries = [*self._config["profiles"].values(), *self._config["upstreams"].values()]
        self.entry_secrets = list(itertools.chain(*itertools.chain(*map(find_secrets, entries))))
        if self._expiry_timer:
            self._expiry_timer.cancel()
        if self._next_expiry < math.inf:
            self._expiry_timer = start_timer(self._next_expiry - time.time(), self._expire_grants)
        log_scope_changes(self._config)
        for subscriber in self.subscribers:
            subscriber(self.config)

    def _expire_grants(self) -> None:
        with suppress(GatewayError, OSError):
            read_config()  # raises if the file is missing, which must not be recreated here
            update_config()
        self._file_version = ()
        self.refresh()

    def authenticate(self, token: str, origin: str | None = None) -> Principal | None:
        encoded_token = token.encode()  # compare_digest rejects non-ASCII text
        origin_scopes = [f"origin:{origin}"] if origin in self._config["origins"] else []
        for name, account in self._accounts.items():
            if hmac.compare_digest(encoded_token, account.bearer_token.encode()):
                return Principal(name, token, frozenset(origin_scopes))
        return None

    def get_scopes(self, name: str) -> frozenset[str]:
        return self._accounts.get(name, Account()).scopes

    def cancel_all(self, reason: GatewayError) -> None:
        for context in self.contexts.copy():
            context.token.cancel(reason)

    def redact_diagnostics(self, value: Any, secrets: Secrets) -> Any:
        return redact_secrets(
            value, [*list_tokens(self._config), *secrets.declared, *secrets.suspected]
        )


class RequestContext:
    """The principal, cancellation token and audit record of a request, a stream or a job."""

    def __init__(self, policy: Policy, principal: Principal, token: CancellationToken) -> None:
        self.policy: Final = policy
        self.principal: Final = principal
        self.token = token
        self.start_time = time.monotonic()
        self._required_scopes = principal.origin_scopes
        self._is_detached = False

        self.params: dict[str, object] = {}  # of the MCP request
        self.is_stateless = False  # MCP 2026-07-28, which has no sessions
        self.on_progress: Callable[[Json], None] | None = None
        self.secrets: Secrets | None = None  # set if a profile or an upstream supplies the result

        self.name = ""  # these three are the audit record
        self.details: Json = {}  # never the content of a file or a message
        self.is_change = False
        policy.contexts.add(self)

    def close(self) -> None:
        self.policy.contexts.discard(self)

    @property
    def scopes(self) -> frozenset[str]:
        return self.policy.get_scopes(self.principal.name)

    def require_scopes(self, *scopes: str) -> None:
        """Raise unless the principal has `scopes` and all earlier ones. They stay required."""
        self._required_scopes = self._required_scopes.union(scopes)
        if time.time() >= self.policy._next_expiry:  # timers stop while the phone sleeps
            self.policy.refresh()
        if denial := self.find_denial():
            raise denial

    def find_denial(self) -> DeniedError | None:
        name, bearer_token, _ = self.principal
        account = self.policy._accounts.get(name) or Account()
        survives_rotation = self._is_detached and name == MAIN_CLIENT  # `tokens.rotate` is routine
        if bearer_token != account.bearer_token and not survives_rotation:
            return DeniedError("The token was replaced or revoked. The owner can pair again.")
        if self._required_scopes <= account.scopes:
            return None
        return DeniedError(self.explain_missing_scope(min(self._required_scopes - account.scopes)))

    def explain_missing_scope(self, scope: str) -> str:
        if scope == "write":
            return "This client is read-only, so it cannot change anything."
        if scope == "jobs":
            return f"Jobs need a profile or the shell grant: {format_command('allow shell')}."
        if scope in self.policy.get_scopes(MAIN_CLIENT):
            command = format_command(f"pair --name {self.principal.name} --only ...")
            return f"This client was not given {scope}. The owner can add it with {command}."
        if scope in GRANTS:
            return (
                f"The {scope} grant is off. The owner can run {format_command('allow ' + scope)}."
            )
        return f"The owner has revoked {scope}."

    def can_access_record(self, client: str, scope: str) -> bool:
        """Return whether this principal may use a job or change that `client` made with `scope`."""
        return "admin" in self.scopes or (client == self.principal.name and scope in self.scopes)

    def detach(self) -> RequestContext:
        """Return a context with the same required scopes, for work that outlives the request."""
        detached = RequestContext(self.policy, self.principal, CancellationToken())
        detached._is_detached = True
        try:
            detached.require_scopes(*self._required_scopes)
            self.token.raise_if_cancelled()  # last, so that `cancel_all` reaches one of the two
        except BaseException:
            detached.close()
            raise
        return detached

    def get_remaining_time(self) -> float:
        self.token.raise_if_cancelled()
        return self.start_time + CALL_TIMEOUT - time.monotonic()

    def check_deadline(self) -> float:
        """Return the remaining time, or raise if there is none."""
        remaining_time = self.get_remaining_time()
        if remaining_time <= 0:
            hint = "Request less. A copy or move with pattern **/* can be repeated until it ends."
            raise DeadlineExceededError(f"The call exceeded {CALL_TIMEOUT} s. {hint}")
        return remaining_time

    def list_output_secrets(self) -> list[str]:
        if self.secrets is None:
            return []
        return [*list_tokens(self.policy._config), *self.secrets.declared]

    def redact_output(self, value: Json) -> Json:
        if self.secrets is None:
            return value
        return dict(redact_secrets(value, self.list_output_secrets()))

    def log_intent(self, **details: object) -> None:
        """Log the call before an irreversible effect, so that even a kill leaves a line."""
        self.details |= details
        self.is_change = True
        self.log_outcome("began")

    def log_outcome(self, outcome: str) -> None:
        milliseconds = (time.monotonic() - self.start_time) * 1000
        line = f"{self.principal.name} {self.name} {outcome} {milliseconds:.1f}ms"
        for key, value in self.details.items():
            if isinstance(value, str):
                value = redact_secrets(value, list_tokens(self.policy._config))[:300]
            line += f" {key}={value!r}"  # repr escapes newlines and terminal control codes
        log = CHANGE_LOG if self.is_change else AUDIT_LOG
        log.write(line)


# ==== Call pipeline ===============================================================================
# `execute_call` is the only function that runs a `Tool`, and a `Tool` without a row in
# `_TOOL_SCOPES` cannot be constructed. Independently of the table, each resource requires its own
# scope from whichever tool uses it: a path needs `files` and its root's scope, `prepare_shell`
# needs `shell`, `prepare_profile` needs `profile:ID`, and `TermuxCall` needs the command's grant.
# Every effect but READ also needs the scope `write`, which a read-only client lacks.


class Effect(Enum):
    """The values are readOnlyHint, destructiveHint and openWorldHint."""

    READ = (True, None, False)
    ADD = (False, False, False)
    MODIFY = (False, True, False)
    EXTERNAL = (False, True, True)


HINT_NAMES = ("readOnlyHint", "destructiveHint", "openWorldHint")


_TOOL_SCOPES: dict[str, tuple[Effect, str]] = {  # the caller needs all of a row's scopes
    "echo_safe": (Effect.READ, ""),  # uses no resource
    "fs_read": (Effect.READ, "files"),
    "fs_list": (Effect.READ, "files"),
    "fs_metadata": (Effect.READ, "files"),
    "fs_find": (Effect.READ, "files"),
    "fs_write": (Effect.MODIFY, "files"),
    "fs_edit": (Effect.MODIFY, "files"),
    "fs_mkdir": (Effect.ADD, "files"),
    "fs_copy": (Effect.MODIFY, "files"),
    "fs_move": (Effect.MODIFY, "files"),
    "fs_delete": (Effect.MODIFY, "files"),
    "fs_undo": (Effect.MODIFY, "files"),
    "shell_exec": (Effect.EXTERNAL, "shell"),
    "job_input": (Effect.EXTERNAL, "shell"),
    "job_output": (Effect.READ, "jobs"),
    "job_status": (Effect.READ, "jobs"),
    "job_cancel": (Effect.MODIFY, "jobs"),
    "job_cleanup": (Effect.MODIFY, "jobs"),
    "termux_battery_status": (Effect.READ, "device"),
    "termux_location": (Effect.READ, "location"),
    "termux_camera_photo": (Effect.ADD, "camera files"),
    "termux_notification": (Effect.ADD, "device"),
    "termux_toast": (Effect.ADD, "device"),
    "termux_tts_speak": (Effect.ADD, "device"),
    "termux_alarm": (Effect.ADD, "device"),
    "termux_clipboard_get": (Effect.READ, "clipboard"),
    "termux_clipboard_set": (Effect.MODIFY, "device"),
    "termux_sms_list": (Effect.READ, "sms"),
    "termux_sms_send": (Effect.EXTERNAL, "sms-send"),
    "termux_torch": (Effect.ADD, "device"),
    "termux_volume": (Effect.ADD, "device"),
    "termux_api": (Effect.EXTERNAL, ""),  # needs the grant of its `command`: see TERMUX_COMMANDS
    # Each of these rows covers a family of tools. `{}` is the id in the config.
    "profile": (Effect.EXTERNAL, "profile:{}"),
    "read-only profile": (Effect.READ, "profile:{}"),
    "upstream": (Effect.EXTERNAL, "upstream:{}"),
    "read-only upstream": (Effect.READ, "upstream:{}"),  # also its prompts and resources
    "admin": (Effect.MODIFY, "admin"),
}
LOGGED_ARGUMENTS = {"path", "source", "destination", "pattern", "rename", "after", "before"}
LOGGED_ARGUMENTS |= {"min_size", "duplicates", "dry_run", "job", "id"}
OS_ERROR_HINTS = {
    errno.ENOENT: "Use fs_list. A glob, or a name that is not UTF-8, needs `pattern`.",
    errno.EACCES: "fs_metadata shows its mode.",
    errno.ENOSPC: f"The owner can free space with {format_command('trash --empty')}. If that"
    " volume has no trash, the owner must remove a file there directly.",
}


class Tool:
    """A tool, an admin action or a forwarded request. `row` is its key in `_TOOL_SCOPES`."""

    def __init__(
        self, row: str, entry_id: str, name: str, handler: Callable[..., Json], schema: Json | None
    ) -> None:
        effect, scopes = _TOOL_SCOPES[row]
        self.name = name
        self.annotations = drop_none(**dict(zip(HINT_NAMES, effect.value, strict=True)))
        self.schema = schema  # None if an upstream validates the arguments
        self._scopes = scopes.format(entry_id).split()
        if self._scopes and effect is not Effect.READ:
            self._scopes.append("write")
        self._needs_file_slot = row.startswith("fs_") and effect is Effect.READ  # or the write lock
        self._handler = handler

    def is_permitted(self, scopes: frozenset[str]) -> bool:
        return scopes.issuperset(self._scopes)


def find_exclusion_reason(entry: Json, listing: Json, is_in_allowed_tools: bool) -> str | None:
    """Return why the config entry of an upstream does not expose the tool `listing`."""
    is_read_only = get_field(listing, "annotations", "readOnlyHint")
    if get_field(listing, "execution", "taskSupport") == "required":
        return "It runs only as a task."
    if entry.get("readOnly") and not is_read_only:
        return "It is not marked read-only."
    if "allowedTools" in entry:
        return None if is_in_allowed_tools else "It is not in allowedTools."
    if is_read_only or get_field(listing, "annotations", "destructiveHint") is False:
        return None
    return "It is not in allowedTools, and may destroy data."


def _run_handler(context: RequestContext, tool: Tool, arguments: Json) -> Json:
    context.require_scopes(*tool._scopes)
    if tool.schema:
        arguments = validate_arguments(tool.schema, arguments)
        context.details = pick_keys(arguments, LOGGED_ARGUMENTS)
    try:
        if tool._needs_file_slot:
            with context.policy.file_slots.acquire(context.token):
                return tool._handler(context, **arguments)
        return tool._handler(context, **arguments)
    finally:
        if "admin" not in tool._scopes:  # an admin action may replace its own token
            context.require_scopes()  # a result is withheld if a scope was revoked meanwhile


def convert_exception(error: BaseException) -> GatewayError:
    if isinstance(error, GatewayError):
        return error
    if not isinstance(error, OSError):
        return log_internal_error(error)
    paths = [str(path) for path in (error.filename, error.filename2) if path]
    names = [repr(abbreviate_home(path).partition(STAGING_PREFIX)[0][:300]) for path in paths]
    cause = ": ".join([format_error(error), *names])
    return GatewayError(f"{cause}. {OS_ERROR_HINTS.get(error.errno or 0, '')}".strip())


def execute_call(context: RequestContext, tool: Tool, arguments: Json) -> Json:
    """Authorize, validate, run, redact and log a call. Raise GatewayError or CancelledError."""
    policy = context.policy
    context.name = tool.name
    outcome = "error"
    try:
        result = _run_handler(context, tool, arguments)
        if result.get("isError"):
            return dict(policy.redact_diagnostics(result, context.secrets or Secrets()))
        outcome = "ok"
        return context.redact_output(result)
    except CancelledError as cancellation:
        if not cancellation.reason:
            outcome = "cancelled"
            raise
        error = cancellation.reason
        outcome = "denied" if isinstance(error, DeniedError) else "cancelled"
    except Exception as exception:
        error = convert_exception(exception)
        outcome = "denied" if isinstance(error, DeniedError) else "error"
    finally:
        context.log_outcome(outcome)

    secrets = context.secrets or Secrets()
    error.args = (policy.redact_diagnostics(str(error), secrets),)
    if isinstance(error, RpcError):
        error.data = policy.redact_diagnostics(error.data, secrets)
    raise error


# ==== Path policy =================================================================================
# `PathResolver` resolves a caller's text to a real path, which must lie in a root. Within a root:
#
#   private     never read or written     our config, data and program; $PREFIX; /proc, /sys, /dev
#   protected   likewise, unless a root   dot entries of the home, and programs on PATH
#   immutable   read, but never moved     each root, and each ancestor of a root or of the above
#   git         read, but never written   .git, HEAD, and any directory that git would read
#   trash       read, but never written   .trash; removing from it needs the `purge` grant
#
# Another call cannot redirect a read or a write by swapping in a symlink: `ReadablePath.open`
# verifies the path of the opened descriptor, and `lock_roots` admits one writer at a time. The
# arguments of a profile have no such protection, because the program opens them itself.

TRASH = ".trash"
MAX_PATH_LENGTH = 4 * KIB
PATH_RULES_LIFETIME = 60
_WRITE_LOCK = CancellableSemaphore("The write lock", 1)

_PRIVATE_PATHS = (
    CONFIG_DIR,
    CONFIG_FILE,
    DATA_DIR,
    PROGRAM_FILE,
    f"{os.path.dirname(PROGRAM_FILE)}/__pycache__",
    f"{HOME_DIR}/sully_mcp.py",  # the boot script runs it
    PREFIX,
    "/proc",
    "/sys",
    "/dev",
)
_PROTECTED_PATHS = (STORAGE_DIR, f"{HOME_DIR}/bin", sys.prefix, sys.base_prefix)
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link", 0: "unreadable"}


def get_kind(metadata: Stat) -> str:
    return _KINDS.get(stat.S_IFMT(metadata.st_mode), "special")


def is_in_trash(path: str) -> bool:
    return f"/{TRASH}/" in get_path_key(f"{path}/")


def find_deepest_directory(path: str, directories: Iterable[str]) -> str | None:
    return max((d for d in directories if is_within(path, d)), key=len, default=None)


def _resolve_symlinks(path: str) -> str:
    """Return the real path. Its last components may be missing. A symlink loop raises OSError."""
    with RENAME_LOCK:
        with suppress(OSError), _Descriptor(os.open(path, os.O_PATH)) as fd:
            return _get_descriptor_path(fd)  # one lookup, where realpath makes one per component
        return os.path.realpath(path, strict=os.path.ALLOW_MISSING)


def _join_unicode_form(directory: str, name: str) -> str:
    """Join `name` in the Unicode form in which it exists, since a model may use the other form."""
    if name.isascii():
        return f"{directory}/{name}"
    forms = (name, compose_text(name), unicodedata.normalize("NFD", name))
    paths = [f"{directory}/{form}" for form in forms]
    return next(filter(os.path.lexists, paths), paths[0])


def _list_aliases(paths: Iterable[str]) -> set[str]:
    """Return each absolute path, each symlink target on the way, and its real path."""
    aliases = set()
    for path in filter(os.path.isabs, paths):
        alias = os.path.normpath(path)
        while alias not in aliases:
            aliases.add(alias)
            with suppress(OSError):  # not a symlink
                alias = os.path.normpath(os.path.join(os.path.dirname(alias), os.readlink(alias)))
        aliases.add(os.path.realpath(path))
    return aliases


def _find_symlinks(directory: str, max_depth: int) -> Iterator[str]:
    with suppress(OSError):
        for entry in list(os.scandir(directory)):
            if entry.is_symlink():
                yield entry.path
            elif max_depth > 1 and entry.is_dir():
                yield from _find_symlinks(entry.path, max_depth - 1)


def _find_dotfile_symlinks() -> Iterator[str]:
    """Find symlinks such as `~/.bashrc` -> `~/dotfiles/bashrc`, whose targets are protected too."""
    for name in os.listdir(HOME_DIR):
        if name == "bin" or (name.startswith(".") and name not in (TRASH, ".cache")):
            path = f"{HOME_DIR}/{name}"
            if os.path.islink(path):
                yield path
            yield from _find_symlinks(path, max_depth=3)


@lru_cache(maxsize=1)
def _resolve_storage_links(storage_mtime: object) -> tuple[dict[str, str], set[str]]:
    """Return the real path of each symlink in `~/storage`, and their aliases. FUSE is slow."""
    links = sorted(_find_symlinks(STORAGE_DIR, max_depth=1))
    return {link: os.path.realpath(link) for link in links}, _list_aliases(links)


class PathRules:
    """The roots and the excluded paths of one config. Use `load_path_rules`."""

    def __init__(
        self, roots: Sequence[str], client_directories: Sequence[str], storage_mtime: object
    ) -> None:
        storage_links, storage_aliases = _resolve_storage_links(storage_mtime)
        self.storage_roots = list(storage_links.values())
        self.named_roots = {os.path.expanduser(root): f"root:{root}" for root in roots}
        named_paths = [*self.named_roots, *map(os.path.expanduser, client_directories)]
        self.real_paths = storage_links | {path: os.path.realpath(path) for path in named_paths}
        for link in storage_links:
            self.named_roots.setdefault(link, "storage")
        self.real_roots = [self.real_paths[root] for root in self.named_roots]

        private_paths = _list_aliases(_PRIVATE_PATHS)
        program_paths = [*_PROTECTED_PATHS, *os.get_exec_path(), *_find_dotfile_symlinks()]
        protected_paths = private_paths | _list_aliases(program_paths)
        self._home_key = get_path_key(os.path.realpath(HOME_DIR))
        self._private_keys = set(map(get_path_key, private_paths))
        self._protected_keys = set(map(get_path_key, protected_paths))
        self._ancestor_keys = self._list_prefix_keys(protected_paths)
        root_keys = self._list_prefix_keys(_list_aliases(named_paths) | storage_aliases)
        self._immutable_keys = self._ancestor_keys | root_keys

    @staticmethod
    def _list_prefix_keys(paths: Iterable[str]) -> set[str]:
        return {prefix for path in paths for prefix in list_prefixes(get_path_key(path))}

    def _is_protected(self, key: str) -> bool:
        directory, _, name = key.rpartition("/")
        is_dotfile = directory == self._home_key and name.startswith(".") and name != TRASH
        return is_dotfile or name.startswith(STAGING_PREFIX) or key in self._protected_keys

    def is_excluded(self, path: str, root: str) -> bool:
        """Return whether any prefix of `path` is private, or is below `root` and protected."""
        root_length = len(get_path_key(root))
        return any(
            prefix in self._private_keys
            or (len(prefix) > root_length and self._is_protected(prefix))
            for prefix in list_prefixes(get_path_key(path))
        )

    def is_accessible(self, path: str) -> bool:
        """Return whether an agent could reach a real path, counting storage as granted."""
        root = find_deepest_directory(path, self.real_roots)
        return not self.is_excluded(path, root) if root else self.is_shared_storage(path)

    def is_shared_storage(self, path: str) -> bool:
        return any(is_within(path, root) for root in ["/storage", *self.storage_roots])


@lru_cache(maxsize=1)
def _build_path_rules(
    roots: Sequence[str], directories: Sequence[str], storage_mtime: object, *cache_keys: object
) -> PathRules:
    return PathRules(roots, directories, storage_mtime)


def load_path_rules(config: Json) -> PathRules:
    """Return cached rules. Only the owner can change what they depend on, and no tool can.

    A change in the config, the home or `~/storage` applies at once, and any other within
    PATH_RULES_LIFETIME.
    """
    storage = STORAGE_DIR.try_lstat()
    mtimes = (storage and storage.st_mtime_ns, os.stat(HOME_DIR).st_mtime_ns)
    period = time.monotonic() // PATH_RULES_LIFETIME
    directories = itertools.chain(*map(list_client_directories, config["clients"].values()))
    return _build_path_rules(tuple(config["roots"]), tuple(directories), *mtimes, period)


class Entry(NamedTuple):
    path: ReadablePath
    metadata: Stat

    @property
    def kind(self) -> str:
        return get_kind(self.metadata)


class OpenFile(NamedTuple):
    path: ReadablePath
    metadata: Stat
    fd: int


class Listing(NamedTuple):
    """One directory of a walk. The walk descends only into what remains in `children`."""

    path: ReadablePath
    children: list[os.DirEntry[str]]

    def get_child_path(self, child: os.DirEntry[str]) -> ReadablePath:
        return ReadablePath(f"{self.path.rstrip('/')}/{child.name}")


class PathResolver:
    """The path policy for one call."""

    def __init__(self, context: RequestContext) -> None:
        self.context = context
        config = context.policy._config
        self.rules = rules = load_path_rules(config)
        roots = [root for root, scope in rules.named_roots.items() if scope in context.scopes]
        self._root_scopes = {rules.real_paths[r]: rules.named_roots[r] for r in reversed(roots)}

        # The caller may use its roots or, if it is confined, only its directories inside them.
        own_directories = list_client_directories(config["clients"].get(context.principal.name, {}))
        context.require_scopes(*(f"directory:{path}" for path in own_directories or ["*"]))
        self._is_confined = bool(own_directories)
        candidates = map(os.path.expanduser, own_directories) if own_directories else roots
        self.directories = {  # from the path as configured to the real path
            path: rules.real_paths[path]
            for path in candidates
            if self.find_root(rules.real_paths[path])
        }
        self._base = next(iter(self.directories.values()), "/")  # of relative paths
        self._real_paths: dict[str, str] = {}

    def format_path(self, path: str) -> str:
        """Return a spelling of a real path that the caller can pass back."""
        relative = path.removeprefix(self._base).lstrip("/") or "."
        return relative if is_within(path, self._base) and not is_within(relative, "~") else path

    def find_root(self, path: str) -> str | None:
        return find_deepest_directory(path, self._root_scopes)

    def _find_real_path(self, raw_path: str, follow_symlink: bool) -> str:
        if "\0" in raw_path or len(raw_path) > MAX_PATH_LENGTH or raw_path.count("/") > MAX_DEPTH:
            limits = f"{MAX_PATH_LENGTH} characters or {MAX_DEPTH} directories"
            raise ValidationError(f"A path cannot contain a NUL, or exceed {limits}.")
        if re.match(r"(?i)[a-z][a-z0-9+.-]*://|file:/", raw_path):
            raise ValidationError(f"{raw_path!r} is a URI. Pass a path, such as ~/sully/a.txt.")
        if is_within(raw_path, "~"):
            raw_path = HOME_DIR + raw_path[1:]
        path = os.path.join(self._base, raw_path).rstrip("/")
        directory, _, name = path.rpartition("/")
        if not (follow_symlink or name in ("", ".", "..") or path in self.directories):
            return os.path.join(self._find_real_path(f"{directory}/", True), name)
        if path not in self._real_paths:
            stored_path = reduce(_join_unicode_form, path.split("/"))
            self._real_paths[path] = _resolve_symlinks(stored_path or "/")
        return self._real_paths[path]

    def _authorize_read(self, path: str, raw_path: str) -> ReadablePath:
        root = self.find_root(path)
        if not root or not find_deepest_directory(path, self.directories.values()):
            roots = list(map(abbreviate_home, self.directories))
            hint = self._explain_outside_path(f"{raw_path}/{path}")
            raise GatewayError(f"{raw_path!r} is outside the roots {roots}. {hint}")
        self.context.require_scopes(self._root_scopes[root])
        if self.rules.is_excluded(path, root):
            raise GatewayError(f"{raw_path!r} is protected: it may hold secrets or programs.")
        if self._is_confined and is_in_trash(path):  # it holds the files of other clients too
            raise GatewayError(f"This client cannot read a {TRASH}. fs_undo restores its files.")
        return ReadablePath(path)

    def _explain_outside_path(self, path: str) -> str:
        if self._is_confined:
            return f"The owner can change that with {format_command('pair --name NAME --only')}."
        if not re.search("/(storage|sdcard)/", path) or "storage" in self._root_scopes.values():
            return f"The owner can run {format_command('allow DIRECTORY')}."
        if "storage" in self.context.scopes:
            return "The owner can run `termux-setup-storage`."
        return self.context.explain_missing_scope("storage")

    def resolve_readable(self, raw_path: str, follow_symlink: bool = True) -> ReadablePath:
        self.context.require_scopes("files")
        return self._authorize_read(self._find_real_path(raw_path, follow_symlink), raw_path)

    @contextmanager
    def open_path(self, raw_path: str, *kinds: str) -> Iterator[OpenFile]:
        path = self.resolve_readable(raw_path)
        with path.open() as fd:
            metadata = os.fstat(fd)
            if get_kind(metadata) not in kinds:
                detail = f"its kind is {get_kind(metadata)}, not {' or '.join(kinds)}"
                raise GatewayError(f"{raw_path!r} cannot be used: {detail}. See fs_list.")
            yield OpenFile(path, metadata, fd)

    def walk_tree(self, top: ReadablePath, skipped: list[str]) -> Generator[Listing]:
        """Yield each directory, depth first and by name, without following symlinks.

        Protected, unreadable and too deeply nested paths are appended to `skipped`.
        """
        stack = [top]
        while stack:
            listing = Listing(stack.pop(), [])
            directory_key = get_path_key(listing.path).rstrip("/")
            try:
                if listing.path.count("/") - top.count("/") > MAX_DEPTH:
                    raise PermissionError
                descriptor = listing.path._open(os.O_DIRECTORY)
            except OSError:
                if listing.path is top:
                    raise
                skipped.append(listing.path)
                continue
            with descriptor as fd:
                with RENAME_LOCK:
                    children = list(os.scandir(fd))
                for child in sorted(children, key=lambda child: child.name):
                    if self.rules._is_protected(f"{directory_key}/{get_path_key(child.name)}"):
                        skipped.append(listing.get_child_path(child))
                    else:
                        listing.children.append(child)
                yield listing
            for child in reversed(listing.children):
                if child.is_dir(follow_symlinks=False):
                    stack.append(listing.get_child_path(child))


def _is_git_directory(directory: str) -> bool:
    head_path = f"{directory}/HEAD"
    if not os.path.isfile(head_path):
        return False
    with open(head_path, "rb") as file:
        return bool(re.match(rb"ref:|[0-9a-fA-F]{40}", file.read(40)))


def _check_git_path(path: str, is_in_git_directory: bool) -> None:
    """Git runs commands from the config of any directory that is a `.git` or has a `HEAD`."""
    if is_in_git_directory or re.search(r"/\.git\.*(/|$)|/head\.*$", get_path_key(path)):
        reason = "No tool writes a .git, a HEAD or anything in a git directory: git could run it"
        raise GatewayError(f"{path!r} is protected. {reason}.")


class WriteResolver(PathResolver):
    """The path policy for one change. Use `lock_roots`."""

    def __init__(self, context: RequestContext) -> None:
        super().__init__(context)
        context.require_scopes("files", "write")
        self._created_trashes: set[str] = set()
        self.change_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
        self._check_directory = cache(self._check_uncached_directory)
        self._list_names = cache(os.listdir)

    def _check_uncached_directory(self, directory: str) -> None:
        root = self.find_root(directory)
        if root and is_within(directory, f"{root}/{TRASH}"):  # also for a confined client
            self.context.require_scopes(self._root_scopes[root])
        else:
            self._authorize_read(directory or "/", self.format_path(directory))
        if _resolve_symlinks(f"{directory}/.") != (directory or "/"):
            raise GatewayError(f"{directory!r} is now a symlink, so nothing was changed.")
        prefixes = filter(self.find_root, list_prefixes(directory))
        _check_git_path(f"{directory}/", any(map(_is_git_directory, prefixes)))

    def authorize_recorded_path(self, path: WritablePath) -> WritablePath:
        """Apply every rule but the one for the trash, which an undo may take its files from."""
        if path in self.directories.values():
            raise GatewayError(
                f"{path!r} is a root, so it cannot change. Name something inside it."
            )
        self._check_directory(path.rpartition("/")[0])
        key = get_path_key(path)
        if self.rules._is_protected(key) or key in self.rules._immutable_keys:
            raise GatewayError(
                f"{path!r} is or holds a root or a protected path, so it cannot change."
            )
        _check_git_path(path, is_in_git_directory=False)
        if (match := re.search(r'["*:<>?\\|\0-\x1f]', path)) and self.rules.is_shared_storage(path):
            raise GatewayError(f"Shared storage does not allow {match[0]!r} in the path {path!r}.")
        return path

    def authorize_removal(self, path: ReadablePath) -> WritablePath:
        """Return a path that may be moved away."""
        if is_in_trash(path):
            self.context.require_scopes("purge")
        return self.authorize_recorded_path(WritablePath(path))

    def resolve_writable(self, raw_path: str, follow_symlink: bool = False) -> WritablePath:
        """Return a path that may be created or replaced."""
        path = WritablePath(self._find_real_path(raw_path, follow_symlink))
        if not find_deepest_directory(path, self.directories.values()):
            self._authorize_read(path, raw_path)  # raises
        if is_in_trash(path):  # an agent could forge a backup
            raise GatewayError(f"{raw_path!r} is in a {TRASH}. Only fs_delete puts files there.")
        return self.authorize_recorded_path(path)

    def find_stored_path[P: ReadablePath](self, path: P) -> P | None:
        """Return the existing entry that `path` names, in the spelling that the directory has."""
        directory, _, name = path.rpartition("/")
        path = type(path)(_join_unicode_form(directory, name))
        if not path.try_lstat():
            return None
        is_case_sensitive = not os.path.lexists(f"{directory}/{path.name.swapcase()}")
        if is_case_sensitive or path.name in self._list_names(directory or "/"):
            return path
        key = get_path_key(name)
        names = (
            other for other in self._list_names(directory or "/") if get_path_key(other) == key
        )
        return type(path)(f"{directory}/{next(names, name)}")

    def get_staging_path(self, path: WritablePath, role: Literal["new", "old"]) -> WritablePath:
        """Return a protected name in the same directory as `path`."""
        return WritablePath(f"{path.parent}/{STAGING_PREFIX}{self.change_id}-{role}")

    def get_trash_path(self, path: WritablePath) -> WritablePath:
        """Return `ROOT/.trash/CHANGE/RELATIVE_PATH`, and create that root's trash."""
        root = (self.find_root(path) or "").rstrip("/")
        directory = WritablePath(f"{root}/{TRASH}/{self.change_id}")
        if directory not in self._created_trashes:
            self._created_trashes.add(self.authorize_recorded_path(directory))
            directory.create_directory()
            with suppress(OSError):
                WritablePath(f"{directory.parent}/.gitignore").create_file([b"*\n"], sync=False)
        return WritablePath(directory + path.removeprefix(root))

    def list_trashes(self) -> list[WritablePath]:
        """Return the trash of every root, including shared storage while it is not granted."""
        self.context.require_scopes("admin")
        paths = [f"{root.rstrip('/')}/{TRASH}" for root in self.rules.real_roots]
        existing = filter(os.path.isdir, dict.fromkeys(paths))
        return [WritablePath(path) for path in existing if not os.path.islink(path)]

    def _pin_path(self, path: str) -> None:
        for prefix in list_prefixes(get_path_key(path)):
            _PINNED_PATHS[prefix].add(path)
        if not os.path.lexists(path):
            _RESERVED_PATHS.add(path)


@contextmanager
def lock_roots(context: RequestContext) -> Iterator[WriteResolver]:
    with _WRITE_LOCK.acquire(context.token):
        _RESERVED_PATHS.difference_update([p for p in _RESERVED_PATHS if os.path.lexists(p)])
        yield WriteResolver(context)


# ==== Processes ===================================================================================
# `Process` is the only class that starts a child. It takes an argv list and never uses a shell.
# Its `Program` comes only from the three `prepare_` functions, `run_helper`, `scan_media` and
# `TermuxCall`. `run_self` and `exec_updater` serve only the owner's command line.
#
# Each child has a marker in its environment, which its descendants inherit. The marker's prefix is
# the same for all gateways with this data directory, so the next one can clean up after a kill.

MARKER_NAME = "SULLY_MCP_CHILD"
MARKER_PREFIX = compute_hmac("child", DATA_DIR)
KILL_GRACE_PERIOD = 2  # from SIGTERM to SIGKILL
MAX_QUEUED_INPUT = 4 * MIB
HELPER_TIMEOUT = 10
MAX_SCANNED_PATHS = 200
MAX_DOCUMENT_SIZE = 16 * MIB  # of extracted text
NO_INPUT = subprocess.DEVNULL
NON_INTERACTIVE_ENV = {
    "TERM": "dumb",
    "NO_COLOR": "1",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "EDITOR": "true",
    "VISUAL": "true",
    "GIT_EDITOR": "true",
    "GIT_SEQUENCE_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
    "PYTHONUNBUFFERED": "1",
}

RESTART_SCRIPT = DATA_DIR / "auto-restart"
_RESIZE_COMMAND = (  # names the decoder, so that the file's content cannot select one
    "magick -limit memory 256MiB -limit map 256MiB -limit disk 1GiB {}:-[0] -auto-orient"
    " -resize 2500000@> -resize 8000x8000> -background white -alpha remove -strip"
    " -define jpeg:extent=600kb -quality 80 jpeg:-"
)
_HELPER_COMMANDS = {  # fixed command lines; a file is passed only as stdin
    "extract-pdf": "pdftotext -layout -enc UTF-8 - -",
    **{f"resize-{kind}": _RESIZE_COMMAND.format(kind) for kind in "jpeg png gif webp heic".split()},
    "probe-exec": "true",
    "probe-termux-api": "termux-battery-status",
    "acquire-wake-lock": "termux-wake-lock",
    "release-wake-lock": "termux-wake-unlock",
    "schedule-restart": "termux-job-scheduler --job-id 876501 --period-ms 900000"
    f" --battery-not-low false --script {shlex.quote(RESTART_SCRIPT)}",
    "cancel-restart": "termux-job-scheduler --cancel --job-id 876501",
    "stop-termux-sensor": "termux-sensor -c",
    "stop-termux-torch": "termux-torch off",
    "stop-termux-media-player": "termux-media-player stop",
    "stop-termux-microphone-record": "termux-microphone-record -q",
}

OutputReader = Callable[[Iterator[bytes]], None]


class Program(NamedTuple):
    argv: tuple[str, ...]  # starts with an absolute path
    env: tuple[tuple[str, str], ...]  # added to the gateway's environment
    cwd: str


class ProgramResult(NamedTuple):
    exit_code: int
    stdout: bytes
    stderr: bytes


def _locate_program(argv: Sequence[str], cwd: str = WORK_DIR, env: Json | None = None) -> Program:
    command, *args = argv
    env = env or {}
    if not os.path.isdir(cwd):
        raise NotSentError(f"cwd {cwd!r} is not a directory.")
    if any("\0" in arg or len(os.fsencode(arg)) > MAX_ARGUMENT_SIZE for arg in args):
        raise NotSentError("An argument cannot contain a NUL or exceed 128 KiB. Use a file.")
    path = shutil.which(os.path.expanduser(command), path=env.get("PATH"))
    if not path:
        raise NotSentError(f"{command!r} was not found. Install it, or move arguments to `args`.")
    return Program((os.path.abspath(path), *args), tuple(env.items()), cwd)


def _list_named_paths(values: Iterable[str], cwd: str) -> list[str]:
    """Return each value, each word of it, and each path with spaces in it, as an absolute path."""
    words = []
    for value in values:
        value = re.sub(r"\$HOME\b|\$\{HOME\}", "~", value)
        unquoted = re.sub(r"""["'\\]""", "", value)
        words += [value, *re.findall(r"""[^\s"'=:@,;&|()<>]+""", f"{value} {unquoted}")]
        words += re.findall(r"""(?<![^\s"'=:])(?=([~/][^"'=:]*))""", f"{value}:{unquoted}")
        words += re.findall(r"(?:^|\s)-\w([~/]\S*)", value)  # as in -I/path
    return [os.path.join(cwd, os.path.expanduser(word)) for word in dict.fromkeys(words)]


def _find_accessible_path(rules: PathRules, path: str) -> str | None:
    """Return a path by which an agent could control what `path` holds or leads to."""
    real_path = os.path.realpath(path)
    candidates = [real_path]
    for symlink in [prefix for prefix in list_prefixes(path) if os.path.islink(prefix)]:
        directory, name = os.path.split(symlink)
        location = os.path.join(os.path.realpath(directory), name)
        if get_path_key(location) not in rules._immutable_keys:
            candidates.append(location)
    if os.path.islink(path) and os.path.isfile(path):  # a script imports from its real directory
        candidates.append(os.path.dirname(real_path))
    return next(filter(rules.is_accessible, candidates), None)


def check_program_trust(config: Json, entry: Json, extra_args: Sequence[str] = ()) -> None:
    """Reject a profile or upstream that names an agent-accessible path without `trustRoots`."""
    if entry.get("trustRoots") or "command" not in entry:
        return
    rules = load_path_rules(config)
    cwd = os.path.expanduser(entry.get("cwd", WORK_DIR))
    env = entry.get("env", {})
    executable = shutil.which(entry["command"], path=env.get("PATH")) or entry["command"]
    values = [executable, *entry.get("args", ()), *env.values(), *extra_args]
    for named_path in [cwd, *_list_named_paths(values, cwd)]:
        if len(named_path) < MAX_PATH_LENGTH and (path := _find_accessible_path(rules, named_path)):
            raise ValidationError(
                f"It names {abbreviate_home(path)!r}, which an agent can write to, so the agent"
                " could run its own code. The owner can move that out of the roots, for example to"
                " ~/bin, or set trustRoots=true."
            )


def _prepare_entry(config: Json, entry: Json, extra_args: Sequence[str] = ()) -> Program:
    check_program_trust(config, entry, extra_args)
    argv = [entry["command"], *entry.get("args", ()), *extra_args]
    return _locate_program(argv, os.path.expanduser(entry.get("cwd", WORK_DIR)), entry.get("env"))


def _check_argument_path(resolver: PathResolver, path: str, cwd: str) -> str:
    """Reject a path outside both the roots and `cwd`, and one that is or holds a protected path."""
    real_path = os.path.realpath(path)
    if is_within(real_path, cwd) and cwd == os.path.realpath(WORK_DIR):
        return real_path  # private as part of the data directory, but holds nothing of ours
    if resolver.find_root(real_path) or not is_within(real_path, cwd):
        resolver._authorize_read(real_path, path)
    holds_protected = get_path_key(real_path) in resolver.rules._ancestor_keys
    if holds_protected or resolver.rules.is_excluded(
        real_path, resolver.find_root(real_path) or cwd
    ):
        raise GatewayError(f"{path!r} is or holds a protected path. Name something else.")
    return real_path


def _check_profile_argument(resolver: PathResolver, entry: Json, argument: str) -> None:
    """Read an agent's argument as a path. A plain word names a file in `cwd`, so it passes."""
    if argument.startswith("-") or argument.count("/") > MAX_DEPTH:
        raise ValidationError(f"args cannot start with - or hold more than {MAX_DEPTH} slashes.")
    cwd = os.path.realpath(os.path.expanduser(entry.get("cwd", WORK_DIR)))
    words = {argument, *re.findall("(?:[=@]|file://)([^=@]+)", argument)}  # as in if=/etc
    for word in words | set(map(os.path.expanduser, words)):
        path = _check_argument_path(resolver, os.path.join(cwd, word), cwd)
        if not entry.get("readOnly"):
            is_in_git_directory = any(map(_is_git_directory, list_prefixes(path)))
            _check_git_path(cwd if word == "HEAD" else path, is_in_git_directory)  # a revision
            if is_in_trash(path):
                resolver.context.require_scopes("purge")
        for symlink in _find_symlinks(path, MAX_DEPTH):  # the program may follow them
            resolver.context.check_deadline()
            is_executable = os.path.isfile(symlink) and os.access(symlink, os.X_OK)
            if not is_executable:  # a venv links to the interpreter
                _check_argument_path(resolver, symlink, cwd)


def prepare_profile(context: RequestContext, profile_id: str, args: Sequence[str]) -> Program:
    context.require_scopes(f"profile:{profile_id}")
    config = context.policy._config
    entry = config["profiles"][profile_id]
    if args and not entry.get("allowArgs"):
        raise ValidationError("This profile takes no args.")
    for argument in args:
        _check_profile_argument(PathResolver(context), entry, argument)
    return _prepare_entry(config, entry, args)


def prepare_shell(context: RequestContext, command: str, raw_cwd: str) -> Program:
    context.require_scopes("shell")
    resolver = PathResolver(context)
    cwd = HOME_DIR
    if resolver.directories or raw_cwd not in ("", "."):
        cwd = resolver._authorize_read(resolver._find_real_path(raw_cwd, True), raw_cwd)
    return _locate_program(["bash", "-lc", "--", command], cwd)


def prepare_upstream(policy: Policy, upstream_id: str) -> Program:
    return _prepare_entry(policy._config, policy._config["upstreams"][upstream_id])


def get_start_time(pid: int) -> str | None:
    """Return the start time of a live process, which distinguishes it from a reuse of its pid."""
    with suppress(IndexError, OSError):
        fields = StatePath(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        if fields[0] not in b"ZX" or int(fields[17]) > 1:  # a zombie may still have threads
            return fields[19].decode()
    return None


def _list_pids() -> Iterator[int]:
    return map(int, filter(str.isdigit, os.listdir("/proc")))


class ProcessTree:
    """The processes in some sessions, and in the session of any process that has the marker.

    Process groups would not suffice, because a program such as `timeout` leaves its group.
    """

    def __init__(self, marker: str, session_ids: Iterable[int]) -> None:
        self.variable = f"{MARKER_NAME}={marker}".encode()
        self.session_ids = set(session_ids)

    def list_members(self) -> list[int]:
        foreign_sessions = {0, 1, os.getsid(0)}  # of the kernel, init and the gateway
        sessions = {}
        for pid in _list_pids():
            with suppress(OSError):
                if (session_id := os.getsid(pid)) not in foreign_sessions:
                    sessions[pid] = session_id
                    if self.variable in StatePath(f"/proc/{pid}/environ").read_bytes():
                        self.session_ids.add(session_id)
        return [
            pid for pid in sessions if sessions[pid] in self.session_ids and get_start_time(pid)
        ]

    def wait_for_exit(self, timeout: float) -> list[int]:
        """Return the members that are still alive after `timeout`."""
        start_time = time.monotonic()
        while (pids := self.list_members()) and time.monotonic() - start_time < timeout:
            time.sleep(min(time.monotonic() - start_time + 0.002, 0.05))
        return pids

    def terminate(self, grace_period: float = 0) -> list[str]:
        """Terminate the members that outlive `grace_period`, and return their names."""
        pids = self.wait_for_exit(grace_period)
        names = []
        for pid in pids:
            with suppress(OSError):
                names.append(os.fsdecode(StatePath(f"/proc/{pid}/comm").read_bytes().strip()))
        # SIGKILL is repeated, because a process may fork just before it dies.
        attempts = [(signal.SIGTERM, KILL_GRACE_PERIOD), *[(signal.SIGKILL, 0.1)] * 20]
        while pids and attempts:
            signal_number, timeout = attempts.pop(0)
            for pid in pids:
                with suppress(OSError):
                    os.kill(pid, signal_number)
            pids = self.wait_for_exit(timeout)
        return names


class Process:
    """A running program, with one thread for each pipe. The creator must call `terminate`."""

    def __init__(
        self,
        program: Program,
        stdin: int | None,  # a descriptor to read from, or None for a pipe that `send_input` feeds
        read_stdout: OutputReader,
        read_stderr: OutputReader | None = None,  # None merges stderr into stdout
    ) -> None:
        self._marker = MARKER_PREFIX + os.urandom(8).hex()
        env = os.environ | NON_INTERACTIVE_ENV | dict(program.env) | {MARKER_NAME: self._marker}
        try:
            self._child = subprocess.Popen(
                program.argv,
                cwd=program.cwd,
                env=env,
                stdin=subprocess.PIPE if stdin is None else stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE if read_stderr else subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            message = f"{program.argv[0]!r} could not start: {format_error(error)}."
            raise NotSentError(message) from None
        self.pid = self._child.pid
        self.exited: Future[None] = Future()
        self._readers: list[threading.Thread] = []
        self._termination_lock = threading.Lock()
        self._input_lock = threading.Lock()
        self._input_queue: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()  # None is EOF
        self._queued_size = 0
        self._is_input_open = stdin is None
        try:
            if self._child.stdin:
                run_in_thread(self._write_input, self._child.stdin)
            self._readers.append(run_in_thread(self._read_output, self._child.stdout, read_stdout))
            if read_stderr:
                self._readers.append(
                    run_in_thread(self._read_output, self._child.stderr, read_stderr)
                )
            run_in_thread(self._wait_for_exit)
        except BusyError:
            self.terminate()
            raise

    @property
    def exit_code(self) -> int:
        """Valid after `terminate`. Negative for a signal."""
        return self._child.returncode

    def _read_output(self, pipe: io.BufferedReader, reader: OutputReader) -> None:
        with pipe:
            reader(iter(partial(pipe.read1, 64 * KIB), b""))

    def _write_input(self, pipe: IO[bytes]) -> None:
        with suppress(BrokenPipeError), pipe:
            for data in iter(self._input_queue.get, None):
                pipe.write(data)
                pipe.flush()
                with self._input_lock:
                    self._queued_size -= len(data)
        self.close_input()

    def _wait_for_exit(self) -> None:
        """Wait for the leader, not for its pipes, which a background child may hold open."""
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        self.exited.set_result(None)

    def send_input(self, data: bytes) -> None:
        """Queue `data` for stdin, without blocking."""
        with self._input_lock:
            if not self._is_input_open:
                raise NotSentError("The program has exited, or its stdin is closed.")
            if self._queued_size + len(data) > MAX_QUEUED_INPUT:
                raise BusyError("The program is not reading its stdin. Wait, or cancel it.")
            self._queued_size += len(data)
            self._input_queue.put(data)

    def close_input(self) -> None:
        with self._input_lock:
            self._is_input_open = False
            self._input_queue.put(None)

    def terminate(self, grace_period: float = 0) -> list[str]:
        """Terminate the whole tree, and drain the output. Return the names of those terminated."""
        with self._termination_lock:
            session_ids = [self.pid] if self._child.returncode is None else []
            names = ProcessTree(self._marker, session_ids).terminate(grace_period)
            self._child.wait()  # only now can the pid, which is also the session id, be reused
        self.close_input()
        for reader in self._readers:
            reader.join(KILL_GRACE_PERIOD)  # an escaped process may hold the pipe open
        return names


def _run_program(
    token: CancellationToken, program: Program, stdin: bytes | int, timeout: float, max_size: int
) -> ProgramResult:
    stdout = bytearray()
    stderr = bytearray()

    def collect_output(buffer: bytearray, chunks: Iterator[bytes]) -> None:
        for chunk in chunks:
            buffer += chunk
            if len(buffer) > max_size:
                return  # closes the pipe, which terminates a program that writes more

    token.raise_if_cancelled()
    stdin_fd = stdin if isinstance(stdin, int) else None
    readers = (partial(collect_output, stdout), partial(collect_output, stderr))
    process = Process(program, stdin_fd, *readers)
    try:
        if isinstance(stdin, bytes):
            with suppress(NotSentError):
                process.send_input(stdin)
            process.close_input()
        has_exited = token.wait_for_future(process.exited, timeout)
    finally:
        process.terminate()
    if len(stdout) > max_size:
        raise GatewayError(f"The output exceeds {max_size // MIB} MiB. Request less.")
    if not has_exited:
        raise OutcomeUnknownError(f"No response came in {timeout:.0f} s: the outcome is unknown.")
    return ProgramResult(process.exit_code, bytes(stdout), bytes(stderr))


def run_helper(
    name: str, context: RequestContext | None = None, stdin: int = NO_INPUT
) -> ProgramResult:
    program = _locate_program(shlex.split(_HELPER_COMMANDS[name]))
    if not context:
        return _run_program(CancellationToken(), program, stdin, HELPER_TIMEOUT, MIB)
    return _run_program(context.token, program, stdin, context.check_deadline(), MAX_DOCUMENT_SIZE)


def scan_media(paths: Collection[WritablePath]) -> None:
    """Update the gallery. The app splits a path at commas, so such a path is cut to a parent."""
    if len(paths) > MAX_SCANNED_PATHS:
        paths = {path.parent for path in paths}
    safe_paths = {re.sub(r"(?s)/[^/]*[,\\\0-\x1f].*", "", path) for path in paths}
    with suppress(GatewayError):
        program = _locate_program(["termux-media-scan", "-r", *sorted(safe_paths)])
        _run_program(CancellationToken(), program, NO_INPUT, 6 * HELPER_TIMEOUT, MIB)


def get_self_argv() -> list[str]:
    """Return the argv that runs this program again, up to the subcommand."""
    if IS_SCRIPT:
        return [sys.executable, PROGRAM_FILE]
    return [sys.executable, *sys.orig_argv[1 : 1 - len(sys.argv)]]


def run_self(*arguments: str) -> None:
    """Run a subcommand, but not as a `Process`: a gateway that it starts outlives the caller."""
    subprocess.call([*get_self_argv(), *arguments], stdin=NO_INPUT, stdout=subprocess.DEVNULL)


def exec_updater(source: str) -> NoReturn:
    os.execvp("sh", ["sh", f"{DATA_DIR}/current/install-local.sh", "--update", source])


# ==== Termux policy ===============================================================================
# A Termux command runs from an argv list, but its script may split, glob or evaluate a value, and
# some options run shell commands by design. So `TermuxCall` accepts only the arguments that a row's
# `usage` spells out, whichever tool supplies them. A command that cannot be restricted in this way
# needs the `shell` grant. The rows follow the scripts of termux-api 0.59.1: TEXT, URL and paths
# appear only where the script quotes the value. Other free text is passed on stdin.
#
# In a usage, `;` separates alternatives, brackets mark an optional part, `=` gives a default, `...`
# repeats, and `#` starts a comment for the model.

PHONE_NUMBER_PATTERN = r"\+?[0-9]{2,20}"
_VALUE_PATTERNS = {
    "INT": r"0|[1-9][0-9]{0,8}",  # bash would evaluate anything else, and 08 is invalid octal
    "COUNT": r"[1-9][0-9]{0,3}",
    "INTS": r"-?[0-9]{1,9}(,-?[0-9]{1,9})*",
    "WORD": r"\w[\w.+/:-]*",
    "TEXT": r"[^\0]+",
    "NUMBER": PHONE_NUMBER_PATTERN,
    "URL": r"https?://[!-~]+",
    "FILE": r"(?s).+",  # a file in a root
    "PATH": r"(?s).+",  # a file or directory in a root
    "NEWFILE": r"(?s).+",  # a file to be created in a root
}
_USAGE_PART_PATTERN = r"""(?x) (?=\S) (?P<optional> \[ )? (?P<option> -[\w-]+ )? [ ]?
    (?P<kinds> \w[\w|]* )? (?: = (?P<default> \w+ ) )? (?P<repeated> \.\.\. )? \]?"""
ALWAYS = ""  # a pattern that matches all arguments
NEVER = "(?!)"
PHOTO_FILE = DATA_DIR / "photo.jpg"  # termux-camera-photo would split a caller's path at spaces

_ALARM_EXTRA = "android.intent.extra.alarm"
_AM_START = (  # without the check, a missing permission fails silently
    f"start --user {os.environ.get('TERMUX__USER_ID') or 0} --check-draw-over-apps-permission"
)
_AM_EXPANSIONS = {  # the options in the usage of `am`, and the arguments that replace them
    "--alarm": f"{_AM_START} -a android.intent.action.SET_ALARM --ez {_ALARM_EXTRA}.SKIP_UI true",
    "--timer": f"{_AM_START} -a android.intent.action.SET_TIMER --ez {_ALARM_EXTRA}.SKIP_UI true",
    "--hour": f"--ei {_ALARM_EXTRA}.HOUR",
    "--minute": f"--ei {_ALARM_EXTRA}.MINUTES",
    "--days": f"--eial {_ALARM_EXTRA}.DAYS",
    "--seconds": f"--ei {_ALARM_EXTRA}.LENGTH",
    "--label": f"--es {_ALARM_EXTRA}.MESSAGE",
}


class TermuxCommand(NamedTuple):
    name: str
    grant: str
    usage: str = ""
    permissions: str = ""  # the Android permissions that Termux:API, or for `am` Termux, needs
    mutates: str = NEVER  # matches the start of the arguments with which it changes something
    persists: str = NEVER  # likewise, for an effect that continues after it exits
    success: str = r"\Z"  # matches the start of successful output that is not JSON
    is_raw: bool = False  # its output is the owner's data, which is never an error
    has_stdin: bool = False  # termux_api may pass it stdin
    is_serial: bool = False
    is_interactive: bool = False  # it waits for the owner, and is serial
    unsafe_characters: str = ""  # in a path, they make the app open a different file


# fmt: off
_Row = TermuxCommand
TERMUX_GROUPS = {
    "device": (
        _Row("am", "device", "--alarm --hour INT --minute INT [--days INTS] [--label TEXT]"
             " ; --timer --seconds INT [--label TEXT]", "SYSTEM_ALERT_WINDOW", mutates=ALWAYS,
             success="(?s)(?!.*Error)"),
        _Row("termux-battery-status", "device"),
        _Row("termux-brightness", "device", "INT|auto # 0 to 255; auto also sets the level to 0",
             "WRITE_SETTINGS", mutates=ALWAYS),
        _Row("termux-infrared-frequencies", "device", permissions="TRANSMIT_IR"),
        _Row("termux-infrared-transmit", "device", "-f INT INTS # Hz; on and off lengths",
             "TRANSMIT_IR", mutates=ALWAYS),
        _Row("termux-location", "location", "-p network|gps|passive -r once|last",
             "ACCESS_FINE_LOCATION", is_serial=True),
        _Row("termux-sensor", "device", "-l ; -c ; -s TEXT [-n COUNT=1] [-d INT]"
             " ; -a [-n COUNT=1] [-d INT] # list; release; read by name; read all",
             success="Sensor cleanup", is_serial=True),
        _Row("termux-torch", "device", "on|off", mutates=ALWAYS, persists="on"),
        _Row("termux-usb", "shell", "-l ; [-r] [-e COMMAND] DEVICE", mutates="(?!-l)", is_raw=True,
             is_interactive=True),
        _Row("termux-vibrate", "device", "[-d INT] [-f] # ms; even when silenced", "VIBRATE",
             mutates=ALWAYS),
        _Row("termux-wifi-connectioninfo", "location", permissions="ACCESS_WIFI_STATE"),
        _Row("termux-wifi-enable", "network", "true|false", "CHANGE_WIFI_STATE", mutates=ALWAYS),
        _Row("termux-wifi-scaninfo", "location", permissions="ACCESS_FINE_LOCATION"),
    ),
    "communication": (
        _Row("termux-call-log", "calls", "[-l INT] [-o INT] # limit; offset", "READ_CALL_LOG"),
        _Row("termux-contact-list", "contacts",
             " # Android gives one number for each contact, which may be a landline",
             "READ_CONTACTS"),
        _Row("termux-download", "network",
             "-p NEWFILE [-t TEXT] [-d TEXT] URL # NEWFILE must be on shared storage",
             mutates=ALWAYS),
        _Row("termux-nfc", "network", "-r short|full ; -w -t TEXT # -w writes", "NFC", mutates="-w",
             is_interactive=True),
        _Row("termux-sms-list", "sms", "-l INT -o INT -t all|inbox|sent|draft|outbox [-f TEXT]",
             "READ_SMS READ_CONTACTS"),
        _Row("termux-sms-send", "sms-send", "-n NUMBER [-s INT]", "SEND_SMS READ_PHONE_STATE",
             mutates=ALWAYS),
        _Row("termux-telephony-call", "dial", "NUMBER", "CALL_PHONE", mutates=ALWAYS),
        _Row("termux-telephony-cellinfo", "location", permissions="ACCESS_COARSE_LOCATION"),
        _Row("termux-telephony-deviceinfo", "calls", permissions="READ_PHONE_STATE"),
    ),
    "media": (
        _Row("termux-audio-info", "device"),
        _Row("termux-camera-info", "device"),
        _Row("termux-camera-photo", "camera", "-c INT", "CAMERA", mutates=ALWAYS),
        _Row("termux-media-player", "device", "play [FILE] ; info|pause|stop", mutates="(?!info)",
             persists="play",
             success="Status|Now|Resumed|Paused|Stopped|No track|Already|Playback"),
        _Row("termux-media-scan", "device", "[-r] [-v] PATH... # updates the gallery; -r: recurse,"
             " -v: list", mutates=ALWAYS, success="(?s).*Finished scanning", unsafe_characters=","),
        _Row("termux-microphone-record", "microphone",
             "-f NEWFILE [-l COUNT=60] [-e aac|amr_wb|amr_nb|opus] [-b INT] [-r INT] [-c INT]"
             " ; -i ; -q # record -l seconds at -b kbps, in the background; status; stop",
             "RECORD_AUDIO",
             mutates="-f|-q", persists="-f", success="Recording (started|finished)|No recording",
             is_serial=True),
        _Row("termux-tts-engines", "device"),
        _Row("termux-tts-speak", "device", "[-l WORD] [-n WORD]", mutates=ALWAYS, is_serial=True),
        _Row("termux-volume", "device", "[WORD] [INT]", mutates="."),
        _Row("termux-wallpaper", "device", "-f FILE [-l] # -l: the lock screen", "SET_WALLPAPER",
             mutates=ALWAYS, success="Wallpaper set"),
    ),
    "interaction": (
        _Row("termux-clipboard-get", "clipboard", is_raw=True),
        _Row("termux-clipboard-set", "device", mutates=ALWAYS),
        _Row("termux-dialog", "device",
             "[text] [-t TEXT] [-i TEXT] [-m] [-n] ; confirm [-t TEXT] [-i TEXT]"
             " ; counter [-t TEXT] [-r INTS] ; checkbox|radio|sheet|spinner -v TEXT [-t TEXT]"
             " ; date|time [-t TEXT] [-d TEXT] # -t title, -i hint, -v a,b,c, -r min,max,start",
             is_interactive=True),
        _Row("termux-fingerprint", "device", "[-t TEXT] [-d TEXT] [-s TEXT] [-c TEXT]",
             "USE_BIOMETRIC", is_interactive=True),
        _Row("termux-notification", "device",
             "[-t TEXT] [-i WORD] [--priority default|high|max] [--sound]", mutates=ALWAYS),
        _Row("termux-notification-channel", "shell", "ID NAME ; -d ID", mutates=ALWAYS,
             success="Created|Deleted"),
        _Row("termux-notification-list", "notifications", permissions="NOTIFICATION_ACCESS"),
        _Row("termux-notification-remove", "device", "WORD # its id", mutates=ALWAYS),
        _Row("termux-open", "network",
             "[--send] [--view] [--chooser] [--content-type WORD] URL|FILE # for a FILE prefer"
             " termux-share -a view: here the other app can read it only with allow-external-apps",
             mutates=ALWAYS, unsafe_characters="%#?"),
        _Row("termux-open-url", "network", "URL", mutates=ALWAYS),
        _Row("termux-share", "device", "[-a edit|send|view=send] [-c WORD] [-t WORD] [FILE]",
             mutates=ALWAYS, has_stdin=True),
        _Row("termux-speech-to-text", "microphone", "[-p] # en-US only; -p: partial results",
             "RECORD_AUDIO", success="[^}]", is_interactive=True),
        _Row("termux-storage-get", "device", "NEWFILE # written when the owner picks a file",
             mutates=ALWAYS),
        _Row("termux-toast", "device", "[-s]", mutates=ALWAYS),
    ),
    "automation": (
        _Row("termux-job-scheduler", "shell",
             "--pending ; --script PATH [--period-ms N] ; --cancel --job-id N",
             mutates="(?!--pending)", success="Scheduling|Pending|Cancelling|No jobs"),
        _Row("termux-keystore", "shell", "list ; generate|delete ALIAS ; sign ALIAS ALGORITHM",
             mutates="generate|delete", success="(?!Usage)", has_stdin=True),
        _Row("termux-saf-create", "shell", "[-t MIME] URI NAME", mutates=ALWAYS,
             success="content:"),
        _Row("termux-saf-dirs", "shell"),
        _Row("termux-saf-ls", "shell", "URI"),
        _Row("termux-saf-managedir", "shell", success="content:", is_interactive=True),
        _Row("termux-saf-mkdir", "shell", "URI NAME", mutates=ALWAYS, success="content:"),
        _Row("termux-saf-read", "shell", "URI", is_raw=True),
        _Row("termux-saf-rm", "shell", "URI", mutates=ALWAYS),
        _Row("termux-saf-stat", "shell", "URI"),
        _Row("termux-saf-write", "shell", "URI", mutates=ALWAYS, has_stdin=True),
    ),
}
# fmt: on
TERMUX_COMMANDS = {command.name: command for group in TERMUX_GROUPS.values() for command in group}


class Word(NamedTuple):
    text: str
    kind: str  # "option", a key of _VALUE_PATTERNS, or a literal from the usage


@cache
def find_installed_commands() -> dict[str, str]:
    """Map each installed command to its first path on PATH, without running any."""
    paths: dict[str, str] = {}
    for directory in filter(os.path.isabs, os.get_exec_path()):
        with suppress(OSError):
            for name in TERMUX_COMMANDS.keys() & os.listdir(directory):
                paths.setdefault(name, f"{directory}/{name}")
    return paths


def _match_value(kinds: str, value: str) -> Word:
    for kind in kinds.split("|"):
        if re.fullmatch(_VALUE_PATTERNS.get(kind, kind), value):
            return Word(value, kind)
    raise ValueError


def _match_usage(usage: str, args: Sequence[str]) -> list[Word]:
    """Rebuild `args` in the order of one alternative of a usage, or raise ValueError."""
    parts = list(re.finditer(_USAGE_PART_PATTERN, usage))
    takes_value = {part["option"]: bool(part["kinds"]) for part in parts}
    options = {part["option"]: part["default"] for part in parts if part["default"]}
    positionals = []
    remaining_args = iter(args)
    for arg in remaining_args:
        if not arg.startswith("-"):
            positionals.append(arg)
        elif arg in takes_value:
            options[arg] = next(remaining_args, "") if takes_value[arg] else ""
        else:
            raise ValueError

    words = []
    for part in parts:
        if part["option"] in options:
            words.append(Word(part["option"], "option"))
            values = [options[part["option"]]]
        elif part["option"]:
            values = []
        else:
            values = positionals if part["repeated"] else positionals[:1]
            positionals = positionals[len(values) :]
        if not values and not part["optional"]:
            raise ValueError
        if part["kinds"]:
            words += [_match_value(part["kinds"], value) for value in values]
    if positionals:
        raise ValueError
    return words


def parse_termux_arguments(command: TermuxCommand, args: Sequence[str]) -> list[Word]:
    if command.grant == "shell":  # the caller could run it from bash anyway
        return [Word(arg, "unchecked") for arg in args]
    for usage in command.usage.partition(" # ")[0].split(" ; "):
        with suppress(ValueError):
            return _match_usage(usage, args)
    raise ValidationError(f"Those args are not allowed. Usage: {command.name} {command.usage}")


class TermuxCall:
    """An authorized Termux command with validated arguments."""

    def __init__(self, context: RequestContext, name: str, args: Sequence[str]) -> None:
        self.context = context
        self.command = TERMUX_COMMANDS[name]
        self.new_files: list[WritablePath] = []  # their directories may not exist yet
        context.require_scopes(self.command.grant)
        if name not in find_installed_commands():
            remedy = f"`pkg install termux-api` and {format_command('restart')}"
            raise NotSentError(f"{name} is not installed. The owner can run {remedy}.")
        self.words = parse_termux_arguments(self.command, args)
        text = " ".join(word.text for word in self.words)
        self.is_mutation = bool(re.match(self.command.mutates, text))
        self.is_persistent = bool(re.match(self.command.persists, text))
        if self.is_mutation or self.command.grant == "shell":  # its arguments are unchecked
            context.require_scopes("write")
        self._args = [arg for word in self.words for arg in self._expand_word(word)]
        if name == "termux-camera-photo":
            self._args.append(PHOTO_FILE)

    def _expand_word(self, word: Word) -> list[str]:
        if word.kind in ("FILE", "PATH", "NEWFILE"):
            with lock_roots(self.context) as resolver:
                return [self._resolve_path(resolver, word)]
        if word.kind == "option" and self.command.name == "am":
            return _AM_EXPANSIONS[word.text].split()
        if word.kind in ("TEXT", "URL") and word.text.endswith("\\"):
            return [f"{word.text} "]  # or it would escape the quote that the API bridge appends
        return [word.text]

    def _resolve_path(self, resolver: WriteResolver, word: Word) -> str:
        path: ReadablePath
        if word.kind == "NEWFILE":
            path = resolver.resolve_writable(word.text, follow_symlink=True)
            if resolver.find_stored_path(path):
                raise GatewayError(f"{word.text!r} exists. Choose a new name.")
            self.new_files.append(path)
        else:
            kinds = ("file", "folder") if word.kind == "PATH" else ("file",)
            with resolver.open_path(word.text, *kinds) as file:
                path = file.path
            if get_kind(file.metadata) == "folder":  # the app follows the symlinks in it
                unsafe_paths = list(_find_symlinks(path, MAX_DEPTH))
                for _ in resolver.walk_tree(path, unsafe_paths):
                    self.context.check_deadline()
                if unsafe_paths:
                    raise GatewayError(f"{unsafe_paths[0]!r} is a symlink or a protected path.")

        if match := re.search(rf"[\\\0-\x1f{self.command.unsafe_characters}]", path):
            raise GatewayError(f"{self.command.name} would misread the {match[0]!r} in {path!r}.")
        if self.command.name == "termux-download" and not resolver.rules.is_shared_storage(path):
            example = f"such as ~/storage/downloads, which needs {format_command('allow storage')}"
            raise GatewayError(f"Android can download only to shared storage, {example}.")
        resolver._pin_path(path)
        return path

    def run(self, stdin: str, timeout: float) -> tuple[int, str, str]:
        """Return the exit code, stdout and stderr, with our tokens redacted."""
        context = self.context
        context.require_scopes()
        program = _locate_program([find_installed_commands()[self.command.name], *self._args])
        result = _run_program(context.token, program, stdin.encode(), timeout, MAX_RESPONSE_SIZE)
        outputs = [os.fsdecode(result.stdout), os.fsdecode(result.stderr)]
        stdout, stderr = redact_secrets(outputs, list_tokens(context.policy._config))
        return result.exit_code, stdout, stderr


# ==== Network policy ==============================================================================
# `_send_request` opens every outgoing connection, and follows no redirect. It has two callers.
# `UpstreamEndpoint` takes the URL from the config: HTTPS to a public address, or HTTP to another
# port on loopback. `request_daemon` lets the command line reach the running gateway. Programs, and
# the URLs that the `network` grant hands to Android, are outside this policy.

CONNECT_TIMEOUT = 10
DAEMON_FILE = DATA_DIR / "daemon.json"

# `ipaddress.is_global` accepts multicast and wrapped private addresses, and differs by version.
_NON_PUBLIC_NETWORKS = """
    0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 169.254.0.0/16 172.16.0.0/12
    192.0.0.0/24 192.168.0.0/16 224.0.0.0/3 ::/3 2001::/32 4000::/2 8000::/1
""".split()
_VPN_NETWORK = "198.18.0.0/15"  # phone VPNs resolve public names to it, so DNS may return it
_IPV4_WRAPPER_SHIFTS = {"::ffff:0:0/96": 0, "64:ff9b::/96": 0, "2002::/16": 80}
_URL_PATTERN = r"""(?ax) (?P<scheme> https? ) ://
    (?P<host> \w[\w.-]* | \[ \w* : [\w:.]+ \] )
    (?: : (?P<port> [0-9]{1,5} ) )?
    (?: [/?] [!"$-~]* )?  # printable ASCII, except for the space and the hash sign
"""
_ADDRESS_LITERAL_PATTERN = r"(?i)(^|\.)(localhost|[0-9]+|0x[0-9a-f]*)\.*$|\]$"


def _is_public_address(text: str, *excluded_networks: str) -> bool:
    address = ipaddress.ip_address(text.partition("%")[0])
    for network, shift in _IPV4_WRAPPER_SHIFTS.items():
        if address in ipaddress.ip_network(network):
            address = ipaddress.IPv4Address(int(address) >> shift & 0xFFFFFFFF)
    networks = map(ipaddress.ip_network, [*_NON_PUBLIC_NETWORKS, *excluded_networks])
    return not any(address in network for network in networks)


def check_upstream_url(url: str, own_port: int) -> None:
    """No message quotes the URL, which may contain a secret."""
    match = re.fullmatch(_URL_PATTERN, url)
    port = int(match["port"] or 80) if match else 0
    if not match or not 0 < port < 65536:
        raise ValidationError("url must be https://HOST/PATH, in ASCII, with no space, user@ or #.")
    if match["scheme"] == "http":
        if match["host"] not in ("127.0.0.1", "[::1]") or port == own_port:
            raise ValidationError(
                "url must be HTTPS, or HTTP to 127.0.0.1 or [::1], not our own port."
            )
    elif re.search(_ADDRESS_LITERAL_PATTERN, match["host"]):
        with suppress(ValueError):  # resolvers disagree about spellings such as 0x7f.1
            if _is_public_address(match["host"].strip("[]"), _VPN_NETWORK):
                return
        raise ValidationError("url is not public. For this phone, use http://127.0.0.1:PORT.")


def _resolve_public_addresses(host: str, port: int) -> list[str]:
    try:
        records = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except socket.gaierror, UnicodeError:
        raise NotSentError("It cannot be reached: its host name does not resolve.") from None
    addresses = [str(record[4][0]) for record in records]
    if not all(map(_is_public_address, addresses)):
        raise NotSentError(f"{host} resolves to an address that is not public.")
    return addresses


@cache
def _get_tls_context() -> Any:
    import ssl  # deferred, to keep the idle memory small

    return ssl.create_default_context()


def _connect_socket(url: str, timeout: float) -> socket.socket:
    """Connect to an address that was checked, so that a second DNS lookup cannot change it."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    uses_tls = parts.scheme == "https"
    port = parts.port or (443 if uses_tls else 80)
    reason = ""
    for address in _resolve_public_addresses(host, port)[:4] if uses_tls else [host]:
        try:
            sock = socket.create_connection((address, port), min(timeout, CONNECT_TIMEOUT))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            return _get_tls_context().wrap_socket(sock, server_hostname=host) if uses_tls else sock
        except OSError as error:
            reason = format_error(error)
    raise NotSentError(f"It cannot be reached: {reason}.")


def _shut_down_socket(sock: socket.socket) -> None:
    """Make all reads and writes on `sock` fail. Any thread may call this, even under TLS."""
    with suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)


class HttpRequest(NamedTuple):
    method: str
    headers: Headers
    body: bytes = b""
    timeout: float = NO_TIMEOUT  # for the whole exchange, which keep-alive data cannot extend


HttpResponse = http.client.HTTPResponse
HttpExchange = AbstractContextManager[HttpResponse]


@contextmanager
def _send_request(
    token: CancellationToken, url: str, request: HttpRequest
) -> Iterator[HttpResponse]:
    host = urlsplit(url).netloc
    target = "/" + url.partition(f"//{host}")[2].removeprefix("/")
    headers = request.headers | {
        "accept": "application/json, text/event-stream",
        "content-type": "application/json",
        "connection": "close",
    }
    with _connect_socket(url, request.timeout) as sock, ExitStack() as stack:
        sock.settimeout(None)
        stack.enter_context(token.call_on_cancel(partial(_shut_down_socket, sock)))
        if request.timeout < NO_TIMEOUT:
            stack.callback(start_timer(request.timeout, partial(_shut_down_socket, sock)).cancel)
        try:
            connection = http.client.HTTPConnection(host)
            connection.sock = sock
            connection.request(request.method, target, request.body, headers)
            yield stack.enter_context(connection.getresponse())
        except OSError, ValueError, http.client.HTTPException:  # their text may quote a header
            raise OutcomeUnknownError(
                "No complete response came: the outcome is unknown."
            ) from None


class UpstreamEndpoint:
    def __init__(self, policy: Policy, upstream_id: str, own_port: int) -> None:
        entry = policy._config["upstreams"][upstream_id]
        check_upstream_url(entry["url"], own_port)
        self._url = entry["url"]
        self.headers = {name.lower(): value for name, value in entry.get("headers", {}).items()}

    def send_request(self, token: CancellationToken, request: HttpRequest) -> HttpExchange:
        return _send_request(
            token, self._url, request._replace(headers=self.headers | request.headers)
        )


class DaemonAddress(NamedTuple):
    pid: int
    url: str


def find_daemon() -> DaemonAddress | None:
    """Find the running gateway. The proof is its lock on DAEMON_FILE, which dies with it.

    Without that proof, no token is sent to the port and no signal to the pid. The file is also the
    daemon's stdin, so it can be found after the data directory has been deleted.
    """
    stdin_paths = (f"/proc/{pid}/fd/0" for pid in _list_pids())
    for path in itertools.chain([DAEMON_FILE], stdin_paths):
        with suppress(OSError):
            if path != DAEMON_FILE and "/daemon.json" not in os.readlink(path):
                continue
            with open(path, "rb", 0) as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    record = get_object(try_parse_json(file.read()))
                    is_same_user = os.fstat(file.fileno()).st_uid == os.geteuid()
                    if is_same_user and record.get("mark") == MARKER_PREFIX:
                        return DaemonAddress(record["pid"], record["url"])
    return None


def request_daemon(
    token: CancellationToken, path: Literal["/mcp", "/admin/v1", "/health"], request: HttpRequest
) -> HttpExchange:
    daemon = find_daemon()
    if not daemon:
        raise NotRunningError
    return _send_request(token, urljoin(daemon.url, path), request)


# ==== HTTP server =================================================================================
# The server listens only on loopback. Without a token, a caller can hold a connection for 10 s and
# send 32 KiB of headers. It then gets `{"ok":true}` from `GET /health` or `OPTIONS`, or an error,
# after which its input is discarded for 2 s. Its body is never parsed, and it causes no log line of
# its own. It makes the gateway check for a changed config, and leaves in memory only a rejected
# origin and the time of an invalid token.

MCP_PATH: Final = "/mcp"
ADMIN_PATH: Final = "/admin/v1"
MAX_REQUEST_SIZE = MIB
MAX_HEADER_SIZE = 32 * KIB
MAX_HEADER_COUNT = 200
MAX_UNAUTHENTICATED_CONNECTIONS = 256  # a new one evicts the oldest
MAX_CLIENT_CONNECTIONS = 192  # a new one evicts the longest idle; the owner's are not counted
MAX_UNSENT_EVENT_SIZE = 64 * KIB  # beyond it, a client that does not read misses notifications
MAX_SPARE_THREADS = 2
AUTHENTICATION_TIMEOUT = 10
DRAIN_TIMEOUT = 2

_ALLOWED_METHODS = {MCP_PATH: ("POST", "GET", "DELETE"), ADMIN_PATH: ("POST",)}
_LOOPBACK_HOST = re.compile(r"(?i:localhost|127\.0\.0\.1|\[::1\])(:[0-9]{1,5})?")
_LOOPBACK_ORIGIN = re.compile(f"[a-z]+://{_LOOPBACK_HOST.pattern}")
_REQUEST_LINE = re.compile(r"([A-Z]+) ([^?\s]+?)/?(?:\?\S*)? HTTP/1\.([01])\r\n")
_HEADER_LINE = re.compile(rf"(?m)^({HEADER_NAME_PATTERN}):([^\r\n\0]*)\r\n")
_CHUNK_LINE = re.compile(rb"([0-9a-fA-F]{1,16}) *(;[^\r\n]*)?\r\n")
_STATUS_LINES = {code.value: f"HTTP/1.1 {code.value} {code.phrase}\r\n" for code in http.HTTPStatus}
_CORS_HEADERS = (
    "Access-Control-Allow-Origin: {}\r\n"
    "Access-Control-Expose-Headers: Mcp-Session-Id\r\n"
    "Vary: Origin\r\n"
)
_PREFLIGHT_HEADERS = (
    "Access-Control-Allow-Methods: GET, POST, DELETE\r\n"
    "Access-Control-Allow-Headers: {}\r\n"
    "Access-Control-Allow-Private-Network: true\r\n"
    "Access-Control-Max-Age: 7200\r\n"
)


class Response(NamedTuple):
    """Status 200 without a body is an empty event stream, as for a cancelled request."""

    status: int
    body: bytes = b""


def create_http_error(status: int, message: str) -> RpcError:
    return RpcError(INVALID_REQUEST, message, status)


def build_rpc_error(error: RpcError, request_id: object = None) -> Json:
    details = drop_none(code=error.rpc_code, message=str(error), data=error.data)
    return drop_none(jsonrpc="2.0", id=request_id, error=details)


def build_admin_error(code: str, message: str) -> Json:
    return {"ok": False, "error": {"code": code, "message": message}}


class _SocketReader(io.RawIOBase):
    """Applies one deadline to all reads together, and raises at the end of the stream."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.idle_since = time.monotonic()  # infinite while a call is running
        self.deadline: float | None = self.idle_since + AUTHENTICATION_TIMEOUT

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self.deadline:
            if time.monotonic() >= self.deadline:
                raise ConnectionError
            self.sock.settimeout(max(self.deadline - time.monotonic(), 0.001))
        if count := self.sock.recv_into(buffer):
            return count
        raise ConnectionError


class _ConnectionPool:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.lock = threading.Lock()
        self.readers: set[_SocketReader] = set()

    def add(self, reader: _SocketReader) -> None:
        with self.lock:
            if len(self.readers) >= self.capacity:
                evicted = min(self.readers, key=lambda other: other.idle_since)
                if evicted.idle_since == math.inf:
                    raise create_http_error(503, "All connections are busy. Try again shortly.")
                self.readers.remove(evicted)
                _shut_down_socket(evicted.sock)
            self.readers.add(reader)

    def discard(self, reader: _SocketReader) -> None:
        with self.lock:
            self.readers.discard(reader)


class Connection(http.server.BaseHTTPRequestHandler):
    server: HttpServer
    raw_requestline: bytes

    def setup(self) -> None:
        self.policy = self.server.policy
        self._reader = _SocketReader(self.request)
        self.rfile = io.BufferedReader(self._reader, 4 * KIB)
        self.wfile = io.BytesIO()  # responses go to the socket, but the base class flushes this
        self.server._unauthenticated.add(self._reader)

    def finish(self) -> None:
        self.server._unauthenticated.discard(self._reader)
        self.server._authenticated.discard(self._reader)

    def handle(self) -> None:
        with suppress(OSError):
            super().handle()

    def handle_one_request(self) -> None:
        self.path = ""
        self.response_headers = ""
        self.close_connection = True  # unless the request is authenticated and completely read
        self._unsent_events: bytearray | None = None  # not None once the response is a stream
        try:
            super().handle_one_request()
        except RpcError as error:
            body = build_rpc_error(error)
            if self.path == ADMIN_PATH:
                body = build_admin_error(http.HTTPStatus(error.status).name.lower(), str(error))
            self._send_response(Response(error.status, encode_json(body)))

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        raise create_http_error(code, http.HTTPStatus(code).phrase)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, because a request line may contain secrets or forged lines."""

    def parse_request(self) -> bool:
        """Check the origin, host and token, and only then read the body.

        The base parser is slow, accepts 6 MB of headers, and sends `100 Continue` unauthenticated.
        """
        self._read_headers()
        try:
            self.policy.refresh()
        except (OSError, GatewayError) as error:
            raise create_http_error(503, f"Cannot read the config: {format_error(error)}") from None
        self._check_origin_and_host()
        if self.policy.is_stopping:
            raise create_http_error(503, "The gateway is stopping.")
        if self.command == "OPTIONS":  # the allowed headers are echoed, since Mcp-Param-* vary
            requested = self.fields.get("access-control-request-headers", "authorization")
            names = ", ".join(re.findall(HEADER_NAME_PATTERN, requested))
            self.response_headers += _PREFLIGHT_HEADERS.format(names)
        if self.command == "OPTIONS" or (self.command == "GET" and self.path == "/health"):
            self._send_response(Response(200, b'{"ok":true}'))
            return False

        accounts = self.policy._accounts
        self._authenticate()
        if self._reader.deadline:
            if self.path != ADMIN_PATH:
                self.server._authenticated.add(self._reader)
            self.server._unauthenticated.discard(self._reader)
            self._reader.deadline = None
            self.request.settimeout(None)
        self._body = self._read_body()
        if accounts is not self.policy._accounts:  # the token may have been revoked meanwhile
            self._authenticate()
        self._reader.idle_since = math.inf
        self.close_connection = self.fields.get("connection", "").lower() == "close"
        return True

    def _check_origin_and_host(self) -> None:
        origin = self.fields.get("origin")
        if origin is not None:
            if origin not in self.policy._config["origins"] and not _LOOPBACK_ORIGIN.fullmatch(
                origin
            ):
                if re.fullmatch(ORIGIN_PATTERN, origin):
                    self.policy.rejected_origins.append(origin)
                raise create_http_error(
                    403, "That Origin is not allowed. The owner can run doctor."
                )
            self.response_headers = _CORS_HEADERS.format(origin)
        if not _LOOPBACK_HOST.fullmatch(self.fields.get("host", "")):  # prevents DNS rebinding
            raise create_http_error(403, "Host must be 127.0.0.1, [::1] or localhost.")

    def _authenticate(self) -> None:
        """Require the admin token for ADMIN_PATH, and a client's token for MCP_PATH."""
        if self.path not in _ALLOWED_METHODS:
            raise create_http_error(404, f"No such path. MCP is at {MCP_PATH}.")
        scheme, _, token = self.fields.get("authorization", "").partition(" ")
        principal = self.policy.authenticate(token.lstrip(), self.fields.get("origin"))
        is_admin_path = self.path == ADMIN_PATH
        if (
            not principal
            or scheme.lower() != "bearer"
            or is_admin_path != (principal.name == OWNER)
        ):
            if token:
                self.policy.invalid_token_time = format_local_time(time.time())
            self.response_headers += "WWW-Authenticate: Bearer\r\n"
            expected = "adminToken" if is_admin_path else "mcpToken"
            raise create_http_error(401, f"Send the {expected} from `pair` as a Bearer token.")
        self.principal = principal
        if self.command not in _ALLOWED_METHODS[self.path]:
            self.response_headers += f"Allow: {', '.join(_ALLOWED_METHODS[self.path])}\r\n"
            raise create_http_error(405, "Use POST.")

    def _read_headers(self) -> None:
        line = self.raw_requestline
        if line == b"\r\n":  # left over from the previous request
            line = self.rfile.readline(MAX_HEADER_SIZE)
        match = _REQUEST_LINE.fullmatch(line.decode("latin-1"))
        if not match:
            raise create_http_error(400, "The request line is malformed.")
        self.command, self.path, minor_version = match.groups()

        block = b""
        max_size = MAX_HEADER_SIZE - len(line)
        while (line := self.rfile.readline(MAX_HEADER_SIZE)) != b"\r\n":
            block += line
            if len(block) > max_size:
                raise create_http_error(431, "The headers exceed 32 KiB.")
        headers = _HEADER_LINE.findall(block.decode("latin-1"))
        if len(headers) != block.count(b"\n"):
            raise create_http_error(400, "A header is malformed.")
        if len(headers) > MAX_HEADER_COUNT:
            raise create_http_error(431, f"There are more than {MAX_HEADER_COUNT} headers.")
        fields: Headers = {}  # by lower-case name; repeated headers are joined
        for name, value in headers:
            name = name.lower()
            value = value.strip(" \t")
            fields[name] = f"{fields[name]}, {value}" if name in fields else value
        self.fields = fields | {"connection": "close"} if minor_version == "0" else fields

    def _read_body(self) -> bytes:
        encoding = self.fields.get("transfer-encoding")
        length = self.fields.get("content-length", "0")
        if encoding is not None and (
            encoding.lower() != "chunked" or "content-length" in self.fields
        ):
            raise create_http_error(400, "Send either Content-Length or a chunked body.")
        if not (length.isascii() and length.isdigit()):
            raise create_http_error(400, "Content-Length is not a number.")
        if len(length) > 20 or int(length) > MAX_REQUEST_SIZE:
            raise create_http_error(413, "The request exceeds 1 MiB.")
        if "expect" in self.fields:
            self.request.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        return self._read_chunked_body() if encoding else self.rfile.read(int(length))

    def _read_chunked_body(self) -> bytes:
        body = bytearray()
        while match := _CHUNK_LINE.fullmatch(self.rfile.readline(MAX_HEADER_SIZE)):
            size = int(match[1], 16)
            if size == 0:
                while self.rfile.readline(MAX_HEADER_SIZE) != b"\r\n":  # skips the trailers
                    pass
                return bytes(body)
            if len(body) + size > MAX_REQUEST_SIZE:
                raise create_http_error(413, "The request exceeds 1 MiB.")
            body += self.rfile.read(size)
            if self.rfile.read(2) != b"\r\n":
                break
        raise create_http_error(400, "A chunk is malformed.")

    def do_POST(self) -> None:
        try:
            message = parse_json(self._body) if self.command == "POST" else None
        except ValueError as error:
            raise RpcError(PARSE_ERROR, f"The body is not valid JSON: {error}", 400) from None
        self._body = b""  # an idle connection must not retain it
        try:
            self._send_response(self.server.dispatch(self, message))
        finally:
            if self.policy.is_stopping:  # set by `gateway.stop`, whose response has now been sent
                os.kill(os.getpid(), signal.SIGTERM)

    do_GET = do_DELETE = do_POST

    def _send_response(self, response: Response) -> None:
        status, body = response
        self.mark_idle()
        self.server._watched_tokens.pop(self.request.fileno(), None)
        if self._unsent_events is not None or (status == 200 and not body):
            self.request.sendall(self._queue_event(body) + b"0\r\n\r\n")
            return
        head = f"{_STATUS_LINES[status]}Content-Type: application/json\r\n{self.response_headers}"
        if self.close_connection:
            head += "Connection: close\r\n"
        self.request.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        if self.close_connection and status >= 400:  # closing with unread data loses the response
            self.request.shutdown(socket.SHUT_WR)
            self._reader.deadline = time.monotonic() + DRAIN_TIMEOUT
            while self.rfile.read1(64 * KIB):
                pass

    def _queue_event(self, data: bytes) -> bytearray:
        if self._unsent_events is None:
            head = f"{_STATUS_LINES[200]}Content-Type: text/event-stream\r\n{self.response_headers}"
            self._unsent_events = bytearray(f"{head}Transfer-Encoding: chunked\r\n\r\n".encode())
        event = b"data: %b\n\n" % data if data else b":\n\n"
        self._unsent_events += b"%x\r\n%b\r\n" % (len(event), event)
        return self._unsent_events

    def send_event(self, message: Json | None) -> None:
        """Send a message before the response, without blocking. None only starts the stream."""
        unsent = self._unsent_events
        if unsent is None or len(unsent) < MAX_UNSENT_EVENT_SIZE:
            unsent = self._queue_event(encode_json(message) if message else b"")
        with suppress(OSError):  # in a session, a call continues after a disconnect
            del unsent[: self.request.send(unsent, socket.MSG_DONTWAIT)]

    def mark_idle(self) -> None:
        """Allow the connection to be evicted."""
        self._reader.idle_since = time.monotonic()

    def cancel_on_disconnect(self, token: CancellationToken) -> None:
        self.server._watched_tokens[self.request.fileno()] = token
        with suppress(FileExistsError):  # a descriptor stays registered until it is closed
            self.server._epoll.register(self.request, select.EPOLLRDHUP | select.EPOLLONESHOT)


def open_listener(config: Json) -> socket.socket:
    family = socket.AF_INET6 if ":" in config["host"] else socket.AF_INET
    try:
        listener = socket.create_server(
            (config["host"], config["port"]), family=family, backlog=1024
        )
    except OSError as error:
        reason = f"Port {config['port']} is unavailable: {os.strerror(error.errno or 0)}."
        raise GatewayError(f"{reason} Run {format_command('start --port N')}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # connections inherit it
    return listener


class HttpServer(http.server.ThreadingHTTPServer):
    """`dispatch` receives each authenticated request and its parsed body."""

    def __init__(
        self,
        listener: socket.socket,
        policy: Policy,
        dispatch: Callable[[Connection, Any], Response],
    ) -> None:
        super().__init__(listener.getsockname(), Connection, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.policy = policy
        self.dispatch = dispatch
        self._unauthenticated = _ConnectionPool(MAX_UNAUTHENTICATED_CONNECTIONS)
        self._authenticated = _ConnectionPool(MAX_CLIENT_CONNECTIONS)
        self._spare_threads: list[queue.SimpleQueue[Any]] = []  # each waits on its queue
        self._epoll = select.epoll()
        self._watched_tokens: dict[int, CancellationToken] = {}  # by descriptor

    def process_request(self, request: Any, client_address: Any) -> None:
        """Reuse a thread if possible, because starting one costs twice as much as a call."""
        if self._spare_threads:
            self._spare_threads.pop().put((request, client_address))
        else:
            super().process_request(request, client_address)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        super().process_request_thread(request, client_address)
        inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        while len(self._spare_threads) < MAX_SPARE_THREADS:
            self._spare_threads.append(inbox)
            super().process_request_thread(*inbox.get())

    def get_request(self) -> Any:
        try:
            return super().get_request()
        except OSError:
            time.sleep(0.1)  # without free descriptors, the base loop would spin
            raise

    def handle_error(self, request: object, client_address: object) -> None:
        if not isinstance(sys.exception(), RuntimeError):  # a caller can exhaust the threads
            log_internal_error(sys.exception())

    def serve_until_signal(self) -> None:
        """Serve on another thread. This one blocks until a client disconnects or a signal comes."""
        signal_fd, wakeup_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup_fd)
        for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(signal_number, lambda *_: None)
        self._epoll.register(signal_fd, select.EPOLLIN)
        run_in_thread(self.serve_forever, None)  # no poll interval
        while signal_fd not in (events := dict(self._epoll.poll())):
            for fd in events:
                token = self._watched_tokens.get(fd)
                poller = select.poll()  # checks again, because the descriptor may have been reused
                poller.register(fd, select.POLLRDHUP)
                if token and poller.poll(0):
                    token.cancel()


# ==== Jobs ========================================================================================
# Part 2 starts here.
#
# A job is a directory with a file `record`, whose JSON lines merge into one object, and its output
# in the segments `0`, `1` and so on. All are append-only, so a kill leaves them readable.

SEGMENT_SIZE = MIB
KEPT_SEGMENT_COUNT = 4  # at each end of the output
MAX_RUNNING_JOBS = 8
MAX_FINISHED_JOBS = 200
MAX_FINISHED_OUTPUT_SIZE = 128 * MIB
PIPELINE_GRACE_PERIOD = 0.1  # for the rest of a pipeline to exit by itself
MAX_NAMED_ENTRIES = 5  # in a result

CORRUPT_RECORDS: set[StatePath] = set()  # reported by `doctor`


@contextmanager
def skip_if_corrupt(path: StatePath) -> Iterator[None]:
    """Abandon the block if the stored record `path` cannot be read. The file is left unchanged."""
    try:
        yield
    except OSError, ValueError, ValidationError:
        CORRUPT_RECORDS.add(path)


class JobState(StrEnum):
    RUNNING = auto()  # until its whole process tree has exited
    EXITED = auto()
    TIMED_OUT = auto()
    CANCELLED = auto()  # by a caller or by a revocation
    INTERRUPTED = auto()  # by the end of the gateway or by a full disk


class JobRecord(TypedDict, total=False):
    format: Required[Annotated[int, constrain_range(FORMAT, FORMAT)]]
    tool: Required[str]
    name: Required[str]
    started: Required[float]
    state: Required[Annotated[str, constrain_choice(JobState)]]
    client: str
    pid: int
    birth: str  # the start time of that pid
    exit_code: int
    error: str
    ended: list[str]  # the names of the background processes that were terminated


JOB_RECORD_SCHEMA = build_schema(JobRecord)


class Job:
    def __init__(self, directory: StatePath, record: Json) -> None:
        self.id = directory.name
        self.directory = directory
        self.record = record
        self.condition = threading.Condition()  # guards the output; notified by output and exit
        self.size = 0  # of the whole output, including the dropped middle
        self.token = CancellationToken()
        self.process: Process | None = None

    @classmethod
    def load(cls, directory: StatePath) -> Self:
        record: Json = {}
        for line in (directory / "record").read_bytes().splitlines():
            with skip_if_corrupt(directory):  # a full disk may have truncated one line
                record |= validate_value({"type": "object"}, parse_json(line))
        job = cls(directory, validate_object(JOB_RECORD_SCHEMA, record))
        for path in directory.list_children():
            if path.name.isdigit():
                job.size = max(job.size, int(path.name) * SEGMENT_SIZE + path.lstat().st_size)
        return job

    @property
    def is_running(self) -> bool:
        return bool(self.record["state"] == JobState.RUNNING)

    @property
    def scope(self) -> str:
        tool: str = self.record["tool"]
        return "shell" if tool == "shell_exec" else tool.replace("profile_", "profile:", 1)

    @property
    def dropped_range(self) -> range:
        end_segment = math.ceil(self.size / SEGMENT_SIZE) - KEPT_SEGMENT_COUNT
        return range(KEPT_SEGMENT_COUNT * SEGMENT_SIZE, end_segment * SEGMENT_SIZE)

    def update_record(self, **changes: object) -> None:
        with suppress(OSError), (self.directory / "record").open_stream("ab") as file:
            file.write(encode_json(changes) + b"\n")
        self.record = self.record | changes

    def store_output(self, chunks: Iterable[bytes]) -> None:
        try:
            for chunk in chunks:
                if not self.is_running:  # the writer is an escaped process
                    return
                self.append_output(chunk)
        except OSError as error:
            self.update_record(error=f"Its output could not be stored: {format_error(error)}.")
            self.token.cancel(GatewayError())

    def append_output(self, data: bytes) -> None:
        while data:
            segment, segment_offset = divmod(self.size, SEGMENT_SIZE)
            with self.condition, (self.directory / str(segment)).open_stream("ab") as file:
                written_size = file.write(data[: SEGMENT_SIZE - segment_offset])
                self.size += written_size
                if segment_offset == 0 and segment >= 2 * KEPT_SEGMENT_COUNT:
                    (self.directory / str(segment - KEPT_SEGMENT_COUNT)).remove()
                self.condition.notify_all()
            data = data[written_size:]

    def read_output(self, count: int, offset: int) -> bytes:
        """Return up to `count` bytes, stopping at the dropped middle."""
        data = b""
        with self.condition:
            end = min(offset + count, self.size)
            while offset < end and offset not in self.dropped_range:
                segment, segment_offset = divmod(offset, SEGMENT_SIZE)
                length = min(end - offset, SEGMENT_SIZE - segment_offset)
                with (self.directory / str(segment)).open_stream("rb") as file:
                    data += os.pread(file.fileno(), length, segment_offset)
                offset += length
        return data

    def wait_for_output(self, token: CancellationToken, size: float, timeout: float) -> bool:
        """Wait until the output reaches `size` or the job ends. Return False on timeout."""
        return token.wait_until(
            self.condition, lambda: self.size >= size or not self.is_running, timeout
        )

    def monitor_process(self, process: Process, timeout: int) -> None:
        # The marker finds every process but one that clears its environment. The pid finds that.
        self.update_record(pid=process.pid, birth=get_start_time(process.pid))
        try:
            has_exited = self.token.wait_for_future(process.exited, timeout or NO_TIMEOUT)
            state = JobState.EXITED if has_exited else JobState.TIMED_OUT
        except CancelledError as error:
            is_requested = isinstance(error.reason, DeniedError | None)
            state = JobState.CANCELLED if is_requested else JobState.INTERRUPTED

        changes: Json = {}
        with suppress(OSError):  # the job must not stay RUNNING, whatever fails
            if state is JobState.EXITED:
                names = process.terminate(PIPELINE_GRACE_PERIOD)
                changes = drop_falsy(ended=names[:MAX_NAMED_ENTRIES])
            else:
                process.terminate()
            exit_code = process.exit_code
            changes["exit_code"] = exit_code if exit_code >= 0 else 128 - exit_code  # as in a shell
        self.process = None
        self.update_record(state=state, **changes)


class JobRegistry:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.jobs: dict[str, Job] = {}  # finished jobs are in the order of their end

    def load_jobs(self) -> None:
        jobs = []
        for directory in JOBS_DIR.list_children():
            with skip_if_corrupt(directory):
                if (directory / "record").try_lstat():
                    jobs.append(Job.load(directory))
                else:  # a kill interrupted `remove_job`
                    directory.remove()
        self.jobs = {job.id: job for job in sorted(jobs, key=lambda job: job.record["started"])}

    def list_running(self) -> list[Job]:
        return [job for job in self.jobs.copy().values() if job.is_running]

    def terminate_orphans(self) -> None:
        """Terminate all that an earlier gateway left running, but never a reused pid."""
        records = [job.record for job in self.list_running() if "birth" in job.record]
        session_ids = [r["pid"] for r in records if r["birth"] == get_start_time(r.get("pid", 0))]
        ProcessTree(MARKER_PREFIX, session_ids).terminate()
        for job in self.list_running():
            job.update_record(state=JobState.INTERRUPTED)

    def create_job(self, context: RequestContext, label: str) -> Job:
        """The record has no arguments, input or environment, which may contain secrets."""
        with self.lock:
            if len(self.list_running()) >= MAX_RUNNING_JOBS:
                raise BusyError(f"{MAX_RUNNING_JOBS} jobs are running. Cancel one or wait.")
            adjust_disk_reserve()
            job = Job(JOBS_DIR / base64.b32encode(os.urandom(5)).decode().lower(), {})
            job.directory.create_directory(0o700)
            job.update_record(
                format=FORMAT,
                tool=context.name,
                name=label,
                client=context.principal.name,
                started=time.time(),
                state=JobState.RUNNING,
            )
            self.jobs[job.id] = job
        context.details["job"] = job.id
        return job

    def start_job(
        self, context: RequestContext, job: Job, program: Program, stdin: int | None, timeout: int
    ) -> Process:
        """Run `program` as `job`. If it cannot start, nothing of the job remains."""

        def read_output(chunks: Iterator[bytes]) -> None:
            job.store_output(redact_stream(chunks, context.list_output_secrets()))

        with ExitStack() as rollback:
            rollback.callback(self.remove_job, job)
            job_context = rollback.enter_context(closing(context.detach()))
            job.token = job_context.token
            process = job.process = Process(program, stdin, read_output)
            rollback.callback(process.terminate)
            run_in_thread(self.monitor_job, job_context, job, process, timeout)
            rollback.pop_all()
        return process

    def monitor_job(
        self, context: RequestContext, job: Job, process: Process, timeout: int
    ) -> None:
        with closing(context):
            job.monitor_process(process, timeout)
        notify_waiters(job.condition)
        with self.lock:
            if self.jobs.pop(job.id, None):
                self.jobs[job.id] = job
            finished_jobs = [other for other in self.jobs.values() if not other.is_running]
            total_size = 0
            for count, other in enumerate(reversed(finished_jobs), 1):
                total_size += other.size - len(other.dropped_range)
                if count > MAX_FINISHED_JOBS or total_size > MAX_FINISHED_OUTPUT_SIZE:
                    self.remove_job(other)

    def remove_job(self, job: Job) -> None:
        with self.lock, suppress(OSError):
            self.jobs.pop(job.id, None)
            (job.directory / "record").remove()
            job.directory.remove()


JOBS = JobRegistry()

# ==== Journal =====================================================================================
# A change is all that one call does to files. Its journal is a file of JSON lines in the data
# directory: a header, then one entry before each operation. The journal is in PENDING_DIR while the
# change runs, and then becomes `CHANGES_DIR/ID.SEQUENCE`. Format 1 has no sequence number, no
# STAGED entries and only the first six fields.
#
# One rename, mkdir, rmdir or append completes each entry, so the file system shows whether the last
# entry was applied. Renames that only prepare an entry are STAGED entries, which are rolled back if
# it does not complete. That one rule covers overwrites, renames that change only the case, and
# moves between file systems, after an error and after a kill.

JOURNAL_FORMAT = 2
MIN_KEPT_CHANGES = 500  # a change expires only if it is beyond both of these
MIN_KEPT_DAYS = 30
MAX_EXPIRIES_PER_CHANGE = 4  # keeps the cost of a write constant
CHANGE_ID_PATTERN = r"\d{8}-\d{6}-[0-9a-f]{6}"
NO_PATH = WritablePath("")


class Action(StrEnum):
    MADE_DIRECTORY = "made folder"
    REMOVED_DIRECTORY = "removed folder"
    WROTE = "wrote"
    APPENDED = "appended"
    MOVED = "moved"  # a delete is a move to the trash
    STAGED = "staged"
    COMMITTED = "end"  # the STAGED entries before it are no longer reversible


FILE_ACTIONS = (Action.WROTE, Action.APPENDED, Action.MOVED)


class JournalHeader(TypedDict, total=False):
    format: Required[Annotated[int, constrain_range(1, JOURNAL_FORMAT)]]
    time: Required[Annotated[float, constrain_range(0, 2**33)]]
    client: Required[str]
    tool: Required[str]
    path: Required[str]
    destination: str
    undone: str  # the id of the change that this one reverts


JOURNAL_HEADER_SCHEMA = build_schema(JournalHeader)


class JournalEntry(NamedTuple):
    action: Action
    path: WritablePath
    checksum: int = 0  # of `path` after the operation
    source: WritablePath = NO_PATH
    old_size: int = 0  # of `path` before an append
    backup: WritablePath = NO_PATH  # where the previous content of `path` was moved
    saved_metadata: Json | None = None  # the mode and mtime of each path that lost them
    undone_offset: int = 0  # in an undo, the offset of the reverted entry in its journal


def parse_journal_entry(line: bytes) -> JournalEntry:
    match parse_json(line):
        case Action.COMMITTED:
            return JournalEntry(Action.COMMITTED, NO_PATH)
        case [str(action), str(path), int(checksum), str(source), int(size), str(backup), *rest]:
            saved_metadata, undone_offset = rest or (None, 0)
            for value in get_object(saved_metadata).values():
                if not re.fullmatch(r"\[\d{1,5}, -?\d{1,19}\]", str(value)):
                    raise ValueError("the saved metadata is malformed")
            return JournalEntry(
                Action(action), WritablePath(path), checksum, WritablePath(source), size,
                WritablePath(backup), get_object(saved_metadata), int(undone_offset),
            )  # fmt: skip
    raise ValueError("the journal entry is malformed")


def read_journal_lines(path: StatePath) -> tuple[Json, list[bytes]]:
    """Return the header and all lines, without a last line that a kill or a full disk truncated."""
    lines = path.read_bytes().split(b"\n")[:-1]
    return validate_value(JOURNAL_HEADER_SCHEMA, parse_json(b"".join(lines[:1]))), lines


def is_applied(entry: JournalEntry) -> bool:
    if entry.action is Action.COMMITTED:
        return True
    entry.path.parent.lstat()  # raises while the volume is not mounted, which defers the recovery
    metadata = entry.path.try_lstat()
    if entry.action is Action.APPENDED:
        return not metadata or metadata.st_size != entry.old_size
    return bool(metadata) != (entry.action is Action.REMOVED_DIRECTORY)


def remove_empty_trash_parents(path: WritablePath) -> None:
    with suppress(OSError):
        while is_in_trash(path.parent.parent):
            path = path.parent
            path.remove_empty_directory()


class Journal:
    def __init__(self, path: StatePath, header: Json) -> None:
        self.path = path
        self.header = header
        self.entries: list[JournalEntry] = []
        self.offsets = [0]  # of each entry, and of the end

    @classmethod
    def load(cls, path: StatePath) -> Self:
        header, lines = read_journal_lines(path)
        journal = cls(path, header)
        journal.entries = list(map(parse_journal_entry, lines[1:]))
        journal.offsets = list(itertools.accumulate(len(line) + 1 for line in lines))
        return journal

    def count_files(self) -> int:
        return sum(entry.action in FILE_ACTIONS for entry in self.entries)

    def append_entry(self, entry: JournalEntry) -> None:
        lines = [entry] if self.offsets[-1] else [self.header, entry]
        data = "".join(f"{format_ascii_json(line)}\n" for line in lines).encode()
        with self.path.open_stream("ab") as file:
            if file.write(data) < len(data):
                file.truncate(self.offsets[-1])
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), self.path)
        self.entries.append(entry)
        self.offsets.append(self.offsets[-1] + len(data))

    def roll_back(self, entry_count: int) -> None:
        """Drop all but `entry_count` entries. None of those dropped may have been completed."""
        while len(self.entries) > entry_count:
            entry = self.entries[-1]
            if entry.action is Action.STAGED and is_applied(entry):
                is_occupied = entry.source.try_lstat()  # by a file created since the kill
                entry.path.rename(WritablePath(entry.source + ".recovered" * bool(is_occupied)))
            self.entries.pop()
            self.offsets.pop()
            self.truncate_file(self.offsets[-1])
            if entry.action is Action.STAGED:  # only now, since `is_applied` needs the parent
                remove_empty_trash_parents(entry.path)

    def truncate_file(self, size: int) -> None:
        with self.path.open_stream("r+b") as file:
            file.truncate(size)

    @contextmanager
    def roll_back_on_error(self) -> Iterator[None]:
        entry_count = len(self.entries)
        try:
            yield
        except BaseException:
            self.roll_back(entry_count)
            raise

    def recover_last_entry(self) -> None:
        """Roll back an entry that a kill interrupted. A second kill may interrupt this too."""
        entry_count = len(self.entries)
        if entry_count and not is_applied(self.entries[-1]):
            entry_count -= 1
        while entry_count and self.entries[entry_count - 1].action is Action.STAGED:
            entry_count -= 1
        self.roll_back(entry_count)


def compute_id_cutoff(days: float) -> str:
    """Return the text below which the id of every change older than `days` sorts."""
    return time.strftime("%Y%m%d-%H%M%S~", time.localtime(time.time() - days * 86400))


def get_journal_order(path: StatePath) -> tuple[int, float]:
    _, _, sequence = path.name.partition(".")
    with skip_if_corrupt(path):
        if sequence:
            return int(sequence), 0
        return 0, read_journal_lines(path)[0]["time"]
    return 0, 0


def remove_staging_files(change_id: str) -> None:
    for symlink in PENDING_DIR.list_children():
        if symlink.name.startswith(f"{change_id}-"):
            with suppress(OSError):
                staging_path = WritablePath(symlink.read_symlink())
                staging_path.remove()
                remove_empty_trash_parents(staging_path)
                symlink.remove()


class History:
    """The finished changes. Only the holder of the write lock modifies it."""

    def __init__(self) -> None:
        self.paths: dict[str, StatePath] = {}  # by change id, oldest first
        self.sequence = 0

    def load_and_recover(self) -> None:
        for order, path in sorted((get_journal_order(p), p) for p in CHANGES_DIR.list_children()):
            self.paths[path.name.partition(".")[0]] = path
            self.sequence = order[0]
        pending_names = " ".join(path.name for path in PENDING_DIR.list_children())
        for change_id in set(re.findall(CHANGE_ID_PATTERN, pending_names)):
            path = PENDING_DIR / change_id
            with skip_if_corrupt(path):
                journal = Journal.load(path) if b"\n" in path.read_bytes() else Journal(path, {})
                journal.recover_last_entry()
                self.commit_journal(journal)

    def commit_journal(self, journal: Journal) -> None:
        """Move a pending journal into the history. It is safe to repeat this after a kill."""
        remove_staging_files(journal.path.name)
        undone_path = self.paths.get(journal.header.get("undone", ""))
        undone_offsets = [entry.undone_offset for entry in journal.entries if entry.undone_offset]
        if undone_path and undone_offsets and undone_offsets[-1] < undone_path.lstat().st_size:
            Journal(undone_path, {}).truncate_file(undone_offsets[-1])
        if not journal.entries:
            journal.path.remove()
            return
        self.sequence += 1
        path = CHANGES_DIR / f"{journal.path.name}.{self.sequence}"
        journal.path.rename(path)
        self.paths[journal.path.name] = path

    def expire_changes(self) -> None:
        """Forget old changes, and remove their backups. What they deleted stays in the trash."""
        count = min(max(len(self.paths) - MIN_KEPT_CHANGES, 0), MAX_EXPIRIES_PER_CHANGE)
        cutoff = compute_id_cutoff(MIN_KEPT_DAYS)
        for change_id in list(itertools.islice(self.paths, count)):
            if change_id < cutoff:
                path = self.paths.pop(change_id)
                with skip_if_corrupt(path):
                    for entry in Journal.load(path).entries:
                        if f"/{TRASH}/{change_id}/" in entry.backup:
                            with suppress(OSError), entry.backup.parent.open():  # not a symlink
                                entry.backup.remove()
                                remove_empty_trash_parents(entry.backup)
                    path.remove()

    def list_changes(self, context: RequestContext) -> Iterator[Json]:
        """Describe the changes that the caller can still undo, newest first."""
        for change_id, path in reversed(self.paths.copy().items()):
            with skip_if_corrupt(path):
                header, lines = read_journal_lines(path)
                if context.can_access_record(header["client"], "files") and is_undoable(lines[1:]):
                    prefixes = tuple(f'["{action}"'.encode() for action in FILE_ACTIONS)
                    count = sum(line.startswith(prefixes) for line in lines)
                    row = {"change": change_id, "time": format_local_time(header["time"])}
                    yield row | omit_keys(header, ["format", "time"]) | drop_falsy(count=count)


def is_undoable(lines: list[bytes]) -> bool:
    """Return False if each changed file depends on something that has left the trash."""
    actions = set()
    for entry in map(parse_journal_entry, lines):
        actions.add(entry.action)
        stored_path = entry.backup or entry.path
        if entry.action in FILE_ACTIONS and (
            not is_in_trash(stored_path) or stored_path.try_lstat()
        ):
            return True
    has_directories = actions & {Action.MADE_DIRECTORY, Action.REMOVED_DIRECTORY}
    return bool(has_directories) and actions.isdisjoint(FILE_ACTIONS)


HISTORY = History()

# ==== Transactions ================================================================================
# Every change to the user's files is made here. New content is written to a staging file beside its
# target, and whatever it replaces is renamed into the trash. Nothing here removes a user's file,
# except for the source of a completed move between file systems.

BLOCK_SIZE = 256 * KIB
MEDIA_NAME_PATTERN = (
    r"(?i)\.(jpe?g|png|gif|webp|hei[cf]|avif|bmp|dng|mp[34]|m4[av]|mkv|webm|mov|3gp|avi|aac|ogg"
    r"|opus|flac|wav|amr|nomedia)$"
)

Reader = Callable[[int, int], bytes]  # returns up to `count` bytes from `offset`, like os.pread
Rename = tuple[WritablePath, WritablePath]


def read_blocks(
    check: Callable[[], object], read: Reader, offset: int = 0, end: int = MAX_SAFE_INTEGER
) -> Iterator[bytes]:
    while block := read(min(BLOCK_SIZE, end - offset), offset):
        check()
        yield block
        offset += len(block)


def read_file_blocks(
    check: Callable[[], object], path: ReadablePath, offset: int = 0, end: int = MAX_SAFE_INTEGER
) -> Iterator[bytes]:
    with path.open() as fd:
        yield from read_blocks(check, partial(os.pread, fd), offset, end)


def iterate_until_deadline[T](
    context: RequestContext, items: Iterable[T], fraction: float
) -> Iterator[T]:
    """Yield items, at least one, until the call has used `fraction` of its time."""
    for item in items:
        yield item
        if context.get_remaining_time() <= CALL_TIMEOUT * (1 - fraction):
            return


def get_file_version(metadata: Stat) -> tuple[int, int]:
    return metadata.st_size, metadata.st_mtime_ns


def is_listed(path: WritablePath) -> bool:
    """For a second after a rename, FUSE still finds a file by another spelling of its old name."""
    names = path.parent.list_names() if path.try_lstat() else []
    return get_path_key(path.name) in map(get_path_key, names)


def list_tree(resolver: PathResolver, top: Entry, skipped: list[str]) -> Iterator[Entry]:
    """Yield `top` and all below it, each directory before its content."""
    yield top
    if top.kind == "folder":
        for listing in resolver.walk_tree(top.path, skipped):
            for child in listing.children:
                resolver.context.token.raise_if_cancelled()
                yield Entry(listing.get_child_path(child), child.stat(follow_symlinks=False))


def compute_crc(name: str, chunks: Iterable[bytes] = ()) -> int:
    return reduce(lambda crc, chunk: zlib.crc32(chunk, crc), chunks, zlib.crc32(os.fsencode(name)))


def compute_content_checksum(resolver: PathResolver, top: Entry, offset: int = 0) -> int:
    """Sum the names and content of a file or tree. It detects accidents, not forgery."""
    check = resolver.context.token.raise_if_cancelled
    total = 0
    for entry in list_tree(resolver, top, []):
        name = entry.path.removeprefix(top.path).lstrip("/")
        if entry.kind == "file":
            total += compute_crc(name, read_file_blocks(check, entry.path, offset))
        else:
            total += compute_crc(name or entry.kind)
    return total


def compute_shallow_checksum(entry: Entry) -> int:
    """Identify a moved file by its size, and a directory by its names. An error loses nothing."""
    if entry.kind == "folder":
        with suppress(OSError):
            return sum(map(compute_crc, entry.path.list_names()))
    return entry.metadata.st_size if entry.kind == "file" else -1


class Transaction:
    def __init__(self, resolver: WriteResolver, header: Json) -> None:
        self.resolver = resolver
        self.context = resolver.context
        self.id = resolver.change_id
        self.journal = Journal(PENDING_DIR / self.id, header)
        self.staging_paths: set[WritablePath] = set()
        self.existing_directories: set[WritablePath] = set()
        self.changed_directories: set[WritablePath] = set()  # that were copied or moved whole
        self.reverted_entry = JournalEntry(Action.COMMITTED, NO_PATH)  # set by an undo

    def record_entry(self, entry: JournalEntry) -> None:
        offset = 0 if entry.action is Action.STAGED else self.reverted_entry.undone_offset
        self.journal.append_entry(entry._replace(undone_offset=offset))

    def create_directories(self, directory: WritablePath) -> None:
        if directory not in self.existing_directories and not directory.try_lstat():
            if is_in_trash(directory) or not self.resolver.find_root(directory.parent):
                directory.create_directory()
            else:
                self.create_directories(directory.parent)
                with self.journal.roll_back_on_error():
                    self.journal.append_entry(JournalEntry(Action.MADE_DIRECTORY, directory))
                    directory.create_directory()
        self.existing_directories.add(directory)

    def prepare_staging_path(self, path: WritablePath, role: Literal["new", "old"]) -> WritablePath:
        """Return a name beside `path` that is removed at the end of the change, or after a kill."""
        staging_path = self.resolver.get_staging_path(path, role)
        self.create_directories(path.parent)
        if staging_path not in self.staging_paths:
            (PENDING_DIR / f"{self.id}-{len(self.staging_paths)}").create_symlink(staging_path)
            self.staging_paths.add(staging_path)
        return staging_path

    def apply_renames(self, entry: JournalEntry, source: WritablePath) -> None:
        """Rename `entry.path` to `entry.backup`, if that is set, and `source` to `entry.path`."""
        renames = [(source, entry.path)]
        if get_path_key(source) == get_path_key(entry.path):  # shared storage would ignore it
            staging_path = self.prepare_staging_path(source, "new")
            renames = [(source, staging_path), (staging_path, entry.path)]
        if entry.backup:
            renames.insert(0, (entry.path, entry.backup))

        saved_metadata: Json = {}
        obsolete_paths = []
        while (index := self.try_renames(renames, entry)) is not None:
            copy_renames = self.stage_cross_device_copy(*renames[index], saved_metadata)
            renames[index : index + 1] = copy_renames
            obsolete_paths.append(copy_renames[0][1])
            entry = entry._replace(saved_metadata=saved_metadata)
        if obsolete_paths:
            self.journal.append_entry(JournalEntry(Action.COMMITTED, NO_PATH))
            for path in obsolete_paths:
                path.remove()

    def try_renames(self, renames: list[Rename], entry: JournalEntry) -> int | None:
        """Apply all or none of `renames`. Return the index of one that crosses file systems."""
        self.context.token.raise_if_cancelled()
        for _, target in renames:
            self.create_directories(target.parent)
        try:
            with RENAME_LOCK, self.journal.roll_back_on_error():
                for index, (source, target) in enumerate(renames):
                    if is_listed(target):
                        name = self.resolver.format_path(target)
                        raise GatewayError(f"Another program has just created {name!r}.")
                    staged_entry = JournalEntry(Action.STAGED, target, source=source)
                    self.record_entry(entry if index == len(renames) - 1 else staged_entry)
                    source.rename(target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            self.existing_directories.clear()  # the rollback removes empty ones from the trash
            return index
        return None

    def stage_cross_device_copy(
        self, source: WritablePath, target: WritablePath, saved_metadata: Json
    ) -> list[Rename]:
        """Copy `source` next to `target`, and return the two renames that complete the move."""

        def list_source_tree() -> list[Entry]:
            return list(list_tree(self.resolver, Entry(source, source.lstat()), skipped))

        skipped: list[str] = []
        entries = list_source_tree()
        self.stage_copy(entries, target, skipped, is_move=True)
        if skipped:
            raise GatewayError(f"{skipped[0]!r} cannot be stored there, so nothing was moved.")
        versions = [(path, get_file_version(metadata)) for path, metadata in entries]
        if versions != [
            (path, get_file_version(metadata)) for path, metadata in list_source_tree()
        ]:
            raise GatewayError(f"Another program has just changed {source!r}, so it was not moved.")
        saved_metadata |= {path: [data.st_mode, data.st_mtime_ns] for path, data in entries}
        old_path = self.prepare_staging_path(source, "old")
        return [(source, old_path), (self.prepare_staging_path(target, "new"), target)]

    def stage_copy(
        self, entries: list[Entry], target: WritablePath, skipped: list[str], is_move: bool
    ) -> int:
        """Copy a result of `list_tree` to the staging path of `target`. Return its checksum."""
        staging_path = self.prepare_staging_path(target, "new")
        top = entries[0].path
        checksum = 0
        for entry in entries:
            if entry.path != top and not self.reverted_entry.undone_offset:  # an undo must finish
                self.context.check_deadline()
            path = entry.path.relocate(top, staging_path)
            name = entry.path.removeprefix(top).lstrip("/")
            if entry.kind == "file":
                blocks = read_file_blocks(self.context.token.raise_if_cancelled, entry.path)
                mode = entry.metadata.st_mode
                checksum += path.create_file(blocks, mode, is_move, compute_crc(name))
                continue
            if entry.kind == "folder":
                path.create_directory(0o700)
            else:
                try:
                    if not is_move:
                        self.resolver.resolve_readable(entry.path)
                    path.create_symlink(entry.path.read_symlink())
                except GatewayError, OSError:
                    skipped.append(str(entry.path))
                    continue
            checksum += compute_crc(name or entry.kind)

        saved_metadata = self.reverted_entry.saved_metadata or {}
        for entry in reversed(entries):
            if entry.kind in ("file", "folder"):
                mode = entry.metadata.st_mode
                if not is_move:  # without the set-id bits, and with a writable directory
                    mode = mode & 0o777 | (0o700 if entry.kind == "folder" else 0)
                metadata = [mode, entry.metadata.st_mtime_ns]
                metadata = saved_metadata.get(entry.path.relocate(top, target), metadata)
                entry.path.relocate(top, staging_path).set_metadata(*metadata)
        return checksum

    def publish_staging_file(self, path: WritablePath, checksum: int, replaces: bool) -> None:
        backup = self.resolver.get_trash_path(path) if replaces else NO_PATH
        entry = JournalEntry(Action.WROTE, path, checksum, backup=backup)
        self.apply_renames(entry, self.prepare_staging_path(path, "new"))

    def write_file(
        self, path: WritablePath, chunks: Iterable[bytes], replaced: Stat | None
    ) -> None:
        """Create a file, or replace the version `replaced` and keep its mode."""
        staging_path = self.prepare_staging_path(path, "new")
        checksum = staging_path.create_file(chunks, replaced.st_mode if replaced else 0o666)
        if replaced:
            staging_path.set_mode(replaced.st_mode & 0o777)
        if saved_metadata := (self.reverted_entry.saved_metadata or {}).get(path):
            staging_path.set_metadata(*saved_metadata)
        if replaced and get_file_version(path.lstat()) != get_file_version(replaced):
            name = self.resolver.format_path(path)
            raise GatewayError(f"Another program has just changed {name!r}, so it was left alone.")
        self.publish_staging_file(path, checksum, replaces=bool(replaced))

    def append_file(self, path: WritablePath, data: bytes) -> None:
        metadata = path.lstat()
        entry = JournalEntry(
            Action.APPENDED, path, compute_crc("", [data]), old_size=metadata.st_size
        )
        saved_metadata: Json = {path: [metadata.st_mode, metadata.st_mtime_ns]}
        with path.open_for_append() as file, self.journal.roll_back_on_error():
            self.record_entry(entry._replace(saved_metadata=saved_metadata))
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                file.truncate(metadata.st_size)
                raise

    def copy_entry(self, source: Entry, target: WritablePath, replaces: bool) -> list[str]:
        """Return what was skipped: trashes, protected paths, and symlinks that leave the roots."""
        skipped: list[str] = []
        entries = []
        for entry in list_tree(self.resolver, source, skipped):
            if not is_in_trash(entry.path.removeprefix(source.path)):
                entries.append(entry)
            elif entry.path.name == TRASH:
                skipped.append(entry.path)
            if len(entries) > 1:
                self.context.check_deadline()
        checksum = self.stage_copy(entries, target, skipped, is_move=False)
        self.publish_staging_file(target, checksum, replaces)
        if source.kind == "folder":
            self.changed_directories.add(target)
        return skipped

    def move_entry(
        self,
        source: WritablePath,
        metadata: Stat,
        target: WritablePath,
        backup: WritablePath = NO_PATH,
    ) -> None:
        checksum = compute_shallow_checksum(Entry(source, metadata))
        if get_kind(metadata) == "folder":
            self.changed_directories |= {source, target}
        self.apply_renames(
            JournalEntry(Action.MOVED, target, checksum, source, backup=backup), source
        )

    def find_undo_conflict(self, entry: JournalEntry) -> str | None:
        """Check the paths of `entry` against the policy. Return why it cannot be reverted."""
        for path in filter(None, (entry.path, entry.source, entry.backup)):
            self.resolver.authorize_recorded_path(path)
        if entry.action not in FILE_ACTIONS:
            return None
        name, source, backup = map(
            self.resolver.format_path, (entry.path, entry.source, entry.backup)
        )
        if entry.backup and not entry.backup.try_lstat():
            return f"The old version of {name!r} is no longer at {backup!r}."
        hint = f" The old version is {backup!r}." if entry.backup else ""
        metadata = entry.path.try_lstat()
        if not metadata:
            return f"{name!r} no longer exists.{hint}"

        current = Entry(entry.path, metadata)
        if entry.action is Action.MOVED:
            checksum = compute_shallow_checksum(current)
        else:
            offset = entry.old_size if entry.action is Action.APPENDED else 0
            checksum = compute_content_checksum(self.resolver, current, offset)
        if checksum != entry.checksum:
            return f"{name!r} has changed since.{hint}"
        if entry.source and self.resolver.find_stored_path(entry.source) not in (None, entry.path):
            return f"{source!r} exists again. The earlier one is {name!r}.{hint}"
        return None

    def revert_entry(self, entry: JournalEntry, offset: int) -> None:
        """Apply the inverse of `entry` as one entry, so that a kill cannot split it."""
        self.reverted_entry = entry._replace(undone_offset=offset)
        path = entry.path
        match entry.action:
            case Action.MADE_DIRECTORY:
                self.existing_directories.clear()
                with suppress(OSError), self.journal.roll_back_on_error():  # fails if not empty
                    self.record_entry(JournalEntry(Action.REMOVED_DIRECTORY, path))
                    path.remove_empty_directory()
            case Action.REMOVED_DIRECTORY:
                self.create_directories(path)
            case Action.APPENDED:
                check = self.context.token.raise_if_cancelled
                self.write_file(
                    path, read_file_blocks(check, path, end=entry.old_size), path.lstat()
                )
            case _:
                destination = entry.source or self.resolver.get_trash_path(path)
                if entry.backup:
                    self.move_entry(entry.backup, entry.backup.lstat(), path, backup=destination)
                else:
                    self.move_entry(path, path.lstat(), destination)

    def undo_journal(self, journal: Journal, allow_partial: bool) -> Json:
        """Check the entries of `journal`, and then revert them, last first."""
        if journal.header["format"] == 1:  # that format left the recovery to the undo
            journal.recover_last_entry()
        steps = [
            (entry, offset)
            for entry, offset in zip(
                reversed(journal.entries), journal.offsets[-2::-1], strict=True
            )
            if entry.action not in (Action.STAGED, Action.COMMITTED)
        ]
        conflicts = [
            self.find_undo_conflict(e) for e, _ in iterate_until_deadline(self.context, steps, 0.5)
        ]
        messages = list(filter(None, conflicts))
        all_conflict = len(messages) == journal.count_files()
        del messages[MAX_NAMED_ENTRIES:]
        if messages and (all_conflict or not allow_partial):
            hint = "" if all_conflict else "With partial, only the rest can be undone."
            raise GatewayError(f"Nothing was undone. {' '.join(messages)} {hint}".strip())

        adjust_disk_reserve()
        done = []
        for (entry, offset), conflict in iterate_until_deadline(
            self.context, zip(steps, conflicts, strict=False), 1
        ):
            if not conflict:
                self.revert_entry(entry, offset)
            done.append(entry)
        for path in {path.parent: path for e in done for path in (e.path, e.backup)}.values():
            remove_empty_trash_parents(path)
        if len(done) == len(steps):
            HISTORY.paths.pop(self.journal.header["undone"]).remove()
        else:
            journal.truncate_file(steps[len(done) - 1][1])

        directories = [entry.path for entry in done if entry.action is Action.MADE_DIRECTORY]
        kept_names = [self.resolver.format_path(path) for path in directories if path.try_lstat()]
        return {"count": self.journal.count_files()} | drop_falsy(
            remaining=len(steps) - len(done),
            skipped=messages,
            folders_left=kept_names[:MAX_NAMED_ENTRIES],
        )

    def discard_new_directories(self) -> None:
        """Leave no trace of a change that failed after it had only created directories."""
        if all(entry.action is Action.MADE_DIRECTORY for entry in self.journal.entries):
            remove_staging_files(self.id)
            for entry in reversed(self.journal.entries):
                with suppress(OSError):
                    entry.path.remove_empty_directory()
            self.journal.roll_back(0)

    def list_media_paths(self) -> list[WritablePath]:
        """Return the changed paths on shared storage that the gallery may show."""
        entries = [entry for entry in self.journal.entries if entry.action in FILE_ACTIONS]
        paths = {path for entry in entries for path in (entry.path, entry.source, entry.backup)}
        paths = self.changed_directories | {p for p in paths if re.search(MEDIA_NAME_PATTERN, p)}
        return [p for p in paths if self.resolver.rules.is_shared_storage(p) and not is_in_trash(p)]

    def build_metadata(self, path: str, **fields: object) -> Json:
        change_id = self.id if self.journal.entries else None
        return drop_none(path=self.resolver.format_path(path), **fields, change=change_id)


@contextmanager
def open_transaction(context: RequestContext, path: str) -> Iterator[Transaction]:
    """Run a change under the write lock. If it fails midway, the error says how to undo it."""
    header = {"format": JOURNAL_FORMAT, "time": time.time(), "path": path[:300]}
    header |= {"client": context.principal.name, "tool": context.name}
    header |= pick_keys(context.details, ["destination", "undone"])
    with lock_roots(context) as resolver:
        transaction = Transaction(resolver, header)
        journal = transaction.journal
        try:
            yield transaction
        except (GatewayError, OSError) as error:
            transaction.discard_new_directories()
            if count := journal.count_files():
                hint = f"It stopped after {count} entries. Undo change {transaction.id} to revert."
                raise GatewayError(f"{convert_exception(error)} {hint}") from None
            raise
        finally:
            journal.recover_last_entry()  # raises if a failed rollback still cannot complete
            HISTORY.commit_journal(journal)
            HISTORY.expire_changes()
            if journal.entries:
                context.is_change = True
                context.details |= drop_falsy(count=journal.count_files(), change=transaction.id)
                if media_paths := transaction.list_media_paths():
                    with suppress(BusyError):
                        run_in_thread(scan_media, media_paths)


def undo_change(context: RequestContext, name: str, allow_partial: bool) -> Json:
    """`name` is an id, its last six characters, or `last`: the newest change that is no undo."""
    for row in HISTORY.list_changes(context):
        change_id = row["change"]
        if name in (change_id, change_id[-6:]) or (name == "last" and "undone" not in row):
            break
    else:
        reason = "It may be undone already, expired, or purged from the trash"
        raise NotFoundError(f"There is no change {name[:40]!r}. {reason}. Omit it to list them.")

    context.details["undone"] = change_id
    with open_transaction(context, row["path"]) as transaction:
        path = HISTORY.paths.get(change_id)
        if not path:
            raise NotFoundError(f"The change {change_id} has just been undone.")
        journal = None
        with skip_if_corrupt(path):
            journal = Journal.load(path)
        if not journal:
            raise GatewayError(f"The journal {path} is corrupt. Its backups are in the {TRASH}.")
        metadata = transaction.undo_journal(journal, allow_partial)
        return {"undone": change_id} | omit_keys(
            transaction.build_metadata("", **metadata), ["path"]
        )


# ==== Text ========================================================================================
# A file is UTF-8, unless it starts with a byte order mark (BOM) or the caller names its encoding.

BOM = "\ufeff"
BOM_CODECS = {  # by BOM
    BOM.encode(codec): codec for codec in "utf-32-le utf-32-be utf-8 utf-16-le utf-16-be".split()
}
SNIFF_SIZE = 8 * KIB  # a NUL within it marks a file as binary
PAGE_SIZE = 16_000  # some chat apps truncate a result at 20,000 characters
MAX_READ_SIZE = MIB


class Page(NamedTuple):
    metadata: Json
    payload: str = ""


def build_text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def build_result(metadata: Json, payload: str = "") -> Json:
    return {"content": [build_text_block(f"{format_json(metadata)}\n{payload}")]}


def paginate_lines(lines: Iterable[str], offset: int, limit: int = 0) -> Page:
    """Take `limit` lines, or PAGE_SIZE bytes, from `lines`, whose first has the index `offset`."""
    page: list[str] = []
    remaining_size = MAX_READ_SIZE if limit else PAGE_SIZE
    is_last = True
    for line in lines:
        remaining_size -= 1 + len(line.encode(errors="replace"))
        if page and (remaining_size < 0 or len(page) == limit):
            is_last = False
            break
        page.append(line)
    return Page({"next_offset": offset + len(page), "eof": is_last}, "\n".join(page))


def quote_name(name: str) -> str:
    """Quote a name that would break a listing, or could pass for one of its lines."""
    return name if name.isprintable() and not name.startswith('"') else format_json(name)


def detect_bom_codec(head: bytes) -> str | None:
    return BOM_CODECS.get(head[:4]) or BOM_CODECS.get(head[:3]) or BOM_CODECS.get(head[:2])


def is_binary(head: bytes) -> bool:
    return b"\0" in head and not detect_bom_codec(head)


def select_codec(encoding: str, head: bytes) -> str:
    """Return a codec that maps the bytes of a file one to one, including its BOM."""
    if not encoding:
        if is_binary(head):
            raise GatewayError(
                "That is a binary file. With `encoding` base64, it is read as bytes."
            )
        return detect_bom_codec(head) or "utf-8"
    name = ""
    with suppress(LookupError, ValueError):
        "a".encode(encoding)  # raises for a codec that is not for text, such as hex
        name = codecs.lookup(encoding).name
    if re.fullmatch("|idna|punycode|utf-7|hz|iso2022.*|.*escape", name):
        raise ValidationError("encoding must be a stateless text codec, such as utf-16 or gbk.")
    if name in ("utf-16", "utf-32"):
        return f"{name}-be" if str(detect_bom_codec(head)).endswith("-be") else f"{name}-le"
    return name.removesuffix("-sig")


def describe_invalid_byte(codec: str, offset: int) -> str:
    return (
        f"The file is not {codec}: the byte at offset {offset} is invalid. Set `encoding`, such as"
        " cp1252 (Western Excel and Notepad), gbk, cp949, utf-16 or base64."
    )


def encode_text(text: str, codec: str) -> bytes:
    try:
        return text.encode(codec)
    except UnicodeEncodeError as error:
        raise GatewayError(
            f"{codec} cannot encode {text[error.start]!r}. Check `encoding`."
        ) from None


def decode_blocks(blocks: Iterable[bytes], codec: str, is_complete: bool = True) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(codec)()
    end_offset = 0
    try:
        for block in blocks:
            end_offset += len(block)
            yield decoder.decode(block)
        yield decoder.decode(b"", is_complete)
    except UnicodeDecodeError as error:
        offset = end_offset - len(error.object) + error.start
        raise GatewayError(describe_invalid_byte(codec, offset)) from None


def decode_page(read: Reader, offset: int, limit: int, codec: str, errors: str) -> tuple[str, int]:
    """Decode the complete characters in `limit` bytes, at least one. Return the text and its size.

    With strict `errors`, the text ends before the first invalid byte.
    """
    data = read(limit + 4, offset)
    for size in range(min(limit, len(data)), len(data) + 1):
        decoder = codecs.getincrementaldecoder(codec)(errors)
        try:
            text = decoder.decode(data[:size])
        except UnicodeDecodeError as error:
            return data[: error.start].decode(codec), error.start
        if text:
            break
    return text, size - len(decoder.getstate()[0])


def skip_invalid_bytes(read: Reader, offset: int, codec: str) -> int:
    end = offset + KIB
    while offset < end and read(1, offset) and not decode_page(read, offset, 1, codec, "strict")[0]:
        offset += len("\n".encode(codec))
    return offset


def align_to_character(read: Reader, offset: int, codec: str) -> int:
    """Return the offset of the first character that starts at or after `offset`."""
    unit_size = len("\n".encode(codec))
    offset += -offset % unit_size
    # UTF resynchronizes within a few bytes. Other codecs must be decoded from the start of a line.
    lookback_size = min(offset, 8 if codec.startswith("utf") else MAX_READ_SIZE)
    preceding = read(lookback_size, offset - lookback_size)
    decoder = codecs.getincrementaldecoder(codec)("ignore")
    decoder.decode(preceding.rpartition(b"\n")[2] if unit_size == 1 else preceding)
    start = offset - len(decoder.getstate()[0])
    if start == offset:
        return offset
    _, size = decode_page(read, start, 1, codec, "strict")
    return max(start + size, offset)


def take_lines(text: str, count: int) -> str:
    lines = text.split("\n", count)
    return text.removesuffix(lines[-1]) if len(lines) > count else text


def find_line_offset(context: RequestContext, read: Reader, line: int, codec: str) -> int:
    if len("\n".encode(codec)) == 1:
        codec = "latin-1"  # counts bytes, which is faster and cannot fail
    offset = 0
    newline_count = 0
    for text in decode_blocks(read_blocks(context.check_deadline, read), codec):
        if newline_count + text.count("\n") >= line - 1:
            return offset + len(take_lines(text, line - 1 - newline_count).encode(codec))
        offset += len(text.encode(codec))
        newline_count += text.count("\n")
    raise GatewayError(f"There is no line {line}: the file has {newline_count} line ends.")


def clamp_offset(offset: int, size: int) -> int:
    return min(offset, size) if offset >= 0 else max(size + offset, 0)


def convert_to_crlf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\n", "\r\n")


def is_mostly_crlf(texts: Iterable[str]) -> bool:
    return sum(2 * text.count("\r\n") - text.count("\n") for text in texts) > 0


# ==== Images ======================================================================================

MAX_IMAGE_SIZE = 700_000
PREFERRED_PIXEL_COUNT = 4_000_000  # a larger image is resized if ImageMagick is installed
MAX_IMAGE_SIDE = 8000  # model providers reject a larger one, and then the whole chat
IMAGE_SIGNATURE = re.compile(
    rb"(?P<jpeg>\xff\xd8\xff)|(?P<png>\x89PNG)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)"
    rb"|(?P<heic>....ftyp(?:hei[cx]|m[is]f1))",
    re.DOTALL,
)
PHOTO_SUFFIX_PATTERN = r"(?i)\.(jpe?g|png|webp|hei[cf]|avif|tiff?|dng|cr2|nef|arw)$"
EXIF_SEARCH_SIZE = 128 * KIB
EXIF_TAG = 0x8769  # points to the directory of Exif tags
EXIF_CAPTURE_TIME_TAG = 0x9003
IMAGE_TRAILERS = {"jpeg": b"\xff\xd9", "png": b"IEND"}


def detect_image_format(head: bytes) -> str | None:
    match = IMAGE_SIGNATURE.match(head)
    return match.lastgroup if match else None


def read_image_dimensions(image_format: str, data: bytes) -> Sequence[int]:
    with suppress(struct.error):
        match image_format, data[12:16]:
            case "png", _:
                return struct.unpack_from(">II", data, 16)
            case "gif", _:
                return struct.unpack_from("<HH", data, 6)
            case "webp", b"VP8X":
                return [1 + int.from_bytes(data[at : at + 3], "little") for at in (24, 27)]
            case "webp", b"VP8L":
                bits = int.from_bytes(data[21:25], "little")
                return 1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF)
            case "webp", _:
                return [side & 0x3FFF for side in struct.unpack_from("<HH", data, 26)]
            case "jpeg", _:
                offset = 2
                while not 0xC0 <= (segment := struct.unpack_from(">xBH", data, offset))[0] <= 0xC3:
                    offset += 2 + segment[1]
                return struct.unpack_from(">HH", data, offset + 5)
    return 0, 0


def find_image_problem(image_format: str, data: bytes) -> str | None:
    """Return why a model cannot be sent the image unchanged."""
    longest_side = max(read_image_dimensions(image_format, data))
    if image_format == "heic":
        return "models do not accept HEIC"
    if len(data) > MAX_IMAGE_SIZE:
        return "it is over 700 KB"
    if IMAGE_TRAILERS.get(image_format, b"") not in data:
        return "it is truncated"
    if longest_side > MAX_IMAGE_SIDE:
        return f"one side has {longest_side} pixels, and models accept at most {MAX_IMAGE_SIDE}"
    return None


def resize_image(context: RequestContext, fd: int, image_format: str) -> bytes:
    try:
        exit_code, jpeg, _ = run_helper(f"resize-{image_format}", context, fd)
    except NotSentError:
        raise GatewayError("To resize it, the owner can run `pkg install imagemagick`.") from None
    if exit_code != 0 or not 0 < len(jpeg) <= MAX_IMAGE_SIZE:
        raise GatewayError("ImageMagick could not resize it. It may be corrupt, or far too large.")
    return jpeg


def extract_exif_segment(jpeg: bytes) -> bytes:
    before, _, after = jpeg.partition(b"Exif\0\0")
    return after[: max(int.from_bytes(before[-2:]) - 8, 0)]


def read_capture_time(entry: Entry) -> float | None:
    """Return a photo's DateTimeOriginal. In every format, Exif data is a TIFF structure."""

    def read_tags(offset: int) -> dict[int, int]:
        [count] = struct.unpack_from(f"{byte_order}H", tiff, offset)
        rows = struct.iter_unpack(f"{byte_order}HHII", tiff[offset + 2 :][: 12 * count])
        return {tag: value for tag, _, _, value in rows}

    if entry.kind != "file" or not re.search(PHOTO_SUFFIX_PATTERN, entry.path):
        return None
    with (
        suppress(OSError, struct.error, LookupError, TypeError, ValueError),
        entry.path.open() as fd,
    ):
        head = os.pread(fd, EXIF_SEARCH_SIZE, 0)
        [tiff] = re.findall(rb"(?s)(?:II\*\0|MM\0\*).*", head)
        byte_order = "<" if tiff.startswith(b"II") else ">"
        tags = read_tags(struct.unpack_from(f"{byte_order}I", tiff, 4)[0])
        offset = tags.get(EXIF_CAPTURE_TIME_TAG) or read_tags(tags[EXIF_TAG])[EXIF_CAPTURE_TIME_TAG]
        return datetime.fromisoformat(tiff[offset:][:19].decode().replace(":", "-", 2)).timestamp()
    return None


def build_image_result(context: RequestContext, fd: int, image_format: str, metadata: Json) -> Json:
    """Return the image in the best available form: whole, resized, or as its Exif thumbnail."""

    def build_content(form: str, mime_subtype: str, image: bytes) -> Json:
        encoded = base64.b64encode(image).decode()
        block = {"type": "image", "data": encoded, "mimeType": f"image/{mime_subtype}"}
        return {"content": [*build_result(metadata | {"picture": form})["content"], block]}

    data = os.pread(fd, MAX_IMAGE_SIZE + 1, 0)
    problem = find_image_problem(image_format, data)
    hint = ""
    if problem or math.prod(read_image_dimensions(image_format, data)) > PREFERRED_PIXEL_COUNT:
        try:
            return build_content("shrunk", "jpeg", resize_image(context, fd, image_format))
        except GatewayError as error:
            hint = str(error)
    if not problem:
        return build_content("whole", image_format, data)
    if thumbnail := re.search(rb"(?s)\xff\xd8\xff.*\xff\xd9", extract_exif_segment(data)):
        metadata = metadata | {"hint": hint}
        return build_content("thumbnail", "jpeg", thumbnail[0])
    return build_result(metadata, f"No image: {problem}. {hint}")


# ==== Documents ===================================================================================
# Markup that changes the meaning is rendered as text, and content that has no text is named in
# brackets. Word, Excel and PowerPoint share one XML reader and one renderer.

MAX_DOCUMENT_XML_SIZE = 64 * MIB
MAX_ELEMENT_COUNT = 200_000  # in one paragraph, row or style sheet
MAX_ZIP_INDEX_SIZE = 4 * MIB
MAX_UNPACKED_SIZE = 1024 * MIB  # for a zip that also unpacks to over 100 times its size
PDF_SIGNATURE = b"%PDF-"
ZIP_SIGNATURES = (b"PK\3\4", b"PK\5\6")

OMITTED_CONTENT = {
    "blip": "[image]",
    "imagedata": "[image]",
    "chart": "[chart]",
    "relIds": "[diagram]",
    "OLEObject": "[embedded object]",
    "oleObj": "[embedded object]",
    "altChunk": "[embedded document]",
    "contentPart": "[ink]",
    "ddList": "[drop-down list]",
}
BLOCK_TAGS = {"p", "tr", "footnote", "endnote", "comment", "cm", "Fallback", *OMITTED_CONTENT}
BLOCK_TAGS |= {"bodyPr"}  # starts a text box
ELEMENT_TEMPLATES = OMITTED_CONTENT | {  # `{0}` is the content, and `{id}` an attribute
    **dict.fromkeys(["pPr", "rPr", "endParaRPr", "Fallback", "moveFrom", "del", "rPh", "rt"], ""),
    **dict.fromkeys(["br", "cr"], "\n"),
    **dict.fromkeys(["tab", "ptab"], "\t"),
    **{f"{note}Reference": f"[{note} {{id}}]" for note in ("footnote", "endnote", "comment")},
    **{note: f"[{note} {{id}}{{ref}}] {{0}}" for note in ("footnote", "endnote", "comment")},
    "noBreakHyphen": "-",
    "sym": "[symbol]",
    "txbxContent": "\n{0}",
    "oMath": "[equation: {0}]",
    "chr": "{val}",
    "sup": "^({0})",
    "sub": "_({0})",
    "num": "({0})",
    "den": "/({0})",
    "rad": "root({0})",
    "deg": "degree {0}: ",
    "lim": "_({0})",
    "mr": "[{0}]",
    **{tag: f"{tag}({{0}})" for tag in ("acc", "bar")},
}
RUN_TEMPLATES = {"superscript": "^({})", "subscript": "_({})", "strike": "~~{}~~"}
RUN_TEMPLATES |= {"dstrike": "~~{}~~", "vanish": "[hidden: {}]"}
ROMAN_NUMERALS = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50}
ROMAN_NUMERALS |= {"xl": 40, "x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}
DATE_FORMAT_IDS = {*range(14, 23), *range(27, 37), 45, 47, *range(50, 59)}  # built into Excel


class Document(NamedTuple):
    text: bytes
    format: str
    warning: str = ""


DOCUMENT_CACHE: dict[object, Document] = {}  # the last one, so that paging extracts it once


def is_document(head: bytes) -> bool:
    return head[:16].lstrip().startswith((PDF_SIGNATURE, *ZIP_SIGNATURES))


def extract_pdf(context: RequestContext, fd: int) -> Document:
    try:
        exit_code, text, stderr = run_helper("extract-pdf", context, fd)
    except NotSentError:
        raise GatewayError(
            "A PDF needs pdftotext. The owner can run `pkg install poppler`."
        ) from None
    if exit_code != 0:
        raise GatewayError(f"The PDF cannot be read: {stderr.decode(errors='replace')[-200:]}")
    warnings = []
    pages = text.removesuffix(b"\f").split(b"\f")
    if numbers := [number for number, page in enumerate(pages, 1) if not page.strip()]:
        warnings.append(f"{len(numbers)} pages have no text, and may be scans: {numbers[:50]}.")
    if b"Missing language pack" in stderr:
        warnings.append("Missing language pack: text was lost. Run `pkg install poppler-data`.")
    elif error := re.search(r"Error.*: (.{1,100})", stderr.decode(errors="replace")):
        warnings.append(f"Text may be missing. pdftotext reported: {error[1]}")
    return Document(text.replace(b"\0", b""), "pdf", " ".join(warnings))


class Element(NamedTuple):
    """An XML element. Names have no namespace prefix."""

    tag: str
    attributes: dict[str, str]
    children: list[Element]
    texts: list[str]

    def find_all(self, *tags: str) -> list[Element]:
        children = [child for child in self.children if child.tag == tags[0]]
        return (
            [x for child in children for x in child.find_all(*tags[1:])] if tags[1:] else children
        )

    def get_value(self, *tags: str) -> str | None:
        """Return the `val` attribute of a descendant. An element without one is a true flag."""
        return next((element.attributes.get("val", "1") for element in self.find_all(*tags)), None)


def parse_elements(blocks: Iterable[bytes], tags: Collection[str]) -> Iterator[Element]:
    """Yield the outermost elements that have one of `tags`. Only those are held in memory."""
    import pyexpat  # deferred, to keep the idle memory small

    stack: list[Element] = []
    completed: list[Element] = []
    element_count = 0

    def start_element(name: str, attributes: dict[str, str]) -> None:
        nonlocal element_count
        tag = name.rpartition(":")[2]
        if stack or tag in tags:
            element_count = element_count + 1 if stack else 0
            if element_count > MAX_ELEMENT_COUNT or len(stack) > MAX_DEPTH:
                raise ValueError("an XML element is too large")
            attributes |= {k.partition(":")[2]: v for k, v in attributes.items() if ":" in k}
            stack.append(Element(tag, attributes, [], []))

    def end_element(name: str) -> None:
        if stack:
            element = stack.pop()
            (stack[-1].children if stack else completed).append(element)

    def reject_doctype(*declaration: object) -> None:
        raise ValueError("it has a DOCTYPE")  # its entities could expand without bound

    parser = pyexpat.ParserCreate()
    parser.StartElementHandler = start_element
    parser.EndElementHandler = end_element
    parser.CharacterDataHandler = lambda text: stack[-1].texts.append(text) if stack else None
    parser.buffer_text = True
    parser.StartDoctypeDeclHandler = reject_doctype
    try:
        for block in itertools.chain(blocks, [b""]):
            parser.Parse(block, not block)
            yield from completed
            completed.clear()
    except pyexpat.ExpatError as error:
        raise ValueError(error) from None


def format_list_number(number: int, style: str) -> str:
    """`style` is a name such as upperLetter in Word, or romanLcPeriod in PowerPoint."""
    text = str(number)
    if re.search("Letter|alpha", style):
        text = chr(ord("a") + (number - 1) % 26) * min((number + 25) // 26, 30)
    elif re.search("(?i)roman", style) and number < 4000:
        text = ""
        for numeral, value in ROMAN_NUMERALS.items():
            count, number = divmod(number, value)
            text += numeral * count
    return text.upper() if re.search("upper|Uc", style) else text


def format_cell_number(text: str, number_format: str, epoch: datetime) -> str:
    """Excel stores a date as a number of days. Only the cell's format distinguishes the two."""
    value = float(text)
    codes = re.sub(r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^]]*\]|general', "", number_format.lower())
    seconds = round(value * 86400) if 0 <= value < 2_900_000 else None
    if seconds is None or not re.search("[ymdhs]", codes):
        return f"{value:.15g}".zfill(len(codes) if re.fullmatch("0{2,30}", codes) else 0)
    if re.search("[hs]", codes) and not re.search("[yd]", codes):  # a duration or a time
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    if epoch.year < 1900 and value < 60:  # Excel counts a 29 February in 1900
        seconds += 86400
    return (epoch + timedelta(seconds=seconds)).isoformat().removesuffix("T00:00:00")


class OfficeReader:
    def __init__(self, read_part: Callable[[str], Iterator[bytes]]) -> None:
        self.read_part = read_part
        self.relationships: dict[str, tuple[str, str]] = {}  # of the part that is being rendered
        self.styles: dict[str | None, Element] = {}
        self.lists: dict[str | None, Element] = {}
        self.list_templates: dict[str | None, Element] = {}
        self.counters: dict[object, dict[int, int]] = defaultdict(dict)  # by list and level
        self.restarted_levels: set[tuple[int, int]] = set()

    def read_elements(self, part: str, *tags: str) -> Iterator[Element]:
        return parse_elements(self.read_part(part), tags)

    def read_relationships(self, part: str) -> dict[str, tuple[str, str]]:
        """Map each id to the type of the relationship, and to the name of a part or a URL."""
        directory, _, name = f"/{part}".rpartition("/")
        relationships = {}
        with suppress(KeyError):
            for element in self.read_elements(f"{directory}/_rels/{name}.rels"[1:], "Relationship"):
                target = element.attributes["Target"]
                if element.attributes.get("TargetMode") != "External":
                    target = urljoin(f"/{part}", target).lstrip("/")
                kind = element.attributes["Type"].rpartition("/")[2]
                relationships[element.attributes["Id"]] = (kind, target)
        return relationships

    def list_related_parts(self, part: str, kind: str) -> list[str]:
        return [target for other, target in self.read_relationships(part).values() if other == kind]

    def index_related_elements(
        self, part: str, kind: str, tag: str, key: str
    ) -> dict[str | None, Element]:
        """Parse the part as one element, so that MAX_ELEMENT_COUNT bounds the whole index."""
        for related_part in self.list_related_parts(part, kind):
            for root in self.read_elements(related_part, kind):
                return {element.attributes.get(key): element for element in root.find_all(tag)}
        return {}

    def get_property(self, element: Element, *tags: str) -> str | None:
        """Return a property of a paragraph or a run, which its style may supply."""
        style_id = element.get_value(tags[0], f"{element.tag}Style")
        for _ in range(20):  # styles may form a cycle
            if (value := element.get_value(*tags)) or style_id not in self.styles:
                break
            element = self.styles[style_id]
            style_id = element.get_value("basedOn")
        return value

    def count_list_item(self, key: object, level: int, start: int) -> dict[int, int]:
        counters = {other: count for other, count in self.counters[key].items() if other <= level}
        counters[level] = counters.get(level, start - 1) + 1
        self.counters[key] = counters
        return counters

    def render_list_marker(self, paragraph: Element) -> str:
        level = sum(int(child.attributes.get("lvl", 0)) for child in paragraph.find_all("pPr"))
        for numbering in paragraph.find_all("pPr", "buAutoNum"):  # PowerPoint
            counters = self.count_list_item(
                "slide", level, int(numbering.attributes.get("startAt", 1))
            )
            return f"{format_list_number(counters[level], numbering.attributes['type'])}. "
        if paragraph.find_all("r"):  # there, text without a number ends the list at its level
            self.counters["slide"].pop(level, None)
        instance = self.lists.get(self.get_property(paragraph, "pPr", "numPr", "numId"))
        template = instance and self.list_templates.get(instance.get_value("abstractNumId"))
        if not instance or not template:
            return ""
        definitions = template.find_all("lvl") + instance.find_all("lvlOverride", "lvl")
        levels = {int(definition.attributes["ilvl"]): definition for definition in definitions}
        level = int(self.get_property(paragraph, "pPr", "numPr", "ilvl") or 0)
        if level not in levels or levels[level].get_value("numFmt") == "bullet":
            return "  " * min(level, 9) + "- "

        # Instances of a template continue each other's numbers. An override restarts them once.
        overrides = {
            int(o.attributes["ilvl"]): o.get_value("startOverride")
            for o in instance.find_all("lvlOverride")
        }
        start = int(overrides.get(level) or levels[level].get_value("start") or 1)
        if overrides.get(level) and (id(instance), level) not in self.restarted_levels:
            self.restarted_levels.add((id(instance), level))
            self.counters[id(template)].pop(level, None)
        counters = self.count_list_item(id(template), level, start)
        marker = levels[level].get_value("lvlText") or ""
        for other, definition in levels.items():
            count = counters.get(other, int(definition.get_value("start") or 1))
            number = format_list_number(count, str(definition.get_value("numFmt")))
            marker = marker.replace(f"%{other + 1}", number)
        return f"{'  ' * min(level, 9)}{marker} "

    def get_run_markup(self, run: Element) -> tuple[list[str], str]:
        """Return the templates of a run's styles, and the target of its hyperlink."""
        if run.tag != "r" or not run.find_all("t"):
            return [], ""
        styles = [self.get_property(run, "rPr", "vertAlign")]
        for flag in ("strike", "dstrike", "vanish"):
            if self.get_property(run, "rPr", flag) in ("1", "true", "on"):
                styles.append(flag)
        for properties in run.find_all("rPr"):  # PowerPoint uses attributes
            if baseline := properties.attributes.get("baseline", "").strip("0%"):
                styles.append("subscript" if baseline.startswith("-") else "superscript")
            if properties.attributes.get("strike", "noStrike") != "noStrike":
                styles.append("strike")
        links = "".join(map(self.render_element, run.find_all("rPr", "hlinkClick")))
        return [RUN_TEMPLATES[style] for style in styles if style in RUN_TEMPLATES], links

    def render_children(self, element: Element) -> Iterator[str]:
        """Join adjacent runs of one style, because an editor may split a run at any character."""
        if element.tag in ("d", "mr", "eqArr"):  # the operands of an equation
            yield ", ".join(map(self.render_element, element.find_all("e")))
            return
        for (templates, links), runs in itertools.groupby(element.children, self.get_run_markup):
            text = "".join(map(self.render_element, runs))
            for template in templates if text.strip() else []:
                text = template.format(text)
            yield text + links

    def render_element(self, element: Element) -> str:
        template = ELEMENT_TEMPLATES.get(element.tag, "{0}")
        has_content = element.children and "{0}" in template
        text = "".join(self.render_children(element)) if has_content else ""
        match element.tag:
            case "t" | "text" if not element.children:
                return "".join(element.texts)
            case "p" if not text and element.find_all("pPr", "rPr", "del"):
                return ""
            case "p":
                return f"{self.render_list_marker(element)}{text}\n"
            case "bodyPr":
                self.counters.pop("slide", None)
            case "checkBox":
                value = element.get_value("checked") or element.get_value("default")
                return "[x]" if value in ("1", "true", "on") else "[ ]"
            case "d":
                start, end = (element.get_value("dPr", tag) for tag in ("begChr", "endChr"))
                return f"{'(' if start is None else start}{text}{')' if end is None else end}"
            case "nary" if not element.find_all("naryPr", "chr"):
                return f"\N{INTEGRAL}{text}"
            case "tc":  # a merged cell keeps the width of its columns
                span = int(element.get_value("tcPr", "gridSpan") or 1)
                return " ".join(text.split()) + "\t" * min(span, 100)
            case "tr":
                indent = "\t" * min(int(element.get_value("trPr", "gridBefore") or 0), 100)
                return indent + text.removesuffix("\t") + "\n"
            case "hyperlink" | "hlinkClick" if element.attributes.get("id") in self.relationships:
                return f"{text} <{self.relationships[element.attributes['id']][1]}>"
            case "footnote" | "endnote" | "sup" | "sub" | "deg" if not text.strip():
                return ""
        if template == "{0}":
            return text
        attributes = {key: element.attributes.get(key, "") for key in ("id", "ref", "val")}
        return template.format(text, **attributes)

    def render_part(self, part: str, *related_kinds: str) -> Iterator[str]:
        self.relationships = self.read_relationships(part)
        for element in self.read_elements(part, *BLOCK_TAGS):
            if text := self.render_element(element):
                yield text.removesuffix("\n") + "\n"
        for kind in related_kinds:
            yield from self.render_related_parts(part, kind)

    def render_related_parts(self, part: str, kind: str) -> Iterator[str]:
        for related_part in self.list_related_parts(part, kind):
            if (text := join_document_text(self.render_part(related_part))).strip():
                yield f"\n# {kind}\n{text.decode()}"

    def render_document(self, part: str) -> Iterator[str]:
        self.styles = self.index_related_elements(part, "styles", "style", "styleId")
        self.lists = self.index_related_elements(part, "numbering", "num", "numId")
        self.list_templates = self.index_related_elements(
            part, "numbering", "abstractNum", "abstractNumId"
        )
        return self.render_part(part, "footnotes", "endnotes", "comments", "header", "footer")

    def render_presentation(self, part: str) -> Iterator[str]:
        relationships = self.read_relationships(part)
        slides = self.read_elements(part, "sldIdLst")
        for number, slide in enumerate(next(slides, Element("", {}, [], [])).children, 1):
            _, slide_part = relationships[slide.attributes["id"]]
            head = next(self.read_part(slide_part), b"")
            is_hidden = re.search(rb"<(\w+:)?sld\s[^>]*\bshow=.(0|false)", head)
            yield f"# Slide {number}{' (hidden)' if is_hidden else ''}\n"
            yield from self.render_part(slide_part, "diagramData", "notesSlide", "comments")

    def render_workbook(self, part: str) -> Iterator[str]:
        strings: list[str] = []
        for strings_part in self.list_related_parts(part, "sharedStrings"):
            strings = list(map(self.render_element, self.read_elements(strings_part, "si")))
        formats = {str(format_id): "yyyy hh" for format_id in DATE_FORMAT_IDS} | {"46": "[h]"}
        formats |= dict.fromkeys(["18", "19", "20", "21", "45", "47"], "hh")
        cell_formats = []
        for styles_part in self.list_related_parts(part, "styles"):
            for element in self.read_elements(styles_part, "numFmts", "cellXfs"):
                for child in element.find_all("numFmt"):
                    formats[child.attributes["numFmtId"]] = child.attributes["formatCode"]
                cell_formats += [
                    formats.get(xf.attributes.get("numFmtId", ""), "")
                    for xf in element.find_all("xf")
                ]
        epoch = datetime(1899, 12, 30)

        def render_cell(cell: Element) -> str:
            value = "".join(text for child in cell.find_all("v") for text in child.texts)
            match cell.attributes.get("t", "n"):
                case "str":  # the result of a formula, which may be empty
                    return value
                case _ if not value:  # an inline string, or a formula that was never calculated
                    formulas = ["=" + "".join(child.texts) for child in cell.find_all("f")]
                    return self.render_element(cell) or "".join(formulas)
                case "s":
                    return strings[int(value)]
                case "b":
                    return "TRUE" if value == "1" else "FALSE"
                case "n":
                    index = int(cell.attributes.get("s", 0))
                    return format_cell_number(
                        value, "".join(cell_formats[index : index + 1]), epoch
                    )
            return value

        relationships = self.read_relationships(part)
        for element in self.read_elements(part, "workbookPr", "sheet"):
            if element.attributes.get("date1904") in ("1", "true"):
                epoch = datetime(1904, 1, 1)
            if element.tag == "sheet":
                sheet_part = relationships[element.attributes["id"]][1]
                state = element.attributes.get("state", "visible")
                yield f"# {element.attributes['name']} ({state})\n".replace(" (visible)\n", "\n")
                yield from render_rows(self.read_elements(sheet_part, "row"), render_cell)
                yield from self.render_related_parts(sheet_part, "drawing")
                yield from self.render_related_parts(sheet_part, "comments")


def render_rows(rows: Iterable[Element], render_cell: Callable[[Element], str]) -> Iterator[str]:
    """A sheet omits empty rows and cells, so each is placed by its reference, such as C7."""
    row_number = 0
    rendered_count = 0
    for row in rows:
        row_number = int(row.attributes.get("r", row_number + 1))
        column = 0
        values = {}
        for cell in row.find_all("c"):
            letters = cell.attributes.get("r", "").rstrip("0123456789")[:3]
            column = reduce(lambda n, letter: n * 26 + ord(letter) - 64, letters, 0) or column + 1
            if value := render_cell(cell):
                values[column] = value
        if values:
            yield "\n" * min(row_number - rendered_count - 1, MAX_DOCUMENT_SIZE)
            for previous, column in itertools.pairwise([1, *sorted(values)]):
                value = re.sub(r"([\t\r\n]|_x000[9AD]_)+", " ", values[column])
                yield "\t" * (column - previous) + value
            yield "\n"
            rendered_count = row_number


def join_document_text(texts: Iterable[str]) -> bytes:
    data = bytearray()
    for text in texts:
        data += text.encode(errors="replace")
        if len(data) > MAX_DOCUMENT_SIZE:
            raise GatewayError("The document has over 16 MiB of text.")
    return bytes(data)


class BoundedFile(io.FileIO):
    """`zipfile` reads the whole index of an archive at once, so this bounds the size of a read."""

    def __init__(self, fd: int) -> None:
        super().__init__(fd, closefd=False)

    def read(self, size: int | None = -1) -> bytes:
        if size and size > MAX_ZIP_INDEX_SIZE:
            raise GatewayError("The zip has too many entries to be listed.")
        return super().read(size)


def extract_zip(context: RequestContext, file: OpenFile, encoding: str) -> Document:
    """Return the text of an Office file, or else the size and name of each member."""
    import zipfile  # deferred, to keep the idle memory small

    def read_part(name: str) -> Iterator[bytes]:
        member = archive.getinfo(name)
        # Only for deflate does `zipfile` stop at the declared size while it unpacks.
        if member.file_size > MAX_DOCUMENT_XML_SIZE or member.compress_type > zlib.DEFLATED:
            raise GatewayError("The document would unpack to over 64 MiB.")
        with archive.open(member) as part:
            yield from read_blocks(context.check_deadline, lambda count, _: part.read(count))

    try:
        codec = select_codec(encoding, b"")
        with zipfile.ZipFile(BoundedFile(file.fd), metadata_encoding=codec) as archive:
            unpacked_size = sum(member.file_size for member in archive.infolist())
            if unpacked_size > max(MAX_UNPACKED_SIZE, 100 * file.metadata.st_size):
                raise GatewayError(f"This small zip would unpack to {unpacked_size // MIB} MiB.")
            reader = OfficeReader(read_part)
            renderers = {"document": reader.render_document, "workbook": reader.render_workbook}
            renderers["presentation"] = reader.render_presentation
            main_parts = [*reader.list_related_parts("", "officeDocument"), "word/document.xml"]
            for part in [part for part in main_parts if part in archive.namelist()]:
                root_tag = re.search(rb"<(?:\w+:)?(\w+)", next(read_part(part), b""))
                if root_tag and (kind := root_tag[1].decode()) in renderers:
                    return Document(join_document_text(renderers[kind](part)), kind)
            lines = (f"{m.file_size} {quote_name(m.filename)}\n" for m in archive.infolist())
            return Document(join_document_text(lines), "zip", "This is only a listing of the zip.")
    except UnicodeDecodeError:
        raise GatewayError(
            f"The zip's names are not {codec}. Set `encoding`, such as gbk."
        ) from None
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        LookupError,
        RuntimeError,
        ValueError,
    ) as error:
        raise GatewayError(f"That is a binary file: a zip that cannot be read ({error}).") from None


def extract_document(context: RequestContext, file: OpenFile, encoding: str = "") -> Document:
    cache_key = (file.path, get_file_version(file.metadata), file.metadata.st_ctime_ns, encoding)
    document = DOCUMENT_CACHE.get(cache_key)
    if not document:
        is_pdf = PDF_SIGNATURE in os.pread(file.fd, 16, 0)
        document = extract_pdf(context, file.fd) if is_pdf else extract_zip(context, file, encoding)
        if not document.text.strip():
            raise GatewayError(f"The document has no text. {document.warning}")
        DOCUMENT_CACHE.clear()
        DOCUMENT_CACHE[cache_key] = document
    return document


# ==== Selection ===================================================================================
# A glob has one meaning. It ignores case and Unicode form. `*` and `?` match within a name, `**/`
# matches any number of directories, braces around a comma expand, and brackets are literal.
# `fnmatch` does the matching, because `glob.translate` can take exponential time.

MAX_GLOB_COUNT = 64  # after brace expansion
INCOMPLETE_SUFFIXES = (".crdownload", ".part")
ANDROID_HIDDEN_PREFIXES = (".trashed-", ".pending-")  # renaming such a file restores it
UNSEARCHED_DIRECTORIES = {".git", "node_modules", TRASH}  # unless the search starts inside one
UNREADABLE = Stat([0] * 10)

Glob = tuple[str, ...]  # one element for each path component
Pattern = Annotated[str, {"maxLength": 500}]


class Filters(TypedDict, total=False):
    after: Annotated[str, set_description("Modified at or after this ISO date or time.")]
    before: str
    min_size: Annotated[int, constrain_range(1, description="In bytes.")]
    duplicates: bool


def parse_time(text: str | None, default: float) -> float:
    try:
        return datetime.fromisoformat(text).timestamp() if text else default
    except ValueError, OverflowError:
        raise ValidationError(
            "after and before must be like 2026-03-14 or 2026-03-14T09:30."
        ) from None


def parse_globs(pattern: str) -> set[Glob]:
    globs: set[Glob] = set()
    pending = [fold_text(pattern).replace("[", "[[]")]
    for count in itertools.count():
        if not pending:
            break
        if count > 2 * MAX_GLOB_COUNT:
            raise ValidationError(f"The braces expand to more than {MAX_GLOB_COUNT} globs.")
        text = pending.pop()
        if braces := re.search(r"\{([^{},]*,[^{}]*)\}", text):
            prefix, suffix = text[: braces.start()], text[braces.end() :]
            pending += [prefix + option.strip() + suffix for option in braces[1].split(",")]
        else:  # a last `**` or `**.py` is short for `**/*` or `**/*.py`
            globs.add(
                tuple(re.sub(r"(^|/)\*\*(?=[^/]*$)", r"\1**/*", text.removeprefix("./")).split("/"))
            )
    return globs


def expand_recursive_globs(globs: Iterable[Glob]) -> Iterator[tuple[str, Glob]]:
    """Yield each glob for the next component, with the glob for the rest of the path."""
    for glob in globs:
        while glob[0] == "**":
            yield "*", glob
            glob = glob[1:]
        yield glob[0], glob[1:]


class Selector:
    """Finds the entries below a directory that match a glob and the filters.

    For a change, a wildcard skips hidden entries and incomplete downloads, and a selected directory
    is taken whole. A search looks at both, and matches a glob without a slash at any depth.
    """

    def __init__(
        self, resolver: PathResolver, pattern: str, filters: Filters, is_search: bool
    ) -> None:
        self.resolver = resolver
        self.is_search = is_search
        self.globs = parse_globs(pattern)
        if is_search:
            self.globs = {glob if len(glob) > 1 else ("**", *glob) for glob in self.globs}
        self.is_recursive = any("**" in glob for glob in self.globs)
        start_time = parse_time(filters.get("after"), -math.inf)
        end_time = parse_time(filters.get("before"), math.inf)
        min_size = filters.get("min_size", 0)
        self.pattern = pattern
        self.filters = drop_falsy(**filters)
        self.predicates: dict[str, Callable[[Stat], bool]] = {
            "after": lambda metadata: metadata.st_mtime >= start_time,
            "before": lambda metadata: metadata.st_mtime < end_time,
            "min_size": lambda metadata: metadata.st_size >= min_size,
        }
        # The mtime and size of a directory say nothing about the files in it.
        self.selects_directories = not (self.is_recursive or self.filters)
        if is_search:
            self.selects_directories = self.filters.keys() <= {"after", "before"}

        self.skipped: list[str] = []
        self.unreadable: list[str] = []
        self.originals: dict[str, ReadablePath] = {}  # the kept file, by the path of a duplicate
        self.rejecting_filters: set[str] = set()
        self.match_count = 0
        self.accepted_count = 0  # of the matches that satisfy `predicates`
        self.current_path = ""

    def is_hidden(self, name: str, name_glob: str) -> bool:
        """A name is hidden by each prefix and suffix that it has and `name_glob` does not spell."""
        prefixes = ANDROID_HIDDEN_PREFIXES if self.is_search else (".",)
        suffixes = () if self.is_search else INCOMPLETE_SUFFIXES
        has_prefix = name.startswith(prefixes) and not name_glob.startswith(prefixes)
        return has_prefix or (name.endswith(suffixes) and not name_glob.endswith(suffixes))

    def match_children(
        self, listing: Listing, globs: Iterable[Glob]
    ) -> dict[os.DirEntry[str], set[Glob]]:
        """Map each matching child to the globs for what is below it. `()` selects the child."""
        matches: dict[os.DirEntry[str], set[Glob]] = defaultdict(set)
        directories = [child for child in listing.children if child.is_dir(follow_symlinks=False)]
        for name_glob, rest in expand_recursive_globs(globs):
            is_match = re.compile(fnmatch.translate(name_glob)).match
            for child in directories if rest else listing.children:
                name = fold_text(child.name)
                if is_match(name) and name != TRASH:
                    matches[child].update([] if self.is_hidden(name, name_glob) else [rest])
        return matches

    def find_paths(self, top: ReadablePath, excluded: str | None = None) -> Iterator[ReadablePath]:
        """Yield the paths that match the glob, without entering the directory `excluded`."""
        unsearched_names = UNSEARCHED_DIRECTORIES - set(top.split("/")) if self.is_search else set()
        pending_globs = {str(top): self.globs}
        for listing in self.resolver.walk_tree(top, self.unreadable):
            self.current_path = listing.path
            self.resolver.context.check_deadline()
            matches = self.match_children(listing, pending_globs.pop(listing.path))
            children = listing.children.copy()
            listing.children.clear()
            for child in children:
                if self.is_search and child.is_symlink():
                    self.skipped.append(
                        f"{listing.get_child_path(child)} (a symlink, not followed)"
                    )
                if child not in matches:
                    continue
                path = listing.get_child_path(child)
                globs = matches[child]
                if not globs or (child.name == ".git" and not self.is_search):
                    self.skipped.append(path)
                    continue
                is_directory = child.is_dir(follow_symlinks=False)
                is_selected = () in globs and (self.selects_directories or not is_directory)
                if is_selected:
                    self.match_count += 1
                    yield path
                if child.name in unsearched_names:
                    self.skipped.append(path)
                elif globs - {()} and path != excluded and (self.is_search or not is_selected):
                    pending_globs[path] = globs - {()}
                    listing.children.append(child)

    def filter_entries(self, paths: Iterable[ReadablePath]) -> Iterator[Entry]:
        for path in paths:
            self.resolver.context.check_deadline()
            metadata = stat_or_placeholder(path.lstat)
            rejecting_filter = next(
                (n for n, test in self.predicates.items() if not test(metadata)), None
            )
            if rejecting_filter:
                self.rejecting_filters.add(rejecting_filter)
            else:
                self.accepted_count += 1
                yield Entry(path, metadata)

    def group_by_size(self, entries: Iterable[Entry]) -> list[list[Entry]]:
        files = (entry for entry in entries if entry.kind == "file" and entry.metadata.st_size)
        return group_entries(files, lambda entry: entry.metadata.st_size)

    def find_duplicates(self, size_groups: Iterable[list[Entry]]) -> Iterator[Entry]:
        """Yield all but one of each set of equal files. Most differ within their first block."""

        def hash_content(size: int, entry: Entry) -> object:
            self.current_path = entry.path
            try:
                return compute_sha256(
                    read_file_blocks(self.resolver.context.check_deadline, entry.path, end=size)
                )
            except OSError:
                self.unreadable.append(entry.path)
                return entry.path

        for size_group in size_groups:
            for candidates in group_entries(size_group, partial(hash_content, 4 * KIB)):
                for group in group_entries(candidates, partial(hash_content, MAX_SAFE_INTEGER)):
                    group.sort(key=lambda e: (e.metadata.st_mtime_ns, len(e.path.name), e.path))
                    self.originals |= {entry.path: group[0].path for entry in group[1:]}
                    yield from group[1:]

    def describe_original(self, path: str) -> str:
        original = self.originals.get(path)
        return (
            f"\tduplicate of {quote_name(self.resolver.format_path(original))}" if original else ""
        )

    def explain_empty_result(self, directory: str) -> str:
        location = f"in {abbreviate_home(directory)!r}"
        rejecting_filters = {"duplicates"} if self.accepted_count else self.rejecting_filters
        for name in ("duplicates", *reversed(self.predicates)):
            if name in rejecting_filters and name in self.filters:
                condition = f"{name}={format_json(self.filters[name])}"
                matches = f"{self.match_count} entries {location} match {self.pattern!r}"
                return f"{matches}, but {condition} left none."
        hint = f"It must match a whole name; for a part, use *{self.pattern.strip('*')}*."
        if self.skipped and not self.is_search:
            name = self.resolver.format_path(self.skipped[0])
            hint = f"A wildcard skips hidden entries and incomplete downloads, such as {name!r}."
        elif not self.is_recursive:
            hint = "Only **/ looks into subdirectories, as in **/*.pdf."
        elif not self.is_search:
            hint += " **/ selects only files; for those in a directory, use **/NAME/*."
        return f"Nothing {location} matches {self.pattern!r}. {hint}"


def group_entries(
    entries: Iterable[Entry], get_key: Callable[[Entry], object]
) -> list[list[Entry]]:
    """Return the groups of two or more entries with equal keys."""
    groups = defaultdict(list)
    for entry in entries:
        groups[get_key(entry)].append(entry)
    return [group for group in groups.values() if len(group) > 1]


def compute_sha256(chunks: Iterable[bytes]) -> str:
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.hexdigest()


def stat_or_placeholder(lstat: Callable[[], Stat]) -> Stat:
    try:
        with RENAME_LOCK:
            return lstat()
    except OSError:  # it may have been removed since it was listed
        return UNREADABLE


# ==== Read tools ==================================================================================

MAX_MATCH_LENGTH = 300  # characters of a line that a search returns

Describer = Callable[[RequestContext], str | None]  # a suffix for the description; None hides it
EntryOffset = Annotated[int, constrain_range(0, description="Entries to skip.")]
EntryLimit = Annotated[int, constrain_range(1, description="Most entries.")]
ByteOffset = Annotated[
    int, constrain_range(-MAX_SAFE_INTEGER, None, "In bytes; negative: from the end.")
]
Encoding = Annotated[str, set_description("A codec, or base64. Default: UTF-8, or as a BOM says.")]
SortOrder = Literal["name", "newest", "oldest", "largest"]

SORT_KEYS: dict[str, Callable[[Stat], float]] = {
    "newest": lambda metadata: -metadata.st_mtime,
    "oldest": lambda metadata: metadata.st_mtime,
    "largest": lambda metadata: -metadata.st_size if get_kind(metadata) == "file" else 1,
}


class ListedTool(NamedTuple):
    tool: Tool
    listing: Json
    describe: Describer | None = None


BUILTIN_TOOLS: dict[str, ListedTool] = {}


def build_listing(tool: Tool, description: str) -> Json:
    listing = {"name": tool.name, "description": description, "inputSchema": tool.schema}
    return listing | {"annotations": tool.annotations}


def register_tool[F: Callable[..., Json]](
    name: str, describe: Describer | None = None
) -> Callable[[F], F]:
    """The handler's docstring is the tool's description, and its signature the input schema."""

    def register_handler(handler: F) -> F:
        if name in BUILTIN_TOOLS:
            raise KeyError(name)
        tool = Tool(name, "", name, handler, build_parameter_schema(handler))
        description = " ".join(str(handler.__doc__).split())
        BUILTIN_TOOLS[name] = ListedTool(tool, build_listing(tool, description), describe)
        return handler

    return register_handler


def describe_disabled_grants(context: RequestContext) -> str:
    names = ", ".join(grant for grant in GRANTS if grant not in context.scopes) or "none"
    return f" Grants that are off: {names}. Only the owner can run {format_command('allow GRANT')}."


def describe_roots(context: RequestContext) -> str:
    names = ", ".join(map(abbreviate_home, PathResolver(context).directories)) or "none"
    return f" Roots: {names}. Relative paths start at the first."


@register_tool("echo_safe", describe_disabled_grants)
def echo_text(context: RequestContext, text: str) -> Json:
    """Return the text unchanged, to test the connection."""
    return {"content": [build_text_block(text)]}


class TextRange(NamedTuple):
    offset: int
    line: int
    line_count: int
    limit: int


def read_text_page(
    context: RequestContext, read: Reader, size: int, text_range: TextRange, encoding: str
) -> Page:
    head = read(SNIFF_SIZE, 0)
    codec = "latin-1" if encoding == "base64" else select_codec(encoding, head)
    offset = clamp_offset(text_range.offset, size)
    if text_range.line:
        offset = find_line_offset(context, read, text_range.line, codec)
    elif offset and (text_range.offset < 0 or codec.startswith("utf")):  # others need a long read
        offset = min(align_to_character(read, offset, codec), size)

    metadata: Json = {"size": size}
    if encoding != "base64" and "\r\n".encode(codec) in head:
        metadata["crlf"] = True
    if not encoding and detect_bom_codec(head):
        metadata["bom"] = codec
        offset = max(offset, len(BOM.encode(codec)))

    text, length = decode_page(read, offset, text_range.limit, codec, "strict")
    if not text and offset < size:
        hint = f"Or continue from offset {skip_invalid_bytes(read, offset, codec)}."
        raise GatewayError(f"{describe_invalid_byte(codec, offset)} {hint}")
    if text_range.line_count:
        text = take_lines(text, text_range.line_count)
        length = len(text.encode(codec))
    if encoding == "base64":
        text = base64.b64encode(text.encode(codec)).decode()
    end = offset + length
    next_offset = skip_invalid_bytes(read, end, codec) if end < size else end
    if next_offset > end:
        metadata |= {"invalid_offset": end, "hint": describe_invalid_byte(codec, end)}
    is_last = not read(1, next_offset)  # the file may have grown beyond `size`
    return Page(metadata | {"next_offset": next_offset, "eof": is_last}, text)


@register_tool("fs_read")
def read_file(
    context: RequestContext,
    path: str,
    offset: ByteOffset = 0,
    line: Annotated[int, constrain_range(1, description="Start at this line, from 1.")] = 0,
    lines: Annotated[int, constrain_range(1, description="How many lines.")] = 0,
    limit: Annotated[int, constrain_range(1, MAX_READ_SIZE, "Most bytes.")] = PAGE_SIZE,
    encoding: Encoding = "",
) -> Json:
    """Read a page of a text, PDF, Word, Excel or PowerPoint file, list a zip, or see an image.

    Continue from next_offset until eof. To change part of a file, use fs_edit.
    """
    if offset and line:
        raise ValidationError("Pass offset or line, not both.")
    text_range = TextRange(offset, line, lines, limit)
    with PathResolver(context).open_path(path, "file") as file:
        size = file.metadata.st_size
        head = b"" if encoding == "base64" else os.pread(file.fd, 16, 0)
        if not encoding and (image_format := detect_image_format(head)):
            return build_image_result(context, file.fd, image_format, {"size": size})
        if not is_document(head):
            read = partial(os.pread, file.fd)
            return build_result(*read_text_page(context, read, size, text_range, encoding))
        text, _, warning = extract_document(context, file, encoding)

    def read_text(count: int, start: int) -> bytes:
        return text[start : start + count]

    metadata, payload = read_text_page(context, read_text, len(text), text_range, "utf-8")
    return build_result(metadata | drop_falsy(warning=warning), payload)


def format_entry_line(name: str, metadata: Stat, directory_size: object = "-") -> str:
    kind = get_kind(metadata)
    size = metadata.st_size if kind == "file" else directory_size
    return f"{kind} {size} {format_local_time(metadata.st_mtime)} {quote_name(name)}"


def measure_tree(resolver: PathResolver, top: Entry, check: Callable[[], object]) -> Json:
    """Return the total size and the count of the files in a tree."""
    skipped: list[str] = []
    size = 0
    count = 0
    with suppress(PermissionError, FileNotFoundError):
        for entry in list_tree(resolver, top, skipped):
            check()
            if entry.kind == "file":
                size += entry.metadata.st_size
                count += 1
    names = list(map(resolver.format_path, skipped[:MAX_NAMED_ENTRIES]))
    return {"size": size, "count": count} | drop_falsy(skipped=names)


@register_tool("fs_list", describe_roots)
def list_directory(
    context: RequestContext,
    path: str = ".",
    sort: SortOrder = "name",
    offset: EntryOffset = 0,
    limit: EntryLimit = 0,
) -> Json:
    """List a folder: kind, size, modified time and name. Sort by largest to size folders too."""
    resolver = PathResolver(context)
    storage_roots = [root for root in resolver.directories if root.startswith(f"{STORAGE_DIR}/")]
    if storage_roots and path.rstrip("/") in ("~/storage", STORAGE_DIR):  # it holds only symlinks
        rows = [
            format_entry_line(
                root.removeprefix(f"{STORAGE_DIR}/"),
                stat_or_placeholder(resolver.resolve_readable(root).lstat),
            )
            for root in storage_roots
        ]
        metadata, payload = paginate_lines(rows[offset:], offset, limit)
        return build_result({"total": len(rows)} | metadata, payload)
    with closing(resolver.walk_tree(resolver.resolve_readable(path), [])) as listings:
        listing = next(listings)
        children = listing.children

        @cache
        def stat_child(child: os.DirEntry[str]) -> Stat:
            context.check_deadline()
            return stat_or_placeholder(partial(child.stat, follow_symlinks=False))

        sizes = {}
        if sort == "largest":
            for child in children:
                entry = Entry(listing.get_child_path(child), stat_child(child))
                sizes[child] = measure_tree(resolver, entry, context.check_deadline)["size"]
            children.sort(key=lambda child: -sizes[child])
        elif sort != "name":
            children.sort(key=lambda child: SORT_KEYS[sort](stat_child(child)))
        lines = (
            format_entry_line(c.name, stat_child(c), sizes.get(c, "-")) for c in children[offset:]
        )
        metadata, payload = paginate_lines(lines, offset, limit)
    return build_result({"total": len(children)} | metadata, payload)


@register_tool("fs_metadata")
def read_metadata(context: RequestContext, path: str, sha256: bool = False) -> Json:
    """Return the kind, size, mode and time, and on request a file's hash.

    For a folder, size and count are those of all files below it.
    """
    resolver = PathResolver(context)
    real_path = resolver.resolve_readable(path)
    entry = Entry(real_path, real_path.lstat())
    metadata = {
        "path": real_path,
        "kind": entry.kind,
        "size": entry.metadata.st_size,
        "mode": f"{stat.S_IMODE(entry.metadata.st_mode):04o}",
        "modified": f"{format_utc_time(int(entry.metadata.st_mtime))}Z",
    }
    if entry.kind == "folder":
        metadata |= measure_tree(resolver, entry, context.check_deadline)
    elif sha256:
        with resolver.open_path(path, "file") as file:
            blocks = read_blocks(context.check_deadline, partial(os.pread, file.fd))
            metadata["sha256"] = compute_sha256(blocks)
    return build_result(metadata)


def align_to_lines(blocks: Iterable[str]) -> Iterator[str]:
    """Move the unfinished last line of each block to the next, unless it is long."""
    rest = ""
    for block in blocks:
        text = rest + block
        end = text.rfind("\n") + 1
        rest = text[end:] if len(text) - end <= MAX_MATCH_LENGTH else ""
        yield text.removesuffix(rest)
    yield rest


def find_matching_lines(texts: Iterable[str], query: str) -> Iterator[str]:
    """Yield `NUMBER:TEXT` for each line that contains `query`, in any Unicode form."""
    normalize: Callable[[str], str] = fold_text if query.islower() else compose_text
    if query.isascii():  # faster, and equivalent
        normalize = str.lower if query.islower() else str
    query = normalize(query)
    line_number = 1  # of the start of `text`
    reported_number = 0
    overlap = ""  # the end of the previous block's last line
    has_invalid_bytes = False
    for block in texts:
        text = overlap + block
        if query in normalize(text):
            for number, line in enumerate(text.split("\n"), line_number):
                index = normalize(line).find(query)
                if index >= 0 and number > reported_number:
                    reported_number = number
                    if len(line) > MAX_MATCH_LENGTH:
                        line = compose_text(line)[max(index - 100, 0) :][:MAX_MATCH_LENGTH]
                    yield f"{number}:" + line.removeprefix(BOM).removesuffix("\r")
        has_invalid_bytes = has_invalid_bytes or "\ufffd" in text
        line_number += text.count("\n")
        overlap = text[text.rfind("\n") + 1 :][-3 * len(query) - MAX_MATCH_LENGTH :]
    if has_invalid_bytes and not reported_number and not query.isascii():
        raise GatewayError("not UTF-8")  # the query may be there in another encoding


def may_contain(context: RequestContext, fd: int, query: str) -> bool:
    """Rule out most UTF-8 files for an ASCII query, without decoding them or counting lines."""
    needle = query.encode()
    offset = 0
    while query.isascii():
        block = os.pread(fd, BLOCK_SIZE + len(needle), offset)
        if needle in (block.lower() if query.islower() else block):
            break
        if len(block) < BLOCK_SIZE:
            return False
        context.check_deadline()
        offset += BLOCK_SIZE
    return True


def search_file(context: RequestContext, entry: Entry, query: str) -> Iterator[str]:
    """Raise GatewayError for a file of which some or all cannot be searched."""
    with entry.path.open() as fd:
        head = os.pread(fd, SNIFF_SIZE, 0)
        if not is_document(head):
            if is_binary(head):
                raise GatewayError("binary")
            codec = detect_bom_codec(head)
            if codec or may_contain(context, fd, query):
                blocks = read_blocks(context.check_deadline, partial(os.pread, fd))
                texts = codecs.iterdecode(blocks, codec or "utf-8", "replace")
                yield from find_matching_lines(align_to_lines(texts), query)
            return
        document = extract_document(context, OpenFile(*entry, fd))
    if document.format == "zip":
        raise GatewayError("binary")
    text = document.text.decode(errors="replace")
    if document.format == "pdf":  # the layout pads and wraps lines, even within a phrase
        lines = [" ".join(line.split()) for line in text.split("\n")]
        phrase = fold_text(query)
        for index, (line, following) in enumerate(itertools.pairwise(map(fold_text, lines))):
            if phrase not in line and phrase in f"{line} {following[: len(phrase) - 1]}":
                lines[index] += f" {lines[index + 1]}"
        text = "\n".join(lines)
    yield from find_matching_lines([text], query)
    if document.warning:
        raise GatewayError(document.warning)


def search_entries(
    selector: Selector, paths: Iterable[ReadablePath], query: str
) -> Iterator[tuple[str, Stat]]:
    """Yield each line of the result, with the metadata of its file."""
    entries = selector.filter_entries(paths)
    if "duplicates" in selector.filters:
        entries = selector.find_duplicates(selector.group_by_size(entries))
    for entry in entries:
        name = selector.resolver.format_path(entry.path)
        if not query:
            line = format_entry_line(name, entry.metadata) + selector.describe_original(entry.path)
            yield line, entry.metadata
        elif entry.kind == "file":
            selector.current_path = entry.path
            try:
                for line in search_file(selector.resolver.context, entry, query):
                    yield f"{quote_name(name)}:{line}", entry.metadata
            except (OSError, GatewayError) as error:
                selector.resolver.context.check_deadline()
                selector.unreadable.append(f"{entry.path} ({format_error(error)})")


@register_tool("fs_find")
def find_files(
    context: RequestContext,
    path: str = ".",
    name: Annotated[Pattern, set_description("A glob such as *.{jpg,png}, in any case.")] = "",
    text: Annotated[str, constrain_pattern(r"[^\n]{0,4000}", "literal text within one line")] = "",
    sort: SortOrder = "name",
    offset: EntryOffset = 0,
    limit: EntryLimit = 0,
    **fields: Unpack[Filters],
) -> Json:
    """Search a folder's whole tree: by name, returning lines as fs_list does, or by text, also in
    documents. Lower-case text matches any case. With sort and limit it finds the newest or largest
    files. duplicates selects each copy of a file but the oldest.
    """
    resolver = PathResolver(context)
    selector = Selector(resolver, name or "*", fields, is_search=True)
    with resolver.open_path(path, "folder", *["file"] * bool(text)) as top:
        is_file = get_kind(top.metadata) == "file"
    paths = [top.path] if is_file else selector.find_paths(top.path)
    timeout_metadata = {}

    def search_until_deadline() -> Iterator[tuple[str, Stat]]:
        try:
            yield from search_entries(selector, paths, text)
        except DeadlineExceededError:  # a next page would stop at the same path
            location = resolver.format_path(selector.current_path)
            timeout_metadata["stopped"] = f"Time ran out at {location!r}. Narrow `path`."

    matches: Iterable[tuple[str, Stat]] = search_until_deadline()
    if sort != "name":  # keeps only one page in memory, and one more match to detect its end
        count = offset + (limit or PAGE_SIZE) + 1
        matches = heapq.nsmallest(count, matches, key=lambda match: SORT_KEYS[sort](match[1]))
    lines = (line for line, _ in itertools.islice(matches, offset, None))
    metadata, payload = paginate_lines(lines, offset, limit)

    unreadable = sorted(selector.unreadable, key=lambda path: path.endswith("(binary)"))
    skipped = selector.skipped[:MAX_NAMED_ENTRIES] + unreadable[:MAX_NAMED_ENTRIES]
    metadata["unreadable"] = len(unreadable)
    metadata |= drop_falsy(skipped=list(map(resolver.format_path, skipped)))
    if timeout_metadata:
        metadata = omit_keys(metadata, ["next_offset"]) | {"eof": True} | timeout_metadata
    elif not payload and not offset and not is_file:
        metadata["hint"] = selector.explain_empty_result(top.path)
        if text and selector.accepted_count:
            metadata["hint"] = f"No file in {abbreviate_home(top.path)!r} contains that text."
    return build_result(metadata, payload)


# ==== Write tools =================================================================================

MAX_EDIT_SIZE = 16 * MIB
BINARY_NAME_PATTERN = (
    r".*\.(pdf|(doc|xls|ppt)[xm]?|od[tsp]|epub|zip|apk|jar|jpe?g|png|gif|webp|heic)"
)
CRLF_MATCH_MARKER = "\ud800"  # lone surrogates occur neither in decoded text nor in arguments
EXACT_MATCH_MARKER = "\ud801"
CONFUSABLE_CHARACTERS = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014", "''\"\"---")
CONTROL_CHARACTER_NAMES = {"\t": "TAB", "\r": "CARRIAGE RETURN"}


def check_replaceable(resolver: PathResolver, entry: Entry) -> None:
    """Reject a read-only file, which a rename could replace regardless of its mode."""
    name = resolver.format_path(entry.path)
    if entry.kind not in ("file", "link"):
        raise GatewayError(f"{name!r} exists, and its kind is {entry.kind}. Name a file.")
    if entry.kind == "file" and not entry.metadata.st_mode & stat.S_IWUSR:
        raise GatewayError(f"{name!r} is read-only.")


def check_text_target(path: str, head: bytes) -> None:
    if is_document(head) or re.fullmatch(BINARY_NAME_PATTERN, path, re.IGNORECASE | re.DOTALL):
        hint = "Write text to a .txt, .md or .csv, or pass its bytes to fs_write as base64."
        raise GatewayError(f"{path!r} has a binary format, which text would corrupt. {hint}")


def encode_content(read: Reader, content: str, encoding: str, is_append: bool) -> bytes:
    """Encode `content` for the file that `read` reads. Without `encoding`, keep the file's form."""
    head = read(SNIFF_SIZE, 0) if is_append or not encoding else b""
    codec = select_codec(encoding, head)
    if detect_bom_codec(head) not in (None, codec):
        raise GatewayError(f"The file's BOM says {detect_bom_codec(head)}. Omit `encoding`.")
    blocks = read_blocks(lambda: None, read, end=MAX_EDIT_SIZE if head else 0)
    texts = decode_blocks(blocks, codec, is_complete=not read(1, MAX_EDIT_SIZE))
    is_crlf = is_mostly_crlf(texts)  # also rejects a file in another encoding
    if encoding:  # a codec such as utf-16 adds a BOM, which belongs only at the start
        return encode_text(content, codec if head or content.startswith(BOM) else encoding)
    if detect_bom_codec(head):
        content = ("" if is_append else BOM) + content.removeprefix(BOM)
    return encode_text(convert_to_crlf(content) if is_crlf else content, codec)


@register_tool("fs_write")
def write_file(
    context: RequestContext,
    path: str,
    content: str,
    mode: Literal["create", "overwrite", "append"] = "create",
    encoding: Encoding = "",
) -> Json:
    """Write a file, creating its folders. The default mode, create, rejects an existing file.

    overwrite replaces all of it. Without encoding, an existing file keeps its BOM and line ends.
    """
    if path.endswith("/"):
        raise ValidationError(f"{path!r} names a directory. Add a file name.")
    with open_transaction(context, path) as transaction, ExitStack() as stack:
        resolver = transaction.resolver
        target = resolver.resolve_writable(path, follow_symlink=True)
        read: Reader = read_nothing
        replaced = None
        if stored_path := resolver.find_stored_path(target):
            target = stored_path
            replaced = target.lstat()
            check_replaceable(resolver, Entry(target, replaced))
            if mode == "create":
                raise GatewayError(f"{path!r} exists. Use fs_edit, or mode append or overwrite.")
            read = partial(os.pread, stack.enter_context(target.open()))

        if encoding == "base64":
            try:
                data = base64.b64decode("".join(content.split()), validate=True)
            except ValueError:
                raise ValidationError("content is not valid base64.") from None
        else:
            check_text_target(target, read(SNIFF_SIZE, 0))
            data = encode_content(read, content, encoding, is_append=mode == "append")

        size = len(data)
        if replaced and mode == "append":
            transaction.append_file(target, data)
            size += replaced.st_size
        else:
            transaction.write_file(target, [data], replaced)
        old_size = replaced and replaced.st_size
        return build_result(transaction.build_metadata(target, size=size, old_size=old_size))


def read_nothing(count: int, offset: int) -> bytes:
    return b""


def mark_matches(texts: Iterable[str], old: str, marker: str) -> Iterator[str]:
    """Replace `old` by `marker` in a stream, also across the boundaries of its chunks."""
    overlap = ""
    for text in texts:
        text = (overlap + text).replace(old, marker)
        split_index = max(len(text) - len(old) + 1, 0)
        overlap = text[split_index:]
        yield text[:split_index]
    yield overlap


def find_match_line_numbers(texts: Iterable[str], query: str) -> Iterator[int]:
    """Yield the line number of each match in a stream, including overlapping matches."""
    line_number = 1
    overlap = ""
    for text in texts:
        text = overlap + text
        index = -1
        while (index := text.find(query, index + 1)) >= 0:
            yield line_number + text.count("\n", 0, index)
        split_index = max(len(text) - len(query) + 1, 0)
        line_number += text.count("\n", 0, split_index)
        overlap = text[split_index:]


def strip_invisible(text: str) -> str:
    """Keep what a model can see of a text, and its newlines."""
    text = unicodedata.normalize("NFKC", text).translate(CONFUSABLE_CHARACTERS)
    return re.sub(rf"[^\S\n]+|{IGNORABLE_CHARACTER_PATTERN}", "", text)


class TextEdit:
    """A literal replacement, streamed so that memory does not grow with the file.

    Models write a line end as LF. So an LF in `old` also matches a CRLF, and where it does, the
    lines of `new` end in CRLF too.
    """

    def __init__(
        self, context: RequestContext, read: Reader, codec: str, old: str, new: str
    ) -> None:
        self.context = context
        self.read = read
        self.codec = codec
        self.old = old
        self.new = new
        # Without a bare LF in `old`, the file decides, unless the edit is about line ends.
        if old == convert_to_crlf(old) and convert_to_crlf(new) not in (old, new):
            self.new = convert_to_crlf(new) if is_mostly_crlf(self.read_texts()) else new

    def read_texts(self) -> Iterator[str]:
        return decode_blocks(read_blocks(self.context.check_deadline, self.read), self.codec)

    def read_marked_texts(self) -> Iterator[str]:
        texts = self.read_texts()
        if convert_to_crlf(self.old) != self.old:
            texts = mark_matches(texts, convert_to_crlf(self.old), CRLF_MATCH_MARKER)
        return mark_matches(texts, self.old, EXACT_MATCH_MARKER)

    def generate_blocks(self) -> Iterator[bytes]:
        for text in self.read_marked_texts():
            text = text.replace(CRLF_MATCH_MARKER, convert_to_crlf(self.new))
            yield encode_text(text.replace(EXACT_MATCH_MARKER, self.new), self.codec)

    def explain_mismatch(self) -> str:
        """Locate text that differs from `old` only in invisible characters."""
        query = strip_invisible(self.old)
        line_numbers = find_match_line_numbers(map(strip_invisible, self.read_texts()), query)
        first_line = query.strip() and next(line_numbers, None)
        if not first_line:
            return "Read the file, and copy the text exactly."
        offset = find_line_offset(self.context, self.read, int(first_line), self.codec)
        text, _ = decode_page(
            self.read, offset, 4 * len(self.old) + PAGE_SIZE, self.codec, "strict"
        )
        line_pairs = zip(text.split("\n"), self.old.split("\n"), strict=False)
        for number, (actual, expected) in enumerate(line_pairs, int(first_line)):
            if expected not in actual:
                names = [
                    CONTROL_CHARACTER_NAMES.get(character) or unicodedata.name(character, "?")
                    for character in sorted(set(actual.removesuffix("\r")) ^ set(expected))
                    if strip_invisible(character) != character or unicodedata.combining(character)
                ]
                difference = ", ".join(names) or "spaces"
                return f"Line {number} differs only invisibly ({difference}): {actual[:300]!r}"
        return f"From line {first_line}, it differs only in the spaces at the ends of lines."

    def count_matches(self, allow_many: bool) -> int:
        """Reject an edit that is ambiguous, or that would change more than its matches."""
        if not self.codec.startswith("utf"):  # some codecs decode two byte sequences alike
            reencoded_blocks = (encode_text(text, self.codec) for text in self.read_texts())
            if compute_sha256(reencoded_blocks) != compute_sha256(
                read_blocks(lambda: None, self.read)
            ):
                raise GatewayError(
                    f"Saving as {self.codec} would change other bytes. Check `encoding`."
                )
        texts = self.read_marked_texts()
        count = sum(
            text.count(CRLF_MATCH_MARKER) + text.count(EXACT_MATCH_MARKER) for text in texts
        )
        if not count:
            raise GatewayError(f"old was not found, so nothing changed. {self.explain_mismatch()}")
        if not allow_many:
            lf_texts = (text.replace("\r", "") for text in self.read_texts())
            query = self.old.replace("\r", "") or "\r"
            lines = list(itertools.islice(find_match_line_numbers(lf_texts, query), 20))
            if max(count, len(lines)) > 1:
                detail = f"{max(count, len(lines))} matches, on lines {', '.join(map(str, lines))}"
                raise GatewayError(f"old has {detail}. Nothing changed. Add context, or set all.")
        if count * (len(self.new) - len(self.old)) > MAX_EDIT_SIZE:
            raise GatewayError("The edit would add more than 16 MiB, so nothing changed.")
        return count


@register_tool("fs_edit")
def edit_file(
    context: RequestContext,
    path: str,
    old: Annotated[str, constrain_pattern(r"[\s\S]+", "non-empty text")],
    new: str,
    all: bool = False,
    encoding: Annotated[str, set_description("A codec, if not UTF-8.")] = "",
) -> Json:
    """Replace the literal text old with new. It must occur once, unless all is set."""
    with open_transaction(context, path) as transaction:
        resolver = transaction.resolver
        target = resolver.resolve_writable(path, follow_symlink=True)
        target = resolver.find_stored_path(target) or target
        with resolver.open_path(path, "file") as file:
            check_replaceable(resolver, Entry(target, file.metadata))
            if file.metadata.st_size > MAX_EDIT_SIZE:
                raise GatewayError(f"{path!r} exceeds the 16 MiB that fs_edit accepts.")
            head = os.pread(file.fd, SNIFF_SIZE, 0)
            check_text_target(target, head)
            edit = TextEdit(
                context, partial(os.pread, file.fd), select_codec(encoding, head), old, new
            )
            count = edit.count_matches(allow_many=all)
            transaction.write_file(target, edit.generate_blocks(), file.metadata)
        size = target.lstat().st_size
        return build_result(transaction.build_metadata(target, replaced=count, size=size))


# ==== Move tools ==================================================================================
# A bulk change selects, plans and applies, and each phase stops when its share of the time is used.
# The result then counts the `remaining` entries, and a repeat of the call continues with those.

MAX_COUNTED_FILES = 10_000  # in deleted directories
MAX_LISTED_CHANGES = 20
RESUME_TIMEOUT = 600
PLACEHOLDERS = ("path", "dir", "name", "stem", "ext", "year", "month", "day", "n")
PLACEHOLDER_PATTERN = r"\{([^{}]*)\}"


class SelectionArguments(Filters, total=False):
    pattern: Pattern
    dry_run: bool


class TransferArguments(SelectionArguments, total=False):
    rename: Pattern
    overwrite: bool


class Transfer(NamedTuple):
    source: Entry
    target: WritablePath
    replaces: bool = False


UNFINISHED_CALLS: dict[str, tuple[float, set[str]]] = {}  # the last one, its expiry and its paths


class Selection:
    """The entries that a copy, move or delete names: `path`, or the matches of a pattern in it."""

    def __init__(
        self,
        resolver: WriteResolver,
        raw_path: str,
        arguments: SelectionArguments,
        follow_symlink: bool,
    ) -> None:
        self.resolver = resolver
        self.pattern = arguments.get("pattern")
        filters = cast(Filters, pick_keys(dict(arguments), Filters.__annotations__))
        if not self.pattern and any(filters.values()):
            raise ValidationError(
                f"{' and '.join(drop_falsy(**filters))} need pattern, such as **/*."
            )
        self.selector = Selector(resolver, self.pattern or "", filters, is_search=False)
        path = resolver.resolve_readable(raw_path, follow_symlink or bool(self.pattern))
        self.path = resolver.find_stored_path(path) or path
        self.remaining: set[str] = set()  # the paths that were not reached in time
        self.can_stop = True
        context = resolver.context
        self.call_key = format_json([context.principal.name, context.name, context.details])

    def iterate_until_deadline[T](
        self, items: dict[ReadablePath, T], fraction: float
    ) -> Iterator[T]:
        self.remaining.update(items)
        paths = (
            iterate_until_deadline(self.resolver.context, items, fraction)
            if self.can_stop
            else items
        )
        for path in paths:
            self.remaining.remove(path)
            yield items[path]

    def list_entries(self, excluded_directory: str | None = None) -> list[Entry]:
        if not self.pattern:
            entry = Entry(self.path, self.path.lstat())
            if self.pattern == "" and entry.kind == "folder":
                raise ValidationError("pattern is blank. Pass * for all entries, or omit it.")
            return [entry]
        paths = {path: path for path in self.selector.find_paths(self.path, excluded_directory)}
        expiry, unfinished_paths = UNFINISHED_CALLS.pop(self.call_key, (0, set()))
        is_resumed = time.monotonic() < expiry
        if "duplicates" in self.selector.filters:  # an original must be compared with all
            groups = self.selector.group_by_size(self.selector.filter_entries(paths))
            groups_by_path = {g[0].path: g for g in groups}
            entries = list(
                self.selector.find_duplicates(self.iterate_until_deadline(groups_by_path, 0.5))
            )
        else:
            if is_resumed:
                paths = {path: path for path in paths if path in unfinished_paths}
            entries = list(self.selector.filter_entries(self.iterate_until_deadline(paths, 1 / 3)))
        if not (entries or self.remaining or is_resumed):
            raise GatewayError(self.selector.explain_empty_result(self.path))
        return entries

    def build_preview(self, targets: dict[Entry, str], **fields: object) -> Json:
        """Describe a change that has passed every check. `targets` has a suffix for each line."""
        context = self.resolver.context
        sizes = [measure_tree(self.resolver, e, context.check_deadline)["size"] for e in targets]
        lines = [
            format_entry_line(self.resolver.format_path(entry.path), entry.metadata, size)
            + self.selector.describe_original(entry.path)
            + targets[entry]
            for entry, size in zip(targets, sizes, strict=True)
        ]
        page = paginate_lines(lines, 0)
        metadata = {"dry_run": True, "count": len(targets), "bytes": sum(sizes)}
        metadata |= drop_falsy(
            **fields, skipped=len(self.selector.skipped), remaining=len(self.remaining)
        )
        return build_result(metadata | {"shown": page.metadata["next_offset"]}, page.payload)

    def build_result(self, metadata: Json, entries: Iterable[Entry]) -> Json:
        """Add the first few of the changed and the skipped entries to a result."""
        format_path = self.resolver.format_path
        skipped = self.selector.skipped + self.selector.unreadable
        metadata = metadata | drop_falsy(skipped=len(skipped), remaining=len(self.remaining))
        if self.pattern:
            metadata["first"] = [
                format_path(entry.path) + "/" * (entry.kind == "folder")
                for entry in itertools.islice(entries, MAX_NAMED_ENTRIES)
            ]
        lines = [f"skipped {quote_name(format_path(path))}" for path in skipped[:MAX_NAMED_ENTRIES]]
        if self.remaining:
            UNFINISHED_CALLS.clear()
            UNFINISHED_CALLS[self.call_key] = (time.monotonic() + RESUME_TIMEOUT, self.remaining)
            lines.append("Time ran out. Repeat the call for the remaining entries.")
        return build_result(metadata, "\n".join(lines))


def format_target_names(
    selection: Selection, entries: list[Entry], template: str
) -> dict[Entry, str]:
    """Return the path of each entry below the destination, by plain substitution."""
    placeholders = set(re.findall(PLACEHOLDER_PATTERN, template))
    if unknown := placeholders - set(PLACEHOLDERS):
        known = " ".join(f"{{{name}}}" for name in PLACEHOLDERS)
        raise ValidationError(f"rename has no {{{min(unknown)}}}. It has {known}.")
    needs_time = placeholders & {"year", "month", "day", "n"}
    times = {}
    for entry in selection.iterate_until_deadline({entry.path: entry for entry in entries}, 1 / 2):
        selection.resolver.context.check_deadline()
        times[entry] = (needs_time and read_capture_time(entry)) or entry.metadata.st_mtime
    # Files with one stem, such as a JPEG and its raw file, share their number.
    stems = {
        entry: os.path.splitext(entry.path)[0] for entry in sorted(times, key=lambda e: times[e])
    }
    numbers = {stem: number for number, stem in enumerate(dict.fromkeys(stems.values()), 1)}

    def format_name(entry: Entry) -> str:
        stem, suffix = os.path.splitext(entry.path.name)
        year, month, day = format_local_time(times[entry]).partition("T")[0].split("-")
        values = {"name": entry.path.name, "stem": stem, "ext": suffix[1:].lower() or "none"}
        values |= {"year": year, "month": month, "day": day}
        values["path"] = entry.path.removeprefix(selection.path).lstrip("/")
        values["n"] = str(numbers[stems[entry]]).zfill(len(str(len(numbers))))
        values["dir"] = values["path"].rpartition("/")[0]
        own_template = template if values["dir"] else template.replace("{dir}/", "")
        if not suffix:
            own_template = own_template.replace(".{ext}", "")
        name = re.sub(PLACEHOLDER_PATTERN, lambda match: values[match[1]], own_template)
        if {"", ".", ".."} & set(name.split("/")):
            raise ValidationError(f"rename gives {name!r}, which is not a path below destination.")
        return name

    return {entry: format_name(entry) for entry in times}


def assign_targets(selection: Selection, directory: ReadablePath, template: str) -> list[Transfer]:
    """Reject targets that collide. Skip an entry that is in place, or that receives others."""
    resolver = selection.resolver
    # A repeated call would restart {n}, or would select the files that it has already renamed.
    is_reselected = directory == selection.path and (
        "/" not in template or selection.selector.is_recursive
    )
    selection.can_stop = "{n}" not in template and not is_reselected
    entries = selection.list_entries(excluded_directory=directory)
    skipped = selection.selector.skipped
    if "{ext}" in template:  # a directory has no extension, and may hold files sorted earlier
        skipped += [entry.path for entry in entries if entry.kind == "folder"]
        entries = [entry for entry in entries if entry.kind != "folder"]
    target_names = format_target_names(selection, entries, template or "{path}").items()
    targets = {e: resolver.resolve_writable(f"{directory}/{name}") for e, name in target_names}

    parents = {target.parent for target in targets.values()}
    parent_keys = {key for parent in parents for key in list_prefixes(get_path_key(parent))}
    key_owners = {get_path_key(entry.path): entry.path for entry in entries}
    transfers = []
    for entry, target in targets.items():
        key = get_path_key(target)
        if entry.path == target or (
            entry.kind == "folder" and get_path_key(entry.path) in parent_keys
        ):
            skipped.append(entry.path)
        elif key in parent_keys or key_owners.setdefault(key, entry.path) != entry.path:
            names = list(map(resolver.format_path, (key_owners.get(key, target), entry.path)))
            cause = f"{names} collide at {resolver.format_path(target)!r}, ignoring case"
            raise GatewayError(
                f"{cause}. Nothing changed. Move one first, or use {{n}} or {{dir}}."
            )
        else:
            transfers.append(Transfer(entry, target))
    return transfers


def has_same_content(resolver: PathResolver, source: Entry, target: Entry) -> bool:
    if source.kind != target.kind:
        return False
    if source.kind == "file":
        if source.metadata.st_size != target.metadata.st_size:
            return False
        # A later file with the same sub-second mtime is a copy. This keeps a backup fast. Small
        # files are compared anyway, because many can be written within one clock tick.
        is_later = target.metadata.st_ctime_ns > source.metadata.st_ctime_ns
        mtime_ns = source.metadata.st_mtime_ns
        is_large = source.metadata.st_size > MIB
        if is_later and is_large and mtime_ns == target.metadata.st_mtime_ns and mtime_ns % 10**9:
            return True
    return compute_content_checksum(resolver, source) == compute_content_checksum(resolver, target)


def check_transfer(
    selection: Selection, transfer: Transfer, is_move: bool, overwrite: bool
) -> Transfer | None:
    """Reject a transfer that would lose data. Return None if a copy by pattern exists already."""
    resolver = selection.resolver
    source, target, _ = transfer
    if is_move:
        resolver.authorize_removal(source.path)
    elif source.kind == "link":
        real_path = resolver.resolve_readable(source.path)
        source = Entry(real_path, real_path.lstat())
    name = resolver.format_path(target)
    if source.kind == "special":
        raise GatewayError(f"{resolver.format_path(source.path)!r} is a FIFO, socket or device.")

    stored_path = resolver.find_stored_path(target)
    if is_move and stored_path == source.path != target:  # only the spelling changes
        return Transfer(source, target)
    is_inside = is_within(get_path_key(target.parent), get_path_key(source.path))
    source_paths = (source.path, find_symlink_target(resolver, source))
    if is_inside or (stored_path and stored_path in source_paths):
        raise GatewayError(f"{name!r} is the source, or lies inside it.")
    if not stored_path:
        return Transfer(source, target)

    existing = Entry(stored_path, stored_path.lstat())
    if selection.pattern and not is_move and has_same_content(resolver, source, existing):
        return None
    if "folder" in (source.kind, existing.kind):
        raise GatewayError(f"{name!r} exists, and directories are never merged. Give a new path.")
    if not overwrite:
        raise GatewayError(f"{name!r} exists, so nothing changed. Use another name or overwrite.")
    check_replaceable(resolver, existing)
    return Transfer(source, stored_path, replaces=True)


def find_symlink_target(resolver: PathResolver, entry: Entry) -> ReadablePath | None:
    """Return the target of a symlink, if that exists and is readable."""
    with suppress(GatewayError, OSError):
        if entry.kind == "link" and (path := resolver.resolve_readable(entry.path)).try_lstat():
            return path
    return None


def is_copyable(resolver: PathResolver, entry: Entry) -> bool:
    return entry.kind in ("file", "folder") or bool(find_symlink_target(resolver, entry))


def transfer_entries(
    context: RequestContext,
    source: str,
    destination: str,
    arguments: TransferArguments,
    is_move: bool,
) -> Json:
    with open_transaction(context, source) as transaction:
        resolver = transaction.resolver
        selection = Selection(resolver, source, arguments, follow_symlink=not is_move)
        if selection.pattern:
            path = resolver.resolve_readable(destination)
            transfers = []
            for transfer in assign_targets(selection, path, arguments.get("rename", "")):
                if is_move or is_copyable(resolver, transfer.source):
                    transfers.append(transfer)
                else:
                    selection.selector.skipped.append(transfer.source.path)
        else:
            [entry] = selection.list_entries()
            if arguments.get("rename"):
                raise ValidationError("rename needs pattern. For one entry, set destination.")
            if destination.endswith("/") and entry.kind != "folder":
                raise ValidationError(f"{destination!r} names a directory. Add the file name.")
            path = resolver.resolve_writable(destination)
            transfers = [Transfer(entry, path)]

        overwrite = arguments.get("overwrite", False)
        checked = selection.iterate_until_deadline({t.source.path: t for t in transfers}, 2 / 3)
        outcomes = {
            t.source.path: check_transfer(selection, t, is_move, overwrite) for t in checked
        }
        plan = {source_path: transfer for source_path, transfer in outcomes.items() if transfer}
        unchanged_count = len(outcomes) - len(plan) or None
        if arguments.get("dry_run"):
            suffixes = {}
            for entry, target, replaces in plan.values():
                name = quote_name(resolver.format_path(target))
                suffixes[entry] = f"\treplaces {name}" if replaces else f"\tto {name}"
            return selection.build_preview(suffixes, unchanged=unchanged_count)

        results = []
        for entry, target, replaces in selection.iterate_until_deadline(plan, 1):
            if is_move:
                backup = resolver.get_trash_path(target) if replaces else NO_PATH
                source_path = resolver.authorize_removal(entry.path)
                transaction.move_entry(source_path, entry.metadata, target, backup)
            else:
                selection.selector.skipped += transaction.copy_entry(entry, target, replaces)
            results.append(Entry(target, entry.metadata))
        metadata = transaction.build_metadata(path, count=len(results), unchanged=unchanged_count)
        return selection.build_result(metadata, results)


@register_tool("fs_mkdir")
def create_directory(context: RequestContext, path: str) -> Json:
    """Create a folder and its parents. Writing, copying and moving create theirs anyway."""
    with open_transaction(context, path) as transaction:
        real_path = transaction.resolver.resolve_readable(path)
        metadata = real_path.try_lstat()
        if not metadata:
            transaction.create_directories(transaction.resolver.resolve_writable(real_path))
        elif get_kind(metadata) != "folder":
            raise GatewayError(f"{path!r} exists, and is not a directory.")
        return build_result(transaction.build_metadata(real_path))


@register_tool("fs_copy")
def copy_entries(
    context: RequestContext, source: str, destination: str, **fields: Unpack[TransferArguments]
) -> Json:
    """Copy a file or folder. The arguments are as in fs_move.

    With pattern, unchanged files are skipped, so **/* with overwrite updates a backup.
    """
    return transfer_entries(context, source, destination, fields, is_move=False)


@register_tool("fs_move")
def move_entries(
    context: RequestContext,
    source: str,
    destination: Annotated[str, set_description("The full new path; with pattern, a folder.")],
    **fields: Unpack[TransferArguments],
) -> Json:
    """Move or rename a file or folder, or all entries in source that match pattern and the filters
    of fs_find. *.{jpg,png} looks only in source; **/*.pdf selects files at any depth.

    rename gives each a path below destination, such as {ext}/{year}-{month}/{name} or
    {dir}/{stem}.txt, from {path} (the default) {dir} {name} {stem} {ext} (as jpg) {year} {month}
    {day} (taken, or modified) and {n} (oldest is 1). {name} alone flattens. dry_run only previews.
    """
    return transfer_entries(context, source, destination, fields, is_move=True)


def count_nested_files(resolver: PathResolver, entries: Iterable[Entry]) -> int:
    """Count the files in directories, up to a limit, so that a large delete is visible as one."""
    trees = (list_tree(resolver, entry, []) for entry in entries if entry.kind == "folder")
    nested_entries = iterate_until_deadline(
        resolver.context, itertools.chain.from_iterable(trees), 1
    )
    with suppress(OSError):
        files = (entry for entry in nested_entries if entry.kind != "folder")
        return len(list(itertools.islice(files, MAX_COUNTED_FILES)))
    return 0


@register_tool("fs_delete")
def delete_entries(
    context: RequestContext, path: str, **fields: Unpack[SelectionArguments]
) -> Json:
    """Move a file or folder to .trash, or the entries in it that match pattern and the filters of
    fs_find. * looks only in path, and **/* at any depth. dry_run only previews.
    """
    with open_transaction(context, path) as transaction:
        resolver = transaction.resolver
        selection = Selection(resolver, path, fields, follow_symlink=False)
        entries = selection.list_entries()
        paths = {entry.path: resolver.authorize_removal(entry.path) for entry in entries}

        root = str(resolver.find_root(selection.path)).rstrip("/")
        is_purge = is_within(selection.path, f"{root}/{TRASH}")
        if fields.get("dry_run"):
            return selection.build_preview(dict.fromkeys(entries, ""), final=is_purge)
        nested_count = 0
        if is_purge:  # `authorize_removal` has required the purge grant
            nested_count = count_nested_files(resolver, entries)
            context.log_intent(count=len(entries), final=True)
        adjust_disk_reserve()
        deleted = []
        trashed = []
        location: str = selection.path
        for entry in selection.iterate_until_deadline({entry.path: entry for entry in entries}, 1):
            if is_purge:
                paths[entry.path].remove()
            else:
                trash_path = resolver.get_trash_path(paths[entry.path])
                transaction.move_entry(paths[entry.path], entry.metadata, trash_path)
                if transaction.journal.entries[-1].checksum:  # it is not empty
                    trashed.append(Entry(trash_path, entry.metadata))
                location = trash_path.removesuffix(entry.path.removeprefix(selection.path))
            deleted.append(entry)

        nested_count += count_nested_files(resolver, trashed)
        context.details |= drop_falsy(files_in_folders=nested_count)
        metadata = {"count": len(deleted)} | drop_falsy(files_in_folders=nested_count)
        if is_purge:
            return selection.build_result(metadata | {"final": True}, deleted)

        note = f"Space is freed only when the owner runs {format_command('trash --empty')}."
        return selection.build_result(
            transaction.build_metadata(location, **metadata, note=note), deleted
        )


@register_tool("fs_undo")
def undo_call(context: RequestContext, change: str = "", partial: bool = False) -> Json:
    """Revert a whole call, by the change that it returned, or last. Without change, list them."""
    if change:
        return build_result(undo_change(context, change, partial))
    rows = list(iterate_until_deadline(context, HISTORY.list_changes(context), 1))
    lines = [format_json(omit_keys(row, ["client"])) for row in rows[:MAX_LISTED_CHANGES]]
    return build_result({"total": len(rows)}, "\n".join(lines))


# ==== Job tools ===================================================================================

DEFAULT_JOB_WAIT = 20
DEFAULT_INPUT_WAIT = 5  # for an interactive job to print something
OUTPUT_IDLE_TIMEOUT = 0.3  # after which such a job is taken to have finished printing
DEFAULT_JOB_TIMEOUT = 3600
TAIL_SIZE = 2000
MAX_LOGGED_COMMAND_LENGTH = 120

Wait = Annotated[int, constrain_range(0, 600, "Seconds to wait.")]
OutputLimit = Annotated[int, constrain_range(1, 64 * KIB, "Most bytes.")]


def list_visible_jobs(context: RequestContext) -> list[Job]:
    jobs = sorted(JOBS.jobs.copy().values(), key=lambda job: -job.record["started"])
    return [
        j for j in jobs if context.can_access_record(j.record.get("client", MAIN_CLIENT), j.scope)
    ]


def find_job(context: RequestContext, job_id: str) -> Job:
    job = next((job for job in list_visible_jobs(context) if job.id == job_id), None)
    if not job:
        raise NotFoundError(f"There is no job {job_id[:40]!r}. job_status lists them.")
    if context.principal.name != OWNER:
        context.require_scopes(job.scope)
    if profile := context.policy.config["profiles"].get(job.scope.partition(":")[2]):
        context.secrets = find_secrets(profile)
    return job


def describe_job(job: Job) -> Json:
    # The record is read first: once it shows that the job has ended, the size is final.
    metadata = {"job": job.id} | pick_keys(job.record, ["state", "exit_code", "error", "ended"])
    if "ended" in metadata:
        metadata["hint"] = (
            "Those ended with the job. Run a server in the foreground of its own job."
        )
    return metadata | {"size": job.size} | drop_falsy(dropped=len(job.dropped_range))


def describe_jobs(context: RequestContext, job_id: str) -> list[Json]:
    jobs = [find_job(context, job_id)] if job_id else list_visible_jobs(context)
    return [describe_job(job) | {"name": job.record["name"]} for job in jobs]


def read_output_page(job: Job, offset: int, limit: int) -> Page:
    metadata = describe_job(job)
    has_ended = metadata["state"] != JobState.RUNNING
    start = clamp_offset(offset, job.size)
    if start in job.dropped_range:
        start = job.dropped_range.stop
    if start != offset:
        start = align_to_character(job.read_output, start, "utf-8")

    text, length = decode_page(job.read_output, start, limit, "utf-8", "replace")
    rest = job.read_output(4, start + length)
    if rest and not text and (has_ended or start + len(rest) in job.dropped_range):
        text = rest.decode(errors="replace")  # a character that will never be complete
        length = len(rest)
    end = start + length
    metadata |= {"size": job.size, "next_offset": end, "eof": has_ended and end == job.size}
    return Page(metadata, text)


def wait_for_page(context: RequestContext, job_id: str, offset: int, limit: int, wait: int) -> Job:
    job = find_job(context, job_id)
    job.wait_for_output(context.token, clamp_offset(offset, job.size) + limit, wait)
    return job


def wait_for_idle_output(context: RequestContext, job: Job, offset: int, timeout: float) -> None:
    """Wait until a job has printed beyond `offset` and then paused, or has ended."""
    deadline = time.monotonic() + timeout
    is_printing = job.wait_for_output(context.token, offset + 1, timeout)
    while is_printing and job.is_running and time.monotonic() < deadline:
        is_printing = job.wait_for_output(context.token, job.size + 1, OUTPUT_IDLE_TIMEOUT)


def build_job_result(
    job: Job, offset: int = 0, limit: int = PAGE_SIZE, add_tail: bool = True
) -> Json:
    metadata, text = read_output_page(job, offset, limit)
    tail_blocks = []
    if add_tail and metadata["next_offset"] < metadata["size"]:
        tail_blocks = [build_text_block(read_output_page(job, -TAIL_SIZE, TAIL_SIZE).payload)]
        metadata["second_block"] = f"the last {TAIL_SIZE} bytes"
    has_failed = metadata["state"] == JobState.EXITED and metadata.get("exit_code")
    is_error = bool(has_failed or metadata["state"] == JobState.TIMED_OUT or "error" in metadata)
    content = build_result(metadata, text)["content"] + tail_blocks
    return drop_falsy(content=content, isError=is_error)


def cancel_job(context: RequestContext, job_id: str) -> Json:
    job = find_job(context, job_id)
    if job.is_running:
        context.log_intent()
    job.token.cancel()
    job.wait_for_output(context.token, math.inf, 3 * KILL_GRACE_PERIOD)
    return describe_job(job)


def remove_finished_jobs(context: RequestContext, job_id: str | None) -> Json:
    jobs = list_visible_jobs(context) if job_id is None else [find_job(context, job_id)]
    finished_jobs = [job for job in jobs if not job.is_running]
    if job_id and not finished_jobs:
        raise GatewayError(f"Job {job_id} is still running. Cancel it first.")
    if finished_jobs:
        context.log_intent(count=len(finished_jobs))
    for job in finished_jobs:
        JOBS.remove_job(job)
    return {"removed": len(finished_jobs)}


def redact_command(context: RequestContext, command: str) -> str:
    """Return the start of the first line of `command`, for the log."""
    line = command.strip().partition("\n")[0]
    secrets = [secret for secret in find_suspected_secrets(line) if len(secret) > 2]
    secrets += context.policy.entry_secrets
    return str(
        context.policy.redact_diagnostics(line, Secrets(secrets))[:MAX_LOGGED_COMMAND_LENGTH]
    )


@register_tool("shell_exec")
def execute_shell_command(
    context: RequestContext,
    command: str,
    cwd: Annotated[str, set_description("Default: the first root.")] = ".",
    stdin: str = "",
    interactive: bool = False,
    wait: Wait | None = None,
    timeout: Timeout = DEFAULT_JOB_TIMEOUT,
) -> Json:
    """Run a bash command as a job. Returns at its end or after wait (20 s); then use job_output.

    interactive keeps stdin open for job_input; there is no terminal, so use python -i. It is
    stopped after timeout (3600 s). Background children end with it, so run a server as its own job.
    """
    context.details["command"] = redact_command(context, command)
    program = prepare_shell(context, command, cwd)
    first_word = re.match(r"\s*([\w./+-]{1,40})(\s|$)", command)  # anything else may be a secret
    job = JOBS.create_job(context, first_word[1] if first_word else "bash")
    context.log_intent()
    process = JOBS.start_job(
        context, job, program, None if stdin or interactive else NO_INPUT, timeout
    )
    with suppress(NotSentError):
        process.send_input(stdin.encode())
    if interactive:
        wait_for_idle_output(context, job, 0, DEFAULT_INPUT_WAIT if wait is None else wait)
    else:
        process.close_input()
        job.wait_for_output(context.token, math.inf, DEFAULT_JOB_WAIT if wait is None else wait)
    return build_job_result(job)


@register_tool("job_output")
def read_job_output(
    context: RequestContext,
    job: str,
    offset: ByteOffset = 0,
    limit: OutputLimit = PAGE_SIZE,
    wait: Wait = 0,
) -> Json:
    """Read a job's output from offset. With wait, block until it ends or a page is full."""
    return build_job_result(
        wait_for_page(context, job, offset, limit, wait), offset, limit, offset == 0
    )


@register_tool("job_status")
def get_job_status(context: RequestContext, job: str = "") -> Json:
    """Return the state of one job, or list them all."""
    rows = describe_jobs(context, job)
    if job:
        return build_result(rows[0])
    return build_result({"total": len(rows)}, "\n".join(map(format_json, rows)))


@register_tool("job_input")
def send_job_input(
    context: RequestContext,
    job: str,
    text: str = "",
    close: Annotated[bool, set_description("Then close stdin.")] = False,
    wait: Wait = DEFAULT_INPUT_WAIT,
) -> Json:
    """Send text to an interactive job, and get what it prints in response. End a line with \\n."""
    target = find_job(context, job)
    process = target.process
    if not process:
        raise GatewayError(f"Job {job} has ended. job_output shows how.")
    offset = target.size
    process.send_input(text.encode())
    context.is_change = True
    if close:
        process.close_input()
    wait_for_idle_output(context, target, offset, wait)
    return build_job_result(target, offset)


@register_tool("job_cancel")
def handle_job_cancel(context: RequestContext, job: str) -> Json:
    """Terminate a job and everything that it started. Its output is kept."""
    return build_result(cancel_job(context, job))


@register_tool("job_cleanup")
def handle_job_cleanup(context: RequestContext, job: str | None = None) -> Json:
    """Remove a finished job and its output, or all finished jobs."""
    return build_result(remove_finished_jobs(context, job))


def build_profile_tool(profile_id: str, profile: Json) -> ListedTool:
    secrets = find_secrets(profile)

    def run_profile(
        context: RequestContext,
        args: Annotated[Sequence[Argument], set_description("Appended."), {"maxItems": 256}] = (),
    ) -> Json:
        context.secrets = secrets
        context.details |= drop_falsy(args=redact_command(context, shlex.join(args)))
        program = prepare_profile(context, profile_id, args)
        job = JOBS.create_job(context, context.name)
        if not profile.get("readOnly"):
            context.log_intent()
        JOBS.start_job(context, job, program, NO_INPUT, profile.get("timeout", DEFAULT_JOB_TIMEOUT))
        job.wait_for_output(context.token, math.inf, DEFAULT_JOB_WAIT)
        return build_job_result(job)

    schema = (
        build_parameter_schema(run_profile)
        if profile.get("allowArgs")
        else build_object_schema({}, [])
    )
    row = "read-only profile" if profile.get("readOnly") else "profile"
    tool = Tool(row, profile_id, f"profile_{profile_id}", run_profile, schema)
    argv = [os.path.basename(profile["command"]), *profile.get("args", ())]
    command_line = shlex.join(redact_secrets(argv, [*secrets.declared, *secrets.suspected]))[:300]
    description = redact_secrets(profile.get("description"), secrets.declared)
    return ListedTool(tool, build_listing(tool, description or f"Run `{command_line}` as a job."))


# ==== Termux tools ================================================================================

TERMUX_TIMEOUT = 20
INTERACTIVE_TIMEOUT = 55  # Android terminates the app's request at about 60 s
MAX_TERMUX_TIMEOUT = 300
SMS_REPEAT_INTERVAL = 120
MAX_SENT_COUNT = 10  # of messages, and separately of calls, within SENT_PERIOD
SENT_PERIOD = 600
HISTORY_BATCH_SIZE = 500  # messages or calls
MAX_SPOKEN_LINE_LENGTH = 1900  # Android silently drops a line of about 4,000 UTF-16 units
ALARM_NOTE = 'Alarms always need the Android permission "Display over other apps" for Termux.'
ERROR_KEYS = {"error", "API_ERROR", "nfcPresent"}
STOP_ARGUMENTS = {
    "termux-torch": "off",
    "termux-media-player": "stop",
    "termux-microphone-record": "-q",
}
WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")  # Android numbers them from 1

SERIAL_SLOTS = {name: CancellableSemaphore(name, 1) for name in TERMUX_COMMANDS}
EFFECT_CONTEXTS: dict[tuple[str, str], RequestContext] = {}  # by command and client
DEDICATED_TOOLS: dict[str, str] = {}  # by command

TermuxText = Annotated[str, {"maxLength": 100_000}]
TermuxWord = Annotated[str, constrain_pattern(r"\w[\w.+/:-]{0,99}", "one word")]


class TermuxOutput(NamedTuple):
    values: list[Any]  # the JSON values; termux-sensor prints several
    text: str


def split_leading_json(text: str) -> tuple[list[Any], str]:
    values = []
    with suppress(ValueError, RecursionError):
        while text.startswith(("{", "[")):
            value, end = JSON_DECODER.raw_decode(text)
            values.append(value)
            text = text[end:].lstrip()
    return values, text


def is_error_value(value: Any) -> bool:
    is_rejected = get_field(value, "auth_result") not in (None, "AUTH_RESULT_SUCCESS")
    return is_rejected or not ERROR_KEYS.isdisjoint(get_object(value))


def parse_termux_output(
    command: TermuxCommand, is_mutation: bool, exit_code: int, stdout: str, stderr: str
) -> TermuxOutput:
    """Raise unless the output shows success. The exit code is 0 even when the app fails."""
    if command.is_raw and exit_code == 0:
        return TermuxOutput([], stdout)
    text = stdout.strip()
    values, rest = split_leading_json(text)
    hint = "".join(f"Termux:API needs {permission}. " for permission in command.permissions.split())
    hint += f"The owner can open Termux and run {format_command('doctor')}."
    if command.name == "am":
        hint = ALARM_NOTE

    # Only these two outputs prove that nothing happened, which `limit_sending` relies on.
    if text.startswith("Termux:API is not yet available"):
        raise NotSentError("Termux from Google Play lacks this. Use Termux from F-Droid or GitHub.")
    if value := next(filter(is_error_value, values), None):
        raise NotSentError(f"Termux:API reported: {format_json(value)[:500]}\n{hint}")

    is_success = not rest if values else re.match(command.success, text) and (text or is_mutation)
    if is_success and exit_code == 0 and not re.search("(?m)^Error", stderr):  # as `am` fails
        return TermuxOutput(values, stdout)
    output = f"{text[:500]} {stderr[:500]}".strip()
    problem = f"Termux:API reported: {output}" if output else "No response came."
    raise OutcomeUnknownError(f"{problem}\n{hint}")


def try_helper(name: str) -> ProgramResult | None:
    try:
        return run_helper(name)
    except GatewayError as error:
        DAEMON_LOG.write(f"{name}: {error}")
        return None


def stop_effect(name: str) -> None:
    """Stop a recording, a playback or the torch, if the gateway may have started it."""
    with suppress(OSError), EFFECTS_DIR.lock():
        if (EFFECTS_DIR / name).try_lstat():
            try_helper(f"stop-{name}")
            (EFFECTS_DIR / name).remove()


def track_effect(context: RequestContext, name: str) -> None:
    """Stop the effect of command `name` when its grant is revoked or the gateway stops."""
    effect_context = context.detach()

    def stop_and_close() -> None:
        with closing(effect_context):
            with suppress(BusyError), SERIAL_SLOTS[name].acquire(CancellationToken()):
                pass  # waits for a start that is in progress
            stop_effect(name)

    effect_context.token.callbacks.append(partial(run_in_thread, stop_and_close))
    if previous := EFFECT_CONTEXTS.get((name, context.principal.name)):
        previous.close()
    EFFECT_CONTEXTS[name, context.principal.name] = effect_context
    with EFFECTS_DIR.lock():
        (EFFECTS_DIR / name).write_atomically(b"")  # for the next gateway, after a kill


def untrack_effect(name: str) -> None:
    (EFFECTS_DIR / name).remove()
    for (command_name, _), context in EFFECT_CONTEXTS.copy().items():
        if command_name == name:
            context.close()


def execute_termux_call(call: TermuxCall, stdin: str = "", timeout: float = 0) -> TermuxOutput:
    context = call.context
    command = call.command
    context.details["command"] = command.name
    is_serial = command.is_serial or command.is_interactive
    with (SERIAL_SLOTS[command.name] if is_serial else context.policy.termux_slots).acquire(
        context.token
    ):
        default_timeout = min(TERMUX_TIMEOUT, context.check_deadline())
        timeout = timeout or (INTERACTIVE_TIMEOUT if command.is_interactive else default_timeout)
        if call.is_mutation:
            context.log_intent()
        if call.is_persistent:
            track_effect(context, command.name)
        try:
            result = call.run(stdin, timeout)
        except (GatewayError, CancelledError) as error:
            if command.name == "termux-sensor":
                try_helper("stop-termux-sensor")  # or the next reader would hang
            if not isinstance(error, OutcomeUnknownError):
                raise
            hint = f"Is the Termux:API app installed? The owner can run {format_command('doctor')}."
            hint = "It may still be on the screen." if command.is_interactive else hint
            raise OutcomeUnknownError(f"{error} {hint}") from None
        output = parse_termux_output(command, call.is_mutation, *result)
        if [word.text for word in call.words] == [STOP_ARGUMENTS.get(command.name)]:
            untrack_effect(command.name)
    return output


def normalize_for_match(value: Any) -> str:
    """Join the values of an entry, without case, accents or the punctuation of a phone number."""
    values = value.values() if type(value) is dict else [value]
    text = unicodedata.normalize("NFKD", "\n".join(map(str, values)).casefold())
    return re.sub(r"[\u0300-\u036f()]|(?<=[\d)])[ .-](?=[\d(])", "", text)


def is_entry_match(entry: Any, query: str) -> bool:
    numbers = [str(value) for key, value in get_object(entry).items() if "number" in key]
    has_number = any(is_same_number(query, number) for number in numbers)
    return has_number or normalize_for_match(query) in normalize_for_match(entry)


class HistoryQuery(NamedTuple):
    offset: int
    limit: int
    match: str
    after: str
    predicate: Callable[[Any], bool] | None = None


def read_history(context: RequestContext, name: str, args: list[str], query: HistoryQuery) -> Json:
    """Page through the messages or the calls, newest first, as far back as time allows."""
    start_time = parse_time(query.after, -math.inf)
    is_search = bool(query.match or query.after)
    limit = query.limit or (HISTORY_BATCH_SIZE if is_search else 10)
    batch_size = HISTORY_BATCH_SIZE if is_search or query.predicate else limit
    lines: dict[int, str] = {}  # by offset
    offset = query.offset
    date = None
    for _ in iterate_until_deadline(context, itertools.count(), 1 / 2):
        call = TermuxCall(context, name, [*args, *format_options(l=batch_size, o=offset)])
        rows = execute_termux_call(call).values[0]
        if type(rows) is not list:
            raise GatewayError(f"{name} did not return a list.")
        is_last = len(rows) < batch_size
        for row in reversed(rows):
            date = get_field(row, "received") or get_field(row, "date")
            with suppress(ValidationError):  # a row with an unknown date format is kept
                if parse_time(str(date), math.inf) < start_time:
                    is_last = True
                    break
            if is_entry_match(row, query.match) and (not query.predicate or query.predicate(row)):
                lines[offset] = format_json(row)
            offset += 1
        if is_last or len(lines) >= limit:
            break

    page = paginate_lines(itertools.islice(lines.values(), limit), 0)
    count = page.metadata["next_offset"]
    next_offset = list(lines)[count] if count < len(lines) else offset
    metadata: Json = {"next_offset": next_offset, "eof": is_last and count == len(lines)}
    if not is_last and count == len(lines) < limit:
        metadata["stopped"] = f"Time ran out at {date}. Continue from next_offset."
    return build_result(metadata, page.payload)


def build_termux_result(
    context: RequestContext, output: TermuxOutput, offset: int = 0, match: str = ""
) -> Json:
    values, text = output
    if values and type(values[0]) is list:
        entries = [entry for entry in values[0] if is_entry_match(entry, match)]
        metadata, payload = paginate_lines(map(format_json, entries[offset:]), offset)
        if context.details["command"] == "termux-contact-list":
            metadata["note"] = "Android gives only one number for each, which may be a landline."
        return build_result({"total": len(entries)} | metadata, payload)
    if values:
        return build_result({"ok": True}, "\n".join(map(format_json, values)))
    if LONE_SURROGATE_PATTERN.search(text):  # it is not UTF-8
        return build_result({"encoding": "base64"}, base64.b64encode(os.fsencode(text)).decode())
    change = pick_keys(context.details, ["change"])
    if context.is_change and not text.strip():  # the app prints nothing after a crash either
        return build_result({"state": "requested"} | change)
    return build_result({"ok": True} | change, text)


def call_termux(
    context: RequestContext,
    name: str,
    args: Sequence[str] = (),
    stdin: str = "",
    timeout: float = 0,
) -> Json:
    output = execute_termux_call(TermuxCall(context, name, args), stdin, timeout)
    return build_termux_result(context, output)


def register_termux_tool[F: Callable[..., Json]](name: str, command: str) -> Callable[[F], F]:
    DEDICATED_TOOLS[command] = name
    return register_tool(name, lambda _: "" if command in find_installed_commands() else None)


def format_options(**values: object) -> list[str]:
    """Return `-t x` for t=x and `--priority x` for priority=x, omitting None and ""."""
    args = []
    for key, value in values.items():
        if value not in (None, ""):
            args += [f"-{key}" if len(key) == 1 else f"--{key}", str(value)]
    return args


def require_visible_text(text: str) -> str:
    """The app trims its text, and reports no error if nothing is left."""
    if not re.search(r"[^\s\0-\x1f]", text):
        raise ValidationError("The text is blank, so the phone would do nothing.")
    return text


def escape_echo_option(text: str) -> str:
    """Keep the script's `echo` from parsing the whole text as an option."""
    return f"{text} " if re.fullmatch(r"-[neE]+\n*", text) else text


def parse_phone_number(text: str) -> str | None:
    """Return the digits of a phone number, without the punctuation that people type or paste."""
    number = re.sub(r"[\s./\u200e-\u2015\u202a-\u202e-]", "", unicodedata.normalize("NFKC", text))
    number = re.sub("[()]", "", re.sub(r"^(\+[0-9]+)\(0\)", r"\1", number))  # as in +44 (0)20
    return number if re.fullmatch(PHONE_NUMBER_PATTERN, number) else None


def is_same_number(first: str, second: str) -> bool:
    """Compare phone numbers, ignoring a country code and a trunk prefix."""
    numbers = [(parse_phone_number(text) or "").lstrip("+0") for text in (first, second)]
    shorter, longer = sorted(numbers, key=len)
    return longer.endswith(shorter) if len(shorter) >= 7 else shorter == longer != ""


@register_termux_tool("termux_battery_status", "termux-battery-status")
def get_battery_status(context: RequestContext) -> Json:
    """Return the battery's charge, state and temperature."""
    return call_termux(context, "termux-battery-status")


@register_termux_tool("termux_location", "termux-location")
def get_location(
    context: RequestContext,
    provider: Literal["network", "gps", "passive"] = "network",
    request: Literal["once", "last"] = "once",
) -> Json:
    """Return the phone's position. The default, network, works indoors; gps can take a minute."""
    timeout = INTERACTIVE_TIMEOUT if provider == "gps" else 0
    return call_termux(
        context, "termux-location", format_options(p=provider, r=request), "", timeout
    )


@register_termux_tool("termux_camera_photo", "termux-camera-photo")
def take_photo(
    context: RequestContext,
    camera: Annotated[int, constrain_range(0, 999, "0 is the back.")] = 0,
    path: str = "",
) -> Json:
    """Take a photo, save it as a new file in a root, and show it."""
    path = path or f"photo-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}.jpg"
    with lock_roots(context) as resolver:
        if resolver.find_stored_path(resolver.resolve_writable(path)) or path.endswith("/"):
            raise GatewayError(f"{path!r} exists, or names a directory. Name a new file.")
    with SERIAL_SLOTS["termux-camera-photo"].acquire(context.token), ExitStack() as stack:
        stack.callback(PHOTO_FILE.remove)
        execute_termux_call(TermuxCall(context, "termux-camera-photo", format_options(c=camera)))
        photo = PHOTO_FILE.read_bytes()
        if not photo:
            raise GatewayError("The photo is empty. Close other camera apps, and open Termux.")
        with open_transaction(context, path) as transaction:
            target = transaction.resolver.resolve_writable(path)
            transaction.write_file(target, [photo], None)
            metadata = transaction.build_metadata(target, size=len(photo))
        return build_image_result(context, stack.enter_context(target.open()), "jpeg", metadata)


@register_termux_tool("termux_notification", "termux-notification")
def post_notification(
    context: RequestContext,
    content: TermuxText,
    title: str = "",
    id: TermuxWord = "",
    priority: Literal["default", "high", "low", "max", "min"] | None = None,
    sound: bool = False,
) -> Json:
    """Post a notification now. One with the same id is replaced."""
    require_visible_text(title + content)
    if priority in ("low", "min"):  # either would permanently lower all of Termux's notifications
        priority = None
    if "\n" not in content.strip() and len(content) > 60:
        content += "\n\u200b"  # Android can expand only content with a second line
    args = format_options(t=title, i=id, priority=priority) + ["--sound"] * sound
    return call_termux(context, "termux-notification", args, escape_echo_option(content))


@register_termux_tool("termux_toast", "termux-toast")
def show_toast(context: RequestContext, text: TermuxText, short: bool = False) -> Json:
    """Show a brief pop-up."""
    stdin = escape_echo_option(require_visible_text(text))
    return call_termux(context, "termux-toast", ["-s"] * short, stdin)


@register_termux_tool("termux_tts_speak", "termux-tts-speak")
def speak_text(context: RequestContext, text: TermuxText, language: TermuxWord = "") -> Json:
    """Speak text aloud, in a language such as en or ko-KR. Returns when the speech ends."""
    code, _, region = language.replace("_", "-").partition("-")
    timeout = min(TERMUX_TIMEOUT + len(text) / 5, MAX_TERMUX_TIMEOUT)
    args = format_options(l=code, n=region)
    long_line_pattern = f"(?m)^.{{{MAX_SPOKEN_LINE_LENGTH},}}"
    text = re.sub(long_line_pattern, lambda m: textwrap.fill(m[0], MAX_SPOKEN_LINE_LENGTH), text)
    return call_termux(context, "termux-tts-speak", args, require_visible_text(text), timeout)


@register_termux_tool("termux_alarm", "am")
def set_alarm(
    context: RequestContext,
    time: Annotated[
        str, constrain_pattern("([01]?[0-9]|2[0-3]):[0-5][0-9]", "24-hour, like 07:30")
    ] = "",
    days: Annotated[Sequence[Annotated[str, constrain_choice(WEEKDAYS)]], {"maxItems": 7}] = (),
    minutes: Annotated[int, constrain_range(1, 1440)] = 0,
    label: Annotated[str, {"maxLength": 200}] = "",
) -> Json:
    """Set a reminder in the clock app: an alarm at time, or a timer for minutes.

    An alarm rings at the next such time, or every week on days (mon to sun). It takes no date.
    """
    if bool(time) == bool(minutes) or (minutes and days):
        raise ValidationError("Pass either time, with days if it is to repeat, or minutes.")
    args = ["--timer", *format_options(seconds=60 * minutes, label=label)]
    now = datetime.now()
    ring_time = datetime.fromtimestamp(now.timestamp() + 60 * minutes)
    if time:
        hour, minute = map(int, time.split(":"))
        today = datetime(now.year, now.month, now.day, hour, minute)
        candidates = [today + timedelta(days=count) for count in range(8)]
        ring_time = min(
            t for t in candidates if t > now and WEEKDAYS[t.isoweekday() % 7] in (days or WEEKDAYS)
        )
        day_numbers = ",".join(sorted({str(WEEKDAYS.index(day) + 1) for day in days}))
        args = ["--alarm", *format_options(hour=hour, minute=minute, days=day_numbers, label=label)]
    context.details |= drop_falsy(time=time, minutes=minutes)
    execute_termux_call(TermuxCall(context, "am", args))
    metadata = {"state": "requested", "rings": f"{ring_time:%a %F %R}", "now": f"{now:%a %F %R}"}
    return build_result(metadata, "Android does not confirm it. See the clock app.")


@register_termux_tool("termux_clipboard_get", "termux-clipboard-get")
def read_clipboard(context: RequestContext) -> Json:
    """Read the clipboard. It is empty unless Termux is in the foreground."""
    return call_termux(context, "termux-clipboard-get")


@register_termux_tool("termux_clipboard_set", "termux-clipboard-set")
def write_clipboard(context: RequestContext, text: TermuxText) -> Json:
    """Replace the clipboard."""
    return call_termux(context, "termux-clipboard-set", stdin=text)


@register_termux_tool("termux_sms_list", "termux-sms-list")
def list_messages(
    context: RequestContext,
    limit: Annotated[int, constrain_range(1, 100, "Default 10, or a page for a search.")] = 0,
    offset: EntryOffset = 0,
    box: Literal["all", "inbox", "sent", "draft", "outbox"] = "all",
    number: Annotated[
        str, constrain_pattern(r"[^\0-\x1f]{0,60}", "a number, or a sender ID like XY-BANK")
    ] = "",
    match: str = "",
    after: Annotated[str, set_description("An ISO date or time.")] = "",
) -> Json:
    """List text messages, newest first. match searches their text, names and numbers."""

    def is_selected(message: Any) -> bool:
        address = str(get_field(message, "number") or get_field(message, "address"))
        is_in_box = box in ("all", get_field(message, "type"))
        return is_in_box and (not digits or is_same_number(digits, address))

    digits = parse_phone_number(number)
    # -f is an SQL LIKE pattern on the address as stored. It also overrides -t.
    like_pattern = "%" + "%".join(digits.lstrip("+0")[-7:]) if digits else number.strip()
    query = HistoryQuery(offset, limit, match, after, is_selected if like_pattern else None)
    return read_history(context, "termux-sms-list", format_options(t=box, f=like_pattern), query)


@contextmanager
def limit_sending(
    context: RequestContext, kind: Literal["messages", "calls"], content: str, allow_repeat: bool
) -> Iterator[None]:
    """Reject a repeat, and more than MAX_SENT_COUNT. The marker files survive a kill."""
    prefix = f"{kind}-{compute_hmac(context.policy.config['adminToken'], content)}"
    marker = SENT_DIR / f"{prefix}-{os.urandom(4).hex()}"
    with SENT_DIR.lock():
        ages = []
        for path in SENT_DIR.list_children():
            age = abs(time.time() - path.lstat().st_mtime)
            if age > SENT_PERIOD:
                path.remove()
            elif path.name.startswith(prefix) and age < SMS_REPEAT_INTERVAL and not allow_repeat:
                raise GatewayError("That may have just been sent. To send it again, set repeat.")
            elif path.name.startswith(kind):
                ages.append(age)
        if len(ages) >= MAX_SENT_COUNT:
            limit = f"The limit is {MAX_SENT_COUNT} {kind} in {SENT_PERIOD // 60} minutes"
            raise BusyError(f"{limit}. Nothing was sent. Wait {SENT_PERIOD - int(max(ages))} s.")
        marker.write_atomically(b"")
    try:
        yield
    except (GatewayError, CancelledError) as error:
        if isinstance(error, NotSentError) or not context.is_change:
            with SENT_DIR.lock():
                marker.remove()
        raise


@register_termux_tool("termux_sms_send", "termux-sms-send")
def send_message(
    context: RequestContext,
    to: str,
    text: TermuxText,
    slot: Annotated[int, constrain_range(0, 7, "SIM, from 0.")] | None = None,
    repeat: bool = False,
) -> Json:
    """Send a text message to one number. The same one again within two minutes needs repeat."""
    number = parse_phone_number(to)
    if not number:
        raise ValidationError("to must be one phone number, such as +1 555 555 0100.")
    context.details["to"] = number
    call = TermuxCall(context, "termux-sms-send", format_options(n=number, s=slot))
    with limit_sending(context, "messages", f"{number} {require_visible_text(text)}", repeat):
        execute_termux_call(call, text)
    metadata = {"to": number, "state": "requested: handed to Android, which confirms nothing"}
    return build_result(
        metadata, "" if slot is None else "If that slot has no SIM, nothing is sent."
    )


@register_termux_tool("termux_torch", "termux-torch")
def switch_torch(context: RequestContext, on: bool) -> Json:
    """Turn the flashlight on or off."""
    return call_termux(context, "termux-torch", ["on" if on else "off"])


@register_termux_tool("termux_volume", "termux-volume")
def get_or_set_volume(
    context: RequestContext,
    stream: Literal["music", "ring", "alarm", "notification", "system", "call"] = "music",
    volume: Annotated[int, constrain_range(0, 255, "A step up to max_volume.")] | None = None,
) -> Json:
    """Return all volumes or, with volume, set that of one stream (default music)."""
    # A client that fills in omitted arguments sends exactly this for a query. It must not mute.
    are_placeholders = context.params.get("arguments") == {"stream": "", "volume": 0}
    args = [] if volume is None or are_placeholders else [stream, str(volume)]
    return call_termux(context, "termux-volume", args)


def describe_other_commands(context: RequestContext) -> str | None:
    names = sorted(find_installed_commands().keys() - DEDICATED_TOOLS.keys())
    rows = [TERMUX_COMMANDS[n] for n in names if TERMUX_COMMANDS[n].grant in context.scopes]
    if "write" not in context.scopes:
        rows = [row for row in rows if row.mutates != ALWAYS and row.grant != "shell"]
    return f" Commands: {', '.join(row.name for row in rows)}." if rows else None


@register_tool("termux_api", describe_other_commands)
def run_termux_command(
    context: RequestContext,
    command: str,
    args: Annotated[Sequence[Annotated[str, {"maxLength": 4096}]], {"maxItems": 64}] = (),
    stdin: str = "",
    help: bool = False,
    match: str = "",
    after: Annotated[str, set_description("For the call log: an ISO date or time.")] = "",
    timeout: Annotated[int, constrain_range(1, MAX_TERMUX_TIMEOUT, "Seconds.")] = 0,
    offset: EntryOffset = 0,
) -> Json:
    """Run another Termux:API command, or with help only show its usage.

    Of a list, such as the contacts, match keeps the entries that contain some text, in any case.
    """
    row = TERMUX_COMMANDS.get(command)
    if not row:
        raise NotFoundError(f"No such command.{describe_other_commands(context) or ''}")
    context.require_scopes(row.grant)
    if command in DEDICATED_TOOLS:
        raise ValidationError(f"Use the tool {DEDICATED_TOOLS[command]} for that.")
    usage = f"Usage: {command} {row.usage}{' (reads stdin)' * row.has_stdin}"
    if help:
        return build_result({"command": command}, usage)
    if stdin and not row.has_stdin:
        raise ValidationError(f"{command} takes no stdin. {usage}")

    if command == "termux-telephony-call":
        args = [parse_phone_number(arg) or arg for arg in args]
    call = TermuxCall(context, command, args)
    if command == "termux-call-log":
        options = dict(itertools.pairwise(args))
        query = HistoryQuery(
            offset or int(options.get("-o", 0)), int(options.get("-l", 0)), match, after
        )
        return read_history(context, command, [], query)
    if after:
        raise ValidationError("after applies only to termux-call-log.")
    logged_args = " ".join(word.text for word in call.words if word.kind != "TEXT")
    context.details |= drop_falsy(args=redact_command(context, logged_args))
    with ExitStack() as stack:
        for path in call.new_files:  # the directories are removed again if the command fails
            if not path.parent.try_lstat():
                stack.enter_context(open_transaction(context, path)).create_directories(path.parent)
        if command == "termux-telephony-call":
            stack.enter_context(limit_sending(context, "calls", "", allow_repeat=True))
        output = execute_termux_call(call, stdin, timeout)
    return build_termux_result(context, output, offset, match)


# ==== Transports ==================================================================================

STATELESS_VERSION = "2026-07-28"
SESSION_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26")
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
IMPLEMENTATION = {"name": "sully", "version": VERSION}
CANCELLED_METHOD = "notifications/cancelled"
PROGRESS_METHOD = "notifications/progress"
ROUTING_NAME_KEYS = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
UNKNOWN_SESSION_STATUSES = (400, 404)
PLAIN_HEADER_VALUE_PATTERN = r"(?!=\?base64\?)([!-~]([ -~]*[!-~])?)?"
MESSAGE_START = re.compile(rb'\{\s*"(jsonrpc|id|result|error|method|params)"\s*:')
NON_FINITE_SUBSTITUTES = {"Infinity": sys.float_info.max, "-Infinity": -sys.float_info.max}
UPSTREAM_DECODER = json.JSONDecoder(
    parse_float=parse_finite_number, parse_constant=NON_FINITE_SUBSTITUTES.get
)
MIN_RETRY_DELAY = 0.1
OVERSIZE_MESSAGE = "The response exceeds 4 MiB. Request less, for example with a smaller limit."

ProgressCallback = Callable[[Json], None] | None


def build_message(**fields: object) -> Json:
    return drop_none(jsonrpc="2.0", **fields)


def add_stateless_meta(params: Json, capabilities: Json) -> Json:
    meta = {VERSION_KEY: STATELESS_VERSION, CAPABILITIES_KEY: capabilities}
    return params | {"_meta": meta | {"io.modelcontextprotocol/clientInfo": IMPLEMENTATION}}


def get_routing_values(message: Any) -> Json:
    """Return the values that a stateless request must repeat in its headers."""
    version = get_field(message, "params", "_meta", VERSION_KEY)
    if not version:
        return {}
    values = {"mcp-protocol-version": version, "mcp-method": message.get("method")}
    if name_key := ROUTING_NAME_KEYS.get(str(message.get("method"))):
        values["mcp-name"] = message["params"].get(name_key)
    return values


def encode_routing_headers(values: Json) -> Headers:
    headers = {}
    for name, value in drop_none(**values).items():
        text = value if type(value) is str else format_json(value)
        if not re.fullmatch(PLAIN_HEADER_VALUE_PATTERN, text):
            text = f"=?base64?{base64.b64encode(text.encode(errors='replace')).decode()}?="
        headers[name] = text
    return headers


def split_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Split at LF, CRLF or CR. An oversized line is truncated, but remains oversized."""
    line = bytearray()
    follows_cr = False
    for chunk in chunks:
        for part in chunk.splitlines(keepends=True):
            is_split_crlf = follows_cr and part == b"\n"
            follows_cr = part.endswith(b"\r")
            if len(line) <= MAX_RESPONSE_SIZE:
                line += part.rstrip(b"\r\n")
            if part.endswith((b"\r", b"\n")) and not is_split_crlf:
                yield bytes(line).removeprefix(codecs.BOM_UTF8)
                line.clear()
    if line:
        yield bytes(line)


def parse_event_stream(chunks: Iterable[bytes], stream_fields: Headers) -> Iterator[bytes]:
    """Yield the data of each event, and store the latest `id` and `retry` in `stream_fields`."""
    data = bytearray()
    event_id = stream_fields.get("id", "")
    for line in split_lines(chunks):
        if line.startswith(b"data:"):
            data += line.removeprefix(b"data:").removeprefix(b" ") + b"\n"
        elif match := re.fullmatch(rb"id: ?([ -~]{0,1000})", line):
            event_id = match[1].decode()
        elif match := re.fullmatch(rb"retry: ?([0-9]{1,9})", line):
            stream_fields["retry"] = match[1].decode()
        elif not line:
            stream_fields["id"] = event_id  # only now, so that a truncated event is sent again
            if data.strip():
                yield bytes(data[:-1])
            data.clear()
        if max(len(data), len(line)) > MAX_RESPONSE_SIZE:
            raise GatewayError(OVERSIZE_MESSAGE)


def is_event_stream(response: HttpResponse) -> bool:
    return response.headers.get_content_type() == "text/event-stream"


def read_messages(response: HttpResponse, stream_fields: Headers | None = None) -> Iterator[bytes]:
    if is_event_stream(response):
        chunks = iter(partial(response.read1, BLOCK_SIZE), b"")
        yield from parse_event_stream(chunks, {} if stream_fields is None else stream_fields)
        return
    body = response.read(MAX_RESPONSE_SIZE + 1)
    if len(body) > MAX_RESPONSE_SIZE:
        raise GatewayError(OVERSIZE_MESSAGE)
    if response.length:  # the body is truncated
        raise ConnectionError
    yield body


def read_first_message(response: HttpResponse) -> Json:
    return get_object(try_parse_json(next(read_messages(response), b"")))


def parse_rpc_error(error: Any, status: int = 200) -> RpcError:
    code = get_field(error, "code")
    message = str(get_field(error, "message") or f"HTTP {status}")
    return RpcError(
        code if type(code) is int else INTERNAL_ERROR, message, data=get_field(error, "data")
    )


class UpstreamRequest(NamedTuple):
    message: Json
    timeout: float
    headers: Headers
    on_progress: ProgressCallback

    def create_timeout_error(self) -> OutcomeUnknownError:
        hint = f"Its `timeout` is {self.timeout} s."
        return OutcomeUnknownError(f"No response came in time: the outcome is unknown. {hint}")


class Transport(ABC):
    def __init__(self, on_lists_changed: Callable[[], None]) -> None:
        self.on_lists_changed = on_lists_changed
        self.session_headers: Headers = {}  # only HTTP sends them
        self.exit_reason: Future[str] = Future()  # set if the upstream's process has exited

    @abstractmethod
    def send_request(self, token: CancellationToken, request: UpstreamRequest) -> Json:
        """Send a request once, and return the response."""

    @abstractmethod
    def send_message(self, message: Json, wait: bool = False) -> None:
        """Send a message that has no response, ignoring errors."""

    @abstractmethod
    def close(self) -> None: ...

    def handle_server_message(self, message: Json, on_progress: ProgressCallback) -> None:
        match message:
            case {"id": request_id, "method": "ping"}:
                self.send_message(build_message(id=request_id, result={}))
            case {"id": request_id}:
                error = RpcError(METHOD_NOT_FOUND, "This gateway does not relay that request.")
                self.send_message(build_rpc_error(error, request_id))
            case {"method": "notifications/progress", "params": dict(params)} if on_progress:
                on_progress(params)
            case {"method": str(method)} if method.endswith("/list_changed"):
                self.on_lists_changed()


class HttpTransport(Transport):
    """Each message has its own connection, so a failure to connect proves that it was not sent."""

    def __init__(self, endpoint: UpstreamEndpoint, on_lists_changed: Callable[[], None]) -> None:
        super().__init__(on_lists_changed)
        self.endpoint = endpoint

    def send_request(self, token: CancellationToken, request: UpstreamRequest) -> Json:
        message, timeout, extra_headers, on_progress = request
        headers = self.session_headers | encode_routing_headers(get_routing_values(message))
        http_request = HttpRequest("POST", headers | extra_headers, encode_json(message), timeout)
        deadline = time.monotonic() + timeout
        stream_fields: Headers = {}
        exchange = self.endpoint.send_request(token, http_request)
        with suppress(OutcomeUnknownError), exchange as response:
            self.check_status(response, message["method"])
            if message["method"] == "initialize" and "mcp-session-id" in response.headers:
                self.session_headers = {"mcp-session-id": response.headers["mcp-session-id"]}
            return self.read_response(response, on_progress, stream_fields)
        can_resume = stream_fields.get("id") and not get_routing_values(message)  # in a session
        if can_resume and (
            reply := self.resume_stream(token, stream_fields, on_progress, deadline)
        ):
            return reply
        if time.monotonic() >= deadline:
            raise request.create_timeout_error()
        raise OutcomeUnknownError("The connection closed early: the outcome is unknown.")

    def resume_stream(
        self,
        token: CancellationToken,
        stream_fields: Headers,
        on_progress: ProgressCallback,
        deadline: float,
    ) -> Json | None:
        """Reopen a stream after its `retry`, for as long as the server accepts that."""
        is_open = True
        while is_open:
            is_open = False
            delay = max(int(stream_fields.get("retry", 1000)) / 1000, MIN_RETRY_DELAY)
            token.wait_for_future(Future(), min(delay, deadline - time.monotonic()))
            if (timeout := deadline - time.monotonic()) <= 0:
                break
            headers = self.session_headers | drop_falsy(
                **{"last-event-id": stream_fields.get("id")}
            )
            exchange = self.endpoint.send_request(token, HttpRequest("GET", headers, b"", timeout))
            with suppress(NotSentError, OutcomeUnknownError), exchange as response:
                if is_open := is_event_stream(response):
                    return self.read_response(response, on_progress, stream_fields)
        return None

    def check_status(self, response: HttpResponse, method: str) -> None:
        status = response.status
        if method == "initialize" and status in (404, 405):
            cause = "Its url is wrong, or is for the legacy SSE transport, which is not supported"
            raise GatewayError(f"It returned HTTP {status}. {cause}. Try /mcp in place of /sse.")
        if 300 <= status < 400:
            location = response.headers.get("location", "").partition("?")[0][:500]
            raise GatewayError(
                f"It returned HTTP {status}, a redirect to {location!r}. Check its url."
            )
        if status in (401, 403) or status >= 500:
            raise GatewayError(f"It returned HTTP {status}. Check its url and headers.")
        if status >= 400:
            error = parse_rpc_error(read_first_message(response).get("error"), status)
            if status in UNKNOWN_SESSION_STATUSES and self.is_session_lost():
                raise NotSentError(f"It has lost our session: {error}")
            raise error

    def is_session_lost(self) -> bool:
        """Return whether the server also rejects a ping, as it does after its restart."""
        ping = encode_json(build_message(id="ping", method="ping"))
        request = HttpRequest("POST", self.session_headers, ping, KILL_GRACE_PERIOD)
        if "mcp-session-id" in self.session_headers:
            with (
                suppress(GatewayError),
                self.endpoint.send_request(CancellationToken(), request) as response,
            ):
                code = get_field(read_first_message(response), "error", "code")
                return response.status in UNKNOWN_SESSION_STATUSES and code != METHOD_NOT_FOUND
        return False

    def read_response(
        self, response: HttpResponse, on_progress: ProgressCallback, stream_fields: Headers
    ) -> Json:
        for data in read_messages(response, stream_fields):
            message = get_object(try_parse_json(data, UPSTREAM_DECODER))
            if "method" in message:
                self.handle_server_message(message, on_progress)
            elif data.lstrip().startswith(b"{") or not is_event_stream(response):  # no keep-alive
                return message
        raise ConnectionError

    def send_message(self, message: Json, wait: bool = False) -> None:
        thread = run_in_thread(self.send_unchecked, "POST", encode_json(message))
        if wait:
            thread.join()

    def send_unchecked(self, method: str, body: bytes) -> None:
        request = HttpRequest(method, self.session_headers, body, KILL_GRACE_PERIOD)
        with suppress(GatewayError), self.endpoint.send_request(CancellationToken(), request):
            pass

    def read_notifications(self, token: CancellationToken) -> None:
        stream_fields: Headers = {}
        exchange = self.endpoint.send_request(token, HttpRequest("GET", self.session_headers))
        with suppress(OutcomeUnknownError), exchange as response:
            self.read_response(response, None, stream_fields)
        if "retry" in stream_fields:
            self.resume_stream(token, stream_fields, None, math.inf)

    def close(self) -> None:
        if "mcp-session-id" in self.session_headers:
            self.send_unchecked("DELETE", b"")


class StdioTransport(Transport):
    def __init__(
        self, program: Program, stderr: bytearray, on_lists_changed: Callable[[], None]
    ) -> None:
        super().__init__(on_lists_changed)
        self.stderr = stderr
        self.lock = threading.RLock()  # guards `pending`, so that no progress follows a response
        self.pending: dict[int, tuple[Future[Json], ProgressCallback]] = {}
        self.sent_messages: deque[bytes] = deque(maxlen=8)  # to recognize them in the child's logs
        with self.lock:  # the reader needs `self.process`
            self.process = Process(program, None, self.read_stdout, self.read_stderr)
        self.process.exited.add_done_callback(self.handle_exit)

    def send_request(self, token: CancellationToken, request: UpstreamRequest) -> Json:
        future: Future[Json] = Future()
        self.pending[request.message["id"]] = (future, request.on_progress)
        try:
            token.raise_if_cancelled()
            self.process.send_input(encode_json(request.message) + b"\n")
            if not token.wait_for_future(future, request.timeout):
                raise request.create_timeout_error()
            return future.result()
        finally:
            with self.lock:
                self.pending.pop(request.message["id"], None)

    def send_message(self, message: Json, wait: bool = False) -> None:
        data = encode_json(message)
        self.sent_messages.append(data)
        with suppress(GatewayError):
            self.process.send_input(data + b"\n")

    def read_stderr(self, chunks: Iterator[bytes]) -> None:
        for chunk in chunks:
            self.stderr[:] = (self.stderr + chunk)[-8 * KIB :]

    def read_stdout(self, chunks: Iterator[bytes]) -> None:
        for line in split_lines(chunks):
            if len(line) > MAX_RESPONSE_SIZE:
                self.fail_pending(OVERSIZE_MESSAGE)
                continue
            message = get_object(try_parse_json(line, UPSTREAM_DECODER)) or self.find_message(line)
            if message.keys() & {"jsonrpc", "result", "error"}:
                self.route_message(message)

    def find_message(self, line: bytes) -> Json:
        """Find a message after log text without a newline, unless the log quotes one of ours."""
        for match in itertools.islice(MESSAGE_START.finditer(line), 8):
            data = line[match.start() :].strip()
            if message := get_object(try_parse_json(data, UPSTREAM_DECODER)):
                is_ours = message.keys() >= {"method", "id"} or data in self.sent_messages
                return {} if is_ours else message
        if MESSAGE_START.match(line):
            self.fail_pending("A response is not valid JSON.")  # it may be that of any request
        return {}

    def route_message(self, message: Json) -> None:
        is_response = message.get("method") is None
        key = message.get("id") if is_response else get_field(message, "params", "progressToken")
        with self.lock:
            future, on_progress = self.pending.get(key if type(key) is int else 0, (None, None))
            if not is_response:
                self.handle_server_message(message, on_progress)
            elif future and not future.done():
                future.set_result(message)

    def fail_pending(self, reason: str) -> None:
        with self.lock:
            for future, _ in self.pending.copy().values():
                if not future.done():
                    future.set_exception(GatewayError(f"{reason} The outcome is unknown."))

    def handle_exit(self, _: object) -> None:
        self.process.terminate()
        reason = f"It exited with code {self.process.exit_code}."
        self.exit_reason.set_result(reason)
        self.fail_pending(reason)

    def close(self) -> None:
        self.process.close_input()
        if not CancellationToken().wait_for_future(self.exit_reason, KILL_GRACE_PERIOD / 4):
            self.process.terminate()


# ==== MCP client ==================================================================================
# Strict clients and model providers reject a whole list for one malformed entry. So an entry with
# an invalid required field is excluded, and any other invalid field is dropped.

DEFAULT_UPSTREAM_TIMEOUT = 60
START_TIMEOUT = 300  # a cold `npx` on a phone
VERSION_PROBE_TIMEOUT = 3  # an older child may never respond to `server/discover`
MIN_STREAM_LIFETIME = 10  # a notification stream that ends sooner is not reopened
MAX_LIST_PAGES = 100
LIST_CAPABILITIES = ("tools", "prompts", "resources")
UNION_KEYWORDS = ("oneOf", "anyOf", "allOf")


class McpClient:
    def __init__(self, transport: Transport, timeout: int) -> None:
        self.transport = transport
        self.timeout = timeout
        self.is_child = isinstance(transport, StdioTransport)
        self.request_ids = itertools.count(1)
        self.listener_token = CancellationToken()
        self.version: str | None = None  # these two are set by `negotiate_version`
        self.server_info: Json = {}

    def send_request(
        self,
        token: CancellationToken,
        method: str,
        params: Json,
        timeout: float = 0,
        headers: Headers | None = None,
        on_progress: ProgressCallback = None,
    ) -> Json:
        """Send a request once, and return its result. The upstream is told if it is abandoned."""
        request_id = next(self.request_ids)
        is_stateless = self.version == STATELESS_VERSION
        if is_stateless and "_meta" not in params:
            params = add_stateless_meta(params, {})
        if on_progress:
            params = params | {"_meta": params.get("_meta", {}) | {"progressToken": request_id}}
        message = build_message(id=request_id, method=method, params=params)
        request = UpstreamRequest(message, timeout or self.timeout, headers or {}, on_progress)
        try:
            response = self.transport.send_request(token, request)
        except RpcError as error:
            if is_stateless and error.rpc_code in (HEADER_MISMATCH, UNSUPPORTED_VERSION):
                raise NotSentError(str(error)) from None  # its tools or its version have changed
            raise
        except OutcomeUnknownError, CancelledError:
            if self.version and (self.is_child or not is_stateless):  # else disconnecting cancels
                params = {"requestId": request_id}
                self.transport.send_message(build_message(method=CANCELLED_METHOD, params=params))
            raise
        match response:
            case {"error": error_object} if error_object is not None:
                raise parse_rpc_error(error_object)
            case {"id": response_id, "result": dict(result)} if response_id == request_id:
                return result
        raise GatewayError("Its response is malformed, so the outcome is unknown.")

    def discover_server(self, token: CancellationToken, may_retry: bool = True) -> bool:
        """Return whether the upstream is stateless. Any error or timeout means that it is not."""
        timeout = VERSION_PROBE_TIMEOUT if self.is_child else 0
        try:
            result = self.send_request(
                token, "server/discover", add_stateless_meta({}, {}), timeout
            )
        except GatewayError as error:
            data = error.data if isinstance(error, RpcError) else None
            is_supported = STATELESS_VERSION in str(get_field(data, "supported"))
            return is_supported and may_retry and self.discover_server(token, may_retry=False)
        if STATELESS_VERSION in str(result.get("supportedVersions")):
            self.version = STATELESS_VERSION
            self.server_info = result
        return bool(self.version)

    def initialize_session(self, token: CancellationToken) -> None:
        params = {
            "protocolVersion": SESSION_VERSIONS[0],
            "capabilities": {},
            "clientInfo": IMPLEMENTATION,
        }
        try:
            result = self.send_request(token, "initialize", params, START_TIMEOUT * self.is_child)
        except RpcError as error:  # a slow child may have accepted the probe after its timeout
            if error.rpc_code == UNSUPPORTED_VERSION and self.discover_server(token):
                return
            raise
        if result.get("protocolVersion") not in (*SESSION_VERSIONS, "2024-11-05"):
            raise GatewayError("It supports no version of MCP that this gateway knows.")
        self.version = result["protocolVersion"]
        self.transport.session_headers["mcp-protocol-version"] = result["protocolVersion"]
        self.server_info = result
        self.transport.send_message(build_message(method="notifications/initialized"), wait=True)

    def negotiate_version(self, token: CancellationToken, may_probe: bool) -> None:
        if not (may_probe and self.discover_server(token)):
            self.initialize_session(token)
        capabilities = get_object(self.server_info, "capabilities")
        if any(get_field(capabilities, name, "listChanged") for name in LIST_CAPABILITIES):
            run_in_thread(self.listen_for_changes)

    def listen_for_changes(self) -> None:
        """A child with sessions needs no stream: it sends its notifications unasked."""
        params = {"notifications": {f"{name}ListChanged": True for name in LIST_CAPABILITIES}}
        start_time = -math.inf
        while time.monotonic() - start_time > MIN_STREAM_LIFETIME:
            start_time = time.monotonic()
            with suppress(GatewayError, CancelledError):
                if self.version == STATELESS_VERSION:
                    self.send_request(
                        self.listener_token, "subscriptions/listen", params, NO_TIMEOUT
                    )
                elif isinstance(self.transport, HttpTransport):
                    self.transport.read_notifications(self.listener_token)

    def fetch_pages(self, token: CancellationToken, method: str, key: str) -> list[Any]:
        items: list[Any] = []
        cursors: list[object] = [None]
        size = 0
        while len(cursors) <= MAX_LIST_PAGES and size < MAX_RESPONSE_SIZE:
            page = self.send_request(token, method, drop_none(cursor=cursors[-1]))
            if type(page.get(key) or []) is not list:
                raise GatewayError(f"Its response to {method} is malformed.")
            items += page.get(key) or []
            if page.get("nextCursor") in cursors:
                break
            cursors.append(page["nextCursor"])
            size += len(encode_json(page))
        return items

    def close(self) -> None:
        self.listener_token.cancel()
        self.transport.close()


class Icon(TypedDict, total=False):
    src: Required[str]
    mimeType: str
    sizes: list[str]
    theme: Literal["light", "dark"]


class ObjectSchema(TypedDict, total=False):
    properties: dict[str, dict]  # type: ignore[type-arg]
    required: list[str]


class InputSchema(ObjectSchema):
    type: Literal["object"]


class ToolExecution(TypedDict, total=False):
    taskSupport: Literal["forbidden", "optional", "required"]


class Annotations(TypedDict, total=False):
    title: str
    audience: list[Literal["user", "assistant"]]
    priority: Annotated[float, constrain_range(0, 1)]
    lastModified: Annotated[
        str, constrain_pattern(r"[\d-]{10}T[\d:.]{8,}(Z|[+-]\d\d:\d\d)", "a time")
    ]


class PromptArgument(TypedDict, total=False):
    name: Required[str]
    description: str
    required: bool


class ListItem(TypedDict, total=False):
    """The fields of a tool, a prompt, a resource or a resource template."""

    name: str
    inputSchema: InputSchema
    arguments: list[PromptArgument]
    uri: Annotated[str, constrain_pattern(r"[A-Za-z][\w+.-]*:.*", "a URI")]
    uriTemplate: str
    title: str
    description: str
    icons: list[Icon]
    outputSchema: ObjectSchema
    execution: ToolExecution
    annotations: Annotations
    mimeType: str
    size: Annotated[int, constrain_range(0)]
    _meta: dict  # type: ignore[type-arg]


LIST_ITEM_SCHEMAS = build_schema(ListItem)["properties"]
ESSENTIAL_ITEM_KEYS = ("name", "inputSchema", "arguments", "uri", "uriTemplate")


class ListKind(NamedTuple):
    method: str
    key: str  # of the list in the result
    capability: str
    id_key: str


TOOL_LIST = ListKind("tools/list", "tools", "tools", "name")
PROMPT_LIST = ListKind("prompts/list", "prompts", "prompts", "name")
RESOURCE_LIST = ListKind("resources/list", "resources", "resources", "uri")
TEMPLATE_LIST = ListKind(
    "resources/templates/list", "resourceTemplates", "resources", "uriTemplate"
)
LIST_KINDS = (TOOL_LIST, PROMPT_LIST, RESOURCE_LIST, TEMPLATE_LIST)


class ServerLists(NamedTuple):
    items: dict[str, dict[str, Json]]  # by `ListKind.key` and id
    malformed_tools: dict[str, str]  # with the reason
    instructions: str


def find_mirrored_arguments(schema: Any, value: Any) -> Json:
    """Map the header of each valid `x-mcp-header` in `schema` to its part of `value`."""
    headers = {}
    match schema:
        case {"x-mcp-header": str(name), "type": "string" | "integer" | "boolean"}:
            if re.fullmatch(HEADER_NAME_PATTERN, name):
                headers[f"mcp-param-{name.lower()}"] = value
    for key, property_schema in get_object(schema, "properties").items():
        headers |= find_mirrored_arguments(property_schema, get_field(value, key))
    return headers


def resolve_reference(schema: Any, reference: str) -> Any:
    return get_field({"#": schema}, *reference.split("/")[:3])


def flatten_input_schema(schema: Json) -> Json:
    """Remove what model providers reject: a union at the root, and a boolean as a property.

    The result may accept more than the original, which the upstream still enforces.
    """
    variants: dict[str, list[Any]] = defaultdict(list)
    unions = [schema[keyword] for keyword in UNION_KEYWORDS if type(schema.get(keyword)) is list]
    for branch in itertools.chain([pick_keys(schema, ["$ref"])], *unions):
        target = resolve_reference(schema, str(get_field(branch, "$ref"))) or branch
        for name, variant in get_object(target, "properties").items():
            if variant not in variants[name]:
                variants[name].append(variant)
    properties = {name: v[0] if len(v) == 1 else {"anyOf": v} for name, v in variants.items()}
    properties |= get_object(schema, "properties")
    for name, property_schema in properties.items():
        if type(property_schema) is bool:
            properties[name] = {} if property_schema else {"not": {}}
    flat_schema = omit_keys(schema, [*UNION_KEYWORDS, "$ref", "not", "enum"])
    return {"type": "object"} | flat_schema | drop_falsy(properties=properties)


def add_array_items(schema: Any) -> None:
    """Give each array an `items` that accepts anything, because Gemini rejects one without."""
    if type(schema) is list:
        for branch in schema:
            add_array_items(branch)
    elif type(schema) is dict:
        if list in get_allowed_types(pick_keys(schema, ["type"])):
            schema.setdefault("items", {})
        for key in ("properties", "$defs", "definitions"):
            add_array_items(list(get_object(schema, key).values()))
        for key in (*UNION_KEYWORDS, "items", "prefixItems", "additionalProperties"):
            add_array_items(schema.get(key))


def normalize_item(kind: ListKind, raw_item: Json) -> Json:
    """Drop the invalid optional fields of a list item. Raise ValidationError if it is unusable."""
    item = dict(raw_item)
    if kind is TOOL_LIST and type(item.get("inputSchema", {})) is dict:
        item["inputSchema"] = flatten_input_schema(get_object(item, "inputSchema"))
        add_array_items(item["inputSchema"])
    hints = get_object(item, "annotations")
    for key in [key for key in hints if key.endswith("Hint") and type(hints[key]) is not bool]:
        del hints[key]
    required_keys = {"name", kind.id_key}
    for key in LIST_ITEM_SCHEMAS.keys() & {*item, *required_keys}:
        try:
            item[key] = validate_value(
                LIST_ITEM_SCHEMAS[key], item.get(key), key, allow_unknown=True
            )
        except ValidationError:
            is_omitted = item.pop(key, None) is None and key == "arguments"
            if key in ESSENTIAL_ITEM_KEYS and not is_omitted:
                raise

    header_count = format_json(raw_item.get("inputSchema")).count('"x-mcp-header":')
    if len(find_mirrored_arguments(raw_item.get("inputSchema"), None)) != header_count:
        raise ValidationError("An x-mcp-header is invalid, repeated or misplaced.")
    output_schema = item.get("outputSchema")
    for reference in re.findall(r'"\$ref":"(#/[^"%~]*|[^#"][^"]*)"', format_json(output_schema)):
        if resolve_reference(output_schema, reference) is None:  # a client would fail or fetch it
            item.pop("outputSchema", None)
    return item


def fetch_raw_items(client: McpClient, token: CancellationToken, kind: ListKind) -> list[Any]:
    """A server that declares no capability at all is still asked for tools."""
    capabilities = get_object(client.server_info, "capabilities")
    is_declared = kind.capability in capabilities
    if not is_declared and (capabilities or kind is not TOOL_LIST):
        return []
    try:
        return client.fetch_pages(token, kind.method, kind.key)
    except GatewayError as error:
        if kind is TOOL_LIST and (is_declared or not isinstance(error, RpcError)):
            raise
        return []  # many servers declare resources, but do not implement templates


def fetch_lists(client: McpClient, token: CancellationToken, entry: Json) -> ServerLists:
    instructions = client.server_info.get("instructions")
    items: dict[str, dict[str, Json]] = {kind.key: {} for kind in LIST_KINDS}
    malformed_tools = {}
    for kind in LIST_KINDS if entry.get("resources") else [TOOL_LIST]:
        for raw_item in fetch_raw_items(client, token, kind):
            item_id = get_field(raw_item, kind.id_key)
            try:
                items[kind.key][item_id] = normalize_item(kind, get_object(raw_item))
            except ValidationError as error:
                if kind is TOOL_LIST and type(item_id) is str:
                    malformed_tools[item_id] = str(error)
    return ServerLists(items, malformed_tools, instructions if type(instructions) is str else "")


# ==== Upstreams ===================================================================================
# A call is sent a second time only by `Upstream.forward_request`, and only after NotSentError: no
# connection was made, the child had exited, or the server rejected the routing headers or the
# session. After any other failure the call may have run, so it is never repeated.

DEFAULT_IDLE_TIMEOUT = 900
MAX_IDLE_CHILDREN = 12  # Android kills the gateway when all apps together have 32 children
MAX_STARTING_CHILDREN = 8  # of those that start only to be listed
MAX_BACKOFF = 60
MAX_LISTING_ATTEMPTS = 3  # after which a listing no longer starts a failing child
LISTING_TIMEOUT = 20  # how long a listing waits for an upstream's first lists
RELISTING_TIMEOUT = 1  # and for newer ones
RELISTING_DELAY = 0.5  # after a list_changed notification
LIST_LIFETIME = 60
MAX_CACHED_URIS = 1000
MAX_EXPOSED_NAME_LENGTH = 52  # clients prepend `mcp__sully__`, and providers accept 64
SERVER_KEYS = ("command", "args", "env", "cwd", "url", "headers")  # they identify the server
ROUND_TRIP_KEYS = ("inputResponses", "requestState")
RELAYED_CAPABILITIES = ("elicitation", "sampling", "roots")
RESULT_LIST_KEYS = {
    "tools/call": "content",
    "prompts/get": "messages",
    "resources/read": "contents",
}
ROUND_TRIP_MESSAGE = f"It needs input, which is relayed only if both ends use {STATELESS_VERSION}."


class UpstreamState(Enum):
    IDLE = auto()  # not connected
    QUEUED = auto()  # waiting for fewer than MAX_STARTING_CHILDREN to be STARTING
    STARTING = auto()  # connecting, and fetching its lists
    READY = auto()
    RELISTING = auto()  # connected, and fetching its lists again


def get_name_prefix(upstream_id: str, entry: Json) -> str:
    return str(entry.get("prefix", f"{upstream_id}__"))


def build_hashed_name(upstream_id: str, name: str) -> str:
    """Return a valid name, unique to the upstream, for a `name` that is invalid or taken."""
    valid_name = re.sub("^(?![A-Za-z])", "mcp_", re.sub("[^A-Za-z0-9_-]", "_", name))
    return f"{valid_name[: MAX_EXPOSED_NAME_LENGTH - 9]}_{compute_hmac(upstream_id, name)[:8]}"


def check_input_request(request: Any, capabilities: Json) -> None:
    """Reject a request for a kind of input that the client has not declared."""
    name = str(get_field(request, "method")).partition("/")[0]
    mode = str(get_field(request, "params", "mode") or "form")
    has_mode = name != "elicitation" or mode in (get_object(capabilities, name) or ["form"])
    if name not in capabilities or not has_mode:
        data: Json = {"requiredCapabilities": {name: {} if has_mode else {mode: {}}}}
        raise RpcError(MISSING_CAPABILITY, f"It needs the capability {name[:40]!r}.", 400, data)


def check_upstream_result(method: str, result: Json, capabilities: Json | None) -> Json:
    """`capabilities` is None if requests for input cannot be relayed."""
    result_type = result.get("resultType", "complete")
    if result_type == "input_required":
        if capabilities is None:
            raise GatewayError(ROUND_TRIP_MESSAGE)
        for request in get_object(result, "inputRequests").values():
            check_input_request(request, capabilities)
        return result
    if "structuredContent" in result and not result.get("content"):
        result["content"] = [build_text_block(format_json(result["structuredContent"]))]
    if method in RESULT_LIST_KEYS:
        parts = result.get(RESULT_LIST_KEYS[method])
        is_valid = type(parts) is list and all(type(part) is dict for part in parts)
    else:
        is_valid = type(get_field(result, "completion", "values")) is list
    if result_type != "complete" or not is_valid:
        raise GatewayError("Its result is malformed, though the call has probably run.")
    return result


def translate_rpc_error(error: RpcError, is_stateless: bool, relays_input: bool) -> GatewayError:
    """Replace the error codes that a client would attribute to the gateway itself."""
    code = error.rpc_code
    if code == MISSING_CAPABILITY:
        error.status = 400
        return error if relays_input else GatewayError(ROUND_TRIP_MESSAGE)
    if code == RESOURCE_NOT_FOUND:
        error.rpc_code = INVALID_PARAMS if is_stateless else code
    elif -32099 <= code <= -32000:
        error.rpc_code = INTERNAL_ERROR
    return error


class UpstreamPool:
    def __init__(self, policy: Policy, own_port: int, on_lists_updated: Callable[[], None]) -> None:
        self.policy = policy
        self.own_port = own_port
        self.on_lists_updated = on_lists_updated
        self.condition = threading.Condition()  # guards the state and client of every upstream
        self.upstreams: dict[str, Upstream] = {}  # replaced, never modified

    def list_children(self, state: UpstreamState) -> list[Upstream]:
        return [u for u in self.upstreams.values() if u.is_child and u.state is state]

    def stop_excess_children(self) -> None:
        with self.condition:
            idle = [u for u in self.list_children(UpstreamState.READY) if not u.slots.queue]
            stoppable = sorted((u for u in idle if u.idle_timeout), key=lambda u: u.last_use_time)
            for upstream in stoppable[: max(len(idle) - MAX_IDLE_CHILDREN, 0)]:
                upstream.disconnect_client(upstream.client)


class Upstream:
    """Another MCP server: its cached lists, and one client that all calls share."""

    def __init__(self, pool: UpstreamPool, upstream_id: str, entry: Json) -> None:
        self.pool = pool
        self.id = upstream_id
        self.entry = entry
        self.scope = f"upstream:{upstream_id}"
        self.prefix = get_name_prefix(upstream_id, entry)
        self.secrets = find_secrets(entry)
        self.is_child = "command" in entry
        self.timeout = entry.get("timeout", DEFAULT_UPSTREAM_TIMEOUT)
        self.idle_timeout = entry.get("idleTimeout", DEFAULT_IDLE_TIMEOUT)
        self.slots = CancellableSemaphore("It", pool.policy.file_slots.capacity)
        self.token = CancellationToken()  # cancelled by `close`
        self.linked_uris: deque[object] = deque(maxlen=MAX_CACHED_URIS)  # from its results

        self.state = UpstreamState.IDLE
        self.client: McpClient | None = None
        self.idle_timer: threading.Timer | None = None
        self.last_use_time = -math.inf
        self.update_time = -math.inf  # when the last update started
        self.has_stale_lists = False
        self.error = ""
        self.stderr = bytearray()
        self.failure_count = 0
        self.retry_time = 0.0

        self.lists: ServerLists | None = None
        self.exposed_tools: dict[str, Json] = {}  # by the upstream's own names
        self.excluded_tools: dict[str, str] = {}  # with the reason
        self.unknown_tools: list[str] = []  # the names in allowedTools that match no tool
        self.cache_file = LISTS_DIR / f"{upstream_id}.json"
        self.cache_key = compute_hmac(
            VERSION, format_json(pick_keys(entry, [*SERVER_KEYS, "resources"]))
        )
        with skip_if_corrupt(self.cache_file):
            self.load_cached_lists()

    @property
    def is_updating(self) -> bool:
        return self.state not in (UpstreamState.IDLE, UpstreamState.READY)

    def load_cached_lists(self) -> None:
        cached = get_object(parse_json(self.cache_file.read_bytes() or "{}"))
        if cached.get("server") == self.cache_key:
            if cached.get("checksum") != zlib.crc32(encode_json(cached.get("lists"))):
                raise ValueError("the checksum does not match")
            self.apply_lists(ServerLists(*cached["lists"]))

    def apply_lists(self, lists: ServerLists) -> None:
        tools = lists.items[TOOL_LIST.key]
        own_names = {}  # by each spelling that allowedTools may use
        for name in [*tools, *lists.malformed_tools]:
            own_names[build_hashed_name(self.id, self.prefix + name)] = name
            own_names.setdefault(self.prefix + name, name)
            own_names[name] = name
        allowed_spellings = self.entry.get("allowedTools", ())
        allowed_names = set(map(own_names.get, allowed_spellings))
        reasons = {
            name: find_exclusion_reason(self.entry, listing, name in allowed_names)
            for name, listing in tools.items()
        }
        self.excluded_tools = lists.malformed_tools | drop_none(**reasons)
        self.exposed_tools = omit_keys(tools, self.excluded_tools)
        self.unknown_tools = sorted(allowed_spellings - own_names.keys())
        self.lists = lists

    def get_items(self, kind: ListKind) -> dict[str, Json]:
        if kind is TOOL_LIST:
            return self.exposed_tools
        return self.lists.items[kind.key] if self.lists else {}

    def request_update(self, may_start: bool = False) -> None:
        """Start a thread that connects if necessary and fetches the lists, if that is due."""
        with self.pool.condition:
            now = time.monotonic()
            is_stale = self.has_stale_lists or now > self.update_time + LIST_LIFETIME
            if self.state is UpstreamState.READY and is_stale:
                next_state = UpstreamState.RELISTING
            elif self.state is UpstreamState.IDLE and may_start and now >= self.retry_time:
                next_state = UpstreamState.QUEUED
            else:
                return
            run_in_thread(self.run_update)
            self.state = next_state
            self.update_time = now
            self.has_stale_lists = False

    def wait_for_update(self, token: CancellationToken, timeout: float) -> None:
        """Wait until `timeout` after the start of the update, if one is running."""
        if self.is_updating:
            notify_waiters(self.pool.condition)  # a call lets a QUEUED upstream start at once
            timeout += self.update_time - time.monotonic()
            token.wait_until(self.pool.condition, lambda: not self.is_updating, timeout)

    def mark_lists_stale(self) -> None:
        if not self.has_stale_lists:
            self.has_stale_lists = True
            start_timer(RELISTING_DELAY, self.request_update)

    def run_update(self) -> None:
        error = ""
        try:
            self.store_lists(self.connect_and_fetch())
        except CancelledError:
            error = "It was changed or removed."
        except Exception as exception:
            error = str(convert_exception(exception))
        if (client := self.client) and (self.token.error or self.last_use_time == -math.inf):
            self.client = None
            client.close()  # it was started only to be listed
        with self.pool.condition:
            self.error = error
            self.state = UpstreamState.READY if self.client else UpstreamState.IDLE
            if self.client:
                self.stop_if_idle()
                if self.has_stale_lists:
                    start_timer(RELISTING_DELAY, self.request_update)
            elif error:
                self.record_failure(error)
            elif self.slots.queue:  # a call arrived during the close
                self.request_update(may_start=True)
            self.pool.condition.notify_all()

    def connect_and_fetch(self) -> ServerLists:
        def can_start() -> bool:
            starting_count = len(self.pool.list_children(UpstreamState.STARTING))
            return (
                not self.is_child
                or bool(self.slots.queue)
                or starting_count < MAX_STARTING_CHILDREN
            )

        if client := self.client:
            with suppress(NotSentError):  # any other failure keeps a child, which may hold state
                return fetch_lists(client, self.token, self.entry)
            self.disconnect_client(client)
        with self.pool.condition:
            self.token.wait_until(self.pool.condition, can_start, NO_TIMEOUT)
            self.state = UpstreamState.STARTING
        client = self.connect_client(may_probe=True)
        with ExitStack() as rollback:
            rollback.callback(client.close)
            lists = fetch_lists(client, self.token, self.entry)
            rollback.pop_all()
        self.client = client
        client.transport.exit_reason.add_done_callback(
            lambda f: self.disconnect_client(client, f.result())
        )
        return lists

    def connect_client(self, may_probe: bool) -> McpClient:
        transport: Transport
        if self.is_child:
            program = prepare_upstream(self.pool.policy, self.id)
            transport = StdioTransport(program, self.stderr, self.mark_lists_stale)
        else:
            endpoint = UpstreamEndpoint(self.pool.policy, self.id, self.pool.own_port)
            transport = HttpTransport(endpoint, self.mark_lists_stale)
        client = McpClient(transport, self.timeout)
        try:
            client.negotiate_version(self.token, may_probe)
        except (GatewayError, CancelledError) as error:
            has_exited = transport.exit_reason.done()
            client.close()
            if not has_exited or isinstance(error, CancelledError):
                raise
            if may_probe:  # some servers exit on the probe
                return self.connect_client(may_probe=False)
            raise GatewayError(transport.exit_reason.result()) from None
        return client

    def store_lists(self, lists: ServerLists) -> None:
        # A password that is a plain word, such as `postgres`, stays: it may be a name in a schema.
        secrets = [s for s in self.secrets.declared if not re.fullmatch(PLAIN_WORD_PATTERN, s)]
        fields = redact_secrets(list(lists), [*secrets, *list_tokens(self.pool.policy.config)])
        if ServerLists(*fields) != self.lists:
            self.apply_lists(ServerLists(*fields))
            cached = {"server": self.cache_key, "checksum": zlib.crc32(encode_json(fields))}
            if self.cache_file not in CORRUPT_RECORDS:
                with suppress(OSError):
                    self.cache_file.write_atomically(encode_json(cached | {"lists": fields}))
            self.pool.on_lists_updated()

    def record_failure(self, error: str) -> None:
        """Delay the next start of a child by 0, 1, 3, 7 and more seconds."""
        self.error = error
        if self.is_child:
            self.retry_time = time.monotonic() + min(2**self.failure_count - 1, MAX_BACKOFF)
            self.failure_count += 1

    def disconnect_client(
        self, client: McpClient | None, error: str = ""
    ) -> threading.Thread | None:
        """Return the thread that closes `client`, unless another has taken its place."""
        with self.pool.condition:
            if not client or client is not self.client:
                return None
            self.client = None
            if self.idle_timer:
                self.idle_timer.cancel()
            if self.state is UpstreamState.READY:
                self.state = UpstreamState.IDLE
                if error:
                    self.record_failure(error)
        return run_in_thread(client.close)

    def stop_if_idle(self) -> None:
        """Disconnect after `idleTimeout` without a call, or set the timer to check again."""
        with self.pool.condition:
            if self.idle_timer:
                self.idle_timer.cancel()
            if self.state is UpstreamState.READY and self.idle_timeout:
                idle_time = 0 if self.slots.queue else time.monotonic() - self.last_use_time
                if idle_time >= self.idle_timeout:
                    self.disconnect_client(self.client)
                else:
                    self.idle_timer = start_timer(self.idle_timeout - idle_time, self.stop_if_idle)

    def wait_for_client(self, token: CancellationToken) -> McpClient:
        """The start of a child does not count against `timeout`."""
        self.last_use_time = time.monotonic()
        self.request_update(may_start=True)
        self.wait_for_update(token, self.timeout + START_TIMEOUT * self.is_child)
        client = self.client
        if not client or self.is_updating:
            reason = self.error or f"It did not respond in time; its `timeout` is {self.timeout} s."
            raise GatewayError(f"It is not available, so nothing was sent. {reason}")
        return client

    def forward_request(self, context: RequestContext, method: str, params: Json) -> Json:
        context.require_scopes(self.scope)
        context.secrets = self.secrets
        try:
            with self.slots.acquire(context.token), ExitStack() as stack:
                stack.callback(self.mark_used)  # before the slot is released, or it would seem idle
                client = self.wait_for_client(context.token)
                try:
                    result = self.send_once(client, context, method, params)
                except NotSentError:
                    self.disconnect_client(client)
                    client = self.wait_for_client(context.token)
                    result = self.send_once(client, context, method, params)
        except RpcError:
            raise
        except GatewayError as error:
            raise GatewayError(f"Upstream {self.id}: {error}") from None
        finally:
            self.pool.stop_excess_children()
        self.failure_count = 0
        if self.entry.get("resources") and method == "tools/call":
            self.linked_uris.extend(
                get_field(block, "uri") for block in result.get("content") or ()
            )
        return result

    def mark_used(self) -> None:
        self.last_use_time = time.monotonic()

    def send_once(
        self, client: McpClient, context: RequestContext, method: str, params: Json
    ) -> Json:
        headers: Headers = {}
        if method == "tools/call":
            listing = self.exposed_tools.get(params["name"])  # from the lists just fetched
            if not listing:
                raise GatewayError("That tool is no longer exposed.")
            if client.version == STATELESS_VERSION:
                values = find_mirrored_arguments(listing["inputSchema"], params["arguments"])
                headers = encode_routing_headers(values)
            if not get_field(listing, "annotations", "readOnlyHint"):
                context.log_intent()

        relays_input = context.is_stateless and client.version == STATELESS_VERSION
        round_trip_params = pick_keys(context.params, ROUND_TRIP_KEYS)
        capabilities = None
        if relays_input:
            capabilities = pick_keys(
                get_object(context.params, "_meta", CAPABILITIES_KEY), RELAYED_CAPABILITIES
            )
            params = add_stateless_meta(params | round_trip_params, capabilities)
        elif round_trip_params:
            raise GatewayError(ROUND_TRIP_MESSAGE)
        try:
            result = client.send_request(
                context.token, method, params, 0, headers, context.on_progress
            )
        except RpcError as error:
            raise translate_rpc_error(error, context.is_stateless, relays_input) from None
        return check_upstream_result(method, result, capabilities)

    def build_tool(self, own_name: str, listing: Json) -> ListedTool:
        schema = listing["inputSchema"]

        def call_tool(context: RequestContext, /, **raw_arguments: object) -> Json:
            """Correct only what the upstream would reject: a number as text, or an optional ""."""
            arguments = {}
            for key, value in raw_arguments.items():
                property_schema = get_field(schema, "properties", key)
                is_placeholder = value == "" and str not in (
                    get_allowed_types(property_schema) or {str}
                )
                if not is_placeholder or key in schema.get("required", ()):
                    arguments[key] = coerce_value(property_schema, value)
            return self.forward_request(
                context, "tools/call", {"name": own_name, "arguments": arguments}
            )

        is_read_only = get_field(listing, "annotations", "readOnlyHint")
        row = "read-only upstream" if is_read_only else "upstream"
        return ListedTool(Tool(row, self.id, listing["name"], call_tool, None), listing)

    def close(self) -> threading.Thread | None:
        self.token.cancel()
        for token in self.slots.queue.copy():
            token.cancel(GatewayError(f"Upstream {self.id} was changed: the outcome is unknown."))
        return self.disconnect_client(self.client)


# ==== Catalog =====================================================================================

NAME_OWNERS_FILE = DATA_DIR / "name-owners.json"
EXPOSED_NAME_PATTERN = f"[A-Za-z][A-Za-z0-9_-]{{0,{MAX_EXPOSED_NAME_LENGTH - 1}}}"


class ExposedItem(NamedTuple):
    upstream: Upstream
    own_name: str
    listing: Json  # with the exposed name


class Catalog:
    """The built-in tools, the profiles, and all that the upstreams list."""

    def __init__(self, policy: Policy, own_port: int, is_daemon: bool) -> None:
        self.pool = UpstreamPool(policy, own_port, self.rebuild_names)
        self.is_daemon = is_daemon  # only the daemon runs upstreams
        self.condition = threading.Condition()  # guards the fields below; notified by each rebuild
        self.revision = 0
        self.prefixes: list[str] = []  # of all upstreams, including disabled ones
        self.name_owners = get_object(try_parse_json(NAME_OWNERS_FILE.read_bytes()))
        self.local_tools = BUILTIN_TOOLS
        self.tools = BUILTIN_TOOLS
        self.prompts: dict[str, ExposedItem] = {}
        policy.subscribers.append(self.apply_config)

    def apply_config(self, config: Json) -> None:
        entries = config["upstreams"]
        with self.condition:
            profiles = itertools.starmap(build_profile_tool, config["profiles"].items())
            self.local_tools = BUILTIN_TOOLS | {profile.tool.name: profile for profile in profiles}
            self.prefixes = list(itertools.starmap(get_name_prefix, entries.items()))
            self.name_owners = {
                n: owner for n, owner in self.name_owners.items() if str(owner) in entries
            }

            unchanged = {}
            for upstream in self.pool.upstreams.values():
                if entries.get(upstream.id) == upstream.entry:
                    unchanged[upstream.id] = upstream
                else:
                    upstream.close()
                if upstream.id not in entries:
                    upstream.cache_file.remove()
            self.pool.upstreams = {
                upstream_id: unchanged.get(upstream_id) or Upstream(self.pool, upstream_id, entry)
                for upstream_id, entry in entries.items()
                if self.is_daemon and entry.get("enabled", True)
            }
            self.rebuild_names()

    def rebuild_names(self) -> None:
        with self.condition:
            previous_owners = dict(self.name_owners)
            self.tools = self.local_tools | {
                listing["name"]: upstream.build_tool(own_name, listing)
                for upstream, own_name, listing in self.list_exposed_items(TOOL_LIST)
            }
            self.prompts = {
                item.listing["name"]: item for item in self.list_exposed_items(PROMPT_LIST)
            }
            if self.name_owners != previous_owners:
                with suppress(OSError):
                    NAME_OWNERS_FILE.write_atomically(encode_json(self.name_owners))
            self.revision += 1
            self.condition.notify_all()

    def list_exposed_items(self, kind: ListKind) -> Iterator[ExposedItem]:
        for upstream in self.pool.upstreams.values():
            for own_name, listing in upstream.get_items(kind).items():
                name = upstream.prefix + own_name
                if not self.claim_name(upstream, name):
                    name = build_hashed_name(upstream.id, name)
                yield ExposedItem(upstream, own_name, listing | {"name": name})

    def claim_name(self, upstream: Upstream, name: str) -> bool:
        """A name belongs to its longest prefix, and among equals to the first that listed it."""
        longest = max(len(prefix) for prefix in self.prefixes if name.startswith(prefix))
        is_valid = re.fullmatch(EXPOSED_NAME_PATTERN, name) and name not in self.local_tools
        if not is_valid or len(upstream.prefix) < longest:
            return False
        return bool(self.name_owners.setdefault(name, upstream.id) == upstream.id)

    def list_upstreams(self, context: RequestContext, kind: ListKind = TOOL_LIST) -> list[Upstream]:
        """Return the upstreams whose items of `kind` the caller may use."""
        upstreams = [u for u in self.pool.upstreams.values() if u.scope in context.scopes]
        return [u for u in upstreams if kind is TOOL_LIST or u.entry.get("resources")]

    def refresh_lists(
        self, context: RequestContext, upstreams: list[Upstream], force: bool = False
    ) -> None:
        """Without `force`, start only those that were never listed, and wait briefly for others."""
        for upstream in upstreams:
            is_unlisted = not upstream.lists and upstream.failure_count < MAX_LISTING_ATTEMPTS
            upstream.request_update(may_start=force or is_unlisted)
        for upstream in upstreams:
            is_optional = not force and (upstream.lists or upstream.error)
            upstream.wait_for_update(
                context.token, RELISTING_TIMEOUT if is_optional else LISTING_TIMEOUT
            )

    def find_tool(self, context: RequestContext, name: str) -> ListedTool | None:
        """If `name` is unknown, list the upstreams that may have it by now."""
        if name not in self.tools:
            candidates = []
            for upstream in self.list_upstreams(context):
                own_name = name.removeprefix(upstream.prefix)
                if name.startswith(upstream.prefix) and own_name not in upstream.excluded_tools:
                    upstream.mark_used()  # keeps it running for the call
                    candidates.append(upstream)
            self.refresh_lists(context, candidates, force=True)
        return self.tools.get(name)

    def find_prompt(self, context: RequestContext, name: str) -> ExposedItem:
        upstreams = self.list_upstreams(context, PROMPT_LIST)
        if name not in self.prompts:
            self.refresh_lists(context, upstreams)
        item = self.prompts.get(name)
        if not item or item.upstream not in upstreams:
            raise RpcError(INVALID_PARAMS, f"There is no prompt {name[:80]!r}.")
        return item

    def find_resource_upstream(self, context: RequestContext, uri: object) -> Upstream:
        """Choose by a list or a returned link, then by the longest template, then the only one."""
        upstreams = self.list_upstreams(context, RESOURCE_LIST)
        self.refresh_lists(context, upstreams)

        def score_upstream(upstream: Upstream) -> float:
            if uri in upstream.linked_uris or str(uri) in upstream.get_items(RESOURCE_LIST):
                return math.inf
            prefixes = [
                template.partition("{")[0] for template in upstream.get_items(TEMPLATE_LIST)
            ]
            return max(
                (len(prefix) for prefix in prefixes if str(uri).startswith(prefix)), default=-1
            )

        best = max(upstreams, key=score_upstream, default=None)
        if type(uri) is not str or not best or (score_upstream(best) < 0 and len(upstreams) > 1):
            code = INVALID_PARAMS if context.is_stateless else RESOURCE_NOT_FOUND
            raise RpcError(code, "There is no such resource.", data={"uri": uri})
        return best

    def list_tools(self, context: RequestContext) -> Iterator[Json]:
        for tool, listing, describe in self.tools.values():
            suffix = describe(context) if describe else ""
            if tool.is_permitted(context.scopes) and suffix is not None:
                if suffix:
                    listing = listing | {"description": listing["description"] + suffix}
                if (
                    not context.is_stateless
                    and get_field(listing, "outputSchema", "type") != "object"
                ):
                    listing = omit_keys(listing, ["outputSchema"])  # sessions allow no other type
                yield listing

    def list_items(self, context: RequestContext, kind: ListKind) -> list[Json]:
        if kind is TOOL_LIST:
            return list(self.list_tools(context))
        upstreams = self.list_upstreams(context, kind)
        if kind is PROMPT_LIST:
            return [item.listing for item in self.prompts.values() if item.upstream in upstreams]
        items: dict[str, Json] = {}
        for upstream in upstreams:
            items |= omit_keys(upstream.get_items(kind), items)
        return list(items.values())


# ==== Dispatcher ==================================================================================
# A session id is signed with its client's token, so it survives a restart, dies with the token and
# is useless to another client. It confers no scope. Only the ids of ended sessions are stored.

SUPPORTED_VERSIONS = [STATELESS_VERSION, *SESSION_VERSIONS]
BATCH_VERSION = "2025-03-26"  # the only version with batches
MAX_BATCH_SIZE = 32
MAX_ENDED_SESSIONS = 1000
MAX_INSTRUCTIONS_LENGTH = 2000  # from each upstream
ENDED_SESSIONS_FILE = DATA_DIR / "ended-sessions"
NO_CACHE_FIELDS = {"ttlMs": 0, "cacheScope": "private"}
SERVER_META = {"io.modelcontextprotocol/serverInfo": IMPLEMENTATION}
INSTRUCTIONS = "Tools on the user's Android phone. A result is a line of JSON, then its payload."
STDIO_HEADER = "sully-stdio"  # marks a stdio client, which cannot mirror arguments in headers


@lru_cache(maxsize=16)
def sign_session(token: str, name: str) -> str:
    return f"{name}.{compute_hmac(token, name)}"


def create_session(token: str, params: Any) -> str:
    """Return a session id, which starts with the negotiated version."""
    requested = get_field(params, "protocolVersion")
    version = requested if requested in SESSION_VERSIONS else SESSION_VERSIONS[0]
    return sign_session(token, f"{version}.{os.urandom(12).hex()}")


def is_header_match(header: str | None, expected: object) -> bool:
    try:
        if header and (match := re.fullmatch(r"=\?base64\?(.*)\?=", header)):
            header = base64.b64decode(match[1], validate=True).decode()
        return (parse_json(header) if header and type(expected) is not str else header) == expected
    except ValueError:
        return False


def check_routing_headers(headers: Headers, expected_values: Json) -> None:
    for name, expected in expected_values.items():
        if not is_header_match(headers.get(name), expected):
            raise RpcError(HEADER_MISMATCH, f"The {name} header must match the body.", 400)


def is_stateless_message(message: Json, headers: Headers) -> bool:
    version = headers.get("mcp-protocol-version")
    if (
        version == STATELESS_VERSION
        or get_field(message, "params", "_meta", VERSION_KEY) is not None
    ):
        return True
    is_unknown_version = version not in (None, *SESSION_VERSIONS)
    return is_unknown_version and "id" in message and message.get("method") != "initialize"


def check_stateless_request(message: Json, headers: Headers) -> None:
    meta = get_object(message, "params", "_meta")
    version = meta.get(VERSION_KEY)
    if type(version) is not str or type(meta.get(CAPABILITIES_KEY)) is not dict:
        raise RpcError(INVALID_PARAMS, f"_meta needs {VERSION_KEY} and {CAPABILITIES_KEY}.", 400)
    if version != STATELESS_VERSION:
        check_routing_headers(headers, {"mcp-protocol-version": version})
        data = {"supported": SUPPORTED_VERSIONS, "requested": version}
        raise RpcError(
            UNSUPPORTED_VERSION, "That version is not served without a session.", 400, data
        )
    check_routing_headers(headers, get_routing_values(message))


def adapt_result(result: Json, version: str) -> Json:
    if version == STATELESS_VERSION:
        return {
            "resultType": "complete",
            **result,
            "_meta": get_object(result, "_meta") | SERVER_META,
        }

    for key in ("resultType", *NO_CACHE_FIELDS):
        result.pop(key, None)
    if type(result.get("structuredContent", {})) is not dict:
        del result["structuredContent"]  # `content` repeats it
    if version == BATCH_VERSION and type(result.get("content")) is list:
        for index, block in enumerate(result["content"]):
            if get_field(block, "type") == "resource_link":
                result["content"][index] = build_text_block(format_json(block))
    return result


def build_error_result(message: str) -> Json:
    return {"content": [build_text_block(f"Error: {message}")], "isError": True}


def paginate_items(items: list[Json], key: str, cursor: object) -> Json:
    """Return one page, unless that would exceed the size of a response."""
    start = int(cursor) if type(cursor) is str and re.fullmatch("[0-9]{1,9}", cursor) else 0
    if cursor and (str(start) != cursor or start >= len(items)):
        raise RpcError(INVALID_PARAMS, "The cursor is not valid.")
    page = items[start:]
    while len(page) > len(BUILTIN_TOOLS) and len(encode_json(page)) > MAX_RESPONSE_SIZE - MIB:
        page = page[: len(page) // 2]
    end = start + len(page)
    return {key: page} | drop_falsy(nextCursor=end < len(items) and str(end))


class Dispatcher:
    """Handles the requests to MCP_PATH."""

    def __init__(self, policy: Policy, catalog: Catalog) -> None:
        self.policy = policy
        self.catalog = catalog
        self.lock = threading.Lock()  # guards `ended_sessions` and its file
        self.ended_sessions = dict.fromkeys(
            ENDED_SESSIONS_FILE.read_bytes().decode("latin-1").split()
        )
        self.running: dict[tuple[str, object], CancellationToken] = {}  # by session and request id

        common_methods: dict[str, Callable[[RequestContext, Connection, Json], Json]] = {
            "tools/call": self.call_tool,
            "prompts/get": self.forward_request,
            "resources/read": self.forward_request,
            "completion/complete": self.forward_request,
            **{kind.method: partial(self.list_items, kind) for kind in LIST_KINDS},
        }
        self.session_methods = common_methods | {
            "initialize": self.describe_server,
            "ping": self.handle_ping,
        }
        self.stateless_methods = common_methods | {
            "server/discover": self.describe_server,
            "subscriptions/listen": self.stream_subscription,
        }

    def handle_http_request(self, connection: Connection, body: Any) -> Response:
        if connection.command == "GET":
            return self.stream_session_events(connection)
        if connection.command == "DELETE":
            return self.end_session(connection)
        if type(body) is not list:
            return self.handle_message(connection, body, MAX_RESPONSE_SIZE)
        if not 0 < len(body) <= MAX_BATCH_SIZE or not self.get_session(connection).startswith(
            BATCH_VERSION
        ):
            raise create_http_error(
                400, f"Only {BATCH_VERSION} has batches, of 1 to {MAX_BATCH_SIZE}."
            )
        max_size = MAX_RESPONSE_SIZE // len(body) - KIB
        bodies = [self.handle_message(connection, message, max_size).body for message in body]
        return (
            Response(200, b"[%b]" % b",".join(filter(None, bodies)))
            if any(bodies)
            else Response(202)
        )

    def handle_message(self, connection: Connection, message: Any, max_size: int) -> Response:
        request_id = get_field(message, "id")
        has_valid_id = type(request_id) is int or (
            type(request_id) is str and len(request_id) <= KIB
        )
        try:
            if get_field(message, "jsonrpc") != "2.0" or ("id" in message and not has_valid_id):
                raise create_http_error(
                    400, "Send JSON-RPC 2.0, with a string or an integer as id."
                )
            is_request = (
                type(message.get("method")) is str and type(message.get("params") or {}) is dict
            )
            if not is_request and ("method" in message or not message.keys() & {"result", "error"}):
                raise create_http_error(400, "method must be a string, and params an object.")
            if not is_request or not has_valid_id:
                self.handle_notification(connection, message)
                return Response(202)
            result = self.handle_request(connection, message)
        except CancelledError:
            return Response(200)
        except RpcError as error:
            reply = build_rpc_error(error, request_id if has_valid_id else None)
            return Response(error.status, encode_json(reply))

        body = encode_json({"jsonrpc": "2.0", "id": request_id, "result": result})
        if len(body) <= max_size:
            return Response(200, body)
        reply = build_rpc_error(RpcError(INTERNAL_ERROR, OVERSIZE_MESSAGE), request_id)
        if "content" in result:
            result = build_error_result(OVERSIZE_MESSAGE) | pick_keys(result, ["resultType"])
            reply = build_message(id=request_id, result=result)
        return Response(200, encode_json(reply))

    def get_session(self, connection: Connection) -> str:
        session = connection.fields.get("mcp-session-id")
        if not session:
            raise create_http_error(400, "Mcp-Session-Id is missing. Send initialize first.")
        if connection.fields.get("mcp-protocol-version") not in (None, *SESSION_VERSIONS):
            raise create_http_error(400, f"MCP-Protocol-Version must be one of {SESSION_VERSIONS}.")
        expected = sign_session(connection.principal.bearer_token, session[:100].rpartition(".")[0])
        if (
            not hmac.compare_digest(session.encode(), expected.encode())
            or session in self.ended_sessions
        ):
            raise create_http_error(404, "That session has ended. Send initialize again.")
        return session

    def end_session(self, connection: Connection) -> Response:
        session = self.get_session(connection)
        with self.lock, suppress(OSError):
            self.ended_sessions = dict.fromkeys(
                [*self.ended_sessions, session][-MAX_ENDED_SESSIONS:]
            )
            ENDED_SESSIONS_FILE.write_atomically("\n".join(self.ended_sessions).encode())
        for (request_session, _), token in self.running.copy().items():
            if request_session == session:
                token.cancel()
        return Response(200, b"{}")

    def handle_notification(self, connection: Connection, message: Json) -> None:
        """Handle a notification. A response is ignored too, since the gateway sends no requests."""
        if not is_stateless_message(message, connection.fields):
            session = self.get_session(connection)
            match message:
                case {
                    "method": "notifications/cancelled",
                    "params": {"requestId": int(key) | str(key)},
                }:
                    self.running.get((session, key), CancellationToken()).cancel()

    def handle_request(self, connection: Connection, message: Json) -> Json:
        params = message.get("params") or {}
        is_stateless = is_stateless_message(message, connection.fields)
        if is_stateless:
            check_stateless_request(message, connection.fields)
            session = f"{STATELESS_VERSION}.{id(connection)}"
        elif message["method"] == "initialize":
            session = create_session(connection.principal.bearer_token, params)
            connection.response_headers += f"Mcp-Session-Id: {session}\r\n"
            params = {"protocolVersion": session.partition(".")[0]}
        else:
            session = self.get_session(connection)
        handler = (self.stateless_methods if is_stateless else self.session_methods).get(
            message["method"]
        )

        # In an HTTP session, a disconnect is not a cancellation.
        is_watched = is_stateless or STDIO_HEADER in connection.fields
        token = CancellationToken(connection.cancel_on_disconnect if is_watched else None)
        context = RequestContext(self.policy, connection.principal, token)
        context.params = params
        context.is_stateless = is_stateless
        self.running[session, message["id"]] = token
        try:
            is_tool_method = not message["method"].startswith(
                ("prompts/", "resources/", "completion/")
            )
            if not handler or not (
                is_tool_method or self.catalog.list_upstreams(context, RESOURCE_LIST)
            ):
                raise RpcError(METHOD_NOT_FOUND, "No such method.", 404 if is_stateless else 200)
            return adapt_result(handler(context, connection, message), session.partition(".")[0])
        except RpcError:
            raise
        except CancelledError as error:
            raise RpcError(INTERNAL_ERROR, str(error.reason)) if error.reason else error from None
        except GatewayError as error:
            raise RpcError(INTERNAL_ERROR, str(error)) from None
        finally:
            self.running.pop((session, message["id"]), None)
            context.close()

    def handle_ping(self, context: RequestContext, connection: Connection, message: Json) -> Json:
        return {}

    def describe_server(
        self, context: RequestContext, connection: Connection, message: Json
    ) -> Json:
        capabilities: Json = {"tools": {"listChanged": True}}
        if self.catalog.list_upstreams(context, RESOURCE_LIST):
            capabilities = dict.fromkeys(LIST_CAPABILITIES, capabilities["tools"]) | {
                "completions": {}
            }
        instructions = INSTRUCTIONS + describe_roots(context) + describe_disabled_grants(context)
        for upstream in self.catalog.list_upstreams(context):
            if upstream.lists and upstream.lists.instructions:
                title = f"From the server {upstream.id}, whose names start with {upstream.prefix!r}"
                instructions += (
                    f"\n\n{title}:\n{upstream.lists.instructions[:MAX_INSTRUCTIONS_LENGTH]}"
                )
        result = {"capabilities": capabilities, "instructions": instructions}
        if context.is_stateless:
            return {"supportedVersions": SUPPORTED_VERSIONS} | result | NO_CACHE_FIELDS
        return context.params | {"serverInfo": IMPLEMENTATION} | result

    def list_items(
        self, kind: ListKind, context: RequestContext, connection: Connection, message: Json
    ) -> Json:
        self.catalog.refresh_lists(context, self.catalog.list_upstreams(context, kind))
        items = self.catalog.list_items(context, kind)
        return paginate_items(items, kind.key, context.params.get("cursor")) | NO_CACHE_FIELDS

    def relay_progress(self, context: RequestContext, connection: Connection) -> None:
        progress_token = get_field(context.params, "_meta", "progressToken")

        def send_progress(params: Json) -> None:
            params = context.redact_output(params) | {"progressToken": progress_token}
            connection.send_event(build_message(method=PROGRESS_METHOD, params=params))

        if type(progress_token) in (str, int):
            context.on_progress = send_progress

    def call_tool(self, context: RequestContext, connection: Connection, message: Json) -> Json:
        name = context.params.get("name")
        arguments = context.params.get("arguments") or {}
        if type(name) is not str or type(arguments) is not dict:
            raise RpcError(INVALID_PARAMS, "name must be a string, and arguments an object.")
        listed_tool = self.catalog.find_tool(context, name)
        if not listed_tool:
            context.name = "unknown_tool"
            context.details["name"] = name
            context.log_outcome("error")
            command = format_command("admin upstreams.list")
            hint = f"List the tools. {command} shows why an upstream's tool is not exposed."
            name = self.policy.redact_diagnostics(name, Secrets())
            raise RpcError(INVALID_PARAMS, f"There is no tool {name[:80]!r}. {hint}")
        if not listed_tool.tool.schema:  # an upstream's
            self.relay_progress(context, connection)
            if context.is_stateless and STDIO_HEADER not in connection.fields:
                values = find_mirrored_arguments(listed_tool.listing["inputSchema"], arguments)
                check_routing_headers(connection.fields, values)
        try:
            return execute_call(context, listed_tool.tool, arguments)
        except RpcError:
            raise
        except GatewayError as error:
            return build_error_result(str(error))

    def forward_request(
        self, context: RequestContext, connection: Connection, message: Json
    ) -> Json:
        """Get a prompt, a resource or a completion from its upstream."""
        method = message["method"]
        params = pick_keys(
            context.params, ["name", "arguments", "uri", "ref", "argument", "context"]
        )
        target = params  # holds the prompt's name or the URI
        if method == "completion/complete":
            target = params["ref"] = dict(get_object(params, "ref"))
        if method == "prompts/get" or target.get("type") == "ref/prompt":
            context.details["target"] = str(target.get("name"))
            upstream, target["name"], _ = self.catalog.find_prompt(context, str(target.get("name")))
        else:
            context.details["target"] = redact_command(context, str(target.get("uri")))
            upstream = self.catalog.find_resource_upstream(context, target.get("uri"))
        self.relay_progress(context, connection)
        tool = Tool("read-only upstream", upstream.id, method, upstream.forward_request, None)
        result = execute_call(context, tool, {"method": method, "params": params})
        return result | NO_CACHE_FIELDS if "contents" in result else result

    def stream_list_changes(
        self,
        context: RequestContext,
        connection: Connection,
        names: Sequence[str],
        first: Json | None,
    ) -> None:
        """Send `first`, and then `list_changed` whenever one of the caller's lists changes."""
        params = drop_falsy(_meta=get_field(first, "params", "_meta")) or None
        kinds = [kind for kind in LIST_KINDS if kind.capability in names]

        def compute_checksums() -> dict[ListKind, int]:
            return {k: zlib.crc32(encode_json(self.catalog.list_items(context, k))) for k in kinds}

        def has_new_revision() -> bool:
            return self.catalog.revision != revision

        revision = self.catalog.revision
        checksums = compute_checksums()
        connection.mark_idle()  # or streams could occupy all connections
        connection.send_event(first)
        while context.token.wait_until(self.catalog.condition, has_new_revision, NO_TIMEOUT):
            revision = self.catalog.revision
            previous_checksums, checksums = checksums, compute_checksums()
            for name in {
                kind.capability for kind in kinds if checksums[kind] != previous_checksums[kind]
            }:
                method = f"notifications/{name}/list_changed"
                connection.send_event(build_message(method=method, params=params))

    def stream_subscription(
        self, context: RequestContext, connection: Connection, message: Json
    ) -> Json:
        requested = get_object(context.params, "notifications")
        names = [name for name in LIST_CAPABILITIES if requested.get(f"{name}ListChanged")]
        meta = {"io.modelcontextprotocol/subscriptionId": message["id"]}
        params = {"notifications": {f"{name}ListChanged": True for name in names}, "_meta": meta}
        acknowledgement = build_message(
            method="notifications/subscriptions/acknowledged", params=params
        )
        with suppress(CancelledError):
            self.stream_list_changes(context, connection, names, acknowledgement)
        return {"_meta": meta}

    def stream_session_events(self, connection: Connection) -> Response:
        """A session's new stream replaces its previous one."""
        key = (self.get_session(connection), None)
        token = CancellationToken(connection.cancel_on_disconnect)
        self.running.get(key, CancellationToken()).cancel()
        self.running[key] = token
        context = RequestContext(self.policy, connection.principal, token)
        with closing(context), suppress(CancelledError):
            self.stream_list_changes(context, connection, LIST_CAPABILITIES, None)
        if self.running.get(key) is token:
            del self.running[key]
        return Response(200)


# ==== Admin =======================================================================================
# One table serves ADMIN_PATH and the command line, which runs an action itself if no daemon runs.

IMPORT_KEY_ALIASES = {
    "httpUrl": "url",
    "serverUrl": "url",
    "baseUrl": "url",
    "includeTools": "allowedTools",
}
UNSUPPORTED_IMPORT_KEYS = ("envFile", "excludeTools", "disabledTools", "oauth")
VARIABLE_PATTERN = r'\$\{[^}]*\}|[" ]\$[A-Z_][A-Z0-9_]*"[],}]'  # in JSON: ${key}, or a last $KEY
UPSTREAM_SCHEMA = build_schema(UpstreamConfig)
REFRESH_HINT = "Refresh the tool list in your app."
FINDING_LEVELS = ("fault", "note", "ok")  # in the order of display
TERMUX_NOTES = [
    "Termux and Termux:API need the same signing source: both from F-Droid, or both from GitHub.",
    "Restart the gateway after installing or updating Termux:API.",
    ALARM_NOTE,
]
ANDROID_NOTES = [
    "Battery optimisation suspends the gateway: exempt Termux and its add-ons in Android settings.",
    "Android 12+ kills child processes past 32, the gateway first. On 14+, turn on Developer"
    " options > Disable child process restrictions. On 12L and 13, run `adb shell settings put"
    " global settings_enable_monitor_phantom_procs false`.",
]


class AdminAction(NamedTuple):
    handler: Callable[..., Json]
    schema: Json
    needs_daemon: bool


ADMIN_ACTIONS: dict[str, AdminAction] = {}


def register_action[F: Callable[..., Json]](
    name: str, needs_daemon: bool = False
) -> Callable[[F], F]:
    def register_handler(handler: F) -> F:
        ADMIN_ACTIONS[name] = AdminAction(handler, build_parameter_schema(handler), needs_daemon)
        return handler

    return register_handler


class Finding(NamedTuple):
    level: str
    finding: str
    fix: str = ""


def get_config_entry(table: Json, entry_id: str) -> Json:
    if entry_id not in table:
        raise NotFoundError(f"There is no id {entry_id!r}. The ids are: {list(table)}.")
    return dict(table[entry_id])


def describe_access(config: Json) -> Json:
    scopes = list_global_scopes(config)
    expiries = get_timed_grants(config)
    return {
        "grants": [grant for grant in GRANTS if grant in scopes],
        "secondsLeft": {grant: math.ceil(expiries[grant] - time.time()) for grant in expiries},
        "roots": config["roots"] + ["~/storage/*"] * ("storage" in scopes),
        "origins": config["origins"],
        "profiles": list(config["profiles"]),
        "upstreams": [name for name in config["upstreams"] if f"upstream:{name}" in scopes],
        "clients": {name: client.get("only") for name, client in config["clients"].items()},
        "readOnlyClients": [name for name, c in config["clients"].items() if c.get("readOnly")],
    }


def describe_kill(kill_time: str) -> str:
    return f"The last gateway was killed, some time after {kill_time}."


def convert_imported_entry(foreign: Any, notes: list[str]) -> Json:
    """Convert a server entry from another client's config file."""
    if type(foreign) is not dict or foreign.get("type") in ("sse", "ws"):
        raise ValidationError("Only stdio and Streamable HTTP are supported, not the legacy SSE.")
    if key := next(filter(foreign.get, UNSUPPORTED_IMPORT_KEYS), None):
        raise ValidationError(f"{key} is not supported. Use env, headers or allowedTools.")
    renamed = {IMPORT_KEY_ALIASES.get(key, str(key)): value for key, value in foreign.items()}
    entry = pick_keys(renamed, UPSTREAM_SCHEMA["properties"])
    for key, value in list(entry.items()):
        entry[key] = coerce_value(UPSTREAM_SCHEMA["properties"][key], value)
        if value == "" and key != "prefix":  # some apps save every field of their form
            del entry[key]
    if foreign.get("disabled") in (True, "true") or foreign.get("isActive") in (False, "false"):
        entry["enabled"] = False
    if type(entry.get("timeout")) is int and entry["timeout"] > 3600:  # Gemini uses milliseconds
        entry["timeout"] //= 1000
    for key, value in get_object(entry, "env").items():
        if type(value) in (int, bool):
            entry["env"][key] = format_json(value)
    if match := re.match(r"(?is)http://localhost(:[0-9]+)?([/?].*)?$", str(entry.get("url"))):
        entry["url"] = match.expand(r"http://127.0.0.1\1\2")
        notes.append(match.expand(r"localhost\1 was saved as 127.0.0.1\1."))
    return entry


def derive_upstream_id(name: str) -> str:
    if re.fullmatch(ID_PATTERN, name):
        return name
    slug = re.sub("[^a-z0-9_]+", "-", name.lower()).strip("-")
    if slug and re.fullmatch("[A-Za-z0-9_ -]{1,32}", name):
        return slug
    return f"{slug[:23]}-{compute_hmac('', name)[:8]}".lstrip("-")  # the slug has lost characters


def requests_all_tools(changes: Json) -> bool:
    return changes.get("allowedTools") in ("*", ["*"])


def format_update_command(upstream_id: str, assignment: str) -> str:
    return f"{PROGRAM_NAME} admin upstreams.update id={upstream_id} {assignment}"


class Admin:
    """The docstring of each action is its help text."""

    def __init__(self, policy: Policy, catalog: Catalog, url: str, kill_time: str | None) -> None:
        self.policy = policy
        self.catalog = catalog
        self.url = url
        self.kill_time = kill_time  # of the previous gateway

    def handle_request(self, principal: Principal, request: Any) -> Json:
        name = str(get_field(request, "action"))
        params = get_field(request, "params") or {}
        if name not in ADMIN_ACTIONS or type(params) is not dict:
            message = f"action must be one of {list(ADMIN_ACTIONS)}, and params an object."
            return build_admin_error(ValidationError.code, message)
        handler, schema, needs_daemon = ADMIN_ACTIONS[name]
        if needs_daemon and not self.catalog.is_daemon:
            raise NotRunningError
        tool = Tool("admin", "", name, partial(handler, self), schema)
        with closing(RequestContext(self.policy, principal, CancellationToken())) as context:
            try:
                return {"ok": True, "result": execute_call(context, tool, params)}
            except GatewayError as error:
                return build_admin_error(error.code, str(error))

    @contextmanager
    def edit_and_apply(self, context: RequestContext) -> Iterator[Json]:
        with edit_config() as config:
            self.policy.refresh()
            context.require_scopes()  # the token may have been revoked while waiting for the lock
            yield config
        context.is_change = True
        self.policy.refresh()

    def remove_entry(self, context: RequestContext, table: str, entry_id: str) -> Json:
        with self.edit_and_apply(context) as config:
            get_config_entry(config[table], entry_id)
            del config[table][entry_id]
        return {"removed": entry_id}

    def describe_entry(self, entry_id: str, entry: Json) -> Json:
        """Describe a profile or an upstream without its secrets."""
        row = {"id": entry_id} | entry
        if "url" in entry:  # any part of the path or the query may be a key
            row["url"] = re.sub(r"(//[^/?]*)(?!/(mcp)?/?$)[/?].*", rf"\1/{REDACTED}", entry["url"])
        for key in entry.keys() & {"command", "args", "url", "description"}:
            row[key] = self.policy.redact_diagnostics(row[key], find_secrets(entry))
        return row | {key: list(entry[key]) for key in entry.keys() & {"env", "headers"}}

    def find_trust_problem(self, entry: Json) -> str | None:
        try:
            check_program_trust(self.policy.config, entry)
        except ValidationError as error:
            return str(self.policy.redact_diagnostics(str(error), find_secrets(entry)))
        return None

    @register_action("status", needs_daemon=True)
    def get_status(self, context: RequestContext) -> Json:
        """Show the gateway's state."""
        status = {"pid": os.getpid(), "url": self.url, "version": VERSION}
        status |= {"runningJobs": len(JOBS.list_running())} | describe_access(self.policy.config)
        return status | drop_none(
            configError=self.policy.config_error,
            killedAfter=self.kill_time,
            wrongTokenAt=self.policy.invalid_token_time,
        )

    @register_action("capabilities")
    def get_capabilities(self, context: RequestContext) -> Json:
        """Show tools, roots and limits."""
        self.catalog.refresh_lists(context, self.catalog.list_upstreams(context))
        scopes = self.policy.get_scopes(MAIN_CLIENT)
        names = [listing["name"] for listing in self.catalog.list_tools(context)]
        return {
            "protocols": SUPPORTED_VERSIONS,
            "tools": [name for name in names if self.catalog.tools[name].tool.is_permitted(scopes)],
            "termux": sorted(find_installed_commands()),
            "grants": describe_access(self.policy.config)["grants"],
            "roots": list(PathResolver(context).directories),
            "limits": {
                "request": MAX_REQUEST_SIZE,
                "response": MAX_RESPONSE_SIZE,
                "page": PAGE_SIZE,
                "read": MAX_READ_SIZE,
                "edit": MAX_EDIT_SIZE,
                "concurrency": self.policy.file_slots.capacity,
                "jobs": MAX_RUNNING_JOBS,
            },
        }

    @register_action("permissions")
    def list_permissions(self, context: RequestContext) -> Json:
        """List what each Termux command needs."""

        def describe_command(command: TermuxCommand) -> Json:
            return {
                "command": command.name,
                "found": command.name in find_installed_commands(),
                "grant": command.grant,
                "granted": command.grant in context.scopes,
                "android": dict.fromkeys(command.permissions.split(), "unknown"),  # not queryable
            }

        groups = {name: list(map(describe_command, group)) for name, group in TERMUX_GROUPS.items()}
        return {"groups": groups, "notes": TERMUX_NOTES}

    @register_action("gateway.stop", needs_daemon=True)
    def stop_gateway(self, context: RequestContext) -> Json:
        """Stop the gateway."""
        self.policy.is_stopping = True
        return {"stopping": True}

    @register_action("tokens.rotate")
    def rotate_tokens(
        self, context: RequestContext, which: Literal["mcp", "admin", "both"] = "both"
    ) -> Json:
        """Replace tokens, and return them."""
        tokens = {
            f"{kind}Token": generate_token() for kind in ("mcp", "admin") if which in (kind, "both")
        }
        with self.edit_and_apply(context) as config:
            config |= tokens
        return tokens

    @register_action("pair.revoke")
    def revoke_pairings(self, context: RequestContext) -> Json:
        """Revoke every client, and end its work."""
        tokens = {"mcpToken": generate_token(), "adminToken": generate_token()}
        with self.edit_and_apply(context) as config:
            config |= tokens | {"clients": {}}
        self.policy.cancel_all(DeniedError("The owner has revoked every token."))
        return {"revoked": list(tokens)}

    @register_action("clients.list")
    def list_clients(self, context: RequestContext) -> Json:
        """List the named clients."""
        rows = []
        for name, client in self.policy.config["clients"].items():
            scopes = self.policy.get_scopes(name)
            scopes &= {*client.get("only", filter(re.compile(SCOPE_PATTERN).fullmatch, scopes))}
            rows.append({"id": name, **omit_keys(client, ["token"]), "rights": sorted(scopes)})
        return {"clients": rows}

    @register_action("clients.remove")
    def remove_client(self, context: RequestContext, id: Id) -> Json:
        """Revoke one client, and end its work."""
        return self.remove_entry(context, "clients", id)

    @register_action("changes.list")
    def list_changes(self, context: RequestContext) -> Json:
        """List the changes that can be undone."""
        return {
            "changes": list(itertools.islice(HISTORY.list_changes(context), 10 * MIN_KEPT_CHANGES))
        }

    @register_action("changes.undo")
    def undo_change(self, context: RequestContext, change: str, partial: bool = False) -> Json:
        """Undo a change to files."""
        return undo_change(context, change, partial)

    @register_action("trash.list")
    def list_trashes(self, context: RequestContext) -> Json:
        """List each trash with its size."""
        return self.measure_or_empty_trashes(context, cutoff=None)

    @register_action("trash.empty")
    def empty_trashes(
        self, context: RequestContext, olderThan: Annotated[int, constrain_range(0, 10_000)] = 0
    ) -> Json:
        """Permanently delete what is in the trash."""
        context.log_intent(**drop_falsy(olderThan=olderThan))
        return self.measure_or_empty_trashes(
            context, cutoff=compute_id_cutoff(olderThan) if olderThan else "~"
        )

    def measure_or_empty_trashes(self, context: RequestContext, cutoff: str | None) -> Json:
        """Measure our directories in each trash, or remove those whose id is below `cutoff`.

        `~` sorts after every id. Other entries stay, because Obsidian has its own `.trash`.
        """
        rows = []
        with lock_roots(context) as resolver:
            for trash in resolver.list_trashes():
                listing = next(resolver.walk_tree(trash, []))
                size = 0
                for child in listing.children:
                    if re.fullmatch(CHANGE_ID_PATTERN, child.name) and child.name < (cutoff or "~"):
                        path = listing.get_child_path(child).relocate(trash, trash)
                        size += measure_tree(resolver, Entry(path, path.lstat()), lambda: None)[
                            "size"
                        ]
                        if cutoff:
                            path.remove()
                rows.append({"path": abbreviate_home(trash), "size": size})
        adjust_disk_reserve()
        return {"trashes": rows}

    @register_action("jobs.list", needs_daemon=True)
    def list_jobs(self, context: RequestContext, job: str = "") -> Json:
        """List the jobs."""
        return {"jobs": describe_jobs(context, job)}

    @register_action("jobs.output", needs_daemon=True)
    def read_job_output(
        self,
        context: RequestContext,
        job: str,
        offset: ByteOffset = 0,
        limit: OutputLimit = PAGE_SIZE,
        wait: Wait = 0,
    ) -> Json:
        """Read a job's output."""
        metadata, text = read_output_page(
            wait_for_page(context, job, offset, limit, wait), offset, limit
        )
        return metadata | {"output": text}

    @register_action("jobs.cancel", needs_daemon=True)
    def cancel_job(self, context: RequestContext, job: str) -> Json:
        """Terminate a job."""
        return cancel_job(context, job)

    @register_action("jobs.cleanup", needs_daemon=True)
    def remove_jobs(self, context: RequestContext, job: str | None = None) -> Json:
        """Remove finished jobs."""
        return remove_finished_jobs(context, job)

    @register_action("profiles.list")
    def list_profiles(self, context: RequestContext) -> Json:
        """List the profiles."""
        return {
            "profiles": list(
                itertools.starmap(self.describe_entry, self.policy.config["profiles"].items())
            )
        }

    @register_action("profiles.upsert")
    def upsert_profile(
        self, context: RequestContext, id: Id, **fields: Unpack[ProfileConfig]
    ) -> Json:
        """Add or replace a profile."""
        check_program_trust(self.policy.config, dict(fields))
        with self.edit_and_apply(context) as config:
            config["profiles"][id] = fields
        return {"id": id, "tool": f"profile_{id}"}

    @register_action("profiles.remove")
    def remove_profile(self, context: RequestContext, id: Id) -> Json:
        """Remove a profile, and end its jobs."""
        return self.remove_entry(context, "profiles", id)

    def describe_upstream(self, upstream_id: str, entry: Json) -> Json:
        row = self.describe_entry(upstream_id, entry)
        upstream = self.catalog.pool.upstreams.get(upstream_id)
        if not upstream:
            return row | {"state": "stopped" if entry.get("enabled", True) else "disabled"}
        state = "starting" if upstream.is_updating else upstream.state.name.lower()
        texts = [upstream.error, upstream.stderr.decode(errors="replace")]
        error, stderr = self.policy.redact_diagnostics(texts, upstream.secrets)
        with self.catalog.condition:
            items = list(self.catalog.list_exposed_items(TOOL_LIST))
        if any("allowedTools" in reason for reason in upstream.excluded_tools.values()):
            row["toAllowTheRest"] = format_update_command(upstream_id, "allowedTools='*'")
        return row | {
            "state": "failed" if error else state,
            "tools": [item.listing["name"] for item in items if item.upstream is upstream],
            "heldBack": upstream.excluded_tools,
            "error": error[:KIB],
            "stderr": stderr[-KIB:],
        }

    @register_action("upstreams.list")
    def list_upstreams(self, context: RequestContext) -> Json:
        """List the upstreams and their tools."""
        unlisted = [
            upstream for upstream in self.catalog.list_upstreams(context) if not upstream.lists
        ]
        self.catalog.refresh_lists(context, unlisted, force=True)
        entries = self.policy.config["upstreams"].items()
        return {"upstreams": list(itertools.starmap(self.describe_upstream, entries))}

    def merge_upstream(self, upstream_id: str, saved: Json, changes: Json) -> Json:
        """Return the validated entry. An `allowedTools` of `*` is left to `allow_all_tools`."""
        if re.search(VARIABLE_PATTERN, format_json(changes)):
            raise ValidationError("It has a ${placeholder}. Replace that with the value itself.")
        if requests_all_tools(changes):
            if not self.catalog.is_daemon:
                raise NotRunningError
            changes = omit_keys(changes, ["allowedTools"])
        entry = validate_object(UPSTREAM_SCHEMA, saved | changes)
        validate_config(self.policy.config | {"upstreams": {upstream_id: entry}})
        if "url" in entry:
            check_upstream_url(entry["url"], self.catalog.pool.own_port)
        return entry

    def allow_all_tools(self, context: RequestContext, upstream_id: str) -> None:
        """Save the names of the current tools, so that one added later is not exposed unasked."""
        upstream = self.catalog.pool.upstreams.get(upstream_id)
        if upstream:
            self.catalog.refresh_lists(context, [upstream], force=True)
        if not upstream or not upstream.lists:
            row = self.describe_upstream(upstream_id, self.policy.config["upstreams"][upstream_id])
            reason = (
                f"{upstream_id} is {row['state']}, and has listed no tools. {row.get('error', '')}"
            )
            raise GatewayError(f"The entry is saved, but allowedTools is unchanged: {reason}")
        with self.edit_and_apply(context) as config:
            config["upstreams"][upstream_id]["allowedTools"] = list(
                upstream.lists.items[TOOL_LIST.key]
            )

    def build_import_report(self, upstream_id: str, entry: Json) -> Json:
        row = self.describe_upstream(upstream_id, entry)
        report = drop_falsy(
            **pick_keys(row, ["id", "state", "heldBack", "toAllowTheRest", "error"])
        )
        report["tools"] = row.get("tools", [])
        if row["state"] == "idle":  # it has been listed, and starts again when it is called
            report["state"] = "ready"
        if row["state"] == "failed":
            report["stderr"] = row["stderr"]
        if problem := self.find_trust_problem(entry):
            report |= {
                "error": problem,
                "toTrust": format_update_command(upstream_id, "trustRoots=true"),
            }

        return report

    @register_action("upstreams.import")
    def import_upstreams(self, context: RequestContext, /, **fields: Any) -> Json:
        """Add the servers of another app's config."""
        servers = (
            fields.get("mcpServers") or fields.get("servers") or get_field(fields, "mcp", "servers")
        )
        if type(servers) is not dict:
            raise ValidationError("params needs mcpServers or servers, with at least one server.")
        changes = {}
        entries = {}
        problems = []
        notes = ["An upstream is not confined to the roots: it can do whatever its program can."]
        for name, foreign in servers.items():
            upstream_id = derive_upstream_id(name)
            saved = omit_keys(self.policy.config["upstreams"].get(upstream_id, {}), SERVER_KEYS)
            try:
                if upstream_id in entries:
                    raise ValidationError(f"Another entry also becomes {upstream_id}. Rename one.")
                if upstream_id in self.policy.config["upstreams"]:
                    notes.append(f"The saved upstream {upstream_id} was replaced.")
                changes[upstream_id] = convert_imported_entry(foreign, notes)
                entries[upstream_id] = self.merge_upstream(upstream_id, saved, changes[upstream_id])
            except GatewayError as error:
                problems.append(f"{name[:60]!r}: {error}")
        if problems:
            raise ValidationError(f"Nothing was imported. {' '.join(problems)}")

        with self.edit_and_apply(context) as config:
            config["upstreams"] |= entries
        upstreams = list(pick_keys(self.catalog.pool.upstreams, entries).values())
        self.catalog.refresh_lists(context, upstreams, force=True)
        for upstream_id in entries:
            if requests_all_tools(changes[upstream_id]):
                self.allow_all_tools(context, upstream_id)
        reports = list(itertools.starmap(self.build_import_report, entries.items()))
        return {"imported": list(entries), "servers": reports, "notes": [*notes, REFRESH_HINT]}

    @register_action("upstreams.update")
    def update_upstream(self, context: RequestContext, /, id: Id, **fields: Any) -> Json:
        """Change some fields of an upstream."""
        with self.edit_and_apply(context) as config:
            config["upstreams"][id] = self.merge_upstream(
                id, get_config_entry(config["upstreams"], id), fields
            )
        if requests_all_tools(fields):
            self.allow_all_tools(context, id)
        upstream = self.catalog.pool.upstreams.get(id)
        if upstream and upstream.unknown_tools:  # the server may have added them
            self.catalog.refresh_lists(context, [upstream], force=True)
        entry = self.policy.config["upstreams"][id]
        return self.describe_entry(id, entry) | drop_falsy(
            unknownTools=upstream and upstream.unknown_tools, error=self.find_trust_problem(entry)
        )

    @register_action("upstreams.remove")
    def remove_upstream(self, context: RequestContext, id: Id) -> Json:
        """Remove an upstream."""
        return self.remove_entry(context, "upstreams", id)

    def diagnose_gateway(self) -> Iterator[Finding]:
        policy = self.policy
        if policy.config_error:
            yield Finding("fault", "The config is invalid.", policy.config_error)
        if self.catalog.is_daemon:
            yield Finding("ok", f"The gateway runs at {self.url}.")
        else:
            try:
                open_listener(policy.config).close()
                yield Finding(
                    "note", "The gateway is not running.", f"Run {format_command('start')}."
                )
            except GatewayError as error:
                yield Finding("fault", str(error))
        if self.kill_time:
            fix = f"{format_command('start --auto-restart')} restarts it. See the notes."
            yield Finding("note", describe_kill(self.kill_time), fix)
        if not BOOT_SCRIPT.try_lstat():
            fix = f"Copy the project's file termux-boot to {abbreviate_home(BOOT_SCRIPT)}."
            yield Finding("note", "Nothing starts it at boot.", fix)
        if policy.invalid_token_time:
            finding = f"A wrong token was last tried at {policy.invalid_token_time}."
            yield Finding("note", finding, "If that was an app of yours, pair it again.")
        for origin in sorted(set(policy.rejected_origins) - set(policy.config["origins"])):
            fix = f"If it is yours, run {format_command('allow ' + origin)}."
            yield Finding("note", f"{origin} was rejected.", fix)

    def diagnose_storage(self, context: RequestContext) -> Iterator[Finding]:
        for path, mode in ((CONFIG_FILE, "600"), (DATA_DIR, "700")):
            metadata = path.try_lstat()
            if metadata and get_kind(metadata) != "link" and metadata.st_mode & 0o077:
                yield Finding(
                    "fault", f"Others may read {path}.", f"Run `chmod {mode} {shlex.quote(path)}`."
                )
        resolver = PathResolver(context)
        if "storage" in context.scopes and not resolver.rules.storage_roots:
            yield Finding("fault", "Shared storage is not set up.", "Run `termux-setup-storage`.")
        trash_fix = f"{format_command('trash --empty')} frees that space permanently."
        volumes: dict[str, ReadablePath] = {HOME_DIR: DATA_DIR}
        for root in resolver.directories:
            try:
                with resolver.open_path(root, "folder") as directory:
                    volumes[root] = directory.path
            except GatewayError, OSError:
                yield Finding(
                    "fault", f"The root {root} cannot be read.", "Create it, or `deny` it."
                )
        for name, volume in volumes.items():
            if volume.count_free_bytes() < RESERVE_SIZE:
                yield Finding("fault", f"The disk of {name} is full.", OS_ERROR_HINTS[errno.ENOSPC])
        with suppress(GatewayError, OSError):
            for row in self.list_trashes(context)["trashes"]:
                yield Finding(
                    "note", f"The trash {row['path']} holds {format_size(row['size'])}.", trash_fix
                )

        for path in HISTORY.paths.copy().values():
            with skip_if_corrupt(path):
                Journal.load(path)
        for path in sorted(filter(StatePath.try_lstat, CORRUPT_RECORDS.copy())):
            finding = (
                f"{abbreviate_home(path)} is corrupt or from a newer version, so it is skipped."
            )
            yield Finding("fault", finding, "Repair or remove it, and restart the gateway.")

    def diagnose_programs(self, context: RequestContext) -> Iterator[Finding]:
        config = self.policy.config
        for profile_id, entry in config["profiles"].items():
            if problem := self.find_trust_problem(entry):
                yield Finding("fault", f"Profile {profile_id} cannot start.", problem)
        for row in self.list_upstreams(context)["upstreams"]:
            if row["state"] != "disabled" and (
                problem := self.find_trust_problem(config["upstreams"][row["id"]])
            ):
                command = format_update_command(row["id"], "trustRoots=true")
                yield Finding(
                    "fault",
                    f"Upstream {row['id']} cannot start. {problem}",
                    f"For that, run `{command}`.",
                )
            elif row["state"] == "failed":
                finding = f"Upstream {row['id']}: {row['error']} {row['stderr']}"
                yield Finding("fault", finding, "Check its command, cwd or url.")
            elif row["state"] == "starting":
                yield Finding(
                    "note", f"Upstream {row['id']} is starting.", "That may take minutes."
                )

    def diagnose_termux_api(self) -> Finding:
        """Run a harmless command, because its presence on PATH proves nothing about the app."""
        if "termux-battery-status" not in find_installed_commands():
            finding = "There are no phone tools: the Termux:API commands were not found at start."
            fix = f"On a phone, run `pkg install termux-api` and {format_command('restart')}."
            return Finding("note", finding, fix)
        result = try_helper("probe-termux-api")
        status = try_parse_json(result.stdout) if result else None
        if status is None or is_error_value(status):
            return Finding(
                "fault", "The Termux:API app does not respond.", "Install it; open it once."
            )
        return Finding("ok", "The Termux:API app responds.")

    @register_action("doctor")
    def run_diagnostics(self, context: RequestContext) -> Json:
        """Find problems and their fixes."""
        findings = [*self.diagnose_gateway(), *self.diagnose_storage(context)]
        findings += [*self.diagnose_programs(context), self.diagnose_termux_api()]
        findings.sort(key=lambda finding: FINDING_LEVELS.index(finding.level))
        return {
            "healthy": findings[0].level != "fault",
            "findings": [finding._asdict() for finding in findings],
            "groups": self.list_permissions(context)["groups"],
            "notes": TERMUX_NOTES + ANDROID_NOTES,
        }


def format_size(size: int) -> str:
    return f"{size / MIB:.1f} MiB ({size} bytes)"


# ==== Daemon ======================================================================================
# This and the following sections run for the owner. No tool can reach them.
#
# DAEMON_FILE says `serving` until the daemon stops deliberately. If it says so but is not locked,
# the daemon was killed. Only then does the scheduler or a stdio relay start it again.

STOP_TIMEOUT = 20  # from SIGTERM to SIGKILL
HEALTH_TIMEOUT = 3
START_LOCK = DATA_DIR / "start"  # held while a gateway starts or stops
WAKE_LOCK_MARKER = DATA_DIR / "wake-lock-held"
LOGIN_PATH_FILE = DATA_DIR / "login-path"
PRELOAD_PATHS = (f"{PREFIX}/lib/libtermux-exec-ld-preload.so", f"{PREFIX}/lib/libtermux-exec.so")


def format_mcp_url(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}{MCP_PATH}"


def write_daemon_record(fd: int, record: Json) -> None:
    os.pwrite(fd, encode_json(record).ljust(200), 0)  # in place, since the disk may be full


def find_kill_time() -> str | None:
    """If the last gateway was killed, return the last time at which it is known to have run."""
    if not get_field(try_parse_json(DAEMON_FILE.read_bytes()), "serving") or find_daemon():
        return None
    files = filter(None, (DAEMON_FILE.try_lstat(), AUDIT_LOG.path.try_lstat()))
    return format_local_time(max(metadata.st_mtime for metadata in files))


def log_previous_kill() -> str | None:
    if kill_time := find_kill_time():
        DAEMON_LOG.write(describe_kill(kill_time))
    return kill_time


def check_health(timeout: float) -> bool:
    """Return whether the daemon responds. Like any request, this applies a changed config."""
    request = HttpRequest("GET", {}, timeout=timeout)
    with (
        suppress(GatewayError),
        request_daemon(CancellationToken(), "/health", request) as response,
    ):
        return response.status == 200
    return False


def recover_state() -> None:
    """Load the jobs and the history, and end all that a gateway has left unfinished."""
    create_state_directories()
    for name in STOP_ARGUMENTS:
        stop_effect(name)
    JOBS.load_jobs()
    JOBS.terminate_orphans()
    HISTORY.load_and_recover()
    PHOTO_FILE.remove()


def set_wake_lock(is_requested: Callable[[], object]) -> None:
    """Acquire Termux's single wake lock, or release it if the gateway acquired it."""
    with suppress(OSError), (DATA_DIR / "wake").lock():
        if is_requested() and shutil.which("termux-wake-lock"):
            WAKE_LOCK_MARKER.write_atomically(b"")
            try_helper("acquire-wake-lock")
        elif WAKE_LOCK_MARKER.try_lstat():
            WAKE_LOCK_MARKER.remove()
            try_helper("release-wake-lock")


def release_wake_lock() -> None:
    set_wake_lock(lambda: False)


def restore_login_environment() -> None:
    """Give children the environment of a login, also after a start at boot or by the scheduler.

    Only Termux's `login` sets LD_PRELOAD, which `#!/usr/bin/env` needs, and the owner's PATH.
    """
    preload_path = next(filter(os.path.isfile, PRELOAD_PATHS), None)
    if preload_path and "LD_PRELOAD" in os.environ:
        with suppress(OSError):
            LOGIN_PATH_FILE.write_atomically(os.environb.get(b"PATH", b""))
    elif preload_path:
        os.environ["LD_PRELOAD"] = preload_path
        result = try_helper("probe-exec")
        if not result or result.exit_code:  # some phones do not allow it; `login` tests this too
            del os.environ["LD_PRELOAD"]
        elif login_path := LOGIN_PATH_FILE.read_bytes():
            os.environb[b"PATH"] = login_path


def schedule_restart() -> bool:
    variables = pick_keys(dict(os.environ), ["XDG_CONFIG_HOME", "XDG_DATA_HOME"])
    # In the foreground it counts as a running task, which keeps Termux itself alive.
    command = shlex.join([*get_self_argv(), "start", "--foreground", "--if-killed"])
    lines = [f"#!{shutil.which('sh')}"]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    lines += [f"exec {command} >/dev/null 2>&1\n"]
    with suppress(GatewayError, OSError):
        RESTART_SCRIPT.write_atomically(os.fsencode("\n".join(lines)), 0o700)
        output = run_helper("schedule-restart").stdout
        return output.startswith(b"Scheduling") and b"response 0" not in output
    return False


def cancel_restart() -> None:
    if RESTART_SCRIPT.try_lstat():  # if Android misses this, the job finds no kill and exits
        try_helper("cancel-restart")


class Daemon:
    """Construct it under START_LOCK, in the process that is to serve."""

    def __init__(self, listener: socket.socket) -> None:
        threading.stack_size(4 * MIB)  # with Android's 1 MiB, deep JSON crashes the interpreter
        threading.excepthook = lambda arguments: log_internal_error(arguments.exc_value)
        kill_time = log_previous_kill()
        restore_login_environment()
        find_installed_commands()
        recover_state()
        adjust_disk_reserve()

        self.policy = Policy()
        host, port, *_ = listener.getsockname()
        self.record = {"pid": os.getpid(), "url": format_mcp_url(host, port), "mark": MARKER_PREFIX}
        self.catalog = Catalog(self.policy, port, is_daemon=True)
        self.dispatcher = Dispatcher(self.policy, self.catalog)
        self.admin = Admin(self.policy, self.catalog, format_mcp_url(host, port), kill_time)
        self.server = HttpServer(listener, self.policy, self.dispatch_request)
        self.requests_wake_lock: bool | None = None

        fd = os.open(DAEMON_FILE, os.O_RDWR | os.O_CREAT, 0o600)
        write_daemon_record(fd, self.record | {"serving": True})
        fcntl.flock(fd, fcntl.LOCK_EX)
        os.dup2(fd, 0)
        os.close(fd)
        self.policy.subscribers.append(self.apply_wake_lock)
        self.policy.refresh()
        DAEMON_LOG.write(f"started {VERSION} at {self.admin.url}")

    def dispatch_request(self, connection: Connection, body: Any) -> Response:
        if connection.path == MCP_PATH:
            return self.dispatcher.handle_http_request(connection, body)
        reply = self.admin.handle_request(connection.principal, body)
        return Response(200 if reply["ok"] else 400, encode_json(reply))

    def apply_wake_lock(self, config: Json) -> None:
        if self.requests_wake_lock != config["wakeLock"]:
            self.requests_wake_lock = config["wakeLock"]
            run_in_thread(set_wake_lock, lambda: self.requests_wake_lock)  # takes about a second

    def serve_and_exit(self) -> NoReturn:
        self.server.serve_until_signal()
        self.policy.is_stopping = True
        has_wake_lock = self.requests_wake_lock
        self.requests_wake_lock = False
        try:
            write_daemon_record(0, self.record)
            self.policy.cancel_all(GatewayError("The gateway is stopping."))
            deadline = time.monotonic() + 3 * KILL_GRACE_PERIOD
            for thread in filter(None, [u.close() for u in self.catalog.pool.upstreams.values()]):
                thread.join(deadline - time.monotonic())
            while self.policy.contexts and time.monotonic() < deadline:
                time.sleep(0.002)
            create_state_directories()
            ProcessTree(MARKER_PREFIX, []).terminate()
            if has_wake_lock and not DAEMON_FILE.try_lstat():  # the data directory was deleted
                WAKE_LOCK_MARKER.write_atomically(b"")
            release_wake_lock()
            DAEMON_LOG.write("stopped")
        finally:
            self.server.socket.shutdown(socket.SHUT_RDWR)
            os._exit(0)


def terminate_daemon() -> None:
    if daemon := find_daemon():
        deadline = time.monotonic() + STOP_TIMEOUT
        with suppress(ProcessLookupError):
            os.kill(daemon.pid, signal.SIGTERM)
            os.kill(daemon.pid, signal.SIGCONT)  # it may be suspended
            while find_daemon() == daemon:
                if time.monotonic() > deadline:
                    os.kill(daemon.pid, signal.SIGKILL)
                time.sleep(0.003)


def stop_daemon() -> None:
    """Stop the gateway so that nothing restarts it, and leave nothing of it running."""
    create_state_directories()
    with START_LOCK.lock():
        log_previous_kill()
        terminate_daemon()
        with suppress(FileNotFoundError), DAEMON_FILE.open_stream("r+b") as file:
            write_daemon_record(file.fileno(), {})
        recover_state()
        release_wake_lock()
        cancel_restart()


def start_daemon(in_foreground: bool, only_if_killed: bool) -> Daemon | None:
    """Return the daemon in the process that must serve, and None in any other."""
    with START_LOCK.lock():
        if check_health(CONNECT_TIMEOUT):
            set_wake_lock(lambda: read_config()["wakeLock"])  # another program may have released it
            return None
        if only_if_killed and not find_kill_time():
            raise NotRunningError
        terminate_daemon()  # one that is suspended or stopping
        os.chdir(WORK_DIR)
        try:
            listener = open_listener(read_config())
        except GatewayError:
            release_wake_lock()
            raise
        if in_foreground:
            return Daemon(listener)

        read_fd, write_fd = os.pipe()
        with open(read_fd, "rb") as ready_pipe, open(write_fd, "wb") as child_end:
            if os.fork() == 0:
                os.setsid()
                with open(os.devnull, "r+b") as null_file:
                    for fd in range(3):
                        os.dup2(null_file.fileno(), fd)
                return Daemon(listener)
            child_end.close()
            listener.close()
            ready_pipe.read()  # returns when the child has closed its end
        if not check_health(STOP_TIMEOUT):
            raise GatewayError(
                f"It did not start. {format_command('start --foreground')} shows why."
            )
        return None


# ==== Stdio relay =================================================================================

STREAM_RETRY_PERIOD = 10  # how long the relay waits for a restart, to reopen its stream


class StdioRelay:
    """Sends each line of stdin to the daemon as an HTTP request, and the responses to stdout.

    Each request has its own thread, so that others can overtake or cancel it. The bearer token is
    read only once, so revoking it ends the relay's access.
    """

    def __init__(self, bearer_token: str) -> None:
        self.bearer_token = bearer_token
        self.session: str | None = None  # signed here, as the daemon would sign it
        self.condition = threading.Condition()  # guards stdout; notified when a request ends
        self.pending: dict[str, CancellationToken] = {}  # by request id, as JSON
        self.listener: threading.Thread | None = None

    def write_message(self, data: bytes) -> None:
        with self.condition, suppress(OSError):
            sys.stdout.buffer.write(data + b"\n")
            sys.stdout.buffer.flush()

    def send_request(
        self, token: CancellationToken, method: str, message: Any, body: bytes
    ) -> HttpExchange:
        headers = encode_routing_headers(get_routing_values(message)) | {
            "authorization": f"Bearer {self.bearer_token}",
            "mcp-session-id": self.session or create_session(self.bearer_token, {}),
            STDIO_HEADER: "1",
        }
        return request_daemon(token, MCP_PATH, HttpRequest(method, headers, body))

    def handle_line(self, line: bytes) -> None:
        message = try_parse_json(line)
        method = get_field(message, "method")
        if method == CANCELLED_METHOD:  # the disconnect tells the daemon
            key = format_json(get_field(message, "params", "requestId"))
            self.pending.get(key, CancellationToken()).cancel()
            return
        if find_kill_time():
            run_self("start", "--if-killed")
        if self.session and not (self.listener and self.listener.is_alive()):
            has_started = threading.Event()
            self.listener = run_in_thread(self.relay_notifications, has_started)
            has_started.wait(HEALTH_TIMEOUT)  # so that no change after this request is missed
        if method == "initialize":
            self.session = create_session(self.bearer_token, message.get("params"))

        key = format_json(get_field(message, "id"))
        token = self.pending[key] = CancellationToken()
        if (
            method != "initialize"
            and key != "null"
            and len(self.pending) < MAX_CLIENT_CONNECTIONS // 2
        ):
            run_in_thread(self.relay_message, token, message, line)
        else:
            self.relay_message(token, message, line)

    def relay_message(self, token: CancellationToken, message: Any, line: bytes) -> None:
        request_id = get_field(message, "id")
        is_subscribed = False
        try:
            with (
                suppress(CancelledError),
                self.send_request(token, "POST", message, line) as response,
            ):
                if response.status >= 400 and get_field(message, "method"):  # it may lack the id
                    raise parse_rpc_error(
                        read_first_message(response).get("error"), response.status
                    )
                is_subscribed = get_field(message, "method") == "subscriptions/listen"
                for data in filter(None, read_messages(response)):
                    self.write_message(data)
        except GatewayError as error:
            rpc_error = (
                error if isinstance(error, RpcError) else RpcError(INTERNAL_ERROR, str(error))
            )
            if request_id is not None:
                self.write_message(encode_json(build_rpc_error(rpc_error, request_id)))
        finally:
            if is_subscribed and not token.error:
                params = {"requestId": request_id}
                self.write_message(
                    encode_json(build_message(method=CANCELLED_METHOD, params=params))
                )
            self.pending.pop(format_json(request_id), None)
            notify_waiters(self.condition)

    def relay_notifications(self, has_started: threading.Event) -> None:
        deadline = time.monotonic() + STREAM_RETRY_PERIOD
        while time.monotonic() < deadline:
            was_open = False
            with (
                suppress(GatewayError),
                self.send_request(CancellationToken(), "GET", None, b"") as response,
            ):
                has_started.set()
                was_open = is_event_stream(response)
                for data in read_messages(response) if was_open else ():
                    self.write_message(data)
            if was_open:
                deadline = time.monotonic() + STREAM_RETRY_PERIOD
            has_started.set()
            time.sleep(0.1)

    def serve_and_exit(self) -> NoReturn:
        while line := sys.stdin.buffer.readline(16 * MAX_REQUEST_SIZE):  # to reject it by its id
            if line.strip():
                self.handle_line(line)
        with self.condition:  # quick responses are still written
            self.condition.wait_for(lambda: not self.pending, KILL_GRACE_PERIOD / 2)
            os._exit(0)


# ==== Command line ================================================================================

UNPRINTABLE_PATTERN = "\r(?!\n)|[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
SULLYOS_ORIGINS = (
    "https://qegj567-cloud.github.io https://sully-os-nu.vercel.app https://friedsully.com"
)
REPR_PATTERN = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[\w.-]+"""
CALL_LINE_PATTERN = r"(\S+) (\S+ \S+) ([a-z]+) [0-9.]+ms(.*)"
DETAIL_LABELS = dict.fromkeys(["path", "source", "command", "target", "name", "id"], "")
DETAIL_LABELS |= {"destination": "to ", "undone": "undoes "}
DURATION_UNITS = {"s": 1, "m": 60, "h": 3600}
EXPLICIT_GRANTS = ("purge", "shell")  # `allow all` omits them
COMMANDS_REJECTED_IN_JOBS = ("restart", "update", "uninstall", "stdio")


def escape_control_characters(text: str) -> str:
    return re.sub(UNPRINTABLE_PATTERN, lambda match: f"\\u{ord(match[0]):04x}", text)


def print_lines(*lines: str) -> None:
    print(escape_control_characters("\n".join(lines)), flush=True)


def print_wrapped(*lines: str) -> None:
    width = shutil.get_terminal_size((MAX_SAFE_INTEGER, 24)).columns
    wrapper = textwrap.TextWrapper(width, subsequent_indent="  ", break_on_hyphens=False)
    print_lines(*map(wrapper.fill, lines))


def print_warning(text: str) -> None:
    print(escape_control_characters(text), file=sys.stderr, flush=True)


def read_json_argument(argument: str) -> Any:
    data = os.fsencode(argument)
    if argument == "-":
        data = sys.stdin.buffer.read()
    elif argument.startswith("@"):
        with open(os.path.expanduser(argument[1:]), "rb") as file:
            data = file.read()
    return parse_json_file(data, allow_comments=True)


def assign_value(target: Json, schema: Any, key: str, text: str | None) -> None:
    """Set the dotted `key` to `text`, converted by `schema`, or append to it if it is a list."""
    name, _, rest = key.partition(".")
    field_schema = get_field(schema, "properties", name) or get_field(
        schema, "additionalProperties"
    )
    types = get_allowed_types(field_schema)
    value = coerce_value(field_schema, text)
    if rest and str not in types and type(target.setdefault(name, {})) is dict:
        assign_value(target[name], field_schema, rest, text)
    elif list in types and type(value) is str and type(target.setdefault(key, [])) is list:
        target[key].append(coerce_value(get_field(field_schema, "items"), text))
    elif key in target:
        raise UsageError(f"{key} is given twice, but it is not a list.")
    else:
        target[key] = value


def parse_params(words: list[str], get_schema: Callable[[], Any], allow_null: bool) -> Any:
    if len(words) == 1 and re.match(r"\s*\{|@|-$", words[0]):
        return read_json_argument(words[0])
    params: Json = {}
    schema = words and get_schema()
    for word in words:
        key, separator, text = word.partition("=")
        if not (key and separator):
            raise UsageError(f"{word!r} is not KEY=VALUE. JSON, @FILE or - for stdin also work.")
        if text.startswith(("\u2018", "\u201c")):
            raise UsageError(f"{key} starts with a curly quote. Use straight quotes, or JSON.")
        if key.endswith(".args") and text.startswith("~/"):  # as bash does for `args=~/`
            text = os.path.expanduser(text)
        assign_value(params, schema, key, None if allow_null and text == "null" else text)
    return params


def parse_admin_params(action: str, words: list[str]) -> Any:
    schemas = {name: row.schema for name, row in ADMIN_ACTIONS.items()}
    schemas["upstreams.update"] = UPSTREAM_SCHEMA
    schemas["upstreams.import"] = build_schema(dict[str, dict[str, UpstreamConfig]])
    params = parse_params(words, partial(schemas.get, action), allow_null=True)
    if action == "upstreams.import":  # the rest of an app's config may exceed the size of a request
        return pick_keys(get_object(params), ["mcpServers", "servers", "mcp"])
    for key in ("env", "headers"):  # `env.NAME=x` keeps the other variables
        if action == "upstreams.update" and any(word.startswith(f"{key}.") for word in words):
            saved = get_object(read_config()["upstreams"], str(params.get("id")), key)
            params[key] = saved | get_object(params, key)
    return params


def require_daemon() -> DaemonAddress:
    if daemon := find_daemon():
        return daemon
    kill_time = find_kill_time()
    raise NotRunningError(f"{describe_kill(kill_time)} " if kill_time else "")


def post_message(path: Literal["/mcp", "/admin/v1"], headers: Headers, message: Json) -> Json:
    daemon = require_daemon()
    if not check_health(HEALTH_TIMEOUT):
        remedy = f"Run {format_command('restart')} or {format_command('stop')}."
        raise GatewayError(
            f"The gateway (pid {daemon.pid}) does not respond; it may be frozen. {remedy}"
        )
    token = read_config()["mcpToken" if path == MCP_PATH else "adminToken"]
    request = HttpRequest(
        "POST", headers | {"authorization": f"Bearer {token}"}, encode_json(message)
    )
    with request_daemon(CancellationToken(), path, request) as response:
        return read_first_message(response)


def send_admin_request(action: str, params: object) -> Json:
    """Run an action in the daemon, or in this process if there is none."""
    request = {"action": action, "params": params}
    create_state_directories()
    with START_LOCK.lock():
        if not find_daemon():
            config = update_config()
            recover_state()
            policy = Policy()
            admin = Admin(
                policy, Catalog(policy, config["port"], is_daemon=False), "", find_kill_time()
            )
            policy.refresh()
            principal = policy.authenticate(policy.config["adminToken"])
            assert principal
            return admin.handle_request(principal, request)
    return post_message(ADMIN_PATH, {}, request)


def get_reply_result(reply: Json) -> Json:
    if "result" not in reply:
        raise GatewayError(str(get_field(reply, "error", "message")))
    return get_object(reply, "result")


def call_admin(action: str, **params: object) -> Json:
    return get_reply_result(send_admin_request(action, params))


def apply_config_now(config: Json) -> None:
    """Make a revocation take effect now, and not only at the next request."""
    with START_LOCK.lock():
        if not find_daemon():
            log_scope_changes(config)
            recover_state()  # the jobs of a killed gateway may still run
            return
    if not check_health(HEALTH_TIMEOUT):
        print_warning(f"Saved, but the gateway has not confirmed it. Run {format_command('stop')}.")


def format_duration(seconds: int) -> str:
    if seconds < 100:
        return f"{seconds}s"
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"{hours}h {minutes}m" if hours else f"{minutes}m"


def format_access(access: Json) -> list[str]:
    grants = {grant: grant for grant in access["grants"]}
    for grant, seconds in access["secondsLeft"].items():
        grants[grant] = f"{grant} ({format_duration(seconds)} left)"
    clients = []
    for name, only in access["clients"].items():
        limits = "all" if only is None else " ".join(only) or "nothing"
        clients.append(f"{name} ({limits}{', read-only' * (name in access['readOnlyClients'])})")
    lists = drop_falsy(
        On=list(grants.values()) or ["no grants"],
        Profiles=access["profiles"],
        Upstreams=access["upstreams"],
        Off=[grant for grant in GRANTS if grant not in grants],
        Roots=access["roots"] or ["none"],
        Origins=access["origins"],
        Clients=clients,
    )
    return [f"{title}: {', '.join(items)}" for title, items in lists.items()]


def report_start(config: Json, is_after_kill: bool) -> None:
    url = require_daemon().url
    next_step = f"To connect a new app: {format_command('pair --client sullyos')}"
    if config["port"] and url != format_mcp_url(config["host"], config["port"]):
        next_step = f"For the new port: {format_command('restart')}"
    print_wrapped(f"Running at {url}", *format_access(describe_access(config)), next_step)
    if is_after_kill:
        return
    if not config["autoRestart"]:
        cancel_restart()
        RESTART_SCRIPT.remove()
    elif schedule_restart():
        print_wrapped("If Android kills it, the scheduler starts it again in 15 minutes or more.")
    else:
        print_warning(
            "The scheduler did not respond, so there is no auto-restart. It needs Termux:API."
        )


def run_start(
    port: int | None = None,
    foreground: bool = False,
    auto_restart: bool | None = None,
    if_killed: bool = False,
) -> None:
    """Start the gateway."""
    os.closerange(3, 256)  # or the reader of an inherited pipe would wait forever
    if if_killed and not find_kill_time():
        return
    config = update_config(port=port, autoRestart=auto_restart)
    daemon = start_daemon(foreground, if_killed)
    if not daemon:
        report_start(config, if_killed)
        return
    if foreground:
        run_in_thread(report_start, config, if_killed)  # the scheduler may be slow
    daemon.serve_and_exit()


def parse_directory(word: str) -> str | None:
    is_path = "://" not in word and (word.startswith((".", "~")) or "/" in word)
    return abbreviate_home(os.path.abspath(os.path.expanduser(word))) if is_path else None


def resolve_owner_path(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def parse_client_scope(config: Json, word: str) -> str:
    if directory := parse_directory(word):
        path = resolve_owner_path(directory)
        if not os.path.isdir(path):
            raise GatewayError(f"{directory} is not a directory. Create it first.")
        if is_in_trash(path) or not load_path_rules(config).is_accessible(path):
            command = format_command(f"allow {shlex.quote(path)}")
            raise GatewayError(f"{directory} is in no root, or is protected. First run {command}.")
        return directory
    scopes = [*GRANTS, *(f"profile:{profile_id}" for profile_id in config["profiles"])]
    scopes += [f"upstream:{upstream_id}" for upstream_id in config["upstreams"]]
    if word not in scopes:
        raise UsageError(f"{word!r} is not a directory (./name) or one of: {' '.join(scopes)}.")
    return word


def pair_client(name: str, only: list[str] | None, read_only: bool | None) -> str:
    """Create a named client or change its scopes, and return its token."""
    validate_value(build_schema(Id), name, "--name")
    with edit_config() as config:
        for other in config["clients"].keys() - {name}:
            if other.lower() == name.lower() and name not in config["clients"]:
                raise UsageError(f"{name!r} differs from the client {other!r} only in case.")
        client = config["clients"].setdefault(name, {"token": generate_token()})
        client |= drop_none(readOnly=read_only)
        if only == ["all"]:
            client.pop("only", None)
        elif only:
            client["only"] = [parse_client_scope(config, word) for word in only]
            if list_client_directories(client) and "files" not in only:
                client["only"].insert(0, "files")
    apply_config_now(config)

    scopes = list_client_scopes(config, client)
    if "shell" in (*scopes, *client.get("only", ())):
        print_warning("A client that has shell can read every token, so nothing limits it.")
    directories = list_client_directories(client)
    if "storage" in scopes and "files" not in scopes:
        print_warning("storage only adds roots. To use them, the client also needs files.")
    if disabled := sorted(set(client.get("only", ())) - scopes - set(directories)):
        print_warning(
            f"This is off for all, so the client cannot use it yet: {', '.join(disabled)}."
        )
    return str(client["token"])


def format_pairing(client: str | None, name: str | None, url: str, token: str) -> str:
    entry: Json = {"type": "http", "url": url, "headers": {"Authorization": f"Bearer {token}"}}
    match client:
        case "sullyos":
            return f"{url}\n{token}"
        case "kelivo":
            entry["baseUrl"] = entry.pop("url")
        case "rikkahub":
            entry["type"] = "streamable_http"
        case "stdio":
            command, *args = get_self_argv()
            entry = {"command": command, "args": [*args, "stdio", *format_options(name=name)]}
        case None:
            return format_indented_json({"url": url, "mcpToken": token})
    return format_indented_json({"mcpServers": {"sully": entry}})


def run_pair(
    client: str | None, name: str | None, only: list[str] | None, read_only: bool | None, copy: bool
) -> None:
    """Show an app's URL and token."""
    if (only or read_only is not None) and not name:
        raise UsageError("--only and --read-only need --name: they restrict one app's own token.")
    token = pair_client(name, only, read_only) if name else read_config()["mcpToken"]
    config = read_config()
    daemon = find_daemon()
    url = daemon.url if daemon else format_mcp_url(config["host"], config["port"])
    text = format_pairing(client, name, url, token)
    if not (client or name or copy):
        admin_fields = {"adminUrl": urljoin(url, ADMIN_PATH), "adminToken": config["adminToken"]}
        text = format_indented_json({"url": url, "mcpToken": token} | admin_fields)
    if client != "stdio":
        print_warning("This is a secret. Never paste it into a log or an issue.")
    print_lines(text)
    if client == "sullyos":
        print_lines(
            "", "For SullyOS in a browser, also run:", f"{PROGRAM_NAME} allow {SULLYOS_ORIGINS}"
        )
    if copy:  # OSC 52 sets the clipboard, without Termux:API
        copied = token if client in (None, "sullyos") else text
        print(f"\x1b]52;c;{base64.b64encode(copied.encode()).decode()}\a", end="", flush=True)
        print_warning(f"The {'token' if copied == token else 'JSON'} was sent to the clipboard.")


def parse_access_word(word: str) -> tuple[str, str]:
    """Return the config key that `word` belongs to, and its spelling there."""
    if word.lower() in GRANTS:
        return "grants", word.lower()
    if origin := re.match(f"{ORIGIN_PATTERN}(?=$|[/?#])", word.lower()):
        return "origins", origin[0].removesuffix(
            ":443" if origin[0].startswith("https:") else ":80"
        )
    if directory := parse_directory(word):
        return "roots", directory
    choices = f"{', '.join(GRANTS)}, all, an origin (https://...) or a directory (./name)"
    raise UsageError(f"{word!r} is not one of: {choices}.")


def grant_access(config: Json, word: str, seconds: int) -> None:
    key, item = parse_access_word(word)
    if seconds and key != "grants":
        raise UsageError("--for works only with grants.")
    if key == "roots":
        path = resolve_owner_path(item)
        if not os.path.isdir(path):
            raise GatewayError(f"{item} is not a directory. Create it first.")
        if load_path_rules(config).is_excluded(path, root=path):
            raise GatewayError(f"{item} is protected: it holds secrets or programs.")
    config["grantsUntil"].pop(item, None)
    if seconds:
        config["grants"] = [grant for grant in config["grants"] if grant != item]
        config["grantsUntil"][item] = time.time() + seconds
    elif item not in config[key]:
        config[key].append(item)


def revoke_access(config: Json, word: str) -> None:
    key, item = parse_access_word(word)
    normalize = resolve_owner_path if key == "roots" else str
    remaining = [other for other in config[key] if normalize(other) != normalize(item)]
    if key != "grants" and remaining == config[key]:
        raise GatewayError(f"{item} is not one of the {key}: {config[key]}.")
    config[key] = remaining
    config["grantsUntil"].pop(item, None)


def parse_duration(text: str) -> int:
    if match := re.fullmatch("([1-9][0-9]{0,4})([smh])", text):
        return int(match[1]) * DURATION_UNITS[match[2]]
    raise argparse.ArgumentTypeError("expected a duration such as 90s, 30m or 2h")


def build_access_labels(config: Json) -> dict[str, str]:
    labels = {item: item for item in config["grants"] + config["roots"] + config["origins"]}
    for grant, expiry in get_timed_grants(config).items():
        labels[grant] = f"{grant} until {format_local_time(expiry).replace('T', ' ')}"
    return labels


@contextmanager
def edit_access() -> Iterator[Json]:
    """Yield the config, then apply and print what has changed in it."""
    with edit_config() as config:
        old_labels = build_access_labels(config)
        yield config
    apply_config_now(config)
    labels = build_access_labels(config)
    changes = drop_falsy(
        On=[label for item, label in labels.items() if old_labels.get(item) != label],
        Off=[item for item in old_labels if item not in labels],
    )
    lines = [f"{title}: {', '.join(items)}" for title, items in changes.items()]
    print_wrapped(*lines, REFRESH_HINT if lines else "Nothing changed.")


def run_allow(words: list[str], duration: int) -> None:
    """Turn on a grant or a directory."""
    if not words:
        print_wrapped(*(f"{grant}: {description}" for grant, description in GRANTS.items()), "")
        print_wrapped(*format_access(describe_access(update_config())))
        return
    with edit_access() as config:
        # `all` with --for must not put a time limit on a grant that is on permanently.
        all_grants = [
            grant for grant in GRANTS if grant not in (*EXPLICIT_GRANTS, *config["grants"])
        ]
        for word in words:
            for item in all_grants if word == "all" else [word]:
                grant_access(config, item, duration)
    if "all" in words:
        print_wrapped(
            "all includes sending text messages and placing calls. It omits purge and shell."
        )
    if "shell" in map(str.lower, words):
        print_wrapped("shell lets an agent do all that you can in Termux, and read every token.")
    if {"storage", "all"} & set(map(str.lower, words)) and not STORAGE_DIR.try_lstat():
        print_wrapped("Shared storage also needs `termux-setup-storage`.")


def run_deny(words: list[str]) -> None:
    """Turn off a grant or a directory."""
    with edit_access() as config:
        for word in words:
            for item in GRANTS if word == "all" else [word]:
                revoke_access(config, item)


def run_status(as_json: bool) -> None:
    """Show what agents can use now."""
    if not find_daemon():
        with suppress(ConfigError):
            access = describe_access(read_config())
            if as_json:
                print_lines(format_indented_json(access))
            else:
                print_wrapped(*format_access(access))
    daemon = require_daemon()
    try:
        status = call_admin("status")
        lines = format_access(status)
    except ConfigError as error:  # without the admin token, the daemon cannot be asked
        status = daemon._asdict() | {"configError": f"{error} The last valid config is in use."}
        lines = [status["configError"]]
    if as_json:
        print_lines(format_indented_json(status))
        return
    if "killedAfter" in status:
        lines.append(describe_kill(status["killedAfter"]))
    if "wrongTokenAt" in status:
        lines.append(f"A wrong token was last tried at {status['wrongTokenAt']}.")
    print_wrapped(f"Running at {status['url']}", f"Pid: {status['pid']}", *lines)


def format_details(details: Json) -> str:
    parts = []
    for key, value in details.items():
        text = str(value)[-6:] if key in ("change", "undone") else abbreviate_home(str(value))
        label = DETAIL_LABELS.get(key, f"{key} ")
        if value is not False:
            parts.append(key if value is True else label + quote_name(text))
    return ", ".join(parts)


def format_change(row: Json) -> str:
    details = pick_keys(row, ["path", "destination", "undone", "count"])
    return f"  {row['client']} {row['tool']}: {format_details(details)}"


def run_undo(change: str | None, partial: bool) -> None:
    """Undo a change, or list them."""
    rows = {row["change"]: row for row in call_admin("changes.list")["changes"]}
    if not change:
        for row in reversed(list(rows.values())[:MAX_LISTED_CHANGES]):
            print_wrapped(row["change"], format_change(row))
        print_wrapped(
            f"To undo one: {format_command('undo CHANGE')}" if rows else "There is nothing to undo."
        )
    while change:
        result = call_admin("changes.undo", change=change.lower(), partial=partial)
        change = result["undone"] if "remaining" in result else None
        kept_lines = [f"Kept {path}: it is not empty." for path in result.get("folders_left", ())]
        for line in [*result.get("skipped", ()), *kept_lines]:
            print_wrapped(line)
        if not change:
            row = rows.get(result["undone"])
            verb = "Partly undid" if "skipped" in result else "Undid"
            print_wrapped(f"{verb} {result['undone']}", format_change(row) if row else "")


def run_trash(empty: bool, older_than: int | None) -> None:
    """List or empty the trash."""
    if older_than is not None and not empty:
        raise UsageError("--older-than needs --empty.")
    result = call_admin("trash.empty", olderThan=older_than) if empty else call_admin("trash.list")
    verb = "freed" if empty else "holds"
    lines = [f"{row['path']} {verb} {format_size(row['size'])}" for row in result["trashes"]]
    print_wrapped(*lines or ["There is no trash."])


def read_new_log_lines(logs: list[Log], offsets: dict[bytes, int]) -> list[str]:
    """Return the lines after `offsets`, in order of time, and advance `offsets`."""
    lines = []
    for path in [log.path + suffix for log in logs for suffix in (".1", "")]:
        with suppress(FileNotFoundError), open(path, "rb") as file:
            first_line = file.readline()  # identifies the file, also after a rotation
            file.seek(offsets.get(first_line, 0))
            text = file.read().decode(errors="replace")
            if path.startswith(AUDIT_LOG.path):  # omits the owner's queries
                text = re.sub(rf"(?m)^\S+ {re.escape(OWNER)} .*", "", text)
            lines += text.split("\n")
            offsets[first_line] = file.tell()
    timed_lines = filter(re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d").match, lines)
    return sorted(timed_lines, key=lambda line: line.partition(" ")[0])


def merge_call_lines(lines: list[str]) -> list[str]:
    """Drop the `began` line of each call that also has a line for its outcome."""
    merged = dict(enumerate(lines))
    unfinished: dict[int, tuple[str, str]] = {}  # the caller and tool, and the details
    for index, line in enumerate(lines):
        match = re.fullmatch(CALL_LINE_PATTERN, line)
        if match and match[3] == "began":
            unfinished[index] = (match[2], match[4])
        elif match:
            for other, (call, details) in reversed(unfinished.items()):
                if call == match[2] and match[4].startswith(details):
                    del merged[other], unfinished[other]
                    break
    return list(merged.values())


def parse_repr(text: str) -> Any:
    if text[0] not in "'\"":
        return {"True": True, "False": False}.get(text, text)
    return text[1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape", "replace")


def format_log_line(line: str) -> str:
    text = line.partition(" ")[2]
    if match := re.fullmatch(CALL_LINE_PATTERN, line):
        pairs = re.findall(rf" (\w+)=({REPR_PATTERN})", match[4])
        flags = {"True": True, "False": False}
        details = format_details({key: flags.get(raw, parse_repr(raw)) for key, raw in pairs})
        text = f"{match[2]} {match[3].replace('began', 'unfinished')}: {details}".removesuffix(": ")
    elif text.startswith(f"{OWNER} rights {{"):  # the words are `on`, `off` and scopes
        words = map(parse_repr, re.findall(REPR_PATTERN, text.partition("{")[2]))
        labels = [f"{word}:" if word in ("on", "off") else f"{quote_name(word)}," for word in words]
        text = f"{OWNER} rights {' '.join(labels)}".removesuffix(",")
    return f"{datetime.fromisoformat(f'{line[:19]}Z').astimezone():%m-%d %H:%M:%S} {text}"


def run_logs(count: int, follow: bool, changes: bool) -> None:
    """Show what agents have done."""
    logs = [CHANGE_LOG] if changes else [DAEMON_LOG, CHANGE_LOG, AUDIT_LOG]
    offsets: dict[bytes, int] = {}
    lines = merge_call_lines(read_new_log_lines(logs, offsets))
    lines = lines[max(len(lines) - count, 0) :]
    while True:
        for line in lines:
            print_wrapped(format_log_line(line))
        if not follow:
            return
        time.sleep(0.3)
        lines = [x for x in read_new_log_lines(logs, offsets) if x.split(" ")[3:4] != ["began"]]


def run_doctor(as_json: bool) -> int:
    """Find problems and their fixes."""
    report = call_admin("doctor")
    if as_json:
        print_lines(format_indented_json(report))
    else:
        print_wrapped(*("[{level}] {finding} {fix}".format(**row) for row in report["findings"]))
        print_wrapped("", "Notes:", *(f"- {note}" for note in report["notes"]))
    return 0 if report["healthy"] else 1


def report_running_jobs() -> None:
    if find_daemon():
        JOBS.load_jobs()
        if names := [job.record["name"] for job in JOBS.list_running()]:
            print_wrapped(f"This ends the running jobs: {', '.join(names)}.")


def run_stop() -> None:
    """Stop the gateway and its jobs."""
    report_running_jobs()
    stop_daemon()
    print_lines("The gateway is stopped.")


def run_restart() -> None:
    """Restart the gateway."""
    update_config()  # with an invalid config, the running gateway is kept
    report_running_jobs()
    had_wake_lock = WAKE_LOCK_MARKER.try_lstat()
    WAKE_LOCK_MARKER.remove()  # keeps the wake lock, without which Termux may stop meanwhile
    with START_LOCK.lock():
        terminate_daemon()
    if had_wake_lock:
        WAKE_LOCK_MARKER.write_atomically(b"")
    run_start()


def call_mcp(method: str, **params: object) -> Json:
    message = build_message(id=1, method=method, params=add_stateless_meta(params, {}))
    headers = encode_routing_headers(get_routing_values(message)) | {STDIO_HEADER: "1"}
    return get_reply_result(post_message(MCP_PATH, headers, message))


def fetch_input_schema(tool: str) -> Any:
    if tool in BUILTIN_TOOLS:
        return BUILTIN_TOOLS[tool].tool.schema
    listings = call_mcp("tools/list")["tools"]
    return next((listing["inputSchema"] for listing in listings if listing["name"] == tool), None)


def run_call(tool: str | None, words: list[str]) -> int:
    """Call a tool as an agent would."""
    if tool:  # `null` stays text here: omitting `pattern` would select more
        arguments = parse_params(words, partial(fetch_input_schema, tool), allow_null=False)
        result = call_mcp("tools/call", name=tool, arguments=arguments)
    else:
        result = call_mcp("tools/list")
    lines = [block.get("text", f"[{block.get('type')}]") for block in result.get("content", ())]
    lines += [listing["name"] for listing in result.get("tools", ())]
    text = "\n".join(map(str, lines)).removesuffix("\n")
    print(escape_control_characters(text) if sys.stdout.isatty() else text)
    return 1 if result.get("isError") else 0


def run_admin(action: str | None, words: list[str]) -> None:
    """Run an admin action."""
    if not action:
        print_lines(*(f"{name}\n  {row.handler.__doc__}" for name, row in ADMIN_ACTIONS.items()))
        return
    try:
        reply = send_admin_request(action, parse_admin_params(action, words))
    except GatewayError as error:
        print_lines(format_indented_json(build_admin_error(error.code, str(error))))
        raise
    print_lines(format_indented_json(reply))
    if get_field(reply, "error", "code") == NotRunningError.code:
        require_daemon()
    get_reply_result(reply)


def run_permissions(as_json: bool) -> None:
    """List the phone's commands."""
    report = call_admin("permissions")
    if as_json:
        print_lines(format_indented_json(report))
        return
    for group, rows in report["groups"].items():
        print_lines(group.upper())
        for row in rows:
            print_lines(
                f" {row['command']}: {'found' if row['found'] else 'not found'}",
                f"   grant {row['grant']}: {'on' if row['granted'] else 'off'}",
                *(f"   {permission}: {state}" for permission, state in row["android"].items()),
            )
    print_wrapped("", *report["notes"])


def run_stdio(name: str | None) -> None:
    """Serve MCP on stdin and stdout."""
    config = read_config() if name or CONFIG_FILE.try_lstat() else update_config()
    token = get_config_entry(config["clients"], name)["token"] if name else config["mcpToken"]
    if not find_daemon():
        run_self("start")
    StdioRelay(token).serve_and_exit()


def run_setup(port: int | None) -> None:
    """Only create the config."""
    access = format_access(describe_access(update_config(port=port)))
    print_lines(f"Config: {CONFIG_FILE}", *access, f"Next: {format_command('start')}")


def run_update(source: str) -> None:
    """Install a newer signed release."""
    if not is_within(PROGRAM_FILE, os.path.realpath(DATA_DIR)):
        remedy = f"Put the new file at {PROGRAM_FILE} and run {format_command('restart')}."
        raise GatewayError(f"This is a copied file. {remedy}")
    exec_updater(source)


def run_uninstall(yes: bool) -> None:
    """Uninstall, keeping your files."""
    if yes:
        run_stop()
    wrappers = [
        StatePath(f"{base}/bin/sully-mcp") for base in (PREFIX, f"{HOME_DIR}/.local") if base
    ]
    paths = [path for path in wrappers if b"import sully_mcp" in path.read_bytes()]
    paths += [BOOT_SCRIPT, CONFIG_DIR]
    keeps_work_directory = WORK_DIR.list_children()
    paths += (
        sorted(set(DATA_DIR.list_children()) - {WORK_DIR}) if keeps_work_directory else [DATA_DIR]
    )
    paths = list(filter(StatePath.try_lstat, paths))
    print_lines("Removed:" if yes else f"{format_command('uninstall --yes')} would remove:")
    print_lines("\n".join(paths) or "nothing")
    if keeps_work_directory:
        print_lines(f"{WORK_DIR} is kept, since an upstream or a profile has stored files there.")
    print_lines("Your roots stay, with their .trash. So does any copy of sully_mcp.py.")
    for path in paths if yes else ():
        path.remove()


def build_parser() -> argparse.ArgumentParser:
    # fmt: off
    parser = argparse.ArgumentParser(PROGRAM_NAME, color=False)
    parser.add_argument("--version", action="version", version=f"sully-mcp {VERSION}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", prog=PROGRAM_NAME)
    handlers: dict[str, Callable[..., int | None]] = {}

    def add_command(name: str, handler: Callable[..., int | None]) -> Callable[..., object]:
        handlers[name] = handler
        subparser = subparsers.add_parser(name, help=handler.__doc__, description=handler.__doc__)
        subparser.set_defaults(handler=handler)
        return subparser.add_argument

    def run_help(topic: str | None = None) -> None:
        """Show this list."""
        if topic:
            parser.parse_args([topic, "--help"])
        print_lines(f"Usage: {PROGRAM_NAME} COMMAND", "")
        print_lines(*(f"{name:12}{handler.__doc__}" for name, handler in handlers.items()))
        print_lines("", "COMMAND --help shows its options.")

    port: Json = {"type": int, "metavar": "N", "help": "the port from now on; 0 picks one"}
    as_json: Json = {"action": "store_true", "dest": "as_json", "help": "print JSON"}
    words: Json = {"nargs": "*", "metavar": "WHAT", "help": "a grant, all, origin or directory"}
    params: Json = {"nargs": "*", "metavar": "KEY=VALUE", "help": "or JSON, @FILE or -"}
    clients = ["sullyos", "kelivo", "rikkahub", "json", "stdio"]

    add = add_command("start", run_start)
    add("--port", **port)
    add("--foreground", action="store_true", help="stay in this terminal")
    add("--auto-restart", action=argparse.BooleanOptionalAction, help="start again after a kill")
    add("--if-killed", action="store_true", help="start only after a kill, as the scheduler does")
    add = add_command("pair", run_pair)
    add("--client", choices=clients, type=str.lower, metavar="APP", help=", ".join(clients))
    add("--name", help="give this app its own token")
    add("--only", nargs="+", metavar="X", help="grants, directories, profile:ID, upstream:ID, all")
    add("--read-only", action=argparse.BooleanOptionalAction, help="let it change nothing")
    add("--copy", action="store_true", help="put the token or the JSON on the clipboard")
    add = add_command("allow", run_allow)
    add("words", **words)
    add("--for", dest="duration", type=parse_duration, default=0, help="such as 90s, 30m or 2h")
    add_command("deny", run_deny)("words", **words)
    add_command("status", run_status)("--json", **as_json)
    add = add_command("undo", run_undo)
    add("change", nargs="?", help="its id, the last six characters of that, or last")
    add("--partial", action="store_true", help="skip what has changed since, and undo the rest")
    add = add_command("trash", run_trash)
    add("--empty", action="store_true", help="permanently delete what the gateway put there")
    add("--older-than", type=int, metavar="DAYS", help="keep what is newer")
    add = add_command("logs", run_logs)
    add("-n", type=int, dest="count", default=40, help="entries to show")
    add("-f", action="store_true", dest="follow", help="keep showing new entries")
    add("--changes", action="store_true", help="only what changed something")
    add_command("doctor", run_doctor)("--json", **as_json)
    add_command("stop", run_stop)
    add_command("restart", run_restart)
    add = add_command("call", run_call)
    add("tool", nargs="?", help="omit it to list the tools")
    add("words", **params)
    add = add_command("admin", run_admin)
    add("action", nargs="?", help="omit it to list the actions")
    add("words", **params)
    add_command("permissions", run_permissions)("--json", **as_json)
    add_command("stdio", run_stdio)("--name", help="use the token of this named client")
    add_command("setup", run_setup)("--port", **port)
    add = add_command("update", run_update)
    add("--from", dest="source", default="", metavar="DIR|URL", help="where the release files are")
    add_command("uninstall", run_uninstall)("--yes", action="store_true", help="really remove it")
    add_command("help", run_help)("topic", nargs="?", metavar="COMMAND")
    parser.set_defaults(handler=run_help)
    return parser
    # fmt: on


def reopen_standard_streams() -> None:
    """Make stdin, stdout and stderr usable even if they were closed, and UTF-8 in any locale."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:  # a closed one has the lowest free number
        os.set_inheritable(fd, True)
    os.close(fd)
    open_text = partial(open, encoding="utf-8", errors="replace", closefd=False)
    sys.stdin = open_text(0, "r")
    sys.stdout = open_text(1, "w")
    sys.stderr = open_text(2, "w", 1)


def main() -> int:
    """Return 0 for success, 1 for failure, 2 for bad usage, and 3 if the gateway is not running."""
    reopen_standard_streams()
    words = [re.sub("^[\u2013\u2014]", "--", word) for word in sys.argv[1:]]  # autocorrected `--`
    arguments = vars(build_parser().parse_args(words))
    is_in_job = os.environ.get(MARKER_NAME, "").startswith(MARKER_PREFIX)
    try:
        if arguments.pop("command") in COMMANDS_REJECTED_IN_JOBS and is_in_job:
            raise GatewayError("The gateway cannot run that on itself. Run it in Termux.")
        return arguments.pop("handler")(**arguments) or 0
    except KeyboardInterrupt, BrokenPipeError:
        os._exit(1)
    except GatewayError as error:
        print_warning(f"Error: {error}")
        return error.exit_code
    except OSError as error:
        print_warning(f"Error: {format_error(error)}: {error.filename}".removesuffix(": None"))
        return 1


if __name__ == "__main__":
    sys.exit(main())
