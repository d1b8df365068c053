"""The bundle format, and the bundles that are installed. docs/shipping.md describes both."""

import hashlib
import json
import os
import re
import sys
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from softfuse import __version__
from softfuse.kernel import Kernel
from softfuse.plan import Plan
from softfuse.problem import Spec

FORMAT = 1
MANIFEST = "manifest.json"
WHEEL_FOLDER = "softfuse_bundles"


class BundleError(RuntimeError):
    pass


@dataclass(frozen=True)
class Recall:
    """Names kernels that give wrong results: those from one of `versions` whose description matches."""

    versions: tuple[str, ...]
    description: str  # a regular expression
    reason: str


RECALLS: tuple[Recall, ...] = ()


def files(name: str, kernels: list[Kernel]) -> dict[str, bytes]:
    """A bundle's files. The kernels are in the order in which to try them."""
    records = [
        {
            "spec": kernel.spec.to_data(),
            **{key: getattr(kernel, key) for key in ("architecture", "strategy", "description", "chosen_for")},
            "sha256": _digest(kernel.cubin),
            "plan": asdict(kernel.plan),
        }
        for kernel in kernels
    ]
    content = {"name": name, "generator": __version__, "kernels": records}
    manifest = {"format": FORMAT, "sha256": _content_digest(content), "content": content}
    cubins = {_file_name(_digest(kernel.cubin)): kernel.cubin for kernel in kernels}
    return cubins | {MANIFEST: json.dumps(manifest).encode()}


class Bundle:
    """Reads only the manifest until a kernel is asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder, path = folder, folder / MANIFEST
        try:
            manifest = json.loads(path.read_bytes())
            if manifest["format"] > FORMAT:
                raise BundleError(
                    f"{path} has format {manifest['format']}, but softfuse {__version__} reads up to {FORMAT}. "
                    "Upgrade softfuse, or build the bundle again"
                )
            content = manifest["content"]
            if manifest["sha256"] != _content_digest(content):
                raise ValueError("its checksum is wrong")
            self.name, self.generator, self.records = content["name"], content["generator"], content["kernels"]
        except OSError as error:
            raise BundleError(f"{folder} is not a bundle: {MANIFEST} cannot be read ({error.strerror})") from None
        except (ValueError, KeyError, TypeError) as error:
            raise BundleError(f"{path} is damaged: {error}. Build the bundle again") from None
        self._kernels: dict[int, Kernel] = {}

    @cached_property
    def specs(self) -> list[Spec]:
        return [Spec.from_data(record["spec"]) for record in self.records]

    def kernel(self, index: int) -> Kernel:
        if index not in self._kernels:
            record = self.records[index]
            path = self.folder / _file_name(record["sha256"])
            cubin = path.read_bytes() if path.is_file() else b""
            if _digest(cubin) != record["sha256"]:
                raise BundleError(f"{path} is {'damaged' if cubin else 'missing'}. Build the bundle again")
            texts = {key: record[key] for key in ("architecture", "strategy", "description", "chosen_for")}
            plan = Plan.from_data(record["plan"])
            self._kernels[index] = Kernel(spec=self.specs[index], plan=plan, cubin=cubin, **texts)
        return self._kernels[index]

    def recall(self, index: int) -> str | None:
        description = self.records[index]["description"]
        reasons = (r.reason for r in RECALLS if self.generator in r.versions and re.search(r.description, description))
        return next((f"{self.folder} has a recalled kernel, {description}: {reason}" for reason in reasons), None)


def installed_kernels(spec: Spec, architecture: str) -> tuple[list[Kernel], list[str]]:
    """Those that compute the spec, and a message for each that was left out because it is recalled."""
    kernels, recalls = [], []
    for bundle in installed():
        for index, record in enumerate(bundle.records):
            if record["architecture"] == architecture and bundle.specs[index] == spec:
                if recall := bundle.recall(index):
                    recalls.append(recall)
                else:
                    kernels.append(bundle.kernel(index))
    return kernels, recalls


def installed() -> list[Bundle]:
    return _open(os.environ.get("SOFTFUSE_BUNDLES", ""), tuple(sys.path))


@cache
def _open(listed: str, import_path: tuple[str, ...]) -> list[Bundle]:
    folders = [Path(folder).expanduser() for folder in listed.split(os.pathsep) if folder]
    folders += [path.parent for root in import_path for path in sorted(Path(root, WHEEL_FOLDER).glob(f"*/{MANIFEST}"))]
    return [Bundle(folder) for folder in dict.fromkeys(folders)]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _content_digest(content: Any) -> str:
    return _digest(json.dumps(content, sort_keys=True).encode())


def _file_name(digest: str) -> str:
    """Worked out, never read from the manifest, so that it cannot lead out of the folder."""
    return f"{_digest(digest.encode())[:16]}.cubin"
