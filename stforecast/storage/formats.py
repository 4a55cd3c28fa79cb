"""Format versions of stored files, and migrations from earlier versions.

A change that an earlier release could misread needs a new version and a migration. An added
field or column with a default does not.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ValidationError

from stforecast.errors import CorruptFileError, IncompatibleVersionError
from stforecast.version import __version__


class StoredMetadata(BaseModel, frozen=True, populate_by_name=True):
    """The base of typed metadata. A field's alias, if it has one, is its stored key."""


Content = TypeVar("Content")
Metadata = TypeVar("Metadata", bound=StoredMetadata)
Fields = dict[str, Any]


@dataclass(frozen=True)
class StoredFormat(Generic[Content]):
    """The versions of one type of stored file.

    Attributes:
        version: The version that this release writes.
        remedy: What to do about a corrupt file.
        migrations: For each earlier version, the conversion of its content to the next version.
    """

    version: int
    remedy: str
    migrations: Mapping[int, Callable[[Content], Content]] = field(default_factory=dict)

    def migrate(self, content: Content, version: object, path: str) -> Content:
        """Convert the `content` of the file `path` from `version` to the current version.

        Raises:
            IncompatibleVersionError: `version` is newer than this release's, or is unknown.
        """
        stored_version = int(str(version)) if str(version).isdecimal() else 0
        if not stored_version:
            raise IncompatibleVersionError(
                path, f"{path} has no valid format version, so stforecast did not write it."
            )
        if stored_version > self.version:
            raise IncompatibleVersionError(
                path,
                f"{path} was written by a newer stforecast, in format version {version}. "
                f"stforecast {__version__} reads up to version {self.version}. Upgrade stforecast.",
            )
        for earlier_version in range(stored_version, self.version):
            content = self.migrations[earlier_version](content)
        return content

    @contextmanager
    def translate_parse_errors(self, path: str, *error_types: type[Exception]) -> Iterator[None]:
        """Raise any of `error_types` in the block as a CorruptFileError."""
        try:
            yield
        except error_types as error:
            cause = (
                describe_validation_error(error) if isinstance(error, ValidationError) else error
            )
            raise CorruptFileError(path, f"{path} is damaged ({cause}). {self.remedy}") from error


@dataclass(frozen=True, kw_only=True)
class JsonFormat(StoredFormat[Fields], Generic[Metadata]):
    """A format whose metadata is a JSON object, with the version under the key `format`."""

    metadata_type: type[Metadata]

    def parse_metadata(self, content: bytes, path: str) -> Metadata:
        """Parse, migrate and validate the JSON `content` of the file `path`.

        Raises:
            IncompatibleVersionError: A newer release wrote the file.
            CorruptFileError: `content` is not JSON, or does not match its format version.
        """
        with self.translate_parse_errors(path, ValueError, TypeError):
            fields = {**json.loads(content)}  # a TypeError unless it is an object
        return self.validate_metadata(fields, fields.pop("format", None), path)

    def validate_metadata(self, fields: Fields, version: object, path: str) -> Metadata:
        """Migrate and validate `fields` that were stored with `version`."""
        with self.translate_parse_errors(path, ValidationError):
            return self.metadata_type.model_validate(self.migrate(fields, version, path))

    def serialise_metadata(self, metadata: Metadata) -> bytes:
        fields = metadata.model_dump(mode="json", by_alias=True)
        return json.dumps({"format": self.version} | fields).encode()


def describe_validation_error(error: ValidationError) -> str:
    """Return the first invalid key and its problem, on one line."""
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
